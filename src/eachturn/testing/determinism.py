"""Notices a row's function that, replayed with the same row and the same answers, asks for something else."""

from typing import Any

from eachturn._effects.calls import ServiceCall
from eachturn._effects.email.send import EmailSend
from eachturn._effects.stripe.writes import StripeWrite
from eachturn._engine.scope import RowScope
from eachturn._model.entries import Entry
from eachturn._store.runtime import Observer
from eachturn._tables.batch import Batch
from eachturn.testing.traces import Trace, changed_fields


class NotDeterministicWarning(UserWarning):
    """A row's function decides by something other than its row and what `ctx.sdk` returns."""


class Watcher(Observer):
    """Compares each act of a replayed row with the act that the row first made at that place."""

    def __init__(self) -> None:
        self.differences: dict[tuple[str, ...], str] = {}
        """One example of each thing that differed."""
        self.outcomes: dict[str, Entry] = {}
        """The outcome of each claimed call that returned, by its claim."""
        self.first_acts: dict[tuple[object, ...], Trace] = {}

    def effect_asked(self, effect: object) -> None:
        if isinstance(effect, EmailSend | StripeWrite | ServiceCall) and effect.scope.step:
            self._see(effect.scope, effect.scope.step.name, _of_effect(effect))

    def writes_asked(self, scope: RowScope, writes: Batch) -> None:
        if scope.step and not scope.step.repeatable:
            self._see(scope, scope.step.name, _of_writes(writes))

    def call_answered(self, outcome: Entry) -> None:
        self.outcomes[outcome.claim] = outcome

    def _see(self, scope: RowScope, step: str, act: Trace) -> None:
        place = scope.turn.info.run_uid, step, scope.key, len(scope.journal.acts)
        if scope.journal.is_replaying and place in self.first_acts:
            self._compare(f"step {step}, row {scope.uid}", self.first_acts[place], act)
        else:
            self.first_acts[place] = act

    def _compare(self, row: str, was: Trace, now: Trace) -> None:
        if was.kind != now.kind:
            self.differences.setdefault((was.kind, now.kind), f"{row}: it came to {now.kind}, not {was.kind}")
            return
        for path, said in changed_fields(dict(was.fields), dict(now.fields)):
            self.differences.setdefault((now.kind, path), f"{row}: in {now.kind}, {said}")


def _of_effect(effect: EmailSend | StripeWrite | ServiceCall) -> Trace:
    if isinstance(effect, EmailSend):
        return Trace.of("an email", effect.meant.shown() | {"key": effect.key})
    if isinstance(effect, ServiceCall):
        return Trace.of(f"the call {effect.label}", effect.shown())
    return Trace.of(f"Stripe's {effect.request}", effect.request.params)


def _of_writes(batch: Batch) -> Trace:
    writes: list[dict[str, Any]] = [{**write.key, **write.values} for write in batch.writes]
    if len(writes) == 1:
        return Trace.of(f"a write to {batch.writes[0].target.name}", writes[0])
    return Trace.of("a transaction", {"writes": writes})
