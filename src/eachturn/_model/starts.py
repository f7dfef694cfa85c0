"""Pure functions that make a new run, with its key and the name of its lock."""

from __future__ import annotations

import re
from datetime import UTC, datetime, timedelta
from typing import Any

import uuid6
from msgspec.structs import replace

from eachturn._model import transitions
from eachturn._model.encoding.codec import digest, to_json
from eachturn._model.limits import DATA_BYTES, RUN_LIFETIME
from eachturn._model.run import Run, Status, Trigger, run_key
from eachturn.errors import BadEvent

PLAN_PREFIX = "plan-"
_PLAIN = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.:-]{0,47}")


def tag(text: str | None) -> str | None:
    """An organisation or an overlap key made safe for a stored key, where `#`, `@` and `+` have meanings."""
    return text if text is None or _PLAIN.fullmatch(text) else f"_{digest(text)[:24]}"


def firing_key(window_start: datetime, org: str | None) -> str:
    return run_key(window_start) + ("" if org is None else f"@{tag(org)}")


def plan_key(uid: str) -> str:
    return f"{PLAN_PREFIX}{uid}"


def overlap_key_of(run: Run) -> str | None:
    """The run's lock name if its job's `overlap_key` chose one, and None if it only stands for the organisation."""
    return None if run.lock_name == tag(run.org) else run.lock_name


def stored_data(data: Any) -> str | None:
    try:
        return None if data is None else to_json(data, DATA_BYTES)
    except ValueError as error:
        raise BadEvent(f"The event's `data` cannot be stored: {error}. Keep it elsewhere, and pass its id.") from None


def new_run(
    trigger: Trigger,
    due: datetime,
    now: datetime,
    *,
    job: str,
    handler: str | None = None,
    data: str | None = None,
    org: str | None = None,
) -> Run:
    uid = str(uuid6.uuid7())
    window_start = due.astimezone(UTC).replace(microsecond=due.microsecond // 1000 * 1000)
    return Run(
        job=job,
        run=firing_key(window_start, org),
        run_uid=uid,
        origin=uid,
        window_start=window_start,
        trigger=trigger,
        handler=handler or job,
        data=data,
        org=org,
        lock_name=tag(org),
        created_at=now,
        updated_at=now,
        checkpoint_at=now,
        expires_at=now + timedelta(seconds=RUN_LIFETIME),
    )


def set_apart(run: Run, *by: object) -> Run:
    """Adds a digest of `by` to the run's key, to tell it from other runs with the same time and organisation."""
    return replace(run, run=f"{firing_key(run.window_start, run.org)}+{digest(*by)[:20]}")


def deferred(run: Run, at: datetime | None = None) -> Run:
    """Queues a new run without its lock. Its first nudge takes the lock, or puts the run in the wait queue."""
    now = run.created_at
    at = max(at or now, now)
    run = replace(run, patient=True, gated=True, checkpoint_at=at, expires_at=at + timedelta(seconds=RUN_LIFETIME))
    return transitions.ready(run, Status.QUEUED, now, (at - now).total_seconds())
