"""Sharing a page among threads. They only call the row's function: the turn's own thread does all the counting."""

from __future__ import annotations

import contextvars
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from msgspec import Struct

from eachturn._engine.page import PageEntry, PageInFlight
from eachturn._engine.scope import RowScope
from eachturn._model.limits import MAX_PAGE_SIZE

# How often to look at the clock while no row finishes.
_POLL = 0.05


class _Slot(Struct, eq=False):
    scope: RowScope | None
    key: str | None
    value: Any
    cursor: str | None
    finished: bool


class RowPool:
    def __init__(
        self, page: PageInFlight, call_row: Callable[[RowScope, Any], BaseException | None], size: int
    ) -> None:
        self._page = page
        self._call_row = call_row
        self._control = page.turn.control
        self._size = size
        self._threads = 0
        self._waiting: SimpleQueue[_Slot | None] = SimpleQueue()
        self._returned: SimpleQueue[tuple[_Slot, BaseException | None]] = SimpleQueue()
        # Everything past the cursor, in the source's order.
        self._past_cursor: deque[_Slot] = deque()
        self._busy: dict[_Slot, RowScope] = {}
        self._abandoned: set[_Slot] = set()

    def run(self, entries: Iterator[PageEntry]) -> None:
        turn, control, feeding = self._page.turn, self._control, True
        try:
            while (feeding := feeding and control.end_signal is None) or self._busy:
                try:
                    # A checkpoint can name only so many finished rows beyond the cursor.
                    has_room = len(self._busy) < self._size and len(self._past_cursor) < MAX_PAGE_SIZE
                    if feeding and has_room and self._returned.empty():
                        feeding = self._start(next(entries, None))
                    else:
                        self._collect()
                        if control.clock() >= turn.checkpoints.next_check_at and control.end_signal is None:
                            turn.checkpoints.may_go_on()
                except BaseException as error:
                    # The rows in flight are still waited for, and counted if they finish.
                    turn.handler_scope.end_turn(error)
        finally:
            self._dismiss()
        control.raise_if_ended()

    def _start(self, entry: PageEntry | None) -> bool:
        if entry is None:
            return False
        slot = _Slot(*entry, finished=entry[0] is None)
        self._past_cursor.append(slot)
        if slot.scope is None:
            self._advance()
            return True
        self._busy[slot] = slot.scope
        if len(self._busy) + len(self._abandoned) > self._threads:
            self._threads += 1
            # A daemon, since one that never returns must not keep the process alive.
            threading.Thread(target=contextvars.copy_context().run, args=(self._serve,), daemon=True).start()
        self._waiting.put(slot)
        return True

    def _serve(self) -> None:
        while (slot := self._waiting.get()) is not None and slot.scope is not None:
            self._returned.put((slot, self._call_row(slot.scope, slot.value)))

    def _collect(self) -> None:
        with suppress(Empty):
            slot, error = self._returned.get(timeout=_POLL)
            self._abandoned.discard(slot)
            if slot in self._busy:
                self._finish(slot, error)
        now = self._control.clock()
        # A thread cannot be stopped. Its row is given up, unless a claimed call is unsettled, and its sdk calls fail.
        for slot, scope in [(slot, scope) for slot, scope in self._busy.items() if now > scope.deadline]:
            if not scope.shield:
                self._abandoned.add(slot)
                self._finish(slot, scope.expire())

    def _finish(self, slot: _Slot, error: BaseException | None) -> None:
        scope = self._busy.pop(slot)
        counter = self._page.counter
        failed = counter.count(scope, error, ahead=True)
        slot.finished, slot.value = True, None
        self._advance()
        if failed:
            counter.stop_if_failing()

    def _advance(self) -> None:
        """Moves the cursor past each finished row that has no unfinished row before it."""
        while self._past_cursor and self._past_cursor[0].finished:
            slot = self._past_cursor.popleft()
            self._page.counter.move_cursor(slot.key, slot.cursor)

    def _dismiss(self) -> None:
        for _ in range(self._threads):
            self._waiting.put(None)
        # Rows are left in flight only when the process is being ended. Even then a claimed call gets to settle.
        while any(scope.shield for scope in self._busy.values()):
            with suppress(Empty):
                self._busy.pop(self._returned.get(timeout=_POLL)[0], None)
