"""The parts of one turn, put together, and the alarm that interrupts a job's own code when it is out of time."""

from __future__ import annotations

import logging
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import asdict, replace

from eachturn._engine.checkpoints import Checkpointer
from eachturn._engine.deadlines import Time, TurnControl
from eachturn._engine.handler_history import Route
from eachturn._engine.journal import TurnJournal
from eachturn._engine.limiter import Limiter
from eachturn._engine.planning import begin_plan
from eachturn._engine.progress import ProgressTracker
from eachturn._engine.scope import CURRENT, RowScope, RunInfo, TurnScope, Warnings
from eachturn._model.jobs import Policy
from eachturn._model.run import Run, Trigger
from eachturn._store import legacy
from eachturn._store.runtime import Runtime

_SOON = 0.05
_AGAIN = 0.5


@contextmanager
def alarm(control: TurnControl) -> Iterator[None]:
    """One timer serves every row: when it rings early for the row in flight, it is set again for what is left.

    Signals reach only the main thread. Anywhere else, limits are enforced at the next sdk call.
    """
    if not _is_main_thread() or not hasattr(signal, "setitimer"):
        yield
        return

    earlier = signal.getsignal(signal.SIGALRM), signal.getitimer(signal.ITIMER_REAL)
    _set(control)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)
        signal.setitimer(signal.ITIMER_REAL, *earlier[1])
        signal.signal(signal.SIGALRM, earlier[0])


def take_back(control: TurnControl) -> None:
    """Sets the timer again if the job's code used it for a time-out of its own. The process has only the one."""
    if hasattr(signal, "setitimer") and signal.getitimer(signal.ITIMER_REAL)[1] != _AGAIN and _is_main_thread():
        _set(control)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _set(control: TurnControl) -> None:
    def ring_in(seconds: float) -> None:
        # It repeats, for code that swallows what it raises.
        signal.setitimer(signal.ITIMER_REAL, seconds, _AGAIN)

    def ring(*_: object) -> None:
        scope = CURRENT.get(None)
        left = (scope.deadline if scope else control.deadline) - control.clock()
        if left > 0 or scope is None or scope.shield:
            ring_in(min(left, control.row_timeout) if left > 0 else _SOON)
            return
        ring_in(min(_AGAIN, control.row_timeout))
        raise scope.expire()

    signal.signal(signal.SIGALRM, ring)
    ring_in(max(_SOON, min(control.deadline - control.clock(), control.row_timeout)))


class Turn(Struct, frozen=True):
    scope: TurnScope
    control: TurnControl
    handler_scope: RowScope
    progress: ProgressTracker
    checkpoints: Checkpointer

    @property
    def run(self) -> Run:
        return self.checkpoints.run

    @property
    def runtime(self) -> Runtime:
        return self.scope.runtime

    @property
    def journal(self) -> TurnJournal:
        return self.scope.journal

    @property
    def is_dry(self) -> bool:
        return self.scope.info.is_dry

    def open_handler(self) -> None:
        """Reads the handler's history. Call it once the steps are as the journal shows them."""
        parent, progress = self.checkpoints.parent, self.progress
        progress.steps = {name: step for name, step in progress.steps.items() if not legacy.awaits_on_start(step)}
        first = parent or self.run
        if first.parent:
            first = self.runtime.stores.runs.read(first.job, first.first_run) or first
        route = Route.of(self.run, list(progress.steps.values()), parent)
        self.journal.open_handler(replace(route, is_for_some_rows=first.is_for_some_rows), parent)

    @property
    def run_so_far(self) -> Run:
        """The run with the progress that is not saved yet."""
        return replace(self.run, **asdict(self.progress.snapshot()))

    @property
    def limiter(self) -> Limiter:
        return self.scope.state(Limiter)

    def begin_limits(self, policy: Policy) -> None:
        """Puts the turn under the limits that are deployed now. Call it once the journal has been taken over."""
        if policy.limits or policy.canary or policy.approval or self.run.planned is not None:
            run = self.checkpoints.with_usual_usage(replace(self.run_so_far, policy=policy))
            parent, deadline = self.checkpoints.parent, self.control.deadline
            self.limiter.begin(self.runtime, run, parent, deadline=deadline, is_dry=self.is_dry)

    def keep_counts(self) -> None:
        """Moves what the handler has counted into the run's totals. Until then, a later turn would count it again."""
        self.progress.count_outside_rows(self.handler_scope.counts or {})
        self.handler_scope.counts = None

    @contextmanager
    def each_turn(self) -> Iterator[None]:
        """Surrounds code whose acts and counts are meant for every turn."""
        scope = self.handler_scope
        pending, scope.counts = scope.counts, None
        try:
            with scope.running("every_turn"):
                yield
        finally:
            self.keep_counts()
            scope.counts = pending

    @contextmanager
    def running_job_code(self) -> Iterator[None]:
        """Puts the code inside under the turn's limits. Whatever it raises ends the turn, and goes no further."""
        scope = self.handler_scope
        token = CURRENT.set(scope)
        try:
            with alarm(self.control):
                try:
                    scope.lower_shield()
                    yield
                finally:
                    scope.raise_shield()
        except BaseException as error:
            scope.ended_turn_itself |= not scope.halted
            scope.end_turn(self.scope.journal.handler.explained(error))
        finally:
            CURRENT.reset(token)


def begin_turn(
    runtime: Runtime,
    run: Run,
    time: Time,
    checkpointer: Callable[[Run, RowScope, ProgressTracker], Checkpointer],
    *,
    dry: bool = False,
) -> Turn:
    info = RunInfo(
        job=run.job,
        run=None if run.trigger is Trigger.TRY else run.run,
        first_run=run.first_run,
        run_uid=run.run_uid if run.lane is None else run.origin,
        origin=run.origin,
        org=run.org,
        turn=run.turns + 1,
        seq=run.seq,
        nexts=run.nexts,
        lanes=1 if run.lane is None else run.steps[-1].lanes,
        expires_at=run.expires_at,
        resend_before=run.resend_before,
        changed=run.changed,
        is_dry=dry or run.is_plan,
        stores_guards_at_once=run.trigger is Trigger.TRY or (run.policy.lets_runs_share_rows and not run.is_plan),
    )
    warnings = Warnings(run.warnings)
    journal = TurnJournal(runtime, run, is_stored=info.run is not None, dry=dry, warn=warnings.add)
    scope = TurnScope(runtime, info, journal, warnings, run.unanswered)
    if run.is_plan:
        begin_plan(run, scope)
    control = TurnControl(runtime, time, run.policy)
    handler_scope, progress = RowScope(scope, control), ProgressTracker(run, scope)
    runtime.log.addFilter(_name_the_row)
    return Turn(scope, control, handler_scope, progress, checkpointer(run, handler_scope, progress))


def _name_the_row(record: logging.LogRecord) -> bool:
    if (scope := CURRENT.get(None)) is not None:
        info = scope.turn.info
        record.__dict__.update(job=info.job, run=info.run, turn=info.turn, request_id=scope.runtime.request_id)
        if scope.step:
            record.__dict__.update(step=scope.step.name, row=scope.uid)
    return True
