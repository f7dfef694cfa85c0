"""Scheduled jobs that loop over many rows on AWS Lambda."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eachturn._model.app import (
    REMOVE,
    Add,
    App,
    Attachment,
    Bucket,
    Email,
    Env,
    FailureReport,
    HookPlace,
    Http,
    Postgres,
    Row,
    Stripe,
    Table,
    Webhooks,
)
from eachturn._model.declared_limits import Limits
from eachturn._model.jobs import job
from eachturn._model.limits import CANCELLATION_PERIOD, STATE_FLUSH_INTERVAL, STATE_TTL
from eachturn._model.schedules import Cron, Every
from eachturn.errors import (
    BadEvent,
    ConditionFailed,
    EachturnError,
    EffectInDoubt,
    EmailInDoubt,
    FailTurn,
    Hold,
    Interrupted,
    InvalidCursor,
    InvalidEmail,
    InvalidParams,
    InvalidTransaction,
    InvalidValue,
    NoAnswer,
    NotFound,
    NotMade,
    OutOfReach,
    Refused,
    RequestError,
    SetupError,
    StillRunning,
    StripeInDoubt,
    StripeMismatch,
)

if TYPE_CHECKING:
    from eachturn._api.context import Context
    from eachturn._api.iterable import IterableJob
    from eachturn._api.sdk import Sdk
    from eachturn._client.client import Client
    from eachturn._commands.erase import Erasure
    from eachturn._effects.email.send import SentEmail
    from eachturn._engine.loop import LoopResult
    from eachturn._engine.members import Batch
    from eachturn._model.approvals import ApprovalRequest
    from eachturn._model.firings import ScheduleReport
    from eachturn._model.plans import PlanReport
    from eachturn._model.usage import Usage
    from eachturn._model.views import (
        BackfillReport,
        CauseReport,
        CheckReport,
        Explanation,
        FailedRow,
        Finding,
        Findings,
        FiringReport,
        HistoryEntry,
        Impact,
        JobOverview,
        JobReport,
        LogLine,
        MoneyTotal,
        Need,
        NextStep,
        Overview,
        Page,
        ProgressReport,
        Report,
        SettlementReport,
        Stall,
        StepReport,
    )
    from eachturn._queries.before_start import StartReview
    from eachturn._queries.next_actions import AllowedActions

__all__ = [
    "CANCELLATION_PERIOD",
    "REMOVE",
    "STATE_FLUSH_INTERVAL",
    "STATE_TTL",
    "Add",
    "AllowedActions",
    "App",
    "ApprovalRequest",
    "Attachment",
    "BackfillReport",
    "BadEvent",
    "Batch",
    "Bucket",
    "CauseReport",
    "CheckReport",
    "Client",
    "ConditionFailed",
    "Context",
    "Cron",
    "EachturnError",
    "EffectInDoubt",
    "Email",
    "EmailInDoubt",
    "Env",
    "Erasure",
    "Every",
    "Explanation",
    "FailTurn",
    "FailedRow",
    "FailureReport",
    "Finding",
    "Findings",
    "FiringReport",
    "HistoryEntry",
    "Hold",
    "HookPlace",
    "Http",
    "Impact",
    "Interrupted",
    "InvalidCursor",
    "InvalidEmail",
    "InvalidParams",
    "InvalidTransaction",
    "InvalidValue",
    "IterableJob",
    "JobOverview",
    "JobReport",
    "Limits",
    "LogLine",
    "LoopResult",
    "MoneyTotal",
    "Need",
    "NextStep",
    "NoAnswer",
    "NotFound",
    "NotMade",
    "OutOfReach",
    "Overview",
    "Page",
    "PlanReport",
    "Postgres",
    "ProgressReport",
    "Refused",
    "Report",
    "RequestError",
    "Row",
    "ScheduleReport",
    "Sdk",
    "SentEmail",
    "SettlementReport",
    "SetupError",
    "Stall",
    "StartReview",
    "StepReport",
    "StillRunning",
    "Stripe",
    "StripeInDoubt",
    "StripeMismatch",
    "Table",
    "Usage",
    "Webhooks",
    "job",
]

# These bring boto3 with them, which declaring an app does not need. The client's views are loaded late too.
_LAZY = {
    "IterableJob": "_api.iterable",
    "Batch": "_engine.members",
    "Context": "_api.context",
    "LoopResult": "_engine.loop",
    "Sdk": "_api.sdk",
    "SentEmail": "_effects.email.send",
    "Client": "_client.client",
    "ApprovalRequest": "_model.approvals",
    "ScheduleReport": "_model.firings",
    "PlanReport": "_model.plans",
    "Usage": "_model.usage",
    "StartReview": "_queries.before_start",
    "AllowedActions": "_queries.next_actions",
    "Erasure": "_commands.erase",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'eachturn' has no attribute {name!r}")
        return getattr(import_module(f"eachturn.{_LAZY.get(name, '_model.views')}"), name)
