"""Takes an object apart into its attributes, and builds it again without running its validators.

It covers the kinds that only hold data: dataclasses, Pydantic models, attrs classes, msgspec structs and namespaces.
"""

from __future__ import annotations

import dataclasses
import sys
from contextlib import suppress
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import msgspec

# Where a Pydantic model keeps what is not a field. These names are stored data.
EXTRA, PRIVATE, FIELDS_SET = "__pydantic_extra__", "__pydantic_private__", "__pydantic_fields_set__"
_MISSING = object()


class Parts(NamedTuple):
    """An object's declared fields, and the other attributes that it holds."""

    fields: dict[str, Any]
    others: dict[str, Any]


def is_model(kind: type) -> bool:
    return issubclass(kind, getattr(sys.modules.get("pydantic.main"), "BaseModel", ()))


def is_pydantic(kind: type) -> bool:
    """Whether Pydantic validates the class, as a model or as one of its own dataclasses."""
    return is_model(kind) or "__pydantic_validator__" in vars(kind)


def field_names(kind: Any) -> list[str] | None:
    """The names of the fields that a class declares, or None if it is not of a kind that this module covers."""
    if is_model(kind):
        return list(kind.model_fields)
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__]
    if issubclass(kind, msgspec.Struct):
        return list(kind.__struct_fields__)
    return [] if kind is SimpleNamespace else None


def field_of(kind: type, name: str) -> Any:
    """Pydantic's or the dataclass's description of a field. None for an attribute that is no field."""
    return getattr(kind, "__pydantic_fields__", {}).get(name) or getattr(kind, "__dataclass_fields__", {}).get(name)


def is_excluded(kind: type, name: str) -> bool:
    """Whether an attribute is private, or a field that Pydantic leaves out of what it writes."""
    return name.startswith("_") or bool(getattr(field_of(kind, name), "exclude", False))


def parts_of(value: Any) -> Parts | None:
    kind = type(value)
    if (names := field_names(kind)) is None:
        return None
    fields = {name: held for name in names if (held := getattr(value, name, _MISSING)) is not _MISSING}
    others = {
        name: held
        for name, held in getattr(value, "__dict__", {}).items()
        if name not in fields and not isinstance(getattr(kind, name, None), cached_property)
    }
    if is_model(kind):
        others |= {name: getattr(value, name, None) for name in (EXTRA, PRIVATE, FIELDS_SET)}
    return Parts(fields, others)


def public_attributes(value: Any) -> dict[str, Any] | None:
    """An object's attributes, and a model's extra keys, but for the excluded ones. None for any other value."""
    if (parts := parts_of(value)) is None:
        return None
    held = parts.fields | parts.others | (parts.others.get(EXTRA) or {})
    return {name: inner for name, inner in held.items() if not is_excluded(type(value), name)}


def built(kind: Any, parts: Parts) -> Any:
    """Returns the object that had these parts. A field that its class has gained since gets its default."""
    names = field_names(kind)
    if names is None or parts.fields.keys() - names:
        raise ValueError(f"the class {kind.__name__} has other fields than when a value of it was stored")
    fields = {name: parts.fields[name] if name in parts.fields else _default(kind, name, parts) for name in names}
    if issubclass(kind, msgspec.Struct):
        # Only its constructor can make a struct, so what its __post_init__ changes is set back afterwards.
        instance = kind(**fields)
        for name, held in fields.items():
            msgspec.structs.force_setattr(instance, name, held)
        return instance
    instance = SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)
    state = fields | parts.others
    if is_model(kind) and PRIVATE not in state:
        state[PRIVATE] = _private_defaults(kind)
    for name, held in state.items():
        # A RootModel has these two as None on its class, and must not get them as attributes.
        if not (name in (EXTRA, PRIVATE) and held is None and getattr(kind, name) is None):
            object.__setattr__(instance, name, held)
    return instance


def _default(kind: type, name: str, parts: Parts) -> Any:
    field = field_of(kind, name)
    if isinstance(field, dataclasses.Field):
        if field.default is not dataclasses.MISSING:
            return field.default
        if field.default_factory is not dataclasses.MISSING:
            return field.default_factory()
    elif field is not None and not field.is_required():
        return field.get_default(call_default_factory=True, validated_data=parts.fields)
    raise ValueError(f"the stored {kind.__name__} has no `{name}`, and that field has no default")


def _private_defaults(kind: Any) -> dict[str, Any] | None:
    from pydantic_core import PydanticUndefined

    defaults = {
        name: one.default_factory() if one.default_factory else one.get_default()
        for name, one in kind.__private_attributes__.items()
    }
    return {name: held for name, held in defaults.items() if held is not PydanticUndefined} if defaults else None


def as_pydantic_json(value: Any) -> str | None:
    """The JSON from which Pydantic reads back an equal value, such as a URL. None if there is none, as for a secret."""
    from pydantic import TypeAdapter

    with suppress(Exception):
        text = TypeAdapter(type(value)).dump_json(value).decode()
        if from_pydantic_json(type(value), text) == value:
            return text
    return None


def from_pydantic_json(kind: type, text: str) -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(kind).validate_json(text)
