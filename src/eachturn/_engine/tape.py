"""A list of events that only grows. Once it is long, its older lines move to items of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace

from eachturn._model.journal import Act, Ended, Event, Read, Start, StoredTape

_PART_CHARACTERS = 90_000
_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Event).decode_lines


class Tape:
    def __init__(self, events: Iterable[Event] = ()) -> None:
        self._lines = [line(event) for event in events]
        self.parts: list[str] = []

    def add(self, text: str) -> None:
        self._lines.append(text)

    def stored(self, room: int, save_part: Callable[[str], str]) -> StoredTape:
        """Returns the tape as the journal holds it. Text past `room` is handed to `save_part`, which names it."""
        # The row's own thread may add a line meanwhile.
        lines = self._lines[:]
        if len(text := "".join(lines)) > room:
            self.parts += (save_part(text[at : at + _PART_CHARACTERS]) for at in range(0, len(text), _PART_CHARACTERS))
            del self._lines[: len(lines)]
            text = ""
        return StoredTape(text, tuple(self.parts))


def line(event: Event) -> str:
    return _encode(event).decode() + "\n"


def parse(text: str) -> list[Start | Read | Act]:
    """Returns a tape's events, with what came of each act folded into the act."""
    events: list[Start | Read | Act] = []
    last = -1
    for event in _decode(text):
        if not isinstance(event, Ended):
            last = len(events) if isinstance(event, Act) else last
            events.append(event)
        elif isinstance(act := events[last], Act):
            events[last] = ended(act, event)
    return events


def ended(act: Act, end: Ended) -> Act:
    guards = act.guards if end.guards is None else end.guards
    return replace(act, result=end.result, key=end.key or act.key, guards=guards, error=end.error)
