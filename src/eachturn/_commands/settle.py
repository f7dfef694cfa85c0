"""`settle`: the operator says whether an effect in doubt, or an unfinished payment, happened."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from eachturn import events
from eachturn._effects.registry import kind_of
from eachturn._effects.unfinished import payments
from eachturn._model.encoding.codec import attributes, cut
from eachturn._model.entries import GUARD, POINTER, Entry, Rank, State
from eachturn._model.limits import MESSAGE_BYTES
from eachturn._model.run import Run, Settlement
from eachturn._model.timeline import with_happening
from eachturn._queries import unsettled
from eachturn._queries.lookup import find, runs_of
from eachturn._store import starts
from eachturn._store.runtime import Runtime
from eachturn.errors import refusal

_KEPT_IN_A_RUN = 20


def settle(runtime: Runtime, event: events.Settle) -> dict[str, Any]:
    log, job, happened = runtime.stores.log, event.job, event.happened
    entry = _choose(runtime, event)
    first = next((one for one in starts.newest_first(runtime, job, entry.org) if one.run_uid == entry.origin), None)
    latest = first and [first, *runtime.stores.runs.starting_with(job, f"{first.run}#")]
    if any(one.is_going for one in latest or ()) and runtime.now() - entry.at < unsettled.UNDER_WAY:
        raise refusal("UNDER_WAY", "That call is less than five minutes old, and its run is going. Wait, or pause it.")
    effects = [one for one in payments(log, entry) if one.kind != GUARD] if entry.kind == GUARD else [entry]
    if entry.kind == GUARD and (open_keys := [one.key for one in effects if one.unsettled]):
        reason = "A payment of this row is in doubt, and must be settled first."
        raise refusal("AMBIGUOUS", reason, f"Send settle with the `key` {open_keys[0]}.", open_keys)
    why = event.why and cut(event.why, MESSAGE_BYTES)
    verdict = Settlement(key=entry.key, row=entry.row, happened=happened, by=event.by, why=why, at=runtime.now())
    for effect in effects[-1:]:
        settled = kind_of(effect).settled(runtime, effect, happened=happened, service_id=event.id)
        _save(runtime, replace(settled, settled=verdict, error=None), effect)
        if made := kind_of(effect).service_id(settled):
            log.write(runtime.stores.references.puts(settled.reference(first.run if first else None), [made]))
    # `happened=False` denies only the row's last payment. If there were earlier ones, the guard stays open for them.
    if entry.kind == GUARD and (happened or len(effects) < 2):
        _save(runtime, replace(entry, state=State.SENT, settled=verdict), entry)
    if first:
        _note_in_run(runtime, first, verdict)
    runtime.log.info("effect.settled", job=job, run=first and first.run, key=entry.key, happened=happened)
    said: dict[str, Any] = attributes(verdict)
    return said | {"job": job, "run": first and first.run, "next": _next(entry, happened=happened)}


def _choose(runtime: Runtime, event: events.Settle) -> Entry:
    """The one unsettled entry that the event refers to. If a row has both a doubt and a guard, that is the doubt."""
    job, run, org, row, key = event.job, event.run, event.org, event.row, event.key
    log, pointers = runtime.stores.log, [] if run else list(runtime.stores.log.open_in_job(job, POINTER))
    # A live try can leave a doubt in a job that has had no run.
    has_only_tries = pointers and next(runs_of(runtime, job, org), None) is None
    named = [] if has_only_tries else [find(runtime, job, run, "status", org=org).origin]
    guards = [one for one in log.open_in_job(job, GUARD) if run is None or one.origin in named]
    origins = dict.fromkeys([*named, *(one.origin for one in (*guards, *pointers))])
    listed = [*(one for origin in origins for one in log.entries(origin, up_to=Rank.UNSETTLED)), *guards]
    meant = [
        one for one in listed if org in (None, one.org) and row in (None, one.row) and one.key.startswith(key or "")
    ]
    # The index can lag, so each is read again.
    found = [one for one in (log.read(one.kind, one.key) for one in meant[: unsettled.LISTED]) if one and one.unsettled]
    found = [one for one in found if one.kind != GUARD or payments(log, one)]
    doubts = [one for one in found if one.kind != GUARD]
    found = doubts + [one for one in found if one.kind == GUARD and not {d.key for d in doubts} & set(one.effects)]
    if not found:
        reason = f"The job {job!r} has no such doubt or unfinished payment. `status` lists those that it has."
        raise refusal("NOTHING_TO_SETTLE", reason)
    keys = [one.key for one in found]
    if len(found) > 1 or not (row or key):
        said = "; ".join(f"{one.key[:12]} ({one.row or 'outside any row'})" for one in found[:10])
        raise refusal("AMBIGUOUS", f"Say which is meant: {said}.", "Give its `key`, or its `row`.", keys)
    (entry,) = found
    # Require the guard's key, or an event sent twice would settle the doubt and then free the row to be paid again.
    if entry.kind == GUARD and not key and any(one.settled for one in payments(log, entry)):
        reason = "This row's payment has been settled, and the row is still unfinished. Finish it with retry_failed."
        raise refusal("AMBIGUOUS", reason, f"If you have finished it by hand, give the `key` {entry.key[:12]}.", keys)
    return entry


def _save(runtime: Runtime, entry: Entry, seen: Entry) -> None:
    log = runtime.stores.log
    if not log.save_if_unchanged(entry, seen) and log.read(entry.kind, entry.key) != entry:
        raise refusal("UNDER_WAY", "That call's record changed just now. Look at `status` again.")


def _note_in_run(runtime: Runtime, run: Run, verdict: Settlement) -> None:
    """Copies the settlement into the run, because making the call again replaces the effect's log entry."""
    what = f"settled call {verdict.key[:12]} as {'made' if verdict.happened else 'not made'}"

    def note(stored: Run) -> Run:
        kept = replace(stored, settlements=(*stored.settlements, verdict)[-_KEPT_IN_A_RUN:])
        return with_happening(kept, what, verdict.at, by=verdict.by)

    runtime.stores.runs.change(run, note)
    if not any(entry.key != verdict.key for entry in unsettled.doubts(runtime, run.origin)):
        runtime.stores.log.save(unsettled.pointer(runtime, run, State.SENT))


def _next(entry: Entry, *, happened: bool) -> str:
    finish = "Send retry_failed, or resume if the run is stopped, to finish the row."
    if not happened:
        return f"{finish} It will make the call anew."
    if entry.kind == GUARD:
        return f"{finish} Do so, or take the row out of the filter, before the job runs again: that would pay anew."
    return f"{finish} It will not make the call again."
