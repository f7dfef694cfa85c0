"""Webhooks to customers' addresses. Names resolve by the test's own table, and only its own servers are dialled."""

import base64
import datetime

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from standardwebhooks import Webhook, WebhookVerificationError

from eachturn import Webhooks
from lending import codes
from loopback import serving

SECRET = "whsec_" + base64.b64encode(b"the gym's own signing secret").decode()
OTHER = "whsec_" + base64.b64encode(b"one customer's signing secret").decode()


def hook(ctx, member, **options):
    ctx.sdk.http("hooks").post(member.get("url"), json={"type": "visit.due", "member": member["uid"]}, **options)


def at(*urls):
    return [{"uid": f"m{number}", "url": url} for number, url in enumerate(urls)]


@pytest.fixture(autouse=True)
def dial_only_loopback(monkeypatch):
    """So that even a broken guard reaches nothing but the test's own servers."""
    import socket

    connect = socket.socket.connect

    def checked(sock, address):
        assert address[0] == "127.0.0.1"
        return connect(sock, address)

    monkeypatch.setattr(socket.socket, "connect", checked)


def test_the_specifications_library_verifies_each_try_under_one_id(gym, stack):
    stack.set_http_secret("hooks", SECRET)
    verified = []

    def verify(call):
        verified.append(Webhook(SECRET).verify(call.body, dict(call.headers))["member"])

    stack.http.answer("POST", json=verify)
    stack.http.answer("POST", json=verify, status=404, times=1)
    run = gym.each(hook, at("https://a.example.com/in", "https://b.example.com/in"))
    stack.advance(86_400)

    assert (codes(run), gym.send("retry_failed").status, verified) == (["NOT_MADE"], "completed", ["m0", "m1", "m0"])
    first, other, again = (call.headers["webhook-id"] for call in stack.http.calls)
    assert first == again != other


def test_a_customer_can_have_a_secret_of_their_own_or_two_while_it_changes(gym, stack):
    members = [
        {"uid": "ana", "url": "https://a.example.com", "secret": f"{OTHER} {SECRET}"},
        {"uid": "bo", "url": "https://b.example.com"},
    ]

    run = gym.each(lambda ctx, member: hook(ctx, member, signing_secret=member.get("secret")), members)

    (call,) = stack.http.calls
    assert codes(run) == ["HTTP_REFUSED"]
    assert Webhook(OTHER).verify(call.body, dict(call.headers)) == Webhook(SECRET).verify(call.body, dict(call.headers))
    with pytest.raises(WebhookVerificationError):
        Webhook(OTHER).verify(call.body + b" ", dict(call.headers))


def test_dead_slow_and_rude_endpoints_fail_only_their_own_rows(gym, stack):
    for status in (500, 502, 503, 401, 429, 302):
        stack.http.answer("POST", f"/{status}", status=status, headers={"Retry-After": "9999"})
    stack.http.addresses["gone.example.com"] = []
    stack.faults.lose_answer(operation="POST https://a.example.com/slow")
    stack.faults.fail_to_connect(operation="POST https://a.example.com/dead")
    paths = ("slow", 500, 502, 503, "dead", 401, 429, 302, "fine")

    gym.define(hook, at("https://gone.example.com/token-of-theirs", *(f"https://a.example.com/{p}" for p in paths)))
    run = stack.fire("work")

    assert (run.status, run.done) == ("partial", 1)
    assert codes(run) == ["NOT_MADE", *["EFFECT_IN_DOUBT"] * 4, *["NOT_MADE"] * 4]
    assert "token-of-theirs" not in repr([run, [entry.get("request") for entry in stack.log()]])


def test_with_resend_in_doubt_an_unanswered_one_is_sent_again_under_its_id(gym, stack):
    gym.connect(hooks=Webhooks(secret_id="hook-key", resend_in_doubt=True))
    stack.faults.lose_answer(service="http")
    assert gym.each(hook, at("https://a.example.com")).status == "completed"
    first, again = (call.headers["webhook-id"] for call in stack.http.calls)
    assert first == again


def test_what_is_not_a_public_address_is_refused_before_any_call(gym, stack):
    hidden = ["10.0.0.8", "127.0.0.1", "169.254.0.1", "100.64.0.1", "0.0.0.0", "224.0.0.1", "192.168.1.1"]
    hidden += ["::1", "fe80::1", "fd00::1", "::ffff:10.0.0.8", "64:ff9b::a00:8", "2002:a00:8::1", "::a00:8"]
    stack.http.addresses |= {f"h{n}.example.com": ["93.184.215.14", address] for n, address in enumerate(hidden)}
    urls = [f"https://h{n}.example.com/in" for n in range(len(hidden))]
    urls += ["http://localhost:1/", "http://[::1]:1/", "http://a.example.com@10.0.0.8/", "file:///tmp/x", "", None]

    run = gym.each(hook, at(*urls))

    assert codes(run) == ["HTTP_REFUSED"] * len(urls)
    assert [call for call in stack.calls if call.service == "http"] == []


def test_a_redirect_is_checked_like_the_first_address(gym, stack):
    with serving() as inside:
        stack.http.answer("POST", "/in", status=307, headers={"Location": inside.url})
        stack.http.answer("POST", "/round", status=307, headers={"Location": "/round"})
        run = gym.each(hook, at("https://a.example.com/in", "https://a.example.com/round"))
    assert (codes(run), inside.seen) == (["HTTP_REFUSED"] * 2, [])


def certificate_for(name, path):
    key, subject = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string(f"CN={name}")
    since, until = (datetime.datetime(year, 1, 1, tzinfo=datetime.UTC) for year in (2020, 2099))
    made = x509.CertificateBuilder(subject, subject, key.public_key(), 1, since, until)
    made = made.add_extension(x509.SubjectAlternativeName([x509.DNSName(name)]), critical=False).sign(
        key, hashes.SHA256()
    )
    pem = serialization.Encoding.PEM
    path.write_bytes(
        made.public_bytes(pem) + key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return str(path)


def test_an_allowed_address_is_dialled_as_it_was_checked_and_its_certificate_must_fit_the_name(gym, stack, tmp_path):
    certificate = certificate_for("ana.test", tmp_path / "ana.pem")
    gym.connect(hooks=Webhooks(secret_id="hook-key", allow=["127.0.0.1/32"], max_bytes=100))
    # No resolver knows these names, so a second look-up would fail.
    stack.http.addresses |= {"ana.test": ["127.0.0.1"], "bo.test": ["127.0.0.1"]}

    def handle(ctx, member):
        hook(ctx, member, **({} if member["uid"] == "m2" else {"verify": certificate}))

    with serving(lambda handler: handler.reply(200, b"x" * 1_000_000), certificate=certificate) as server:
        run = gym.each(handle, at(*(f"https://{name}.test:{server.port}/in" for name in ("ana", "bo", "ana"))))

    assert [(one.uid, "TLS handshake" in one.message) for one in run.failures] == [("m1", True), ("m2", True)]
    assert [one.headers["Host"] for one in server.seen] == [f"ana.test:{server.port}"]
    assert max(len(entry.get("answer") or "") for entry in stack.log()) < 1_000


@pytest.mark.parametrize("url", ["https://a.example.com/in/hunter2", "https://u:Łhunter2@a.example.com/in"])
def test_a_refusal_that_quotes_a_customers_address_is_not_kept(gym, stack, url):
    stack.http.answer("POST", status=404, body="Cannot POST /in/hunter2")

    run = gym.each(lambda ctx, _: ctx.sdk.http("hooks").post(url, json={}))

    assert (run.failed, "hunter2" in repr([run.failures, stack.log()])) == (1, False)
