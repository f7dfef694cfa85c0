"""Run jobs in a test: the stack of `template.yaml` in this process, with a clock to move and faults to inject."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eachturn.testing.faults import Call, Fault, Faults
    from eachturn.testing.mailbox import AcceptedEmail
    from eachturn.testing.record import Record
    from eachturn.testing.stack import Stack
    from eachturn.testing.stripe_server import StripeCall, StripeServer
    from eachturn.testing.turn_queue import Message

__all__ = ["AcceptedEmail", "Call", "Fault", "Faults", "Message", "Record", "Stack", "StripeCall", "StripeServer"]

# pytest imports this package wherever eachturn is installed, with or without moto, so it loads nothing until asked.
_LAZY = {
    "AcceptedEmail": "mailbox",
    "Call": "faults",
    "Fault": "faults",
    "Faults": "faults",
    "Message": "turn_queue",
    "Record": "record",
    "Stack": "stack",
    "StripeCall": "stripe_server",
    "StripeServer": "stripe_server",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'eachturn.testing' has no attribute {name!r}")
        try:
            return getattr(import_module(f"eachturn.testing.{_LAZY[name]}"), name)
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(
                f"eachturn.testing needs {error.name!r}, which is not installed. Install `eachturn[testing]`."
            ) from error
