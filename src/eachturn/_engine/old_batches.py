"""Going on with a loop over `batches` that release 0.2.0 left with batches in flight, or finished ahead of the cursor.

That release did not record a batch's members. If one has left the source since, the rest would be put in new batches,
whose calls would be made again.
"""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from functools import partial
from itertools import chain, islice

from eachturn._engine import recovery
from eachturn._engine.history import for_replay
from eachturn._engine.loop import Loop
from eachturn._engine.progress import OpenStep
from eachturn._engine.row_notes import BatchMembers
from eachturn._engine.sources import Entry, Items
from eachturn._engine.tape import load
from eachturn._engine.turn import Turn
from eachturn._model.batches import is_batches_cursor
from eachturn._model.encoding.codec import from_json, mark_of
from eachturn._model.journal import Start
from eachturn.errors import StepChanged, StopRun

# It is kept among the marks that are ahead of the cursor, so that later turns stop too. No batch has an empty key.
_MEMBERS_LOST = mark_of("")


class OldBatches:
    def __init__(self, turn: Turn, loop: Loop, step: OpenStep, items: Items, members: BatchMembers) -> None:
        self._turn = turn
        self._loop = loop
        self._step = step
        self._items = items
        self._members = members

    def entries(self) -> Generator[Entry, None, bool]:
        """Yields the loop's entries. Returns False if the page must end before the source has."""
        turn, step, batching = self._turn, self._step, self._items.batching
        old = self._next_on_one_thread()
        with closing(self._items.entries(old.cursor if old else step.cursor)) as entries:
            # A source shows that it gives batches once it has been started, and `nested` once its inner one has.
            first = list(islice(entries, 1))
            while first and first[0][0] is None and batching.is_combined and not (batching.gives_batches or old):
                yield first[0]
                first = list(islice(entries, 1))
            unrecorded = self._unrecorded() if batching.gives_batches and not old else set()
            if not unrecorded:
                rest = recovery.with_unfinished(turn, self._items, chain(first, entries), self._loop.revive)
                if old:
                    yield *next(rest)[:2], old.cursor
                yield from rest
                return True
            is_lost = not self._record(unrecorded, chain(first, entries))
        if is_lost and turn.journal.unfinished:
            # These can be finished from their histories, which leaves the owner less to do.
            with turn.journal.lock:
                step.ahead[_MEMBERS_LOST] = None
            yield from recovery.with_unfinished(turn, self._items, iter(()), self._loop.revive)
            return False
        if is_lost and turn.run.changed != "new":
            raise StopRun(
                f"An earlier release left batches of step {self._loop.name!r} without a record of their members, and "
                "the source has changed, so new batches could repeat their calls. None was formed. Once every item "
                'that was handled has left the source, resume with "changed": "new". Otherwise cancel this run.',
                code=StepChanged.code,
            )
        with turn.journal.lock:
            for mark in unrecorded if is_lost else ():
                del step.ahead[mark]
        batching.read_records()
        with closing(self._items.entries(step.cursor)) as entries:
            yield from recovery.with_unfinished(turn, self._items, entries, self._loop.revive)
        return True

    def _next_on_one_thread(self) -> Start | None:
        """Returns the batch that was in flight on one thread, if it can be replayed.

        It is the next after the cursor, so the source can go on from its end, whatever has become of its members.
        """
        unfinished = self._turn.journal.unfinished
        if self._loop.options.concurrency > 1 or len(unfinished) != 1 or self._members.read(unfinished).by_key:
            return None
        start, events = load(self._turn.runtime, *unfinished.values())
        if start and for_replay(events) and is_batches_cursor(from_json(start.cursor or None)):
            with suppress(ValueError):
                self._loop.revive(start.value or "")
                return start
        return None

    def _unrecorded(self) -> set[str]:
        marks = {*self._turn.journal.unfinished, *self._step.ahead}
        return marks - set(map(mark_of, self._members.read(marks).by_key))

    def _record(self, marks: set[str], entries: Iterator[Entry]) -> bool:
        """Records the members of these batches if the source still forms them all. Returns whether it does."""
        journal, formed = self._turn.journal, {}
        # Threads take batches in order. The only others among these are recorded ones, and one for each thread.
        most = len(journal.unfinished) + len(self._step.ahead) + self._loop.options.concurrency
        for key, _, cursor in islice((entry for entry in entries if entry[0] is not None), most):
            if key and mark_of(key) in marks and (batch := self._items.batch_of(key)) and self._ends_at(key, cursor):
                formed[key] = batch
        if len(formed) < len(marks):
            return False
        with self._turn.handler_scope.shielded():
            for key, batch in formed.items():
                self._members.start(key, partial(batch.record, key))
                self._members.keep(key)
            journal.writer.store_first()
        return True

    def _ends_at(self, key: str, cursor: str | None) -> bool:
        """Whether a batch in flight ends where it did. Of a finished one, only the key is known."""
        stored = self._turn.journal.unfinished.get(mark_of(key))
        start = load(self._turn.runtime, stored)[0] if stored else None
        return start is None or from_json(start.cursor or None) == from_json(cursor)
