"""`dismiss`: closing failed rows that nobody will mend."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from eachturn._maintenance import run_end
from eachturn._model.run import Run, Selection
from eachturn._model.timeline import with_happening
from eachturn._model.transitions import LOOK_AGAIN
from eachturn._queries.retryable_rows import Mendable
from eachturn._store import failures
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent


def dismiss(
    runtime: Runtime,
    *,
    job: str,
    run: str | None,
    org: str | None,
    rows: list[str],
    codes: list[str],
    by: str | None,
    why: str | None,
) -> dict[str, Any]:
    only = Selection(tuple(rows), tuple(codes))
    mendable = Mendable(runtime, job, run, org, "dismiss")
    try:
        chosen = mendable.count(only).chosen
    except BadEvent:
        # An event that was cut short has dismissed its rows, and may not have counted them.
        _release_followers(runtime, recount(runtime, mendable.run))
        raise
    for holder in failures.holders(runtime, mendable.run):
        for number in range(holder.failure_batches):
            failures.rewrite(
                runtime, holder, number, lambda row: replace(row, dismissed=True) if row.is_in(only) else row
            )
    what, now = f"dismissed {chosen:,} failed {'row' if chosen == 1 else 'rows'}", runtime.now()
    counted = recount(runtime, mendable.run)
    noted = runtime.stores.runs.change(counted, lambda stored: with_happening(stored, what, now, by=by, note=why))
    return _release_followers(runtime, noted or counted).attributes() | {"rows": chosen}


def _release_followers(runtime: Runtime, run: Run) -> Run:
    """A firing with no failed row left open is over, so the jobs that follow it start."""
    if run.dismissed < run.failed or not runtime.settings.followers_of(run.job):
        return run
    owed = runtime.stores.runs.change(run, lambda one: replace(one, announce_at=runtime.now() + LOOK_AGAIN))
    return run_end.announce(runtime, owed or run)


def recount(runtime: Runtime, run: Run) -> Run:
    """The batches are the truth, so an event that was cut short is finished by sending it again."""
    if run.expires_at <= runtime.now():
        return run
    count = sum(row.dismissed for row in failures.every(runtime, run))
    return (
        runtime.stores.runs.change(run, lambda one: replace(one, dismissed=count) if one.dismissed != count else one)
        or run
    )
