"""Reading rows from PostgreSQL: by their keys, or a page at a time.

A page is a keyset query: `WHERE (created, id) > (the last row's) ORDER BY created, id LIMIT n`. It holds nothing open
on the server, and costs the same at the end of a table as at its start. NULL sorts last, as it does in an index.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from decimal import Decimal
from itertools import takewhile
from typing import Any

import sqlalchemy as sa

from eachturn._model.app import Row
from eachturn._model.encoding.codec import Item
from eachturn._model.sources import Gauge
from eachturn._tables.filters import Term, matches
from eachturn._tables.interface import Span, Target
from eachturn._tables.postgres.columns import TypedColumn, as_text, parameter
from eachturn._tables.postgres.conditions import Sql, condition, has_any_key
from eachturn._tables.postgres.indexes import SMALL, Keyset
from eachturn._tables.postgres.shapes import as_rows, column_of, fetch, shape_of

# The most rows that one read tests against filters that no index serves, so that a turn always makes progress.
_SIFTED = 50_000
# A loop's matches are counted up to this many, and estimated beyond it.
_COUNTED = 100_000
_KEYS_AT_ONCE = 200
_MAX_READ = 1_001
_NUMBER = "eachturn row number"
_ALL = sa.literal_column("*", sa.types.NullType())


def to_place(values: Row) -> Item:
    """Text, numbers and bytes have the form that they have on DynamoDB. Any other value is kept as its text."""
    return {name: _stored(value) for name, value in values.items()}


def _stored(value: Any) -> dict[str, Any]:
    if type(value) is int:
        return {"N": str(value)}
    # A failed row's key is stored in DynamoDB, whose numbers have at most 38 digits.
    if isinstance(value, Decimal) and value.is_finite() and len(as_text(value)) <= 38:
        return {"N": as_text(value)}
    return {"NULL": True} if value is None else {"B": value} if isinstance(value, bytes) else {"S": as_text(value)}


def from_place(target: Target, place: Item) -> Row:
    def value(name: str, stored: dict[str, Any]) -> Any:
        text = stored.get("S", stored.get("N"))
        return stored.get("B") if text is None else column_of(target, name).from_text(text)

    return {name: value(name, stored) for name, stored in place.items()}


def read_rows(target: Target, keys: Sequence[Row]) -> list[Row | None]:
    found: dict[tuple[Any, ...], Row] = {}
    key_of = operator.itemgetter(*target.keys)
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        part = keys[start : start + _KEYS_AT_ONCE]
        query = sa.select(_ALL).select_from(shape_of(target).table).where(has_any_key(target, part))
        found |= {key_of(row): row for row in as_rows(target, fetch(target, query), whole=True)}
    return [found.get(key_of(key)) for key in keys]


def seal(plan: Keyset) -> Item | None:
    """The place of the newest row, or None if there are no rows. A row whose creation time is NULL is always read."""
    target, (first, *others) = plan.target, _order(plan)
    columns = [first, *takewhile(lambda column: not column.nullable, others)]
    # Other filters are left out, since a row may come to match them before the loop reaches it.
    narrowing = [term for term in plan.in_index or () if term.column != first.name]
    query = sa.select(*(column.sql for column in columns)).select_from(shape_of(target).table)
    query = query.where(condition(target, narrowing), first.sql.is_not(None))
    found = fetch(target, query.order_by(*(column.sql.desc() for column in columns)).limit(1))
    if found:
        return to_place(as_rows(target, found, whole=False)[0])
    return to_place({first.name: None}) if first.nullable else None


def splits(plan: Keyset, lanes: int) -> list[Item]:
    """Keys that cut the matching rows into about equal ranges. Any keys would be correct, so a sample is enough."""
    target, order = plan.target, [column.sql for column in _order(plan)]
    keys = [column_of(target, name).sql for name in target.keys]
    sample = _sample(target, shape_of(target).primary.items)[0]
    for terms in (plan.terms, ()):
        number, count = sa.func.row_number(type_=sa.BigInteger).over(order_by=order), sa.func.count().over()
        # True where number * lanes / count reaches the next whole number.
        is_last = (number * lanes % count < lanes).label(_NUMBER)
        marked = sa.select(*keys, is_last).select_from(sample).where(condition(target, terms)).subquery()
        lasts = sa.select(*keys).select_from(marked).where(marked.c[_NUMBER]).order_by(*order)
        if len(found := fetch(target, lasts)) == lanes:
            break
    return [to_place(row) for row in as_rows(target, found[:-1], whole=False)]


def _sample(target: Target, size: int) -> tuple[sa.FromClause, float]:
    """Some thousands of rows from all over the table, and the share of the table that they are."""
    table, share = shape_of(target).table, 2 * SMALL / max(size, 1)
    return (table, 1) if share >= 1 else (sa.tablesample(table, sa.func.system(100 * share)), share)


def walk(plan: Keyset, span: Span, batch: int, gauge: Gauge | None) -> Iterator[tuple[Row | None, Item]]:
    target, batch = plan.target, min(batch, _MAX_READ)
    after = from_place(target, span.after) if span.after else None
    sifted = plan.sifted if plan.index.items > SMALL else ()
    if gauge and len(sifted) == len(plan.terms):
        # Every row of the table is read, by this loop or by its lanes together.
        gauge.table_size = plan.index.items
    is_first = after is None and span.lane is None
    while True:
        found = fetch(target, _page(plan, span, after, batch, sifted))
        numbers = [row.pop(_NUMBER, number) for number, row in enumerate(found, 1)]
        rows = as_rows(target, found, whole=plan.columns is None)
        was_cut = bool(sifted) and numbers[-1:] == [_SIFTED]
        has_more = was_cut or len(rows) == batch
        if gauge and is_first and has_more:
            _measure(plan, span, gauge, sifted)
        elif gauge and is_first:
            gauge.left = len(rows)
        before, is_first = gauge.scanned if gauge else 0, False
        for number, row in zip(numbers, rows, strict=True):
            after = {name: row[name] for name in plan.index.keys}
            if gauge:
                gauge.scanned = before + number
            is_match = not was_cut or number < _SIFTED or matches(sifted, row)
            yield plan.trim(row) if is_match else None, to_place(after)
        if not has_more:
            return


def _measure(plan: Keyset, span: Span, gauge: Gauge, sifted: Sequence[Term]) -> None:
    """Gives the loop its total: a count if that is cheap, or else an estimate of the rows that it will read."""
    target = plan.target
    wanted = condition(target, [term for term in plan.terms if term not in sifted])
    sample, share = _sample(target, plan.index.items)
    if share < 1 or sifted:
        sampled = fetch(target, sa.select(sa.func.count().label("n")).select_from(sample).where(wanted))[0]["n"]
        if sifted or sampled / share > _COUNTED:
            gauge.table_size = gauge.table_size or round(sampled / share)
            return
    rows = sa.select(sa.true()).select_from(shape_of(target).table).where(wanted, *_ends(plan, span))
    count = fetch(target, sa.select(sa.func.count().label("n")).select_from(rows.limit(2 * _COUNTED).subquery()))[0]
    gauge.left = count["n"] if count["n"] < 2 * _COUNTED else None


def _order(plan: Keyset) -> list[TypedColumn]:
    return [column_of(plan.target, name) for name in plan.order]


def _page(plan: Keyset, span: Span, after: Row | None, batch: int, sifted: Sequence[Term]) -> sa.Select[Any]:
    """With `sifted`, the query tests a limited number of rows, and gives the last of them even if it does not match."""
    target, order = plan.target, _order(plan)
    names = plan.columns and sorted({*plan.columns, *plan.index.keys, *(term.column for term in sifted)})
    wanted: list[Sql] = [column_of(target, name).sql for name in names] if names else [_ALL]
    sorting = [column.sql.desc() if span.descending else column.sql for column in order]

    def first(source: sa.FromClause, limit: int, *tests: Sql) -> sa.Select[Any]:
        return sa.select(*wanted).select_from(source).where(*tests).order_by(*sorting).limit(limit)

    table, limit = shape_of(target).table, _SIFTED if sifted else batch
    tests = [condition(target, [term for term in plan.terms if term not in sifted]), *_ends(plan, span)]
    ranges = _beyond(order, after, descending=span.descending) if after else [sa.true()]
    # An index serves each range, but not an OR of them.
    parts = [first(table, limit, *tests, one) for one in ranges]
    page = parts[0] if len(parts) == 1 else first(sa.union_all(*parts).subquery(), limit)
    if not sifted:
        return page
    number = sa.func.row_number().over(order_by=sorting, rows=(None, 0)).label(_NUMBER)
    numbered = sa.select(_ALL, number).select_from(page.subquery()).subquery()
    wanted = [_ALL]
    return first(numbered, batch, condition(target, sifted) | (numbered.c[_NUMBER] == parameter(_SIFTED)))


def _ends(plan: Keyset, span: Span) -> Iterator[Sql]:
    """Yields the tests that keep a read within its seal and its lane."""
    for end in filter(None, [span.seal, span.until]):
        last = from_place(plan.target, end)
        if not (columns := list(takewhile(lambda column: column.name in last, _order(plan)))):  # noqa: B023
            continue
        within = sa.false() if last[columns[0].name] is None else _compare(operator.le, columns, last)
        yield within | columns[0].sql.is_(None) if columns[0].nullable else within


def _beyond(order: Sequence[TypedColumn], place: Row, *, descending: bool) -> list[Sql]:
    """The ranges that together hold the rows after a place. There are several only if a column can be NULL."""
    past, (first, *rest) = operator.lt if descending else operator.gt, order
    is_null = place[first.name] is None
    if is_null or any(column.nullable for column in rest):
        tied = first.sql.is_(None) if is_null else first.sql == first.bound(place[first.name])
        ranges: list[Sql] = [tied & later for later in _beyond(rest, place, descending=descending)]
        ranges += [] if is_null else [_compare(past, [first], place)]
    else:
        ranges = [_compare(past, order, place)]
    if first.nullable and is_null == descending:
        ranges.append(first.sql.is_not(None) if descending else first.sql.is_(None))
    return ranges


def _compare(how: Callable[[Any, Any], Sql], columns: Sequence[TypedColumn], place: Row) -> Sql:
    values = [column.bound(place[column.name]) for column in columns]
    return how(sa.tuple_(*(column.sql for column in columns)), sa.tuple_(*values))
