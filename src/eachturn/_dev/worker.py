"""The main thread's loop: it stands for Scheduler, the queue and the sweep."""

from __future__ import annotations

import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from datetime import UTC, datetime
from queue import Empty

from eachturn._dev.stack import DevStack

_IDLE_SECONDS = 0.1
_LOOK_SECONDS = 0.5
_ERRORS_KEPT = 5


class Worker:
    """`run` belongs to the main thread. Any thread may call the rest."""

    def __init__(self, stack: DevStack, look_at_files: Callable[[], object]) -> None:
        self._stack = stack
        self._look_at_files = look_at_files
        self._fired_until = stack.now
        self._looked_at = -float("inf")
        self._is_stopping = False

    @property
    def moving_to(self) -> datetime | None:
        when = self._stack._clock.moving_to
        return datetime.fromtimestamp(when, UTC) if when > time.time() else None

    def move_clock(self, to: datetime) -> None:
        """Has the waits skipped until then. Each schedule still fires on the way, and each run is worked."""
        self._stack._clock.moving_to = to.timestamp()

    def kill(self) -> bool:
        """Kills the turn under way at its next call. Returns False if there is none."""
        if turn := self._stack.turn:
            turn.killed = True
        return turn is not None

    def stop(self) -> None:
        self._is_stopping = True
        self.kill()

    def run(self) -> None:
        self._stack._clock.waits = True
        try:
            while not self._is_stopping:
                self._run_errand(wait=0 if self._step() else _IDLE_SECONDS)
        finally:
            self._stack._clock.waits = False
            while not self._stack.errands.empty():
                self._stack.errands.get()[1].cancel()

    def _run_errand(self, wait: float) -> None:
        with suppress(Empty):
            errand, outcome = self._stack.errands.get(timeout=wait)
            try:
                # A preview that follows a save must see the new code.
                self._look_at_files()
                outcome.set_result(errand())
            except Exception as error:
                outcome.set_exception(error)
            finally:
                if not outcome.done():
                    outcome.set_exception(CancelledError())

    def _step(self) -> bool:
        """Does one thing that is due. Returns False if there was none."""
        stack = self._stack
        stack.calls.clear()
        del stack.errors[:-_ERRORS_KEPT]
        if time.monotonic() >= self._looked_at + _LOOK_SECONDS:
            self._look_at_files()
            self._looked_at = time.monotonic()
        return self._fire() or self._sweep() or stack.take_turn() or self._skip_ahead()

    def _fire(self) -> bool:
        now = self._stack.now
        due = self._stack.firings_due(self._fired_until, now)
        self._fired_until = due[0].time if due else now
        for firing in due:
            if not self._is_stopping:
                self._stack.send_firing(firing)
        return bool(due)

    def _sweep(self) -> bool:
        if is_due := time.time() >= self._stack.next_sweep_at:
            self._stack.send_sweep()
        return is_due

    def _skip_ahead(self) -> bool:
        if (target := self.moving_to) is None:
            return False
        firings = [firing.time.timestamp() for firing in self._stack.firings_due(self._fired_until, target)]
        self._stack.jump_to(min([target.timestamp(), *firings, *self._stack.next_work_at()]) + 0.001)
        return True
