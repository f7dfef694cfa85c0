"""A Stripe on loopback for the real SDK, with Stripe's rules for idempotency keys and a ledger of its own."""

import email.policy
import hashlib
import json
import re
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer
from typing import Any, Literal, Self
from urllib.parse import parse_qsl, urlsplit

from eachturn.testing.invocation import Record
from eachturn.testing.stripe_objects import Answer, Malformed, StripeObjects, error


def flat_params(content_type: str, body: bytes | str | None, query: str) -> dict[str, Any]:
    """By their names on the wire, such as `metadata[order]`. A file is given as its name, size and digest."""
    data = body.encode() if isinstance(body, str) else body or b""
    if data and content_type.startswith("application/json"):
        return dict(json.loads(data))
    if content_type.startswith("multipart/"):
        form = email.message_from_bytes(
            f"Content-Type: {content_type}\r\n\r\n".encode() + data, policy=email.policy.HTTP
        )
        return {str(part.get_param("name", header="Content-Disposition")): _part(part) for part in form.iter_parts()}
    return dict(parse_qsl(data.decode() or query, keep_blank_values=True))


def nested_params(content_type: str, body: bytes, query: str) -> dict[str, Any]:
    """`a[b]=1&c[0]=x` as `{"a": {"b": "1"}, "c": ["x"]}`."""
    flat = flat_params(content_type, body, query)
    if body and content_type.startswith("application/json"):
        return flat
    params: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, last = re.findall(r"[^\[\]]+", name)
        node = params
        for parent in parents:
            node = node.setdefault(parent, {})
        node[last] = value == "true" if value in ("true", "false") and "metadata" not in parents else value
    return {name: _with_lists(value) for name, value in params.items()}


def _part(part: Any) -> Any:
    content = part.get_payload(decode=True)
    if part.get_filename() is None:
        return content.decode()
    return {"filename": part.get_filename(), "size": len(content), "sha256": hashlib.sha256(content).hexdigest()}


def _with_lists(node: Any) -> Any:
    if not isinstance(node, dict):
        return node
    values = {name: _with_lists(value) for name, value in node.items()}
    return list(values.values()) if list(node) == [str(index) for index in range(len(node))] else values


KEY_SECONDS = 86_400
V2_KEY_SECONDS = 30 * KEY_SECONDS

Forced = Literal[401, 409, 429, 500, "lost"]
_ERRORS: dict[Forced, Answer] = {
    401: error(401, "invalid_request_error", None, "Invalid API Key provided."),
    409: error(409, "idempotency_error", "idempotency_key_in_use", "Another request with this key is in progress."),
    429: error(429, "invalid_request_error", "rate_limit", "Too many requests."),
    500: error(500, "api_error", None, "An unknown error occurred."),
}
_MISMATCH = "This idempotency key was first used with other parameters."


@dataclass
class StripeCall:
    """One request that the Stripe server got. `key` is its idempotency key."""

    method: str
    path: str
    params: dict[str, Any]
    key: str | None
    status: int | None = None
    replayed: bool = False
    account: str | None = None
    """The connected account that the request was made for."""


@dataclass
class _Kept:
    first: StripeCall
    expires: float
    answer: tuple[int, str] | None = None
    runs_again: bool = False


class StripeServer:
    """A Stripe server on loopback, which is `stack.stripe`. On its own, it serves at `url` inside a `with` block.

    It makes, changes, lists, retrieves and deletes objects of any kind, in v1 and v2, and takes file uploads. It checks
    few parameters, and connected accounts share its objects. Any API key that begins with `sk_` or `rk_` is good until
    `revoked` is set.

    - A PaymentIntent succeeds, unless its payment method is `pm_card_chargeDeclined`. See also `strict`.
    - A v1 POST under a used idempotency key gets the first answer for 24 hours, an error too, unless that request was
      malformed or got a 401 or 429. Other parameters get a 400. Each connected account has its own keys.
    - A v2 POST or DELETE under a used idempotency key gets a success again for 30 days, and a failed request runs
      again. Other parameters get a 409.
    - A repeated v1 DELETE answers `resource_missing`.
    - A refund is refused past the amount of a payment that the server holds.
    """

    def __init__(self, port: int = 0) -> None:
        self.calls: list[StripeCall] = []
        self.revoked = False
        self.while_in_flight: Callable[[StripeCall], object] | None = None
        """Runs after a request has taken its key and before it takes effect."""
        self._port = port
        self._objects = StripeObjects()
        self._kept: dict[tuple[str | None, str | None], _Kept] = {}
        self._forced: deque[Forced] = deque()
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        self._server = _Server(("127.0.0.1", self._port), _Handler)
        self._server.stripe = self
        self._port = self._server.server_address[1]
        self._thread = threading.Thread(target=self._server.serve_until_closing, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._server.closing = True
        # Wakes the accepting thread, which shutdown() would leave to its next poll.
        socket.create_connection(("127.0.0.1", self._port)).close()
        self._thread.join()
        self._server.server_close()

    @property
    def url(self) -> str:
        """The address at which it serves."""
        return f"http://127.0.0.1:{self._port}"

    @property
    def payments(self) -> list[Record]:
        """Each payment intent, charge or invoice that took money, in order."""
        return list(self._objects.payments)

    @property
    def money(self) -> dict[str, int]:
        """The sum of its payments, refunds, transfers, payouts and top-ups, by currency: `{"usd": 4900}`."""
        with self._lock:
            return dict(self._objects.money)

    @property
    def strict(self) -> bool:
        """Set it to have PaymentIntents treated as Stripe would treat them.

        - It answers 400 to one with no `payment_method`, one with a saved method but not its `customer`, and one with
          neither `off_session` nor `return_url`, unless redirects are ruled out.
        - `pm_usBankAccount_processing` leaves it `processing`.
        - `pm_card_authenticationRequired` leaves it `requires_action` or, with `off_session`, gets a 402.
        - A method from `add("payment_methods", id="pm_1", outcome="requires_action")` leaves it with that status.
        """
        return self._objects.strict

    @strict.setter
    def strict(self, strict: bool) -> None:
        self._objects.strict = strict

    @property
    def balance(self) -> int | None:
        """What transfers and payouts may still take, in any currency. Set it to impose a limit."""
        return self._objects.balance

    @balance.setter
    def balance(self, amount: int | None) -> None:
        self._objects.balance = amount

    def add(self, resource: str, /, **fields: Any) -> Record:
        """Put an object there, as in `add("subscriptions", status="past_due")`."""
        with self._lock:
            return self._objects.add(resource, fields)

    def objects(self, resource: str) -> list[Record]:
        """The objects that it holds of one kind, as in `objects("invoices")`."""
        with self._lock:
            return list(self._objects.by_resource.get(resource, {}).values())

    def force(self, *answers: Forced) -> None:
        """Decide the next requests' answers, in order.

        A status has no effect on any object, and only a 500 is kept under its key, in v1. A "lost" request takes
        effect and its connection is closed unanswered.
        """
        for answer in answers:
            if answer != "lost" and answer not in _ERRORS:
                raise ValueError(f"Stripe cannot be forced to answer {answer!r}. Use 401, 409, 429, 500 or 'lost'.")
        self._forced.extend(answers)

    def _serve(self, call: StripeCall, authorization: str) -> str | None:
        with self._lock:
            self.calls.append(call)
            forced = self._forced.popleft() if self._forced else None
        if self.revoked or not authorization.startswith(("Bearer sk_", "Bearer rk_")):
            forced = 401
        call.status, body = self._answer(call, forced)
        return None if forced == "lost" else body

    def _answer(self, call: StripeCall, forced: Forced | None) -> tuple[int, str]:
        if forced is not None and forced in (401, 409, 429):
            return _encode(_ERRORS[forced])
        is_v2, key = call.path.startswith("/v2/"), (call.account, call.key)
        is_keyed = call.key and call.method in (("POST", "DELETE") if is_v2 else ("POST",))
        with self._lock:
            kept = self._kept.get(key) if is_keyed else None
            if kept and time.time() < kept.expires:
                if (kept.first.method, kept.first.path, kept.first.params) != (call.method, call.path, call.params):
                    return _encode(
                        error(
                            409 if is_v2 else 400,
                            "idempotency_error",
                            "idempotency_error" if is_v2 else None,
                            _MISMATCH,
                        )
                    )
                call.replayed = kept.answer is not None
                if not kept.runs_again:
                    return kept.answer or _encode(_ERRORS[409])
            kept = _Kept(call, time.time() + (V2_KEY_SECONDS if is_v2 else KEY_SECONDS))
            if is_keyed:
                self._kept[key] = kept
        if self.while_in_flight:
            self.while_in_flight(call)
        with self._lock:
            try:
                answer = _ERRORS[500] if forced == 500 else self._objects.answer(call.method, call.path, call.params)
            except Malformed as malformed:
                if is_keyed:
                    self._kept.pop(key, None)
                return _encode(malformed.answer)
            kept.runs_again = is_v2 and answer[0] >= 400
            kept.answer = None if kept.runs_again else _encode(answer)
            return _encode(answer)


def _encode(answer: Answer) -> tuple[int, str]:
    return answer[0], json.dumps(answer[1])


class _Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 128
    closing = False
    stripe: StripeServer

    def serve_until_closing(self) -> None:
        while not self.closing:
            self.handle_request()


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        url = urlsplit(self.path)
        length = int(self.headers.get("Content-Length", 0))
        form = self.rfile.read(length)
        if len(form) < length:
            return
        params = nested_params(self.headers.get("Content-Type", ""), form, url.query)
        call = StripeCall(self.command, url.path, params, self.headers.get("Idempotency-Key"))
        call.account = self.headers.get("Stripe-Account") or self.headers.get("Stripe-Context")
        body = self.server.stripe._serve(call, self.headers.get("Authorization", ""))
        if body is None or call.status is None:
            return
        self.send_response(call.status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        if call.replayed:
            self.send_header("Idempotent-Replayed", "true")
        if call.status == 500:
            self.send_header("Stripe-Should-Retry", "false")
        # The caller may have been killed.
        with suppress(ConnectionError):
            self.end_headers()
            self.wfile.write(body.encode())

    do_GET = do_DELETE = do_POST

    def log_message(self, format: str, *args: Any) -> None:
        pass
