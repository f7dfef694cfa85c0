"""The real Stripe client, with every request passing through eachturn. Imported only by a job that uses Stripe."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import parse_qsl, urljoin, urlsplit

import requests
import stripe
from urllib3.exceptions import ConnectTimeoutError

from eachturn._effects.secrets import forget_secrets, read_secret
from eachturn._effects.stripe.answers import Answer, NoAnswer, Request
from eachturn._effects.stripe.reads import read
from eachturn._effects.stripe.writes import write
from eachturn._engine.deadlines import TurnControl
from eachturn._engine.scope import RowScope, entered
from eachturn._model.app import declared, resolve
from eachturn._model.encoding.codec import digest
from eachturn._store import legacy
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent, SetupError, Signal

_KEY = re.compile(r"\b[sr]k_(?:org_)?(?:live|test)_\w+")
_READS = ("get", "head")


def client(scope: RowScope, connection: str) -> stripe.StripeClient:
    runtime = scope.runtime
    key = _key(runtime, connection)
    # Three tries must fit inside the row's time limit.
    patience = min(20, max(1, scope.control.row_timeout / 4))
    http = runtime.once(("stripe http", connection, patience), lambda: _Guarded(runtime, connection, patience))
    http.turn = scope.control
    return runtime.once(("stripe", connection, key, patience), lambda: _client(runtime, key, http))


def _client(runtime: Runtime, key: str, http: stripe.RequestsClient) -> stripe.StripeClient:
    stripe.enable_telemetry = False
    url = runtime.settings.stripe_url
    addresses: Any = {"api": url, "files": url, "connect": url, "meter_events": url} if url else {}
    return stripe.StripeClient(key, http_client=http, base_addresses=addresses)


def get(runtime: Runtime, connection: str | None, account: str | None, path: str) -> Answer:
    """Fetches one object outside any turn."""
    answer = Answer(404, "{}")
    for name in legacy.stripe_connections(runtime, connection):
        try:
            plain = _client(runtime, _key(runtime, name), stripe.RequestsClient(timeout=(2, 20)))
            return Answer(200, plain.raw_request("get", path, stripe_account=account).body)
        except stripe.StripeError as error:
            if not 400 <= (error.http_status or 0) < 500:
                raise BadEvent(f"Stripe gave no answer to GET {path}. Nothing was settled. Try again.") from None
            answer = Answer(error.http_status or 0, "{}")
    return answer


def _key(runtime: Runtime, connection: str) -> str:
    declaration = declared(runtime.app.stripe, connection, "Stripe connection", "stripe")
    secret_id = resolve(declaration.secret_id)
    if _KEY.search(secret_id):
        raise SetupError(f"The secret_id of {connection!r} is a Stripe key. Put it in Secrets Manager, and name that.")
    keys: set[str] = set(_KEY.findall(read_secret(runtime, secret_id, code="STRIPE_BAD_KEY")))
    if len(keys) != 1:
        fault = f"holds {len(keys)} Stripe secret keys. Store exactly one in it (sk_... or rk_...)"
    elif declaration.livemode is not None and declaration.livemode != ("_live_" in min(keys)[:12]):
        mode = "test" if declaration.livemode else "live"
        fault = f"holds a {mode} key, and {connection!r} has livemode={declaration.livemode}. Store the other key"
    else:
        return keys.pop()
    forget_secrets(runtime)
    raise SetupError(f"The secret {secret_id!r} {fault}.", code="STRIPE_BAD_KEY")


class _Guarded(stripe.RequestsClient):
    # The last turn to ask for this client.
    turn: TurnControl | None = None

    def __init__(self, runtime: Runtime, connection: str, patience: float) -> None:
        super().__init__(timeout=(2, patience))
        self._runtime = runtime
        self._connection = connection

    def request_with_retries(
        self, method: str, url: str, headers: Mapping[str, str], post_data: Any = None, *_: Any, **__: Any
    ) -> tuple[Any, int, Mapping[str, str]]:
        # The SDK has already put a random key on the request.
        unkeyed = {name: value for name, value in headers.items() if name.lower() != "idempotency-key"}

        def ask(method: str, url: str, headers: dict[str, str], data: Any) -> Answer | NoAnswer:
            try:
                body, status, replied = self.request(method, url, headers, data)
            except stripe.APIConnectionError as error:
                return NoAnswer(error, left=not _never_connected(error))
            return Answer(status, body.decode(errors="replace"), replied)

        params = _params(url, headers, post_data)
        account = [headers.get("Stripe-Account"), headers.get("Stripe-Context")]
        request = Request(
            connection=self._connection,
            account=account[0] or account[1],
            method=method.upper(),
            path=urlsplit(url).path,
            params=params,
            fingerprint=digest(self._connection, account, params),
            given_key=headers.get("Idempotency-Key") if method.lower() == "post" else None,
            send=lambda key: ask(method, url, unkeyed | _key_header(key), post_data),
            fetch=lambda path: ask("get", urljoin(url, path), unkeyed, None),
        )
        with entered(self.turn) as scope:
            try:
                answer = (read if method.lower() in _READS else write)(scope, request)
            except Signal:
                # The turn is over, perhaps for a revoked key. Its retry must see the replacement.
                forget_secrets(self._runtime)
                raise
        if isinstance(answer, NoAnswer):
            raise answer.error
        return answer.body, answer.status, answer.headers

    def request_stream_with_retries(self, method: str, *args: Any, **kwargs: Any) -> Any:
        with entered(self.turn):
            if method.lower() not in _READS:
                raise SetupError("A Stripe write with a streamed answer cannot be protected. Use the ordinary call.")
        return super().request_stream_with_retries(method, *args, **kwargs)

    async def request_with_retries_async(self, *_: Any, **__: Any) -> Any:
        with entered(self.turn):
            raise SetupError(
                "Stripe's async methods cannot be protected, since a row's calls must be made in order. Use the "
                "method without `_async`, and give the loop concurrency= to make many calls at once."
            )

    request_stream_with_retries_async = request_with_retries_async


def _key_header(key: str | None) -> dict[str, str]:
    return {"Idempotency-Key": key} if key else {}


def _never_connected(error: BaseException) -> bool:
    cause = error.__cause__ or error.__context__
    reason = getattr(cause.args[0], "reason", None) if isinstance(cause, requests.ConnectionError) else None
    # urllib3's refused connection and failed look-up are both kinds of its ConnectTimeoutError.
    return isinstance(cause, requests.ConnectTimeout) or isinstance(reason, ConnectTimeoutError)


def _params(url: str, headers: Mapping[str, str], body: Any) -> dict[str, Any]:
    params: dict[str, Any] = dict(parse_qsl(urlsplit(url).query, keep_blank_values=True))
    kind, _, boundary = headers.get("Content-Type", "").partition("; boundary=")
    if boundary:
        return params | {"file": digest(body.replace(boundary.encode(), b"").hex())}
    if kind == "application/json":
        return params | dict(json.loads(body or "{}"))
    return params | dict(parse_qsl(body or "", keep_blank_values=True))
