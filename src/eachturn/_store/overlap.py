"""Which of a job's runs may be under way together.

A lock names a run, and is free once that run has ended or stopped, so nothing has to unlock it. Each scope, which by
default is an organisation, has a lock of its own. A run for all takes the job's lock, and excludes every scope.

No item is shared by the scopes, so thousands can start at once. Instead a run first stores its own lock and then, just
before its turn, reads the other side's. Of two runs that race, at least one sees the other, and waits.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta

from msgspec.structs import replace

from eachturn._model import transitions
from eachturn._model.entries import NOBODY, Lock, new_id
from eachturn._model.run import ACTIVE, Run, Status, Trigger
from eachturn._store import nudges, starts
from eachturn._store.models import Put
from eachturn._store.runtime import Runtime
from eachturn.errors import refusal

# Seconds for which a run that has ended starts those that waited for it. The sweep starts the rest.
_LONGEST_HANDOVER = 15
# A run whose next turn is further off than this is idle.
_SOON = timedelta(minutes=5)


class Overlap:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.stores.runs
        self._locks = runtime.stores.locks

    def admit(self, run: Run, *others: Put, has_key: bool = False) -> Run | None:
        """Creates the run as its policy allows, together with the other writes. None means that it lost a race."""
        lock, holder = self._look(run)
        if lock is None or holder is None:
            blocker = self._across(run, lock)
            if not (blocker and _is_rival(run, blocker, has_key=has_key) and run.policy.overlap == "skip"):
                return self._take_lock(run, None, lock, blocker, *others)
            holder = blocker
        elif not _is_rival(run, holder, has_key=has_key):
            return self._join_line(run, None, lock, holder, *others)
        elif (run.policy.overlap == "queue" or holder.trigger is Trigger.BACKFILL) and not self._waiter(lock):
            waiting = transitions.waiting(replace(run, behind=holder.run), self._runtime.now())
            return self._save(waiting, None, self._changed(lock, waiter=run.run), *others)
        skipped = transitions.at_rest(replace(run, behind=holder.run), Status.SKIPPED, self._runtime.now())
        return self._save(skipped, None, *others)

    def through_gate(self, run: Run) -> Run | None:
        """Returns a gated run once it holds its lock and may take its turn. If it may not, it is made to wait."""
        seq = run.seq
        seen: Run | None = run
        while seen and seen.seq == seq and seen.gated:
            run = replace(seen, policy=run.policy, lock_name=run.lock_name)
            lock, holder = self._look(run)
            if lock and holder:
                saved = self._join_line(run, seen, lock, holder)
            elif blocker := self._across(run, lock):
                saved = self._take_lock(run, seen, lock, blocker)
            elif lock and lock.holder == run.run and run == seen:
                return seen
            else:
                # The other side is read again once the lock is stored.
                saved = self._hold(_begun(run, self._runtime), seen, lock)
                if saved and run.policy.overlap == "allow":
                    return saved
            seen = saved or self._store.read(run.job, run.run)
        return None

    def start_if_free(self, waiter: Run) -> Run | None:
        """Moves a waiting run on as far as it can go. Returns it if it has started, or now waits for another run."""
        lock, holder = self._look(waiter)
        if lock and holder:
            if holder.run == waiter.behind:
                return None
            if lock.waiter == waiter.run:
                return self._save(replace(waiter, behind=holder.run), waiter)
            return self._join_line(waiter, waiter, lock, holder)
        blocker = self._across(waiter, lock)
        if blocker and lock and (lock.holder, blocker.run) == (waiter.run, waiter.behind):
            return None
        return self._take_lock(waiter, waiter, lock, blocker)

    def take(self, job: str, key: str, transition: Callable[[Run | None], Run]) -> Run:
        """Brings a run to life together with its lock, or refuses while another run is in its way."""
        while True:
            seen = self._store.read(job, key)
            lock = self._own_lock(seen or transition(None))
            run = transition(seen)
            if seen and seen.patient and seen.gated:
                saved = self._save(run, seen)
            else:
                # An unfinished run has kept the other side out all along.
                is_under_way = seen is not None and seen.status in ACTIVE and not seen.behind
                blocker = self._holder(lock, run) or (None if is_under_way else self._across(run, lock, yields=False))
                if blocker:
                    reason = f"Run {blocker.run} of {job!r} is {blocker.status}, and the job's runs may not overlap."
                    remedy = "Wait for it to end, or cancel it."
                    raise refusal("WOULD_OVERLAP", f"{reason} {remedy}", choices=[blocker.run])
                run = replace(run, gated=run.gated or (not is_under_way and _has_two_sides(run, lock)))
                saved = self._hold(run, seen, lock)
            if saved:
                return saved

    def hand_over(self, ended: Run) -> None:
        """Starts the runs that waited for one that has ended. This only saves time: the sweep would start them too."""
        job, scope = ended.job, ended.lock_name
        lock = self._locks.read(job, scope)
        if lock is None or (scope is None and not (lock.has_queue or lock.split_at)):
            return
        if scope is not None:
            if lock.holder == ended.run and not self._holder_of(lock):
                self._locks.save_if_unchanged(replace(lock, free=True), lock)
            for_all = self._holder_of(self._locks.read(job))
            if for_all and for_all.status is Status.WAITING and for_all.behind == ended.run:
                self._start(for_all)
        if scope is None or lock.has_queue:
            self._move_line(job, scope)

    def _move_line(self, job: str, scope: str | None) -> None:
        until = self._runtime.clock() + _LONGEST_HANDOVER
        for key in self._locks.line(job, scope):
            run = self._store.read(job, key)
            if run and run.status is Status.WAITING and run.behind:
                run = self._start(run)
                if run is None or run.behind:
                    return
            self._locks.leave_line(job, scope, key, self._runtime.now())
            if self._runtime.clock() >= until:
                return

    def is_first_to_wait(self, run: Run) -> bool:
        """Whether this is the one that speaks for all the runs that wait with it."""
        if not run.patient or (blocker := self._store.read(run.job, str(run.behind))) is None:
            return True
        runs = (self._store.read(run.job, key) for key in self._locks.line(run.job, blocker.lock_name))
        first = next((one for one in runs if one and one.status is Status.WAITING and one.behind), run)
        return first.run == run.run or (run.lock_name is None and blocker.lock_name is not None)

    def register(self, run: Run) -> None:
        """Makes sure that the job is listed, for a run that takes its lock only later."""
        if self._locks.read(run.job) is None:
            self._locks.save_if_unchanged(Lock(job=run.job, claim=new_id(), holder=NOBODY), None)

    def _start(self, waiter: Run) -> Run | None:
        if moved := self.start_if_free(waiter):
            nudges.send_or_leave(self._runtime, moved)
        return moved

    def _look(self, run: Run) -> tuple[Lock | None, Run | None]:
        """The run's lock, and the other run that holds it. The lock's own waiter is never overtaken."""
        while True:
            lock = self._own_lock(run)
            holder = self._holder(lock, run)
            if holder or run.policy.overlap == "allow" or lock is None or run.run in (lock.holder, lock.waiter):
                return lock, holder
            if (waiter := self._waiter(lock)) is None:
                return lock, None
            self._start(waiter)

    def _own_lock(self, run: Run) -> Lock | None:
        lock = self._locks.read(run.job, run.lock_name)
        # Until the job's lock says that there are scopes, a run for all does not look for any.
        while run.lock_name is not None and not ((whole := self._locks.read(run.job)) and whole.split_at):
            marked = whole or Lock(job=run.job, claim="", holder=NOBODY)
            self._locks.save_if_unchanged(replace(marked, claim=new_id(), split_at=self._runtime.now()), whole)
        return lock

    def _holder(self, lock: Lock | None, asking: Run) -> Run | None:
        if lock is None or lock.holder == asking.run or asking.policy.overlap == "allow":
            return None
        return self._holder_of(lock)

    def _holder_of(self, lock: Lock | None) -> Run | None:
        if lock is None or lock.free or lock.holder == NOBODY:
            return None
        holder = self._store.read(lock.job, lock.holder)
        if holder is None or holder.status in ACTIVE:
            return holder
        # A lane notices its parent's cancel or stop only at its next checkpoint.
        return holder if any(lane.status is Status.RUNNING for lane in self._store.awaited_lanes(holder)) else None

    def _waiter(self, lock: Lock) -> Run | None:
        waiter = self._store.read(lock.job, lock.waiter) if lock.waiter else None
        return waiter if waiter and waiter.status is Status.WAITING and waiter.behind else None

    def _across(self, run: Run, lock: Lock | None, *, yields: bool = True) -> Run | None:
        """The run of the other side that this one must wait for: the run for all, or one of any scope."""
        if not _has_two_sides(run, lock):
            return None
        if run.lock_name is None:
            holders = map(self._holder_of, self._locks.maybe_held(run.job))
            return next((one for one in holders if one and not one.behind and one.run != run.run), None)
        for_all = self._holder(self._locks.read(run.job), run)
        if for_all is None or not for_all.behind:
            return for_all
        # A run for all that waits goes first, or it might never start. But one idle scope must not hold up the rest.
        awaited = self._store.read(run.job, for_all.behind)
        return for_all if yields and for_all.status is Status.WAITING and not self._is_idle(awaited) else None

    def _is_idle(self, run: Run | None) -> bool:
        if run is None or run.status is Status.RUNNING or run.status not in ACTIVE:
            return False
        return run.status in (Status.PAUSED, Status.HELD) or bool(
            run.due_at and run.due_at > self._runtime.now() + _SOON
        )

    def _take_lock(
        self, run: Run, seen: Run | None, lock: Lock | None, blocker: Run | None, *others: Put
    ) -> Run | None:
        """Gives the run its lock, and queues it or, if the other side is in its way, makes it wait for that."""
        now = self._runtime.now()
        if blocker is None:
            run = _begun(replace(run, behind=None, gated=run.gated or _has_two_sides(run, lock)), self._runtime)
            run = transitions.waiting(run, now) if run.awaits_lanes else transitions.ready(run, Status.QUEUED, now)
            return self._hold(run, seen, lock, *others)
        # A run for all needs no place in a line, since the job's lock names it.
        place = [] if run.lock_name is None else [self._locks.put_in_line(run, None)]
        return self._hold(transitions.in_wait_queue(run, blocker, now), seen, lock, *place, *others)

    def _join_line(self, run: Run, seen: Run | None, lock: Lock, holder: Run, *others: Put) -> Run | None:
        marked = [] if lock.has_queue else [self._changed(lock, has_queue=True)]
        waiting = transitions.in_wait_queue(run, holder, self._runtime.now())
        return self._save(waiting, seen, self._locks.put_in_line(run, run.lock_name), *marked, *others)

    def _hold(self, run: Run, seen: Run | None, lock: Lock | None, *others: Put) -> Run | None:
        # A stopped run comes back only through here, with a new claim, so an unchanged lock is still a free one.
        taken = lock or Lock(job=run.job, name=run.lock_name, claim="", holder=NOBODY)
        taken = replace(taken, claim=new_id(), holder=run.run, free=False)
        if taken.waiter == run.run:
            taken = replace(taken, waiter=None)
        if run.behind is None and (seen is None or seen.behind or seen.began_at != run.began_at):
            latest = (*(key for key in taken.latest if key.partition("#")[0] != run.first_run), run.run)[-2:]
            taken = replace(taken, latest=latest, began_at=self._runtime.now())
        return self._save(run, seen, self._locks.put_if_unchanged(taken, lock), *others)

    def _changed(self, lock: Lock, **changes: object) -> Put:
        return self._locks.put_if_unchanged(replace(lock, claim=new_id(), **changes), lock)

    def _save(self, run: Run, seen: Run | None, *others: Put) -> Run | None:
        if seen is None and run.parent is None:
            return starts.create(self._runtime, run, *others)
        return self._store.save_if_unchanged(run, seen, *others)


def _has_two_sides(run: Run, own_lock: Lock | None) -> bool:
    """Whether the run must look beyond its own lock: at the job's, or at those of its scopes."""
    return run.policy.overlap != "allow" and (run.lock_name is not None or bool(own_lock and own_lock.split_at))


def _is_rival(run: Run, holder: Run, *, has_key: bool) -> bool:
    """Whether `overlap` decides between the two. Otherwise the new one waits, since it has other rows to handle.

    A key starts only one run, so skipping that for a run with other parameters would lose its work for good.
    """
    if holder.is_for_some_rows and not run.is_for_some_rows:
        # One customer's run must not cost everyone else their firing.
        return False
    return run.org == holder.org and not (has_key and run.inputs != holder.inputs)


def _begun(run: Run, runtime: Runtime) -> Run:
    return run if run.began_at and (run.parent or run.resumes) else replace(run, began_at=runtime.now())
