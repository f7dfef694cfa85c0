"""A template parameter's value, by its type, and the constraints that a deploy would hold it to."""

import re
from collections.abc import Mapping
from typing import Any

from eachturn._deploy.template_file import as_text


def value_of(name: str, declared: Mapping[str, Any], given: object) -> str | list[str]:
    value = _default(name, declared) if given is None else given
    text = ",".join(map(as_text, value)) if isinstance(value, list | tuple) else as_text(value)
    return [member.strip() for member in text.split(",")] if "List" in declared.get("Type", "") else text


def broken_constraint(declared: Mapping[str, Any], value: str | list[str]) -> str | None:
    for text in value if isinstance(value, list) else [value]:
        is_numeric = declared.get("Type") in ("Number", "List<Number>")
        if is_numeric and not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
            return f"Type: {declared['Type']}"
        size, measure = (float(text), "Value") if is_numeric else (len(text), "Length")
        holds = {
            "AllowedValues": text in map(as_text, declared.get("AllowedValues", [text])),
            "AllowedPattern": _fits(declared.get("AllowedPattern"), text),
            f"Min{measure}": size >= float(declared.get(f"Min{measure}", size)),
            f"Max{measure}": size <= float(declared.get(f"Max{measure}", size)),
        }
        if broken := next((name for name in holds if not holds[name]), None):
            return f"{broken}: {declared[broken]}"
    return None


def _fits(pattern: object, text: str) -> bool:
    try:
        return pattern is None or re.fullmatch(str(pattern), text) is not None
    except re.error:
        # CloudFormation's patterns are Java's, and Python cannot read them all.
        return True


def _default(name: str, declared: Mapping[str, Any]) -> Any:
    if "Default" in declared:
        return "" if declared["Default"] is None else declared["Default"]
    if "AllowedValues" in declared:
        return declared["AllowedValues"][0]
    if declared.get("Type") in ("Number", "List<Number>"):
        return declared.get("MinValue", 1)
    words = [word.lower() for word in re.findall("[A-Z]+[a-z0-9]*|[a-z0-9]+", name)]
    if words[-1] in ("email", "sender", "address"):
        return f"{words[0]}@example.com"
    return "example.com" if words[-1] in ("domain", "identity") else "-".join(words)
