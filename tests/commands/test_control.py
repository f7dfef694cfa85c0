"""Pause, cancel, resume and status."""

from datetime import timedelta

import pytest

from eachturn import job
from eachturn.errors import BadEvent


@pytest.fixture
def seen(stack):
    """The rows handled by `walk`: four, of six seconds each, two in a turn. `data` names an action sent in row 1."""
    seen = []

    @stack.define
    def walk(data, ctx):
        def handle(n):
            seen.append(n)
            if n == 1:
                for action in data:
                    assert stack.invoke({"action": action, "job": "walk"}).status == "running"
            stack.advance(6)

        ctx.job.each_in(lambda after: ((n, n) for n in range((after or 0) + 1, 5)), handle, page_size=2)

    return seen


def test_a_pause_between_turns_acts_at_once_and_resume_carries_on(stack, seen):
    stack.fire("walk")
    assert [stack.pause("walk").status for _ in "ab"] == ["paused"] * 2
    stack.drain()
    assert seen == [1, 2]
    assert stack.resume("walk").status == "queued"
    stack.drain()
    assert (stack.status("walk").status, seen) == ("completed", [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("actions", "status"),
    [(["pause"], "paused"), (["cancel"], "cancelled"), (["cancel", "pause"], "cancelled")],
)
def test_a_request_during_a_turn_is_noticed_at_the_next_checkpoint(stack, seen, actions, status):
    run = stack.fire("walk", data=actions)
    assert (run.status, run.done, seen, stack.queued) == (status, 1, [1], [])
    stack.resume("walk", force=True)
    stack.drain()
    assert (stack.run("walk").status, seen) == ("completed", [1, 2, 3, 4])


def test_a_cancel_is_honoured_when_its_turn_dies(stack):
    stack.define(lambda data, ctx: (stack.cancel("dies"), stack.kill()), name="dies")
    assert stack.run_to_end("dies").status == "cancelled"


def test_a_cancel_that_races_a_claim_is_not_lost(stack, seen):
    stack.run_now("walk", wait=False)
    stack.faults.run_before(lambda: stack.cancel("walk"), operation="PutItem")
    stack.drain()
    assert (stack.run("walk").status, seen) == ("cancelled", [])


def test_a_job_can_see_a_request_in_mid_row(stack):
    noticed = []

    @stack.define
    def polls(data, ctx):
        noticed.append(ctx.job.interrupted)
        stack.pause("polls")
        stack.advance(6)
        noticed.append(ctx.job.interrupted)
        return ctx.job.next(1)

    assert (stack.fire("polls").status, noticed) == ("paused", [False, True])


def test_a_pause_does_not_shorten_a_delay(stack):
    stack.define(lambda data, ctx: ctx.job.next(1, delay=7_200), name="later")
    due_at = stack.fire("later").due_at
    stack.pause("later")
    assert stack.resume("later").due_at == due_at


def test_a_cancelled_run_resumes_only_by_force_and_for_three_days(stack, seen):
    stack.fire("walk")
    stack.cancel("walk")
    with pytest.raises(BadEvent, match='"force": true'):
        stack.resume("walk")
    stack.advance(timedelta(days=3, hours=-1))
    assert stack.resume("walk", force=True).status == "queued"
    stack.cancel("walk")
    stack.advance(timedelta(days=3))
    with pytest.raises(BadEvent, match="more than 3 days"):
        stack.resume("walk", force=True)


def test_a_stopped_run_resumes_for_thirty_days_and_its_record_stays(stack):
    stack.define(job(max_turns=1)(lambda data, ctx: ctx.job.next(1)), name="stops")
    stack.fire("stops")
    stack.advance(timedelta(days=30, hours=-1))
    stack.resume("stops")
    stack.drain()
    stack.advance(timedelta(days=30))
    stack.sweep()
    with pytest.raises(BadEvent, match="only until"):
        stack.resume("stops", force=True)
    assert (stack.status("stops").turns, len(stack.notices)) == (2, 2)


@pytest.mark.parametrize("wait", [True, False])
def test_a_run_that_another_has_followed_resumes_only_by_force(stack, wait):
    stack.define(job(overlap="allow", max_turns=1)(lambda data, ctx: data or ctx.job.next(1)), name="daily")
    old, new = stack.fire("daily"), stack.run_now("daily", data="end", wait=wait)
    with pytest.raises(BadEvent, match=f"followed by run {new.run}"):
        stack.resume("daily", run=old.run)
    assert stack.resume("daily", force=True).run == old.run


def test_a_run_is_found_by_its_key_its_time_or_its_uid_and_else_the_newest_that_fits(stack, seen):
    first, skipped = stack.fire("walk", "2027-01-04T08:00:00Z"), stack.fire("walk")
    for name in (first.run, first.run_uid, "2027-01-04T09:00:00+01:00"):
        assert stack.status("walk", run=name).run == first.run
    assert stack.status("walk").run == skipped.run
    assert stack.pause("walk").run == stack.resume("walk").run == first.run


def test_an_action_that_does_not_apply_says_why_and_changes_nothing(stack, seen):
    run = stack.run_to_end("walk")
    for action in (stack.pause, stack.cancel, stack.resume):
        for name in (None, run.run, "yesterday", "0001-01-01T00:00:00+05:00"):
            with pytest.raises(BadEvent, match="is completed"):
                action("walk", run=name)
        with pytest.raises(BadEvent, match=r"'wolk' has no runs.*walk"):
            action("wolk")
    assert stack.runs() == [run]
