"""A template's file as plain data, with each short form such as `!Ref` in its long form."""

import functools
import json
from pathlib import Path
from typing import Any

import yaml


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
    """The result is shared between callers, and must not be changed."""
    return parse(path.read_text(encoding="utf-8-sig"))


@functools.lru_cache(maxsize=16)
def parse(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return yaml.load(text, _Loader)


def as_text(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
