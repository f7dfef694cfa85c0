"""Guards: a row that has paid and not finished is recorded, so that a later run does not pay for it again."""

from __future__ import annotations

from collections.abc import Iterable

from msgspec.structs import replace

from eachturn._effects.kind import new_entry
from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import digest
from eachturn._model.entries import GUARD, Entry, State
from eachturn._model.journal import Act
from eachturn._model.limits import DAY
from eachturn._store.log import LogStore
from eachturn._store.models import Put
from eachturn.errors import RowUnfinished

_UNTIL_SETTLED = 3_650 * DAY


class Guard:
    """The guard that one payment takes with its claim. There is one for each job, row, method and path."""

    def __init__(self, scope: RowScope, request: str) -> None:
        assert scope.step is not None
        info, step = scope.turn.info, scope.step
        self._scope = scope
        self._request = request
        # A later run of the same with_idempotency block makes the same payment, and so holds the same guard.
        place = ["block", scope.block.key] if scope.block else [info.origin, step.name, step.nexts]
        self._holder = digest(place)[:32]
        shared = digest(GUARD, info.job, scope.identity_across_runs, request)
        self._keys = [shared, digest(shared, self._holder)]
        self._stale: Entry | None = None

    @property
    def candidates(self) -> tuple[tuple[str, str], ...]:
        """The shared guard, and the one to take if this payment may go ahead while another holds that."""
        return tuple((key, self._holder) for key in self._keys)

    def put(self, claim: Entry) -> Put:
        scope, key = self._scope, self._keys[0]
        earlier = [
            act.key for act in scope.journal.every_act() if act.may_be_made and (key, self._holder) in act.guards
        ]
        guard = new_entry(
            scope,
            GUARD,
            key,
            claim=self._holder,
            request=claim.request,
            run=scope.turn.info.first_run,
            effects=tuple(dict.fromkeys([*earlier[-50:], claim.key])),
            effect_kind=claim.kind,
            expires=int(claim.at.timestamp()) + _UNTIL_SETTLED,
        )
        log = scope.runtime.stores.log
        return log.put_if_unchanged(guard, self._stale) if self._stale else log.put_unless_held(guard)

    def reconsider(self) -> None:
        """Raises if an earlier run paid for this row and did not finish it."""
        scope, log = self._scope, self._scope.runtime.stores.log
        found, self._stale = log.read(GUARD, self._keys[0]), None
        if found is None or not found.unsettled or found.claim == self._holder:
            return
        if not payments(log, found):
            self._stale = found
        elif scope.block or found.origin == scope.turn.info.origin:
            del self._keys[:-1]
        else:
            raise RowUnfinished(
                f"Run {found.run} made {self._request} for this row, or may have, and did not finish the row. It is "
                f"not made again. Finish that run's row with resume or retry_failed and force, or send settle."
            )


def payments(log: LogStore, guard: Entry) -> list[Entry]:
    """Returns the payments under a guard that took place, or may have. One whose entry has expired counts."""
    found = [log.read(str(guard.effect_kind), key) or guard for key in guard.effects]
    return [entry for entry in found if entry.made or entry.unsettled]


def release(
    scope: RowScope, acts: Iterable[Act], *, keeping: Iterable[Act] = (), more: Iterable[tuple[str, str]] = ()
) -> None:
    """Lifts the guards of these acts with the next commit, unless one of `keeping` is under the same guard."""
    released = scope.state(_Released)
    guards = {guard for act in acts for guard in act.guards} - {guard for act in keeping for guard in act.guards}
    for key, holder in guards.union(more) - released.guards:
        lifted = replace(new_entry(scope, GUARD, key, claim=holder, state=State.SENT), row=None)
        scope.turn.journal.writer.queue(scope.runtime.stores.log.put_if_held(lifted))
    released.guards |= guards


class _Released:
    guards: frozenset[tuple[str, str]] = frozenset()
