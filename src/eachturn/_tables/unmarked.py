"""A transaction of 100 writes has no room for a mark. So it is claimed first, like an effect."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from eachturn._effects.kind import Verdict, new_entry
from eachturn._effects.protocol import EXECUTOR
from eachturn._effects.transactions import Transaction
from eachturn._engine.scope import RowScope
from eachturn._model.entries import Entry, State
from eachturn._model.journal import Act
from eachturn._tables.calls import may_have_written
from eachturn._tables.sending import send_together
from eachturn._tables.writes import Write
from eachturn.errors import ConditionFailed, InvalidValue, Signal


class UnmarkedTransaction(Transaction):
    def __init__(self, scope: RowScope, writes: Sequence[Write], act: Act) -> None:
        self.scope = scope
        self._writes = writes
        self._act = act
        self._refusal: Exception | None = None

    def make(self) -> bool:
        settled, made_here = EXECUTOR.get().perform(self, self.entry())
        if settled.unsettled:
            raise self.doubt(settled)
        if not settled.made:
            raise self._refusal or ConditionFailed(str(settled.error))
        return made_here

    def entry(self) -> Entry:
        tables = ", ".join(dict.fromkeys(write.target.name for write in self._writes))
        return new_entry(self.scope, self.name, self._act.key, request=f"{len(self._writes)} writes to {tables}")

    def act(self, entry: Entry) -> Act:
        return replace(self._act, kind=self.name)

    def call(self, claim: Entry) -> Verdict:
        try:
            send_together(self.scope, self._writes, [])
        except (ConditionFailed, InvalidValue) as error:
            self._refusal = error
            return Verdict(replace(claim, state=State.FAILED, error="A write in the transaction was refused."))
        except Signal as signal:
            return Verdict(replace(claim, state=State.IN_DOUBT if may_have_written() else State.FAILED), 1, signal)
        return Verdict(replace(claim, state=State.SENT))
