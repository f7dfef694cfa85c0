"""Sends several statements, with bound values, in one round trip.

This uses libpq's pipeline mode through `psycopg.pq`. `Connection.pipeline()` will not do, because it sends a Flush
message after its Sync. If that arrives after the server has answered, PgBouncer gives it a server connection, and does
not take that back while the client is idle.
"""

from __future__ import annotations

import re
import selectors
from collections.abc import Iterator, Mapping, Sequence
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any

import psycopg
from psycopg import abc
from psycopg.adapt import PyFormat, Transformer
from psycopg.pq import ConnStatus, DiagnosticField, ExecStatus, Format
from psycopg.pq.abc import PGconn, PGresult

# One statement as `Cursor.execute` takes it: text with `%(name)s` placeholders, and their values.
Command = tuple[str, Mapping[str, Any]]

_PLACEHOLDER = re.compile(r"%\(([^)]+)\)s|%%")
# The default, epoll, would cost three more system calls for each round trip. Windows has no poll.
_Selector = getattr(selectors, "PollSelector", selectors.SelectSelector)


def send_together(connection: psycopg.Connection[Any], commands: Sequence[Command]) -> list[PGresult]:
    """Returns each statement's result. If one fails, the server skips the rest, and its error is raised."""
    pgconn, transformer = connection.pgconn, Transformer(connection)
    # A value that cannot be converted raises here, before anything is sent.
    encoded = [_encoded(transformer, *command) for command in commands]
    pgconn.enter_pipeline_mode()
    for arguments in encoded:
        pgconn.send_query_params(*arguments)
    pgconn.pipeline_sync()
    results, failure = [], None
    try:
        for result in _results(pgconn):
            results.append(result)
            if result.status == ExecStatus.FATAL_ERROR:
                failure = failure or _error(result)
        pgconn.exit_pipeline_mode()
    except psycopg.OperationalError as lost:
        # A server that ends the session says why first.
        failure = failure or lost
    if failure and any(result.command_status == b"COMMIT" for result in results):
        # Its own error would say that the write was refused. After a lost connection, the marker is asked instead.
        raise psycopg.OperationalError("a statement failed after the COMMIT")
    if failure:
        raise failure
    return results


def _encoded(
    transformer: abc.Transformer, statement: str, params: Mapping[str, Any]
) -> tuple[bytes, list[Any], list[int], list[int]]:
    """The statement with numbered placeholders, and its values with their types and formats, as psycopg sends them."""
    numbers: dict[str, int] = {}

    def numbered(found: re.Match[str]) -> str:
        return f"${numbers.setdefault(found[1], len(numbers) + 1)}" if found[1] else "%"

    text = _PLACEHOLDER.sub(numbered, statement).encode()
    values, types, formats = [], [], []
    for value in (params[name] for name in numbers):
        dumper = None if value is None else transformer.get_dumper(value, PyFormat.AUTO)
        values.append(dumper.dump(value) if dumper else None)
        types.append(dumper.oid if dumper else 0)
        formats.append(int(dumper.format if dumper else Format.TEXT))
    return text, values, types, formats


def _results(pgconn: PGconn) -> Iterator[PGresult]:
    """Yields the results up to the Sync. It waits without holding the GIL, and the lease keeps its time limit."""
    with _Selector() as selector:
        selector.register(socket := pgconn.socket, EVENT_READ)
        while pgconn.flush():
            selector.modify(socket, EVENT_READ | EVENT_WRITE)
            selector.select()
            pgconn.consume_input()
        selector.modify(socket, EVENT_READ)
        while pgconn.status == ConnStatus.OK:
            if pgconn.is_busy():
                selector.select()
                pgconn.consume_input()
            elif (result := pgconn.get_result()) is not None:
                if result.status == ExecStatus.PIPELINE_SYNC:
                    return
                yield result
    raise psycopg.OperationalError("the connection is lost")


def _error(result: PGresult) -> psycopg.Error:
    state = (result.error_field(DiagnosticField.SQLSTATE) or b"").decode()
    try:
        kind = psycopg.errors.lookup(state)
    except KeyError:
        # An app may raise a SQLSTATE of its own. An error with none is libpq's, about the connection.
        kind = psycopg.DatabaseError if state else psycopg.OperationalError
    return kind(result.error_message.decode(errors="replace"), info=result)
