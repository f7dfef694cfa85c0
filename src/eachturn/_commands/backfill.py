"""`backfill` and `cancel_backfill`: running the firings that a job missed, one after another."""

from datetime import datetime, timedelta
from typing import Any, NamedTuple

from msgspec.structs import replace

from eachturn import events
from eachturn._commands import control
from eachturn._commands.start import wanted_run
from eachturn._commands.take_turn import as_declared
from eachturn._engine.deadlines import Time
from eachturn._model.encoding.codec import cut, from_json, iso, size
from eachturn._model.entries import Missing, PendingBackfill
from eachturn._model.run import HaltRequest, Run, Status, Trigger
from eachturn._model.starts import firing_key, overlap_key_of, set_apart
from eachturn._model.transitions import BY_BYTES
from eachturn._store import starts
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent, refusal

_PENDING_BYTES = 300_000


class _Firing(NamedTuple):
    """The run that a backfill would start for a firing, and the run that the firing has had."""

    wanted: Run
    stored: Run | None
    is_missing: bool
    cancelled_after: int | None = None


def backfill(runtime: Runtime, time: Time, event: events.Backfill) -> dict[str, Any]:
    job, org, dry_run = event.job, event.org, event.dry_run
    wanted: dict[datetime, Run] = {}
    for firing in sorted(event.firings, key=lambda firing: firing.time):
        start = events.RunStart(job=job, handler=event.handler, data=firing.data, org=org)
        run = wanted_run(runtime, Trigger.BACKFILL, firing.time, start)
        if wanted.setdefault(run.window_start, run).inputs != run.inputs:
            raise BadEvent(f"`firings` has {iso(run.window_start)} twice, with different data. Give each time once.")
    if late := [moment for moment in wanted if moment > runtime.now()]:
        raise BadEvent(f"The run for {iso(late[0])} is not due yet. Backfill only times that have passed.")
    days = runtime.settings.keep_runs_days
    if days and wanted and min(wanted) < runtime.now() - timedelta(days=days):
        reason = f"Runs are kept for {days} days, so nothing can tell whether there was one for {iso(min(wanted))}."
        raise refusal("TOO_OLD", reason, "Start the backfill later, or start that run by its window_start.")
    found = [_locate_firing(runtime, as_declared(runtime, run, time), again=event.again) for run in wanted.values()]
    missing = [
        Missing(
            run.run, run.window_start, run.handler, run.data, overlap_key_of(run), event.by and cut(event.by, BY_BYTES)
        )
        for run, _, is_missing, _ in found
        if is_missing
    ]
    if not dry_run:
        _add(runtime, job, org, missing)
        starts.continue_backfill(runtime, job, org)
    listed = [
        {"time": run.window_start, "data": from_json(run.data), "missing": is_missing}
        | {"run": stored and stored.run, "status": stored and stored.status, "cancelled_after": cancelled_after}
        for run, stored, is_missing, cancelled_after in found
    ]
    return {"job": job, "org": org, "dry_run": dry_run, "firings": listed} | starts.backfill_progress(runtime, job, org)


def _locate_firing(runtime: Runtime, wanted: Run, *, again: bool) -> _Firing:
    """Like `locate`, but also finds a run under another key: one started with `at`, `again` or by another job."""
    placed, stored = starts.locate(runtime, wanted)
    if starts.firing_needs_run(stored) or (stored and stored.status is Status.CANCELLED):
        apart = runtime.stores.runs.starting_with(wanted.job, f"{firing_key(wanted.window_start, wanted.org)}+")
        alike = [run for run in apart if run.parent is None and run.inputs == wanted.inputs]
        begun = (run for run in (stored, *alike) if run and not starts.firing_needs_run(run))
        stored = max(begun, key=lambda run: (run.status is not Status.CANCELLED, run.created_at), default=stored)
    if stored is None or starts.firing_needs_run(stored) or stored.status is not Status.CANCELLED:
        return _Firing(placed, stored, starts.firing_needs_run(stored))
    # The new run gets a key of its own, so that the cancelled run's record is kept.
    return _Firing(set_apart(placed, stored.run_uid), stored, again, stored.done)


def cancel_backfill(runtime: Runtime, job: str, org: str | None, *, let_run_finish: bool) -> dict[str, Any]:
    dropped = 0
    while (stored := runtime.stores.locks.backfill(job, org)) and stored.pending:
        dropped = len(stored.pending)
        starts.save_backfill_if_unchanged(runtime, replace(stored, pending=()), stored)
    current = starts.backfill_run(runtime, stored)
    if current is not None and current.status in starts.UNFINISHED:
        if let_run_finish:
            return {"job": job, "org": org, "dropped": dropped, "cancelled": None}
        try:
            control.pause_or_cancel(runtime, events.Cancel(job=job, run=current.run, org=org))
            return {"job": job, "org": org, "dropped": dropped, "cancelled": current.run}
        except BadEvent as error:
            # WRONG_STATUS means that the run has ended in the meantime.
            if error.refusal.code != "WRONG_STATUS":
                raise
    if not dropped:
        whose = "" if org is None else f" for the organisation {org!r}"
        raise refusal("NO_BACKFILL", f"The job {job!r} has no backfill under way{whose}, so nothing was cancelled.")
    return {"job": job, "org": org, "dropped": dropped, "cancelled": None}


def _add(runtime: Runtime, job: str, org: str | None, missing: list[Missing]) -> None:
    """Adds the firings to the backfill's list, and starts the first unless one of its runs is unfinished."""
    while missing:
        stored = runtime.stores.locks.backfill(job, org)
        current = starts.backfill_run(runtime, stored)
        if current and current.request is HaltRequest.CANCEL:
            raise refusal("UNDER_WAY", f"Run {current.run} of {job!r} is being cancelled. Try again once it has ended.")
        # Cancelling a run ends its backfill, so drop the firings that were left of that one.
        kept = stored.pending if stored and not (current and current.status is Status.CANCELLED) else ()
        distinct = {(one.run, one.overlap_key): one for one in (*kept, *missing)}
        pending = tuple(sorted(distinct.values(), key=lambda one: one.time))
        if size(pending) > _PENDING_BYTES:
            raise BadEvent(f"The runs to start take more than {_PENDING_BYTES:,} bytes. Backfill a shorter period.")
        merged = PendingBackfill(job=job, org=org, claim="", pending=pending)
        if stored and current and current.status in starts.UNFINISHED:
            merged = replace(merged, started=stored.started)
            saved = starts.save_backfill_if_unchanged(runtime, replace(merged, current=current.run), stored)
        else:
            saved = starts.start_next_firing(runtime, merged, stored)
        if saved:
            return
