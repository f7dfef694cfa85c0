"""Noticing the connections that a job's own code opens, outside `ctx.sdk`. A driver written in C is not seen."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from inspect import currentframe
from pathlib import Path
from typing import Any

from eachturn._engine.scope import CURRENT

# The libraries through which eachturn makes its own calls.
_OURS = frozenset({"aws_lambda_powertools", "boto3", "botocore", "pynamodb", "requests", "stripe", "urllib3"})
# In a test, the harness stands between a library and its socket.
_BELOW_THE_JOB = (__name__, "eachturn.testing.wire")

# Each is given where a connection goes, and the file and line of the job that opened it.
_watchers: list[Callable[[str, str], None]] = []


@contextmanager
def watching(watcher: Callable[[str, str], None]) -> Iterator[None]:
    _listen()
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


@cache
def _listen() -> None:
    """An audit hook cannot be removed, so there is one for the life of the process."""
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if not _watchers:
        return
    if event == "socket.getaddrinfo" and arguments[0] and arguments[1]:
        saw(f"{arguments[0]}:{arguments[1]}")
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        saw(f"{arguments[1][0]}:{arguments[1][1]}")
    elif event == "http.client.send":
        # A client that the job made in an earlier invocation may still be connected.
        saw(f"{arguments[0].host}:{arguments[0].port}")


def saw(destination: str) -> None:
    scope = CURRENT.get(None)
    if _watchers and not (scope and scope.call_in_hand) and (line := _line_of_job()):
        for watcher in _watchers:
            watcher(destination, line)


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
