"""A job's reads of its tables, through its history: a replay gets the same answers, and a retry not its own writes."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import count
from typing import Any, cast

from eachturn._engine.history import History
from eachturn._engine.planning import note_read
from eachturn._engine.scope import RowScope
from eachturn._engine.sources import OpenedTables
from eachturn._model.app import Row
from eachturn._model.encoding.codec import Item, from_item, to_item
from eachturn._model.encoding.values import unpack
from eachturn._model.journal import Act
from eachturn._tables.before_images import BeforeImages
from eachturn._tables.interface import Plan, Span, Target
from eachturn._tables.paging import TableRows
from eachturn._tables.writes import RowsSeen


class SeenOutsideRows(dict[str, frozenset[str] | None]):
    """The columns of each row that this turn's sources, every_turn functions and handler read with nothing hidden."""


def _saw_live(scope: RowScope, row: str, columns: frozenset[str] | None = None) -> None:
    scope.history.own_writes.saw_live(row, columns)
    if scope.step is None:
        seen = scope.turn.state(SeenOutsideRows)
        earlier = seen.get(row, columns)
        seen[row] = columns if earlier is columns else earlier and columns and earlier | columns


def note_reads_elsewhere(scope: RowScope, act: Act) -> None:
    """Tells the history which columns of a write that it has met were read by code that hides none of its writes."""
    own_writes, seen = scope.history.own_writes, scope.turn.state(SeenOutsideRows)
    # An item such as a batch is made of its source's rows, and is not itself read again with its writes hidden.
    opened = scope.turn.state(OpenedTables).by_identity.values() if scope.step and not scope.table else ()
    for change in act.changes:
        if change.row in seen:
            own_writes.saw_elsewhere(change, seen[change.row])
        for table in opened:
            if cast(TableRows, table).plan.target.physical == change.table:
                own_writes.saw_elsewhere(change, table.columns)


def read(scope: RowScope, target: Target, key: Row, *, live: bool) -> Row | None:
    history, row = scope.history, target.identity(key)
    note_read("table", target.name)

    def fetch() -> Row | None:
        found = target.read_row(key)
        if live or not history.recording:
            _saw_live(scope, row)
        return found if live else history.hide(row, found).row

    found = history.read("" if live else history.name("read", row), fetch, table=target.physical, live=live)
    if history.recording:
        BeforeImages.of(scope).saw(row, found)
        scope.state(RowsSeen).add(row, target, key)
    return found


def read_list(scope: RowScope, plan: Plan, *, batch: int, descending: bool, live: bool) -> Iterator[Row]:
    note_read("table", plan.target.name)
    if live or not scope.history.recording:
        return _listed_live(scope, plan, batch, descending)
    terms = [[term.column, term.op, term.value] for term in plan.terms]
    name = scope.history.name("list", plan.target.physical, plan.index.name, terms, plan.columns, descending)
    return _listed(scope, plan, name, batch, descending)


def _listed_live(scope: RowScope, plan: Plan, batch: int, descending: bool) -> Iterator[Row]:
    for row, _ in plan.target.store.walk(plan, Span(descending=descending), batch=batch, gauge=None):
        if row is not None:
            _saw_live(scope, identity := plan.target.identity(row), plan.columns)
            if scope.history.recording:
                BeforeImages.of(scope).saw(identity, row, plan.columns)
            yield row


def _listed(scope: RowScope, plan: Plan, name: str, batch: int, descending: bool) -> Iterator[Row]:
    """Gives the rows that the history holds, and goes on in the table from the last of them."""
    history, images, target = scope.history, BeforeImages.of(scope), plan.target
    order = history.listed_before(name)
    after: Item | None = None
    given: set[str] = set()

    def from_table() -> Iterator[Any]:
        stored = target.store.walk(plan, Span(after=after, descending=descending), batch=batch, gauge=None)
        for row, place in _without_own_writes(history, plan, stored, order, descending):
            if target.identity(row) not in given:
                yield [row, place and from_item(place)]

    def compared(entry: Any) -> tuple[Any, str]:
        return (entry[0], target.identity(entry[0])) if entry else (None, "")

    rest = from_table()
    try:
        for number in count():
            entry = history.read(f"{name}.{number}", lambda: next(rest, None), table=target.physical, compared=compared)
            if entry is None:
                return
            row, place = entry
            after, scope.listed_row = to_item(place) if place else after, target.identity(row)
            given.add(scope.listed_row)
            images.saw(scope.listed_row, row, plan.columns)
            scope.state(RowsSeen).add(scope.listed_row, target, row)
            yield row
    finally:
        scope.listed_row = ""


def _without_own_writes(
    history: History, plan: Plan, stored: Iterator[tuple[Row | None, Item]], order: list[str], descending: bool
) -> Iterator[tuple[Row, Item | None]]:
    """Yields a list as it would be without the writes that the function has yet to come to.

    A row that those writes changed is read by its key, and put back where the list had it before, which is `order`.
    """
    target, sort = plan.target, plan.sort
    keys = history.own_writes.unmet_in(target.physical, order)
    whole = dict(zip(keys, target.store.get_many(target, [unpack(key) for key in keys.values()]), strict=True))
    places = {row: number for number, row in enumerate(order)}

    def hidden(row: str, values: Row | None) -> Row | None:
        found = history.hide(row, values, plan.columns)
        return found.row if plan.accepts(found) else None

    waiting = deque((row, found) for row, values in whole.items() if (found := hidden(row, values)))

    def comes_before(row: str, values: Row, other: str, place: Item) -> bool:
        if row in places and other in places:
            return places[row] < places[other]
        if sort is None or sort not in values:
            return True
        # NULL sorts last.
        ours, theirs = (
            (value is None, value) for value in (values[sort], target.store.from_place(target, place)[sort])
        )
        return ours >= theirs if descending else ours <= theirs

    for found, place in stored:
        if found is None or (row := target.identity(found)) in whole:
            continue
        while waiting and comes_before(*waiting[0], row, place):
            yield plan.trim(waiting.popleft()[1]), None
        if history.own_writes.has_unmet(row):
            found = hidden(row, target.read_row(target.key_of(found)))
        if found is not None:
            yield plan.trim(found), place
    yield from ((plan.trim(values), None) for _, values in waiting)
