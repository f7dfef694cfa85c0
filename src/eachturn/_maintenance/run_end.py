"""What follows from a run's end: its followers, its backfill's next run, and an event on EventBridge.

The write that ends a run also records that this is owed, so the sweep finishes it after a crash. Each run that it
starts has a fixed key, and so starts once. The event can be sent twice.
"""

from __future__ import annotations

import json
from datetime import timedelta

from botocore.exceptions import BotoCoreError, ClientError
from msgspec.structs import replace

from eachturn._maintenance import alerts
from eachturn._model.encoding.codec import iso
from eachturn._model.run import FINISHED, Run, Status, Trigger
from eachturn._model.starts import deferred, new_run, set_apart
from eachturn._store import starts
from eachturn._store.aws_errors import aws_code
from eachturn._store.runtime import Runtime

_PASSING = ("ThrottlingException", "InternalException", "InternalFailure")
_SEND_AGAIN = timedelta(minutes=5)
_SEND_WITHIN = timedelta(hours=1)


def announce(runtime: Runtime, run: Run) -> Run:
    if run.announce_at is None:
        return run
    if run.status in FINISHED and _is_whole_firing(runtime, run):
        if run.status is Status.COMPLETED or run.dismissed >= run.failed:
            _start_followers(runtime, run)
        elif run.parent is None and (waiting := runtime.settings.followers_of(run.job)):
            run = alerts.holding_up(runtime, run, waiting)
    if run.trigger is Trigger.BACKFILL and run.status in FINISHED:
        from eachturn._commands.backfill import go_on

        go_on(runtime, run.job, run.org)
    now = runtime.now()
    is_done = _send_event(runtime, run) or now >= (run.ended_at or now) + _SEND_WITHIN
    again = None if is_done else now + _SEND_AGAIN
    return (
        runtime.stores.runs.change(run, lambda one: replace(one, announce_at=again) if one.seq == run.seq else None)
        or run
    )


def _is_whole_firing(runtime: Runtime, run: Run) -> bool:
    is_followed_retry = run.parent and runtime.settings.followers_of(run.job)
    first = runtime.stores.runs.read(run.job, run.first_run) if is_followed_retry else None
    return not (first or run).is_for_some_rows


def _start_followers(runtime: Runtime, run: Run) -> None:
    chain = (*run.chain, run.job)
    for job in runtime.settings.followers_of(run.job):
        if job in chain:
            runtime.log.error("follower.cycle", job=run.job, run=run.run, follower=job)
            continue
        # Keyed by the firing, so that it is the same run whichever of the firing's retries completes.
        follower = new_run(Trigger.AFTER, run.window_start, runtime.now(), job=job, org=run.org)
        follower = replace(set_apart(follower, run.job, run.first_run), started_by=(run.job, run.run), chain=chain)
        starts.start_once(runtime, deferred(follower))


def _send_event(runtime: Runtime, run: Run) -> bool:
    """Returns False if it is worth trying again. A role that may not send events is not asked twice."""
    if not (bus := runtime.settings.event_bus):
        return True
    names = ("job", "run", "run_uid", "first_run", "org", "trigger", "status", "done", "failed")
    detail = {"stack": runtime.settings.stack} | {name: getattr(run, name) for name in names}
    detail |= {"window_start": iso(run.window_start), "error": run.error and run.error.code}
    entry = {"EventBusName": bus, "Source": "eachturn", "DetailType": "Run Ended", "Detail": json.dumps(detail)}
    try:
        code = runtime.client("events").put_events(Entries=[entry])["Entries"][0].get("ErrorCode")
        is_passing = code in _PASSING
    except ClientError as error:
        code = aws_code(error)
        is_passing = code in _PASSING or error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500
    except BotoCoreError as error:
        code, is_passing = aws_code(error), True
    if code:
        runtime.log.warning("event.refused", job=run.job, run=run.run, code=code)
    return not is_passing
