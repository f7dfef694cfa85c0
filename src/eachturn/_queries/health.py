"""What the stored data says about a whole stack, as opposed to one run."""

from __future__ import annotations

from datetime import datetime, timedelta
from itertools import starmap

from eachturn._model.limits import STATE_TTL
from eachturn._model.run import Run, Status
from eachturn._store.runtime import Runtime

OVERDUE = timedelta(minutes=10)


def last_sweep(runtime: Runtime) -> datetime | None:
    beat = runtime.stores.log.last_beat()
    return beat.at if beat else None


def overdue_runs(runtime: Runtime) -> list[tuple[str, str]]:
    """The job and key of each run that the sweep should have looked at by now."""
    return list(runtime.stores.runs.due(runtime.now() - OVERDUE))


def stopped_runs(runtime: Runtime) -> list[Run]:
    """The runs that wait for an operator: those that have stopped, and those that are stuck."""
    store = runtime.stores.runs
    # A stopped run whose owner has not been told, or whose journal is kept, is still listed as due, at some later time.
    keys = dict.fromkeys([*store.stopped(), *store.due(runtime.now() + timedelta(seconds=STATE_TTL))])
    return [
        run
        for run in starmap(store.read, keys)
        if run and run.lane is None and (run.stuck or run.status is Status.STOPPED)
    ]
