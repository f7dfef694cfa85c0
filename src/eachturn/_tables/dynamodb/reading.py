"""Reading rows from DynamoDB: by their keys, or all that match, a read at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from eachturn._engine.deadlines import throttled
from eachturn._engine.scope import current
from eachturn._model.app import Row
from eachturn._model.encoding.codec import Item, from_item, from_wire
from eachturn._model.sources import Gauge
from eachturn._tables.dynamodb.calls import call, read_at_once
from eachturn._tables.dynamodb.expressions import Expression
from eachturn._tables.dynamodb.query import Query
from eachturn._tables.filters import matches
from eachturn._tables.interface import Plan, Span, Target

_BATCH_GET = 100
_MAX_READ = 100_000
# A range is read again only if the loop has met at most this many rows for each match.
_DENSE = 4


def read_rows(target: Target, keys: Sequence[Item]) -> list[Row | None]:
    """The rows with these keys, in their order."""
    found: dict[tuple[Any, ...], Row] = {}
    identities, table = [_identity(target, key) for key in keys], target.physical
    wanted = [
        {column: key[column] for column in target.keys} for key in dict(zip(identities, keys, strict=True)).values()
    ]
    # DynamoDB takes longer over more keys, so many are split into smaller reads, which are made at the same time.
    size = _BATCH_GET if len(wanted) <= _BATCH_GET else _BATCH_GET // 2
    for tries in range(_BATCH_GET + 1):
        parts = (wanted[start : start + size] for start in range(0, len(wanted), size))
        reads = [_by_keys(target, part) for part in parts]
        wanted = []
        for answer in read_at_once(target.subject, reads):
            found |= {_identity(target, item): from_item(item) for item in answer["Responses"].get(table, [])}
            wanted += answer.get("UnprocessedKeys", {}).get(table, {}).get("Keys", [])
        if not wanted:
            return list(map(found.get, identities))
        current().wait_until(current().control.clock() + min(1, 0.05 * 2**tries))
    raise current().end_turn(throttled())


def read_range(plan: Plan, keys: Sequence[Item], *, descending: bool) -> list[Row | None]:
    """As `read_rows`, for keys that are probably close together, in the order in which the plan pages them.

    One consistent read from the first key on costs far less than a read of each. A row that it does not bring is still
    asked for by its key, so the answer is the same wherever the rows are.
    """
    target = plan.target
    if len(keys) <= _BATCH_GET or plan.index.name:
        return read_rows(target, keys)
    sizer = _Sizer(plan, len(keys))
    # DynamoDB refuses to start a query outside its partition.
    if sizer.ratio > _DENSE or (plan.pin and from_wire(keys[0][plan.pin.column]) != plan.pin.value):
        return read_rows(target, keys)
    expression = Expression()
    request = expression.request(
        TableName=target.physical,
        ConsistentRead=True,
        KeyConditionExpression=expression.all_of(filter(None, [plan.pin])),
        ExclusiveStartKey=keys[0],
        Limit=sizer.limit(),
    )
    if descending:
        request["ScanIndexForward"] = False
    reads = [_by_keys(target, keys[:1]), ("query" if plan.pin else "scan", request)]
    first, rest = read_at_once(target.subject, reads)
    items = {_identity(target, item): item for item in (*first["Responses"].get(target.physical, ()), *rest["Items"])}
    found = [items.get(_identity(target, key)) for key in keys]
    others = iter(read_rows(target, [key for key, item in zip(keys, found, strict=True) if item is None]))
    return [next(others) if item is None else from_item(item) for item in found]


def _by_keys(target: Target, keys: Sequence[Item]) -> tuple[str, dict[str, Any]]:
    return "batch_get_item", {"RequestItems": {target.physical: {"Keys": keys, "ConsistentRead": True}}}


def _identity(target: Target, item: Item) -> tuple[Any, ...]:
    return tuple([from_wire(item[column]) for column in target.keys])


def newest(plan: Plan) -> Item | None:
    """The greatest sort key in the partition, whatever the filters say."""
    expression = Expression()
    request = expression.request(
        TableName=plan.target.physical,
        IndexName=plan.index.name,
        ConsistentRead=plan.index.consistent,
        KeyConditionExpression=expression.all_of(filter(None, [plan.pin])),
        ScanIndexForward=False,
        Limit=1,
    )
    items = call("query", plan.target.subject, request)["Items"]
    return items[0][plan.index.sort] if items else None


def walk(plan: Query, span: Span, batch: int, gauge: Gauge) -> Iterator[tuple[Row | None, Item]]:
    """Each match with the keys to resume after it, and bare keys where a read ended.

    Reads are sized to bring about `batch` matches, so that a page usually takes one.
    """
    sort, after, descending = str(plan.index.sort), span.after, span.descending
    seal = from_wire(span.seal) if span.seal else None
    gauge.table_size = None if plan.pin else plan.index.items
    if after is not None and plan.pin is not None:
        # The filters can move between turns, and DynamoDB refuses a start outside their range.
        low, high = plan.bounds
        above, below = (
            high is not None and from_wire(after[sort]) > high,
            low is not None and from_wire(after[sort]) < low,
        )
        if below if descending else above:
            return
        after = None if above or below else after
    if plan.matches_nothing:
        return
    request = plan.request()
    if descending:
        request["ScanIndexForward"] = False
    if span.lane:
        request["Segment"], request["TotalSegments"] = span.lane
    sizer = _Sizer(plan, batch)
    while True:
        start = {"ExclusiveStartKey": after} if after else {}
        operation = "query" if plan.pin else "scan"
        answer = call(operation, plan.target.subject, request | start | {"Limit": sizer.limit()})
        items, after = answer["Items"], answer.get("LastEvaluatedKey")
        before, read = gauge.scanned, answer.get("ScannedCount", len(items))
        sizer.saw(read=read)
        if plan.pin and not (start or after):
            # DynamoDB does not say how large a partition is, but this one read has covered it.
            gauge.table_size = read
        if seal is not None:
            items = [item for item in items if from_wire(item[sort]) <= seal]
            after = after if after and from_wire(after[sort]) <= seal else None
        for row, number in _matching(plan, items, sizer, max(batch, _BATCH_GET)):
            # A turn can end in the middle of a read. Its matches are taken to be spread evenly over it.
            gauge.scanned = before + read * number // len(items)
            yield row, {column: items[number][column] for column in plan.index.keys}
        gauge.scanned = before + read
        if not after:
            return
        del answer, items
        yield None, after


def _matching(plan: Query, items: Sequence[Item], sizer: _Sizer, at_once: int) -> Iterator[tuple[Row | None, int]]:
    """Each match with its place in `items`.

    One read can bring thousands of keys from a narrow index, so their rows are fetched a part at a time.
    """
    testable = [term for term in plan.unsent if plan.index.holds(term.column)]
    found = [(from_item(item), number) for number, item in enumerate(items)]
    if testable:
        found = [(row, number) for row, number in found if matches(testable, row)]
    if not plan.needs_table:
        sizer.saw(matched=len(found))
        yield from ((plan.trim(row), number) for row, number in found)
        return
    for start in range(0, len(found), at_once):
        part = [number for _, number in found[start : start + at_once]]
        rows = zip(read_rows(plan.target, [items[number] for number in part]), part, strict=True)
        whole = [(row, number) for row, number in rows if row is not None and matches(plan.terms, row)]
        sizer.saw(matched=len(whole))
        yield from ((plan.trim(row), number) for row, number in whole)
        del rows, whole
        yield None, part[-1]


class _Sizer:
    """DynamoDB's `Limit` counts rows read, not matches. This learns their ratio and keeps it while warm."""

    def __init__(self, plan: Plan, batch: int) -> None:
        self._ratios: dict[Any, float] = current().runtime.once("read ratios", dict)
        self._name = (plan.target.physical, plan.index.name, *((term.column, term.op) for term in plan.terms))
        self._batch = batch
        self._read = self._matched = self._fruitless = 0

    @property
    def ratio(self) -> float:
        """How many rows are read for each match."""
        return self._ratios.get(self._name, 1)

    def limit(self) -> int:
        wanted = self._batch - self._matched % self._batch
        expected = wanted if self.ratio == 1 else math.ceil(wanted * self.ratio * 1.2) + 10
        return min(max(expected, 4 * self._fruitless), _MAX_READ)

    def saw(self, *, read: int = 0, matched: int = 0) -> None:
        self._read += read
        self._matched += matched
        self._fruitless = 0 if matched else read or self._fruitless
        self._ratios[self._name] = max(1, self._read / max(1, self._matched))
