"""Holds a turn to its limits. Each row and each act takes what it needs here first, or the turn ends.

A firing's first run and its retries never run at the same time, so each counts in memory from what the others'
records show. Lanes, and runs under `per=`, do run at the same time, and reserve shares in a ledger.

A refusal only ends the turn. Whether the run pauses is decided afterwards, when every thread's call has been answered,
because a call that was under way may have been declined.
"""

from __future__ import annotations

import threading
from collections import Counter
from contextlib import suppress
from datetime import datetime
from functools import cache

from msgspec.structs import replace

from eachturn._engine.allowances import Allowance, Most, SharedAllowance
from eachturn._model import children
from eachturn._model.allowances import Share, period_of
from eachturn._model.declared_limits import ROWS, Limits
from eachturn._model.run import Error, Run
from eachturn._model.transitions import LEASE_MARGIN, AtLimit, Held, More, Outcome
from eachturn._model.usage import Bounds, Breach, Usage, total
from eachturn._store import starts
from eachturn._store.runtime import Runtime
from eachturn.errors import StoreUnavailable, TurnEnd

ONE_ROW = Usage(rows=1)
# Seconds for which a run waits when other turns have reserved what it needs. The wait doubles, since a killed turn
# keeps its share for minutes.
_SHORTEST_WAIT, _LONGEST_WAIT = 10, 120
_WAITING = Error(
    "JOB_LIMIT_SHARED", "Other lanes or runs have reserved the rest of a limit. This one waits to see what they use."
)


class LimitReached(TurnEnd):
    """Ends the turn before a row or an act for which there is no room."""

    def __init__(self, needed: Usage) -> None:
        super().__init__()
        self.needed = needed


class Limiter:
    """One for each turn. Until `begin`, and for a job with no limits, it allows everything."""

    def __init__(self) -> None:
        self.bounds = Bounds(limits=Limits())
        self.counts_rows = False
        self.period: str | None = None
        self._lock = threading.Lock()
        self._allowances: dict[str, Allowance] = {}
        # What the turn has taken so far, with the calls that are under way.
        self._used: Counter[str] = Counter()

    def begin(self, runtime: Runtime, run: Run, parent: Run | None, *, deadline: float, is_dry: bool) -> None:
        """`run` has the usage that the journal shows. A dry turn is held only to `money_per_row`."""
        if run.lane is not None and parent:
            run = replace(run, **children.approvals(parent))
        self._runtime, self._run, self.bounds = runtime, run, run.bounds
        self._base, limits = run.own_usage, run.policy.limits or Limits()
        if is_dry:
            return
        until = int(deadline + LEASE_MARGIN.total_seconds())
        share = Share(run=run.run if run.lease else None, seq=run.seq, until=until, base=self._base)
        lanes = 1 if run.lane is None else run.steps[-1].lanes
        has_amounts = (limits.rows, limits.emails, limits.money) != (None, None, None)
        self.period = period_of(limits.per, runtime.now()) if has_amounts else None
        if self.period and limits.per:
            self._allowances[limits.per] = SharedAllowance(
                runtime, run, self.period, self._most(limits.per), share=share, lanes=lanes, outside=Usage()
            )
        if (has_amounts and not self.period) or limits.growth or run.policy.canary or run.planned is not None:
            self._allowances["firing"] = self._for_firing(run, parent, share, lanes)
        is_shared = self.period is not None or (bool(self._allowances) and lanes > 1)
        self.counts_rows = is_shared or bool(self.bounds.ceilings(ROWS))

    def _most(self, per: str) -> Most:
        return cache(lambda figure: min((c.value for c in self.bounds.ceilings(figure) if c.per == per), default=None))

    def _for_firing(self, run: Run, parent: Run | None, share: Share, lanes: int) -> Allowance:
        store, most = self._runtime.stores.runs, self._most("firing")

        def used_by_others(prefix: str) -> Usage:
            return total(one.usage for one in store.starting_with(run.job, prefix) if one.run != run.run)

        if parent is None:
            return Allowance(most, run.usage)
        if run.lane is None:
            first = parent if parent.parent is None else store.read(run.job, run.first_run) or parent
            return Allowance(most, first.usage + used_by_others(children.retry_prefix(run)) + run.usage)
        prefix = children.lane_prefix(parent)
        return SharedAllowance(
            self._runtime,
            run,
            prefix,
            most,
            share=share,
            lanes=lanes,
            outside=parent.usage - (parent.steps[-1].lanes_usage or Usage()),
            # This is more than nothing only if a deploy has added the limits while the lanes were running.
            seed=lambda: used_by_others(prefix) + run.usage,
        )

    def take(self, needed: Usage) -> bool:
        """Counts what a row or an act is about to use, or returns False if there is no room for it."""
        if not self._allowances:
            return True
        with self._lock:
            wanted = {figure: self._used[figure] + n for figure, n in needed.figures.items()}
            if self._is_period_over() or not all(one.covers(wanted) for one in self._allowances.values()):
                return False
            for figure, n in wanted.items():
                self._used[figure] = n
        return True

    def give_back(self, unused: Usage) -> None:
        if self._allowances:
            with self._lock:
                self._used.subtract(unused.figures)

    def free_row(self) -> None:
        """Frees the place of a row that was passed over after it had begun."""
        if self.counts_rows:
            # An earlier turn may have taken the place. A ledger then hears of this only through a share.
            self.take(Usage())
            self.give_back(ONE_ROW)

    def _is_period_over(self) -> bool:
        return self.period is not None and self.period != self.period_at(self._runtime.now())

    def period_at(self, at: datetime) -> str | None:
        return period_of(self.bounds.limits.per, at) if self.period else None

    def outcome(self, needed: Usage, usage: Usage) -> Outcome:
        """Decides how a turn that was refused `needed` ends, given the run's own usage now."""
        used = usage - self._base
        wanted = {figure: used[figure] + n for figure, n in needed.figures.items()}
        if self._is_period_over():
            return More()
        breaches = [
            breach
            for per, allowance in self._allowances.items()
            for breach in self.bounds.breaches(allowance.before + used, needed)
            if breach.per == per
        ]
        if breaches:
            return self._paused(breaches[0])
        if not any(one.is_held_by_others(wanted) for one in self._allowances.values()):
            return More()
        now = self._runtime.now()
        waited = 0 if used else (now - (self._run.held_since or now)).total_seconds()
        return Held(min(max(waited, _SHORTEST_WAIT), _LONGEST_WAIT), _WAITING, progressed=bool(used))

    def _paused(self, breach: Breach) -> Outcome:
        run = self._run
        with suppress(StoreUnavailable):
            parent = self._runtime.stores.runs.read(run.job, str(run.parent)) if run.lane is not None else None
            if parent and children.approvals(parent) != children.approvals(run):
                # The firing was approved during this lane's turn.
                return More()
            if not run.has_read_usual:
                breach = replace(breach, usual=starts.usual_usage(self._runtime, run))
        return AtLimit(breach, Error.of("JOB_CANARY" if breach.limit == "canary" else "JOB_LIMIT_REACHED", str(breach)))

    def close(self, usage: Usage) -> None:
        """Gives back the turn's shares. If that fails, the next turn that needs them does it."""
        with self._lock, suppress(StoreUnavailable):
            for allowance in self._allowances.values():
                allowance.close(usage)
