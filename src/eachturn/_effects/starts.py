"""Starting another job, as an effect. The new run's key is fixed by the claim, so the call is safe to repeat."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any

from msgspec.structs import replace

from eachturn._effects.effect import Effect, Verdict
from eachturn._effects.keys import place_of
from eachturn._effects.protocol import perform
from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import digest, from_json, without_exact_copy
from eachturn._model.entries import Entry, State
from eachturn._model.journal import Act
from eachturn._model.run import Run
from eachturn._model.starts import deferred, set_apart
from eachturn._store import starts


@dataclass(frozen=True)
class StartedRun:
    """What `ctx.job.start` returns.

    `run` is the new run's id, and None in a dry try. `duplicate` means that it was started earlier, and not now.
    """

    job: str
    run: str | None
    duplicate: bool


class JobStart(Effect):
    name = "start"
    service = "DynamoDB"
    noun = "job start"
    try_list = "starts"
    unsettled_list = "unsettled_starts"
    details = ("request", "run")
    advice = "A job start in doubt may have made its run. Finishing its row starts that run only if it is missing"
    resendable = is_call = False

    def __init__(self, scope: RowScope, wanted: Run) -> None:
        super().__init__(scope, f"the start of {wanted.job}")
        self._wanted = wanted

    def start_once(self) -> StartedRun:
        settled, is_own = perform(self)
        run = None if settled is None or self.scope.turn.info.is_dry else settled.run
        return StartedRun(self._wanted.job, run, duplicate=not is_own)

    def act(self) -> Act:
        wanted = self._wanted
        inputs = [without_exact_copy(one) for one in wanted.inputs]
        # This digest is stored data: a change would start jobs twice.
        key = digest(self.name, place_of(self.scope), *inputs)
        return self._act(key, digest(wanted.job, wanted.org)[:32], content=digest(*inputs)[:32])

    def entry(self, key: str) -> Entry:
        return self.scope.new_entry(self.name, key, request=self._wanted.job, run=set_apart(self._wanted, key).run)

    def may_ask_again(self, claim: Entry) -> bool:
        return True

    def call(self, claim: Entry) -> Verdict:
        starts.start_once(self.scope.runtime, deferred(replace(self._wanted, run=str(claim.run))))
        return Verdict(replace(claim, state=State.SENT))

    def shown(self) -> dict[str, Any]:
        return {"job": self._wanted.job, "org": self._wanted.org, "data": from_json(self._wanted.data)}

    @staticmethod
    def describe(entry: Entry) -> str:
        return f"run {entry.run} of {entry.request}"

    @staticmethod
    def can_be_asked_again(entry: Entry, now: datetime) -> bool:
        return True
