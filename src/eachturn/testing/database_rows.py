"""Putting rows into a throwaway database and reading them, and saving and restoring all that it holds."""

import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

import msgspec
import psycopg
from psycopg.sql import SQL, Composable, Identifier

from eachturn._databases import markers
from eachturn._model.app import Row
from eachturn._tables.postgres.shapes import name_parts
from eachturn.errors import InvalidValue, SetupError, suggestion
from eachturn.testing.invocation import iso

# The user's own tables, or sequences. An extension's are left out.
_RELATIONS = """
SELECT nspname, relname FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
WHERE {} AND nspname !~ '^(pg_|information_schema$)'
  AND NOT EXISTS (SELECT FROM pg_depend WHERE classid = c.tableoid AND objid = c.oid AND deptype = 'e')
ORDER BY 1, 2
"""
# A partitioned table is read as one, and saved by its partitions.
_WHOLE_TABLES = "relkind IN ('r', 'p') AND NOT relispartition"
_STORED_TABLES = "relkind = 'r'"
_SEQUENCES = "relkind = 'S'"
_COLUMNS = """
SELECT attname, coalesce(nullif(typbasetype, 0), t.oid)::regtype::text, typcategory = 'N',
  atthasdef OR attidentity <> '', attgenerated <> '' OR attidentity = 'a',
  pg_get_serial_sequence(attrelid::regclass::text, attname), array_position(indkey::int2[], attnum)
FROM pg_attribute JOIN pg_type t ON t.oid = atttypid LEFT JOIN pg_index ON indrelid = attrelid AND indisprimary
WHERE attrelid = to_regclass(%s) AND attnum > 0 AND NOT attisdropped ORDER BY attnum
"""
_JSON = msgspec.json.Encoder(decimal_format="number")

# A table's or a sequence's schema and name.
Name = tuple[str, ...]


@dataclass(frozen=True)
class SqlColumn:
    name: str
    type: str
    is_number: bool
    has_default: bool
    is_always_generated: bool
    sequence: str | None
    place_in_key: int | None


@dataclass(frozen=True)
class SqlTable:
    name: Name
    columns: Mapping[str, SqlColumn]

    @property
    def key(self) -> list[str]:
        places = {name: column.place_in_key for name, column in self.columns.items()}
        return [name for _, name in sorted((place, name) for name, place in places.items() if place is not None)]


@dataclass(frozen=True)
class Contents:
    """Each table's rows as COPY writes them, and each sequence's last value and whether that was handed out."""

    tables: Mapping[Name, bytes]
    sequences: Mapping[Name, tuple[int, bool]]


class DatabaseRows:
    """A database's rows, as one transaction sees them."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection, self._execute = connection, connection.execute

    def tables(self) -> dict[str, SqlTable]:
        """Returns every table but eachturn's own, by the name that a `Table` would give it."""
        names = [name for name in self._names(_WHOLE_TABLES) if name[1] != markers.TABLE]
        return {_written(name): table for name in names if (table := self.table(name))}

    def named(self, written: str) -> SqlTable | None:
        """Returns the table that a `Table` with this name means, or None if there is none."""
        return self.table(name) if (name := name_parts(written)) else None

    def _names(self, which: str) -> list[Name]:
        return self._execute(_RELATIONS.format(which)).fetchall()

    def table(self, name: Name) -> SqlTable | None:
        found = self._execute(_COLUMNS, [Identifier(*name).as_string()]).fetchall()
        return SqlTable(name, {column[0]: SqlColumn(*column) for column in found}) if found else None

    def read(self, table: SqlTable, fixed: Mapping[str, Any], created: str | None = None) -> list[Row]:
        """Returns the rows that have the fixed values, in the order of `created` and then of the primary key."""
        tests = (SQL("{} IS NOT DISTINCT FROM {}").format(Identifier(name), value) for name, value in fixed.items())
        where = SQL(" AND ").join([SQL("true"), *tests])
        by = [created, *table.key] if created and created in table.columns else table.key
        order = SQL(" ORDER BY {}").format(_listed(by)) if by else SQL("")
        found = self._execute(SQL("SELECT * FROM {} WHERE {}{}").format(Identifier(*table.name), where, order))
        return [dict(zip(table.columns, row, strict=True)) for row in found]

    def made_up(self, table: SqlTable, created: str | None, number: int, time: float) -> Row:
        """Returns values for what a row may leave out: a key that the server does not generate, and a creation time."""
        values: Row = {}
        for column in (table.columns[name] for name in table.key if name == "uid" or len(table.key) == 1):
            if not column.has_default:
                text = uuid.UUID(int=number) if column.type == "uuid" else f"row-{number:06d}"
                values[column.name] = number if column.is_number else text
        if created and created in table.columns and not table.columns[created].sequence:
            values[created] = round(time * 1000) if table.columns[created].is_number else iso(time)
        return values

    def put(self, table: SqlTable, row: Row, *, replace: bool) -> Row:
        """Inserts a row, and returns it as stored. With `replace`, it takes the place of a row with the same key."""
        for name in (name for name in row if name not in table.columns):
            raise InvalidValue(
                f"The table {'.'.join(table.name)!r} has no column {name!r:.60}."
                f"{suggestion(name, list(table.columns))} Use its own: {', '.join(table.columns)}."
            )
        places = SQL(", ".join(f"${n + 1}" for n in range(len(row))))
        values = SQL("({}) OVERRIDING SYSTEM VALUE VALUES ({})").format(_listed(list(row)), places)
        statement = SQL("INSERT INTO {} ").format(Identifier(*table.name)) + (values if row else SQL("DEFAULT VALUES"))
        others = [name for name, column in table.columns.items() if not column.is_always_generated]
        if replace and table.key and others:
            changes = SQL(", ").join(SQL("{0} = excluded.{0}").format(Identifier(name)) for name in others)
            statement += SQL(" ON CONFLICT ({}) DO UPDATE SET {}").format(_listed(table.key), changes)
        try:
            given = [_sent(table.columns[name], value) for name, value in row.items()]
            # A raw cursor leaves a % in a name alone.
            stored = psycopg.RawCursor(self._connection).execute(statement + SQL(" RETURNING *"), given).fetchone()
        except (psycopg.Error, TypeError) as error:
            raise InvalidValue(f"The table {'.'.join(table.name)!r} does not take this row: {error}") from None
        made = dict(zip(table.columns, stored or (), strict=False))
        for name in (name for name in row if table.columns[name].sequence and made.get(name) is not None):
            # Otherwise the sequence would later hand out the value that this row was given.
            behind = "SELECT setval(%(of)s, %(to)s) WHERE %(to)s > coalesce(pg_sequence_last_value(%(of)s), 0)"
            self._execute(behind, {"of": table.columns[name].sequence, "to": made[name]})
        return made

    def check_deferred(self) -> None:
        """Tests now the constraints that would wait for the commit, as Django's foreign keys do."""
        try:
            self._execute("SET CONSTRAINTS ALL IMMEDIATE")
        except psycopg.IntegrityError as error:
            raise InvalidValue(str(error)) from None

    def save(self) -> Contents:
        place = SQL("SELECT last_value, is_called FROM {}")
        return Contents(
            {name: self._copy_of(name) for name in self._names(_STORED_TABLES)},
            {name: self._execute(place.format(Identifier(*name))).fetchall()[0] for name in self._names(_SEQUENCES)},
        )

    def restore(self, saved: Contents, *, keep_markers: bool = False) -> None:
        """Puts back the rows and the sequences, and drops the tables that were made since. Connections stay open."""
        try:
            # Turns off triggers and foreign keys, so that each table gets exactly its rows, in any order.
            self._execute("SET LOCAL session_replication_role = replica")
        except psycopg.errors.InsufficientPrivilege:
            raise SetupError(
                "The user of the given PostgreSQL server may not put a database's rows back. Give a superuser's URL, "
                "or run: GRANT SET ON PARAMETER session_replication_role TO that user"
            ) from None
        found = self.save()
        for name, rows in found.tables.items():
            if keep_markers and name[1] == markers.TABLE:
                continue
            if name not in saved.tables:
                self._execute(SQL("DROP TABLE IF EXISTS {} CASCADE").format(Identifier(*name)))
            elif rows != saved.tables[name]:
                self._execute(SQL("DELETE FROM ONLY {}").format(Identifier(*name)))
                with self._connection.cursor().copy(SQL("COPY {} FROM STDIN").format(Identifier(*name))) as copy:
                    copy.write(saved.tables[name])
        for name, place in saved.sequences.items():
            if found.sequences.get(name, place) != place:
                # After a RESTART, a rollback undoes `setval` too.
                self._execute(SQL("ALTER SEQUENCE {} RESTART").format(Identifier(*name)))
                self._execute("SELECT setval(%s, %s, %s)", [Identifier(*name).as_string(), *place])
        self._execute("SET LOCAL session_replication_role = DEFAULT")

    def skip_sequence_values(self, count: int) -> None:
        """Uses up some values of each sequence, as a transaction that is rolled back does, and at most half of them."""
        self._execute(
            "SELECT nextval(seqrelid) FROM pg_sequence, generate_series(1, least(%s, div(abs("
            "CASE WHEN seqincrement > 0 THEN seqmax ELSE seqmin END::numeric"
            " - coalesce(pg_sequence_last_value(seqrelid), seqstart)), 2 * abs(seqincrement))))",
            [count],
        )

    def _copy_of(self, name: Name) -> bytes:
        with self._connection.cursor().copy(SQL("COPY {} TO STDOUT").format(Identifier(*name))) as copy:
            return b"".join(copy)


def _written(name: Name) -> str:
    parts = (Identifier(part).as_string() if {".", '"'} & set(part) else part for part in name)
    return ".".join(parts).removeprefix("public.")


def _listed(columns: list[str]) -> Composable:
    return SQL(", ").join(map(Identifier, columns))


def _sent(column: SqlColumn, value: Any) -> Any:
    """Turns numbers and JSON into text, which the server reads as the column's type. It does the same with dates."""
    if value is not None and column.type.startswith("json") and not column.type.endswith("[]"):
        return _JSON.encode(value).decode()
    if isinstance(value, list | tuple | set):
        return [_sent(column, member) for member in value]
    if isinstance(value, Mapping):
        return _JSON.encode(value).decode()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value) if type(value) in (int, float, Decimal) else value
