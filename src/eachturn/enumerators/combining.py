"""Enumerators that wrap other sources. A source is a function that takes a cursor and returns an enumerator.

`batches` groups items. An item that an earlier turn or run put in a batch goes back into that batch.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from functools import partial
from itertools import chain, islice
from typing import Any, TypeVar

from eachturn._model.batches import Batching, CombinedCursor, FormedBatch, Members, member_mark
from eachturn._model.encoding.codec import from_json, to_json
from eachturn._model.encoding.values import fingerprint
from eachturn._model.limits import MAX_DELAY
from eachturn._model.sources import ID, SKIP, Gauge, asked_gauge, asking, gauge_of, identity, is_index
from eachturn.enumerators.cursors import reading_cursor, require_count, require_function
from eachturn.errors import Hold, InvalidCursor, SetupError

T = TypeVar("T")
Source = Callable[[Any], Iterable[tuple[T, Any]]]
Inner = Callable[..., Iterable[tuple[Any, Any]]]

_EXAMPLE = "lambda cursor: sequence(items, cursor=cursor)"
_REMEMBERED_CURSORS = 10_000
_SCALARS = frozenset({str, int})


def nested(outer: Source[Any], inner: Inner, *deeper: Inner, cursor: Any) -> Iterator[tuple[Any, Any]]:
    """Loops over sources as nested `for` loops would, and yields the items of the innermost.

    Each inner source is called with the current item of every source outside it, followed by its own cursor.

    If the current outer item is gone when a turn resumes, the rest of its inner items are skipped. If a new outer item
    has appeared just before it, its inner items repeat.
    """
    for level in (inner, *deeper):
        require_function(level, "An inner source of nested", "lambda vendor, cursor: sequence(..., cursor=cursor)")
    with reading_cursor(cursor, "nested"):
        before = None if cursor is None else cursor["after"]
        begun_at, begun = (None, None) if cursor is None else cursor["inside"] or (None, None)
    gauge, outer_gauge = gauge_of(nested) or Gauge(), Gauge()
    if batching := (asked := asked_gauge()).batching:
        batching.is_combined = True
    for parent, at in checked_pairs(outer, before, "The outer source of nested", outer_gauge):
        if parent is not SKIP:
            resumed = begun_at is not None and _same(identity(begun_at), identity(at))
            if resumed and not _same(begun_at, at):
                # The item's cursor has changed. Give the outer source the old one, so that it can raise if that is no
                # longer valid: an index, for example, may now stand for another item.
                next(iter(outer(deepcopy(begun_at))), None)
            source, inner_gauge = _below(parent, inner, deeper), asked.for_inner_source(identity(at))
            for item, after in checked_pairs(
                source, begun if resumed else None, "An inner source of nested", inner_gauge
            ):
                gauge.names_items = outer_gauge.names_items and inner_gauge.names_items
                fields = {ID: [identity(at), identity(after)], "after": before, "inside": [at, after]}
                yield item, CombinedCursor(fields, after.batch if isinstance(after, CombinedCursor) else None)
            begun_at = None
        before = at
        yield SKIP, {"after": at, "inside": None if begun_at is None else [begun_at, begun]}


def _same(stored: Any, fresh: Any) -> bool:
    """Compares a stored cursor with a fresh one, allowing for JSON having turned the stored tuples into lists."""
    return _as_stored(stored, "The outer source of nested") == _as_stored(fresh, "The outer source of nested")


def _as_stored(cursor: Any, what: str) -> str:
    try:
        return to_json(cursor, sort_keys=True)
    except ValueError as error:
        raise InvalidCursor(
            f"{what} gave a cursor that cannot be stored: {error}. Use a string, a number or a list."
        ) from None


def _below(parent: Any, inner: Inner, deeper: tuple[Inner, ...]) -> Source[Any]:
    source, *rest = (partial(level, parent) for level in (inner, *deeper))
    return (lambda cursor: nested(source, *rest, cursor=cursor)) if rest else source


def throttle(source: Source[T], when: Callable[[], object], seconds: float, *, cursor: Any) -> Iterator[tuple[T, Any]]:
    """Calls `when()` before opening the source and before each item, and holds the run for `seconds` if it is true.

    The wait does not count as a failed turn.
    """
    require_function(when, "throttle's `when`", "lambda: replica_lag() > 10")
    if type(seconds) not in (int, float) or not 0 < seconds <= MAX_DELAY:
        raise SetupError(f"throttle's seconds is {seconds!r}. Give a number above 0 and at most {MAX_DELAY:,}.")
    require_function(source, "The source of throttle", _EXAMPLE)
    gauge, source_gauge = gauge_of(throttle) or Gauge(), asked_gauge().for_inner_source()
    pairs = checked_pairs(source, cursor, "The source of throttle", source_gauge)
    while not when():
        if (pair := next(pairs, None)) is None:
            return
        gauge.names_items, gauge.still_gives = source_gauge.names_items, source_gauge.still_gives
        yield pair
    raise Hold(seconds, "The job's throttle is on.")


def checked_pairs(source: Source[T], cursor: Any, what: str, gauge: Gauge | None = None) -> Iterator[tuple[T, Any]]:
    """Yields the source's `(item, new_cursor)` pairs, and raises if one is malformed or its cursor is not new.

    The loop makes the same checks, but it cannot see a cursor that is wrapped inside another. Cursors are copied on
    their way in and out, because a source may keep its place in one dict that it changes.
    """
    require_function(source, what, _EXAMPLE)
    pairs = source(deepcopy(cursor))
    if not isinstance(pairs, Iterable):
        raise SetupError(f"{what} returned a {type(pairs).__name__}. Return an enumerator, as in `{_EXAMPLE}`.")
    if hasattr(pairs, "fetchone"):
        raise SetupError(f"{what} returned a query's result, which cannot be resumed. Give the query to sql_rows.")
    _, start = _snapshot(cursor, what)
    seen = {start}
    with asking(rest := iter(pairs), gauge or Gauge()):
        first = list(islice(rest, 1))
    for pair in chain(first, rest):
        if not isinstance(pair, tuple) or len(pair) != 2:
            raise SetupError(f"{what} yielded a {type(pair).__name__}. Yield a tuple of two: (item, new_cursor).")
        after, mark = _snapshot(pair[1], what)
        if after is None or mark in seen:
            raise InvalidCursor(
                f"{what} yielded the cursor {'None' if after is None else 'it already had'}, so it could never "
                "resume after that item. Start after the cursor given, and yield a new one with each item."
            )
        if pair[0] is not SKIP and identity(after) is None:
            raise InvalidCursor(f'{what} yielded a cursor whose "$id" is None. Give each item an id of its own.')
        if len(seen) == _REMEMBERED_CURSORS:
            seen = {start}
        seen.add(mark)
        yield pair[0], after


def _snapshot(cursor: Any, what: str) -> tuple[Any, Hashable]:
    """Returns a copy of the cursor, and a hashable value to compare it by. The first two cases are fast paths."""
    if type(cursor) in _SCALARS:
        return cursor, cursor
    if type(cursor) is dict and _SCALARS.issuperset(map(type, cursor.values())):
        return cursor.copy(), frozenset(cursor.items())
    mark = hash(_as_stored(cursor, what))
    return deepcopy(cursor), (mark,)


Pair = tuple[Any, Any]

_WHAT = "The source of batches"


def batches(source: Source[T], size: int, *, cursor: Any) -> Iterator[tuple[list[T], Any]]:
    """Yields lists of up to `size` items. A batch is identified by the item that was its first when it was formed.

    Each list counts as one row, and must be filled within one turn. To count and fail single items, give the loop
    `batch_size=` instead.
    """
    require_count(size, "The size of batches")
    with reading_cursor(cursor, "batches"):
        after = None if cursor is None else cursor["after"]
    gauge, inner = asked_gauge(), Gauge()
    batching, within = gauge.batching or Batching(), gauge.within
    has_known, former = batching.begin(), _Former(within, inner)
    regrouping: _Regrouping | None = None
    filling: list[Pair] = []
    pairs: Iterator[Pair] = checked_pairs(source, after, _WHAT, inner)
    for item, after in pairs:
        if item is SKIP:
            # The cursor must not pass items that are still waiting for their batch.
            if not (filling or regrouping):
                yield SKIP, {"after": after}
            continue
        mark = member_mark(within, identity(after)) if has_known else ""
        if regrouping and regrouping.ends_before(mark):
            yield from regrouping.batches(size)
            regrouping = None
        if not regrouping and has_known and batching.owner(mark):
            if filling:
                yield former.batch(filling)
            regrouping, filling = _Regrouping(source, batching, former), []
        if regrouping:
            regrouping.add(item, after, mark)
            if regrouping.is_complete:
                yield from regrouping.batches(size)
                regrouping = None
            continue
        filling.append((item, after))
        if len(filling) == size:
            yield former.batch(filling)
            filling = []
    if regrouping:
        yield from regrouping.batches(size)
    elif filling:
        yield former.batch(filling, after=after)


class _Former:
    """Makes a batch and its cursor out of the source's `(item, cursor)` pairs."""

    def __init__(self, within: tuple[Any, ...], inner: Gauge) -> None:
        self.within = within
        self._inner = inner

    def batch(
        self, pairs: list[Pair], known: Members | None = None, *, after: Any = None, moves_cursor: bool = True
    ) -> Pair:
        items, names = [item for item, _ in pairs], [identity(cursor) for _, cursor in pairs]
        name, end = from_json(known.name) if known else names[0], pairs[-1][1]
        is_by_index = not self._inner.names_items and is_index(end)
        batch = FormedBatch(
            name, end, self.within, names, list(map(_content, items)) if is_by_index else [], known, moves_cursor
        )
        fields = {ID: name, "after": end if after is None else after} | ({} if moves_cursor else {"early": True})
        return items, CombinedCursor(fields, batch)


def _content(item: Any) -> str:
    try:
        return fingerprint(item)
    except ValueError:
        return ""


class _Regrouping:
    """Collects a stretch of the source, from a known batch's first member until no known batch is left incomplete."""

    def __init__(self, source: Source[Any], batching: Batching, former: _Former) -> None:
        self._source = source
        self._batching = batching
        self._former = former
        self._found: dict[str, tuple[Members, list[Pair]]] = {}
        # The batches that still lack a member, and the mark of the item that now follows each one's end.
        self._incomplete: dict[str, Members] = {}
        self._followers: dict[str, str | None] = {}
        # Items that were added to the source among the members. They get batches of their own.
        self._added: list[Pair] = []
        self._end: Any = None

    @property
    def is_complete(self) -> bool:
        return not self._incomplete

    def add(self, item: Any, cursor: Any, mark: str) -> None:
        self._end = cursor
        if (owner := self._batching.owner(mark)) is None:
            if not self._batching.is_retry:
                self._added.append((item, cursor))
            return
        _, pairs = self._found.setdefault(owner.key, (owner, []))
        pairs.append((item, cursor))
        if len(pairs) == 1:
            self._incomplete[owner.key] = owner
        if len(pairs) == len(owner.marks):
            self._incomplete.pop(owner.key, None)

    def ends_before(self, mark: str) -> bool:
        """Stops waiting for the members of each batch that this item follows. Returns whether no batch is left."""
        owner = self._batching.owner(mark)
        for key, members in list(self._incomplete.items()):
            if owner is None or owner.key != key:
                if key not in self._followers:
                    self._followers[key] = self._follower(members)
                if self._followers[key] == mark:
                    del self._incomplete[key]
        return self.is_complete

    def _follower(self, members: Members) -> str | None:
        """Asks the source which item comes after a batch's end, since only the source knows its own order."""
        # If the source no longer takes that cursor, the missing members are looked for up to the source's end.
        with suppress(Exception):
            for item, cursor in checked_pairs(self._source, from_json(members.end), _WHAT):
                if item is not SKIP:
                    return member_mark(self._former.within, identity(cursor))
        return None

    def batches(self, size: int) -> Iterator[Pair]:
        """Yields the stretch's batches, in an order in which no cursor passes an item that is still to be given."""
        if len(self._found) > 1 or self._added:
            yield from self._known_batches(moves_cursor=False)
            for first in range(0, len(self._added), size):
                yield self._former.batch(self._added[first : first + size])
        # The loop does not run a batch that it was given above. It only moves its cursor past it.
        yield from self._known_batches(moves_cursor=True)

    def _known_batches(self, *, moves_cursor: bool) -> Iterator[Pair]:
        for members, pairs in self._found.values():
            yield self._former.batch(pairs, members, after=self._end, moves_cursor=moves_cursor)
