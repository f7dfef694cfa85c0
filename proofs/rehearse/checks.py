"""Printing the rehearsal's progress, and failing it at the first unmet expectation."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_STARTED = time.monotonic()


class Failed(Exception):
    """The rehearsal found something other than what it expected."""


def say(text: str) -> None:
    print(f"{time.monotonic() - _STARTED:4.0f} s  {text}", flush=True)


def expect(subject: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise Failed(f"{subject}: expected {wanted!r:.600}, found {found!r:.600}.")


def wait_for(subject: str, look: Callable[[], T | None], seconds: float) -> T:
    deadline = time.monotonic() + seconds
    while not (found := look()):
        if time.monotonic() > deadline:
            raise Failed(f"Waited {seconds:.0f} seconds for {subject}.")
        time.sleep(0.5)
    return found
