"""In a run or a try that names its rows, narrowing each loop to those."""

from __future__ import annotations

from collections.abc import Generator
from contextlib import closing

from msgspec.structs import replace

from eachturn._engine.loop import Loop
from eachturn._engine.sources import Entry, Narrowed, Source
from eachturn._engine.turn import Turn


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


class _ChosenRows(Narrowed):
    """A table's rows are read by their keys. Other items are found by walking their source."""

    def __init__(self, whole: Source, uids: tuple[str, ...]) -> None:
        super().__init__(whole, "some rows")
        self._uids = uids

    def entries(self, cursor: str | None) -> Generator[Entry, None, None]:
        if table := self.table_at(None):
            yield from table.named(self._uids, cursor)
            return
        with closing(self.whole.entries(cursor)) as entries:
            for key, value, after in entries:
                yield (key, value, after) if key and self.describe(key)[0] in self._uids else (None, None, after)
