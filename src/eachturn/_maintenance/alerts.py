"""Noticing that a run needs its owner though it has not stopped, and adding one notice for each cause."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from functools import partial
from itertools import islice

from msgspec.structs import replace

from eachturn._maintenance import notices
from eachturn._model.run import LEFT_TOO_LONG, READY, Error, Notice, Run, Status
from eachturn._model.transitions import MAX_NOTICES
from eachturn._queries.next_actions import when
from eachturn._store import starts
from eachturn._store.runtime import Runtime

# A job that usually finds fewer rows than this may well find none.
_USUAL_ROWS = 100
_USUAL_OVER = 7


def review(runtime: Runtime, run: Run) -> Run:
    for code, at in run.alerts_due.items():
        if at <= runtime.now():
            run = _raise(runtime, run, code, _CAUSES[code](runtime, run))
    return run


def skipped(runtime: Runtime, run: Run) -> None:
    """Tells the owner of a run that has been in the way of its job's firings for too long."""
    holder = runtime.stores.runs.read(run.job, str(run.behind))
    if holder and runtime.now() - (holder.began_at or holder.created_at) >= LEFT_TOO_LONG and not holder.stuck:
        said = f"It began at {when(holder.began_at or holder.created_at)}, and firings are skipped until it ends."
        if (told := _raise(runtime, holder, "JOB_LEFT_WAITING", f"{said} The last was {run.run}.")) is not holder:
            notices.send_owed(runtime, told)


def holding_up(runtime: Runtime, run: Run, followers: Sequence[str]) -> Run:
    """Tells the owner that a partial run keeps its job's followers from starting."""
    said = f"{', '.join(followers)} will start only once its failed rows have been retried or dismissed."
    return notices.send_owed(runtime, _raise(runtime, run, code="JOB_FOLLOWERS_WAIT", message=said))


def _raise(runtime: Runtime, run: Run, code: str, message: str | None) -> Run:
    def add(seen: Run, stored: Run) -> Run | None:
        if code in stored.alerts or stored.status is not seen.status:
            return None
        error = Error.of(code, message or "")
        notice = Notice(id=-stored.version, status=stored.status, summary=stored.summary, error=error, due_at=now)
        owed = (*stored.notices, notice)[-MAX_NOTICES:] if message else stored.notices
        return replace(stored, alerts=(*stored.alerts, code), notices=owed)

    now = runtime.now()
    return runtime.stores.runs.change(run, partial(add, run)) or run


def _late(runtime: Runtime, run: Run) -> str:
    said = f"It has taken longer than its expect_within of {run.policy.expect_within:,.0f} seconds."
    if (progress := run.progress) and progress["ends_at"]:
        said += (
            f" Step {progress['step']!r} is about {progress['percent']}% done, to end at {when(progress['ends_at'])}."
        )
    return said


def _left_waiting(runtime: Runtime, run: Run) -> str:
    cause = f" {run.error.code}: {run.error.message}" if run.status is Status.HELD and run.error else ""
    skipping = " Its job's firings are skipped until it ends." * (run.policy.overlap == "skip" and run.has_begun)
    return f"It has been {run.status} since {when(run.paused_at or run.held_since or run.updated_at)}.{skipping}{cause}"


def _all_failed(runtime: Runtime, run: Run) -> str:
    step = next(step for step in run.steps if step.failed and not step.done)
    return f"Every row of step {step.name!r} failed: {step.failed:,} in all."


def _empty(runtime: Runtime, run: Run) -> str | None:
    """If the last firing was empty too, the owner has heard."""
    sizes = [one.rows_finished for one in islice(starts.earlier_firings(runtime, run), _USUAL_OVER)]
    if not sizes or not sizes[0] or (usual := sorted(sizes)[len(sizes) // 2]) < _USUAL_ROWS:
        return None
    return (
        f"It found no rows, where the job usually finds about {usual:,.0f}. Check its filter and what fills its source."
    )


_CAUSES: dict[str, Callable[[Runtime, Run], str | None]] = {
    "JOB_LATE": _late,
    "JOB_LEFT_WAITING": _left_waiting,
    "JOB_ALL_FAILED": _all_failed,
    "JOB_EMPTY": _empty,
}


STUCK_AFTER = timedelta(hours=2)


def noticed(run: Run, now: datetime, *, lanes: Sequence[Run] = (), holder: Run | None = None) -> Run:
    """Records why the run cannot move and adds a notice, once. Clears the record when the run moves again.

    A waiting run depends on others: give its `lanes`, or the `holder` that it is queued behind.
    """
    why = _why_waiting(run, now, lanes, holder) if run.status is Status.WAITING else _why_not_moving(run, now)
    if (why is None) == (run.stuck is None):
        return run
    if why is None:
        return replace(run, stuck=None)
    stuck = Error.of("JOB_STUCK", why)
    if run.lane is not None:
        return replace(run, stuck=stuck)
    # Any other notice takes its id from a `seq` that ended or stopped the run, which this one did not.
    others = [other for other in run.notices if other.id != run.seq]
    notice = Notice(id=run.seq, status=run.status, summary=run.summary, error=stuck, due_at=now)
    return replace(run, stuck=stuck, notices=(*others, notice)[-MAX_NOTICES:])


def _why_not_moving(run: Run, now: datetime) -> str | None:
    # One overdue nudge proves nothing, since the sweep may have been down until now.
    if run.status in READY and run.renudges > 1 and run.due_at and now - run.due_at >= STUCK_AFTER:
        return (
            "Its next turn is hours overdue, and sending its nudge again has not helped. Check that the function may "
            "send to TurnQueue, that the queue's trigger is enabled, and that Lambda is not throttling the function."
        )
    # Measured to its last turn, so that one long wait that the job asked for is not reported.
    if run.status is Status.HELD and run.held_since and run.error and run.checkpoint_at - run.held_since >= STUCK_AFTER:
        return f"It has been held for hours with no progress, and stops after 48. {run.error.code}: {run.error.message}"
    return None


def _why_waiting(run: Run, now: datetime, lanes: Sequence[Run], holder: Run | None) -> str | None:
    if holder and holder.status is Status.PAUSED and now - max(run.created_at, holder.updated_at) >= STUCK_AFTER:
        return f"It has waited for hours behind run {holder.run}, which is paused. Resume or cancel that run."
    if run.awaits_lanes and len(lanes) < run.steps[-1].lanes and now - run.checkpoint_at >= STUCK_AFTER:
        return "Some of its lanes have not been created after hours. See run.left_to_sweep in the function's logs."
    return next((f"Lane {lane.lane}: {lane.stuck.message}" for lane in lanes if lane.stuck), None)
