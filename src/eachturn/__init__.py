"""Scheduled jobs that loop over many rows on AWS Lambda."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eachturn.app import REMOVE, Add, App, Attachment, Email, Env, Row, Stripe, Table, job
from eachturn.errors import (
    BadEvent,
    ConditionFailed,
    EachturnError,
    EmailInDoubt,
    FailTurn,
    Hold,
    Interrupted,
    InvalidCursor,
    InvalidEmail,
    InvalidTransaction,
    InvalidValue,
    OutOfReach,
    SetupError,
    StripeInDoubt,
    StripeMismatch,
)
from eachturn.limits import CANCELLATION_PERIOD, STATE_FLUSH_INTERVAL, STATE_TTL

if TYPE_CHECKING:
    from eachturn.effects.email import SentEmail
    from eachturn.loops.context import Context
    from eachturn.loops.iterable import IterableJob
    from eachturn.loops.loop import LoopResult
    from eachturn.sdk import Sdk

__all__ = [
    "CANCELLATION_PERIOD",
    "REMOVE",
    "STATE_FLUSH_INTERVAL",
    "STATE_TTL",
    "Add",
    "App",
    "Attachment",
    "BadEvent",
    "ConditionFailed",
    "Context",
    "EachturnError",
    "Email",
    "EmailInDoubt",
    "Env",
    "FailTurn",
    "Hold",
    "Interrupted",
    "InvalidCursor",
    "InvalidEmail",
    "InvalidTransaction",
    "InvalidValue",
    "IterableJob",
    "LoopResult",
    "OutOfReach",
    "Row",
    "Sdk",
    "SentEmail",
    "SetupError",
    "Stripe",
    "StripeInDoubt",
    "StripeMismatch",
    "Table",
    "job",
]

# These bring boto3 with them, which declaring an app does not need.
_LAZY = {
    "IterableJob": "loops.iterable",
    "Context": "loops.context",
    "LoopResult": "loops.loop",
    "Sdk": "sdk",
    "SentEmail": "effects.email",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'eachturn' has no attribute {name!r}")
        return getattr(import_module(f"eachturn.{_LAZY[name]}"), name)
