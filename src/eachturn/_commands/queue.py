"""Taking the turns that the queue brings."""

from __future__ import annotations

from collections.abc import Mapping

from eachturn._commands.take_turn import take_turn
from eachturn._engine.deadlines import Time
from eachturn._engine.job_errors import explain
from eachturn._maintenance.follow_up import follow_up
from eachturn._store import nudges
from eachturn._store.runtime import Runtime
from eachturn.errors import EachturnError


def take_nudges(runtime: Runtime, time: Time, bodies: Mapping[str, str]) -> list[str]:
    """The ids of the messages to hand back. SQS moves one that keeps coming back to the dead-letter queue."""
    refused = []
    for taken, (message_id, body) in enumerate(bodies.items()):
        try:
            _take(runtime, Time(time.until, spare=taken > 0), nudges.parse(body))
        except Exception as error:
            code, message = explain(error)
            reason = message if isinstance(error, EachturnError) else None
            runtime.log.error("nudge.refused", message_id=message_id, code=code, reason=reason)
            refused.append(message_id)
    return refused


def _take(runtime: Runtime, time: Time, nudge: nudges.Nudge) -> None:
    run = runtime.stores.runs.read(nudge.job, nudge.run)
    if run is None:
        runtime.log.warning("nudge.dropped", job=nudge.job, run=nudge.run, seq=nudge.seq)
    elif released := take_turn(runtime, run, nudge.seq, time):
        follow_up(runtime, released)
