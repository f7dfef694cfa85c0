"""A declared table as one job sees it: its keys, its indexes and the values that pin the job's reach."""

from __future__ import annotations

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from msgspec import Struct

from eachturn._engine.scope import current
from eachturn._model.app import Row, Table, declared, resolve
from eachturn._model.encoding.codec import plain
from eachturn._model.encoding.values import fingerprint
from eachturn._tables.calls import call
from eachturn._tables.filters import Term
from eachturn.errors import InvalidValue, SetupError

_KEY_TYPES: dict[str, tuple[type, ...]] = {"S": (str,), "N": (int, Decimal), "B": (bytes,)}


class Index(Struct, frozen=True):
    """An index, or with no name the table itself. One with a compound partition key can only be scanned."""

    name: str | None
    keys: tuple[str, ...]
    partition: str | None
    sort: str | None
    columns: frozenset[str] | None
    consistent: bool
    # DynamoDB's count, which it brings up to date about every six hours.
    items: int

    def holds(self, column: str) -> bool:
        return self.columns is None or column in self.columns


class Shape(Struct, frozen=True):
    primary: Index
    indexes: Mapping[str, Index]
    types: Mapping[str, str]


class Target(Struct, frozen=True):
    name: str
    physical: str
    table: Table
    shape: Shape
    pins: Mapping[str, Any]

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
        key = {column: plain(given.get(column, self.pins.get(column))) for column in self.keys}
        for column, value in key.items():
            self.check_key(column, value)
        return key

    def check_key(self, column: str, value: Any) -> None:
        """`column` is a key of the table or of one of its indexes."""
        kinds = _KEY_TYPES[self.shape.types[column]]
        if not isinstance(value, kinds) or isinstance(value, bool) or value in ("", b""):
            wanted = " or ".join(kind.__name__ for kind in kinds)
            other = "" if column in self.keys else ", or leave the row out of that index with REMOVE"
            raise InvalidValue(
                f"The key {column!r} of {self.subject} is {value!r:.80}. Give a non-empty {wanted}{other}."
            )


def target(name: str) -> Target:
    scope = current()
    runtime, org = scope.runtime, scope.turn.info.org
    table = declared(runtime.app.tables, name, "table", "tables")
    pins = plain(table.fixed)
    if org is not None and table.org_column is None:
        raise SetupError(
            f"This job acts for one organisation, and the table {name!r} does not say whose each row is. "
            "Give the Table an org_column, or run the job without org."
        )
    physical = resolve(table.name)
    shape = runtime.once(("shape", physical), lambda: _describe(name, physical))
    if org is not None and table.org_column is not None:
        numeric = shape.types.get(table.org_column) == "N" and org.isdecimal()
        pins[table.org_column] = int(org) if numeric else org
    return Target(name, physical, table, shape, pins)


def _describe(name: str, physical: str) -> Shape:
    found = call("describe_table", f"the table {name!r} ({physical})", {"TableName": physical})["Table"]
    primary = _index(found, (), consistent=True)
    indexes = [_index(index, primary.keys, consistent=False) for index in found.get("GlobalSecondaryIndexes", [])]
    indexes += [_index(index, primary.keys, consistent=True) for index in found.get("LocalSecondaryIndexes", [])]
    types = {column["AttributeName"]: column["AttributeType"] for column in found["AttributeDefinitions"]}
    return Shape(primary, {str(index.name): index for index in indexes}, types)


def _index(found: Mapping[str, Any], table_keys: tuple[str, ...], *, consistent: bool) -> Index:
    partition, sort = (
        [key["AttributeName"] for key in found["KeySchema"] if key["KeyType"] == kind] for kind in ("HASH", "RANGE")
    )
    keys = tuple(dict.fromkeys([*partition, *sort, *table_keys]))
    projection = found.get("Projection", {"ProjectionType": "ALL"})
    columns = frozenset([*keys, *projection.get("NonKeyAttributes", [])])
    return Index(
        name=found.get("IndexName"),
        keys=keys,
        partition=partition[0] if len(partition) == 1 else None,
        sort=sort[0] if sort else None,
        columns=None if projection["ProjectionType"] == "ALL" else columns,
        consistent=consistent,
        items=found.get("ItemCount", 0),
    )
