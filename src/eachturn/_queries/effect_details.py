"""What the log holds about an effect beyond its `Finding`: its amount, and how to look it up at its service."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from eachturn._effects.keys import idempotency_key
from eachturn._effects.registry import KINDS, kind_of
from eachturn._effects.stripe.answers import Answer
from eachturn._effects.stripe.writes import StripeWrite
from eachturn._effects.unfinished import payments
from eachturn._model.encoding import values
from eachturn._model.entries import GUARD, Entry
from eachturn._model.run import Run
from eachturn._queries import overview
from eachturn._queries.effects import Finding, finding_of
from eachturn._queries.parallel import read_each
from eachturn._queries.unsettled import UNDER_WAY
from eachturn._store.runtime import Runtime
from eachturn.errors import refusal

MOST_DOUBTS = 25
MOST_EFFECTS = 50
# What `finding_of` calls a guard.
_PAYMENT = "payment"
_UNFINISHED = "The row was charged, or may have been, and did not finish. No later run pays for it meanwhile"


class Particulars(NamedTuple):
    """Of a service's answer it holds only the id, the amount and the status, since the rest may be secret."""

    found: Finding
    service: str | None = None
    amount: str | None = None
    outcome: str | None = None
    id: str | None = None
    # None if Stripe has not said.
    is_test: bool | None = None
    # For one that is unsettled: what that means, and the key that its service knows the call by.
    advice: str | None = None
    idempotency_key: str | None = None
    settles_by_id: bool = False


def of_findings(runtime: Runtime, findings: Sequence[Finding]) -> list[Particulars]:
    def read(found: Finding) -> Particulars:
        has_more = found.kind == StripeWrite.name or found.status in ("sending", "in_doubt", "unfinished")
        entry = runtime.stores.log.read(_stored_kind(found.kind), found.key) if has_more and found.key else None
        return _of(runtime, entry, found) if entry else Particulars(found, id=found.id)

    return read_each(read, findings)


def of_run(runtime: Runtime, run: Run) -> tuple[list[Particulars], bool]:
    """Some of a firing's effects, the unsettled and the bounced first, and whether there may be more."""
    # A shard lists the unsettled first, and is asked for one more than is shown, so any that is cut makes too many.
    entries = runtime.stores.log.entries(run.origin, each_shard=MOST_EFFECTS + 1)
    first = sorted(entries, key=lambda one: (one.rank, one.at))
    return of_entries(runtime, run, first[:MOST_EFFECTS]), len(first) > MOST_EFFECTS


def of_entries(runtime: Runtime, run: Run, entries: Sequence[Entry]) -> list[Particulars]:
    return [_of(runtime, one, finding_of(one, run.first_run)) for one in entries if not one.forgotten]


def unsettled(runtime: Runtime, jobs: Sequence[str], org: str | None) -> tuple[list[Particulars], bool]:
    """The first of these jobs' doubts and unfinished payments, oldest first, and whether there are more."""
    found = overview.unsettled_in(runtime, jobs, org, most=MOST_DOUBTS + 1)
    return of_findings(runtime, found[:MOST_DOUBTS]), len(found) > MOST_DOUBTS


def doubt(runtime: Runtime, job: str, run: str | None, kind: str, key: str, org: str | None) -> Particulars:
    is_known = kind in (_PAYMENT, *(one.name for one in KINDS)) and key.isalnum() and len(key) <= 64
    entry = runtime.stores.log.read(_stored_kind(kind), key) if is_known else None
    if entry is None or entry.job != job or org not in (None, entry.org) or not entry.unsettled:
        raise refusal("NOTHING_TO_SETTLE", f"The job {job!r} has no such call in doubt. It may have been settled.")
    return _of(runtime, entry, finding_of(entry, run))


def _stored_kind(kind: str) -> str:
    return GUARD if kind == _PAYMENT else kind


def _of(runtime: Runtime, entry: Entry, found: Finding) -> Particulars:
    if entry.kind == GUARD:
        made = [one for one in payments(runtime.stores.log, entry) if one.kind != GUARD]
        advice = None if _may_be_under_way(runtime, entry, found) else _UNFINISHED
        return (_of(runtime, made[-1], found) if made else Particulars(found))._replace(advice=advice)
    kind = kind_of(entry)
    advice = kind.advice if entry.unsettled and not _may_be_under_way(runtime, entry, found) else None
    plain = Particulars(found, kind.service, id=kind.service_id(entry), advice=advice)
    if kind is not StripeWrite:
        return plain._replace(idempotency_key=entry.token)
    answer = Answer(200, entry.answer or "{}").parsed()
    amount = values.amount_of(answer) or entry.amount
    return plain._replace(
        amount=amount and values.in_words(*amount),
        outcome=status if isinstance(status := answer.get("status"), str) else None,
        is_test=not answer["livemode"] if "livemode" in answer else None,
        idempotency_key=idempotency_key(entry.key, entry.generation),
        settles_by_id=kind.settles_by_id and not str(entry.request).startswith("DELETE"),
    )


def _may_be_under_way(runtime: Runtime, entry: Entry, found: Finding) -> bool:
    """`settle` refuses a young call of a firing that is going."""
    if found.run is None or runtime.now() - entry.at >= UNDER_WAY:
        return False
    return any(
        run.is_going and run.origin == entry.origin for run in runtime.stores.runs.starting_with(entry.job, found.run)
    )
