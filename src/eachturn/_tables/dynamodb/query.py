"""A plan as a Query or a Scan. No I/O."""

from __future__ import annotations

from functools import cached_property
from typing import Any

from eachturn._model.encoding.codec import to_wire
from eachturn._tables.dynamodb.expressions import Expression
from eachturn._tables.filters import Term
from eachturn._tables.interface import Plan
from eachturn.errors import InvalidValue

# DynamoDB takes an expression of up to 4 KB and 300 operators. What does not fit is done here instead.
_EXPRESSION_BYTES = 4_000
_TERM_BYTES = 70
_ALIAS_BYTES = 8
_SORT_KEY_BYTES = 1_024


class Query(Plan, frozen=True, dict=True):
    """Without a pin, the read is a scan."""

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


def check_key_types(made: Plan) -> None:
    for term in made.terms:
        if term.column in (made.index.partition, made.index.sort) and term.op not in ("exists", "in", "not_in"):
            value = term.value[0] if term.op == "between" else term.value
            wanted = made.target.shape.types[term.column]
            if value is not None and wanted not in to_wire(value):
                raise InvalidValue(
                    f"The filter on {term.column!r} has a {type(value).__name__}, and that key column of "
                    f"{made.target.subject} has the DynamoDB type {wanted}. Convert the value."
                )
