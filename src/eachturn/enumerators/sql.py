"""A SQL query over a DB-API connection, paged by key."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from itertools import islice
from operator import index
from typing import Any, NamedTuple

from eachturn._model.sources import ID, gauge_of, report_named_items, report_order
from eachturn.enumerators.cursors import pack, reading_cursor, require_count, require_same_direction, unpack
from eachturn.errors import InvalidCursor, SetupError

_COMMENT = r"--[^\n]*|/\*.*?\*/"
_QUOTED = r"""\bE'(?:[^'\\]|\\.|'')*'|'[^']*'|"[^"]*"|`[^`]*`|\[[\w ]+\]|(?<!\w)(?P<tag>\$\w*\$).*?(?P=tag)"""
_NOT_CODE = re.compile(rf"(?P<comment>{_COMMENT})|{_QUOTED}", re.IGNORECASE | re.DOTALL)
# A word after a dot, a colon or AS is a name, as is one that `%(` opens. SQLite lets a column be called offset.
_CLAUSE = re.compile(
    r"\bAS\s+(?:LIMIT|OFFSET)\b|%\(\w+\)s|[();]|(?<![\w.:@$])(?:"
    r"(?P<order>ORDER\s+BY)\b|(?P<one>LIMIT\s+1\s*(?=\))|FETCH\s+(?:FIRST|NEXT)\s+(?:1\s+)?ROW)"
    r"|(?P<limit>LIMIT\b|FETCH(?=\s+(?:FIRST|NEXT)\b)|OFFSET(?=\s+(?:[\d?(]|[:$]\w|%[s(]))))",
    re.IGNORECASE,
)
_SORT_TERM = re.compile(r"\s*(?:\w+\.)?(.+?)(?:\s+(ASC|DESC))?\s*", re.IGNORECASE | re.DOTALL)

Params = Sequence[Any] | Mapping[str, Any] | None
RowKey = tuple[Any, ...]
_COLUMN = re.compile(r'[^\W\d]\w*|"[\w -]+"|`[\w -]+`')
_MARKERS = {"qmark": "?", "numeric": ":{n}", "named": ":eachturn_{n}", "format": "%s", "pyformat": "%(eachturn_{n})s"}
# A driver declares one paramstyle, but commonly accepts both its positional and its named form. Which is used depends
# on whether the caller's params are a mapping or a sequence.
_FOR_MAPPING = {"qmark": "named", "numeric": "named", "format": "pyformat"}
_FOR_SEQUENCE = {"named": "numeric", "pyformat": "format"}
_TWINS = "eachturn_twins"


class _Bound(NamedTuple):
    """Where the result ended when the loop began, so that rows added later are left out. Each cursor carries it."""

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
    report_named_items(sql_rows)
    report_order(sql_rows)
    reader = _Reader(connection, query, params, key, descending, paramstyle)
    after, bound = (None, _new_bound(reader)) if cursor is None else _read_cursor(cursor, len(reader.key))
    if bound is None:
        return
    while True:
        if after and bound.until and bound.ends_in_id:
            reader.refuse_moved(after, bound.until)
        # Read one extra row, to see whether there are more and whether the page's last key is repeated on the next.
        rows = reader.page(after, bound.until, page_size + 1)
        more = len(rows) > page_size
        # Comparing keys would silently skip those that are NULL, so a separate query looks for them. It runs on the
        # first and last of several pages. A result that fits one page and has no bound is read without comparing.
        if more == (after is None) or (after is None and bound.until):
            reader.refuse_nulls()
        if more and after is None:
            reader.refuse_repeats()
            # Looking for repeats has just read the whole result, so counting it adds little.
            if gauge := gauge_of(sql_rows):
                gauge.left = reader.count()
        elif after is None and (gauge := gauge_of(sql_rows)):
            gauge.left = len(rows)
        if bound.left is not None and len(rows) > bound.left:
            raise InvalidCursor(
                "The query of sql_rows has more rows than when the loop began, because the LIMIT in its subquery "
                "applies afresh to each page. Take it out, give the loop limit=, and start a new run."
            )
        for row, after in rows[:page_size]:
            if bound.left is not None:
                bound = bound._replace(left=bound.left - 1)
            yield row, _cursor(after, bound, descending)
        if not more:
            return


def _new_bound(reader: _Reader) -> _Bound | None:
    """Returns the bound for a loop that is beginning, or None if it finds that there are no rows."""
    is_id = len(reader.key) == 1 and _bare(reader.key[0]).endswith("id")
    if is_id and not reader.has_inner_limit:
        return _Bound()
    if (until := reader.last_key()) is None:
        return None
    if len(until) == 1 and not reader.has_inner_limit:
        return _Bound(until)
    rows, different = reader.counts()
    return _Bound(until, len(until) > 1 and rows == different, rows if reader.has_inner_limit else None)


def _cursor(key: RowKey, bound: _Bound, descending: bool) -> Any:
    """The cursor after the row with this key. Effect keys hash the packed key, so its form must not change."""
    packed = pack(key if len(key) > 1 else key[0])
    more = {"descending": True} if descending else {}
    if bound.until:
        return {ID: packed, "seal": [pack(bound.until), bound.ends_in_id, bound.left], **more}
    return {ID: packed, **more} if more else packed


def _read_cursor(cursor: Any, width: int) -> tuple[RowKey, _Bound]:
    with reading_cursor(cursor, "sql_rows"):
        packed, bound = cursor, _Bound()
        if isinstance(cursor, dict) and ID in cursor:
            packed = cursor[ID]
            if cursor.keys() != {ID, "descending"}:
                until, ends_in_id, left = cursor["seal"]
                bound = _Bound(unpack(until), ends_in_id, None if left is None else index(left))
        after = unpack(packed if isinstance(packed, list) else [packed])
        if len(after) != width:
            raise ValueError
        return after, bound


class _Reader:
    """Runs the statements that `sql_rows` wraps around the job's query, in the placeholder style of its driver."""

    def __init__(
        self, connection: Any, query: str, params: Params, key: Any, descending: bool, paramstyle: str | None
    ) -> None:
        self.key = _key_columns(key)
        if not all(hasattr(connection, name) for name in ("cursor", "commit", "rollback")):
            raise SetupError(f"sql_rows was given a {type(connection).__name__}. Give it a DB-API connection.")
        if not isinstance(query, str) or not query.strip():
            raise SetupError(f"sql_rows was given the query {query!r}. Give it the text of one SELECT.")
        if isinstance(params, str | bytes) or not isinstance(params, Sequence | Mapping | None):
            raise SetupError(f"The params of sql_rows are a {type(params).__name__}. Give a list or a dict.")
        style = paramstyle or _declared_style(connection)
        if style not in _MARKERS:
            raise SetupError(
                f"sql_rows found the paramstyle {style!r} for a {type(connection).__name__}. "
                f"Give paramstyle=, one of: {', '.join(_MARKERS)}."
            )
        query, self.has_inner_limit = _check_query(query, self.key, descending)
        if params:
            style = (_FOR_MAPPING if isinstance(params, Mapping) else _FOR_SEQUENCE).get(style, style)
        elif style in ("format", "pyformat"):
            query = query.replace("%", "%%")
        self._connection = connection
        self._style = style
        self._params = params or ()
        self._source = f"(\n{query}\n) eachturn_rows"
        self._columns = [f"eachturn_rows.{column}" for column in self.key]
        self._key = ", ".join(self._columns)
        rising, falling = self._key, ", ".join(f"{column} DESC" for column in self._columns)
        self._forwards, self._backwards = (falling, rising) if descending else (rising, falling)
        self._after, self._until = ("<", ">=") if descending else (">", "<=")

    def page(self, after: RowKey | None, until: RowKey | None, limit: int) -> list[tuple[dict[str, Any], RowKey]]:
        """Returns up to `limit` rows, each with its key, from after one key up to and including another."""
        terms = [(self._key, self._after, after), (self._key, self._until, until)]
        rows = self._rows(terms, self._forwards, limit)
        if any(key == after for _, key in rows):
            raise self._inexact()
        return rows

    def last_key(self) -> RowKey | None:
        return next((key for _, key in self._rows([], self._backwards, 1)), None)

    def count(self) -> int:
        return int(self._first(f"SELECT COUNT(*) FROM {self._source}")[0])

    def counts(self) -> tuple[int, int]:
        """Returns the number of rows, and the number of different values in the key's last column."""
        counted = f"COUNT(*) AS eachturn_all, COUNT(DISTINCT {self._columns[-1]}) AS eachturn_different"
        rows, different = self._first(f"SELECT {counted} FROM {self._source}")
        return rows, different

    def refuse_moved(self, after: RowKey, until: RowKey) -> None:
        """Raises if the row that had the key `after` now lies ahead. The key's last column identifies it."""
        same_row = (self._columns[-1], "=", after[-1:])
        ahead = [same_row, (self._key, self._after, after), (self._key, self._until, until)]
        if self._rows(ahead, self._forwards, 1) and not self._rows([(self._key, "=", after)], self._forwards, 1):
            raise InvalidCursor(
                f"The key ({', '.join(self.key)}) of the row {after!r} has changed, so that row would be handled "
                f"again. Page by columns that stay the same, as with key={self.key[-1]!r}, and start a new run."
            )

    def refuse_nulls(self) -> None:
        where = " OR ".join(f"{column} IS NULL" for column in self._columns)
        if self._first(f"SELECT 1 FROM {self._source} WHERE {where}"):
            raise self._null_key()

    def refuse_repeats(self) -> None:
        if key := self._first(f"SELECT {self._key} FROM {self._source} GROUP BY {self._key} HAVING COUNT(*) > 1"):
            raise self._repeated_key(key)

    def _rows(
        self, terms: Sequence[tuple[str, str, RowKey | None]], order: str, limit: int
    ) -> list[tuple[dict[str, Any], RowKey]]:
        """Returns the rows that meet every term which has a value. Raises if any row's key is unusable."""
        (*markers, most), params = self._bind([*(part for _, _, key in terms for part in key or ()), limit])
        unused = iter(markers)
        tests = [f"({left}) {sign} ({', '.join(islice(unused, len(key)))})" for left, sign, key in terms if key]
        where = f"WHERE {' AND '.join(tests)}" if tests else ""
        # The database counts repeated keys, because its collation may treat keys as equal where Python does not.
        names, rows = self._read(
            f"SELECT eachturn_rows.*, COUNT(*) OVER (PARTITION BY {self._key}) AS {_TWINS} "
            f"FROM (SELECT * FROM {self._source} {where} ORDER BY {order} LIMIT {most}) eachturn_rows ORDER BY {order}",
            params,
        )
        if repeated := [name for name in names if names.count(name) > 1]:
            raise SetupError(f"The query has two columns named {repeated[0]!r}. Rename one with AS.")
        key_names = [_name_in_result(column, names) for column in self.key]
        page = []
        for values in rows:
            row = dict(values if isinstance(values, Mapping) else zip(names, values, strict=True))
            key = tuple(row[name] for name in key_names)
            if any(part is None for part in key):
                raise self._null_key()
            if row.pop(names[-1]) > 1:
                raise self._repeated_key(key)
            if any(isinstance(part, float | list | dict) for part in key):
                raise self._inexact()
            page.append((row, key))
        return page

    def _first(self, statement: str) -> tuple[Any, ...]:
        """Returns the values of the statement's first row, or none if it has no rows."""
        (most,), params = self._bind([1])
        for values in self._read(f"{statement} LIMIT {most}", params)[1]:
            return tuple(values.values() if isinstance(values, Mapping) else values)
        return ()

    def _bind(self, values: list[Any]) -> tuple[list[str], Any]:
        numbered = dict(enumerate(values, len(self._params) + 1))
        markers = [_MARKERS[self._style].format(n=n) for n in numbered]
        if self._style in ("named", "pyformat"):
            return markers, dict(self._params) | {f"eachturn_{n}": value for n, value in numbered.items()}
        return markers, (*self._params, *values)

    def _read(self, statement: str, params: Any) -> tuple[list[str], list[Any]]:
        # End any open transaction, which may be reading an old snapshot. Commit it, as it may hold the job's writes.
        self._connection.commit()
        try:
            with closing(self._connection.cursor()) as reading:
                reading.execute(statement, params)
                return [column[0] for column in reading.description], list(reading.fetchall())
        finally:
            self._connection.rollback()

    def _null_key(self) -> InvalidCursor:
        return self._unfit("is NULL in a row", "Leave such rows out of the query, or choose another key")

    def _repeated_key(self, key: RowKey) -> InvalidCursor:
        return self._unfit(f"is {key!r} in several rows", "Add a unique column to it, as in key=('day', 'id')")

    def _inexact(self) -> InvalidCursor:
        return self._unfit(
            "does not come back from Python exactly", "Use exact columns, not floating point, arrays or JSON"
        )

    def _unfit(self, cause: str, remedy: str) -> InvalidCursor:
        return InvalidCursor(f"The key ({', '.join(self.key)}) {cause}, so paging by it could skip rows. {remedy}.")


def _key_columns(key: Any) -> list[str]:
    columns = list(key) if isinstance(key, list | tuple) else [key]
    if not columns or not all(isinstance(column, str) and _COLUMN.fullmatch(column) for column in columns):
        raise SetupError(
            f"The key of sql_rows is {key!r}. Name columns of the query's result, as in 'id', ('day', 'id') or "
            "'\"createdAt\"'. Give an expression a name in the query, with AS."
        )
    return columns


def _name_in_result(column: str, names: list[str]) -> str:
    bare = column.strip('"`')
    for name in (bare, *names):
        if name in names and name.lower() == bare.lower():
            return name
    raise SetupError(f"The query's result has no column {column}. Select it, or choose from: {', '.join(names[:-1])}.")


def _declared_style(connection: Any) -> Any:
    for kind in type(connection).__mro__:
        module = kind.__module__
        while module:
            if style := getattr(sys.modules.get(module), "paramstyle", None):
                return style
            module = module.rpartition(".")[0]
    return None


def _check_query(query: str, key: list[str], descending: bool) -> tuple[str, bool]:
    """Returns the query without its final semicolon, and whether a subquery in it is limited to several rows.

    Raises if the query has a limit of its own, or an order other than the key's.
    """
    # Comments and quoted text are masked with as many characters, so that offsets still match the query.
    uncommented = _NOT_CODE.sub(lambda found: " " * len(found[0]) if found["comment"] else found[0], query)
    code = _NOT_CODE.sub(lambda found: "_" * len(found[0]), uncommented).rstrip("; \t\r\n")
    depth, order, has_inner_limit = 0, None, False
    for found in _CLAUSE.finditer(code):
        depth += (found[0] == "(") - (found[0] == ")")
        if found[0] == ";":
            raise SetupError("sql_rows was given several statements. Give it the text of one SELECT.")
        if depth > 0:
            has_inner_limit |= bool(found["limit"])
        elif found["limit"] or found["one"]:
            raise SetupError(
                f"The query of sql_rows has its own {found[0].split()[0].upper()}, which would apply afresh to each "
                "page. Take it out. To stop after so many rows, give the loop limit=."
            )
        elif found["order"]:
            order = uncommented[found.end() : len(code)]
    if order is not None and _sort_terms(order) != [(_bare(column), descending) for column in key]:
        raise SetupError(
            f"The query of sql_rows has an ORDER BY, but its rows come in the order of the key ({', '.join(key)}). "
            "Take it out, and choose the order with key= and descending=. If DISTINCT ON needs it, use a subquery."
        )
    return query[: len(code)], has_inner_limit


def _sort_terms(order: str) -> list[tuple[str, bool] | None]:
    terms = (_SORT_TERM.fullmatch(term) for term in order.split(","))
    return [(_bare(term[1]), (term[2] or "").upper() == "DESC") if term else None for term in terms]


def _bare(column: str) -> str:
    return column.strip('"`').lower()
