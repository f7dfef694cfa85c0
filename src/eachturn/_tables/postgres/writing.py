"""The half of PostgreSQL's store that writes. Every commit holds a marker, so nothing is inferred from a row.

One update or delete takes one round trip with its marker, unless the server may change what it writes or it sets off a
trigger or a cascade. Then the values are read back, and those that differ are stored with the marker, so that a replay
learns them too.

A with_idempotency block commits its mark as a marker. A later run looks for a mark in the log, before it can know where
the block writes. So the log's open mark is first bound to the database, and a copy of the mark follows the commit.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from decimal import MAX_PREC, Context, Decimal
from typing import Any

import msgspec
import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace

from eachturn._databases.database import Shortcut, database
from eachturn._databases.markers import Marker
from eachturn._engine.scope import RowScope
from eachturn._model.app import REMOVE, Add, Row
from eachturn._model.encoding.codec import attributes
from eachturn._model.encoding.values import pack, unpack
from eachturn._model.entries import Entry, State, log_expiry, new_id
from eachturn._model.journal import Change, value_digest
from eachturn._tables.binding import bind
from eachturn._tables.filters import matches
from eachturn._tables.interface import Target
from eachturn._tables.postgres import new_rows, statements, triggers
from eachturn._tables.postgres.shapes import column_of, shape_of
from eachturn._tables.writes import Committed, Correction, Recall, Write
from eachturn.errors import InvalidValue, SetupError

_NUMBERS = ("integer", "numeric", "float", "real")
_EXACT = Context(prec=MAX_PREC)


class PostgresWrites(Struct, frozen=True):
    """See `WritingStore` for what each method does."""

    database: str

    marks_every_write = True
    most_writes = None

    @property
    def label(self) -> str:
        return f"the database {self.database!r}"

    def written(self, target: Target, column: str, given: Any) -> Any:
        found = column_of(target, column)
        number = given.n if isinstance(given, Add) else given
        if isinstance(number, float | Decimal) and Decimal(number).is_nan():
            raise InvalidValue(f"The value for {column!r} of {target.subject} is NaN. Give a number, or None.")
        if not isinstance(given, Add):
            return given if given is REMOVE else found.stored(given)
        if found.kind not in _NUMBERS:
            raise InvalidValue(
                f"Add needs a number in {column!r} of {target.subject}, which has the type {found.type}. "
                "Set the column instead."
            )
        return Add(found.typed(given.n))

    def added(self, target: Target, column: str, old: Any, n: Any) -> Any:
        total = float(old or 0) + n if isinstance(n, float) else _EXACT.add(Decimal(old or 0), n)
        return column_of(target, column).stored(total)

    def remove(self, row: Row, column: str) -> None:
        row[column] = None

    def generated(self, target: Target, row: Row, recall: Recall) -> tuple[Row, bool]:
        return new_rows.generated(target, row, recall)

    def defaults(self, target: Target, row: Row) -> Row:
        return new_rows.dry_defaults(target, row)

    def check(self, write: Write) -> None:
        """The values have been checked by `written`. Only the server can judge a constraint."""

    def check_together(self, writes: Sequence[Write], more: Sequence[Write], marks: int) -> None:
        """A transaction has no limit, and may write a row twice."""

    def commit(
        self, scope: RowScope, writes: Sequence[Write], marks: Sequence[Entry], *, marker: str | None, repeated: bool
    ) -> Committed:
        bound = [bind(scope, mark, self.database) for mark in marks]
        if None in bound:
            return Committed(is_new=False)
        marks = list(filter(None, bound))
        markers = [Marker(_key_of(mark), mark.expires, _result(mark, [])) for mark in marks]
        # Even a write that no replay will look for needs a marker, since the answer to its COMMIT can be lost.
        markers = markers or [Marker(marker or new_id(), log_expiry(scope.turn.info.expires_at))]

        def make(connection: sa.Connection) -> str | None:
            corrections, triggered = triggers.watching(
                scope, connection, writes, lambda: [_make(connection, write) for write in writes]
            )
            differs = triggered or any(one.after for one in corrections)
            return _result(marks[0] if marks else None, corrections, triggered) if differs else None

        server, written = database(scope.runtime, self.database), None
        while written is None:
            with suppress(triggers.MissedChange):
                written = server.write(markers, make, None if marks else _shortcut(writes))
        for mark in marks if written.made else ():
            scope.turn.journal.writer.write_first(scope.runtime.stores.log.put_unless_committed(mark))
        return _committed(scope, written.result, is_new=written.made)

    def earlier_commit(self, scope: RowScope, marker: str | Entry) -> Committed:
        key = marker if isinstance(marker, str) else _key_of(marker)
        found = database(scope.runtime, self.database).read_markers([key]).get(key)
        return _committed(scope, found.result if found else None, is_new=False)

    def has_marker(self, scope: RowScope, marker: str) -> bool:
        def roll_back(connection: sa.Connection) -> None:
            raise _Absent

        # Only an insert waits for a COMMIT that is still in flight.
        try:
            database(scope.runtime, self.database).write([Marker(marker, 0)], roll_back)
        except _Absent:
            return False
        return True

    def may_have_written(self) -> bool:
        """Saying yes costs nothing, since the replay asks the marker."""
        return True

    def committed_mark(self, scope: RowScope, opened: Entry) -> Entry | None:
        found = database(scope.runtime, self.database).read_markers([key := _key_of(opened)])
        if key not in found or _is_revoked(found[key]):
            return None
        mark = _from_result(found[key].result)[0] or replace(opened, state=State.SENT, answer=None, forgotten=True)
        if not scope.turn.info.is_dry:
            log = scope.runtime.stores.log
            log.write([log.put_unless_committed(mark)])
        return mark

    def revoke(self, scope: RowScope, opened: Entry) -> bool:
        empty = Marker(_key_of(opened), opened.expires)
        return all(map(_is_revoked, database(scope.runtime, self.database).write([empty], lambda _: None).found))


class _Absent(Exception):
    pass


def _key_of(mark: Entry) -> str:
    """The key of a block's marker. It is stored data."""
    return f"{mark.key}.{mark.generation}" + (f".{mark.binding}" if mark.binding else "")


def _is_revoked(marker: Marker) -> bool:
    """Whether a marker only fills the place of a block's. One that a block committed always had a result."""
    return marker.result is None and not marker.forgotten


def _result(mark: Entry | None, corrections: Sequence[Correction], triggered: Sequence[Change] = ()) -> str:
    """What a marker holds. It is stored data."""
    pairs = [[one.before, one.after] for one in corrections]
    return pack([mark and attributes(mark), pairs, *msgspec.to_builtins(triggered)])


def _from_result(result: str | None) -> tuple[Entry | None, list[Correction], list[Change]]:
    mark, pairs, *triggered = unpack(result) if result else (None, [])
    corrections = [Correction(*one) for one in pairs]
    return mark and msgspec.convert(mark, Entry), corrections, msgspec.convert(triggered, list[Change])


def _committed(scope: RowScope, result: str | None, *, is_new: bool) -> Committed:
    """Reads a marker's result. What another run or row committed under the same key says nothing of these writes."""
    mark, corrections, triggered = _from_result(result)
    is_own = mark is None or (mark.origin, mark.row) == (scope.turn.info.origin, scope.logged_uid)
    return Committed(is_new, corrections, triggered) if is_own else Committed(is_new)


def _shortcut(writes: Sequence[Write]) -> Shortcut | None:
    write, *others = writes
    if others or write.action == "create" or triggers.fires_any(write):
        return None
    is_exact = write.action == "delete" or (write.values and not statements.may_differ(write))
    return Shortcut(*statements.changing(write)) if is_exact else None


def _make(connection: sa.Connection, write: Write) -> Correction:
    if write.action == "create":
        made = _insert(connection, write, dict(write.values))
    else:
        made = _change(connection, write) or _unless_skipped(connection, write)
        # INSERT ... ON CONFLICT DO UPDATE would refuse a row that exists unless it were given every NOT NULL column.
        if made is None and write.upsert and write.now and matches(write.conditions, {}):
            row = write.applied_to(new_rows.times(write.target, {**write.key, **write.values}, write.now)) or {}
            # If the key is taken, the row is out of reach, or another writer has just added it.
            made = _insert(connection, write, row) or _change(connection, write)
    if made is None:
        raise write.unmet()
    return made


def _insert(connection: sa.Connection, write: Write, row: Row) -> Correction | None:
    target, shape = write.target, shape_of(write.target)
    found = connection.execute(*statements.inserting(target, row, has_new_id=write.has_new_id)).first()
    if found is None:
        return None
    stored = shape.row(dict(zip(shape.columns, found, strict=True)))
    asked = write.applied_to(None) or {}
    after = {name: value for name, value in stored.items() if value_digest(asked, name) != value_digest(stored, name)}
    return _with_same_key(write, Correction(None, after))


def _change(connection: sa.Connection, write: Write) -> Correction | None:
    if write.action == "update" and not write.values:
        # An upsert with no values only makes sure of its row.
        return Correction() if connection.execute(statements.locking(write)).first() else None
    result = connection.execute(*statements.changing(write))
    if not result.returns_rows:
        return Correction() if result.rowcount else None
    if (found := result.first()) is None:
        return None
    shape, names = shape_of(write.target), statements.may_differ(write)
    old, new = (shape.row(dict(zip(names, half, strict=True))) for half in (found[: len(names)], found[len(names) :]))
    asked = write.applied_to(old) or {}
    differing = [name for name in names if value_digest(asked, name) != value_digest(new, name)]
    return _with_same_key(write, Correction({n: old[n] for n in differing}, {n: new[n] for n in differing}))


def _unless_skipped(connection: sa.Connection, write: Write) -> Correction | None:
    """For a write that changed no row: returns None if its condition is unmet, and raises if a trigger skipped it."""
    shape = shape_of(write.target)
    if write.action == "update" and not shape.has_triggers:
        return None
    if (found := connection.execute(statements.locking(write)).first()) is None:
        return None
    row = shape.row(dict(zip(shape.columns, found, strict=True)))
    asked = write.applied_to(row)
    if asked and all(value_digest(asked, name) == value_digest(row, name) for name in write.values):
        # As under suppress_redundant_updates_trigger.
        return Correction()
    # Another writer may have brought the row into the condition just before it was locked.
    if made := _change(connection, write):
        return made
    raise InvalidValue(
        f"A trigger, rule or policy of {write.target.subject} skipped the {write.action}, so it was rolled back. If "
        "that is meant, as for a soft delete, make the write with write_sql."
    )


def _with_same_key(write: Write, correction: Correction) -> Correction:
    if changed := [name for name in write.target.keys if name in correction.after]:
        raise SetupError(
            f"The database changes the primary key {changed[0]!r} of {write.target.subject} as a row is written, so "
            "eachturn cannot tell which row that is. Give it as it is stored, or write the row with write_sql."
        )
    return correction
