"""The connections to one database, which a warm function keeps.

A connection is in autocommit, prepares nothing and has no session settings, so PgBouncer's transaction mode and RDS
Proxy can share it. A thread holds one only for the length of a call, so the pool grows to the number of threads that
are in the database at once.
"""

from __future__ import annotations

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, cast

import psycopg
from sqlalchemy import create_engine, event

from eachturn._databases.dates import read_odd_dates_as_text
from eachturn._databases.errors import connect_error
from eachturn._databases.lease import ANSWER_TIMEOUT, Cursor, Lease, PooledConnection, Watchdog
from eachturn._databases.login import Login, login_for
from eachturn._model.app import Postgres
from eachturn._model.limits import MAX_CONCURRENCY
from eachturn._store.runtime import Runtime, forget_secrets
from eachturn.errors import SetupError

# The most seconds to wait for a new connection.
_CONNECT_TIMEOUT = 5
# A URL may replace these.
_DEFAULTS = {"application_name": "eachturn", "keepalives_idle": 30}

# An execution option: a function that is given the compiled statement and its values, and sends them itself.
SENDER = "eachturn_sender"

# The lease that SQLAlchemy is finding a connection for.
_LEASE: ContextVar[Lease] = ContextVar("eachturn_lease")


class Pool:
    def __init__(self, runtime: Runtime, name: str, declaration: Postgres) -> None:
        self._runtime = runtime
        self._name = name
        self._declaration = declaration
        self._watchdog = Watchdog()
        self.engine = create_engine(
            "postgresql+psycopg://",
            pool_size=MAX_CONCURRENCY + 1,
            max_overflow=-1,
            pool_use_lifo=True,
            hide_parameters=True,
        )
        event.listen(self.engine, "do_connect", self._connect)
        event.listen(self.engine, "do_execute", _give_to_sender)

    @contextmanager
    def lease(self, turn: object, deadline: float) -> Iterator[Lease]:
        """Lends a connection. Each is checked once in a turn, since a frozen function loses its idle ones."""
        _LEASE.set(lease := Lease(deadline))
        self._watchdog.add(lease)
        try:
            with self.engine.connect() as lease.connection:
                lease.driver = cast(PooledConnection, lease.connection.connection.driver_connection)
                try:
                    if lease.driver.checked_in not in (None, turn):
                        lease.check()
                    lease.driver.checked_in = turn
                    yield lease
                finally:
                    lease.end()
        finally:
            self._watchdog.remove(lease)

    def close(self) -> None:
        """Closes the idle connections. The pool opens new ones when it is next used."""
        self.engine.dispose()

    def _connect(self, dialect: object, record: object, arguments: object, options: dict[str, Any]) -> PooledConnection:
        """Tries once more if the secret has changed, which is how a rotation shows."""
        refused: Login | None = None
        while (login := self._login()) != refused:
            try:
                return _open(_LEASE.get(), login, options.get("context"))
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


def _give_to_sender(cursor: object, statement: str, values: Any, context: Any) -> bool:
    """Returns whether the statement had a sender, so that SQLAlchemy must not send it."""
    if send := context.execution_options.get(SENDER):
        send(statement, values)
    return send is not None


def _open(lease: Lease, login: Login, adapters: Any) -> PooledConnection:
    """Gives the lease its driver at once, so that its time limit covers SQLAlchemy's first questions too."""
    patience = max(ANSWER_TIMEOUT, min(_CONNECT_TIMEOUT, int(lease.until - time.monotonic())))
    settings: Login = _DEFAULTS | {"connect_timeout": patience} | login | {"client_encoding": "utf8"}
    lease.driver = driver = PooledConnection.connect(
        autocommit=True, prepare_threshold=None, context=adapters, cursor_factory=Cursor, **settings
    )
    driver.duplicate_socket = socket.socket(fileno=os.dup(driver.fileno()))
    read_odd_dates_as_text(driver)
    return driver
