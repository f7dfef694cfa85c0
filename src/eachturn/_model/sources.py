"""What a source and the loop agree on, beyond `(item, new_cursor)`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

ID = "$id"


class _Skip:
    def __repr__(self) -> str:
        return "SKIP"


SKIP: Any = _Skip()
"""Yielded in place of an item: the source has moved on to this cursor without finding one."""


def is_index(cursor: Any) -> bool:
    """Whether a cursor is a plain number, or one that `sequence` gives to a list with no key."""
    return type(cursor) is int or (isinstance(cursor, dict) and ID in cursor and "of" in cursor)


def identity(cursor: Any) -> Any:
    """What stands for an item in effect keys. A cursor that may differ when its item is met again carries an `$id`."""
    return cursor[ID] if isinstance(cursor, dict) and ID in cursor else cursor


class Gauge:
    """A source sets one of `left`, `file_size` and `table_size` as it starts, if it knows that cheaply."""

    # How many items lie after the cursor.
    left: int | None = None
    file_size: int | None = None
    table_size: int | None = None
    # How many of a table's items this turn has read past, whether or not they matched.
    scanned = 0


_ASKED: ContextVar[tuple[object, Gauge] | None] = ContextVar("eachturn_gauge", default=None)


@contextmanager
def asking(pairs: object, gauge: Gauge) -> Iterator[None]:
    """Surrounds the first step of a loop's source."""
    token = _ASKED.set((getattr(pairs, "gi_code", None), gauge))
    try:
        yield
    finally:
        _ASKED.reset(token)


def gauge_of(source: Callable[..., Any]) -> Gauge | None:
    """The loop's gauge, if the loop is over this very source. The size of a part of a larger one would mislead."""
    asked = _ASKED.get()
    return asked[1] if asked and asked[0] is source.__code__ else None
