"""A real `requests.Session`, with every request passing through eachturn. Imported only by a job that uses it.

Reads are made here. A row that runs again gets the answers that it got before.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import re
from contextlib import suppress
from contextvars import ContextVar
from fnmatch import fnmatchcase
from functools import partial
from types import SimpleNamespace
from typing import Any, cast
from urllib.parse import parse_qsl, urlsplit, urlunsplit

import requests
from msgspec import Struct
from msgspec.structs import asdict

from eachturn._effects.dry import DryExecutor
from eachturn._effects.effect import wait_for_slot
from eachturn._effects.http.answers import (
    HttpAnswer,
    HttpRequest,
    NoHttpAnswer,
    Throttle,
    asks_to_wait,
    is_throttle,
    service_trouble,
    throttled,
)
from eachturn._effects.http.bodies import as_json, hashed_form, with_whole_body
from eachturn._effects.http.response import Response, after_hooks
from eachturn._effects.http.sending import (
    Credentials,
    Sender,
    bad_secret,
    credentials,
    origin_of,
    secret_of,
    secrets_in,
    signing_keys,
)
from eachturn._effects.http.writes import HttpWrite
from eachturn._effects.protocol import EXECUTOR, count_unanswered
from eachturn._engine.scope import RowScope, entered
from eachturn._model.app import Http, Webhooks, declared, resolve
from eachturn._model.encoding.codec import digest
from eachturn._store.runtime import forget_secrets
from eachturn.errors import InvalidValue, NotMade, RowDiverged, SetupError, Signal

_TRIES = 3


class _Row:
    had_a_failure = False


def read(scope: RowScope, request: HttpRequest) -> HttpAnswer | NoHttpAnswer:
    live: list[HttpAnswer | NoHttpAnswer] = []
    fields = request.secret_fields

    def fetch() -> Any:
        live.append(answer := _counted(scope, request))
        return asdict(answer) if isinstance(answer, NoHttpAnswer) else answer.without_secrets(fields).as_plain()

    name = scope.history.name("http", request.method, request.path, request.fingerprint)
    # An answer's headers differ each time, as its date does.
    kept = scope.history.read(
        name, fetch, path=request.path, compared=lambda one: (one if isinstance(one, dict) else [one[0], one[2]], "")
    )
    answer = live[0] if live else NoHttpAnswer(**kept) if isinstance(kept, dict) else HttpAnswer.of_plain(*kept)
    # The journal holds no secret, so those of a recorded answer are asked for again.
    if not live and isinstance(answer, HttpAnswer) and answer.lacks_secrets:
        fresh = _counted(scope, request)
        return answer.with_secrets_of(fresh, fields) if isinstance(fresh, HttpAnswer) else fresh
    return answer


def ask_for_token(
    scope: RowScope, request: HttpRequest, grant: dict[str, Any], dry_answer: Any
) -> HttpAnswer | NoHttpAnswer:
    """Makes OAuth's request for an access token. Its answer is never stored, since it is a secret and expires."""
    spent, history = grant.get("refresh_token") or grant.get("code"), scope.history
    if spent and isinstance(dry := EXECUTOR.get(), DryExecutor):
        dry.note(
            "http_calls",
            {"row": scope.logged_uid, "connection": request.connection, "request": str(request), "body": ""},
        )
        made_up = {"access_token": "dry_run", "token_type": "Bearer", "expires_in": 3600, "refresh_token": spent}
        return HttpAnswer(200, {"Content-Type": "application/json"}, json.dumps(dry_answer or made_up).encode())
    name = f"token {request.path}"
    was_replaced, old = history.recall(name) if spent else (False, None)
    said = f"{request} has replaced the refresh token or code that it was given, so it was not sent again."
    if was_replaced and scope.step is None:
        raise SetupError(f"{said} Read the token, ask and store the new one inside ctx.job.every_turn, and resume.")
    if was_replaced and (history.is_replay or old == digest(spent)):
        raise history.fail(RowDiverged(f"{said} Read the stored token with live=True, and send retry_failed."))
    answer = _counted(scope, request)
    if not (spent and isinstance(answer, HttpAnswer) and answer.status < 300):
        return answer
    if (token := _refresh_token_in(answer)) not in ("", spent) or "code" in grant:
        history.own_writes.got_token(token)
        history.note(name, digest(spent), lasts="always")
        with scope.shielded():
            scope.turn.journal.commit(history)
    return answer


def _refresh_token_in(answer: HttpAnswer) -> str:
    text = (answer.body or b"").decode(errors="replace")
    fields = json.loads(text) if text.lstrip().startswith("{") else dict(parse_qsl(text))
    return str(fields.get("refresh_token") or "")


def _counted(scope: RowScope, request: HttpRequest) -> HttpAnswer | NoHttpAnswer:
    answer = _ask(scope, request)
    # One row's address may be all that is wrong, so a row counts once towards an outage.
    row = scope.state(_Row)
    if not request.is_customers and not (row.had_a_failure and _failed(answer)):
        row.had_a_failure |= _failed(answer)
        count_unanswered(scope, f"{request.connection!r}, for a read", unanswered=_failed(answer))
    return answer


def _failed(answer: HttpAnswer | NoHttpAnswer) -> bool:
    return answer.code in (None, "HTTP_BUSY") if isinstance(answer, NoHttpAnswer) else answer.status >= 500


def _ask(scope: RowScope, request: HttpRequest) -> HttpAnswer | NoHttpAnswer:
    clock, throttle = scope.control.clock, Throttle(scope, request)
    for tries in itertools.count(1):
        wait_for_slot(scope, request.pace, request.rate)
        answer = request.send(None, "")
        trouble: tuple[int, Signal | None] | None = service_trouble(request, answer)
        if isinstance(answer, HttpAnswer) and asks_to_wait(request, answer):
            trouble = throttled(request, answer)
        elif isinstance(answer, HttpAnswer) and is_throttle(request, answer):
            trouble = throttle.after(answer)
        if trouble is None:
            if not _failed(answer) or tries >= _TRIES or clock() + request.patience > scope.deadline:
                break
        elif tries >= trouble[0]:
            if trouble[1] is None:
                return NoHttpAnswer(Throttle.CAUSE, left=False, code="HTTP_BUSY")
            raise scope.end_turn(trouble[1])
        asked = answer.retry_after if trouble and isinstance(answer, HttpAnswer) else None
        scope.wait_until(clock() + (asked or 0.25 * 2**tries))
    throttle.end()
    return answer


_READS = ("GET", "HEAD", "OPTIONS")
# Stands for a secret URL in all that the job sees. The domain is reserved, and never resolves.
_SECRET_URL = "https://secret.invalid"
_GRANTS = re.compile(
    r"client_credentials|refresh_token|authorization_code|password|urn:ietf:params:oauth:grant-type:.+"
)
_FOREVER = float("inf")


class _Extras(Struct, frozen=True):
    """The arguments that are ours, on their way from `request` to `send`."""

    key: object = None
    dry: Any = None
    repeatable: bool = False
    signing_secret: Any = ...
    # The `json=` as the job gave it.
    json: Any = None


_NO_EXTRAS = _Extras()
_EXTRAS: ContextVar[_Extras] = ContextVar("eachturn_http_extras", default=_NO_EXTRAS)


class HttpSession(requests.Session):
    """A request also takes `key`, `dry` and `repeatable`, as `sdk.once` does. A webhook takes `signing_secret`."""

    def __init__(self, scope: RowScope, name: str) -> None:
        super().__init__()
        self._turn, self._name = scope.control, name
        self._connection = connection = declared(scope.runtime.app.http, name, "HTTP connection", "http")
        self._base = ""
        if isinstance(connection, Http):
            self._base = _SECRET_URL if connection.base_url is None else _url(name, resolve(connection.base_url))
        # A customer's address is never given a password from .netrc.
        self.trust_env = bool(self._base)
        self.headers.update(connection.headers)

    def post(self, url: Any = "", data: Any = None, json: Any = None, **options: Any) -> requests.Response:
        return self.request("POST", url, data=data, json=json, **options)

    def request(self, method: Any, url: Any = "", *args: Any, **options: Any) -> requests.Response:
        extras = _Extras(**{name: options.pop(name) for name in _Extras.__struct_fields__ if name in options})
        if extras.json is not None:
            options["json"] = as_json(extras.json)
        token = _EXTRAS.set(extras)
        try:
            return super().request(method, self._absolute(url), *args, **options)
        finally:
            _EXTRAS.reset(token)

    def prepare_request(self, request: requests.Request) -> requests.PreparedRequest:
        request.url = self._absolute(request.url)
        return super().prepare_request(request)

    def _absolute(self, url: object) -> str:
        given = url.decode(errors="replace") if isinstance(url, bytes) else url
        text = str(given).strip()
        if self._base and isinstance(given, str) and not re.match(r"https?://", text, re.IGNORECASE):
            return _joined(self._base, text)
        if origin_of(text) is None:
            raise NotMade(f"The address given to {self._name!r} is not an http or https URL.", code="HTTP_REFUSED")
        return text

    # Not an adapter, since a vendor's SDK may mount one of its own, with retries.
    def send(self, request: requests.PreparedRequest, **options: Any) -> requests.Response:
        if "proxies" not in options:
            # A request that the job prepared itself has not been given the session's settings.
            settings = self.merge_environment_settings(request.url, {}, None, None, None)
            options = {**settings, **options}
        follows = options.pop("allow_redirects", True)
        return after_hooks(request, self._respond(request, follows, **options), options)

    def _respond(self, request: requests.PreparedRequest, follows: bool, **options: Any) -> Response:
        with entered(self._turn) as scope:
            _check_headers(request)
            try:
                response = self._answer(scope, with_whole_body(request), options | {"allow_redirects": follows})
            except Signal:
                forget_secrets(scope.runtime)
                raise

        def send_again(request: requests.PreparedRequest, **options: Any) -> Response:
            response.look()
            return self._respond(request, options.pop("allow_redirects", follows), **options)

        # Digest authentication and the like answer a challenge through `response.connection.send`.
        response.connection = cast(Any, SimpleNamespace(send=send_again))
        return response

    def _answer(self, scope: RowScope, prepared: requests.PreparedRequest, options: dict[str, Any]) -> Response:
        extras, sender = _EXTRAS.get(), self._sender(scope, prepared, options)
        request = self._described(prepared, sender)
        if sender.is_read:
            grant = _grant(prepared)
            answer: HttpAnswer | NoHttpAnswer = (
                ask_for_token(scope, request, grant, as_json(extras.dry)) if grant else read(scope, request)
            )
            if isinstance(answer, HttpAnswer):
                return Response(prepared, answer)
            said = f"{request} failed: {answer.cause}."
            raise NotMade(said, code=answer.code) if answer.code else requests.ConnectionError(said)
        repeatable = extras.repeatable or (isinstance(self._connection, Http) and self._connection.repeatable)
        entry, answer = HttpWrite(scope, request, extras.key, as_json(extras.dry), repeatable=repeatable).run()
        response = Response(prepared, answer)
        if not entry.made:
            # A refusal that the job never looks at would pass for a success, so it fails the row.
            scope.doubt(entry.key, NotMade(f"{request} was refused with {answer.status}, and the job did not look."))
            response.on_look = partial(scope.doubt, entry.key, None)
        return response

    def _sender(self, scope: RowScope, request: requests.PreparedRequest, options: dict[str, Any]) -> Sender:
        connection, url = self._connection, request.url or ""
        secret, keys, trusted = Credentials(), [], None
        is_read = _EXTRAS.get().key is None and self._only_reads(request)
        if isinstance(connection, Http):
            if origin_of(url) != origin_of(self._base):
                said = f"The connection {self._name!r} calls only its own origin. Declare another for that address."
                raise NotMade(said, code="HTTP_REFUSED")
            secret = credentials(scope.runtime, self._name, connection)
        elif not is_read:
            secret, keys = Credentials(texts=secrets_in(url)), self._signing_keys(scope, connection)
        if not is_read and (redirect := resolve(connection.redirect_to or "")):
            url, secret = _under(_url(self._name, redirect), url if self._base else ""), Credentials()
        elif secret.url:
            url = _under(secret.url, url)
        if self._base or url != request.url:
            trusted = origin_of(url)
        return Sender(
            scope=scope,
            connection=connection,
            request=request,
            url=url,
            trusted=trusted,
            credentials=secret,
            signing_keys=keys,
            is_read=is_read,
            patience=min(connection.timeout, _seconds(options.get("timeout")), 0.8 * scope.control.row_timeout),
            follows=options["allow_redirects"],
            options={name: options[name] for name in ("verify", "cert", "proxies") if options.get(name) is not None},
        )

    def _only_reads(self, request: requests.PreparedRequest) -> bool:
        connection, path = self._connection, urlsplit(request.url or "").path
        if request.method in _READS or not isinstance(connection, Http):
            return request.method in _READS
        if _grant(request):
            return True
        below = path.removeprefix(urlsplit(self._base).path.rstrip("/"))
        return any(fnmatchcase(one, f"/{pattern.lstrip('/')}") for pattern in connection.reads for one in (path, below))

    def _signing_keys(self, scope: RowScope, connection: Webhooks) -> list[bytes]:
        remedy = "Store it as whsec_ and then base64"
        if (given := _EXTRAS.get().signing_secret) is not ...:
            if keys := signing_keys(given):
                return keys
            raise NotMade(f"The signing_secret is missing or malformed. {remedy}.", code="HTTP_REFUSED")
        if (secret := secret_of(scope.runtime, self._name, connection)) is None:
            raise SetupError(f"A webhook of {self._name!r} cannot be signed. Give signing_secret=, or a secret_id.")
        if keys := signing_keys(secret):
            return keys
        raise bad_secret(scope.runtime, self._name, f"cannot sign. {remedy}")

    def _described(self, request: requests.PreparedRequest, sender: Sender) -> HttpRequest:
        connection, parts = self._connection, urlsplit(request.url or "")
        body = request.body if isinstance(request.body, bytes) else b""
        # The boundary between a form's parts is random.
        boundary = str(request.headers.get("Content-Type", "")).partition("; boundary=")[2].encode()
        hashed = body.replace(boundary, b"") if boundary else hashed_form(body, _EXTRAS.get().json)
        content = hashlib.sha256(hashed).hexdigest()
        given_token = None
        if isinstance(connection, Webhooks):
            # A customer's own URL is often their secret.
            shown, path = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/…", digest(request.url)[:16]
            window = _FOREVER if connection.resend_in_doubt else None
        else:
            shown, path = f"{self._name}:{parts.path}", _digested(parts.path)
            window = connection.idempotency_window if connection.idempotency_header else None
            given_token = request.headers.get(connection.idempotency_header or "")
        return HttpRequest(
            connection=self._name,
            is_customers=isinstance(connection, Webhooks),
            method=request.method or "",
            shown_url=shown,
            path=f"{self._name}/{path}",
            fingerprint=digest(parts.query, content)[:16],
            body=body,
            rate=connection.rate,
            token_window=window,
            given_token=given_token.decode() if isinstance(given_token, bytes) else given_token,
            secret_fields=connection.secret_fields,
            patience=sender.patience,
            send=sender.send,
        )


def _grant(request: requests.PreparedRequest) -> dict[str, Any] | None:
    """The fields of OAuth's request for an access token, or None for any other request."""
    body, kind = request.body, str(request.headers.get("Content-Type", "")).partition(";")[0]
    fields: Any = None
    if isinstance(body, bytes) and b"grant_type" in body and _EXTRAS.get().key is None:
        with suppress(ValueError):
            is_form = kind == "application/x-www-form-urlencoded"
            fields = dict(parse_qsl(body.decode())) if is_form else json.loads(body)
    return fields if isinstance(fields, dict) and _GRANTS.fullmatch(str(fields.get("grant_type"))) else None


def _digested(path: str) -> str:
    """Digests each segment by itself, so that the journal can still tell that one path lies under another."""
    return "/".join(digest(segment)[:12] for segment in path.split("/") if segment)


def _url(name: str, url: str) -> str:
    if origin_of(url) is None or "@" in urlsplit(url).netloc:
        raise SetupError(
            f"The base_url or redirect_to of {name!r} is not a plain http or https URL. Give one such as "
            "https://api.example.com/v1, and keep any password in Secrets Manager."
        )
    return url


def _joined(base: str, relative: str) -> str:
    """Puts a relative address under `base`. The base's own query, if it has one, comes before the address's."""
    root, _, base_query = base.partition("#")[0].partition("?")
    url = root + relative if relative[:1] in ("", "?") else f"{root.rstrip('/')}/{relative.lstrip('/')}"
    if not base_query:
        return url
    parts = urlsplit(url)
    return urlunsplit(parts._replace(query="&".join(filter(None, [base_query, parts.query]))))


def _under(base: str, url: str) -> str:
    """Returns `url`'s path and query under another base."""
    first, rest = urlsplit(base), urlsplit(url)
    path = first.path if rest.path in ("", "/") else first.path.rstrip("/") + rest.path
    return urlunsplit(first._replace(path=path, query="&".join(filter(None, [first.query, rest.query]))))


def _seconds(timeout: Any) -> float:
    """The longest that a `timeout` of requests lets a call take: it is a number, or one each to connect and read."""
    parts = timeout if isinstance(timeout, tuple) else (timeout,)
    return float(sum(parts)) if all(isinstance(part, int | float) for part in parts) else _FOREVER


def _check_headers(request: requests.PreparedRequest) -> None:
    """The library would refuse these only once it had connected, which looks like a lost answer."""
    for name, value in request.headers.items():
        if not str(name).isascii() or (isinstance(value, str) and max(value, default="") > "\xff"):
            raise InvalidValue(f"The header {name!r:.80} holds text that HTTP cannot carry. Percent-encode it.")
