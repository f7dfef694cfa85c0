"""`ctx.job.start`, `after=`, the event at a run's end, and backfill."""

import json
import os
from dataclasses import dataclass

import pytest

from eachturn import BadEvent, job
from eachturn.testing.snapshot import Snapshot

DAYS = [f"2026-12-0{day}T02:00:00.000Z" for day in (1, 2, 3)]


@dataclass
class Number:
    n: int


def numbers(count):
    return lambda cursor: ((n, n + 1) for n in range(cursor or 0, count))


def results(stack, name):
    return sorted((run.status, run.result) for run in stack.runs(name))


def backfill(stack, days=DAYS, **fields):
    return stack.invoke({"action": "backfill", "job": "daily", "firings": [{"time": day} for day in days], **fields})


def test_rows_start_a_job_once_and_a_follower_waits_for_the_retry_that_completes(stack):
    broken = [1]

    @stack.define
    @job(params=Number)
    def child(params, ctx):
        return params.n if ctx.job.position else ctx.job.next("end")

    @stack.define
    def bill(data, ctx):
        def handle(n):
            ctx.job.start("child", Number(n))
            assert n not in broken

        ctx.job.each_in(numbers(3), handle)
        ctx.job.start("child", {"n": 10 + len(broken)})
        return {"left": len(broken)}

    stack.define(job(after="bill")(lambda data, ctx: [ctx.job.org, ctx.job.after.result]), name="report")
    assert [start.data.n for start in stack.try_job("bill").starts] == [0, 1, 2, 11]
    assert stack.runs() == []
    assert stack.fire("bill", org="a").status == "partial"
    stack.drain()
    assert stack.runs("report") == []
    broken.clear()
    stack.retry_failed("bill")
    stack.drain()
    assert results(stack, "child") == [("completed", n) for n in (0, 1, 2, 11)]
    assert results(stack, "report") == [("completed", ["a", {"left": 0}])]


def test_a_start_that_cannot_be_made_fails_its_caller(stack):
    stack.define(job(params=Number)(lambda params, ctx: None), name="child")
    asked = [{"params": {"m": 1}}, {"params": {"n": 1}, "org": "b"}]

    @stack.define
    def parent(data, ctx):
        ctx.job.each_in(numbers(2), lambda n: ctx.job.start("child", **asked[n]))
        ctx.job.start("chlid")

    run = stack.fire("parent", org="a")
    assert [failure.code for failure in run.failures] == ["BAD_PARAMS", "OUT_OF_REACH"]
    assert "Did you mean child?" in run.error.message
    assert stack.runs("child") == []


def test_a_cycle_ends_and_a_missing_follower_fails_only_itself(stack):
    stack.define(job(after="pong")(lambda data, ctx: None), name="ping")
    stack.define(job(after="ping")(lambda data, ctx: None), name="pong")
    os.environ["EACHTURN_FOLLOWERS"] += ",ping>gone"
    stack.fire("ping")
    stack.drain()
    assert {run.job: run.status for run in stack.runs()} == {
        "ping": "completed",
        "pong": "completed",
        "gone": "stopped",
    }
    assert len(stack.runs()) == 3


@pytest.mark.parametrize(
    ("code", "status", "tries"), [("AccessDeniedException", 400, 1), ("InternalException", 500, 3)]
)
def test_the_event_at_the_end_is_tried_again_only_if_that_can_help_and_never_fails_the_run(stack, code, status, tries):
    os.environ["EACHTURN_EVENT_BUS"] = "default"
    stack.define(lambda data, ctx: None, name="work")
    stack.faults.refuse(code, status=status, operation="PutEvents", times=min(tries, 2))
    run = stack.run_to_end("work", org="a")
    sent = [json.loads(call.params["Entries"][0]["Detail"]) for call in stack.calls if call.operation == "PutEvents"]
    assert [(one["run"], one["org"], one["status"]) for one in sent] == [(run.run, "a", "completed")] * tries
    assert (run.status, stack.errors) == ("completed", [])


@pytest.fixture
def daily(stack):
    """Deploys `daily`, of two turns, and returns the day of each turn taken."""
    turns = []

    @stack.define
    @job(overlap="allow")
    def daily(data, ctx):
        turns.append(ctx.job.window_start.day)
        return ctx.job.position or ctx.job.next("end")

    return turns


def test_a_backfill_runs_the_missing_firings_one_after_another_however_often_it_is_sent(stack, daily):
    stack.run_to_end("daily", scheduled_time=DAYS[1])
    assert [one.missing for one in backfill(stack, dry_run=True).firings] == [True, False, True]
    assert len(stack.runs()) == 1
    for _ in range(2):
        answer = backfill(stack, DAYS[::-1])
        assert (answer.current, answer.pending) == (DAYS[0], 1)
    stack.drain()
    assert backfill(stack).current is None
    assert daily == [2, 2, 1, 1, 3, 3]


def test_a_backfill_is_cancelled_as_a_whole_and_can_be_sent_again(stack, daily):
    cancel = {"action": "cancel_backfill", "job": "daily", "org": "a"}
    backfill(stack, org="a")
    stack.take_turn()
    stack.take_turn()
    assert stack.invoke(cancel).dropped == 1
    stack.settle()
    assert daily == [1, 1]
    with pytest.raises(BadEvent, match="no backfill under way"):
        stack.invoke(cancel)
    backfill(stack, org="a")
    stack.drain()
    assert daily == [1, 1, 2, 2, 3, 3]


def test_a_backfill_runs_a_skipped_firing_and_does_not_get_tonights_skipped(stack):
    stack.define(lambda data, ctx: ctx.job.position or ctx.job.next("end"), name="daily")
    assert [stack.fire("daily", day).status for day in DAYS[:2]] == ["queued", "skipped"]
    stack.drain()
    backfill(stack)
    stack.take_turn()
    assert stack.fire("daily").status == "waiting"
    stack.drain()
    assert [run.status for run in stack.runs()] == ["completed"] * 4


def after_each_kill(stack, send):
    """Yields once for each write, killed just after it. A kill at a read leaves what a kill at the last write does."""

    def writes(call):
        return call.operation not in ("GetItem", "Query")

    start, nth = Snapshot(stack), 0
    while True:
        kill = stack.faults.kill_after(nth := nth + 1, where=writes, optional=True)
        if send() is None:
            send()
        stack.settle()
        yield
        if not kill.hits:
            assert nth > 8
            return
        stack.faults.clear()
        start.restore()


@pytest.mark.slow
def test_a_kill_at_every_call_of_a_chain_starts_each_run_once(stack):
    stack.define(lambda data, ctx: data["n"], name="child")
    stack.define(job(after="bill")(lambda data, ctx: ctx.job.after.result), name="report")

    @stack.define
    def bill(data, ctx):
        ctx.job.each_in(numbers(1), lambda n: ctx.job.start("child", {"n": n}))
        ctx.job.start("child", {"n": 1})
        return 7

    for _ in after_each_kill(stack, lambda: stack.fire("bill", DAYS[0])):
        ended = sorted((run.job, run.status, run.result) for run in stack.runs())
        assert ended == [(name, "completed", n) for name, n in (("bill", 7), ("child", 0), ("child", 1), ("report", 7))]


@pytest.mark.slow
def test_a_kill_at_every_call_of_a_backfill_starts_each_run_once_and_in_order(stack):
    began = []
    stack.define(lambda data, ctx: began.append((ctx.job.window_start.day, ctx.job.run_uid)), name="daily")
    for _ in after_each_kill(stack, lambda: backfill(stack, DAYS[:2])):
        assert [(run.run, run.status) for run in stack.runs()] == [(day, "completed") for day in DAYS[:2]]
        assert [day for day, _ in dict.fromkeys(began)] == [1, 2]
        began.clear()
