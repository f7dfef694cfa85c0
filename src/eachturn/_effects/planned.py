"""A plan's executor: a dry try's, which adds acts to the plan's totals in place of listing them."""

from __future__ import annotations

from itertools import count
from typing import Any

import msgspec
from msgspec.structs import replace

from eachturn._effects.dry import DryExecutor
from eachturn._effects.effect import Effect
from eachturn._effects.protocol import admit
from eachturn._effects.spending import Spend
from eachturn._engine.planning import HeldBack, MadeUp, Planner, place_of
from eachturn._engine.scope import RowScope, TurnScope
from eachturn._model.encoding.codec import cut
from eachturn._model.entries import ALIAS, Entry
from eachturn._model.journal import Result
from eachturn._model.limits import MESSAGE_BYTES
from eachturn._model.tally import SAMPLE_BYTES, SampleEmail

_MOST_ADDRESSES = 5


class PlanExecutor(DryExecutor):
    def __init__(self, planner: Planner) -> None:
        super().__init__(())
        self._planner = planner
        self._numbers = count(1)
        # For each key that this turn has used, the number of its effect.
        self._used: dict[str, int] = {}

    def close(self, turn: TurnScope) -> None:
        """Frees what the turn has kept for each row.

        A turn's objects refer to each other, so only a full garbage collection frees them. That is rare, and many ended
        turns can pile up before one.
        """
        for kept in (self.rows, self.entries, self._used, turn.state(MadeUp).objects):
            kept.clear()

    def before_act(self, scope: RowScope) -> None:
        self._planner.note_going_on(scope)

    def note(self, name: str, what: dict[str, Any]) -> None:
        """A plan lists nothing, so that its memory stays flat."""

    def held_write(self, scope: RowScope, *, table: str | None = None, database: str | None = None) -> None:
        app = scope.runtime.app
        if table and (declared := app.tables.get(table)):
            database = declared.database
        tables = [table] if table else [name for name, one in app.tables.items() if one.database == database]
        for name in tables:
            self._planner.note_write(place_of("table", name))
        if database:
            self._planner.note_write(place_of("database", database))

    def held_marks(self, scope: RowScope, marks: list[Entry]) -> None:
        super().held_marks(scope, marks)
        for mark in marks:
            self._planner.keep_key(scope, mark.key, msgspec.json.encode(mark).decode())

    def read_mark(self, scope: RowScope, key: str) -> Entry | None:
        if key not in self.entries and (kept := self._planner.used_earlier(scope, key)):
            return msgspec.json.decode(kept, type=Entry)
        return super().read_mark(scope, key)

    def make(self, effect: Effect, entry: Entry, *, is_new: bool) -> tuple[Entry, bool]:
        scope, planner, number = effect.scope, self._planner, next(self._numbers)
        # As in a run, a key that only this row can have used is neither looked up nor kept.
        names = [] if effect.is_unlogged else [(entry.kind, entry.key)]
        if names and (alias := effect.alias(entry)):
            names.append((ALIAS, alias))
        keys = [key for _, key in names]
        # Nearly every key is new. One call shows that, and spares the two reads that each key would need.
        is_stored = bool(names) and planner.is_any_stored(names)
        if is_stored and (found := self._logged(effect, entry)):
            scope.history.end(Result.DUPLICATE)
            return found, False
        is_own = not any(
            key in self._used or (is_stored and planner.used_earlier(scope, key) is not None) for key in keys
        )
        if is_own and is_new:
            admit(effect)
        # Of two threads that have come this far with one key, the first takes it.
        if is_own := is_own and all(self._used.setdefault(key, number) == number for key in keys):
            self._hold_back(effect, entry, keys)
        scope.history.end(Result.MADE if is_own else Result.DUPLICATE)
        return effect.dry_answer(entry, number), is_own

    def _logged(self, effect: Effect, entry: Entry) -> Entry | None:
        """The entry of a real run's effect that a run would not make again."""
        fresh = replace(entry, key=effect.reconsider(entry)) if effect.alias(entry) else entry
        found = effect.scope.runtime.stores.log.read(fresh.kind, fresh.key)
        stands = found and found.expires > entry.at.timestamp() and effect.take_over(found, fresh) is None
        return found if stands else None

    def _hold_back(self, effect: Effect, entry: Entry, keys: list[str]) -> None:
        scope, planner = effect.scope, self._planner
        # A source and `every_turn` act in each turn, so their acts are added at once.
        is_each_turn = scope.step is None and not scope.history.recording
        held = HeldBack() if is_each_turn else scope.state(HeldBack)
        try:
            held.spent += Spend(effect).in_dry_run()
        except BaseException:
            for key in keys:
                self._used.pop(key, None)
            raise
        for key in keys:
            planner.keep_key(scope, key)
        if effect.is_call:
            held.made_up = effect.noun
            planner.cannot_foresee(f"Each {effect.noun} was taken to succeed. In a run, some may be declined or fail.")
        elif effect.name != "email":
            planner.cannot_foresee("The job starts other jobs. What those would do is not in these figures.")
        elif not held.emails and planner.wants_sample(cut(entry.subject or "", MESSAGE_BYTES)):
            held.emails.append(_sample(entry, effect.shown()))
        if is_each_turn:
            planner.add(held)
            planner.cannot_foresee("The job acts in every turn, and a run may take more or fewer turns than its plan.")


def _sample(entry: Entry, shown: dict[str, Any]) -> SampleEmail:
    to, cc, bcc = (
        tuple(cut(one, MESSAGE_BYTES) for one in shown[part][:_MOST_ADDRESSES]) for part in ("to", "cc", "bcc")
    )
    body, html = (shown[part] and cut(shown[part], SAMPLE_BYTES) for part in ("body", "html"))
    sender, subject = (cut(shown[part], MESSAGE_BYTES) for part in ("sender", "subject"))
    return SampleEmail(row=entry.uid, sender=sender, to=to, cc=cc, bcc=bcc, subject=subject, body=body, html=html)
