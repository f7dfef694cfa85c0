"""Printing, and asking for confirmation.

Every value is printed through `text` or `print_json`, which escape whatever could control the terminal.
"""

import json
import sys
import textwrap
from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from eachturn._model.encoding.codec import jsonable
from eachturn.cli import Exit, fail
from eachturn.errors import inert

_UNWRAPPED = 10_000
_NUMBERS = frozenset({"done", "failed", "pages", "turns", "rows"})
# These columns are never wrapped, so that their values can be copied into the next command.
_WHOLE = frozenset({"run", "status", "code", "time"})
_COLOURS = {
    "green": ("completed", "sent", "ok", "finished", "on", "done on retry"),
    "yellow": ("partial", "retrying", "held", "paused", "warning", "unknown", "sending", "missing"),
    "red": ("stopped", "failed", "in_doubt", "problem", "bounced", "complained", "rejected", "suppressed", "declined"),
    "dim": ("cancelled", "skipped", "off", "dismissed", "failed again", "unsubscribed", "dropped as unsubscribed"),
}


def console() -> Console:
    """Lines are not wrapped when the output is a pipe, so that they can be searched."""
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _UNWRAPPED)


def show(*parts: RenderableType) -> None:
    out = console()
    for part in parts:
        out.print(part)


def print_json(value: Any) -> None:
    print(json.dumps(jsonable(value), indent=2))


def print_json_list(values: Iterable[Any]) -> None:
    """Prints a JSON list item by item, so that a long one is never all in memory."""
    opening = "["
    for value in values:
        print(opening, textwrap.indent(json.dumps(jsonable(value), indent=2), "  "), sep="\n", end="")
        opening = ","
    print("[]" if opening == "[" else "\n]")


def text(value: object, style: str = "") -> Text:
    return Text.assemble((inert(value), style))


def paragraphs(value: str) -> Text:
    """Keeps line breaks. Use it only inside a frame, so that no line can be mistaken for the command's own."""
    return Text("\n").join(text(line.expandtabs(4)) for line in value.replace("\r\n", "\n").split("\n"))


def state(word: str) -> Text:
    return text(word, next((colour for colour, words in _COLOURS.items() if word in words), "cyan"))


def heading(words: str) -> Text:
    return Text("\n") + text(words, "bold")


def span(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3_600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def in_utc(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def local(moment: datetime) -> str:
    return f"{moment:%a %Y-%m-%d %H:%M %Z}"


def compact(value: Any) -> str:
    return json.dumps(jsonable(value), ensure_ascii=False)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    made = Table(box=None, pad_edge=False, header_style="dim")
    for name in columns:
        number = name in _NUMBERS
        made.add_column(name, justify="right" if number else "left", overflow="fold", no_wrap=number or name in _WHOLE)
    for row in rows:
        made.add_row(*map(_cell, row))
    return made


def _cell(value: object) -> Text:
    if isinstance(value, Text):
        return value
    return text(f"{value:,}" if isinstance(value, int) else "" if value is None else value)


def is_terminal() -> bool:
    return sys.stdin.isatty()


def agrees(question: str) -> bool:
    print(f"{inert(question)} [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def announce(what: str, *, yes: bool) -> None:
    """Says what is about to happen and, on a terminal, asks first. A script is never asked."""
    print(inert(what), file=sys.stderr)
    if not yes and is_terminal() and not agrees("Go ahead?"):
        fail("Nothing was changed.", Exit.BAD_INPUT)
