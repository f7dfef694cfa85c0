"""An SMS service, a chat, a bank and a CRM on loopback. Only the CRM knows a repeated call, by its key."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from proofs.chaos.workload import Item
from proofs.ministack import HOST


class Services(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__((HOST, 0), _Handler)
        self.url = f"http://{HOST}:{self.server_port}/services"
        self.taken: list[Item] = []
        self.by_key: dict[str, Item] = {}


@contextmanager
def serving() -> Iterator[Services]:
    with Services() as services:
        threading.Thread(target=services.serve_forever, daemon=True).start()
        try:
            yield services
        finally:
            services.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: Services
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if not body or len(body) < length:
            raise ConnectionAbortedError("The sender died in mid-request.")
        call = json.loads(body) | {"service": self.path.split("/")[2]}
        if call["service"] != "crm" or self.server.by_key.setdefault(self.headers["Idempotency-Key"], call) is call:
            self.server.taken.append(call)
        self.wfile.write(b"HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: 2\r\n\r\n{}")
