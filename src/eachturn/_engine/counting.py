"""Moving a finished row out of the journal and into its step's totals, and moving the cursor past it."""

from __future__ import annotations

from msgspec.structs import replace

from eachturn._engine import guards
from eachturn._engine.job_errors import line_in_job
from eachturn._engine.limiter import Limiter
from eachturn._engine.loop import Loop
from eachturn._engine.planning import planner_of
from eachturn._engine.progress import OpenStep
from eachturn._engine.recovery import digest_of
from eachturn._engine.review import reported, review
from eachturn._engine.row_notes import BatchMembers
from eachturn._engine.scope import RowScope, uid_of
from eachturn._engine.turn import Turn
from eachturn._model.encoding.codec import cut, from_json, mark_of
from eachturn._model.entries import StoredFailure
from eachturn._model.journal import StoredRow
from eachturn._model.limits import MAX_UNFINISHED, MESSAGE_BYTES
from eachturn._model.run import Failure, PassedOver, StuckRow, added
from eachturn._model.sources import is_index
from eachturn.errors import FailTurn, StopRun


class RowCounter:
    """Only the turn's own thread calls it. It holds the journal's lock, since any thread may be copying the totals."""

    def __init__(self, turn: Turn, loop: Loop, step: OpenStep, members: BatchMembers | None) -> None:
        self._members = members
        self._progress = turn.progress
        self._journal = turn.journal
        self._checkpoints = turn.checkpoints
        self._resumes = turn.run.resumes
        self._loop = loop
        self._step = step
        self._planner = planner_of(turn.scope)
        self._is_dry_try = turn.is_dry and not self._planner
        # How many rows were passed over after their function had begun. They leave their place under `limit` free.
        self.passed_late = 0
        # It is set if the step's rows count against a limit. Those of a retry have counted already.
        limiter = turn.scope.state(Limiter)
        self.limiter = limiter if limiter.counts_rows and step.record.carried is None else None

    def count(self, scope: RowScope, error: BaseException | None, *, ahead: bool) -> bool:
        """Counts a row as done or failed, and returns whether it failed. Raises a signal if it is unfinished.

        With `ahead`, the row is remembered until the cursor passes it, so that it is not run again.
        """
        step, has_history = self._step, scope.has_history
        cause = self._judge(scope, error)
        verdict = reported(scope, cause, self._loop, scope.key) if isinstance(cause, BaseException) else cause
        if self._planner:
            self._planner.row_counted(scope, verdict)
        with self._journal.lock:
            if verdict is None:
                step.done, step.unfinished_streak = step.done + 1, 0
                if scope.counts:
                    step.counts = added(step.counts, scope.counts)
                if self._loop.options.collect and self._progress.collect(step, scope.collected):
                    self._checkpoints.save_soon()
            elif isinstance(verdict, Failure):
                self._fail(scope, verdict, error)
            else:
                step.passed_over = added(step.passed_over, {verdict.value: 1})
                self.passed_late += 1
            if has_history:
                guards.release(scope, finished=verdict is None)
                self._journal.drop(scope.key)
            if ahead:
                step.ahead[mark_of(scope.key)] = None
            if self._members or self._loop.on_counted:
                self._note_counted(scope.key, may_recur=ahead or verdict is not None)
        if self.limiter and isinstance(verdict, PassedOver):
            self.limiter.free_row()
        if has_history and scope.history.acted and scope.home is None:
            # The function may have updated the item's own source, which a replay would do again.
            self._journal.writer.commit_soon()
        return isinstance(verdict, Failure)

    def _note_counted(self, key: str, *, may_recur: bool = True) -> None:
        """Stores the members of a batch that may be met again, and tells a retry that the row is counted."""
        if self._members and may_recur:
            self._members.keep(key)
        elif self._members:
            self._members.forget(key)
        if self._loop.on_counted:
            self._loop.on_counted(key)

    def _judge(self, scope: RowScope, error: BaseException | None) -> BaseException | PassedOver | None:
        cause = None
        if error is not None or scope.needs_review or scope.has_history or scope.control.lost_a_call:
            try:
                cause = review(scope, error, self._loop)
            except FailTurn:
                if scope.ended_turn_itself:
                    self.note_stuck(scope.key)
                raise
        if self._step.stuck_row and self._step.stuck_row.mark == mark_of(scope.key):
            self._step.stuck_row = None
        self._progress.progressed = True
        return cause

    def _fail(self, scope: RowScope, failure: Failure, error: BaseException | None) -> None:
        row = self._failed_row(scope, scope.key, failure, error, scope.home, scope.cursor, scope.original)
        self._add_failure(replace(row, journal=self._set_aside(scope)))

    def _set_aside(self, scope: RowScope) -> StoredRow | None:
        """Notes what a failed row leaves open, and returns the history that its retry gets."""
        self._progress.doubts += scope.leaves_something_open
        if not scope.has_history:
            return None
        history = scope.history
        # The calls of a block that has committed are finished, whatever its row did next.
        committed = {mark for act in history.acts() if act.may_be_made for mark in act.marks}
        self._step.unfinished_streak += any(committed.isdisjoint(call.blocks) for call in scope.own_calls)
        return self._journal.set_aside(history, history.for_retry())

    def _failed_row(
        self,
        scope: RowScope,
        key: str,
        failure: Failure,
        error: BaseException | None,
        home: tuple[str, str] | None,
        cursor: str,
        value: object,
    ) -> StoredFailure:
        is_named = home or (self._loop.rows or self._loop.source).names_its_item(cursor, value)
        # An item that is known only by its index in a list gets a digest, by which a retry can tell if it has changed.
        item = digest_of(value) if not is_named and is_index(from_json(cursor or None)) else None
        runtime = scope.runtime
        facts = line_in_job(error, runtime.settings.app), runtime.request_id, runtime.now()
        return StoredFailure(key, failure, None, home, item, *facts, row_terms=scope.row_terms(value))

    def _add_failure(self, row: StoredFailure) -> None:
        step, limit = self._step, self._loop.options.max_failures
        self._progress.fail(step, row)
        if isinstance(limit, float):
            step.record = replace(step.record, burst_from=step.snapshot().burst_after_failure(limit))

    def leave_failed(self, key: str, row: StoredFailure) -> None:
        self._progress.progressed = True
        with self._journal.lock:
            self._progress.fail(self._step, row)
            self._step.ahead[mark_of(key)] = None
            self._note_counted(key)

    def pass_over(self, key: str, reason: PassedOver) -> None:
        step = self._step
        if self.limiter and mark_of(key) in self._journal.unfinished:
            self.limiter.free_row()
        self._progress.progressed = True
        with self._journal.lock:
            step.passed_over = added(step.passed_over, {reason.value: 1})
            step.ahead[mark_of(key)] = None
            self._journal.drop(key)
            self._note_counted(key)

    def note_stuck(self, key: str) -> None:
        uid = cut(uid_of(self._loop.rows or self._loop.source, key), MESSAGE_BYTES)
        self._step.stuck_row = StuckRow(mark_of(key), uid, self._resumes)

    def stay_ahead(self, key: str) -> None:
        """Makes a counted row the newest of those ahead, of which only the newest page is saved."""
        with self._journal.lock:
            if (mark := mark_of(key)) in self._step.ahead:
                self._step.ahead[mark] = self._step.ahead.pop(mark)

    def move_cursor(self, key: str | None, cursor: str | None) -> None:
        if cursor is not None:
            with self._journal.lock:
                if key is not None and self._step.ahead:
                    self._step.ahead.pop(mark_of(key), None)
                if key is not None and self._step.first is None:
                    self._step.first = mark_of(cursor)
                self._step.cursor = cursor
            self._progress.progressed = True

    def stop_if_failing(self) -> None:
        limit, last = self._loop.options.max_failures, self._progress.unsaved[-1].failure
        if self._step.unfinished_streak >= MAX_UNFINISHED and not self._is_dry_try:
            raise StopRun(
                f"In step {self._loop.name!r}, {MAX_UNFINISHED} rows in succession made a call and then failed, so the "
                "run stopped before it made more. Fix the cause and resume; then retry_failed finishes those rows. "
                f"The last: {last.code}: {last.message}",
                code="JOB_ROWS_UNFINISHED",
            )
        if limit is not None and (error := self._step.snapshot().failing(limit, last)):
            raise StopRun(error.message, code=error.code)
