"""A dry try's executor, which lists effects and writes in place of making them."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

from eachturn._effects.effect import Effect
from eachturn._effects.own_calls import OwnCalls
from eachturn._effects.protocol import Executor, admit
from eachturn._engine.deadlines import TurnControl
from eachturn._engine.scope import RowScope
from eachturn._model.app import Row
from eachturn._model.encoding.codec import jsonable, size
from eachturn._model.entries import Entry
from eachturn._model.journal import Result

# Lambda's answer holds 6 MB.
_ANSWER_BYTES = 4_000_000


class DryExecutor(Executor):
    is_dry = True

    def __init__(self, kinds: Iterable[type[Effect]], *, strict: bool = False) -> None:
        self.lists: dict[str, list[Any]] = {kind.try_list: [] for kind in kinds}
        # The log entries and rows that a live turn would have written by now.
        self.entries: dict[str, Entry] = {}
        self.rows: dict[str, Row | None] = {}
        self._own_calls = OwnCalls(strict=strict)
        self._left_out = 0
        self._room = _ANSWER_BYTES

    def note(self, name: str, what: dict[str, Any]) -> None:
        shown = jsonable(what)
        self._room -= size(shown)
        if self._room < 0:
            self._left_out += 1
        else:
            self.lists[name].append(shown)

    def make(self, effect: Effect, entry: Entry, *, is_new: bool) -> tuple[Entry, bool]:
        scope = effect.scope
        found = self.entries.get(entry.key) or scope.runtime.stores.log.read(entry.kind, entry.key)
        if found and found.expires > entry.at.timestamp() and effect.take_over(found, entry) is None:
            scope.history.end(Result.DUPLICATE)
            return found, False
        if is_new:
            admit(effect)
        self.note(effect.try_list, {"row": entry.row} | effect.shown())
        self.entries[entry.key] = made = effect.dry_answer(entry, len(self.lists[effect.try_list]))
        scope.history.end(Result.MADE)
        return made, True

    def read_mark(self, scope: RowScope, key: str) -> Entry | None:
        return self.entries.get(key) or super().read_mark(scope, key)

    def watching(self, control: TurnControl) -> AbstractContextManager[None]:
        return self._own_calls.held_back(control)

    def answer(self) -> dict[str, Any]:
        return {**self.lists, "left_out": self._left_out, **self._own_calls.answer()}
