"""Moving a finished row out of the journal and into its step's totals, and moving the cursor past it."""

from __future__ import annotations

from eachturn._effects import unfinished
from eachturn._engine.job_errors import line_in_job
from eachturn._engine.loop import Loop
from eachturn._engine.progress import OpenStep
from eachturn._engine.review import review
from eachturn._engine.scope import RowScope
from eachturn._engine.turn import Turn
from eachturn._model.encoding.codec import cut, mark_of
from eachturn._model.entries import FailedRow
from eachturn._model.journal import Result
from eachturn._model.limits import MESSAGE_BYTES
from eachturn._model.run import Failure, PassedOver, StuckRow, added
from eachturn.errors import FailTurn, StopRun


class RowCounter:
    """Only the turn's own thread calls it. It holds the journal's lock, since any thread may be copying the totals."""

    def __init__(self, turn: Turn, loop: Loop, step: OpenStep) -> None:
        self._progress = turn.progress
        self._journal = turn.journal
        self._resumes = turn.run.resumes
        self._loop = loop
        self._step = step

    def count(self, scope: RowScope, error: BaseException | None, *, ahead: bool) -> bool:
        """Counts a row as done or failed, and returns whether it failed. Raises a signal if it is unfinished.

        With `ahead`, the row is remembered until the cursor passes it, so that it is not run again.
        """
        step, has_journal = self._step, scope.has_journal
        failure = None
        if error is not None or scope.needs_review or has_journal or scope.control.lost_a_call:
            try:
                failure = review(scope, error, self._loop)
            except FailTurn:
                if scope.ended_turn_itself:
                    self.note_stuck(scope.key)
                raise
        if step.stuck_row and step.stuck_row.mark == mark_of(scope.key):
            step.stuck_row = None
        self._progress.progressed = True
        with self._journal.lock:
            if failure:
                self._fail(scope, failure, error)
            else:
                step.done += 1
                if scope.counts:
                    step.counts = added(step.counts, scope.counts)
                if has_journal:
                    unfinished.release(scope, scope.journal.every_act(), more=scope.journal.guards_of_skipped)
            if has_journal:
                self._journal.drop(scope.key)
            if ahead:
                step.ahead[mark_of(scope.key)] = None
        if has_journal and scope.journal.acted and scope.home is None:
            # The function may have updated the item's own source, which a replay would do again.
            self._journal.writer.queue_journal()
            self._journal.writer.flush_soon()
        return failure is not None

    def _fail(self, scope: RowScope, failure: Failure, error: BaseException | None) -> None:
        acts = scope.journal.every_act() if scope.has_journal else []
        declined = [act for act in acts if act.result is Result.REFUSED and not act.error]
        unfinished.release(scope, declined, keeping=[act for act in acts if act.may_be_made])
        self._progress.doubts += scope.leaves_something_open
        kept = self._journal.set_aside(scope.journal) if acts else None
        runtime = scope.runtime
        facts = line_in_job(error, runtime.settings.app), runtime.request_id, runtime.now()
        self._progress.fail(self._step, FailedRow(scope.key, failure, kept, scope.home, scope.item_at_index, *facts))

    def leave_failed(self, key: str, row: FailedRow) -> None:
        self._progress.progressed = True
        with self._journal.lock:
            self._progress.fail(self._step, row)
            self._step.ahead[mark_of(key)] = None

    def pass_over(self, key: str, reason: PassedOver) -> None:
        step = self._step
        self._progress.progressed = True
        with self._journal.lock:
            step.passed_over = added(step.passed_over, {reason.value: 1})
            step.ahead[mark_of(key)] = None
            self._journal.drop(key)

    def note_stuck(self, key: str) -> None:
        uid = cut((self._loop.rows or self._loop.source).describe(key)[0], MESSAGE_BYTES)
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
        limit = self._loop.options.max_failures
        if limit is not None and (error := self._step.snapshot().failing(limit, self._progress.unsaved[-1].failure)):
            raise StopRun(error.message, code=error.code)
