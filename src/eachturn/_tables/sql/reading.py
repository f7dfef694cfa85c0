"""A job's own queries: `sdk.read_sql`, which goes through its history, and the query that `sql_rows` pages."""

from __future__ import annotations

from datetime import datetime
from functools import cache, partial
from typing import Any

from sqlalchemy import Connection, SelectBase, TextClause, text

from eachturn._engine.planning import note_read
from eachturn._engine.scope import RowScope, entered
from eachturn._model.app import Row
from eachturn._model.encoding.values import pack
from eachturn._model.journal import sql_reads
from eachturn._tables.sql.statements import Statement, as_dicts, reachable, recordable
from eachturn._tables.sql.text import at_time, check_query, is_unsteady, reads_clock, without_end
from eachturn.errors import SetupError


def read_sql(scope: RowScope, name: str, query: Any, params: Any, *, live: bool, unscoped: bool) -> list[Row]:
    database, statement = reachable(scope, name, "read_sql", unscoped=unscoped), Statement(query, params, "read_sql")

    def run(connection: Connection) -> list[Row]:
        result = connection.execute(statement.clause, statement.params)
        if not result.returns_rows:
            raise SetupError("read_sql was given a statement that is no query. Give it a SELECT, or use write_sql.")
        return as_dicts(result)

    note_read("database", name)
    history = scope.history
    read = "" if live else history.name("sql", name, statement.digest)
    return history.read(read, lambda: _checked(database.read(run)), table=sql_reads(name), live=live)


def _checked(rows: list[Row]) -> list[Row]:
    """Raises if a history cannot hold one of the values, such as an object that a TypeDecorator has made."""
    try:
        pack(rows)
    except ValueError as error:
        raise SetupError(
            f"The answer of read_sql cannot be recorded: {error}. Cast that column in the query, as to text."
        ) from None
    return rows


class DatabaseQuery:
    """The query of `sql_rows` on one of the app's databases.

    Each statement has it as a WITH query, which PostgreSQL inlines. So SQLAlchemy still binds the values of a
    `select()`, and converts its columns, by their types.
    """

    source = "eachturn_source"
    read_at: datetime | None = None

    def __init__(
        self, scope: RowScope, name: str, query: Any, params: Any, key: list[str], descending: bool, *, unscoped: bool
    ) -> None:
        self._database = reachable(scope, name, "sql_rows", unscoped=unscoped)
        statement = Statement(without_end(query) if isinstance(query, str) else query, params, "sql_rows")
        _, self.has_inner_limit = check_query(statement.text, key, descending)
        self._is_unsteady = self.has_inner_limit or is_unsteady(statement.text)
        self._reads_clock = reads_clock(statement.text)
        selected = statement.clause.columns() if isinstance(statement.clause, TextClause) else statement.clause
        if not isinstance(selected, SelectBase):
            raise SetupError(f"sql_rows was given a {type(query).__name__}. Give it a select(), or the text of one.")
        self._with = selected.cte(self.source)
        self._params = statement.params
        self._types = {name: column.type for name, column in self._with.columns.items() if name == column.name}
        self.key = [f'"{column}"' if column in self._types else column for column in key]
        # Each row is asked for again with the same statement, which is therefore built only once.
        self._whole = cache(lambda statement: text(statement).columns().add_cte(self._with))
        self.converts_values = bool(self._types)
        scope.turn.source_is_query = True

    def bind(self, values: list[Any]) -> tuple[list[str], Any]:
        named = {f"eachturn_{n}": value for n, value in enumerate(values)}
        return [f":{name}" for name in named], self._params | named

    def read(self, statement: str, params: Any) -> tuple[list[str], list[Any]]:
        whole = text(statement).columns(**self._types).add_cte(self._with)

        def run(connection: Connection) -> tuple[list[str], list[Any]]:
            if self._reads_clock:
                self.read_at = connection.exec_driver_sql("SELECT now()").scalar_one()
            result = connection.execute(whole, params)
            return list(result.keys()), [list(map(recordable, row)) for row in result]

        with entered():
            note_read("database", self._database.name, is_source=True)
            return self._database.read(run)

    def still_gives(self, statement: str, params: Any, read_at: datetime | None) -> bool:
        """Asks again for a row that was given at `read_at`. Says no only if a change of the data has taken it out."""
        with entered() as scope:
            if not self._is_unsteady:
                finds_row = partial(self._database.finds_row, self._whole(statement), params)
                # Time alone may have taken it out, as midnight does with `due = CURRENT_DATE`.
                return finds_row() or (read_at is not None and finds_row(partial(at_time, moment=read_at)))
            scope.turn.warn(
                "The query of sql_rows picks rows by a LIMIT, a window function, chance or a running clock, so a row "
                "is not asked for again before it acts. If others may change it meanwhile, check it with sdk.read."
            )
            return True
