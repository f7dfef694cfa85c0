"""A run that cannot move tells its owner within hours, once, whatever the reason."""

import pytest

from eachturn import Hold, job
from invoicing import fill


def live_through(stack, hours, *, turns=True):
    for _ in range(hours * 2):
        stack.advance(1_800)
        stack.sweep()
        while turns and stack.take_turn():
            pass


def told(stack):
    (notice,) = stack.notices
    assert notice.subject.endswith("stuck")
    return notice.text


@pytest.mark.parametrize("cause", ["refused", "undelivered"])
def test_nudges_that_never_arrive(stack, capsys, cause):
    stack.define(job(notify=())(lambda data, ctx: "end"), name="quick")
    if cause == "refused":
        stack.faults.refuse("AccessDenied", 403, service="sqs", times=None)
    stack.run_now("quick", wait=False)
    live_through(stack, 1, turns=False)
    assert stack.notices == []
    live_through(stack, 5, turns=False)
    assert "TurnQueue" in told(stack)
    assert capsys.readouterr().out.count('"RunsStopped":[1') == 1
    stack.faults.clear()
    stack.settle()
    assert (stack.run("quick").result, stack.run("quick").stuck, len(stack.notices)) == ("end", None, 1)


def test_lanes_whose_nudges_never_arrive_are_told_of_by_their_parent(stack):
    stack.fill("invoices", fill.invoices(2))
    stack.define(lambda data, ctx: ctx.job.each("invoices", {}, id, lanes=2), name="wide")
    stack.fire("wide")
    live_through(stack, 4, turns=False)
    assert "Lane 0" in told(stack)


def test_lanes_that_cannot_be_created(stack):
    stack.define(lambda data, ctx: ctx.job.each("invoices", {}, id, lanes=2), name="wide")
    lanes = {"operation": "PutItem", "table": "RunsTable", "where": lambda call: "#" in call.params["Item"]["run"]["S"]}
    stack.faults.refuse("ValidationException", times=None, **lanes)
    stack.fire("wide")
    live_through(stack, 3)
    assert "have not been created" in told(stack)


def test_a_hold_that_keeps_being_renewed(stack):
    @stack.define
    def held(data, ctx):
        raise Hold(600, "The supplier is down.")

    stack.fire("held")
    live_through(stack, 4)
    assert "The supplier is down." in told(stack)


def test_a_run_queued_behind_a_paused_one(stack):
    stack.define(job(overlap="queue")(lambda data, ctx: ctx.job.next(1)), name="endless")
    first, _ = stack.fire("endless"), stack.fire("endless")
    stack.pause("endless")
    live_through(stack, 3)
    assert f"behind run {first.run}" in told(stack)


def test_a_record_that_the_sweep_cannot_write_is_told_of_once_a_day(stack):
    run = stack.run_now("remind_overdue", wait=False)
    stack.faults.refuse("AccessDeniedException", operation="PutItem", table="RunsTable", times=None)
    live_through(stack, 5, turns=False)
    assert run.run in told(stack)
    stack.advance(86_400)
    stack.sweep()
    assert len(stack.notices) == 2


@pytest.mark.parametrize("wait", ["delay", "hold", "pause", "no sweep"])
def test_a_wait_that_was_asked_for_or_is_over_is_not_reported(stack, wait):
    began = stack.now

    @stack.define
    def patient(data, ctx):
        if wait == "hold" and (stack.now - began).total_seconds() < 60:
            raise Hold(4 * 3_600)
        return ctx.job.position or ctx.job.next("end", delay=4 * 3_600 if wait == "delay" else 0)

    stack.fire("patient")
    if wait == "pause":
        stack.pause("patient")
    if wait == "no sweep":
        stack.advance(86_400)
    live_through(stack, 5)
    assert stack.notices == []
