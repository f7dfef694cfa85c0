"""Narrowing a loop to some of its rows: in a retry to those that failed, and otherwise to those that a run names.

A retry lists again the failed rows that it leaves out, so that one run holds all the rows that are still failed.
"""

from __future__ import annotations

import json
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, groupby, islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from eachturn._engine.history import History, for_retry
from eachturn._engine.loop import Loop
from eachturn._engine.members import BatchInFlight, left_by
from eachturn._engine.recovery import Resumed, ResumedBatch, as_first_read, digest_of, has_acted, reread, reread_members
from eachturn._engine.row_notes import BatchMembers, CountedRows
from eachturn._engine.sources import BadItem, Entry, Items, LeftFailed, Narrowed, Source, place_key
from eachturn._engine.tape import load
from eachturn._engine.turn import Turn
from eachturn._model.batches import KnownBatches
from eachturn._model.children import position_to_retry, retry_prefix
from eachturn._model.encoding.codec import mark_of
from eachturn._model.entries import StoredFailure
from eachturn._model.journal import Act, Left, Member, Read, Start
from eachturn._model.run import Collected, PassedOver, Run, Selection, Step, Trigger
from eachturn._model.transitions import More
from eachturn._store import failures, legacy
from eachturn.errors import JournalDamaged, RowDiverged, StepChanged, StopRun, counted

_READ_TOGETHER = 100
# Starts a cursor that is a place among the failed rows, where the step's source has cursors of its own.
BY_KEY = "@"
# Starts such a cursor once the source has been walked to its end.
_AFTER_WALK = "@@"
_START = "[0, 0, -1]"
# Noted as counted when a walk begins, which no row's key can be. A walk that release 0.2.0 began has noted nothing.
_WALK = ""

# Where a failed row is listed: which of the parent and its lanes, which batch, and which row of it.
Place = list[int]


def narrowed(turn: Turn, loop: Loop) -> Loop:
    return _to_named_rows(turn, _to_failed_rows(turn, loop))


def _to_named_rows(turn: Turn, loop: Loop) -> Loop:
    if not turn.run.is_for_some_rows:
        return loop
    source, options = _ChosenRows(loop.source, turn.run.only.rows), replace(loop.options, limit=None, total=None)
    return replace(loop, source=source, rows=loop.source, options=options)


def _to_failed_rows(turn: Turn, loop: Loop) -> Loop:
    if turn.run.trigger is not Trigger.RETRY_FAILED or (parent := turn.checkpoints.parent) is None:
        return loop
    step = next((step for step in parent.steps if step.name == loop.name), None)
    if step is None:
        turn.scope.warn(f"Run {parent.run} had no step {loop.name!r}, so the retry has no rows for it.")
    elif step.failed:
        _check_batching(turn, step, loop)
    source = _FailedRows(turn, parent, step, loop)
    return replace(
        loop,
        source=source,
        on_counted=source.note_counted,
        rows=loop.source,
        nexts=step.nexts if step else None,
        retried=step,
        # All of these rows have failed before, so a limit on failures or on rows would only leave some untried.
        options=replace(loop.options, max_failures=None, limit=None, fresh=False),
    )


def _check_batching(turn: Turn, step: Step, loop: Loop) -> None:
    """Raises if the retry could not tell which calls have been made for its failed rows."""
    if step.batched != (loop.options.batch_size is not None):
        raise StepChanged(
            f"Step {step.name!r} has gained or lost batch_size= since its rows failed, so a retry could repeat their "
            "calls. Deploy the handler as it was and resume, or cancel this retry and start a new run."
        )
    if not step.batched or turn.run.changed == "new":
        return
    for other in turn.runtime.stores.runs.starting_with(turn.run.job, retry_prefix(turn.run)):
        own = next((one for one in other.steps if one.name == step.name), None)
        has_begun = own is not None and bool(own.done or own.failed or other.journal)
        if has_begun and other.parent == turn.run.parent and other.run != turn.run.run:
            raise StepChanged(
                f"The cancelled retry {other.run} had begun on the failed items of {step.name!r}, and new batches "
                "could repeat its calls. Cancel this retry, and resume that one. To go on all the same, send "
                'retry_failed with "changed": "new".'
            )


def next_position(turn: Turn, asked: More) -> More:
    """A retry goes straight to the next position that has failed rows, and from the last of those to the run's last."""
    if turn.run.is_for_some_rows and not turn.progress.steps and turn.handler_scope.has_acted:
        # Its writes were left out, so it could find the same work at every position and never end.
        raise StopRun(
            "This job cannot run for only some rows, since it works outside any loop. Nothing was made. Cancel this "
            "run, and run the job for all rows.",
            code="JOB_NEEDS_ALL_ROWS",
        )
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
                f"retry. If the loop was renamed, give it name={step.name!r}. Deploy, and resume. If the handler now "
                "skips it, cancel this retry, and start a new run or dismiss those rows."
            )
        if own and (gone := sum(own.passed_over.values())):
            turn.scope.warn(f"{gone:,} failed rows of {step.name!r} are gone or no longer match, and were passed over.")
        # Each position does its own work, so only the later steps of the same one can have missed a row.
        later = [one.name for one in parent.steps[number + 1 :] if one.nexts == step.nexts]
        if own and own.done and later:
            missed += later
            turn.scope.warn(
                f"The retry takes {counted(own.done, 'row')} through {step.name!r}, but not through the "
                "later steps. If those depend on this one, start a new run."
            )
    progress.note_missed(missed)
    # A further retry needs every step of the firing, in its order, also those that this one did not come to.
    empty: dict[str, Any] = {"done": 0, "pages": 0, "rt": 0, "counts": {}, "passed_over": {}, "lanes": 1}
    progress.steps = {
        step.name: replace(step, carried=step.whole, collected=step.collected and Collected(), **empty)
        for step in parent.steps
    } | progress.steps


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


class _Wanted(Struct):
    """The failed items that a retry looks for in its source. A warm function keeps them from turn to turn."""

    places: dict[str, Place] = {}
    with_history: set[str] = set()
    # Whether the step has other failed rows too: those of a table, or those that were not chosen.
    has_others: bool = False
    batches: KnownBatches | None = None
    # Under `batch_size=`: where the failed members of each batch that had acted are listed.
    bound: dict[str, list[Place]] = {}


class _FailedRows(Narrowed):
    """A table's rows are read by their keys. Other items are found by walking their source."""

    def __init__(self, turn: Turn, parent: Run, step: Step | None, loop: Loop) -> None:
        super().__init__(whole := loop.source, "the failed rows")
        self._read_together = 1 if loop.options.fresh else _READ_TOGETHER
        self._revive = loop.revive
        self._turn = turn
        self._parent = parent
        self._step = step
        self._holders: list[Run] = []
        self._last_batch: tuple[tuple[int, int] | None, list[StoredFailure]] = None, []
        self._counted = CountedRows(turn.scope, step.name if step else "")
        # The keys that the walk has given in this turn, and the marks of the rows that an earlier turn left in flight.
        self._given: set[str] = set()
        self._in_flight: set[str] = set()
        self._items = whole if isinstance(whole, Items) else None
        if self._items:
            self._items.batching.is_retry = True
            self._items.batching.readers.append(self._failed_batches)

    def entries(self, cursor: str | None) -> Generator[Entry, None, None]:
        if self._step is None or not self._step.failed:
            return
        self._holders = failures.holders(self._turn.runtime, self._parent)
        if self.table_at(None):
            yield from self._by_key(self._listed(json.loads(cursor or _START)), "")
            return
        self._in_flight = set(self._turn.journal.unfinished)
        at_start = cursor is None or cursor.startswith(BY_KEY)
        items = self.whole.entries(None if at_start else cursor)
        # Starting the source opens the table that it reads, if it reads one.
        first = list(islice(items, 1))
        if cursor and cursor.startswith(_AFTER_WALK):
            yield from self._not_found(json.loads(cursor.removeprefix(_AFTER_WALK)))
            return
        wanted = self._wanted()
        if at_start and wanted.has_others:
            listed = self._listed(json.loads(cursor.removeprefix(BY_KEY) if cursor else _START))
            yield from self._by_key(((place, row) for place, row in listed if not self._is_in_source(row)), BY_KEY)
        is_noting = self._turn.journal.is_stored and bool(wanted.with_history or self._gives_batches)
        if at_start and is_noting:
            self._counted.add(_WALK)
        yield from self._walk(chain(first, items) if wanted.places else iter(()), wanted.places)
        if (is_noting and _WALK in self._counted) or self._turn.is_dry:
            yield from self._not_found(json.loads(_START))

    def _walk(self, items: Iterator[Entry], places: dict[str, Place]) -> Iterator[Entry]:
        for key, item, after in items:
            place = None if key is None else places.get(key) or places.get(place_key(after or "null"))
            if key is None or place is None or self._was_retried(key):
                yield None, None, after
                continue
            row = self._batch(place[0], place[1])[place[2]]
            self._given |= {key, row.row}
            yield key, self._resumed(row, item), after

    def _was_retried(self, key: str) -> bool:
        """Whether a batch was retried earlier in the walk, and is met again because a member has moved since."""
        step = self._turn.progress.open
        # One that is ahead of the cursor is met again in any case, and the page does not run it.
        if not self._gives_batches or (step and mark_of(key) in step.ahead) or key not in self._counted:
            return False
        self._turn.scope.warn(
            "An item had moved in its source's order, so its batch was retried without it. Start a new run for it."
        )
        return True

    def _not_found(self, after: Place) -> Iterator[Entry]:
        """Yields each failed item that the walk did not meet, if it is finished from its history or must stay failed.

        The step passes over the rest.
        """
        for place, row in self._listed(after):
            if not self._is_watched(row.row) or self._is_met_in_this_turn(row.row):
                continue
            cursor = _AFTER_WALK + json.dumps(place)
            if row.row in self._counted:
                yield None, None, cursor
            elif not (kept := as_first_read(self._turn, *self._stored(row), self._revive)).failure:
                self._given.add(row.row)
                yield row.row, kept, cursor
            elif not self._turn.is_dry and (why := self._why_still_failed(row, kept.history)):
                self._turn.scope.warn(why)
                yield row.row, LeftFailed(row), cursor
            else:
                yield None, None, cursor

    def _why_still_failed(self, row: StoredFailure, history: History) -> str | None:
        if has_acted(history):
            return (
                f"Failed items of {row.failure.step!r} had acted, and their source no longer gives them, so they stay "
                "failed. Put them back in the source and send retry_failed, or finish them by hand and dismiss them."
            )
        if self._gives_batches and row.row not in self._failed_batches().by_key:
            return (
                f"Failed batches of {row.failure.step!r} were not found, and an earlier release did not record their "
                "members, so they stay failed. Finish them by hand, and dismiss them."
            )
        return None

    @property
    def _gives_batches(self) -> bool:
        return self._items is not None and self._items.batching.gives_batches

    def _is_watched(self, key: str) -> bool:
        """Whether a failed item may have to stay failed if the walk does not meet it."""
        return key in (self._wanted().places if self._gives_batches else self._wanted().with_history)

    def _is_met_in_this_turn(self, key: str) -> bool:
        return key in self._given or mark_of(key) in self._in_flight

    def note_counted(self, key: str) -> None:
        if self._turn.journal.is_stored and self._is_met_in_this_turn(key) and self._is_watched(key):
            self._counted.add(key)

    def _failed_batches(self) -> KnownBatches:
        assert self._step is not None
        if (wanted := self._wanted()).batches is None:
            members = BatchMembers(self._turn.scope, self._step.name, self._step.nexts)
            wanted.batches = members.read(map(mark_of, wanted.places))
        assert wanted.batches is not None
        return wanted.batches

    def _is_in_source(self, row: StoredFailure) -> bool:
        """Whether the row must be looked for by walking the source."""
        return not (row.home or row.batch) and row.is_in(self._turn.run.only)

    def _batch(self, holder: int, number: int) -> list[StoredFailure]:
        if self._last_batch[0] != (holder, number):
            self._last_batch = (holder, number), failures.batch(self._turn.runtime, self._holders[holder], number)
        return self._last_batch[1]

    def _listed(self, after: Place) -> Iterator[tuple[Place, StoredFailure]]:
        """The parent's batches no longer change, so a place among them is a cursor."""
        name = self._step and self._step.name
        for holder, run in enumerate(self._holders):
            for number in range(run.failure_batches):
                for n, row in enumerate(self._batch(holder, number) if [holder, number] >= after[:2] else ()):
                    if row.failure.step == name and [holder, number, n] > after:
                        yield [holder, number, n], row

    def _wanted(self) -> _Wanted:
        kept: dict[object, _Wanted] = self._turn.runtime.once("failed items", dict)
        if (name := (self._turn.run.run_uid, self._step and self._step.name)) not in kept:
            wanted = _Wanted()
            for place, row in self._listed(json.loads(_START)):
                if row.batch:
                    wanted.bound.setdefault(row.batch, []).append(place)
                if not self._is_in_source(row):
                    wanted.has_others = True
                    continue
                wanted.places[row.row] = place
                if row.journal:
                    wanted.with_history.add(row.row)
            kept.clear()
            kept[name] = wanted
        return kept[name]

    def _resumed(self, row: StoredFailure, item: Any) -> Any:
        is_same = not row.item or row.item == digest_of(item) or legacy.is_marked_item(item, row.item)
        batch = self._items and self._items.batch_of(row.row)
        if (not is_same or (batch and batch.has_other_items)) and self._turn.run.changed != "same":
            self._turn.scope.warn(
                "A failed item was not retried, since its list now has something else at that index. If that is the "
                'same item, mended, send retry_failed with "changed": "same". In future, give sequence key=.'
            )
            return LeftFailed(row)
        if row.journal is None or type(item) is BadItem:
            return item
        return Resumed(item, self._stored(row)[1])

    def _stored(self, row: StoredFailure) -> tuple[Start | None, History]:
        """Returns what was kept of a failed row, and the history that its retry gets."""
        start, events = load(self._turn.runtime, row.journal) if row.journal else (None, [])
        events = for_retry(events)
        if any(isinstance(one, Read) and one.table and one.value for one in events):
            self._turn.scope.warn(
                "Retried rows had written to a database after reading it, so those reads gave their first answers. "
                "If one must see what was mended, give it live=True, deploy, and send retry_failed."
            )
        if any(isinstance(one, Act) and one.is_sql and one.may_be_made for one in events):
            self._turn.scope.warn(
                "Retried rows had committed a write_sql. It was not made again, and what it wrote is not hidden: a row "
                "that was found again was run as it is now."
            )
        return start, self._turn.journal.new_history(events)

    def _by_key(self, listed: Iterator[tuple[Place, StoredFailure]], prefix: str) -> Iterator[Entry]:
        for is_bound, rows in groupby(listed, lambda one: bool(one[1].batch)):
            yield from (self._bound_batches if is_bound else self._single_rows)(rows, prefix)

    def _bound_batches(self, listed: Iterator[tuple[Place, StoredFailure]], prefix: str) -> Iterator[Entry]:
        """Yields each batch that had acted in the place of its first member, wherever the others are listed."""
        for place, row in listed:
            places, cursor = self._wanted().bound[row.batch or ""], prefix + json.dumps(place)
            if place == places[0]:
                rows = [self._batch(holder, number)[n] for holder, number, n in places]
                yield from self._bound_batch(row.batch or "", rows, cursor)
            else:
                yield None, None, cursor

    def _bound_batch(self, key: str, rows: list[StoredFailure], cursor: str) -> Iterator[Entry]:
        """Choosing one member chooses all, but for those that are dismissed."""
        only, history = self._turn.run.only, None
        # A member that an earlier retry left out has an older history than the others.
        with_history = (row for row in rows if row.journal and row.at)
        newest = max(with_history, key=lambda row: row.at or 0, default=None)
        chosen = newest if any(row.is_in(only) for row in rows) else None
        try:
            history = self._stored(chosen)[1] if chosen else None
        except JournalDamaged:
            self._turn.scope.warn("A batch stays failed, since `forget` has erased its history. Finish it by hand.")
        is_run = [history is not None and (row.is_in(only) or row.is_in(Selection())) for row in rows]
        if not self._turn.is_dry:
            yield from ((row.row, LeftFailed(row), None) for row, runs in zip(rows, is_run, strict=True) if not runs)
        if history is None:
            yield None, None, cursor
            return
        members = [
            Member(row.row, "", row.home[1] if row.home else "", None if runs else Left(is_bound=True))
            for row, runs in zip(rows, is_run, strict=True)
        ]
        batch = BatchInFlight(members, rows[0].home[0] if rows[0].home else None)
        table = self.table_at(rows[0].home) if batch.table else None
        values = reread_members(table, batch, history) if table else self._find_members(batch, rows)
        yield key, ResumedBatch(key, batch, values, history), cursor

    def _find_members(self, batch: BatchInFlight, rows: list[StoredFailure]) -> list[Any]:
        """Walks the source from its start for a batch's items. One that is not there as it was stays failed."""
        values: list[Any] = [None] * len(rows)
        missing = {rows[number].row: number for number in batch.remaining()}
        with closing(self.whole.entries(None)) as entries:
            for key, item, after in entries:
                number = missing.get(key or "")
                if number is None or type(item) is BadItem:
                    continue
                if not rows[number].item or rows[number].item == digest_of(item) or self._turn.run.changed == "same":
                    values[number] = item
                    batch.members[number] = replace(batch.members[number], cursor=after or "")
                    del missing[rows[number].row]
                if not missing:
                    break
        said = "The item's batch had acted, and its source no longer gives the item. Finish it by hand, and dismiss it."
        for number in missing.values():
            batch.leave(number, left_by(RowDiverged(said)))
        return values

    def _single_rows(self, listed: Iterator[tuple[Place, StoredFailure]], prefix: str) -> Iterator[Entry]:
        for is_chosen, rows in groupby(listed, lambda one: one[1].is_in(self._turn.run.only)):
            if is_chosen:
                yield from self._read(rows, prefix)
            elif not self._turn.is_dry:
                yield from ((row.row, LeftFailed(row), prefix + json.dumps(place)) for place, row in rows)

    def _read(self, listed: Iterator[tuple[Place, StoredFailure]], prefix: str) -> Iterator[Entry]:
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
                start, history = self._stored(row)
                value = reread(table, home, history, found[table, home[1]]) if table else LeftFailed(row)
                if value is PassedOver.DELETED and history.has_written_sql:
                    value = as_first_read(self._turn, start, history, self._revive)
                if isinstance(value, Resumed) and value.failure:
                    self._turn.scope.warn(f"A failed row stays failed. {value.failure}")
                    value = LeftFailed(row)
                yield row.row, value, prefix + json.dumps(place)
