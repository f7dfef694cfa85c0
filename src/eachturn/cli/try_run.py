"""`try`: what one turn would send, write and bill. A list with no drawing of its own gets a table of its fields."""

import re
from collections.abc import Iterator
from html.parser import HTMLParser
from typing import Any

from rich.console import Group, RenderableType
from rich.panel import Panel
from rich.text import Text

from eachturn.cli import Exit
from eachturn.cli.deployed import Deployed, require_force
from eachturn.cli.params import with_params
from eachturn.cli.terminal import compact, heading, paragraphs, print_json, show, state, table, text
from eachturn.errors import counted

# Other kinds of effect are named only where there are some.
_ALWAYS_NAMED = frozenset({"emails", "writes", "stripe_calls"})
_EXITS = {"completed": Exit.OK, "more": Exit.OK, "partial": Exit.PARTIAL}
_PEOPLE = {"To": "to", "Cc": "cc", "Bcc": "bcc", "Reply-To": "reply_to"}
_BLOCKS = frozenset({"p", "div", "table", "ul", "ol", "blockquote", "pre", "hr", "h1", "h2", "h3", "h4", "h5", "h6"})
_MARKS = {"br": "\n", "tr": "\n", "li": "\n- ", "td": " ", "th": " "}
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
        mark = f"[{dict(attrs).get('alt') or 'image'}]" if tag == "img" else _MARKS.get(tag, "")
        self._parts.append("\n\n" if tag in _BLOCKS else mark)

    def handle_endtag(self, tag: str) -> None:
        self._unseen = False
        self._parts.append("\n\n" if tag in _BLOCKS else f" <{self._link}>" if tag == "a" and self._link else "")

    def handle_data(self, data: str) -> None:
        if not self._unseen:
            self._parts.append(re.sub(r"\s+", " ", data))

    def __str__(self) -> str:
        lines = "\n".join(line.strip() for line in "".join(self._parts).split("\n"))
        return re.sub(r"\n{3,}", "\n\n", lines).strip()


def _drawn(name: str, noun: str, items: list[dict[str, Any]]) -> RenderableType:
    if name == "emails":
        return Group(*map(email_panel, items))
    if name == "stripe_calls":
        items = [
            {"row": one["row"], "request": f"{one['method']} {one['path']}", "parameters": one["params"]}
            for one in items
        ]
    columns = list(dict.fromkeys(column for item in items for column in item))
    cells = ([item.get(column) for column in columns] for item in items)
    rows = [[compact(cell) if isinstance(cell, dict | list) else cell for cell in row] for row in cells]
    return Group(heading(f"{noun[:1].upper()}{noun[1:]}s"), table(columns, rows))


def email_panel(email: dict[str, Any]) -> Panel:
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


def try_once(
    deployed: Deployed, job: str, *, as_json: bool, data: Any, param: list[str] | None, force: bool, **options: Any
) -> Exit:
    params = with_params(deployed, job, options["handler"], data, param)
    if options["live"]:
        require_force(deployed.client.review_start(job, window_start=options["window_start"]).warning, force=force)
    with deployed.changing(job) as client:
        answer = client.try_job(job, params, **options)
    return shown(answer, as_json=as_json)


def shown(answer: dict[str, Any], *, as_json: bool) -> Exit:
    if as_json:
        print_json(answer)
    else:
        show(*_parts(answer))
    code = _EXITS.get(answer["status"], Exit.PROBLEM)
    return Exit.PARTIAL if code is Exit.OK and answer["failed"] else code


def _parts(answer: dict[str, Any]) -> Iterator[RenderableType]:
    lists = [(name, noun) for name, noun in answer["nouns"].items() if name != "writes"]
    lists.insert(1, ("writes", answer["nouns"]["writes"]))
    lists = [(name, noun) for name, noun in lists if name in _ALWAYS_NAMED or answer.get(name)]
    yield from (_drawn(name, noun, answer[name]) for name, noun in lists if answer.get(name))
    if rows := [[one["uid"], text(one["code"], "red"), one["message"]] for one in answer["failures"]]:
        yield heading("Failures")
        yield table(["row", "code", "message"], rows)
    if warnings := [*answer["warnings"], *answer["unseen"]]:
        yield heading("Warnings")
        yield from (text(warning, "yellow") for warning in warnings)
    yield heading(f"{answer['job']}  ") + state(answer["status"]) + text(f"  {answer['summary']}")
    if error := answer["error"]:
        yield text(error["code"], "red") + text(f": {error['message']}")
    if answer["result"] is not None:
        yield text(f"Result: {compact(answer['result'])}", "dim")
    if answer["status"] == "more":
        yield text(f"A run would go on from the position {compact(answer['position'])}.")
    if not answer["dry_run"]:
        yield text(f"This try was live: its {_listed([f'{noun}s' for _, noun in lists])} were real.", "yellow")
        return
    held = _listed([counted(len(answer.get(name, ())), noun) for name, noun in lists])
    yield text(f"A dry try: {held} were only shown.")
    if (chosen := answer.get("rows", 0)) > answer["done"] + answer["failed"]:
        yield text(
            f"That is for {answer['done'] + answer['failed']:,} of the {chosen:,} rows that the retry would take."
        )
    if held_back := answer.get("held_back"):
        yield text(held_back, "dim")
    for one in answer.get("own_connections", ()):
        verb = "was refused a call to" if one["refused"] else "really read from"
        yield text(f"{one['at']} {verb} {one['to']}.", "yellow")
    if answer["left_out"]:
        yield text(f"{answer['left_out']:,} more did not fit in the answer. Lower --limit.", "yellow")


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))
