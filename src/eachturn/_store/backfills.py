"""A backfill's list of the firings still to run, kept in one item for each job and organisation.

Each run is created in the same transaction that takes it off the list, and the next is created when it ends.
"""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from eachturn._model.entries import Backfill, new_id
from eachturn._model.run import FINISHED, Run, Status, Trigger
from eachturn._model.starts import deferred, new_run
from eachturn._store import nudges, starts
from eachturn._store.runtime import Runtime


def start_next_if_due(runtime: Runtime, job: str, org: str | None) -> None:
    """Starts the backfill's next run, if its last one has finished."""
    while (stored := runtime.stores.locks.backfill(job, org)) and stored.pending:
        if (current := current_run(runtime, stored)) and current.status not in FINISHED:
            return
        start_next(runtime, stored, stored)


def start_next(runtime: Runtime, wanted: Backfill, seen: Backfill | None) -> bool:
    """Creates the run of the first firing that is still missing, and stores the rest. False if it lost a race."""
    for number, firing in enumerate(wanted.pending):
        stored = runtime.stores.runs.read(wanted.job, firing.run)
        if not is_missing(stored):
            continue
        what: dict[str, Any] = {"job": wanted.job, "handler": firing.handler, "data": firing.data, "org": wanted.org}
        run = replace(new_run(Trigger.BACKFILL, firing.time, runtime.now(), **what), run=firing.run, announces=True)
        if stored:
            run = replace(run, version=stored.version, seq=stored.seq, notices=stored.notices)
        rest = replace(wanted, claim=new_id(), current=run.run, pending=wanted.pending[number + 1 :])
        put = runtime.stores.locks.put_backfill_if_unchanged(rest, seen)
        if created := starts.create(runtime, deferred(run), put, in_place_of=stored):
            nudges.send_or_leave(runtime, created)
        return created is not None
    return save_if_unchanged(runtime, replace(wanted, current=None, pending=()), seen)


def save_if_unchanged(runtime: Runtime, wanted: Backfill, seen: Backfill | None) -> bool:
    put = runtime.stores.locks.put_backfill_if_unchanged(replace(wanted, claim=new_id()), seen)
    return not runtime.stores.log.write([put])


def current_run(runtime: Runtime, stored: Backfill | None) -> Run | None:
    return runtime.stores.runs.read(stored.job, stored.current) if stored and stored.current else None


def is_missing(run: Run | None) -> bool:
    """Whether a firing needs a run: it has none, it was skipped, or its backfill run was cancelled before any turn."""
    if run is None or run.status is Status.SKIPPED:
        return True
    return run.trigger is Trigger.BACKFILL and run.status is Status.CANCELLED and run.gated and not run.resumes
