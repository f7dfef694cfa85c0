"""Stripe's lists, paged by creation time.

Stripe's own paging, `starting_after`, fails once the object that it names has left the list, and removing objects is
often what the job does. So pages are chosen by `created`. `starting_after` is used only to finish reading the objects
created in one second, before the job is given any of them.
"""

from collections.abc import Callable, Iterator, Mapping
from datetime import datetime
from inspect import iscoroutinefunction
from itertools import islice, pairwise
from operator import index
from typing import Any

from eachturn._model.sources import ID, report_named_items
from eachturn.enumerators.cursors import reading_cursor, require_count, require_function
from eachturn.errors import InvalidCursor, SetupError

# When an object was created, and its id.
Place = tuple[int, str]

_LARGEST_PAGE = 100
_MOST_VANISHED = 3


def stripe_list(
    method: Callable[[Any], Any], params: Mapping[str, Any] | None = None, *, cursor: Any
) -> Iterator[tuple[Any, Any]]:
    """Yields the objects of a Stripe list, newest first.

    `method` is a list method that accepts a `created` filter, such as `client.v1.subscriptions.list`.

    For a list that does not, use `sequence(method(params).auto_paging_iter(), key="id", cursor=cursor)`.

    It keeps its place by each object's `created` time (an invoice item's `date`), so the job may cancel or delete the
    objects. Those of one second are read together, and read again by a turn that resumes among them. If the object that
    a page should start after has left the list, the one before it is used, up to three times in one second's objects.
    An empty page ends the list.

    In `params`, `limit` is the size of a page, at most 100, and `created` takes epoch seconds or aware datetimes. Async
    methods, v2 lists, `starting_after` and `ending_before` are refused. So is a page that says there are more, but only
    repeats objects.
    """
    require_function(method, "stripe_list's first argument", "stripe_list(client.v1.invoices.list, cursor=cursor)")
    if iscoroutinefunction(method):
        raise SetupError("stripe_list was given an async method. Give it the plain one, such as `list`.")
    # Stripe's library leaves out a parameter that is None.
    params = {"limit": _LARGEST_PAGE} | {name: value for name, value in (params or {}).items() if value is not None}
    require_count(params["limit"], "The limit of stripe_list")
    params["limit"] = min(params["limit"], _LARGEST_PAGE)
    if refused := sorted(params.keys() & {"starting_after", "ending_before"}):
        raise SetupError(f"stripe_list was given {refused[0]}, but does its own paging. Narrow the list by `created`.")
    report_named_items(stripe_list)
    created = _bounds(params.get("created"))
    last = None
    if cursor is not None:
        with reading_cursor(cursor, "stripe_list"):
            last = index(cursor["created"]), str(cursor[ID])
        created["lte"] = min(last[0], created.get("lte", last[0]))
    while True:
        found, unfinished = _whole_seconds(method, params | {"created": dict(created)})
        for place in sorted(found, reverse=True):
            if last is None or place < last:
                yield found[place], {ID: place[1], "created": place[0]}
        if unfinished is None:
            return
        created["lte"] = unfinished


def _bounds(created: Any) -> dict[str, int]:
    """Converts the caller's `created` filter to inclusive bounds, `gte` and perhaps `lte`.

    There is always a `gte`, so that a list which does not accept `created` is refused before its first item.
    """
    given: Any = {"gte": created, "lte": created} if isinstance(created, int | datetime) else created or {}
    if isinstance(given, Mapping):
        given = {name: _epoch_seconds(value) for name, value in given.items() if value is not None}
    if not isinstance(given, Mapping) or not all(
        name in ("gt", "gte", "lt", "lte") and type(value) is int for name, value in given.items()
    ):
        raise SetupError(
            f"stripe_list's created is {created!r}. Give epoch seconds, as in {{'gte': 1798761600}}, "
            "or datetimes with a time zone."
        )
    bounds = {"gte": max(given.get("gte", 1), given.get("gt", 0) + 1)}
    if upper := [value - (name == "lt") for name, value in given.items() if name in ("lt", "lte")]:
        bounds["lte"] = min(upper)
    return bounds


def _epoch_seconds(value: Any) -> Any:
    return int(value.timestamp()) if isinstance(value, datetime) and value.utcoffset() is not None else value


def _whole_seconds(method: Callable[[Any], Any], params: dict[str, Any]) -> tuple[dict[Place, Any], int | None]:
    """Reads the newest objects, without splitting those that were created in the same second.

    Returns them keyed by `(created, id)`, and the second at which to read on, or None if the list has ended.
    """
    from stripe import InvalidRequestError

    found: dict[Place, Any] = {}
    vanished = 0
    while True:
        try:
            page = _page(method, params | {"starting_after": next(reversed(found))[1]} if found else params)
        except InvalidRequestError as error:
            if error.code != "resource_missing" or not found or vanished == _MOST_VANISHED:
                raise
            # The object has left the list since the last page, so go on from the one before it.
            found.popitem()
            vanished += 1
            continue
        places = [_place(item) for item in page.data]
        seconds = [second for second, _ in (*islice(found, 1), *places)]
        if not all(params["created"]["gte"] <= second <= params["created"].get("lte", second) for second in seconds):
            raise _unsuited("ignores `created`")
        if any(newer < older for newer, older in pairwise(seconds)):
            raise _unsuited("does not come newest first")
        # Stripe's own pager ends at an empty page, even one that says there are more.
        has_more = page.has_more and bool(places)
        if has_more and all(place in found for place in places):
            raise InvalidCursor(
                "Stripe says that this list has more, but its next page holds no new object, so paging would never "
                "end. Check that the method passes on `starting_after`, or narrow the list by `created`."
            )
        found.update(zip(places, page.data, strict=True))
        if not has_more:
            return found, None
        if seconds[0] != seconds[-1]:
            return {place: item for place, item in found.items() if place[0] > seconds[-1]}, seconds[-1]


def _page(method: Callable[[Any], Any], params: dict[str, Any]) -> Any:
    from stripe import InvalidRequestError

    try:
        page = method(params)
    except InvalidRequestError as error:
        if error.code == "parameter_unknown" and str(error.param).startswith("created"):
            raise _unsuited("does not accept `created`") from error
        raise
    if not hasattr(page, "has_more"):
        raise _unsuited("is not a v1 list")
    return page


def _place(item: Any) -> Place:
    # An invoice item has its time of creation in `date`.
    time = next((item[name] for name in ("created", "date") if name in item), None)
    if type(time) is not int or "id" not in item:
        raise _unsuited("has objects without `created`")
    return time, item["id"]


def _unsuited(cause: str) -> SetupError:
    return SetupError(
        f"This Stripe list {cause}, so stripe_list cannot resume it. "
        "Read it whole: sequence(method(params).auto_paging_iter(), key='id', cursor=cursor)."
    )
