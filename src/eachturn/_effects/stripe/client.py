"""The real Stripe client, with every request passing through eachturn. Imported only by a job that uses Stripe.

Reads are made here. A row that runs again gets the answers that it got before.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl, urljoin, urlsplit

import requests
import stripe
from urllib3.exceptions import ConnectTimeoutError

from eachturn._effects.stripe import dry_answers
from eachturn._effects.stripe.answers import NoStripeAnswer, StripeAnswer, StripeRequest, read_now
from eachturn._effects.stripe.connection import new_client, secret_key
from eachturn._effects.stripe.writes import write
from eachturn._engine.deadlines import TurnControl
from eachturn._engine.scope import RowScope, entered
from eachturn._model.encoding.codec import digest
from eachturn._store.runtime import Runtime, forget_secrets
from eachturn.errors import SetupError, Signal


def read(scope: RowScope, request: StripeRequest) -> StripeAnswer:
    if scope.turn.info.is_dry and (made_up := dry_answers.recalled(scope, request.path)):
        return made_up
    live: list[StripeAnswer] = []

    def fetch() -> list[Any]:
        live.append(answer := read_now(scope, request))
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
            read_now(scope, request).body,
            object_hook=lambda one: secrets.update({str(one.get("id")): one.get("client_secret")}),
        )

    def restored(one: dict[str, Any]) -> dict[str, Any]:
        return one | {"client_secret": secrets.get(str(one.get("id")))} if "client_secret" in one else one

    return StripeAnswer(kept.status, json.dumps(json.loads(kept.body, object_hook=restored)))


_READS = ("get", "head")


def client(scope: RowScope, connection: str) -> stripe.StripeClient:
    runtime = scope.runtime
    key = secret_key(runtime, connection)
    # Three tries must fit inside the row's time limit.
    patience = min(20, max(1, scope.control.row_timeout / 4))
    http = runtime.once(("stripe http", connection, patience), lambda: _Guarded(runtime, connection, patience))
    http.turn = scope.control
    return runtime.once(("stripe", connection, key, patience), lambda: new_client(runtime, key, http))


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

        def ask(method: str, url: str, headers: dict[str, str], data: Any) -> StripeAnswer | NoStripeAnswer:
            try:
                body, status, replied = self.request(method, url, headers, data)
            except stripe.APIConnectionError as error:
                return NoStripeAnswer(error, left=not _never_connected(error))
            return StripeAnswer(status, body.decode(errors="replace"), replied)

        params = _params(url, headers, post_data)
        account = [headers.get("Stripe-Account"), headers.get("Stripe-Context")]
        request = StripeRequest(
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
        if isinstance(answer, NoStripeAnswer):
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
