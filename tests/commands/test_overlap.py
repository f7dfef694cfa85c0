"""A job that fires while its last run is unfinished."""

import pytest

from eachturn import job
from eachturn.errors import BadEvent


@pytest.fixture
def deploy(stack):
    """Deploys `pair`, of two turns, and returns the run of each turn taken."""
    turns = []

    def pair(data, ctx):
        turns.append(ctx.job.run_uid)
        return ctx.job.position or ctx.job.next("end")

    return lambda overlap, **policy: stack.define(job(overlap=overlap, **policy)(pair)) and turns


def statuses(stack):
    return [run.status for run in stack.runs()]


def test_skip_records_the_run_that_it_skipped_even_for_a_paused_one(stack, deploy):
    turns = deploy("skip")
    first = stack.fire("pair")
    assert first.run in stack.fire("pair").summary
    stack.pause("pair")
    stack.fire("pair")
    stack.resume("pair")
    stack.settle()
    last = stack.run_to_end("pair")
    assert statuses(stack) == ["completed", "skipped", "skipped", "completed"]
    assert turns == [first.run_uid] * 2 + [last.run_uid] * 2


def test_queue_lets_one_run_wait_until_the_sweep_starts_it(stack, deploy):
    turns = deploy("queue")
    first, second, _ = (stack.fire("pair") for _ in "abc")
    stack.advance(60)
    stack.sweep()
    assert statuses(stack) == ["queued", "waiting", "skipped"]
    stack.settle()
    assert turns == [first.run_uid] * 2 + [second.run_uid] * 2


def test_a_new_run_never_overtakes_or_delays_the_one_that_waits(stack, deploy):
    deploy("queue")
    stack.fire("pair")
    stack.fire("pair")
    stack.drain()
    stack.fire("pair")
    stack.drain()
    assert statuses(stack) == ["completed", "completed", "waiting"]


def test_cancelling_the_run_that_waits_frees_its_place(stack, deploy):
    deploy("queue")
    stack.fire("pair")
    stack.cancel("pair", run=stack.fire("pair").run)
    stack.fire("pair")
    stack.settle()
    assert statuses(stack) == ["completed", "cancelled", "completed"]


def test_allow_runs_them_side_by_side(stack, deploy):
    turns = deploy("allow")
    uids = [stack.fire("pair").run_uid for _ in "ab"]
    stack.settle()
    assert turns == uids * 2


def test_a_job_can_change_to_allow_while_a_run_waits(stack, deploy):
    deploy("queue")
    stack.fire("pair")
    stack.fire("pair")
    deploy("allow")
    endless = stack.faults.kill_before(50, optional=True)
    stack.fire("pair")
    assert not endless.hits
    stack.faults.clear()
    stack.settle()
    assert statuses(stack) == ["completed"] * 3


@pytest.mark.parametrize(("overlap", "loser"), [("skip", "skipped"), ("queue", "waiting"), ("allow", "queued")])
def test_two_runs_that_race_for_the_lock_follow_the_policy(stack, deploy, overlap, loser):
    deploy(overlap)
    for _ in ("no lock yet", "a lock that is free"):
        stack.faults.run_before(lambda: stack.fire("pair"), operation="TransactWriteItems")
        stack.fire("pair")
        assert statuses(stack)[-2:] == [loser, "queued"]
        stack.settle()


def test_two_runs_that_race_to_wait_leave_one_waiting(stack, deploy):
    deploy("queue")
    stack.fire("pair")
    stack.faults.run_before(lambda: stack.fire("pair"), operation="TransactWriteItems")
    stack.fire("pair")
    assert statuses(stack) == ["queued", "skipped", "waiting"]


def test_lost_answers_change_no_decision(stack, deploy):
    deploy("queue")
    for status, write in (("queued", "TransactWriteItems"), ("waiting", "TransactWriteItems"), ("skipped", "PutItem")):
        lost = stack.faults.lose_answer(operation=write)
        assert (stack.fire("pair").status, len(lost.hits)) == (status, 1)
    stack.faults.lose_answer(operation="TransactWriteItems")
    stack.settle()
    assert statuses(stack) == ["completed", "completed", "skipped"]


def test_a_stopped_run_frees_the_lock_and_takes_it_again_to_resume(stack, deploy):
    deploy("skip", max_turns=1)
    old = stack.fire("pair")
    stack.faults.run_before(lambda: stack.run_now("pair", wait=False), operation="TransactWriteItems")
    with pytest.raises(BadEvent, match="may not overlap"):
        stack.resume("pair", run=old.run, force=True)
    assert statuses(stack) == ["stopped", "queued"]
    stack.drain()
    stack.faults.run_before(lambda: stack.resume("pair", run=old.run, force=True), operation="TransactWriteItems")
    stack.fire("pair")
    assert statuses(stack) == ["queued", "stopped", "skipped"]
