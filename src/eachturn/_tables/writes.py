"""A create, update or delete as plain data, and the half of a store's interface that commits it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from decimal import Decimal
from functools import cached_property
from typing import Any, Literal, Protocol, cast

from msgspec import Struct
from msgspec.structs import replace

from eachturn._engine.scope import RowScope
from eachturn._model.app import REMOVE, Add, Row
from eachturn._model.encoding.codec import cut, plain
from eachturn._model.entries import Entry
from eachturn._model.journal import Change
from eachturn._tables.filters import Term, matches
from eachturn._tables.interface import Store, Target
from eachturn.errors import ConditionFailed, InvalidValue, OutOfReach, SetupError

# Returns what its argument made when the function came to this create before, or else calls it and records that.
Recall = Callable[[Callable[[], Any]], Any]

#: Tables: A retry does not see what triggers did to its own row, or to the first {count} rows that it read.
_MOST_WATCHED = 100


class Write(Struct, frozen=True, dict=True):
    action: Literal["create", "update", "delete"]
    target: Target
    key: Row
    values: Mapping[str, Any]
    where: Sequence[Term] = ()
    upsert: bool = False
    # The creation time of the row that an upsert adds.
    now: datetime | None = None
    # The columns that eachturn filled in, and whether one of them is a new id, which no other row can have.
    generated: tuple[str, ...] = ()
    has_new_id: bool = False
    # What eachturn requires of the row besides the job's `where`, so that another writer is not overwritten.
    provided: Sequence[Term] = ()

    @property
    def store(self) -> WritingStore:
        return store_of(self.target)

    @property
    def conditions(self) -> list[Term]:
        return [*self.where, *self.provided]

    @property
    def adds(self) -> bool:
        return bool(self.added_columns)

    @property
    def added_columns(self) -> list[str]:
        return [column for column, value in self.values.items() if isinstance(value, Add)]

    @property
    def content(self) -> list[Any]:
        """All that the job gave, in a form that can be fingerprinted."""
        values = {
            n: () if v is REMOVE else v for n, v in {**self.key, **self.values}.items() if n not in self.generated
        }
        return [self.action, self.target.physical, values, [[term.column, term.op, term.value] for term in self.where]]

    @cached_property
    def row(self) -> str:
        return self.target.identity(self.key)

    def only(self, columns: Iterable[str], where: Sequence[Term]) -> Write:
        """This update, with only some of its columns and with another condition."""
        return update(
            self.target, self.key, {name: self.values[name] for name in columns}, where, upsert=False, now=None
        )

    def only_if(self, terms: Sequence[Term]) -> Write:
        """This write, made only if its row exists and also meets `terms`."""
        return _accepted(replace(self, provided=terms, upsert=False))

    def allowed_on(self, row: Row | None) -> bool:
        """The write's condition, for a dry try."""
        if row is None:
            return self.action == "create" or (self.upsert and matches(self.where, {}))
        return self.action != "create" and matches([*self.target.reach, *self.where], row)

    def applied_to(self, row: Row | None) -> Row | None:
        if self.action == "delete":
            return None
        after = (row or {}) | self.key
        for column, value in self.values.items():
            if value is REMOVE:
                self.store.remove(after, column)
            elif not isinstance(value, Add):
                after[column] = value
            elif (total := self.store.added(self.target, column, old := after.get(column, 0), value.n)) is not None:
                after[column] = total
            else:
                raise InvalidValue(
                    f"Add needs a number in {column!r} of {self.target.subject}, and the row holds a "
                    f"{type(old).__name__}. Set the column instead."
                )
        return after

    def could_have_left(self, row: Row | None) -> bool:
        """Whether `row` looks as it would after this write. An equal write by someone else cannot be told apart."""
        if row is None or self.action == "delete":
            return row is None and self.action == "delete"
        if self.has_new_id:
            return True
        untouched = [term for term in [*self.target.reach, *self.where] if term.column not in self.values]
        return self.applied_to(row) == row and matches(untouched, row)

    def unmet(self) -> ConditionFailed:
        if self.action == "create":
            cause = "it already has a row with that primary key. Use update, with upsert=True if the row may be new"
        elif self.where:
            cause = "the row is missing or does not meet `where`. Catch ConditionFailed if that is expected"
        else:
            cause = "it has no such row within the job's reach. Check the primary key, or catch ConditionFailed"
        return ConditionFailed(f"Could not {self.action} {self.key!r:.150} in {self.target.subject}: {cause}.")


class Correction(Struct, frozen=True, array_like=True):
    """The columns that a write left otherwise than it asked: through a default, a trigger or rounding."""

    # What they held before. None if the write added the row.
    before: Row | None = {}
    after: Row = {}


class Committed(Struct, frozen=True):
    # False if the marker or one of the marks was there already, so that nothing was written now.
    is_new: bool
    # One for each write, or none at all.
    corrections: Sequence[Correction] = ()
    # What the writes' triggers did to other rows that the function had seen.
    triggered: Sequence[Change] = ()


class SeenInTable(Struct, frozen=True):
    target: Target
    # Each row's key, by the row's identity.
    keys: dict[str, Row] = {}
    # Each row's identity by its key as text, if the key has one column.
    by_key: dict[str, str] = {}


class RowsSeen:
    """The rows of a function's loop, and the first that it has read. A write's triggers are watched for on these."""

    def __init__(self) -> None:
        self.tables: dict[str, SeenInTable] = {}
        self._read: set[str] = set()

    def add(self, row: str, target: Target, values: Row, *, is_own: bool = False) -> None:
        if not is_own:
            if len(self._read) == _MOST_WATCHED:
                return
            self._read.add(row)
        table = self.tables.setdefault(target.physical, SeenInTable(target))
        table.keys[row] = {name: values[name] for name in target.keys}
        if len(target.keys) == 1:
            table.by_key[str(values[target.keys[0]])] = row


class WritingStore(Store, Protocol):
    """The half of a store that writes. Every store has it."""

    @property
    def label(self) -> str:
        """Names the store in a message."""

    @property
    def marks_every_write(self) -> bool:
        """Whether even a write by itself commits with a marker. If not, `unmarked.py` says what became of one."""

    @property
    def most_writes(self) -> int | None:
        """How many writes and marks a transaction holds."""

    def written(self, target: Target, column: str, given: Any) -> Any:
        """Like `value`, for what a write gives a column. That may be an `Add` or `REMOVE`."""

    def added(self, target: Target, column: str, old: Any, n: Any) -> Any:
        """What `Add(n)` makes of a column's value, or None if that is not a number."""

    def remove(self, row: Row, column: str) -> None:
        """Does to a row in memory what `REMOVE` does to a stored one."""

    def generated(self, target: Target, row: Row, recall: Recall) -> tuple[Row, bool]:
        """Returns the key and the times that a new row lacks, and whether there is a new id among them."""

    def defaults(self, target: Target, row: Row) -> Row:
        """For a dry try: what the store itself would put in the other columns of a new row."""

    def check(self, write: Write) -> None:
        """Raises `InvalidValue` for a write that the store would refuse, so that a dry try shows it too."""

    def check_together(self, writes: Sequence[Write], more: Sequence[Write], marks: int) -> None:
        """Raises `InvalidTransaction` if a transaction of `writes` cannot also hold `more`, and that many marks."""

    def commit(
        self, scope: RowScope, writes: Sequence[Write], marks: Sequence[Entry], *, marker: str | None, repeated: bool
    ) -> Committed:
        """Makes all of the writes or none, unless they were made before. Raises the row's error if one is refused.

        `marks` are those of the with_idempotency blocks that end with these writes. Without any, `marker` is the key
        that proves the commit, if it must be known again. `repeated` says that a write with neither may have been made.
        """

    def has_marker(self, scope: RowScope, marker: str) -> bool:
        """Whether the commit with this marker was made."""

    def earlier_commit(self, scope: RowScope, marker: str | Entry) -> Committed:
        """What this row's own commit with a marker, or with a block's first mark, left otherwise than it asked."""

    def may_have_written(self) -> bool:
        """Whether this thread's last `commit`, which raised, may have taken effect."""

    def committed_mark(self, scope: RowScope, opened: Entry) -> Entry | None:
        """Given a block's open mark from the log, returns the mark that the block has committed here, if it has."""

    def revoke(self, scope: RowScope, opened: Entry) -> bool:
        """Makes sure that no block commits here under this open mark's binding. Returns False if one already has."""


@contextmanager
def unless_unmet() -> Iterator[None]:
    """Passes over a write whose own condition was not met. A constraint that the write broke is still raised."""
    try:
        yield
    except ConditionFailed as error:
        if hasattr(error, "constraint"):
            raise


def store_of(target: Target) -> WritingStore:
    return cast(WritingStore, target.store)


def create(target: Target, values: Mapping[str, Any], recall: Callable[[Row, Callable[[], Any]], Any]) -> Write:
    """`recall` is a `Recall` that first takes the row as the job gave it."""
    given = _checked(target, values) | dict(target.pins)
    if any(value is REMOVE or isinstance(value, Add) for value in given.values()):
        raise SetupError("create was given REMOVE or Add, which change a row that exists. Use update(upsert=True).")
    generated, has_new_id = store_of(target).generated(target, given, lambda make: recall(given, make))
    row = given | generated
    return _accepted(Write("create", target, target.key_of(row), row, generated=(*generated,), has_new_id=has_new_id))


def update(
    target: Target, key: Row, values: Mapping[str, Any], where: Sequence[Term], *, upsert: bool, now: datetime | None
) -> Write:
    changes = _checked(target, values)
    for column in target.keys:
        if changes.pop(column, key[column]) != key[column]:
            raise SetupError(
                f"An update cannot change the primary key {column!r}. Create a new row and delete this one."
            )
    if upsert:
        changes |= {column: value for column, value in target.pins.items() if column not in key}
    elif not changes:
        raise InvalidValue(f"The update of {target.subject} has no values. Give at least one column to change.")
    _refuse_other_pins(target, key)
    return _accepted(Write("update", target, key, changes, where, upsert, now))


def delete(target: Target, key: Row, where: Sequence[Term]) -> Write:
    _refuse_other_pins(target, key)
    return _accepted(Write("delete", target, key, {}, where))


def _accepted(write: Write) -> Write:
    write.store.check(write)
    return write


def _checked(target: Target, values: Mapping[str, Any]) -> Row:
    if not isinstance(values, Mapping):
        raise SetupError(f"The values are a {type(values).__name__}. Give a dict of columns.")
    row = {}
    for column, value in values.items():
        if not (column and isinstance(column, str)):
            raise InvalidValue(f"The column name {column!r:.80} is not non-empty text. Convert the keys with str().")
        if cut(column) != column:
            raise InvalidValue(f"The column name {column!r:.80} holds half a character. Mend its text.")
        if isinstance(value, Add) and type(plain(value.n)) not in (int, Decimal):
            raise InvalidValue(f"Add was given a {type(value.n).__name__} for {column!r}. Give it a number.")
        row[column] = store_of(target).written(target, column, value)
    _refuse_other_pins(target, row)
    return row


def _refuse_other_pins(target: Target, values: Row) -> None:
    for column, pinned in target.pins.items():
        if values.get(column, pinned) != pinned:
            raise OutOfReach(
                f"This job reaches only rows of {target.subject} whose {column!r} is {pinned!r}, and was given "
                f"{values[column]!r:.80}. Leave that column out."
            )
