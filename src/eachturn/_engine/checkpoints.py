"""Saving a turn's progress in its run, and noticing a pause or a cancel.

A turn reads its run at most once a second, and only before a row or before a row's first email or call. Once it has
seen a pause or a cancel, no row starts, and a row that has not acted stops before its first email or call. A row that
has acted finishes, so a customer who was charged is also recorded. A table write is never held back, since it may
record something that the job did outside the sdk.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cached_property

from msgspec.structs import replace

from eachturn._engine.loop import Options
from eachturn._engine.meter import memory_nearly_full
from eachturn._engine.progress import ProgressTracker
from eachturn._engine.scope import RowScope
from eachturn._model import children, transitions
from eachturn._model.jobs import Policy
from eachturn._model.limits import HALT_CHECK_INTERVAL, MAX_PAGE_SIZE, PAGE_SIZE, STATE_FLUSH_INTERVAL
from eachturn._model.run import HaltRequest, Progress, Run, Status
from eachturn._store import failures, starts
from eachturn.errors import Interrupted, LeaseLost, NewerFormat, SetupError, StoreUnavailable, TurnEnd


class Checkpointer:
    """Owns the turn's copy of the run, and makes every write to it between the claim and the release."""

    def __init__(self, run: Run, handler_scope: RowScope, progress: ProgressTracker) -> None:
        self.run = run
        self.request = run.request
        self._lease = run.lease or ""
        self._scope = handler_scope
        self._runtime = handler_scope.runtime
        self._control = handler_scope.control
        self._progress = progress
        self._saved_at = self._control.started
        # By `Runtime.elapsed`.
        self._looked_at = self._runtime.elapsed()
        # The job has asked about a halt and heard of it, or has cancelled itself. Its rows then decide for themselves.
        self._job_knows = False
        self._control.halts_rows = self._halts_rows
        self._plan_next_check()

    def _plan_next_check(self) -> None:
        """Sets the time from which the loop must call `may_go_on` before each row."""
        look_at = self._runtime.clock() + self._looked_at + HALT_CHECK_INTERVAL - self._runtime.elapsed()
        due = min(self._saved_at + STATE_FLUSH_INTERVAL, self._control.last_row_start_at, look_at)
        self.next_check_at = 0 if self.request else due

    def _store(self, transition: Callable[[Run], Run | None]) -> None:
        with self._scope.shielded():
            try:
                saved = self._runtime.stores.runs.change(
                    self.run, lambda run: transition(run) if run.lease == self._lease else None
                )
            except (StoreUnavailable, NewerFormat) as error:
                raise self._scope.end_turn(error) from error
            if saved is None:
                raise self._scope.end_turn(LeaseLost())
            self.run, self.request, self._looked_at = saved, saved.request, self._runtime.elapsed()
            self._plan_next_check()

    def adopt(self, policy: Policy) -> None:
        """Takes on the handler's policy. The lease was taken before the import, under the one that the run stored."""
        if policy != self.run.policy:
            self._control.set_limits(policy)
            deadline = datetime.fromtimestamp(self._control.deadline, UTC)
            self._store(lambda run: transitions.with_policy(run, self._lease, policy, deadline))

    def with_usual_usage(self, run: Run) -> Run:
        """Adds the usual figures if `growth` needs them. They are stored, so that a firing reads them once."""
        if run.has_read_usual or not (run.policy.limits and run.policy.limits.growth):
            return run
        usual = starts.usual_usage(self._runtime, run)
        self._store(lambda stored: replace(stored, usual=usual, has_read_usual=True))
        return replace(run, usual=usual, has_read_usual=True)

    def save_defaults(self, defaults: str | None) -> None:
        if defaults != self.run.defaults:
            self._store(lambda run: replace(run, defaults=defaults))

    def progress_to_save(self, *, next_turn_follows: bool = False) -> Progress:
        """Stores outcomes, failed rows and values first, so that a checkpoint never counts a row that the log lacks."""
        progress = self._progress
        self._scope.turn.journal.writer.flush()
        # Nobody retries a plan's failed rows, so it keeps only those that its record lists.
        if not self.run.is_plan:
            progress.failure_batches = failures.save(
                self._runtime, self.run, progress.failure_batches, progress.unsaved
            )
        progress.unsaved = []
        progress.save_values(may_carry=next_turn_follows and not self.request and not self.run.is_plan)
        if progress.open:
            progress.open.take_reading()
        return replace(progress.snapshot(), memory_used=memory_nearly_full())

    def save(self) -> None:
        now = self._runtime.now()
        self._store(lambda run: transitions.checkpointed(run, self._lease, self.progress_to_save(), now))
        self._scope.turn.journal.checkpoint_saved(self.run)
        self._saved_at = self._runtime.clock()
        self._plan_next_check()
        if self.run.lane is not None and not self.request:
            # A pause or a cancel may have reached the parent and not this lane.
            self._store(lambda run: self._halted_with_parent(run) or run)

    def save_soon(self) -> None:
        """Makes a checkpoint due before the next row."""
        self._saved_at = self.next_check_at = 0

    def _halted_with_parent(self, lane: Run) -> Run | None:
        parent = self._runtime.stores.runs.read(lane.job, str(lane.parent))
        if parent is None or parent.status is Status.WAITING:
            return None
        return children.lane_synced_to_parent(lane, parent, self._runtime.now())

    @cached_property
    def parent(self) -> Run | None:
        run = self.run
        parent = self._runtime.stores.runs.read(run.job, run.parent) if run.parent else None
        if run.parent and parent is None:
            raise SetupError(f"Run {run.parent}, which this run belongs to, has been deleted. Cancel this one.")
        return parent

    def follow_parent(self) -> None:
        """Halts a lane whose parent is paused, cancelled or stopped, in case that was cut short before reaching it."""
        if self.run.lane is not None and (parent := self.parent) and parent.status is not Status.WAITING:
            now = self._runtime.now()
            self._store(lambda run: children.lane_synced_to_parent(run, parent, now) or run)
            if self.request:
                raise Interrupted

    def cancel(self) -> datetime:
        """Cancels the run at the job's own wish. It is stored at once, so that a crash cannot undo it."""
        now = self._runtime.now()
        self._store(lambda run: transitions.requested(run, HaltRequest.CANCEL, now))
        self.request, self.next_check_at, self._job_knows = HaltRequest.CANCEL, 0, True
        return self.run.cancelled_at or now

    def may_go_on(self) -> bool:
        """Saves a checkpoint if one is due, and says whether another row may start."""
        now = self._runtime.clock()
        if self._must_end(now):
            return False
        if now >= self._saved_at + STATE_FLUSH_INTERVAL:
            self.save()
        else:
            self._look_for_request()
            self._plan_next_check()
        return not self._must_end(now)

    def _must_end(self, now: float) -> bool:
        # A turn that has finished no row goes on, so that every turn makes some progress.
        return self.request is not None or (now >= self._control.last_row_start_at and self._progress.progressed)

    def is_asked_to_halt(self) -> bool:
        """Whether there is a pause or a cancel, for a job that asks."""
        self._look_for_request(in_parent=True)
        self._job_knows |= self.request is not None
        return self.request is not None

    def _halts_rows(self) -> bool:
        self._look_for_request()
        return self.request is not None and not self._job_knows

    def _look_for_request(self, *, in_parent: bool = False) -> None:
        """Reads the run, if a second has passed since it was last seen. Any thread may call this.

        A pause of a parent is copied to its lanes, so a lane need read its parent only in case that was cut short.
        """
        now = self._runtime.elapsed()
        if self.request or now < self._looked_at + HALT_CHECK_INTERVAL:
            return
        self._looked_at = now
        # A failed read is tried again in a second. If the table stays away, the next checkpoint ends the turn.
        with suppress(StoreUnavailable, NewerFormat):
            stored = self._runtime.stores.runs.read(self.run.job, self.run.run)
            if stored and stored.lane is not None and in_parent:
                stored = self._halted_with_parent(stored) or stored
            if stored and stored.request:
                self.request, self.next_check_at = stored.request, 0

    def adapt(self, options: Options) -> Options:
        """Returns the options that a loop has in this turn."""
        if self.run.is_plan:
            # One lane takes the pages of all. A page always has a size, since the turn holds its made-up answers.
            rows = min((options.page_size or MAX_PAGE_SIZE) * options.lanes, MAX_PAGE_SIZE)
            options = replace(options, page_size=rows, lanes=1, rate=None)
        if page_size := self._runtime.page_size:
            return replace(options, page_size=page_size, lanes=1)
        return replace(options, lanes=1) if self.run.parent or self.run.only or options.limit is not None else options

    def end_page(self, delay: float) -> None:
        """Leaves a step's other rows to the next turn."""
        raise TurnEnd(delay)


class NoCheckpoints(Checkpointer):
    """For a try: each loop handles its first page, or `limit` rows, and returns."""

    def __init__(
        self,
        run: Run,
        handler_scope: RowScope,
        progress: ProgressTracker,
        *,
        limit: int | None = None,
        paced: bool = True,
    ) -> None:
        super().__init__(run, handler_scope, progress)
        self._limit = limit
        self._paced = paced

    def _store(self, transition: Callable[[Run], Run | None]) -> None:
        pass

    def may_go_on(self) -> bool:
        return self.request is None

    def _look_for_request(self, *, in_parent: bool = False) -> None:
        pass

    def adapt(self, options: Options) -> Options:
        page_size, rate = self._limit or options.page_size or PAGE_SIZE, options.rate if self._paced else None
        return replace(options, page_size=page_size, lanes=1, max_failures=None, rate=rate)

    def end_page(self, delay: float) -> None:
        pass
