"""A SQL query over a DB-API connection, paged by key."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from operator import index
from typing import Any, NamedTuple

from eachturn._model.sources import ID, gauge_of
from eachturn.enumerators.arguments import reading_cursor, require_count, require_same_direction
from eachturn.enumerators.keys import pack, unpack
from eachturn.enumerators.sql_reader import Params, Reader, RowKey
from eachturn.errors import InvalidCursor


class _Seal(NamedTuple):
    """What the result held when the loop began. Each cursor carries it on."""

    until: RowKey | None = None
    """The last key, beyond which the loop does not go."""
    ends_in_id: bool = False
    """The key's last column identifies a row by itself."""
    left: int | None = None
    """How many more rows there were, if a subquery has a limit."""


def sql_rows(
    connection: Any,
    query: str,
    params: Params = None,
    *,
    key: str | Sequence[str],
    descending: bool = False,
    page_size: int = 250,
    paramstyle: str | None = None,
    cursor: Any,
) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yields the rows of a SELECT as dicts, ordered by `key`.

    `key` names one or more columns of the result, which must be unique together and never NULL. Unless it is an id
    alone, the loop goes no further than the key that was last when it began.

    It commits whatever is open on the connection before each read, and leaves no transaction open after it.
    """
    require_count(page_size, "The page_size of sql_rows")
    require_same_direction(cursor, descending, "sql_rows")
    reader = Reader(connection, query, params, key, descending, paramstyle)
    after, seal = (None, _new_seal(reader)) if cursor is None else _read_cursor(cursor, len(reader.key))
    if seal is None:
        return
    while True:
        if after and seal.until and seal.ends_in_id:
            reader.refuse_moved(after, seal.until)
        # Read one extra row, to see whether there are more and whether the page's last key is repeated on the next.
        rows = reader.page(after, seal.until, page_size + 1)
        more = len(rows) > page_size
        # Comparing keys would silently skip those that are NULL, so a separate query looks for them. It runs on the
        # first and last of several pages. A result that fits one page and has no seal is read without comparing.
        if more == (after is None) or (after is None and seal.until):
            reader.refuse_nulls()
        if more and after is None:
            reader.refuse_repeats()
            # That has just read the whole result, so one count costs no more.
            if gauge := gauge_of(sql_rows):
                gauge.left = reader.count()
        elif after is None and (gauge := gauge_of(sql_rows)):
            gauge.left = len(rows)
        if seal.left is not None and len(rows) > seal.left:
            raise InvalidCursor(
                "The query of sql_rows has more rows than when the loop began, because the LIMIT in its subquery "
                "applies afresh to each page. Take it out, give the loop limit=, and start a new run."
            )
        for row, after in rows[:page_size]:
            if seal.left is not None:
                seal = seal._replace(left=seal.left - 1)
            yield row, _cursor(after, seal, descending)
        if not more:
            return


def _new_seal(reader: Reader) -> _Seal | None:
    """Returns the seal for a loop that is beginning, or None if it finds that there are no rows."""
    is_id = len(reader.key) == 1 and reader.key[0].strip('"`').lower().endswith("id")
    if is_id and not reader.has_inner_limit:
        return _Seal()
    if (until := reader.last_key()) is None:
        return None
    if len(until) == 1 and not reader.has_inner_limit:
        return _Seal(until)
    rows, different = reader.counts()
    return _Seal(until, len(until) > 1 and rows == different, rows if reader.has_inner_limit else None)


def _cursor(key: RowKey, seal: _Seal, descending: bool) -> Any:
    """Effect keys hash the row's packed key, which is the whole cursor or else its `$id`."""
    packed = pack(key if len(key) > 1 else key[0])
    more = {"descending": True} if descending else {}
    if seal.until:
        return {ID: packed, "seal": [pack(seal.until), seal.ends_in_id, seal.left], **more}
    return {ID: packed, **more} if more else packed


def _read_cursor(cursor: Any, width: int) -> tuple[RowKey, _Seal]:
    with reading_cursor(cursor, "sql_rows"):
        packed, seal = cursor, _Seal()
        if isinstance(cursor, dict) and ID in cursor:
            packed = cursor[ID]
            if cursor.keys() != {ID, "descending"}:
                until, ends_in_id, left = cursor["seal"]
                seal = _Seal(unpack(until), ends_in_id, None if left is None else index(left))
        after = unpack(packed if isinstance(packed, list) else [packed])
        if len(after) != width:
            raise ValueError
        return after, seal
