"""One writer for all of a turn's threads: what they ask for at the same time goes into one transaction."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec import Struct

from eachturn._model.encoding.codec import size
from eachturn._store.models import Put
from eachturn._store.runtime import Runtime
from eachturn.errors import LeaseLost

# DynamoDB takes 100 writes and 4 MB. This leaves room for the journal.
_MAX_PUTS = 99
_MAX_BYTES = 3_000_000
# Seconds for which a queued write may wait to be stored together with the next commit.
_FLUSH_DELAY = 0.01


class _Request(Struct, eq=False):
    puts: Sequence[Put]
    with_journal: bool = False
    done: bool = False
    unmet: Sequence[int] = ()
    error: BaseException | None = None


class Writer:
    """Whichever thread finds nobody writing writes for all that are waiting."""

    def __init__(
        self, runtime: Runtime, lock: threading.RLock, journal: Callable[[], Put], on_stored: Callable[[], None]
    ) -> None:
        self._runtime = runtime
        self._journal = journal
        self._on_stored = on_stored
        self._changed = threading.Condition(lock)
        self._writing = False
        self._waiting: list[_Request] = []
        # Writes that no thread waits for.
        self._queued: list[_Request] = []
        self._journal_is_behind = False
        # The queued write whose timer is running.
        self._timed: _Request | None = None
        self._closed = threading.Event()

    def commit(self, puts: Sequence[Put], *, with_journal: bool) -> Sequence[int]:
        """Stores the writes together, after all that is queued. Returns the places of those whose condition failed."""
        request = _Request(puts, with_journal)
        with self._changed:
            self._waiting.append(request)
        while batch := self._next_batch(request):
            try:
                self._write(*batch)
            except BaseException as error:
                # What is queued stays so, and is tried again with the next commit.
                for waiting in {request, *batch[0]}.intersection(self._waiting):
                    waiting.done, waiting.error = True, error
            finally:
                with self._changed:
                    self._waiting = [one for one in self._waiting if not one.done]
                    self._queued = [one for one in self._queued if not one.done]
                    self._writing = False
                    self._changed.notify_all()
        if request.error:
            raise request.error
        return request.unmet

    def queue(self, *puts: Put) -> None:
        """Adds writes to the next commit. They are dropped if a condition fails."""
        with self._changed:
            self._queued.append(_Request(puts))

    def queue_journal(self) -> None:
        """Has the next flush store the journal too, unless a commit does so first."""
        with self._changed:
            self._journal_is_behind = True
            self._queued.append(_Request([]))

    def flush(self) -> None:
        if self._queued:
            self.commit([], with_journal=self._journal_is_behind and not self._closed.is_set())

    def flush_soon(self) -> None:
        """Stores what is queued within `_FLUSH_DELAY`, unless a commit comes first and takes it along."""
        with self._changed:
            if not self._queued or self._queued[0] is self._timed:
                return
            oldest = self._timed = self._queued[0]
        self._runtime.call_later(_FLUSH_DELAY, lambda: self._flush_if_overdue(oldest))

    def _flush_if_overdue(self, oldest: _Request) -> None:
        with self._changed:
            if self._closed.is_set() or oldest is not self._timed:
                return
            self._timed = None
        if oldest.done or self._writing:
            self.flush_soon()
        else:
            # A failure is met again, and reported, by the turn's next commit.
            with suppress(BaseException):
                self.flush()

    def close(self) -> None:
        self._closed.set()

    def _next_batch(self, mine: _Request) -> tuple[list[_Request], Put | None] | None:
        """Waits until `mine` is done, or it is this thread's turn to write."""
        with self._changed:
            self._changed.wait_for(lambda: mine.done or not self._writing)
            if mine.done:
                return None
            # Taken first, since a long tape queues its parts.
            journal = self._journal() if any(one.with_journal for one in self._waiting) else None
            batch: list[_Request] = []
            items: set[tuple[str, str]] = set()
            room = _MAX_BYTES
            # Queued writes go first, so that the journal never shows a row as finished before its outcomes are stored.
            for request in (*self._queued, *self._waiting):
                targets = (put.get("Item") or put["Key"] for put in request.puts)
                keys = {(target["pk"]["S"], target["sk"]["S"]) for target in targets}
                room -= size(request.puts)
                if batch and (keys & items or len(items) + len(keys) > _MAX_PUTS or room < 0):
                    break
                batch.append(request)
                items |= keys
            self._writing = True
            self._journal_is_behind &= journal is None
            return batch, journal if any(one.with_journal for one in batch) else None

    def _write(self, batch: list[_Request], journal: Put | None) -> None:
        """A failed condition ends only its own request. The others stay waiting, and are written again."""
        puts = [put for request in batch for put in request.puts] + ([journal] if journal else [])
        unmet = self._runtime.stores.log.write(puts) if puts else []
        if journal and not unmet:
            self._on_stored()
        first = 0
        for request in batch:
            request.unmet = [place - first for place in unmet if first <= place < first + len(request.puts)]
            first += len(request.puts)
            if request.with_journal and len(puts) - 1 in unmet:
                request.error = LeaseLost()
            request.done = bool(request.unmet or request.error or not unmet)


class DryWriter(Writer):
    """Stores nothing. The rows of a dry retry have a past, and finishing one would otherwise lift its guards."""

    def _write(self, batch: list[_Request], journal: Put | None) -> None:
        for request in batch:
            request.done = True
