"""SES's SendEmail and GetAccount, with a ledger of who was sent how many."""

import asyncio
import uuid
from collections import Counter

from benchmarks.servers.serving import Service


class Ses(Service):
    def __init__(self):
        super().__init__()
        self.operations = {"/v2/email/outbound-emails": self.send}
        self.empty()

    def empty(self):
        self._ledger, self._hang_at, self._hanging, self._sent = Counter(), None, False, []

    def send(self, request):
        # The owner's notices are no part of a mailing.
        self._ledger.update(to for to in request["Destination"]["ToAddresses"] if not to.startswith("owner@"))
        if self._hang_at is not None and self._ledger.total() == self._hang_at:
            self._hanging = True
            return asyncio.get_running_loop().create_future()
        message_id = f"{uuid.uuid4().hex[:16]}-{uuid.uuid4()}-000000"
        self._sent.append((message_id, request.get("EmailTags", [])))
        return {"MessageId": message_id}

    def answer(self, operation, body):
        if operation == "/v2/email/account":
            return {"SendQuota": {"Max24HourSend": -1, "MaxSendRate": 1_000, "SentLast24Hours": 0}}
        return super().answer(operation, body)

    def control_events(self, count):
        """The `Send` events of the first emails, as EventBridge delivers them."""
        mails = (
            {"messageId": message_id, "tags": {tag["Name"]: [tag["Value"]] for tag in tags}}
            for message_id, tags in self._sent[:count]
        )
        return [{"source": "aws.ses", "detail": {"eventType": "Send", "mail": mail}} for mail in mails]

    def control_hang(self, at):
        """That email will be accepted and never answered."""
        self._hang_at = at
        return {}

    def findings(self):
        emailed = len(self._ledger)
        return {"emailed": emailed, "duplicates": self._ledger.total() - emailed, "hanging": self._hanging}
