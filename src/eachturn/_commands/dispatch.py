"""Routes each operator's event to the command or query that carries it out."""

from typing import Any

from msgspec.structs import asdict

from eachturn import events
from eachturn._commands import approve, backfill, check_databases, control, erase, plan, retry, settle, try_run
from eachturn._engine.deadlines import Time
from eachturn._model.encoding.codec import attributes
from eachturn._model.plans import plan_report
from eachturn._queries import lookup, overview, runs, story
from eachturn._store.runtime import Runtime


def answer(runtime: Runtime, time: Time, event: events.Action) -> Any:
    fields = asdict(event)
    match event:
        case events.Try():
            return try_run.try_once(runtime, time, event)
        case events.StartPlan():
            return attributes(plan_report(plan.plan(runtime, time, event)))
        case events.PlanStatus():
            return attributes(plan_report(lookup.find_plan(runtime, event.job, event.plan, event.org)))
        case events.Resume():
            return control.resume(runtime, time, event)
        case events.Approve():
            return approve.approve(runtime, event)
        case events.Reject():
            return approve.reject(runtime, event)
        case events.RetryFailed():
            return retry.retry_failed(runtime, time, event)
        case events.Pause() | events.Cancel():
            return control.pause_or_cancel(runtime, event)
        case events.Settle():
            return settle.settle(runtime, event)
        case events.StatusQuery():
            return runs.status(runtime, **fields)
        case events.Describe():
            return overview.describe(runtime, **fields)
        case events.Backfill():
            return backfill.backfill(runtime, time, event)
        case events.CancelBackfill():
            return backfill.cancel_backfill(runtime, event.job, event.org, let_run_finish=event.let_run_finish)
        case events.Dismiss():
            return retry.dismiss(runtime, event)
        case events.Find():
            return attributes(story.find(runtime, **fields))
        case events.Forget():
            return attributes(erase.forget(runtime, time, event))
        case events.Unsettled():
            return overview.unsettled_answer(runtime, **fields)
        case events.Jobs():
            return overview.jobs_answer(runtime, **fields)
        case events.CheckDatabases():
            return check_databases.check_databases(runtime, time)
    raise AssertionError(f"Nothing handles {type(event).__name__}.")
