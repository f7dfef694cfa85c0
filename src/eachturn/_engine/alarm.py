"""Interrupting a job's own code when its row or its turn is out of time."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from eachturn._engine.deadlines import TurnControl
from eachturn._engine.scope import CURRENT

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
