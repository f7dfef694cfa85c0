"""Small operations on a template as plain data."""

import re
from collections.abc import Iterator
from typing import Any

import yaml

Node = dict[str, Any]
Place = tuple[str, ...]

FUNCTION: Place = ("Resources", "JobsFunction", "Properties")
VARIABLES: Place = (*FUNCTION, "Environment", "Variables")


class CannotSync(Exception):
    """Its message names the cause and the remedy."""


def at(node: Any, *place: str) -> Any:
    for key in place:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def of_function(document: Node, *place: str) -> Any:
    """A property of JobsFunction, or else of every function."""
    own = at(document, *FUNCTION, *place)
    return at(document, "Globals", "Function", *place) if own is None else own


def put(node: Any, place: Place, entries: Node) -> Node:
    """A copy of `node` with the entries added at that place."""
    found: Node = node or {}
    return found | ({place[0]: put(found.get(place[0]), place[1:], entries)} if place else entries)


def long_form(node: Any) -> Any:
    """A copy in which each Fn::GetAtt takes a list, as it must in an included file."""
    match node:
        case {"Fn::GetAtt": str(target)}:
            return {"Fn::GetAtt": target.split(".", 1)}
        case dict():
            return {key: long_form(value) for key, value in node.items()}
        case list():
            return [long_form(item) for item in node]
    return node


def replaced(node: Any, old: Any, new: Any) -> Any:
    if node == old:
        return new
    if isinstance(node, dict):
        return {key: replaced(value, old, new) for key, value in node.items()}
    return [replaced(item, old, new) for item in node] if isinstance(node, list) else node


def references(node: Any) -> Iterator[str]:
    match node:
        case {"Ref": str(name)}:
            yield name
        case dict():
            for value in node.values():
                yield from references(value)
        case list():
            for item in node:
                yield from references(item)


def sub(pattern: str, value: Any) -> Node:
    """Fn::Sub of a pattern, with `value`, which is text or a function's call, in place of its `%s`."""
    match value:
        case {"Ref": str(name)}:
            return {"Fn::Sub": pattern % f"${{{name}}}"}
        case {"Fn::GetAtt": [str(name), str(attribute)]}:
            return {"Fn::Sub": pattern % f"${{{name}.{attribute}}}"}
        case dict():
            return {"Fn::Sub": [pattern % "${Value}", {"Value": value}]}
    return {"Fn::Sub": pattern % str(value).replace("${", "${!")}


def pascal(name: str) -> str:
    return "".join(word.capitalize() for word in re.findall("[A-Za-z0-9]+", name))


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)


def _text(dumper: yaml.SafeDumper, text: str) -> yaml.Node:
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style="|" if "\n" in text else None)


_Dumper.add_representer(str, _text)


def dump(node: Node) -> str:
    return yaml.dump(node, Dumper=_Dumper, sort_keys=False, width=10_000)
