"""A turn from end to end: claim the run, call its handler from the top, release it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, TypeVar

from msgspec.structs import replace

from eachturn._api import iterable, loader
from eachturn._api.context import Context
from eachturn._commands.code_version import code_version
from eachturn._effects.email.reputation import HarmfulMail, MailWatch
from eachturn._effects.email.ses_events import record_report
from eachturn._effects.protocol import EXECUTOR, Executor
from eachturn._engine import narrowing
from eachturn._engine.checkpoints import Checkpointer, NoCheckpoints
from eachturn._engine.deadlines import Time, classify
from eachturn._engine.hooks import Hooks
from eachturn._engine.job_errors import explain, frames, line_in_job, refuse_deferred
from eachturn._engine.limiter import LimitReached
from eachturn._engine.planning import HeldBack, planner_of
from eachturn._engine.review import must_see_its_writes
from eachturn._engine.turn import Turn, begin_turn
from eachturn._maintenance.follow_up import follow_up
from eachturn._model import transitions
from eachturn._model.encoding.codec import cut, from_json, jsonable, size, to_wire
from eachturn._model.entries import new_id
from eachturn._model.limits import HOLD_INTERVAL, MAX_CHAIN, RESULT_BYTES
from eachturn._model.run import Error, JournalState, Progress, Run, Status
from eachturn._model.transitions import Failed, More, Outcome, Returned
from eachturn._store import legacy, starts
from eachturn._store.aws_errors import is_throttled
from eachturn._store.overlap import Overlap
from eachturn._store.runtime import Runtime
from eachturn.errors import (
    BadEvent,
    EachturnError,
    Hold,
    Interrupted,
    LeaseLost,
    SetupError,
    StopRun,
    StoreUnavailable,
    TurnEnd,
    Vanish,
)

T = TypeVar("T")

_THROTTLE_WAIT = 1


def take_turn(runtime: Runtime, run: Run, seq: int, time: Time) -> Run | None:
    """Takes one turn and returns the run as it left it. None if the turn was not due, or another has taken over."""
    if run.gated and transitions.is_due(run, seq, runtime.now()):
        try:
            passed = Overlap(runtime).through_gate(run if run.began_at else as_declared(runtime, run, time))
        except BadEvent as refused:
            return _stop(runtime, run, Error.of(refused.refusal.code, refused.refusal.reason))
        if passed is None:
            return None
        run = passed
    elif run.gated:
        runtime.log.info("nudge.dropped", job=run.job, run=run.run, seq=seq)
        return None
    store, lease, now = runtime.stores.runs, new_id(), runtime.now()
    facts = {
        "announces": starts.announces(runtime, run),
        "code_version": code_version(runtime, run),
        "request_id": runtime.request_id,
    }
    deadline = datetime.fromtimestamp(min(now.timestamp() + run.policy.timeout, time.until), UTC)
    claimed = store.change(
        run, lambda stored: transitions.claimed(replace(legacy.converted(stored), **facts), seq, lease, deadline, now)
    )
    if claimed is None:
        runtime.log.info("nudge.dropped", job=run.job, run=run.run, seq=seq)
        return None
    turn = begin_turn(runtime, claimed, time, Checkpointer)
    if claimed.is_plan:
        return _run_claimed(turn, lease, seq, time)
    hooks = turn.scope.state(Hooks)
    # Importing the app runs its code. If that fails, loading the handler says why.
    with turn.running_job_code(), suppress(Exception):
        hooks.app = runtime.app
    with hooks.turn_span(turn.scope):
        return _run_claimed(turn, lease, seq, time)


def _run_claimed(turn: Turn, lease: str, seq: int, time: Time) -> Run | None:
    runtime, claimed = turn.runtime, turn.run
    with turn.running_job_code():
        with turn.handler_scope.shielded():
            turn.progress.recover()
            turn.journal.writer.delete_waste(claimed)
        turn.checkpoints.follow_parent()
        if not claimed.is_plan:
            _count_turn(runtime)
    outcome = _plan_turn(turn) if claimed.is_plan else run_handler(turn, Executor())
    if isinstance(turn.control.end_signal, Vanish):
        turn.journal.writer.close()
        return None
    outcome, released = _release(turn, lease, outcome, time)
    if released is None:
        runtime.log.warning("turn.superseded", job=claimed.job, run=claimed.run, seq=seq)
        return None
    # A queued run's next turn closes its shares in the write that reserves new ones, as can a run that needs room.
    if released.journal is not JournalState.KILLED and released.status is not Status.QUEUED:
        turn.limiter.close(released.own_usage)
    done, failed, number = released.done - claimed.done, released.failed - claimed.failed, turn.scope.info.turn
    runtime.log.info(
        "turn.ended", job=claimed.job, run=claimed.run, turn=number, status=released.status, done=done, failed=failed
    )
    if claimed.is_plan:
        return released
    runtime.measure(
        claimed.job, Turns=1, TurnsFailed=int(isinstance(outcome, Failed)), RowsDone=done, RowsFailed=failed
    )
    if isinstance(outcome, Failed):
        error = turn.control.end_signal
        raised = (error.__cause__ or error) if error else EachturnError(outcome.error.message, code=outcome.error.code)
        turn.scope.state(Hooks).turn_failed(turn.scope, outcome.error.code, raised)
    return released


def _plan_turn(turn: Turn) -> Outcome:
    """Calls the handler dry. Someone waits for a plan, so it skips delays, and stops at the job's first error."""
    from eachturn._effects.planned import PlanExecutor

    planner = planner_of(turn.scope)
    assert planner is not None
    executor = PlanExecutor(planner)
    with executor.watching(turn.control):
        outcome = run_handler(turn, executor)
    executor.close(turn.scope)
    if isinstance(outcome, Returned) or (isinstance(outcome, More) and outcome.position is not None):
        planner.add(turn.handler_scope.state(HeldBack))
    if isinstance(outcome, More):
        return replace(outcome, delay=0)
    if isinstance(outcome, Failed) and not isinstance(turn.control.end_signal, StoreUnavailable):
        return replace(outcome, final=True)
    return outcome


def _release(turn: Turn, lease: str, outcome: Outcome, time: Time) -> tuple[Outcome, Run | None]:
    """Stores what the turn owes and gives up its lease. Returns how the turn ended, and the run as it was saved.

    It waits out a throttle, since only this process knows the outcomes of the turn's last calls.
    """
    runtime, store = turn.runtime, turn.runtime.stores.runs
    until = min(time.until, turn.control.deadline + transitions.LEASE_MARGIN.total_seconds() / 2)

    def close() -> Progress:
        turn.journal.close(superseded=isinstance(turn.control.end_signal, LeaseLost))
        if isinstance(turn.control.end_signal, LeaseLost):
            raise LeaseLost
        return turn.checkpoints.progress_to_save(next_turn_follows=isinstance(outcome, More) and not outcome.delay)

    progress = None
    try:
        # Half of the time is left for the write that holds the run.
        progress = _despite_throttles(runtime, (runtime.clock() + until) / 2, close)
    except (StoreUnavailable, LeaseLost) as error:
        outcome = _outcome(turn, error)

    def transition(stored: Run) -> Run | None:
        if progress is None:
            return transitions.abandoned(stored, lease, outcome, runtime.now(), gave_up=True)
        return transitions.released(stored, lease, progress, outcome, runtime.now())

    return outcome, _despite_throttles(runtime, until, lambda: store.change(turn.run, transition))


def _despite_throttles(runtime: Runtime, until: float, write: Callable[[], T]) -> T:
    while True:
        try:
            return write()
        except StoreUnavailable as error:
            if not is_throttled(error) or runtime.clock() + _THROTTLE_WAIT >= until:
                raise
        runtime.sleep_until(runtime.clock() + _THROTTLE_WAIT)


def _count_turn(runtime: Runtime) -> None:
    if (limit := runtime.settings.turns_per_day) and not runtime.stores.log.count_turn_if_under(limit, runtime.now()):
        reason = f"The stack has taken its {limit:,} turns for today (UTC). Raise TurnsPerDay to go on sooner."
        raise Hold(HOLD_INTERVAL, reason, code="TURNS_PER_DAY")


def _stop(runtime: Runtime, run: Run, error: Error) -> Run | None:
    now = runtime.now()
    return runtime.stores.runs.change(
        run, lambda one: transitions.stopped(one, error, now) if one.seq == run.seq else None
    )


def as_declared(runtime: Runtime, run: Run, time: Time) -> Run:
    """Gives a new run its handler's policy and lock, or refuses its parameters.

    If the handler cannot be imported, the run keeps the defaults, and its first turn reports the error.
    """
    refused = None
    with begin_turn(runtime, run, time, NoCheckpoints).running_job_code():
        spec = loader.load(runtime, run.handler)
        try:
            return spec.applied_to(run)
        except BadEvent as error:
            refused = error
    if refused:
        raise refused
    return run


def _stop_endless_chain(run: Run) -> None:
    if run.depth > MAX_CHAIN and run.started_by and run.parent is None and not run.resumes:
        raise StopRun(
            f"{MAX_CHAIN} runs in succession have each been started by the one before, and the last, of "
            f"{run.started_by[0]!r}, started this one. It has done nothing yet. If the chain would never end, cancel "
            "this run. Otherwise resume it, for as many again. To repeat a job's work, return ctx.job.next instead.",
            code="JOB_CHAIN_TOO_LONG",
        )


class _NotApproved(TurnEnd):
    def __init__(self, outcome: Outcome) -> None:
        super().__init__()
        self.outcome = outcome


def _require_approval(turn: Turn) -> None:
    from eachturn._commands.approval_gate import why_not_approved

    if outcome := why_not_approved(turn):
        raise _NotApproved(outcome)


def run_handler(turn: Turn, executor: Executor) -> Outcome:
    outcome, has_called, token = None, False, EXECUTOR.set(executor)
    try:
        with turn.running_job_code():
            turn.control.raise_if_ended()
            with turn.handler_scope.shielded():
                turn.open_handler()
            spec = loader.load(turn.runtime, turn.run.handler)
            turn.checkpoints.adopt(spec.policy)
            with turn.handler_scope.shielded():
                if spec.policy.approval and not turn.is_dry:
                    _require_approval(turn)
                turn.begin_limits(spec.policy)
                if turn.run.lease and not turn.is_dry:
                    turn.scope.state(MailWatch).begin(turn.run, turn.checkpoints.parent, spec.policy.limits)
            _stop_endless_chain(turn.run)
        # Entered again, so that the alarm is set by the handler's own limits.
        with turn.running_job_code():
            turn.control.raise_if_ended()
            has_called = True
            outcome = _call(turn, spec)
    finally:
        EXECUTOR.reset(token)
    if turn.control.end_signal is not None:
        outcome = None
    # This also closes the turn to any thread that the job has left running.
    scope, history = turn.handler_scope, turn.journal.handler
    signal = scope.end_turn(Interrupted())
    is_idle = history.resumed and not (history.acted or turn.progress.progressed)
    if outcome is not None:
        turn.keep_counts()
    elif (
        is_idle
        and scope.ended_turn_itself
        and isinstance(signal, Hold | Interrupted)
        and must_see_its_writes(scope, signal)
    ):
        history.start_afresh()
        turn.keep_counts()
    for doubt in (scope.doubts or {}).values():
        turn.scope.warn(f"Outside any row: {doubt}")
    turn.progress.doubts += bool(scope.doubts or history.failure or turn.scope.left_something_open)
    outcome = outcome or _outcome(turn, signal)
    return replace(outcome, has_called=has_called) if isinstance(outcome, More) else outcome


def _outcome(turn: Turn, error: BaseException) -> Outcome:
    if isinstance(error, HarmfulMail):
        return error.outcome
    if isinstance(error, _NotApproved):
        return error.outcome
    if isinstance(error, LimitReached):
        return turn.limiter.outcome(error.needed, turn.run_so_far.own_usage)
    outcome, info = classify(error, progressed=turn.progress.progressed), turn.scope.info
    if isinstance(outcome, Failed):
        at = frames(error.__cause__ or error)
        turn.runtime.log.error("turn.failed", job=info.job, run=info.run, code=outcome.error.code, at=at)
        return replace(outcome, at=line_in_job(error.__cause__ or error, turn.runtime.settings.app))
    return outcome


def _parameters(turn: Turn, spec: loader.JobSpec) -> Any:
    """Returns what the handler is given. Its defaults are saved first, so that a kill cannot change them."""
    given = from_json(turn.run.data)
    try:
        params = spec.parameters(given, turn.run.job, is_new=False)
    except BadEvent as error:
        remedy = "Deploy a version of the job that takes this run's parameters and resume, or cancel the run."
        raise StopRun(f"{error.refusal.reason} {remedy}", code=error.refusal.code) from None
    if spec.declaration.params is None:
        return params
    from eachturn._model.params import Defaults

    defaults = Defaults(turn.run.defaults)
    params = defaults.applied(params, given)
    turn.checkpoints.save_defaults(defaults.stored)
    if defaults.too_large:
        turn.scope.warn(
            f"The default of `{defaults.too_large[0]:.100}` did not fit in the run's record, so it may differ between "
            "turns. Work it out in the handler instead."
        )
    return params


def _call(turn: Turn, spec: loader.JobSpec) -> Outcome:
    handler, ctx, data = spec.handler, Context(turn, loader.start), _parameters(turn, spec)
    if isinstance(handler, type) and issubclass(handler, iterable.IterableJob):
        returned = iterable.execute(handler, turn, ctx, data)
    else:
        returned = refuse_deferred(handler({} if data is None else data, ctx), "The handler")
    turn.control.raise_if_ended()
    turn.progress.refuse_unfinished("returned")
    turn.journal.handler.check_finished()
    if turn.journal.handler.failure:
        raise turn.journal.handler.failure
    if isinstance(returned, More):
        return narrowing.next_position(turn, returned)
    if turn.progress.gave_position:
        raise SetupError("The handler called ctx.job.next and did not return it. Write `return ctx.job.next(...)`.")
    narrowing.account_for_failed_rows(turn)
    narrowing.warn_of_missing_rows(turn)
    return Returned(_storable(turn, returned))


def _storable(turn: Turn, returned: Any) -> Any:
    """Returns the handler's result in a form that can be stored. The work is done, so this never fails the turn."""
    with suppress(Exception):
        as_text: list[str] = []
        result = jsonable(returned, exact=True, as_text=as_text)
        to_wire({"result": result})
        if size(result) <= RESULT_BYTES:
            if as_text:
                turn.scope.warn(f"The handler's result holds a {as_text[0]}, which is kept as text. Return plain data.")
            return result
    turn.scope.warn(
        f"The handler's result is past {RESULT_BYTES:,} bytes or cannot be stored. Its start is kept as text."
    )
    with suppress(Exception):
        return cut(repr(returned), 1_000)
    return cut(f"<{type(returned).__name__}>", 1_000)


def take_nudges(runtime: Runtime, time: Time, bodies: Mapping[str, str]) -> list[str]:
    """Takes the turn that each SQS message asks for. Returns the ids of the messages that failed, for SQS to retry."""
    refused = []
    for taken, (message_id, body) in enumerate(bodies.items()):
        try:
            if (nudge := starts.parse_nudge(body)).report:
                record_report(runtime, nudge.report)
            else:
                _take_nudge(runtime, Time(time.until, spare=taken > 0), nudge)
        except Exception as error:
            code, message = explain(error)
            reason = message if isinstance(error, EachturnError) else None
            runtime.log.error("nudge.refused", message_id=message_id, code=code, reason=reason)
            refused.append(message_id)
    return refused


def _take_nudge(runtime: Runtime, time: Time, nudge: starts.Nudge) -> None:
    run = runtime.stores.runs.read(nudge.job, nudge.run)
    if run is None:
        runtime.log.warning("nudge.dropped", job=nudge.job, run=nudge.run, seq=nudge.seq)
    elif released := take_turn(runtime, run, nudge.seq, time):
        follow_up(runtime, released)
