"""Starting runs, and the queue that carries them on."""

import json
import time
from datetime import UTC, datetime

import pytest
import time_machine

from eachturn import App, Table

NINE = "2027-01-04T09:00:00Z"


@pytest.fixture
def seen(stack):
    """The rows handled by the job `walk`, which takes a turn for each of `data` rows."""
    seen = []

    @stack.define
    def walk(data, ctx):
        ctx.job.each_in(lambda after: ((n, n) for n in range((after or 0) + 1, data + 1)), seen.append, page_size=1)
        return ctx.job.window_start

    return seen


def test_one_scheduled_time_delivered_on_time_mid_run_and_after_the_end_is_one_run(stack, seen):
    first = stack.fire("walk", NINE, data=3)
    assert (first.status, first.turns, first.trigger, first.run) == ("queued", 1, "schedule", NINE[:-1] + ".000Z")
    stack.take_turn()
    assert stack.fire("walk", "2027-01-04T10:00:00+01:00", data=3).run_uid == first.run_uid
    stack.settle()
    ended = stack.runs()
    assert stack.fire("walk", NINE, data=3).status == "completed"
    assert stack.runs() == ended
    assert (len(ended), seen, stack.queued) == (1, [1, 2, 3], [])


@pytest.mark.parametrize("moment", ["run_before", "run_after"])
def test_two_deliveries_that_race_make_one_run(stack, seen, moment):
    race = getattr(stack.faults, moment)(lambda: stack.fire("walk", NINE, data=2), operation="TransactWriteItems")
    stack.fire("walk", NINE, data=2)
    stack.settle()
    assert race.hits
    assert ([run.status for run in stack.runs()], seen) == (["completed"], [1, 2])


def test_two_schedules_that_share_a_name_and_a_time_are_told_apart(stack, seen):
    stack.fire("walk", NINE, data=1)
    with pytest.raises(Exception, match="a `job` name of its own"):
        stack.fire("walk", NINE, data=2)
    assert stack.fire("other", NINE, handler="walk", data=1).status == "completed"


def test_run_now_takes_twenty_turns_and_the_queue_the_rest_past_lambdas_recursion_limit(stack, seen):
    answer = stack.run_now("walk", data=40)
    assert (answer.status, answer.turns, answer.done, len(stack.nudges)) == ("queued", 20, 20, 1)
    stack.drain()
    assert (stack.run("walk").status, stack.run("walk").turns, seen) == ("completed", 40, list(range(1, 41)))


def test_run_now_hands_over_to_the_queue_when_time_is_short(stack):
    @stack.define
    def slow(data, ctx):
        stack.advance(250)
        return "end" if ctx.job.position == 5 else ctx.job.next((ctx.job.position or 0) + 1)

    answer = stack.run_now("slow")
    assert (answer.status, answer.attempt, answer.turns) == ("queued", 0, 3)
    stack.drain()
    assert stack.run("slow").result == "end"


def test_run_now_without_waiting_takes_no_turn_and_is_safe_to_repeat_with_its_own_window_start(stack, seen):
    answers = [stack.run_now("walk", data=2, wait=False, window_start="2026-06-01T02:00:00.1239+02:00") for _ in "ab"]
    assert [(answer.status, answer.trigger) for answer in answers] == [("queued", "run_now")] * 2
    assert seen == []
    stack.drain()
    (run,) = stack.runs()
    assert (run.run, run.result, seen) == ("2026-06-01T00:00:00.123Z", run.run, [1, 2])


def test_two_run_nows_in_one_millisecond_are_two_runs(stack, seen):
    with time_machine.travel(datetime(2027, 2, 1, tzinfo=UTC), tick=False):
        assert stack.run_now("walk", data=1).run != stack.run_now("walk", data=1).run
    assert seen == [1, 1]


def test_every_nudge_delivered_twice_changes_nothing(stack, seen):
    stack.deliver_twice = True
    stack.fire("walk", data=5)
    while stack.take_turn():
        after_the_first = stack.run("walk")
        assert stack.take_turn()
        assert stack.run("walk") == after_the_first
    run = stack.run("walk")
    assert (run.status, run.turns, run.done, seen, len(stack.nudges)) == ("completed", 5, 5, [1, 2, 3, 4, 5], 4)


@pytest.mark.parametrize("moment", ["run_before", "run_after"])
def test_two_copies_of_a_nudge_that_race_take_one_turn(stack, seen, moment):
    stack.deliver_twice = True
    stack.fire("walk", data=3)
    race = getattr(stack.faults, moment)(stack.take_turn, operation="PutItem", table="RunsTable")
    stack.drain()
    assert race.hits
    assert (stack.run("walk").turns, seen) == (3, [1, 2, 3])


def test_a_nudge_that_comes_early_is_dropped(stack):
    stack.define(lambda data, ctx: ctx.job.position or ctx.job.next("end", delay=600), name="later")
    stack.fire("later")
    stack.enqueue(stack.nudges[0].body)
    assert stack.take_turn()
    assert stack.run("later").turns == 1


def test_a_lost_answer_to_any_call_costs_no_attempt_and_repeats_no_row(stack, seen):
    stack.calls.clear()
    stack.run_to_end("walk", data=2)
    for nth in range(1, len(stack.calls) + 1):
        seen.clear()
        lost, began = stack.faults.lose_answer(nth), stack.now
        run = stack.run_to_end("walk", data=2)
        assert lost.hits
        assert (run.status, run.turns, run.done, seen) == ("completed", 2, 2, [1, 2]), lost.hits
        assert (stack.now - began).total_seconds() < 60, lost.hits
        stack.drain()


def test_malformed_messages_reach_the_dead_letter_queue_and_harm_no_run(stack, seen):
    stack.fire("walk", data=3)
    nudge = json.loads(stack.nudges[0].body)
    bad = ["not json", "[]", "null", "{}", "[" * 5_000, json.dumps({"action": "cancel", "job": "walk"})]
    bad += [json.dumps(nudge | change) for change in ({"seq": "2"}, {"format": 3}, {"job": None}, {"run": ""})]
    for body in [*bad, json.dumps(nudge | {"job": "unknown"})]:
        stack.enqueue(body)
    stack.drain()
    assert sorted(message.body for message in stack.dead_letters) == sorted(bad)
    assert (stack.run("walk").status, seen, stack.errors) == ("completed", [1, 2, 3], [])


@pytest.mark.parametrize(
    ("page_size", "most"),
    [
        (1, 5),
        pytest.param(1, 6, marks=pytest.mark.stack(parameters={"TurnsPerDay": 100})),
        pytest.param(200, 6, marks=pytest.mark.stack(parameters={"TurnsPerDay": 100})),
        pytest.param(1_000, 6, marks=pytest.mark.stack(parameters={"TurnsPerDay": 100})),
    ],
)
def test_a_warm_turn_in_mid_step_costs_at_most_six_calls(stack, page_size, most):
    stack.deploy_app(App(tables={"things": Table("things")}))
    stack.create_table("things")
    stack.fill("things", [{}] * (2 * page_size + 1))
    stack.define(lambda data, ctx: ctx.job.each("things", {}, id, page_size=page_size), name="page")
    # A still clock, or a slow machine would add a checkpoint.
    with time_machine.travel(time.time(), tick=False):
        stack.fire("page", NINE)
        stack.calls.clear()
        assert stack.take_turn()
    assert len(stack.calls) <= most, stack.calls
    assert (stack.run("page").status, stack.run("page").done) == ("queued", 2 * page_size)
