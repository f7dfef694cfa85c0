"""Finding what a write's triggers did to the rows that its function has seen, so that a retry can hide that too.

Those rows are locked and read before the writes, and read again after them, in the same transaction. Any difference
that the writes do not explain is the triggers' doing. A foreign key's cascade counts as a trigger.

If each write of a batch read the whole batch, the time would grow with the square of its size. So where a function has
seen many rows of a table, only those that the writes name are read. The server's count of the rows that the transaction
has changed then shows whether a trigger changed another. If so, the transaction is made again with all of them read.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from eachturn._engine.scope import RowScope
from eachturn._model.app import Row
from eachturn._model.encoding.values import pack
from eachturn._model.journal import Change, value_digest
from eachturn._tables.interface import Target
from eachturn._tables.postgres.conditions import has_any_key
from eachturn._tables.postgres.shapes import shape_of
from eachturn._tables.writes import Correction, RowsSeen, SeenInTable, Write

# Up to this many rows of a table are all read, which is no slower than counting.
_FEW = 20
# How many times this session has inserted, updated or deleted a row of these tables. NULL if the server does not count.
_TIMES_CHANGED = sa.text("""
SELECT sum(pg_stat_get_xact_tuples_inserted(id) + pg_stat_get_xact_tuples_updated(id)
    + pg_stat_get_xact_tuples_deleted(id))
FROM unnest(CAST(:ids AS oid[])) id WHERE current_setting('track_counts')::boolean
""")


class MissedChange(Exception):
    """A trigger has changed a row that was not read. The transaction must be rolled back, and made again."""


class _Unpredictable(set[tuple[str, frozenset[str]]]):
    """For one turn: each table in which a write has changed rows that it did not name, with the tables written."""


def fires_any(write: Write) -> bool:
    """Whether a write may set off a trigger or a cascade."""
    return shape_of(write.target).has_any_trigger or _cascades(write)


def _cascades(write: Write) -> bool:
    shape = shape_of(write.target)
    if write.action == "update":
        return not shape.cascading_columns.isdisjoint([*write.values, *shape.computed])
    return write.action == "delete" and shape.cascades_deletes


def watching(
    scope: RowScope, connection: sa.Connection, writes: Sequence[Write], make: Callable[[], list[Correction]]
) -> tuple[list[Correction], list[Change]]:
    """Makes the writes. Returns their final corrections, and their triggers' changes to other rows."""
    tables = scope.state(RowsSeen).tables if any(map(fires_any, writes)) else {}
    # Always in one order, so that two transactions seldom wait for each other.
    seen = [table for _, table in sorted(tables.items()) if table.target.store == writes[0].store]
    if not seen or _returns_all(writes, seen):
        return make(), []
    watches = [_TableWatch(scope, connection, writes, table) for table in seen]
    corrections = make()
    # Deferred triggers would otherwise fire only at the COMMIT.
    connection.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")
    return corrections, [change for watch in watches for change in watch.changes(corrections)]


def _returns_all(writes: Sequence[Write], seen: Sequence[SeenInTable]) -> bool:
    """Whether the only row seen is the written one, and its statement returns what a BEFORE trigger makes of it."""
    write = writes[0]
    is_alone = len(writes) == len(seen) == 1 and seen[0].keys.keys() == {write.row}
    return is_alone and not (shape_of(write.target).has_after_trigger or _cascades(write))


class _TableWatch:
    """The seen rows of one table, as they were before a transaction's writes."""

    def __init__(self, scope: RowScope, connection: sa.Connection, writes: Sequence[Write], seen: SeenInTable) -> None:
        self._connection, self._writes, self._target = connection, writes, seen.target
        # The places of the writes to each row of this table.
        self._written: dict[str, list[int]] = defaultdict(list)
        for number, write in enumerate(writes):
            if write.target.physical == seen.target.physical:
                self._written[write.row].append(number)
        self._unpredictable = scope.turn.state(_Unpredictable)
        self._which = seen.target.physical, frozenset(write.target.physical for write in writes)
        self._is_partial = len(seen.keys) > _FEW and self._which not in self._unpredictable
        self._keys = _named(writes, seen) if self._is_partial else seen.keys
        self._query = _locking(seen.target, list(self._keys.values())) if self._keys else None
        self._before = self._read()
        self._times_before = self._times_changed() if self._is_partial else None

    def changes(self, corrections: list[Correction]) -> list[Change]:
        """After the writes: returns the triggers' changes, and completes the corrections."""
        own = [self._writes[number] for numbers in self._written.values() for number in numbers]
        old, new = _differing(self._target, self._before, self._read(), [write.key for write in own])
        changes = []
        for row in filter(self._keys.__contains__, old | new):
            changes += self._account_for(row, old.get(row), new.get(row), corrections)
        if self._is_partial:
            # An upsert with no values may have changed nothing.
            explained = len(changes) + sum(write.action != "update" or bool(write.values) for write in own)
            if self._times_before is None or self._times_changed() != self._times_before + explained:
                self._unpredictable.add(self._which)
                raise MissedChange
        return changes

    def _read(self) -> Sequence[Sequence[Any]]:
        return () if self._query is None else self._connection.execute(self._query).all()

    def _times_changed(self) -> int | None:
        return self._connection.execute(_TIMES_CHANGED, {"ids": shape_of(self._target).ids}).scalar()

    def _account_for(self, row: str, old: Row | None, new: Row | None, corrections: list[Correction]) -> list[Change]:
        """Returns the triggers' change to a row. Their update of a written row goes into that write's correction."""
        expected, last = old, None
        for last in self._written.get(row, ()):
            old, asked = expected, self._writes[last].applied_to(expected)
            expected = asked and asked | corrections[last].after
        where = self._target.physical, pack(self._keys[row])
        if expected is None:
            return [Change(row, "create", *where, by_trigger=True)] if new else []
        if new is None:
            return [Change(row, "delete", *where, before=pack(expected), known=None, by_trigger=True)]
        digests = {name: digest for name in new if (digest := value_digest(new, name)) != value_digest(expected, name)}
        was = {name: old[name] for name in digests} if old else {}
        if last is not None:
            own = corrections[last]
            earlier = None if own.before is None else own.before | was
            corrections[last] = Correction(earlier, own.after | {name: new[name] for name in digests})
        elif digests:
            return [Change(row, "update", *where, before=pack(was), known=tuple(was), after=digests, by_trigger=True)]
        return []


def _named(writes: Sequence[Write], seen: SeenInTable) -> dict[str, Row]:
    """The seen rows that are written, or whose key is one of the written values, as a payment names its invoice."""
    values = (value for write in writes for value in (*write.key.values(), *write.values.values()))
    rows = [*(write.row for write in writes), *(seen.by_key.get(str(value)) for value in values)]
    return {row: seen.keys[row] for row in rows if row in seen.keys}


def _locking(target: Target, keys: Sequence[Row]) -> sa.Executable:
    """Selects rows. The lock keeps another writer's change from being taken for a trigger's."""
    shape = shape_of(target)
    query = sa.select(*shape.table.c).where(has_any_key(target, keys))
    query = query.order_by(*(shape.table.c[name] for name in target.keys))
    return query.with_for_update(key_share=True) if shape.may_lock else query


def _differing(
    target: Target, before: Sequence[Sequence[Any]], after: Sequence[Sequence[Any]], written: Sequence[Row]
) -> tuple[dict[str, Row], dict[str, Row]]:
    """The old and the new rows by identity, less those that are unchanged and were not written.

    A batch may have 1,000 rows and as many writes, so the rows are compared before they are converted.
    """
    shape = shape_of(target)
    names = list(shape.columns)
    key_of = itemgetter(*map(names.index, target.keys))
    kept = [key_of([key.get(name) for name in names]) for key in written]
    old, new = ({repr(tuple(values)): values for values in found} for found in (before, after))

    def rows(own: dict[str, Sequence[Any]], other: dict[str, Sequence[Any]]) -> dict[str, Row]:
        differing = (values for text, values in own.items() if text not in other or key_of(values) in kept)
        converted = (shape.row(dict(zip(names, values, strict=True))) for values in differing)
        return {target.identity(row): row for row in converted}

    return rows(old, new), rows(new, old)
