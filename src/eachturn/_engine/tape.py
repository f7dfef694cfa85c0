"""A history as the journal stores it: lines of JSON that only grow. A later line about an event replaces an earlier."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace

from eachturn._model.journal import WRITE, Act, Ended, Event, Note, Read, Result, Start, StoredRow, StoredTape
from eachturn._store import legacy
from eachturn._store.runtime import Runtime

_PART_CHARACTERS = 90_000
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Start | Read | Note | Act | Ended).decode_lines


class Tape:
    """Once it is long, its older lines move to items of their own, called parts."""

    def __init__(self, events: Iterable[Start | Event] = (), *, fills_parts: bool = False) -> None:
        """With `fills_parts`, new lines join the last part while it has room, so that there are few parts to read."""
        self._lines = [line(event) for event in events]
        self._parts: list[str] = []
        self._fills_parts = fills_parts
        self._last_part = ""
        # How many of its lines a commit holds already.
        self._taken = 0

    @classmethod
    def continuing(cls, stored: StoredTape, texts: list[str]) -> Tape:
        tape = cls(fills_parts=True)
        *parts, own = texts
        tape._lines, tape._parts, tape._last_part = [own], list(stored.parts), "".join(parts[-1:])
        return tape

    def add(self, text: str) -> None:
        self._lines.append(text)

    def take_new(self) -> str:
        """Returns the lines that no commit holds yet."""
        lines = self._lines[self._taken :]
        self._taken += len(lines)
        return "".join(lines)

    def stored(self, room: int, save_part: Callable[[str], str]) -> StoredTape:
        """Returns the tape as the journal holds it. Text past `room` is handed to `save_part`, which names it."""
        # The row's own thread may add a line meanwhile.
        lines = self._lines[:]
        self._taken = len(lines)
        if len(text := "".join(lines)) > room:
            if 0 < len(self._last_part) < _PART_CHARACTERS:
                text = self._last_part + text
                self._parts.pop()
            parts = [text[at : at + _PART_CHARACTERS] for at in range(0, len(text), _PART_CHARACTERS)]
            self._parts += map(save_part, parts)
            self._last_part, text = parts[-1] if self._fills_parts else "", ""
            del self._lines[: len(lines)]
            self._taken = 0
        return StoredTape(text, tuple(self._parts))


def line(event: Start | Event | Ended) -> str:
    return _encode(event).decode() + "\n"


def name_of(event: Event) -> str | int:
    """What a later line about the same event has in common with it."""
    return event.name if isinstance(event, Read) else event.number


def parse(text: str) -> tuple[Start | None, list[Event]]:
    """Returns a tape's events as they last stood, in the order in which the function last came to them."""
    start = None
    events: dict[str | int, Event] = {}
    for one in _decode(text):
        if isinstance(one, Start):
            start = one
        elif not isinstance(one, Ended):
            events.pop(name_of(one), None)
            events[name_of(one)] = one
        elif isinstance(act := events[one.number], Act):
            events[one.number] = one.applied_to(act)
    return start, list(events.values())


def as_stored(runtime: Runtime, stored: StoredRow) -> tuple[Start | None, list[Event]]:
    text = "".join(runtime.stores.journals.texts(stored.tape))
    return legacy.history_of(stored, text) if stored.format == 1 else parse(text)


def load(runtime: Runtime, stored: StoredRow) -> tuple[Start | None, list[Event]]:
    """Reads a stored history back, with what the log has learnt since."""
    start, events = as_stored(runtime, stored)
    return start, checked_with_log(runtime, events)


def checked_with_log(runtime: Runtime, events: list[Event]) -> list[Event]:
    """Asks the log about each effect with no known outcome: it may never have been claimed, or be settled now."""

    def checked(event: Event) -> Event:
        if isinstance(event, Act) and event.kind != WRITE and event.result in (None, Result.IN_DOUBT):
            entry = runtime.stores.log.read(event.kind, event.key)
            if entry is None or not (entry.made or entry.unsettled):
                return replace(event, result=Result.NOT_MADE, outcome=None)
        return event

    return list(map(checked, events))
