"""The turn queue as Lambda's event source sees it: delays, visibility, redrive and the recursion limit.

moto checks and answers each send. Delivery happens here, where a test can see what is waiting and when it is due.
"""

import hashlib
import threading
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from eachturn._deploy.template import REGION, Template

LONGEST_CHAIN = 16


@dataclass(eq=False)
class Message:
    """A message in the turn queue. Times are in epoch seconds."""

    message_id: str
    body: str
    group: str | None
    delay: int
    sent_at: float
    due_at: float
    _hop: int
    receives: int = 0


class TurnQueue:
    def __init__(self, template: Template) -> None:
        self.url: str = template.ref("TurnQueue")
        self.sent: list[Message] = []
        self.waiting: list[Message] = []
        self.dead_letters: list[Message] = []
        self.deliver_twice = False
        self._arn = template.arn("TurnQueue")
        self._delay = int(template.get("TurnQueue", "DelaySeconds", default=0))
        self._visibility = int(template.get("TurnQueue", "VisibilityTimeout", default=30))
        self._max_receives = float(template.get("TurnQueue", "RedrivePolicy", "maxReceiveCount", default="inf"))
        self._allows_loops = template.function("RecursiveLoop") == "Allow"
        self._lock = threading.Lock()

    def accept(self, params: Mapping[str, Any], message_id: str, hop: int) -> None:
        now, delay = time.time(), params.get("DelaySeconds", self._delay)
        message = Message(message_id, params["MessageBody"], params.get("MessageGroupId"), delay, now, now + delay, hop)
        with self._lock:
            self.sent.append(message)
            self.waiting.append(message)
            if self.deliver_twice:
                self.waiting.append(replace(message))

    def next_due(self) -> float | None:
        return min((message.due_at for message in self.waiting), default=None)

    def receive(self) -> Message | None:
        """The message that has been due longest, now hidden until its visibility runs out."""
        with self._lock:
            now = time.time()
            for message in sorted(self.waiting, key=lambda message: message.due_at):
                if message.due_at > now:
                    break
                if message.receives >= self._max_receives:
                    self.waiting.remove(message)
                    self.dead_letters.append(message)
                    continue
                message.receives += 1
                message.due_at = now + self._visibility
                if self._allows_loops or message._hop <= LONGEST_CHAIN:
                    return message
            return None

    def delete(self, message: Message) -> None:
        with self._lock:
            self.waiting[:] = [other for other in self.waiting if other is not message]

    def batch(self, message: Message) -> dict[str, Any]:
        attributes = {
            "ApproximateReceiveCount": str(message.receives),
            "SentTimestamp": str(int(message.sent_at * 1000)),
            **({"MessageGroupId": message.group} if message.group else {}),
        }
        record = {
            "messageId": message.message_id,
            "receiptHandle": uuid.uuid4().hex,
            "body": message.body,
            "attributes": attributes,
            "messageAttributes": {},
            "md5OfBody": hashlib.md5(message.body.encode(), usedforsecurity=False).hexdigest(),
            "eventSource": "aws:sqs",
            "eventSourceARN": self._arn,
            "awsRegion": REGION,
        }
        return {"Records": [record]}
