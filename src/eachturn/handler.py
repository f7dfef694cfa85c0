"""The Lambda entry point. It only translates."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

from eachturn import events
from eachturn._commands import start, take_turn
from eachturn._effects.email.ses_events import record_report
from eachturn._engine.deadlines import Time
from eachturn._model.encoding.codec import jsonable
from eachturn._model.run import Run
from eachturn._store.runtime import Runtime
from eachturn._store.starts import SesReport
from eachturn.errors import BadEvent
from eachturn.settings import read_settings

__all__ = ["handle"]

# Seconds kept back from the function's own timeout, to settle a claimed call and release the run.
_RESERVE = 30


@cache
def _runtime() -> Runtime:
    return Runtime(read_settings(os.environ))


def handle(event: Any, context: Any) -> Any:
    return handle_on(_runtime, event, context)


def handle_on(get_runtime: Callable[[], Runtime], event: Any, context: Any) -> Any:
    """Handles an event on a runtime of the caller's. The test harness's has its own clock and transport."""
    try:
        parsed, runtime = events.parse(event), get_runtime()
        runtime.transport.distrust_connections()
        runtime.request_id = getattr(context, "aws_request_id", None)
        left = context.get_remaining_time_in_millis() / 1000
        answer = _dispatch(runtime, Time(runtime.clock() + left - min(_RESERVE, left / 5)), parsed)
    except BadEvent as error:
        if events.REFUSAL not in (getattr(getattr(context, "client_context", None), "custom", None) or ()):
            raise
        answer = {events.REFUSAL: error.refusal._asdict()}
    return jsonable(answer.attributes() if isinstance(answer, Run) else answer)


def _dispatch(runtime: Runtime, time: Time, event: events.Action | events.Messages | events.SesEvent) -> Any:
    match event:
        case events.Messages(records):
            refused = take_turn.take_nudges(runtime, time, {record.message_id: record.body for record in records})
            return {"batchItemFailures": [{"itemIdentifier": message_id} for message_id in refused]}
        case events.SesEvent(key, message_id, note, about):
            return {"recorded": key is not None and record_report(runtime, SesReport(key, message_id, note, about))}
        case events.Fire():
            return start.fire(runtime, time, event)
        case events.RunNow():
            return start.run_now(runtime, time, event)
        case events.Sweep():
            # A turn never sweeps, so the sweep's code is kept out of its cold start.
            from eachturn._maintenance.sweep import sweep

            return sweep(runtime, time)
    # An operator's events are imported only when one comes, to keep them out of every job's cold start.
    from eachturn._commands.dispatch import answer

    return answer(runtime, time, event)
