"""The one loop: find the step in the run's record, run its next page of rows, and end the turn or return."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import closing
from functools import partial
from threading import get_ident
from typing import Any

from msgspec.structs import replace

from eachturn._engine.batch_page import BatchPage, calling_batches
from eachturn._engine.hooks import Hooks
from eachturn._engine.job_errors import refuse_deferred
from eachturn._engine.limiter import ONE_ROW, LimitReached
from eachturn._engine.loop import FiringTotals, Loop, LoopResult, with_values
from eachturn._engine.meter import Meter
from eachturn._engine.page import PageInFlight
from eachturn._engine.planning import planner_of
from eachturn._engine.progress import OpenStep
from eachturn._engine.scope import CURRENT, RowScope
from eachturn._engine.threads import RowPool
from eachturn._engine.turn import Turn, take_back
from eachturn._model.collected import line_of
from eachturn._model.run import Collected, Failure, PassedOver, Step, added
from eachturn._store.collected import StepValues
from eachturn.errors import AwaitLanes, LaneEnd, StepChanged, TurnEnd


def run_loop(turn: Turn, loop: Loop) -> LoopResult:
    """Returns only once the step is finished. Anything else ends the turn, so that a handler cannot swallow it."""
    scope = turn.handler_scope
    with scope.shielded(), scope.running("source"):
        try:
            result = _run_step(turn, loop)
        except BaseException as error:
            signal = scope.end_turn(error)
            raise signal from signal.__cause__
    scope.loops_passed += 1
    if scope.runtime.page_size:
        # A page size that a test has imposed must not show in what the job makes.
        result = dataclasses.replace(result, pages=min(result.pages, 1))
    if loop.options.collect:
        return with_values(result, lambda: (_values_of(turn, loop.name), loop.revive))
    return result


def _values_of(turn: Turn, name: str) -> StepValues:
    """A lane holds its parent's earlier steps only to skip them, so their values are the parent's."""
    run = (turn.run.lane is not None and turn.checkpoints.parent) or turn.run
    return StepValues.of(
        turn.runtime, run, turn.progress.steps[name], tuple(turn.progress.unsaved_values.get(name, ()))
    )


def _reach(turn: Turn, loop: Loop, *, is_new: bool) -> None:
    """Closes the handler's history up to a step. Store it first: once the step has begun, nothing new is made there."""
    with turn.journal.lock:
        has_grown = turn.journal.handler.reach_step(loop.name)
    if has_grown and turn.run.lane is None:
        turn.journal.store()
    if not is_new:
        turn.handler_scope.counts = None


def _run_step(turn: Turn, loop: Loop) -> LoopResult:
    progress, is_lane = turn.progress, turn.run.lane is not None
    record = progress.recorded(loop.name, loop.source, named=loop.named, captured=loop.captured)
    _reach(turn, loop, is_new=record is None)
    if (planner := planner_of(turn.scope)) and (record is None or record.nexts == turn.run.nexts):
        planner.step_reached(turn.handler_scope, is_new=record is None)
    if record is not None and record.finished:
        if is_lane and record.name == turn.run.steps[-1].name:
            raise LaneEnd
        return _result(record, progress.first_of(record), skipped=not turn.journal.handler.continues_after(loop.name))
    if record is not None and record.batched != (loop.options.batch_size is not None):
        raise StepChanged(
            f"Step {loop.name!r} has gained or lost batch_size= in mid-run, so it could repeat calls. Deploy the "
            "handler as it was and resume, or cancel this run and start a new one."
        )
    step = progress.begin(record or progress.new_step(loop))
    if loop.options.collect and step.record.collected is None:
        step.record = replace(step.record, collected=Collected())
    turn.scope.source_is_query = False
    turn.keep_counts()
    if not step.record.joined:
        if step.record.lanes > 1:
            step.record = replace(step.record, max_failures=loop.options.max_failures)
            if not is_lane:
                raise AwaitLanes
        if record is None:
            turn.checkpoints.save()
        meter = Meter(turn.scope, turn.run, loop, step)
        step.take_reading, step.pace = meter.read, meter.pace
        try:
            _run_page(turn, loop, step)
        finally:
            # What the source counted.
            turn.keep_counts()
        meter.read(is_last=True)
    retried = None if turn.is_dry else loop.retried
    if retried and (gone := retried.failed - step.done - step.failed - sum(step.passed_over.values())) > 0:
        step.passed_over = added(step.passed_over, {PassedOver.NOT_IN_SOURCE.value: gone})
    result = _result(step.snapshot(), progress.first_of(step.record), skipped=False)
    progress.finish(step)
    if is_lane:
        raise LaneEnd
    turn.checkpoints.save()
    if not turn.checkpoints.may_go_on():
        raise TurnEnd
    return result


def _run_page(turn: Turn, loop: Loop, step: OpenStep) -> None:
    page, before = (BatchPage if loop.options.batch_size else PageInFlight)(turn, loop, step), step.done + step.failed
    if loop.options.batch_size:
        call_row = calling_batches(turn.scope.state(Hooks).in_row_span(_call_row), collects=loop.options.collect)
    else:
        call_row = turn.scope.state(Hooks).in_row_span(_call_and_collect if loop.options.collect else _call_row)
    with turn.scope.runtime.observer.page_running(loop.fn), closing(page.entries()) as entries:
        if loop.options.concurrency > 1 and not page.names_each_row:
            RowPool(page, partial(call_row, loop.fn), loop.options.concurrency).run(entries)
        else:
            counter, fn = page.counter, loop.fn
            for scope, key, value, cursor in entries:
                take_back(turn.control)
                failed = scope is not None and counter.count(
                    scope, call_row(fn, scope, value), ahead=cursor is None or scope.has_history
                )
                counter.move_cursor(key, cursor)
                if failed:
                    counter.stop_if_failing()
    take_back(turn.control)
    if step.done + step.failed > before:
        step.record = replace(step.record, pages=step.record.pages + 1)
    if page.is_at_limit:
        raise LimitReached(ONE_ROW)
    if not page.exhausted:
        turn.checkpoints.end_page(page.delay)


def _call_row(fn: Callable[[Any], Any], scope: RowScope, value: Any) -> BaseException | None:
    """Calls the job's function on one row, and returns what it raised, if anything."""
    token, scope.thread = CURRENT.set(scope), get_ident()
    try:
        try:
            scope.lower_shield()
            if (returned := fn(value)) is not None:
                refuse_deferred(returned, "The row's function")
        finally:
            scope.raise_shield()
    except BaseException as raised:
        return raised
    finally:
        CURRENT.reset(token)
    return None


def _call_and_collect(fn: Callable[[Any], Any], scope: RowScope, value: Any) -> BaseException | None:
    """As `_call_row`. A value that cannot be kept fails its row, whose history then keeps its acts from repeating."""

    def call(row: Any) -> None:
        scope.collected = line_of(scope.logged_uid, refuse_deferred(fn(row), "The row's function"))

    return _call_row(call, scope, value)


def _result(step: Step, failures: list[Failure], *, skipped: bool) -> LoopResult:
    """In a retry, the totals are those of the whole firing."""
    whole = step.whole
    firing = FiringTotals(
        done=whole.done, failed=step.failed, retried=whole.retried, counts=whole.counts, passed_over=whole.passed_over
    )
    return LoopResult(
        done=whole.done,
        failed=step.failed,
        pages=whole.pages,
        failures=failures,
        failures_truncated=step.failed > len(failures),
        counts=dict(whole.counts),
        skipped=skipped,
        passed_over=dict(whole.passed_over),
        firing=firing,
    )
