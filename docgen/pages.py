"""Lays out each generated page as Markdown."""

import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec
from typer.main import get_command

import eachturn
from docgen import api, source
from eachturn import events
from eachturn._model.run import Run
from eachturn.cli import Exit
from eachturn.cli.commands import app
from eachturn.settings import Settings

_PACKAGE = Path(eachturn.__file__).parent
_NOTICE = "<!-- Generated from the docstrings and comments in src/eachturn. Edit those, and run: make docs -->"
_TOPICS = ("Runs", "Loops", "The journal", "Email", "Calls", "Tables", "Files", "Operating")


def _api() -> Iterator[str]:
    sections = api.sections()
    yield "# Python API"
    yield "A name that starts with a capital, and `job`, is imported from `eachturn` unless its section names a module."
    yield "\n".join(f"- [{title}](#{anchor(title)})" for title in sections)
    for title, entries in sections.items():
        yield f"## {title}"
        if title.startswith("eachturn."):
            yield inspect.getdoc(import_module(title))
        yield ", ".join(f"[{entry.name}](#{anchor(entry.name)})" for entry in entries if entry.level == 3)
        for entry in entries:
            yield f"{'#' * entry.level} {entry.name}"
            yield entry.code and f"```python\n{entry.code}\n```"
            yield entry.doc
            yield "\n".join(entry.fields)


def _commands() -> Iterator[str]:
    commands = get_command(app).commands
    yield "# Commands"
    yield ", ".join(f"[{name}](#{name})" for name in commands)
    yield source.module_doc("eachturn.cli")
    yield "## Exit codes"
    yield "`show`, `watch`, `try` and the commands that go on to watch a run exit with the run's outcome."
    meanings = source.members(Exit)
    yield _table(["code", "meaning"], ([str(code.value), meanings[code.name].doc] for code in Exit))
    yield "## Every command"
    for name, command in commands.items():
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        usage = [one.metavar if one.required else f"[{one.metavar}]" for one in arguments]
        yield f"### {name}"
        yield f"`{' '.join(['eachturn', name, *usage])}`"
        yield inspect.cleandoc(command.help)
        yield _table(["argument or option", "meaning"], map(_option, command.params))


def _option(option: Any) -> list[str]:
    if option.param_type_name == "argument":
        return [f"`{option.metavar}`", option.help]
    value = "" if option.is_flag else option.metavar
    names = ", ".join(f"`{name}`" for name in (*option.opts, *option.secondary_opts))
    notes = [option.help]
    if option.default not in (None, False):
        notes.append(f"The default is `{option.opts[0] if option.is_flag else option.default}`.")
    if option.multiple:
        notes.append("It may be given several times.")
    return [f"{names} {value}".strip(), " ".join(notes)]


def _events() -> Iterator[str]:
    yield "# Events"
    yield ", ".join(f"[{action}](#{action})" for action in events.ACTIONS)
    yield source.module_doc("eachturn.events")
    yield "## Every action"
    for action, kind in events.ACTIONS.items():
        yield f"### {action}"
        yield source.find("eachturn.events", kind.__name__).doc
        declared = source.members(kind)
        rows = [
            [f"`{field.name}`", _default(field), declared[field.name].comment("#:") or _expected(action, field.name)]
            for field in msgspec.structs.fields(kind)
        ]
        yield _table(["field", "default", "meaning"], rows) if rows else ""
    yield "## The run's record"
    yield source.members(Run)["attributes"].doc.partition("\n\n")[2]


def _expected(action: str, field: str) -> str:
    """The words with which a bad value of the field is refused."""
    words = events.expected(action, field)
    return f"{words[0].upper()}{words[1:]}."


def _default(field: msgspec.structs.FieldInfo) -> str:
    if field.required:
        return "required"
    is_plain = isinstance(field.default, int | float | str) and field.default != ""
    return f"`{msgspec.json.encode(field.default).decode()}`" if is_plain else ""


def _codes() -> Iterator[str]:
    yield "# Error codes"
    for block in source.module_doc("eachturn._model.codes").split("\n\n"):
        found = codes_in(block)
        rows = ([f'<a id="{code.lower()}"></a>`{code}`', cause] for code, cause in found)
        yield _table(["code", "cause"], rows) if found else block


def codes_in(text: str) -> list[tuple[str, str]]:
    """Each `CODE: sentence` in the text. A sentence goes on in indented lines."""
    return re.findall(r"^([A-Z][A-Z_]+): (\S.*)", text.replace("\n    ", " "), re.MULTILINE)


def _limits() -> Iterator[str]:
    yield "# Limits and settings"
    yield "These are eachturn's own limits. For those that you set on a job, see [`Limits`](api.md#limits)."
    stated = _stated_limits()
    if unknown := stated.keys() - set(_TOPICS):
        raise ValueError(f"A limit's comment starts with {min(unknown)!r}. Start it with one of {', '.join(_TOPICS)}.")
    for topic in _TOPICS:
        yield f"## {topic}"
        yield "\n".join(f"- {sentence}" for sentence in stated[topic])
    yield "## Values"
    yield source.module_doc("eachturn._model.encoding")
    yield "## Settings"
    declared = source.members(Settings)
    fields = msgspec.structs.fields(Settings)
    rows = ([f"`{field.encode_name}`", _default(field), declared[field.name].doc] for field in fields)
    yield _table(["environment variable", "default", "meaning"], rows)
    yield source.module_doc("eachturn.settings")


def _stated_limits() -> dict[str, list[str]]:
    """The sentence of each constant that has one, by topic."""
    found = defaultdict(list)
    # The limits that several modules share come first.
    for path in sorted(_PACKAGE.rglob("*.py"), key=lambda path: (path.name != "limits.py", path.parts)):
        if "\n#: " not in path.read_text("utf-8"):
            continue
        module = ".".join(path.relative_to(_PACKAGE.parent).with_suffix("").parts)
        for definition in source.definitions(module).values():
            if definition.comment("#:"):
                topic, sentence = source.limit(definition)
                found[topic].append(sentence)
    return found


def _table(heads: list[str], rows: Iterable[list[str]]) -> str:
    lines = [heads, ["---"] * len(heads), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def anchor(heading: str) -> str:
    """The anchor that GitHub gives a heading."""
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


PAGES = {"api.md": _api, "commands.md": _commands, "events.md": _events, "codes.md": _codes, "limits.md": _limits}


@cache
def pages() -> dict[str, str]:
    return {name: "\n\n".join(filter(None, [_NOTICE, *parts()])) + "\n" for name, parts in PAGES.items()}
