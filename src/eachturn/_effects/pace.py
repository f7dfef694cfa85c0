"""Keeping a run's calls to a service under a rate, which its threads and lanes share."""

from __future__ import annotations

from collections import defaultdict

from eachturn._engine.scope import RowScope
from eachturn.errors import Interrupted


class _Pace:
    def __init__(self) -> None:
        # For each service: the seconds from the start of the turn to the last slot that was given out.
        self.taken: dict[str, float] = defaultdict(float)


def wait_for_slot(scope: RowScope, service: str, rate: float | None, units: int = 1) -> None:
    """Waits out the call's share of the rate. Waiting before the call makes the pace hold from turn to turn."""
    if not rate:
        return
    control, taken = scope.control, scope.turn.state(_Pace).taken
    with scope.turn.lock:
        now, before = control.clock(), control.started + taken[service]
        slot = max(now, before + units * scope.turn.info.lanes / rate)
        if taken[service] <= 0:
            slot = min(slot, (now + control.deadline) / 2)
        if slot < control.deadline:
            taken[service] = slot - control.started
            scope.turn.waited[service] += slot - now
    if slot >= control.deadline:
        # This call ends the turn, but not before the threads with earlier slots have had theirs.
        with scope.shielded():
            control.sleep_until(min(before + 1, control.deadline))
            raise scope.end_turn(Interrupted())
    scope.wait_until(slot)


def give_back(scope: RowScope, service: str, rate: float | None, units: int = 1) -> None:
    """Frees the slot of a call that was already made. Otherwise a turn could spend all its time waiting on those."""
    if rate:
        with scope.turn.lock:
            scope.turn.state(_Pace).taken[service] -= units * scope.turn.info.lanes / rate
