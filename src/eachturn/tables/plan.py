"""Choosing how to read a table. No I/O."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from eachturn.app import Row
from eachturn.errors import SetupError
from eachturn.tables.filters import Expression, Filters, Term, parse
from eachturn.tables.target import Index, Target

_LAST_CHARACTER = "\U0010ffff"


@dataclass(frozen=True)
class Plan:
    target: Target
    index: Index
    terms: Sequence[Term]
    # The term that pins the partition. Without one, the read is a scan.
    pin: Term | None
    columns: frozenset[str] | None

    @property
    def in_creation_order(self) -> bool:
        return self.pin is not None and self.index.sort is not None and self.index.sort == self.target.table.created

    @property
    def matches_nothing(self) -> bool:
        low, high = self.bounds
        empty_range = low is not None and high is not None and low > high
        return empty_range or any(term.op == "in" and not term.value for term in self.terms)

    @property
    def needs_table(self) -> bool:
        """Whether the index lacks a column that is wanted or filtered on."""
        if self.columns is None:
            return self.index.columns is not None
        return not all(map(self.index.holds, [*self.columns, *(term.column for term in self.terms)]))

    @property
    def bounds(self) -> tuple[Any, Any]:
        """A closed range of the sort key that holds every match. The terms themselves are tested on each row."""
        lows, highs = [], []
        for term in self.terms:
            if self.pin is None or term.column != self.index.sort or term.value in (None, "", b""):
                continue
            if term.op in ("eq", "gt", "gte", "begins_with"):
                lows.append(term.value)
            if term.op in ("eq", "lt", "lte"):
                highs.append(term.value)
            if term.op == "begins_with" and isinstance(term.value, str):
                highs.append(term.value + _LAST_CHARACTER * 2)
            if term.op == "between":
                lows.append(term.value[0])
                highs.append(term.value[1])
        return max(lows, default=None), min(highs, default=None)

    def sends(self, term: Term) -> bool:
        """Whether DynamoDB can test this term. A query's filter may not name its keys."""
        is_key = self.pin is not None and term.column in self.index.keys
        return term.fits_expression and self.index.holds(term.column) and not is_key

    def request(self) -> dict[str, Any]:
        expression = Expression()
        key_terms = [self.pin] if self.pin else []
        low, high = self.bounds
        if low is not None or high is not None:
            op, value = ("lte", high) if low is None else ("gte", low) if high is None else ("between", [low, high])
            key_terms.append(Term(str(self.index.sort), op, value))
        fetched: set[str] = set()
        if self.columns is not None and not self.needs_table:
            fetched = {*self.columns, *self.index.keys, *(term.column for term in self.terms)}
        return expression.request(
            TableName=self.target.physical,
            IndexName=self.index.name,
            ConsistentRead=self.index.consistent,
            KeyConditionExpression=expression.all_of(key_terms),
            FilterExpression=expression.all_of(filter(self.sends, self.terms)),
            ProjectionExpression=", ".join(map(expression.name, sorted(fetched))),
        )

    def trim(self, row: Row) -> Row:
        return row if self.columns is None else {name: value for name, value in row.items() if name in self.columns}


def plan(
    target: Target,
    filters: Filters | None,
    *,
    columns: Sequence[str] | None = None,
    index: str | None = None,
    ordered: bool = True,
    scan: bool = False,
) -> Plan:
    terms = [*target.reach, *(term for term in parse(filters) if term not in target.reach)]
    pins = {term.column: term for term in reversed(terms) if term.op == "eq" and term.value not in (None, "", b"")}
    # Only indexes that the user named: a row that lacks an index's keys is invisible in it.
    named = [target.index(name) for name in ([index] if index else target.table.indexes)]
    choices = named if index else [target.shape.primary, *named]

    def merit(choice: Index) -> tuple[bool, ...]:
        one_row = choice.name is None and all(column in pins for column in choice.keys)
        in_order = ordered and choice.sort is not None and choice.sort == target.table.created
        return one_row, in_order, choice.partition not in target.pins, choice.partition not in target.table.fixed

    pinned = [choice for choice in choices if choice.partition in pins and not scan]
    chosen = max(pinned, key=merit, default=choices[0])
    made = Plan(target, chosen, terms, pins[str(chosen.partition)] if pinned else None, _kept(target, columns))
    _check_key_types(made)
    return made


def _kept(target: Target, columns: Sequence[str] | None) -> frozenset[str] | None:
    if columns is None:
        return None
    if isinstance(columns, str) or not all(isinstance(column, str) and column for column in columns):
        raise SetupError(f"columns is {columns!r}. Give a list of column names.")
    return frozenset([*columns, *target.keys, *filter(None, [target.table.org_column])])


def _check_key_types(made: Plan) -> None:
    for term in made.terms:
        if term.column in (made.index.partition, made.index.sort) and term.op not in ("exists", "in", "not_in"):
            value = term.value[0] if term.op == "between" else term.value
            given = "S" if isinstance(value, str) else "B" if isinstance(value, bytes) else "N"
            wanted = made.target.shape.types[term.column]
            if value is not None and given != wanted:
                raise SetupError(
                    f"The filter on {term.column!r} has a {type(value).__name__}, and that key of "
                    f"{made.target.subject} has the DynamoDB type {wanted}. Convert the value."
                )
