"""Enumerators over AWS: the objects in S3, any boto3 paginator, and the app's DynamoDB tables."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from operator import index
from typing import Any

from eachturn._model.app import Row
from eachturn._model.encoding.codec import digest, from_json, is_packed, to_json
from eachturn._model.sources import ID, SKIP, report_named_items
from eachturn.enumerators.cursors import Key, key_of, reading_cursor, require_flag
from eachturn.errors import InvalidCursor, SetupError

# How the S3 console and Hadoop end the name of the empty object that stands for a folder.
_FOLDER_MARKS = ("/", "_$folder$")
_RECENT_PAGES = 8

# The number of each remembered page, and a digest of the token that fetched it.
Trail = list[list[Any]]


def s3_objects(
    url: str, client: Any = None, *, folders: bool = False, cursor: Any
) -> Iterator[tuple[dict[str, Any], str]]:
    """Yields the listing entry of each object under `s3://bucket/prefix`, in the order of their keys.

    The empty objects that stand for folders are left out, unless `folders` is true.

    It needs `s3:ListBucket`. Directory buckets are refused, since they list in no order.
    """
    require_flag(folders, "The folders of s3_objects")
    bucket, _, prefix = url[5:].partition("/") if isinstance(url, str) and url.startswith("s3://") else ("", "", "")
    if not bucket:
        raise SetupError(f"s3_objects was given {url!r}. Give it an address such as 's3://bucket/prefix/'.")
    if bucket.endswith(("--x-s3", "--xa-s3")):
        raise SetupError(f"{bucket} is a directory bucket, which lists its objects in no order. Use paginate for it.")
    report_named_items(s3_objects)
    params = {"Bucket": bucket, "Prefix": prefix}
    if cursor is not None:
        with reading_cursor(cursor, f"s3_objects({url!r})"):
            if not cursor.startswith(prefix):
                raise ValueError
        params["StartAfter"] = cursor
    if client is None:
        from eachturn.enumerators.files import s3_client

        client = s3_client()
    for page in client.get_paginator("list_objects_v2").paginate(**params):
        for entry in page.get("Contents", ()):
            if folders or not (entry["Key"].endswith(_FOLDER_MARKS) and entry["Size"] == 0):
                yield entry, entry["Key"]


def paginate(
    paginator: Any,
    params: Mapping[str, Any] | None = None,
    *,
    key: Key | None = None,
    items: str | None = None,
    cursor: Any,
) -> Iterator[tuple[Any, Any]]:
    """Yields the items of a boto3 paginator, as returned by `client.get_paginator(...)`.

    `key` is a unique field, or a function of the item, and may be left out if the items are plain text. If a page holds
    several lists, `items` chooses one.

    `PaginationConfig` may hold only `PageSize`. An item whose `key` comes on two pages is treated as one item.

    To resume, it fetches its last page again and looks for the next item, or else the last one handled. If both are
    gone, it starts that page again. Items may then repeat, but their emails and calls are not made twice.

    A pagination token that has expired, or that the service has given before, fails the turn. A circle of up to eight
    pages is found before any item repeats. If the token is really an offset, items are skipped when the job deletes
    earlier ones. For such a service, read the whole list into `sequence(..., key=...)`.
    """
    results = _results(paginator, items)
    # An item is known by its key or, without one, by its own text.
    report_named_items(paginate)
    params = dict(params or {})
    if refused := sorted(set(params.get("PaginationConfig", ())) - {"PageSize"}):
        raise SetupError(f"paginate was given {refused[0]}, which would apply again in every turn. Leave it out.")
    token, last, upcoming = None, None, None
    trail: Trail = []
    if cursor is not None:
        with reading_cursor(cursor, "paginate"):
            token, last, upcoming = cursor["page"], cursor.get(ID), cursor["next"]
            trail = [[index(number), mark] for number, mark in cursor.get("trail", ())]
            if token is None and upcoming is None:
                return
            # The token is passed as the operation's own parameters. Given it as StartingToken, botocore would empty
            # all but the first result list of the first page.
            tokens = {} if token is None else _read_token(token)
        params = {name: value for name, value in (params | tokens).items() if value is not None}
    for page, tokens in _pages(paginator, params):
        following = _stored_token(tokens) if any(tokens.values()) else None
        onward = [] if following is None else _extended(trail, following)
        found = results.search(page) or []
        names = _names(found, key, results.expression)
        first = _resume_at(names, last, upcoming)
        for at in range(first, len(found) - 1):
            yield found[at], {ID: names[at], **_place(token, names[at + 1], trail)}
        if first < len(found):
            yield found[-1], {ID: names[-1], **_place(following, None, onward)}
        elif following is not None:
            yield SKIP, _place(following, None, onward)
        token, last, upcoming, trail = following, None, None, onward


def _pages(paginator: Any, params: dict[str, Any]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yields each page, with the parameters that ask for the next one. After the last page none of them has a value.

    botocore does not report these, but passes the expressions that find them to the paginator's iterator class.
    """

    def iterate(method: Any, inputs: list[str], outputs: list[Any], more_results: Any, *others: Any) -> Iterator[Any]:
        for page in paginator.PAGE_ITERATOR_CLS(method, inputs, outputs, more_results, *others):
            has_more = more_results is None or more_results.search(page)
            tokens = {name: output.search(page) or None for name, output in zip(inputs, outputs, strict=False)}
            yield page, tokens if has_more else {}

    with_tokens = copy(paginator)
    with_tokens.PAGE_ITERATOR_CLS = iterate
    yield from with_tokens.paginate(**params)


def _stored_token(tokens: dict[str, Any]) -> str:
    """botocore's own form where it has one. It has none for the Decimals in the keys that a boto3 resource gives."""
    from botocore.paginate import TokenEncoder

    try:
        return str(TokenEncoder().encode(tokens))
    except TypeError:
        return to_json(tokens, sort_keys=True)


def _read_token(token: str) -> Any:
    from botocore.paginate import TokenDecoder

    return from_json(token) if is_packed(token) else TokenDecoder().decode(token)


def _place(token: str | None, upcoming: Any, trail: Trail) -> dict[str, Any]:
    return {"page": token, "next": upcoming} | ({"trail": trail} if trail else {})


def _extended(trail: Trail, token: str) -> Trail:
    """Returns the trail with one more page, and raises if that page has been read before.

    The trail keeps the latest pages and each power-of-two page, which detects a cycle of any length (Brent's method).
    """
    mark = digest(token)[:12]
    if any(mark == earlier for _, earlier in trail):
        raise InvalidCursor(
            "The service answered paginate with a token that it had given before, so its pages go round in a circle. "
            "Narrow the request or change its PageSize, and start a new run."
        )
    count = trail[-1][0] + 1 if trail else 1
    return [*([n, earlier] for n, earlier in trail if n > count - _RECENT_PAGES or n.bit_count() == 1), [count, mark]]


def _results(paginator: Any, items: str | None) -> Any:
    if not (hasattr(paginator, "paginate") and hasattr(paginator, "result_keys")):
        raise SetupError(f"paginate was given a {type(paginator).__name__}. Give it client.get_paginator('...').")
    choices = {result.expression: result for result in paginator.result_keys}
    if items is not None and items not in choices:
        raise SetupError(f"This paginator has no items={items!r}. Choose from: {', '.join(choices)}.")
    return paginator.result_keys[0] if items is None else choices[items]


def _names(found: Any, key: Key | None, items: str) -> list[Any]:
    if not isinstance(found, list):
        raise SetupError(f"This paginator's {items} is a {type(found).__name__}. Name a list with items=.")
    if key is None and not all(isinstance(item, str) for item in found):
        raise SetupError(f"paginate cannot tell the {items} apart. Give key=: a unique field, or a function of one.")
    names = found.copy() if key is None else [key_of(item, key) for item in found]
    if len(set(map(repr, names))) < len(names):
        raise InvalidCursor(f"Two of the {items} in one page have the same key=. Give paginate one that is unique.")
    return names


def _resume_at(names: list[Any], last: Any, upcoming: Any) -> int:
    """Returns the index at which to resume in a page that has been fetched again.

    It looks first for the item that was to come next, because the job may have moved or removed the last one that it
    handled. If both are gone, the page starts again, which can repeat items but skips none.
    """
    if upcoming is None:
        return 0
    if upcoming in names:
        return names.index(upcoming)
    return names.index(last) + 1 if last in names else 0


def table_rows(
    table: str,
    filters: Mapping[str, Any] | None = None,
    *,
    cursor: Any,
    columns: Sequence[str] | None = None,
    index: str | None = None,
    descending: bool = False,
) -> Iterator[tuple[Row, Any]]:
    """Yields the rows that `ctx.job.each` would give, in the same order. It works only inside a running job.

    Unlike `each`, it does not refuse a write that changes the row's sort key in the index that is being read.
    """
    from eachturn._engine.scope import entered
    from eachturn._tables.paging import table_pairs

    with entered():
        return table_pairs(table, filters, cursor, columns, index, descending)
