"""An act is known by its exact identity: in a replay, in a retry, and in a block that an earlier run left open."""

import threading
from contextlib import suppress
from itertools import islice

import pytest
from journal.shop import DAY, ONE, TWO, codes, define, edit, mail, mark, night, once, retry, stored

from acts import ACCOUNT, CALLS, EFFECTS
from eachturn import Add, ConditionFailed, EffectInDoubt, Hold, NotMade
from eachturn.enumerators import sequence
from invoicing import fill

WAYS = ["replay", "retry", "block"]


def run_twice(stack, way, first, second=None, *, loop="each", meanwhile=lambda: None, **fields):
    """A row calls `first(ctx)` and breaks off. When it runs again it calls `second(ctx)`. Returns that run."""
    waiting = [first]

    def work(ctx):
        if not waiting:
            return (second or first)(ctx)
        waiting.pop()(ctx)
        raise Hold(60) if way == "replay" else ValueError("The ledger is down.")

    def row(order, ctx):
        if way == "block":
            ctx.sdk.with_idempotency(f"bill:{order['uid']}", lambda: work(ctx) and None)
        else:
            work(ctx)

    define(stack, row, loop)
    if way == "replay":
        stack.fire("bill")
        meanwhile()
        stack.settle()
        return stack.run("bill")
    assert codes(night(stack)) == ["ValueError"]
    meanwhile()
    if way == "retry":
        retried = retry(stack, **fields)
    else:
        stack.advance(DAY)
        retried = night(stack)
    stack.settle()
    return retried


def saying(acts, kind, words, **options):
    return lambda ctx: [acts.make(kind, ctx, word, **options) for word in words]


def diverged(kind):
    return ["STRIPE_MISMATCH" if kind == "stripe" else "ROW_DIVERGED"]


@pytest.mark.parametrize("way", WAYS)
def test_acts_that_were_made_are_found_in_any_order_and_then_new_ones_are_made(stack, acts, way):
    def each_kind(words):
        return lambda ctx: [acts.make(kind, ctx, word) for word in words for kind in EFFECTS]

    run = run_twice(stack, way, each_kind("ab"), each_kind("bac"))
    assert (run.status, run.warnings) == ("completed", [])
    assert [acts.made(kind) for kind in EFFECTS] == [["a", "b", "c"]] * len(EFFECTS)


@pytest.mark.parametrize("way", WAYS)
def test_equal_calls_are_met_in_order_and_each_gets_its_own_answer(stack, acts, way):
    answers = []

    def pay_twice(ctx):
        answers.append([acts.make("stripe", ctx), acts.make("stripe", ctx)])

    assert run_twice(stack, way, pay_twice).status == "completed"
    assert answers == [[payment.id for payment in stack.stripe.payments]] * 2


@pytest.mark.parametrize(
    ("way", "kind"), [*(("retry", kind) for kind in EFFECTS), ("replay", "http"), ("block", "once"), ("block", "http")]
)
def test_an_act_that_has_changed_fails_its_row_and_is_not_made(stack, acts, way, kind):
    run = run_twice(stack, way, saying(acts, kind, "a"), saying(acts, kind, "b"))
    assert (codes(run), acts.made(kind)) == (diverged(kind), ["a"])


@pytest.mark.parametrize("subjects", [("Dues for May", "Dues for June"), ("Cotisation 5", "Cotisation 6")])
def test_subjects_that_look_alike_are_not_taken_for_one(stack, acts, subjects):
    run = run_twice(stack, "retry", saying(acts, "email", subjects[:1]), saying(acts, "email", subjects[1:]))
    assert codes(run) == ["ROW_DIVERGED"]
    assert run.failures[0].message.count(".py:") == 2
    assert '"changed": "same"' in run.failures[0].message


def test_an_email_with_another_body_is_the_same_email_and_the_run_says_that_it_was_not_sent_again(stack, acts):
    run = run_twice(stack, "retry", saying(acts, "email", "a"), saying(acts, "email", "a", body="Hello again."))
    assert (run.status, acts.made("email")) == ("completed", ["a"])
    assert "with other data, and it was not made again" in run.warnings[0]


@pytest.mark.parametrize("kind", CALLS)
def test_no_new_call_is_made_while_one_to_another_service_is_unmet(stack, acts, kind):
    other = "once" if kind == "http" else "http"
    run = run_twice(stack, "retry", saying(acts, other, "a"), saying(acts, kind, "b"))
    assert (codes(run), acts.made(kind)) == (["ROW_DIVERGED"], [])


@pytest.mark.parametrize(("way", "status", "sent"), [("retry", "completed", 2), ("replay", "partial", 1)])
def test_an_email_to_someone_else_is_new_in_a_retry_and_stops_a_replay(stack, acts, way, status, sent):
    run = run_twice(stack, way, saying(acts, "email", "a"), saying(acts, "email", "a", to="bo@example.com"))
    assert (run.status, len(stack.emails)) == (status, sent)


def test_a_replay_that_ends_before_an_act_that_it_made_fails(stack, acts):
    run = run_twice(stack, "replay", saying(acts, "email", "ab"), saying(acts, "email", "a"))
    assert codes(run) == ["ROW_DIVERGED"]
    assert "ended before" in run.failures[0].message


def test_a_row_that_catches_its_divergence_makes_nothing_more_and_still_fails(stack, acts):
    def carry_on(ctx):
        for kind in ("http", "email", "add"):
            with suppress(Exception):
                acts.make(kind, ctx, "b")

    run = run_twice(stack, "retry", saying(acts, "http", "a"), carry_on)
    assert (codes(run), acts.made("email"), acts.made("add")) == (["ROW_DIVERGED"], [], [])


@pytest.mark.parametrize(("changed", "made"), [("same", ["a"]), ("new", ["a", "b"])])
@pytest.mark.parametrize(("kind", "loop"), [("http", "lanes"), ("once", "threads"), ("email", "list")])
def test_the_operator_says_whether_a_changed_act_is_the_same_or_new(stack, acts, kind, loop, changed, made):
    run = run_twice(stack, "retry", saying(acts, kind, "a"), saying(acts, kind, "b"), loop=loop, changed=changed)
    assert (run.status, acts.made(kind)) == ("completed", made)


def test_same_does_not_take_a_call_to_one_service_for_a_call_to_another(stack, acts):
    run = run_twice(stack, "retry", saying(acts, "http", "a"), saying(acts, "once", "a"), changed="same")
    assert (codes(run), acts.made("once")) == (["ROW_DIVERGED"], [])


@pytest.mark.parametrize(("changed", "made"), [("same", ["a"]), ("new", ["a", "b"])])
def test_resume_takes_the_operators_word_into_the_lanes(stack, acts, changed, made):
    words = ["a"]

    def row(order, ctx):
        acts.make("http", ctx, words[0])
        if words == ["a"]:
            raise Hold(3_600)

    define(stack, row, "lanes")
    stack.fire("bill")
    stack.drain()
    stack.pause("bill")
    stack.settle()
    words[0] = "b"
    stack.resume("bill", changed=changed)
    stack.settle()
    assert (stack.status("bill").status, acts.made("http")) == ("completed", made)


def test_emails_with_one_subject_are_told_apart_by_their_bodies(stack, acts):
    def send(bodies):
        return lambda ctx: [acts.make("email", ctx, body=body) for body in bodies]

    run = run_twice(stack, "retry", send("xy"), send("yx"))
    assert (run.status, run.warnings, len(stack.emails)) == ("completed", [], 2)


def test_an_item_that_had_acted_and_that_its_source_no_longer_gives_fails(stack, acts):
    items = [{"id": "ana", "terms": "x" * 150_000}]

    @stack.define
    def bill(data, ctx):
        def one(item):
            acts.make("http", ctx)
            items.clear()
            raise Hold(60)

        ctx.job.each_in(lambda cursor: sequence(items, cursor=cursor, key=lambda item: item["id"]), one)

    assert codes(night(stack)) == ["ROW_DIVERGED"]


def test_an_item_that_has_acted_and_finished_is_not_run_again_after_a_kill(stack):
    seen, die = [], once(stack.kill)

    def bill(order, ctx):
        seen.append(order["uid"])
        if order["uid"] != ONE:
            die()
        mark(ctx, order)

    define(stack, bill, "list", orders=2)
    assert (night(stack).done, seen.count(ONE)) == (2, 1)


def test_a_row_that_finished_ahead_of_a_held_one_is_not_run_again(stack):
    seen, is_second_done, wait = [], threading.Event(), once(Hold(60))

    def bill(order, ctx):
        seen.append(order["uid"])
        mail(ctx, order)
        if order["uid"] == ONE:
            assert is_second_done.wait(30)
            wait()
        is_second_done.set()

    define(stack, bill, "threads", orders=2)
    assert (night(stack).done, seen.count(TWO)) == (2, 1)


# Refusals


def with_fallback(acts, fallback):
    def pay(ctx):
        try:
            acts.make("once", ctx, "card a")
        except NotMade:
            fallback(ctx)

    acts.refused.add("card a")
    return pay


@pytest.mark.parametrize("way", WAYS)
def test_a_refused_card_is_not_asked_again_once_the_row_has_charged_another(stack, acts, way):
    pay = with_fallback(acts, saying(acts, "once", ["card b"]))
    run = run_twice(stack, way, pay, meanwhile=acts.refused.clear)
    assert (run.status, acts.made("once")) == ("completed", ["card b"])
    assert way == "replay" or "was not asked again" in run.warnings[0]


def test_the_operator_can_say_that_both_cards_are_wanted(stack, acts):
    pay = with_fallback(acts, saying(acts, "once", ["card b"]))
    run = run_twice(stack, "retry", pay, meanwhile=acts.refused.clear, changed="new")
    assert (run.status, acts.made("once")) == ("completed", ["card b", "card a"])


def test_a_refused_call_with_a_key_is_asked_again_whatever_came_of_one_with_another_key(stack, acts):
    def pay(ctx):
        for word in "ab":
            with suppress(NotMade):
                acts.make("once", ctx, word, key=word)

    acts.refused.add("a")
    run = run_twice(stack, "retry", pay, meanwhile=acts.refused.clear)
    assert (run.status, acts.made("once")) == ("completed", ["b", "a"])


def test_a_refused_write_is_asked_again_though_a_later_one_to_its_column_was_made(stack, acts):
    def grade(ctx):
        with suppress(ConditionFailed):
            ctx.sdk.update("vendors", ACCOUNT, {"grade": "gold"}, where={"balance": 7})
        ctx.sdk.update("vendors", ACCOUNT, {"grade": "checked"})

    run = run_twice(stack, "retry", grade, meanwhile=lambda: acts.edit_account(balance=7))
    assert (run.status, acts.account.grade) == ("completed", "checked")


def test_a_kill_just_after_a_refusal_leaves_no_doubt(stack, acts):
    die, acts.refused = once(stack.kill), {"a"}

    def pay(order, ctx):
        with suppress(NotMade):
            acts.make("once", ctx)
        die()

    define(stack, pay)
    assert night(stack).status == "completed"


def test_a_replay_gets_the_doubt_that_its_row_went_on_from(stack, acts):
    outage = [True]

    def pay_out(token):
        if outage:
            raise TimeoutError

    def pay(ctx):
        try:
            ctx.sdk.once("payout", pay_out, idempotent=True)
        except EffectInDoubt:
            acts.make("email", ctx, "Delayed")
        else:
            acts.make("email", ctx, "Paid")

    wait = once(Hold(60))
    define(stack, lambda order, ctx: (pay(ctx), outage.clear(), wait()))
    assert (codes(night(stack)), acts.made("email")) == (["EFFECT_IN_DOUBT"], ["Delayed"])


def test_a_replay_gets_a_refusal_as_it_was_raised(stack, acts):
    seen = []

    def pay(ctx):
        try:
            acts.make("once", ctx, "card a")
        except NotMade as error:
            seen.append((type(error), str(error)))
        try:
            ctx.sdk.update("vendors", ACCOUNT, {"closed": True}, where={"balance": 7})
        except ConditionFailed as error:
            seen.append((type(error), str(error)))
        acts.make("email", ctx)

    acts.refused.add("card a")
    run = run_twice(stack, "replay", pay, meanwhile=lambda: (acts.refused.clear(), acts.edit_account(balance=7)))
    assert (run.status, acts.made("once"), "closed" in acts.account) == ("completed", [], False)
    assert (len(seen), seen[:2]) == (4, seen[2:])


def test_a_retry_asks_again_and_after_a_success_need_not_come_to_the_email_about_the_refusal(stack, acts):
    def pay(ctx):
        try:
            acts.make("once", ctx, "card a")
        except NotMade:
            acts.make("email", ctx, "Declined")
        else:
            acts.make("email", ctx, "Paid")

    acts.refused.add("card a")
    run = run_twice(stack, "retry", pay, meanwhile=acts.refused.clear)
    assert (run.status, acts.made("once"), acts.made("email")) == ("completed", ["card a"], ["Declined", "Paid"])


def test_a_row_that_holds_after_a_refusal_asks_again(stack, acts):
    pay = with_fallback(acts, lambda ctx: None)
    run = run_twice(stack, "replay", pay, meanwhile=acts.refused.clear)
    assert (run.status, acts.made("once")) == ("completed", ["card a"])


def test_a_row_cannot_repeat_a_call_in_doubt_with_other_content(stack, acts):
    def insist(order, ctx):
        for word in "ab":
            with suppress(Exception):
                acts.make("http", ctx, word)

    define(stack, insist)
    stack.faults.lose_answer(service="http")
    assert (codes(night(stack)), acts.made("http")) == (["EFFECT_IN_DOUBT"], ["a"])


def test_a_row_with_a_payment_in_doubt_makes_no_other_act(stack, acts):
    def carry_on(order, ctx):
        for kind in ("stripe", "http"):
            with suppress(Exception):
                acts.make(kind, ctx)

    define(stack, carry_on)
    stack.stripe.force("lost", "lost", "lost")
    assert (night(stack).failed, acts.made("stripe"), acts.made("http")) == (1, ["a"], [])


# Acts that have only their order


def in_a_series(acts, kind, words):
    return saying(acts, kind, words, **({"name": "payout"} if kind == "once" else {}))


@pytest.mark.parametrize("kind", ["once", "add", "create"])
def test_a_retry_of_an_unchanged_row_goes_on_with_acts_that_have_only_their_order(stack, acts, kind):
    run = run_twice(stack, "retry", in_a_series(acts, kind, "a"), in_a_series(acts, kind, "ab"))
    assert (run.status, len(acts.made(kind))) == ("completed", 2)


@pytest.mark.parametrize(("way", "kind"), [("retry", "once"), ("retry", "add"), ("retry", "create"), ("block", "once")])
def test_if_the_row_has_changed_it_stops_before_a_further_act_that_has_only_its_order(stack, acts, way, kind):
    first, second = in_a_series(acts, kind, "a"), in_a_series(acts, kind, "ba")
    run = run_twice(stack, way, first, second, meanwhile=lambda: edit(stack, note="mended"))
    assert (codes(run), acts.made(kind)) == (["ROW_DIVERGED"], ["a"])


def test_a_changed_read_also_stops_a_further_act_that_has_only_its_order(stack, acts):
    def text_all(ctx):
        in_a_series(acts, "once", ctx.sdk.read("vendors", ACCOUNT)["phones"])(ctx)

    acts.edit_account(phones=["b"])
    run = run_twice(stack, "retry", text_all, meanwhile=lambda: acts.edit_account(phones=["a", "b"]))
    assert (codes(run), acts.made("once")) == (["ROW_DIVERGED"], ["b"])


@pytest.mark.parametrize("way", ["retry", "block"])
def test_a_changed_row_that_comes_to_fewer_of_them_fails_since_one_may_have_been_dropped(stack, acts, way):
    first, second = in_a_series(acts, "once", "ab"), in_a_series(acts, "once", "c")
    run = run_twice(stack, way, first, second, meanwhile=lambda: edit(stack, note="mended"))
    assert (codes(run), acts.made("once")) == (["ROW_DIVERGED"], ["a", "b"])
    assert (retry(stack, changed="same").status, acts.made("once")) == ("completed", ["a", "b"])


def test_a_read_that_was_replayed_does_not_look_changed_to_a_later_retry(stack, acts):
    wait, fail = once(Hold(60)), once(ValueError("The ledger is down."))

    def text_all(order, ctx):
        ctx.sdk.read("vendors", ACCOUNT)
        for word, then in zip("abc", (wait, fail, list), strict=True):
            acts.make("once", ctx, word, name="sms")
            then()

    define(stack, text_all)
    night(stack)
    assert (retry(stack).status, acts.made("once")) == ("completed", ["a", "b", "c"])


@pytest.mark.parametrize("uid", ["generated", "from sdk.uuid"])
def test_a_create_has_only_its_order_wherever_its_uid_comes_from(stack, acts, uid):
    def create(words):
        def book(ctx):
            for word in words:
                key = {} if uid == "generated" else {"uid": ctx.sdk.uuid()}
                ctx.sdk.create("charges", {"org_uid": "org-1", "word": word, **key})

        return book

    run = run_twice(stack, "retry", create("a"), create("bc"))
    assert (codes(run), acts.made("create")) == (["ROW_DIVERGED"], ["a"])


def test_an_add_that_has_moved_into_a_transaction_is_not_taken_for_a_new_one(stack, acts):
    def together(ctx):
        ctx.sdk.with_transaction(lambda: (acts.make("add", ctx), mark(ctx, ONE)))

    run = run_twice(stack, "retry", saying(acts, "add", "a"), together)
    assert (codes(run), acts.account.balance) == (["ROW_DIVERGED"], 1)


def test_a_call_in_a_block_is_not_held_up_by_one_outside_that_has_only_its_order(stack, acts):
    def text(ctx):
        acts.make("once", ctx, "a", name="sms")

    def text_both(ctx):
        text(ctx)
        ctx.sdk.with_idempotency("sms:b", lambda: acts.make("once", ctx, "b", name="sms"))

    run = run_twice(stack, "retry", text, text_both, meanwhile=lambda: edit(stack, note="mended"))
    assert (run.status, acts.made("once")) == ("completed", ["a", "b"])


def test_a_block_for_each_call_tells_them_apart(stack, acts):
    def text(phones):
        def send(ctx, phone):
            ctx.sdk.with_idempotency(f"sms:{phone}", lambda: acts.make("once", ctx, phone, name="sms"))

        return lambda ctx: [send(ctx, phone) for phone in phones]

    run = run_twice(stack, "retry", text("b"), text("ab"), meanwhile=lambda: edit(stack, note="mended"))
    assert (run.status, acts.made("once")) == ("completed", ["b", "a"])


# Reads and writes


def debit(cents):
    def take(ctx):
        ctx.sdk.update("vendors", ACCOUNT, {"balance": ctx.sdk.read("vendors", ACCOUNT)["balance"] - cents})

    return take


def test_a_retry_makes_a_plain_update_again_with_its_new_values_as_if_the_first_had_not_been_made(stack, acts):
    assert (run_twice(stack, "retry", debit(10), debit(30)).status, acts.account.balance) == ("completed", -30)


@pytest.mark.parametrize("loop", ["each", "list", "lanes"])
def test_an_update_stands_as_made_if_another_writer_has_changed_its_column_since(stack, acts, loop):
    run = run_twice(stack, "retry", debit(10), loop=loop, meanwhile=lambda: acts.edit_account(balance=90))
    assert (run.status, acts.account.balance) == ("completed", 90)
    assert "was not made again" in run.warnings[0]


def test_a_retry_that_is_killed_as_it_makes_an_update_again_still_makes_it(stack, acts):
    def arm():
        stack.faults.kill_before(table="vendors", operation="UpdateItem")

    run = run_twice(stack, "retry", debit(10), debit(30), meanwhile=arm)
    assert (run.status, acts.account.balance) == ("completed", -30)


def test_a_retry_spares_another_writer_who_comes_just_before_its_update(stack, acts):
    def arm():
        stack.faults.run_before(lambda: acts.edit_account(balance=90), table="vendors", operation="UpdateItem")

    run = run_twice(stack, "retry", debit(10), debit(30), meanwhile=arm)
    assert (run.status, acts.account.balance) == ("completed", 90)


def test_a_replay_spares_another_writer_who_came_after_an_update_whose_answer_was_lost(stack, acts):
    define(stack, lambda order, ctx: debit(10)(ctx))
    stack.faults.kill_after(table="vendors", operation="UpdateItem")
    stack.fire("bill")
    acts.edit_account(balance=90)
    stack.settle()
    assert (stack.run("bill").status, acts.account.balance) == ("completed", 90)


def test_a_row_that_has_seen_a_write_which_could_not_be_hidden_does_not_build_on_it(stack, acts):
    def set_blindly(ctx):
        ctx.sdk.update("vendors", ACCOUNT, {"balance": -10})

    assert (run_twice(stack, "retry", set_blindly, debit(10)).status, acts.account.balance) == ("completed", -10)


def test_an_update_is_not_made_again_over_the_rows_own_later_add(stack, acts):
    def open_with(balance):
        return lambda ctx: (ctx.sdk.update("vendors", ACCOUNT, {"balance": balance}), acts.make("add", ctx))

    assert (run_twice(stack, "retry", open_with(10), open_with(20)).status, acts.account.balance) == ("completed", 11)


def test_a_replayed_list_does_not_give_a_row_again_that_has_since_moved_further_down(stack, acts):
    rows = [row | {"vendor_uid": ACCOUNT} for row in fill.payments(2)]
    stack.fill("payments", rows)
    seen = []

    def read(how_many):
        def each_payment(ctx):
            seen.clear()
            for payment in islice(ctx.sdk.read_list("payments", {"vendor_uid": ACCOUNT}), how_many):
                seen.append(payment["uid"])
                acts.make("email", ctx, payment["uid"])

        return each_payment

    def move():
        stack.fill("payments", [stack.rows("payments")[0] | {"created_at": "2099-01-01T00:00:00Z"}])

    run_twice(stack, "replay", read(1), read(3), meanwhile=move)
    assert seen == [row["uid"] for row in rows]


def test_an_update_of_other_columns_is_another_act(stack, acts):
    def note(column):
        return lambda ctx: ctx.sdk.update("vendors", ACCOUNT, {column: True})

    assert run_twice(stack, "retry", note("warned"), note("closed")).status == "completed"
    assert (acts.account.warned, acts.account.closed) == (True, True)


def test_a_row_that_an_operator_put_back_in_the_filter_leaves_it_again(stack):
    def bill(ctx):
        mark(ctx, ONE)

    run = run_twice(stack, "retry", bill, meanwhile=lambda: edit(stack, status="unbilled"))
    assert (run.status, stored(stack).status) == ("completed", "billed")


def test_a_retry_does_not_overwrite_a_cancellation_that_came_after_its_own_update(stack, acts):
    def bill(ctx):
        acts.make("http", ctx)
        mark(ctx, ONE)

    run_twice(stack, "retry", bill, meanwhile=lambda: edit(stack, status="cancelled"))
    assert stored(stack).status == "cancelled"


def test_a_create_that_was_refused_just_before_a_kill_is_not_taken_for_made(stack):
    stack.fill("charges", [{"uid": "fee", "org_uid": "org-1"}])
    stack.faults.kill_after(table="charges", operation="PutItem", optional=True)
    define(stack, lambda order, ctx: ctx.sdk.create("charges", dict(stack.rows("charges")[0])))
    assert codes(night(stack)) == [ConditionFailed.code]


def test_a_row_that_deleted_itself_and_was_put_back_is_deleted_again(stack):
    def put_back():
        stack.fill("orders", fill.orders(1))

    run = run_twice(stack, "retry", lambda ctx: ctx.sdk.delete("orders", ONE), meanwhile=put_back)
    assert (run.status, stack.rows("orders")) == ("completed", [])


@pytest.mark.parametrize("way", ["replay", "retry"])
def test_a_row_that_runs_again_sees_its_own_writes_only_once_it_has_come_to_them(stack, acts, way):
    stack.fill("payments", [row | {"vendor_uid": ACCOUNT, "status": "paid"} for row in fill.payments(5)])
    first, second, third, _, last = (row.uid for row in stack.rows("payments"))
    stack.fill("payments", [stack.rows("payments")[2] | {"status": "due"}])
    seen = []

    def look(ctx):
        paid = [row["uid"] for row in ctx.sdk.read_list("payments", {"vendor_uid": ACCOUNT, "status": "paid"})]
        account = ctx.sdk.read("vendors", ACCOUNT)
        seen.append((paid, account["balance"], account.get("note"), ctx.sdk.read("charges", "fee") is None))

    def tidy(ctx):
        look(ctx)
        ctx.sdk.update("payments", second, {"status": "archived"})
        ctx.sdk.update("payments", ctx.sdk.read("payments", third), {"status": "paid"})
        for uid in (first, last):
            ctx.sdk.delete("payments", uid)
        ctx.sdk.update("vendors", ACCOUNT, {"balance": 5, "note": "tidied"})
        ctx.sdk.create("charges", {"uid": "fee", "org_uid": "org-1"})
        look(ctx)

    assert run_twice(stack, way, tidy).status == "completed"
    assert (seen[0] != seen[1], seen[2:]) == (True, seen[:2])


@pytest.mark.parametrize(("way", "then"), [("replay", [0, 9]), ("retry", [9, 9])])
def test_a_replay_gets_its_recorded_reads_unless_they_are_live_and_a_retry_reads_afresh(stack, acts, way, then):
    seen = []

    def look(ctx):
        seen[:] = [ctx.sdk.read("vendors", ACCOUNT, live=live)["balance"] for live in (False, True)]
        acts.make("email", ctx)

    run_twice(stack, way, look, meanwhile=lambda: acts.edit_account(balance=9))
    assert seen == then


def test_a_replay_asks_no_service_for_its_recorded_reads_and_repeats_those_after_its_last_act(stack, acts):
    def look(ctx):
        ctx.sdk.http("sms").get("/before")
        acts.make("email", ctx)
        ctx.sdk.http("sms").get("/after")

    run_twice(stack, "replay", look)
    assert [call.url.rpartition("/")[2] for call in stack.http.calls] == ["before", "after", "after"]


def test_a_retry_sees_an_object_at_a_service_as_it_was_before_the_rows_own_call(stack):
    stack.http.answer("GET", "/invoices/1", json=lambda call: {"is_paid": len(stack.http.calls) > 1})
    seen = []

    def pay(ctx):
        seen.append(ctx.sdk.http("sms").get("/invoices/1").json()["is_paid"])
        ctx.sdk.http("sms").post("/invoices/1/pay")

    run_twice(stack, "retry", pay)
    assert seen == [False, False]


@pytest.mark.parametrize("way", WAYS)
def test_an_id_and_a_time_that_went_into_a_call_are_given_again(stack, acts, way):
    def pay(ctx):
        acts.make("http", ctx, f"{ctx.sdk.uuid()} {ctx.sdk.now()}")

    assert (run_twice(stack, way, pay).status, len(acts.made("http"))) == ("completed", 1)


@pytest.mark.parametrize(("note", "failed"), [("x", []), ("y", ["ROW_DIVERGED"])])
def test_a_replay_stops_only_if_someone_else_changed_a_read_too_large_to_keep(stack, acts, note, failed):
    def sign(ctx):
        ctx.sdk.read("vendors", ACCOUNT)
        ctx.sdk.update("vendors", ACCOUNT, {"balance": 1})

    acts.edit_account(terms="x" * 150_000)
    run = run_twice(stack, "replay", sign, meanwhile=lambda: acts.edit_account(terms=note * 150_000))
    assert codes(run) == failed


@pytest.mark.parametrize(("note", "failed"), [("x", []), ("y", ["ROW_DIVERGED"])])
def test_a_row_too_large_to_keep_is_replayed_only_if_it_is_as_it_was(stack, note, failed):
    wait = once(Hold(60))
    define(stack, lambda order, ctx: (mail(ctx, order), wait()))
    edit(stack, terms="x" * 150_000)
    stack.fire("bill")
    edit(stack, terms=note * 150_000)
    stack.settle()
    assert (codes(stack.run("bill")), len(stack.emails)) == (failed, 1)


@pytest.mark.parametrize("kind", ["add", "create"])
def test_a_write_whose_answer_was_lost_is_made_once(stack, acts, kind):
    define(stack, lambda order, ctx: acts.make(kind, ctx))
    stack.faults.kill_after(
        table="vendors" if kind == "add" else "charges",
        where=lambda call: call.operation in ("PutItem", "UpdateItem", "TransactWriteItems"),
    )
    assert (night(stack).status, acts.made(kind)) == ("completed", ["a"])


# Keys and blocks


def test_an_email_with_a_key_is_the_same_email_in_a_replay_whoever_it_is_now_for(stack, acts):
    first, second = saying(acts, "email", "a", key="1"), saying(acts, "email", "a", key="1", to="bo@example.com")
    assert (run_twice(stack, "replay", first, second).status, len(stack.emails)) == ("completed", 1)


def test_a_replay_may_come_to_a_key_that_was_used_before_and_that_it_had_skipped(stack, acts):
    stack.define(lambda data, ctx: acts.make("email", ctx, "a", key="1"), name="greet")
    stack.run_to_end("greet")
    first = saying(acts, "http", "b")
    run = run_twice(stack, "replay", first, lambda ctx: (acts.make("email", ctx, "a", key="1"), first(ctx)))
    assert (run.status, acts.made("email"), acts.made("http")) == ("completed", ["a"], ["b"])


def test_a_transaction_with_a_block_in_it_is_the_same_transaction_in_a_replay(stack, acts):
    def book(ctx):
        acts.make("add", ctx)
        ctx.sdk.with_idempotency("fee", lambda: acts.make("create", ctx))

    run = run_twice(stack, "replay", lambda ctx: ctx.sdk.with_transaction(lambda: book(ctx)))
    assert (run.status, acts.made("add"), acts.made("create")) == ("completed", ["a"], ["a"])


@pytest.mark.parametrize("kind", ["http", "once", "email"])
def test_an_act_with_a_key_goes_by_its_key(stack, acts, kind):
    def keyed(word, key):
        return lambda ctx: acts.make(kind, ctx, word, key=key, **({"name": "payout"} if kind == "once" else {}))

    run = run_twice(stack, "retry", keyed("a", "1"), lambda ctx: (keyed("b", "2")(ctx), keyed("c", "1")(ctx)))
    assert (run.status, acts.made(kind)) == ("completed", ["a", "b"])


@pytest.mark.parametrize("kind", ["http", "email"])
def test_the_run_says_so_if_another_job_has_used_a_key_for_other_content(stack, acts, kind):
    stack.define(lambda data, ctx: acts.make(kind, ctx, "Welcome", key=ONE), name="greet")
    stack.run_to_end("greet")
    define(stack, lambda order, ctx: acts.make(kind, ctx, "Receipt", key=order["uid"]))
    assert "'greet' has used the same key=" in night(stack).warnings[0]
    assert acts.made(kind) == ["Welcome"]


def test_the_calls_of_a_block_that_has_committed_are_forgotten_with_its_key(stack, acts):
    def bill(order, ctx):
        def work():
            for kind in (*EFFECTS, "add"):
                acts.make(kind, ctx)

        ctx.sdk.with_idempotency("dues", work, keep_days=2)

    define(stack, bill)
    for times in (1, 1, 2):
        assert stack.run_to_end("bill").status == "completed"
        assert {len(acts.made(kind)) for kind in (*EFFECTS, "add")} == {times}
        stack.advance(1.1 * DAY)


def test_a_block_that_was_left_open_keeps_its_calls_past_its_keys_time(stack, acts):
    fail = once(ValueError("The ledger is down."))

    def bill(order, ctx):
        ctx.sdk.with_idempotency("dues", lambda: (acts.make("http", ctx), fail()), keep_days=1)

    define(stack, bill)
    night(stack)
    stack.advance(3 * DAY)
    assert (night(stack).status, acts.made("http")) == ("completed", ["a"])


def test_a_row_sees_what_another_worker_has_made_in_its_block_before_it_makes_more(stack, acts):
    def pay(ctx, name):
        ctx.sdk.http("sms").get("/rates")
        acts.make("once", ctx, name)
        raise ValueError("The ledger is down.")

    stack.define(lambda data, ctx: ctx.sdk.with_idempotency("dues", lambda: pay(ctx, "by card")), name="collect")
    define(stack, lambda order, ctx: ctx.sdk.with_idempotency("dues", lambda: pay(ctx, "by bank")))
    stack.faults.run_after(lambda: stack.run_now("collect"), service="http")
    assert (codes(night(stack)), acts.made("once")) == (["ROW_DIVERGED"], ["by card"])


def test_a_block_that_swallows_a_doubt_does_not_commit(stack, acts):
    def bill(order, ctx):
        def work():
            with suppress(Exception):
                acts.make("http", ctx)
            ctx.sdk.update("vendors", ACCOUNT, {"balance": Add(1)})

        ctx.sdk.with_idempotency("dues", work)

    define(stack, bill)
    stack.faults.lose_answer(service="http")
    assert [codes(night(stack)), codes(night(stack))] == [["EFFECT_IN_DOUBT"]] * 2
    assert (acts.made("http"), acts.account.balance) == (["a"], 0)


@pytest.mark.parametrize("way", ["replay", "retry"])
def test_what_a_committed_block_counted_is_counted_once_when_its_row_runs_again(stack, acts, way):
    def bill(ctx):
        ctx.sdk.with_idempotency("dues", lambda: (acts.make("http", ctx), ctx.job.count("cents", 500)))

    run = run_twice(stack, way, bill)
    assert (run.status, run.counts, acts.made("http")) == ("completed", {"cents": 500}, ["a"])


@pytest.mark.parametrize("kind", ["http", "email", "add"])
def test_an_act_in_a_source_is_refused_before_the_first_row(stack, acts, kind):
    seen = []

    @stack.define
    def sync(data, ctx):
        def source(cursor):
            acts.make(kind, ctx)
            yield "ana", 1

        ctx.job.each_in(source, seen.append)

    assert "reads=" in stack.run_to_end("sync").error.message
    assert (seen, acts.made(kind)) == ([], [])
