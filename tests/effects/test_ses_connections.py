"""Sends over real sockets, to an SES of the test's own on loopback."""

import json
import threading
from http.client import HTTPSConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from botocore.httpsession import URLLib3Session

from eachturn._store.runtime import Transport

# Taken before a stack replaces it.
REALLY_SEND = URLLib3Session.send


class Ses(BaseHTTPRequestHandler):
    """Once the server's `era` has moved on, an older connection is dropped at its next request, as Lambda's are."""

    protocol_version = "HTTP/1.1"

    def handle(self):
        self.era = self.server.era
        self.server.connections += 1
        if self.server.greeting is None:
            super().handle()
        else:
            self.connection.recv(65_536)
            self.connection.sendall(self.server.greeting)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.era != self.server.era:
            self.close_connection = True
            return
        self.server.accepted += request["Destination"]["ToAddresses"]
        self.send_response(200)
        self.send_header("Content-Length", "18")
        self.end_headers()
        self.wfile.write(b'{"MessageId": "1"}')

    def log_message(self, *_):
        pass


@pytest.fixture
def ses(stack, monkeypatch):
    """Takes the function's SES client off the test stack's wire, and puts it on its own connection pool."""
    pools = []

    def on_loopback(service):
        client = Transport.aws_client(stack._wire, service)
        if service == "sesv2":
            pools.append(pool := URLLib3Session(timeout=1))
            client.close = pool.close

            def send(request, **_):
                request.url = f"{server.scheme}://127.0.0.1:{server.server_port}/"
                return REALLY_SEND(pool, request)

            client.meta.events.register_last("before-send", send)
        return client

    monkeypatch.setattr(stack._wire, "aws_client", on_loopback)
    with ThreadingHTTPServer(("127.0.0.1", 0), Ses) as server:
        vars(server).update(era=0, connections=0, accepted=[], greeting=None, scheme="http")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
        for pool in pools:
            pool.close()


def send(ctx, name):
    ctx.sdk.send_email("billing", to=f"{name}@example.com", subject="Hello", body="Text")


def states(stack):
    return [item.state for item in stack.log() if item.pk.startswith("email#")]


def test_a_connection_that_died_between_invocations_is_not_used(stack, ses):
    stack.define(lambda data, ctx: send(ctx, data), name="greet")
    stack.fire("greet", data="ana")
    ses.era += 1
    stack.fire("greet", data="bo")
    assert (ses.accepted, states(stack)) == (["ana@example.com", "bo@example.com"], ["sent", "sent"])


def test_a_connection_is_reused_until_a_long_wait(stack, ses):
    @stack.define
    def greet(data, ctx):
        send(ctx, "ana")
        send(ctx, "bo")
        stack.advance(10)
        ses.era += 1
        send(ctx, "cy")

    assert stack.fire("greet").status == "completed"
    assert (len(ses.accepted), ses.connections) == (3, 2)


@pytest.mark.parametrize("greeting", [b"", b"HTTP/1.1 400 This is no TLS\r\n\r\n"])
def test_a_failed_handshake_is_no_doubt(stack, ses, greeting):
    ses.scheme, ses.greeting = "https", greeting
    stack.define(lambda data, ctx: send(ctx, "ana"), name="greet")
    assert (stack.fire("greet").error.code, states(stack)) == ("SES_UNREACHABLE", ["failed"])
    ses.scheme, ses.greeting = "http", None
    stack.settle()
    assert ses.accepted == ["ana@example.com"]


def test_a_broken_answer_is_a_doubt_even_while_the_job_handles_a_failed_handshake(stack, ses):
    @stack.define
    def greet(data, ctx):
        send(ctx, "ana")
        ses.greeting = b""
        try:
            HTTPSConnection("127.0.0.1", ses.server_port, timeout=1).connect()
        except OSError:
            ses.greeting, ses.era = None, ses.era + 1
            send(ctx, "bo")

    assert stack.fire("greet").error.code == "EMAIL_IN_DOUBT"
