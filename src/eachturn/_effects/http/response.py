"""The `requests.Response` that the job gets, built from a live answer or a stored one."""

from __future__ import annotations

import io
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from http.client import responses
from typing import Any
from urllib.parse import urljoin, urlsplit

import requests
from requests.auth import AuthBase
from requests.structures import CaseInsensitiveDict
from urllib3 import HTTPResponse

from eachturn._effects.http.answers import HttpAnswer
from eachturn._model.encoding.secrets import BLANK, with_stand_ins
from eachturn.errors import InvalidValue

# True while an `auth=` object examines a response. That is not the job looking at it.
_AUTHENTICATING = ContextVar("eachturn_http_authenticating", default=False)


def url_after(url: str, location: str) -> str:
    """Returns where a redirect from `url` leads, as requests reads it, or "" if `location` is malformed."""
    with suppress(UnicodeError):
        # Headers are decoded as Latin-1, and servers write this one in UTF-8.
        location = location.encode("latin-1").decode()
    try:
        fragment = "" if "#" in location else urlsplit(url).fragment
        return requests.utils.requote_uri(urljoin(url, location)) + (fragment and f"#{fragment}")
    except ValueError:
        return ""


def method_after(method: str | None, status: int) -> str | None:
    """Returns the method with which requests follows a redirect."""
    becomes_get = (status in (302, 303) and method != "HEAD") or (status == 301 and method == "POST")
    return "GET" if becomes_get else method


class Response(requests.Response):
    """Calls `on_look` when the job first reads the status or the body, as `ok` and `raise_for_status` do."""

    on_look: Callable[[], None] | None = None

    def __init__(self, request: requests.PreparedRequest, answer: HttpAnswer) -> None:
        super().__init__()
        for status, location in answer.redirects:
            self.history.append(Response(request, HttpAnswer(status, {"Location": location})))
            request = request.copy()
            request.url = url_after(request.url or "", location) or request.url
            request.method = method_after(request.method, status)
        self._status = answer.status
        self.request, self.url = request, request.url or ""
        self.reason = responses.get(answer.status, "") if answer.reason is None else answer.reason
        self.headers = CaseInsensitiveDict(answer.headers)
        self.encoding = requests.utils.get_encoding_from_headers(self.headers)
        self.raw = _Missing()
        if answer.body is not None:
            # Read the body now, as requests does, so that it can be iterated twice and outlives `close`.
            self.raw = io.BytesIO(answer.body)
            self.raw = HTTPResponse(io.BytesIO(self.content), status=answer.status, preload_content=False)

    def look(self) -> None:
        if self.on_look:
            self.on_look()
            self.on_look = None

    @property
    def status_code(self) -> int:
        if not _AUTHENTICATING.get():
            self.look()
        return self._status

    @status_code.setter
    def status_code(self, status: int) -> None:
        self._status = status

    @property
    def content(self) -> Any:
        if not _AUTHENTICATING.get():
            self.look()
        return super().content

    def json(self, **options: Any) -> Any:
        parsed = super().json(**options)
        return with_stand_ins(parsed) if BLANK.encode() in self.content else parsed


def after_hooks(request: requests.PreparedRequest, response: requests.Response, options: Any) -> requests.Response:
    """Passes the response through the request's hooks. Each may replace it."""
    for hook in request.hooks.get("response", []):
        token = _AUTHENTICATING.set(isinstance(getattr(hook, "__self__", hook), AuthBase))
        try:
            replaced = hook(response, **options)
        finally:
            _AUTHENTICATING.reset(token)
        response = response if replaced is None else replaced
    return response


class _Missing(io.RawIOBase):
    def read(self, *_: Any) -> bytes:
        raise InvalidValue(
            "The answer's body is not there: it broke off, passed the connection's max_bytes, or was too large to keep "
            "for a row that runs again. Its status is known. Ask the service for less, or raise max_bytes."
        )
