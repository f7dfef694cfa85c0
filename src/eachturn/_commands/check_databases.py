"""The `check_databases` event, which `doctor` sends: whether the function can use each database and its tables.

It only reads the catalog. Its imports are late, since an app with no database has neither SQLAlchemy nor psycopg.
"""

import shlex
from collections.abc import Iterator
from typing import Any

from eachturn._engine.deadlines import Time
from eachturn._queries.runs import recent
from eachturn._store.runtime import Runtime
from eachturn.errors import EachturnError

# A status of `doctor`'s, and its detail.
Verdict = tuple[str, str]

_PRIVILEGES = ("SELECT", "INSERT", "UPDATE", "DELETE")
_SERVER = """
SELECT current_user::text AS role, quote_ident(current_user) AS quoted_role,
    current_setting('server_version') AS version,
    pg_is_in_recovery() OR current_setting('default_transaction_read_only')::boolean AS is_read_only,
    EXISTS (SELECT FROM pg_namespace WHERE nspname = :schema AND has_schema_privilege(oid, 'CREATE')) AS may_create
"""
# `create` draws a key from its sequence before the insert, which needs a grant of its own even for an identity column.
_TABLE = """
SELECT format('%I.%I', nspname, relname) AS name, quote_ident(nspname) AS schema,
    has_schema_privilege(n.oid, 'USAGE') AS may_use_schema,
    ARRAY(SELECT one FROM unnest(ARRAY['SELECT', 'INSERT', 'UPDATE']) one WHERE has_any_column_privilege(c.oid, one))
        || ARRAY(SELECT 'DELETE' WHERE has_table_privilege(c.oid, 'DELETE')) AS privileges,
    ARRAY(SELECT seqrelid::regclass::text FROM pg_depend JOIN pg_sequence ON seqrelid = objid
        WHERE refobjid = c.oid AND deptype IN ('a', 'i') AND classid = 'pg_class'::regclass
        AND NOT has_sequence_privilege(seqrelid, 'USAGE, UPDATE')) AS closed_sequences
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE nspname = :schema AND relname = :name
"""


def check_databases(runtime: Runtime, time: Time) -> dict[str, Any]:
    verdicts: list[Verdict] = []
    for name in runtime.app.databases:
        if runtime.clock() >= time.until:
            verdicts.append(("unknown", f"There was no time left to check the database {name!r}."))
            continue
        try:
            verdicts += _LiveDatabase(runtime, name).verdicts()
        except EachturnError as error:
            verdicts.append(("problem", str(error)))
    for reader in recent(runtime, None, None, 1):
        unserved = (one for one in reader.run.warnings if one.startswith("No index serves"))
        verdicts += [("warning", f"The last run of {reader.run.job} said: {one}") for one in unserved]
    return {"checks": [{"status": status, "detail": detail} for status, detail in verdicts]}


class _LiveDatabase:
    def __init__(self, runtime: Runtime, name: str) -> None:
        from eachturn._databases.database import database

        self._runtime, self._name, self._database = runtime, name, database(runtime, name)
        self._server = self._row(_SERVER, schema=self._database.markers.schema)

    def verdicts(self) -> Iterator[Verdict]:
        server = self._server
        yield "ok", f"The function reaches {self._name!r} as {server.role}, on PostgreSQL {server.version.split()[0]}."
        if server.is_read_only:
            yield "warning", f"The database {self._name!r} is read-only. If jobs write to it, give the writer's host."
        else:
            yield self._markers()
        for name, table in self._runtime.app.tables.items():
            try:
                yield from self._table(name) if table.database == self._name else ()
            except EachturnError as error:
                yield "problem", str(error)

    def _row(self, query: str, **parameters: object) -> Any:
        from sqlalchemy import text

        return self._database.read(lambda connection: connection.execute(text(query), parameters).first())

    def _markers(self) -> Verdict:
        table, server = self._database.markers.table, self._server
        subject = f"{table.schema}.{table.name} in {self._name!r}"
        found = self._row(_TABLE, schema=table.schema, name=table.name)
        if found is None and server.may_create:
            return "ok", f"The first write will create {subject}."
        if found is None:
            command = shlex.join(["eachturn", "markers-sql", "--schema", str(table.schema), "--role", server.role])
            said = f"There is no {subject}, and {server.role} cannot create it, so no job can write."
            return "problem", f"{said} Run the SQL that this prints: {command}"
        if grants := self._grants(found, _PRIVILEGES):
            return "problem", f"{server.role} cannot use {subject}. Run: {grants}"
        return "ok", f"{server.role} can use {subject}."

    def _table(self, name: str) -> Iterator[Verdict]:
        """Only SELECT is required, since nothing declares which tables a job writes to. The rest are listed."""
        from eachturn._tables.postgres.indexes import missing_index
        from eachturn._tables.postgres.shapes import no_such_table, reflect

        table, role = self._runtime.app.tables[name], self._server.role
        if (shape := reflect(self._runtime, name, table)) is None:
            yield "problem", no_such_table(table)
            return
        lacking = [one for one in (table.created, table.org_column, *table.fixed) if one and one not in shape.columns]
        lacking += [one for one in table.indexes if one not in shape.indexes]
        if lacking:
            yield "problem", f"The table {name!r} lacks {', '.join(lacking)}, which its Table names. Correct either."
            return
        found = self._row(_TABLE, schema=shape.table.schema, name=shape.table.name)
        if grants := self._grants(found, ("SELECT",)):
            yield "problem", f"{role} cannot read the table {name!r}. Run: {grants}"
        else:
            yield "ok", f"{role} may {', '.join(found.privileges)} in the table {name!r}."
        if "INSERT" in found.privileges and found.closed_sequences:
            grant = f"GRANT USAGE ON SEQUENCE {', '.join(found.closed_sequences)} TO {self._server.quoted_role};"
            yield "warning", f"{role} cannot number new rows of the table {name!r}. Run: {grant}"
        if index := missing_index(self._runtime, name):
            yield "warning", f"No index serves a loop over the table {name!r} in creation order. Run: {index};"

    def _grants(self, found: Any, needed: tuple[str, ...]) -> str:
        """The statements that would give the role what it lacks on a table, or "" if it lacks nothing."""
        grants = [] if found.may_use_schema else [f"USAGE ON SCHEMA {found.schema}"]
        if lacking := [one for one in needed if one not in found.privileges]:
            grants.append(f"{', '.join(lacking)} ON {found.name}")
        return " ".join(f"GRANT {one} TO {self._server.quoted_role};" for one in grants)
