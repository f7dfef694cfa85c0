"""A job's reads of its tables. A row that runs again gets the answers that it got before."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

from eachturn._engine.history import RowJournal
from eachturn._engine.scope import RowScope
from eachturn._model.app import Row
from eachturn._model.encoding.codec import Item, from_item, to_item
from eachturn._model.encoding.values import unpack
from eachturn._model.journal import Change
from eachturn._tables.before_images import Known, identity
from eachturn._tables.filters import matches
from eachturn._tables.plan import Plan
from eachturn._tables.reading import read_row, read_rows, walk
from eachturn._tables.target import Target


def read(scope: RowScope, target: Target, key: Row) -> Row | None:
    journal = scope.journal
    if not journal.recording:
        return read_row(target, key)
    row = identity(target, key)
    name = journal.name("read", row)
    found: Row | None
    is_kept, found = journal.recall(name)
    if not is_kept:
        found = read_row(target, key)
        # After a break, what the code outside the loops read before its last act is all in the journal.
        if journal.start or not journal.is_replay:
            if found is not None and not journal.is_replay:
                journal.earlier.forget_reverted(row, found)
            found = journal.undo(row, found)
        journal.record(name, found)
    Known.of(scope).saw(row, found)
    return found


def read_list(scope: RowScope, plan: Plan, *, batch: int, descending: bool) -> Iterator[Row]:
    if not scope.journal.recording:
        return (row for row, _ in walk(plan, batch=batch, descending=descending) if row is not None)
    terms = [[term.column, term.op, term.value] for term in plan.terms]
    name = scope.journal.name("list", plan.target.physical, plan.index.name, terms, plan.columns, descending)
    return _until_left(scope.journal, _listed(scope, plan, name, batch, descending))


def _until_left(journal: RowJournal, rows: Iterator[Row]) -> Iterator[Row]:
    """What the function does after the list is for none of its rows, even if it left the list early."""
    try:
        yield from rows
    finally:
        journal.saw_item("")


def _listed(scope: RowScope, plan: Plan, name: str, batch: int, descending: bool) -> Iterator[Row]:
    """Gives the rows that the journal holds, and goes on in the table from the last of them."""
    journal, known = scope.journal, Known.of(scope)
    after: Item | None = None
    given: set[str] = set()

    def give(row: Row, which: str) -> Row:
        journal.saw_item(which)
        known.saw(which, row, plan.columns)
        if journal.has_room:
            given.add(which)
        return row

    while (recalled := journal.recall(f"{name}.{len(given)}"))[0] and recalled[1] is not None:
        row, place = recalled[1]
        after = to_item(place) if place else after
        yield give(row, identity(plan.target, row))
    if not recalled[0]:
        brought_back = _taken_out_by_own_writes(scope, plan, given)
        stored = walk(plan, batch=batch, descending=descending, after=after)
        for row, place in chain(((row, None) for row in brought_back.values()), stored):
            which = identity(plan.target, row) if row is not None else ""
            if row is not None and place is not None:
                row = None if which in brought_back or which in given else journal.undo(which, row)
            if row is not None:
                journal.record(f"{name}.{len(given)}", [row, place and from_item(place)], compared=row)
                yield give(row, which)
        journal.record(f"{name}.{len(given)}", None)


def _taken_out_by_own_writes(scope: RowScope, plan: Plan, given: set[str]) -> dict[str, Row]:
    """Returns the rows that would match but for writes that the function made before, and has yet to come to."""
    filtered = {term.column for term in plan.terms}
    changes: dict[str, list[Change]] = {}
    for change in scope.journal.changes_to_come():
        if change.table == plan.target.physical and change.row not in given:
            changes.setdefault(change.row, []).append(change)
    moved = {
        which: own
        for which, own in changes.items()
        if any(change.action == "delete" or filtered.intersection(change.columns) for change in own)
    }
    stored = read_rows(plan.target, [to_item(unpack(own[0].key)) for own in moved.values()])
    rows = {which: scope.journal.undo(which, row) for which, row in zip(moved, stored, strict=True)}
    return {which: plan.trim(row) for which, row in rows.items() if row and matches(plan.terms, row)}
