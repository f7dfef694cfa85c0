"""Noticing what a job's own code sends outside `ctx.sdk`, through Python's audit events.

There is no event for a driver written in C, or for a write to a socket that is already open, unless `http.client`,
`smtplib` or the like makes it.
"""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from inspect import currentframe
from pathlib import Path
from typing import Any, NamedTuple

from eachturn._engine.scope import CURRENT

# The libraries through which eachturn makes its own calls.
_OURS = frozenset({"aws_lambda_powertools", "boto3", "botocore", "pynamodb", "requests", "stripe", "urllib3"})
# The modules that watch a job. In a test, the harness also stands between a library and its socket.
_BELOW_THE_JOB = (__name__, "eachturn._effects.dry", "eachturn._effects.read_only_sql", "eachturn.testing.wire")
# Opening a connection in one of these changes nothing, since each request that it carries is judged by itself.
_JUDGED_BY_REQUEST = frozenset({"botocore", "http", "psycopg", "urllib3"})
# These modules of the standard library start a program to learn about the machine, as `uname -p` tells.
_ASK_ABOUT_THE_MACHINE = frozenset({"ctypes", "platform", "uuid"})
_STARTS_A_PROGRAM = frozenset({"os.exec", "os.posix_spawn", "os.system", "subprocess.Popen"})
_SENDS_A_COMMAND = frozenset({"ftplib.sendcmd", "imaplib.send", "poplib.putline", "smtplib.send"})
_REQUEST_LINE = re.compile(rb"(\S+) \S+ HTTP/1\.[01]\r\n")
# CONNECT only opens a tunnel through a proxy.
_READING_METHODS = (b"GET", b"HEAD", b"CONNECT")

AuditHook = Callable[[str, tuple[Any, ...]], None]


class OwnCall(NamedTuple):
    destination: str
    # The file and line of the job that made it.
    line: str
    # What it does, such as "an HTTP POST". None if it is known to change nothing.
    change: str | None


Watcher = Callable[[OwnCall], None]

_hooks: list[AuditHook] = []
_watchers: list[Watcher] = []


@contextmanager
def auditing(hook: AuditHook) -> Iterator[None]:
    """Gives `hook` each audit event of the process, while the block runs."""
    _listen()
    _hooks.append(hook)
    try:
        yield
    finally:
        _hooks.remove(hook)


@cache
def _listen() -> None:
    """An audit hook cannot be removed, so there is one for the life of the process."""

    def pass_on(event: str, arguments: tuple[Any, ...]) -> None:
        for hook in _hooks:
            hook(event, arguments)

    sys.addaudithook(pass_on)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    """Tells `watcher` of each call of the job's own before it leaves. The watcher refuses one by raising."""
    _watchers.append(watcher)
    try:
        with auditing(_hear):
            yield
    finally:
        _watchers.remove(watcher)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "socket.getaddrinfo" and arguments[0] and arguments[1]:
        _saw_socket(arguments)
    elif event in ("socket.connect", "socket.sendto", "socket.sendmsg") and arguments[1]:
        _saw_socket(arguments[1])
    elif event == "http.client.send":
        _saw_http(*arguments)
    elif event in _SENDS_A_COMMAND:
        saw(f"a server ({event.partition('.')[0]})", "a command")
    elif event in _STARTS_A_PROGRAM and not _packages_in_call() & {"botocore", *_ASK_ABOUT_THE_MACHINE}:
        saw("another program", "a call")


def _saw_socket(address: Any) -> None:
    destination = f"{address[0]}:{address[1]}" if isinstance(address, tuple) else str(address)
    saw(destination, None if _packages_in_call() & _JUDGED_BY_REQUEST else "a connection")


def _saw_http(connection: Any, data: Any) -> None:
    """Judges a request by its first line. Data that has none is the body of a request that was let through."""
    request = _REQUEST_LINE.match(data) if isinstance(data, bytes) else None
    # Most of AWS's reads are POSTs, so botocore's calls are judged by their operation.
    may_change = request and request[1] not in _READING_METHODS and "botocore" not in _packages_in_call()
    change = f"an HTTP {request[1].decode(errors='replace'):.20}" if request and may_change else None
    try:
        saw(f"{connection.host}:{connection.port}", change)
    except BaseException:
        # The job may keep the connection for a real run, and it would wait for the answer to this request.
        connection.close()
        raise


def saw(destination: str, change: str | None = None) -> None:
    """Tells the watchers of a call, if it is the job's own code that is making it."""
    scope = CURRENT.get(None)
    if _watchers and not (scope and scope.call_in_flight) and (line := _line_of_job()):
        for watcher in _watchers:
            watcher(OwnCall(destination, line, change))


def _packages_in_call() -> set[str]:
    """The packages on the stack, from here out to the engine's innermost frame."""
    packages = set()
    for frame, _ in traceback.walk_stack(currentframe()):
        module = frame.f_globals.get("__name__", "")
        if module.startswith("eachturn.") and module not in _BELOW_THE_JOB:
            break
        packages.add(module.partition(".")[0])
    return packages


def _line_of_job() -> str | None:
    """The job's code is what the engine's innermost frame has called, or what a thread of the job's own runs."""
    frames: list[tuple[str, Path, int]] = []
    for frame, line in traceback.walk_stack(currentframe()):
        module = frame.f_globals.get("__name__", "")
        package = module.partition(".")[0]
        if package == "eachturn" and module not in _BELOW_THE_JOB:
            if not frames or frames[-1][0] in _OURS:
                return None
            break
        if package != "eachturn" and package not in sys.stdlib_module_names:
            frames.append((package, Path(frame.f_code.co_filename), line))
    if not frames:
        return "a thread of the job's own"
    # Of the frames that belong with the outermost, the innermost is the line that calls a library.
    own, first, _ = frames[-1]
    return next(f"{path}:{line}" for package, path, line in frames if package == own or path.parent == first.parent)
