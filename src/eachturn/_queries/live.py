"""A run as it stands between checkpoints: its counts from the journal, and whether it has stalled.

Nothing tells a reader that a turn has died until its lease ends. So a stall says only what is known: when the run last
showed a sign of life, and what the sweep will do if it shows no more.
"""

from __future__ import annotations

from datetime import UTC, datetime, timedelta

from msgspec.structs import replace

from eachturn._model import transitions
from eachturn._model.encoding.codec import when
from eachturn._model.run import JournalState, Run, Status, rows_finished
from eachturn._model.views import Stall
from eachturn._store.runtime import Runtime

# A healthy turn saves a checkpoint every 5 seconds, unless one row takes longer.
_SILENT_AFTER = 15
# Or after the time that this many of the step's rows have taken on average, if that is longer.
_SLOW_ROWS = 3


def with_journal(runtime: Runtime, run: Run) -> Run:
    """The run with the totals of its newest commit, if a turn is running or has died. It is never to be stored.

    That commit holds the step's totals, so this costs three calls however many commits there are.
    """
    if not _may_be_behind(run):
        return run
    commit = runtime.stores.journals.newest(run)
    # Read the run again. A checkpoint may have deleted commits meanwhile, and the counts would then go backwards.
    if not _may_be_behind(run := runtime.stores.runs.read(run.job, run.run) or run):
        return run
    *earlier, step = run.steps
    stored = commit and (commit.whole.step if commit.whole else commit.step)
    if not (commit and stored and stored.at) or stored.name != step.name or stored.rows < run.rows_finished:
        return run
    at = datetime.fromtimestamp(stored.at, UTC)
    if stored.rows == run.rows_finished and at <= run.checkpoint_at:
        return run
    step = replace(step, done=stored.done, failed=stored.failed, counts=stored.counts, passed_over=stored.passed_over)
    if stored.pace:
        step = replace(step, measure=stored.pace.applied_to(step.measure))
    at = max(at, run.checkpoint_at)
    progressed_at = at if rows_finished([step]) else run.progressed_at
    spent = run.spent if commit.spent is None else commit.spent
    return replace(run, steps=(*earlier, step), checkpoint_at=at, progressed_at=progressed_at, spent=spent, in_hand=())


def _may_be_behind(run: Run) -> bool:
    has_open_step = bool(run.steps) and not run.steps[-1].finished and not run.awaits_lanes
    return has_open_step and run.format > 1 and (run.status is Status.RUNNING or run.journal is JournalState.KILLED)


def stall_of(run: Run, now: datetime) -> Stall | None:
    """None for a run that is moving, or that waits for a reason of which it tells. Give it `with_journal`."""
    if run.due_at is None:
        return None
    if run.status is Status.QUEUED and run.due_at + timedelta(seconds=_SILENT_AFTER) < now:
        return Stall(code="late", since=run.due_at, then="queued", goes_on_at=max(now, run.sweep_at or now))
    if run.status is not Status.RUNNING:
        return None
    since = max(run.checkpoint_at, run.claimed_at or run.checkpoint_at)
    step = run.steps[-1] if run.steps else None
    usual = _SLOW_ROWS * step.rt / rows if step and (rows := rows_finished([step])) else 0
    is_dead = run.due_at <= now
    if not is_dead and (now - since).total_seconds() <= max(_SILENT_AFTER, usual):
        return None
    swept = transitions.swept(run, noticed_at := max(now, run.due_at)) or run
    return Stall(
        code="dead" if is_dead else "silent",
        since=since,
        then=swept.status.value,
        goes_on_at=(swept.due_at if swept.is_going else None) or noticed_at,
    )


def stall_in_words(stall: Stall) -> str:
    """For the command line and events. The console has words of its own."""
    since, at = when(stall.since), when(stall.goes_on_at)
    if stall.code == "late":
        return f"Its next turn was due at {since} and has not begun. It is asked for again at about {at}."
    then = "is taken up again" if stall.then == "retrying" else f"is {stall.then}"
    if stall.code == "dead":
        return f"Its turn has died, and was last heard from at {since}. The run {then} at about {at}."
    return (
        f"Its turn has not been heard from since {since}. It may be in a slow row, or it may have died. "
        f"If it has, the run {then} at about {at}."
    )
