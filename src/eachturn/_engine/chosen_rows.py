"""In a run or a try that names its rows, narrowing each loop to those."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing
from typing import Any

from msgspec.structs import replace

from eachturn._engine.loop import Loop
from eachturn._engine.sources import Entry, Source
from eachturn._engine.turn import Turn
from eachturn._model.sources import Gauge
from eachturn._tables.paging import TableRows


def narrowed(turn: Turn, loop: Loop) -> Loop:
    if not turn.run.is_for_some_rows:
        return loop
    source, options = _ChosenRows(loop.source, turn.run.only.rows), replace(loop.options, limit=None, total=None)
    return replace(loop, source=source, rows=loop.source, options=options)


def warn_of_missing_rows(turn: Turn) -> None:
    met = max((step.done + step.failed for step in turn.progress.steps.values()), default=0)
    if turn.run.is_for_some_rows and met < len(wanted := turn.run.only.rows):
        turn.scope.warn(
            f"No loop found {'all of' if met else 'any of'} the rows {', '.join(wanted):.200}. A row is named by its "
            "uid, as `failures` and `find` show it, and is handled only if it matches the loop's filter."
        )


class _ChosenRows:
    """A table's rows are read by their keys. Other items are found by walking their source."""

    order = None

    def __init__(self, whole: Source, uids: tuple[str, ...]) -> None:
        self._whole = whole
        self._uids = uids
        self.gauge = Gauge()
        self.label = whole.label
        self.identity = f"some rows of {whole.label}"
        self.filters = whole.filters

    def describe(self, key: str) -> tuple[str, Any]:
        return self._whole.describe(key)

    def home(self, key: str, cursor: str) -> tuple[str, str] | None:
        return self._whole.home(key, cursor)

    def is_only_a_place(self, key: str, cursor: str, value: object) -> bool:
        return self._whole.is_only_a_place(key, cursor, value)

    def begin(self) -> str | None:
        return None

    def entries(self, cursor: str | None) -> Generator[Entry, None, None]:
        if isinstance(self._whole, TableRows):
            yield from self._whole.named(self._uids, cursor)
            return
        with closing(self._whole.entries(cursor)) as entries:
            for key, value, after in entries:
                yield (key, value, after) if key and self.describe(key)[0] in self._uids else (None, None, after)
