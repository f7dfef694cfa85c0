"""Finding what a write's triggers did to the rows that its function has seen, so that a retry can hide that too.

Those rows are locked and read before the writes, and read again after them, in the same transaction. Any difference
that the writes do not explain is the triggers' doing.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import sqlalchemy as sa

from eachturn._model.app import Row
from eachturn._model.encoding.values import pack
from eachturn._model.journal import Change, value_digest
from eachturn._tables.interface import Target
from eachturn._tables.postgres.conditions import has_any_key
from eachturn._tables.postgres.shapes import shape_of
from eachturn._tables.writes import Correction, RowsSeen, Write


class Watch:
    """The rows that the triggers of some writes may change unnoticed. Without triggers there are none."""

    def __init__(self, writes: Sequence[Write], seen: RowsSeen) -> None:
        shapes = [shape_of(write.target) for write in writes]
        self._writes = writes
        self._rows = seen.rows() if any(shape.has_any_trigger for shape in shapes) else {}
        if len(writes) == 1 and not shapes[0].has_after_trigger:
            # What a BEFORE trigger makes of the written row comes back from the statement itself.
            self._rows.pop(writes[0].row, None)
        targets = {target.physical: target for target, _ in self._rows.values()}
        # Always in one order, so that two transactions seldom wait for each other.
        self._queries = [
            (target, _locking(target, [key for table, key in self._rows.values() if table.physical == name]))
            for name, target in sorted(targets.items())
            if target.store == writes[0].store
        ]

    def around(
        self, connection: sa.Connection, make: Callable[[], list[Correction]]
    ) -> tuple[list[Correction], list[Change]]:
        """Makes the writes. Returns their final corrections, and the changes to the rows that they do not name."""
        before = [connection.execute(query).all() for _, query in self._queries]
        corrections, changes = make(), []
        if self._queries:
            # Deferred triggers would otherwise fire only at the COMMIT.
            connection.exec_driver_sql("SET CONSTRAINTS ALL IMMEDIATE")
        for (target, query), earlier in zip(self._queries, before, strict=True):
            written = [write for write in self._writes if write.target.physical == target.physical]
            old, new = _differing(target, earlier, connection.execute(query).all(), [one.key for one in written])
            for row in filter(self._rows.__contains__, old | new):
                changes += self._account_for(row, old.get(row), new.get(row), corrections)
        return corrections, changes

    def _account_for(self, row: str, old: Row | None, new: Row | None, corrections: list[Correction]) -> list[Change]:
        """Returns the triggers' change to a row. Their update of a written row goes into that write's correction."""
        expected, last = old, None
        for number, write in enumerate(self._writes):
            if write.row == row:
                old, last, asked = expected, number, write.applied_to(expected)
                expected = asked and asked | corrections[number].after
        target, key = self._rows[row]
        where = target.physical, pack(key)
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
