"""Items that are already in memory, and ranges of dates."""

import hashlib
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime, timedelta
from itertools import islice, pairwise
from operator import index, itemgetter
from typing import Any, TypeVar

from eachturn._model.encoding.sets import attributes_of
from eachturn._model.encoding.values import pack
from eachturn._model.sources import ID, SKIP, gauge_of, report_named_items, report_order
from eachturn.enumerators.cursors import Key, key_of, reading_cursor, require_same_direction, unpack
from eachturn.errors import InvalidCursor, SetupError, StepChanged

T = TypeVar("T")
Moment = TypeVar("Moment", bound=date)

_DAY = timedelta(days=1)
_MOVED = "moved"
_DIGEST = "digest"
_DIGESTED_AT_ONCE = 1_000
# How far to look into a value that cannot be stored, which may refer to itself.
_DEEPEST = 6


def sequence(
    items: Iterable[T], *, key: Key | None = None, descending: bool = False, cursor: Any
) -> Iterator[tuple[T, Any]]:
    """Yields the items of a list. `descending` reverses their order.

    With `key`, a field's name or a function that returns an item's id, they are sorted by it, and the list may change
    between turns. Give it for a list that is computed afresh, or that the job shrinks.

    Without `key`, the list must be the same in every turn, or the turn fails with JOB_STEP_CHANGED. Values that can be
    stored and Pydantic models are compared by content. Any other object is compared only by its type, so give a list of
    those a `key`. If a failed index now holds another item, a retry leaves it failed, with a warning. It compares a
    dict's `uid` or `id`, or else the whole item.
    """
    if isinstance(items, str | bytes) or not isinstance(items, Iterable):
        raise SetupError(f"sequence was given a {type(items).__name__}. Give it a list of items.")
    if isinstance(cursor, dict) and _MOVED in cursor:
        raise _key_moved(cursor)
    require_same_direction(cursor, descending, "sequence")
    report_order(sequence)
    if key is not None:
        report_named_items(sequence)
        yield from _by_key(items, key, descending, cursor)
    elif isinstance(items, Sequence):
        yield from _by_index(items, descending, cursor)
    else:
        raise SetupError(
            f"sequence was given a {type(items).__name__}, whose order may differ in the next turn. "
            "Give it a list, or key= to sort the items by."
        )


def _by_index(items: Sequence[T], descending: bool, cursor: Any) -> Iterator[tuple[T, Any]]:
    length = len(items)
    about: dict[str, Any] = {"of": length}
    left = range(length)
    if cursor is not None:
        with reading_cursor(cursor, "sequence"):
            last, length = index(cursor[ID]), index(cursor["of"])
        left = range(last) if descending else range(last + 1, length)
        _require_length(items, length)
    # A cursor of release 0.2.0 has no digest, and gains none: a job may have wrapped it in an item's key.
    if cursor is None or _DIGEST in cursor:
        about[_DIGEST] = _digest(items)
        if cursor is not None and cursor[_DIGEST] != about[_DIGEST]:
            raise _list_changed("has other items, or another order, than in an earlier turn")
    if descending:
        about["descending"] = True
    if gauge := gauge_of(sequence):
        gauge.left = len(left)
    for at in reversed(left) if descending else left:
        _require_length(items, length)
        yield items[at], {ID: at, **about}
    _require_length(items, length)


def _require_length(items: Sequence[Any], length: int) -> None:
    if len(items) != length:
        raise _list_changed(f"had {length:,} items and now has {len(items):,}")


def _list_changed(how: str) -> StepChanged:
    return StepChanged(
        f"The list given to sequence {how}, so resuming by index would skip or repeat some. "
        "Give sequence key=, as in key=lambda item: item['id'], and start a new run."
    )


def _digest(items: Sequence[Any]) -> str:
    """A digest of a list's items, in their order. Cursors store it, so it must never change."""
    # A range can be too long to walk.
    rest = iter([*items[:2], *items[-1:]] if isinstance(items, range) else items)
    hashed = hashlib.blake2b(digest_size=8)
    while part := list(islice(rest, _DIGESTED_AT_ONCE)):
        hashed.update(_as_text(part, 0).encode())
    return hashed.hexdigest()


def _as_text(value: Any, depth: int) -> str:
    """The value's stored form. A part that has none stands as its type's name, since its repr may hold an address."""
    with suppress(ValueError):
        return pack(value, sort_keys=True, exact=False)
    parts = value if isinstance(value, Mapping) else attributes_of(value)
    if depth < _DEEPEST and parts:
        return str(sorted(_as_text(pair, depth + 1) for pair in parts.items()))
    if depth < _DEEPEST and isinstance(value, list | tuple):
        return str([_as_text(part, depth + 1) for part in value])
    return type(value).__name__


def _by_key(items: Iterable[T], key: Key, descending: bool, cursor: Any) -> Iterator[tuple[T, Any]]:
    keyed = [(unpack(packed := key_of(item, key)), packed, item) for item in items]
    try:
        keyed.sort(key=itemgetter(0))
    except TypeError as error:
        raise InvalidCursor(
            f"sequence cannot sort its items by their key=: {error}. Give values of one type."
        ) from None
    for (one, _, _), (other, _, _) in pairwise(keyed):
        if one == other:
            raise InvalidCursor(f"Two items given to sequence have the same key=, {one!r}. Choose one that is unique.")
    left = range(len(keyed))
    if cursor is not None:
        with reading_cursor(cursor, "sequence"):
            last = unpack(cursor[ID] if descending else cursor)
            if descending:
                left = left[: bisect_left(keyed, last, key=itemgetter(0))]
            else:
                left = left[bisect_right(keyed, last, key=itemgetter(0)) :]
    if gauge := gauge_of(sequence):
        gauge.left = len(left)
    for at in reversed(left) if descending else left:
        found, packed, item = keyed[at]
        yield item, {ID: packed, "descending": True} if descending else packed
        if _has_moved_ahead(item, key, found, descending):
            # Save the fault in the cursor before raising, or the next attempt would not see that the key had changed.
            yield SKIP, (moved := {_MOVED: packed})
            raise _key_moved(moved)


def _has_moved_ahead(item: Any, key: Key, found: Any, descending: bool) -> bool:
    try:
        now = unpack(key_of(item, key))
        return bool(now < found if descending else now > found)
    except Exception:
        # The job may have taken the item apart, or deleted what the key is read from.
        return False


def _key_moved(cursor: dict[str, Any]) -> InvalidCursor:
    return InvalidCursor(
        f"The job changed the key= of the item {cursor[_MOVED]!r:.200}, so sequence would give that item again. "
        "Choose a key= that the job leaves alone, such as an id, and start a new run."
    )


def date_range(start: Moment, end: Moment, step: timedelta = _DAY, *, cursor: Any) -> Iterator[tuple[Moment, str]]:
    """Yields the dates or datetimes from `start` up to, but not including, `end`.

    A `step` of whole days keeps the local time of day when the clocks change. Any other is measured in elapsed time.

    `step` may be negative. Work out `start` and `end` from `ctx.job.window_start`, which is the same in every turn.
    """
    _check_range(start, end, step)
    report_named_items(date_range)
    report_order(date_range)
    # Resume by stepping from the cursor, not from `start`, so that nothing is skipped if `start` moves between turns.
    with suppress(OverflowError):
        moment = start if cursor is None else _after(_read_moment(cursor, start, step), step)
        while _instant(moment) < _instant(end) if step > timedelta(0) else _instant(moment) > _instant(end):
            yield moment, moment.isoformat()
            moment = _after(moment, step)


def _check_range(start: Any, end: Any, step: Any) -> None:
    timed = isinstance(start, datetime)
    if not (isinstance(start, date) and isinstance(end, date)) or timed != isinstance(end, datetime):
        raise SetupError(f"date_range was given {start!r} and {end!r}. Give it two dates, or two datetimes.")
    if any(isinstance(moment, datetime) and moment.utcoffset() is None for moment in (start, end)):
        raise SetupError(f"date_range was given {start} and {end}. Give both a time zone, as in tzinfo=UTC.")
    if not isinstance(step, timedelta) or not step or (not timed and step % _DAY):
        raise SetupError(f"date_range's step is {step!r}. Give a timedelta that is not zero: for dates, whole days.")


def _read_moment(cursor: Any, start: date, step: timedelta) -> Any:
    with reading_cursor(cursor, "date_range"):
        if not isinstance(start, datetime):
            return date.fromisoformat(cursor)
        moment = datetime.fromisoformat(cursor)
        return moment.astimezone(start.tzinfo) if step % _DAY else moment.replace(tzinfo=start.tzinfo)


def _after(moment: Any, step: timedelta) -> Any:
    return (moment.astimezone(UTC) + step).astimezone(moment.tzinfo) if step % _DAY else moment + step


def _instant(moment: date) -> date:
    return moment.astimezone(UTC) if isinstance(moment, datetime) else moment
