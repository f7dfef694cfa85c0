"""Which of a job's runs may be under way together.

A lock holds a run's key, and is free once that run has ended or stopped, and its guards are stored, so nothing has
to unlock it. There are two kinds:

- A run with an organisation or an `overlap_key` takes a *named lock*, and runs beside those with other names.
- Any other run, a *run for all*, takes the job's own lock, and excludes every run with a named lock.

The named locks share no item, so thousands of runs can start at once. To exclude the other kind, a run first stores its
own lock and then, just before its turn, reads the other kind's. Of two runs that race, at least one sees the other, and
waits. A run that still has to make this check is *gated*.
"""

from __future__ import annotations

from collections.abc import Callable
from datetime import timedelta
from itertools import islice

from msgspec.structs import replace

from eachturn._model import transitions
from eachturn._model.entries import NOBODY, Lock, new_id
from eachturn._model.run import ACTIVE, Run, Status, Trigger, first_run_key
from eachturn._store import starts
from eachturn._store.models import Put
from eachturn._store.runtime import Runtime
from eachturn.errors import refusal

# How many seconds an ended run may spend on starting the runs that waited for it. The sweep starts the rest.
_LONGEST_HANDOVER = 15
# A run whose next turn is further off than this is idle.
_SOON = timedelta(minutes=5)
# How many of the job's latest runs are searched for the last one that was started in the same way.
_LOOK_BACK = 100


class Overlap:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._store = runtime.stores.runs
        self._locks = runtime.stores.locks

    def admit(self, run: Run, *others: Put, has_key: bool = False) -> Run | None:
        """Stores a new run as queued, waiting or skipped, with the other writes. Returns None if it lost a race."""
        lock, holder = self._lock_and_holder(run)
        if lock is None or holder is None:
            blocker = self._other_lock_holder(run, lock)
            if not (blocker and _policy_applies(run, blocker, has_key=has_key) and run.policy.overlap == "skip"):
                return self._take_lock(run, None, lock, blocker, *others)
            return self._skip(run, blocker, *others)
        if _policy_applies(run, holder, has_key=has_key):
            if run.policy.overlap != "queue" and holder.trigger is not Trigger.BACKFILL:
                return self._skip(run, holder, *others)
            if (waiter := self._waiter(lock)) is None:
                waiting = transitions.waiting(replace(run, behind=holder.run), self._runtime.now())
                return self._save(waiting, None, self._put_changed_lock(lock, waiter=run.run), *others)
            if _policy_applies(run, waiter, has_key=has_key):
                return self._skip(run, holder, *others)
        if earlier := self._waiting_firing(run):
            return self._skip(run, earlier, *others)
        return self._join_wait_queue(run, None, lock, holder, *others)

    def _skip(self, run: Run, unfinished: Run, *others: Put) -> Run | None:
        """Stores the run as skipped. Of a series that is skipped for the same run, only the first has a notice."""
        skipped = transitions.at_rest(replace(run, behind=unfinished.run), Status.SKIPPED, self._runtime.now())
        last = self._last_alike(run) if skipped.notices else None
        if last and last.status is Status.SKIPPED and last.behind == unfinished.run:
            skipped = replace(skipped, notices=())
        return self._save(skipped, None, *others)

    def _waiting_firing(self, run: Run) -> Run | None:
        """The schedule's earlier firing, if that still waits. Only one may, or they would all run back to back."""
        last = self._last_alike(run) if run.trigger is Trigger.SCHEDULE else None
        if last and last.status is Status.SKIPPED:
            last = self._store.read(run.job, str(last.behind))
        return last if last and last.status is Status.WAITING and last.behind and last.inputs == run.inputs else None

    def _last_alike(self, run: Run) -> Run | None:
        recent = islice(starts.newest_first(self._runtime, run.job, run.org, before=run.run), _LOOK_BACK)
        return next((one for one in recent if (one.trigger, one.inputs) == (run.trigger, run.inputs)), None)

    def through_gate(self, run: Run) -> Run | None:
        """Takes a gated run's lock, and returns the run if it may take its turn. If not, it makes the run wait."""
        seq = run.seq
        seen: Run | None = run
        while seen and seen.seq == seq and seen.gated:
            run = replace(seen, policy=run.policy, lock_name=run.lock_name)
            lock, holder = self._lock_and_holder(run)
            if lock and holder:
                saved = self._join_wait_queue(run, seen, lock, holder)
            elif blocker := self._other_lock_holder(run, lock):
                saved = self._take_lock(run, seen, lock, blocker)
            elif lock and lock.holder == run.run and run == seen:
                return seen
            else:
                # Once this lock is stored, the loop reads the other kind of lock again.
                saved = self._hold(_begun(run, self._runtime), seen, lock)
                if saved and run.policy.overlap == "allow":
                    return saved
            seen = saved or self._store.read(run.job, run.run)
        return None

    def start_if_free(self, waiter: Run) -> Run | None:
        """Starts a waiting run, or records which run it now waits for. Returns None if nothing has changed."""
        lock, holder = self._lock_and_holder(waiter)
        if lock and holder:
            if holder.run == waiter.behind:
                return None
            if lock.waiter == waiter.run:
                return self._save(replace(waiter, behind=holder.run), waiter)
            return self._join_wait_queue(waiter, waiter, lock, holder)
        blocker = self._other_lock_holder(waiter, lock)
        if blocker and lock and (lock.holder, blocker.run) == (waiter.run, waiter.behind):
            return None
        return self._take_lock(waiter, waiter, lock, blocker)

    def take(self, job: str, key: str, transition: Callable[[Run | None], Run]) -> Run:
        """Resumes or creates a run by `transition`, and takes its lock. Raises WOULD_OVERLAP in place of waiting."""
        while True:
            seen = self._store.read(job, key)
            lock = self._own_lock(seen or transition(None))
            run = transition(seen)
            if seen and seen.patient and seen.gated:
                saved = self._save(run, seen)
            else:
                # An unfinished run has held its lock all along, so no run can have started under the other kind.
                is_under_way = seen is not None and seen.status in ACTIVE and not seen.behind
                blocker = self._holder(lock, run) or (
                    None if is_under_way else self._other_lock_holder(run, lock, defer_to_waiter=False)
                )
                if blocker:
                    reason = f"Run {blocker.run} of {job!r} is {blocker.status}, and the job's runs may not overlap."
                    remedy = "Wait for it to end, or cancel it."
                    raise refusal("WOULD_OVERLAP", f"{reason} {remedy}", choices=[blocker.run])
                run = replace(run, gated=run.gated or (not is_under_way and _needs_gate(run, lock)))
                saved = self._hold(run, seen, lock)
            if saved:
                return saved

    def hand_over(self, ended: Run) -> None:
        """Starts the runs that waited for one that has ended. This only saves time: the sweep would start them too."""
        job, name = ended.job, ended.lock_name
        lock = self._locks.read(job, name)
        if lock is None or (name is None and not (lock.has_queue or lock.split_at)):
            return
        if name is not None:
            if lock.holder == ended.run and not self._holder_of(lock):
                self._locks.save_if_unchanged(replace(lock, free=True), lock)
            for_all = self._holder_of(self._locks.read(job))
            if for_all and for_all.status is Status.WAITING and for_all.behind == ended.run:
                self._start(for_all)
        if name is None or lock.has_queue:
            self._start_queued_runs(job, name)

    def _start_queued_runs(self, job: str, name: str | None) -> None:
        until = self._runtime.clock() + _LONGEST_HANDOVER
        for key in self._locks.wait_queue(job, name):
            run = self._store.read(job, key)
            if run and run.status is Status.WAITING and run.behind:
                run = self._start(run)
                if run is None or run.behind:
                    return
            self._locks.leave_wait_queue(job, name, key)
            if self._runtime.clock() >= until:
                return

    def is_first_to_wait(self, run: Run) -> bool:
        """True for the first run in the wait queue. Only that run sends the alert."""
        if not run.patient or (blocker := self._store.read(run.job, str(run.behind))) is None:
            return True
        runs = (self._store.read(run.job, key) for key in self._locks.wait_queue(run.job, blocker.lock_name))
        first = next((one for one in runs if one and one.status is Status.WAITING and one.behind), run)
        return first.run == run.run or (run.lock_name is None and blocker.lock_name is not None)

    def register(self, run: Run) -> None:
        """Creates the job's lock if it has none, so that the job is listed before a deferred run takes it."""
        if self._locks.read(run.job) is None:
            self._locks.save_if_unchanged(Lock(job=run.job, claim=new_id(), holder=NOBODY), None)

    def _start(self, waiter: Run) -> Run | None:
        if moved := self.start_if_free(waiter):
            starts.nudge_or_leave_to_sweep(self._runtime, moved)
        return moved

    def _lock_and_holder(self, run: Run) -> tuple[Lock | None, Run | None]:
        """The run's lock, and any other run that holds it. If the lock is free, its waiter is started first."""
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
        # Set `split_at` on the job's lock first: a run for all looks for named locks only once that is set.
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
        if holder is None or holder.status in ACTIVE or holder.owes_guards:
            return holder
        # A lane notices its parent's cancel or stop only at its next checkpoint.
        lanes = self._store.awaited_lanes(holder)
        return holder if any(lane.status is Status.RUNNING or lane.owes_guards for lane in lanes) else None

    def _waiter(self, lock: Lock) -> Run | None:
        waiter = self._store.read(lock.job, lock.waiter) if lock.waiter else None
        return waiter if waiter and waiter.status is Status.WAITING and waiter.behind else None

    def _other_lock_holder(self, run: Run, lock: Lock | None, *, defer_to_waiter: bool = True) -> Run | None:
        """The run that this one must wait for because it holds the other kind of lock, if there is one."""
        if not _needs_gate(run, lock):
            return None
        if run.lock_name is None:
            holders = map(self._holder_of, self._locks.maybe_held(run.job))
            return next((one for one in holders if one and not one.behind and one.run != run.run), None)
        for_all = self._holder(self._locks.read(run.job), run)
        if for_all is None or not for_all.behind:
            return for_all
        # A waiting run for all goes first, or it might never start. The exception is when the run that it waits for is
        # idle, since one paused organisation would then hold up all the others.
        awaited = self._store.read(run.job, for_all.behind)
        return for_all if defer_to_waiter and for_all.status is Status.WAITING and not self._is_idle(awaited) else None

    def _is_idle(self, run: Run | None) -> bool:
        if run is None or run.status is Status.RUNNING or run.status not in ACTIVE:
            return False
        return run.status in (Status.PAUSED, Status.HELD) or bool(
            run.due_at and run.due_at > self._runtime.now() + _SOON
        )

    def _take_lock(
        self, run: Run, seen: Run | None, lock: Lock | None, blocker: Run | None, *others: Put
    ) -> Run | None:
        """Gives the run its lock. The run is queued for a turn, or waits if there is a `blocker`."""
        now = self._runtime.now()
        if blocker is None:
            run = _begun(replace(run, behind=None, gated=run.gated or _needs_gate(run, lock)), self._runtime)
            run = transitions.waiting(run, now) if run.awaits_lanes else transitions.ready(run, Status.QUEUED, now)
            return self._hold(run, seen, lock, *others)
        # A run for all needs no place in the wait queue, since the job's lock holds its key.
        place = [] if run.lock_name is None else [self._locks.put_in_wait_queue(run, None)]
        return self._hold(transitions.in_wait_queue(run, blocker, now), seen, lock, *place, *others)

    def _join_wait_queue(self, run: Run, seen: Run | None, lock: Lock, holder: Run, *others: Put) -> Run | None:
        marked = [] if lock.has_queue else [self._put_changed_lock(lock, has_queue=True)]
        waiting = transitions.in_wait_queue(run, holder, self._runtime.now())
        return self._save(waiting, seen, self._locks.put_in_wait_queue(run, run.lock_name), *marked, *others)

    def _hold(self, run: Run, seen: Run | None, lock: Lock | None, *others: Put) -> Run | None:
        """Saves the run in one transaction with the lock, which then holds its key."""
        # A stopped run is resumed only through here, which changes the claim. So an unchanged lock is still free.
        taken = lock or Lock(job=run.job, name=run.lock_name, claim="", holder=NOBODY)
        taken = replace(taken, claim=new_id(), holder=run.run, free=False)
        if taken.waiter == run.run:
            taken = replace(taken, waiter=None)
        if run.behind is None and (seen is None or seen.behind or seen.began_at != run.began_at):
            latest = (*(key for key in taken.latest if first_run_key(key) != run.first_run), run.run)[-2:]
            taken = replace(taken, latest=latest, began_at=self._runtime.now())
        return self._save(run, seen, self._locks.put_if_unchanged(taken, lock), *others)

    def _put_changed_lock(self, lock: Lock, **changes: object) -> Put:
        return self._locks.put_if_unchanged(replace(lock, claim=new_id(), **changes), lock)

    def _save(self, run: Run, seen: Run | None, *others: Put) -> Run | None:
        if seen is None and run.parent is None:
            return starts.create(self._runtime, run, *others)
        return self._store.save_if_unchanged(run, seen, *others)


def _needs_gate(run: Run, own_lock: Lock | None) -> bool:
    """Whether a run could hold the other kind of lock, so that this one must check before its turn."""
    return run.policy.overlap != "allow" and (run.lock_name is not None or bool(own_lock and own_lock.split_at))


def _policy_applies(run: Run, holder: Run, *, has_key: bool) -> bool:
    """Whether the job's `overlap` decides what becomes of the new run. If not, the run has other rows, and waits.

    A schedule's firing, or a run with a `key`, also waits if the run ahead of it has different parameters. Nobody
    will start it again, so skipping it would lose its work.
    """
    if holder.trigger is Trigger.RETRY_FAILED or (holder.is_for_some_rows and not run.is_for_some_rows):
        return False
    return run.inputs == holder.inputs if has_key or run.trigger is Trigger.SCHEDULE else run.org == holder.org


def _begun(run: Run, runtime: Runtime) -> Run:
    return run if run.began_at and (run.parent or run.resumes) else replace(run, began_at=runtime.now())
