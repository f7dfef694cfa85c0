"""`--param NAME=VALUE`, read by the job's JSON Schema, and the list of a job's parameters in `--help`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from eachturn._model.params import Schema, from_text, kinds_of, spelled
from eachturn._model.sent_params import EventData
from eachturn.cli import fail
from eachturn.cli.deployed import Deployed, reach
from eachturn.errors import inert

_BOOLEANS = {"true": True, "false": False, "yes": True, "no": False}
_PLACEHOLDERS = {"string": "TEXT", "integer": "N", "number": "NUMBER", "boolean": "true|false", "null": "null"}
_FORMATS = {"date": "YYYY-MM-DD", "date-time": "TIME"}


def with_params(deployed: Deployed, job: str, handler: str | None, data: Any, pairs: Sequence[str] | None) -> Any:
    """Returns `data` with the pairs in it. What fits no type stays text, for the function to refuse by name."""
    if not pairs:
        return EventData(data) if isinstance(data, dict) else data
    if bare := [pair for pair in pairs if not (pair.partition("=")[0] and "=" in pair)]:
        fail(f"--param is {bare[0]!r:.80}. Write NAME=VALUE, as in --param period=2026-11-01.")
    if not isinstance(data, dict | None):
        fail("--data is not a JSON object, so --param cannot add to it. Give only one of them.")
    if (root := _schema(deployed, handler or job)) is None:
        fail(f"The job {job!r} declares no parameters to read --param by. Give --data, or add @job(params=...) to it.")
    texts: dict[str, list[str]] = {}
    for name, _, value in (pair.partition("=") for pair in pairs):
        texts.setdefault(name, []).append(value)
    data = data or {}
    for name, values in texts.items():
        *outer, last = [name] if name in root.get("properties", {}) else name.split(".")
        place, kinds = data, [root]
        for part in outer:
            place, kinds = place.setdefault(part, {}), _field(root, kinds, part)
            if not isinstance(place, dict):
                fail(f"--param {name:.80} is part of {part:.80}, which was given as a whole. Give only one of them.")
        place[last] = _values(root, _field(root, kinds, last), name, values)
    return data


def described(job: str, stack: str | None, profile: str | None, region: str | None) -> list[tuple[str, str]]:
    """Rows of help for the job's parameters."""
    with reach(stack, profile, region, job) as deployed:
        root = _schema(deployed, job) or {}
    return [(inert(usage), inert(said)) for usage, said in _rows(root, root, "", ())]


def _schema(deployed: Deployed, job: str) -> Schema | None:
    return deployed.client.describe(job).params


def _field(root: Schema, kinds: list[Schema], name: str) -> list[Schema]:
    found = (kind.get("properties", {}).get(name, kind.get("additionalProperties")) for kind in kinds)
    return [kind for schema in found for kind in kinds_of(root, schema)]


def _values(root: Schema, kinds: list[Schema], name: str, texts: list[str]) -> Any:
    """A list is given as JSON, or by naming it once for each item."""
    lists = [kind for kind in kinds if kind.get("type") == "array"]
    if len(texts) == 1:
        value = _value(kinds, texts[0])
        if not lists or not isinstance(value, str) or any(kind.get("type") == "string" for kind in kinds):
            return value
    elif not lists:
        fail(f"--param {name:.80} is given {len(texts)} times, and is not a list. Give it once.")
    places = lists[0].get("prefixItems", [])
    items = [places[n] if n < len(places) else lists[0].get("items") for n in range(len(texts))]
    return [_value(list(kinds_of(root, item)), text) for item, text in zip(items, texts, strict=True)]


def _value(kinds: list[Schema], text: str) -> Any:
    for choice in (choice for kind in kinds for choice in kind.get("enum", ())):
        if text == spelled(choice):
            return choice
    types = {kind.get("type") for kind in kinds if "enum" not in kind}
    is_free_text = any(one.get("type") == "string" and not {"format", "pattern", "enum"} & one.keys() for one in kinds)
    if text == "null" and "null" in types and not is_free_text:
        return None
    # Text stays text wherever text will do, so an id keeps its zeros and an amount its digits.
    if "string" in types:
        return text
    if "boolean" in types and text.lower() in _BOOLEANS:
        return _BOOLEANS[text.lower()]
    with suppress(ValueError):
        parsed = from_text(text)
        is_number = type(parsed) in (int, float) and types & {"integer", "number"}
        is_whole = (isinstance(parsed, list) and "array" in types) or (isinstance(parsed, dict) and "object" in types)
        if is_number or None in types or is_whole:
            return parsed
    return text


def _rows(root: Schema, schema: Schema, prefix: str, within: tuple[Schema, ...]) -> Iterator[tuple[str, str]]:
    for name, field in schema.get("properties", {}).items():
        kinds = list(kinds_of(root, field))
        if nested := next((kind for kind in kinds if "properties" in kind and kind not in within), None):
            yield from _rows(root, nested, f"{prefix}{name}.", (*within, nested))
            continue
        notes = [
            field.get("description"),
            "Repeat it for each item." * any(kind.get("type") == "array" for kind in kinds),
            "[required]" * (name in schema.get("required", ())),
            f"[default: {spelled(field['default']) or 'empty'}]" if "default" in field else None,
        ]
        yield f"--param {prefix}{name}={_placeholder(root, kinds)}", " ".join(filter(None, notes))


def _placeholder(root: Schema, kinds: list[Schema], *, in_list: bool = False) -> str:
    def one(kind: Schema) -> str:
        if "enum" in kind:
            return "|".join(map(spelled, kind["enum"]))
        if kind.get("type") == "array" and not in_list:
            return _placeholder(root, list(kinds_of(root, kind.get("items"))), in_list=True)
        if "format" in kind:
            return _FORMATS.get(kind["format"], str(kind["format"]).upper())
        return _PLACEHOLDERS.get(str(kind.get("type")), "JSON")

    return "|".join(one(kind) for kind in kinds if kind.get("type") != "null") or "JSON"
