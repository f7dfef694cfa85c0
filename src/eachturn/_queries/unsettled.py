"""What is in doubt or unfinished, for one run and for its job: finding it, and telling the owner."""

from __future__ import annotations

from datetime import timedelta
from itertools import islice

from msgspec.structs import replace

from eachturn._effects.registry import kind_of
from eachturn._effects.unfinished import payments
from eachturn._model import transitions
from eachturn._model.encoding.codec import digest
from eachturn._model.entries import GUARD, POINTER, Entry, Rank, State, log_expiry, new_id
from eachturn._model.limits import FORMAT
from eachturn._model.run import Run
from eachturn._store.runtime import Runtime

LISTED = 100
_EARLIER_RUNS = 10
# While a run is going, a younger entry may be a call or a row that is simply under way.
UNDER_WAY = timedelta(minutes=5)


def doubts(runtime: Runtime, origin: str) -> list[Entry]:
    """Returns the first of a firing's effects whose outcome is unknown."""
    return list(runtime.stores.log.entries(origin, up_to=Rank.UNSETTLED, each_shard=LISTED + 1))


def of_job(runtime: Runtime, job: str, origin: str, org: str | None) -> tuple[list[Entry], list[Entry]]:
    """Returns the job's unfinished payments, and the doubts of its firings other than `origin`.

    With `org`, those of other organisations' runs are left out.
    """
    log = runtime.stores.log
    open_guards = (guard for guard in log.open_in_job(job, GUARD) if not guard.belongs_to_another(org))
    guards = list(islice((guard for guard in open_guards if payments(log, guard)), LISTED + 1))
    pointers = (one for one in log.open_in_job(job, POINTER) if one.origin != origin and one.expires > runtime.clock())
    pointers = (one for one in pointers if not one.belongs_to_another(org))
    earlier = [
        replace(entry, run=one.run) for one in islice(pointers, _EARLIER_RUNS) for entry in doubts(runtime, one.origin)
    ]
    return guards, [entry for entry in earlier if not entry.belongs_to_another(org)]


def review(runtime: Runtime, run: Run) -> Run:
    """Adds a notice if the run has left a doubt or an unfinished payment. It is sent whatever `notify` says."""
    now, store = runtime.now(), runtime.stores.runs
    if run.doubted_at is None or (run.is_going and run.review_at and run.review_at > now):
        return run
    if run.lane is not None:
        if parent := store.read(run.job, str(run.parent)):
            store.change(parent, lambda stored: transitions.doubted(stored, now, tell_by=run.tell_by))
        return store.change(run, lambda stored: transitions.reviewed(stored, run, [], now, certain=True)) or run
    log = runtime.stores.log
    guards = (guard for guard in log.open_in_job(run.job, GUARD) if guard.origin == run.origin and payments(log, guard))
    listed = [*doubts(runtime, run.origin), *islice(guards, LISTED)]
    # The index can lag, so each entry that the notice would name is read again.
    stored = (log.read(entry.kind, entry.key) for entry in listed if not run.is_going or now - entry.at > UNDER_WAY)
    found = list(islice((entry for entry in stored if entry and entry.unsettled), transitions.MAX_NAMED + 1))
    if any(entry.kind != GUARD for entry in found):
        log.save(pointer(runtime, run, State.SENDING))
    lines = [f"{entry.row or 'Outside any row'}: {_in_words(entry)}" for entry in found]
    certain = not (run.is_going and listed)
    return store.change(run, lambda stored: transitions.reviewed(stored, run, lines, now, certain=certain)) or run


def pointer(runtime: Runtime, run: Run, state: State) -> Entry:
    """The entry by which later runs of the job find this firing's doubts."""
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


def _in_words(entry: Entry) -> str:
    if entry.kind == GUARD:
        return f"the row is unfinished after {entry.request}"
    kind = kind_of(entry)
    return f"this {kind.noun} may or may not have been made: {kind.describe(entry)}"
