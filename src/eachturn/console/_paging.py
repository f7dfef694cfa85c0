"""The part of a list that a page shows, with its total and the links to the other parts. `parts.pager` prints them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import ceil
from typing import Any, Generic, TypeVar

from eachturn.console._request import Visit

T = TypeVar("T")

PAGE_SIZE = 50


@dataclass(frozen=True, kw_only=True)
class Paged(Generic[T]):
    """`before` is how many items the earlier pages hold. With `is_cut`, the list has more than `total`."""

    shown: Sequence[T]
    before: int
    total: int
    is_cut: bool
    first: str | None
    previous: str | None
    next: str | None


def page_number(visit: Visit, field: str) -> int:
    return max(_whole_number(visit, field), 1)


def by_number(
    visit: Visit, found: Sequence[T], *, size: int = PAGE_SIZE, is_cut: bool = False, field: str = "page"
) -> Paged[T]:
    """Pages a list that has been read from its start. With `is_cut`, the reading stopped before its end."""
    last = max(1, ceil(len(found) / size))
    number = min(page_number(visit, field), last)
    return Paged(
        shown=found[(number - 1) * size : number * size],
        before=(number - 1) * size,
        total=len(found),
        is_cut=is_cut,
        first=_link(visit, {field: None}) if number > 2 else None,
        previous=_link(visit, {field: number - 1}) if number > 1 else None,
        next=_link(visit, {field: number + 1}) if number < last or is_cut else None,
    )


def with_total(paged: Paged[T], total: int | None) -> Paged[T]:
    """Gives a list that was read only in part its total, if that is known."""
    return replace(paged, total=total, is_cut=False) if paged.is_cut and total is not None else paged


def by_reading(visit: Visit, read: Callable[[int], tuple[Sequence[T], bool]]) -> Paged[T]:
    """Pages a list that can only be read from its start. `read(limit)` gives its items, and whether there are more."""
    limit = needed = PAGE_SIZE * page_number(visit, "page")
    found, is_cut = read(limit)
    # An erased item counts towards the limit and is not given.
    while is_cut and len(found) < needed:
        found, is_cut = read(limit := 2 * limit)
    return by_number(visit, found, is_cut=is_cut)


def by_cursor(
    visit: Visit, shown: Sequence[T], following: str | None, field: str, total: int | None = None
) -> Paged[T]:
    """Pages a list that is read a part at a time. The query's `field` holds the cursor, and `following` is the next.

    If `total` is not known, the links carry a count of the items so far, which is the total on the last page.
    """
    is_later = bool(visit.query.get(field))
    before = _whole_number(visit, "seen") if is_later else 0
    seen = before + len(shown)
    return Paged(
        shown=shown,
        before=before,
        total=seen if total is None else total,
        is_cut=total is None and following is not None,
        first=_link(visit, {field: None, "seen": None}) if is_later else None,
        previous=None,
        next=_link(visit, {field: following, "seen": seen}) if following else None,
    )


def _whole_number(visit: Visit, field: str) -> int:
    asked = visit.query.get(field, "")
    return int(asked) if asked.isdecimal() and len(asked) < 10 else 0


def _link(visit: Visit, changes: dict[str, Any]) -> str:
    """A link to this page that keeps the rest of its query, such as its filters."""
    kept = {name: visit.query.getlist(name) for name in visit.query}
    return visit.url(visit.path, **kept | changes)
