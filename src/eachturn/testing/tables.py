"""Filling and reading the stack's tables, without going through the function."""

import os
import time
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from eachturn._model.app import App, Row, Table
from eachturn._model.encoding import codec
from eachturn._model.jobs import declaration_of, followers_setting
from eachturn.testing.account import KeyShape
from eachturn.testing.deployment import Deployment
from eachturn.testing.invocation import Record, as_record, iso

if TYPE_CHECKING:
    from eachturn.testing.database_rows import DatabaseRows, SqlTable

AT_REST = frozenset({"paused", "stopped", "cancelled", "completed", "partial", "skipped"})


class Tables(Deployment):
    """The part of `Stack` that holds rows, runs and the log."""

    _filled = 0
    _first_created: float | None = None

    def _add_module(self, name: str, **attributes: object) -> None:
        """Keeps EACHTURN_FOLLOWERS as `eachturn sync` would write it, for the jobs that a test defines."""
        super()._add_module(name, **attributes)
        if "app" in attributes:
            os.environ.pop("EACHTURN_FOLLOWERS", None)
        elif "handler" in attributes:
            job, pairs = name.rpartition(".")[2], os.environ.get("EACHTURN_FOLLOWERS", "").split(",")
            own = followers_setting({job: declaration_of(attributes["handler"])})
            others = [pair for pair in pairs if pair.partition(">")[2].strip() != job]
            os.environ["EACHTURN_FOLLOWERS"] = ",".join(filter(None, [*others, own]))

    def create_table(
        self,
        table: str,
        key: KeyShape | None = None,
        *,
        indexes: Mapping[str, KeyShape] | None = None,
        projection: str = "ALL",
    ) -> None:
        """Make a table that the App names and the template does not hold.

        A key is its columns and their types, partition key first: `{"customer": "S", "number": "N"}`. The default is
        `{"uid": "S"}`. `projection` is "ALL" or "KEYS_ONLY", for every index.
        """
        if database := self._declared(table).database:
            raise ValueError(
                f"The table {table!r} is in PostgreSQL. Make it with stack.create_schema({database!r}, ...)."
            )
        self._account.create_table(self.table_name(table), key or {"uid": "S"}, indexes or {}, projection)

    def table_name(self, table: str) -> str:
        """The real name of a table of the App, or of a logical id such as "RunsTable"."""
        if table in self._template.tables():
            return self._template.name(table)
        return self._setting(self._declared(table).name, table)

    def fill(self, table: str, rows: Iterable[Mapping[str, Any]]) -> list[Record]:
        """Put rows in, and return them as stored.

        Each gets the table's fixed values and, where it lacks them, a `uid` and a creation time that rise in the
        order given. In PostgreSQL the same goes for a key of one column that has no default, and sequences move past
        the values that rows are given. "main.ledger" names any table of the database "main", declared or not.
        """
        declared = self._declared(table)
        if declared.database:
            with self._database(declared.database).rows() as held:
                shape = self._sql_table(held, table)
                return [as_record(self._put(held, shape, declared, row, replace=True)) for row in rows]
        return self._fill_dynamodb(table, declared, rows)

    def _next_filled(self) -> tuple[int, float]:
        """Returns the number and the creation time of the next row to be filled."""
        self._filled += 1
        # A day back, so that rows which a job creates come after these.
        self._first_created = self._first_created or int(time.time()) - 86_400
        return self._filled, self._first_created + self._filled / 1000

    def _sql_table(self, held: "DatabaseRows", table: str) -> "SqlTable":
        if shape := held.named(self.table_name(table)):
            return shape
        database = self._declared(table).database
        raise LookupError(
            f"The database {database!r} has no table {self.table_name(table)!r}. Put its CREATE TABLE in "
            f"schema/{database}.sql beside the template, or set `schema = Base.metadata` in schema/{database}.py."
        )

    def _put(
        self, held: "DatabaseRows", shape: "SqlTable", declared: Table, row: Mapping[str, Any], *, replace: bool
    ) -> Row:
        made_up = held.made_up(shape, declared.created, *self._next_filled())
        return held.put(shape, {**made_up, **declared.fixed, **row}, replace=replace)

    def _fill_dynamodb(self, table: str, declared: Table, rows: Iterable[Mapping[str, Any]]) -> list[Record]:
        name = self.table_name(table)
        if (shape := self._account.shape(name)) is None:
            raise LookupError(
                f"The template does not make the table {table!r} ({name}). "
                f'Make it first, with its primary key: `stack.create_table("{table}", {{"uid": "S"}})`.'
            )
        kinds = shape.kinds
        items = []
        for row in rows:
            number, created = self._next_filled()
            given: dict[str, Any] = {}
            if "uid" in kinds:
                given["uid"] = number if kinds["uid"] == "N" else f"row-{number:06d}"
            if declared.created:
                given[declared.created] = round(created * 1000) if kinds.get(declared.created) == "N" else iso(created)
            items.append(codec.to_item({**given, **declared.fixed, **row}))
        for start in range(0, len(items), 25):
            puts = [{"PutRequest": {"Item": item}} for item in items[start : start + 25]]
            self._account.dynamodb("BatchWriteItem", RequestItems={name: puts})
        return [as_record(codec.from_item(item)) for item in items]

    def rows(self, table: str) -> list[Record]:
        """Every row that has the table's fixed values, in creation order if the table has one."""
        declared = self._declared(table)
        if declared.database:
            with self._database(declared.database).rows() as held:
                found = held.read(self._sql_table(held, table), declared.fixed, declared.created)
            return [as_record(row) for row in found]
        rows = [row for row in self._scan(table) if declared.fixed.items() <= row.items()]
        if created := declared.created:
            rows.sort(key=lambda row: (row.get(created) is None, row.get(created)))
        return rows

    def sql(self, database: str, statement: object, parameters: object = None) -> list[Record]:
        """Run SQL text with `:name` parameters, or a SQLAlchemy statement, commit it, and return any rows."""
        return [Record(row) for row in self._database(database).execute(statement, parameters)]

    def runs(self, job: str | None = None) -> list[Record]:
        """The records in RunsTable of one job or of all, oldest first. Plans are left out."""
        of_job = {"FilterExpression": "job = :job", "ExpressionAttributeValues": {":job": {"S": job}}}
        found = self._scan("RunsTable", **({} if job is None else of_job))
        return sorted((run for run in found if job or run.get("trigger") != "plan"), key=lambda run: run.run)

    def _busy_runs(self) -> list[Record]:
        """Returns the runs that can go on by themselves, or that still owe an event or a notice that SES may take."""
        statuses = {f":{status}": {"S": status} for status in sorted(AT_REST)}
        found = self._scan(
            "RunsTable",
            FilterExpression=f"NOT #status IN ({', '.join(statuses)}) OR attribute_exists(notices[0]) "
            "OR doubted_at > :never OR announce_at > :never",
            ExpressionAttributeNames={"#status": "status"},
            ExpressionAttributeValues=statuses | {":never": {"S": "0"}},
        )
        owed = (run.get("announce_at") or (run.get("notices") and not run.get("notice_error")) for run in found)
        return [run for run, is_owed in zip(found, owed, strict=True) if is_owed or self._can_go_on(run)]

    def _can_go_on(self, run: Record) -> bool:
        """False for a run that is at rest, or queued behind a paused one. Both need an operator."""
        if run.status in AT_REST or not run.get("behind"):
            return run.status not in AT_REST
        ahead = self.run(run.job, run.behind)
        # A run for all organisations that is itself waiting does not hold up one organisation's run.
        if ahead.status == "waiting" and ahead.get("behind") and (ahead.get("scope") or not run.get("scope")):
            ahead = self.run(run.job, ahead.behind)
        return bool(ahead.status != "paused")

    def run(self, job: str, run: str | None = None) -> Record:
        """One record in RunsTable: the job's newest that is no lane, unless `run` names another."""
        runs = self.runs(job)
        found = [record for record in runs if run in (record.run, record.get("run_uid"))]
        if run is None:
            found = [record for record in runs if record.get("lane") is None]
        if not found:
            wanted = f"no run {run!r}" if run else "no run"
            raise LookupError(f"Job {job!r} has {wanted}. Its runs are: {[record.run for record in runs]}.")
        return found[-1]

    def log(self) -> list[Record]:
        """Every item in LogTable, except those that only `find` reads: references, and attempts that were replaced.

        After a kill, it has the last entries only once the run has been taken over, as by `settle()`.
        """
        return [item for item in self._scan("LogTable") if not item.pk.startswith(("find#", "attempt#"))]

    def _declared(self, table: str) -> Table:
        return declared_in(self._app, table)

    def _scan(self, table: str, **options: Any) -> list[Record]:
        return [as_record(codec.from_item(item)) for item in self._account.scan(self.table_name(table), **options)]


def declared_in(app: App, table: str) -> Table:
    """Returns one of the App's tables, or for "main.ledger" the table ledger of the database "main"."""
    database, _, name = table.partition(".")
    if table in app.tables:
        return app.tables[table]
    if database in app.databases and name:
        return Table(name, database=database)
    remedies = [f"Choose from: {', '.join(app.tables)}."] if app.tables else ["Add it to the App's `tables`."]
    if app.databases:
        example = f"{next(iter(app.databases))}.{name or table}"
        remedies.append(f"For any other table in PostgreSQL, put its database's name first, as in {example!r}.")
    raise LookupError(f"The App has no table {table!r}. {' '.join(remedies)}")
