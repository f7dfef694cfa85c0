"""One of eachturn's connections, and the time limit on each use of it.

The time limit is kept on this side, by a thread. `statement_timeout` would need a transaction around each statement,
which triples its round trips, and does not help when the server is what has stopped answering. eachturn's own signals
wait while a statement runs. So a server that cancels the statement in time shows that the row was slow, and one that
does not answer shows an outage.
"""

from __future__ import annotations

import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Any, Self

import psycopg
from psycopg.pq import TransactionStatus
from sqlalchemy import Connection

from eachturn._databases.pipeline import Command, send_together
from eachturn._engine.scope import CURRENT
from eachturn.errors import SetupError

# Seconds: for an answer to a check or a cancel request, and between looks at the time limits.
ANSWER_TIMEOUT = 2
_POLL = 0.1


def transaction_ended() -> SetupError:
    return SetupError(
        "The job's SQL commits or rolls back the transaction that eachturn opened for it. Take that out: return to "
        "commit, raise to roll back, and use begin_nested() for a part that may fail."
    )


class PooledConnection(psycopg.Connection[Any]):
    # A dry try leaves this connection writable: eachturn rolls back what the job writes through it.
    is_managed_by_eachturn = True
    # A duplicate of libpq's socket, which another thread can shut down with no risk that its number has been reused.
    duplicate_socket: socket.socket | None = None
    # The turn in which it last answered.
    checked_in: object = None
    # It is lent to a function that must stay inside the open transaction.
    is_lent = False
    # The last error of that function's statements, which the function may have caught.
    last_error: psycopg.Error | None = None
    # If the very next statement is exactly this one, it would change nothing, and is not sent.
    needless: str | None = None

    @property
    def status(self) -> int:
        return self.pgconn.transaction_status

    @contextmanager
    def running(self) -> Iterator[None]:
        """Surrounds each statement of the function that it is lent to."""
        # After the transaction has ended, a statement would commit by itself, with no marker.
        if self.status == TransactionStatus.IDLE:
            raise transaction_ended()
        scope = CURRENT.get(None)
        try:
            with scope.shielded() if scope else nullcontext():
                yield
        except psycopg.Error as error:
            if not isinstance(error, psycopg.errors.InFailedSqlTransaction):
                self.last_error = error
            raise

    def commit(self) -> None:
        if self.is_lent:
            raise transaction_ended()
        super().commit()

    def commit_after(self, commands: Sequence[Command]) -> None:
        """Sends a write's last statements and its COMMIT in one round trip."""
        send_together(self, [*commands, *((statement, {}) for statement in ("COMMIT", *self._resets))])

    @cached_property
    def _resets(self) -> tuple[str, ...]:
        """The statements that follow a COMMIT, to undo any SET that a stored function or a trigger has made.

        A pooler answers under a process id of its own. Its sessions are not reset, since that would also undo the
        settings that the pooler has made for all its clients. A rollback undoes a SET by itself.
        """
        is_direct = self.execute("SELECT pg_backend_pid()").fetchone() == (self.info.backend_pid,)
        return ("RESET SESSION AUTHORIZATION", "RESET ROLE", "RESET ALL") if is_direct else ()

    def close(self) -> None:
        super().close()
        if self.duplicate_socket is not None:
            self.duplicate_socket.close()


class Cursor(psycopg.Cursor[Any]):
    connection: PooledConnection

    def execute(self, query: Any, *arguments: Any, **options: Any) -> Self:
        needless, self.connection.needless = self.connection.needless, None
        if needless is not None and query == needless:
            return self
        with self.connection.running() if self.connection.is_lent else nullcontext():
            return super().execute(query, *arguments, **options)

    def executemany(self, query: Any, *arguments: Any, **options: Any) -> None:
        with self.connection.running() if self.connection.is_lent else nullcontext():
            super().executemany(query, *arguments, **options)


class Lease:
    """One use of a connection, until a deadline in `time.monotonic()`. It begins before the connection is opened."""

    connection: Connection
    driver: PooledConnection

    def __init__(self, deadline: float) -> None:
        self.until = deadline
        self.is_overdue = False
        self._is_over = False
        self._lock = threading.Lock()

    def check(self) -> None:
        """Raises the error of a lost connection, unless the server answers soon."""
        deadline, self.until = self.until, time.monotonic() + ANSWER_TIMEOUT
        with suppress(psycopg.errors.QueryCanceled):
            self.driver.execute("SELECT 1")
        if self.is_overdue:
            raise psycopg.OperationalError("the server was too slow to answer")
        self.until = deadline

    def interrupt(self) -> None:
        """Asks the server to cancel the statement that is running, and cuts the connection if that does not end it."""
        cut_at = time.monotonic() + ANSWER_TIMEOUT
        with self._lock, suppress(psycopg.Error):
            if not self._is_running():
                return
            self.driver.cancel_safe(timeout=ANSWER_TIMEOUT)
        time.sleep(max(0, cut_at - time.monotonic()))
        with self._lock, suppress(OSError):
            if self._is_running() and self.driver.duplicate_socket:
                self.driver.duplicate_socket.shutdown(socket.SHUT_RDWR)

    def end(self) -> None:
        """Rolls back what is open. The connection goes back to the pool only if it is known to be idle."""
        self.driver.last_error = None
        if self.driver.status in (TransactionStatus.INTRANS, TransactionStatus.INERROR) and not self.is_overdue:
            with suppress(psycopg.Error):
                self.driver.rollback()
        with self._lock:
            self._is_over = True
        # A cancel request may arrive late, and would hit the connection's next statement.
        is_idle = self.driver.status == TransactionStatus.IDLE and not self.driver.pgconn.pipeline_status
        if (self.is_overdue or not is_idle) and not self.connection.closed:
            self.connection.invalidate()

    def _is_running(self) -> bool:
        return not self._is_over and hasattr(self, "driver") and self.driver.status == TransactionStatus.ACTIVE


class Watchdog:
    """Interrupts the leases that are overdue. Its thread runs for as long as there is any lease."""

    def __init__(self) -> None:
        self._leases: set[Lease] = set()
        self._is_running = False
        self._lock = threading.Lock()

    def add(self, lease: Lease) -> None:
        with self._lock:
            self._leases.add(lease)
            if not self._is_running:
                threading.Thread(target=self._run, daemon=True).start()
                self._is_running = True

    def remove(self, lease: Lease) -> None:
        with self._lock:
            self._leases.discard(lease)

    def _run(self) -> None:
        while True:
            time.sleep(_POLL)
            with self._lock:
                if not self._leases:
                    self._is_running = False
                    return
                now = time.monotonic()
                for lease in (lease for lease in self._leases if now > lease.until):
                    # It is interrupted again if it goes on to another statement.
                    lease.is_overdue, lease.until = True, now + ANSWER_TIMEOUT
                    threading.Thread(target=lease.interrupt, daemon=True).start()
