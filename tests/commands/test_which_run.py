"""An action that names no run takes the one that the operator means, or asks."""

import pytest

from eachturn import BadEvent, job

LAST_YEAR, NEXT_YEAR = "2026-01-01T00:00:00Z", "2028-01-01T00:00:00Z"


def endless(stack, overlap):
    stack.define(job(overlap=overlap)(lambda data, ctx: ctx.job.next(1)), name="work")


def failing(stack):
    stack.define(lambda data, ctx: ctx.job.each_in(lambda _: [(0, 1)], lambda n: 1 / n).done, name="work")


def refusal(action, **fields):
    with pytest.raises(BadEvent) as raised:
        action("work", **fields)
    return raised.value.refusal


@pytest.mark.parametrize("action", ["status", "pause", "cancel"])
def test_the_run_that_is_sending_comes_before_the_one_queued_behind_it(stack, action):
    endless(stack, "queue")
    sending, _ = stack.fire("work"), stack.fire("work")
    assert getattr(stack, action)("work").run == sending.run


def test_a_test_stack_comes_to_rest_with_a_run_queued_behind_a_paused_one(stack):
    endless(stack, "queue")
    for action in (stack.fire, stack.fire, stack.pause):
        action("work")
    stack.settle(limit=10)
    assert [run.status for run in stack.runs()] == ["paused", "waiting"]


def test_a_second_pause_and_a_resume_stay_with_the_paused_run(stack):
    endless(stack, "queue")
    sending, _ = stack.fire("work"), stack.fire("work")
    assert [action("work").run for action in (stack.pause, stack.pause, stack.status, stack.resume)] == [
        sending.run
    ] * 4


def test_a_backfill_that_is_sending_comes_before_a_newer_run_that_has_stopped(stack):
    stack.define(job(max_turns=1)(lambda data, ctx: ctx.job.next(1)), name="work")
    stack.fire("work")
    backfill = stack.run_now("work", window_start=LAST_YEAR, wait=False)
    assert stack.status("work").run == stack.cancel("work").run == backfill.run


@pytest.mark.parametrize("action", ["pause", "cancel"])
def test_several_runs_that_are_sending_are_offered_as_choices(stack, action):
    endless(stack, "allow")
    keys = [stack.fire("work").run for _ in range(4)]
    refused = refusal(getattr(stack, action))
    assert (refused.code, sorted(refused.choices)) == ("WHICH_RUN", keys)
    assert {run.status for run in stack.runs()} == {"queued"}


def test_resume_takes_the_stopped_run_and_not_a_cancelled_one_that_never_began(stack):
    stack.define(job(overlap="queue", max_turns=2)(lambda data, ctx: ctx.job.next(1)), name="work")
    first = stack.fire("work")
    stack.cancel("work", run=stack.fire("work").run)
    stack.settle()
    assert stack.resume("work").run == first.run


def test_a_run_that_was_started_ahead_of_its_time_does_not_hide_tonights(stack):
    failing(stack)
    stack.run_now("work", window_start=NEXT_YEAR)
    stack.advance(60)
    tonight = stack.fire("work")
    assert stack.status("work").run == stack.retry_failed("work").parent == tonight.run


def test_a_run_for_other_data_is_not_taken_for_tonights(stack):
    failing(stack)
    tonight = stack.fire("work")
    stack.advance(60)
    backfill = stack.run_now("work", data={"since": 2020})
    assert refusal(stack.retry_failed).choices == (backfill.run, tonight.run)


@pytest.mark.parametrize("earlier_release", [False, True])
@pytest.mark.parametrize("backfill_is_later", [False, True])
def test_force_is_needed_after_a_run_that_was_started_later_whatever_its_time(
    stack, backfill_is_later, earlier_release
):
    failing(stack)
    times = [None, LAST_YEAR] if backfill_is_later else [LAST_YEAR, None]
    first, second = (stack.advance(60) or stack.run_now("work", window_start=time) for time in times)
    if earlier_release:
        key = {"pk": {"S": "lock"}, "sk": {"S": "work"}}
        stack.client("dynamodb").update_item(
            TableName=stack.table_name("LogTable"), Key=key, UpdateExpression="REMOVE latest"
        )
    assert refusal(stack.retry_failed, run=first.run).code == "NEEDS_FORCE"
    assert stack.retry_failed("work", run=second.run).parent == second.run


def test_a_forced_retry_of_an_old_run_counts_as_started_later(stack):
    failing(stack)
    old, new = stack.fire("work"), stack.fire("work")
    stack.retry_failed("work", run=old.run, force=True)
    stack.settle()
    assert [refusal(stack.retry_failed, run=run.run).code for run in (old, new)] == ["NEEDS_FORCE"] * 2
