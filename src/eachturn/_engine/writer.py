"""One writer for all of a turn's threads. What they ask for at the same time goes into one numbered commit.

A commit is one conditional put of the next number, and a thread waits for one before each act. The first commit after a
checkpoint is *whole*: it holds all that is still needed, so the next checkpoint can pass the older commits, which are
then deleted. What does not fit in one item is stored first, in parts.

After a kill, the next turn, the sweep or a cancel takes the journal over. It reads the commits, puts an empty commit
called a *fence* at the next number, and checks its lease again. A turn that was only frozen then finds its number
taken, and can claim nothing more. The entries and guards that the old turn owed are stored before the run's status
changes.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Sequence

from msgspec import Struct, field
from msgspec.structs import replace

from eachturn._engine.outbox import Outbox
from eachturn._model.commits import Commit, CommitPage, Folded, Logged
from eachturn._model.entries import Entry, log_expiry, new_id
from eachturn._model.run import Commits, JournalState, Run
from eachturn._model.usage import Usage, total
from eachturn._store.models import Put
from eachturn._store.runtime import Runtime
from eachturn.errors import LeaseLost

# DynamoDB takes items of 400 KB, and transactions of 100 items and 4 MB.
_BODY_BYTES = 350_000
_MOST_PUTS = 10
# Seconds for which a commit that no thread waits for may wait for one that a thread does.
_SHORT_WAIT = 0.01


class CommitRequest(Struct, eq=False):
    claim: Entry | None = None
    # Conditional writes that must succeed together with the commit.
    puts: Sequence[Put] = ()
    # What the claim adds to the run's emails and money.
    spends: Usage = Usage()
    with_commit: bool = True
    done: bool = False
    unmet: Sequence[int] = ()
    error: BaseException | None = None
    is_awaited: bool = False
    wake: threading.Event = field(default_factory=threading.Event)


class Writer:
    """One commit is in flight at a time. Whichever thread finds nobody writing writes for all that are waiting."""

    def __init__(
        self, runtime: Runtime, run: Run, lock: threading.RLock, describe: Callable[[bool], Commit] | None
    ) -> None:
        """`describe` gives the next commit, whole or not. A try has none, and stores only what is asked beside it."""
        self.outbox = Outbox(runtime, lock, run.run if describe else None)
        # The next commit must hold the whole journal: it is the first, or the first since a checkpoint.
        self.needs_whole = True
        # The emails and money of the stored claims, less those that were refused. Each commit holds it.
        self.spent = run.spent
        self._runtime, self._run, self._lock, self._describe = runtime, run, lock, describe
        self._id, self._tries, self._expires = new_id(), 0, log_expiry(run.expires_at)
        self._oldest, self._base, self._next = run.commits.oldest, run.commits.base, run.commits.next
        self._fences = set(run.commits.fences)
        # The parts that each stored commit names, and those of deleted commits that are not deleted yet.
        self._parts: dict[int, set[str]] = {}
        self._waste = set(run.commits.parts)
        self._waiting: list[CommitRequest] = []
        self._first: deque[tuple[Put, bool]] = deque()
        # What was described for a transaction that one of its conditions refused.
        self._unsent: list[Commit] = []
        # A write ended in an error, so the next number may hold a commit of this turn.
        self._has_failed = False
        self._writing = self._is_behind = self._is_timed = self._is_closed = False

    @property
    def is_in_use(self) -> bool:
        return self._base < self._next

    @property
    def is_unsure(self) -> bool:
        """Whether a commit may be stored that `position` does not count. Storing another settles that."""
        return self._writing or self._has_failed

    def take_over(self, *, seq: int) -> Folded:
        """Reads the journal. After a kill, first takes the next number, so that the old turn can commit no more."""
        run, stores = self._run, self._runtime.stores
        if run.commits.base == 0:
            stores.journals.fence_format_1(run, self._expires)
        folded = stores.journals.read(run)
        if run.journal is not JournalState.OPEN:
            fence = CommitPage.of(self._id, seq, self._expires)
            while stores.log.write([stores.journals.put_if_absent(run.run_uid, folded.next, fence)]):
                stores.journals.read_on(run.run_uid, folded)
            folded.fences.append(folded.next)
            folded.next += 1
            # A turn that was itself frozen may have read commits that are gone, and fenced a number long since passed.
            now = stores.runs.read(run.job, run.run)
            if now is None or (now.seq, now.lease, now.commits.base) != (run.seq, run.lease, run.commits.base):
                raise LeaseLost
        self._base, self._next, self._parts = folded.base, folded.next, folded.parts
        self._fences.update(folded.fences)
        if folded.spent is not None:
            self.spent = folded.spent
        return folded

    def refund(self, usage: Usage) -> Usage:
        """Takes a claim that came to nothing off the total, which stays at 0 or more. Returns what was taken off."""
        with self._lock:
            refund = Usage.of({figure: min(n, self.spent[figure]) for figure, n in usage.figures.items()})
            self.spent -= refund
        return refund

    def write_first(self, put: Put, *, after_outcomes: bool = False) -> None:
        """Adds a write that is made before the next commit or flush. It is dropped if its condition fails.

        With `after_outcomes`, it waits until the log has every outcome so far.
        """
        self._first.append((put, after_outcomes))

    def submit(self, request: CommitRequest) -> CommitRequest:
        """Starts a commit in the background. `wait` gives its outcome."""
        with self._lock:
            self._waiting.append(request)
            is_idle = not self._writing
        if is_idle:
            self._runtime.call_later(0, self._write_if_idle)
        return request

    def commit(self, request: CommitRequest | None = None) -> Sequence[int]:
        """Stores a commit. Returns the places of the request's writes whose condition failed, and then stores none."""
        with self._lock:
            self._waiting.append(request := request or CommitRequest())
        return self.wait(request)

    def wait(self, request: CommitRequest) -> Sequence[int]:
        request.is_awaited = True
        while not request.done:
            request.wake.clear()
            if not (self._write_if_idle() or request.done):
                request.wake.wait()
        if request.error:
            raise request.error
        return request.unmet

    def commit_soon(self) -> None:
        """Has a commit stored in a moment, unless another comes first."""
        self._is_behind = True
        if not self._is_timed:
            self._is_timed = True
            self._runtime.call_later(_SHORT_WAIT, self._commit_if_behind)

    def _commit_if_behind(self) -> None:
        self._is_timed = False
        with self._lock:
            if not self._is_behind or self._is_closed:
                return
            if not self._waiting:
                self._waiting.append(CommitRequest())
        if not self._write_if_idle():
            self.commit_soon()

    def store_first(self) -> None:
        if self._first:
            self.commit(CommitRequest(with_commit=False))

    def flush(self) -> None:
        """Stores all that the log is owed so far."""
        self.store_first()
        self.outbox.flush()

    def close(self) -> None:
        self._is_closed = True

    def _write_if_idle(self) -> bool:
        """Writes for the waiting requests, and wakes them. Returns False if another thread is writing."""
        with self._lock:
            if self._writing:
                return False
            self._writing, batch = True, self._next_batch()
        try:
            if batch:
                self._write(batch)
        except BaseException as error:
            # The commit may have been stored all the same. A whole one then takes its place, less these claims.
            self.needs_whole, self._unsent = True, []
            self._has_failed |= any(request.with_commit for request in batch)
            for request in batch:
                request.done, request.error = True, error
        finally:
            with self._lock:
                self._writing = False
                self._waiting = [request for request in self._waiting if not request.done]
                following = [request for request in self._waiting if request.is_awaited][:1]
            for request in (*following, *batch):
                request.wake.set()
        return True

    def _next_batch(self) -> list[CommitRequest]:
        """The requests that fit in one transaction, which takes one write for each item."""
        batch: list[CommitRequest] = []
        items: set[str] = set()
        for request in self._waiting:
            keys = {put["Item"]["pk"]["S"] for put in request.puts}
            # An open block's mark can be large, so few of them go together.
            marks = sum(key.startswith("mark#") for key in items | keys) if keys else 0
            if not batch or not (keys & items or len(items | keys) > 99 or marks > _MOST_PUTS):
                batch.append(request)
                items |= keys
        return batch

    def _write(self, batch: list[CommitRequest]) -> None:
        """A failed condition ends only its own request. The others stay waiting, and are written again."""
        if self._has_failed and any(request.claim for request in batch):
            # If the failed commit was stored, a later turn has fenced the number after it, and may have deleted it.
            # A claim could then take its number, so a commit with no claim goes first.
            self._write([CommitRequest()])
        commits = self._described() if any(request.with_commit for request in batch) else []
        # These go first, so that no commit names a part, or drops a failed row, before the part or its guard is stored.
        while self._first:
            put, after_outcomes = self._first[0]
            if after_outcomes:
                self.outbox.flush()
            self._runtime.stores.log.write([put])
            self._first.popleft()
        puts = [put for request in batch for put in request.puts]
        claims = [request.claim for request in batch if request.claim]
        spends = total(request.spends for request in batch)
        if commits:
            last = replace(commits[-1], logged=(*commits[-1].logged, *map(Logged, claims)))
            last = replace(last, spent=(last.spent or Usage()) + spends)
            unmet = self._append([*commits[:-1], last], puts)
        else:
            unmet = self._runtime.stores.log.write(puts) if puts else []
        self._unsent, first = commits if unmet else [], 0
        with self._lock:
            if not unmet:
                self.spent += spends
            for claim in () if unmet else claims:
                self.outbox.claimed(claim, self._next - 1)
        for request in batch:
            request.unmet = [place - first for place in unmet if first <= place < first + len(request.puts)]
            request.done, first = bool(request.unmet) or not unmet, first + len(request.puts)

    def _described(self) -> list[Commit]:
        if self._describe is None:
            return []
        with self._lock:
            whole, self.needs_whole, self._is_behind = self.needs_whole, False, False
            commit = self._describe(whole)
            logged, below = self.outbox.for_commit(whole=commit.whole is not None, number=self._next)
            commit = replace(commit, logged=logged, stored_below=below, spent=self.spent)
        return [commit] if commit.whole else [*self._unsent, commit]

    def _append(self, commits: list[Commit], puts: list[Put]) -> list[int]:
        """Stores the commits as one item under the next number, in one transaction with `puts` if there are any."""
        stores, run, self._tries = self._runtime.stores, self._run, self._tries + 1
        body, parts = stores.journals.body(commits), []
        for at in range(_BODY_BYTES, len(body), _BODY_BYTES):
            parts.append(new_id())
            stores.log.write([stores.journals.put_part(parts[-1], body[at : at + _BODY_BYTES], self._expires)])
        page = CommitPage.of(f"{self._id}.{self._tries}", run.seq, self._expires, body[:_BODY_BYTES], tuple(parts))
        while unmet := stores.log.write([*puts, stores.journals.put_if_absent(run.run_uid, self._next, page)]):
            if len(puts) not in unmet:
                self._waste.update(parts)
                return unmet
            found = stores.journals.page(run.run_uid, self._next)
            if found and found.write_id == page.write_id:
                break
            if found and not found.body and found.seq <= run.seq:
                # An older turn woke up, and fenced this number before it saw that it had lost its lease.
                self._fences.add(self._next)
            elif found and not found.write_id.startswith(self._id):
                raise LeaseLost
            self._next += found is not None
        with self._lock:
            whole = next((commit.whole for commit in commits if commit.whole is not None), None)
            self._base = self._base if whole is None else self._next
            if parts or whole is not None:
                self._parts[self._next] = {*parts, *(whole.parts if whole else ())}
            self._next, self._has_failed = self._next + 1, False
        return []

    def position(self, *, is_needed: bool = True) -> Commits:
        """Where the journal stands, for a checkpoint. Without `is_needed`, all of its commits are passed."""
        with self._lock:
            base = self._base if is_needed else self._next
            kept = {part for number, parts in self._parts.items() if number >= base for part in parts}
            waste = self._waste.union(*self._parts.values()) - kept
            fences = tuple(sorted(number for number in self._fences if number >= self._oldest))
            return Commits(self._oldest, base, self._next, fences, tuple(sorted(waste)))

    def delete_waste(self, run: Run) -> None:
        """Queues the deletion of what a stored checkpoint has passed. The next checkpoint flushes it first."""
        commits = run.commits
        for put in self._runtime.stores.journals.waste(run, self._expires):
            self.outbox.add([put])
        with self._lock:
            self._oldest, self.needs_whole = commits.base, True
            self._waste.difference_update(commits.parts)
            self._parts = {number: parts for number, parts in self._parts.items() if number >= commits.base}


class DryWriter(Writer):
    """Stores nothing. The rows of a dry retry have a history, and finishing one would otherwise lift its guard."""

    def _write(self, batch: list[CommitRequest]) -> None:
        self._first.clear()
        for request in batch:
            request.done = True

    def delete_waste(self, run: Run) -> None:
        pass


class PlanWriter(Writer):
    """Stores a plan's commits and their parts. It drops every other write, such as a guard, which a run would heed."""

    def write_first(self, put: Put, *, after_outcomes: bool = False) -> None:
        if put["Item"]["pk"]["S"].startswith("part#"):
            super().write_first(put, after_outcomes=after_outcomes)
