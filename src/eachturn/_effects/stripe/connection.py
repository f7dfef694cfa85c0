"""A Stripe connection's key, and a client that uses it. Importing this imports Stripe."""

from __future__ import annotations

import re
from typing import Any

import stripe

from eachturn._effects.stripe.answers import StripeAnswer
from eachturn._model.app import declared, resolve
from eachturn._store import legacy
from eachturn._store.runtime import Runtime, forget_secrets, read_secret
from eachturn.errors import BadEvent, SetupError

_KEY = re.compile(r"\b[sr]k_(?:org_)?(?:live|test)_\w+")


def new_client(runtime: Runtime, key: str, http: stripe.RequestsClient) -> stripe.StripeClient:
    stripe.enable_telemetry = False
    url = runtime.settings.stripe_url
    addresses: Any = {"api": url, "files": url, "connect": url, "meter_events": url} if url else {}
    return stripe.StripeClient(key, http_client=http, base_addresses=addresses)


def get(runtime: Runtime, connection: str | None, account: str | None, path: str) -> StripeAnswer:
    """Fetches one object outside any turn."""
    answer = StripeAnswer(404, "{}")
    for name in legacy.stripe_connections(runtime, connection):
        try:
            plain = new_client(runtime, secret_key(runtime, name), stripe.RequestsClient(timeout=(2, 20)))
            return StripeAnswer(200, plain.raw_request("get", path, stripe_account=account).body)
        except stripe.StripeError as error:
            if not 400 <= (error.http_status or 0) < 500:
                raise BadEvent(f"Stripe gave no answer to GET {path}. Nothing was settled. Try again.") from None
            answer = StripeAnswer(error.http_status or 0, "{}")
    return answer


def secret_key(runtime: Runtime, connection: str) -> str:
    declaration = declared(runtime.app.stripe, connection, "Stripe connection", "stripe")
    secret_id = resolve(declaration.secret_id)
    if _KEY.search(secret_id):
        raise SetupError(f"The secret_id of {connection!r} is an API key. Put it in Secrets Manager, and name that.")
    keys: set[str] = set(_KEY.findall(read_secret(runtime, secret_id, code="STRIPE_BAD_KEY")))
    if len(keys) != 1:
        fault = f"holds {len(keys)} Stripe secret keys. Store exactly one in it (sk_... or rk_...)"
    elif declaration.livemode is not None and declaration.livemode != ("_live_" in min(keys)[:12]):
        mode = "test" if declaration.livemode else "live"
        fault = f"holds a {mode} API key, and {connection!r} has livemode={declaration.livemode}. Store the other one"
    else:
        return keys.pop()
    forget_secrets(runtime)
    raise SetupError(f"The secret {secret_id!r} {fault}.", code="STRIPE_BAD_KEY")
