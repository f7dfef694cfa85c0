"""The one loop: take a step's next page from its source, a row at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from eachturn.errors import Interrupted, Signal, TurnEnd
from eachturn.limits import PAGE_SIZE
from eachturn.loops.rows import RowRunner
from eachturn.loops.sources import Entry, Source
from eachturn.loops.tally import OpenStep
from eachturn.loops.turn import Turn
from eachturn.runs.record import Failure, Step, added
from eachturn.scope import Scope, StepScope, is_the_jobs, turn_failure


@dataclass(frozen=True, kw_only=True)
class LoopResult:
    """A step's totals over the whole run. `skipped` means that an earlier turn finished it."""

    done: int
    failed: int
    pages: int
    failures: list[Failure]
    failures_truncated: bool
    counts: dict[str, Any]
    skipped: bool


@dataclass(frozen=True, kw_only=True)
class Loop:
    name: str
    named: bool
    source: Source
    fn: Callable[[Any], Any]
    # None: the turn ends by time alone.
    page_size: int | None
    skip_failures: bool = True


def run_loop(turn: Turn, loop: Loop) -> LoopResult:
    """Returns only once the step is finished. Whatever else ends it is latched, so a handler cannot swallow it."""
    with turn.outside.shielded():
        try:
            return _run(turn, loop)
        except Signal as signal:
            raise turn.outside.latch(signal) from signal.__cause__
        except BaseException as error:
            if is_the_jobs(error):
                raise turn.outside.latch(turn_failure(error)) from error
            turn.outside.latch(Interrupted())
            raise


def _run(turn: Turn, loop: Loop) -> LoopResult:
    tally = turn.tally
    record = tally.recorded(loop.name, loop.source, named=loop.named, scope=turn.scope)
    if record is not None and record.finished:
        return _result(record, tally.first_of(record), skipped=True)
    step = tally.begin(record or tally.new_step(loop.name, loop.source, loop.source.begin()))
    if record is None:
        turn.checkpoint()
    before = step.done + step.failed
    entries = loop.source.entries(step.cursor)
    try:
        exhausted = _page(turn, loop, step, entries)
    finally:
        getattr(entries, "close", lambda: None)()
    if step.done + step.failed > before:
        step.record = replace(step.record, pages=step.record.pages + 1)
    if not exhausted and not turn.trial:
        raise TurnEnd
    result = _result(step.snapshot(), tally.first_of(step.record), skipped=False)
    tally.finish(step)
    turn.progressed = True
    turn.checkpoint()
    if not turn.may_go_on():
        raise TurnEnd
    return result


def _page(turn: Turn, loop: Loop, step: OpenStep, entries: Iterator[Entry]) -> bool:
    """Whether the source is exhausted. It looks one row past the page, so that a last full page ends the step."""
    shared, outside, clock = turn.scope, turn.outside, turn.scope.clock
    place = StepScope(loop.name, step.record.nexts, loop.source)
    run_row = RowRunner(turn, place, loop.fn, skip_failures=loop.skip_failures).run
    room = (turn.trial.limit or loop.page_size or PAGE_SIZE) if turn.trial else loop.page_size or -1
    while True:
        if clock() >= turn.look_at and not turn.may_go_on():
            return False
        try:
            outside.shield = 0
            entry = next(entries, None)
        finally:
            outside.shield = 1
        if shared.latched is not None:
            raise shared.latched
        if entry is None:
            return True
        key, value, cursor = entry
        if key is not None:
            now = clock()
            if not room or (now >= turn.look_at and not turn.may_go_on()):
                return False
            room -= 1
            deadline = now + shared.row_timeout
            scope = Scope(shared, deadline if deadline < shared.deadline else shared.deadline, place, key, cursor)
            if not turn.progressed:
                scope.first = now
            if (failure := run_row(scope, value)) is not None:
                turn.tally.fail(step, key, failure)
            else:
                step.done += 1
                if scope.counts:
                    step.counts = added(step.counts, scope.counts)
        step.cursor = cursor
        turn.progressed = True


def _result(step: Step, failures: list[Failure], *, skipped: bool) -> LoopResult:
    return LoopResult(
        done=step.done,
        failed=step.failed,
        pages=step.pages,
        failures=failures,
        failures_truncated=step.failed > len(failures),
        counts=dict(step.counts),
        skipped=skipped,
    )
