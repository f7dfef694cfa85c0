"""Judging a row whose function raised or met trouble: it is done, it has failed, or it has ended the turn."""

from __future__ import annotations

from eachturn._engine.hooks import Hooks
from eachturn._engine.job_errors import decline_code, explain, frames, raised_by_job
from eachturn._engine.loop import Loop
from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import cut
from eachturn._model.limits import MESSAGE_BYTES, NAME_BYTES
from eachturn._model.run import Failure, PassedOver
from eachturn.errors import (
    EachturnError,
    Hold,
    Interrupted,
    PassOver,
    RowDiverged,
    RowUnfinished,
    SetupError,
    Signal,
    TimeUp,
    TurnEnd,
)


def review(scope: RowScope, error: BaseException | None, loop: Loop) -> BaseException | PassedOver | None:
    """Returns why the row is not done, or None if it is. Raises a signal if it is unfinished and the turn is over."""
    not_the_rows = isinstance(error, SetupError | Signal) and not isinstance(error, TimeUp | PassOver)
    if error is not None and (not_the_rows or not raised_by_job(error)):
        raise _leave_in_flight(scope, error)
    if (scope.halted or scope.control.lost_a_call) and scope.control.end_signal:
        raise _leave_in_flight(scope, scope.control.end_signal)
    if scope.expired:
        if isinstance(error := _timed_out(scope), Signal):
            raise _leave_in_flight(scope, error, by_job=False)
    elif error is None and scope.has_history:
        scope.history.check_finished()
    refusal = scope.history.failure if scope.has_history else None
    if isinstance(refusal, PassOver) and not scope.doubts:
        return PassedOver(refusal.reason)
    doubt = next(iter((scope.doubts or {}).values()), None)
    raised, error = error, doubt if isinstance(refusal, PassOver) else refusal or doubt or error
    if error is None:
        return None
    # Running an IterableJob's item again would not help one that went on after a doubt, or that the engine refused.
    is_final = raised is None or isinstance(raised, PassOver) or isinstance(error, RowDiverged | RowUnfinished)
    if not (loop.options.skips_failures or is_final):
        raise _leave_in_flight(scope, error)
    return error


def reported(scope: RowScope, error: BaseException, loop: Loop, key: str) -> Failure:
    """Logs that the row with this key has failed, tells the app's hook, and returns the failure."""
    code, message = explain(error)
    uid, whole = (loop.rows or loop.source).describe(key)
    cause = cut(code, NAME_BYTES), cut(message, MESSAGE_BYTES), decline_code(error)
    failure = Failure(loop.name, cut(uid, MESSAGE_BYTES), whole, *cause)
    place = {"job": scope.turn.info.job, "run": scope.turn.info.run, "step": failure.step, "row": failure.uid}
    scope.runtime.log.warning("row.failed", extra=place | {"code": failure.code, "at": frames(error)[1:]})
    scope.turn.state(Hooks).row_failed(scope, failure.uid, failure.code, error)
    return failure


def _leave_in_flight(scope: RowScope, error: BaseException, *, by_job: bool = True) -> Signal:
    """Ends the turn with the row unfinished. It is replayed later, unless that could only end the same way."""
    scope.ended_turn_itself = by_job = by_job and not scope.halted
    signal, turn = scope.end_turn(error), scope.turn
    if not scope.has_history:
        return signal
    history, waits = scope.history, by_job and isinstance(error, Hold | Interrupted)
    turn.left_something_open |= scope.leaves_something_open
    is_idle = waits and history.resumed and not history.acted
    # The sender may be the row's own, and someone may mend it.
    is_mendable = getattr(signal, "code", None) == "SES_SENDER_UNVERIFIED" or isinstance(signal.__cause__, SetupError)
    if is_idle and must_see_its_writes(scope, error):
        turn.journal.keep_for_retry(history, scope.key, history.for_fresh_start())
    elif is_idle or is_mendable or (by_job and not waits):
        turn.journal.keep_for_retry(history, scope.key, history.for_retry())
    elif waits:
        history.ask_again_after_wait()
    return signal


def must_see_its_writes(scope: RowScope, signal: BaseException) -> bool:
    """Whether a function that has ended the turn again, with no new act, is to start anew with its writes visible.

    That is so only for `Interrupted`. After each `Hold` of an outage, the function would otherwise move on a step.
    """
    history = scope.history
    if history.keeps_its_place_in_writes and isinstance(signal, Hold):
        remedy = "start that in one step and wait in the next" if scope.step else "read that with live=True"
        scope.turn.warn(
            f"{history.subject} keeps raising Hold, and runs each time as if it had not yet made its writes. If it "
            f"waits for something that it started, {remedy}."
        )
    elif history.keeps_its_place_in_writes:
        more = " If they took it out of the filter, it is missing from the counts." if scope.step else ""
        scope.turn.warn(f"{history.subject} kept raising Interrupted after its writes, so it was started anew.{more}")
    return history.keeps_its_place_in_writes and isinstance(signal, Interrupted)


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
