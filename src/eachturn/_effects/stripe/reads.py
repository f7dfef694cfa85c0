"""Reading from Stripe. A row that runs again gets the answers that it got before."""

from __future__ import annotations

import itertools
import json
from contextlib import suppress
from typing import Any

from eachturn._effects.protocol import EXECUTOR
from eachturn._effects.stripe import dry_answers
from eachturn._effects.stripe.answers import Answer, NoAnswer, Request, service_trouble
from eachturn._engine.scope import RowScope
from eachturn.errors import FailTurn


def read(scope: RowScope, request: Request) -> Answer:
    if EXECUTOR.get().is_dry and (made_up := dry_answers.recalled(scope, request.path)):
        return made_up
    journal = scope.journal
    if not journal.recording:
        return _ask(scope, request)
    name = journal.name("stripe", request.path, request.fingerprint)
    is_kept, kept = journal.recall(name)
    if is_kept:
        return _with_secrets(scope, request, Answer(kept[0], json.dumps(kept[1])))
    answer = _ask(scope, request)
    journal.record(name, [answer.status, answer.parsed()], path=request.path)
    return answer


def _with_secrets(scope: RowScope, request: Request, kept: Answer) -> Answer:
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

    return Answer(kept.status, json.dumps(json.loads(kept.body, object_hook=restored)))


def _ask(scope: RowScope, request: Request) -> Answer:
    for tries in itertools.count(1):
        answer = request.send(None)
        trouble = service_trouble(request, answer)
        if trouble is None and not isinstance(answer, NoAnswer) and answer.status < 500:
            return answer
        most, signal = trouble or (
            3,
            FailTurn(f"Stripe gave no answer to {request}, three times.", code="CALLS_UNANSWERED"),
        )
        if tries >= most:
            break
        scope.wait_until(scope.control.clock() + 0.25 * 2**tries)
    raise scope.end_turn(signal)
