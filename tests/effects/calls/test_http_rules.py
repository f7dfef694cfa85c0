"""`sdk.http` and HTTP's own rules: redirected writes, `Retry-After`, lasting throttles, numbers and slow names."""

import hashlib
import socket
import threading
import time
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal
from email.utils import formatdate

import pytest

from eachturn import Hold, Http, Webhooks
from eachturn._model.encoding.codec import digest
from eachturn._model.encoding.values import fingerprint
from lending import codes
from loopback import serving


@pytest.mark.parametrize(("status", "follows"), [(300, True), (301, True), (304, True), (307, False)])
def test_a_write_that_a_3xx_turned_away_fails_its_row_and_a_retry_makes_it(gym, stack, status, follows):
    stack.http.answer("POST", status=status, headers={"Location": "/notes/"}, times=1)
    run = gym.each(lambda ctx, _: ctx.sdk.http("crm").post("/notes", allow_redirects=follows).raise_for_status())
    assert (codes(run), gym.send("retry_failed").status) == (["NOT_MADE"], "completed")
    assert [call.status for call in stack.http.calls] == [status, 200]


def test_a_write_with_only_an_interim_answer_is_in_doubt(gym, stack):
    stack.http.answer("POST", status=103)
    assert codes(gym.each(lambda ctx, _: ctx.sdk.http("crm").post("/notes"))) == ["EFFECT_IN_DOUBT"]


@pytest.mark.parametrize(("method", "path"), [("GET", "/send"), ("POST", "/search")])
def test_a_key_makes_a_read_a_write(gym, stack, method, path):
    gym.define(lambda ctx, member: ctx.sdk.http("crm").request(method, path, key=member["uid"]))
    assert (len(gym.send("try").http_calls), stack.http.calls) == (1, [])
    assert (stack.run_to_end("work").done, stack.run_to_end("work").done, len(stack.http.calls)) == (1, 1, 1)


def test_a_base_urls_query_is_kept_apart_from_the_path(gym, stack):
    gym.connect(crm=Http("https://crm.example.com/v1?version=7"))
    gym.each(lambda ctx, _: [ctx.sdk.http("crm").get(path, params={"b": 2}) for path in ("", "?a=1", "/x?a=1")])
    assert [call.url.partition(".com")[2] for call in stack.http.calls] == [
        "/v1?version=7&b=2",
        "/v1?version=7&a=1&b=2",
        "/v1/x?version=7&a=1&b=2",
    ]


def test_a_redirect_shows_nothing_of_a_secret_url_and_stores_no_token(gym, stack):
    stack.set_http_secret("slack", "https://chat.example.com/in/hunter2hunter2")
    stack.http.answer("POST", status=307, headers={"Location": "/v2/hunter2hunter2?access_token=hunter3"}, times=1)
    urls = []
    gym.each(lambda ctx, _: urls.append(ctx.sdk.http("slack").post().url))
    assert (len(urls), "hunter2" in urls[0], "hunter" in repr(stack.log())) == (1, False, False)


def test_a_whole_decimal_is_sent_as_an_integer_and_keeps_the_fingerprint_that_0_2_0_stored(gym, stack):
    @dataclass
    class Line:
        cents: Decimal

    body = {"a": Decimal("19.90") * 100, "b": [Line(Decimal(5))], "c": Decimal("9.5")}
    gym.each(lambda ctx, _: ctx.sdk.http("crm").post("/charges", json=body))

    assert stack.http.calls[0].body == b'{"a": 1990, "b": [{"cents": 5}], "c": 9.5}'
    before = hashlib.sha256(b'{"a": 1990.0, "b": [{"cents": 5.0}], "c": 9.5}').hexdigest()
    stored = [entry.params for entry in stack.log() if entry.get("kind") == "http"]
    assert stored == [fingerprint([digest("", before)[:16], []])]


@pytest.mark.parametrize(
    ("header", "wait"),
    [
        (lambda now: "599.5", 599.5),
        (lambda now: "600, 600", 600),
        (lambda now: str(int(now) + 601), 600),
        (lambda now: str(int(now + 601) * 1000), 600),
        (lambda now: formatdate(now + 601, usegmt=True), 600),
        (lambda now: datetime.fromtimestamp(now + 601, UTC).isoformat(), 600),
        (lambda now: "9" * 400, 86_400),
        (lambda now: formatdate(now - 600, usegmt=True), 0),
        (lambda now: "soon", 0),
    ],
    ids=["fraction", "twice", "epoch", "milliseconds", "date", "iso", "huge", "past", "nonsense"],
)
def test_retry_after_is_read_in_every_form(gym, stack, header, wait):
    times = []
    gym.define(lambda ctx, _: ctx.sdk.http("crm").post("/notes").raise_for_status())
    stack.http.answer("POST", json=lambda _: times.append(time.time()))
    began = time.time()
    stack.http.answer("POST", status=429, headers={"Retry-After": header(began)}, times=1)

    assert stack.run_to_end("work").status == "completed"
    assert wait <= times[0] - began < wait + 300


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize("headers", [{}, {"Retry-After": "14400"}], ids=["bare", "four hours"])
def test_one_recipients_lasting_429_fails_that_row_and_a_retry_waits_anew(gym, stack, method, headers):
    stack.http.answer(method, "/to/bo", status=429, headers=headers)

    run = gym.each(lambda ctx, one: ctx.sdk.http("crm").request(method, f"/to/{one['uid']}"), ["ana", "bo", "cy"])
    assert (run.done, [(one.uid, one.code) for one in run.failures]) == (2, [("bo", "HTTP_BUSY")])

    stack.http.answer(method, "/to/bo")
    stack.http.answer(method, "/to/bo", status=429, headers={"Retry-After": "600"}, times=1)
    assert (gym.send("retry_failed").status, stack.http.calls[-1].status) == ("completed", 200)


def test_a_429_hours_after_one_that_passed_does_not_fail_a_row_that_polls(gym, stack):
    polls = []

    def poll(ctx, _):
        polls.append(ctx.sdk.http("crm").get("/status"))
        if len(polls) == 1:
            stack.http.answer("GET", status=429, headers={"Retry-After": "20"}, times=1)
            raise Hold(7_200)

    stack.http.answer("GET", status=429, headers={"Retry-After": "20"}, times=1)
    assert (gym.each(poll).status, [call.status for call in stack.http.calls]) == ("completed", [429, 200, 429, 200])


def test_a_service_that_throttles_everyone_for_good_stops_the_run(gym, stack):
    stack.http.answer("POST", status=429, headers={"Retry-After": "3600"})
    run = gym.each(lambda ctx, _: ctx.sdk.http("crm").post("/notes"), [f"m{n}" for n in range(20)])
    assert (run.status, run.error.code, run.failed < 10) == ("stopped", "CALLS_UNANSWERED", True)


@pytest.fixture
def stuck():
    """A resolver that gives no answer until the test is over."""
    over = threading.Event()

    def resolve(*_, **__):
        over.wait(30)
        raise socket.gaierror

    yield resolve
    over.set()


def test_a_connections_name_that_never_resolves_fails_the_turn_and_leaves_no_doubt(gym, stack, monkeypatch, stuck):
    with serving() as server:
        gym.connect(crm=Http(server.url, timeout=0.2))
        gym.define(lambda ctx, _: ctx.sdk.http("crm").post("/notes"))
        monkeypatch.setattr(socket, "getaddrinfo", stuck)
        run = stack.fire("work")
    assert (run.error.code, run.failed, "no connection was made" in run.error.message) == ("HTTP_UNREACHABLE", 0, True)


def test_a_customers_name_that_never_resolves_fails_only_its_row(gym, stack, stuck):
    class Addresses(dict):
        def get(self, host, default):
            return stuck() if host.startswith("ana") else default

    stack.http.addresses = Addresses()
    gym.connect(hooks=Webhooks(secret_id="hook-key", timeout=1))
    run = gym.each(lambda ctx, one: ctx.sdk.http("hooks").post(f"https://{one['uid']}.example.com"), ["ana", "bo"])
    assert (run.done, codes(run), "in time" in run.failures[0].message) == (1, ["NOT_MADE"], True)
