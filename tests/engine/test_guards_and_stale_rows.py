"""Every service gets the same protection: from a later run, from an outage, and from a row that has gone stale."""

from contextlib import suppress

import pytest
from journal.shop import (
    DAY,
    ONE,
    TWO,
    UNBILLED,
    codes,
    define,
    edit,
    finish,
    mail,
    mark,
    night,
    once,
    retry,
    stored,
)

from acts import ACCOUNT, CALLS
from eachturn import Add, App, Hold, Http, Table, Webhooks, job
from eachturn.enumerators import sequence

KINDS_AND_LOOPS = [("stripe", "each_in"), ("http", "each"), ("http", "lanes"), ("once", "threads"), ("once", "list")]


def define_unfinished(stack, act, loop="each", **options):
    """Each row calls `act(order, ctx)` and then fails, until the list that this returns is cleared."""
    outage = [True]

    def row(order, ctx):
        act(order, ctx)
        if outage:
            raise ValueError("The ledger is down.")

    define(stack, row, loop, **options)
    return outage


def next_night(stack):
    stack.advance(DAY)
    return night(stack)


def calling(acts, kind, **options):
    return lambda order, ctx: acts.make(kind, ctx, order["uid"], **options)


# Unfinished rows


@pytest.mark.parametrize(("kind", "loop"), KINDS_AND_LOOPS)
def test_a_row_that_made_a_call_and_failed_is_guarded_until_it_is_finished(stack, acts, kind, loop):
    outage = define_unfinished(stack, calling(acts, kind), loop)
    first = night(stack)
    outage.clear()
    assert (codes(next_night(stack)), acts.made(kind)) == (["ROW_UNFINISHED"], [ONE])
    assert (retry(stack, run=first.run, force=True).status, acts.made(kind)) == ("completed", [ONE])
    assert (next_night(stack).status, acts.made(kind)) == ("completed", [ONE, ONE])


@pytest.mark.parametrize("kind", ["http", "once"])
def test_a_call_in_doubt_guards_its_row(stack, acts, kind):
    define(stack, calling(acts, kind))
    stack.faults.lose_answer(service=kind)
    assert (codes(night(stack)), codes(next_night(stack))) == (["EFFECT_IN_DOUBT"], ["ROW_UNFINISHED"])
    assert acts.made(kind) == [ONE]


@pytest.mark.parametrize(("method", "times"), [("PATCH", 1), ("PUT", 2), ("DELETE", 2)])
def test_a_patch_sets_a_guard_and_a_put_or_a_delete_does_not(stack, method, times):
    define_unfinished(stack, lambda order, ctx: ctx.sdk.http("sms").request(method, "/contacts/1"))
    night(stack)
    next_night(stack)
    assert len(stack.http.calls) == times


@pytest.mark.parametrize(
    ("kind", "options"), [("email", {}), ("http", {"repeatable": True}), ("once", {"repeatable": True})]
)
def test_an_email_or_a_repeatable_call_is_made_by_the_next_run_and_not_by_a_retry(stack, acts, kind, options):
    define_unfinished(stack, calling(acts, kind, **options))
    night(stack)
    retry(stack)
    assert acts.made(kind) == [ONE]
    assert (codes(next_night(stack)), acts.made(kind)) == (["ValueError"], [ONE, ONE])


@pytest.mark.parametrize("connection", [Http("https://hooks.example.com", repeatable=True), Webhooks(secret_id="key")])
def test_a_repeatable_connection_or_a_webhook_sets_no_guard(stack, connection):
    stack.deploy_app(App(tables={"members": Table("members")}, http={"hooks": connection}))

    @stack.define
    def bill(data, ctx):
        def tell(name):
            ctx.sdk.http("hooks").post("https://hooks.example.com/paid", json={"name": name})
            raise ValueError("The ledger is down.")

        ctx.job.each_in(lambda cursor: sequence(["ana"], cursor=cursor), tell)

    night(stack)
    assert (codes(next_night(stack)), len(stack.http.calls)) == (["ValueError"], 2)


def test_a_refused_call_sets_no_guard(stack, acts):
    acts.refused.add(ONE)
    define(stack, calling(acts, "once"))
    assert (codes(night(stack)), stack.client.unsettled()) == (["NOT_MADE"], [])
    acts.refused.clear()
    assert (next_night(stack).status, acts.made("once")) == ("completed", [ONE])


@pytest.mark.parametrize("by", ["key", "block"])
def test_a_call_with_a_key_or_in_a_block_sets_no_guard_so_another_key_is_another_call(stack, acts, by):
    month = ["May"]

    def pay(order, ctx):
        if by == "key":
            acts.make("http", ctx, month[0], key=month[0])
        else:
            ctx.sdk.with_idempotency(month[0], lambda: acts.make("http", ctx, month[0]))

    define_unfinished(stack, pay)
    night(stack)
    next_night(stack)
    month[0] = "June"
    assert (codes(next_night(stack)), acts.made("http")) == (["ValueError"], ["May", "June"])


@pytest.mark.parametrize("by", ["key", "block"])
def test_adding_a_key_or_a_block_later_lifts_no_guard(stack, acts, by):
    def pay(order, ctx):
        if by == "key":
            acts.make("http", ctx, ONE, key="May")
        else:
            ctx.sdk.with_idempotency("May", lambda: acts.make("http", ctx, ONE))

    define_unfinished(stack, calling(acts, "http"))
    night(stack)
    define(stack, pay)
    assert (codes(next_night(stack)), acts.made("http")) == (["ROW_UNFINISHED"], [ONE])


def test_a_guard_that_another_run_has_set_meanwhile_holds(stack, acts):
    def pay(order, ctx):
        acts.make("http", ctx, order["uid"])
        if order["uid"] == TWO:
            raise ValueError("The ledger is down.")

    define(stack, pay, orders=2, policy={"overlap": "allow"})
    stack.faults.run_after(lambda: stack.run_now("bill"), service="http")
    night(stack)
    assert sorted(code for run in stack.runs("bill") for code in codes(run))[-2:] == ["ROW_UNFINISHED", "ValueError"]
    assert acts.made("http") == [ONE, TWO]


def test_a_run_stores_its_guard_before_it_looks_for_an_overlapping_runs(stack, acts):
    def looks_for_guards(call):
        return call.operation == "Query" and "guarded#bill#" in repr(call.params)

    @stack.define
    @job(overlap="allow")
    def bill(data, ctx):
        ctx.job.each_in(lambda cursor: sequence([ONE], cursor=cursor, key=str), lambda uid: acts.make("http", ctx, uid))

    stack.faults.run_after(lambda: stack.run_now("bill"), where=looks_for_guards)
    night(stack)
    assert (acts.made("http"), [code for run in stack.runs("bill") for code in codes(run)]) == (
        [ONE],
        ["ROW_UNFINISHED"],
    )


def test_a_guard_lets_a_repeatable_call_through_and_stops_the_rows_next_call(stack, acts):
    outage = define_unfinished(stack, calling(acts, "http"))
    night(stack)
    outage.clear()
    define(stack, lambda order, ctx: (acts.make("once", ctx, repeatable=True), acts.make("http", ctx, key="May")))
    assert (codes(next_night(stack)), acts.made("once"), acts.made("http")) == (["ROW_UNFINISHED"], ["a"], [ONE])


def test_a_guard_holds_up_only_its_own_row(stack, acts):
    fail = once(ValueError("The ledger is down."))
    define(stack, lambda order, ctx: (acts.make("http", ctx, order["uid"]), fail()), orders=2)
    night(stack)
    assert ([failure.uid for failure in next_night(stack).failures], acts.made("http")) == ([ONE], [ONE, TWO, TWO])


@pytest.mark.parametrize(("key", "made"), [(None, ["ana"]), ("name", ["ana", "bo"])])
def test_if_the_unfinished_item_cannot_be_told_from_the_others_its_whole_step_is_guarded(stack, acts, key, made):
    due = [{"name": "ana", "iban": None}]

    @stack.define
    def bill(data, ctx):
        def pay(item):
            acts.make("once", ctx, item["name"])
            item["iban"].upper()

        ctx.job.each_in(lambda cursor: sequence(due, cursor=cursor, key=key and (lambda item: item[key])), pay)

    night(stack)
    due[:] = [{"name": "bo", "iban": "de1"}, {"name": "ana", "iban": "de2"}]
    assert (set(codes(next_night(stack))), acts.made("once")) == ({"ROW_UNFINISHED"}, made)


def test_a_row_that_one_step_left_unfinished_still_gets_the_calls_of_the_next_step(stack, acts):
    wait = once(Hold(60))

    @stack.define
    def bill(data, ctx):
        ctx.job.each("vendors", None, lambda row: (acts.make("http", ctx, "fee"), row["iban"]), name="fees")
        wait()
        ctx.job.each("vendors", None, lambda row: acts.make("http", ctx, "bonus"), name="bonuses")

    assert (codes(night(stack)), acts.made("http")) == (["KeyError"], ["fee", "bonus"])
    assert (set(codes(next_night(stack))), acts.made("http")) == ({"ROW_UNFINISHED"}, ["fee", "bonus"])


@pytest.mark.parametrize(("happened", "times"), [(True, 1), (False, 2)])
def test_a_guard_ends_if_its_call_is_found_not_to_have_happened_and_stays_if_it_did(stack, acts, happened, times):
    define(stack, calling(acts, "http"))
    stack.faults.lose_answer(service="http")
    night(stack)
    stack.advance(3_600)
    stack.client.settle("bill", row=ONE, happened=happened)
    next_night(stack)
    assert len(acts.made("http")) == times


# Five unfinished rows


@pytest.mark.parametrize(
    ("kind", "loop", "most"),
    [("stripe", "list", 5), ("once", "each", 5), ("once", "threads", 8), ("http", "lanes", 10)],
)
def test_a_run_stops_after_five_unfinished_rows_and_resume_and_retry_call_for_each_row_once(
    stack, acts, kind, loop, most
):
    outage = define_unfinished(stack, calling(acts, kind), loop, orders=14)
    run = night(stack)
    assert (run.status, run.error.code) == ("stopped", "JOB_ROWS_UNFINISHED")
    assert 5 <= len(acts.made(kind)) <= most
    outage.clear()
    stack.resume("bill")
    stack.settle()
    assert (retry(stack).status, sorted(acts.made(kind))) == ("completed", [row.uid for row in stack.rows("orders")])


def test_the_five_are_counted_across_pages_and_kills(stack, acts):
    define_unfinished(stack, calling(acts, "once"), orders=7, page_size=2)
    stack.crash(at_row="order-000004")
    assert (night(stack).error.code, len(acts.made("once"))) == ("JOB_ROWS_UNFINISHED", 5)


def test_a_run_that_is_resumed_in_the_outage_stops_again(stack, acts):
    define_unfinished(stack, calling(acts, "once"), orders=12)
    night(stack)
    stack.resume("bill")
    assert (finish(stack).status, len(acts.made("once")) <= 10) == ("stopped", True)


def test_a_finished_row_starts_the_count_again(stack, acts):
    def pay(order, ctx):
        acts.make("once", ctx, order["uid"])
        if order["uid"] != "order-000005":
            raise ValueError("The ledger is down.")

    define(stack, pay, orders=9)
    assert (night(stack).status, len(acts.made("once"))) == ("partial", 9)


@pytest.mark.parametrize("why", ["refused", "repeatable", "committed"])
def test_rows_that_fail_and_leave_no_call_unfinished_do_not_stop_the_run(stack, acts, why):
    def pay(order, ctx):
        if why == "committed":
            ctx.sdk.with_idempotency(order["uid"], lambda: acts.make("once", ctx))
        else:
            acts.make("once", ctx, why, repeatable=why == "repeatable")

    acts.refused.add("refused")
    define_unfinished(stack, pay, orders=6)
    assert (night(stack).failed, stack.run("bill").status) == (6, "partial")


def test_rows_that_an_earlier_run_left_unfinished_do_not_count(stack, acts):
    define_unfinished(stack, calling(acts, "once"), orders=6)
    night(stack)
    stack.resume("bill")
    stack.settle()
    assert (retry(stack).status, next_night(stack).status) == ("partial", "partial")
    assert len(acts.made("once")) == 6


# Rows that another writer has taken away


def cancel(stack, uid=ONE):
    return once(lambda: edit(stack, uid, status="cancelled"))


@pytest.mark.parametrize(
    ("kind", "loop"), [*((kind, "each") for kind in CALLS), ("http", "each_in"), ("once", "iterable")]
)
def test_a_row_that_left_the_filter_after_its_page_was_read_gets_no_call(stack, acts, kind, loop):
    cancel_the_second = cancel(stack, TWO)
    define(stack, lambda order, ctx: (cancel_the_second(), acts.make(kind, ctx, order["uid"])), loop, orders=2)
    run = night(stack)
    assert (run.status, run.done, acts.made(kind)) == ("completed", 1, [ONE])
    assert run.steps[0].passed_over == {"no_longer_matches": 1}


def test_a_row_that_was_deleted_gets_no_call_even_if_its_function_catches_everything(stack, acts):
    def pay(order, ctx):
        stack.client("dynamodb").delete_item(TableName=stack.table_name("orders"), Key={"uid": {"S": ONE}})
        for kind in ("http", "email"):
            with suppress(BaseException):
                acts.make(kind, ctx)

    define(stack, pay)
    assert (night(stack).steps[0].passed_over, acts.made("http"), acts.made("email")) == ({"deleted": 1}, [], [])


def test_a_row_that_has_taken_itself_out_of_the_filter_gets_its_call(stack, acts):
    define(stack, lambda order, ctx: (mark(ctx, order, "billing"), acts.make("http", ctx), mark(ctx, order)))
    assert (night(stack).done, acts.made("http"), stored(stack).status) == (1, ["a"], "billed")


@pytest.mark.parametrize(("before", "failed"), [("email", []), ("once", ["ROW_DIVERGED"])])
def test_after_a_break_a_cancelled_row_is_passed_over_or_fails_if_it_has_made_a_call(stack, acts, before, failed):
    wait = once(Hold(DAY))
    define(stack, lambda order, ctx: (acts.make(before, ctx), wait(), acts.make("http", ctx)))
    stack.fire("bill")
    edit(stack, status="cancelled")
    run = finish(stack)
    assert (run.done, codes(run), acts.made("http")) == (0, failed, [])
    if failed:
        assert (codes(retry(stack)), acts.made("http")) == (failed, [])


@pytest.mark.parametrize(("fresh", "sent"), [(False, 2), (True, 1)])
def test_an_email_goes_to_a_stale_row_unless_the_loop_is_fresh(stack, fresh, sent):
    cancel_the_second = cancel(stack, TWO)
    define(stack, lambda order, ctx: (cancel_the_second(), mail(ctx, order)), orders=2, fresh=fresh)
    assert (night(stack).status, len(stack.emails)) == ("completed", sent)


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize(("before", "failed"), [("email", []), ("http", ["ROW_DIVERGED"])])
def test_an_update_does_not_overwrite_the_writer_who_took_the_row_away(stack, acts, before, failed, together):
    def bill(order, ctx):
        acts.make(before, ctx)
        edit(stack, status="cancelled")
        if together:
            ctx.sdk.with_transaction(lambda: (mark(ctx, order), acts.make("add", ctx)))
        else:
            mark(ctx, order)

    define(stack, bill)
    run = night(stack)
    assert (run.done, codes(run), stored(stack).status, acts.made("add")) == (0, failed, "cancelled", [])


def test_an_add_and_an_update_of_other_columns_are_made_whoever_took_the_row_away(stack, acts):
    @stack.define
    def bill(data, ctx):
        def one(account):
            acts.edit_account(balance=50)
            ctx.sdk.update("vendors", ACCOUNT, {"balance": Add(1)})
            ctx.sdk.update("vendors", ACCOUNT, {"seen": True})

        ctx.job.each("vendors", {"balance": {"lt": 10}}, one)

    assert (night(stack).done, acts.account.balance, acts.account.seen) == (1, 51, True)


@pytest.mark.parametrize(("kind", "done"), [("email", 0), ("http", 1)])
def test_a_retry_passes_over_a_row_that_another_took_out_of_the_filter_unless_it_made_a_call(stack, acts, kind, done):
    outage = define_unfinished(stack, calling(acts, kind))
    night(stack)
    outage.clear()
    edit(stack, status="cancelled")
    run = retry(stack)
    assert (run.status, run.done, acts.made(kind)) == ("completed", done, [ONE])


def test_a_row_that_took_itself_out_of_the_filter_stays_failed_until_it_is_done(stack):
    outage = define_unfinished(stack, lambda order, ctx: mark(ctx, order))
    assert (night(stack).failed, retry(stack).failed) == (1, 1)
    outage.clear()
    assert retry(stack).done == 1


def test_a_repeatable_loop_repeats_no_call_after_a_kill(stack, acts):
    die = once(stack.kill)

    def bill(order, ctx):
        acts.make("http", ctx, order["uid"])
        die()
        mark(ctx, order)

    define(stack, bill, orders=2, repeatable=True)
    assert (night(stack).status, acts.made("http")) == ("completed", [ONE, TWO])
    assert [row for row in stack.rows("orders") if row.status == UNBILLED["status"]] == []
