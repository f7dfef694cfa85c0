"""Reading a seed file into values that know their lines. `local_app.py` checks them against the app."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any, NoReturn

import yaml
from yaml.reader import ReaderError

from eachturn.errors import SetupError, suggestion

# Only what JSON would take for a number. YAML would also take +15005550006, 01234 and 12:30.
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?")
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}


class BadSeed(SetupError):
    """A seed file cannot be used. The message gives the file, the line, the cause and the remedy."""


@dataclass(frozen=True)
class Part:
    """One node of the file. A part that was left out has no node, and reads as empty."""

    path: Path
    node: yaml.Node | None
    line: int

    def refuse(self, reason: str) -> NoReturn:
        raise BadSeed(f"{self.path}, line {self.line}: {reason}")

    @property
    def is_list(self) -> bool:
        return isinstance(self.node, yaml.SequenceNode)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def is_empty(self) -> bool:
        return not (self.is_list or self.is_mapping) and self.value() is None

    def items(self, what: str) -> list[Part]:
        if self.is_empty:
            return []
        if not isinstance(self.node, yaml.SequenceNode):
            self.refuse(f"{what} must be a list. Begin each item with `- `.")
        return [self._at(node, node) for node in self.node.value]

    def named(self, what: str) -> dict[str, Part]:
        if self.is_empty:
            return {}
        if not isinstance(self.node, yaml.MappingNode):
            self.refuse(f"{what} must be names with values. Write `name: value`, with a space after the colon.")
        own: dict[str, Part] = {}
        for key, value in self.node.value:
            name = self._at(key, key).text("A name")
            if name in own:
                self._at(key, key).refuse(f"{name!r:.60} is already on line {own[name].line}. Remove one of them.")
            if self.node.flow_style and isinstance(value, yaml.ScalarNode) and not (value.value or value.style):
                remedy = "Write `name: value`, with a space after the colon, and quote text that holds a comma."
                self._at(key, key).refuse(f"{name!r:.60} has no value. {remedy}")
            own[name] = self._at(value, key)
        return own.pop("<<").named("What `<<` takes in") | own if "<<" in own else own

    def fields(self, what: str, known: Collection[str]) -> dict[str, Part]:
        """Returns a part for each known name, given or not, and refuses any other name."""
        given = self.named(what)
        for name in (name for name in given if name not in known):
            reason = f"{what} cannot have {name!r:.60}.{suggestion(name, list(known))}"
            given[name].refuse(f"{reason} Use: {', '.join(known)}.")
        return {name: given.get(name) or Part(self.path, None, self.line) for name in known}

    def text(self, what: str) -> str:
        """Returns a single value as it was written."""
        if self.node is None:
            self.refuse(f"{what} is missing. Add it.")
        if not isinstance(self.node, yaml.ScalarNode):
            self.refuse(f"{what} must be text. If it begins with [ or {{, put it in quotes.")
        return str(self.node.value)

    def value(self) -> Any:
        if self.is_list:
            return [item.value() for item in self.items("")]
        if self.is_mapping:
            return {name: part.value() for name, part in self.named("").items()}
        if not isinstance(self.node, yaml.ScalarNode):
            return None
        text = self.node.value
        if self.node.style:
            return text
        if _NUMBER.fullmatch(text):
            return Decimal(text) if "." in text or len(text) > 38 else int(text)
        return _WORDS.get(text.lower(), text)

    def _at(self, node: yaml.Node, marked: yaml.Node) -> Part:
        return Part(self.path, node, marked.start_mark.line + 1)


def read_parts(path: Path) -> Part:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return Part(path, yaml.compose(text, yaml.BaseLoader), 1)
    except OSError as error:
        raise BadSeed(f"The seed {path} cannot be read: {error.strerror}. Check its path.") from None
    except UnicodeDecodeError as error:
        line, reason = error.object[: error.start].count(b"\n"), "This is not UTF-8. Save the file as UTF-8."
    except ReaderError as error:
        line = text[: error.position].count("\n")
        reason = f"YAML does not allow the character U+{error.character:04X}. Remove it, and save the file as UTF-8."
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line if error.problem_mark else 0
        began = f", {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
        remedy = "Indent with spaces, close each bracket, and quote text that holds `: ` or begins with a symbol."
        reason = f"This is not YAML: {error.problem}{began}. {remedy}"
    raise BadSeed(f"{path}, line {line + 1}: {reason}")


SEED_NAME = "seed.yaml"
_SECTIONS = ("parameters", "env", "tables", "buckets", "stripe", "http", "run")


@dataclass(frozen=True)
class SeedTable:
    """`key` is empty unless the seed says how to make the table."""

    at: Part
    rows: list[tuple[Part, dict[str, Any]]]
    key: dict[str, str] = field(default_factory=dict)
    indexes: dict[str, dict[str, str]] = field(default_factory=dict)


@dataclass(frozen=True)
class SeedRun:
    at: Part
    job: str
    params: Any = None
    org: str | None = None


@dataclass(frozen=True)
class Seed:
    parameters: dict[str, tuple[Part, str]] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    tables: dict[str, SeedTable] = field(default_factory=dict)
    # The text of each file, by bucket and key.
    buckets: dict[str, tuple[Part, dict[str, str]]] = field(default_factory=dict)
    stripe: dict[str, list[dict[str, Any]]] = field(default_factory=dict)
    # The arguments of `HttpServices.answer`.
    http: list[dict[str, Any]] = field(default_factory=list)
    runs: list[SeedRun] = field(default_factory=list)


def read_seed(path: Path) -> Seed:
    try:
        return _seed(read_parts(path).fields("A seed", _SECTIONS))
    except RecursionError:
        raise BadSeed(f"{path} has a value that holds itself, or is nested too deep. Write it out.") from None


def _seed(parts: dict[str, Part]) -> Seed:
    def section(name: str) -> list[tuple[str, Part]]:
        return list(parts[name].named(f"`{name}`").items())

    return Seed(
        parameters={name: (part, part.text("A parameter's value")) for name, part in section("parameters")},
        env={name: _variable(name, part) for name, part in section("env")},
        tables={name: _table(name, part) for name, part in section("tables")},
        buckets={name: (part, _files(part)) for name, part in section("buckets")},
        stripe={name: _stripe_objects(name, part) for name, part in section("stripe")},
        http=[_answer(part) for part in parts["http"].items("`http`")],
        runs=[_run(part) for part in parts["run"].items("`run`")],
    )


def _variable(name: str, part: Part) -> str:
    if name == "EACHTURN_STRIPE_URL":
        part.refuse(f"{name} would lead away from the emulated Stripe. Remove it.")
    return part.text("A variable's value")


def _table(name: str, part: Part) -> SeedTable:
    if not part.is_mapping:
        return SeedTable(part, _rows(name, part))
    given = part.fields("A table that is not a list of rows", ("key", "indexes", "rows"))
    indexes = {index: _key(shape) for index, shape in given["indexes"].named("`indexes`").items()}
    key = {} if given["key"].is_empty else _key(given["key"])
    return SeedTable(part, _rows(name, given["rows"]), key, indexes)


def _rows(table: str, part: Part) -> list[tuple[Part, dict[str, Any]]]:
    return [(row, _columns(row, "A row")) for row in part.items(f"The rows of {table!r:.60}") if not row.is_empty]


def _columns(part: Part, what: str) -> dict[str, Any]:
    return {name: column.value() for name, column in part.named(what).items()}


def _key(part: Part) -> dict[str, str]:
    key = {name: kind.text("A column's type") for name, kind in part.named("A primary key").items()}
    if not 1 <= len(key) <= 2 or not set(key.values()) <= {"S", "N"}:
        part.refuse(
            "A primary key is one or two columns, each S for text or N for a number. Write {customer: S, number: N}."
        )
    return key


def _files(part: Part) -> dict[str, str]:
    return {key: file.text("A file's content") for key, file in part.named("A bucket's files").items()}


def _stripe_objects(resource: str, part: Part) -> list[dict[str, Any]]:
    return [_as_json(_columns(one, "A Stripe object")) for one in part.items(f"Stripe's {resource!r:.60}")]


def _answer(part: Part) -> dict[str, Any]:
    given = part.fields("An answer", ("method", "url", "status", "json", "body"))
    status = 200 if given["status"].is_empty else given["status"].value()
    if type(status) is not int or not 100 <= status <= 599:
        given["status"].refuse("`status` must be a number from 100 to 599.")
    return {
        "method": given["method"].text("The answer's `method`"),
        "url": given["url"].text("The answer's `url`"),
        "status": status,
        "json": _as_json(given["json"].value()),
        "body": None if given["body"].is_empty else given["body"].text("`body`"),
    }


def _run(part: Part) -> SeedRun:
    if not part.is_mapping:
        return SeedRun(part, part.text("A job's name"))
    given = part.fields("A run", ("job", "params", "org"))
    org = None if given["org"].is_empty else given["org"].text("`org`")
    return SeedRun(part, given["job"].text("The run's `job`"), _as_json(given["params"].value()), org)


def _as_json(value: Any) -> Any:
    """Rows keep a decimal exact. Everywhere else it is a float, as JSON would give it."""
    return json.loads(json.dumps(value, default=float))
