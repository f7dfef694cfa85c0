"""Finds runs: the one that an operator's event refers to, and the later ones that affect what may be done to it."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import islice

from eachturn._model.entries import NOBODY, Lock, MissedFiring
from eachturn._model.limits import RUN_LIFETIME
from eachturn._model.run import ACTIVE, Run, Status, Trigger, run_key
from eachturn._model.starts import firing_key, overlap_key_of, tag
from eachturn._model.tally import PLAN_DAYS
from eachturn._store import legacy, starts
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent, refusal, suggestion

_CHOICES = 100
_NEWEST = 3
_RESUMABLE = frozenset({Status.STOPPED, Status.PAUSED, Status.RETRYING, Status.HELD, Status.CANCELLED})

Applies = Callable[[Run], bool]


def find(
    runtime: Runtime, job: str, key: str | None, action: str, applies: Applies = lambda _: True, *, org: str | None
) -> Run:
    """The run with this key or uid. With no key, the run that the action is most likely meant for.

    `applies` says whether the action suits a run. With `org`, only that organisation's runs are found.
    """
    found = _meant(runtime, job, org, action, applies) if key is None else _named(runtime, job, org, key, action)
    if found is None:
        raise _not_found(runtime, job, org, key, action)
    if found.is_plan and action != "cancel":
        reason = f"{key} is a plan, which can only be read or cancelled."
        raise refusal("RUN_IS_PLAN", reason, f"Read it with `eachturn plan {job} --show {key}`, or make a new one.")
    if found.lane is not None and action != "status":
        reason = f"{key} is a lane, which follows its parent. Send {action} for the run {found.parent}."
        raise refusal("RUN_IS_LANE", reason, choices=[str(found.parent)])
    return found


def find_plan(runtime: Runtime, job: str, key: str, org: str | None) -> Run:
    """DynamoDB can take days to delete an expired item, so a plan past its time counts as gone."""
    store = runtime.stores.runs
    plan = store.read(job, key)
    if plan and plan.is_plan and org in (None, plan.org) and runtime.clock() < (store.deletion_time(plan) or math.inf):
        return plan
    reason = f"The job {job!r} has no plan {key!r:.80}. A plan is kept for {PLAN_DAYS} days."
    raise refusal("UNKNOWN_RUN", reason, "Make a new one.")


def may_resume(runtime: Runtime, run: Run) -> bool:
    """Whether `resume` suits the run's status. A parent of lanes qualifies if a lane is retrying or held."""
    if run.status is Status.WAITING:
        return any(lane.status in (Status.RETRYING, Status.HELD) for lane in runtime.stores.runs.awaited_lanes(run))
    return run.status in _RESUMABLE


def runs_of(runtime: Runtime, job: str, org: str | None) -> Iterator[Run]:
    """The job's runs without their lanes, newest first: one organisation's or, with None, every one."""
    if org is not None:
        return starts.newest_first(runtime, job, org)
    return (run for run in runtime.stores.runs.newest_first(job) if run.lane is None)


def fired_between(runtime: Runtime, job: str, org: str | None, since: datetime, until: datetime) -> Iterator[Run]:
    """The runs that a schedule or a backfill began for these times, newest first."""
    found = starts.newest_first(runtime, job, org, after=run_key(since), before=run_key(until))
    return (run for run in found if run.trigger in (Trigger.SCHEDULE, Trigger.BACKFILL) and run.has_begun)


def _named(runtime: Runtime, job: str, org: str | None, key: str, action: str) -> Run | None:
    store, moment = runtime.stores.runs, None
    with suppress(ValueError, OverflowError):
        if (parsed := datetime.fromisoformat(key)).tzinfo:
            moment, key = parsed, firing_key(parsed, org)
    if (run := store.read(job, key)) and org in (None, run.org):
        return run
    if moment is None:
        found = store.having(job, "run_uid", key)
        return next((run for run in found if run.lane is None and org in (None, run.org)), None)
    if org is not None and (older := store.read(job, run_key(moment))) and older.org == org:
        return older
    sharing = [run for run in store.starting_with(job, key) if run.parent is None and org in (None, run.org)]
    if len(sharing) > 1:
        raise _ambiguous(job, action, sharing)
    return next(iter(sharing), None)


def _meant(runtime: Runtime, job: str, org: str | None, action: str, applies: Applies) -> Run | None:
    """Prefers an unfinished run that has begun, then one queued behind it, then the newest of the others."""
    unfinished = [run for run in _unfinished(runtime, job, org) if applies(run)]
    begun = [run for run in unfinished if run.has_begun]
    moving = [run for run in begun if run.status is not Status.PAUSED]
    # A second pause must not reach past the run that the first one paused, to the one queued behind it.
    choices = {"status": moving[:1], "pause": moving or begun or unfinished}.get(action, begun or unfinished)
    if len(choices) > 1:
        raise _ambiguous(job, action, choices)
    if choices:
        return choices[0]
    newest = _newest(runs_of(runtime, job, org), lambda run: applies(run) and run.has_begun)
    newest = newest or _newest(runs_of(runtime, job, org), applies)
    if newest and action != "status" and (rival := _rival(runtime, newest, org, applies)):
        raise _ambiguous(job, action, [newest, rival])
    return newest


def _unfinished(runtime: Runtime, job: str, org: str | None) -> list[Run]:
    """The job's unfinished runs, newest first. The locks are read too, since the index lacks the newest runs."""
    store, locks = runtime.stores.runs, runtime.stores.locks
    keys: set[str | None] = {*store.watched(job)}
    whole = locks.read(job)
    if org is not None:
        keys = {key for key in keys if key and ("@" not in key or f"@{tag(org)}" in key)}
        keys.update(islice(locks.listed(job, org, before=None, after=None), _NEWEST))
    elif whole and whole.split_at:
        keys.update(lock.holder for lock in locks.maybe_held(job))
    keys.update((whole.holder, whole.waiter, *whole.latest) if whole else ())
    runs = (store.read(job, key) for key in sorted(filter(None, keys - {NOBODY}), reverse=True) if "#lane-" not in key)
    return [run for run in runs if run and run.status in ACTIVE and org in (None, run.org)]


def _newest(runs: Iterator[Run], applies: Applies) -> Run | None:
    """The newest run that `applies`. A run is dated by when it was due, or by its start if that was earlier."""
    best: Run | None = None
    for run in runs:
        if best and run.window_start <= _dated(best):
            break
        if applies(run) and (best is None or _dated(run) > _dated(best)):
            best = run
    return best


def _dated(run: Run) -> datetime:
    return min(run.window_start, _first_started(run))


def _first_started(run: Run) -> datetime:
    """When the run was created or, for a retry, the run that it retries. The two expire together."""
    return run.expires_at - timedelta(seconds=RUN_LIFETIME)


def _rival(runtime: Runtime, run: Run, org: str | None, applies: Applies) -> Run | None:
    """Another run that is just as likely to be meant: another organisation's, or the job's last scheduled one."""
    if org is None and run.org is not None:
        recent = islice(runs_of(runtime, run.job, None), _CHOICES)
        if other := next((one for one in recent if one.org != run.org and applies(one)), None):
            return other
    last = _scheduled_rival(runtime, run, org)
    return last if last and applies(last) else None


def _scheduled_rival(runtime: Runtime, run: Run, org: str | None) -> Run | None:
    """The job's last scheduled run, if `run` was started by hand for other data or another time, as a backfill is."""
    if run.trigger is not Trigger.RUN_NOW:
        return None
    recent = islice(runs_of(runtime, run.job, org), _CHOICES)
    last = next((other for other in recent if other.trigger is Trigger.SCHEDULE and other.behind is None), None)
    for_now = abs(run.window_start - run.created_at) < timedelta(seconds=1)
    return None if last and for_now and run.inputs == last.inputs else last


def _ambiguous(job: str, action: str, runs: list[Run]) -> BadEvent:
    listed = ", ".join(f"{run.run} ({run.status}, started by {run.trigger})" for run in runs[:10])
    reason = f"The job {job!r} has {len(runs)} runs that {action} could be meant for: {listed}."
    return refusal("WHICH_RUN", reason, "Set `run` to one of them.", (run.run for run in runs[:_CHOICES]))


def _not_found(runtime: Runtime, job: str, org: str | None, key: str | None, action: str) -> BadEvent:
    if not (runs := list(islice(runs_of(runtime, job, org), _CHOICES))):
        jobs = runtime.stores.locks.jobs()
        if org is not None and job in jobs:
            return refusal("UNKNOWN_RUN", f"The job {job!r} has no runs for the organisation {org!r}.")
        remedy = f"Set `job` to one that has: {', '.join(jobs) or 'none yet'}."
        return refusal("UNKNOWN_JOB", f"The job {job!r} has no runs.{suggestion(job, jobs)}", remedy, jobs)
    keys, newest = [run.run for run in runs], f"Its newest is {runs[0].run}, which is {runs[0].status}."
    if key is None:
        return refusal("WRONG_STATUS", f"The job {job!r} has no run that {action} applies to. {newest}")
    return refusal("UNKNOWN_RUN", f"The job {job!r} has no run {key!r}. {newest}{suggestion(key, keys)}", choices=keys)


def follower(runtime: Runtime, run: Run) -> Run | None:
    """A run of the same job that was started later, whatever time it is for, and may have handled the same rows."""
    store, locks = runtime.stores.runs, runtime.stores.locks
    whole, began = locks.read(run.job), run.began_at or _first_started(run)
    if run.lock_name is not None:
        later = whole if whole and whole.began_at and whole.began_at > began else None
    else:
        later = next(locks.begun_since(run.job, began), None) if whole and whole.split_at else None
    if later and later.latest:
        return store.read(run.job, later.latest[-1])
    return _follower_under_lock(runtime, run, whole if run.lock_name is None else locks.read(run.job, run.lock_name))


def _follower_under_lock(runtime: Runtime, run: Run, lock: Lock | None) -> Run | None:
    """A later run that took the same lock as this one."""
    store, began = runtime.stores.runs, _first_started(run)
    latest = [other for key in (lock.latest if lock else ()) if (other := store.read(run.job, key))]
    if [other.origin == run.origin for other in latest] == [True, False]:
        return latest[1]
    others = runs_of(runtime, run.job, None) if legacy.lock_may_omit_runs(run, latest, began) else reversed(latest)
    return next((one for one in others if one.origin != run.origin and not one.behind and one.created_at > began), None)


def still_missed(runtime: Runtime, job: str, firing: MissedFiring, wanted: Run | None = None) -> bool:
    """False once the firing has been backfilled, or the job has fired since.

    `wanted` is the run that the schedule would start. A run under an overlap key then counts only with its inputs.
    """
    since = starts.newest_first(runtime, job, firing.org, after=run_key(firing.time - timedelta(milliseconds=1)))
    since = (run for run in since if not (wanted and overlap_key_of(run)) or run.inputs == wanted.inputs)
    return not any(run.trigger is Trigger.SCHEDULE or run.window_start == firing.time for run in islice(since, 20))
