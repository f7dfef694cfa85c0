"""What a step stores about single rows, outside its journal: a batch's members, and that a retry has counted a row.

Each note is an item of the log table, named after the row's key. It expires with the run's other entries.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import count

import msgspec

from eachturn._engine.scope import TurnScope
from eachturn._model.batches import KnownBatches, Members
from eachturn._model.encoding.codec import digest, mark_of
from eachturn._model.entries import log_expiry

_PART_CHARACTERS = 90_000


class _Notes:
    def __init__(self, turn: TurnScope, *name: object) -> None:
        self._turn = turn
        self._name = name

    def _queue(self, mark: str, text: str) -> None:
        """Has a note stored before the next commit. Its last part is not full, which shows where it ends."""
        journals, expires = self._turn.runtime.stores.journals, log_expiry(self._turn.info.expires_at)
        for number, at in enumerate(range(0, len(text) + 1, _PART_CHARACTERS)):
            part = digest(*self._name, mark, number)
            self._turn.journal.writer.write_first(journals.put_text(part, text[at : at + _PART_CHARACTERS], expires))

    def _read(self, mark: str) -> str | None:
        text = ""
        for number in count():
            if (part := self._turn.runtime.stores.journals.text(digest(*self._name, mark, number))) is None:
                break
            text += part
            if len(part) < _PART_CHARACTERS:
                return text
        return None


class BatchMembers(_Notes):
    """The members of each batch that may be met again: it has a history, has failed, or has finished ahead."""

    def __init__(self, turn: TurnScope, step: str, nexts: int) -> None:
        super().__init__(turn, "members", turn.info.origin, step, nexts)
        self._unstored: dict[str, Callable[[], Members]] = {}

    def start(self, key: str, record: Callable[[], Members]) -> None:
        if self._turn.journal.is_stored:
            self._unstored[key] = record

    def keep(self, key: str) -> None:
        """Queues a started batch's record. Call it before the journal or a checkpoint can name the batch."""
        if record := self._unstored.pop(key, None):
            self._queue(mark_of(key), msgspec.json.encode(record()).decode())

    def forget(self, key: str) -> None:
        self._unstored.pop(key, None)

    def read(self, marks: Iterable[str]) -> KnownBatches:
        """Returns the batches whose keys have these marks. One that release 0.2.0 formed has no record."""
        return KnownBatches(msgspec.json.decode(text, type=Members) for text in filter(None, map(self._read, marks)))


class CountedRows(_Notes):
    """The failed items that a retry has counted. The source cannot tell, since a finished item may have left it."""

    def __init__(self, turn: TurnScope, step: str) -> None:
        super().__init__(turn, "counted", turn.info.run_uid, step)
        self._in_this_turn: set[str] = set()

    def add(self, key: str) -> None:
        """The note goes ahead of the commit that counts the row, so that no counted row is ever without it."""
        self._in_this_turn.add(key)
        self._queue(mark_of(key), "")

    def __contains__(self, key: str) -> bool:
        return key in self._in_this_turn or self._read(mark_of(key)) is not None
