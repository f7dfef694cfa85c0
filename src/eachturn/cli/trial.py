"""`try`: what one turn would do, with its emails as their readers would see them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from html.parser import HTMLParser
from typing import Any

from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.text import Text

from eachturn.cli.deployed import Deployed
from eachturn.cli.exits import Exit
from eachturn.cli.terminal import compact, counted, heading, paragraphs, print_json, show, state, table, text

_EXITS = {"completed": Exit.OK, "more": Exit.OK, "partial": Exit.PARTIAL}
_PEOPLE = {"To": "to", "Cc": "cc", "Bcc": "bcc", "Reply-To": "reply_to"}
_BLOCKS = frozenset({"p", "div", "table", "ul", "ol", "blockquote", "pre", "hr", "h1", "h2", "h3", "h4", "h5", "h6"})
_UNSEEN = frozenset({"style", "script", "title"})


class _Words(HTMLParser):
    """An HTML body's words, with each link's address after it."""

    def __init__(self, html: str) -> None:
        super().__init__()
        self._parts: list[str] = []
        self._link: str | None = None
        self._unseen = False
        self.feed(html)
        self.close()

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self._unseen = tag in _UNSEEN
        if tag == "a":
            self._link = dict(attrs).get("href")
        marks = {
            "br": "\n",
            "tr": "\n",
            "li": "\n- ",
            "td": " ",
            "th": " ",
            "img": f"[{dict(attrs).get('alt') or 'image'}]",
        }
        self._parts.append("\n\n" if tag in _BLOCKS else marks.get(tag, ""))

    def handle_endtag(self, tag: str) -> None:
        self._unseen = False
        self._parts.append("\n\n" if tag in _BLOCKS else f" <{self._link}>" if tag == "a" and self._link else "")

    def handle_data(self, data: str) -> None:
        if not self._unseen:
            self._parts.append(re.sub(r"\s+", " ", data))

    def __str__(self) -> str:
        lines = "\n".join(line.strip() for line in "".join(self._parts).split("\n"))
        return re.sub(r"\n{3,}", "\n\n", lines).strip()


def try_once(deployed: Deployed, job: str, *, as_json: bool, **fields: Any) -> Exit:
    answer = deployed.send("try", job, **fields)
    if as_json:
        print_json(answer)
    else:
        show(*_parts(answer))
    code = _EXITS.get(answer["status"], Exit.PROBLEM)
    return Exit.PARTIAL if code is Exit.OK and answer["failed"] else code


def _parts(answer: dict[str, Any]) -> Iterator[RenderableType]:
    emails, writes, calls = (answer.get(kind, []) for kind in ("emails", "writes", "stripe_calls"))
    yield from map(_email, emails)
    if writes:
        yield heading("Writes")
        rows = [[one["action"], one["table"], compact(one["key"]), compact(one["values"])] for one in writes]
        yield table(["action", "table", "key", "values"], rows)
    if calls:
        yield heading("Stripe writes")
        rows = [[one["row"], f"{one['method']} {one['path']}", compact(one["params"])] for one in calls]
        yield table(["row", "request", "parameters"], rows)
    if failed := answer["failures"]:
        yield heading("Failures")
        yield table(
            ["row", "code", "message"], [[one["uid"], text(one["code"], "red"), one["message"]] for one in failed]
        )
    if answer["warnings"]:
        yield heading("Warnings")
        yield from (text(warning, "yellow") for warning in answer["warnings"])
    yield heading(f"{answer['job']}  ") + state(answer["status"]) + text(f"  {answer['summary']}")
    if error := answer["error"]:
        yield text(error["code"], "red") + text(f": {error['message']}")
    if answer["result"] is not None:
        yield text(f"Result: {compact(answer['result'])}", "dim")
    if answer["status"] == "more":
        yield text(f"A run would go on from the position {compact(answer['position'])}.")
    if not answer["dry_run"]:
        yield text("This try was live: its emails, writes and Stripe calls were real.", "yellow")
        return
    held = f"{counted(len(emails), 'email')}, {counted(len(writes), 'write')} and {counted(len(calls), 'Stripe write')}"
    yield text(f"A dry try: {held} were only shown.")
    if answer["left_out"]:
        yield text(f"{answer['left_out']:,} more did not fit in the answer. Lower --limit.", "yellow")


def _email(email: dict[str, Any]) -> Panel:
    people = {label: ", ".join(email[part]) for label, part in _PEOPLE.items()}
    files = ", ".join(f"{file['filename']} ({counted(file['bytes'], 'byte')})" for file in email["attachments"])
    fields = [("From", email["sender"]), *people.items(), *email["headers"].items(), ("Attached", files)]
    lines = [text(f"{label}: ", "dim") + text(value) for label, value in fields if value]
    lines += [text("Subject: ", "dim") + text(email["subject"], "bold")]
    if email["html"]:
        lines += [Text(), paragraphs(str(_Words(email["html"])))]
    if email["body"]:
        lines += [Text(), *([text("Without HTML:", "dim")] if email["html"] else []), paragraphs(email["body"])]
    title = text(email["row"] or "outside any row")
    return Panel(Group(*lines), title=title, title_align="left", border_style="blue", expand=False)
