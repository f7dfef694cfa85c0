"""Groups items into batches. An item that an earlier turn or run put in a batch goes back into that batch."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TypeVar

from eachturn._model.batches import Batch, Batching, CombinedCursor, Members, member_mark
from eachturn._model.encoding.codec import from_json
from eachturn._model.encoding.values import fingerprint
from eachturn._model.sources import ID, SKIP, Gauge, asked_gauge, identity, is_index
from eachturn.enumerators.combining import Source, checked_pairs
from eachturn.enumerators.cursors import reading_cursor, require_count

T = TypeVar("T")
Pair = tuple[Any, Any]

_WHAT = "The source of batches"


def batches(source: Source[T], size: int, *, cursor: Any) -> Iterator[tuple[list[T], Any]]:
    """Yields lists of up to `size` items. A batch is identified by the item that was its first when it was formed."""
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
        batch = Batch(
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
