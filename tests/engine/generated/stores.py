"""The set-up of a job's tables in each kind of store, and how another program changes a row there."""

import re
from collections.abc import Iterator

from boto3.dynamodb.types import TypeSerializer

from eachturn import Postgres, Table
from eachturn.testing import Stack

from .faults import THROTTLED
from .jobs import OUTSIDE, TWIN, Job, Row

PLAIN_TABLES = ("members", "accounts", "totals", "settings", "beats")


class InDynamoDB:
    busy = THROTTLED

    def __init__(self, stack: Stack, job: Job) -> None:
        self._stack, self._job = stack, job

    @staticmethod
    def declared(job: Job) -> dict:
        """The arguments of `App` that name the tables."""
        tables = {
            "orders": Table("orders", created="created_at", indexes=["by-status"] if job.indexed else []),
            "notes": Table("notes", created="created_at"),
        }
        return {"tables": tables | {name: Table(name) for name in PLAIN_TABLES}}

    def create(self) -> None:
        self._stack.create_table("orders", indexes={"by-status": {"status": "S", "created_at": "S"}})
        self._stack.create_table("notes", {"owner": "S", "uid": "S"})
        for table in PLAIN_TABLES:
            self._stack.create_table(table)
        for table, rows in self._job.tables.items():
            self._stack.fill(table, rows)

    def rows(self, table: str) -> list[Row]:
        return [dict(row) for row in self._stack.rows(table)]

    def change(self, table: str, uid: str, values: Row) -> None:
        """Changes these columns alone, since the job may be changing others. It does nothing to a missing row."""
        dynamodb, target = self._stack.client("dynamodb"), {"TableName": table, "Key": {"uid": {"S": uid}}}
        if "Item" in dynamodb.get_item(**target):
            changes = {column: {"Value": TypeSerializer().serialize(value)} for column, value in values.items()}
            dynamodb.update_item(**target, AttributeUpdates=changes)

    def delete(self, table: str, uid: str) -> None:
        self._stack.client("dynamodb").delete_item(TableName=table, Key={"uid": {"S": uid}})


_COMMON = "status text, level bigint, visits bigint, ref text"
_PERSON = "email text, card text, blocked boolean, bug boolean, weight bigint, phones text[], tags jsonb"
_COLUMNS = {
    "orders": f"uid text PRIMARY KEY, {_PERSON}, created_at timestamptz NOT NULL, seen_1 text, seen_2 text",
    "members": f"uid text PRIMARY KEY, {_PERSON}",
    "notes": "owner text, uid text DEFAULT gen_random_uuid(), PRIMARY KEY (owner, uid), "
    "created_at timestamptz NOT NULL, mark text, said jsonb",
    "accounts": "uid text PRIMARY KEY",
    "totals": "uid text PRIMARY KEY, total bigint, balance bigint",
    "settings": "uid text PRIMARY KEY",
    "beats": "uid text PRIMARY KEY, beats bigint",
}
_MEMBERS = ("home", "work", TWIN, 0, 8, 16, "red", "blue")


class InPostgres:
    """A column that holds NULL stands for one that the row does not have."""

    busy = ("40001", 400, "Could not serialize access.")

    def __init__(self, stack: Stack, job: Job) -> None:
        self._stack, self._job = stack, job

    @staticmethod
    def declared(job: Job) -> dict:
        tables = {name: Table(name, database="main", created="created_at") for name in ("orders", "notes")}
        tables |= {name: Table(name, database="main") for name in PLAIN_TABLES}
        return {"databases": {"main": Postgres(secret_id="shop/db")}, "tables": tables}

    def create(self) -> None:
        statements = []
        for table, columns in _COLUMNS.items():
            marks = "".join(f', "{mark}" bigint' for mark in sorted(set(self._marks_added_to(table))))
            statements.append(f"CREATE TABLE {table} ({columns}, {_COMMON}{marks})")
        statements += ["CREATE INDEX ON orders (status, created_at, uid)"] * self._job.indexed
        self._stack.create_schema("main", ";".join(statements))
        for table, rows in self._job.tables.items():
            self._stack.fill(table, [row | {"tags": sorted(row["tags"])} if "tags" in row else row for row in rows])

    def rows(self, table: str) -> list[Row]:
        return [{name: value for name, value in row.items() if value is not None} for row in self._stack.rows(table)]

    def change(self, table: str, uid: str, values: Row) -> None:
        changes = ", ".join(f"{column} = :{column}" for column in values)
        self._stack.sql("main", f"UPDATE {table} SET {changes} WHERE uid = :uid", values | {"uid": uid})

    def delete(self, table: str, uid: str) -> None:
        self._stack.sql("main", f"DELETE FROM {table} WHERE uid = :uid", {"uid": uid})

    def _marks_added_to(self, table: str) -> Iterator[str]:
        """Yields the mark of each `Add` that may come to the table, since it counts itself in a column of that name."""
        job = self._job
        uids = [row["uid"] for row in (*job.orders, *job.members, *job.items)]
        positions = ("@0", "@1") if "{position}" in job.source else ("",)
        step, depth = OUTSIDE, 0
        for line in job.source.splitlines():
            indent = len(line) - len(line.lstrip())
            if loop := re.search(r"def (loop_\d)", line):
                step, depth = loop[1], indent
            elif indent <= depth:
                step = OUTSIDE
            mark = re.search(r'"\{at\}/(\d+)(/\{member\})?"', line)
            if mark and "Add(" in line and re.search(rf'sdk\.update(_where)?\("{table}"', line):
                ends = [f"{mark[1]}/{member}" for member in _MEMBERS] if mark[2] else [mark[1]]
                rows = [OUTSIDE] if step == OUTSIDE else uids
                yield from (f"{step}{position}/{uid}/{end}" for position in positions for uid in rows for end in ends)


STORES = {"dynamodb": InDynamoDB, "postgres": InPostgres}
