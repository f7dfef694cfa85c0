"""Starting another job is an act like any other."""

import itertools

import pytest

from invoicing import fill


@pytest.mark.parametrize("where", ["row", "outside"])
def test_a_start_inside_with_idempotency(stack, where):
    """Inside with_idempotency, no later run starts it again either."""

    @stack.define
    def child(data, ctx):
        pass

    @stack.define
    def parent(data, ctx):
        def start(_=None):
            ctx.sdk.with_idempotency("k", lambda: ctx.job.start("child") and None)

        ctx.job.each("orders", None, start) if where == "row" else start()

    stack.fill("orders", fill.orders(1))
    run = stack.run_to_end("parent")
    assert (run.status, len(stack.runs("child"))) == ("completed", 1), run.error


@pytest.mark.parametrize("times", [4, 8])
def test_a_start_whose_answer_was_lost_may_have_been_made(stack, times):
    """Rule 1: "made" includes "may have been made", so the start with other parameters must not be made."""

    @stack.define
    def child(data, ctx):
        pass

    clock = itertools.count()

    @stack.define
    def parent(data, ctx):
        ctx.job.each("orders", None, lambda row: ctx.job.start("child", {"at": next(clock)}))

    stack.fill("orders", fill.orders(1))
    stack.faults.lose_answer(table="RunsTable", operation="PutItem", where=lambda call: call.uid, times=times)
    run = stack.run_to_end("parent")
    assert len(stack.runs("child")) == 1, (run.status, run.failures, run.warnings)
