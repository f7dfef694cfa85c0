"""`sdk.write_sql`: a job's own SQL as one act, which commits together with a marker that holds its result.

The row's history is stored first, so that a replay comes to the write again with the same reads. The marker's key is
made as that of `sdk.once` is. So the marker alone keeps the write from being made twice, and none is ever in doubt.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from typing import TYPE_CHECKING, Any, cast

from psycopg.pq import TransactionStatus
from sqlalchemy import Connection, Result, event
from sqlalchemy.orm import Session

from eachturn._databases.lease import PooledConnection, transaction_ended
from eachturn._databases.markers import Marker
from eachturn._effects.keys import call_key, chosen_call_key
from eachturn._effects.protocol import EXECUTOR
from eachturn._engine.history import Course
from eachturn._engine.job_errors import explain, refuse_deferred
from eachturn._engine.recovery import require_in_filter
from eachturn._engine.scope import RowScope
from eachturn._model import journal
from eachturn._model.app import resolve
from eachturn._model.encoding.codec import cut, key_text
from eachturn._model.encoding.values import fingerprint, loaded_class, pack, unpack
from eachturn._model.entries import log_expiry
from eachturn._model.journal import WRITE, Act, sql_reads
from eachturn._model.limits import DAY, KEEP_DAYS, MARK_RESULT_BYTES, MESSAGE_BYTES, NAME_BYTES
from eachturn._tables.batch import store_history
from eachturn._tables.before_images import BeforeImages
from eachturn._tables.committing import in_transaction
from eachturn._tables.sql.statements import Statement, as_dicts, reachable
from eachturn._tables.sql.text import ends_transaction, sets_session
from eachturn.errors import EachturnError, InvalidTransaction, InvalidValue, SetupError, Signal, StoreUnavailable

if TYPE_CHECKING:
    from eachturn._effects.dry import DryExecutor

_KIND = "sql"
_NO_RESULT = pack(None)
# How a Session begins. Under another name it would only cost two more round trips.
_SAVEPOINT = "SAVEPOINT sa_savepoint_1"
# How many of one write's statements a dry try lists, and how much of an error's arguments a history keeps.
_MOST_LISTED = 50
_ERROR_BYTES = 4_000


class SqlWrite:
    def __init__(
        self, scope: RowScope, database: str, fn: Any, params: Any, *, name: str | None, key: object, unscoped: bool
    ) -> None:
        self._scope, self._name, self._key = scope, name, None if key is None else key_text(key)
        self._database = reachable(scope, database, "write_sql", unscoped=unscoped)
        if name is not None and not (isinstance(name, str) and 0 < len(name) <= NAME_BYTES and name.isprintable()):
            raise SetupError(f"write_sql was given the name {name!r:.80}. Give a short, fixed one, such as 'ledger'.")
        if key is not None and self._key is None:
            raise InvalidValue(f"write_sql was given key={key!r:.80}. Give text, such as f'ledger:{{invoice}}'.")
        if callable(fn) and params is not None:
            raise SetupError("write_sql was given a function and params. Give params only with a statement.")
        if in_transaction(scope):
            raise InvalidTransaction(
                "write_sql is a transaction of its own, so it cannot be part of with_transaction or with_idempotency. "
                "Put all the writes in its function, or call it after the block, with key= to make it once for any run."
            )
        self._fn: Callable[[Session], Any] = fn
        self._statement = None if callable(fn) else Statement(fn, params, "write_sql", may_repeat=True)
        # Whether a COMMIT may have been sent for it, and no later try has found its marker missing.
        self._may_be_made = False
        # What the last try sent, for a dry try to list.
        self._sent: list[dict[str, Any]] = []

    def run(self) -> Any:
        scope, history = self._scope, self._scope.history
        EXECUTOR.get().before_act(scope)
        has_begun = any(one.may_be_made and (one.is_sql or one.is_call) for one in history.acts())
        asked = self._act()
        scope.runtime.observer.sql_asked(scope, asked.what, self._statement, history.next_place)
        course = scope.begin(asked)
        if course is Course.LEFT_OUT:
            return None
        act = history.met[-1]
        if act.outcome is not None:
            if act.may_be_made:
                return unpack(act.outcome)
            raise _error_from(act.outcome)
        self._may_be_made = course is not Course.NEW
        try:
            if not has_begun:
                # This is the last moment at which another writer's changes can be told from the row's own.
                require_in_filter(scope)
            made, result = self._rehearse(act) if scope.turn.info.is_dry else self._commit(act)
        except (Signal, SetupError, StoreUnavailable):
            history.end(None if self._may_be_made else journal.Result.NOT_MADE)
            raise
        except Exception as error:
            history.end(journal.Result.REFUSED, outcome=_kept_error(error))
            raise
        BeforeImages.of(scope).drop_all()
        if result is None:
            history.end(journal.Result.DUPLICATE)
            said = "This was done before, and forget has since erased its result. Take the row out of the query."
            raise history.fail(EachturnError(said, code="RESULT_FORGOTTEN"))
        history.end(journal.Result.MADE if made else journal.Result.DUPLICATE, outcome=result)
        return unpack(result)

    def _act(self) -> Act:
        scope, database, statement = self._scope, self._database.name, self._statement
        to = fingerprint([_KIND, database, self._name])
        if self._key is not None:
            key = chosen_call_key(_KIND, fingerprint([to, scope.turn.info.org]), self._key)
        else:
            keys = (call_key(scope, _KIND, to, ordinal) for ordinal in count())
            key = next(key for key in keys if key not in scope.history.keys)
        tables = (table for table in scope.runtime.app.tables.values() if table.database == database)
        content = fingerprint(statement.text) if statement and self._name is None else ""
        return Act(
            WRITE,
            key,
            to,
            content=content,
            detail=statement.digest if statement else "",
            # Their text tells two statements apart, so only equal ones, or functions, depend on their order.
            series=() if self._key else (to + content,),
            what=f"write_sql({database!r}, name={self._name!r})" if self._name else f"write_sql({database!r})",
            keyed=self._key is not None,
            is_sql=True,
            shows_in=(sql_reads(database), *sorted({f"{database}/{resolve(table.name)}" for table in tables})),
        )

    def _commit(self, act: Act) -> tuple[bool, str | None]:
        """Returns whether the write was made now, and its packed result, or None if that has been erased."""
        scope, turn = self._scope, self._scope.turn
        for table in act.shows_in:
            turn.journal.note_write(table, scope.new_entry)
        store_history(scope)
        expires = int(scope.runtime.clock()) + KEEP_DAYS * DAY if act.keyed else log_expiry(turn.info.expires_at)
        savepoint = None if self._statement else _SAVEPOINT
        written = self._database.write([Marker(act.key, expires)], self._call, savepoint=savepoint)
        is_erased = any(marker.forgotten for marker in written.found)
        return written.made, None if is_erased else written.result or _NO_RESULT

    def _rehearse(self, act: Act) -> tuple[bool, str | None]:
        if found := self._database.read_markers([act.key]).get(act.key):
            return False, None if found.forgotten else found.result or _NO_RESULT
        result = self._database.rehearse(self._call)
        names = {"row": self._scope.logged_uid, "name": self._name, "key": self._key}
        listed = {
            "action": _KIND,
            "table": self._database.name,
            "key": {label: name for label, name in names.items() if name is not None},
            "values": {"statements": self._sent},
        }
        dry = cast("DryExecutor", EXECUTOR.get())
        dry.note("writes", listed)
        dry.held_write(self._scope, database=self._database.name)
        return True, result or _NO_RESULT

    def _call(self, connection: Connection) -> str | None:
        """Runs the job's SQL in the open transaction. Returns its packed result, unless that is None."""
        self._sent, self._may_be_made = [], False
        with self._watching(connection):
            if self._statement is None:
                result = self._call_with_session(connection)
            elif self._statement.params == []:
                result = pack(0)
            else:
                result = _kept_result(connection.execute(self._statement.clause, self._statement.params))
        # A row that is out of time, or has caught a refusal, stops here, where it is known that nothing was committed.
        self._scope.check()
        self._may_be_made = True
        return None if result == _NO_RESULT else result

    def _call_with_session(self, connection: Connection) -> str:
        driver = cast(PooledConnection, connection.connection.driver_connection)

        def skip_release(*_: object) -> None:
            driver.needless = f"RELEASE {_SAVEPOINT}"

        # With a savepoint, the session's own commit and rollback leave the marker and the transaction as they are.
        with Session(connection, join_transaction_mode="create_savepoint", expire_on_commit=False) as session:
            result = _kept_result(refuse_deferred(self._fn(session), "The function of write_sql"))
            if driver.status != TransactionStatus.INTRANS:
                raise driver.last_error or transaction_ended()
            # The transaction ends next, and that releases the savepoint.
            event.listen(connection, "release_savepoint", skip_release)
            session.commit()
        return result

    @contextmanager
    def _watching(self, connection: Connection) -> Iterator[None]:
        """Refuses calls of `ctx`, a commit of the marker with half of the writes, and a setting that would stay."""
        scope = self._scope

        def before_sending(_: object, __: object, statement: str, params: Any, *___: object) -> None:
            if ends_transaction(statement):
                scope.end_turn(error := transaction_ended())
                raise error
            if sets_session(statement, params):
                error = SetupError(
                    "The SQL of write_sql changes a setting of its connection, which other rows and jobs use next. "
                    "Write SET LOCAL, or set_config(..., true), which end with the transaction."
                )
                scope.end_turn(error)
                raise error
            if scope.turn.info.is_dry and len(self._sent) < _MOST_LISTED and "SAVEPOINT sa_" not in statement:
                self._sent.append({"sql": statement, "params": params})

        event.listen(connection, "before_cursor_execute", before_sending)
        scope.in_write_sql = True
        try:
            yield
        finally:
            scope.in_write_sql = False
            event.remove(connection, "before_cursor_execute", before_sending)


def _kept_result(result: Any) -> str:
    """Packs what the job's SQL gave. A statement's result stands for its rows, or else for how many it changed."""
    if isinstance(result, Result):
        result = as_dicts(result) if getattr(result, "returns_rows", True) else cast(Any, result).rowcount
    try:
        text = pack(result, exact=False)
        if len(text) > MARK_RESULT_BYTES:
            raise ValueError(f"it takes more than {MARK_RESULT_BYTES:,} bytes")
    except ValueError as error:
        raise SetupError(
            f"The result of write_sql cannot be stored, so it was rolled back: {error}. Return an id or a small dict. "
            "A new ORM object has its id after session.flush()."
        ) from None
    return text


def _kept_error(error: Exception) -> str:
    """Packs an error that the row may catch and go on from, so that its replay can be given one like it."""
    kind = type(error)
    with suppress(ValueError):
        if len(text := pack([kind.__module__, kind.__qualname__, error.args, vars(error)])) <= _ERROR_BYTES:
            return text
    return pack([kind.__module__, kind.__qualname__, (cut(explain(error)[1], MESSAGE_BYTES),), {}])


def _error_from(text: str) -> Exception:
    module, name, arguments, attributes = unpack(text)
    kind = loaded_class(module, name)
    # Its constructor may take other arguments than those that it keeps.
    error: Exception = kind.__new__(kind)
    error.args = arguments
    vars(error).update(attributes)
    return error
