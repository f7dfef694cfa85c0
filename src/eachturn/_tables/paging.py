"""A table as the source of a step: sealed cursors, row keys, and what a row's own writes may do to the paging."""

from __future__ import annotations

import base64
import json
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, cast

import msgspec

from eachturn._engine.planning import note_read
from eachturn._engine.scope import LoopTable, RowScope, current
from eachturn._engine.sources import OpenedTables
from eachturn._model.app import REMOVE, Add, Row
from eachturn._model.encoding.codec import (
    Item,
    digest,
    from_item,
    from_json,
    jsonable,
)
from eachturn._model.limits import PAGE_SIZE
from eachturn._model.sources import ID, SKIP, Gauge, gauge_of, report_named_items
from eachturn._tables.filters import MISSING, Filters, matches
from eachturn._tables.interface import Plan, Span, Target
from eachturn._tables.plan import plan
from eachturn._tables.target import target
from eachturn.errors import InvalidValue, SetupError, StepChanged

_encode_sorted = msgspec.json.Encoder(order="sorted").encode


def _pack_keys(keys: Item) -> str:
    """The same text as `_pack` gives, faster. The two encoders differ only in how they write what is past "~"."""
    text = _encode_sorted(keys).decode()
    return text if text.isascii() and "\x7f" not in text else _pack(keys)


def _pack(value: Any) -> str:
    """Wire values as JSON. Effect keys hash a row's key in this form, so it must never change."""
    return json.dumps(value, separators=(",", ":"), sort_keys=True, default=lambda raw: base64.b64encode(raw).decode())


def _unpack(text: str) -> Any:
    def value(found: dict[str, Any]) -> dict[str, Any]:
        return {"B": base64.b64decode(found["B"])} if isinstance(found.get("B"), str) else found

    # This is called for every row of a batch. msgspec is several times quicker, but refuses half a surrogate pair.
    return json.loads(text, object_hook=value) if '"B"' in text or "\\u" in text else msgspec.json.decode(text)


class TableRows:
    def __init__(
        self, plan: Plan, *, batch: int, lane: int | None = None, lanes: int = 1, descending: bool = False
    ) -> None:
        self._descending = descending
        self._batch = batch
        self._lane, self._lanes = lane, lanes
        self._target, self._store = plan.target, plan.target.store
        self.plan = plan
        self.columns, self.in_filter, self.trim = plan.columns, plan.accepts, plan.trim
        self.find_by = plan.target.table.find_by
        self.gauge = Gauge()
        self.label = plan.target.name
        self.order = ("created" if plan.in_creation_order else self._store.order) + ", descending" * descending

    @cached_property
    def identity(self) -> str:
        """What the cursor is bound to."""
        plan = self.plan
        index = f", index {plan.index.name}" if plan.index.name else ""
        partition = "scanned"
        if pin := plan.pin:
            value = self._store.to_place(self._target, {pin.column: pin.value})[pin.column]
            partition = f"{pin.column} = {_pack(value)}"
        elif plan.sort:
            partition = f"by {plan.sort}"
        if len(partition) > 120:
            partition = f"partition {digest(partition)[:16]}"
        return f"table {plan.target.physical}{index}, {partition}" + ", descending" * self._descending

    @property
    def filters(self) -> str | None:
        terms = sorted(_pack([term.column, term.op, jsonable(term.value)]) for term in self.plan.terms)
        return digest(self.plan.target.physical, terms)[:12]

    def begin(self) -> str | None:
        fixed = self._store.begin(self.plan, lanes=self._lanes, descending=self._descending)
        return _pack(fixed) if fixed else None

    def entries(self, cursor: str | None) -> Generator[tuple[str | None, Any, str], None, None]:
        note_read("table", self.label, is_source=True)
        stored = _unpack(cursor) if cursor else {}
        if "splits" in stored and self._lane is not None:
            # A lane keeps only its own range. A table with few rows has fewer ranges than lanes.
            edges, lane = [None, *stored["splits"], None], self._lane
            if lane + 1 >= len(edges):
                return
            stored |= {"after": edges[lane], "until": edges[lane + 1]}
        fixed = {name: stored[name] for name in ("seal", "until") if name in stored}
        if "seal" in fixed and fixed["seal"] is None:
            return
        share = None if self._lane is None else (self._lane, self._lanes)
        span = Span(after=stored.get("after"), lane=share, descending=self._descending, **fixed)
        keys = self._target.keys
        for row, place in self._store.walk(self.plan, span, batch=self._batch, gauge=self.gauge):
            key = None if row is None else _pack_keys({column: place[column] for column in keys})
            yield key, row, _pack_keys(fixed | {"after": place})

    def current(self, keys: Sequence[str]) -> list[Row | None]:
        """Returns these rows as they are now, whole, and None for one that is gone or out of the job's reach."""
        rows = self._store.get_paged(self.plan, list(map(_unpack, keys)), descending=self._descending)
        return [row if row is not None and matches(self._target.reach, row) else None for row in rows]

    def key_from(self, text: str) -> Row:
        return self._store.from_place(self._target, _unpack(text))

    def home(self, key: str, cursor: str) -> tuple[str, str]:
        return self.identity, key

    def table_at(self, home: tuple[str, str] | None) -> TableRows:
        return self

    def gives_once(self, home: tuple[str, str] | None) -> bool:
        """Another writer can move a row ahead of the cursor only by changing a key of the index that is paged."""
        index, target = self.plan.index, self.plan.target
        fixed = {*target.keys, target.table.created, self.plan.pin and self.plan.pin.column}
        return fixed.issuperset(index.keys)

    def names_its_item(self, cursor: str, value: object) -> bool:
        return True

    def row_at(self, key: str) -> str:
        return self._target.identity(self.key_from(key))

    def key_at(self, cursor: str) -> str:
        place = _unpack(cursor)["after"]
        return _pack_keys({column: place[column] for column in self.plan.target.keys})

    def named(self, uids: Sequence[str], cursor: str | None) -> Generator[tuple[str, Row, str], None, None]:
        """The entries of those rows with these uids that `entries` would give. Each is read by its key."""
        plan, keys = self.plan, list(dict.fromkeys(key for uid in uids for key in self._keys_for(uid)))
        for number in range(_unpack(cursor)["number"] + 1 if cursor else 0, len(keys)):
            (row,) = self.current([keys[number]])
            # A sparse index is a filter too: a row that lacks its keys is not paged.
            if row is not None and matches(plan.terms, row) and row.keys() >= set(plan.index.keys):
                place = self._store.to_place(self._target, {column: row[column] for column in plan.index.keys})
                yield keys[number], plan.trim(row), _pack({"after": place, "number": number})

    def _keys_for(self, uid: str) -> list[str]:
        """The keys that `describe` would give this uid for. Any part of a compound key may hold a "#"."""
        target, keys = self.plan.target, []
        for parts in _splits(uid, len(target.keys)):
            with suppress(ValueError, ArithmeticError, InvalidValue):
                named = zip(target.keys, parts, strict=True)
                key = {name: self._store.from_text(target, name, part) for name, part in named}
                keys.append(_pack_keys(self._store.to_place(target, key)))
        return keys

    def describe(self, key: str) -> tuple[str, Any]:
        # Under `collect=True` every row is described, so the commonest key, one column of plain text, is not parsed.
        parts = key.split('"')
        if len(parts) == 7 and parts[3] == "S" and "\\" not in key:
            return parts[5], {parts[1]: parts[5]}
        stored = from_item(_unpack(key))
        whole = {column: stored[column] for column in self.plan.target.keys}
        return "#".join(str(jsonable(v) if isinstance(v, bytes) else v) for v in whole.values()), whole


def _splits(uid: str, parts: int) -> list[tuple[str, ...]]:
    """Every way to cut a uid at "#" into this many parts."""
    if parts == 1:
        return [(uid,)]
    cuts = [at for at, letter in enumerate(uid) if letter == "#"]
    return [(uid[:at], *rest) for at in cuts for rest in _splits(uid[at + 1 :], parts - 1)]


def paged_table(scope: RowScope) -> TableRows | None:
    return cast(TableRows | None, scope.table)


def table_pairs(
    table: str, filters: Filters | None, cursor: Any, columns: Sequence[str] | None, index: str | None, descending: bool
) -> Iterator[tuple[Any, Any]]:
    """Yields the rows that `each` would, as an enumerator's `(item, new_cursor)` pairs."""
    try:
        chosen = plan(target(table), filters, columns=columns, index=index, descending=descending)
    except InvalidValue as error:
        raise SetupError(f"The filters of table_rows cannot be used. {error}") from error
    rows, opened = TableRows(chosen, batch=PAGE_SIZE, descending=descending), current().turn.state(OpenedTables)
    opened.by_identity.setdefault(rows.identity, rows)
    rows.gauge = gauge_of(table_pairs) or rows.gauge
    report_named_items(table_pairs)
    if cursor is None:
        cursor = {"source": rows.identity, "at": rows.begin()}
        yield SKIP, cursor
    elif (stored := cursor.get("source") if isinstance(cursor, dict) else "another source") != rows.identity:
        raise StepChanged(
            f"table_rows now reads {rows.identity}, and its cursor is for {stored}. "
            "Deploy the job as it was and resume, or cancel this run and start a new one."
        )
    source = rows.identity
    for key, row, at in rows.entries(cursor["at"]):
        if key is None:
            yield SKIP, {"source": source, "at": at}
        else:
            opened.note(rows, (chosen.target.physical, key), at, row)
            uid, whole = rows.describe(key)
            # Joined by "#", two compound keys could read the same.
            yield row, {"source": source, "at": at, ID: uid if len(whole) == 1 else key}


def member_at(scope: RowScope, target: Target, key: Row) -> int | None:
    """The place of this row among the members of the batch in flight, if it is one."""
    batch, table = scope.batch, paged_table(scope)
    if not (batch and table and table.plan.target.physical == target.physical):
        return None
    if batch.by_row is None:
        batch.by_row = {table.row_at(home[1]): n for n in range(len(batch.members)) if (home := batch.home(n))}
    return batch.by_row.get(target.identity(key))


def is_own_row(scope: RowScope, target: Target, key: Row) -> bool:
    if scope.batch:
        return member_at(scope, target, key) is not None
    table, home = paged_table(scope), scope.home
    return bool(table and home and table.plan.target.physical == target.physical and table.key_from(home[1]) == key)


def refuse_reordering(scope: RowScope, target: Target, key: Row, values: Mapping[str, Any]) -> None:
    """Raises if a write would move the row in flight within what is being paged, where it would be met again."""
    # A retry reads its rows by their keys, and so has no order to disturb.
    is_retry = scope.turn.info.run_uid != scope.turn.info.origin
    if is_retry or (found := _place_in_paging(scope, target, key)) is None:
        return
    plan = cast(TableRows, found[0]).plan
    place = target.store.from_place(target, _unpack(found[1])["after"])
    moved = {name: new for name, new in values.items() if name in place and new != place[name]}
    leaves = (plan.index.sparse and REMOVE in moved.values()) or (plan.pin is not None and plan.pin.column in moved)
    if moved and not (leaves or _leaves_filter(plan, values)):
        order = f"a key of the index {plan.index.name!r}" if plan.index.name else "which sets the order"
        raise SetupError(
            f"The function changes {', '.join(moved)} on its row, {order} that the "
            "loop is paging, so the row would come round again. Page by another index, or write another column."
        )


def _place_in_paging(scope: RowScope, target: Target, key: Row) -> tuple[LoopTable, str] | None:
    """Returns the source that gave this row to the loop, and its cursor there, if the row is one of those in flight."""
    if (table := paged_table(scope)) is None:
        given = scope.turn.state(OpenedTables).given
        return (
            given.get((target.physical, _pack_keys(target.store.to_place(target, key))))
            if scope.step and given
            else None
        )
    if not is_own_row(scope, target, key):
        return None
    number = member_at(scope, target, key)
    cursor = scope.batch.members[number].cursor if scope.batch and number is not None else scope.cursor
    return table, from_json(cursor).get("at", cursor)


def _leaves_filter(plan: Plan, values: Mapping[str, Any]) -> bool:
    changed = {name: MISSING if new is REMOVE else new for name, new in values.items()}
    tested = [term for term in plan.terms if term.column in changed and not isinstance(changed[term.column], Add)]
    return not matches(tested, changed)
