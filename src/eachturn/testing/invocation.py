"""One invocation of the function: its Lambda context, whether it still lives, its clock, and its answer."""

import contextvars
import signal
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NoReturn

import time_machine

from eachturn._model.encoding import codec
from eachturn._store.runtime import Clock
from eachturn.errors import ProcessEnded

INVOCATION: contextvars.ContextVar["Invocation | None"] = contextvars.ContextVar("invocation")
_IN_TIMER = contextvars.ContextVar("in_timer", default=False)
_SLOW = 0.1


class Killed(ProcessEnded):
    """Unwinds an invocation that was killed. On Lambda its process would be gone."""


@dataclass
class LambdaContext:
    """As much of Lambda's context as the entry point reads. A job never sees it."""

    deadline: float
    client_context: object = None
    aws_request_id: str = field(default_factory=lambda: str(uuid.uuid4()))

    def get_remaining_time_in_millis(self) -> int:
        return max(0, int((self.deadline - time.time()) * 1000))


@dataclass(eq=False)
class Invocation:
    context: LambdaContext
    hop: int
    """Its place in a chain of invocations, which Lambda's recursion limit counts."""
    killed: bool = False
    was_frozen: bool = False
    test_error: BaseException | None = None
    """What one of the test's own callbacks raised while the function ran."""
    timers: deque[Callable[[], object]] = field(default_factory=deque)

    slow_timers: list[tuple[float, Callable[[], object]]] = field(default_factory=list)

    def run_timers(self, waited: float = 0) -> None:
        """Runs the timers that are set now. Any that they set in turn wait for the next time."""
        if waited and not _IN_TIMER.get():
            timers, self.slow_timers = self.slow_timers, []
            self.timers += (timer for seconds, timer in timers if seconds <= waited)
            self.slow_timers += (one for one in timers if one[0] > waited)
        for _ in range(0 if _IN_TIMER.get() else len(self.timers)):
            with suppress(IndexError), own_alarm():
                self.timers.popleft()()

    def kill(self) -> NoReturn:
        self.killed = True
        raise Killed

    def check_alive(self) -> None:
        # A frozen worker may outlive the function's timeout, so that a test can show that its late writes are harmless.
        if self.killed or (time.time() > self.context.deadline and not self.was_frozen):
            self.kill()


def run_timers(waited: float = 0) -> None:
    if invocation := INVOCATION.get(None):
        invocation.run_timers(waited)


@contextmanager
def own_alarm() -> Iterator[None]:
    """Suspends the alarm. A nested invocation or a timer must neither hear nor cancel the outer invocation's."""
    if not hasattr(signal, "SIGALRM") or threading.current_thread() is not threading.main_thread():
        yield
        return
    timer = signal.setitimer(signal.ITIMER_REAL, 0)
    handler = signal.getsignal(signal.SIGALRM)
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, handler)
        signal.setitimer(signal.ITIMER_REAL, *timer)


class MovableClock(Clock):
    """A ticking clock that a test can move forward. A wait moves it at once.

    The engine's timers do not follow real time, so that a test meets the same calls in the same order each time.
    Python code counts as instant, and all else as slow: a timer runs before its invocation's next call or wait.
    One that is set for longer than a call takes runs only at a wait that is as long.
    """

    def __init__(self, start: datetime) -> None:
        if start.tzinfo is None:
            raise ValueError(f"now={start!r} has no time zone. Give it one, such as tzinfo=UTC.")
        self.hurry_while: list[Callable[[], bool]] = []
        """While one of these holds, a timer runs as soon as it is set."""
        self._travel = time_machine.travel(start.timestamp(), tick=True)
        self._lock = threading.RLock()
        self._skipped = 0.0

    def __enter__(self) -> None:
        self._traveller = self._travel.start()

    def __exit__(self, *_: object) -> None:
        self._travel.stop()

    def advance(self, seconds: float) -> None:
        if seconds < 0:
            raise ValueError(f"The clock cannot move by {seconds} seconds: it only goes forward.")
        run_timers(seconds)
        self._skip(seconds)

    def advance_to(self, when: float) -> None:
        run_timers(when - time.time())
        with self._lock:
            self._skip(max(0.0, when - time.time()))

    def _skip(self, seconds: float) -> None:
        with self._lock:
            self._traveller.shift(seconds)
            self._skipped += seconds

    def elapsed(self) -> float:
        return self._skipped

    def sleep_until(self, when: float) -> None:
        self.advance_to(when)

    def call_later(self, seconds: float, function: Callable[[], object]) -> None:
        context = contextvars.copy_context()
        context.run(_IN_TIMER.set, True)
        if invocation := INVOCATION.get(None):
            is_hurried = any(condition() for condition in self.hurry_while)
            if seconds < _SLOW or is_hurried:
                invocation.timers.append(lambda: context.run(function))
            else:
                invocation.slow_timers.append((seconds, lambda: context.run(function)))
            if is_hurried:
                invocation.run_timers()

    def set(self, when: float) -> None:
        """Moves the clock in either direction, to go back to a snapshot."""
        with self._lock:
            self._traveller.shift(when - time.time())


def iso(when: float) -> str:
    return codec.iso(datetime.fromtimestamp(when, UTC))


class Record(dict[str, Any]):
    """An answer or a stored item: a dict whose keys are attributes too, at any depth.

    A run prints as one line, with its status, counts and error. Its `repr` has every field.
    """

    def __str__(self) -> str:
        if not self.keys() >= {"job", "run", "status", "summary"}:
            return repr(self)
        line = f"{self.job} {self.run} is {self.status}: {self.summary}"
        if error := self.get("error"):
            line += f". {error['code']}: {error['message']}"
        return " ".join(line.splitlines())

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"This record has no {name!r}. It has: {', '.join(sorted(self))}.")
        return self[name]


def as_record(value: Any) -> Any:
    if isinstance(value, dict):
        return Record({key: as_record(item) for key, item in value.items()})
    if isinstance(value, list):
        return [as_record(item) for item in value]
    return value
