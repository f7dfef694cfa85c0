"""Reading one of the app's databases, and writing to it exactly once.

A write inserts its markers first, in its own transaction. If one is there already, the write was made before. After a
COMMIT whose answer is lost, the markers are inserted again: that waits for a commit in flight, which a SELECT would
miss. If the database cannot be reached to ask, the turn fails, and the row's replay asks.

| call | round trips |
|---|---|
| `read(fn, trusted=True)` | one for each statement |
| `read(fn)`, and `write` | two more |
| `finds_row`, and `write` with a `shortcut` that changes a row | one in all |
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple, TypeVar

import psycopg
from msgspec import Struct
from psycopg import sql
from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, Delete, Executable, Insert, Update
from sqlalchemy.exc import PendingRollbackError, StatementError

from eachturn._databases.errors import (
    CANCELLED,
    READ_ONLY,
    DatabaseUnavailable,
    ErrorKind,
    kind_of,
    row_error,
    sqlstate,
    turn_error,
    waited_for_a_row,
)
from eachturn._databases.lease import ANSWER_TIMEOUT, Lease, transaction_ended
from eachturn._databases.markers import TABLE, Marker, Markers, markers_ddl, row_hash
from eachturn._databases.pipeline import Command, send_together
from eachturn._databases.pool import SENDER, Pool
from eachturn._engine.scope import CURRENT, RowScope
from eachturn._model.app import declared
from eachturn._model.entries import new_id
from eachturn._store.aws_errors import pause
from eachturn._store.runtime import Runtime
from eachturn.errors import EachturnError, FailTurn, SetupError

T = TypeVar("T")

# Seconds: the time of a call outside a turn, and the least that any try gets.
_OUTSIDE_A_TURN = 10
_LEAST_TIME = 1
# How many new connections one call may try after it has lost one.
_RECONNECTS = 2
_ABORTED = "25P02"
_NO_TABLE = ("42P01", "3F000")
# A table on which a session holds, or waits for, a lock that keeps every writer out.
_LOCKED_TABLE = """
SELECT relname::text FROM pg_locks JOIN pg_class ON pg_class.oid = relation
WHERE database = (SELECT oid FROM pg_database WHERE datname = current_database())
    AND mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
    AND relkind IN ('r', 'p', 'v', 'm') AND relpersistence <> 't'
ORDER BY relname LIMIT 1
"""


class Shortcut(NamedTuple):
    """One statement, with no RETURNING, that does all of a write's work if it changes a row.

    Use one statement object again with new parameters, and it is compiled only once.
    """

    statement: Insert | Update | Delete
    parameters: Mapping[str, Any]


class Written(Struct, frozen=True):
    """`made` is False if the write had been made before. `found` then has the markers that were there."""

    made: bool
    # What is stored with the first marker or, if the write was made before, with the first that was found.
    result: str | None
    found: tuple[Marker, ...] = ()


def database(runtime: Runtime, name: str) -> Database:
    """Returns the one `Database` of that name in a warm function."""
    declared(runtime.app.databases, name, "database", "databases")
    return runtime.once(("database", name), lambda: Database(runtime, name))


class _Call:
    """One call of a `Database`, through all its tries."""

    def __init__(self, *, is_read: bool = False) -> None:
        self.scope: RowScope | None = CURRENT.get(None)
        self.is_read = is_read
        scope = self.scope
        self.until = time.monotonic() + (scope.deadline - scope.control.clock() if scope else _OUTSIDE_A_TURN)
        # A COMMIT has been sent, and nothing has yet shown whether it took effect.
        self.is_in_doubt = False

    @property
    def seconds_left(self) -> float:
        return max(self.until - time.monotonic(), _LEAST_TIME)

    @property
    def statement_timeout(self) -> str:
        return f"SET LOCAL statement_timeout = {(self.seconds_left + _LEAST_TIME) * 1000:.0f}"

    def begin(self, mode: str = "") -> sql.SQL:
        """BEGIN, with limits by which the server itself frees the locks of a function that is frozen or killed."""
        busy = self.seconds_left + _LEAST_TIME
        idle = min(busy, self.scope.control.row_timeout + _LEAST_TIME) if self.scope else busy
        return sql.SQL(
            f"BEGIN {mode}; {self.statement_timeout}; "
            f"SET LOCAL idle_in_transaction_session_timeout = {idle * 1000:.0f}; "
        )

    def run(self, lease: Lease, fn: Callable[[Connection], T]) -> T:
        """Calls a function inside the open transaction, and raises unless the transaction can still commit."""
        driver = lease.driver
        # A Session that finds a transaction here joins it, and leaves the commit to its owner.
        if not lease.connection.in_transaction():
            lease.connection.begin()
        driver.is_lent = True
        try:
            with self.scope.unshielded() if self.scope else nullcontext():
                result = fn(lease.connection)
        except Exception as error:
            if (caught := driver.last_error) is None:
                raise
            # The function may put its own error in place of a row's, but not of an outage or a deadlock.
            only_follows = isinstance(error, PendingRollbackError) or sqlstate(error) == _ABORTED
            if kind_of(caught) is ErrorKind.ROW and not only_follows:
                raise
            raise caught.with_traceback(error.__traceback__) from None
        finally:
            driver.is_lent = False
        if driver.status != TransactionStatus.INTRANS:
            raise driver.last_error or transaction_ended()
        return result

    def owner(self) -> dict[str, str | None]:
        """The columns by which `forget` finds a stored result."""
        if self.scope is None:
            return {}
        info, uid = self.scope.turn.info, self.scope.logged_uid
        return {"job": info.job, "org": info.org, "row_hash": row_hash(uid) if uid else None}


class Database:
    """Each call may run its function more than once, and has the time that its row has left.

    A constraint or a bad value raises `ConditionFailed` or `InvalidValue`. Any other error of the database ends the
    turn or, outside a turn, raises an `EachturnError`.
    """

    def __init__(self, runtime: Runtime, name: str) -> None:
        declaration = runtime.app.databases[name]
        self.name = name
        self.markers = Markers(declaration.markers_schema, runtime.settings.stack)
        self._runtime = runtime
        self._pool = Pool(runtime, name, declaration)
        # A shortcut cannot create the table of markers, so the first write does not take one.
        self._has_seen_markers = False
        self.dialect = self._pool.engine.dialect

    def read(self, fn: Callable[[Connection], T], *, trusted: bool = False) -> T:
        """Runs `fn` in a read-only transaction. With `trusted`, for eachturn's own SELECTs, there is no transaction."""
        call = _Call(is_read=not trusted)

        def attempt(lease: Lease) -> T:
            if trusted:
                return fn(lease.connection)
            lease.driver.execute(call.begin("READ ONLY"))
            return call.run(lease, fn)

        return self._keep_trying(call, "read", attempt)

    def finds_row(self, query: Executable, params: Mapping[str, Any], rewrite: Callable[[str], str] = str) -> bool:
        """Whether a query gives any row, in a read-only transaction. `rewrite` may change its compiled text."""
        call = _Call(is_read=True)

        def attempt(lease: Lease) -> bool:
            found = False

            def send(text: str, values: Mapping[str, Any]) -> None:
                nonlocal found
                begin: list[Command] = [("BEGIN READ ONLY", {}), (call.statement_timeout, {})]
                *_, rows, _ = send_together(lease.driver, [*begin, (rewrite(text), values), ("ROLLBACK", {})])
                found = rows.ntuples > 0

            lease.connection.execute(query, params, execution_options={SENDER: send})
            return found

        return self._keep_trying(call, "read", attempt)

    def rehearse(self, fn: Callable[[Connection], T]) -> T:
        """Runs `fn` in a transaction that is rolled back, for a dry try."""
        call = _Call()

        def attempt(lease: Lease) -> T:
            lease.driver.execute(call.begin())
            result = call.run(lease, fn)
            lease.driver.execute("SET CONSTRAINTS ALL IMMEDIATE")
            return result

        return self._keep_trying(call, "write", attempt)

    def write(
        self,
        markers: Sequence[Marker],
        fn: Callable[[Connection], str | None],
        shortcut: Shortcut | None = None,
        *,
        savepoint: str | None = None,
    ) -> Written:
        """Commits the markers with what `fn` writes, unless one of them is there already. `fn` raises to roll back.

        Text that `fn` returns is stored as the first marker's result. A `shortcut` is tried first, if there is just
        one marker. If it changes no row or is refused, it has left nothing behind, and `fn` finds out why.
        `savepoint` is a SAVEPOINT statement with which `fn` may begin. It is sent with the markers, to save a trip.
        """
        call, claim = _Call(), new_id()

        def attempt(lease: Lease) -> Written:
            may_take_shortcut = len(markers) == 1 and self._has_seen_markers and not call.is_in_doubt
            if shortcut and may_take_shortcut and self._took_shortcut(call, lease, markers[0], claim, shortcut):
                return Written(True, markers[0].result)
            found = self._insert_markers(call, lease, markers, claim, savepoint)
            call.is_in_doubt = False
            if found:
                is_own = found[0].claim == claim
                return Written(is_own, found[0].result, () if is_own else found)
            lease.driver.needless = savepoint
            returned = call.run(lease, fn)
            results = [markers[0].result if returned is None else returned, *(one.result for one in markers[1:])]
            stores = [
                self.markers.store(marker.key, result, call.owner())
                for marker, result in zip(markers, results, strict=True)
                if result is not None
            ]
            self._commit(call, lambda: lease.driver.commit_after(stores))
            return Written(True, results[0])

        return self._keep_trying(call, "write", attempt)

    def read_markers(self, keys: Sequence[str]) -> dict[str, Marker]:
        """Returns those of the markers that have committed. Only `write` can tell of one whose commit is in flight."""
        statement = self.markers.select(keys, int(self._runtime.clock()))
        rows = self.on_markers(lambda connection: connection.execute(statement).all())
        return {row.key: Marker(*row) for row in rows or ()}

    def prune(self, limit: int) -> int:
        """Deletes up to `limit` of the stack's expired markers, and returns how many."""
        statement = self.markers.prune(int(self._runtime.clock()), limit)
        return self.on_markers(lambda connection: connection.execute(statement).rowcount) or 0

    def on_markers(self, fn: Callable[[Connection], T]) -> T | None:
        """Runs statements on the markers that are safe to repeat, in autocommit. Returns None if there is no table."""

        def attempt(lease: Lease) -> T | None:
            try:
                return fn(lease.connection)
            except StatementError as error:
                if sqlstate(error) not in _NO_TABLE:
                    raise
                return None

        return self._keep_trying(_Call(), "read", attempt)

    def close(self) -> None:
        self._pool.close()

    def _took_shortcut(self, call: _Call, lease: Lease, marker: Marker, claim: str, shortcut: Shortcut) -> bool:
        statement = self.markers.with_marker(shortcut.statement)
        owner = {} if marker.result is None else call.owner()
        parameters = {**shortcut.parameters, **self.markers.parameters(marker, claim, owner)}
        try:
            self._commit(call, lambda: lease.connection.execute(statement, parameters).close())
        except StatementError as error:
            if kind_of(error) is not ErrorKind.ROW and sqlstate(error) not in _NO_TABLE:
                raise
            return False
        return True

    def _commit(self, call: _Call, send: Callable[[], object]) -> None:
        if call.scope:
            # A row that has been given up, or whose turn has lost its lease, must not commit.
            call.scope.check()
        try:
            self._runtime.transport.call_database(self.name, "commit", send)
        except Exception as error:
            call.is_in_doubt = kind_of(error) is ErrorKind.CONNECTION and sqlstate(error) != READ_ONLY
            raise

    def _insert_markers(
        self, call: _Call, lease: Lease, markers: Sequence[Marker], claim: str, savepoint: str | None
    ) -> tuple[Marker, ...]:
        """Begins the transaction. Returns the markers that were there already, in the order given."""
        now, driver = int(self._runtime.clock()), lease.driver
        statements = call.begin() + self.markers.insert(markers, claim, now) + sql.SQL(f"; {savepoint or ''}")
        try:
            cursor = driver.execute(statements)
        except (psycopg.errors.UndefinedTable, psycopg.errors.InvalidSchemaName):
            driver.rollback()
            self._create_markers_table(lease)
            cursor = driver.execute(statements)
        self._has_seen_markers = True
        # Only the insert gives rows.
        while cursor.description is None and cursor.nextset():
            pass
        inserted = {key for (key,) in cursor}
        if not (others := [marker.key for marker in markers if marker.key not in inserted]):
            return ()
        # The insert has locked these, so neither the sweep nor another write can change them before they are read.
        found = {row.key: Marker(*row) for row in lease.connection.execute(self.markers.select(others, now))}
        return tuple(found[key] for key in others)

    def _create_markers_table(self, lease: Lease) -> None:
        errors = psycopg.errors
        try:
            # IF NOT EXISTS does not see a table that another lane is making. This waits for that lane, and then fails.
            with suppress(errors.UniqueViolation, errors.DuplicateTable, errors.DuplicateObject):
                lease.driver.execute(markers_ddl(self.markers.schema).encode())
        except (errors.InsufficientPrivilege, errors.InvalidSchemaName):
            raise SetupError(
                f"The database {self.name!r} has no table {self.markers.schema}.{TABLE}, and the function's role "
                "cannot create it. Run the SQL that `eachturn markers-sql` prints, as a migration.",
                code="DATABASE_SETUP",
            ) from None

    def _keep_trying(self, call: _Call, action: str, attempt: Callable[[Lease], T]) -> T:
        """Makes tries until one succeeds, or until the failure is known to be the row's or the turn's."""
        scope, conflicts, reconnects = call.scope, 0, 0
        # Outside a turn, each call checks its connection.
        turn = (scope.turn.info.run_uid, scope.turn.info.seq, scope.control.started) if scope else object()

        def leased() -> T:
            with self._pool.lease(turn, time.monotonic() + call.seconds_left) as lease:
                return attempt(lease)

        # A time limit's signal is let into the job's function alone. The lease keeps the time limit for the rest.
        with scope.shielded() if scope else nullcontext():
            while True:
                try:
                    return self._runtime.transport.call_database(self.name, action, leased)
                except Exception as raised:
                    if kind_of(raised) is None and not isinstance(raised, DatabaseUnavailable | SetupError):
                        raise
                    error = raised
                kind, is_late = kind_of(error), time.monotonic() >= call.until
                if kind is ErrorKind.CONFLICT and not is_late:
                    pause(conflicts := min(conflicts + 1, 10))
                    continue
                if kind is ErrorKind.CONNECTION and not (call.is_read and sqlstate(error) == READ_ONLY):
                    # The others are as likely to be dead, or to lead to what is now a reader.
                    self._pool.close()
                    if (reconnects := reconnects + 1) <= _RECONNECTS and (call.is_in_doubt or not is_late):
                        continue
                # Raised outside the `except`, so that the error which quotes the row is not its context.
                raise self._failure(call, error, is_late=is_late).with_traceback(error.__traceback__)

    def _failure(self, call: _Call, error: Exception, *, is_late: bool) -> BaseException:
        """Returns what to raise for an error that will not be tried again, and ends the turn unless it is the row's."""
        scope, kind, state = call.scope, kind_of(error), sqlstate(error)
        if scope and not call.is_in_doubt and is_late and (kind is ErrorKind.CONFLICT or state in (CANCELLED, "25P03")):
            if (obstacle := self._obstacle(scope, error)) is None:
                return scope.expire()
            error = obstacle
        if kind is ErrorKind.ROW and not call.is_in_doubt:
            return row_error(self.name, error)
        failure = error if isinstance(error, EachturnError) else turn_error(self.name, error)
        if call.is_read and state == READ_ONLY:
            failure = SetupError(f"A read of the database {self.name!r} tries to write or lock. Use sdk.write_sql.")
        if scope is None:
            return failure
        # Rows in flight are not let finish: they could charge a customer, and then could not record it.
        scope.control.is_closed = True
        return scope.end_turn(FailTurn(str(failure), code=failure.code))

    def _obstacle(self, scope: RowScope, timed_out: Exception) -> Exception | None:
        """Says why a statement that ran out of time must fail the turn, or returns None if its row may fail instead.

        Under a table's lock the next row would only wait as well. So it may under a backfill, which locks many rows
        and looks like the lock of one. That is risked only if this row has made no call.
        """
        acts = scope.history.acts() if scope.has_history else ()
        if waited_for_a_row(timed_out) and any(act.is_call and act.may_be_made for act in acts):
            return DatabaseUnavailable(
                f"A row has made a call and cannot record it, since another transaction keeps a row of the database "
                f"{self.name!r} locked. If this lasts, find that transaction in pg_stat_activity."
            )
        try:
            with self._pool.lease(object(), time.monotonic() + ANSWER_TIMEOUT) as lease:
                locked = lease.connection.exec_driver_sql(_LOCKED_TABLE).scalar()
        except (psycopg.Error, StatementError, DatabaseUnavailable, SetupError) as error:
            return error
        if locked is None:
            return None
        return DatabaseUnavailable(
            f"A statement ran out of time while another session had locked the table {locked!r} of the database "
            f"{self.name!r}, as a migration does. If this lasts, find that session in pg_locks."
        )
