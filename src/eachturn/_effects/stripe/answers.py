"""A request to Stripe, what can come back, and whose trouble a refusal is."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Mapping
from typing import Any

from msgspec import Struct, field

from eachturn._engine.scope import RowScope
from eachturn._model.encoding.values import without_secrets
from eachturn.errors import FailTurn, Hold, Signal

DRY_ID = "dry_run_"


class StripeAnswer(Struct, frozen=True):
    status: int
    body: str
    headers: Mapping[str, str] = field(default_factory=dict)

    def parsed(self) -> dict[str, Any]:
        """Returns the body less its client secrets, or nothing if it is not Stripe's."""
        try:
            body = json.loads(self.body, object_hook=without_secrets)
        except ValueError:
            return {}
        return body if isinstance(body, dict) else {}

    @property
    def error(self) -> dict[str, Any]:
        error = self.parsed().get("error") if self.status >= 400 else None
        return error if isinstance(error, dict) else {}

    @property
    def subject(self) -> dict[str, Any]:
        """The object that was made or changed. For a decline, the payment that it left behind, if any."""
        found = self.parsed() if self.status < 400 else self.error.get("payment_intent")
        return found if isinstance(found, dict) else {}

    @property
    def should_retry(self) -> bool:
        """Whether Stripe asks for a failed request to be repeated under the same key, whatever its status."""
        return self.status >= 400 and self.headers.get("Stripe-Should-Retry") == "true"


class NoStripeAnswer(Struct, frozen=True):
    error: Exception
    left: bool


class StripeRequest(Struct, frozen=True, kw_only=True):
    connection: str
    # The connected account that the call is made for, if any.
    account: str | None
    method: str
    path: str
    params: dict[str, Any]
    fingerprint: str
    # The `idempotency_key` that the job gave, or the random one that Stripe's SDK made.
    given_key: str | None
    send: Callable[[str | None], StripeAnswer | NoStripeAnswer]
    # Reads another path, for the same account.
    fetch: Callable[[str], StripeAnswer | NoStripeAnswer]

    def __str__(self) -> str:
        return f"{self.method} {self.path}"


def service_trouble(request: StripeRequest, answer: StripeAnswer | NoStripeAnswer) -> tuple[int, Signal] | None:
    """Returns how many tries to make, and how the turn then ends, when Stripe did not even start on a request."""
    if isinstance(answer, NoStripeAnswer):
        unreachable = FailTurn("Stripe cannot be reached. Check the function's network.", code="STRIPE_UNREACHABLE")
        return None if answer.left else (3, unreachable)
    of_one_account = answer.error.get("code") == "account_invalid" or (answer.status == 403 and request.account)
    if answer.status in (401, 403) and not of_one_account:
        remedy = "Put a valid API key, with the permissions that the job needs, into the secret."
        reason = f"Stripe refuses the API key ({answer.status}) for {request}."
        return 1, FailTurn(f"{reason} {remedy}", code="STRIPE_BAD_KEY")
    is_busy = answer.status in (409, 429) or (answer.should_retry and answer.status < 500)
    if (is_busy and not is_mismatch(request, answer)) or answer.error.get("code") == "rate_limit":
        return 6, Hold(30, "Stripe is throttling the job, or is still busy with its last call.", code="STRIPE_BUSY")
    return None


def read_now(scope: RowScope, request: StripeRequest) -> StripeAnswer:
    """Makes a read, and tries it again if Stripe has trouble. Trouble that lasts ends the turn."""
    for tries in itertools.count(1):
        answer = request.send(None)
        trouble = service_trouble(request, answer)
        if trouble is None and not isinstance(answer, NoStripeAnswer) and answer.status < 500:
            return answer
        most, signal = trouble or (
            3,
            FailTurn(f"Stripe gave no answer to {request}, three times.", code="CALLS_UNANSWERED"),
        )
        if tries >= most:
            break
        scope.wait_until(scope.control.clock() + 0.25 * 2**tries)
    raise scope.end_turn(signal)


def is_mismatch(request: StripeRequest, answer: StripeAnswer) -> bool:
    """Whether Stripe knows the key with other parameters. A 409 says so in v2, and means "still busy" in v1."""
    said = "idempotency_error" in (answer.error.get("type"), answer.error.get("code"))
    in_flight = answer.error.get("code") == "idempotency_key_in_use"
    return said and not in_flight and (answer.status != 409 or request.path.startswith("/v2/"))
