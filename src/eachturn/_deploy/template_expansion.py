"""What a deploy does to a template before it evaluates anything: `Fn::ForEach`, and `AWS::Include` of a local file."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from eachturn._deploy.template_file import as_text, load


def expand(node: Any, folder: Path, resolve: Callable[[Any], Any]) -> Any:
    if isinstance(node, list):
        return [expand(item, folder, resolve) for item in node]
    if not isinstance(node, dict):
        return node
    expanded: dict[Any, Any] = {}
    for key, value in node.items():
        match key, value:
            case str(), [identifier, members, body] if key.startswith("Fn::ForEach::"):
                for member in resolve(members):
                    expanded |= expand(_filled(body, identifier, as_text(member)), folder, resolve)
            case "Fn::Transform", {"Name": "AWS::Include", "Parameters": {"Location": str(path)}} if "://" not in path:
                included = expand(load(folder / path), folder, resolve)
                if not isinstance(included, dict):
                    return included
                expanded |= included
            case _:
                expanded[key] = expand(value, folder, resolve)
    return expanded


def _filled(node: Any, identifier: str, member: str) -> Any:
    def fill(text: str) -> str:
        plain = re.sub(r"[^A-Za-z0-9]", "", member)
        return text.replace(f"${{{identifier}}}", member).replace(f"&{{{identifier}}}", plain)

    match node:
        case {"Ref": name} if name == identifier:
            return member
        case {"Fn::Sub": str(text)}:
            return {"Fn::Sub": fill(text)}
        case {"Fn::Sub": [str(text), variables]}:
            return {"Fn::Sub": [fill(text), _filled(variables, identifier, member)]}
        case dict():
            return {fill(as_text(key)): _filled(value, identifier, member) for key, value in node.items()}
        case list():
            return [_filled(item, identifier, member) for item in node]
    return node
