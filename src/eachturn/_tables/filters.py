"""Filters: parsed once, then tested on a row here. Each store also sends them in its own language."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any
from uuid import UUID

from msgspec import Struct

from eachturn.errors import InvalidValue, SetupError

Filters = Mapping[str, Any]

OPERATORS = ("eq", "ne", "lt", "lte", "gt", "gte", "in", "not_in", "between", "begins_with", "contains", "exists")
#: Tables: An `in` within a write's `where` may have {count} values.
MAX_IN = 100
MISSING: Any = object()
_ORDERED = (str, Decimal, bytes, datetime, date, time, timedelta, UUID)
ORDERS = {"lt": ("<", operator.lt), "lte": ("<=", operator.le), "gt": (">", operator.gt), "gte": (">=", operator.ge)}


class Term(Struct, frozen=True, dict=True):
    column: str
    op: str
    value: Any

    @property
    def fits_expression(self) -> bool:
        return self.op not in ("in", "not_in") or len(self.value) <= MAX_IN

    @cached_property
    def _choices(self) -> frozenset[tuple[type, Any]]:
        return frozenset((_kind(choice), choice) for choice in self.value if _kind(choice) in _ORDERED)

    def accepts(self, found: Any) -> bool:
        """Whether a column that holds `found`, or is `MISSING`, meets this term. Every store judges the same."""
        value = self.value
        match self.op:
            case "eq" | "ne":
                return _equal(found, value) == (self.op == "eq")
            case "in" | "not_in" if _kind(found) in _ORDERED:
                return ((_kind(found), found) in self._choices) == (self.op == "in")
            case "in" | "not_in":
                return any(_equal(found, choice) for choice in value) == (self.op == "in")
            case "exists":
                return (found is not MISSING) == bool(value)
            case "between":
                return _kind(found) is _kind(value[0]) and bool(value[0] <= found <= value[1])
            case "begins_with":
                return _kind(found) is _kind(value) and bool(found.startswith(value))
            case "contains" if isinstance(found, list | set):
                return any(_equal(member, value) for member in found)
            case "contains":
                return isinstance(found, str | bytes) and _kind(found) is _kind(value) and value in found
        if isinstance(found, str) and isinstance(value, date | time):
            # PostgreSQL gives text for a date that lies before or after all of Python's, such as '-infinity'.
            is_before = found.startswith(("-", "0001-")) or found.endswith(" BC")
            return is_before == (self.op in ("lt", "lte"))
        return _kind(found) is _kind(value) and bool(ORDERS[self.op][1](found, value))


def _kind(value: Any) -> type:
    """Values compare only with others of their kind. All numbers are of one kind, and NaN is of none."""
    kind = type(value)
    if kind is int or kind is float or kind is Decimal:
        return Decimal if value == value else object
    return kind


def _equal(found: Any, value: Any) -> bool:
    if value is None:
        return found is None or found is MISSING
    if _kind(found) is not _kind(value) or found != value:
        return False
    # Python takes True for 1, also inside a list or a dict.
    if isinstance(value, dict):
        return all(_equal(found[name], inner) for name, inner in value.items())
    return not isinstance(value, list) or all(map(_equal, found, value))


def matches(terms: Iterable[Term], row: Mapping[str, Any]) -> bool:
    return all(term.accepts(row.get(term.column, MISSING)) for term in terms)


def parse(filters: Filters | None, typed: Callable[[str, str, Any], Any]) -> list[Term]:
    """Returns the filters as terms. `typed(column, op, operand)` converts an operand to what the store holds.

    Raises `InvalidValue` for whatever a column is compared with, since that may be one row's value, even a dict.
    """
    if not isinstance(filters, Mapping | None):
        raise SetupError(f"The filters are a {type(filters).__name__}. Give a dict, such as {{'status': 'overdue'}}.")
    terms = []
    for column, wanted in (filters or {}).items():
        tests = wanted if isinstance(wanted, Mapping) else {"eq": wanted}
        if not tests or not column or not isinstance(column, str):
            raise InvalidValue(f"The filter on {column!r} is empty. Give a column's name and a value or an operator.")
        for op, value in tests.items():
            if op not in OPERATORS:
                known = ", ".join(OPERATORS)
                raise InvalidValue(f"The filter on {column!r} has the operator {op!r}. Use one of {known}.")
            terms.append(Term(column, op, _operand(column, op, typed(column, op, value))))
    return terms


def _operand(column: str, op: str, value: Any) -> Any:
    match op:
        case "in" | "not_in":
            fits, needs = isinstance(value, list | set), "a list of values"
            value = sorted(value, key=repr) if isinstance(value, set) else value
        case "between":
            fits = isinstance(value, list) and len(value) == 2 and _kind(value[0]) is _kind(value[1])
            fits, needs = fits and _kind(value[0]) in _ORDERED and value[0] <= value[1], "[low, high], of one type"
        case "exists":
            fits, needs = isinstance(value, bool), "True or False"
        case "begins_with":
            fits, needs = isinstance(value, str | bytes), "text"
        case "lt" | "lte" | "gt" | "gte":
            fits, needs = _kind(value) in _ORDERED, "text, a number or a date"
        case _:
            return value
    if not fits:
        raise InvalidValue(f"The filter on {column!r} gives {op!r} the value {value!r:.80}. Give it {needs}.")
    return value
