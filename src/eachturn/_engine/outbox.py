"""Log entries, references and deletions, which follow the journal's commits in batches, off the rows' path.

An entry reaches the log within about a second, and a checkpoint waits for all of them. A success reaches the journal
with the next commit. If none comes within 50 ms, or its key is shared, its batch is sent then, so that a kill leaves
little in doubt. In a test that timer runs before the next call or wait, which keeps the calls in a fixed order.

The references of a batch's members wait for the next flush, so that one pack holds those of many batches.
"""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from eachturn._model.commits import Logged
from eachturn._model.entries import Entry, term_digest
from eachturn._store.models import BATCH_ITEMS, Put
from eachturn._store.runtime import Runtime

# Seconds for which a batch waits to fill, and for which a success may wait for a commit to take it along.
_WAIT = 1.0
_SHORT_WAIT = 0.05
_MOST_UNDER_WAY = 8
# With more items than this waiting, the row that adds one sends a batch itself.
_MOST_WAITING = 1_000
# With this many members waiting, their pack is sent without a flush.
_MOST_MEMBERS = 50_000


class Outbox:
    """Until an entry is stored, the journal carries it. Whoever takes over a killed turn stores those that it finds."""

    def __init__(self, runtime: Runtime, lock: threading.RLock, run: str | None) -> None:
        """`run` is the key that references give, and None in a try."""
        self._runtime, self._run = runtime, run
        self._changed = threading.Condition(lock)
        # What the log lacks, oldest first, each with the number of the commit that first held it.
        self._unstored: dict[tuple[str, str], tuple[Logged, int]] = {}
        self._uncommitted: dict[tuple[str, str], Logged] = {}
        self._waiting: deque[tuple[Sequence[Put], Sequence[Logged]]] = deque()
        # The entries whose members are to be in the next pack.
        self._unpacked: list[Logged] = []
        # For each entry on its way, by its id: how many of the groups that hold it and its references are not stored.
        # A pack that is not yet queued counts as one.
        self._groups_left: Counter[int] = Counter()
        self._items = self._under_way = 0
        self._timers: set[float] = set()
        # The successes that must not wait for a batch to fill: with True, even if a commit holds them.
        self._urgent: deque[tuple[Logged, bool]] = deque()
        self._is_closed = False

    def claimed(self, claim: Entry, number: int) -> None:
        self._owe(Logged(claim), number)

    def _owe(self, logged: Logged, number: int) -> None:
        """Notes an entry that the log lacks. If it replaces another, it keeps the number of that one's commit."""
        self._unstored[logged.name] = logged, self._unstored.get(logged.name, (logged, number))[1]

    def withdraw(self, claim: Entry) -> None:
        with self._changed:
            self._unstored.pop((claim.kind, claim.key), None)

    def for_commit(self, *, whole: bool, number: int) -> tuple[tuple[Logged, ...], int]:
        """What the next commit must hold, and the number below which the log has all that the commits hold."""
        logged = tuple(one for one, _ in self._unstored.values()) if whole else tuple(self._uncommitted.values())
        self._uncommitted = {}
        return logged, next((first for _, first in self._unstored.values()), number)

    def made(self, kind: str, key: str) -> Entry | None:
        """An effect's success, if it is still on its way to the log."""
        found = self._unstored.get((kind, key))
        return found[0].entry if found and found[0].entry.made else None

    def answered(self, logged: Logged) -> None:
        """Has the next commit hold an outcome, unless the log gets it first."""
        with self._changed:
            self._owe(logged, 0)
            self._uncommitted[logged.name] = logged

    def settle(self, logged: Logged, *, is_shared: bool) -> Entry:
        """Sends an outcome to the log, and returns it as the log will have it.

        A success never changes, so it can go in a batch, which has no conditions. Any other outcome is stored at once.
        With `is_shared`, another worker may be waiting to read it in the log.
        """
        if not logged.entry.made:
            return self._store(logged)
        with self._changed:
            self._urgent.append((logged, is_shared))
        self.add([self._runtime.stores.log.put(logged.entry), *self._references(logged.entry)], logged)
        self._later(_SHORT_WAIT, self._send_if_urgent)
        return logged.entry

    def _store(self, logged: Logged) -> Entry:
        stored = self._runtime.stores.log.store_outcome(logged.entry)
        self.add(self._references(logged.entry, stored.service_id), logged)
        return stored

    def _references(self, entry: Entry, stored_id: str | None = None) -> list[Put]:
        """`stored_id` is the service's id in the log, which may have an outcome where `entry` is only the claim."""
        terms = entry.terms + ([term_digest(stored_id)] if stored_id else [])
        return self._runtime.stores.references.puts(entry.reference(self._run), terms)

    def store_each(self, missing: Iterable[Logged]) -> None:
        """Stores entries that the log may have already, and leaves those that it has as they are."""
        for logged in missing:
            self._store(logged)
        self.flush()

    def store_now(self, puts: Sequence[Put]) -> None:
        with self._changed:
            self._waiting += (([put], ()) for put in puts)
            self._items += len(puts)
        self.flush()

    def add(self, puts: Sequence[Put], logged: Logged | None = None) -> None:
        """Queues writes. `logged` is the entry that the journal must carry until all of them are stored."""
        with self._changed:
            self._queue(puts, [logged] if logged else [])
            if logged and logged.entry.items:
                self._unpacked.append(logged)
                self._groups_left[id(logged)] += 1
                if sum(len(one.entry.items) for one in self._unpacked) >= _MOST_MEMBERS:
                    self._queue_pack()
        if self._items > _MOST_WAITING and logged is not None:
            self._send_down_to(_MOST_WAITING)
        elif self._items >= BATCH_ITEMS:
            self._later(0, self._send_full_batches)
        self._later(_WAIT, self._send_all)

    def _queue(self, puts: Sequence[Put], carried: Sequence[Logged]) -> None:
        groups = [(puts[at : at + BATCH_ITEMS], carried) for at in range(0, len(puts) or 1, BATCH_ITEMS)]
        self._waiting += groups
        self._items += len(puts)
        for logged in carried:
            self._groups_left[id(logged)] += len(groups)

    def _queue_pack(self) -> None:
        if packed := self._unpacked:
            references = [(one.entry.reference(self._run), one.entry.member_terms) for one in packed]
            self._queue(self._runtime.stores.references.pack_puts(references), packed)
            self._groups_left.subtract(map(id, packed))
            self._unpacked = []

    def _send_down_to(self, items: int) -> None:
        """Sends several batches at the same time, until no more than this many items are waiting."""

        def send() -> None:
            while self._items > items and self._send_batch():
                pass

        for _ in range(min(_MOST_UNDER_WAY - self._under_way, (self._items - items - 1) // BATCH_ITEMS)):
            self._runtime.call_later(0, lambda: _in_background(send))
        send()

    def _later(self, seconds: float, send: Callable[[], None]) -> None:
        def run() -> None:
            self._timers.discard(seconds)
            if not self._is_closed:
                _in_background(send)

        if seconds not in self._timers:
            self._timers.add(seconds)
            self._runtime.call_later(seconds, run)

    def _send_full_batches(self) -> None:
        while self._items >= BATCH_ITEMS and self._under_way < _MOST_UNDER_WAY and not self._is_closed:
            self._send_batch()

    def _send_if_urgent(self) -> None:
        """Sends the waiting batches if a kill would now put an older success in doubt, or a worker waits for one."""
        with self._changed:
            urgent = [one for one in self._urgent if one[0].name in (self._unstored if one[1] else self._uncommitted)]
            is_due = bool(urgent) and (urgent[0] is self._urgent[0] or any(one[1] for one in urgent))
            self._urgent = deque(() if is_due else urgent)
        if is_due:
            self._send_all()
        elif urgent:
            self._later(_SHORT_WAIT, self._send_if_urgent)

    def _send_all(self) -> None:
        for _ in range(len(self._waiting)):
            if not self._send_batch():
                return

    def _send_batch(self) -> bool:
        """Returns False if nothing was waiting."""
        with self._changed:
            if not self._waiting:
                return False
            groups = [self._waiting.popleft()]
            puts = list(groups[0][0])
            while self._waiting and len(puts) + len(self._waiting[0][0]) <= BATCH_ITEMS:
                groups.append(self._waiting.popleft())
                puts += groups[-1][0]
            self._items -= len(puts)
            self._under_way += 1
        try:
            self._runtime.stores.log.write_batch(puts)
        except BaseException:
            with self._changed:
                self._waiting.extendleft(reversed(groups))
                self._items += len(puts)
            raise
        else:
            with self._changed:
                for _, carried in groups:
                    for logged in carried:
                        self._group_stored(logged)
        finally:
            with self._changed:
                self._under_way -= 1
                self._changed.notify_all()
        return True

    def _group_stored(self, logged: Logged) -> None:
        self._groups_left[id(logged)] -= 1
        if self._groups_left[id(logged)] > 0:
            return
        del self._groups_left[id(logged)]
        if self._unstored.get(logged.name, (None,))[0] is logged:
            del self._unstored[logged.name]
            self._uncommitted.pop(logged.name, None)

    def flush(self) -> None:
        """Returns once all that is waiting now has been stored. Several batches are sent at the same time."""
        with self._changed:
            self._queue_pack()
        for _ in range(min(_MOST_UNDER_WAY, (self._items - 1) // BATCH_ITEMS)):
            self._runtime.call_later(0, lambda: _in_background(self._send_all))
        while True:
            self._send_all()
            with self._changed:
                self._changed.wait_for(lambda: not self._under_way)
                if not self._waiting:
                    return

    def close(self, *, superseded: bool) -> None:
        """Stores everything, claims that have no outcome too.

        A turn that was taken over overwrites nothing. It stores no refusal either: its successor may have gone on
        without that effect, which must then stay listed as in doubt.
        """
        with self._changed:
            self._is_closed = True
            if superseded:
                self._waiting, self._unpacked, self._items = deque(), [], 0
        self.flush()
        left = [logged for logged, _ in self._unstored.values()]
        self.store_each(one for one in left if not superseded or one.entry.made or one.entry.unsettled)


def _in_background(send: Callable[[], object]) -> None:
    # A failure is met again, and reported, by the next flush.
    with suppress(BaseException):
        send()
