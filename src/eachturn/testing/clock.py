"""A ticking clock that a test can move forward."""

import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime

import time_machine

from eachturn._store.runtime import Clock


class MovableClock(Clock):
    def __init__(self, start: datetime) -> None:
        if start.tzinfo is None:
            raise ValueError(f"now={start!r} has no time zone. Give it one, such as tzinfo=UTC.")
        self._travel = time_machine.travel(start.timestamp(), tick=True)
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._traveller = self._travel.start()

    def __exit__(self, *_: object) -> None:
        self._travel.stop()

    def advance(self, seconds: float) -> None:
        if seconds < 0:
            raise ValueError(f"The clock cannot move by {seconds} seconds: it only goes forward.")
        with self._lock:
            self._traveller.shift(seconds)

    def advance_to(self, when: float) -> None:
        with self._lock:
            self.advance(max(0.0, when - time.time()))

    def sleep_until(self, when: float) -> None:
        self.advance_to(when)

    def call_later(self, seconds: float, function: Callable[[], None]) -> None:
        function()

    def set(self, when: float) -> None:
        """Only for going back to a snapshot."""
        with self._lock:
            self._traveller.shift(when - time.time())


def iso(when: float) -> str:
    return datetime.fromtimestamp(when, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
