"""The table of markers, and the statements on it. A marker commits with a write, and so proves that it was made.

A marker is known by its stack and its key, so apps and stages can share a database. One that has expired counts as
absent, whether or not the sweep has pruned it. `job`, `org` and `row_hash` are filled in with a result, so that
`forget` can find it. The table is stored data: later releases must work with it as it is made here.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct
from psycopg import sql
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ColumnElement,
    Delete,
    Executable,
    Insert,
    MetaData,
    Table,
    Text,
    Update,
    bindparam,
    func,
    literal_column,
    select,
)

from eachturn._databases.pipeline import Command
from eachturn._model.encoding.codec import digest

TABLE = "eachturn_markers"

_DDL = """\
CREATE TABLE IF NOT EXISTS {table} (
    stack text COLLATE "C" NOT NULL,
    key text COLLATE "C" NOT NULL,
    claim text NOT NULL,
    expires bigint NOT NULL,
    result text,
    forgotten boolean NOT NULL DEFAULT false,
    job text,
    org text,
    row_hash text,
    PRIMARY KEY (stack, key)
);
CREATE INDEX IF NOT EXISTS eachturn_markers_expires ON {table} (stack, expires);
"""
_INSERT = """\
INSERT INTO {table} AS old (stack, key, claim, expires) VALUES {rows} ON CONFLICT (stack, key) DO UPDATE
SET claim = excluded.claim, expires = excluded.expires, result = NULL, forgotten = false, job = NULL, org = NULL,
row_hash = NULL WHERE old.expires <= {now} RETURNING key"""
_STORE = """\
UPDATE {table} SET result = %(result)s, job = %(job)s, org = %(org)s, row_hash = %(row_hash)s
WHERE stack = %(stack)s AND key = %(key)s"""
_WRITTEN = ("stack", "key", "claim", "expires", "result", "job", "org", "row_hash")


class Marker(Struct, frozen=True):
    """`key` is a digest, and `expires` is in seconds since 1970. The last three are set on a marker that was read."""

    key: str
    expires: int
    result: str | None = None
    # `forget` has erased the result.
    forgotten: bool = False
    org: str | None = None
    # Differs for each call that writes, so that a call which lost its answer knows its own marker.
    claim: str = ""


def markers_ddl(schema: str) -> str:
    return sql.SQL(_DDL).format(table=sql.Identifier(schema, TABLE)).as_string()


def markers_grant(schema: str, role: str) -> str:
    grant = sql.SQL("GRANT SELECT, INSERT, UPDATE, DELETE ON {} TO {};")
    return grant.format(sql.Identifier(schema, TABLE), sql.Identifier(role)).as_string()


def row_hash(uid: str) -> str:
    """What a marker holds in place of its row's uid."""
    return digest("marker row", uid)


class Markers:
    """The statements on one stack's markers."""

    def __init__(self, schema: str, stack: str) -> None:
        self.schema = schema
        self.stack = stack
        self.table = Table(
            TABLE,
            MetaData(schema=schema),
            *(Column(name, BigInteger if name == "expires" else Text) for name in _WRITTEN),
            Column("forgotten", Boolean),
        )
        self._store = _STORE.format(table=sql.Identifier(schema, TABLE).as_string().replace("%", "%%"))
        self.with_marker = lru_cache(maxsize=256)(self._with_marker)

    def insert(self, markers: Sequence[Marker], claim: str, now: int) -> sql.Composed:
        """Inserts the markers that are absent. It waits for a transaction in flight that has inserted one of them.

        It has no parameters, so that it can share a round trip with BEGIN. It holds nothing of a row.
        """
        # Always in one order, so that two transactions cannot wait for each other.
        ordered = sorted(markers, key=lambda marker: marker.key)
        rows = (sql.SQL("({}, {}, {}, {})").format(self.stack, one.key, claim, one.expires) for one in ordered)
        return sql.SQL(_INSERT).format(table=sql.Identifier(self.schema, TABLE), rows=sql.SQL(", ").join(rows), now=now)

    def select(self, keys: Sequence[str], now: int) -> Executable:
        """Selects the fields of `Marker`, in their order."""
        c = self.table.c
        fields = select(c.key, c.expires, c.result, c.forgotten, c.org, c.claim)
        return fields.where(c.stack == self.stack, c.key.in_(keys), c.expires > now)

    def store(self, key: str, result: str, owner: dict[str, str | None]) -> Command:
        """Gives a marker its result. The result may hold a row's content, so it is bound, and never part of the SQL."""
        no_owner = dict.fromkeys(("job", "org", "row_hash"))
        return self._store, no_owner | owner | {"stack": self.stack, "key": key, "result": result}

    def prune(self, now: int, limit: int) -> Executable:
        c, due = self.table.c, self.table.alias("due")
        keys = select(due.c.key).where(due.c.stack == self.stack, due.c.expires <= now).limit(limit)
        # The expiry is tested again, because a write may renew a marker between the two.
        return self.table.delete().where(c.stack == self.stack, c.key.in_(keys), c.expires <= now)

    def count_results(self, uid: str, job: str | None, org: str | None) -> Executable:
        """Selects each job that has stored results of this row, with their number."""
        holder = self.table.c.job
        return select(holder, func.count()).where(self._is_of_row(uid), *self._results(job, org)).group_by(holder)

    def erase_results(self, uid: str, job: str, org: str | None) -> Executable:
        erasure = self.table.update().where(self._is_of_row(uid), *self._results(job, org))
        return erasure.values(result=None, row_hash=None, forgotten=True).returning(self.table.c.key)

    def mentioning(self, term: str, job: str | None, org: str | None) -> Executable:
        """Selects the job and the text of up to 1,000 results that hold the term, in any case."""
        c = self.table.c
        has_term = c.result.icontains(term, autoescape=True)
        return select(c.job, c.result).where(has_term, *self._results(job, org)).limit(1_000)

    def _is_of_row(self, uid: str) -> ColumnElement[bool]:
        return self.table.c.row_hash.in_({row_hash(uid), row_hash(uid.lower() if "@" in uid else uid)})

    def _results(self, job: str | None, org: str | None) -> list[ColumnElement[bool]]:
        """The conditions for a marker with a result. One of None tells nothing, and so is never erased."""
        c, given = self.table.c, {"job": job, "org": org}
        narrowed = (c[name] == value for name, value in given.items() if value is not None)
        return [c.stack == self.stack, c.result != "null", *narrowed]

    def _with_marker(self, write: Insert | Update | Delete) -> Executable:
        """One statement that inserts a marker and then makes the write, so that it needs no transaction around it.

        It fails, which undoes both, if the marker is already there or if the write changes no row. The second failure
        is a division by zero, since plain SQL has no other way to raise.
        """
        values = {name: bindparam(f"marker_{name}", type_=self.table.c[name].type) for name in _WRITTEN}
        marked, written = (
            select(func.count()).select_from(part.returning(literal_column("1")).cte(name)).scalar_subquery()
            for name, part in (("eachturn_marked", self.table.insert().values(values)), ("eachturn_written", write))
        )
        return select(marked.op("/")(written))

    def parameters(self, marker: Marker, claim: str, owner: dict[str, str | None]) -> dict[str, Any]:
        """The parameters that `with_marker` adds to the write's own."""
        values = {"stack": self.stack, "key": marker.key, "claim": claim, "expires": marker.expires}
        given = values | {"result": marker.result} | owner
        return {f"marker_{name}": given.get(name) for name in _WRITTEN}
