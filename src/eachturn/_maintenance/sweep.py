"""The sweep: runs every minute, recovers runs after a crash, summarises the jobs, and scans for missed firings.

Once a day it also prunes the expired markers in the app's databases.
"""

from datetime import datetime, timedelta

from msgspec.structs import replace

from eachturn._engine.deadlines import Time
from eachturn._engine.job_errors import explain
from eachturn._maintenance import missed_firings, notices, summaries
from eachturn._maintenance.alerts import STUCK_AFTER
from eachturn._maintenance.follow_up import follow_up, take_over_killed_turn, tend_lanes, tidy_up
from eachturn._model import transitions
from eachturn._model.entries import Beat
from eachturn._model.run import Error, Run, Status
from eachturn._store.overlap import Overlap
from eachturn._store.runtime import Runtime
from eachturn.errors import JournalDamaged, LeaseLost, StoreUnavailable

# The next sweep starts in a minute, and takes what this one left.
_LONGEST_SWEEP = 50
# Summaries only make listings quicker, so they leave time for the missed-firing scan.
_SUMMARY_SECONDS = 20
# Each batch is a transaction of its own. Pruning is seldom, so that a serverless database can stay paused.
_PRUNE_BATCH = 5_000
_PRUNE_SECONDS = 15
_PRUNE_EVERY = timedelta(days=1)
_PRUNE_RETRY = timedelta(hours=1)


def sweep(runtime: Runtime, time: Time) -> dict[str, int]:
    until = min(time.until, runtime.clock() + _LONGEST_SWEEP)
    looked, failed = 0, {}
    for job, run in runtime.stores.runs.due(runtime.now()):
        if runtime.clock() >= until:
            break
        looked += 1
        try:
            _look_at(runtime, job, run)
        except Exception as error:
            failed[job, run] = code = explain(error)[0]
            runtime.log.error("sweep.failed", job=job, run=run, code=code)
    last = runtime.stores.log.last_beat()
    told_at = _tell_of_failures(runtime, failed, last) if failed else None
    summarised_until = last.summarised_until if last else None
    try:
        summarised_until = summaries.refresh(runtime, summarised_until, min(until, runtime.clock() + _SUMMARY_SECONDS))
    except StoreUnavailable as error:
        runtime.log.error("summary.failed", code=explain(error)[0])
    prune_at = last.prune_at if last else None
    beat = Beat(at=runtime.now(), told_at=told_at, summarised_until=summarised_until, prune_at=prune_at)
    runtime.stores.log.beat(beat)
    scanned = missed_firings.scan(runtime, until)
    runtime.measure(Sweeps=1, SweepErrors=len(failed) + (not scanned))
    if runtime.settings.database_names and (prune_at or beat.at) <= beat.at and runtime.clock() < until:
        _prune_markers(runtime, beat, min(until, runtime.clock() + _PRUNE_SECONDS))
    return {"looked_at": looked, "errors": len(failed)}


def _prune_markers(runtime: Runtime, beat: Beat, until: float) -> None:
    """Deletes expired markers until none is left or the time is up. An error is only logged.

    It comes last in a sweep, and stores its next time first, so a database that hangs holds up nothing else.
    """
    log, waits = runtime.stores.log, []
    log.beat(replace(beat, prune_at=beat.at + _PRUNE_RETRY))
    for name in runtime.settings.database_names:
        try:
            from eachturn._databases.database import database

            has_more = True
            while has_more:
                has_more = database(runtime, name).prune(_PRUNE_BATCH) == _PRUNE_BATCH
                if runtime.clock() >= until:
                    break
        except Exception as error:
            runtime.log.error("prune.failed", database=name, code=explain(error)[0])
            waits.append(_PRUNE_RETRY)
        else:
            waits.append(timedelta(0) if has_more else _PRUNE_EVERY)
    # The beat is read again, since the next sweep may have stored its own by now.
    log.beat(replace(log.last_beat() or beat, prune_at=beat.at + min(waits)))


def _tell_of_failures(runtime: Runtime, failed: dict[tuple[str, str], str], beat: Beat | None) -> datetime | None:
    """Tells the owner, once a day, of the runs that the sweep keeps failing on. Returns when they were last told.

    These runs' records cannot be read or written, so they cannot hold an ordinary notice.
    """
    now = runtime.now()
    if beat and beat.told_at and now < beat.told_at + timedelta(days=1):
        return beat.told_at
    if not (stuck := {key: failed[key] for key in runtime.stores.runs.due(now - STUCK_AFTER) if key in failed}):
        return None
    runtime.measure(RunsStopped=len(stuck))
    return now if notices.send_sweep_failures(runtime, stuck) else None


def _stop_damaged(runtime: Runtime, run: Run, error: JournalDamaged) -> Run | None:
    """Stops a killed run, unless its turn was only slow, and has deleted the missing part after a checkpoint."""
    outcome = transitions.Failed(Error.of(error.code, str(error)), final=True)

    def stop(stored: Run) -> Run | None:
        if stored.commits != run.commits:
            return None
        return transitions.abandoned(stored, run.lease, outcome, runtime.now(), gave_up=True)

    return runtime.stores.runs.change(run, stop)


def _look_at(runtime: Runtime, job: str, key: str) -> None:
    store, now = runtime.stores.runs, runtime.now()
    if (run := store.read(job, key)) is None:
        return
    changed = None
    if run.status is Status.RUNNING and run.sweep_at and run.sweep_at <= now:
        try:
            take_over_killed_turn(runtime, run)
        except LeaseLost:
            return
        except JournalDamaged as error:
            if stopped := _stop_damaged(runtime, run, error):
                follow_up(runtime, stopped)
            return
    if run.status is Status.WAITING and run.behind and run.lapses_at > now:
        changed = Overlap(runtime).start_if_free(run)
    changed = changed or store.change(run, lambda stored: transitions.swept(stored, now))
    if changed and changed.awaits_lanes and changed.status is run.status and run.status is not Status.WAITING:
        # Skip follow_up, which would log and count the parent's pause, stop or cancel a second time.
        tidy_up(runtime, tend_lanes(runtime, changed))
    elif changed:
        follow_up(runtime, changed)
    else:
        tidy_up(runtime, run)
