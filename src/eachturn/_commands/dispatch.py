"""Handing each of an operator's events to the function that carries it out."""

from __future__ import annotations

from typing import Any

from msgspec import UNSET
from msgspec.structs import asdict

from eachturn import events
from eachturn._commands import backfill, control, dismiss, erase, settle, try_run
from eachturn._engine.deadlines import Time
from eachturn._model.encoding.codec import attributes
from eachturn._model.run import HaltRequest
from eachturn._queries import effects, overview, runs
from eachturn._queries.describe import describe
from eachturn._store.runtime import Runtime


def answer(runtime: Runtime, time: Time, event: events.Action) -> Any:
    fields = asdict(event)
    match event:
        case events.Try():
            return try_run.try_once(runtime, time, **fields)
        case events.Resume():
            return control.resume(runtime, **fields)
        case events.RetryFailed():
            return control.retry_failed(runtime, time, **fields)
        case events.Pause():
            return control.ask(runtime, HaltRequest.PAUSE, **fields)
        case events.Cancel():
            return control.ask(runtime, HaltRequest.CANCEL, **fields)
        case events.Settle():
            return settle.settle(runtime, **fields)
        case events.Status():
            return runs.status(runtime, **fields)
        case events.Describe():
            return describe(runtime, **fields)
        case events.Backfill():
            return backfill.backfill(runtime, time, **fields)
        case events.CancelBackfill():
            return backfill.cancel_backfill(runtime, **fields)
        case events.Dismiss():
            return dismiss.dismiss(runtime, **fields)
        case events.Find():
            return attributes(effects.find(runtime, **fields))
        case events.Forget():
            return attributes(erase.forget(runtime, time, **fields))
        case events.Unsettled():
            return overview.unsettled_answer(runtime, **fields)
        case events.Jobs():
            described = describe(runtime, job=None, handler=None, data=UNSET)["jobs"]
            states = overview.jobs(runtime, described, runtime.settings.schedule_group, **fields)
            return {"jobs": [one.fields() for one in states], "notes": overview.notes(runtime)}
    raise AssertionError(f"Nothing handles {type(event).__name__}.")
