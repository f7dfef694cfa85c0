"""What passes between a source and its loop besides items: skips, each item's identity, and the source's size."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from eachturn._model.batches import Batching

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
    """What identifies an item in effect keys: its cursor's `$id` if it has one, or else the whole cursor."""
    return cursor[ID] if isinstance(cursor, dict) and ID in cursor else cursor


class Gauge:
    """What a source reports about itself. It sets `left`, `file_size` or `table_size` as it starts, if it can."""

    # True if the identity of a cursor names the same item in any later run, as an id does and an index does not.
    # It is set before the source yields its first item.
    names_items: bool = False
    # True if it gives its items in the strict order of their identities, so that none can come twice.
    is_ordered: bool = False
    # From a query on one of the app's databases: asks whether it still gives the item that had this cursor.
    still_gives: Callable[[Any], bool] | None = None
    # How many items lie after the cursor.
    left: int | None = None
    file_size: int | None = None
    table_size: int | None = None
    # How many of a table's items this turn has read past, whether or not they matched.
    scanned = 0
    # Offered to a source whose items become the loop's rows, with the identities of the outer items under `nested`.
    batching: Batching | None = None
    within: tuple[Any, ...] = ()

    def for_inner_source(self, *outer: Any) -> Gauge:
        """A gauge for a source whose items this one passes on as they are."""
        inner = Gauge()
        inner.batching, inner.within = self.batching, (*self.within, *outer)
        return inner


_ASKED: ContextVar[tuple[object, Gauge] | None] = ContextVar("eachturn_gauge", default=None)


@contextmanager
def asking(pairs: object, gauge: Gauge) -> Iterator[None]:
    """Offers `gauge` to the generator `pairs` while the loop takes its first item."""
    token = _ASKED.set((getattr(pairs, "gi_code", None), gauge))
    try:
        yield
    finally:
        _ASKED.reset(token)


def report_named_items(source: Callable[..., Any]) -> None:
    """Tells the loop that the cursors of `source` name its items."""
    if gauge := gauge_of(source):
        gauge.names_items = True


def report_order(source: Callable[..., Any]) -> None:
    """Tells the loop that `source` gives its items in the order of their identities."""
    if gauge := gauge_of(source):
        gauge.is_ordered = True


def asked_gauge() -> Gauge:
    """The gauge of whoever is taking its first item, even through a generator of the job's own."""
    return asked[1] if (asked := _ASKED.get()) else Gauge()


def gauge_of(source: Callable[..., Any]) -> Gauge | None:
    """The loop's gauge, if the loop runs directly over `source`. None if it is wrapped, as by `nested`."""
    asked = _ASKED.get()
    return asked[1] if asked and asked[0] is source.__code__ else None
