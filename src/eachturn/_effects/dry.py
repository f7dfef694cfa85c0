"""A dry try's executor, which lists effects and writes in place of making them.

Of the calls that a job makes outside `ctx.sdk`, it lets reads through and refuses the rest.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

from botocore.history import BaseHistoryHandler, HistoryRecorder, get_global_history_recorder

from eachturn._effects import socket_audit
from eachturn._effects.effect import Effect
from eachturn._effects.protocol import Executor, admit
from eachturn._effects.read_only_sql import ReadOnlySql
from eachturn._effects.spending import Spend
from eachturn._engine.deadlines import TurnControl
from eachturn._engine.scope import RowScope
from eachturn._model.app import Row
from eachturn._model.encoding.codec import cut, jsonable, size
from eachturn._model.entries import Entry
from eachturn._model.journal import Result
from eachturn._model.limits import MESSAGE_BYTES
from eachturn.errors import FailTurn

_MOST_LINES = 50
_HELD_BACK = (
    "Calls made through ctx.sdk were held back, and the job's own were refused unless they only read. "
    "A try cannot see every call: see 'Dry tries' in docs/reference/services.md."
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


# Lambda's answer holds 6 MB.
_ANSWER_BYTES = 4_000_000


class DryExecutor(Executor):
    is_dry = True

    def __init__(self, kinds: Iterable[type[Effect]], *, strict: bool = False) -> None:
        self.lists: dict[str, list[Any]] = {kind.try_list: [] for kind in kinds}
        # The log entries and rows that a live turn would have written by now.
        self.entries: dict[str, Entry] = {}
        self.rows: dict[str, Row | None] = {}
        self._own_calls = OwnCalls(strict=strict)
        self._left_out = 0
        self._room = _ANSWER_BYTES

    def note(self, name: str, what: dict[str, Any]) -> None:
        shown = jsonable(what)
        self._room -= size(shown)
        if self._room < 0:
            self._left_out += 1
        else:
            self.lists[name].append(shown)

    def make(self, effect: Effect, entry: Entry, *, is_new: bool) -> tuple[Entry, bool]:
        scope = effect.scope
        found = self.entries.get(entry.key) or scope.runtime.stores.log.read(entry.kind, entry.key)
        if found and found.expires > entry.at.timestamp() and effect.take_over(found, entry) is None:
            scope.history.end(Result.DUPLICATE)
            return found, False
        if is_new:
            admit(effect)
        Spend(effect).in_dry_run()
        self.note(effect.try_list, {"row": entry.row} | effect.shown())
        self.entries[entry.key] = made = effect.dry_answer(entry, len(self.lists[effect.try_list]))
        scope.history.end(Result.MADE)
        return made, True

    def held_write(self, scope: RowScope, *, table: str | None = None, database: str | None = None) -> None:
        """Is called for each write that is not made: to one table, or by the job's own SQL."""

    def held_marks(self, scope: RowScope, marks: list[Entry]) -> None:
        self.entries |= {mark.key: mark for mark in marks}

    def read_mark(self, scope: RowScope, key: str) -> Entry | None:
        return self.entries.get(key) or super().read_mark(scope, key)

    def watching(self, control: TurnControl) -> AbstractContextManager[None]:
        return self._own_calls.held_back(control)

    def answer(self) -> dict[str, Any]:
        return {**self.lists, "left_out": self._left_out, **self._own_calls.answer()}
