"""Events on their way to a worker, and what can befall a nudge."""

import heapq
import json
import random
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from proofs.chaos.clock import Clock

DROPPED, REPEATED, REORDERED = "nudge dropped", "nudge repeated", "nudge reordered"
_CHANCES = {DROPPED: 0.06, REPEATED: 0.12, REORDERED: 0.08, None: 0.74}
# The queue's, in template.yaml.
_VISIBILITY_TIMEOUT = 960
_MAX_RECEIVES = 5


@dataclass(order=True)
class Delivery:
    due: float
    event: dict[str, Any] = field(compare=False)
    # The run that a nudge is for.
    run: tuple[str, str] | None = field(default=None, compare=False)
    tries: int = field(default=1, compare=False)
    # It holds an event from SES, which is never dropped and is tried until it succeeds.
    from_ses: bool = field(default=False, compare=False)


class Deliveries:
    """Stands in for Lambda's poller, with delays and the visibility timeout on the shared clock."""

    def __init__(self, sqs: Any, url: str, clock: Clock, seed: int, faults: Counter[tuple[str, str]]) -> None:
        self.waiting: list[Delivery] = []
        self._sqs, self._url, self._clock, self._faults = sqs, url, clock, faults
        self._chance = random.Random(f"{seed}:nudges")

    def add(self, event: dict[str, Any], wait: float = 0, *, from_ses: bool = False) -> None:
        heapq.heappush(self.waiting, Delivery(self._clock.now() + wait, event, from_ses=from_ses))

    def take_due(self) -> Delivery | None:
        return heapq.heappop(self.waiting) if self.waiting and self.waiting[0].due <= self._clock.now() else None

    def failed(self, delivery: Delivery) -> None:
        """A nudge or an event from SES comes back. The sweep and the operator will call again by themselves."""
        if delivery.from_ses or (delivery.run and delivery.tries < _MAX_RECEIVES):
            due = self._clock.now() + _VISIBILITY_TIMEOUT
            heapq.heappush(self.waiting, replace(delivery, due=due, tries=delivery.tries + 1))

    def poll(self) -> None:
        sqs, url = self._sqs, self._url
        asked = {"QueueUrl": url, "MaxNumberOfMessages": 10, "MessageAttributeNames": ["due"]}
        while messages := sqs.receive_message(**asked).get("Messages"):
            handles = [{"Id": str(n), "ReceiptHandle": one["ReceiptHandle"]} for n, one in enumerate(messages)]
            sqs.delete_message_batch(QueueUrl=url, Entries=handles)
            for message in messages:
                self._forward(message)

    def _forward(self, message: dict[str, Any]) -> None:
        chance, nudge = self._chance, json.loads(message["Body"])
        due = float(message["MessageAttributes"]["due"]["StringValue"])
        event = {"Records": [{"messageId": message["MessageId"], "body": message["Body"]}]}
        if "report" in nudge:
            heapq.heappush(self.waiting, Delivery(due, event, from_ses=True))
            return
        (fault,) = chance.choices(list(_CHANCES), list(_CHANCES.values()))
        # A copy due at the same moment races its original for the lease.
        waits = {DROPPED: [], REPEATED: [0, 0, chance.uniform(0, 600)], REORDERED: [chance.uniform(1, 600)], None: [0]}
        if fault:
            self._faults[fault, "sqs"] += 1
        for wait in waits[fault]:
            heapq.heappush(self.waiting, Delivery(due + wait, event, (nudge["job"], nudge["run"])))
