"""The public names, each with its signature and docstring."""

import ast
import inspect
from collections.abc import Iterator
from importlib import import_module
from typing import NamedTuple

import eachturn
from docgen import source

# Objects that are only reached through another name. Their members are listed under the name that users write.
_REACHED = {
    "Inside a job": {
        "ctx": "eachturn._api.context:Context",
        "ctx.job": "eachturn._api.context:Job",
        "ctx.sdk": "eachturn._api.sdk:Sdk",
        "PreviousRun": "eachturn._api.context:PreviousRun",
        "LeadingRun": "eachturn._api.context:LeadingRun",
        "StartedRun": "eachturn._effects.starts:StartedRun",
        "Failure": "eachturn._model.run:Failure",
    },
    "The client": {
        "Client": "eachturn._client.client:Client",
        "client.schedules": "eachturn._client.schedules:Schedules",
    },
}
_DECLARATIONS = {"App", "Bucket", "Cron", "Email", "Env", "Every", "Http", "Limits", "Postgres", "Stripe", "Table"}
_DECLARATIONS |= {"Webhooks"}
_BUILT_BY_USERS = _DECLARATIONS | {"Add", "Attachment", "User"}
_MODULES = ("eachturn.enumerators", "eachturn.testing", "eachturn.console")
# eachturn makes these and hands them over, so their constructors are not public.
_HANDED_OVER = {"Context", "Job", "Sdk", "Schedules", "LoopResult", "IterableJob", "Batch", "SentEmail", "PreviousRun"}
_HANDED_OVER |= {"LeadingRun", "Fault", "Faults", "HttpServices"}


class Entry(NamedTuple):
    """A public name. `code` is its signature, and `fields` are its attributes as lines of a list."""

    name: str
    level: int
    code: str
    doc: str
    fields: tuple[str, ...] = ()


def sections() -> dict[str, list[Entry]]:
    titles = ["Declaring an app", "Inside a job", "Errors and signals", "The client", "What the client returns"]
    found: dict[str, list[Entry]] = {title: [] for title in titles}
    reached = set()
    for title, places in _REACHED.items():
        for shown, place in places.items():
            module, name = place.split(":")
            found[title] += _entries(module, name, shown)
            reached.add(name)
    for name in sorted(set(eachturn.__all__) - reached, key=str.lower):
        found[_section_of(name)] += _entries("eachturn", name, name)
    for module in _MODULES:
        names = sorted(import_module(module).__all__, key=str.lower)
        found[module] = [entry for name in names for entry in _entries(module, name, name)]
    found["eachturn.testing"][:0] = _entries("eachturn.testing.plugin", "stack", "The stack fixture")
    return found


def _section_of(name: str) -> str:
    value = getattr(eachturn, name)
    if inspect.isclass(value) and issubclass(value, BaseException):
        return "Errors and signals"
    if name in _DECLARATIONS | {"job", "FailureReport", "HookPlace"}:
        return "Declaring an app"
    in_a_job = ("Add", "Attachment", "Batch", "IterableJob", "LoopResult", "Row", "SentEmail")
    return "Inside a job" if name in in_a_job or name.isupper() else "What the client returns"


def _entries(module: str, name: str, shown: str) -> Iterator[Entry]:
    definition = source.find(module, name)
    value = getattr(import_module(module), name)
    if definition.is_assignment:
        if isinstance(value, int):
            yield Entry(shown, 3, f"{name} = {value}", f"{source.limit(definition)[1]} The value is in seconds.")
        else:
            yield Entry(shown, 3, "", definition.doc)
    elif isinstance(definition.node, ast.ClassDef):
        yield from _class(value, definition, shown)
    else:
        yield Entry(shown, 3, definition.signature(name) if shown == name else "", definition.doc)


def _class(kind: type, definition: source.Definition, shown: str) -> Iterator[Entry]:
    is_error = issubclass(kind, BaseException)
    # An error's inherited members are listed under its base.
    members = definition.members() if is_error else source.members(kind)
    public = {name: member for name, member in members.items() if not name.startswith("_")}
    code = ""
    if "__init__" in members and kind.__name__ not in _HANDED_OVER:
        code = members["__init__"].signature(shown)
    if is_error:
        base = next(one for one in kind.__mro__[1:] if one.__name__ in eachturn.__all__ or one.__module__ == "builtins")
        code = f"class {shown}({base.__name__})\n{code}".strip()
    elif shown != kind.__name__ and kind.__name__ in eachturn.__all__:
        code = f"{shown}: eachturn.{kind.__name__}"
    fields = [member for member in public.values() if member.is_assignment]
    if kind.__name__ in _BUILT_BY_USERS:
        code, fields = _constructor(kind, members), [field for field in fields if field.doc]
    # Only a constant's value is shown: an error's `code`, or a name in capitals.
    constants = {name for name in vars(kind) if name.isupper() or (is_error and name == "code")}
    listed = tuple(_field(field, with_value=field.name in constants) for field in fields)
    yield Entry(shown, 3, code, definition.doc, listed)
    for name, member in public.items():
        if {"property", "cached_property"} & set(member.decorators):
            yield Entry(f"{shown}.{name}", 4, f"{name}: {ast.unparse(member.node.returns)}", member.doc)
        elif not member.is_assignment:
            yield Entry(f"{shown}.{name}", 4, member.signature(name), member.doc)


def _constructor(kind: type, fields: dict[str, source.Definition]) -> str:
    """The signature that `dataclass` has made from the class's fields."""
    parts = []
    for name, parameter in inspect.signature(kind).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        field = fields[name]
        parts.append(field.parameter(name, field.node.annotation, field.node.value))
    return source.call(kind.__name__, parts)


def _field(field: source.Definition, *, with_value: bool) -> str:
    annotation = getattr(field.node, "annotation", None)
    text = field.parameter(field.name, annotation, field.node.value if with_value else None)
    return f"- `{text}`" + (f": {field.doc}" if field.doc else "")
