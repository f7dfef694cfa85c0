"""When a job's code must stop. Deadlines, shields and the signal that ends a turn are assigned only here."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from msgspec import Struct

from eachturn._engine.job_errors import explain, raised_by_job
from eachturn._model.jobs import Policy
from eachturn._model.run import Error
from eachturn._model.transitions import Failed, Held, More, Outcome, Returned, Split
from eachturn._store.aws_errors import is_throttled
from eachturn._store.runtime import Runtime
from eachturn.errors import (
    AwaitLanes,
    FailTurn,
    Hold,
    Interrupted,
    LaneEnd,
    LeaseLost,
    Signal,
    StopRun,
    StoreUnavailable,
    TimeUp,
    TurnEnd,
)


class Time(Struct, frozen=True):
    """How long the invocation may still work. `spare` is time left over from other turns: running out is no fault."""

    until: float
    spare: bool = False


class TurnControl:
    """A turn's time limits, and the signal that ends it."""

    def __init__(self, runtime: Runtime, time: Time, policy: Policy) -> None:
        self.clock = runtime.clock
        self.sleep_until = runtime.sleep_until
        self.started = self.clock()
        self.end_signal: Signal | None = None
        # No row may go on, not even one that has acted.
        self.is_closed = False
        # A thread of the job's own was refused a call. It may have worked for any row in flight, so none is done.
        self.lost_a_call = False
        # Whether a pause or a cancel stops the rows that have not acted. It may read the run.
        self.halts_rows: Callable[[], bool] = lambda: False
        self._time = time
        self.set_limits(policy)

    def set_limits(self, policy: Policy) -> None:
        self.budget = max(0, min(policy.timeout, self._time.until - self.started))
        self.has_short_budget = self._time.spare and self.budget < policy.timeout
        self.deadline = self.started + self.budget
        self.row_timeout = policy.row_timeout
        # No row starts after this, so that the last one has its time.
        self.last_row_start_at = self.deadline - min(policy.row_timeout, self.budget / 2)

    def out_of_time(self) -> Signal:
        remedy = "Raise @job(timeout=) or the function's own, or move the slow work into a loop."
        timed_out = FailTurn(f"The turn passed its {self.budget:.0f} seconds. {remedy}", code="JOB_TIMEOUT")
        return Interrupted() if self.has_short_budget else timed_out

    def end_turn(self, error: BaseException) -> Signal:
        """Decides how the turn ends, whatever the handler does next, and returns the signal to raise.

        The first signal stands, unless the lease is lost. An error that is ending the process is raised again.
        """
        if not raised_by_job(error):
            self.end_signal, self.is_closed = self.end_signal or Interrupted(), True
            raise error
        self.is_closed |= isinstance(error, LeaseLost)
        if self.end_signal is None or isinstance(error, LeaseLost):
            self.end_signal = error if isinstance(error, Signal) else _as_failure(error)
        return self.end_signal

    def raise_if_ended(self) -> None:
        if self.end_signal is not None:
            raise self.end_signal

    @contextmanager
    def reopened(self, signal: Signal) -> Iterator[None]:
        """Lets a job's last hooks use the sdk after `signal` ended the turn. They can change that end to a failure."""
        if not isinstance(self.end_signal, LeaseLost):
            self.end_signal = None
        try:
            yield
        finally:
            if isinstance(signal, FailTurn):
                self.end_signal = signal
        self.end_turn(signal)


def throttled() -> Hold:
    return Hold(30, "DynamoDB is throttling the job's calls.", code="TABLE_THROTTLED")


def _as_failure(error: BaseException) -> Signal:
    code, message = explain(error)
    is_busy = isinstance(error, StoreUnavailable) and is_throttled(error)
    failure: Signal = throttled() if is_busy else FailTurn(message, code=code)
    failure.__cause__ = error
    return failure


def classify(error: BaseException, *, progressed: bool = False) -> Outcome:
    """Turns whatever ended a turn into its outcome."""
    error = _as_failure(error) if isinstance(error, StoreUnavailable) else error
    match error:
        case AwaitLanes():
            return Split()
        case LaneEnd():
            return Returned(None)
        case TurnEnd():
            return More(error.delay)
        case Interrupted() | TimeUp():
            return More()
        case Hold():
            return Held(error.seconds, Error.of(*explain(error)), progressed)
    return Failed(Error.of(*explain(error)), final=isinstance(error, StopRun))


class TimeLimits:
    """The limits on one row's function or, with no deadline of its own, on the code outside the loops.

    One is made for every row, so what rarely changes is left at its class default.
    """

    # While above 0, time limits wait: eachturn's own bookkeeping is running, or a claimed call is unsettled.
    shield = 1
    # The row cannot be counted as done just because its function returned.
    needs_review = False
    # This code ended the turn, or was stopped by its end.
    halted = False
    expired = False
    # A row that has acted is let finish when another row ends the turn, so that it is not left half done.
    has_acted = False

    def __init__(self, control: TurnControl, started: float | None) -> None:
        self.control = control
        self._row_deadline = None if started is None else started + control.row_timeout

    @property
    def deadline(self) -> float:
        return min(self._row_deadline or self.control.deadline, self.control.deadline)

    def check(self, *, acts: bool = True) -> None:
        """Raises if the turn has ended or the row is out of time.

        Pass `acts=False` for a call with no side effect, which may go on after another thread ends the turn.
        """
        control = self.control
        if control.end_signal is not None:
            may_finish = (self.has_acted or not acts) and not (self.halted or control.is_closed)
            if self._row_deadline is None or not may_finish:
                raise self.end_turn(control.end_signal)
        if self.expired or control.clock() > self.deadline:
            raise self.expire()

    def end_turn(self, error: BaseException) -> Signal:
        self.needs_review = self.halted = True
        return self.control.end_turn(error)

    def expire(self) -> Signal:
        if self._row_deadline is None:
            return self.end_turn(self.control.out_of_time())
        self.needs_review = self.expired = True
        return TimeUp("The row has passed its time limit.")

    def wait_until(self, when: float) -> None:
        """Waits for a service. The wait is not the row's doing, so it does not count against the row's time."""
        if when >= self.control.deadline:
            raise self.end_turn(Interrupted())
        if self._row_deadline is not None:
            self._row_deadline += max(0, when - self.control.clock())
        self.control.sleep_until(when)
        self.check()

    def acquire(self, lock: threading.Lock) -> None:
        """Waits for another thread to release a lock. The wait does not count against the row's time."""
        began = self.control.clock()
        if not lock.acquire(timeout=max(0, self.control.deadline - began)):
            raise self.end_turn(Interrupted())
        if self._row_deadline is not None:
            self._row_deadline += self.control.clock() - began

    def lower_shield(self) -> None:
        """Call it just before the job's own code runs, and `raise_shield` just after."""
        self.shield = 0

    def raise_shield(self) -> None:
        self.shield = 1

    @contextmanager
    def shielded(self) -> Iterator[None]:
        self.shield += 1
        try:
            yield
        finally:
            self.shield -= 1

    @contextmanager
    def unshielded(self) -> Iterator[None]:
        """Lets time limits into a claimed call, which is the job's own code and could take for ever."""
        self.shield -= 1
        try:
            yield
        finally:
            self.shield += 1
