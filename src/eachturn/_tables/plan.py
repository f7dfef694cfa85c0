"""Choosing how to read a table. No I/O."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from msgspec import Struct

from eachturn._engine.own_writes import Hidden
from eachturn._model.app import Row
from eachturn._model.encoding.codec import to_wire
from eachturn._tables.filters import Expression, Filters, Term, matches, parse
from eachturn._tables.target import Index, Target
from eachturn.errors import InvalidValue, SetupError

# DynamoDB takes an expression of up to 4 KB and 300 operators. What does not fit is done here instead.
_EXPRESSION_BYTES = 4_000
_TERM_BYTES = 70
_ALIAS_BYTES = 8
_SORT_KEY_BYTES = 1_024


class Plan(Struct, frozen=True, dict=True):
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
            if self.pin is None or term.column != self.index.sort:
                continue
            if term.op in ("eq", "gt", "gte", "begins_with"):
                lows.append(term.value)
            if term.op in ("eq", "lt", "lte"):
                highs.append(term.value)
            if term.op == "begins_with":
                highs.append(_past(term.value))
            if term.op == "between":
                lows.append(term.value[0])
                highs.append(term.value[1])
        return max(filter(_fits_sort_key, lows), default=None), min(filter(_fits_sort_key, highs), default=None)

    @cached_property
    def sent(self) -> list[Term]:
        """The terms that DynamoDB can test. A query's filter may not name its keys."""
        sent, room = [], _EXPRESSION_BYTES
        for term in self.terms:
            is_key = self.pin is not None and term.column in self.index.keys
            cost = _TERM_BYTES + _ALIAS_BYTES * (len(term.value) if term.op in ("in", "not_in") else 0)
            if term.fits_expression and self.index.holds(term.column) and not is_key and cost <= room:
                sent.append(term)
                room -= cost
        return sent

    @cached_property
    def unsent(self) -> list[Term]:
        return [term for term in self.terms if not any(term is other for other in (self.pin, *self.sent))]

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
        if len(fetched) * _ALIAS_BYTES > _EXPRESSION_BYTES:
            fetched = set()
        return expression.request(
            TableName=self.target.physical,
            IndexName=self.index.name,
            ConsistentRead=self.index.consistent,
            KeyConditionExpression=expression.all_of(key_terms),
            FilterExpression=expression.all_of(self.sent),
            ProjectionExpression=", ".join(map(expression.name, sorted(fetched))),
        )

    def accepts(self, hidden: Hidden) -> bool:
        """Tests a row that has had a function's own writes taken out. One that could not be is not held against it."""
        return hidden.row is not None and matches(
            (term for term in self.terms if hidden.knows(term.column)), hidden.row
        )

    def trim(self, row: Row) -> Row:
        return row if self.columns is None else {name: value for name, value in row.items() if name in self.columns}


def _fits_sort_key(bound: Any) -> bool:
    """DynamoDB refuses a bound that no key could be: an empty one, or a long one."""
    data = bound.encode(errors="surrogatepass") if isinstance(bound, str) else bound
    return 0 < len(data) <= _SORT_KEY_BYTES if isinstance(data, bytes) else bound is not None


def _past(prefix: str | bytes) -> str | bytes:
    """A value above all that begin with `prefix`. Empty if there is none."""
    if isinstance(prefix, bytes):
        stem = prefix.rstrip(b"\xff")
        return stem and stem[:-1] + bytes([stem[-1] + 1])
    text = prefix.rstrip("\U0010ffff")
    # The surrogates come after U+D7FF, and UTF-8 cannot hold them.
    return text and text[:-1] + ("\ue000" if text[-1] == "\ud7ff" else chr(ord(text[-1]) + 1))


def plan(
    target: Target,
    filters: Filters | None,
    *,
    columns: Sequence[str] | None = None,
    index: str | None = None,
    ordered: bool = True,
    scan: bool = False,
    descending: bool = False,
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
    if descending and made.pin is None:
        # A row's value can be the cause: None or empty text pins no partition.
        raise InvalidValue(
            f"descending=True needs an order, and these filters scan {target.subject}. "
            "Filter on the partition key of the table or of one of its declared indexes, and use one lane."
        )
    return made


def _kept(target: Target, columns: Sequence[str] | None) -> frozenset[str] | None:
    if columns is None:
        return None
    names = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else None
    if names is None or not all(isinstance(name, str) and name for name in names):
        raise SetupError(f"columns is {columns!r:.200}. Give a list of column names.")
    return frozenset([*names, *target.keys, *filter(None, [target.table.org_column])])


def _check_key_types(made: Plan) -> None:
    for term in made.terms:
        if term.column in (made.index.partition, made.index.sort) and term.op not in ("exists", "in", "not_in"):
            value = term.value[0] if term.op == "between" else term.value
            wanted = made.target.shape.types[term.column]
            if value is not None and wanted not in to_wire(value):
                raise InvalidValue(
                    f"The filter on {term.column!r} has a {type(value).__name__}, and that key of "
                    f"{made.target.subject} has the DynamoDB type {wanted}. Convert the value."
                )
