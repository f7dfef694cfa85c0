"""`settle`: the operator says whether a call happened, or releases an unfinished row.

A row that made a call and did not finish has a guard, which keeps later runs from making its calls again. Saying that
a call happened keeps the guard. It ends when none of its calls happened, or when the operator releases it.
"""

from typing import Any

from msgspec.structs import replace

from eachturn import events
from eachturn._effects.registry import kind_of
from eachturn._engine.guards import calls_under
from eachturn._model.encoding.codec import attributes, cut, iso
from eachturn._model.entries import GUARD, POINTER, RELEASE, Entry, Rank, State, new_id
from eachturn._model.limits import DAY, KEEP_DAYS, MESSAGE_BYTES
from eachturn._model.run import Run, Settlement
from eachturn._model.transitions import with_happening
from eachturn._queries import unsettled
from eachturn._queries.lookup import find, runs_of
from eachturn._store import starts
from eachturn._store.models import BATCH_ITEMS
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent, refusal

#: Operating: A run's record keeps its last {count} `settle` events.
_KEPT_IN_A_RUN = 20
_FINISH = "Send retry_failed, or resume if the run is stopped, to finish the row."


def settle(runtime: Runtime, event: events.Settle) -> dict[str, Any]:
    _check_fields(event)
    job, entry = event.job, _choose(runtime, event)
    first = next((one for one in starts.newest_first(runtime, job, entry.org) if one.run_uid == entry.origin), None)
    latest = first and [first, *runtime.stores.runs.starting_with(job, f"{first.run}#")]
    if any(one.is_going for one in latest or ()) and runtime.now() - entry.at < unsettled.UNDER_WAY:
        raise refusal("UNDER_WAY", "That call is less than five minutes old, and its run is going. Wait, or pause it.")
    calls = calls_under(runtime.stores.log, entry) if entry.kind == GUARD else []
    _check_attempt(event, entry, calls)
    verdict = Settlement(
        key=entry.key,
        row=entry.row,
        happened=any(call.made for call in calls) if event.happened is None else event.happened,
        released=event.release,
        by=event.by,
        why=event.why and cut(event.why, MESSAGE_BYTES),
        at=runtime.now(),
    )
    if event.release:
        _release(runtime, entry, verdict)
    elif entry.kind == GUARD:
        _settle_guard(runtime, event, entry, calls, verdict)
    else:
        _settle_call(runtime, entry, verdict, event.id, first)
    if first:
        _note_in_run(runtime, first, verdict)
    run = first and first.run
    runtime.log.info(
        "effect.settled", job=job, run=run, key=entry.key, happened=verdict.happened, released=verdict.released
    )
    said: dict[str, Any] = attributes(verdict)
    return said | {"job": job, "run": run, "next": _next(verdict)}


def _check_fields(event: events.Settle) -> None:
    if event.release and (event.happened is not None or event.id):
        raise BadEvent("The settle event has `release` together with `happened` or `id`. Send one thing at a time.")
    if not event.release and event.happened is None:
        raise BadEvent(
            'The settle event\'s `happened` is missing. Give true or false, or release the row with "release": true.'
        )


def _check_attempt(event: events.Settle, entry: Entry, calls: list[Entry]) -> None:
    """Refuses a word about an earlier attempt, since every attempt at a call has the same key.

    An unfinished row is known by its own time, or by that of the last of its `calls`.
    """
    if event.made_at not in (None, entry.at, max((call.at for call in calls), default=None)):
        reason = f"That has been tried again, or `made_at` is not its time. Its last attempt was at {iso(entry.at)}."
        raise refusal("TRIED_AGAIN", reason, "Find out what became of that attempt, and give its time.")


def _choose(runtime: Runtime, event: events.Settle) -> Entry:
    """The one call or guard that the event refers to.

    A release means a guard, which the key of any of its calls also names. Otherwise a row's call in doubt comes before
    its guard, and a call that is no longer in doubt is meant only if its own key is given.
    """
    job, run, org, row, key = event.job, event.run, event.org, event.row, event.key
    log, pointers = runtime.stores.log, [] if run else list(runtime.stores.log.open_in_job(job, POINTER))
    # A live try can leave a doubt in a job that has had no run.
    has_only_tries = pointers and next(runs_of(runtime, job, org), None) is None
    named = [] if has_only_tries else [find(runtime, job, run, "status", org=org).origin]
    guards = [one for one in log.open_in_job(job, GUARD) if run is None or one.origin in named]
    origins = dict.fromkeys([*named, *(one.origin for one in (*guards, *pointers))])

    def has_key(entry: Entry) -> bool:
        return entry.key.startswith(key or "")

    def still_open(listed: list[Entry]) -> list[Entry]:
        # The index can lag, so each entry is read again.
        read = (log.read(one.kind, one.key) for one in listed[: unsettled.LISTED])
        return [one for one in read if one and one.unsettled]

    def fits(entry: Entry) -> bool:
        return org in (None, entry.org) and row in (None, entry.row, entry.item, *entry.items)

    listed = [] if event.release else [one for origin in origins for one in log.entries(origin, up_to=Rank.UNSETTLED)]
    found = still_open([one for one in listed if fits(one) and has_key(one)])
    doubted, guards = {one.row for one in found}, [one for one in guards if fits(one)]
    meant = still_open([one for one in guards if has_key(one) and one.row not in doubted])
    found += [guard for guard in meant if calls_under(log, guard)]
    if key and not found:
        for guard in guards:
            if calls := [call for call in calls_under(log, guard) if has_key(call)]:
                found += still_open([guard]) if event.release else calls
    if not found:
        what = "unfinished row" if event.release else "call in doubt or unfinished row"
        raise refusal("NOTHING_TO_SETTLE", f"The job {job!r} has no such {what}. `status` lists those that it has.")
    if len(found) > 1 or not (row or key):
        said = "; ".join(f"{one.key[:12]} ({one.row or 'outside any row'})" for one in found[:10])
        keys = [one.key for one in found]
        raise refusal("AMBIGUOUS", f"Say which is meant: {said}.", "Give its `key`, or its `row`.", keys)
    return found[0]


def _settle_call(runtime: Runtime, call: Entry, verdict: Settlement, service_id: str | None, first: Run | None) -> None:
    if _succeeded_on_record(call):
        _check_against_record([call], happened=verdict.happened, service_id=service_id)
        return
    kind = kind_of(call)
    settled = kind.settled(runtime, call, happened=verdict.happened, service_id=service_id)
    _save(runtime, replace(settled, settled=verdict, error=None), call)
    if learnt := [term for term in settled.terms if term not in call.terms]:
        reference = settled.reference(first.run if first else None)
        runtime.stores.log.write(runtime.stores.references.puts(reference, learnt))


def _release(runtime: Runtime, guard: Entry, verdict: Settlement) -> None:
    """Lifts the guard, and records for `find` who did so and why."""
    _save(runtime, unsettled.lifted(guard), guard)
    expires = int(verdict.at.timestamp()) + KEEP_DAYS * DAY
    record = replace(
        guard,
        kind=RELEASE,
        key=new_id(),
        state=State.SENT,
        item_marks=(),
        at=verdict.at,
        expires=expires,
        settled=verdict,
    )
    stores = runtime.stores
    terms = record.terms + record.member_terms
    puts = [stores.log.put(record), *stores.references.puts(record.reference(guard.run), terms)]
    for first in range(0, len(puts), BATCH_ITEMS):
        stores.log.write_batch(puts[first : first + BATCH_ITEMS])


def _settle_guard(
    runtime: Runtime, event: events.Settle, guard: Entry, calls: list[Entry], verdict: Settlement
) -> None:
    """Takes a word on an unfinished row as a whole. It changes none of the row's calls."""
    # The guard itself stands in for each call whose entry has expired.
    known = [call for call in calls if call.kind != GUARD]
    if in_doubt := [call.key for call in known if call.unsettled]:
        reason = "A call of this row is in doubt, and must be settled first."
        raise refusal("AMBIGUOUS", reason, f"Send settle with the `key` {in_doubt[0]}.", in_doubt)
    _check_against_record(known, happened=verdict.happened, service_id=event.id)
    if verdict.happened:
        return
    if known:
        # Require the call's own key, or an event sent twice would deny the call in doubt and then the one before it.
        reason = f"Someone has confirmed that {kind_of(known[-1]).describe(known[-1])} happened."
        remedy = f"If that was a mistake, send settle with the `key` {known[-1].key[:12]}."
        raise refusal("AMBIGUOUS", reason, remedy, [call.key for call in known])
    _save(runtime, unsettled.lifted(guard), guard)


def _succeeded_on_record(call: Entry) -> bool:
    """Whether the service itself said that the call succeeded: in its answer, or when an operator's id was checked."""
    return call.made and (call.settled is None or kind_of(call).settles_by_id)


def _check_against_record(calls: list[Entry], *, happened: bool, service_id: str | None) -> None:
    """Refuses a word that contradicts what the services have answered to these calls."""
    answered = [call for call in calls if _succeeded_on_record(call)]
    if answered and not happened:
        call = answered[-1]
        reason = f"It did happen: the service's success is on record for {kind_of(call).describe(call)}."
        remedy = (
            "Retry the row to finish it without repeating that. If later runs may make the call again, as after a "
            'refund, release the row: "release": true, or --release.'
        )
        raise refusal("CALL_SUCCEEDED", reason, remedy)
    ids = [made for call in answered if (made := call.service_id)]
    if service_id and ids and service_id not in ids:
        reason = f"{service_id} is not what this row made, which is {', '.join(ids)}."
        raise refusal("NOT_THAT_CALL", reason, "Check the id, or leave it out.")


def _save(runtime: Runtime, entry: Entry, seen: Entry) -> None:
    log = runtime.stores.log
    if not log.save_if_unchanged(entry, seen) and log.read(entry.kind, entry.key) != entry:
        raise refusal("UNDER_WAY", "That call's record changed just now. Look at `status` again.")


def _note_in_run(runtime: Runtime, run: Run, verdict: Settlement) -> None:
    """Copies the settlement into the run, which lists only the latest attempt at each call."""
    what = f"settled call {verdict.key[:12]} as {'made' if verdict.happened else 'not made'}"
    event = "settled_as_made" if verdict.happened else "settled_as_not_made"
    if verdict.released:
        what, event = f"released unfinished row {verdict.key[:12]}", "released"

    def note(stored: Run) -> Run:
        kept = replace(stored, settlements=(*stored.settlements, verdict)[-_KEPT_IN_A_RUN:])
        return with_happening(kept, what, verdict.at, event=event, by=verdict.by)

    runtime.stores.runs.change(run, note)
    # The index may still list a call that has just been settled.
    if not any(entry.key != verdict.key for entry in unsettled.doubts(runtime, run.origin)):
        runtime.stores.log.save(unsettled.pointer(runtime, run, State.SENT))


def _next(verdict: Settlement) -> str:
    if verdict.released:
        return "The next run that finds this row starts it from the top, and makes its calls again, a charge included."
    if verdict.happened:
        return f"{_FINISH} It will not make the call again."
    return f"{_FINISH} It will make the call."
