"""`find`: one customer's story, with totals, any reason to doubt that it is one person's, and what it cannot see."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

from eachturn._model.children import retry_prefix
from eachturn._model.entries import FAILURE, MARK, Entry, Reference, StoredFailure
from eachturn._model.journal import STRIPE
from eachturn._model.money import money_text
from eachturn._model.run import FINISHED, Run
from eachturn._model.views import Finding, Findings, MoneyTotal
from eachturn._parallel import Readers, in_parallel
from eachturn._queries import wording
from eachturn._queries.effects import finding_of
from eachturn._queries.search import LedTo, Search, is_for_whole_batch
from eachturn._store.runtime import Runtime

# Some references are to other organisations or people. For each result wanted, up to this many are read.
_READ_PAST = 20
_NAMED = 5
_CANNOT_SEE = (
    "anything older than about 97 days",
    "what happened in Stripe without a job, such as a renewal, a refund by hand, or the end of a pending payment",
    "changes to the app's own tables",
    "rows that never gave this address or id to SES or Stripe, unless their table names its column for Find",
    "a batch's payment whose Stripe customer is in none or several of its rows, unless you search for that customer",
    "older payments, made before eachturn recorded their Stripe customer: search for their row or their id",
)
_FIGURES = {
    "charged": "charged {}",
    "refunded": "refunded {}",
    "paid_out": "paid out {}",
    "pending": "{} pending",
    "refunds_pending": "{} of refunds pending",
    "unknown": "{} unconfirmed",
}
_FAILURES = {
    "failed": "The job could not finish this row",
    "failed again": "The job could not finish this row, and tried again",
    "dismissed": "The job could not finish this row, and it was dismissed",
    "done on retry": "The row failed at first, and has since been done",
    "done or passed over on retry": "The row failed at first, and has since been done or passed over",
}


class _Found(NamedTuple):
    finding: Finding
    # None for a failed row.
    entry: Entry | None = None


def find(runtime: Runtime, *, term: str, job: str | None, org: str | None, limit: int) -> Findings:
    search = Search(runtime, term, job, org)
    reader = _StoryReader(runtime, search, limit)
    found = reader.under([None])
    found += reader.under(list(search.rows)[:limit])
    found += reader.under([one for one in search.batches if one not in search.rows][:limit])
    found += reader.under([one for one in search.payments if one != term][:limit])
    found.sort(key=lambda one: (one.finding.at, one.entry.attempt if one.entry else 0), reverse=True)
    most_leads = max(len(search.rows), len(search.batches), len(search.payments))
    is_cut = len(found) > limit or most_leads > limit or search.was_cut_short
    shown = tuple(one.finding for one in found[:limit])
    totals = _totals(found[:limit])
    warnings = list(_warnings(search, shown))
    if any(entry and is_for_whole_batch(entry) and len(entry.items) != 1 for _, entry in found[:limit]):
        warnings.append("Some of this was done for a whole batch of rows at once, so it concerns other people too.")
    if reader.jobs_left_out:
        warnings.append(
            f"Payments that {_some(reader.jobs_left_out)} made for a batch of rows are left out. To see whether one "
            "was theirs, search for their Stripe customer."
        )
    warnings += ["The totals cover only what is listed, and there is more."] if is_cut and totals else []
    unseen = ("what a run for all organisations did",) if org else ()
    return Findings(
        found=shown, truncated=is_cut, totals=totals, warnings=tuple(warnings), cannot_see=_CANNOT_SEE + unseen
    )


class _StoryReader:
    def __init__(self, runtime: Runtime, search: Search, limit: int) -> None:
        self._runtime, self._search, self._limit = runtime, search, limit
        self._seen: set[tuple[object, ...]] = set()
        # The jobs whose payments for a batch were left out, since they may be for another of its rows.
        self.jobs_left_out: set[str] = set()
        self._retries = cache(runtime.stores.runs.starting_with)
        self._failed_rows = cache(self._read_failed_rows)

    def under(self, leads: Sequence[LedTo | str | None]) -> list[_Found]:
        """The newest of what each lead has. Their references are read at the same time."""

        def listed(lead: LedTo | str | None) -> list[Reference]:
            return [one for _, one in self._search.references(lead, _READ_PAST * self._limit)]

        lists, most = in_parallel(listed, leads), self._limit + 1
        newest = [(lead, one) for lead, its in zip(leads, lists, strict=True) for one in its[:most]]
        with Readers() as readers:
            # These only fill the cache. One that fails is made again when its rows are needed.
            for lead, one in newest:
                if one.kind == FAILURE:
                    readers.start(self._failed_rows, one.job, str(one.run), int(one.key), lead)
            self._search.read_ahead(one for _, one in newest if one.kind not in (FAILURE, MARK))
        return [one for lead, its in zip(leads, lists, strict=True) for one in islice(self._found(lead, its), most)]

    def _found(self, lead: LedTo | str | None, references: list[Reference]) -> Iterator[_Found]:
        # For each row, firing and step, the last failure that was read. References come newest first.
        newer: dict[tuple[object, ...], Finding] = {}
        for reference in references:
            if reference.kind == FAILURE:
                yield from map(_Found, self._failures(reference, lead, newer))
            elif reference.kind != MARK and (entry := self._search.entry(reference, lead)):
                yield from self._effect(reference, entry, lead)

    def _effect(self, reference: Reference, entry: Entry, lead: LedTo | str | None) -> Iterator[_Found]:
        search = self._search
        # Nothing is left to tell of an email or a payment that was erased.
        if reference.target in self._seen or (entry.forgotten and (entry.recipients or entry.kind == STRIPE)):
            return
        finding = finding_of(self._runtime, entry, reference.run and reference.run.partition("#lane-")[0])
        # Being in a batch does not make the customers of all its payments theirs.
        is_shared = search.batches.get(LedTo.by(reference, entry.uid or "")) and not isinstance(lead, str)
        if is_shared and finding.customer and not search.is_named_by(entry):
            if not search.term.startswith("cus_"):
                self.jobs_left_out.add(entry.job)
        elif not search.is_anothers(entry):
            self._seen.add(reference.target)
            yield _Found(finding, entry)

    def _failures(
        self, reference: Reference, lead: LedTo | str | None, newer: dict[tuple[object, ...], Finding]
    ) -> Iterator[Finding]:
        search = self._search
        for run, row, fate in self._failed_rows(reference.job, str(reference.run), int(reference.key), lead):
            failure = row.failure
            if lead is None and not search.is_term(failure.uid):
                # A column names them. The row's own references have this failure too, in order with its others.
                search.rows[LedTo.by(reference, failure.uid)] = None
                continue
            if (name := (*reference.target, failure.step, row.row)) in self._seen:
                continue
            self._seen.add(name)
            place = run.job, run.origin, failure.step
            status = "failed again" if place in newer else fate
            found = Finding(
                at=row.at or reference.at,
                job=run.job,
                run=run.run.partition("#lane-")[0],
                org=run.org,
                step=failure.step,
                row=failure.uid,
                kind=FAILURE,
                status=status,
                headline=_FAILURES[status],
                what=f"{failure.code}: {failure.message}",
                code=failure.code,
                error=failure.message,
                outcome=failure.decline_code,
            )
            # A retry that skips a row copies its failure with the same time. Do not list that twice.
            if place not in newer or newer[place].at != found.at:
                yield found
            newer[place] = found

    def _read_failed_rows(
        self, job: str, key: str, number: int, lead: LedTo | str | None
    ) -> list[tuple[Run, StoredFailure, str]]:
        """The lead's rows in one batch of a run's failures, each with the run and what became of it."""
        run = self._search.run(job, key)
        # A batch counts only once a checkpoint has counted it.
        if run is None or number >= run.failure_batches:
            return []
        batch = self._runtime.stores.log.failures(run.run_uid, number)
        rows = (row for row in (batch.rows if batch else ()) if self._search.is_failure_of(lead, row))
        return [(run, row, self._what_became_of(run, row)) for row in rows]

    def _what_became_of(self, run: Run, row: StoredFailure) -> str:
        """The status of a row's newest failure. If a later retry has finished and does not list it, it is mended."""
        own = run.run.partition("#lane-")[0]
        later = [one for one in self._retries(run.job, retry_prefix(run)) if one.run > own and one.status in FINISHED]
        if later:
            return "done or passed over on retry" if any(one.passed_over for one in later) else "done on retry"
        return "dismissed" if row.dismissed else "failed"


def _totals(found: Sequence[_Found]) -> tuple[MoneyTotal, ...]:
    """Adds up each currency. Several calls can concern one payment, so only the newest word on each counts."""
    writes = [(finding, entry) for finding, entry in found if entry and entry.kind == STRIPE]
    has_several = len({finding.customer for finding, _ in writes} - {None}) > 1
    sums: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    counted: set[str] = set()
    for finding, entry in writes:
        figure, amount = wording.told(entry).figure, wording.amount(entry)
        if figure is None or finding.id in counted:
            continue
        counted.update(filter(None, [finding.id]))
        if amount and amount[1]:
            sums[(has_several and finding.customer) or "", amount[1]][figure] += amount[0]
    return tuple(_total(customer, currency, sums[customer, currency]) for customer, currency in sorted(sums))


def _total(customer: str, currency: str, sums: Counter[str]) -> MoneyTotal:
    figures: dict[str, Any] = {name: sums[name] for name in _FIGURES if sums[name]}
    text = ", ".join(_FIGURES[name].format(money_text(amount, currency)) for name, amount in figures.items())
    text = text or f"nothing charged in {currency}"
    return MoneyTotal(currency=currency.lower(), customer=customer or None, text=text[0].upper() + text[1:], **figures)


def _warnings(search: Search, found: Sequence[Finding]) -> Iterator[str]:
    """Says so wherever the story may hold another person's emails or payments."""
    customers = {one.customer for one in found if one.customer}
    addresses = {to.lower() for one in found for to in one.details.get("recipients", ())[:1]}
    their_batches = {one.uid for one in search.batches}
    rows = {(one.job, one.org, one.row) for one in found if one.row and one.row not in their_batches}
    if len(customers) > 1:
        yield f"This may be more than one person. It has {len(customers)} Stripe customers: {_some(customers)}."
    if len(addresses) > 1 and not search.address:
        yield f"This may be more than one person. It has emails to {len(addresses)} addresses: {_some(addresses)}."
    # One Stripe customer, or one address, in every row shows that rows with the same uid are one person's.
    named = {(one.job, one.org, one.row) for one in found if one.customer}
    has_one_uid = len({(org, row) for _, org, row in rows}) == 1
    if len(rows) > 1 and not (rows <= named or (has_one_uid and search.address)):
        listed = {f"{row} in {job}" + (f" for {org}" if org else "") for job, org, row in rows}
        yield f"This combines {len(rows):,} rows, which may not all be the same person's: {_some(listed)}."
    if shared := {f"{row.uid} in {row.job}" for row in search.shared_rows}:
        yield (
            f"Emails or payments for other people were left out of {_some(shared)}. What is listed from there without "
            "an address or a Stripe customer may be theirs."
        )
    if search.found_overwritten:
        yield f"{search.term} belongs to an earlier attempt, whose record was not kept. What is listed came after it."


def _some(names: Collection[str]) -> str:
    more = f" and {len(names) - _NAMED:,} more" if len(names) > _NAMED else ""
    return ", ".join(sorted(names)[:_NAMED]) + more
