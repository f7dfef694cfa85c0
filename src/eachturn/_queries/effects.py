"""`find`: every effect and failure that concerns one address, row or service's id, across jobs and runs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from eachturn._effects.email.headers import address
from eachturn._effects.registry import kind_of
from eachturn._model.children import retry_prefix
from eachturn._model.entries import FAILURE, GUARD, MARK, Entry, FailedRow, Reference
from eachturn._model.run import FINISHED, Run
from eachturn._queries.runs import fate
from eachturn._store.runtime import Runtime
from eachturn.errors import InvalidEmail

# How many of an address's rows are looked up too.
_ROWS_FOLLOWED = 20
# A term's references to other organisations and other people are read past, up to this many for each that is wanted.
_READ_PAST = 20


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One effect, or with `kind` "failure" one failure of a row. `status` is what became of it."""

    at: datetime
    job: str
    # None for a live try.
    run: str | None
    org: str | None
    step: str | None
    row: str | None
    kind: str
    status: str
    what: str
    # SES's or Stripe's id.
    id: str | None = None
    # For `settle`.
    key: str | None = None
    code: str | None = None
    error: str | None = None


@dataclass(frozen=True, kw_only=True)
class Findings:
    """Newest first. With `truncated`, there are older ones."""

    found: tuple[Finding, ...]
    truncated: bool


def find(runtime: Runtime, *, term: str, job: str | None, org: str | None, limit: int) -> Findings:
    search = Search(runtime, term, job, org)
    found = list(islice(search.findings(None, limit), limit + 1))
    for row in list(search.rows)[:_ROWS_FOLLOWED]:
        found += islice(search.findings(row, limit), limit + 1)
    found.sort(key=lambda one: one.at, reverse=True)
    return Findings(found=tuple(found[:limit]), truncated=len(found) > limit or len(search.rows) > _ROWS_FOLLOWED)


def finding_of(entry: Entry, run: str | None) -> Finding:
    if entry.kind == GUARD:
        place: dict[str, Any] = {"job": entry.job, "run": run, "org": entry.org, "step": entry.step, "row": entry.row}
        return Finding(
            at=entry.at, **place, kind="payment", status="unfinished", what=str(entry.request), key=entry.key
        )
    kind, is_declined = kind_of(entry), not (entry.made or entry.unsettled) and entry.status == 402
    return Finding(
        at=entry.at,
        job=entry.job,
        run=run,
        org=entry.org,
        step=entry.step,
        row=entry.row,
        kind=entry.kind,
        status="declined" if is_declined else fate(entry),
        what=kind.describe(entry),
        id=kind.service_id(entry),
        key=entry.key,
        error=entry.error,
    )


class LedTo(NamedTuple):
    """A row that wrote to the address, or made the thing with the id, that is looked for."""

    job: str
    org: str | None
    uid: str
    # A number may be a mere place in a list, where another firing has another person. So it holds for one firing.
    firing: str | None

    @classmethod
    def by(cls, reference: Reference, uid: str) -> LedTo:
        return cls(reference.job, reference.org, uid, _firing_of(reference) if uid.isdecimal() else None)

    def has(self, reference: Reference) -> bool:
        return (reference.job, reference.org) == (self.job, self.org) and self.firing in (None, _firing_of(reference))


def _firing_of(reference: Reference) -> str:
    return (reference.run or "").partition("#")[0]


class Search:
    """The references of a term, and then those of the rows that it led to. Each target is given once."""

    def __init__(self, runtime: Runtime, term: str, job: str | None, org: str | None) -> None:
        self.term = term
        self.address: str | None = None
        with suppress(InvalidEmail):
            self.address = address(term, "to").mailbox.lower() if "@" in term else None
        self.rows: dict[LedTo, None] = {}
        # Whether it passed over something of a run for all, which may be this organisation's or another's.
        self.passed_runs_for_all = False
        self._runtime, self._job, self._org = runtime, job, org
        self._seen: set[tuple[object, ...]] = set()
        self.run = cache(runtime.stores.runs.read)
        self._retries = cache(lambda job, prefix: runtime.stores.runs.starting_with(job, prefix))

    def references(self, row: LedTo | None, most: int | None = None) -> Iterator[tuple[str, Reference]]:
        """Those of a row or, with None, of the term. Each comes with the spelling that it is stored under."""
        # An address with letters beyond ASCII was sent to in its ASCII spelling.
        other = [self.address] if self.address and self.address != self.term.lower() else []
        for spelling in [row.uid] if row else [self.term, *other]:
            for one in islice(self._runtime.stores.references.under(spelling, self._runtime.clock()), most):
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
        # The firings and steps in which a newer failure of this row has been met, and that failure's invocation.
        newer: dict[tuple[object, ...], Finding] = {}
        for _, reference in self.references(row, _READ_PAST * limit):
            if reference.kind == FAILURE:
                yield from self._failures(reference, row.uid if row else self.term, newer)
            elif reference.kind != MARK and (entry := self.entry(reference)):
                yield finding_of(entry, reference.run and reference.run.partition("#lane-")[0])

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
            # A retry that leaves a row out lists its failure again, which is no new one.
            if place not in newer or newer[place].at != found.at:
                yield found
            newer[place] = found

    def _what_became_of(self, run: Run, row: FailedRow) -> str:
        """For a row's newest failure in its firing. A later retry would have listed it if it still failed."""
        own = run.run.partition("#lane-")[0]
        later = [one for one in self._retries(run.job, retry_prefix(run)) if one.run > own and one.status in FINISHED]
        if later:
            return "done or passed over on retry" if any(one.passed_over for one in later) else "done on retry"
        return "dismissed" if row.dismissed else "failed"
