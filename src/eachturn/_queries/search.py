"""Follows references from a term to all that is stored about one customer. `find` and `forget` both go by it.

A term leads to the attempts and failed rows that name it. Each of those leads on to everything else that its row did,
and each payment to the later calls about it, such as a refund by another job. A member of a batch also leads to
what that batch made for all its members.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from itertools import chain, zip_longest
from typing import NamedTuple

from eachturn._effects.email.headers import address
from eachturn._effects.stripe.writes import is_for_another
from eachturn._engine.members import is_batch_key
from eachturn._model.commits import Folded, Logged
from eachturn._model.entries import ITEM_TERM_DIGITS, Entry, Reference, StoredFailure, term_digest
from eachturn._model.journal import STRIPE
from eachturn._model.run import Run, first_run_key
from eachturn._model.starts import tag
from eachturn._store.runtime import Runtime
from eachturn.errors import InvalidEmail, SetupError

_PAYMENT_IDS = ("pi_", "ch_", "py_", "in_")


class LedTo(NamedTuple):
    """A row that wrote to the address, or made the thing with the id, that is looked for."""

    job: str
    org: str | None
    uid: str
    # Set if the uid is a number. That may be an index in a list, which means another person in another firing.
    # So it is set for a batch too, whose key may be made from such numbers.
    firing: str | None

    @classmethod
    def by(cls, reference: Reference, uid: str) -> LedTo:
        firing = _firing_of(reference) if uid.isdecimal() or is_batch_key(uid) else None
        return cls(reference.job, reference.org, uid, firing)

    def has(self, reference: Reference) -> bool:
        return (reference.job, reference.org) == (self.job, self.org) and self.firing in (None, _firing_of(reference))


def _firing_of(reference: Reference) -> str:
    return first_run_key(reference.run or "")


class Search:
    """Reads the references stored under a term, and under the rows that those lead to. No entry is given twice."""

    def __init__(self, runtime: Runtime, term: str, job: str | None, org: str | None) -> None:
        self.term = term
        self.address: str | None = None
        with suppress(InvalidEmail):
            self.address = address(term, "to").mailbox.lower() if "@" in term else None
        # An address with letters beyond ASCII was sent to in its ASCII spelling.
        self._digests = list(dict.fromkeys(map(term_digest, (term, self.address or term))))
        # The rows and the payments that are still to be followed.
        self.rows: dict[LedTo, None] = {}
        self.payments: dict[str, None] = {}
        # The batches that one of those rows was in, each with whether it may have had other members.
        self.batches: dict[LedTo, bool] = {}
        # The rows that also wrote to, or charged, someone else.
        self.shared_rows: dict[LedTo, None] = {}
        # True if the term led to an entry that no longer names it. 0.2.0 kept only the last attempt under a key.
        self.found_overwritten = False
        self.was_cut_short = False
        # True if a search for one organisation skipped a match in a run for all, whose owner is not known.
        self.passed_runs_for_all = False
        self._runtime, self._job, self._org = runtime, job, org
        self._seen: set[tuple[object, ...]] = set()
        self._read_ahead: dict[tuple[str, str], Entry | None] = {}
        self.run = cache(runtime.stores.runs.read)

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
        carried = ((run, one.entry) for run, one in self._carried.values())
        forms = {term, term[:ITEM_TERM_DIGITS]}
        return [one.reference(run.run) for run, one in carried if not forms.isdisjoint(one.terms + one.member_terms)]

    def references(self, lead: LedTo | str | None, most: int | None = None) -> Iterator[tuple[str, Reference]]:
        """The references of a row, of a payment's id or, with None, of the term. Each comes with its term's digest."""
        row = lead if isinstance(lead, LedTo) else None
        may_be_member = lead is None or (row is not None and not is_batch_key(row.uid))
        for term in self._digests if lead is None else [term_digest(lead.uid if isinstance(lead, LedTo) else lead)]:
            stored = self._runtime.stores.references.under(term, self._runtime.clock(), packed=may_be_member)
            for count, one in enumerate(chain(self._carried_under(term), stored)):
                if count == most:
                    self.was_cut_short = True
                    break
                if row.has(one) if row else self._job in (None, one.job) and self._org in (None, one.org):
                    yield term, one
                elif not row and self._org and one.org is None and self._job in (None, one.job):
                    self.passed_runs_for_all = True

    def read_ahead(self, references: Iterable[Reference]) -> None:
        """Reads these references' entries together, for `attempt` to give. Do not use it before changing them."""
        names = ((one.kind, one.key) for one in references if one.target not in self._seen)
        self._read_ahead = self._runtime.stores.log.read_each(names)

    def attempt(self, reference: Reference) -> Entry | None:
        """The attempt that a reference leads to: the latest under its key, or the copy of one that was replaced."""
        log, name = self._runtime.stores.log, (reference.kind, reference.key)
        entry = self._read_ahead[name] if name in self._read_ahead else log.read(*name)
        if entry is None and (carried := self._carried.get(name)):
            entry = carried[1].entry
        if entry is None or entry.attempt != reference.attempt:
            return log.read_replaced(*name, reference.attempt)
        return entry

    def entry(self, reference: Reference, lead: LedTo | str | None) -> Entry | None:
        """The attempt, unless it has been given already, or is a row's email or payment for someone else.

        One that lists a batch's members is given for each lead, since each may name another member.
        """
        if reference.target in self._seen or (*reference.target, lead) in self._seen:
            return None
        entry = self.attempt(reference)
        # A payment leads only to the calls that named it.
        if entry and isinstance(lead, str) and term_digest(lead) not in entry.own_terms:
            return None
        self._seen.add((*reference.target, lead) if entry and entry.items else reference.target)
        if entry is None or self._org not in (None, entry.org):
            return None
        if members := self.members(entry, lead):
            self.rows |= dict.fromkeys(LedTo.by(reference, uid) for uid in members if not self.is_term(uid))
            self.batches[LedTo.by(reference, entry.row or "")] = len(entry.items) > 1 or entry.forgotten
            return entry
        # What `forget` has left of a call for a whole batch still belongs in the other members' stories.
        if reference.pack or (entry.forgotten and not (is_for_whole_batch(entry) and isinstance(lead, LedTo))):
            return None
        if self.is_anothers(entry):
            self.shared_rows |= dict.fromkeys([lead] if isinstance(lead, LedTo) else [])
            return None
        self.found_overwritten |= lead is None and not self.is_named_by(entry)
        # Someone who is only copied in has nothing else to do with the row. Nor has a row that only refunded them.
        is_copy = self.address in [one.lower() for one in entry.recipients[1:]] and not self.is_to_them(entry)
        if lead is None and entry.uid and not self.is_term(entry.uid) and (self.names_row(entry) or not is_copy):
            self.rows[LedTo.by(reference, entry.uid)] = None
        if entry.item and entry.row and (self.names_row(entry) or LedTo.by(reference, entry.item) in self.rows):
            self.batches.setdefault(LedTo.by(reference, entry.row), True)
        if payment := payment_id(entry):
            self.payments[payment] = None
        return entry

    def members(self, entry: Entry, lead: LedTo | str | None) -> list[str]:
        """The uids of those of the entry's `items` that the term, or the row which led to it, names."""
        led_by = lead.uid if isinstance(lead, LedTo) else None
        return [
            uid
            for uid, terms in zip_longest(entry.items, entry.item_terms, fillvalue="")
            if uid == led_by or self.is_term(uid) or any(term[:ITEM_TERM_DIGITS] in terms for term in self._digests)
        ]

    def is_anothers(self, entry: Entry) -> bool:
        """Whether it went to another address, or another Stripe customer, than the one that is looked for."""
        if self.names_row(entry):
            return False
        if self.address:
            return bool(entry.recipients) and self.address not in [one.lower() for one in entry.recipients]
        return self.term.startswith("cus_") and is_for_another(entry, self.term)

    def is_named_by(self, entry: Entry) -> bool:
        """Whether the entry itself has the term, and not only one of its `items`."""
        return any(term in self._digests for term in entry.terms)

    def is_to_them(self, entry: Entry) -> bool:
        return [one.lower() for one in entry.recipients[:1]] == [self.address]

    def names_row(self, record: Entry | StoredFailure) -> bool:
        """Whether the term is the row's uid, or in one of its `find_by` columns."""
        uid = record.uid if isinstance(record, Entry) else record.failure.uid
        return self.is_term(uid) or any(term in self._digests for term in record.row_terms)

    def is_failure_of(self, lead: LedTo | str | None, row: StoredFailure) -> bool:
        if row.forgotten or isinstance(lead, str):
            return False
        return self.is_term(row.failure.uid, lead.uid) if lead else self.names_row(row)

    def is_term(self, uid: str | None, term: str | None = None) -> bool:
        term = term or self.term
        return uid is not None and (uid.lower() == term.lower() if "@" in term else uid == term)


def is_for_whole_batch(entry: Entry) -> bool:
    """Whether a batch made it, and it is not known to be for only one of the members."""
    return is_batch_key(entry.uid or "")


def payment_id(entry: Entry) -> str | None:
    """The id by which a later call, such as a refund, would name this payment."""
    found = entry.service_id if entry.kind == STRIPE and entry.made else None
    return found if found and found.startswith(_PAYMENT_IDS) else None
