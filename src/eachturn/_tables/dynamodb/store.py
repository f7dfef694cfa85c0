"""DynamoDB as a store of tables: their shapes, and the values that they can hold."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterator, Mapping, Sequence
from decimal import Decimal
from typing import Any, cast

from eachturn._engine.scope import current
from eachturn._model.app import Row, Table, resolve
from eachturn._model.encoding.codec import Item, from_item, plain, to_item, to_wire
from eachturn._model.sources import Gauge
from eachturn._tables.dynamodb import reading
from eachturn._tables.dynamodb.calls import call
from eachturn._tables.dynamodb.query import Query, check_key_types
from eachturn._tables.dynamodb.writing import DynamoDBWrites
from eachturn._tables.filters import Filters, Term, parse
from eachturn._tables.interface import Index, Plan, Shape, Span, Target
from eachturn.errors import InvalidValue

_KEY_TYPES: dict[str, tuple[type, ...]] = {"S": (str,), "N": (int, Decimal), "B": (bytes,)}
_FROM_TEXT: dict[str, Callable[[str], object]] = {"S": str, "N": Decimal, "B": base64.b64decode}
_SCAN_REMEDY = "Filter on a partition key, or add an index to the Table's indexes."


class DynamoDB(DynamoDBWrites, frozen=True):
    """See `Store` for what each method does."""

    @property
    def order(self) -> str:
        return "dynamodb"

    def describe(self, name: str, table: Table) -> tuple[str, Shape]:
        physical = resolve(table.name)
        return physical, current().runtime.once(("shape", physical), lambda: _describe(name, physical))

    def value(self, target: Target, column: str, given: Any) -> Any:
        return plain(given)

    def key(self, target: Target, column: str, given: Any) -> Any:
        """`column` is a key of the table or of one of its indexes."""
        value, kinds = plain(given), _KEY_TYPES[target.shape.types[column]]
        if not isinstance(value, kinds) or isinstance(value, bool) or value in ("", b""):
            wanted = " or ".join(kind.__name__ for kind in kinds)
            other = "" if column in target.keys else ", or leave the row out of that index with REMOVE"
            raise InvalidValue(
                f"The primary key {column!r} of {target.subject} is {value!r:.80}. Give a non-empty {wanted}{other}."
            )
        return value

    def from_text(self, target: Target, column: str, text: str) -> Any:
        return self.key(target, column, _FROM_TEXT[target.shape.types[column]](text))

    def org(self, target: Target, column: str, org: str) -> Any:
        return int(org) if target.shape.types.get(column) == "N" and org.isdecimal() else org

    def terms(self, target: Target, filters: Filters | None) -> list[Term]:
        return parse(filters, _operand)

    def to_place(self, target: Target, values: Row) -> Item:
        return to_item(values)

    def from_place(self, target: Target, place: Item) -> Row:
        return from_item(place)

    def get(self, target: Target, key: Row) -> Row | None:
        request = {"TableName": target.physical, "Key": to_item(key), "ConsistentRead": True}
        item = call("get_item", target.subject, request).get("Item")
        return from_item(item) if item else None

    def get_many(self, target: Target, keys: Sequence[Row]) -> list[Row | None]:
        return reading.read_rows(target, [to_item(key) for key in keys])

    def get_paged(self, plan: Plan, places: Sequence[Item], *, descending: bool) -> list[Row | None]:
        return reading.read_range(plan, places, descending=descending)

    def plan(self, wanted: Plan, *, named: bool, ordered: bool, split: bool) -> Plan:
        check_key_types(wanted)
        remedy = None if wanted.pin else _SCAN_REMEDY
        return Query(wanted.target, wanted.index, wanted.terms, wanted.pin, wanted.columns, wanted.sort, remedy)

    def begin(self, plan: Plan, *, lanes: int, descending: bool) -> dict[str, Any]:
        return {"seal": reading.newest(plan)} if plan.in_creation_order and not descending else {}

    def walk(self, plan: Plan, span: Span, *, batch: int, gauge: Gauge | None) -> Iterator[tuple[Row | None, Item]]:
        return reading.walk(cast(Query, plan), span, batch, gauge or Gauge())


def _operand(column: str, op: str, given: Any) -> Any:
    value = plain(given)
    # Refuses here what DynamoDB cannot hold, since a term may never be sent to it.
    to_wire(list(value) if isinstance(value, set) else value)
    return value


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
