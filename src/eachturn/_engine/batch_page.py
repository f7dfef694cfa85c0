"""A page of a loop with `batch_size=`: forming its batches, and taking up those that an earlier turn or run formed.

The source gives single items, as in any loop, so a retry and `--row` choose them in the usual way. A batch is kept
whole in its history's `Start`, from which it is replayed. One that is in flight, or has finished ahead of the cursor,
has a note of its members (`row_notes.BatchMembers`), by which a later turn leaves them out of its new batches.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any

from eachturn._engine import recovery
from eachturn._engine.batch_counting import BatchCounter
from eachturn._engine.hooks import CallRow
from eachturn._engine.job_errors import refuse_deferred
from eachturn._engine.limiter import ONE_ROW
from eachturn._engine.loop import Loop
from eachturn._engine.members import BatchInFlight, batch_key, is_reordered, left_by
from eachturn._engine.page import PageEntry, PageInFlight
from eachturn._engine.progress import OpenStep
from eachturn._engine.recovery import Resumed, ResumedBatch
from eachturn._engine.scope import RowScope
from eachturn._engine.sources import BadItem, Entry, LeftFailed, circling
from eachturn._engine.turn import Turn
from eachturn._model.batches import Members
from eachturn._model.collected import line_of
from eachturn._model.encoding.codec import mark_of
from eachturn._model.encoding.values import copied
from eachturn._model.entries import ITEM_TERM_DIGITS
from eachturn._model.journal import Member
from eachturn._model.limits import BATCH_KEYS_BYTES, MAX_PAGE_SIZE
from eachturn._model.run import PassedOver, Trigger
from eachturn._model.usage import Usage
from eachturn.errors import InvalidValue, PassOver, SetupError

# A batch that is slow to fill is run as it is after this share of the turn, or it might never be.
_FILLING_SHARE = 0.25


class _Filling:
    """The next batch, and the entries among its members that are not run."""

    def __init__(self, now: float) -> None:
        self.since = now
        self.members: list[Member] = []
        self.values: list[Any] = []
        self.table: str | None = None
        self.key_bytes = 0
        self.others: list[Entry] = []
        self.cursor: str | None = None


class BatchPage(PageInFlight):
    counter: BatchCounter

    def __init__(self, turn: Turn, loop: Loop, step: OpenStep) -> None:
        super().__init__(turn, loop, step)
        self.counter = BatchCounter(turn, loop, step, self._members)
        # The batches in flight or ahead of the cursor, and how many members of each the source has yet to give.
        self._known = self._members.read({*turn.journal.unfinished, *step.ahead})
        self._unmet = {key: len(record.marks) for key, record in self._known.by_key.items()}
        self._counted = {*step.ahead, *turn.journal.unfinished}
        self._filling: _Filling | None = None
        self._room = loop.options.page_size or float("inf")
        self._allowed = float("inf") if loop.options.limit is None else loop.options.limit - step.done - step.failed

    def entries(self) -> Generator[PageEntry, None, None]:
        """Yields the page's batches. A page ends only between two, so its size does not change their members."""
        with closing(self._pulled()) as entries:
            # The source is started first, since it opens the table that the batches in flight are from.
            if not (first := list(islice(entries, 1))):
                return
            try:
                for stored in list(self.turn.journal.unfinished.values()):
                    if resumed := recovery.batch_in_flight(self.turn, self._place.rows, stored, self._loop.revive):
                        self._allowed -= len(resumed.batch.members)
                        yield self._resumed(resumed, None)
                    else:
                        # Its members come from the source again, in the next turn.
                        return
                yield from self._formed(chain(first, entries))
            finally:
                if self._filling and self.counter.limiter:
                    self.counter.limiter.give_back(Usage(rows=len(self._filling.members)))

    def _pulled(self) -> Generator[Entry, None, None]:
        """Yields the source's entries until it ends, or the turn must."""
        control, checkpoints, handler_scope = self.turn.control, self.turn.checkpoints, self.turn.handler_scope
        landmark, first = self._landmark(), self._step.first
        with closing(self._loop.source.entries(self._step.cursor)) as entries:
            while control.clock() < checkpoints.next_check_at or checkpoints.may_go_on():
                try:
                    handler_scope.lower_shield()
                    entry = next(entries, None)
                finally:
                    handler_scope.raise_shield()
                control.raise_if_ended()
                if entry is None:
                    # This entry says that the source has ended.
                    yield None, None, None
                    return
                if entry[0] is not None and (cursor := entry[2]):
                    if cursor == landmark or (first and mark_of(cursor) == first):
                        raise circling(self._loop.name)
                    first, self.counter.first_cursor = None, self.counter.first_cursor or cursor
                yield entry

    def _formed(self, entries: Iterator[Entry]) -> Iterator[PageEntry]:
        turn, options, limiter = self.turn, self._loop.options, self.counter.limiter
        for key, value, cursor in entries:
            if key is None and cursor is None:
                self.exhausted = yield from self._closed()
                return
            if key is None or ((self._counted or self._unmet) and self._is_counted(key)):
                yield from self._in_order((key and self._passed(key), None, cursor))
            elif self._allowed + self.counter.passed_late <= 0:
                self.exhausted = yield from self._closed()
                if turn.run.trigger is not Trigger.TRY and turn.runtime.settings.followers_of(turn.run.job):
                    turn.progress.note_missed([self._loop.name])
                return
            elif self._room <= 0 and self._filling is None:
                return
            elif type(value) is ResumedBatch:
                if not (yield from self._closed()) or not self._may_start():
                    return
                self._room -= len(value.batch.members)
                yield self._resumed(value, cursor)
            else:
                if options.fresh and cursor:
                    value = recovery.read_again(self._place.rows, key, value, cursor)
                is_row = type(value) is not PassedOver
                if limiter and is_row and not limiter.take(ONE_ROW):
                    self.is_at_limit = yield from self._closed()
                    return
                self._room, self._allowed = self._room - 1, self._allowed - is_row
                if type(value) in (PassedOver, BadItem, LeftFailed) or (type(value) is Resumed and value.failure):
                    yield from self._in_order((key, value, cursor))
                elif not (yield from self._add(key, value, cursor or "")):
                    return
            if self._filling and self._is_full(self._filling) and not (yield from self._closed()):
                return

    def _is_counted(self, key: str) -> bool:
        return (mark := mark_of(key)) in self._counted or mark in self._known.by_member

    def _passed(self, key: str) -> str | None:
        """Returns the key that is no longer ahead once the cursor is past this one: its own, or its batch's."""
        record = None if mark_of(key) in self._counted else self._known.by_member[mark_of(key)]
        self.counter.stay_ahead(record.key if record else key)
        if record is None:
            return key
        self._unmet[record.key] -= 1
        return None if self._unmet[record.key] else record.key

    def _in_order(self, entry: Entry) -> Iterator[PageEntry]:
        """Yields an entry that is not run, or keeps it until the batch before it has started."""
        key, value, cursor = entry
        if self._filling is None:
            yield (None, key, None, cursor) if key is None or value is None else self._not_run(key, value, cursor)
            return
        self._filling.cursor = cursor or self._filling.cursor
        if key is not None:
            self._filling.others.append(entry)

    def _not_run(self, key: str, value: Any, cursor: str | None) -> PageEntry:
        return self._unusual(key, value, cursor, self.turn.control.clock())

    def _add(self, key: str, value: Any, cursor: str) -> Generator[PageEntry, None, bool]:
        if self._items and self._items.batching.gives_batches:
            raise SetupError("The loop has batch_size=, and its source is batches(). Keep only one of the two.")
        # A retry has read the row by its key. It has no history, or it would be in a bound batch.
        home = value.home if type(value) is Resumed else self._place.rows.home(key, cursor)
        if self._filling and self._filling.table != (home and home[0]) and not (yield from self._closed()):
            return False
        filling = self._filling = self._filling or _Filling(self.turn.control.clock())
        filling.members.append(Member(key, cursor, home[1] if home and home[1] != key else ""))
        filling.values.append(value.value if type(value) is Resumed else value)
        filling.table, filling.cursor = home[0] if home else None, cursor
        # One entry of the log must hold each member's uid and `find_by` digests, beside the answer to a call.
        table = self._place.rows.table_at(home) if home else None
        columns = len(self._place.find_by) + (len(table.find_by) if table else 0)
        filling.key_bytes += len(key) + columns * (ITEM_TERM_DIGITS + 1)
        return True

    def _is_full(self, filling: _Filling) -> bool:
        control = self.turn.control
        return (
            len(filling.members) == self._loop.options.batch_size
            or filling.key_bytes >= BATCH_KEYS_BYTES
            or len(filling.others) >= MAX_PAGE_SIZE
            # A try takes no more items than it was told to.
            or (self._room <= 0 and self.turn.scope.info.run is None)
            or control.clock() - filling.since > control.budget * _FILLING_SHARE
        )

    def _may_start(self) -> bool:
        rate, checkpoints = self._loop.options.rate, self.turn.checkpoints
        if rate and not self._wait_for_slot(rate):
            return False
        return self.turn.control.clock() < checkpoints.next_check_at or checkpoints.may_go_on()

    def _closed(self) -> Generator[PageEntry, None, bool]:
        """Yields the batch that is being filled. Returns False if it must be left to the next turn."""
        if (filling := self._filling) is None:
            return True
        if not self._may_start():
            return False
        run, self._filling = self.turn.run, None
        key = batch_key(run.run if run.trigger is Trigger.RETRY_FAILED else None, filling.members)
        scope = self._batch_scope(key, BatchInFlight(filling.members, filling.table), filling.values)
        # The cursor must not pass the other entries before they are counted.
        yield self._started(scope, filling.values, None if filling.others else filling.cursor)
        for entry in filling.others:
            yield from self._in_order(entry)
        if filling.others:
            yield None, key, None, filling.cursor
        return True

    def _batch_scope(self, key: str, batch: BatchInFlight, values: list[Any]) -> RowScope:
        self._members.start(key, lambda: Members(key, "", "", [mark_of(member.key) for member in batch.members]))
        scope = self._scope(key, values, "", self.turn.control.clock())
        scope.batch = batch
        return scope

    def _resumed(self, resumed: ResumedBatch, cursor: str | None) -> PageEntry:
        scope = self._batch_scope(resumed.key, resumed.batch, resumed.values)
        if cursor is None:
            # Its note is stored already.
            self._members.forget(resumed.key)
        scope.take_up(resumed.history, None)
        return self._started(scope, resumed.values, cursor)

    def _started(self, scope: RowScope, values: list[Any], cursor: str | None) -> PageEntry:
        is_watched = self._step.stuck_row or self.names_each_row
        if is_watched and type(skipped := self._unless_skipped(scope.key, None)) is BadItem:
            scope.history.fail(skipped.error)
        return scope, scope.key, values, cursor


def calling_batches(call_row: CallRow, *, collects: bool) -> CallRow:
    """Wraps `call_row`, so that it gives the function a `Batch`, and calls it again if members had to leave first."""

    def call(fn: Callable[[Any], Any], scope: RowScope, values: list[Any]) -> BaseException | None:
        batch, error = scope.batch, None
        fn = partial(_collecting, fn, scope) if collects else fn
        assert batch is not None

        def has_called() -> bool:
            return scope.has_history and any(act.is_call and act.may_be_made for act in scope.history.met)

        while batch.remaining() and not (scope.has_history and scope.history.failure):
            error = call_row(fn, scope, batch.for_function(values, has_called))
            is_stopped = scope.halted or scope.expired or scope.doubts or scope.control.end_signal
            if is_stopped or not (scope.has_history and isinstance(scope.history.failure, PassOver)):
                break
            scope.start_again()
            values, error = copied(scope.original), None
        return error

    return call


def _collecting(fn: Callable[[Any], Any], scope: RowScope, items: Any) -> None:
    """Calls the function, and keeps what it returns for each item."""
    batch, returned = scope.batch, refuse_deferred(fn(items), "The row's function")
    assert batch is not None
    if returned is None:
        return
    if not isinstance(returned, list | tuple) or len(returned) != len(batch.given):
        raise InvalidValue(
            f"With collect=True, a batch of {len(batch.given)} items must return a list of as many values, in the "
            "order in which it got the items. Give None for one that has no value.",
            code="VALUE_NOT_KEPT",
        )
    if is_reordered(items):
        raise InvalidValue(
            "With collect=True, a batch's values are matched to its items by their order, and the function has "
            "reordered the batch. Reorder a copy, and return the values in the order in which the items came.",
            code="VALUE_NOT_KEPT",
        )
    for number, uid, value in zip(batch.given, scope.member_uids(batch.given), returned, strict=True):
        if number not in batch.failed and batch.members[number].left is None:
            try:
                batch.collected[number] = line_of(uid, value)
            except InvalidValue as error:
                # The function has not failed it, so its calls must not be made again.
                batch.leave(number, left_by(error))
