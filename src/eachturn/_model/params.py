"""A job's typed parameters: read from an event's `data`, and shown as text fields in a form.

msgspec validates a dataclass, and Pydantic its own models. The function imports this only for a job with `params=`,
or one that starts another.

`Defaults` keeps the defaults the same in every turn, lane and retry of a firing. Each turn builds the parameters from
the event's `data`, so validators see only what the event gave. Each field that the event left out is then set to the
finished value that it first had.
"""

from __future__ import annotations

import dataclasses
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import MISSING, dataclass, is_dataclass
from datetime import date
from decimal import Decimal
from typing import Any, get_args, get_type_hints

import msgspec
from msgspec import inspect

from eachturn._model.encoding.codec import EXACT_COPY, digest
from eachturn._model.encoding.objects import field_names, field_of, is_pydantic
from eachturn._model.encoding.sets import attributes_of, with_sorted_sets
from eachturn._model.encoding.values import pack, unpack
from eachturn._model.limits import DATA_BYTES
from eachturn.errors import BadEvent, SetupError, StopRun, refusal, suggestion

# How many faults a refusal names in its message, and how many it lists for a form.
_FAULTS_SAID, _FAULTS_LISTED = 5, 100
_WRONG_SCALAR = ("int_type", "float_type", "bool_type", "string_type")

Schema = dict[str, Any]
_SCALARS = {"string", "integer", "number", "boolean"}


def from_data(kind: type, data: Any, job: str, *, is_new: bool = True) -> Any:
    """Returns `data` as an instance of `kind`, or refuses it with BAD_PARAMS, naming the field.

    `is_new` is False for a run that has begun, whose data an earlier release may have accepted.
    """
    data = {} if data is None else data
    if not isinstance(data, dict):
        raise _refused(job, ("", f"they are a {type(data).__name__}, not an object with a field for each parameter."))
    try:
        if EXACT_COPY in data:
            return with_sorted_sets(_from_exact_copy(kind, data, job))
        made = (_from_pydantic if is_pydantic(kind) else _from_dataclass)(kind, data, job)
        if is_new and (faults := list(_misread(data, made, ""))):
            raise _refused(job, *faults)
        return with_sorted_sets(made)
    except (BadEvent, SetupError):
        raise
    except Exception as error:
        raise _refused(job, ("", f"checking them raised {type(error).__name__}: {error}")) from error


def schema_of(kind: type) -> dict[str, Any]:
    """The JSON Schema of the parameters, with their own `properties` at its top."""
    schema: dict[str, Any]
    try:
        schema = (
            adapter_of(kind).json_schema()
            if is_pydantic(kind)
            else msgspec.json.schema(kind, schema_hook=_nested_schema)
        )
    except Exception as error:
        raise _unusable(kind, error) from error
    parts = schema.pop("$defs", {})
    for part in (schema, *parts.values()):
        if "properties" in part:
            part.setdefault("additionalProperties", False)
    if reference := schema.pop("$ref", None):
        name = reference.rpartition("/")[2]
        is_recursive = msgspec.json.encode(reference) in msgspec.json.encode(parts)
        schema |= parts[name] if is_recursive else parts.pop(name)
    return dict(msgspec.json.decode(msgspec.json.encode(schema | ({"$defs": parts} if parts else {}))))


def _nested_schema(kind: type) -> Schema:
    """A Pydantic model within a dataclass is described only as an object."""
    if not is_pydantic(kind):
        raise NotImplementedError
    return {"type": "object", "title": kind.__name__}


def _from_exact_copy(kind: type, data: dict[str, Any], job: str) -> Any:
    """Builds the instance that the caller held. Its validators ran when the caller made it, and do not run again."""
    plain = dict(data)
    exact = plain.pop(EXACT_COPY)
    if not isinstance(exact, dict) or exact.get("of") != digest(plain)[:16]:
        raise _refused(job, ("", f"they were edited after their `{EXACT_COPY}` was written. Leave that field out."))
    made = unpack(exact["value"], classes=_classes_in(kind))
    if not isinstance(made, kind):
        raise _refused(job, ("", f"they were given as a {type(made).__name__}, and the job takes a {kind.__name__}."))
    return made


def _classes_in(kind: type) -> dict[str, type]:
    """The classes that the parameters' annotations lead to, by name. The caller may have its own copies of them."""
    found: list[Any] = [kind]
    for hint in found:
        inner = list(get_args(hint))
        if isinstance(hint, type) and is_pydantic(hint):
            inner += [field.annotation for field in getattr(hint, "__pydantic_fields__", {}).values()]
        elif isinstance(hint, type) and (field_names(hint) or hasattr(hint, "__annotations__")):
            with suppress(NameError):
                inner += get_type_hints(hint).values()
        found += [one for one in inner if not any(one is known for known in found)]
    classes = {one for one in found if isinstance(one, type)}
    names = [one.__name__ for one in classes]
    return {one.__name__: one for one in classes if names.count(one.__name__) == 1}


def _refused(job: str, *faults: tuple[str, str], choices: tuple[str, ...] = ()) -> BadEvent:
    """Each fault is a parameter's name, or "" for the parameters as a whole, with what is wrong."""
    said = " ".join(f"`{place}`: {fault}" if place else fault for place, fault in faults[:_FAULTS_SAID])
    refused = refusal("BAD_PARAMS", f"The parameters of {job!r} are wrong: {said}", "Correct `data`.", choices)
    refused.refusal = refused.refusal._replace(faults=faults[:_FAULTS_LISTED])
    return refused


def _unusable(kind: type, error: Exception) -> SetupError:
    return SetupError(
        f"{kind.__name__} cannot be used as params: {error}. Give each field a type that JSON can carry, such as str, "
        "int, bool, date, Decimal, an Enum, a list or another dataclass."
    )


def _from_dataclass(kind: type, data: dict[str, Any], job: str) -> Any:
    try:
        shape = inspect.type_info(kind)
    except (TypeError, NameError) as error:
        raise _unusable(kind, error) from error
    for place, name, known in _unknown_keys(shape, data, ""):
        takes = f"Use any of: {', '.join(known)}." if known else "It takes none."
        hint = suggestion(name, known, "`{}`")
        raise _refused(job, ("", f"there is no parameter `{place}{name:.80}`.{hint} {takes}"), choices=known)

    try:
        return _decoded(kind, data, job)
    except (msgspec.ValidationError, BadEvent):
        raise _refused(job, *_every_fault(kind, data, "", job)) from None


def _decoded(kind: Any, value: Any, job: str) -> Any:
    def nested_model(model: type, part: Any) -> Any:
        if not is_pydantic(model):
            raise NotImplementedError
        return _from_pydantic(model, part, job)

    return msgspec.json.decode(msgspec.json.encode(value), type=kind, dec_hook=nested_model)


def _every_fault(kind: Any, value: Any, place: str, job: str) -> list[tuple[str, str]]:
    """The place and fault of each bad field. msgspec stops at the first, so each field is decoded by itself."""
    try:
        return list(_misread(value, _decoded(kind, value, job), place))
    except BadEvent as error:
        first = [(f"{place}.{inner}".strip("."), fault) for inner, fault in error.refusal.faults]
    except msgspec.ValidationError as error:
        fault, _, inner = str(error).partition(" - at `$")
        first = [(f"{place}{inner.removesuffix('`')}".lstrip("."), f"{fault.rstrip('.')}.")]
    if not (isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict)):
        return first
    hints, faults = get_type_hints(kind, include_extras=True), []
    for field in dataclasses.fields(kind):
        if field.name in value:
            faults += _every_fault(hints[field.name], value[field.name], f"{place}.{field.name}".lstrip("."), job)
        elif field.init and field.default is MISSING and field.default_factory is MISSING:
            faults.append((place, f"Object missing required field `{field.name}`."))
    # If each field is good by itself, the class's own `__post_init__` refused them together.
    return faults or first


def _unknown_keys(shape: inspect.Type, value: Any, place: str) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """Yields the place, name and alternatives of each key that no field takes. msgspec would drop these silently."""
    match shape, value:
        case inspect.Metadata(type=inner), _:
            yield from _unknown_keys(inner, value, place)
        case inspect.UnionType(types=members), _:
            for member in members:
                yield from _unknown_keys(member, value, place)
        case inspect.DataclassType(fields=fields) | inspect.TypedDictType(fields=fields), dict():
            known = {field.encode_name: field.type for field in fields}
            for name, item in value.items():
                if name in known:
                    yield from _unknown_keys(known[name], item, f"{place}{name}.")
                else:
                    yield place, name, tuple(known)
        case inspect.DictType(value_type=inner), dict():
            for name, item in value.items():
                yield from _unknown_keys(inner, item, f"{place}{name}.")
        case inspect.CollectionType(item_type=inner), list():
            for number, item in enumerate(value):
                yield from _unknown_keys(inner, item, f"{place[:-1]}[{number}].")
        case inspect.TupleType(item_types=members), list():
            for number, (member, item) in enumerate(zip(members, value, strict=False)):
                yield from _unknown_keys(member, item, f"{place[:-1]}[{number}].")


def adapter_of(kind: type) -> Any:
    import pydantic

    if tuple(map(int, pydantic.VERSION.split(".")[:2])) < (2, 12):
        raise SetupError(f"Pydantic {pydantic.VERSION} cannot refuse unknown parameters. Require pydantic>=2.12.")
    return pydantic.TypeAdapter(kind)


def _from_pydantic(kind: type, data: dict[str, Any], job: str) -> Any:
    from pydantic import ValidationError

    adapter, text = adapter_of(kind), msgspec.json.encode(data)
    extra = None if getattr(kind, "model_config", {}).get("extra") == "allow" else "forbid"
    # Without `by_name`, Pydantic drops a value that is given under its field's name if the field has an alias.
    try:
        try:
            return adapter.validate_json(text, strict=True, extra=extra, by_name=True)
        except ValidationError as error:
            # After a model's own "before" validator, strict mode no longer takes JSON's forms of dates and the like.
            if any(one["type"] in _WRONG_SCALAR or isinstance(one["input"], int | float) for one in error.errors()):
                raise
            return adapter.validate_json(text, extra=extra, by_name=True)
    except ValidationError as error:
        raise _refused(job, *map(_fault_of, error.errors())) from None


def _misread(given: Any, made: Any, place: str) -> Iterator[tuple[str, str]]:
    """Yields the place and fault of each value that msgspec or Pydantic wrongly accepts, even in strict mode."""
    if isinstance(given, dict) and isinstance(made, dict):
        # Keys that are not text were converted, and keep their order.
        for name, key in zip(given, given if given.keys() <= made.keys() else made, strict=False):
            yield from _misread(given[name], made[key], f"{place}.{name}".lstrip("."))
    elif isinstance(given, dict):
        attributes = attributes_of(made)
        # A key that is one field's name and another's alias says nothing about either.
        uses = Counter(key for name in attributes for key in set(_keys_of(made, name)))
        for name, inner in attributes.items():
            keys = [key for key in _keys_of(made, name) if key in given and uses[key] == 1]
            for key in keys:
                if given[key] != given[keys[0]]:
                    yield f"{place}.{key}".lstrip("."), f"It is also given as `{keys[0]}`, with another value."
                yield from _misread(given[key], inner, f"{place}.{key}".lstrip("."))
    elif isinstance(given, list) and isinstance(made, list | tuple | set | frozenset):
        is_set = isinstance(made, set | frozenset)
        for number, pair in enumerate(zip([None] * len(made) if is_set else given, made, strict=False)):
            yield from _misread(*pair, f"{place}[{number}]")
    elif isinstance(made, Decimal) and not made.is_finite():
        yield place, f"Expected a finite number, got {made}."
    elif isinstance(given, str) and isinstance(made, date) and re.fullmatch(r"-?[\d.]+", given):
        # Pydantic reads text like "20261101" as epoch seconds.
        yield place, "Expected a date or time such as 2026-11-01, got bare digits."


def _fault_of(fault: Mapping[str, Any]) -> tuple[str, str]:
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in fault["loc"]).lstrip(".")
    if fault["type"] in ("extra_forbidden", "unexpected_keyword_argument"):
        return "", f"there is no parameter `{place}`."
    return place, f"{fault['msg'].rstrip('.')}."


@dataclass(frozen=True, kw_only=True)
class Field:
    """One parameter as a text field, read from the job's JSON Schema. The function validates the value.

    `kinds` are the schemas that the value may match. For a list, given one item to a line, they are its items' schemas.
    """

    path: tuple[str, ...]
    kinds: tuple[Schema, ...]
    is_list: bool = False
    is_required: bool = False
    description: str | None = None
    default: str | None = None

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def choices(self) -> list[str]:
        """Every value that it can have, if they can be listed."""
        fixed: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}
        lists = [kind.get("enum") or fixed.get(str(kind.get("type"))) for kind in self.kinds]
        return [spelled(value) for one in lists for value in one or ()] if all(lists) else []

    @property
    def form(self) -> str:
        """A JSON Schema type or format, such as "integer" or "date", or else "json"."""
        kinds = [kind for kind in self.kinds if kind.get("type") != "null"]
        if not kinds or not all("enum" in kind or str(kind.get("type")) in _SCALARS for kind in kinds):
            return "json"
        return str(kinds[0].get("format") or kinds[0].get("type", "string"))

    def value(self, text: str) -> Any:
        """Parses the field's text. Raises ValueError if the field takes JSON and the text is not valid JSON."""
        if self.is_list:
            return [self._one(line.strip()) for line in text.splitlines() if line.strip()]
        return from_text(text) if self.form == "json" else self._one(text)

    def _one(self, text: str) -> Any:
        for choice in (choice for kind in self.kinds for choice in kind.get("enum", ())):
            if text == spelled(choice):
                return choice
        types = {kind.get("type") for kind in self.kinds if "enum" not in kind}
        if text == "null" and "null" in types and self.form != "string":
            return None
        # If the field accepts a string, leave it as one, so that an id keeps its leading zeros.
        with suppress(ValueError):
            if "string" not in types:
                return from_text(text)
        return text


def from_text(text: str) -> Any:
    try:
        parsed = json.loads(text)
        json.dumps(parsed, allow_nan=False)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return parsed


def spelled(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def fields_of(root: Schema) -> list[Field]:
    """The schema's fields. A required object gets a field for each property, and an optional one one JSON field."""

    def walk(schema: Schema, path: tuple[str, ...], within: tuple[Schema, ...]) -> Iterator[Field]:
        for name, field in schema.get("properties", {}).items():
            kinds, is_required = tuple(kinds_of(root, field)), name in schema.get("required", ())
            if is_required and len(kinds) == 1 and "properties" in kinds[0] and kinds[0] not in within:
                yield from walk(kinds[0], (*path, name), (*within, kinds[0]))
                continue
            values = [kind for kind in kinds if kind.get("type") != "null"]
            items = tuple(kinds_of(root, values[0].get("items"))) if len(values) == 1 else ()
            is_list = Field(path=(), kinds=items).form != "json"
            yield Field(
                path=(*path, name),
                kinds=items if is_list else kinds,
                is_list=is_list,
                is_required=is_required,
                description=field.get("description"),
                default=spelled(field["default"]) if "default" in field else None,
            )

    return list(walk(root, (), (root,)))


def kinds_of(root: Schema, schema: Any) -> Iterator[Schema]:
    """Each of the forms that a value may take."""
    if not isinstance(schema, dict):
        return
    if "$ref" in schema:
        yield from kinds_of(root, root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2]))
    elif members := schema.get("anyOf") or schema.get("oneOf"):
        yield from (kind for member in members for kind in kinds_of(root, member))
    elif "const" in schema:
        yield {"enum": [schema["const"]]}
    else:
        yield schema


_LEFT_OUT: Any = object()


class Defaults:
    """The recorded defaults of one run. `stored` is `Run.defaults`: a JSON object of packed values, by their path."""

    def __init__(self, stored: str | None) -> None:
        self._recorded: dict[str, str] = json.loads(stored or "{}")
        self._room = DATA_BYTES - len(stored or "")
        # The paths of the defaults for which there was no room.
        self.too_large: list[str] = []

    @property
    def stored(self) -> str | None:
        return json.dumps(self._recorded) if self._recorded else None

    def applied(self, value: Any, given: Any, path: str = "") -> Any:
        """Returns `value` with its recorded defaults, and records any new ones. `given` is its part of the data."""
        if given is _LEFT_OUT and path in self._recorded:
            return self._read(path)
        if attributes := attributes_of(value):
            return self._applied_to_fields(value, attributes, given if isinstance(given, dict) else {}, path)
        if given is _LEFT_OUT and self._record(path, value):
            return value
        if type(value) in (list, tuple):
            parts = dict(enumerate(given)) if isinstance(given, list) else {}
            return type(value)(self.applied(one, parts.get(at), f"{path}[{at}]") for at, one in enumerate(value))
        if type(value) is dict:
            named = given if isinstance(given, dict) else {}
            return {key: self.applied(one, named.get(str(key)), f"{path}[{key!r}]") for key, one in value.items()}
        return value

    def _applied_to_fields(self, value: Any, attributes: dict[str, Any], given: dict[str, Any], path: str) -> Any:
        # Change a copy, since the object may be a class's own default, which other runs share.
        result = copy(value)
        for name, inner in attributes.items():
            if not _is_secret(value, name):
                part = next((given[key] for key in _keys_of(value, name) if key in given), _LEFT_OUT)
                object.__setattr__(result, name, self.applied(inner, part, f"{path}.{name}" if path else name))
        return result

    def _record(self, path: str, value: Any) -> bool:
        """Returns False if the value cannot be stored whole, as a `SecretStr` or a list of Pydantic models cannot."""
        try:
            text = pack(value)
        except ValueError:
            return False
        if _holds_a_secret(value):
            return False
        if (size := len(json.dumps({path: text}))) > self._room:
            self.too_large.append(path)
        else:
            self._recorded[path], self._room = text, self._room - size
        return True

    def _read(self, path: str) -> Any:
        try:
            return unpack(self._recorded[path])
        except ValueError as error:
            raise StopRun(
                f"The default that this run recorded for `{path}` cannot be read: {error}. "
                "Deploy a version of the job that takes it and resume, or cancel the run.",
                code="BAD_PARAMS",
            ) from None


def _keys_of(owner: Any, name: str) -> list[str]:
    """The keys under which the data could give a field."""
    alias = getattr(field_of(type(owner), name), "validation_alias", None)
    return [key for key in (*getattr(alias, "choices", [alias]), name) if isinstance(key, str)]


def _is_secret(owner: Any, name: str) -> bool:
    field = field_of(type(owner), name)
    return getattr(field, "repr", True) is False or bool(getattr(field, "exclude", False))


def _holds_a_secret(value: Any) -> bool:
    if isinstance(value, Mapping):
        return _holds_a_secret(list(value.items()))
    if isinstance(value, list | tuple | set | frozenset):
        return any(map(_holds_a_secret, value))
    return any(_is_secret(value, name) or _holds_a_secret(inner) for name, inner in attributes_of(value).items())
