"""Scheduled jobs that loop over many rows on AWS Lambda."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eachturn._model.app import REMOVE, Add, App, Attachment, Email, Env, Http, Row, Stripe, Table, Webhooks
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
    from eachturn._client.backfills import BackfillReport, FiringReport
    from eachturn._client.client import Client
    from eachturn._client.logs import LogLine
    from eachturn._client.reports import (
        CauseReport,
        Explanation,
        FailedRow,
        HistoryEntry,
        JobOverview,
        JobReport,
        NextStep,
        Overview,
        ProgressReport,
        Report,
        SettlementReport,
        StepReport,
    )
    from eachturn._commands.erase import Erasure
    from eachturn._effects.email.send import SentEmail
    from eachturn._engine.loop import LoopResult
    from eachturn._model.definitions import ScheduleReport
    from eachturn._queries.effects import Finding, Findings
    from eachturn._queries.overview import Need

__all__ = [
    "CANCELLATION_PERIOD",
    "REMOVE",
    "STATE_FLUSH_INTERVAL",
    "STATE_TTL",
    "Add",
    "App",
    "Attachment",
    "BackfillReport",
    "BadEvent",
    "CauseReport",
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
    "Finding",
    "Findings",
    "FiringReport",
    "HistoryEntry",
    "Hold",
    "Http",
    "Interrupted",
    "InvalidCursor",
    "InvalidEmail",
    "InvalidParams",
    "InvalidTransaction",
    "InvalidValue",
    "IterableJob",
    "JobOverview",
    "JobReport",
    "LogLine",
    "LoopResult",
    "Need",
    "NextStep",
    "NoAnswer",
    "NotFound",
    "NotMade",
    "OutOfReach",
    "Overview",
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
    "StepReport",
    "StillRunning",
    "Stripe",
    "StripeInDoubt",
    "StripeMismatch",
    "Table",
    "Webhooks",
    "job",
]

# These bring boto3 with them, which declaring an app does not need.
_LAZY = {
    "IterableJob": "_api.iterable",
    "Context": "_api.context",
    "LoopResult": "_engine.loop",
    "Sdk": "_api.sdk",
    "SentEmail": "_effects.email.send",
    "BackfillReport": "_client.backfills",
    "FiringReport": "_client.backfills",
    "Client": "_client.client",
    "FailedRow": "_client.reports",
    "JobReport": "_client.reports",
    "Report": "_client.reports",
    "SettlementReport": "_client.reports",
    "StepReport": "_client.reports",
    "ScheduleReport": "_model.definitions",
    "CauseReport": "_client.reports",
    "Explanation": "_client.reports",
    "HistoryEntry": "_client.reports",
    "JobOverview": "_client.reports",
    "NextStep": "_client.reports",
    "Overview": "_client.reports",
    "ProgressReport": "_client.reports",
    "LogLine": "_client.logs",
    "Finding": "_queries.effects",
    "Findings": "_queries.effects",
    "Erasure": "_commands.erase",
    "Need": "_queries.overview",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'eachturn' has no attribute {name!r}")
        return getattr(import_module(f"eachturn.{_LAZY[name]}"), name)
