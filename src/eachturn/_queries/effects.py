"""Emails, payments and other calls as people read them: those of one run, and `find` for one customer's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import cache, cached_property
from itertools import chain, islice
from typing import Any, NamedTuple

from eachturn._effects.email.headers import address
from eachturn._effects.keys import idempotency_key
from eachturn._effects.registry import KINDS, kind_of
from eachturn._effects.stripe.answers import StripeAnswer
from eachturn._effects.stripe.writes import StripeWrite
from eachturn._engine.guards import calls_under
from eachturn._model.children import retry_prefix
from eachturn._model.commits import Folded, Logged
from eachturn._model.entries import FAILURE, GUARD, MARK, Entry, Rank, Reference, State, StoredFailure
from eachturn._model.money import amount_of, money_text
from eachturn._model.run import FINISHED, Run
from eachturn._model.starts import tag
from eachturn._model.views import Finding, Findings
from eachturn._queries.unsettled import UNDER_WAY
from eachturn._store.runtime import Runtime
from eachturn.errors import InvalidEmail, SetupError, refusal

# A search also looks up the rows that wrote to the address or made the id, up to this many.
_ROWS_FOLLOWED = 20
# Some references are to other organisations or people. For each result wanted, up to this many are read.
_READ_PAST = 20
# The `kind` of a `Finding` for a row that made a call and did not finish, whatever the service.
_PAYMENT = "payment"
_UNFINISHED = (
    "The job charged this customer or made another call for them, or may have, and did not finish their row. "
    "They will not be charged again, and no call is repeated, while this is open"
)


def find(runtime: Runtime, *, term: str, job: str | None, org: str | None, limit: int) -> Findings:
    """Every effect and failure for an address, a row's uid or a service's id, newest first."""
    search = Search(runtime, term, job, org)
    found = list(islice(search.findings(None, limit), limit + 1))
    for row in list(search.rows)[:_ROWS_FOLLOWED]:
        found += islice(search.findings(row, limit), limit + 1)
    found.sort(key=lambda one: one.at, reverse=True)
    return Findings(found=tuple(found[:limit]), truncated=len(found) > limit or len(search.rows) > _ROWS_FOLLOWED)


def of_run(
    runtime: Runtime, run: Run, *, kind: str | None, to: str | None, only_unsettled: bool, limit: int | None
) -> Findings:
    """The effects of a run and its retries: the unsettled, then the late or bounced, then the rest."""
    log = runtime.stores.log
    if limit and not (kind or to or only_unsettled):
        # Each shard is in rank order, so its first few entries include all that the answer can hold.
        listed: Iterator[Entry] = iter(sorted(log.entries(run.origin, each_shard=limit + 1), key=by_rank))
    else:
        listed = _in_rank_order(runtime, run.origin, only_unsettled=only_unsettled)
    wanted = (
        entry
        for entry in listed
        if kind in (None, entry.kind) and (to is None or any(to.lower() in one.lower() for one in entry.recipients))
    )
    first = sorted(islice(wanted, limit), key=by_rank)
    found = tuple(finding_of(runtime, entry, run.first_run) for entry in first if not entry.forgotten)
    return Findings(found=found, truncated=next(wanted, None) is not None)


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
    can_be_settled = entry.unsettled and not _may_be_under_way(runtime, entry, run)
    place: dict[str, Any] = {"job": entry.job, "run": run, "org": entry.org, "step": entry.step, "row": entry.row}
    if entry.kind == GUARD:
        made = [one for one in calls_under(runtime.stores.log, entry) if one.kind != GUARD]
        return Finding(
            at=entry.at,
            **place,
            kind=_PAYMENT,
            status="unfinished",
            what=kind_of(made[-1]).describe(made[-1]) if made else str(entry.request),
            key=entry.key,
            advice=_UNFINISHED if can_be_settled else None,
            details={"request": entry.request},
            **(_at_service(made[-1]) if made else {}),
        )
    # Nothing is making a call that can be settled, so its outcome is unknown even if the log still says "sending".
    state = State.IN_DOUBT if can_be_settled else entry.state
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
        **_at_service(entry),
    )


def _at_service(entry: Entry) -> dict[str, Any]:
    """The fields of a `Finding` that a person needs in order to look the call up at its service."""
    kind = kind_of(entry)
    fields = {"service": kind.service, "id": entry.service_id, "idempotency_key": entry.token}
    if kind is not StripeWrite:
        return fields
    kept = StripeAnswer(entry.status or 200, entry.answer or "{}")
    answer = kept.parsed()
    outcome = answer.get("status") if entry.made else kept.error.get("decline_code") or kept.error.get("code")
    amount = amount_of(answer) or entry.amount
    return fields | {
        "amount": amount and money_text(*amount),
        "outcome": outcome if isinstance(outcome, str) else None,
        "is_test": not answer["livemode"] if "livemode" in answer else None,
        "idempotency_key": idempotency_key(entry.key, entry.generation),
        "settles_by_id": kind.settles_by_id and not str(entry.request).startswith("DELETE"),
    }


def _may_be_under_way(runtime: Runtime, entry: Entry, run: str | None) -> bool:
    """True for a recent call whose run is still going. `settle` refuses such a call."""
    if run is None or runtime.now() - entry.at >= UNDER_WAY:
        return False
    return any(one.is_going and one.origin == entry.origin for one in runtime.stores.runs.starting_with(entry.job, run))


class LedTo(NamedTuple):
    """A row that wrote to the address, or made the thing with the id, that is looked for."""

    job: str
    org: str | None
    uid: str
    # Set if the uid is a number. That may be an index in a list, which means another person in another firing.
    firing: str | None

    @classmethod
    def by(cls, reference: Reference, uid: str) -> LedTo:
        return cls(reference.job, reference.org, uid, _firing_of(reference) if uid.isdecimal() else None)

    def has(self, reference: Reference) -> bool:
        return (reference.job, reference.org) == (self.job, self.org) and self.firing in (None, _firing_of(reference))


def _firing_of(reference: Reference) -> str:
    return (reference.run or "").partition("#")[0]


class Search:
    """Reads the references stored under a term, and under the rows that those lead to. No entry is given twice."""

    def __init__(self, runtime: Runtime, term: str, job: str | None, org: str | None) -> None:
        self.term = term
        self.address: str | None = None
        with suppress(InvalidEmail):
            self.address = address(term, "to").mailbox.lower() if "@" in term else None
        self.rows: dict[LedTo, None] = {}
        # True if a search for one organisation skipped a match in a run for all, whose owner is not known.
        self.passed_runs_for_all = False
        self._runtime, self._job, self._org = runtime, job, org
        self._seen: set[tuple[object, ...]] = set()
        self.run = cache(runtime.stores.runs.read)
        self._retries = cache(lambda job, prefix: runtime.stores.runs.starting_with(job, prefix))

    @cached_property
    def journals(self) -> list[tuple[Run, Folded]]:
        """The unfinished runs' journals. Read them before any reference, since entries move from them to the log."""
        stores, found = self._runtime.stores, []
        for job, key in stores.runs.needing_a_look():
            is_anothers = self._org is not None and "@" in key and f"@{tag(self._org)}" not in key
            if self._job in (None, job) and not is_anothers and (run := self.run(job, key)):
                # A checkpoint deletes a commit's parts only once the log has its entries.
                with suppress(SetupError):
                    found.append((run, stores.journals.read_unfinished(run)))
        return found

    @cached_property
    def _carried(self) -> dict[tuple[str, str], tuple[Run, Logged]]:
        """The entries that the log may lack: a turn's last second's, or a killed turn's until it is taken over."""
        return {one.name: (run, one) for run, folded in self.journals for one, _ in folded.logged.values()}

    def _carried_under(self, term: str) -> list[Reference]:
        return [
            one.entry.reference(run.run)
            for run, one in self._carried.values()
            for names in [(one.entry.row, *one.entry.items, *one.entry.recipients, one.entry.service_id)]
            if any(self.is_term(name, term) for name in names)
        ]

    def references(self, row: LedTo | None, most: int | None = None) -> Iterator[tuple[str, Reference]]:
        """The references of a row or, with None, of the term. Each comes with the spelling that it is stored under."""
        # An address with letters beyond ASCII was sent to in its ASCII spelling.
        other = [self.address] if self.address and self.address != self.term.lower() else []
        for spelling in [row.uid] if row else [self.term, *other]:
            stored = self._runtime.stores.references.under(spelling, self._runtime.clock())
            for one in chain(self._carried_under(spelling), islice(stored, most)):
                if row.has(one) if row else self._job in (None, one.job) and self._org in (None, one.org):
                    yield spelling, one
                elif not row and self._org and one.org is None and self._job in (None, one.job):
                    self.passed_runs_for_all = True

    def entry(self, reference: Reference) -> Entry | None:
        """The entry, unless it has been given already or is a row's email to someone else."""
        if reference.target in self._seen:
            return None
        self._seen.add(reference.target)
        entry = self._runtime.stores.log.read(reference.kind, reference.key)
        if entry is None and (carried := self._carried.get((reference.kind, reference.key))):
            entry = carried[1].entry
        if entry is None or entry.forgotten or self._org not in (None, entry.org):
            return None
        to, is_own_row = [one.lower() for one in entry.recipients], self.is_term(entry.row)
        if self.address and to and self.address not in to and not is_own_row:
            return None
        # Someone who is only copied in has nothing else to do with the row.
        if entry.row and not is_own_row and (not to or not self.address or to[0] == self.address):
            self.rows[LedTo.by(reference, entry.row)] = None
        return entry

    def is_term(self, uid: str | None, term: str | None = None) -> bool:
        term = term or self.term
        return uid is not None and (uid.lower() == term.lower() if "@" in term else uid == term)

    def findings(self, row: LedTo | None, limit: int) -> Iterator[Finding]:
        # For each firing and step, the last failure of this row that was read. References come newest first.
        newer: dict[tuple[object, ...], Finding] = {}
        for _, reference in self.references(row, _READ_PAST * limit):
            if reference.kind == FAILURE:
                yield from self._failures(reference, row.uid if row else self.term, newer)
            elif reference.kind != MARK and (entry := self.entry(reference)):
                yield finding_of(self._runtime, entry, reference.run and reference.run.partition("#lane-")[0])

    def _failures(self, reference: Reference, uid: str, newer: dict[tuple[object, ...], Finding]) -> Iterator[Finding]:
        if (*reference.target, uid) in self._seen:
            return
        self._seen.add((*reference.target, uid))
        run = self.run(reference.job, str(reference.run))
        # A batch counts only once a checkpoint has counted it.
        is_counted = run is not None and int(reference.key) < run.failure_batches
        batch = self._runtime.stores.log.failures(run.run_uid, int(reference.key)) if run and is_counted else None
        for row in batch.rows if batch else ():
            failure = row.failure
            if run is None or row.forgotten or not self.is_term(failure.uid, uid):
                continue
            place = run.job, run.origin, failure.step
            found = Finding(
                at=row.at or reference.at,
                job=run.job,
                run=run.run.partition("#lane-")[0],
                org=run.org,
                step=failure.step,
                row=failure.uid,
                kind=FAILURE,
                status="failed again" if place in newer else self._what_became_of(run, row),
                what=f"{failure.code}: {failure.message}",
                code=failure.code,
                error=failure.message,
            )
            # A retry that skips a row copies its failure with the same time. Do not list that twice.
            if place not in newer or newer[place].at != found.at:
                yield found
            newer[place] = found

    def _what_became_of(self, run: Run, row: StoredFailure) -> str:
        """The status of a row's newest failure. If a later retry has finished and does not list it, it is mended."""
        own = run.run.partition("#lane-")[0]
        later = [one for one in self._retries(run.job, retry_prefix(run)) if one.run > own and one.status in FINISHED]
        if later:
            return "done or passed over on retry" if any(one.passed_over for one in later) else "done on retry"
        return "dismissed" if row.dismissed else "failed"
