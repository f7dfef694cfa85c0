"""The transport of `eachturn dev`. It reaches no real service, records the calls, and can take a service down."""

from __future__ import annotations

import itertools
import json
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeVar

from eachturn._engine.scope import CURRENT
from eachturn.testing.account import Account
from eachturn.testing.faults import Call, is_effect
from eachturn.testing.invocation import INVOCATION, Invocation
from eachturn.testing.wire import Wire

T = TypeVar("T")

# The services that can be taken down, by the name that a `Call` gives each.
SERVICES = {
    "sesv2": "SES",
    "stripe": "Stripe",
    "http": "HTTP services",
    "once": "sdk.once",
    "dynamodb": "DynamoDB",
    "sqs": "SQS",
}
OUTSIDE = ("stripe", "http", "once")
_CALLS_KEPT = 5_000


@dataclass(frozen=True)
class Origin:
    """The run and row that made a call. A preview has no run."""

    job: str | None = None
    run: str | None = None
    row: str | None = None


@dataclass(frozen=True)
class MadeCall:
    """A call to Stripe, over HTTP or through `sdk.once`. Its headers are left out, since they hold secrets."""

    number: int
    time: datetime
    service: str
    operation: str
    params: Mapping[str, Any]
    origin: Origin
    reached: bool
    status: int | None = None
    answer: str = ""


class DevWire(Wire):
    def __init__(self, account: Account, stripe_url: str) -> None:
        super().__init__(account, stripe_url)
        self.http._calls_loopback = False
        self.made: deque[MadeCall] = deque(maxlen=_CALLS_KEPT)
        self._numbers = itertools.count(1)
        self.senders: dict[str, Origin] = {}
        """By each email's message id."""
        self.down: set[str] = set()
        self.kills_after_next_effect = False

    @property
    def invocation(self) -> Invocation | None:
        """The calling invocation. A thread without one's context has none, since it may be serving a page."""
        return INVOCATION.get(None)

    def call_once(self, name: str, function: Callable[[], Any], dry: Any) -> Any:
        """Answers with the dry value. The job's function could reach anything, also in ways that no hook sees."""
        return super().call_once(name, lambda: dry, dry)

    def check_once(self, check: Callable[[], Any]) -> None:
        return None

    def _cross(self, invocation: Invocation | None, call: Call, *, deliver: Callable[[], T], **faults: Any) -> T:
        if invocation is None:
            return deliver()
        invocation.run_timers()
        invocation.check_alive()
        if call.service in self.down:
            self._note(call, None, reached=False)
            raise faults["unreachable"]
        answer = super()._cross(invocation, call, deliver=deliver, **faults)
        self._note(call, answer, reached=True)
        is_outward = call.operation == "SendEmail" or (call.service in OUTSIDE and is_effect(call))
        if is_outward and self.kills_after_next_effect and CURRENT.get(None) is not None:
            self.kills_after_next_effect = False
            invocation.kill()
        return answer

    def _note(self, call: Call, answer: Any, *, reached: bool) -> None:
        scope = CURRENT.get(None)
        origin = Origin(scope.turn.info.job, scope.turn.info.run, call.uid) if scope else Origin()
        if call.operation == "SendEmail" and reached and answer.status_code == 200:
            self.senders[json.loads(answer.content)["MessageId"]] = origin
        if call.service not in OUTSIDE:
            return
        status, body = None, b""
        if reached and call.service == "stripe":
            status, body = answer.status_code, answer.content
        elif reached and call.service == "http":
            status, body = answer.status, answer.body or b""
        what = call.service, call.operation, call.params
        self.made.append(MadeCall(next(self._numbers), datetime.now(UTC), *what, origin, reached, status, _text(body)))


def _text(body: bytes) -> str:
    try:
        return json.dumps(json.loads(body), indent=2, ensure_ascii=False)
    except ValueError:
        return body.decode(errors="replace")
