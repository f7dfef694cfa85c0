"""Judging a row whose function raised or met trouble: it is done, it has failed, or it has ended the turn."""

from __future__ import annotations

from eachturn._engine.job_errors import explain, frames, raised_by_job
from eachturn._engine.loop import Loop
from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import cut
from eachturn._model.limits import MESSAGE_BYTES, NAME_BYTES
from eachturn._model.run import Failure
from eachturn.errors import (
    EachturnError,
    Hold,
    Interrupted,
    RowDiverged,
    RowUnfinished,
    SetupError,
    Signal,
    TimeUp,
    TurnEnd,
)


def review(scope: RowScope, error: BaseException | None, loop: Loop) -> Failure | None:
    """Returns the row's failure, or None if it is done. Raises a signal if it is unfinished and the turn is over."""
    not_the_rows = isinstance(error, SetupError | Signal) and not isinstance(error, TimeUp)
    if error is not None and (not_the_rows or not raised_by_job(error)):
        raise _leave_in_hand(scope, error)
    if (scope.halted or scope.control.lost_a_call) and scope.control.end_signal:
        raise _leave_in_hand(scope, scope.control.end_signal)
    if scope.expired:
        if isinstance(error := _timed_out(scope), Signal):
            raise _leave_in_hand(scope, error, by_job=False)
    elif error is None and scope.has_journal:
        scope.journal.check_finished()
    refusal = scope.journal.failure if scope.has_journal else None
    raised, error = error, refusal or next(iter((scope.doubts or {}).values()), error)
    if error is None:
        return None
    # Running an IterableJob's item again would not help one that went on after a doubt, or that the engine refused.
    if not loop.options.skips_failures and raised is not None and not isinstance(error, RowDiverged | RowUnfinished):
        raise _leave_in_hand(scope, error)
    code, message = explain(error)
    uid, key = (loop.rows or loop.source).describe(scope.key)
    failure = Failure(loop.name, cut(uid, MESSAGE_BYTES), key, cut(code, NAME_BYTES), cut(message, MESSAGE_BYTES))
    place = {"job": scope.turn.info.job, "run": scope.turn.info.run, "step": failure.step, "row": failure.uid}
    scope.runtime.log.warning("row.failed", extra=place | {"code": failure.code, "at": frames(error)[1:]})
    return failure


def _leave_in_hand(scope: RowScope, error: BaseException, *, by_job: bool = True) -> Signal:
    """Ends the turn with the row unfinished. It is replayed later, unless that could only end the same way."""
    scope.ended_turn_itself = by_job = by_job and not scope.halted
    signal, turn = scope.end_turn(error), scope.turn
    if scope.has_journal:
        journal = scope.journal
        turn.left_something_open |= scope.leaves_something_open
        is_idle = by_job and journal.resumed and not journal.acted
        if is_idle and isinstance(error, Hold) and not journal.is_replay:
            turn.warn(
                "A row keeps raising Hold, and runs each time as if it had not yet made its writes. If it waits for "
                "something that it started, start that in one step and wait for it in the next."
            )
        # The sender may be the row's own, and someone may mend it.
        by_job = by_job or getattr(signal, "code", None) == "SES_SENDER_UNVERIFIED"
        if is_idle and isinstance(error, Interrupted) and not journal.is_replay:
            # The function keeps its own place with its writes, and must see them to get any further.
            turn.journal.drop(scope.key)
            turn.warn(
                "A row kept raising Interrupted after its writes, so it was started anew. If they took it out of the "
                "filter, it is missing from the counts."
            )
        elif (
            is_idle
            or (by_job and not isinstance(error, Hold | Interrupted))
            or isinstance(signal.__cause__, SetupError)
        ):
            turn.journal.read_afresh_next_time(journal, scope.key)
    return signal


def _timed_out(scope: RowScope) -> BaseException:
    control, limit = scope.control, scope.control.row_timeout
    if scope.deadline >= control.deadline:
        # The turn ran out before the row's own limit. Unless the row had the turn to itself, it gets another.
        if control.has_short_budget or not scope.first_at:
            return TurnEnd()
        if (limit := control.deadline - scope.first_at) < control.budget / 2:
            return control.out_of_time()
    return EachturnError(
        f"The row took more than {round(limit, 2):g} seconds. Give its slow calls time-outs, "
        "or raise @job(row_timeout=, timeout=).",
        code="JOB_ITEM_TIMEOUT",
    )
