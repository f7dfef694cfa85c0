"""A new database that stands in for one of the app's. It is imported only for an app that has one."""

import atexit
import json
import os
import re
import runpy
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from decimal import Decimal
from functools import partial
from pathlib import Path
from typing import Any, cast

import psycopg
import sqlalchemy
from psycopg import sql
from sqlalchemy.pool import NullPool

from eachturn._databases.dates import read_odd_dates_as_text
from eachturn.errors import SetupError
from eachturn.testing.database_rows import Contents, DatabaseRows
from eachturn.testing.postgres_server import GIVEN_URL

# Lines of pg_dump's that only psql understands, that name the roles of another server, or that an older server refuses.
_NOT_SCHEMA = re.compile(
    r"^(\\(un)?restrict .*"
    r"|(ALTER [^;\n]* OWNER TO|ALTER DEFAULT PRIVILEGES|GRANT|REVOKE|SET transaction_timeout) [^;\n]*;)\r?$",
    re.MULTILINE,
)


class ScratchDatabase:
    """An empty database with a name of its own. Of the server's URL, only the way in is used: no table is touched."""

    def __init__(self, name: str, server_url: str) -> None:
        self.name = name
        self._own_name = f"eachturn_test_{secrets.token_hex(8)}"
        try:
            self._server = sqlalchemy.make_url(server_url).set(drivername="postgresql")
            self._on_server("CREATE DATABASE {} TEMPLATE template0", self._own_name)
        except (psycopg.Error, sqlalchemy.exc.ArgumentError, ValueError) as error:
            raise SetupError(
                f"No database could be made for the tests: {error}\n{GIVEN_URL}, if it is set, must be the "
                "postgresql:// URL of a running server, with a user who may create databases."
            ) from None
        # A `dbname` in the query would win over the one in the path.
        own = self._server.difference_update_query(["dbname"]).set(database=self._own_name)
        self.url = own.render_as_string(hide_password=False)
        self.engine = sqlalchemy.create_engine(
            own.set(drivername="postgresql+psycopg"),
            # A test may restart the server, or end its connections.
            pool_pre_ping=True,
            json_deserializer=partial(json.loads, parse_float=Decimal),
            # A test that waits for a lock of the function, which it has frozen, would otherwise hang.
            connect_args={"options": "-c lock_timeout=10s", "prepare_threshold": None},
        )
        sqlalchemy.event.listen(self.engine, "connect", lambda connection, _: read_odd_dates_as_text(connection))
        # `eachturn dev` never closes its stack, and a stack forgets a database whose schema failed to load.
        atexit.register(self.drop)

    def drop(self) -> None:
        atexit.unregister(self.drop)
        self.engine.dispose()
        # A test may have stopped the server.
        with suppress(psycopg.OperationalError):
            self._on_server("DROP DATABASE IF EXISTS {} WITH (FORCE)", self._own_name)

    def _on_server(self, statement: str, *names: str) -> None:
        with psycopg.connect(self._server.render_as_string(hide_password=False), autocommit=True) as connection:
            connection.execute(sql.SQL(statement).format(*map(sql.Identifier, names)))

    def create_schema(self, schema: Any) -> None:
        if isinstance(schema, Path) and schema.suffix == ".py":
            schema = _schema_in_module(schema)
        try:
            with self._own_session() as connection:
                if isinstance(schema, str | Path):
                    text = schema.read_text(encoding="utf-8") if isinstance(schema, Path) else schema
                    connection.connection.cursor().execute(_NOT_SCHEMA.sub("", text))
                elif isinstance(metadata := getattr(schema, "metadata", schema), sqlalchemy.MetaData):
                    for name in {table.schema for table in metadata.tables.values() if table.schema}:
                        connection.execute(sqlalchemy.schema.CreateSchema(name, if_not_exists=True))
                    metadata.create_all(connection)
                else:
                    raise SetupError(
                        f"The schema of the database {self.name!r} is a {type(schema).__name__}. Give SQL text, the "
                        "Path of a .sql file, or SQLAlchemy's MetaData or declarative Base."
                    )
        except (psycopg.Error, sqlalchemy.exc.DBAPIError, OSError, UnicodeError) as error:
            given = schema if isinstance(schema, Path) else "Its schema"
            raise SetupError(
                f"{given} cannot be loaded into the database {self.name!r}: {getattr(error, 'orig', error)}\n"
                "A schema is plain SQL, such as `pg_dump --schema-only` writes. Give a file as a Path."
            ) from None

    @contextmanager
    def _own_session(self) -> Iterator[sqlalchemy.Connection]:
        """A connection that is closed afterwards, since a dump changes the session's search path."""
        engine = sqlalchemy.create_engine(self.engine.url, poolclass=NullPool, isolation_level="AUTOCOMMIT")
        with engine.connect() as connection:
            yield connection

    @contextmanager
    def rows(self) -> Iterator[DatabaseRows]:
        """One transaction, which is committed unless the block raises."""
        with self.engine.begin() as connection:
            yield DatabaseRows(cast("psycopg.Connection[Any]", connection.connection.driver_connection))

    def save(self) -> Contents:
        with self.rows() as held:
            return held.save()

    def execute(self, statement: Any, parameters: Any) -> list[dict[str, Any]]:
        with self.engine.begin() as connection:
            statement = sqlalchemy.text(statement) if isinstance(statement, str) else statement
            result = connection.execute(statement, parameters)
            return [dict(row) for row in result.mappings()] if result.returns_rows else []


def error_with(sqlstate: str, message: str) -> psycopg.Error:
    """Returns the error that psycopg raises for a SQLSTATE. A code that is none gives an internal error."""
    try:
        return psycopg.errors.lookup(sqlstate)(message)
    except KeyError:
        return psycopg.errors.InternalError_(message)


def unset_libpq_variables() -> None:
    """Removes all but the passwords. PGHOSTADDR or PGSERVICE would win over a URL's host, and lead to a real server."""
    for option in psycopg.pq.Conninfo.get_defaults():
        if option.envvar and option.keyword not in (b"password", b"passfile"):
            os.environ.pop(option.envvar.decode(), None)


def _schema_in_module(path: Path) -> Any:
    names = runpy.run_path(str(path))
    if "schema" not in names:
        raise SetupError(f"{path} does not set `schema`. Add a line such as `schema = Base.metadata`.")
    return names["schema"]
