"""Lists that AWS hands out a page at a time."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from operator import index
from typing import Any

from eachturn._model.encoding.codec import digest
from eachturn._model.sources import ID, SKIP
from eachturn.enumerators.arguments import reading_cursor, require_flag
from eachturn.enumerators.keys import Key, key_of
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

    The empty objects that stand for folders are passed over, unless `folders` is true.
    """
    require_flag(folders, "The folders of s3_objects")
    bucket, _, prefix = url[5:].partition("/") if isinstance(url, str) and url.startswith("s3://") else ("", "", "")
    if not bucket:
        raise SetupError(f"s3_objects was given {url!r}. Give it an address such as 's3://bucket/prefix/'.")
    if bucket.endswith(("--x-s3", "--xa-s3")):
        raise SetupError(f"{bucket} is a directory bucket, which lists its keys in no order. Use paginate for it.")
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

    `key` is a unique field, or a function of the item, and may be left out if the items are plain text.
    If a page holds several lists, `items` chooses one.
    """
    from botocore.paginate import TokenDecoder, TokenEncoder

    results = _results(paginator, items)
    params = dict(params or {})
    if refused := sorted(set(params.get("PaginationConfig", ())) - {"PageSize"}):
        raise SetupError(f"paginate was given {refused[0]}, which would apply afresh in every turn. Leave it out.")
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
            tokens = {} if token is None else TokenDecoder().decode(token)
        params = {name: value for name, value in (params | tokens).items() if value is not None}
    pages = paginator.paginate(**params)
    for page in pages:
        # botocore has no public way to learn the token that follows a page.
        tokens = pages._get_next_token(page)
        following = TokenEncoder().encode(tokens) if any(tokens.values()) else None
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


def _place(token: str | None, upcoming: Any, trail: Trail) -> dict[str, Any]:
    return {"page": token, "next": upcoming} | ({"trail": trail} if trail else {})


def _extended(trail: Trail, token: str) -> Trail:
    """Returns the trail with one more page, and raises if that page has been read before.

    It keeps the latest pages and those whose number is a power of two, which finds a circle of any length.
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
        raise InvalidCursor(f"Two of the {items} in one page have the same key. Give paginate a key= that is unique.")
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
