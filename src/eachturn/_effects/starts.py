"""Starting another job, as an effect. The new run's key is fixed by the claim, so the call is safe to repeat."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime

from msgspec.structs import replace

from eachturn._effects.dry import DryExecutor
from eachturn._effects.keys import place_of, stretch_of
from eachturn._effects.kind import EffectKind, Verdict, may_be_a_repeat, new_entry
from eachturn._effects.protocol import EXECUTOR
from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import digest, from_json
from eachturn._model.entries import Entry, State
from eachturn._model.journal import START, Act
from eachturn._model.run import Run
from eachturn._model.starts import deferred, set_apart
from eachturn._store import starts
from eachturn.errors import EachturnError


@dataclass(frozen=True)
class StartedRun:
    """`run` is the new run's key, and None in a dry try. `duplicate` means that it was started earlier, not now."""

    job: str
    run: str | None
    duplicate: bool


@dataclass
class JobStart(EffectKind):
    name = START
    service = "DynamoDB"
    noun = "job start"
    try_list = "starts"
    unsettled_list = "unsettled_starts"
    details = ("request", "run")
    advice = "An unsettled job start may have made its run. Finishing its row starts that run only if it is missing"

    scope: RowScope
    wanted: Run

    @staticmethod
    def describe(entry: Entry) -> str:
        return f"run {entry.run} of {entry.request}"

    @staticmethod
    def can_be_asked_again(entry: Entry, now: datetime) -> bool:
        return True

    def start_once(self) -> StartedRun:
        entry, executor = self.entry(), EXECUTOR.get()
        if may_be_a_repeat(self.scope, entry):
            self.scope.turn.warn(
                "A job was not started outside the loops, as the run may have started it before. Use with_idempotency."
            )
            return StartedRun(self.wanted.job, None, duplicate=True)
        settled, called = executor.perform(self, entry)
        return StartedRun(self.wanted.job, None if executor.is_dry else settled.run, duplicate=not called)

    def entry(self) -> Entry:
        scope = self.scope
        # This digest is stored data: a change would start jobs twice.
        key = digest(self.name, place_of(scope), *self.wanted.inputs)
        return new_entry(scope, self.name, key, request=self.wanted.job, run=set_apart(self.wanted, key).run)

    def act(self, entry: Entry) -> Act:
        """A row that runs again may compute other parameters. It is the same start if its job and organisation are."""
        to = digest(self.wanted.job, self.wanted.org)[:32]
        outline = digest(to, stretch)[:32] if (stretch := stretch_of(self.scope)) else to
        return Act(self.name, entry.key, to, digest(*self.wanted.inputs)[:32], outline=outline)

    def take_over(self, found: Entry, fresh: Entry) -> Entry | None:
        return None if found.made else replace(fresh, run=found.run)

    def call(self, claim: Entry) -> Verdict:
        starts.start_once(self.scope.runtime, deferred(replace(self.wanted, run=str(claim.run))))
        return Verdict(replace(claim, state=State.SENT))

    def dry_run(self, dry: DryExecutor, entry: Entry) -> tuple[Entry, bool]:
        if entry.key in dry.entries:
            return entry, False
        wanted, dry.entries[entry.key] = self.wanted, entry
        dry.note(
            self.try_list, {"row": entry.row, "job": wanted.job, "org": wanted.org, "data": from_json(wanted.data)}
        )
        return entry, True

    def doubt(self, entry: Entry) -> EachturnError:
        raise AssertionError("A start that is unsettled is simply made again.")
