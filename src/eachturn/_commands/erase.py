"""`forget`: erasing what eachturn's tables hold about one person. The hashes that prevent duplicates stay."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain

from msgspec.structs import replace

from eachturn import events
from eachturn._commands.erase_markers import StoredResults
from eachturn._commands.erase_values import CollectedValues
from eachturn._commands.leftovers import Leftovers
from eachturn._commands.retry import recount
from eachturn._effects.registry import kind_of
from eachturn._engine.deadlines import Time
from eachturn._engine.guards import calls_under
from eachturn._engine.members import is_batch_key
from eachturn._maintenance.follow_up import clean_up_journal
from eachturn._model.children import retry_prefix
from eachturn._model.collected import Chunk, uid_in
from eachturn._model.encoding.codec import attributes, digest, from_json, to_json, when
from eachturn._model.entries import FAILURE, GUARD, MARK, RELEASE, Entry, Reference, State, StoredFailure
from eachturn._model.exports import FORGOTTEN
from eachturn._model.journal import Journal, StoredTape
from eachturn._model.run import ACTIVE, Error, Failure, JournalState, Run, Status, first_run_key
from eachturn._model.tally import Tally
from eachturn._queries.search import LedTo, Search, is_for_whole_batch, payment_id
from eachturn._queries.unsettled import lifted
from eachturn._store import failures, legacy, mentions
from eachturn._store.runtime import Runtime
from eachturn.errors import SetupError

_LISTED = 100


@dataclass(frozen=True, kw_only=True)
class Erasure:
    """What `forget` erased, or would in a dry run. `kept` says what it left and why. With `more`, send it again."""

    dry_run: bool
    effects: int
    failures: int
    runs: int
    # How many collected values.
    values: int = 0
    rows: tuple[str, ...]
    kept: tuple[str, ...]
    more: bool


def forget(runtime: Runtime, time: Time, event: events.Forget) -> Erasure:
    search = Search(runtime, event.term, event.job, event.org)
    return _Eraser(runtime, time, search, dry=event.dry).erase(event.job, event.org)


class _OutOfTime(Exception):
    pass


class _Eraser:
    def __init__(self, runtime: Runtime, time: Time, search: Search, *, dry: bool) -> None:
        self._runtime, self._time, self._search, self._dry = runtime, time, search, dry
        self._effects = self._failures = 0
        self._runs: set[tuple[str, str]] = set()
        self._kept: dict[str, None] = {}
        self._wrote_to_others = cache(self._writes_to_others)
        self._followed: dict[LedTo | str, bool] = {}
        self._scrubbed: set[tuple[str, str, str | None]] = set()
        self._rows: dict[str, None] = {}
        self._erased_for_all: set[tuple[object, ...]] = set()
        self._results = StoredResults(runtime, self._keep, self._check_time, dry=dry)
        self._values = CollectedValues(
            runtime, self._release_values, self._check_time, lambda: (run for run, _ in search.journals), dry=dry
        )

    def erase(self, job: str | None, org: str | None) -> Erasure:
        more = False
        try:
            for run, folded in self._search.journals:
                if org in (None, run.org) and self._is_in_journal(folded.journal):
                    self._has_come_to_rest(run.job, run.run)
            self._erase_under(None)
            self._erase_results(self._search.term, job, org)
            for run in legacy.runs_without_references(self._runtime, job, org) if job else ():
                self._scrub_listed(run, [self._search.term, *self._rows])
            self._scrub_plans(job, org)
            self._name_unknown_members()
            if self._search.passed_runs_for_all:
                self._keep("Runs for all organisations hold more. To erase that, leave the organisation out.")
        except _OutOfTime:
            more = True
        if not more:
            self._erase_values(job, org)
            self._name_the_rest(job, org)
        self._runtime.log.info("person.forgotten", effects=self._effects, failures=self._failures, dry=self._dry)
        return Erasure(
            dry_run=self._dry,
            effects=self._effects,
            failures=self._failures,
            runs=len(self._runs),
            values=len(self._values.erased),
            rows=tuple(self._rows)[:_LISTED],
            kept=tuple(self._kept)[:_LISTED],
            more=more,
        )

    def _name_unknown_members(self) -> None:
        """Says so if the term led to a batch, and to none of its members, under whose uids their values are stored."""
        for row in self._search.rows:
            if is_batch_key(row.uid) and row not in self._search.batches:
                self._keep(
                    f"Their item in a batch of {row.job} is not known. Forget the item by its uid too. That erases "
                    "its collected value, and what the batch made for all its items."
                )

    def _erase_values(self, job: str | None, org: str | None) -> None:
        """Erases the values of the row that the term names, and any value that holds the address."""
        search = self._search
        quotes = _quoting([search.term, search.address]) if search.address else None
        try:
            for one in [job] if job else self._values.jobs():
                self._values.erase(one, org, is_row=search.is_term, quotes=quotes)
        except _OutOfTime:
            self._keep("There were too many collected values to search in time. Send forget for one job at a time.")

    def _release_values(self, chunk: Chunk) -> bool:
        """Whether the chunk's firing no longer needs it. If so, erases the copies that its journal may hold."""
        if is_at_rest := self._has_come_to_rest(chunk.job, chunk.run):
            self._scrub_firing(chunk.job, chunk.run, None)
        return is_at_rest

    def _scrub_plans(self, job: str | None, org: str | None) -> None:
        """No reference leads to a plan, so each is read. They are few, since they expire."""
        store = self._runtime.stores.runs
        for key in store.plans():
            self._check_time()
            if job in (None, key[0]) and (plan := store.read(*key)) and org in (None, plan.org):
                self._scrub_plan(plan)

    def _scrub_plan(self, plan: Run) -> None:
        search, samples = self._search, plan.tally.emails if plan.tally else ()
        is_theirs = _quoting([search.address] if search.address else [])
        rows = [one.row for one in samples if one.row and any(map(is_theirs, one.to))]
        change = partial(_scrubbed, terms=[search.term, search.address or search.term, *self._rows, *rows])
        if change(plan) is plan:
            return
        if plan.status in ACTIVE:
            self._keep(f"The plan {plan.run} of {plan.job} is {plan.status}. Let it end, or cancel it.")
            return
        self._runs.add((plan.job, plan.run))
        if not self._dry:
            self._runtime.stores.runs.change(plan, change)

    def _name_the_rest(self, job: str | None, org: str | None) -> None:
        """Searches both tables for the term, and names each place that still has it."""
        if self._search.term.isdecimal():
            return
        quotes = _quoting([self._search.term, self._search.address or self._search.term])
        rest = Leftovers(self._runtime, quotes, self._scrubbed_at_rest, self._check_time, job, org)
        try:
            # After a dry run the log still holds all that would be erased, so a search would name that too.
            for why in chain(rest.in_runs(), () if self._dry else rest.in_log()):
                self._keep(why)
            if not self._dry:
                self._results.name_mentions(self._search.term, quotes, job, org)
        except _OutOfTime:
            self._keep("The tables were too large to search in time, so other rows' records may still name them.")

    def _scrubbed_at_rest(self, job: str, key: str) -> Run | None:
        """Takes an address out of a run that no reference led to. Returns the run as it then is, or would be.

        A uid is left, since in an unrelated run the same word may mean something else.
        """
        search, store = self._search, self._runtime.stores.runs
        if (run := store.read(job, key)) and run.is_plan:
            self._scrub_plan(run)
        elif run is None or not self._has_come_to_rest(job, key):
            return run
        elif search.address:
            self._scrub_listed(run, [search.term])
        return _scrubbed(run, [search.term, search.address or search.term]) if self._dry else store.read(job, key)

    def _check_time(self) -> None:
        if self._runtime.clock() >= self._time.until:
            raise _OutOfTime

    def _is_in_journal(self, journal: Journal) -> bool:
        """Whether the person has a row in flight, or one that failed or gave a value since the checkpoint."""
        search, rows = self._search, journal.rows.values()
        if any(search.is_term(row.uid) for row in rows):
            return True
        tapes = [one if journal.step else StoredTape() for one in (journal.failed, journal.values)]
        tapes += [row.tape for row in rows]
        try:
            failed, values, *histories = ("".join(self._runtime.stores.journals.texts(tape)) for tape in tapes)
        except SetupError:
            # A checkpoint has just deleted a part, so the run is still going.
            return True
        uids = (StoredFailure.of(from_json(line)).failure.uid for line in failed.splitlines())
        if any(search.is_term(uid_in(line)) for line in values.splitlines()):
            return True
        return any(map(search.is_term, uids)) or any(map(_quoting([search.term]), (failed, values, *histories)))

    def _erase_under(self, lead: LedTo | str | None) -> bool:
        """Erases what a row, a payment's id or, with None, the term leads to. Returns False if something was kept."""
        all_gone = True
        for term, reference in self._search.references(lead):
            self._check_time()
            erase = self._erase_failures if reference.kind == FAILURE else self._erase_entry
            is_gone = erase(reference, lead)
            # Expire the reference last, so that a repeat after a crash can still find the entry.
            if is_gone and not self._dry:
                self._runtime.stores.references.delete(reference, term)
            all_gone &= bool(is_gone is not False)
        return all_gone

    def _follow(self, lead: LedTo | str) -> bool:
        """Erases the rest of a row, or the later calls about a payment, once. Returns False if something was kept."""
        if lead not in self._followed:
            self._followed[lead] = True
            is_gone = self._erase_under(lead)
            if is_gone and isinstance(lead, LedTo):
                is_gone = self._erase_results_of(lead) and self._erase_values_of(lead)
            self._followed[lead] = is_gone
        return self._followed[lead]

    def _erase_entry(self, reference: Reference, lead: LedTo | str | None) -> bool | None:
        """True if erased and False if kept. None if the entry is not this person's, or was erased before."""
        search = self._search
        if (entry := search.entry(reference, lead)) is None:
            return None
        members = search.members(entry, lead)
        if entry.forgotten and not members:
            return None
        if not self._may_erase(reference, entry):
            return False
        if members:
            return self._erase_members(reference, entry, members)
        row = LedTo.by(reference, entry.uid or "")
        is_their_row = search.names_row(entry) or row in self._followed
        is_their_row = is_their_row or (row in search.rows and not self._wrote_to_others(row))
        if is_their_row and row in search.rows and not self._follow(row):
            return False
        if is_their_row and entry.item and not self._follow(LedTo.by(reference, entry.row or "")):
            return False
        if (payment := payment_id(entry)) and not self._follow(payment):
            return False
        is_to_them = search.is_to_them(entry) or not entry.recipients
        if is_their_row and is_for_whole_batch(entry):
            self._count_for_all(reference, entry)
        else:
            self._effects += 1
            self._rows |= dict.fromkeys([entry.uid] if is_their_row and entry.uid else [])
        if reference.run:
            self._scrub_firing(entry.job, reference.run, entry.uid if is_their_row else None)
        address = None if is_their_row or is_to_them else search.address
        is_saved = self._rewrite(reference, entry, partial(_without, address=address) if address else _erased)
        # The batch's other members still need the reference under its key.
        return None if is_saved and lead == row and is_for_whole_batch(entry) else is_saved

    def _erase_members(self, reference: Reference, entry: Entry, uids: list[str]) -> bool:
        """Takes these members out of the entry that lists them, and erases what their batch made for all."""
        search = self._search
        leads = [*(uid for uid in uids if not search.is_term(uid)), entry.row or ""]
        if not all(self._follow(LedTo.by(reference, uid)) for uid in leads):
            return False
        self._rows |= dict.fromkeys(uids)
        for uid in uids if reference.run else ():
            self._scrub_firing(entry.job, reference.run or "", uid)
        keeps_details = entry.forgotten or search.is_anothers(entry)
        if not keeps_details:
            if (payment := payment_id(entry)) and not self._follow(payment):
                return False
            self._count_for_all(reference, entry)
        return self._rewrite(reference, entry, lambda seen: _unlisted(seen if keeps_details else _erased(seen), uids))

    def _count_for_all(self, reference: Reference, entry: Entry) -> None:
        """Counts an effect of a whole batch once, and says that erasing it takes from the other members' stories."""
        self._effects += reference.target not in self._erased_for_all
        self._erased_for_all.add(reference.target)
        if entry.kind != MARK and len(entry.items) != 1:
            self._keep(
                f"A batch of {entry.job} made calls or emails that cannot be told apart by item. Their details are "
                "erased for all its items. The others keep only the time and outcome of each call."
            )

    def _rewrite(self, reference: Reference, entry: Entry, change: Callable[[Entry], Entry]) -> bool:
        seen: Entry | None = entry
        while seen and not self._dry:
            saved = self._runtime.stores.log.save_if_unchanged(change(seen), seen)
            seen = None if saved else self._search.attempt(reference)
            if seen and seen.unsettled and not seen.replaced:
                return self._keep(f"A call of {entry.job} began just now. Send forget again once its run has ended.")
        return True

    def _erase_values_of(self, row: LedTo) -> bool:
        return self._values.erase(row.job, row.org, is_row=lambda uid: uid == row.uid, firing=row.firing)

    def _erase_results_of(self, row: LedTo) -> bool:
        """A marker does not say which firing made it, so the results under a number are only named."""
        if not row.uid.isdecimal():
            return self._erase_results(row.uid, row.job, row.org)
        return self._results.name_row(row.uid, row.job, row.org)

    def _erase_results(self, uid: str, job: str | None, org: str | None) -> bool:
        """Erases a row's results in the app's databases. Returns False if some had to be kept."""

        def may_erase(held_by: str) -> bool:
            # A marker does not name its run, so any unfinished run of its job may still need it.
            runs = [run for run, _ in self._search.journals if run.job == held_by and org in (None, run.org)]
            return all(self._has_come_to_rest(run.job, run.run) for run in runs) and self._is_unguarded(held_by, uid)

        erased, all_gone = self._results.erase(uid, job, org, may_erase)
        self._effects += erased
        self._rows |= dict.fromkeys([uid] if erased else [])
        return all_gone

    def _writes_to_others(self, row: LedTo) -> bool:
        """Whether the row also emailed or charged other people. If so it may be someone else's row, and is kept."""
        search = self._search

        def is_for_another(entry: Entry | None) -> bool:
            if entry is None or entry.forgotten or entry.uid != row.uid:
                return False
            return not search.is_to_them(entry) if search.address and entry.recipients else search.is_anothers(entry)

        if any(is_for_another(search.attempt(one)) for _, one in search.references(row) if one.kind != FAILURE):
            if is_batch_key(row.uid):
                return True
            return not self._keep(
                f"The row {row.uid} of {row.job} also wrote to others. If it is theirs, forget it too."
            )
        return False

    def _may_erase(self, reference: Reference, entry: Entry) -> bool:
        is_at_rest = self._has_come_to_rest(reference.job, reference.run)
        if entry.unsettled and not entry.replaced and (is_at_rest or entry.state is not State.SENDING):
            return self._keep(f"A call of {entry.job} is in doubt. Settle it first, with --key {entry.key[:12]}.")
        return is_at_rest and self._is_unguarded(entry.job, entry.row)

    def _has_come_to_rest(self, job: str, key: str | None) -> bool:
        """Whether the firing is over. Until it is, a row may be replayed, and needs its stored answers."""
        for run in self._firing(job, key):
            if (run.status in ACTIVE or run.status is Status.STOPPED) and run.lapses_at > self._runtime.now():
                return self._keep(f"Run {run.run} of {run.job} is {run.status}. Let it end, or cancel it.")
            if run.status is Status.CANCELLED and any(
                one.in_hand or one.journal in (JournalState.KILLED, JournalState.DAMAGED)
                for one in failures.holders(self._runtime, run)
            ):
                until = when(run.journal_needed_until)
                return self._keep(
                    f"Run {run.run} of {run.job} was cancelled with rows in flight, which it keeps until {until}."
                )
        return True

    def _is_unguarded(self, job: str, uid: str | None) -> bool:
        """False for an unfinished row, which is kept. A guard none of whose calls happened is erased with its row."""
        log = self._runtime.stores.log
        for listed in (one for one in log.open_in_job(job, GUARD) if uid in (one.row, *one.items)) if uid else ():
            # The index can lag, so the guard is read again.
            guard = log.read(GUARD, listed.key)
            if guard is None or not guard.unsettled:
                continue
            if calls_under(log, guard) or not (self._dry or self._erase_guard(guard)):
                return self._keep(f"A row of {job} is unfinished. Finish or release it: see `eachturn unsettled`.")
        return True

    def _erase_guard(self, guard: Entry) -> bool:
        """Returns False if the guard's run could still make a call under it, or another run has just taken it."""
        if any(run.status in ACTIVE for run in self._firing(guard.job, guard.run)):
            return False
        return self._runtime.stores.log.save_if_unchanged(lifted(guard), guard)

    def _keep(self, why: str) -> bool:
        """Reports why something was not erased, and returns False."""
        self._kept[why] = None
        return False

    def _firing(self, job: str, key: str | None) -> list[Run]:
        """The first run and its retries, without lanes."""
        first = self._search.run(job, first_run_key(key)) if key else None
        retries = self._runtime.stores.runs.starting_with(job, retry_prefix(first)) if first and first.failed else []
        return [first, *retries] if first else []

    def _erase_failures(self, reference: Reference, lead: LedTo | str | None) -> bool:
        search = self._search
        if isinstance(lead, str) or (holder := search.run(reference.job, str(reference.run))) is None:
            return not isinstance(lead, str)
        batch = self._runtime.stores.log.failures(holder.run_uid, int(reference.key))
        listed = (row.failure.uid for row in (batch.rows if batch else ()) if search.is_failure_of(lead, row))
        # A row whose column names them may have done more under an earlier value, which goes too.
        others = dict.fromkeys(uid for uid in listed if lead is None and not search.is_term(uid))
        gone = [self._follow(LedTo.by(reference, uid)) for uid in others]
        return all(gone) and self._erase_failure(holder, reference, lead.uid if lead else search.term)

    def _erase_failure(self, holder: Run, reference: Reference, uid: str) -> bool:
        runtime = self._runtime
        if not (self._has_come_to_rest(reference.job, reference.run) and self._is_unguarded(holder.job, uid)):
            return False
        self._scrub_firing(holder.job, holder.run, uid)
        self._erase_in_batch(holder, int(reference.key), uid)
        if not self._dry and (run := runtime.stores.runs.read(holder.job, holder.run.partition("#lane-")[0])):
            recount(runtime, run)
        return True

    def _erase_in_batch(self, holder: Run, number: int, uid: str) -> None:
        runtime, log = self._runtime, self._runtime.stores.log

        def is_meant(row: StoredFailure) -> bool:
            return not row.forgotten and self._search.is_term(row.failure.uid, uid)

        batch = log.failures(holder.run_uid, number)
        meant = [row for row in batch.rows if is_meant(row)] if batch else []
        self._failures += len(meant)
        self._rows |= dict.fromkeys(row.failure.uid for row in meant)
        if batch and not self._dry:
            for part in (part for row in meant if row.journal for part in row.journal.tape.parts):
                log.write([runtime.stores.journals.part_removal(part)])
            failures.rewrite(runtime, holder, number, lambda row: _blank(row) if is_meant(row) else row)

    def _scrub_listed(self, run: Run, uids: list[str]) -> None:
        self._check_time()
        listed = (*run.failures, *(failure for step in run.steps for failure in step.failures))
        for uid in dict.fromkeys(uids):
            is_listed = any(self._search.is_term(failure.uid, uid) for failure in listed)
            if (is_listed or run.failed > len(listed)) and run.status not in ACTIVE | {Status.STOPPED}:
                found = self._failures
                for number in range(run.failure_batches if self._is_unguarded(run.job, uid) else 0):
                    self._erase_in_batch(run, number, uid)
                if self._failures > found and not self._dry:
                    recount(self._runtime, self._search.run(run.job, run.run.partition("#lane-")[0]) or run)
            self._scrub(run, uid)

    def _scrub_firing(self, job: str, key: str, uid: str | None) -> None:
        for run in self._firing(job, key):
            for one in failures.holders(self._runtime, run):
                self._scrub(one, uid)

    def _scrub(self, run: Run, uid: str | None) -> None:
        if (run.job, run.run, uid) in self._scrubbed:
            return
        self._scrubbed.add((run.job, run.run, uid))
        terms = [term for term in (uid, self._search.address, self._search.term) if term]
        self._scrub_messages(run, terms)
        if not (self._dry or run.is_going):
            # A kill just after the run's end leaves its commits, with copies of its entries, for the sweep.
            run = clean_up_journal(self._runtime, run)
            for put in self._runtime.stores.journals.failed_rows_erasure(run):
                self._runtime.stores.log.write([put])
        change: Callable[[Run], Run] = partial(_scrubbed, terms=terms)
        if change(run) is not run:
            self._runs.add((run.job, run.run))
            if not self._dry:
                self._runtime.stores.runs.change(run, change)

    def _scrub_messages(self, run: Run, terms: list[str]) -> None:
        """Blanks the messages of other rows' failures that mention this person."""
        quotes, log = _quoting(terms), self._runtime.stores.log

        def change(row: StoredFailure) -> StoredFailure:
            return replace(row, failure=replace(row.failure, message=FORGOTTEN)) if quotes(row.failure.message) else row

        batches = log.first_failures(run.run_uid, run.failure_batches) if run.failure_batches and not self._dry else ()
        for number in [n for n, batch in enumerate(batches) if any(quotes(row.failure.message) for row in batch.rows)]:
            failures.rewrite(self._runtime, run, number, change)


def _without(entry: Entry, address: str) -> Entry:
    """Removes this address from an email that was sent to someone else."""
    recipients = tuple(FORGOTTEN if one.lower() == address else one for one in entry.recipients)
    reports = tuple(one for one in entry.reports if address not in one.lower())
    return replace(entry, recipients=recipients, reports=reports, error=None)


def _unlisted(entry: Entry, uids: list[str]) -> Entry:
    """Removes these members from an entry that lists a batch's."""
    left = [number for number, uid in enumerate(entry.items) if uid not in uids]
    terms = tuple(entry.item_terms[number] for number in left) if entry.item_terms else ()
    return replace(entry, items=tuple(entry.items[number] for number in left), item_terms=terms)


def _erased(entry: Entry) -> Entry:
    if entry.kind == MARK:
        # Other rows may share a block whose key and result do not name this one.
        is_its_own = entry.names_row or _quoting([str(entry.row)])(entry.answer or "") or "@" in (entry.answer or "")
        is_erased = is_its_own and entry.answer != "null"
        return replace(entry, row=None, forgotten=is_erased, answer=None if is_erased else entry.answer)
    return replace(
        entry,
        forgotten=True,
        # A batch's key and its other members' uids name nobody who was forgotten.
        row=entry.row if is_for_whole_batch(entry) else None,
        item=None,
        recipients=(FORGOTTEN,) * bool(entry.recipients),
        subject=entry.subject and FORGOTTEN,
        request=entry.request and FORGOTTEN,
        message_id=None,
        reports=(),
        error=None,
        checks={},
        row_terms=(),
        own_terms=(),
        amount=None,
        answer=None if entry.kind == RELEASE else kind_of(entry).forgotten_answer(entry),
        settled=entry.settled and replace(entry.settled, row=None, why=None),
    )


def _blank(row: StoredFailure) -> StoredFailure:
    """Erases a failed row. Without its key and its acts it cannot be retried, so it is dismissed too."""
    failure = _blank_failure(row.failure)
    return StoredFailure(
        to_json({"forgotten": digest(row.row)[:24]}), failure, at=row.at, dismissed=True, forgotten=True
    )


def _scrubbed(run: Run, terms: Sequence[str]) -> Run:
    """Blanks the failures of the rows with these uids, and each text that names one of the terms.

    `data` and `result` are the job's own, and later runs may depend on them, so they are left.
    """
    named, quotes = re.compile("|".join(map(_pattern, terms))), _quoting(terms)

    def text(said: str) -> str:
        return FORGOTTEN if quotes(said) else said

    def is_row(uid: str | None) -> bool:
        return uid is not None and named.fullmatch(uid) is not None

    def failure(one: Failure) -> Failure:
        return _blank_failure(one) if is_row(one.uid) else replace(one, message=text(one.message))

    def error(one: Error | None) -> Error | None:
        return one and replace(one, message=text(one.message))

    def tally(found: Tally) -> Tally:
        emails = (one for one in found.emails if not (is_row(one.row) or quotes(mentions.text_of(attributes(one)))))
        largest = (replace(one, row=FORGOTTEN) if is_row(one.row) else one for one in found.largest)
        return replace(found, emails=tuple(emails), largest=tuple(largest))

    changed = replace(
        run,
        tally=run.tally and tally(run.tally),
        failures=tuple(map(failure, run.failures)),
        steps=tuple(
            replace(
                step,
                failures=tuple(map(failure, step.failures)),
                stuck_row=None if step.stuck_row and is_row(step.stuck_row.uid) else step.stuck_row,
            )
            for step in run.steps
        ),
        error=error(run.error),
        warnings=tuple(map(text, run.warnings)),
        differences=tuple(map(text, run.differences)),
        notices=tuple(
            replace(one, error=error(one.error), unsettled=tuple(map(text, one.unsettled))) for one in run.notices
        ),
        settlements=tuple(replace(one, row=FORGOTTEN, why=None) if is_row(one.row) else one for one in run.settlements),
        history=tuple(replace(one, note=one.note and text(one.note)) for one in run.history),
        only=replace(run.only, rows=tuple(FORGOTTEN if is_row(uid) else uid for uid in run.only.rows)),
    )
    return run if changed == run else changed


def _quoting(terms: Sequence[str]) -> Callable[[str], bool]:
    """Returns a test of whether a text mentions a term. Numeric uids are ignored: a 7 in a text may mean anything."""
    found = re.compile("|".join(_pattern(term) for term in terms if not term.isdecimal()) or "(?!)")
    return lambda text: found.search(text) is not None


def _pattern(term: str) -> str:
    """A regular expression for the term as a whole word. An address matches in any case, and a uid only in its own."""
    return rf"(?<![\w@.-])(?{'i' if '@' in term else ''}:{re.escape(term)})(?![\w@-]|\.\w)"


def _blank_failure(failure: Failure) -> Failure:
    return replace(failure, uid=FORGOTTEN, key=FORGOTTEN, message=FORGOTTEN)
