"""What a person is told before starting runs by hand: that the date looks wrong, or that the rows were just handled.

A job that is safe to repeat for one date does all its work again for another, so no key protects against a wrong
date. The command line and the console go past a `warning` only with `force`. Events and `Client` refuse nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from itertools import islice
from typing import Any

from eachturn._model.encoding.codec import from_json
from eachturn._model.run import ACTIVE, Run
from eachturn._model.views import FiringReport, Report
from eachturn._queries.runs import RunReader
from eachturn._store import starts
from eachturn._store.runtime import Runtime
from eachturn.errors import counted

# Long enough to hold the last run of a monthly job.
_RECENT = timedelta(days=31)
_LOOKED_AT = 25


@dataclass(frozen=True, kw_only=True)
class StartReview:
    """What to tell a person before they start a run.

    `warning` says why the start needs `force`, if it does: it would begin now, for a `window_start` in the future.

    `same_rows` is the last run, begun within 31 days and among the newest 25, that may have covered the same rows. It
    has the same handler and organisation, and no parameter that both give differs.

    `started` is the run that the start's `key` has already started.
    """

    warning: str | None = None
    same_rows: Report | None = None
    started: Report | None = None


def started_by(runtime: Runtime, job: str, key: str, org: str | None) -> Report | None:
    used = runtime.stores.locks.start_key(job, key)
    run = runtime.stores.runs.read(job, used.run) if used else None
    return RunReader(runtime, run).report() if run and org in (None, run.org) else None


def future_date(job: str, window_start: datetime | None, at: datetime | None, now: datetime) -> str | None:
    """The warning for a run that would begin now for a later time. A run that waits for its `at` gets none."""
    if window_start is None or window_start <= now or (at and at > now):
        return None
    return (
        f"This would run {job} now as if it were {_shown(window_start)}, which is in the future, and so could send "
        "and charge what is not due yet."
    )


def before_first_run(runtime: Runtime, job: str, firings: Sequence[FiringReport]) -> str | None:
    """The warning for a backfill that would run firings from before the earliest time that the job has a run for."""
    if not (missing := [one.time for one in firings if one.missing]):
        return None
    first = runtime.stores.runs.earliest(job)
    if not (early := sum(first is None or time < first.window_start for time in missing)):
        return None
    which = (
        f"{early:,} of them from before its first run, which was for {_shown(first.window_start)}" if first else None
    )
    return (
        f"This would start {counted(len(missing), 'run')} of {job}, {which or 'which has never run'}. "
        "Another system may have done that work already."
    )


def same_rows(
    runtime: Runtime, job: str, *, handler: str, data: Any, org: str | None, rows: Sequence[str]
) -> Report | None:
    since = runtime.now() - _RECENT

    def covered(run: Run) -> bool:
        has_worked = run.has_begun and (run.status in ACTIVE or run.done or run.failed or run.usage)
        has_rows = not run.is_for_some_rows or not set(rows).isdisjoint(run.only.rows)
        is_alike = run.handler == handler and run.parent is None and _agree(from_json(run.data), data)
        return bool(has_worked and has_rows and is_alike and _began(run) >= since)

    found = max(filter(covered, islice(starts.newest_first(runtime, job, org), _LOOKED_AT)), key=_began, default=None)
    return RunReader(runtime, found).report() if found else None


def _agree(one: Any, other: Any) -> bool:
    """Whether two runs' parameters may be equal. One that is left out takes its default, which may be the other's."""
    if isinstance(one, dict | None) and isinstance(other, dict | None):
        return not (one and other) or all(one[name] == other[name] for name in one.keys() & other.keys())
    return bool(one == other)


def _began(run: Run) -> datetime:
    return run.began_at or run.created_at


def _shown(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M %Z}"
