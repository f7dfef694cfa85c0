"""Cases in which two of the rules meet: live reads in a retry, writers who agree, lists that shift, open blocks."""

import pytest

from eachturn import Add, App, Http, Table
from eachturn.enumerators import sequence

from .shop import DAY, codes, define, finish, mark, night, once, retry

OPEN = {"status": "open"}
FIRST = {"id": "a", **OPEN}


@pytest.fixture
def books(stack):
    """Three open bills, an account with a balance of 100, and a service."""
    tables = {name: Table(f"table-{name}") for name in ("bills", "accounts")}
    stack.deploy_app(App(tables=tables, http={"api": Http("https://api.example.com")}))
    for name in tables:
        stack.create_table(name, {"id": "S"})
    stack.fill("bills", [{"id": name, **OPEN} for name in "abc"])
    stack.fill("accounts", [{"id": "x", "balance": 100, "token": "token-0"}])
    return stack


def for_each_bill(stack, fn, filters=FIRST):
    def bill(data, ctx):
        ctx.job.each("bills", filters, lambda row: fn(row, ctx), name="bills")

    stack.define(bill)


def account(stack):
    return stack.rows("accounts")[0]


def posted(stack):
    return [call.json for call in stack.http.calls]


@pytest.mark.parametrize(
    "read",
    [lambda sdk: sdk.read("accounts", "x", live=True), lambda sdk: next(sdk.read_list("accounts", live=True))],
    ids=["read", "read_list"],
)
def test_a_retry_does_not_debit_again_a_balance_that_it_reads_live(books, read):
    fail = once(ValueError("No address."))

    def debit(row, ctx):
        ctx.sdk.update("accounts", "x", {"balance": read(ctx.sdk)["balance"] - 10})
        fail()

    for_each_bill(books, debit)
    night(books)
    assert (retry(books).status, account(books).balance) == ("completed", 90)


def test_a_retry_does_not_debit_again_a_balance_that_its_source_reads(books):
    fail = once(ValueError("No address."))

    def bill(data, ctx):
        def accounts(cursor):
            return sequence(list(ctx.sdk.read_list("accounts")), cursor=cursor)

        def debit(row):
            ctx.sdk.update("accounts", row["id"], {"balance": row["balance"] - 10})
            fail()

        ctx.job.each_in(accounts, debit, key=lambda row: row["id"])

    books.define(bill)
    night(books)
    assert "was not made again" in retry(books).warnings[0]
    assert account(books).balance == 90


@pytest.mark.parametrize("kill", ["kill_before", "kill_after"])
@pytest.mark.parametrize(
    "read",
    [
        lambda ctx: ctx.sdk.read("accounts", "x", live=True),
        lambda ctx: ctx.job.every_turn(lambda: ctx.sdk.read("accounts", "x")),
    ],
    ids=["live", "every_turn"],
)
def test_a_balance_that_the_handler_reads_live_is_debited_once_despite_a_kill(books, read, kill):
    def bill(data, ctx):
        ctx.sdk.update("accounts", "x", {"balance": read(ctx)["balance"] - 10})

    books.define(bill)
    getattr(books.faults, kill)(operation="UpdateItem", where=lambda call: "accounts" in str(call.table))
    books.fire("bill")
    assert (finish(books).status, account(books).balance) == ("completed", 90)


@pytest.mark.parametrize(("filters", "stored_as"), [(FIRST, lambda token: token[::-1]), (OPEN, str)])
def test_a_retry_stores_its_new_refresh_token(books, filters, stored_as):
    """It does so if the job encrypts the token, and if other rows have replaced it since."""
    fail = once(ValueError("No address."))
    books.http.answer("POST", "/token", json=lambda call: {"refresh_token": f"token-{len(books.http.calls) + 1}"})
    given = []

    def sync(row, ctx):
        old = stored_as(ctx.sdk.read("accounts", "x", live=True)["token"])
        answer = ctx.sdk.http("api").post("/token", data={"grant_type": "refresh_token", "refresh_token": old})
        given.append(stored_as(answer.json()["refresh_token"]))
        ctx.sdk.update("accounts", "x", {"token": given[-1]})
        fail()

    for_each_bill(books, sync, filters)
    night(books)
    assert (retry(books).status, account(books).token) == ("completed", given[-1])
    assert len(set(given)) == len(given) > 1


def test_a_row_that_another_writer_has_settled_is_not_credited_again(books):
    def settle(row, ctx):
        def both():
            ctx.sdk.update("bills", row, {"status": "settled"})
            ctx.sdk.update("accounts", "x", {"balance": Add(5)})

        books.fill("bills", [row | {"status": "settled"}])
        ctx.sdk.with_transaction(both)

    for_each_bill(books, settle)
    run = night(books)
    assert (run.status, run.done, account(books).balance) == ("completed", 0, 100)


def test_a_row_that_another_writer_has_claimed_first_gets_no_call(books):
    def pay(row, ctx):
        books.fill("bills", [row | {"status": "paying"}])
        ctx.sdk.update("bills", row, {"status": "paying"})
        ctx.sdk.http("api").post("/payouts", json=row["id"])

    for_each_bill(books, pay)
    assert (night(books).status, posted(books)) == ("completed", [])


@pytest.mark.parametrize(("by", "failures"), [("webhook", []), ("job", ["ROW_DIVERGED"])])
def test_a_paid_row_may_repeat_its_webhooks_update_and_may_not_overwrite_it(books, by, failures):
    def pay(row, ctx):
        ctx.sdk.http("api").post("/payouts", json=row["id"])
        books.fill("bills", [row | {"status": "paid", "by": "webhook"}])
        ctx.sdk.update("bills", row, {"status": "paid", "by": by})

    for_each_bill(books, pay)
    assert codes(night(books)) == failures
    assert [row.by for row in books.rows("bills") if row.id == "a"] == ["webhook"]


def test_a_retry_that_lengthens_a_list_after_the_loop_repeats_none_of_its_calls(books):
    fail = once(ValueError("No address."))

    def bill(data, ctx):
        def settle(row):
            if row["id"] == "a":
                fail()
            ctx.sdk.update("bills", row, {"status": "settled"})

        ctx.job.each("bills", OPEN, settle)
        for name in sorted(row["id"] for row in ctx.sdk.read_list("bills", {"status": "settled"})):
            ctx.sdk.http("api").post("/shipments", json=name)

    books.define(bill)
    night(books)
    assert "would differ" in retry(books).warnings[0]
    assert posted(books) == ["b", "c"]


def test_a_call_that_was_wrongly_said_to_be_the_same_does_not_cause_another_to_be_repeated(books):
    fail, payees = once(ValueError("No address.")), ["bo", "cy"]

    def pay(row, ctx):
        for payee in payees:
            ctx.sdk.http("api").post("/payouts", json=payee)
        fail()

    for_each_bill(books, pay)
    night(books)
    payees.insert(0, "ana")
    assert codes(retry(books, changed="same")) == ["ROW_DIVERGED"]
    assert (retry(books, changed="new").status, posted(books)) == ("completed", ["bo", "cy", "ana"])


def test_a_block_that_the_next_night_continues_creates_the_row_that_its_call_named(stack):
    fail = once(ValueError("No address."))

    def row(order, ctx):
        def block():
            charge = ctx.sdk.create("charges", {"org_uid": "org-1", "amount_cents": 500})
            ctx.sdk.http("slack").post(json={"text": charge["uid"]})
            fail()
            mark(ctx, order)

        ctx.sdk.with_idempotency(f"bill:{order['uid']}", block)

    define(stack, row)
    night(stack)
    stack.advance(DAY)
    assert night(stack).status == "completed"
    assert posted(stack) == [{"text": stack.rows("charges")[0].uid}]


def test_a_block_in_every_turn_is_continued_with_the_ids_that_it_had(books):
    fail = once(ValueError("Not yet."))

    def bill(data, ctx):
        def block():
            ctx.sdk.http("api").post("/sessions", json=ctx.sdk.uuid())
            fail()

        ctx.job.every_turn(lambda: ctx.sdk.with_idempotency("session", block))

    books.define(bill)
    assert (night(books).status, len(posted(books))) == ("completed", 1)
