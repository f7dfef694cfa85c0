"""A real HTTP server on loopback, whose answers a test writes by hand."""

import json
import ssl
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Seen:
    method: str
    path: str
    headers: Message
    body: bytes
    client_port: int


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.seen.append(Seen(self.command, self.path, self.headers, self.body, self.client_address[1]))
        with suppress(ConnectionError):
            self.server.serve(self)

    do_GET = do_PUT = do_PATCH = do_DELETE = do_OPTIONS = do_POST

    def reply(self, status=200, body=None, **headers):
        data = body if isinstance(body, bytes) else json.dumps({} if body is None else body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        self.wfile.write(data)

    def hang_up(self):
        self.close_connection = True

    def log_message(self, *_):
        pass


@contextmanager
def serving(serve=Handler.reply, *, host="127.0.0.1", certificate=None):
    """`serve` is given each request's `Handler`. The server has `url`, and the requests so far in `seen`."""
    server = ThreadingHTTPServer((host, 0), Handler)
    server.serve, server.seen, server.port = serve, [], server.server_address[1]
    server.url = f"{'https' if certificate else 'http'}://{host}:{server.port}"
    if certificate:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate)
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
