"""`backfill` and `cancel_backfill`.

One item for each job and organisation holds the firings that are still to run. Each run is created in one transaction
with the change that takes it off that list, and the next is created when it ends.
"""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Any, Protocol

from msgspec.structs import replace

from eachturn._commands import control
from eachturn._commands.start import locate, wanted_run
from eachturn._commands.take_turn import as_declared
from eachturn._engine.deadlines import Time
from eachturn._model.encoding.codec import from_json, iso, size
from eachturn._model.entries import Backfill, Missing, new_id
from eachturn._model.run import ACTIVE, HaltRequest, Run, Status, Trigger
from eachturn._model.starts import deferred, firing_key, new_run
from eachturn._store import nudges, starts
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent, refusal

_PENDING_BYTES = 300_000
_UNFINISHED = ACTIVE | {Status.STOPPED}


class ScheduledFiring(Protocol):
    @property
    def time(self) -> datetime: ...
    @property
    def data(self) -> Any: ...


def backfill(
    runtime: Runtime,
    time: Time,
    *,
    job: str,
    handler: str | None,
    org: str | None,
    firings: Sequence[ScheduledFiring],
    dry_run: bool,
) -> dict[str, Any]:
    wanted: dict[datetime, Run] = {}
    for firing in sorted(firings, key=lambda firing: firing.time):
        run = wanted_run(runtime, Trigger.BACKFILL, firing.time, job=job, handler=handler, data=firing.data, org=org)
        if wanted.setdefault(run.window_start, run).inputs != run.inputs:
            raise BadEvent(f"Two firings are for {iso(run.window_start)}, with different data. Give one for each time.")
    if late := [moment for moment in wanted if moment > runtime.now()]:
        raise BadEvent(f"The firing for {iso(late[0])} is not due yet. Backfill only times that have passed.")
    days = runtime.settings.keep_runs_days
    if days and wanted and min(wanted) < runtime.now() - timedelta(days=days):
        reason = f"Runs are kept for {days} days, so nothing can tell whether the firing for {iso(min(wanted))} ran."
        raise refusal("TOO_OLD", reason, "Start the backfill later, or start that firing by its window_start.")
    found = [_placed(runtime, as_declared(runtime, run, time)) for run in wanted.values()]
    missing = [
        Missing(run.run, run.window_start, run.handler, run.data) for run, stored in found if _is_missing(stored)
    ]
    if not dry_run:
        _add(runtime, job, org, missing)
        go_on(runtime, job, org)
    listed = [
        {"time": run.window_start, "data": from_json(run.data), "missing": _is_missing(stored)}
        | {"run": stored and stored.run, "status": stored and stored.status}
        for run, stored in found
    ]
    return {"job": job, "org": org, "dry_run": dry_run, "firings": listed} | progress(runtime, job, org)


def _placed(runtime: Runtime, wanted: Run) -> tuple[Run, Run | None]:
    """A run that was started with `at`, or by another job, has a key of its own. It is the firing all the same."""
    placed, stored = locate(runtime, wanted)
    if _is_missing(stored):
        apart = runtime.stores.runs.starting_with(wanted.job, f"{firing_key(wanted.window_start, wanted.org)}+")
        alike = (run for run in apart if run.parent is None and run.inputs == wanted.inputs and not _is_missing(run))
        stored = next(alike, stored)
    return placed, stored


def progress(runtime: Runtime, job: str, org: str | None) -> dict[str, Any]:
    """The key of the backfill's unfinished run, and how many firings come after it."""
    stored = runtime.stores.locks.backfill(job, org)
    current = _current(runtime, stored)
    pending = len(stored.pending) if stored and not (current and current.status is Status.CANCELLED) else 0
    return {"current": current.run if current and current.status in _UNFINISHED else None, "pending": pending}


def cancel_backfill(runtime: Runtime, *, job: str, org: str | None) -> dict[str, Any]:
    dropped = 0
    while (stored := runtime.stores.locks.backfill(job, org)) and stored.pending:
        dropped = len(stored.pending)
        _save(runtime, replace(stored, pending=()), stored)
    current = _current(runtime, stored)
    if current is not None and current.status in _UNFINISHED:
        try:
            control.ask(runtime, HaltRequest.CANCEL, job=job, run=current.run, org=org)
            return {"job": job, "org": org, "dropped": dropped, "cancelled": current.run}
        except BadEvent as error:
            # It has ended in the meantime.
            if error.refusal.code != "WRONG_STATUS":
                raise
    if not dropped:
        whose = "" if org is None else f" for the organisation {org!r}"
        raise refusal("NO_BACKFILL", f"The job {job!r} has no backfill under way{whose}, so nothing was cancelled.")
    return {"job": job, "org": org, "dropped": dropped, "cancelled": None}


def go_on(runtime: Runtime, job: str, org: str | None) -> None:
    """Starts the backfill's next run, if its last one has finished."""
    while (stored := runtime.stores.locks.backfill(job, org)) and stored.pending:
        if (current := _current(runtime, stored)) and current.status not in (Status.COMPLETED, Status.PARTIAL):
            return
        _start_next(runtime, stored, stored)


def _add(runtime: Runtime, job: str, org: str | None, missing: list[Missing]) -> None:
    while missing:
        stored = runtime.stores.locks.backfill(job, org)
        current = _current(runtime, stored)
        if current and current.request is HaltRequest.CANCEL:
            raise refusal("UNDER_WAY", f"Run {current.run} of {job!r} is being cancelled. Try again once it has ended.")
        # A cancelled run has ended its backfill, so what was left of that one is not taken up.
        kept = stored.pending if stored and not (current and current.status is Status.CANCELLED) else ()
        pending = tuple(sorted({one.run: one for one in (*kept, *missing)}.values(), key=lambda one: one.time))
        if size(pending) > _PENDING_BYTES:
            raise BadEvent(f"The firings to run take more than {_PENDING_BYTES:,} bytes. Backfill a shorter period.")
        merged = Backfill(job=job, org=org, claim="", pending=pending)
        if current and current.status in _UNFINISHED:
            saved = _save(runtime, replace(merged, current=current.run), stored)
        else:
            saved = _start_next(runtime, merged, stored)
        if saved:
            return


def _start_next(runtime: Runtime, wanted: Backfill, seen: Backfill | None) -> bool:
    """Stores `wanted` together with its first run that is still missing. Returns False if it lost a race."""
    for number, firing in enumerate(wanted.pending):
        stored = runtime.stores.runs.read(wanted.job, firing.run)
        if not _is_missing(stored):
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
    return _save(runtime, replace(wanted, current=None, pending=()), seen)


def _save(runtime: Runtime, wanted: Backfill, seen: Backfill | None) -> bool:
    put = runtime.stores.locks.put_backfill_if_unchanged(replace(wanted, claim=new_id()), seen)
    return not runtime.stores.log.write([put])


def _current(runtime: Runtime, stored: Backfill | None) -> Run | None:
    return runtime.stores.runs.read(stored.job, stored.current) if stored and stored.current else None


def _is_missing(run: Run | None) -> bool:
    """A firing is missing if it has no run, was skipped, or is a backfill's that was cancelled before any turn."""
    if run is None or run.status is Status.SKIPPED:
        return True
    return run.trigger is Trigger.BACKFILL and run.status is Status.CANCELLED and run.gated and not run.resumes
