"""Reading from Stripe. A row that runs again gets the answers that it got before."""

from __future__ import annotations

import itertools
import json
from contextlib import suppress
from typing import Any

from eachturn._effects.stripe import dry_answers
from eachturn._effects.stripe.answers import NoStripeAnswer, StripeAnswer, StripeRequest, service_trouble
from eachturn._engine.scope import RowScope
from eachturn.errors import FailTurn


def read(scope: RowScope, request: StripeRequest) -> StripeAnswer:
    if scope.turn.info.is_dry and (made_up := dry_answers.recalled(scope, request.path)):
        return made_up
    live: list[StripeAnswer] = []

    def fetch() -> list[Any]:
        live.append(answer := _ask(scope, request))
        return [answer.status, answer.parsed()]

    name = scope.history.name("stripe", request.path, request.fingerprint)
    status, body = scope.history.read(name, fetch, path=request.path)
    return live[0] if live else _with_secrets(scope, request, StripeAnswer(status, json.dumps(body)))


def _with_secrets(scope: RowScope, request: StripeRequest, kept: StripeAnswer) -> StripeAnswer:
    """The journal holds no client secret, so those of a kept answer are asked for again."""
    if '"client_secret"' not in kept.body:
        return kept
    secrets: dict[str, Any] = {}
    with suppress(ValueError):
        json.loads(
            _ask(scope, request).body,
            object_hook=lambda one: secrets.update({str(one.get("id")): one.get("client_secret")}),
        )

    def restored(one: dict[str, Any]) -> dict[str, Any]:
        return one | {"client_secret": secrets.get(str(one.get("id")))} if "client_secret" in one else one

    return StripeAnswer(kept.status, json.dumps(json.loads(kept.body, object_hook=restored)))


def _ask(scope: RowScope, request: StripeRequest) -> StripeAnswer:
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
