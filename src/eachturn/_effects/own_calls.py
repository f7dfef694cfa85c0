"""What a dry try does about the calls that a job makes by itself, outside `ctx.sdk`."""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

from eachturn._effects import socket_audit
from eachturn._engine.deadlines import TurnControl
from eachturn._model.encoding.codec import cut
from eachturn._model.limits import MESSAGE_BYTES
from eachturn.errors import FailTurn

_MOST_CONNECTIONS = 50
_HELD_BACK = "Only calls made through ctx.sdk were held back. Whatever else the job does, it really did."


class OwnCalls:
    def __init__(self, *, strict: bool) -> None:
        self._strict = strict
        # Where each line of the job that opened a connection of its own first connected to.
        self._connections: dict[str, str] = {}

    def held_back(self, control: TurnControl) -> AbstractContextManager[None]:
        def saw(destination: str, line: str) -> None:
            if len(self._connections) < _MOST_CONNECTIONS:
                self._connections.setdefault(line, cut(destination, MESSAGE_BYTES))
            if self._strict:
                said = f"The strict try refused a connection to {destination:.200}, which the job opened at {line}."
                remedy = "Make the call through sdk.http or sdk.once, or skip it when ctx.job.dry_run is true."
                raise control.end_turn(FailTurn(f"{said} {remedy}", code="JOB_NOT_DRY"))

        return socket_audit.watching(saw)

    def answer(self) -> dict[str, Any]:
        own = [{"to": to, "at": line, "refused": self._strict} for line, to in self._connections.items()]
        return {"held_back": _HELD_BACK, "own_connections": own}
