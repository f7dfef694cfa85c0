"""Whose fault a database's error is, by its SQLSTATE, and what may be said of it.

PostgreSQL's messages quote the values that it refused, and SQLAlchemy appends the statement. So an error is replaced
by one that has only the condition's name and the names of the table, column and constraint.
"""

from __future__ import annotations

import re
from enum import Enum, auto

import psycopg
from sqlalchemy.exc import InvalidRequestError, StatementError

from eachturn.errors import ConditionFailed, EachturnError, InvalidValue, SetupError

READ_ONLY = "25006"
CANCELLED = "57014"

_RDS_BUNDLE = "https://truststore.pki.rds.amazonaws.com/global/global-bundle.pem"


class ErrorKind(Enum):
    # A constraint or a value. The row fails.
    ROW = auto()
    # Another transaction was in the way. This one is tried again within the row's time.
    CONFLICT = auto()
    # The connection is lost, or leads to a reader. A new one is tried, and then the turn fails.
    CONNECTION = auto()
    # Anything else, such as a missing table or privilege, would fail every row alike. The turn fails.
    TURN = auto()


# A whole SQLSTATE is looked up first, and then its class, which is its first two characters.
_KINDS = {
    # Cardinality, data, constraint, a trigger's change, a view's check, a value too large, and PL/pgSQL's RAISE.
    **dict.fromkeys(("21", "22", "23", "27", "44", "54000", "P0"), ErrorKind.ROW),
    # Serialization failure, deadlock, and a lock that was not available.
    **dict.fromkeys(("40001", "40P01", "55P03"), ErrorKind.CONFLICT),
    # A lost connection, an unknown outcome, a reader, a session that timed out, and a server that is shutting down.
    **dict.fromkeys(("08", "40003", READ_ONLY, "25P03", "25P04", "57"), ErrorKind.CONNECTION),
    CANCELLED: ErrorKind.TURN,
}
_TAKEN = ("23505", "23P01")
# The classes whose messages quote names, and no values: SQL that does not fit the schema, and the server's own state.
_QUOTABLE = ("08", "0A", "25", "28", "3D", "3F", "42", "53", "55", "57")


class DatabaseUnavailable(EachturnError):
    """A database cannot serve a call. In a turn, it is turned into the turn's failure."""

    code = "DATABASE_UNAVAILABLE"


def driver_error(error: BaseException) -> BaseException:
    """Returns the error that SQLAlchemy has wrapped, or else the error itself."""
    return (error.orig or error) if isinstance(error, StatementError) else error


def sqlstate(error: BaseException) -> str:
    """The SQLSTATE of an error of psycopg or SQLAlchemy, or of the row's error that took its place. It may be ""."""
    return getattr(driver_error(error), "sqlstate", None) or ""


def kind_of(error: BaseException) -> ErrorKind | None:
    """Returns None for an error that has nothing to do with the database."""
    cause = driver_error(error)
    if not isinstance(error, psycopg.Error | StatementError | UnicodeEncodeError):
        return None
    if state := sqlstate(cause):
        return _KINDS.get(state) or _KINDS.get(state[:2], ErrorKind.ROW if _is_apps_own(cause) else ErrorKind.TURN)
    if isinstance(cause, psycopg.OperationalError | psycopg.InterfaceError):
        return ErrorKind.CONNECTION
    # With no SQLSTATE, the statement was never sent: it lacks a parameter, or a value could not be converted.
    return ErrorKind.TURN if isinstance(cause, InvalidRequestError) else ErrorKind.ROW


def waited_for_a_row(error: BaseException) -> bool:
    """Whether a statement was waiting for a row that another transaction had locked when it was ended."""
    cause = driver_error(error)
    context = cause.diag.context if isinstance(cause, psycopg.Error) else None
    # In any language, the context then has the row's place: while updating tuple (0,2) in relation "invoices".
    return re.search(r"\(\d+, ?\d+\)", (context or "").partition("\n")[0]) is not None


def _is_apps_own(error: BaseException) -> bool:
    """Whether PL/pgSQL's RAISE gave it a SQLSTATE that is none of PostgreSQL's, which each have a class in psycopg."""
    is_raised = isinstance(error, psycopg.Error) and error.diag.source_function == "exec_stmt_raise"
    return is_raised and getattr(type(error), "sqlstate", None) is None


def row_error(name: str, error: BaseException) -> EachturnError:
    """Returns the error that fails the row. It has the attributes `sqlstate` and `constraint`."""
    cause, state = driver_error(error), sqlstate(error)
    if state:
        message = f"The database {name!r} refused the row: {_described(cause)}. Mend the row or the job, and retry it."
    else:
        message = (
            f"A value cannot be passed to or from the database {name!r} ({type(cause).__name__}). Check that it has "
            "its column's type, and that text is valid Unicode with no NUL character."
        )
    failure = ConditionFailed(message) if state in _TAKEN else InvalidValue(message)
    constraint = cause.diag.constraint_name if isinstance(cause, psycopg.Error) else None
    vars(failure).update(sqlstate=state, constraint=constraint)
    return failure


def turn_error(name: str, error: BaseException) -> EachturnError:
    """Returns the error that fails the turn."""
    cause, state = driver_error(error), sqlstate(error)
    if isinstance(cause, InvalidRequestError):
        return SetupError(f"A statement for the database {name!r} cannot be sent: {cause.args[0]}.")
    if state == READ_ONLY:
        remedy = "It may be failing over. If this lasts, check that its host is the writer's, and not a reader's."
    elif state == "42501":
        remedy = "Grant that to the role that the function logs in as."
    elif state.startswith(("42", "3F", "0A")):
        remedy = "Check the job's names and SQL against the schema, and that its migrations have run."
    else:
        remedy = "If this lasts, look at the server's log."
    return DatabaseUnavailable(f"The database {name!r} could not serve the job: {_described(cause)}. {remedy}")


def connect_error(name: str, error: psycopg.Error) -> DatabaseUnavailable:
    """libpq gives no SQLSTATE for a failure to connect, so the remedy goes by its text, which holds no password."""
    text = _first_line(error)
    if "certificate" in text:
        remedy = (
            "Connect by the name in the server's certificate, and give its root as Postgres(ca_file=...). For RDS and "
            f"Aurora, save {_RDS_BUNDLE} in the app's package. RDS Proxy needs no ca_file."
        )
    elif "does not support SSL" in text:
        remedy = 'Turn on TLS at the server, or accept plain text with Postgres(sslmode="disable").'
    elif "authentication" in text or "password" in text:
        remedy = "Check the user and its secret. With iam=True, the user needs the role rds_iam."
    elif "too many" in text or "slots" in text:
        remedy = "Lower the job's concurrency or lanes, or connect through a pooler such as RDS Proxy."
    else:
        remedy = "Check that it is running, and that the function's subnets and security groups can reach it."
    return DatabaseUnavailable(f"eachturn could not connect to the database {name!r}: {text}. {remedy}")


def _described(cause: BaseException) -> str:
    """For example: check violation (23514), table "invoices", constraint "total_positive"."""
    if not (isinstance(cause, psycopg.Error) and cause.sqlstate):
        return _first_line(cause)
    if cause.sqlstate.startswith(_QUOTABLE):
        return f"{cause.diag.message_primary or _first_line(cause)} ({cause.sqlstate})"
    condition = re.sub(r"(?<=.)(?=[A-Z])", " ", type(cause).__name__).lower()
    names = {"table": cause.diag.table_name, "column": cause.diag.column_name, "constraint": cause.diag.constraint_name}
    return f"{condition} ({cause.sqlstate})" + "".join(f', {kind} "{name}"' for kind, name in names.items() if name)


def _first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0].rstrip(". ")
