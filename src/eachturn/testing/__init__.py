"""Run jobs in a test: the stack of `template.yaml` in this process, with a clock to move and faults to inject."""

from eachturn.testing.faults import Call, Fault, Faults
from eachturn.testing.mailbox import SentEmail
from eachturn.testing.record import Record
from eachturn.testing.stack import Stack
from eachturn.testing.stripe_server import StripeServer

__all__ = ["Call", "Fault", "Faults", "Record", "SentEmail", "Stack", "StripeServer"]
