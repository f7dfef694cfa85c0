"""Emails, payments and other calls as people read them: each as a `Finding`, and those of one run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from datetime import datetime
from functools import cache, partial
from itertools import chain, islice, starmap
from typing import Any

from eachturn._effects.keys import idempotency_key
from eachturn._effects.registry import KINDS, kind_of
from eachturn._effects.stripe.writes import StripeWrite, answer_of, customer_of
from eachturn._engine.guards import with_calls
from eachturn._model.entries import GUARD, RELEASE, Entry, Rank, State
from eachturn._model.money import money_text
from eachturn._model.run import Run
from eachturn._model.views import Finding, Findings
from eachturn._parallel import in_parallel
from eachturn._queries import wording
from eachturn._queries.unsettled import UNDER_WAY
from eachturn._store.log import SHARDS
from eachturn._store.runtime import Runtime
from eachturn.errors import refusal

# The `kind` of a `Finding` for a row that made a call and did not finish, whatever the service.
_PAYMENT = "payment"
_UNFINISHED = (
    "The job charged this customer or made another call for them, or may have, and did not finish their row. "
    "They will not be charged again, and no call is repeated, while this is open"
)


def of_run(
    runtime: Runtime, run: Run, *, kind: str | None, to: str | None, only_unsettled: bool, limit: int | None
) -> Findings:
    """The effects of a run and its retries: the unsettled, then the late or bounced, then the rest."""
    if limit and not (kind or to or only_unsettled):
        # Each shard is in rank order, so its first few entries include all that the answer can hold.
        listed: Iterator[Entry] = iter(first_of_each_shard(runtime, run.origin, Rank.SETTLED, limit + 1))
    else:
        listed = _in_rank_order(runtime, run.origin, only_unsettled=only_unsettled)
    wanted = (
        entry
        for entry in listed
        if kind in (None, entry.kind) and (to is None or any(to.lower() in one.lower() for one in entry.recipients))
    )
    first = sorted(islice(wanted, limit), key=by_rank)
    found = findings_of(runtime, [(entry, run.first_run) for entry in first if not entry.forgotten])
    if next(wanted, None) is None:
        return Findings(found=found, truncated=False, total=len(found))
    # A run that is going is read again every few seconds, and its count would be out of date at once.
    is_counted = not (kind or to or only_unsettled or run.is_going)
    return Findings(found=found, truncated=True, total=_total(runtime, run.origin, len(found)) if is_counted else None)


def first_of_each_shard(runtime: Runtime, origin: str, up_to: Rank, most: int) -> list[Entry]:
    """Up to `most` effects from each shard of a firing, in rank order."""
    read = partial(runtime.stores.log.entries, origin, up_to=up_to, each_shard=most)
    return sorted(chain.from_iterable(in_parallel(lambda shard: list(read(shards=shard)), SHARDS)), key=by_rank)


def _total(runtime: Runtime, origin: str, at_least: int) -> int | None:
    """How many effects a firing has, if one call to each shard can count them. That reaches several thousand."""
    tallies = in_parallel(partial(runtime.stores.log.count_entries, origin), SHARDS)
    return max(sum(one.items for one in tallies), at_least) if all(one.is_whole for one in tallies) else None


def by_rank(entry: Entry) -> tuple[Rank, datetime]:
    return entry.rank, entry.at


def _in_rank_order(runtime: Runtime, origin: str, *, only_unsettled: bool) -> Iterator[Entry]:
    log = runtime.stores.log
    yield from log.entries(origin, up_to=Rank.UNSETTLED)
    if not only_unsettled:
        yield from (entry for entry in log.entries(origin, up_to=Rank.NOTED) if not entry.unsettled)
        yield from (entry for entry in log.entries(origin) if entry.rank is Rank.SETTLED)


def one_unsettled(runtime: Runtime, job: str, run: str | None, kind: str, key: str, org: str | None) -> Finding:
    is_known = kind in (_PAYMENT, *(one.name for one in KINDS)) and key.isalnum() and len(key) <= 64
    entry = runtime.stores.log.read(GUARD if kind == _PAYMENT else kind, key) if is_known else None
    if entry is None or entry.job != job or org not in (None, entry.org) or not entry.unsettled:
        raise refusal("NOTHING_TO_SETTLE", f"The job {job!r} has no such call in doubt. It may have been settled.")
    return finding_of(runtime, entry, run)


def finding_of(runtime: Runtime, entry: Entry, run: str | None) -> Finding:
    return findings_of(runtime, [(entry, run)])[0]


def findings_of(runtime: Runtime, listed: Sequence[tuple[Entry, str | None]]) -> tuple[Finding, ...]:
    """Each entry comes with the key of its run. What several of them need is read once."""
    guards = (entry for entry, _ in listed if entry.kind == GUARD)
    calls = {guard.key: found for guard, found in with_calls(runtime.stores.log, guards)}
    runs = cache(runtime.stores.runs.starting_with)

    def may_be_under_way(entry: Entry, run: str | None) -> bool:
        """True for a recent call whose run is still going. `settle` refuses such a call."""
        if run is None or runtime.now() - entry.at >= UNDER_WAY:
            return False
        return any(one.is_going and one.origin == entry.origin for one in runs(entry.job, run))

    def finding(entry: Entry, run: str | None) -> Finding:
        can_be_settled = entry.unsettled and not entry.replaced and not may_be_under_way(entry, run)
        return _finding(entry, run, calls.get(entry.key, ()), can_be_settled=can_be_settled)

    return tuple(starmap(finding, listed))


def _finding(entry: Entry, run: str | None, calls: Sequence[Entry], *, can_be_settled: bool) -> Finding:
    """`calls` are those under the entry, if it is a guard."""
    place: dict[str, Any] = {"job": entry.job, "run": run, "org": entry.org, "step": entry.step, "row": entry.uid}
    if entry.kind == GUARD:
        made = [one for one in calls if one.kind != GUARD]
        return Finding(
            at=entry.at,
            **place,
            kind=_PAYMENT,
            status="unfinished",
            what=kind_of(made[-1]).describe(made[-1]) if made else str(entry.request),
            key=entry.key,
            advice=_UNFINISHED if can_be_settled else None,
            details={"request": entry.request},
            headline=f"{wording.told(made[-1]).headline if made else 'A call was made'}, and the row was not finished",
            **(_at_service(made[-1]) if made else {}),
        )
    # Nothing is making a call that can be settled, so its outcome is unknown even if the log still says "sending".
    state = State.IN_DOUBT if can_be_settled or (entry.replaced and entry.unsettled) else entry.state
    said: dict[str, Any] = {"confirmed": wording.confirmed(entry), "why": entry.settled and entry.settled.why}
    if entry.kind == RELEASE:
        what: dict[str, Any] = {
            "kind": RELEASE,
            "status": "released",
            "what": str(entry.request),
            "headline": wording.RELEASED,
        }
        return Finding(at=entry.at, **place | what | said)
    kind, is_declined = kind_of(entry), not (entry.made or entry.unsettled) and entry.status == 402
    return Finding(
        at=entry.at,
        **place,
        kind=entry.kind,
        status="declined" if is_declined else entry.note or ("sent after all" if entry.late else state.value),
        what=kind.describe(entry),
        key=entry.key,
        error=entry.error,
        advice=kind.advice if can_be_settled else None,
        details={name: getattr(entry, name) for name in (*kind.details, "late")} | {"state": state},
        headline=wording.told(entry).headline,
        replaced=entry.replaced,
        **said,
        **_at_service(entry),
    )


def _at_service(entry: Entry) -> dict[str, Any]:
    """The fields of a `Finding` that a person needs in order to look the call up at its service."""
    kind = kind_of(entry)
    fields = {"service": kind.service, "id": entry.service_id, "idempotency_key": entry.token}
    if kind is not StripeWrite:
        return fields
    kept = answer_of(entry)
    answer = kept.parsed()
    outcome = answer.get("status") if entry.made else kept.error.get("decline_code") or kept.error.get("code")
    amount = wording.amount(entry)
    return fields | {
        "amount": amount and money_text(*amount),
        "outcome": outcome if isinstance(outcome, str) else None,
        "customer": customer_of(entry),
        "is_test": not kept.subject["livemode"] if "livemode" in kept.subject else None,
        "idempotency_key": idempotency_key(entry.key, entry.generation),
        "settles_by_id": kind.settles_by_id and not str(entry.request).startswith("DELETE"),
    }
