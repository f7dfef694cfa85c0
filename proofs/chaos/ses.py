"""An SES on loopback that accepts every email and keeps its own list of them."""

import json
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from proofs.ministack import HOST

# The events that report trouble, and the word for each in an email's log entry.
NOTES = {"Bounce": "bounced", "Complaint": "complained"}


@dataclass(frozen=True)
class Accepted:
    message_id: str
    to: str
    subject: str
    body: str
    tags: dict[str, list[str]]

    @property
    def key(self) -> str | None:
        """The key of its log entry. A notice to the owner has none."""
        return self.tags.get("eachturn-key", [None])[0]

    def event(self, kind: str) -> dict[str, Any]:
        detail = {"eventType": kind, "mail": {"messageId": self.message_id, "tags": self.tags}}
        about = [{"emailAddress": self.to}]
        if kind == "Bounce":
            detail["bounce"] = {"bounceType": "Permanent", "bouncedRecipients": about}
        elif kind == "Complaint":
            detail["complaint"] = {"complainedRecipients": about}
        return {"source": "aws.ses", "detail": detail}


class Ses(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self) -> None:
        super().__init__((HOST, 0), _Handler)
        self.url = f"http://{HOST}:{self.server_port}"
        self.accepted: list[Accepted] = []


@contextmanager
def serving() -> Iterator[Ses]:
    with Ses() as ses:
        threading.Thread(target=ses.serve_forever, daemon=True).start()
        try:
            yield ses
        finally:
            ses.shutdown()


class _Handler(BaseHTTPRequestHandler):
    server: Ses
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):
            super().handle()

    def do_POST(self) -> None:
        length = int(self.headers.get("Content-Length", 0))
        body = self.rfile.read(length)
        if not body or len(body) < length:
            raise ConnectionAbortedError("The sender died in mid-request.")
        request, message_id = json.loads(body), uuid.uuid4().hex
        (to,) = request["Destination"]["ToAddresses"]
        tags = {tag["Name"]: [tag["Value"]] for tag in request["EmailTags"]}
        content = request["Content"]["Simple"]
        subject, text = content["Subject"]["Data"], content["Body"]["Text"]["Data"]
        self.server.accepted.append(Accepted(message_id, to, subject, text, tags))
        answer = json.dumps({"MessageId": message_id}).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(answer), answer))
