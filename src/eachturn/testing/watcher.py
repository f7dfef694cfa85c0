"""The observer of `assert_crash_safe`. It notes what replayed rows do differently, and which variables rows change."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from eachturn._effects.email.send import EmailSend
from eachturn._effects.http.writes import HttpWrite
from eachturn._effects.once import Once
from eachturn._effects.stripe.writes import StripeWrite
from eachturn._engine.scope import RowScope
from eachturn._model.entries import Entry
from eachturn._store.runtime import ActPlace, Observer
from eachturn._tables.batch import WriteBatch
from eachturn.testing.row_variables import variables_of
from eachturn.testing.snapshot import Trace, changed_fields


class Watcher(Observer):
    """Compares each act of a replayed row with the act that the row first made at that place."""

    def __init__(self) -> None:
        self.differences: dict[tuple[str, ...], str] = {}
        """One example of each thing that differed."""
        self.outcomes: dict[str, Entry] = {}
        """The outcome of each claimed call that returned, by its claim."""
        self.first_acts: dict[tuple[object, ...], Trace] = {}
        self.changed_variables: set[str] = set()

    def effect_asked(self, effect: object, place: ActPlace) -> None:
        if isinstance(effect, EmailSend | StripeWrite | Once | HttpWrite) and effect.scope.step:
            self._see(effect.scope, effect.scope.step.name, place, _of_effect(effect))

    def writes_asked(self, scope: RowScope, writes: WriteBatch, place: ActPlace) -> None:
        if scope.step and not scope.step.repeatable:
            self._see(scope, scope.step.name, place, _of_writes(writes))

    def call_answered(self, outcome: Entry) -> None:
        self.outcomes[outcome.claim] = outcome

    @contextmanager
    def page_running(self, fn: Callable[[Any], Any]) -> Iterator[None]:
        before = variables_of(fn)
        try:
            yield
        finally:
            self.changed_variables |= {name for name, value in variables_of(fn).items() if before.get(name) != value}

    def _see(self, scope: RowScope, step: str, at: ActPlace, act: Trace) -> None:
        place = scope.turn.info.run_uid, step, scope.key, at.number
        if at.is_replayed and place in self.first_acts:
            self._compare(f"step {step}, row {scope.uid}", self.first_acts[place], act)
        else:
            self.first_acts[place] = act

    def _compare(self, row: str, was: Trace, now: Trace) -> None:
        if was.kind != now.kind:
            self.differences.setdefault((was.kind, now.kind), f"{row}: it came to {now.kind}, not {was.kind}")
            return
        for path, said in changed_fields(dict(was.fields), dict(now.fields)):
            self.differences.setdefault((now.kind, path), f"{row}: in {now.kind}, {said}")


def _of_effect(effect: EmailSend | StripeWrite | Once | HttpWrite) -> Trace:
    if isinstance(effect, EmailSend):
        return Trace.of("an email", effect.meant.shown() | {"key": effect.key})
    if isinstance(effect, Once | HttpWrite):
        return Trace.of(f"the call {effect.label}", effect.shown())
    return Trace.of(f"Stripe's {effect.request}", effect.request.params)


def _of_writes(batch: WriteBatch) -> Trace:
    writes: list[dict[str, Any]] = [{**write.key, **write.values} for write in batch.writes]
    if len(writes) == 1:
        return Trace.of(f"a write to {batch.writes[0].target.name}", writes[0])
    return Trace.of("a transaction", {"writes": writes})
