"""SQS's SendMessage, and the part of Lambda that hands each message to a free worker. Delays are not kept."""

import asyncio
import uuid
from collections import deque

from benchmarks.servers.serving import Service


class Sqs(Service):
    def __init__(self):
        super().__init__()
        self.operations = {"SendMessage": self.send}
        self._messages, self._free = deque(), deque()
        self._on_their_way = 0

    def empty(self):
        self._messages.clear()

    def send(self, request):
        record = {"eventSource": "aws:sqs", "messageId": str(uuid.uuid4()), "body": request["MessageBody"]}
        self._on_their_way += 1
        asyncio.get_running_loop().call_later(self.latency / 2, self._arrive, {"Records": [record]})
        return {"MessageId": record["messageId"]}

    def _arrive(self, event):
        self._on_their_way -= 1
        if self._free:
            self._free.popleft().set_result(event)
        else:
            self._messages.append(event)

    def control_take(self, workers):
        """The next event, or null once the queue is empty, nothing is on its way, and all the workers are waiting."""
        if self._messages:
            return self._messages.popleft()
        self._free.append(waiting := asyncio.get_running_loop().create_future())
        if len(self._free) == workers and not self._on_their_way:
            while self._free:
                self._free.popleft().set_result(None)
        return waiting
