"""The services that a job calls through `sdk.http`: a test scripts their answers, and reads what they were sent."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from ipaddress import ip_address
from typing import Any
from urllib.parse import parse_qsl

from requests.structures import CaseInsensitiveDict

from eachturn._effects.http.answers import HttpAnswer
from eachturn._model.app import Http, Webhooks
from eachturn.testing.invocation import as_record

# Stands for any public address. Nothing dials it.
_PUBLIC = "93.184.215.14"


@dataclass
class HttpCall:
    """One request that reached its service, with the connection's secret and signature on it."""

    method: str
    url: str
    headers: CaseInsensitiveDict[str] = field(repr=False)
    body: bytes
    uid: str | None = None
    """The row for which it was made."""
    status: int | None = None

    @property
    def json(self) -> Any:
        """The body, parsed as JSON."""
        return as_record(json.loads(self.body))

    @property
    def form(self) -> dict[str, str]:
        """The body, parsed as a form."""
        return dict(parse_qsl(self.body.decode(), keep_blank_values=True))


@dataclass
class _Scripted:
    method: str
    url: str
    status: int
    body: Any
    is_json: bool
    headers: Mapping[str, str]
    times: int | None


class HttpServices:
    """Every address answers 200 and `{}` until a test says otherwise. Only a server on loopback is really called."""

    def __init__(self) -> None:
        self.calls: list[HttpCall] = []
        self.addresses: dict[str, list[str]] = {"localhost": ["127.0.0.1"]}
        """What a customer's host name resolves to. A name that is not here is public."""
        self._script: list[_Scripted] = []
        self._calls_loopback = True

    def answer(
        self,
        method: str,
        url: str = "*",
        *,
        status: int = 200,
        json: Any | Callable[[HttpCall], Any] = None,
        body: str | bytes | Callable[[HttpCall], str | bytes] | None = None,
        headers: Mapping[str, str] | None = None,
        times: int | None = None,
    ) -> None:
        """Answer requests whose URL, less its query, matches `url`. There `*` is any text, and `/path` is on any host.

        The latest script that matches answers, for `times` requests or for ever.
        """
        content = ({} if json is None else json) if body is None else body
        pattern = f"*{url}" if url.startswith("/") else url
        self._script.append(_Scripted(method.upper(), pattern, status, content, body is None, headers or {}, times))

    def _resolve(self, host: str) -> list[str]:
        try:
            return [str(ip_address(host))]
        except ValueError:
            return self.addresses.get(host, [_PUBLIC])

    def _is_really_called(self, host: str) -> bool:
        return self._calls_loopback and any(ip_address(address).is_loopback for address in self._resolve(host))

    def _serve(self, call: HttpCall) -> HttpAnswer:
        for one in reversed(self._script):
            if one.times != 0 and one.method == call.method and fnmatchcase(call.url.partition("?")[0], one.url):
                one.times = one.times and one.times - 1
                content = one.body(call) if callable(one.body) else one.body
                content = json.dumps(content) if one.is_json else content
                kind = {"Content-Type": "application/json" if one.is_json else "text/plain; charset=utf-8"}
                return HttpAnswer(
                    one.status, kind | dict(one.headers), content.encode() if isinstance(content, str) else content
                )
        return HttpAnswer(200, {"Content-Type": "application/json"}, b"{}")


def fake_secret(name: str, connection: Http | Webhooks) -> str:
    if isinstance(connection, Webhooks):
        return "whsec_dGVzdGluZy13ZWJob29rLXNlY3JldA=="
    if connection.base_url is None:
        return f"https://{name}.example.com/testing-secret"
    return "testing:testing-secret" if connection.secret_as == "basic" else "testing-secret"
