"""Sends one try of a request: adds its credentials, checks its address and follows redirects.

The connection's secret is kept out of everything but the request itself.
"""

from __future__ import annotations

import base64
import hmac
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, quote, urlsplit

import requests
from msgspec import Struct, field
from msgspec.structs import replace
from requests.structures import CaseInsensitiveDict
from urllib3.util import parse_url

from eachturn._effects.http import transport
from eachturn._effects.http.answers import HttpAnswer, NoHttpAnswer, seconds_to_wait
from eachturn._effects.http.response import method_after, url_after
from eachturn._effects.http.transport import Adapter, Destination
from eachturn._engine.scope import RowScope
from eachturn._model.app import Http, Webhooks, resolve
from eachturn._store.runtime import Runtime, forget_secrets, read_secret
from eachturn.errors import NotMade, SetupError

_CODE = "HTTP_BAD_SECRET"
_HIDDEN = "[secret]"
# Blanking anything shorter would garble ordinary answers.
_SHORTEST = 8


class Credentials(Struct, frozen=True):
    """`url` is set if the secret is the URL. `texts` are the forms in which an answer could quote the secret."""

    url: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    texts: tuple[str, ...] = ()

    def hidden_from(self, answer: HttpAnswer) -> HttpAnswer:
        headers = {name: value for name, value in answer.headers.items() if name.lower() != "set-cookie"}
        body, redirects, reason = answer.body, answer.redirects, answer.reason
        for text in sorted((text for text in self.texts if len(text) >= _SHORTEST), key=len, reverse=True):
            for form in (text, text.replace("/", "\\/"), quote(text, safe="")):
                headers = {name: value.replace(form, _HIDDEN) for name, value in headers.items()}
                body = body and body.replace(form.encode(), _HIDDEN.encode())
                redirects = [(status, location.replace(form, _HIDDEN)) for status, location in redirects]
                reason = reason and reason.replace(form, _HIDDEN)
        return replace(answer, headers=headers, body=body, redirects=redirects, reason=reason)


def secret_of(runtime: Runtime, name: str, connection: Http | Webhooks) -> str | None:
    if connection.secret_id is None:
        return None
    secret_id = resolve(connection.secret_id)
    if "://" in secret_id or secret_id.startswith("whsec_"):
        raise SetupError(f"The secret_id of {name!r} is the secret itself. Put it in Secrets Manager, and name that.")
    return read_secret(runtime, secret_id, code=_CODE).strip()


def credentials(runtime: Runtime, name: str, connection: Http) -> Credentials:
    if (secret := secret_of(runtime, name, connection)) is None:
        return Credentials()
    if secret.startswith("{") or not re.fullmatch(r"[ -~]+", secret):
        raise bad_secret(runtime, name, "is JSON, or not one line of ASCII. Store the value alone, as plain text")
    if connection.base_url is None:
        if not re.fullmatch(r"https?://[^\s/]+\S*", secret):
            raise bad_secret(runtime, name, "is not a URL. Store the whole URL, or give the connection a base_url")
        return Credentials(secret, texts=secrets_in(secret))
    match connection.secret_as.lower():
        case "bearer":
            return Credentials(headers={"Authorization": f"Bearer {secret}"}, texts=(secret,))
        case "basic":
            if ":" not in secret:
                raise bad_secret(runtime, name, "has no colon. Store it as user:password")
            encoded, (user, _, password) = base64.b64encode(secret.encode()).decode(), secret.partition(":")
            return Credentials(headers={"Authorization": f"Basic {encoded}"}, texts=(encoded, password or user))
    return Credentials(headers={connection.secret_as: secret}, texts=(secret,))


def secrets_in(url: str) -> tuple[str, ...]:
    """The parts of a secret URL that could be its token. A plain word in its path is not one."""
    parts = urlsplit(url)
    pieces = [*parts.path.split("/"), *(value for _, value in parse_qsl(parts.query))]
    return url, parts.path, parts.query, *(piece for piece in pieces if not re.fullmatch(r"[a-z_-]{1,15}", piece))


def bad_secret(runtime: Runtime, name: str, fault: str) -> SetupError:
    forget_secrets(runtime)
    return SetupError(f"The secret of the connection {name!r} {fault}.", code=_CODE)


def signing_keys(secret: object) -> list[bytes]:
    """Returns the keys in a webhook secret, or none if it is malformed. It holds two while one replaces the other."""
    try:
        parts = [part.removeprefix("whsec_") for part in secret.split()] if isinstance(secret, str) else []
        keys = [base64.b64decode(part + "=" * (-len(part) % 4), validate=True) for part in parts]
    except ValueError:
        return []
    return keys if all(keys) else []


def signature_headers(keys: list[bytes], message_id: str, sent_at: int, body: bytes) -> dict[str, str]:
    """The headers of the Standard Webhooks specification."""
    signed = f"{message_id}.{sent_at}.".encode() + body
    signatures = (f"v1,{base64.b64encode(hmac.digest(key, signed, 'sha256')).decode()}" for key in keys)
    return {"webhook-id": message_id, "webhook-timestamp": str(sent_at), "webhook-signature": " ".join(signatures)}


#: Calls: An HTTP request follows up to {count} redirects.
_MOST_REDIRECTS = 5
# The only redirects that a write follows: they say that it was not acted on, and should be sent again unchanged.
_KEEPING_METHOD = (307, 308)
_MOVED = (301, 302, 303, *_KEEPING_METHOD)
# How a service says that a secret URL has been revoked.
_REVOKED = (401, 403, 404, 410)
_FOR_ANY_ORIGIN = ("accept", "accept-encoding", "content-length", "content-type", "user-agent")
_RESOLVE_SECONDS = 5
_PORTS = {"http": 80, "https": 443}

Origin = tuple[str, str, int]


def origin_of(url: str) -> Origin | None:
    """Returns the scheme, host and port as urllib3 reads them, or None for what is not an HTTP URL."""
    with suppress(ValueError):
        parts = parse_url(url)
        if parts.scheme in _PORTS and parts.host:
            return str(parts.scheme), parts.host.strip("[]"), parts.port or _PORTS[str(parts.scheme)]
    return None


@dataclass(kw_only=True)
class Sender:
    scope: RowScope
    connection: Http | Webhooks
    request: requests.PreparedRequest
    url: str
    # The origin that the app itself named. Any other must be public, or allowed.
    trusted: Origin | None
    credentials: Credentials
    signing_keys: list[bytes]
    is_read: bool
    patience: float
    follows: bool
    options: dict[str, Any]

    def send(self, token: str | None, message_id: str) -> HttpAnswer | NoHttpAnswer:
        request, first, clock = self.request.copy(), origin_of(self.url), self.scope.control.clock
        headers = CaseInsensitiveDict(request.headers)
        headers.update(self.credentials.headers)
        if token and isinstance(self.connection, Http) and self.connection.idempotency_header:
            headers[self.connection.idempotency_header] = token
        body = request.body if isinstance(request.body, bytes) else b""
        signed = signature_headers(self.signing_keys, message_id, int(clock()), body) if self.signing_keys else {}
        url, until = self.url, clock() + self.patience
        redirects: list[tuple[int, str]] = []
        for _ in range(_MOST_REDIRECTS + 1):
            if (origin := origin_of(url)) is None:
                return NoHttpAnswer("its address is not an http or https URL", left=False, code="HTTP_REFUSED")
            kept = {name: headers[name] for name in headers if origin == first or name.lower() in _FOR_ANY_ORIGIN}
            request.url, request.headers = url, CaseInsensitiveDict(kept | signed)
            answer = self._hop(request, origin, min(self.patience, max(0.1, round(until - clock(), 1))), bool(token))
            if isinstance(answer, NoHttpAnswer):
                # A failure at another origin, after a redirect, does not mean that this connection's service is down.
                is_elsewhere = origin != first and (self.is_read or not answer.left)
                return replace(answer, code=answer.code or NotMade.code) if is_elsewhere else answer
            replied = CaseInsensitiveDict(answer.headers)
            moved = answer.status in (_MOVED if self.is_read else _KEEPING_METHOD) and "Location" in replied
            if not (moved and self.follows):
                answer = replace(answer, redirects=redirects)
                return self._judged(answer, replied.get("Retry-After", ""), is_own=origin == first)
            redirects.append((answer.status, replied["Location"]))
            url = url_after(url, replied["Location"])
            if answer.status not in _KEEPING_METHOD:
                request.method, request.body = method_after(request.method, answer.status), None
                for name in ("Content-Length", "Content-Type"):
                    headers.pop(name, None)
        return NoHttpAnswer(f"it was redirected more than {_MOST_REDIRECTS} times", left=False, code="HTTP_REFUSED")

    def _hop(
        self, request: requests.PreparedRequest, origin: Origin, patience: float, has_token: bool
    ) -> HttpAnswer | NoHttpAnswer:
        network = self.scope.runtime.transport
        route = Destination(patience=patience, max_bytes=self.connection.max_bytes, options=self.options)
        if origin == self.trusted:
            pool = self.scope.turn.state(_Pooled).adapter if self.is_read or has_token else None
            return network.send_http(transport.deliver, request, replace(route, pool=pool))
        _, host, port = origin
        began = self.scope.control.clock()
        try:
            found = transport.in_background(partial(network.resolve, host, port)).result(
                min(_RESOLVE_SECONDS, patience)
            )
        except TimeoutError:
            return NoHttpAnswer("its name did not resolve in time", left=False)
        route = replace(route, patience=max(0.1, round(patience - (self.scope.control.clock() - began), 1)))
        allow = self.connection.allow if isinstance(self.connection, Webhooks) else ()
        if not all(transport.is_allowed(address, allow) for address in found):
            return NoHttpAnswer("it leads to an address that is not public", left=False, code="HTTP_REFUSED")
        request.headers["Host"] = urlsplit(request.url or "").netloc.rpartition("@")[2]
        # A proxy would look the name up again.
        direct: dict[str, Any] = self.options | {"proxies": {}}
        answer: HttpAnswer | NoHttpAnswer = NoHttpAnswer("its name does not resolve", left=False)
        for address in found[:4]:
            answer = network.send_http(transport.deliver, request, replace(route, address=address, options=direct))
            if isinstance(answer, HttpAnswer) or answer.left:
                break
        return answer

    def _judged(self, answer: HttpAnswer, retry_after: str, *, is_own: bool) -> HttpAnswer:
        answer = replace(answer, retry_after=seconds_to_wait(retry_after, self.scope.control.clock()))
        is_revoked = self.url == self.credentials.url and answer.status in _REVOKED
        # A 401 may be for a customer's token that the job sent beside the secret.
        has_another = "Authorization" in self.request.headers and "Authorization" not in self.credentials.headers
        has_secret = bool(self.credentials.url or self.credentials.headers) and not has_another
        refuses_secret = is_own and (is_revoked or (has_secret and answer.status == 401))
        return self.credentials.hidden_from(replace(answer, refuses_secret=refuses_secret))


class _Pooled:
    """The connections of one turn. Lambda drops them while the function is frozen, so the next turn has its own."""

    def __init__(self) -> None:
        self.adapter = Adapter()
