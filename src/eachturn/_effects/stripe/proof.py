"""Checking the operator's word that a Stripe write happened, against the object that Stripe has."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from eachturn._effects.stripe.answers import StripeAnswer
from eachturn._model.encoding.codec import digest
from eachturn._model.entries import Entry
from eachturn._store.runtime import Runtime
from eachturn.errors import refusal

# Parameters that come back unchanged on the object that they made.
_ECHOED = re.compile(r"amount|currency|customer|destination|charge|payment_intent|description|metadata\[[^]]*\]")
_DID_NOT_PAY = ("canceled", "failed", "requires_payment_method")
_CLOCK_SKEW = 300


def checks(params: Mapping[str, Any]) -> dict[str, str]:
    """Returns a digest of each parameter to compare later, so that the log need not hold a customer's details."""
    return {name: _digest(value) for name, value in params.items() if _ECHOED.fullmatch(name) and value != ""}


def _digest(value: Any) -> str:
    return digest(str(value).lower())[:8]


def fetch(runtime: Runtime, entry: Entry, service_id: str | None) -> StripeAnswer:
    """Returns the object with this id, or raises if it cannot be what the entry's call made."""
    from eachturn._effects.stripe.connection import get

    method, _, path = str(entry.request).partition(" ")
    if method == "DELETE":
        return StripeAnswer(200, json.dumps({"id": path.rpartition("/")[2], "deleted": True}))
    if not service_id:
        reason = f"Settling {entry.request} as having happened needs Stripe's id of what it made or changed."
        raise refusal("NOT_THAT_CALL", reason, "Give it as `id`.")
    before, named, _ = f"{path}/".partition(f"/{service_id}/")
    answer = get(runtime, entry.connection, entry.account, f"{before.rstrip('/')}/{service_id}")
    if fault := _fault(entry, answer, is_new=not named):
        raise refusal(
            "NOT_THAT_CALL",
            f"{service_id} cannot be what {entry.request} made: {fault}. Nothing was settled. Check the id.",
        )
    return answer


def _fault(entry: Entry, answer: StripeAnswer, *, is_new: bool) -> str | None:
    if answer.status >= 400:
        return f"Stripe answers {answer.status} when asked for it"
    found = answer.parsed()
    if entry.made and found.get("id") != (made := StripeAnswer(200, entry.answer or "").parsed().get("id")):
        return f"Stripe answered that call with {made}"
    fields = found | {f"metadata[{name}]": value for name, value in (found.get("metadata") or {}).items()}
    for name, wanted in entry.checks.items():
        if (name in fields or name.startswith("metadata")) and _digest(fields.get(name)) != wanted:
            return f"its {name} is not what the call gave"
    created = found.get("created")
    if is_new and isinstance(created, int) and created < (entry.asked_at or entry.at).timestamp() - _CLOCK_SKEW:
        return "it is older than the call"
    if is_new and found.get("status") in _DID_NOT_PAY and found.get("last_payment_error", True):
        return f"its status is {found['status']}, so settle the call as not having happened"
    return None
