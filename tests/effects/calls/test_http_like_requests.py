"""`sdk.http` beside a plain `requests.Session`: the server sees the same requests, and the job the same responses."""

import copy
import gzip
import io
import re
from urllib.parse import parse_qs, urlsplit

import pytest
import requests
from requests.auth import HTTPDigestAuth

from eachturn import Http
from lending import codes
from loopback import serving


def serve(handler):
    url = urlsplit(handler.path)
    query = {name: values[0] for name, values in parse_qs(url.query).items()}
    match url.path.rpartition("/")[2]:
        case "moved":
            handler.reply(int(query["status"]), b"", Location=query["to"].encode().decode("latin-1"))
        case "digest" if "Authorization" not in handler.headers:
            handler.reply(401, WWW_Authenticate='Digest realm="api", nonce="abc"')
        case "digest":
            handler.reply(int(query.get("status", 200)))
        case "gzip":
            handler.reply(200, gzip.compress("é\nb".encode()), Content_Encoding="gzip")
        case "latin":
            handler.reply(200, b"caf\xe9\n", Content_Type="text/plain", Link='</p2>; rel="next"')
        case "reason":
            handler.wfile.write(b"HTTP/1.1 422 No Such Plan\r\nContent-Length: 0\r\n\r\n")
        case _:
            handler.reply(200, {"name": "Zoë"}, Content_Type="application/json")


def moved(status, to):
    return {"params": {"status": status, "to": to}}


# Each is a method, a path, and a function that gives the other arguments, since a file can be read only once.
CASES = {
    "odd path": ("GET", "/a b/é/%2F/../x;v=1//y?q=a+b&q=%zz#top", dict),
    "params": ("GET", "/x?a=1", lambda: {"params": {"b": [1, 2], "c": None, "d": "é &"}}),
    "headers": ("GET", "/x", lambda: {"headers": {"Accept": None, "X-Raw": b"\xe9"}, "cookies": {"a": "b"}}),
    "get with a body": ("GET", "/x", lambda: {"json": {"q": 1}}),
    "form": ("POST", "/x", lambda: {"data": [("a", "é"), ("a", ""), ("b", None)]}),
    "text": ("PATCH", "/x", lambda: {"data": "Łódź"}),
    "no body": ("POST", "/x", dict),
    "delete": ("delete", "/x", dict),
    "file": ("PUT", "/x", lambda: {"data": io.BytesIO(b"\xff\x00")}),
    "buffer": ("PUT", "/x", lambda: {"data": memoryview(b"abc")}),
    "multipart": ("POST", "/x", lambda: {"files": {"f": ("é.txt", b"one")}, "data": {"a": "1"}}),
    "json": ("POST", "/x", lambda: {"json": {True: 1.0, None: (1, "é\ud83d"), 2: 10**30}}),
    "empty json": ("POST", "/x", lambda: {"json": {}}),
    "data before json": ("POST", "/x", lambda: {"data": "a", "json": {"b": 1}}),
    "basic": ("POST", "/x", lambda: {"auth": ("ana", "pässword")}),
    "digest read": ("GET", "/digest", lambda: {"auth": HTTPDigestAuth("ana", "made-up")}),
    "digest write": ("POST", "/digest", lambda: {"auth": HTTPDigestAuth("ana", "made-up"), "json": {"a": 1}}),
    "gzip": ("GET", "/gzip", dict),
    "latin-1": ("GET", "/latin", dict),
    "reason of a read": ("GET", "/reason", dict),
    "reason of a write": ("POST", "/reason", dict),
    "relative redirect": ("GET", "/a/moved#top", lambda: moved(302, "../b/é x")),
    "two redirects": ("GET", "/moved", lambda: moved(301, "/b/moved?status=307&to=end")),
    "redirect drops the body": ("GET", "/moved", lambda: moved(303, "/x") | {"json": {"q": 1}}),
    "redirect keeps the method": ("OPTIONS", "/moved", lambda: moved(301, "/x")),
    "redirect not followed": ("GET", "/moved", lambda: moved(302, "/x") | {"allow_redirects": False}),
    "redirected write": ("POST", "/moved", lambda: moved(308, "/x") | {"data": "a", "auth": ("a", "b")}),
}


def received(server):
    def without_boundary(text):
        return re.sub(r"[0-9a-f]{32}(?!\")", "", text)

    seen = [(one.method, one.path, sorted(one.headers.items()), one.body) for one in server.seen]
    server.seen.clear()
    return [without_boundary(repr(one)) for one in seen]


def fields(response):
    with response:
        lines = list(response.iter_lines())
    try:
        error = response.raise_for_status()
    except requests.HTTPError as raised:
        error = str(raised)
    names = ("status_code", "ok", "reason", "url", "encoding", "content", "text", "links", "is_redirect")
    return {name: getattr(response, name) for name in names} | {
        "lines": lines,
        "error": error,
        "headers": {name: value for name, value in response.headers.items() if name != "Date"},
        "history": [(one.status_code, one.url, one.headers.get("Location")) for one in response.history],
        "request": (response.request.method, response.request.url),
        "copy": copy.copy(response).content,
    }


def test_the_server_and_the_job_see_what_they_would_with_a_plain_session_and_so_does_a_replay(gym):
    got = []

    def ask_all(session):
        return {
            name: fields(session.request(method, server.url + path, **options()))
            for name, (method, path, options) in CASES.items()
        }

    def handle(ctx, member):
        got.append(ask_all(ctx.sdk.http("crm")))
        ctx.sdk.update("members", member, {"noted": True})

    with serving(serve) as server, requests.Session() as plain:
        expected, expected_requests = ask_all(plain), received(server)
        gym.connect(crm=Http(server.url))
        gym.killed_before_the_end()
        run = gym.each(handle)

    assert (run.status, run.failures) == ("completed", [])
    assert received(server) == expected_requests
    assert got == [expected, expected]


def test_a_request_that_the_job_prepared_gets_the_sessions_settings(gym):
    def handle(ctx, _):
        session = ctx.sdk.http("crm")
        session.trust_env, session.proxies = False, {"http": proxy.url}
        session.send(session.prepare_request(requests.Request("POST", f"{server.url}/x".encode())))

    with serving() as server, serving() as proxy:
        gym.connect(crm=Http(server.url))
        gym.each(handle)
    assert ([one.path for one in proxy.seen], server.seen) == ([f"{server.url}/x"], [])


@pytest.mark.parametrize("key", [None, "once"])
@pytest.mark.parametrize(
    ("path", "failed", "sent"),
    [("/digest", [], 2), ("/digest?status=422", ["NOT_MADE"], 2), ("/reason", ["NOT_MADE"], 1)],
)
def test_digest_authentication_does_not_count_as_the_job_looking_at_a_refusal(gym, path, failed, sent, key):
    def handle(ctx, _):
        ctx.sdk.http("crm").post(path, auth=HTTPDigestAuth("ana", "made-up"), key=key)

    with serving(serve) as server:
        gym.connect(crm=Http(server.url))
        assert (codes(gym.each(handle)), len(server.seen)) == (failed, sent)
