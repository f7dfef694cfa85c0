"""Notices a row's function that, replayed with the same row and the same answers, asks for something else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from eachturn._effects.calls import ServiceCall
from eachturn._effects.email.send import EmailSend
from eachturn._effects.kind import EffectKind
from eachturn._effects.protocol import Executor
from eachturn._effects.stripe.writes import StripeWrite
from eachturn._engine.scope import RowScope
from eachturn._model.entries import Entry
from eachturn._tables.batch import Batch
from eachturn.testing.traces import Trace, changed_fields


class NotDeterministicWarning(UserWarning):
    """A row's function decides by something other than its row and what `ctx.sdk` returns."""


class Replays:
    """Compares each act of a replayed row with the act that the row first made at that place."""

    def __init__(self) -> None:
        # One example for each thing that differed.
        self.differences: dict[tuple[str, ...], str] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        first: dict[tuple[object, ...], Trace] = {}
        perform, commit = Executor.perform, Executor.commit

        def see(scope: RowScope, describe: Callable[[], Trace]) -> None:
            if scope.step is None:
                return
            place = scope.turn.info.run_uid, scope.step.name, scope.key, len(scope.journal.acts)
            if scope.journal.is_replaying and place in first:
                self._compare(f"step {scope.step.name}, row {scope.uid}", first[place], describe())
            else:
                first[place] = describe()

        def watched_perform(executor: Executor, effect: EffectKind, entry: Entry) -> tuple[Entry, bool]:
            if isinstance(effect, EmailSend | StripeWrite | ServiceCall):
                see(effect.scope, lambda: _of_effect(effect))
            return perform(executor, effect, entry)

        def watched_commit(executor: Executor, scope: RowScope, batch: Batch) -> bool:
            if scope.step and not scope.step.repeatable:
                see(scope, lambda: _of_writes(batch))
            return commit(executor, scope, batch)

        with patch.multiple(Executor, perform=watched_perform, commit=watched_commit):
            yield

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
