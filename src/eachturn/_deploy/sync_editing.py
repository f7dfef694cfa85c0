"""Adds and removes single lines of the user's template, leaving every other character as it is."""

from contextlib import suppress
from typing import Any

import yaml

from eachturn._deploy.template_file import Place, at, parse, put
from eachturn.errors import SetupError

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
