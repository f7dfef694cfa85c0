"""The PostgreSQL server: its tables, as somebody other than the function reads and changes them, and its crashes."""

from typing import Any

import psycopg
from psycopg import sql
from psycopg.rows import dict_row
from psycopg.types.json import Json

from eachturn.testing.postgres_server import PostgresServer
from proofs.chaos.workload import GOOD_CARD, Item, address

_SHARED_TABLES = """
CREATE TABLE accounts (uid text PRIMARY KEY, credit integer NOT NULL);
CREATE TABLE totals (uid text PRIMARY KEY, total integer NOT NULL, visits integer NOT NULL);
CREATE TABLE ledger (
    uid bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, created_at timestamptz NOT NULL DEFAULT now(),
    "row" text NOT NULL, owed integer NOT NULL, payment text
)
"""
_JOB_TABLE = """
CREATE TABLE {0} (
    uid text PRIMARY KEY, created_at text NOT NULL, status text NOT NULL, cents integer NOT NULL,
    late_fee integer NOT NULL, visits integer NOT NULL, email text NOT NULL, card text NOT NULL,
    keyed boolean NOT NULL, posts_to text, mendable boolean NOT NULL
);
CREATE INDEX ON {0} (status, created_at, uid)
"""


class Database:
    """Holds the rows of the jobs on PostgreSQL. Its `fill`, `mend` and `scan` are those of `Account`."""

    def __init__(self, server: PostgresServer) -> None:
        self._server, self.url = server, server.url

    def create_tables(self, names: list[str]) -> None:
        self._run(_SHARED_TABLES)
        for name in names:
            self._run(sql.SQL(_JOB_TABLE).format(sql.Identifier(name)))

    def fill(self, table: str, rows: list[Item]) -> None:
        """Puts the rows in, in place of any with the same uid."""
        name = sql.Identifier(table)
        self._run(sql.SQL("DELETE FROM {} WHERE uid = ANY(%s)").format(name), [row["uid"] for row in rows])
        insert = sql.SQL("INSERT INTO {0} SELECT * FROM json_populate_recordset(NULL::{0}, %s)")
        self._run(insert.format(name), Json(rows))

    def mend(self, table: str, uid: str) -> None:
        update = sql.SQL("UPDATE {} SET email = %s, card = %s WHERE uid = %s")
        self._run(update.format(sql.Identifier(table)), address(uid), GOOD_CARD, uid)

    def scan(self, table: str) -> list[Item]:
        return self._run(sql.SQL("SELECT * FROM {}").format(sql.Identifier(table)))

    def restart(self) -> None:
        """Stops the server as a crash would, and returns once it has recovered."""
        self._server.stop()
        self._server.start()

    def _run(self, statement: Any, *values: object) -> list[Item]:
        # A connection of its own each time, since a restart would break one that was kept.
        with psycopg.connect(self.url, row_factory=dict_row) as connection:
            cursor = connection.execute(statement, values or None)
            return cursor.fetchall() if cursor.description else []
