"""SES's SendEmail, with a ledger of who was sent how many."""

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
        self._ledger, self._hang_at, self._hanging = Counter(), None, False

    def send(self, request):
        self._ledger.update(request["Destination"]["ToAddresses"])
        if self._hang_at is not None and self._ledger.total() == self._hang_at:
            self._hanging = True
            return asyncio.get_running_loop().create_future()
        return {"MessageId": f"{uuid.uuid4().hex[:16]}-{uuid.uuid4()}-000000"}

    def control_hang(self, at):
        """That email will be accepted and never answered."""
        self._hang_at = at
        return {}

    def findings(self):
        emailed = len(self._ledger)
        return {"emailed": emailed, "duplicates": self._ledger.total() - emailed, "hanging": self._hanging}
