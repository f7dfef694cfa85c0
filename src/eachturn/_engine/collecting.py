"""The values that a turn has collected and not stored yet.

A value is added under the journal's lock, in the same moment as its row is counted. So a commit or a checkpoint that
counts the row also holds its value, and a row that is run again has left none.
"""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from eachturn._model.run import Collected, Run
from eachturn._store import collected
from eachturn._store.runtime import Runtime

# Past this a checkpoint is saved at once, so that a fast loop's memory stays flat.
_MOST_UNSAVED_CHARACTERS = 2_000_000


class UnsavedValues:
    """One step's lines since the last checkpoint, in chunks. Only the last chunk can still grow."""

    def __init__(self) -> None:
        self._chunks: list[list[str]] = []
        self._room = 0
        self._characters = 0
        self.count = 0

    def __iter__(self) -> Iterator[str]:
        return (line for chunk in self._chunks for line in chunk)

    def add(self, line: str) -> bool:
        """Returns whether so much is now unsaved that a checkpoint is due."""
        if self._room <= 0:
            self._chunks.append([])
            self._room = collected.CHUNK_CHARACTERS
        self._chunks[-1].append(line)
        self._room -= len(line)
        self._characters += len(line)
        self.count += 1
        return self._characters > _MOST_UNSAVED_CHARACTERS

    def save(self, runtime: Runtime, run: Run, step: str, before: Collected) -> Collected:
        """Stores the chunks after those that `before` counts, and returns the new count.

        If a write fails, all of them stay, and the next call gives each the same number and the same lines.
        """
        self._room = 0
        for number, lines in enumerate(self._chunks, before.chunks):
            collected.save(runtime, run, step, number, lines)
        return replace(before, chunks=before.chunks + len(self._chunks), values=before.values + self.count)
