"""A SQL query, paged by key, on one of the app's databases or over a DB-API connection."""

from __future__ import annotations

import re
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from functools import partial
from itertools import islice
from operator import index
from typing import Any, NamedTuple, Protocol
from uuid import UUID

from eachturn._model.limits import MAX_PAGE_SIZE
from eachturn._model.sources import ID, gauge_of, report_named_items, report_order
from eachturn._tables.sql.text import bare, check_query
from eachturn.enumerators.cursors import pack, reading_cursor, require_count, require_same_direction, unpack
from eachturn.errors import InvalidCursor, SetupError

Params = Sequence[Any] | Mapping[str, Any] | None
RowKey = tuple[Any, ...]
# Columns, an operator, and the values to compare them with, or None to leave that test out.
Terms = Sequence[tuple[str, str, RowKey | None]]
_COLUMN = re.compile(r'[^\W\d]\w*|"[\w -]+"|`[\w -]+`')
_MARKERS = {"qmark": "?", "numeric": ":{n}", "named": ":eachturn_{n}", "format": "%s", "pyformat": "%(eachturn_{n})s"}
# A driver declares one paramstyle, but commonly accepts both its positional and its named form. Which is used depends
# on whether the caller's params are a mapping or a sequence.
_FOR_MAPPING = {"qmark": "named", "numeric": "named", "format": "pyformat"}
_FOR_SEQUENCE = {"named": "numeric", "pyformat": "format"}
_TWINS = "eachturn_twins"
# How many rows are checked and counted before the first is given. Doing so for all could outlast the turn.
_LOOK_AHEAD = 10_000
_MOST_VALUES_BOUND = 900


class _Bound(NamedTuple):
    """Where the result ended when the loop began, so that rows added later are left out. Each cursor carries it."""

    until: RowKey | None = None
    """The last key, beyond which the loop does not go."""
    ends_in_id: bool = False
    """The key's last column identifies a row by itself, as far as has been seen."""
    left: int | None = None
    """How many more rows there were, if a subquery has a limit."""


def sql_rows(
    connection: Any,
    query: Any,
    params: Params = None,
    *,
    key: str | Sequence[str],
    descending: bool = False,
    page_size: int = 250,
    paramstyle: str | None = None,
    unscoped: bool = False,
    cursor: Any,
) -> Iterator[tuple[dict[str, Any], Any]]:
    """Yields the rows of a SELECT as dicts, ordered by `key`.

    `key` names one or more columns of the result, which must be unique together and never NULL. Unless it is an id
    alone, the loop goes no further than the key that was last when it began.

    `connection` is the name of one of the app's `databases`. The query is then text with `:name` parameters and a
    dict of `params`, or a SQLAlchemy `select()`; `select(Model)` gives the model's columns. It cannot write. A job
    that acts for one organisation must limit the query itself, and say so with `unscoped=True`.

    If this is the loop's own source, or that of its `throttle`, the query is asked for a row's key again before the
    row's first call or write to a database. A row that it no longer gives is passed over, unless only `now()` has moved
    on. It is not asked if it has a window function, a subquery limited to several rows, `random()` or another clock.
    Under `batch_size`, that is one query for each row of the batch.

    `connection` may also be a DB-API connection, with text and `params` in its driver's style, or in `paramstyle`.
    Whatever is open on it is committed before each read, and no transaction is left open after it.
    """
    require_count(page_size, "The page_size of sql_rows")
    require_same_direction(cursor, descending, "sql_rows")
    report_named_items(sql_rows)
    report_order(sql_rows)
    columns = _key_columns(key)
    # A URL, a DSN or a file's name is no database's name, and may hold a password that an error must not quote.
    if isinstance(connection, str) and not re.search(r"[:/=.]", connection):
        # Imported here, since the engine brings botocore and the other sources need neither.
        from eachturn._engine.scope import entered

        with entered() as scope:
            with scope.shielded():
                from eachturn._tables.sql.reading import DatabaseQuery
            opened = DatabaseQuery(scope, connection, query, params, columns, descending, unscoped=unscoped)
        reader = _Reader(opened, columns, descending)
        if gauge := gauge_of(sql_rows):
            gauge.still_gives = partial(reader.ask_again, opened.still_gives)
    else:
        reader = _Reader(
            _ConnectionQuery(connection, query, params, columns, descending, paramstyle), columns, descending
        )
    after, bound = (None, _new_bound(reader)) if cursor is None else _read_cursor(cursor, len(reader.key))
    if bound is None:
        return
    while True:
        if after and bound.until and bound.ends_in_id and reader.seems_moved(after, bound.until):
            if not reader.last_column_repeats(everywhere=True):
                raise InvalidCursor(
                    f"The key= ({', '.join(reader.key)}) of the row {after!r} has changed, so that row would be "
                    f"handled again. Page by columns that stay the same, as with key={reader.key[-1]!r}, and start "
                    "a new run."
                )
            bound = bound._replace(ends_in_id=False)
        # Read one extra row, to see whether there are more and whether the page's last key is repeated on the next.
        rows = reader.page(after, bound.until, page_size + 1)
        more = len(rows) > page_size
        # Comparing keys would silently skip those that are NULL, so look for them before the loop ends.
        # A result that fits one page and has no bound is read without comparing.
        if not more and (after or bound.until):
            reader.refuse_nulls(everywhere=True)
        if more and after is None:
            reader.refuse_nulls(everywhere=False)
            reader.refuse_early_repeats()
        if after is None and (gauge := gauge_of(sql_rows)):
            count = reader.count(everywhere=False) if more else len(rows)
            gauge.left = count if not more or count <= _LOOK_AHEAD else bound.left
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
    is_id = len(reader.key) == 1 and bare(reader.key[0]).endswith("id")
    if is_id and not reader.has_inner_limit:
        return _Bound()
    if (until := reader.last_key()) is None:
        return None
    ends_in_id = len(until) > 1 and not reader.last_column_repeats(everywhere=False)
    return _Bound(until, ends_in_id, reader.count(everywhere=True) if reader.has_inner_limit else None)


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


class _Query(Protocol):
    """The job's query, and the way to run a statement that selects from it."""

    source: str
    """What stands for the query after FROM."""
    key: list[str]
    """The key's columns, as SQL."""
    has_inner_limit: bool
    converts_values: bool
    """A row may hold another value than the driver gave, such as a member of an Enum, which cannot be sent back."""
    read_at: datetime | None
    """What `now()` was in the last read, if the query asks for it and its rows can be asked for again."""

    def bind(self, values: list[Any]) -> tuple[list[str], Any]:
        """Returns a placeholder for each value, and all the params of a statement that has them."""

    def read(self, statement: str, params: Any) -> tuple[list[str], list[Any]]:
        """Returns the names of a statement's columns, and its rows."""


class _ConnectionQuery:
    """A query on the job's own DB-API connection, in the placeholder style of its driver."""

    converts_values = False
    read_at: datetime | None = None

    def __init__(
        self, connection: Any, query: str, params: Params, key: list[str], descending: bool, paramstyle: str | None
    ) -> None:
        self.key = key
        if not all(hasattr(connection, name) for name in ("cursor", "commit", "rollback")):
            raise SetupError(
                f"sql_rows was given a {type(connection).__name__}. Give it a DB-API connection, or the name of one "
                "of the app's databases."
            )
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
        query, self.has_inner_limit = check_query(query, self.key, descending)
        if params:
            style = (_FOR_MAPPING if isinstance(params, Mapping) else _FOR_SEQUENCE).get(style, style)
        elif style in ("format", "pyformat"):
            query = query.replace("%", "%%")
        self._connection = connection
        self._style = style
        self._params = params or ()
        self.source = f"(\n{query}\n)"

    def bind(self, values: list[Any]) -> tuple[list[str], Any]:
        numbered = dict(enumerate(values, len(self._params) + 1))
        markers = [_MARKERS[self._style].format(n=n) for n in numbered]
        if self._style in ("named", "pyformat"):
            return markers, dict(self._params) | {f"eachturn_{n}": value for n, value in numbered.items()}
        return markers, (*self._params, *values)

    def read(self, statement: str, params: Any) -> tuple[list[str], list[Any]]:
        # End any open transaction, which may be reading an old snapshot. Commit it, as it may hold the job's writes.
        self._connection.commit()
        try:
            with closing(self._connection.cursor()) as reading:
                reading.execute(statement, params)
                return [column[0] for column in reading.description], list(reading.fetchall())
        finally:
            self._connection.rollback()


class _Reader:
    """Runs the statements that `sql_rows` wraps around the job's query."""

    def __init__(self, query: _Query, key: list[str], descending: bool) -> None:
        self.key, self.has_inner_limit = key, query.has_inner_limit
        self._query = query
        self._source = f"{query.source} eachturn_rows"
        self._columns = [f"eachturn_rows.{column}" for column in query.key]
        # For each of the key's columns that a row may hold converted, the name of a copy that stays as it was read.
        self._copies = {f"eachturn_key_{n}": column for n, column in enumerate(self._columns) if query.converts_values}
        self._key = ", ".join(self._columns)
        rising, falling = self._key, ", ".join(f"{column} DESC" for column in self._columns)
        self._forwards, self._backwards = (falling, rising) if descending else (rising, falling)
        self._after, self._until = ("<", ">=") if descending else (">", "<=")
        # When each of the latest rows was read. They may wait in a page of the loop, or in one of this reader.
        self._read_at: OrderedDict[str, datetime] = OrderedDict()

    def page(self, after: RowKey | None, until: RowKey | None, limit: int) -> list[tuple[dict[str, Any], RowKey]]:
        """Returns up to `limit` rows, each with its key, from after one key up to and including another."""
        terms = [(self._key, self._after, after), (self._key, self._until, until)]
        rows = self._exact_rows(terms, self._forwards, limit)
        if after and _stored(after) in (_stored(key) for _, key in rows):
            raise self._inexact()
        return rows

    def ask_again(self, ask: Callable[[str, Any, datetime | None], bool], cursor: Any) -> bool:
        """Has `ask` run a statement that finds only the row with this cursor."""
        key, _ = _read_cursor(cursor, len(self.key))
        selected, _, params = self._select([(self._key, "=", key)], self._forwards, 1)
        return ask(f"SELECT 1 FROM {selected}", params, self._read_at.get(_stored(key)))

    def last_key(self) -> RowKey | None:
        return next((key for _, key in self._exact_rows([], self._backwards, 1)), None)

    def _keys(self, *, everywhere: bool) -> str:
        """What to select keys from: the whole result, or only its first rows, with one more to show that it goes on."""
        first = f"(SELECT {self._key} FROM {self._source} ORDER BY {self._forwards} LIMIT {_LOOK_AHEAD + 1})"
        return self._source if everywhere else f"{first} eachturn_rows"

    def count(self, *, everywhere: bool) -> int:
        return int(self._first(f"SELECT COUNT(*) FROM {self._keys(everywhere=everywhere)}")[0])

    def last_column_repeats(self, *, everywhere: bool) -> bool:
        return bool(self._repeat(self._columns[-1], everywhere=everywhere))

    def _repeat(self, columns: str, *, everywhere: bool) -> tuple[Any, ...]:
        keys = self._keys(everywhere=everywhere)
        return self._first(f"SELECT {columns} FROM {keys} GROUP BY {columns} HAVING COUNT(*) > 1")

    def seems_moved(self, after: RowKey, until: RowKey) -> bool:
        """Whether the key `after` is gone, and a row with the same value in the key's last column lies ahead."""
        same_row = (self._columns[-1], "=", after[-1:])
        ahead = [same_row, (self._key, self._after, after), (self._key, self._until, until)]
        in_place = [(self._key, "=", after)]
        return bool(self._rows(ahead, self._forwards, 1)) and not self._rows(in_place, self._forwards, 1)

    def refuse_nulls(self, *, everywhere: bool) -> None:
        where = " OR ".join(f"{column} IS NULL" for column in self._columns)
        if self._first(f"SELECT 1 FROM {self._keys(everywhere=everywhere)} WHERE {where}"):
            raise self._null_key()

    def refuse_early_repeats(self) -> None:
        if key := self._repeat(self._key, everywhere=False):
            raise self._repeated_key(key)

    def _exact_rows(self, terms: Terms, order: str, limit: int) -> list[tuple[dict[str, Any], RowKey]]:
        """Returns `_rows`, having had the database confirm that each key is unchanged by its trip through a cursor.

        A driver may give the nearest value that Python has, such as `date.max` for infinity, or 365 days for a year.
        """
        rows = self._rows(terms, order, limit)
        if read_at := self._query.read_at:
            self._read_at.update((_stored(key), read_at) for _, key in rows)
            while len(self._read_at) > 2 * (MAX_PAGE_SIZE + limit):
                self._read_at.popitem(last=False)
        for place, column in enumerate(self._columns):
            converted = (key[place] for _, key in rows if not isinstance(key[place], str | int | bytes | UUID))
            values = {_stored(value): unpack(pack(value)) for value in converted}
            unsent = iter(values)
            while sent := set(islice(unsent, _MOST_VALUES_BOUND)):
                page, markers, params = self._select(terms, order, limit, [values[one] for one in sent])
                unmatched = f"SELECT {column} AS eachturn_key FROM {page} WHERE {column} NOT IN ({', '.join(markers)})"
                # A row that has arrived since the page was read is unmatched too, but its value was not sent.
                if any(_stored(_values(row)[0]) in sent for row in self._query.read(unmatched, params)[1]):
                    raise self._inexact()
        return rows

    def _select(self, terms: Terms, order: str, limit: int, more: Sequence[Any] = ()) -> tuple[str, list[str], Any]:
        """Returns a subquery of the rows that meet each term with a value, placeholders for `more`, and the params."""
        markers, params = self._query.bind([*(part for _, _, key in terms for part in key or ()), limit, *more])
        unused = iter(markers)
        tests = [f"({left}) {sign} ({', '.join(islice(unused, len(key)))})" for left, sign, key in terms if key]
        where = f"WHERE {' AND '.join(tests)}" if tests else ""
        page = f"(SELECT * FROM {self._source} {where} ORDER BY {order} LIMIT {next(unused)}) eachturn_rows"
        return page, list(unused), params

    def _rows(self, terms: Terms, order: str, limit: int) -> list[tuple[dict[str, Any], RowKey]]:
        """Returns the rows that meet every term which has a value. Raises if any row's key is unusable."""
        selected, _, params = self._select(terms, order, limit)
        # The database counts repeated keys, because its collation may treat keys as equal where Python does not.
        twins = f"COUNT(*) OVER (PARTITION BY {self._key}) AS {_TWINS}"
        copies = "".join(f"{column} AS {name}, " for name, column in self._copies.items())
        statement = f"SELECT eachturn_rows.*, {copies}{twins} FROM {selected} ORDER BY {order}"
        names, rows = self._query.read(statement, params)
        if repeated := [name for name in names if names.count(name) > 1]:
            raise SetupError(f"The query has two columns named {repeated[0]!r}. Rename one with AS.")
        key_names = list(self._copies) or [_name_in_result(column, names) for column in self.key]
        page = []
        for values in rows:
            row = dict(values if isinstance(values, Mapping) else zip(names, values, strict=True))
            key = tuple(row.pop(name) if self._copies else row[name] for name in key_names)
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
        (most,), params = self._query.bind([1])
        for values in self._query.read(f"{statement} LIMIT {most}", params)[1]:
            return _values(values)
        return ()

    def _null_key(self) -> InvalidCursor:
        return self._unfit("is NULL in a row", "Leave such rows out of the query, or choose another key=")

    def _repeated_key(self, key: RowKey) -> InvalidCursor:
        return self._unfit(f"is {key!r} in several rows", "Add a unique column to it, as in key=('day', 'id')")

    def _inexact(self) -> InvalidCursor:
        return self._unfit(
            "does not come back from Python exactly",
            "Use exact columns, not floating point, arrays or JSON, and leave out values that Python lacks, such as "
            "a date of infinity",
        )

    def _unfit(self, cause: str, remedy: str) -> InvalidCursor:
        return InvalidCursor(f"The key= ({', '.join(self.key)}) {cause}, so paging by it could skip rows. {remedy}.")


def _values(row: Any) -> tuple[Any, ...]:
    return tuple(row.values() if isinstance(row, Mapping) else row)


def _stored(key: Any) -> str:
    """A key as a cursor holds it. Python's == would take 01:30 before and after the clocks go back for one time."""
    return repr(pack(key))


def _key_columns(key: Any) -> list[str]:
    columns = list(key) if isinstance(key, list | tuple) else [key]
    if not columns or not all(isinstance(column, str) and _COLUMN.fullmatch(column) for column in columns):
        raise SetupError(
            f"The key= of sql_rows is {key!r}. Name columns of the query's result, as in 'id', ('day', 'id') or "
            "'\"createdAt\"'. Give an expression a name in the query, with AS."
        )
    return columns


def _name_in_result(column: str, names: list[str]) -> str:
    unquoted = column.strip('"`')
    for name in (unquoted, *names):
        if name in names and name.lower() == unquoted.lower():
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
