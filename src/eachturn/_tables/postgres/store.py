"""One PostgreSQL database as a store of tables."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, cast

from eachturn._model.app import Row, Table, resolve
from eachturn._model.encoding.codec import Item
from eachturn._model.sources import Gauge
from eachturn._tables.filters import Filters, Term
from eachturn._tables.interface import Plan, Shape, Span, Target
from eachturn._tables.postgres import conditions, pages
from eachturn._tables.postgres.indexes import Keyset, keyset, warn_if_unserved
from eachturn._tables.postgres.shapes import column_of, described
from eachturn._tables.postgres.writing import PostgresWrites
from eachturn.errors import InvalidValue


class PostgresStore(PostgresWrites, frozen=True):
    """See `Store` for what each method does."""

    @property
    def order(self) -> str:
        return "key"

    def describe(self, name: str, table: Table) -> tuple[str, Shape]:
        return f"{self.database}/{resolve(table.name)}", described(name, table)

    def value(self, target: Target, column: str, given: Any) -> Any:
        return column_of(target, column).stored(given)

    def key(self, target: Target, column: str, given: Any) -> Any:
        found = column_of(target, column)
        value = found.stored(given)
        # Rounded to the column's scale, a number would name another row.
        if value is None or (found.scale is not None and value != found.typed(given)):
            raise InvalidValue(f"The primary key {column!r} of {target.subject} is {given!r:.80}. Give a {found.type}.")
        return value

    def from_text(self, target: Target, column: str, text: str) -> Any:
        return column_of(target, column).from_text(text)

    def org(self, target: Target, column: str, org: str) -> Any:
        return self.from_text(target, column, org)

    def terms(self, target: Target, filters: Filters | None) -> list[Term]:
        return conditions.terms(target, filters)

    def to_place(self, target: Target, values: Row) -> Item:
        return pages.to_place(values)

    def from_place(self, target: Target, place: Item) -> Row:
        return pages.from_place(target, place)

    def get(self, target: Target, key: Row) -> Row | None:
        return pages.read_rows(target, [key])[0]

    def get_many(self, target: Target, keys: Sequence[Row]) -> list[Row | None]:
        return pages.read_rows(target, keys)

    def get_paged(self, plan: Plan, places: Sequence[Item], *, descending: bool) -> list[Row | None]:
        return self.get_many(plan.target, [self.from_place(plan.target, place) for place in places])

    def plan(self, wanted: Plan, *, named: bool, ordered: bool, split: bool) -> Plan:
        return keyset(wanted, named=named, ordered=ordered, split=split)

    def begin(self, plan: Plan, *, lanes: int, descending: bool) -> dict[str, Any]:
        plan = cast(Keyset, plan)
        warn_if_unserved(plan)
        first = column_of(plan.target, plan.order[0])
        # A key that the database counts up gives creation order too.
        is_counted = first.name in plan.target.keys and first.kind == "integer" and first.has_default
        is_sealed = (plan.in_creation_order or is_counted) and not descending
        fixed: dict[str, Any] = {"seal": pages.seal(plan)} if is_sealed else {}
        return fixed | ({"splits": pages.splits(plan, lanes)} if lanes > 1 else {})

    def walk(self, plan: Plan, span: Span, *, batch: int, gauge: Gauge | None) -> Iterator[tuple[Row | None, Item]]:
        return pages.walk(cast(Keyset, plan), span, batch, gauge)
