"""The one interface for tables: a table as a job sees it, a way to read it, and the store that serves it.

Only `dynamodb/` and `postgres/` know which kind a table is. Reach, dry runs, recorded reads and the hiding of a row's
own writes sit above this interface.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Protocol

from msgspec import Struct

from eachturn._engine.own_writes import Hidden
from eachturn._model.app import Row, Table
from eachturn._model.encoding.codec import Item
from eachturn._model.encoding.values import fingerprint
from eachturn._model.sources import Gauge
from eachturn._tables.filters import Filters, Term, matches
from eachturn.errors import SetupError


class Index(Struct, frozen=True):
    """An index, or with no name the table itself. One with a compound partition key can only be scanned."""

    name: str | None
    keys: tuple[str, ...]
    partition: str | None
    sort: str | None
    columns: frozenset[str] | None
    consistent: bool
    # The store's estimate. DynamoDB brings it up to date about every six hours.
    items: int
    # Whether a row that lacks one of the keys is left out of the index.
    sparse: bool = True

    def holds(self, column: str) -> bool:
        return self.columns is None or column in self.columns


class Shape(Struct, frozen=True):
    primary: Index
    indexes: Mapping[str, Index]
    # The store's own name for the type of each column whose type it fixes.
    types: Mapping[str, str]


class Target(Struct, frozen=True):
    """A declared table as one job sees it. `pins` are the values that limit the job's reach."""

    name: str
    # Unique among all the app's stores. It is stored data.
    physical: str
    table: Table
    shape: Shape
    pins: Mapping[str, Any]
    store: Store

    @property
    def subject(self) -> str:
        return f"the table {self.name!r}"

    @property
    def keys(self) -> tuple[str, ...]:
        return self.shape.primary.keys

    @property
    def reach(self) -> list[Term]:
        return [Term(column, "eq", value) for column, value in self.pins.items()]

    def identity(self, key: Mapping[str, Any]) -> str:
        """What a history knows a row by. It is stored data."""
        return fingerprint([self.physical, [key[column] for column in self.keys]])

    def index(self, name: str) -> Index:
        if name not in self.shape.indexes:
            has = ", ".join(sorted(self.shape.indexes)) or "none"
            raise SetupError(f"The table {self.name!r} has no index {name!r}. Name one that it has: {has}.")
        return self.shape.indexes[name]

    def key_of(self, given: Any) -> Row:
        """The whole key, from one value or from a row."""
        if not isinstance(given, Mapping):
            free = [column for column in self.keys if column not in self.pins] or list(self.keys)
            if len(free) > 1:
                raise SetupError(
                    f"The table {self.name!r} is keyed by {' and '.join(free)}, and one value was given. "
                    "Give the row, or a dict of both."
                )
            given = {free[0]: given}
        return {name: self.store.key(self, name, given.get(name, self.pins.get(name))) for name in self.keys}

    def terms(self, filters: Filters | None) -> list[Term]:
        return self.store.terms(self, filters)

    def read_row(self, key: Row) -> Row | None:
        """The row as it is now, or None if it is missing or out of the job's reach."""
        row = self.store.get(self, key)
        return row if row is not None and matches(self.reach, row) else None


class Plan(Struct, frozen=True, dict=True):
    """A way to read the rows that match `terms`. They come in the order of `index.keys`."""

    target: Target
    index: Index
    terms: Sequence[Term]
    # The term that pins the index's partition, if there is one. A cursor is bound to its value.
    pin: Term | None
    columns: frozenset[str] | None
    # The column that the rows are sorted by first, or None if their order means nothing.
    sort: str | None
    # If no index serves the read, how to mend that.
    scan_remedy: str | None

    @property
    def in_creation_order(self) -> bool:
        return self.sort is not None and self.sort == self.target.table.created

    def accepts(self, hidden: Hidden) -> bool:
        """Tests a row that has had a function's own writes taken out. One that could not be is not held against it."""
        return hidden.row is not None and matches(
            (term for term in self.terms if hidden.knows(term.column)), hidden.row
        )

    def trim(self, row: Row) -> Row:
        return row if self.columns is None else {name: value for name, value in row.items() if name in self.columns}


class Span(Struct, frozen=True, kw_only=True):
    """The part of a plan's rows to read. A place is the stored form of a row's values of `Index.keys`."""

    after: Item | None = None
    # What `Store.begin` gave as "seal". No row that was created later is read.
    seal: Item | None = None
    # The last place of a lane that is a range of the key.
    until: Item | None = None
    # The number of the lane, and how many there are.
    lane: tuple[int, int] | None = None
    descending: bool = False


class Store(Protocol):
    """Where tables live: DynamoDB, or one PostgreSQL database. Stores that are equal can share a transaction."""

    @property
    def order(self) -> str:
        """What a step's record calls the order of rows that are not in creation order."""

    def describe(self, name: str, table: Table) -> tuple[str, Shape]:
        """Returns `Target.physical` and the table's shape, which is kept while the function is warm."""

    def value(self, target: Target, column: str, given: Any) -> Any:
        """Returns a value as it would be read back from this column."""

    def key(self, target: Target, column: str, given: Any) -> Any:
        """Like `value`, for a key column. Raises `InvalidValue` for what cannot be a key."""

    def from_text(self, target: Target, column: str, text: str) -> Any:
        """Returns the key that a part of a row's uid stands for. Raises `InvalidValue` or `ValueError` if none."""

    def org(self, target: Target, column: str, org: str) -> Any:
        """Returns what the column holds in the rows of this organisation."""

    def terms(self, target: Target, filters: Filters | None) -> list[Term]:
        """Parses filters into terms that `matches` and the store judge alike."""

    def to_place(self, target: Target, values: Row) -> Item:
        """Returns the stored form of a key or a place. Effect keys hash it, so it must never change."""

    def from_place(self, target: Target, place: Item) -> Row: ...

    def get(self, target: Target, key: Row) -> Row | None:
        """The whole row as it is now, whatever the job's reach."""

    def get_many(self, target: Target, keys: Sequence[Row]) -> list[Row | None]:
        """Like `get`, for each key in order."""

    def get_paged(self, plan: Plan, places: Sequence[Item], *, descending: bool) -> list[Row | None]:
        """Like `get_many`, for keys as `to_place` gives them. It is quickest in the order of the plan's pages."""

    def plan(self, wanted: Plan, *, named: bool, ordered: bool, split: bool) -> Plan:
        """Completes a plan whose index and pin are chosen. `named` says that the job gave `index=`."""

    def begin(self, plan: Plan, *, lanes: int, descending: bool) -> dict[str, Any]:
        """Returns what a step fixes as it begins. Either entry may be left out.

        "seal" is for `Span.seal`, and None if there are no rows. "splits" are the places where one lane ends and the
        next begins.
        """

    def walk(self, plan: Plan, span: Span, *, batch: int, gauge: Gauge | None) -> Iterator[tuple[Row | None, Item]]:
        """Yields each match with its place, and a bare place where a read ended. A read brings about `batch` rows."""
