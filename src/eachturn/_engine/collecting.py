"""The values that a turn has collected and not stored yet.

A value is added under the journal's lock, in the same moment as its row is counted. So a commit or a checkpoint that
counts the row also holds its value, and a row that is run again has left none.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from eachturn._model.run import Collected, Run, Step
from eachturn._store import collected
from eachturn._store.runtime import Runtime

# With this many full chunks a checkpoint is saved at once, so that a fast loop's memory stays flat.
_MOST_UNSAVED_CHUNKS = 8


class UnsavedValues:
    """One step's lines since the last checkpoint, in chunks. Only the last chunk can still grow.

    A full chunk is stored in the background while the loop goes on, and so is one that the last checkpoint carried.
    """

    def __init__(self, runtime: Runtime, run: Run, step: Step, *, is_stored: bool) -> None:
        """A try has `is_stored` off."""
        self._runtime, self._run, self._step, self._is_stored = runtime, run, step.name, is_stored
        self._before = step.collected or Collected()
        self._full: list[list[str]] = []
        self._last: list[str] = []
        self._room = collected.CHUNK_CHARACTERS
        self._storing = threading.Lock()
        # How many of the full chunks are stored.
        self._stored = 0
        self.count = 0
        self._carried = collected.carried(run, step)
        if self._carried:
            self._store_soon()

    def __iter__(self) -> Iterator[str]:
        return (line for chunk in (*self._full, self._last) for line in chunk)

    def add(self, line: str) -> bool:
        """Returns whether so much is now unsaved that a checkpoint is due."""
        self._last.append(line)
        self._room -= len(line)
        self.count += 1
        if self._room > 0:
            return False
        self._close_chunk()
        self._store_soon()
        return len(self._full) >= _MOST_UNSAVED_CHUNKS

    def save(self, *, may_carry: bool) -> Collected:
        """Returns the step's new count once every chunk is stored. With `may_carry`, the count can hold the last one.

        If a write fails, its chunk stays, and the next call gives it the same number and the same lines.
        """
        last = collected.to_carry(self._run, self._last) if may_carry and self._last else None
        if self._last and not last:
            self._close_chunk()
        with self._storing:
            self._store()
        chunks = self._before.chunks + len(self._full) + (last is not None)
        return replace(self._before, chunks=chunks, values=self._before.values + self.count, last_chunk=last)

    def _close_chunk(self) -> None:
        self._full.append(self._last)
        self._last, self._room = [], collected.CHUNK_CHARACTERS

    def _store(self) -> None:
        if self._carried:
            collected.save_unless_superseded(self._runtime, self._carried)
            self._carried = None
        while (at := self._stored) < len(self._full):
            collected.save(self._runtime, self._run, self._step, self._before.chunks + at, self._full[at])
            self._stored += 1

    def _store_soon(self) -> None:
        if self._is_stored:
            self._runtime.call_later(0, self._store_if_idle)

    def _store_if_idle(self) -> None:
        if self._storing.acquire(blocking=False):
            # A failure is met again, and reported, by `save`.
            with suppress(BaseException):
                self._store()
            self._storing.release()
