"""The job's own `idempotency_key`. Stripe gets eachturn's key, and the log remembers which write used the job's."""

from __future__ import annotations

from msgspec.structs import replace

from eachturn._effects.kind import new_entry
from eachturn._effects.stripe.answers import Request
from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import digest
from eachturn._model.entries import ALIAS, Entry, State
from eachturn._model.limits import DAY
from eachturn._store.models import Put


class GivenKey:
    def __init__(self, scope: RowScope, request: Request) -> None:
        self._scope = scope
        self._key = digest(ALIAS, request.connection, request.account, str(request), request.given_key)
        self._seen: Entry | None = None

    def put(self, claim: Entry) -> Put:
        alias = new_entry(self._scope, ALIAS, self._key, state=State.SENT, claim=claim.key, effects=(claim.key,))
        alias, log = replace(alias, row=None), self._scope.runtime.stores.log
        return log.put_if_unchanged(alias, self._seen) if self._seen else log.put_if_absent_or_held(alias)

    def first_use(self, claim: Entry) -> str | None:
        """Returns the key of the write that has this idempotency_key: for 24 hours, and while that is in doubt."""
        log = self._scope.runtime.stores.log
        self._seen = seen = log.read(ALIAS, self._key)
        if seen is None or seen.effects[0] == claim.key or (first := log.read(claim.kind, seen.effects[0])) is None:
            return None
        return first.key if first.unsettled or (first.made and (claim.at - seen.at).total_seconds() < DAY) else None
