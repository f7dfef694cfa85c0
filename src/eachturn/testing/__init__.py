"""Run jobs in a test: the stack of `template.yaml` in this process, with a clock to move and faults to inject."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from eachturn.testing.crash_safety import NotDeterministicWarning, OwnConnectionWarning
    from eachturn.testing.event_sources import Message
    from eachturn.testing.faults import Call, Fault, Faults, UnstruckFaultWarning
    from eachturn.testing.http_services import HttpCall, HttpServices
    from eachturn.testing.invocation import Record
    from eachturn.testing.mailbox import AcceptedEmail
    from eachturn.testing.stack import Stack
    from eachturn.testing.stripe_server import StripeCall, StripeServer

__all__ = [
    "AcceptedEmail",
    "Call",
    "Fault",
    "Faults",
    "HttpCall",
    "HttpServices",
    "Message",
    "NotDeterministicWarning",
    "OwnConnectionWarning",
    "Record",
    "Stack",
    "StripeCall",
    "StripeServer",
    "UnstruckFaultWarning",
]

_OLD_COPY = "The copy of eachturn in your app differs from the installed one, and hides it. Run: eachturn sync"
_MODULES = (
    "invocation",
    "faults",
    "mailbox",
    "event_sources",
    "stripe_server",
    "http_services",
    "crash_safety",
    "stack",
)

# pytest imports this package wherever eachturn is installed, with or without moto, so it loads nothing until asked.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'eachturn.testing' has no attribute {name!r}")
        try:
            modules = (import_module(f"eachturn.testing.{module}") for module in _MODULES)
            return next(getattr(module, name) for module in modules if hasattr(module, name))
        except ImportError as error:
            if str(error.name).partition(".")[0] == "eachturn":
                raise ImportError(_OLD_COPY) from error
            raise ModuleNotFoundError(
                f"eachturn.testing needs {error.name!r}, which is not installed. Install `eachturn[testing]`."
            ) from error
