"""One turn's share of a step: which rows it starts, and when."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from functools import partial
from typing import Any

from msgspec.structs import replace

from eachturn._engine import recovery
from eachturn._engine.counting import RowCounter
from eachturn._engine.limiter import ONE_ROW
from eachturn._engine.loop import Loop
from eachturn._engine.meter import ROW_RATE
from eachturn._engine.progress import OpenStep
from eachturn._engine.recovery import Resumed
from eachturn._engine.row_notes import BatchMembers
from eachturn._engine.scope import RowScope, StepScope
from eachturn._engine.sources import BadItem, Entry, Items, LeftFailed, circling
from eachturn._engine.turn import Turn
from eachturn._model.encoding.codec import mark_of
from eachturn._model.limits import STATE_FLUSH_INTERVAL
from eachturn._model.run import JournalState, PassedOver, Trigger
from eachturn.errors import EachturnError

_LANDMARK_BYTES = 2_000

# Scope, key, value and cursor. With no scope there is no row to run. With no cursor the row is out of order.
PageEntry = tuple[RowScope | None, str | None, Any, str | None]


class PageInFlight:
    def __init__(self, turn: Turn, loop: Loop, step: OpenStep) -> None:
        self.turn = turn
        self.exhausted = False
        # A limit has no room for the next row.
        self.is_at_limit = False
        self.delay: float = 0
        # After two killed turns in a row, rows run one at a time, and the journal names each before it starts.
        self.names_each_row = turn.run.attempt >= 2 and turn.run.journal is JournalState.KILLED
        self._loop = loop
        self._step = step
        # False once `_source` has ended before the source itself.
        self._is_source_whole = True
        rows = loop.rows or loop.source
        self._items = items = rows if isinstance(rows, Items) else None
        self._members = members = BatchMembers(turn.scope, loop.name, step.record.nexts)
        if items:
            items.batching.readers.append(lambda: members.read({*turn.journal.unfinished, *step.ahead}))
        self.counter = RowCounter(turn, loop, step, members if items else None)
        is_keyed = items is not None and items.is_keyed
        may_repeat = is_keyed or turn.run.converted or turn.run.trigger in (Trigger.RETRY_FAILED, Trigger.TRY)
        is_shared = any(other.table == rows.label and other.name != loop.name for other in turn.progress.steps.values())
        place = StepScope(
            loop.name, step.record.nexts, rows, loop.options.repeatable, is_keyed, may_repeat, is_shared, members.keep
        )
        self._place = replace(place, find_by=loop.options.find_by)

    def entries(self) -> Generator[PageEntry, None, None]:
        """Yields the page's entries. It looks one row past the page, so that a last full page ends the step."""
        turn, step, options = self.turn, self._step, self._loop.options
        control, checkpoints, handler_scope = turn.control, turn.checkpoints, turn.handler_scope
        room, rate, clock, counted = options.page_size or -1, options.rate, control.clock, set(step.ahead)
        # The rows that an earlier turn left in flight have their places under the limit already.
        in_flight = set(turn.journal.unfinished)
        allowed = float("inf") if options.limit is None else options.limit - step.done - step.failed - len(in_flight)
        landmark, first, limiter = self._landmark(), step.first, self.counter.limiter
        # Other jobs must not follow a step that `limit` cut short. If there are any, look for a row past the limit.
        looks_past = turn.run.trigger is not Trigger.TRY and bool(turn.runtime.settings.followers_of(turn.run.job))
        with closing(self._source()) as entries:
            while clock() < checkpoints.next_check_at or checkpoints.may_go_on():
                if self.names_each_row:
                    # Takes back the last row's name, or it would be blamed if the source killed the process.
                    turn.journal.store()
                try:
                    handler_scope.lower_shield()
                    wants_more = allowed + self.counter.passed_late > 0 or in_flight or looks_past
                    entry = next(entries, None) if wants_more else None
                finally:
                    handler_scope.raise_shield()
                control.raise_if_ended()
                if entry is None:
                    self.exhausted = self._is_source_whole
                    return
                key, value, cursor = entry
                if key is None:
                    yield None, key, None, cursor
                    continue
                if cursor == landmark or (first and cursor and mark_of(cursor) == first):
                    raise circling(self._loop.name)
                first = None if cursor else first
                if has_place := bool(in_flight) and mark_of(key) in in_flight:
                    in_flight.remove(mark_of(key))
                    allowed += 1
                elif allowed + self.counter.passed_late <= 0:
                    if looks_past and mark_of(key) not in counted:
                        turn.progress.note_missed([self._loop.name])
                        looks_past = False
                    continue
                if counted and mark_of(key) in counted:
                    # It takes its place in the page, so that no more than a page is ever ahead of the cursor.
                    room -= room > 0
                    self.counter.stay_ahead(key)
                    yield None, key, None, cursor
                    continue
                if cursor is None:
                    # If the source gives this row too, it is not to run again.
                    counted.add(mark_of(key))
                elif not room or (rate and type(value) is not LeftFailed and not self._wait_for_slot(rate)):
                    return
                else:
                    room -= 1
                if (now := clock()) >= checkpoints.next_check_at and not checkpoints.may_go_on():
                    return
                if options.fresh and cursor is not None:
                    value = recovery.read_again(self._place.rows, key, value, cursor)
                if limiter and not (has_place or type(value) is PassedOver or limiter.take(ONE_ROW)):
                    self.is_at_limit = True
                    return
                allowed -= type(value) is not PassedOver
                batch = self._items and self._items.batch_of(key)
                # A replay comes without a cursor, and its members need not be those that the source now gives.
                if batch and (batch.known.key != key if batch.known else cursor is not None):
                    self._members.start(key, partial(batch.record, key))
                if step.stuck_row or self.names_each_row:
                    value = self._unless_skipped(key, value)
                if type(value) in (Resumed, PassedOver, BadItem, LeftFailed):
                    yield self._unusual(key, value, cursor, now)
                else:
                    yield self._scope(key, value, cursor or "", now), key, value, cursor

    def _landmark(self) -> str:
        """Detects a cycle of cursors with Brent's algorithm: saves the cursor at each power-of-two page."""
        step, pages = self._step, self._step.record.pages
        if step.cursor and len(step.cursor) <= _LANDMARK_BYTES and pages & (pages - 1) == 0:
            step.record = replace(step.record, landmark=step.cursor)
        return step.record.landmark or ""

    def _unless_skipped(self, key: str, value: Any) -> Any:
        run, stuck = self.turn.run, self._step.stuck_row
        if stuck and run.skip_row and stuck.resumes < run.resumes and stuck.mark == mark_of(key):
            error = EachturnError("The run was stuck on this row, and was resumed without it.", code="ROW_SKIPPED")
            return replace(value, failure=error) if type(value) is Resumed else BadItem(error)
        if self.names_each_row:
            self.counter.note_stuck(key)
            self.turn.journal.store()
        return value

    def _source(self) -> Generator[Entry, None, None]:
        turn, loop, step = self.turn, self._loop, self._step
        if turn.run.converted and isinstance(loop.source, Items) and (turn.journal.unfinished or step.ahead):
            from eachturn._engine.old_batches import OldBatches

            self._is_source_whole = yield from OldBatches(turn, loop, step, loop.source, self._members).entries()
            return
        with closing(loop.source.entries(step.cursor)) as entries:
            if turn.journal.unfinished:
                yield from recovery.with_unfinished(turn, self._place.rows, entries, loop.revive)
            yield from entries

    def _scope(self, key: str, value: Any, cursor: str, now: float) -> RowScope:
        scope = RowScope(self.turn.scope, self.turn.control, now, self._place, key, cursor, value)
        if not self.turn.progress.progressed:
            scope.first_at = now
        return scope

    def _unusual(
        self, key: str, value: Resumed | PassedOver | BadItem | LeftFailed, cursor: str | None, now: float
    ) -> PageEntry:
        if isinstance(value, LeftFailed):
            self.counter.leave_failed(key, value.row)
            return None, key, None, cursor
        if isinstance(value, PassedOver):
            self.counter.pass_over(key, value)
            return None, key, None, cursor
        if isinstance(value, BadItem):
            scope = self._scope(key, None, cursor or "", now)
            scope.history.fail(value.error)
        else:
            start = value.history.start
            scope = self._scope(key, value.value, (start and start.cursor) or value.cursor or cursor or "", now)
            scope.take_up(value.history, value.home or scope.home)
            if value.failure is None:
                return scope, key, value.value, cursor
            scope.history.fail(value.failure)
        if self.counter.count(scope, None, ahead=True):
            self.counter.stop_if_failing()
        return None, key, None, cursor

    def _wait_for_slot(self, rate: float) -> bool:
        """Waits until `rate` lets the next row start. False means that the wait is long, and is for the queue."""
        run, control, step = self.turn.run, self.turn.control, self._step
        now = control.clock()
        if run.lane and not step.next_row_at:
            step.next_row_at = run.created_at.timestamp() + run.lane / rate
        slot = max(now, step.next_row_at)
        if slot > now:
            self.turn.scope.waited[ROW_RATE] += slot - now
            if slot - now > STATE_FLUSH_INTERVAL or slot >= control.last_row_start_at:
                self.delay = slot - now
                return False
            control.sleep_until(slot)
        step.next_row_at = slot + self.turn.scope.info.lanes / rate
        return True
