"""The intrinsic functions whose result depends on their arguments alone."""

import base64
import ipaddress
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from eachturn._deploy.references import REGION
from eachturn._deploy.template_file import as_text


def apply(function: str, argument: Any, mappings: Mapping[Any, Any]) -> Any:
    """Takes arguments that are already resolved. Raises ValueError with the reason why a deploy would refuse them."""
    match function.removeprefix("Fn::"), argument:
        case "Equals", [left, right]:
            return as_text(left) == as_text(right)
        case "Not", [value]:
            return not is_true(value)
        case "And", [*values]:
            return all(map(is_true, values))
        case "Or", [*values]:
            return any(map(is_true, values))
        case "Join", [str(separator), [*values]] if not any(isinstance(value, list) for value in values):
            return separator.join(map(as_text, values))
        case "Split", [str(separator), text] if not isinstance(text, list):
            return as_text(text).split(separator)
        case "Select", [index, [*values]]:
            if not 0 <= int(index) < len(values):
                raise ValueError(f"{values} has no member {index}. Members count from 0")
            return values[int(index)]
        case "Length", [*values]:
            return len(values)
        case "FindInMap", [name, first, second, *options]:
            return _find(mappings, [name, first, second], options[0] if options else {})
        case "Base64", text:
            return base64.b64encode(as_text(text).encode()).decode()
        case "ToJsonString", value:
            return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
        case "GetAZs", region:
            return [f"{region or REGION}{zone}" for zone in "abcdef"]
        case "Cidr", [block, count, bits]:
            network = ipaddress.ip_network(block)
            subnets = network.subnets(new_prefix=network.max_prefixlen - int(bits))
            return [str(subnet) for subnet in itertools.islice(subnets, int(count))]
        case "ImportValue", str(name):
            return re.sub(r"[^\w.-]", "-", name)
    raise ValueError(f"it is unknown here, or does not take {argument!r:.200}. Correct it, or use a parameter")


def is_true(value: object) -> bool:
    return as_text(value).lower() == "true"


def _find(node: Any, keys: list[Any], options: Mapping[str, Any]) -> Any:
    for key in map(as_text, keys):
        # YAML reads a key such as an account's id as a number.
        entries = {as_text(name): value for name, value in node.items()}
        if key not in entries:
            if "DefaultValue" in options:
                return options["DefaultValue"]
            raise ValueError(f"Mappings has no {key!r} on the way to {keys}. Add it")
        node = entries[key]
    return node
