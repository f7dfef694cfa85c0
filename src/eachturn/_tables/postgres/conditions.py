"""Filters as SQL that judges each row exactly as `Term.accepts` does.

The rule is that the SQL compares the value that the job would read. So text is compared by code point, whatever the
column's collation, and a `citext` or `char(n)` column as the plain text that it gives. NULL is a missing value. A
filter for which no SQL would agree with Python is refused.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from datetime import timedelta
from decimal import Decimal
from functools import partial
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSONB

from eachturn._model.app import Row
from eachturn._tables.filters import ORDERS, Filters, Term, parse
from eachturn._tables.interface import Target
from eachturn._tables.postgres.columns import DATES, TypedColumn, parameter
from eachturn._tables.postgres.shapes import column_of, shape_of
from eachturn.errors import InvalidValue

Sql = sa.ColumnElement[Any]

TEXTS = ("text", "char", "citext", "enum", "other")
_FRACTIONS = ("numeric", "float", "real")
_EQUALITY = ("eq", "ne", "in", "not_in")
_RANGES = ("lt", "lte", "gt", "gte", "between")
_SEARCHES = ("begins_with", "contains")
# An enum sorts by its definition in SQL and by its text in Python, so it has no ranges.
_OPERATORS = {
    **dict.fromkeys(("text", "char", "citext", "other", "bytes", "json"), _EQUALITY + _RANGES + _SEARCHES),
    **dict.fromkeys(("boolean", "inet", "cidr"), _EQUALITY),
    "enum": _EQUALITY + _SEARCHES,
    "array": (*_EQUALITY, "contains"),
    **dict.fromkeys(("opaque", "hstore"), ()),
}


def terms(target: Target, filters: Filters | None) -> list[Term]:
    """Every row has every column, so `exists` becomes a test for NULL."""
    return [
        Term(term.column, "ne" if term.value else "eq", None) if term.op == "exists" else term
        for term in parse(filters, partial(_operand, target))
    ]


def _operand(target: Target, name: str, op: str, given: Any) -> Any:
    column = column_of(target, name)
    if op == "exists" or (given is None and op in ("eq", "ne")):
        return given
    is_odd_array = column.element and column.element.kind in ("real", "interval", "json", "opaque", "hstore")
    allowed = () if is_odd_array else _OPERATORS.get(column.kind, _EQUALITY + _RANGES)
    if op not in allowed:
        raise InvalidValue(
            f"The filter on {name!r} has the operator {op!r}, which a column of the type {column.type} does not take. "
            f"Use one of {', '.join([*allowed, 'exists'])}, or test the column in the job."
        )
    if column.kind in DATES and op in _RANGES:
        bounds = given if isinstance(given, list | tuple) else [given]
        if any(isinstance(column.typed(bound), str) for bound in bounds):
            raise InvalidValue(f"The filter on {name!r} gives {op!r} a bound that Python cannot hold. Use eq or ne.")
    if op in ("in", "not_in", "between"):
        if not isinstance(given, list | tuple | set | frozenset):
            return given
        values = [_compared_value(target, column, one) for one in given]
        return values if isinstance(given, list | tuple) else set(values)
    if op in _SEARCHES and column.kind == "enum":
        return column.typed(given)
    return _compared_value(target, column.element if column.element and op == "contains" else column, given)


def _compared_value(target: Target, column: TypedColumn, given: Any) -> Any:
    if column.kind == "integer" and type(given) in (float, Decimal) and math.isfinite(given) and given % 1:
        return Decimal(str(given))
    value = column.typed(given)
    if column.kind in _FRACTIONS and value is not None and math.isnan(value):
        raise InvalidValue(f"The filter on {column.name!r} was given NaN, which equals nothing. Give a finite number.")
    if column.kind == "enum" and value is not None and value not in column.labels:
        # A migration may have added the label.
        latest = shape_of(target, again=True).columns.get(column.name, column)
        if value not in (labels := (latest.element or latest).labels):
            raise InvalidValue(
                f"The filter on {column.name!r} has a value that its type {column.type} lacks. "
                f"Use one of {', '.join(sorted(labels)):.500}."
            )
    return column.read(value) if isinstance(value, float) else value


def condition(target: Target, terms: Iterable[Term]) -> Sql:
    """True for the rows that match. It may be NULL for the others, so do not negate it with NOT."""
    return sa.and_(sa.true(), *(_test(column_of(target, term.column), term.op, term.value) for term in terms))


def has_key(target: Target, key: Row) -> Sql:
    return condition(target, [Term(name, "eq", key[name]) for name in target.keys])


def has_any_key(target: Target, keys: Sequence[Row]) -> sa.ColumnElement[bool]:
    if len(target.keys) > 1:
        return sa.or_(*(has_key(target, key) for key in keys))
    return condition(target, [Term(target.keys[0], "in", [key[target.keys[0]] for key in keys])])


def _test(column: TypedColumn, op: str, value: Any) -> Sql:
    match op:
        case "eq" | "in":
            return _one_of(column, [value] if op == "eq" else value)
        case "ne" if value is None and column.kind != "json":
            return column.sql.is_not(None)
        case "ne" | "not_in":
            return _one_of(column, [value] if op == "ne" else value).self_group().is_not(sa.true())
        case "between":
            return _test(column, "gte", value[0]) & _test(column, "lte", value[1])
    found = _as_read(column)
    if column.kind == "json":
        return _json_test(found, column, op, value)
    if column.element:
        # In an array of arrays, Python sees the inner arrays as the members.
        position = sa.func.array_position(found, parameter(None if value is None else column.element.literal(value)))
        return sa.case((sa.func.array_ndims(found) == 1, position), else_=None).is_not(None)
    if op in _SEARCHES:
        return _search(found, op, value)
    test: Sql = ORDERS[op][1](found, column.bound(value))
    # PostgreSQL sorts NaN above every number.
    return test & (found != parameter("NaN")) if column.kind in _FRACTIONS else test


def _as_read(column: TypedColumn) -> Sql:
    """The column as the value that a job reads."""
    if column.kind in TEXTS:
        return sa.cast(column.sql, sa.Text).collate("C").self_group()
    if column.element and column.element.kind in TEXTS:
        # SQLAlchemy offers COLLATE only on what it takes for text.
        return sa.type_coerce(sa.cast(column.sql, sa.ARRAY(sa.Text)), sa.Text).collate("C").self_group()
    match column.kind:
        case "json":
            return sa.cast(column.sql, JSONB)
        case "real":
            return sa.cast(sa.cast(column.sql, sa.Text), sa.Double)
        case "interval":
            # The driver counts 365 days to a year, and PostgreSQL 360.
            return column.sql.op("+")(sa.extract("year", column.sql).op("*")(parameter(timedelta(days=5))))
    return column.sql


def _one_of(column: TypedColumn, choices: list[Any]) -> Sql:
    found, values = _as_read(column), [choice for choice in choices if choice is not None]

    def is_any(left: Sql) -> Sql:
        if len(values) == 1 or column.kind in ("array", "json"):
            return sa.or_(*(left == column.bound(value) for value in values))
        sent = [column.sent(value) for value in values]
        # The driver wants a list of one type.
        return left == sa.any_(parameter(sent if len(set(map(type, sent))) == 1 else list(map(Decimal, sent))))

    tests = [is_any(found)] if values else []
    if values and column.kind in TEXTS and column.kind != "other":
        # The column's own equality is never stricter, and is the one that an index serves.
        tests = [is_any(column.sql) & tests[0]]
    if len(values) < len(choices):
        tests += [column.sql.is_(None), *([found == parameter("null")] if column.kind == "json" else [])]
    return sa.or_(sa.false(), *tests)


def _search(found: Sql, op: str, value: str | bytes | None) -> Sql:
    if value is None:
        return sa.false()
    # Latin-1 maps each byte to one character and back.
    text = value if isinstance(value, str) else value.decode("latin-1")
    escaped = text.replace("\\", "\\\\").replace("%", "\\%").replace("_", "\\_")
    pattern = f"{escaped}%" if op == "begins_with" else f"%{escaped}%"
    return found.like(parameter(pattern if isinstance(value, str) else pattern.encode("latin-1")))


def _json_test(found: Sql, column: TypedColumn, op: str, value: Any) -> Sql:
    """As on DynamoDB, a value of another type than the operand's does not match."""
    kind, test = sa.func.jsonb_typeof(found), sa.false().self_group()
    if isinstance(value, str):
        text = sa.type_coerce(found.op("#>>")(parameter("{}")), sa.Text).collate("C").self_group()
        test = (kind == "string") & (_search(text, op, value) if op in _SEARCHES else ORDERS[op][1](text, value))
    elif op not in _SEARCHES:
        test = (kind == "number") & ORDERS[op][1](found, column.bound(value))
    if op != "contains":
        return test
    members = sa.func.jsonb_array_elements(sa.case((kind == "array", found))).column_valued("member")
    return test | sa.exists().where(members == parameter(column.literal(value)))
