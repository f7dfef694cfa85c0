"""An HTTP request as the engine sees it, what can come back, and whose trouble that is."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from typing import Any

from msgspec import Struct, field
from msgspec.structs import replace

from eachturn._engine.scope import RowScope
from eachturn._model.encoding.secrets import BLANK, blanked, is_secret
from eachturn._model.encoding.values import pack, unpack
from eachturn._model.limits import DAY, MARK_RESULT_BYTES
from eachturn.errors import FailTurn, Hold, Signal

# A longer `Retry-After` holds the run at once, so that the function is not paid to sleep.
LONGEST_WAIT = 10
_HOLD = 30
# A request that still gets a 429 this many seconds after its first one fails its row.
_LONGEST_THROTTLE = 3_600
# A `Retry-After` this large is a time since 1970, and not a number of seconds to wait.
_EPOCH_SECONDS, _EPOCH_MILLISECONDS = 1e9, 1e12


class HttpAnswer(Struct, frozen=True):
    """`body` is None if it was too large to read or to keep, or broke off."""

    status: int
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes | None = b""
    retry_after: float | None = None
    # The service refused the connection's own secret.
    refuses_secret: bool = False
    # The words after the status, if they are not the standard ones.
    reason: str | None = None
    # The status and `Location` of each redirect that led here.
    redirects: Sequence[tuple[int, str]] = ()

    def as_plain(self) -> list[Any]:
        rest = [self.reason, [list(one) for one in self.redirects]] if self.reason is not None or self.redirects else []
        body = None if self.body is None else self.body.decode(errors="surrogateescape")
        return [self.status, self.headers, body, *rest]

    @classmethod
    def of_plain(
        cls, status: int, headers: dict[str, str], body: str | None, reason: str | None = None, redirects: Any = ()
    ) -> HttpAnswer:
        content = None if body is None else body.encode(errors="surrogateescape")
        return cls(status, headers, content, reason=reason, redirects=redirects)

    def without_secrets(self, fields: Sequence[str]) -> HttpAnswer:
        """Returns the answer as it may be stored. `fields` are the connection's own secret fields."""
        headers = {
            name: BLANK if is_secret(name, fields) else blanked(one, fields) for name, one in self.headers.items()
        }
        body = self.body and blanked(self.body.decode(errors="surrogateescape"), fields).encode(
            errors="surrogateescape"
        )
        redirects = [(status, blanked(location, fields)) for status, location in self.redirects]
        return replace(self, headers=headers, body=body, redirects=redirects)

    @property
    def lacks_secrets(self) -> bool:
        texts = [*self.headers.values(), *(location for _, location in self.redirects)]
        return BLANK.encode() in (self.body or b"") or any(BLANK in one for one in texts)

    def with_secrets_of(self, fresh: HttpAnswer, fields: Sequence[str]) -> HttpAnswer:
        """Returns this stored answer with the secrets that the same read has just given.

        If the rest has changed, only top-level fields are filled in: a list may now have another's secret in a place.
        """
        if fresh.status != self.status:
            return self
        if fresh.without_secrets(fields).body == self.body:
            return fresh
        with suppress(ValueError):
            old, new = json.loads(self.body or b""), json.loads(fresh.body or b"")
            if isinstance(old, dict) and isinstance(new, dict) and old.get("id") == new.get("id"):
                found = {name: new[name] for name in old if old[name] == BLANK and name in new}
                return replace(self, body=json.dumps(old | found).encode()) if found else self
        return self

    def kept(self) -> str:
        """Returns the answer as the log keeps it: whole if it fits, and otherwise only its status."""
        whole = pack(self.as_plain())
        return whole if len(whole) <= MARK_RESULT_BYTES else pack([self.status, {}, None])

    @classmethod
    def of_kept(cls, text: str) -> HttpAnswer:
        return cls.of_plain(*unpack(text))


class NoHttpAnswer(Struct, frozen=True):
    """`cause` never quotes the URL. `code` is set when the trouble is the row's, and not the connection's."""

    cause: str
    left: bool
    code: str | None = None


class HttpRequest(Struct, frozen=True, kw_only=True):
    connection: str
    # The address is a customer's, so its troubles are the row's alone.
    is_customers: bool
    method: str
    # The address for people, which holds no query and no secret, and the address as the journal knows it.
    shown_url: str
    path: str
    fingerprint: str
    body: bytes
    rate: float | None
    token_window: float | None
    # The job's own value for the connection's idempotency header.
    given_token: str | None
    secret_fields: Sequence[str]
    # The most seconds that one try can take.
    patience: float
    # Sends the request once. It takes the idempotency token, and the id that stays the same in every try.
    send: Callable[[str | None, str], HttpAnswer | NoHttpAnswer]

    def __str__(self) -> str:
        return f"{self.method} {self.shown_url}"

    @property
    def pace(self) -> str:
        return f"http {self.connection}"


def service_trouble(request: HttpRequest, answer: HttpAnswer | NoHttpAnswer) -> tuple[int, Signal] | None:
    """Returns how many tries to make, and how the turn then ends, when the service did not start on a request."""
    name = repr(request.connection)
    if request.is_customers:
        return None
    if isinstance(answer, NoHttpAnswer):
        said = f"The connection {name} cannot be reached: {answer.cause}. Check its address and the function's network."
        return None if answer.left or answer.code else (3, FailTurn(said, code="HTTP_UNREACHABLE"))
    if answer.refuses_secret:
        said = f"The connection {name} refuses its secret ({answer.status}). Put a valid one into Secrets Manager."
        return 1, FailTurn(said, code="HTTP_BAD_SECRET")
    return None


def seconds_to_wait(retry_after: str, now: float) -> float | None:
    """Reads a `Retry-After`: seconds, a time since 1970, an HTTP date or an ISO time. The result is at most a day."""
    wait = None
    # A header that was sent twice arrives as "60, 60".
    if number := re.fullmatch(r"(\d+(?:\.\d*)?|\.\d+)s?(?:\s*,[\s\d.,]*)?", retry_after.strip()):
        wait = float(number[1])
        if wait >= _EPOCH_SECONDS:
            wait = (wait / 1000 if wait >= _EPOCH_MILLISECONDS else wait) - now
    else:
        for parse in (parsedate_to_datetime, datetime.fromisoformat):
            with suppress(ValueError, OverflowError):
                when = parse(retry_after.strip())
                wait = when.replace(tzinfo=when.tzinfo or UTC).timestamp() - now
    return None if wait is None else min(max(wait, 0), DAY)


def throttled(request: HttpRequest, answer: HttpAnswer, waited: float = 0) -> tuple[int, Signal]:
    """Returns how many tries to make, and the hold that follows. It is at least as long as the wait so far."""
    wait = answer.retry_after or 0
    said = f"The connection {request.connection!r} asks the job to wait."
    return 1 if wait > LONGEST_WAIT else 5, Hold(min(max(wait or _HOLD, waited), DAY), said, code="HTTP_BUSY")


class Throttle:
    """Times the 429s of one request across turns, so that a limit on one recipient does not hold the run for ever."""

    CAUSE = "it still answered 429 after an hour of waiting"

    def __init__(self, scope: RowScope, request: HttpRequest) -> None:
        self._scope, self._request = scope, request
        # The run is in the name, so that a retry of the failed row waits anew.
        self._name = f"throttled {scope.turn.info.run} {request.method} {request.path} {request.fingerprint}"
        self._since: float | None = None

    def _recall(self) -> None:
        """Takes the time of the first 429 from the row's notes. The last note counts."""
        while (found := self._scope.history.recall(self._name))[0]:
            self._since = found[1]

    def end(self) -> None:
        """Notes that a read has got through, so that a row which polls is not failed by a 429 hours later."""
        self._recall()
        if self._since is not None:
            self._store(None)

    def _store(self, since: float | None) -> None:
        scope, self._since = self._scope, since
        scope.history.note(self._name, since, lasts="always")
        with scope.shielded():
            scope.turn.journal.commit(scope.history)

    def after(self, answer: HttpAnswer) -> tuple[int, Signal | None]:
        """Returns how many tries a 429 gets, and the hold that follows. With no hold, the row fails."""
        scope, request = self._scope, self._request
        if scope.step is None:
            return throttled(request, answer)
        now = scope.control.clock()
        self._recall()
        if self._since is None:
            self._store(now)
        waited = now - (self._since or now)
        tries, hold = throttled(request, answer, waited)
        return tries, hold if waited < _LONGEST_THROTTLE else None


def is_throttle(request: HttpRequest, answer: HttpAnswer) -> bool:
    return answer.status == 429 and not request.is_customers


def asks_to_wait(request: HttpRequest, answer: HttpAnswer | NoHttpAnswer) -> bool:
    """Whether a service that is down has said for how long. It may still have acted on the request."""
    is_down = isinstance(answer, HttpAnswer) and answer.status == 503 and answer.retry_after is not None
    return is_down and not request.is_customers


def cause_of(answer: HttpAnswer | NoHttpAnswer) -> str:
    return answer.cause if isinstance(answer, NoHttpAnswer) else f"it answered {answer.status}"
