"""`lanes=`: child runs over a parallel scan, which the parent sums and steers."""

import itertools
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from afresh import forget_runs
from eachturn import BadEvent, FailTurn, Hold
from invoicing import fill


@pytest.fixture
def wide(stack):
    """The job `wide`: a first step, 12 invoices in 3 lanes, then a summary email."""
    state = SimpleNamespace(seen=[], results=[], act=lambda row, ctx: None, options={"lanes": 3, "page_size": 2})
    state.uids = [row.uid for row in stack.fill("invoices", fill.invoices(12))]

    @stack.define(name="wide")
    def handler(data, ctx):
        def handle(invoice):
            state.act(invoice, ctx)
            state.seen.append(invoice["uid"])
            ctx.job.count("seen")

        ctx.sdk.send_email("billing", to="before@example.com", subject="Starting", body="Now.")
        ctx.job.each_in(lambda cursor: [("only", 1)], lambda item: None)
        result = ctx.job.each("invoices", {"status": "overdue"}, handle, **state.options)
        state.results.append(result)
        ctx.sdk.send_email("billing", to="after@example.com", subject="Done", body=f"{result.done}")
        return result.done

    return state


def family(stack):
    parent, *lanes = [run for run in stack.runs("wide") if run.status != "skipped"]
    return parent, lanes


def test_lanes_share_the_rows_and_the_parent_goes_on_once(stack, wide):
    waiting = stack.fire("wide")
    assert (waiting.status, waiting.lease, len(stack.queued)) == ("waiting", None, 3)
    assert stack.fire("wide").status == "skipped"
    stack.deliver_twice = True
    stack.drain()

    parent, lanes = family(stack)
    assert sorted(wide.seen) == wide.uids
    assert (parent.status, parent.summary, parent.turns, parent.counts) == (
        "completed",
        "13 done, 0 failed",
        2,
        {"seen": 12},
    )
    assert [(result.done, result.skipped) for result in wide.results] == [(12, False)]
    assert stack.recipients == ["before@example.com", "after@example.com"]
    assert (sum(lane.done for lane in lanes), all(lane.done for lane in lanes)) == (12, True)
    shown = stack.status("wide", run=parent.run).lanes
    assert [(lane["lane"], lane["status"]) for lane in shown] == [(n, "completed") for n in range(3)]


@pytest.mark.parametrize("later", [1, 5])
def test_changing_lanes_in_mid_run_skips_and_repeats_nothing(stack, wide, later):
    stack.fire("wide")
    stack.take_turn()
    wide.options["lanes"] = later
    stack.settle()
    assert (sorted(wide.seen), len(family(stack)[1])) == (wide.uids, 3)


def test_a_step_that_began_in_one_lane_stays_in_one(stack, wide):
    wide.options["lanes"] = 1
    stack.fire("wide")
    wide.options["lanes"] = 4
    stack.settle()
    assert (wide.seen, family(stack)[1]) == (wide.uids, [])


def test_failures_of_all_lanes_are_listed_and_retried(stack, wide):
    wide.act = lambda row, ctx: 1 / (row["uid"] not in wide.uids[:5])
    stack.fire("wide")
    stack.settle()
    parent, _ = family(stack)
    assert (parent.status, sorted(failure.uid for failure in parent.failures)) == ("partial", wide.uids[:5])
    assert len(wide.results[0].failures) == 5
    wide.act = lambda row, ctx: None
    stack.retry_failed("wide")
    stack.settle()
    assert (stack.status("wide").summary, sorted(wide.seen)) == ("5 done, 0 failed", wide.uids)


def test_lanes_that_stop_stop_the_parent_with_one_notice_and_resume_reaches_them_all(stack, wide):
    def refuse(row, ctx):
        raise FailTurn("The database is down.")

    wide.act = refuse
    stack.fire("wide")
    stack.settle()
    parent, lanes = family(stack)
    assert (parent.status, len(stack.notices), "database is down" in stack.notices[0].text) == ("stopped", 1, True)
    assert {lane.status for lane in lanes} == {"stopped", "paused"}
    wide.act = lambda row, ctx: None
    assert stack.resume("wide").status == "waiting"
    stack.settle()
    assert (family(stack)[0].status, sorted(wide.seen), len(stack.notices)) == ("completed", wide.uids, 1)


@pytest.mark.parametrize(("action", "status"), [("pause", "paused"), ("cancel", "cancelled")])
@pytest.mark.parametrize("cut_short", [False, True])
def test_pause_and_cancel_reach_every_lane_even_if_the_action_is_killed(stack, wide, action, status, cut_short):
    stack.fire("wide")
    if cut_short:
        stack.faults.kill_after(operation="PutItem", table="RunsTable")
    getattr(stack, action)("wide")
    stack.settle()
    parent, lanes = family(stack)
    assert (wide.seen, {run.status for run in (parent, *lanes)}) == ([], {status})
    with pytest.raises(BadEvent, match="is a lane"):
        stack.resume("wide", run=lanes[0].run)
    stack.resume("wide", force=True)
    stack.settle()
    assert (family(stack)[0].status, sorted(wide.seen)) == ("completed", wide.uids)


def test_lanes_share_the_rate(stack, wide):
    wide.options |= {"rate": 1, "page_size": 100}
    stack.fire("wide")
    started = time.time()
    stack.take_turn()
    assert len(wide.seen) > 1
    assert time.time() - started >= 3 * (len(wide.seen) - 1)


def test_a_try_takes_one_lane(stack, wide):
    assert (stack.try_job("wide").result, stack.runs()) == (2, [])


@pytest.mark.slow
def test_a_kill_at_any_write_to_a_run_or_nudge_loses_no_lane_and_emails_nobody_twice(stack):
    everyone = Counter(row.billing_email for row in stack.fill("invoices", fill.invoices(2)))

    @stack.define
    def mail(data, ctx):
        def remind(invoice):
            ctx.sdk.send_email("billing", to=invoice["billing_email"], subject="Overdue", body="Please pay.")

        ctx.job.each("invoices", {}, remind, lanes=2)

    def is_write(call):
        return call.operation == "SendMessage" or (call.operation == "PutItem" and call.table == "RunsTable")

    for nth in itertools.count(1):
        forget_runs(stack)
        earlier, fault = len(stack.recipients), stack.faults.kill_before(nth, where=is_write, optional=True)
        stack.fire("mail")
        stack.settle()
        parent = [run for run in stack.runs("mail") if run.parent is None][-1]
        assert (parent.status, parent.done, Counter(stack.recipients[earlier:])) == ("completed", 2, everyone), nth
        if not fault.hits:
            break
    assert nth > 12


@pytest.mark.parametrize("lanes", [1, 2])
def test_a_lane_sees_the_failures_of_an_earlier_step(stack, lanes):
    bad, suspended = stack.fill("invoices", fill.invoices(3))[0].uid, []

    @stack.define
    def two(data, ctx):
        warned = ctx.job.each("invoices", {}, lambda row: 1 / (row["uid"] != bad), name="warn")
        spare = {failure.uid for failure in warned.failures}
        ctx.job.each("invoices", {}, lambda row: row["uid"] in spare or suspended.append(row["uid"]), lanes=lanes)

    stack.run_to_end("two")
    assert (len(suspended), bad in suspended) == (2, False)


@pytest.mark.parametrize("lanes", [1, 3])
def test_max_failures_counts_the_whole_step(stack, lanes):
    stack.fill("invoices", fill.invoices(18))
    stack.define(
        lambda data, ctx: ctx.job.each("invoices", {}, lambda row: 1 / 0, lanes=lanes, max_failures=10, page_size=2),
        name="bad",
    )
    run = stack.run_to_end("bad")
    assert (run.status, len(stack.notices)) == ("stopped", 1), run.summary


@pytest.mark.parametrize("lanes", [1, 2])
def test_a_row_may_take_a_new_status_when_its_index_is_named(stack, lanes):
    stack.fill("invoices", fill.invoices(2))

    @stack.define
    def close(data, ctx):
        def mark(row):
            ctx.sdk.update("invoices", row, {"status": "reminded"})

        ctx.job.each("invoices", {"status": "overdue"}, mark, index="by-status", lanes=lanes)

    run = stack.run_to_end("close")
    assert run.status == "completed", run.error


@pytest.mark.parametrize("lanes", [1, 2])
def test_a_cancelled_run_keeps_the_lock_until_its_lanes_have_stopped(stack, lanes):
    stack.fill("invoices", fill.invoices(4))

    @stack.define
    def mail(data, ctx):
        def remind(row):
            ctx.sdk.send_email("billing", to=row["billing_email"], subject="Overdue", body="Pay.")
            ctx.sdk.update("invoices", row, {"status": "reminded"})

        ctx.job.each("invoices", {"status": "overdue"}, remind, lanes=data["lanes"])

    def operator():
        stack.cancel("mail")
        stack.run_now("mail", data={"lanes": 1})

    stack.faults.run_before(operator, operation="SendEmail")
    stack.run_to_end("mail", data={"lanes": lanes})
    assert max(Counter(stack.recipients).values()) == 1


@pytest.mark.parametrize("trouble", [FailTurn("Down."), Hold(86_400, "Down.")], ids=["retrying", "held"])
def test_resume_ends_the_wait_of_lanes(stack, wide, trouble):
    def fail(row, ctx):
        raise trouble

    wide.act = fail
    stack.fire("wide")
    with pytest.raises(BadEvent, match="is waiting"):
        stack.resume("wide")
    while stack.take_turn():
        pass
    wide.act = lambda row, ctx: None
    stack.resume("wide")
    while stack.take_turn():
        pass
    assert (family(stack)[0].status, sorted(wide.seen)) == ("completed", wide.uids)


def test_a_deploy_can_lift_max_failures_before_a_resume(stack, wide):
    wide.act = lambda row, ctx: 1 / 0
    wide.options["max_failures"] = 1
    stack.fire("wide")
    stack.settle()
    assert family(stack)[0].error.code == "JOB_MAX_FAILURES"
    wide.options["max_failures"] = None
    stack.resume("wide")
    stack.settle()
    assert (family(stack)[0].status, family(stack)[0].failed) == ("partial", 12)


def test_a_sweep_that_read_the_parent_before_a_cancel_does_not_withdraw_it(stack, wide):
    def act(row, ctx):
        if not wide.seen:
            stack.advance(31)
            stack.faults.run_before(
                lambda: stack.cancel("wide"), operation="Query", where=lambda call: "#lane-" in str(call.params)
            )
            stack.sweep()

    wide.act, wide.options = act, {"lanes": 2}
    stack.fire("wide")
    stack.settle()
    assert (family(stack)[0].status, len(wide.seen)) == ("cancelled", 1)


def test_lanes_under_a_rate_start_one_after_another(stack, wide):
    starts = []
    wide.act = lambda row, ctx: starts.append(time.time())
    wide.options = {"lanes": 3, "rate": 0.01}
    stack.fire("wide")
    stack.settle()
    assert len(starts) == 12
    assert min(later - earlier for earlier, later in itertools.pairwise(starts)) > 50


def test_a_handler_that_returns_early_once_no_rows_are_left_is_told_so(stack):
    stack.fill("invoices", fill.invoices(2))

    @stack.define
    def wide(data, ctx):
        if list(ctx.sdk.read_list("invoices", {"status": "overdue"}, limit=1, live=True)):
            ctx.job.each("invoices", {"status": "overdue"}, lambda row: ctx.sdk.delete("invoices", row), lanes=2)

    stack.fire("wide")
    stack.settle()
    assert "must reach the loop even when no rows are left" in family(stack)[0].error.message


def refuse_writes_to_lanes(stack, lane="", **options):
    def to_a_lane(call):
        key = call.params["Item"]["run"]["S"]
        return "#lane-" in key and key.endswith(lane)

    return stack.faults.refuse(
        "AccessDeniedException", operation="PutItem", table="RunsTable", where=to_a_lane, **options
    )


@pytest.mark.parametrize("action", ["pause", "cancel"])
def test_a_running_lane_that_the_action_missed_halts_at_its_next_checkpoint(stack, wide, action):
    def act(row, ctx):
        if not wide.seen:
            refuse_writes_to_lanes(stack, times=2)
            getattr(stack, action)("wide")
        stack.advance(6)

    wide.act, wide.options = act, {"lanes": 2}
    stack.run_to_end("wide")
    assert len(wide.seen) == 1


def test_a_row_in_a_lane_that_the_cancel_missed_sees_that_it_is_interrupted(stack, wide):
    interrupted = []

    def act(row, ctx):
        refuse_writes_to_lanes(stack, times=2)
        stack.cancel("wide")
        stack.advance(6)
        interrupted.append(ctx.job.interrupted)

    wide.act, wide.options = act, {"lanes": 2}
    stack.run_to_end("wide")
    assert interrupted == [True]


def test_a_cancel_passes_a_lane_that_it_cannot_reach_and_the_sweep_finishes_it(stack, wide):
    stack.fire("wide")
    stack.pause("wide")
    refuse_writes_to_lanes(stack, "-00")
    stack.cancel("wide")
    assert [lane.status for lane in family(stack)[1]] == ["paused", "cancelled", "cancelled"]
    stack.advance(60)
    stack.sweep()
    assert {lane.status for lane in family(stack)[1]} == {"cancelled"}
    stack.advance(60)
    assert stack.sweep().looked_at == 0


def test_only_the_last_lane_to_end_reads_the_others(stack, wide):
    wide.options = {"lanes": 6}
    stack.fire("wide")
    stack.calls.clear()
    stack.drain()
    assert family(stack)[0].status == "completed"
    assert sum((call.operation, call.table) == ("Query", "RunsTable") for call in stack.calls) == 1


def test_counts_under_more_names_than_a_parent_keeps_are_summed_and_warned_of(stack, wide):
    wide.options = {"lanes": 12}
    wide.act = lambda row, ctx: [ctx.job.count(f"{len(stack.queued)}-{n}") for n in range(45)]
    stack.fire("wide")
    stack.drain()
    parent, _ = family(stack)
    assert (sum(parent.counts.values()), len(parent.counts)) == (12 * 46, 201)
    assert ["(other names)" in warning for warning in parent.warnings] == [True]
