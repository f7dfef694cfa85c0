"""A template's file as plain data: loading it, finding and adding entries, and writing it as YAML.

Loading turns each short form, such as `!Ref`, into its long form. Nothing is resolved here: template.py does that.
The user's own text is edited by single lines, which leaves every other character as it is.
"""

import functools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from eachturn.errors import SetupError

Node = dict[str, Any]
# The keys that lead to an entry, from the top of the template.
Place = tuple[str, ...]

FUNCTION: Place = ("Resources", "JobsFunction", "Properties")
VARIABLES: Place = (*FUNCTION, "Environment", "Variables")


class _Loader(yaml.SafeLoader):
    pass


def _long_form(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> dict[str, Any]:
    name = tag if tag in ("Ref", "Condition") else f"Fn::{tag}"
    if isinstance(node, yaml.SequenceNode):
        return {name: loader.construct_sequence(node, deep=True)}
    if isinstance(node, yaml.MappingNode):
        return {name: loader.construct_mapping(node, deep=True)}
    return {name: node.value}


_Loader.add_multi_constructor("!", _long_form)
# CloudFormation has no dates, and keeps them as written.
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def load(path: Path) -> Any:
    """Parses a YAML or JSON file. The result is cached and shared between callers, so never change it."""
    return parse(path.read_text(encoding="utf-8-sig"))


@functools.lru_cache(maxsize=16)
def parse(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return yaml.load(text, _Loader)


def as_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def at(node: Any, *place: str) -> Any:
    """The entry under these keys, or None if there is none."""
    for key in place:
        node = node.get(key) if isinstance(node, dict) else None
    return node


def of_function(document: Node, *place: str) -> Any:
    """A property of JobsFunction. If the function does not set it, the value in Globals."""
    own = at(document, *FUNCTION, *place)
    return at(document, "Globals", "Function", *place) if own is None else own


def image_context(document: Node) -> str | None:
    """The folder that JobsFunction's container image is built from, or None if the function is no image."""
    if at(document, *FUNCTION, "PackageType") != "Image":
        return None
    return as_text(at(document, *FUNCTION[:-1], "Metadata", "DockerContext") or ".")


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
    """A copy of `node` with `new` wherever it had `old`."""
    if node == old:
        return new
    if isinstance(node, dict):
        return {key: replaced(value, old, new) for key, value in node.items()}
    return [replaced(item, old, new) for item in node] if isinstance(node, list) else node


def references(node: Any) -> Iterator[str]:
    """Yields each resource and parameter that a `Ref`, `Fn::GetAtt` or `Fn::Sub` under `node` names."""
    match node:
        case {"Ref": str(name)} | {"Fn::GetAtt": str(name) | [str(name), *_]}:
            yield name.partition(".")[0]
        case {"Fn::Sub": str(text)}:
            yield from re.findall(r"\$\{([\w:]+)", text)
        case {"Fn::Sub": [str(text), dict(variables)]}:
            yield from (name for name in references({"Fn::Sub": text}) if name not in variables)
            yield from references(variables)
        case dict():
            for value in node.values():
                yield from references(value)
        case list():
            for item in node:
                yield from references(item)


def sub(pattern: str, value: Any) -> Node:
    """An Fn::Sub that puts `value` in place of the pattern's `%s`. The value is text or an intrinsic function."""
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


_Entry = tuple[yaml.Node, yaml.Node]


def with_line(text: str, place: Place, line: str) -> str:
    """Adds a `key: value` line to the mapping at `place`. The line must be valid in YAML's flow style too."""
    wanted = put(parse(text), place, parse(line))
    with suppress(yaml.YAMLError):
        if not text.lstrip().startswith("{") and parse(edited := _insert(text, place, line)) == wanted:
            return edited
    raise SetupError(f"sync cannot edit {'.'.join(place)} as it is written. Add this there, and sync again: {line}")


def without_key(text: str, place: Place) -> str:
    """Removes an entry, together with any parent mapping that would be left empty."""
    document = parse(text)
    while len(at(document, *place[:-1])) == 1:
        place = place[:-1]
    key, value = _entries(text, place)[-1]
    with suppress(yaml.YAMLError):
        edited = text[: _line_start(text, key.start_mark.index)] + text[_end(text, value) :]
        if parse(edited) == _without(document, place):
            return edited
    raise SetupError(f"sync cannot edit {'.'.join(place)} as it is written. Remove it, and sync again.")


def _without(node: Any, place: Place) -> Any:
    if len(place) == 1:
        return {key: value for key, value in node.items() if key != place[0]}
    return node | {place[0]: _without(node[place[0]], place[1:])}


def _insert(text: str, place: Place, line: str) -> str:
    text += "\n" * (not text.endswith("\n"))
    entries = _entries(text, place)
    missing = place[len(entries) :]
    if not entries:
        # A new Outputs section goes at the end, and any other new section above Resources, as is customary.
        resources = _entries(text, ("Resources",))
        if place[0] == "Outputs" or not resources:
            return f"{text}\n{_block(missing, line, 0)}"
        position = _line_start(text, resources[0][0].start_mark.index)
        while position and text.startswith("#", above := _line_start(text, position - 1)):
            position = above
        return f"{text[:position]}{_block(missing, line, 0)}\n{text[position:]}"
    key, value = entries[-1]
    if not isinstance(value, yaml.MappingNode):
        position, indent = _line_end(text, key.end_mark.index), key.start_mark.column + 2
    elif value.flow_style:
        position = text.index("{", value.start_mark.index) + 1
        nested = "".join(f"{name}: {{" for name in missing) + line + "}" * len(missing)
        return text[:position] + nested + ", " * bool(value.value) + text[position:]
    else:
        position, indent = _end(text, value), value.value[0][0].start_mark.column
    return text[:position] + _block(missing, line, indent) + text[position:]


def _block(keys: Place, line: str, indent: int) -> str:
    lines = [*(f"{key}:" for key in keys), line]
    return "".join(f"{' ' * (indent + 2 * depth)}{each}\n" for depth, each in enumerate(lines))


def _entries(text: str, place: Place) -> list[_Entry]:
    """The YAML nodes of each key and value on the way to `place`. It stops at the first key that is missing."""
    node, found = yaml.compose(text, yaml.SafeLoader), []
    for name in place:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        if (entry := next((pair for pair in pairs if pair[0].value == name), None)) is None:
            break
        found.append(entry)
        node = entry[1]
    return found


def _end(text: str, node: yaml.Node) -> int:
    """The index of the line after the node. A block's own end mark is no use, as it includes trailing comments."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return _line_end(text, node.end_mark.index - 1)


def _line_start(text: str, index: int) -> int:
    return text.rfind("\n", 0, index) + 1


def _line_end(text: str, index: int) -> int:
    return text.find("\n", index) + 1 or len(text)
