"""What a function has seen of the app's tables, and so what each of its writes replaces."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice

from msgspec import Struct
from msgspec.structs import replace

from eachturn._engine.scope import RowScope
from eachturn._model.app import REMOVE, Add, Row
from eachturn._model.encoding.values import copied, pack, unpack
from eachturn._model.journal import UNKNOWN, Change, value_digest
from eachturn._tables.filters import matches
from eachturn._tables.paging import paged_table
from eachturn._tables.writes import Correction, RowsSeen, Write

_MAX_ROWS = 1_000


class _Image(Struct, frozen=True):
    # None for a row that is not there.
    values: Row | None
    # The columns that are known, or None for all of them.
    columns: frozenset[str] | None

    def knows(self, column: str) -> bool:
        return self.columns is None or column in self.columns

    def after(self, write: Write) -> _Image:
        if write.action == "delete":
            return _Image(None, None)
        values, known = dict(self.values or {}), set()
        for column, new in write.values.items():
            if new is REMOVE:
                write.store.remove(values, column)
            elif not isinstance(new, Add):
                values[column] = new
            else:
                total = write.store.added(write.target, column, values.pop(column, 0), new.n)
                if total is None or not self.knows(column):
                    continue
                values[column] = total
            known.add(column)
        return _Image(values, None if self.columns is None or write.action == "create" else self.columns | known)


_UNSEEN = _Image({}, frozenset())


class BeforeImages:
    def __init__(self) -> None:
        self._images: dict[str, _Image] = {}
        # The rows that were seen and whose images are not held. Each is read again if it is written to.
        self._dropped: set[str] = set()
        self._has_own_row = False

    @staticmethod
    def of(scope: RowScope) -> BeforeImages:
        images = scope.state(BeforeImages)
        if not images._has_own_row:
            images._has_own_row = True
            if table := paged_table(scope):
                for row in scope.original if scope.batch else [scope.original]:
                    if isinstance(row, dict):
                        images.saw(identity := table.plan.target.identity(row), row, table.plan.columns)
                        scope.state(RowsSeen).add(identity, table.plan.target, row, is_own=True)
        return images

    def saw(self, row: str, values: Row | None, columns: frozenset[str] | None = None) -> None:
        if row not in self._images and len(self._images) == _MAX_ROWS:
            # The first is kept, since it is often the loop's own row.
            self.drop(next(islice(self._images, 1, None)))
        earlier = self._images.get(row, _UNSEEN)
        if values is not None and columns is not None and earlier.values is not None:
            others = {name: value for name, value in earlier.values.items() if name not in columns}
            values, columns = others | values, None if earlier.columns is None else columns | earlier.columns
        self._images[row] = _Image(copied(values), columns)

    def whole(self, row: str) -> Row | None:
        """The row as the function has seen it, if it is there and all its columns are known."""
        image = self._images.get(row, _UNSEEN)
        return image.values if image.columns is None else None

    def drop_all(self) -> None:
        for row in list(self._images):
            self.drop(row)

    def drop(self, row: str) -> None:
        if self._images.pop(row, None):
            self._dropped.add(row)

    def changes(self, writes: Sequence[Write], *, may_read: bool = True) -> tuple[Change, ...]:
        """What each write will do. A later write to a row replaces what an earlier one left there."""
        changes, left = [], dict[str, _Image]()
        for write in writes:
            row = write.row
            if may_read and row in self._dropped and row not in self._images and write.action != "create":
                self.saw(row, write.target.read_row(write.key))
            image = left.get(row) or self._images.get(row, _UNSEEN)
            left[row] = image.after(write)
            changes.append(self._change(write, image, left[row]))
        return tuple(changes)

    @staticmethod
    def _change(write: Write, image: _Image, after: _Image) -> Change:
        row, where = write.row, (write.target.physical, pack(write.key))
        if write.action == "create":
            return Change(row, "create", *where)
        if write.action == "delete":
            known = None if image.columns is None else tuple(sorted(image.columns))
            return Change(row, "delete", *where, before=pack(image.values or {}), known=known)
        digests = {n: value_digest(after.values or {}, n) if after.knows(n) else UNKNOWN for n in write.values}
        if image.values is None:
            return Change(row, "create", *where, after=digests)
        known = tuple(filter(image.knows, write.values))
        before = pack({name: image.values[name] for name in known if name in image.values})
        return Change(row, "update", *where, before=before, known=known, after=digests)

    def allows(self, write: Write) -> bool:
        """Whether what the function has seen and written shows that the write's condition holds."""
        image = self._images.get(write.row)
        if image is None or not all(image.knows(term.column) for term in write.where):
            return False
        if image.values is None:
            return write.allowed_on(None)
        return write.action != "create" and matches(write.where, image.values)

    def wrote(self, write: Write, corrected: Row) -> None:
        if write.row in self._images or write.row not in self._dropped:
            after = self._images.pop(write.row, _UNSEEN).after(write)
            self.saw(write.row, after.values, after.columns)
            if corrected:
                self.saw(write.row, corrected, frozenset(corrected))


def corrected(change: Change, correction: Correction) -> Change:
    """The change that a write really made. Hiding a row's own writes depends on the exact values."""
    after = change.after | {name: value_digest(correction.after, name) for name in correction.after}
    if change.action != "update":
        return replace(change, after=after) if change.after else change
    if correction.before is None:
        return Change(change.row, "create", change.table, change.key, change.number, after=after)
    known = tuple(dict.fromkeys([*(change.known or ()), *correction.before]))
    return replace(change, before=pack(unpack(change.before) | correction.before), known=known, after=after)
