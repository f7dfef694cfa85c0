"""A table's columns, key and indexes, read from the catalog in one round trip and kept for one turn.

Some migrations, such as DROP NOT NULL or a new trigger, show in no row and no error. So each turn reads the shape anew.
It also does when the shape proves to be out of date: a job names a column that it lacks, a row has other columns, or a
read fails.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import sqlalchemy as sa
from msgspec import Struct
from msgspec.structs import replace
from psycopg.sql import Identifier
from sqlalchemy.exc import DataError

from eachturn._databases.database import database
from eachturn._engine.scope import RowScope, current
from eachturn._model.app import Row, Table, resolve
from eachturn._store.runtime import Runtime
from eachturn._tables.interface import Index, Shape, Target
from eachturn._tables.postgres.columns import TypedColumn
from eachturn.errors import FailTurn, InvalidValue, SetupError

_PART = r'"(?:[^"\0]|"")+"|[^".\0]+'
_NAME = re.compile(rf"(?:({_PART})\.)?({_PART})")
_KIND_OF = {
    **dict.fromkeys(("text", "varchar", "name"), "text"),
    **dict.fromkeys(("int2", "int4", "int8", "oid"), "integer"),
    **dict.fromkeys(("json", "jsonb"), "json"),
    **{name: name for name in ("citext", "numeric", "uuid", "timestamptz", "timestamp", "date", "time", "interval")},
    "bpchar": "char",
    "float4": "real",
    "float8": "float",
    "bool": "boolean",
    "bytea": "bytes",
    "inet": "inet",
    "cidr": "cidr",
    "hstore": "hstore",
    "timetz": "opaque",
}
_CATEGORIES = {"E": "enum", "R": "opaque"}
_NOT_TABLES = {"v": "a view", "m": "a materialized view", "f": "a foreign table"}

# `types` follows each column's type through its domains and its array, to the type of one value.
# The row count is the planner's own estimate: the last known rows for each page, times the pages that there are now.
# In `tgtype`, 19 stands for BEFORE UPDATE, FOR EACH ROW, and 2 for BEFORE.
# `parts` is the table with its partitions and the tables that inherit from it.
# `cascades` is each foreign key that refers to one of them. The actions `a` and `r` only refuse, and write nothing.
_CATALOG = sa.text("""
WITH RECURSIVE types AS (
    SELECT attnum, atttypid AS id, atttypmod AS modifier, false AS is_array, 0 AS depth
    FROM pg_attribute WHERE attrelid = to_regclass(:name) AND attnum > 0 AND NOT attisdropped
  UNION ALL
    SELECT attnum, CASE typtype WHEN 'd' THEN typbasetype ELSE typelem END, greatest(modifier, typtypmod),
        is_array OR typtype <> 'd', depth + 1
    FROM types JOIN pg_type ON oid = id WHERE typtype = 'd' OR typcategory = 'A'
), parts AS (
    SELECT to_regclass(:name)::oid AS id UNION SELECT inhrelid FROM pg_inherits JOIN parts ON inhparent = id
), cascades AS (
    SELECT confrelid, confkey, confdeltype NOT IN ('a', 'r') AS on_delete, confupdtype NOT IN ('a', 'r') AS on_update
    FROM pg_constraint JOIN parts ON confrelid = id
)
SELECT nspname::text AS schema, relname::text AS name, relkind::text AS kind,
    (SELECT sum(pg_relation_size(part.oid) / current_setting('block_size')::float8
            * CASE WHEN part.relpages > 0 AND part.reltuples > 0 THEN part.reltuples / part.relpages ELSE 50 END)
        FROM pg_class part
        WHERE part.oid = ANY (c.oid || ARRAY(SELECT relid::oid FROM pg_partition_tree(c.oid)))) AS size,
    EXISTS (SELECT FROM pg_trigger WHERE tgtype & 19 = 19 AND tgrelid IN (TABLE parts)) AS has_triggers,
    (SELECT bool_or(tgtype & 2 = 0) FROM pg_trigger WHERE NOT tgisinternal
        AND tgrelid IN (TABLE parts)) AS has_after_trigger,
    EXISTS (SELECT FROM cascades WHERE on_delete) AS cascades_deletes,
    ARRAY(SELECT attname::text FROM cascades JOIN pg_attribute ON attrelid = confrelid AND attnum = ANY (confkey)
        WHERE on_update) AS cascading_columns,
    ARRAY(TABLE parts) AS ids,
    has_any_column_privilege(c.oid, 'UPDATE') AS may_lock,
    (SELECT json_agg(json_build_object(
            'name', attname, 'type', format_type(atttypid, atttypmod), 'base', typname, 'category', typcategory,
            'modifier', modifier, 'is_array', is_array, 'nullable', NOT attnotnull,
            'has_default', atthasdef OR attidentity <> '', 'is_visible', pg_type_is_visible(id),
            'is_computed', attgenerated <> '',
            'default', CASE
                WHEN attidentity <> ''
                    THEN format('nextval(%L)', pg_get_serial_sequence(c.oid::regclass::text, attname))
                WHEN attgenerated = '' THEN coalesce(
                    (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef WHERE adrelid = c.oid AND adnum = attnum),
                    (SELECT pg_get_expr(typdefaultbin, 0) FROM pg_type WHERE oid = atttypid)) END,
            'labels', ARRAY(SELECT enumlabel FROM pg_enum WHERE enumtypid = id)) ORDER BY attnum)
        FROM (SELECT DISTINCT ON (attnum) * FROM types ORDER BY attnum, depth DESC) base
        JOIN pg_attribute USING (attnum) JOIN pg_type t ON t.oid = id WHERE attrelid = c.oid) AS columns,
    (SELECT json_agg(json_build_object(
            'name', i.relname, 'is_primary', indisprimary, 'predicate', pg_get_expr(indpred, indrelid),
            'is_ordered', amname = 'btree' AND indoption[0] IN (0, 3)
                AND (SELECT opcdefault FROM pg_opclass WHERE oid = indclass[0]),
            'columns', ARRAY(SELECT attname FROM generate_series(0, indnkeyatts - 1) n
                LEFT JOIN pg_attribute ON attrelid = indrelid AND attnum = indkey[n] ORDER BY n)))
        FROM pg_index JOIN pg_class i ON i.oid = indexrelid JOIN pg_am am ON am.oid = i.relam
        WHERE indrelid = c.oid AND indisvalid) AS indexes
FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace WHERE c.oid = to_regclass(:name)
""")


class ServerIndex(Struct, frozen=True):
    # None stands for an expression.
    columns: Sequence[str | None]
    # Whether it can give rows in the order of its columns.
    is_ordered: bool
    # The WHERE of a partial index.
    predicate: str | None


class ReflectedShape(Shape, frozen=True, dict=True):
    table: sa.TableClause
    columns: Mapping[str, TypedColumn]
    server_indexes: Sequence[ServerIndex]
    # What can change a column that an update does not set: a trigger, or the column's being GENERATED from others.
    has_triggers: bool
    computed: Sequence[str]
    # A trigger of any kind can write to other rows, or change a setting of the connection.
    has_any_trigger: bool
    has_after_trigger: bool
    # Whether a foreign key's action writes to other rows when a row is deleted, or when one of these columns changes.
    cascades_deletes: bool
    cascading_columns: frozenset[str]
    # The object ids of the table and its partitions.
    ids: list[int]
    # Whether the role may lock the table's rows.
    may_lock: bool

    @cached_property
    def statements(self) -> dict[Any, Any]:
        """The statements that have been built for its writes."""
        return {}

    @cached_property
    def _to_read(self) -> list[TypedColumn]:
        return [column for column in self.columns.values() if column.needs_reading]

    def row(self, found: Mapping[str, Any]) -> Row:
        """Returns what the driver read as a job's row."""
        row = dict(found)
        for column in self._to_read:
            if column.name in row:
                row[column.name] = column.read(row[column.name])
        return row


class _KnownShapes(dict[tuple[str | None, str], ReflectedShape]):
    """The shapes that a turn has read, by database and table."""


def described(name: str, table: Table, *, again: bool = False) -> ReflectedShape:
    known, which = current().turn.state(_KnownShapes), (table.database, resolve(table.name))
    if again or (shape := known.get(which)) is None:
        scope = current()
        if (shape := reflect(scope.runtime, name, table)) is None:
            raise scope.end_turn(FailTurn(no_such_table(table), code="TABLE_UNAVAILABLE"))
        known[which] = shape
    return shape


def shape_of(target: Target, *, again: bool = False) -> ReflectedShape:
    return described(target.name, target.table, again=again)


def forget_shape(scope: RowScope, target: Target) -> None:
    """Has the shape read again when it is next needed."""
    scope.turn.state(_KnownShapes).pop((target.table.database, resolve(target.table.name)), None)


def column_of(target: Target, name: str) -> TypedColumn:
    column = shape_of(target).columns.get(name) or shape_of(target, again=True).columns.get(name)
    if column is None:
        has = ", ".join(shape_of(target).columns)
        raise SetupError(f"The table {target.name!r} has no column {name!r:.80}. Name one that it has: {has:.500}.")
    return column


def fetch(target: Target, query: sa.Executable) -> list[Row]:
    """Runs a query, and returns its rows as the driver read them."""

    def run(connection: sa.Connection) -> list[Row]:
        result = connection.execute(query)
        names = [str(name) for name in result.keys()]  # noqa: SIM118
        try:
            return [dict(zip(names, row, strict=True)) for row in result.all()]
        except DataError:
            raise InvalidValue(
                f"A row of {target.subject} has a value that Python cannot hold, such as a vast interval. "
                "Leave its column out with columns=, or leave the row out with a filter."
            ) from None

    scope = current()
    try:
        return database(scope.runtime, str(target.table.database)).read(run, trusted=True)
    except BaseException:
        forget_shape(scope, target)
        raise


def as_rows(target: Target, found: Sequence[Row], *, whole: bool) -> list[Row]:
    """Converts what `fetch` gave. `whole` says that the query asked for every column."""
    shape = shape_of(target)
    if whole and found and found[0].keys() != shape.columns.keys():
        shape = shape_of(target, again=True)
    return [shape.row(row) for row in found]


def no_such_table(table: Table) -> str:
    return f"The database {table.database!r} has no table {resolve(table.name)!r}. Check its name, schema and case."


def name_parts(written: str) -> tuple[str, ...]:
    """Splits "table" or "schema.table", or returns nothing. "Invoice" needs no quotes to keep its capital."""
    parts = [part for part in found.groups() if part] if (found := _NAME.fullmatch(written)) else []
    return tuple(part[1:-1].replace('""', '"') if part.startswith('"') else part for part in parts)


def reflect(runtime: Runtime, name: str, table: Table) -> ReflectedShape | None:
    """Returns None if there is no such table."""
    physical = resolve(table.name)
    if not (parts := name_parts(physical)):
        raise SetupError(f"The table {name!r} is named {physical!r}. Write it as table or schema.table.")
    quoted = Identifier(*parts).as_string()
    server = database(runtime, str(table.database))
    found = server.read(lambda connection: connection.execute(_CATALOG, {"name": quoted}).first(), trusted=True)
    if found is None:
        return None
    keys = next((tuple(index["columns"]) for index in found.indexes or () if index["is_primary"]), None)
    if keys is None:
        what = f"is {_NOT_TABLES[found.kind]}" if found.kind in _NOT_TABLES else "has no primary key"
        raise SetupError(
            f"The table {name!r} ({physical}) {what}, so its rows cannot be told apart. "
            "Use a table that has a primary key, or loop over it with sql_rows and a key= of your own."
        )
    columns = {column["name"]: _column(column, is_key=column["name"] in keys) for column in found.columns}

    def index(name: str | None, own: Sequence[str]) -> Index:
        every, sort = tuple(dict.fromkeys([*own, *keys])), own[1] if len(own) > 1 else None
        return Index(name, every, own[0], sort, None, consistent=True, items=int(found.size), sparse=False)

    ordered = [one for one in found.indexes if one["is_ordered"] and all(one["columns"])]
    return ReflectedShape(
        primary=index(None, keys),
        indexes={one["name"]: index(one["name"], one["columns"]) for one in ordered},
        types={column.name: column.type for column in columns.values()},
        table=sa.table(
            sa.quoted_name(found.name, quote=True),
            *(sa.column(column.sql.name) for column in columns.values()),
            schema=sa.quoted_name(found.schema, quote=True),
        ),
        columns=columns,
        has_triggers=found.has_triggers,
        has_any_trigger=found.has_after_trigger is not None,
        has_after_trigger=bool(found.has_after_trigger),
        cascades_deletes=found.cascades_deletes,
        cascading_columns=frozenset(found.cascading_columns),
        ids=found.ids,
        may_lock=found.may_lock,
        computed=[column["name"] for column in found.columns if column["is_computed"]],
        server_indexes=[ServerIndex(one["columns"], one["is_ordered"], one["predicate"]) for one in found.indexes],
    )


def _column(found: Mapping[str, Any], *, is_key: bool) -> TypedColumn:
    kind = _CATEGORIES.get(found["category"]) or _KIND_OF.get(found["base"], "other")
    # A numeric's modifier, less 4, holds its scale as a signed number in the low 11 bits.
    scale = ((found["modifier"] - 4) % 2048 ^ 1024) - 1024 if kind == "numeric" and found["modifier"] > 0 else None
    shared = {part: found[part] for part in ("name", "type", "nullable", "has_default", "default", "modifier")}
    is_visible = found["is_visible"] or kind not in ("citext", "other")
    one = TypedColumn(**shared, kind=kind, scale=scale, labels=frozenset(found["labels"]), is_visible=is_visible)
    if is_key and kind == "numeric" and scale is None:
        one = replace(one, trims_zeros=True)
    return TypedColumn(**shared, kind="array", element=one) if found["is_array"] else one
