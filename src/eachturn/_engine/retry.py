"""In a `retry_failed` run, narrowing each loop to the rows that failed in the parent run."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterator
from itertools import chain, groupby, islice
from typing import Any

from msgspec.structs import replace

from eachturn._engine.history import History, for_retry
from eachturn._engine.loop import Loop
from eachturn._engine.recovery import Resumed, digest_of, reread
from eachturn._engine.sources import BadItem, Entry, LeftFailed, Narrowed, Source, place_key
from eachturn._engine.tape import load
from eachturn._engine.turn import Turn
from eachturn._model.children import position_to_retry
from eachturn._model.entries import FailedRow
from eachturn._model.run import Run, Step, Trigger
from eachturn._model.transitions import More
from eachturn._store import failures, legacy
from eachturn.errors import StepChanged

_READ_TOGETHER = 100
# Starts a cursor that is a place among the failed rows, where the step's source has cursors of its own.
BY_KEY = "@"

# Where a failed row is listed: which of the parent and its lanes, which batch, and which row of it.
Place = list[int]


def narrowed(turn: Turn, loop: Loop) -> Loop:
    if turn.run.trigger is not Trigger.RETRY_FAILED or (parent := turn.checkpoints.parent) is None:
        return loop
    step = next((step for step in parent.steps if step.name == loop.name), None)
    if step is None:
        turn.scope.warn(f"Run {parent.run} had no step {loop.name!r}, so the retry has no rows for it.")
    return replace(
        loop,
        source=_FailedRows(turn, parent, step, loop.source, 1 if loop.options.fresh else _READ_TOGETHER),
        rows=loop.source,
        nexts=step.nexts if step else None,
        retried=step,
        # These rows have failed already, so there is nothing to spare.
        options=replace(loop.options, max_failures=None, limit=None, fresh=False),
    )


def next_position(turn: Turn, asked: More) -> More:
    """A retry goes straight to the next position that has failed rows, and from the last of those to the run's last."""
    parent = turn.checkpoints.parent if turn.run.trigger is Trigger.RETRY_FAILED else None
    found = parent and not turn.run.replays_only and position_to_retry(parent, after=turn.run.nexts)
    return More(0, found[1], found[0]) if found else asked


def account_for_failed_rows(turn: Turn) -> None:
    """Once the handler has returned: raises if the retry has not met its failed rows, and notes what it has missed."""
    if turn.run.trigger is not Trigger.RETRY_FAILED or (parent := turn.checkpoints.parent) is None:
        return
    progress, names = turn.progress, [step.name for step in parent.steps]
    missed = [name for name in progress.steps if name not in names]
    for number, step in enumerate(parent.steps):
        own = progress.steps.get(step.name)
        if step.failed and own is None:
            raise StepChanged(
                f"The handler returned without meeting step {step.name!r}, which has {step.failed:,} failed rows to "
                f"retry. If the loop was renamed, give it name={step.name!r}. Deploy, and resume."
            )
        if own and (gone := sum(own.passed_over.values())):
            turn.scope.warn(f"{gone:,} failed rows of {step.name!r} are gone or no longer match, and were passed over.")
        # Each position does its own work, so only the later steps of the same one can have missed a row.
        later = [one.name for one in parent.steps[number + 1 :] if one.nexts == step.nexts]
        if own and own.done and later:
            missed += later
            turn.scope.warn(
                f"{own.done:,} rows of {step.name!r} are now done, and the retry does not take them through the "
                "later steps. If those depend on this one, start a new run."
            )
    progress.missed_steps = tuple(dict.fromkeys([*progress.missed_steps, *missed]))
    # A further retry needs every step of the firing, in its order, also those that this one did not come to.
    empty: dict[str, Any] = {"done": 0, "pages": 0, "rt": 0, "counts": {}, "passed_over": {}, "lanes": 1}
    progress.steps = {step.name: replace(step, carried=step.whole, **empty) for step in parent.steps} | progress.steps


class _FailedRows(Narrowed):
    """A table's rows are read by their keys. Other items are found by walking their source."""

    def __init__(self, turn: Turn, parent: Run, step: Step | None, whole: Source, read_together: int) -> None:
        super().__init__(whole, "the failed rows")
        self._read_together = read_together
        self._turn = turn
        self._parent = parent
        self._step = step
        self._holders: list[Run] = []
        self._last_batch: tuple[tuple[int, int] | None, list[FailedRow]] = None, []

    def entries(self, cursor: str | None) -> Generator[Entry, None, None]:
        if self._step is None or not self._step.failed:
            return
        self._holders = failures.holders(self._turn.runtime, self._parent)
        if self.table_at(None):
            yield from self._by_key(self._listed(json.loads(cursor or "[0, 0, -1]")), "")
            return
        at_start = cursor is None or cursor.startswith(BY_KEY)
        items = self.whole.entries(None if at_start else cursor)
        # Starting the source opens the table that it reads, if it reads one.
        first = list(islice(items, 1))
        wanted, has_table_rows = self._to_look_for()
        if at_start and has_table_rows:
            listed = self._listed(json.loads((cursor or "@[0, 0, -1]")[1:]))
            yield from self._by_key(((place, row) for place, row in listed if not self._is_in_source(row)), BY_KEY)
        for key, item, after in chain(first, items) if wanted else ():
            if key is not None and (place := wanted.get(key) or wanted.get(place_key(after or "null"))):
                holder, number, n = place
                yield key, self._resumed(self._batch(holder, number)[n], item), after
            else:
                yield None, None, after

    def _is_in_source(self, row: FailedRow) -> bool:
        """Whether the row must be looked for by walking the source."""
        return not row.home and row.is_in(self._turn.run.only)

    def _batch(self, holder: int, number: int) -> list[FailedRow]:
        if self._last_batch[0] != (holder, number):
            self._last_batch = (holder, number), failures.batch(self._turn.runtime, self._holders[holder], number)
        return self._last_batch[1]

    def _listed(self, after: Place) -> Iterator[tuple[Place, FailedRow]]:
        """The parent's batches no longer change, so a place among them is a cursor."""
        name = self._step and self._step.name
        for holder, run in enumerate(self._holders):
            for number in range(run.failure_batches):
                for n, row in enumerate(self._batch(holder, number) if [holder, number] >= after[:2] else ()):
                    if row.failure.step == name and [holder, number, n] > after:
                        yield [holder, number, n], row

    def _to_look_for(self) -> tuple[dict[str, Place], bool]:
        """Returns the items to find in the source, and whether there are others. A warm function remembers both."""
        kept: dict[object, tuple[dict[str, Place], bool]] = self._turn.runtime.once("failed items", dict)
        if (name := (self._turn.run.run_uid, self._step and self._step.name)) not in kept:
            places = [(row.row, place if self._is_in_source(row) else None) for place, row in self._listed([0, 0, -1])]
            kept.clear()
            kept[name] = {key: place for key, place in places if place}, any(not place for _, place in places)
        return kept[name]

    def _resumed(self, row: FailedRow, item: Any) -> Any:
        is_same = not row.item or row.item == digest_of(item) or legacy.is_marked_item(item, row.item)
        if not is_same and self._turn.run.changed != "same":
            self._turn.scope.warn(
                "A failed item was not retried, since its list now has something else at that index. If that is the "
                'same item, mended, send retry_failed with "changed": "same". In future, give sequence key=.'
            )
            return LeftFailed(row)
        if row.journal is None or type(item) is BadItem:
            return item
        return Resumed(item, self._history(row))

    def _history(self, row: FailedRow) -> History:
        events = for_retry(load(self._turn.runtime, row.journal)[1]) if row.journal else []
        return self._turn.journal.new_history(events)

    def _by_key(self, listed: Iterator[tuple[Place, FailedRow]], prefix: str) -> Iterator[Entry]:
        for is_chosen, rows in groupby(listed, lambda one: one[1].is_in(self._turn.run.only)):
            if is_chosen:
                yield from self._read(rows, prefix)
            elif not self._turn.is_dry:
                yield from ((row.row, LeftFailed(row), prefix + json.dumps(place)) for place, row in rows)

    def _read(self, listed: Iterator[tuple[Place, FailedRow]], prefix: str) -> Iterator[Entry]:
        while some := list(islice(listed, self._read_together)):
            homes = [row.home or ("", row.row) for _, row in some]
            tables = [self.table_at(home) for home in homes]
            found = {
                (table, key): stored
                for table in set(filter(None, tables))
                for keys in [[home[1] for home, its in zip(homes, tables, strict=True) if its is table]]
                for key, stored in zip(keys, table.current(keys), strict=True)
            }
            for (place, row), home, table in zip(some, homes, tables, strict=True):
                history = self._history(row)
                value = reread(table, home, history, found[table, home[1]]) if table else LeftFailed(row)
                yield row.row, value, prefix + json.dumps(place)
