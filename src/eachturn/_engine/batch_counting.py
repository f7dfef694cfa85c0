"""Counting a finished batch: each member by itself, and all of them at once."""

from __future__ import annotations

from msgspec.structs import replace

from eachturn._engine import guards
from eachturn._engine.counting import RowCounter
from eachturn._engine.members import BatchInFlight
from eachturn._engine.review import reported
from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import mark_of
from eachturn._model.entries import StoredFailure
from eachturn._model.run import Failure, PassedOver, added
from eachturn.errors import EachturnError


class BatchCounter(RowCounter):
    # The cursor of the first item that the source has given in this turn.
    first_cursor = ""

    def move_cursor(self, key: str | None, cursor: str | None) -> None:
        if key and cursor and self._step.first is None:
            # A source that ignores its cursor is known by its first item, and not by the end of its first batch.
            self._step.first = mark_of(self.first_cursor)
        super().move_cursor(key, cursor)

    def count(self, scope: RowScope, error: BaseException | None, *, ahead: bool) -> bool:
        """Returns whether any member failed. A commit or a checkpoint holds all of the batch's counts, or none."""
        if (batch := scope.batch) is None:
            return super().count(scope, error, ahead=ahead)
        step, journal, history = self._step, self._journal, scope.history if scope.has_history else None
        verdict = self._judge(scope, error)
        if isinstance(verdict, PassedOver) and batch.remaining():
            # The turn ended before the function could start again without the members that had left.
            raise scope.start_again_later()
        raised = verdict if isinstance(verdict, BaseException) else None
        errors = _errors(batch, raised)
        failures = {
            number: reported(scope, cause, self._loop, batch.members[number].key) for number, cause in errors.items()
        }
        # The others that are bound are listed as failed already.
        unfinished = [*errors, *(number for number in batch.guarded() if batch.members[number].left)]
        batch.unfinished = sorted(
            {number for number in unfinished if batch.is_bound(number, history, has_raised=raised is not None)}
        )
        if self._planner:
            self._planner.row_counted(scope, next(iter(failures.values()), None))
        with journal.lock:
            kept = self._set_aside(scope) if batch.unfinished and failures else None
            if raised is None:
                step.counts, step.unfinished_streak = added(step.counts, scope.counts or {}), 0
            bound, shared = set(batch.unfinished), kept and journal.in_parts(kept)
            for number, member in enumerate(batch.members):
                if number in failures:
                    row = self._stored(scope, batch, number, failures[number], errors[number])
                    self._add_failure(replace(row, journal=shared, batch=scope.key) if number in bound else row)
                elif member.left is None:
                    step.done += 1
                    if self._loop.options.collect and self._progress.collect(step, batch.collected.get(number)):
                        self._checkpoints.save_soon()
                elif member.left.passed_over:
                    step.passed_over = added(step.passed_over, {member.left.passed_over: 1})
                    self.passed_late += 1
                    if self.limiter:
                        self.limiter.free_row()
            if history:
                if bound:
                    guards.Guard.of(scope).update()
                guards.release(scope, finished=not bound)
                journal.drop(scope.key)
            if ahead:
                step.ahead[mark_of(scope.key)] = None
            self._note_counted(scope.key, may_recur=ahead)
        if history and history.acted and batch.table is None:
            # The function may have updated the items' own source, which a replay would do again.
            journal.writer.commit_soon()
        return bool(failures)

    def _stored(
        self, scope: RowScope, batch: BatchInFlight, number: int, failure: Failure, error: BaseException
    ) -> StoredFailure:
        member, value = batch.members[number], scope.original[number]
        return self._failed_row(scope, member.key, failure, error, batch.home(number), member.cursor, value)


def _errors(batch: BatchInFlight, raised: BaseException | None) -> dict[int, BaseException]:
    """Why each failed member failed, by its place."""
    errors: dict[int, BaseException] = {}
    for number, member in enumerate(batch.members):
        if member.left and member.left.code:
            errors[number] = EachturnError(member.left.message, code=member.left.code)
        elif not member.left and (error := batch.failed.get(number) or raised) is not None:
            errors[number] = error
    return errors
