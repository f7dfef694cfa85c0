"""Making every sqlite3, psycopg and psycopg2 connection read-only for the length of a dry try.

The database itself refuses the writes, so no SQL is parsed here. Connections that are already open are found through
the garbage collector. The drivers have no hook for a new connection or a failed statement, so a profile function
(`sys.setprofile`) looks out for those.
"""

from __future__ import annotations

import gc
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from types import FrameType
from typing import Any

from eachturn._effects import socket_audit
from eachturn.errors import Signal

_SETTING = "default_transaction_read_only"
# libpq's status of a connection that has no transaction, and of one whose transaction has failed.
_IDLE, _FAILED = 0, 3
_READ_ONLY_SQLSTATE = "25006"
_RUNS_A_STATEMENT = frozenset({"execute", "executemany", "executescript", "callproc", "copy_from", "copy_expert"})
# Most of a plan's function calls are in these packages. Passing over them spares a read of `f_code`, which is slow
# because it raises an audit event.
_RUNS_NO_SQL = frozenset({"botocore", "urllib3", "urllib3.util", "email", "http", "urllib", "collections", "logging"})


class ReadOnlySql:
    """`refuse` ends the try for the given reason, and returns the signal to raise."""

    def __init__(self, refuse: Callable[[str], BaseException]) -> None:
        self._refuse = refuse
        self._is_on = False
        # The sqlite3 connections that were writable. They cannot be referred to weakly.
        self._sqlite: list[Any] = []
        # For each PostgreSQL connection, its earlier setting, and whether its driver began READ WRITE transactions.
        self._postgres: weakref.WeakKeyDictionary[Any, tuple[str, bool]] = weakref.WeakKeyDictionary()
        # By thread: the sqlite3 connection that it is opening, and whether that is a new database in memory.
        self._opening: dict[int, Any] = {}
        self._is_scratch: dict[int, bool] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        before, before_in_threads = sys.getprofile(), threading.getprofile()
        try:
            # A refusal has ended the turn, which then does not call the handler.
            with suppress(Signal):
                self._protect_open_connections()
            self._is_on = True
            threading.setprofile(self._profile)
            _install(sys.setprofile, self._profile)
            with socket_audit.auditing(self._audit):
                yield
        finally:
            self._is_on = False
            _install(sys.setprofile, before if callable(before) else None)
            threading.setprofile(before_in_threads)
            self._restore_sqlite()
            self._restore_postgres()

    def _protect_open_connections(self) -> None:
        sqlite, postgres = _classes("sqlite3", "Connection"), _postgres_classes()
        for found in gc.get_objects() if sqlite or postgres else ():
            if issubclass(type(found), sqlite):
                self._protect_sqlite(found)
            elif issubclass(type(found), postgres):
                self._protect_postgres(found)

    def _audit(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event == "sqlite3.connect":
            self._is_scratch[threading.get_ident()] = arguments[0] in (":memory:", "")
        elif event == "sqlite3.connect/handle" and not self._is_scratch.get(threading.get_ident()):
            # It cannot be used until `connect` has returned, so the next profile event protects it.
            self._opening[threading.get_ident()] = arguments[0]
        # Python drops a profile function that raises, as at a row's time limit. Older threads never had it.
        if event != "sys.setprofile" and sys.getprofile() is None:
            _install(sys.setprofile, self._profile)

    def _profile(self, frame: FrameType, event: str, value: Any) -> None:
        if not self._is_on:
            # This thread has outlived the try, and only it may use the sqlite3 connections that it opened.
            _install(sys.setprofile, None)
            self._restore_sqlite()
            return
        if self._opening and (opened := self._opening.pop(threading.get_ident(), None)) is not None:
            self._protect_sqlite(opened)
        if event == "return" and frame.f_globals.get("__package__") not in _RUNS_NO_SQL:
            name = frame.f_code.co_name
            if name == "connect" and issubclass(type(value), _postgres_classes()) and value not in self._postgres:
                self._protect_postgres(value)
                socket_audit.saw(f"{value.info.host}:{value.info.port}")
            elif value is None and name in _RUNS_A_STATEMENT and frame.f_back:
                _report_if_write_was_refused(frame.f_back)
        elif event == "c_exception" and getattr(value, "__name__", "") in _RUNS_A_STATEMENT:
            _report_if_write_was_refused(frame)

    def _protect_sqlite(self, connection: Any) -> None:
        sqlite3 = sys.modules["sqlite3"]
        # A connection that is closed, or belongs to another thread, raises this.
        with suppress(sqlite3.ProgrammingError), closing(sqlite3.Cursor(connection)) as cursor:
            if cursor.execute("PRAGMA query_only").fetchone() == (0,):
                self._sqlite.append(connection)
                cursor.execute("PRAGMA query_only = ON")

    def _restore_sqlite(self) -> None:
        for connection in self._sqlite.copy():
            with suppress(sys.modules["sqlite3"].ProgrammingError, ValueError):
                connection.execute("PRAGMA query_only = OFF")
                self._sqlite.remove(connection)

    def _protect_postgres(self, connection: Any) -> None:
        if connection.closed or getattr(connection, "is_managed_by_eachturn", False):
            return
        try:
            # A rollback would undo a setting that was made inside a transaction, so end that first.
            in_transaction = connection.info.transaction_status not in (_IDLE, _FAILED)
            if in_transaction and _run(connection, "SELECT txid_current_if_assigned()"):
                raise self._refuse(
                    "The dry try cannot make a PostgreSQL connection read-only, because it holds writes that are not "
                    "committed. Commit or roll back each write before the job's function returns."
                )
            _roll_back(connection)
            was_read_write = getattr(connection, _flag(connection)) is False
            self._postgres[connection] = _run(connection, f"SHOW {_SETTING}") or "off", was_read_write
            _set(connection, "on")
            if was_read_write:
                setattr(connection, _flag(connection), None)
        except Exception as error:
            # A connection that the server has dropped cannot write.
            if not connection.closed:
                raise self._refuse(
                    f"The dry try cannot make a PostgreSQL connection read-only ({type(error).__name__}). "
                    "Open it inside the handler, and only if ctx.job.dry_run is false."
                ) from error

    def _restore_postgres(self) -> None:
        for connection, (setting, was_read_write) in list(self._postgres.items()):
            # This fails only for a connection that is closed or lost.
            with suppress(Exception):
                _roll_back(connection)
                _set(connection, setting)
                if was_read_write:
                    setattr(connection, _flag(connection), False)


def _install(setter: Callable[[Any], None], function: object) -> None:
    """Calls `sys.setprofile` or `sys.settrace`, and again if another thread was in the middle of the same call.

    Python 3.11 refuses the second of two such calls, and a refusal clears the way for the next.
    """
    while True:
        try:
            return setter(function)
        except RuntimeError as error:
            if "is being installed" not in str(error):
                raise


def _report_if_write_was_refused(frame: FrameType) -> None:
    """Reports a write if a read-only error is about to be raised in `frame`, whether or not the job catches it.

    A profile function is not given the exception, so this traces the frame for one event.
    """
    tracer, frame_tracer = sys.gettrace(), frame.f_trace

    def look(_: FrameType, event: str, raised: Any) -> Any:
        _install(sys.settrace, tracer)
        frame.f_trace = frame_tracer
        if event == "exception" and _is_read_only_error(raised[1]):
            # The watcher has ended the turn. Raising here would also switch off a debugger.
            with suppress(Signal):
                socket_audit.saw("a SQL database", "a write")
        return frame_tracer

    frame.f_trace = look
    _install(sys.settrace, lambda *_: None)


def _is_read_only_error(error: BaseException) -> bool:
    codes = {getattr(error, name, None) for name in ("sqlite_errorname", "sqlstate", "pgcode")}
    return not codes.isdisjoint({"SQLITE_READONLY", _READ_ONLY_SQLSTATE})


def _classes(module: str, *names: str) -> tuple[type, ...]:
    """The named classes of a driver, or none if nothing has imported it."""
    return tuple(kind for name in names if (kind := getattr(sys.modules.get(module), name, None)))


def _postgres_classes() -> tuple[type, ...]:
    return _classes("psycopg", "Connection", "AsyncConnection") + _classes("psycopg2.extensions", "connection")


def _is_psycopg2(connection: Any) -> bool:
    return not hasattr(connection, "pgconn")


def _flag(connection: Any) -> str:
    """The driver's attribute which, when it is False, overrides the session's setting."""
    return "readonly" if _is_psycopg2(connection) else "read_only"


def _run(connection: Any, statement: str) -> str | None:
    """Runs a statement, and returns its first value as text."""
    if _is_psycopg2(connection):
        with sys.modules["psycopg2.extensions"].cursor(connection) as cursor:
            cursor.execute(statement)
            value = cursor.fetchone()[0] if cursor.description else None
            return None if value is None else str(value)
    # psycopg's libpq layer serves an async connection too, and begins no transaction.
    result = connection.pgconn.exec_(statement.encode())
    if result.error_message:
        raise sys.modules["psycopg"].OperationalError(result.error_message.decode(errors="replace"))
    return (result.get_value(0, 0) or b"").decode() or None if result.ntuples else None


def _set(connection: Any, setting: str) -> None:
    _run(connection, f"SET {_SETTING} = {setting}")
    if _is_psycopg2(connection):
        connection.commit()


def _roll_back(connection: Any) -> None:
    if _is_psycopg2(connection):
        connection.rollback()
    if connection.info.transaction_status != _IDLE:
        _run(connection, "ROLLBACK")
