"""`sdk.http`: what each answer proves, against scripted services and real servers on loopback."""

import base64
import io
import json
import logging
import time
import zlib
from decimal import Decimal

import pytest
import requests

from eachturn import Http, job
from lending import codes
from loopback import serving


def posting(connection="crm", path="/notes", **options):
    def post(ctx, member):
        answer = ctx.sdk.http(connection).post(path, json={"about": member["uid"]}, **options)
        answer.raise_for_status()
        ctx.sdk.update("members", member, {"note": answer.json().get("id")})

    return post


def sent(stack):
    return [call.json.about for call in stack.http.calls if call.method == "POST"]


def test_a_replayed_row_gets_the_same_reads_and_answers_and_sends_nothing_again(gym, stack):
    stack.http.answer("GET", "/v2/people/*", json=lambda _: {"visits": len(stack.http.calls)})
    stack.http.answer("POST", "/v2/notes", status=201, body=b"\xff\x00", headers={"Location": "/notes/7"})
    got = []

    def handle(ctx, member):
        crm = ctx.sdk.http("crm")
        visits = crm.get(f"people/{member['uid']}").json()["visits"]
        crm.post("/search", json={"name": member["uid"]})
        note = crm.post("/notes", json={"visits": visits, "fee": member["fee"]})
        got.append((visits, note.status_code, note.headers["location"], note.content))
        ctx.sdk.update("members", member, {"noted": True})

    gym.killed_before_the_end()
    run = gym.each(handle, [{"uid": "ana", "fee": Decimal("9.5")}])

    assert (run.status, got) == ("completed", [(0, 201, "/notes/7", b"\xff\x00")] * 2)
    assert [call.url.partition(".com")[2] for call in stack.http.calls] == ["/v2/people/ana", "/v2/search", "/v2/notes"]
    assert stack.http.calls[-1].json == {"visits": 0, "fee": 9.5}
    assert {call.headers["Authorization"] for call in stack.http.calls} == {"Bearer testing-secret"}
    assert [entry.request for entry in stack.log() if entry.get("kind") == "http"] == ["POST crm:/v2/notes"]


def test_a_retry_does_not_repeat_a_write_whose_body_holds_the_time_or_a_file(gym, stack):
    bugs = [0, 1]

    def handle(ctx, member):
        crm = ctx.sdk.http("crm")
        crm.post("/notes", json={"at": ctx.sdk.now()})
        crm.post("/files", files={"file": ("a.txt", io.BytesIO(b"one"))})
        crm.put("/files/b", data=io.BytesIO(b"two"))
        return 1 / bugs.pop(0)

    gym.each(handle)
    retried = gym.send("retry_failed")
    assert (retried.status, len(stack.http.calls), stack.http.calls[-1].body) == ("completed", 3, b"two")


def drip(handler):
    for byte in b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\n{}":
        handler.wfile.write(bytes([byte]))
        time.sleep(0.05)


@pytest.mark.parametrize(
    "serve",
    [lambda h: h.hang_up(), lambda h: h.reply(500), lambda h: h.reply(503), lambda h: time.sleep(3), drip],
    ids=["reset", "500", "503", "silence", "drip"],
)
def test_a_write_that_may_have_arrived_is_in_doubt_and_never_sent_again(gym, stack, serve):
    with serving(serve) as server:
        gym.connect(crm=Http(server.url, timeout=0.5))
        run, retried = gym.each(posting()), gym.send("retry_failed")

    assert (codes(run), codes(retried), len(server.seen)) == (["EFFECT_IN_DOUBT"], ["EFFECT_IN_DOUBT"], 1)
    assert [one.request for one in stack.status("work").unsettled_http] == ["POST crm:/notes"]

    gym.send("settle", row="ana", happened=True, id="n7")
    assert (gym.send("retry_failed").status, stack.rows("members")[0].note) == ("completed", "n7")


@pytest.mark.parametrize(("trouble", "cause"), [("closed", "no connection was made"), ("tls", "TLS handshake failed")])
def test_a_service_that_cannot_be_reached_fails_the_turn_and_leaves_no_doubt(gym, stack, trouble, cause):
    with serving() as closed:
        pass
    with serving() as plain:
        gym.connect(crm=Http(closed.url if trouble == "closed" else plain.url.replace("http", "https")))
        gym.define(posting())
        run = stack.fire("work")
        assert (run.status, run.error.code, run.failed) == ("retrying", "HTTP_UNREACHABLE", 0)
        assert cause in run.error.message
        gym.connect(crm=Http(plain.url))
        gym.define(posting())
        stack.settle()
    assert (stack.run("work").status, len(plain.seen)) == ("completed", 1)


def test_a_server_that_drops_a_kept_connection_causes_no_doubt(gym):
    def serve(handler):
        handler.used = getattr(handler, "used", 0) + 1
        handler.reply() if handler.used == 1 else handler.hang_up()

    def handle(ctx, member):
        ctx.sdk.http("crm").get("/people").raise_for_status()
        posting()(ctx, member)

    with serving(serve) as server:
        gym.connect(crm=Http(server.url))
        run = gym.each(handle, ["ana", "bo", "cy"])
    assert (run.status, [one.method for one in server.seen].count("POST")) == ("completed", 3)


def test_a_refused_write_is_sent_again_by_a_retry(gym, stack):
    stack.http.answer("POST", status=422, times=1)
    assert codes(gym.each(posting())) == ["HTTPError"]
    assert (gym.send("retry_failed").status, sent(stack)) == ("completed", ["ana", "ana"])


def test_a_refusal_fails_the_row_only_if_the_job_never_looks_at_it(gym, stack):
    stack.http.answer("POST", status=404)

    def handle(ctx, member):
        answer = ctx.sdk.http("crm").post("/notes")
        return member["uid"] == "ana" and answer.ok

    run = gym.each(handle, ["ana", "bo"])
    assert [(one.uid, one.code) for one in run.failures] == [("bo", "NOT_MADE")]


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_a_429_is_waited_out_and_a_long_one_holds_the_run(gym, stack, method):
    times = []
    stack.http.answer(method, json=lambda _: times.append(time.time()))
    stack.http.answer(
        method, status=429, headers={"Retry-After": "600"}, json=lambda _: times.append(time.time()), times=1
    )
    stack.http.answer(
        method, status=429, headers={"Retry-After": "7"}, json=lambda _: times.append(time.time()), times=1
    )
    gym.define(lambda ctx, _: ctx.sdk.http("crm").request(method, "/notes").raise_for_status())

    held = stack.fire("work")
    stack.settle()

    assert (held.status, held.error.code, stack.run("work").status) == ("held", "HTTP_BUSY", "completed")
    assert (times[1] - times[0] >= 7, times[2] - times[1] >= 600) == (True, True)


@pytest.mark.parametrize(("connection", "path", "status"), [("crm", "/notes", 401), ("slack", "", 404)])
def test_a_refused_secret_fails_the_turn_and_its_replacement_is_used_at_once(gym, stack, connection, path, status):
    stack.http.answer("POST", status=status, times=1)
    gym.define(posting(connection, path))

    run = stack.fire("work")
    stack.set_http_secret(connection, "https://new.example.com/new-secret")
    stack.settle()

    assert (run.error.code, run.failed, stack.run("work").status) == ("HTTP_BAD_SECRET", 0, "completed")
    assert "new-secret" in stack.http.calls[-1].url + str(stack.http.calls[-1].headers)


def test_a_401_for_a_rows_own_token_is_that_rows_alone(gym, stack):
    stack.http.answer("POST", status=401, times=1)
    run = gym.each(posting("pay", headers={"Authorization": "Bearer own"}), ["ana", "bo"])
    assert (run.done, codes(run)) == (1, ["HTTPError"])


@pytest.mark.parametrize("own_key", [False, True])
@pytest.mark.parametrize("fault", ["kill_after", "lose_answer"])
def test_with_an_idempotency_header_a_doubt_is_asked_again_under_the_first_key(gym, stack, fault, own_key):
    getattr(stack.faults, fault)(service="http")

    def handle(ctx, member):
        posting("pay", headers={"Idempotency-Key": f"own-{time.time()}"} if own_key else {})(ctx, member)

    run = gym.each(handle, ["ana", "bo"])

    first, again, other = (call.headers["Idempotency-Key"] for call in stack.http.calls)
    assert (run.status, first, first.startswith("own-")) == ("completed", again, own_key)
    assert other != first


@pytest.mark.parametrize(("later", "failed"), [(60, []), (3_700, ["EFFECT_IN_DOUBT"])])
def test_it_is_asked_again_only_while_the_service_knows_the_key(gym, stack, later, failed):
    stack.http.answer("POST", status=502, times=3)
    assert codes(gym.each(posting("pay"))) == ["EFFECT_IN_DOUBT"]
    stack.advance(later)
    assert (codes(gym.send("retry_failed")), len(stack.http.calls)) == (failed, 3 if failed else 4)


@pytest.mark.usefixtures("still_clock")
def test_the_time_out_stays_under_the_rows(gym):
    with serving(lambda _: time.sleep(5)) as server:
        gym.connect(crm=Http(server.url, timeout=100))
        run = gym.each(posting(), declare=job(row_timeout=1.5))
    assert "no answer came in 1.2 seconds" in run.failures[0].message


def test_reads_that_keep_failing_end_the_turn_and_one_fails_only_its_row(gym, stack):
    stack.http.answer("GET", "/people/[acde]", status=500)
    gym.define(lambda ctx, one: ctx.sdk.http("crm").get(f"/people/{one['uid']}").raise_for_status(), list("abcdef"))
    run = stack.fire("work")
    assert (run.done, run.failed, run.error.code) == (1, 3, "CALLS_UNANSWERED")


@pytest.mark.parametrize("width", [{"concurrency": 4}, {"lanes": 2}])
def test_threads_and_lanes_share_the_rate(gym, stack, width):
    times = []
    stack.http.answer("POST", json=lambda _: times.append(time.time()) or {})
    gym.connect(crm=Http("https://crm.example.com", rate=0.1))
    began = time.time()

    gym.each(posting(), list("abcd"), **width)

    assert len(times) == 4
    assert max(times) - began >= 39


def test_redirect_to_takes_the_writes_and_none_of_the_secret(gym, stack):
    gym.connect(crm=Http("https://crm.example.com", secret_id="crm-key", redirect_to="https://bin.example.com/me"))

    gym.each(lambda ctx, member: (ctx.sdk.http("crm").get("/people"), posting(params={"a": 1})(ctx, member)))

    assert [(call.url, "Authorization" in call.headers) for call in stack.http.calls] == [
        ("https://crm.example.com/people", True),
        ("https://bin.example.com/me/notes?a=1", False),
    ]


@pytest.mark.parametrize(
    "path", ["https://other.example.com/x", "http://crm.example.com/v2", "https://crm.example.com@x.example"]
)
def test_a_connection_calls_only_its_own_origin(gym, stack, path):
    assert (codes(gym.each(posting(path=path))), stack.http.calls) == (["HTTP_REFUSED"], [])


def test_a_redirect_to_another_origin_gets_no_secret(gym, stack):
    gym.connect(crm=Http("https://crm.example.com", secret_id="crm-key", secret_as="X-Key"))
    stack.http.answer("POST", "/notes", status=307, headers={"Location": "/moved"})
    stack.http.answer("POST", "/moved", status=308, headers={"Location": "https://files.example.com/in"})

    assert gym.each(posting()).status == "completed"
    assert [(call.json.about, call.headers.get("X-Key")) for call in stack.http.calls] == [
        ("ana", "testing-secret"),
        ("ana", "testing-secret"),
        ("ana", None),
    ]


def test_a_secret_url_reaches_no_log_journal_failure_notice_or_try(gym, stack, caplog, capsys):
    caplog.set_level(logging.DEBUG, "urllib3")

    def serve(handler):
        who = json.loads(handler.body or "{}").get("about")
        echo = {"url": f"{server.url}{handler.path}"}
        handler.hang_up() if who == "cy" else handler.reply(400 if who == "bo" else 200, echo, X_Echo=handler.path)

    def handle(ctx, member):
        ctx.sdk.http("slack").get("")
        posting("slack", "")(ctx, member)

    with serving(serve) as server:
        stack.set_http_secret("slack", f"{server.url}/services/T0/hunter2hunter2")
        gym.define(handle, ["ana", "bo", "cy"], declare=job(notify=("partial",)))
        tried = gym.send("try")
        run = stack.run_to_end("work")

    assert (codes(run), server.seen[-1].path) == (["HTTPError", "EFFECT_IN_DOUBT"], "/services/T0/hunter2hunter2")
    assert [(one.request, one.body) for one in tried.http_calls][:1] == [("POST slack:/", '{"about": "ana"}')]
    items = [call.params.get("Item", {}) for call in stack.calls if call.table == "LogTable"]
    journals = [zlib.decompress(base64.b64decode(item["body"]["B"])) for item in items if "body" in item]
    assert journals
    written = [call.params for call in stack.calls if call.service == "dynamodb"]
    assert "hunter2" not in repr([tried, run, written, journals, stack.notices, caplog.text, capsys.readouterr()])


@pytest.mark.parametrize(
    ("connection", "secret", "said"),
    [
        ("crm", '{"key": "hunter2"}', "as plain text"),
        ("slack", "hunter2", "is not a URL"),
        ("hooks", "hunter2!", "whsec_"),
    ],
)
def test_a_malformed_secret_is_refused_without_being_quoted(gym, stack, connection, secret, said):
    stack.set_http_secret(connection, secret)
    gym.define(posting(connection, "https://ana.example.com" if connection == "hooks" else ""))
    error = stack.fire("work").error
    assert (error.code, said in error.message, "hunter2" in error.message) == ("HTTP_BAD_SECRET", True, False)


def test_an_answer_past_the_limit_keeps_its_status_and_says_why_it_has_no_body(gym, stack):
    with serving(lambda handler: handler.reply(200, b"x" * 300_000)) as server:
        gym.connect(crm=Http(server.url, max_bytes=1_000))
        run, _ = gym.each(posting()), gym.send("retry_failed")
    assert (codes(run), len(server.seen)) == (["INVALID_VALUE"], 1)
    assert "max_bytes" in run.failures[0].message


def test_an_adapter_that_a_vendor_mounts_cannot_send_a_write_again(gym):
    def handle(ctx, _):
        session = ctx.sdk.http("crm")
        assert isinstance(session, requests.Session)
        retry = requests.adapters.Retry(total=3, allowed_methods=None, status_forcelist=[500])
        session.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        session.send(session.prepare_request(requests.Request("POST", f"{server.url}/notes", data={"a": "é"})))

    with serving(lambda handler: handler.reply(500)) as server:
        gym.connect(crm=Http(server.url))
        assert (codes(gym.each(handle)), [one.body for one in server.seen]) == (["EFFECT_IN_DOUBT"], [b"a=%C3%A9"])


@pytest.mark.parametrize("form", ["data", "json"])
def test_an_access_token_is_fetched_afresh_and_never_stored(gym, stack, form):
    stack.http.answer("POST", "/token", json={"access_token": "hunter2"})

    def handle(ctx, member):
        token = (
            ctx.sdk.http("crm").post("/token", **{form: {"grant_type": "client_credentials"}}).json()["access_token"]
        )
        ctx.sdk.http("pay").post("/notes", json={"about": '{"grant_type":'}, headers={"Authorization": token})
        ctx.sdk.update("members", member, {"noted": True})

    gym.killed_before_the_end()
    gym.define(handle)
    stack.fire("work")
    assert "hunter2" not in repr(
        [(one, zlib.decompress(one["body"]) if one.get("body") else "") for one in stack.log()]
    )
    stack.settle()
    assert [call.url.rpartition("/")[2] for call in stack.http.calls] == ["token", "notes", "token"]


def test_text_that_mentions_a_grant_type_is_a_write(gym, stack):
    text = "Login fails at /token?client_id=1&grant_type=client_credentials"
    stack.http.answer("POST", status=500)

    run = gym.each(lambda ctx, _: ctx.sdk.http("slack").post(json={"text": text}))

    assert (len(stack.http.calls), codes(run)) == (1, ["EFFECT_IN_DOUBT"])


def test_a_refresh_token_is_spent_by_neither_a_dry_try_nor_a_replay(gym, stack):
    stack.http.answer("POST", "/token", json={"access_token": "a", "refresh_token": "new"})

    def handle(ctx, member):
        form = {"grant_type": "refresh_token", "refresh_token": member["refresh"]}
        tokens = ctx.sdk.http("crm").post("/token", data=form, dry={"refresh_token": "dry"}).json()
        ctx.sdk.update("members", member, {"refresh": tokens["refresh_token"]})

    gym.define(handle, [{"uid": "ana", "refresh": "old"}])
    gym.send("try")
    assert stack.http.calls == []

    gym.killed_before_the_end()
    assert (codes(stack.run_to_end("work")), len(stack.http.calls)) == (["ROW_DIVERGED"], 1)


def test_one_rows_failing_reads_are_no_outage(gym, stack):
    stack.http.answer("GET", "/people/ana/*", status=500)

    run = gym.each(
        lambda ctx, one: [ctx.sdk.http("crm").get(f"/people/{one['uid']}/{n}") for n in "abc"], ["ana", "bo"]
    )

    assert (run.status, run.done) == ("completed", 2)


def test_a_redirect_to_a_dead_host_fails_only_its_row(gym, stack):
    stack.http.answer("GET", "/files/ana", status=302, headers={"Location": "https://gone.example.com/f"})
    stack.http.addresses["gone.example.com"] = []

    run = gym.each(lambda ctx, member: ctx.sdk.http("crm").get(f"/files/{member['uid']}"), ["ana", "bo"])

    assert (run.status, run.done) == ("partial", 1)


def test_a_401_for_a_customers_own_token_fails_only_its_row(gym, stack):
    gym.connect(crm=Http("https://crm.example.com", secret_id="crm-key", secret_as="X-Api-Key"))
    stack.http.answer("POST", "/ana", status=401)

    def handle(ctx, member):
        ctx.sdk.http("crm").post(f"/{member['uid']}", headers={"Authorization": "Bearer theirs"}).raise_for_status()

    run = gym.each(handle, ["ana", "bo"])
    assert (run.status, run.done) == ("partial", 1)


def test_a_header_that_cannot_be_sent_is_no_doubt(gym):
    with serving() as server:
        gym.connect(crm=Http(server.url))
        run = gym.each(lambda ctx, _: ctx.sdk.http("crm").post("/x", headers={"X-Town": "Łódź"}))

    assert (server.seen, run.failed, "EFFECT_IN_DOUBT" in codes(run)) == ([], 1, False)


def test_only_the_secret_parts_of_a_secret_url_are_taken_out_of_an_answer(gym, stack):
    stack.set_http_secret("slack", "https://chat.example.com/v1/spaces/A/messages?key=KEYKEYKEY1&token=hunter2hunter2")
    stack.http.answer("POST", json={"name": "spaces/A/messages/7", "note": "token hunter2hunter2 expires soon"})
    names = []

    gym.each(lambda ctx, _: names.append(ctx.sdk.http("slack").post(json={}).json()["name"]))

    assert (names, "hunter2" in repr(stack.log())) == (["spaces/A/messages/7"], False)
