"""Finds the effects in doubt and the unfinished rows of a run, and of its job."""

from datetime import timedelta
from itertools import islice

from msgspec.structs import replace

from eachturn._engine.guards import with_calls
from eachturn._model.encoding.codec import digest
from eachturn._model.entries import GUARD, POINTER, Entry, Rank, State, log_expiry, new_id
from eachturn._model.limits import FORMAT
from eachturn._model.run import Run
from eachturn._store.runtime import Runtime

LISTED = 100
_EARLIER_RUNS = 10
# While its run is going, an unsettled entry younger than this may just be a call in progress.
UNDER_WAY = timedelta(minutes=5)


def doubts(runtime: Runtime, origin: str) -> list[Entry]:
    """The firing's effects whose outcome is unknown, up to a limit."""
    return list(runtime.stores.log.entries(origin, up_to=Rank.UNSETTLED, each_shard=LISTED + 1))


def of_job(runtime: Runtime, job: str, origin: str, org: str | None) -> tuple[list[Entry], list[Entry]]:
    """Returns the guards of the job's unfinished rows, and the doubts of its firings other than `origin`.

    With `org`, those of other organisations' runs are left out.
    """
    log = runtime.stores.log
    open_guards = (guard for guard in log.open_in_job(job, GUARD) if not guard.belongs_to_another(org))
    guards = list(islice((guard for guard, calls in with_calls(log, open_guards) if calls), LISTED + 1))
    pointers = (one for one in log.open_in_job(job, POINTER) if one.origin != origin and one.expires > runtime.clock())
    pointers = (one for one in pointers if not one.belongs_to_another(org))
    earlier = [
        replace(entry, run=one.run) for one in islice(pointers, _EARLIER_RUNS) for entry in doubts(runtime, one.origin)
    ]
    return guards, [entry for entry in earlier if not entry.belongs_to_another(org)]


def lifted(guard: Entry) -> Entry:
    """The guard as it is stored once it has ended. It drops what could name a person: `forget` cannot find it."""
    return replace(guard, state=State.SENT, row=None, request=None)


def pointer(runtime: Runtime, run: Run, state: State) -> Entry:
    """A log entry that lists this firing under its job, so that later runs can find its doubts."""
    return Entry(
        format=FORMAT,
        kind=POINTER,
        key=digest(POINTER, run.origin),
        state=state,
        claim=new_id(),
        job=run.job,
        origin=run.origin,
        run_uid=run.run_uid,
        org=run.org,
        run=run.first_run,
        at=runtime.now(),
        expires=log_expiry(run.expires_at),
    )
