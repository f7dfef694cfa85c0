"""What a row's function has seen of the app's tables, and so what each of its writes replaced."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from typing import Any

from msgspec.structs import replace

from eachturn._engine.scope import RowScope
from eachturn._model.app import REMOVE, Add, Row
from eachturn._model.encoding.codec import added_exactly
from eachturn._model.encoding.values import copied, fingerprint, pack, unpack
from eachturn._model.journal import Act, Change
from eachturn._model.limits import JOURNAL_ROW_BYTES
from eachturn._tables.filters import MISSING, Term, matches
from eachturn._tables.paging import paged_table
from eachturn._tables.target import Target
from eachturn._tables.writes import Write

# A larger value is left out of a change, as if it had never been read.
_VALUE_CHARACTERS = 20_000
_MAX_ROWS = 1_000


def identity(target: Target, key: Row) -> str:
    return fingerprint([target.physical, [key[column] for column in target.keys]])


class _Seen:
    def __init__(self, values: Row | None, columns: frozenset[str] | None) -> None:
        # None for a row that is not there.
        self.values = values
        # The columns that are known, or None for all of them.
        self.columns = columns

    def knows(self, column: str) -> bool:
        return self.columns is None or column in self.columns

    def get(self, column: str) -> Any:
        return (self.values or {}).get(column, MISSING)


class Known:
    def __init__(self) -> None:
        self._rows: dict[str, _Seen] = {}
        self._has_own_row = False

    @staticmethod
    def of(scope: RowScope) -> Known:
        known = scope.state(Known)
        if not known._has_own_row:
            known._has_own_row = True
            if (table := paged_table(scope)) and isinstance(row := scope.original, dict):
                known.saw(identity(table.plan.target, row), row, table.plan.columns)
        return known

    def saw(self, row: str, values: Row | None, columns: frozenset[str] | None = None) -> None:
        if row not in self._rows and len(self._rows) == _MAX_ROWS:
            # The first is kept, since it is often the loop's own row.
            del self._rows[next(islice(self._rows, 1, None))]
        self._rows[row] = _Seen(copied(values), columns)

    def change(self, write: Write) -> Change:
        where = {"table": write.target.physical, "key": pack(write.key)}
        return replace(self._change(write), written=tuple(write.values) if write.action == "update" else (), **where)

    def _change(self, write: Write) -> Change:
        row = identity(write.target, write.key)
        seen = self._rows.get(row)
        if seen is None or write.action == "create":
            return Change(row, write.action)
        if write.action == "delete":
            whole = pack(seen.values or {})
            return Change(row, "delete", before=whole if len(whole) < JOURNAL_ROW_BYTES else "{}")
        if seen.values is None:
            return Change(row, "create")
        pairs = dict(_before_and_after(seen, write))
        before, after = ({name: pair[n] for name, pair in pairs.items() if pair[n] is not MISSING} for n in (0, 1))
        return Change(row, "update", tuple(pairs), pack(before), pack(after))

    def allows(self, write: Write) -> bool:
        """Whether what the function has seen and written shows that the write's condition holds."""
        seen = self._rows.get(identity(write.target, write.key))
        if seen is None or not all(seen.knows(term.column) for term in write.where):
            return False
        if seen.values is None:
            return write.allowed_on(None)
        return write.action != "create" and matches(write.where, seen.values)

    def wrote(self, write: Write) -> None:
        row = identity(write.target, write.key)
        seen = self._rows.get(row) or _Seen({}, None if write.action == "create" else frozenset())
        values = {name: _after(seen, name, new) for name, new in write.values.items()}
        columns = None if seen.columns is None else seen.columns | {n for n, v in values.items() if v is not _UNKNOWN}
        after = {
            name: value for name, value in ((seen.values or {}) | values).items() if value not in (MISSING, _UNKNOWN)
        }
        self.saw(row, None if write.action == "delete" else after, None if write.action == "delete" else columns)

    def skipped(self, act: Act) -> None:
        """Takes in the writes of a with_idempotency block that was made before, and is not run again."""
        for change in act.changes:
            seen = self._rows.pop(change.row, None)
            if seen and seen.values is not None and change.action == "update":
                others = {name: value for name, value in seen.values.items() if name not in change.columns}
                self.saw(change.row, others | unpack(change.after), seen.columns)


_UNKNOWN = object()


def _after(seen: _Seen, column: str, new: Any) -> Any:
    if not isinstance(new, Add):
        return MISSING if new is REMOVE else new
    old = 0 if seen.get(column) is MISSING else seen.get(column)
    return added_exactly(old, new.n) if seen.knows(column) and type(old) in (int, Decimal) else _UNKNOWN


def _before_and_after(seen: _Seen, write: Write) -> Iterator[tuple[str, tuple[Any, Any]]]:
    for column, new in write.values.items():
        pair = seen.get(column), _after(seen, column, new)
        if seen.knows(column) and pair[1] is not _UNKNOWN and len(repr(pair)) < _VALUE_CHARACTERS:
            yield column, pair


def still_matches(terms: Sequence[Term], row: Row, changes: Iterable[Change]) -> bool:
    """Tests a row that has had its function's own writes taken out. One that could not be is not held against it."""
    unknown = {column for change in changes for column in change.written if column not in change.columns}
    return matches([term for term in terms if term.column not in unknown], row)
