"""The connections to one database, which a warm function keeps, and the time limit on each use of one.

A connection is in autocommit, prepares nothing and has no session settings, so PgBouncer's transaction mode and RDS
Proxy can share it. A thread holds one only for the length of a call, so the pool grows to the number of threads that
are in the database at once.

The time limit is kept on this side, by a thread. `statement_timeout` would need a transaction around each statement,
which triples its round trips, and does not help when the server is what has stopped answering.
"""

from __future__ import annotations

import os
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psycopg
from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, create_engine, event
from sqlalchemy.engine import ExceptionContext

from eachturn._databases.errors import connect_error
from eachturn._databases.login import Login, login_for
from eachturn._model.app import Postgres
from eachturn._model.limits import MAX_CONCURRENCY
from eachturn._store.runtime import Runtime, forget_secrets
from eachturn.errors import SetupError

# Seconds: for a new connection, for an answer to a check or a cancel request, and between looks at the time limits.
_CONNECT_TIMEOUT = 5
_ANSWER_TIMEOUT = 2
_POLL = 0.1
# A URL may replace these.
_DEFAULTS = {"application_name": "eachturn", "connect_timeout": _CONNECT_TIMEOUT, "keepalives_idle": 30}


class Driver(psycopg.Connection[Any]):
    """One of eachturn's own connections."""

    # A dry try leaves this connection writable: eachturn rolls back what the job writes through it.
    is_managed_by_eachturn = True
    # A duplicate of libpq's socket, which another thread can shut down with no risk that its number has been reused.
    duplicate_socket: socket.socket | None = None
    # The turn in which it last answered.
    checked_in: object = None
    # Whether it is lent to a function that must stay inside the open transaction.
    must_stay_in_transaction = False
    # The last error of a statement, which that function may have caught.
    last_error: BaseException | None = None

    @property
    def status(self) -> int:
        return self.pgconn.transaction_status

    def commit(self) -> None:
        if self.must_stay_in_transaction:
            raise transaction_ended()
        super().commit()

    def close(self) -> None:
        super().close()
        if self.duplicate_socket is not None:
            self.duplicate_socket.close()


def transaction_ended() -> SetupError:
    return SetupError(
        "The job's SQL commits or rolls back the transaction that eachturn opened for it. Take that out: return to "
        "commit, raise to roll back, and use begin_nested() for a part that may fail."
    )


class Lease:
    """One use of a connection, until a deadline in `time.monotonic()`."""

    def __init__(self, connection: Connection, deadline: float) -> None:
        driver = connection.connection.driver_connection
        assert isinstance(driver, Driver)
        self.connection = connection
        self.driver = driver
        self.deadline = deadline
        self.is_overdue = False
        self._is_over = False
        self._lock = threading.Lock()

    def interrupt(self) -> None:
        """Asks the server to cancel the statement. If the lease still goes on, cuts the connection."""
        cut_at = time.monotonic() + _ANSWER_TIMEOUT
        with self._lock:
            if not self._is_over:
                self.cancel()
        time.sleep(max(0, cut_at - time.monotonic()))
        with self._lock, suppress(OSError):
            # An idle connection is left to its thread, which looks at the row's time before it commits.
            if not self._is_over and self.driver.status == TransactionStatus.ACTIVE and self.driver.duplicate_socket:
                self.driver.duplicate_socket.shutdown(socket.SHUT_RDWR)

    def cancel(self) -> None:
        with suppress(psycopg.Error):
            if self.driver.status == TransactionStatus.ACTIVE:
                self.driver.cancel_safe(timeout=_ANSWER_TIMEOUT)

    def end(self) -> None:
        """Rolls back what is open. The connection goes back to the pool only if it is known to be idle."""
        self.driver.must_stay_in_transaction, self.driver.last_error = False, None
        if self.driver.status in (TransactionStatus.INTRANS, TransactionStatus.INERROR) and not self.is_overdue:
            with suppress(psycopg.Error):
                self.driver.rollback()
        with self._lock:
            self._is_over = True
        # A cancel request may arrive late, and would hit the connection's next statement.
        if (self.is_overdue or self.driver.status != TransactionStatus.IDLE) and not self.connection.closed:
            self.connection.invalidate()


class Pool:
    def __init__(self, runtime: Runtime, name: str, declaration: Postgres) -> None:
        self._runtime = runtime
        self._name = name
        self._declaration = declaration
        self.engine = create_engine(
            "postgresql+psycopg://",
            pool_size=MAX_CONCURRENCY + 1,
            max_overflow=-1,
            pool_use_lifo=True,
            hide_parameters=True,
        )
        event.listen(self.engine, "do_connect", self._connect)
        event.listen(self.engine, "do_execute", _stay_in_transaction)
        event.listen(self.engine, "do_executemany", _stay_in_transaction)
        event.listen(self.engine, "do_execute_no_params", _stay_in_transaction)
        event.listen(self.engine, "handle_error", _note_error)
        self._leases: set[Lease] = set()
        self._is_watched = False
        self._lock = threading.Lock()

    @contextmanager
    def lease(self, turn: object, deadline: float) -> Iterator[Lease]:
        """Lends a connection. Each is checked once in a turn, since a frozen function loses its idle ones."""
        with self.engine.connect() as connection:
            lease = Lease(connection, deadline)
            try:
                self._watch(lease)
                if lease.driver.checked_in not in (None, turn):
                    _check(lease)
                lease.driver.checked_in = turn
                yield lease
            finally:
                lease.end()
                with self._lock:
                    self._leases.discard(lease)

    def close(self) -> None:
        """Closes the idle connections. The pool opens new ones when it is next used."""
        self.engine.dispose()

    def _connect(self, dialect: object, record: object, arguments: object, options: dict[str, Any]) -> Driver:
        """Tries once more if the secret has changed, which is how a rotation shows."""
        refused: Login | None = None
        while (login := self._login()) != refused:
            try:
                return _open(login, options.get("context"))
            except psycopg.Error as error:
                failure = connect_error(self._name, error)
            if refused is not None or self._declaration.secret_id is None:
                break
            refused = login
            forget_secrets(self._runtime)
        raise failure

    def _login(self) -> Login:
        try:
            return login_for(self._runtime, self._name, self._declaration)
        except SetupError:
            if self._declaration.secret_id is not None:
                forget_secrets(self._runtime)
            raise

    def _watch(self, lease: Lease) -> None:
        with self._lock:
            self._leases.add(lease)
            if not self._is_watched:
                threading.Thread(target=self._interrupt_overdue, daemon=True).start()
                self._is_watched = True

    def _interrupt_overdue(self) -> None:
        """Runs for as long as any connection is lent."""
        while True:
            time.sleep(_POLL)
            with self._lock:
                if not self._leases:
                    self._is_watched = False
                    return
                now = time.monotonic()
                for lease in (lease for lease in self._leases if now > lease.deadline):
                    # It is interrupted again if it goes on to another statement.
                    lease.is_overdue, lease.deadline = True, now + 2 * _ANSWER_TIMEOUT
                    threading.Thread(target=lease.interrupt, daemon=True).start()


def _open(login: Login, adapters: Any) -> Driver:
    settings: Login = _DEFAULTS | login | {"client_encoding": "utf8"}
    driver = Driver.connect(autocommit=True, prepare_threshold=None, context=adapters, **settings)
    driver.duplicate_socket = socket.socket(fileno=os.dup(driver.fileno()))
    return driver


def _check(lease: Lease) -> None:
    """Raises a connection's error unless the server answers soon."""
    deadline, lease.deadline = lease.deadline, time.monotonic() + _ANSWER_TIMEOUT
    with suppress(psycopg.errors.QueryCanceled):
        lease.driver.execute("SELECT 1")
    if lease.is_overdue:
        raise psycopg.OperationalError("the server was too slow to answer")
    lease.deadline = deadline


def _stay_in_transaction(cursor: Any, *_: object) -> None:
    """Refuses a statement after the job has ended the transaction, since it would commit with no marker."""
    driver = cursor.connection
    if driver.must_stay_in_transaction and driver.status == TransactionStatus.IDLE:
        raise transaction_ended()


def _note_error(context: ExceptionContext) -> None:
    if context.connection is None or context.connection.closed or context.connection.invalidated:
        return
    driver, error = context.connection.connection.driver_connection, context.original_exception
    if not isinstance(driver, Driver):
        return
    if not isinstance(error, Exception):
        # A time limit's signal. SQLAlchemy closes the connection, but the server would run the statement to its end.
        with suppress(psycopg.Error):
            driver.cancel_safe(timeout=_ANSWER_TIMEOUT)
    elif isinstance(error, psycopg.Error) and not isinstance(error, psycopg.errors.InFailedSqlTransaction):
        driver.last_error = error
