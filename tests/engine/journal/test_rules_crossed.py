"""Cases in which two of the rules meet: live reads in a retry, writers who agree, lists that shift, open blocks."""

import pytest

from eachturn import Add, App, Hold, Http, Table
from eachturn._engine import own_writes
from eachturn.enumerators import batches, sequence, table_rows

from .shop import DAY, ONE, codes, define, finish, mark, night, once, pay, retry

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
    assert (codes(retry(books)), account(books).balance) == (["ROW_DIVERGED"], 90)
    assert (retry(books, changed="same").status, account(books).balance) == ("completed", 90)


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
    assert (codes(retry(books)), account(books).balance) == (["ROW_DIVERGED"], 90)
    assert "was not made again" in retry(books, changed="same").warnings[0]
    assert account(books).balance == 90


def test_a_retry_does_not_debit_again_a_balance_in_a_batch_of_table_rows(books):
    fail = once(ValueError("No address."))

    def bill(data, ctx):
        def accounts(cursor):
            return batches(lambda cursor: table_rows("accounts", cursor=cursor), 2, cursor=cursor)

        def debit(rows):
            for row in rows:
                ctx.sdk.update("accounts", row["id"], {"balance": row["balance"] - 10})
            fail()

        ctx.job.each_in(accounts, debit)

    books.define(bill)
    night(books)
    assert (codes(retry(books)), account(books).balance) == (["ROW_DIVERGED"], 90)


@pytest.mark.parametrize(("columns", "stops"), [(None, True), (["id"], False)])
def test_a_retry_that_pays_does_not_leave_declined_on_a_row_that_its_source_read(books, columns, stops):
    books.http.answer("POST", "/payouts", status=402)

    def bill(data, ctx):
        def accounts(cursor):
            return sequence([row["id"] for row in ctx.sdk.read_list("accounts", columns=columns)], cursor=cursor)

        def pay(name):
            answer = ctx.sdk.http("api").post("/payouts", json=name)
            ctx.sdk.update("accounts", name, {"state": "paid" if answer.ok else "declined"})
            answer.raise_for_status()

        ctx.job.each_in(accounts, pay, key=str)

    books.define(bill)
    night(books)
    books.http.answer("POST", "/payouts", status=200)
    run = retry(books)
    if stops:
        assert (codes(run), account(books).state) == (["ROW_DIVERGED"], "declined")
        run = retry(books, changed="new")
    assert (run.status, account(books).state, len(posted(books))) == ("completed", "paid", 2)


def test_a_new_refresh_token_does_not_let_a_retry_debit_again(books):
    fail = once(ValueError("No address."))
    books.http.answer("POST", "/token", json=lambda call: {"refresh_token": f"token-{len(books.http.calls) + 1}"})
    given = []

    def sync(row, ctx):
        stored = ctx.sdk.read("accounts", "x", live=True)
        grant = {"grant_type": "refresh_token", "refresh_token": stored["token"][::-1]}
        given.append(ctx.sdk.http("api").post("/token", data=grant).json()["refresh_token"][::-1])
        ctx.sdk.update("accounts", "x", {"token": given[-1], "balance": stored["balance"] - 10})
        fail()

    for_each_bill(books, sync)
    night(books)
    assert (codes(retry(books)), account(books).balance, account(books).token) == (["ROW_DIVERGED"], 90, given[1])


@pytest.mark.parametrize("second_kill", ["kill_before", "kill_after"])
@pytest.mark.parametrize("first_kill", ["kill_before", "kill_after"])
def test_an_update_that_is_cut_off_twice_with_other_values_blames_no_other_writer(books, first_kill, second_kill):
    kills, values = [first_kill, second_kill], []

    def bill(data, ctx):
        values.append(len(values) + 1)
        if kills:
            getattr(books.faults, kills.pop(0))(operation="UpdateItem", where=lambda one: "accounts" in str(one.table))
        ctx.sdk.read("accounts", "x")
        ctx.sdk.update("accounts", "x", {"balance": values[-1]})

    books.define(bill)
    books.fire("bill")
    run = finish(books)
    assert (run.status, run.warnings, account(books).balance) == ("completed", [], 3)


def test_a_retry_of_n_reads_and_updates_of_one_row_looks_at_about_n_changes(books, monkeypatch):
    fail, looks = once(ValueError("No address.")), []
    newest_first = own_writes.OwnWrites._newest_first

    def counted(self, row):
        for change in newest_first(self, row):
            looks.append(change)
            yield change

    def debit(row, ctx):
        for _ in range(60):
            ctx.sdk.update("accounts", "x", {"balance": ctx.sdk.read("accounts", "x")["balance"] - 1})
        fail()

    for_each_bill(books, debit)
    night(books)
    monkeypatch.setattr(own_writes.OwnWrites, "_newest_first", counted)
    assert (retry(books).status, account(books).balance) == ("completed", 40)
    assert 60 <= len(looks) < 10 * 60


def test_new_does_not_excuse_a_replay_that_ends_early_and_makes_nothing_new(books):
    payees = ["bo", "cy"]

    def pay(row, ctx):
        for payee in payees:
            ctx.sdk.http("api").post("/payouts", json=payee)
        if payees.pop() == "cy":
            raise Hold(3_600)

    for_each_bill(books, pay)
    books.fire("bill")
    books.pause("bill")
    books.settle()
    books.resume("bill", changed="new")
    assert codes(finish(books)) == ["ROW_DIVERGED"]


def test_a_row_that_made_a_changed_call_as_new_can_be_held_again_and_finish(books):
    payees, hold = ["bo"], once(Hold(3_600))

    def pay(row, ctx):
        ctx.sdk.http("api").post("/payouts", json=payees[-1])
        if payees == ["bo"]:
            payees.append("cy")
            raise Hold(3_600)
        hold()

    for_each_bill(books, pay)
    books.fire("bill")
    books.pause("bill")
    books.settle()
    books.resume("bill", changed="new")
    assert (finish(books).status, posted(books)) == ("completed", ["bo", "cy"])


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


@pytest.mark.parametrize("service", ["http", "stripe"])
def test_a_new_item_of_a_list_after_the_retried_loop_never_gets_another_items_answer(stack, service):
    fail, ids = once(ValueError("No address.")), {}
    stack.http.answer("POST", "*", json=lambda call: {"id": f"post-{call.json}"})

    def call_for_each(result, ctx):
        for order in sorted(ctx.sdk.read_list("orders", {"status": "billed"}), key=lambda order: order["uid"]):
            if service == "http":
                ids[order["uid"]] = ctx.sdk.http("slack").post(json=order["uid"]).json()["id"]
            else:
                ids[order["uid"]] = pay(ctx, order).id

    def row(order, ctx):
        if order["uid"] == ONE:
            fail()
        mark(ctx, order)

    define(stack, row, orders=3, after=call_for_each)
    night(stack)
    before, run = dict(ids), retry(stack)
    assert (run.status, run.error.code, ids) == ("stopped", "ROW_DIVERGED", before)
    assert 'resume with "changed": "new"' in run.error.message
    stack.resume("bill", changed="new")
    stack.settle()
    assert (stack.run("bill", run.run).status, len(set(ids.values())), ids | before) == ("completed", 3, ids)


def test_a_changed_call_in_every_turn_names_resume_as_the_remedy(books):
    turns = []

    def bill(data, ctx):
        def block():
            turns.append(1)
            ctx.sdk.http("api").post("/sessions", json=len(turns))
            if len(turns) == 1:
                raise ValueError("Not yet.")

        ctx.job.every_turn(lambda: ctx.sdk.with_idempotency("session", block))

    books.define(bill)
    error = night(books).error
    assert (error.code, "Send resume with" in error.message) == ("ROW_DIVERGED", True)
    books.resume("bill", changed="same")
    assert (finish(books).status, posted(books)) == ("completed", [1])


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
