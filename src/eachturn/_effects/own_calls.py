"""A dry try lets through the reads that a job makes outside `ctx.sdk`, and refuses its other calls."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from botocore.history import BaseHistoryHandler, HistoryRecorder, get_global_history_recorder

from eachturn._effects import socket_audit
from eachturn._effects.read_only_sql import ReadOnlySql
from eachturn._engine.deadlines import TurnControl
from eachturn._model.encoding.codec import cut
from eachturn._model.limits import MESSAGE_BYTES
from eachturn.errors import FailTurn

_MOST_LINES = 50
_HELD_BACK = (
    "Calls made through ctx.sdk were held back, and the job's own were refused unless they only read. "
    "A try cannot see every call: see 'Try it first' in the docs."
)
_REMEDY = "Make the call through sdk.http or sdk.once, or skip it when ctx.job.dry_run is true."

# AWS names an operation for what it does. Assuming a role and decrypting change nothing, and reads depend on them.
_AWS_READ = re.compile(
    r"(Admin|Batch|Transact)?(Get|List|Describe|Head|Query|Scan|Search|Select|Lookup|Filter|AssumeRole|Decrypt)(?![a-z])"
)
# Despite their names, these send a code or create a user.
_AWS_WRITES = frozenset(
    {"GetClusterCredentials", "GetId", "GetOpenIdTokenForDeveloperIdentity", "GetUserAttributeVerificationCode"}
)


class OwnCalls:
    """Watches the job's own calls during one dry try. With `strict`, it refuses reads too."""

    def __init__(self, *, strict: bool) -> None:
        self._strict = strict
        # For each line of the job, its refused call or else its first.
        self._lines: dict[str, dict[str, Any]] = {}

    @contextmanager
    def held_back(self, control: TurnControl) -> Iterator[None]:
        def refuse(reason: str) -> BaseException:
            return control.end_turn(FailTurn(reason, code="JOB_NOT_DRY"))

        def judge(call: socket_audit.OwnCall) -> None:
            is_refused = self._strict or call.change is not None
            self._note(call, is_refused)
            if is_refused:
                what = f"{call.change or 'a connection'} to {call.destination:.200}"
                kind = "strict" if self._strict else "dry"
                raise refuse(f"The {kind} try refused {what}, which the job made at {call.line}. {_REMEDY}")

        with socket_audit.watching(judge), _watching_aws(), ReadOnlySql(refuse).applied():
            yield

    def _note(self, call: socket_audit.OwnCall, is_refused: bool) -> None:
        noted = self._lines.get(call.line)
        if (is_refused and not noted["refused"]) if noted else len(self._lines) < _MOST_LINES:
            to = cut(call.destination, MESSAGE_BYTES)
            self._lines[call.line] = {"to": to, "at": call.line, "refused": is_refused}

    def answer(self) -> dict[str, Any]:
        return {"held_back": _HELD_BACK, "own_connections": list(self._lines.values())}


class _AwsCalls(BaseHistoryHandler):
    def emit(self, event_type: str, payload: Any, source: str) -> None:
        if event_type == "API_CALL":
            operation = payload["operation"]
            is_read = _AWS_READ.match(operation) and operation not in _AWS_WRITES
            socket_audit.saw(f"{payload['service']} (AWS)", None if is_read else f"a {operation} call")


@cache
def _recorder() -> HistoryRecorder:
    """botocore's history reports the calls of every client, whenever it was made. A handler cannot be removed."""
    recorder = get_global_history_recorder()
    recorder.add_handler(_AwsCalls())
    return recorder


@contextmanager
def _watching_aws() -> Iterator[None]:
    _recorder().enable()
    try:
        yield
    finally:
        _recorder().disable()
