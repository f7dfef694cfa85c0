"""Notices that a run needs its owner without having stopped: it is late, stuck or empty, or left work undone."""

from collections.abc import Callable, Sequence
from datetime import datetime, timedelta
from itertools import islice

from msgspec.structs import replace

from eachturn._engine.guards import calls_under
from eachturn._maintenance import notices
from eachturn._model import transitions
from eachturn._model.encoding.codec import when
from eachturn._model.entries import GUARD, Entry, State
from eachturn._model.run import LEFT_TOO_LONG, READY, Error, Run, Status
from eachturn._queries import unsettled
from eachturn._store import starts
from eachturn._store.overlap import Overlap
from eachturn._store.runtime import Runtime

# A job that usually finds fewer rows than this may well find none.
_USUAL_ROWS = 100
_USUAL_OVER = 7
STUCK_AFTER = timedelta(hours=2)


def review(runtime: Runtime, run: Run) -> Run:
    """Adds a notice for each of the run's alerts that has fallen due."""
    for code, at in run.alerts_due.items():
        if at <= runtime.now():
            run = _add_alert(runtime, run, code, _CAUSES[code](runtime, run))
    return run


def firing_skipped(runtime: Runtime, run: Run) -> None:
    """Called for a skipped run. Alerts the owner if the run in its way has been unfinished for too long."""
    holder = runtime.stores.runs.read(run.job, str(run.behind))
    if holder and runtime.now() - (holder.began_at or holder.created_at) >= LEFT_TOO_LONG and not holder.stuck:
        said = (
            f"It began at {when(holder.began_at or holder.created_at)}, and scheduled runs are skipped until it ends."
        )
        if (told := _add_alert(runtime, holder, "JOB_LEFT_WAITING", f"{said} The last was {run.run}.")) is not holder:
            notices.send_owed(runtime, told)


def followers_waiting(runtime: Runtime, run: Run, followers: Sequence[str]) -> Run:
    """Tells the owner that a partial run keeps its job's followers from starting."""
    said = f"{', '.join(followers)} will start only once its failed rows have been retried or dismissed."
    return notices.send_owed(runtime, _add_alert(runtime, run, code="JOB_FOLLOWERS_WAIT", message=said))


def _add_alert(runtime: Runtime, run: Run, code: str, message: str | None) -> Run:
    """Records the alert, once for each code. With no `message` it is recorded without a notice."""

    def add(stored: Run) -> Run | None:
        if code in stored.alerts or stored.status is not run.status:
            return None
        alerted = replace(stored, alerts=(*stored.alerts, code))
        return transitions.with_notice(alerted, -stored.version, Error.of(code, message), now) if message else alerted

    now = runtime.now()
    return runtime.stores.runs.change(run, add) or run


def _late(runtime: Runtime, run: Run) -> str:
    said = f"It has taken longer than its expect_within of {run.policy.expect_within:,.0f} seconds."
    if (progress := run.progress) and progress["ends_at"]:
        said += (
            f" Step {progress['step']!r} is about {progress['percent']}% done, to end at {when(progress['ends_at'])}."
        )
    return said


def _left_waiting(runtime: Runtime, run: Run) -> str:
    cause = f" {run.error.code}: {run.error.message}" if run.status is Status.HELD and run.error else ""
    skipping = " Its job's later runs are skipped until it ends." * (run.policy.overlap == "skip" and run.has_begun)
    return f"It has been {run.status} since {when(run.paused_at or run.held_since or run.updated_at)}.{skipping}{cause}"


def _approval_due(runtime: Runtime, run: Run) -> str:
    return f"Its plan has waited since {when(run.paused_at or run.updated_at)}, and expires soon."


def _all_failed(runtime: Runtime, run: Run) -> str | None:
    """Returns None, for no second notice, if one about the run's doubts is on its way with the same counts."""
    if any(notice.unsettled and notice.status is run.status for notice in run.notices):
        return None
    step = next(step for step in run.steps if step.failed and not step.done)
    return f"Every row of step {step.name!r} failed: {step.failed:,} in all."


def _empty(runtime: Runtime, run: Run) -> str | None:
    """Returns None, for no notice, if the job usually finds few rows or its last firing was empty too."""
    sizes = [one.rows_finished for one in islice(starts.earlier_firings(runtime, run), _USUAL_OVER)]
    if not sizes or not sizes[0] or (usual := sorted(sizes)[len(sizes) // 2]) < _USUAL_ROWS:
        return None
    return (
        f"It found no rows, where the job usually finds about {usual:,.0f}. Check its filter and what fills its source."
    )


def _retry_differs(runtime: Runtime, run: Run) -> str:
    return (
        "With the retried rows, the job's code outside its loops would have acted differently. A retry repeats nothing "
        "there, so what the first run did still stands. Put these right by hand if they matter:"
    )


def _steps_missed(runtime: Runtime, run: Run) -> str:
    followers = runtime.settings.followers_of(run.job)
    waiting = f" The jobs that follow it have not started: {', '.join(followers)}." * bool(followers)
    cause = "A row is retried only in the step where it failed" if run.parent else "A loop has ended at its `limit`"
    return (
        f"{cause}, so the run's work is not whole. These steps have missed rows: "
        f"{', '.join(map(repr, run.missed_steps))}.{waiting}"
    )


_CAUSES: dict[str, Callable[[Runtime, Run], str | None]] = {
    "JOB_LATE": _late,
    "JOB_APPROVAL_DUE": _approval_due,
    "JOB_LEFT_WAITING": _left_waiting,
    "JOB_ALL_FAILED": _all_failed,
    "JOB_EMPTY": _empty,
    "JOB_RETRY_DIFFERS": _retry_differs,
    "JOB_STEPS_MISSED": _steps_missed,
}


def review_stuck(runtime: Runtime, run: Run, lanes: Sequence[Run] = ()) -> Run:
    """Marks a run that cannot move as stuck and adds a notice, once. Clears the mark when the run moves again."""
    store, now = runtime.stores.runs, runtime.now()
    holder = store.read(run.job, run.behind) if run.status is Status.WAITING and run.behind else None
    # A run that waits for approval has notices of its own, and those behind it are not stuck.
    if holder and holder.awaits_approval:
        holder = None
    # Of the runs in the wait queue behind a paused run, only the first sends the alert.
    if holder and holder.status is Status.PAUSED and not run.stuck and not Overlap(runtime).is_first_to_wait(run):
        holder = None
    changed = store.change(run, lambda stored: _marked(stored, now, lanes, holder) if stored.seq == run.seq else None)
    if changed and changed.stuck and not run.stuck and run.lane is None:
        runtime.log.error("run.stuck", job=run.job, run=run.run, status=run.status)
        # The alarm on this metric goes by SNS, and so arrives even if SES is what holds the run.
        runtime.measure(RunsStopped=1)
    return changed or run


def _marked(run: Run, now: datetime, lanes: Sequence[Run], holder: Run | None) -> Run:
    why = _why_waiting(run, now, lanes, holder) if run.status is Status.WAITING else _why_not_moving(run, now)
    if (why is None) == (run.stuck is None):
        return run
    if why is None:
        return replace(run, stuck=None)
    stuck = Error.of("JOB_STUCK", why)
    if run.lane is not None:
        return replace(run, stuck=stuck)
    # `seq` is free to use as the id: other notices take theirs only from a `seq` that ended or stopped the run.
    others = tuple(other for other in run.notices if other.id != run.seq)
    return transitions.with_notice(replace(run, stuck=stuck, notices=others), run.seq, stuck, now)


def _why_not_moving(run: Run, now: datetime) -> str | None:
    # One overdue nudge proves nothing, since the sweep may have been down until now.
    if run.status in READY and run.renudges > 1 and run.due_at and now - run.due_at >= STUCK_AFTER:
        return (
            "Its next turn is hours overdue, and asking for it again has not helped. Check that the function may "
            "send to TurnQueue (`eachturn sync` grants that), that the queue's trigger is enabled, and that Lambda is "
            "not throttling the function."
        )
    # Measure up to the last checkpoint, not to now, so that one long hold that the job asked for is not reported.
    if run.status is Status.HELD and run.held_since and run.error and run.checkpoint_at - run.held_since >= STUCK_AFTER:
        return f"It has been held for hours with no progress, and stops after 48. {run.error.code}: {run.error.message}"
    return None


def _why_waiting(run: Run, now: datetime, lanes: Sequence[Run], holder: Run | None) -> str | None:
    if holder and holder.status is Status.PAUSED and now - max(run.created_at, holder.updated_at) >= STUCK_AFTER:
        return f"It has waited for hours behind run {holder.run}, which is paused. Resume or cancel that run."
    if run.awaits_lanes and len(lanes) < run.steps[-1].lanes and now - run.checkpoint_at >= STUCK_AFTER:
        return "Some of its lanes have not been created after hours. The function's logs have a warning with the cause."
    return next((f"Lane {lane.lane}: {lane.stuck.message}" for lane in lanes if lane.stuck), None)


def review_doubts(runtime: Runtime, run: Run) -> Run:
    """Adds a notice if the run has left a doubt or an unfinished row. It is sent whatever `notify` says."""
    now, store = runtime.now(), runtime.stores.runs
    if run.doubted_at is None or (run.is_going and run.review_at and run.review_at > now):
        return run
    if run.lane is not None:
        if parent := store.read(run.job, str(run.parent)):
            store.change(parent, lambda stored: transitions.doubted(stored, now, tell_by=run.tell_by))
        return store.change(run, lambda stored: transitions.reviewed(stored, run, [], now, certain=True)) or run
    log = runtime.stores.log
    guards = (
        guard for guard in log.open_in_job(run.job, GUARD) if guard.origin == run.origin and calls_under(log, guard)
    )
    listed = [*unsettled.doubts(runtime, run.origin), *islice(guards, unsettled.LISTED)]
    # The index can lag, so each entry that the notice would name is read again.
    stored = (
        log.read(entry.kind, entry.key) for entry in listed if not run.is_going or now - entry.at > unsettled.UNDER_WAY
    )
    found = list(islice((entry for entry in stored if entry and entry.unsettled), transitions.MAX_NAMED + 1))
    if any(entry.kind != GUARD for entry in found):
        log.save(unsettled.pointer(runtime, run, State.SENDING))
    lines = [f"{entry.row or 'Outside any row'}: {_describe_doubt(entry)}" for entry in found]
    certain = not (run.is_going and listed)
    return store.change(run, lambda stored: transitions.reviewed(stored, run, lines, now, certain=certain)) or run


def _describe_doubt(entry: Entry) -> str:
    # Imported late, since the registry loads every kind of effect.
    from eachturn._effects.registry import kind_of

    if entry.kind == GUARD:
        return f"the row is unfinished after {entry.request}"
    kind = kind_of(entry)
    return f"this {kind.noun} may or may not have been made: {kind.describe(entry)}"
