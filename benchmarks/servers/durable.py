"""Lambda's store of checkpoints for a durable function. It serves steps and maps, without retries or waits."""

import time
import uuid

import msgspec

from benchmarks.servers.serving import Service

_STATUSES = {"START": "STARTED", "SUCCEED": "SUCCEEDED", "FAIL": "FAILED"}
_DETAILS = {"STEP": "StepDetails", "CONTEXT": "ContextDetails"}


class Durable(Service):
    """Holds one execution."""

    def __init__(self):
        super().__init__()
        self.empty()

    def empty(self):
        self._operations = {}

    def control_operations(self):
        """What Lambda would hand to the function, if it invoked it again."""
        return [
            {name: value for name, value in one.items() if "Timestamp" not in name} for one in self._operations.values()
        ]

    def answer(self, operation, body):
        if not operation.endswith("/checkpoint"):
            raise NotImplementedError(operation)
        changed = {update["Id"]: self._apply(update) for update in msgspec.json.decode(body)["Updates"]}
        return {"CheckpointToken": uuid.uuid4().hex, "NewExecutionState": {"Operations": list(changed.values())}}

    def _apply(self, update):
        stored = self._operations.setdefault(update["Id"], {"StartTimestamp": time.time()})
        stored |= {name: update[name] for name in ("Id", "ParentId", "Name", "Type", "SubType") if name in update}
        stored["Status"] = _STATUSES[update["Action"]]
        if update["Action"] != "START":
            stored["EndTimestamp"] = time.time()
            outcome = {"Result": update.get("Payload"), "Error": update.get("Error")}
            stored[_DETAILS[update["Type"]]] = {name: value for name, value in outcome.items() if value is not None}
        return stored
