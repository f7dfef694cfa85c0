"""Reading what release 0.1.0 stored, where that differs from what is stored today."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import datetime

from eachturn._model.run import Run, run_key
from eachturn._model.starts import firing_key
from eachturn._store.runtime import Runtime


def run_keyed_by_time(runtime: Runtime, wanted: Run) -> Run | None:
    """The stored run of an organisation's firing, if 0.1.0 made it. That release keyed the run by its time alone."""
    if wanted.org is None or wanted.run != firing_key(wanted.window_start, wanted.org):
        return None
    stored = runtime.stores.runs.read(wanted.job, run_key(wanted.window_start))
    return stored if stored and stored.org == wanted.org else None


def unlisted_runs(runtime: Runtime, job: str, org: str, *, before: str | None, after: str | None) -> Iterator[Run]:
    """An organisation's runs from 0.1.0, newest first. They are searched for, since no item lists them."""
    # They are all older than the first run that took an organisation's lock.
    if (lock := runtime.stores.locks.read(job)) and lock.split_at:
        before = min(before or "~", f"{run_key(lock.split_at)}~")
    if before and after and before <= after:
        return iter(())
    found = runtime.stores.runs.having(job, "org", org, before=before, after=after)
    return (run for run in found if run.lane is None and "@" not in run.run)


def lock_may_omit_runs(run: Run, latest: Sequence[Run], since: datetime) -> bool:
    """Whether runs later than `since` may be missing from `latest`, the runs that the lock of `run` names.

    A lock that 0.1.0 wrote names no runs. It can be trusted once it names two, or one that is not later than `since`.
    """
    return run.lock_name is None and len(latest) < 2 and all(other.created_at > since for other in latest)


def has_unlisted_doubts(run: Run) -> bool:
    """True for a run of 0.1.0, which kept no history, with a row in doubt. Nothing lists it under its job."""
    return not run.history and any(failure.code.endswith("IN_DOUBT") for failure in run.failures)


def runs_without_references(runtime: Runtime, job: str, org: str | None) -> Iterator[Run]:
    """The runs to read in order to find a row's failures from 0.1.0, to which no reference leads: all of the job's."""
    return (run for run in runtime.stores.runs.newest_first(job) if org in (None, run.org))


def stripe_connections(runtime: Runtime, stored: str | None) -> list[str]:
    """The connections that a Stripe entry's call may have used. An entry from 0.1.0 names none, so it could be any."""
    return [stored] if stored else list(runtime.app.stripe)
