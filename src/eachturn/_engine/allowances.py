"""One turn's part of an allowance: all that is left of it, or a share that it reserves in a ledger."""

from __future__ import annotations

from collections.abc import Callable

from msgspec.structs import replace

from eachturn._model.allowances import Ledger, Share
from eachturn._model.entries import log_expiry
from eachturn._model.run import JournalState, Run, Status, Trigger
from eachturn._model.usage import Usage
from eachturn._store.runtime import Runtime
from eachturn.errors import LeaseLost

# What a turn reserves of a figure that has no ceiling for its run. Another run may have one, and must wait.
_EVERYTHING = 10**18
# Beyond what it needs, a turn reserves one part in this many of its lane's share of what is free.
_PARTS = 4

# The lowest ceiling on a figure, if it has any.
Most = Callable[[str], int | None]


class Allowance:
    """An allowance that no other turn is drawing on, so that it costs no call."""

    def __init__(self, most: Most, before: Usage) -> None:
        """`before` is all that had been used of it when the turn began."""
        self.most = most
        self.before = before

    def covers(self, wanted: dict[str, int]) -> bool:
        """Whether the turn may bring what it has used of these figures up to these amounts."""
        return self._fits(wanted, self.before)

    def is_held_by_others(self, wanted: dict[str, int]) -> bool:
        """Whether other turns' shares stood in the way when `covers` last refused."""
        return False

    def close(self, usage: Usage) -> None:
        """Gives back what the turn has not used. `usage` is the run's own, as it is stored."""

    def _fits(self, wanted: dict[str, int], taken: Usage) -> bool:
        return all((most := self.most(figure)) is None or taken[figure] + n <= most for figure, n in wanted.items())


class SharedAllowance(Allowance):
    """`outside` is what counts against the allowance and is not in its ledger. `seed` starts a ledger that is new."""

    def __init__(
        self,
        runtime: Runtime,
        run: Run,
        name: str,
        most: Most,
        *,
        share: Share,
        lanes: int,
        outside: Usage,
        seed: Callable[[], Usage] = Usage,
    ) -> None:
        super().__init__(most, outside)
        self._runtime, self._run, self._name, self._share = runtime, run, name, share
        self._lanes, self._outside, self._seed = lanes, outside, seed
        self._others = Usage()
        self._is_open = False
        # The ledger as this turn last wrote it, if no other turn had a share then.
        self._written: Ledger | None = None
        # For each figure, the last amount that the share has covered.
        self._covered: dict[str, int] = {}

    def covers(self, wanted: dict[str, int]) -> bool:
        reserved = self._share.reserved
        is_reserved = self._is_open and all(n <= reserved[figure] for figure, n in wanted.items())
        if not (is_reserved or self._reserve(wanted)):
            return False
        self._covered |= wanted
        return True

    def is_held_by_others(self, wanted: dict[str, int]) -> bool:
        return not self._fits(wanted, self.before + self._others)

    def _reserve(self, wanted: dict[str, int]) -> bool:
        holder = self._run.run_uid
        # A refusal may write nothing, and so must rest on a fresh read.
        if self._written and not self._has_room(self._written, wanted):
            self._written = None
        while True:
            seen = self._last_seen()
            ledger = self._without_own_earlier_share(seen or Ledger(settled=self._seed()))
            if not self._has_room(ledger, wanted):
                ledger = self._without_ended_shares(ledger)
            has_room = self._has_room(ledger, wanted)
            share = self._grown(wanted) if has_room else self._share
            ledger = replace(ledger, shares=ledger.shares | {holder: share})
            if ledger == seen or self._save(ledger, seen):
                self._share, self._is_open = share, True
                return has_room

    def _last_seen(self) -> Ledger | None:
        """Spares a read after the turn's own write. If another turn has written since, the next write is refused."""
        written, self._written = self._written, None
        return written or self._runtime.stores.log.ledger(self._run.job, self._name)

    def _has_room(self, ledger: Ledger, wanted: dict[str, int]) -> bool:
        self.before, self._others = self._outside + ledger.settled, ledger.reserved_by_others(self._run.run_uid)
        return not self.is_held_by_others(wanted)

    def _grown(self, wanted: dict[str, int]) -> Share:
        """Also tops up each other figure that the run has used, which saves a write for each.

        A try reserves only what it needs, since all of its share counts as used if it is killed.
        """
        reserved = self._share.reserved.figures
        expected = dict.fromkeys(self._share.base.figures, 0) | self._covered
        short = {figure: n for figure, n in wanted.items() if n > reserved.get(figure, 0)}
        for figure, n in (expected | short).items():
            if self._run.trigger is Trigger.TRY:
                enough = n
            elif (most := self.most(figure)) is None:
                enough = _EVERYTHING
            else:
                free = most - self.before[figure] - self._others[figure] - n
                enough = n + max(free, 0) // (_PARTS * self._lanes)
            reserved[figure] = max(enough, reserved.get(figure, 0))
        return replace(self._share, reserved=Usage.of(reserved))

    def _without_own_earlier_share(self, ledger: Ledger) -> Ledger:
        """Closes the share that an earlier turn left open. The run, or its journal, has told this turn what it used."""
        found = ledger.shares.get(self._run.run_uid)
        if found.seq > self._share.seq if found else self._is_open:
            raise LeaseLost
        return ledger.closed(self._run.run_uid, self._share.base) if found and found.seq < self._share.seq else ledger

    def _without_ended_shares(self, ledger: Ledger) -> Ledger:
        """Closes the shares that other turns have left open. One whose use can never be known counts in full."""
        for uid, share in ledger.shares.items():
            if uid == self._run.run_uid:
                continue
            run = self._runtime.stores.runs.read(self._run.job, share.run) if share.run else None
            if run is None or run.journal is JournalState.DAMAGED:
                if self._runtime.clock() > share.until:
                    ledger = ledger.closed(uid, share.base + share.reserved)
            elif run.status is not Status.RUNNING and run.journal is not JournalState.KILLED:
                ledger = ledger.closed(uid, run.own_usage)
        return ledger

    def close(self, usage: Usage) -> None:
        holder = self._run.run_uid
        # A turn that reserved nothing may still have to close the share of the turn before it.
        may_be_open = self._is_open or bool(self._share.base)
        while may_be_open:
            seen = self._last_seen()
            found = seen.shares.get(holder) if seen else None
            is_own = found is not None and found.seq <= self._share.seq
            may_be_open = bool(seen and is_own and not self._save(seen.closed(holder, usage), seen))
        self._is_open = False

    def _save(self, ledger: Ledger, seen: Ledger | None) -> bool:
        # A month's ledger must outlast its month, also when a run that is about to expire writes it.
        expires = max(ledger.expires, log_expiry(self._run.expires_at), self._share.until + 32 * 86_400)
        log = self._runtime.stores.log
        saved = log.save_ledger_if_unchanged(self._run.job, self._name, replace(ledger, expires=expires), seen)
        if saved and self._lanes == 1 and list(saved.shares) == [self._run.run_uid]:
            self._written = saved
        return saved is not None
