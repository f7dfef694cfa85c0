"""Python values as JSON that reads back equal, as keys and as digests. Also Stripe's amounts as text."""

from __future__ import annotations

import dataclasses
import hashlib
import importlib
import json
import math
import sys
from collections.abc import Callable, Collection, Mapping, Set
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from decimal import MAX_PREC, Context, Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv4Interface, IPv4Network, IPv6Address, IPv6Interface, IPv6Network
from pathlib import PosixPath
from typing import Any, NamedTuple, cast
from uuid import UUID
from zoneinfo import ZoneInfo

from eachturn._model.encoding import objects
from eachturn._model.encoding.secrets import SECRET_FIELDS, UnstoredSecret, blanked, unless_secret
from eachturn._model.encoding.sets import SortedFrozenSet, SortedSet

MAX_DEPTH = 40
_TAG = "$"

# The tags are stored data. Each has a way to write a value of its type, and a way to read it back.
_SIMPLE: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    Decimal: ("decimal", str, Decimal),
    UUID: ("uuid", str, UUID),
    date: ("date", date.isoformat, date.fromisoformat),
    time: ("time", time.isoformat, time.fromisoformat),
    datetime: (
        "datetime",
        lambda at: [at.isoformat(), at.tzinfo.key if isinstance(at.tzinfo, ZoneInfo) else None],
        lambda at: _in_zone(datetime.fromisoformat(at[0]), at[1]),
    ),
    timedelta: ("timedelta", lambda span: [span.days, span.seconds, span.microseconds], lambda span: timedelta(*span)),
    bytes: ("bytes", bytes.hex, bytes.fromhex),
    IPv4Address: ("ipv4", str, IPv4Address),
    IPv6Address: ("ipv6", str, IPv6Address),
    IPv4Interface: ("ipv4_interface", str, IPv4Interface),
    IPv6Interface: ("ipv6_interface", str, IPv6Interface),
    IPv4Network: ("ipv4_network", str, IPv4Network),
    IPv6Network: ("ipv6_network", str, IPv6Network),
    PosixPath: ("path", str, PosixPath),
    bytearray: ("bytearray", bytearray.hex, bytearray.fromhex),
    UnstoredSecret: ("secret", lambda secret: secret.field, UnstoredSecret),
}
# How to make a built-in value that equals one of a subclass. datetime comes before date, of which it is a subclass.
_BASES: dict[type, Callable[[Any], Any]] = {
    Mapping: dict,
    memoryview: bytes,
    str: lambda text: "".join(text),
    datetime: lambda at: datetime.combine(at.date(), at.timetz()),
    date: lambda day: date(day.year, day.month, day.day),
    UUID: lambda uid: UUID(int=uid.int),
    **{kind: kind for kind in (list, tuple, set, frozenset, int, float, bytes, Decimal)},
}
_READERS = {tag: read for tag, _, read in _SIMPLE.values()}
_COLLECTIONS: dict[str, Any] = {"tuple": tuple, "set": SortedSet, "frozenset": SortedFrozenSet, "dict": dict}
_SET_TAGS: dict[type, str] = {set: "set", SortedSet: "set", frozenset: "frozenset", SortedFrozenSet: "frozenset"}

# Makes a Stripe object from its fields and its connected account.
StripeMaker = Callable[[dict[str, Any], str | None], Any]


PartsOf = Callable[[Any], objects.Parts | None]


class _Packing(NamedTuple):
    exact: bool
    parts: PartsOf | None = None
    # True within a Pydantic model, whose fields may hold types that only Pydantic can write, such as URLs.
    in_model: bool = False
    # True if secrets are left out. Not within a key or a set's member, since a stand-in cannot be hashed.
    blanks: bool = False


def pack(value: Any, *, sort_keys: bool = False, exact: bool = True, parts: PartsOf | None = None) -> str:
    """Returns `value` as JSON text. The `ValueError` names what cannot be kept.

    Without `exact`, a value such as a `Counter` may come back as an equal one of a built-in type. With `parts`, an
    object such as a Pydantic model is kept as the parts which that function gives for it.
    """
    return _as_text(value, _Packing(exact, parts), sort_keys=sort_keys)


def pack_without_secrets(value: Any, *, exact: bool = True, parts: PartsOf | None = None) -> str:
    """As `pack`, but `unpack` gives an `UnstoredSecret` for each secret field, and each string with a secret in it."""
    return blanked(_as_text(value, _Packing(exact, parts, blanks=True)), is_packed=True)


def _as_text(value: Any, how: _Packing, *, sort_keys: bool = False) -> str:
    try:
        return json.dumps(_packed(value, 0, how), separators=(",", ":"), sort_keys=sort_keys)
    except AttributeError as unset:
        raise ValueError(str(unset)) from None


def _packed(value: Any, depth: int, how: _Packing) -> Any:
    kind = type(value)
    if how.blanks and kind is str and blanked(value) != value:
        return _packed(UnstoredSecret("value"), depth, how)
    if kind is str or kind is int or kind is bool or value is None or (kind is float and math.isfinite(value)):
        return value
    if depth > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    depth += 1
    if kind is dict and _TAG not in value and all(type(name) is str for name in value):
        return {
            name: inner if type(inner) is str and not how.blanks else _packed(inner, depth, how)
            for name, inner in value.items()
        }
    if kind is list:
        return [_packed(inner, depth, how) for inner in value]
    if kind in _SIMPLE:
        tag, write, _ = _SIMPLE[kind]
        return {_TAG: [tag, write(value)]}
    if kind is dict and how.blanks:
        keys = how._replace(blanks=False)
        pairs = ([_packed(k, depth, keys), _packed(unless_secret(k, v), depth, how)] for k, v in value.items())
        return {_TAG: ["dict", list(pairs)]}
    if kind in _SET_TAGS:
        how = how._replace(blanks=False)
        return {_TAG: [_SET_TAGS[kind], sorted((_packed(inner, depth, how) for inner in value), key=repr)]}
    if kind in (tuple, dict):
        members = [_packed(inner, depth, how) for inner in (map(list, value.items()) if kind is dict else value)]
        return {_TAG: [kind.__name__, members]}
    if is_stripe_object(value):
        return {_TAG: ["stripe", stripe_fields(value), value.stripe_account]}
    if how.parts and not isinstance(value, Enum) and (parts := how.parts(value)):
        within = how._replace(in_model=how.in_model or objects.is_pydantic(kind))
        return {_TAG: ["object", _packed(list(parts), depth, within), kind.__module__, kind.__qualname__]}
    if isinstance(value, Enum):
        held = value.value
    elif dataclasses.is_dataclass(kind) and not (how.exact and _has_other_attributes(value)):
        held = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    elif isinstance(value, tuple) and hasattr(kind, "_make"):
        held = list(map(unless_secret, kind._fields, value) if how.blanks else value)
    elif not how.exact and kind is not float and (base := next((b for b in _BASES if isinstance(value, b)), None)):
        return _packed(_BASES[base](value), depth, how)
    elif how.parts and hasattr(kind, "__bytes__") and value == bytes(value):
        return _packed(bytes(value), depth, how)  # Such as boto3's Binary.
    elif how.in_model and kind is not float and (text := objects.as_pydantic_json(value)):
        return {_TAG: ["pydantic", text, kind.__module__, kind.__qualname__]}
    else:
        raise ValueError(f"{value if kind is float else f'a {kind.__name__}'} cannot be kept")
    return {_TAG: ["class", _packed(held, depth, how), kind.__module__, kind.__qualname__]}


def _has_other_attributes(instance: Any) -> bool:
    """Whether a dataclass holds more than its fields, as one does that has a `__post_init__` or an ORM's state."""
    return not getattr(instance, "__dict__", {}).keys() <= instance.__dataclass_fields__.keys()


def _in_zone(moment: datetime, zone: str | None) -> datetime:
    """Keeps the time of day, even one that the zone's clocks skip or repeat."""
    if zone is None:
        return moment
    first = moment.replace(tzinfo=ZoneInfo(zone))
    return first if first.utcoffset() == moment.utcoffset() else first.replace(fold=1)


def as_key(value: Any) -> Any:
    """Returns one canonical form for equivalent keys, so that an effect's key does not depend on a class's name.

    Effect keys hash it, so it must never change.
    """
    match value:
        case Enum():
            return as_key(value.value)
        case UUID():
            return str(value)
        case Decimal() if value.is_finite():
            is_whole = value == value.to_integral_value() and value.adjusted() < 200
            return int(value) if is_whole else value.normalize(Context(prec=MAX_PREC))
        case datetime() if value.utcoffset() is not None:
            return value.astimezone(UTC)
        case bytearray() | memoryview():
            return bytes(value)
        case list() | tuple():
            return [as_key(part) for part in value]
        case _ if is_stripe_object(value):
            return (fields := stripe_fields(value)).get("id") or fields
        case Mapping() if all(type(name) is str for name in value):
            return {name: as_key(value[name]) for name in sorted(value)}
        case Mapping() | Set():
            return sorted(map(as_key, value.items() if isinstance(value, Mapping) else value), key=repr)
        case _ if dataclasses.is_dataclass(value):
            return as_key({one.name: getattr(value, one.name) for one in dataclasses.fields(value) if one.compare})
        case _ if (attributes := objects.public_attributes(value)) is not None:
            return as_key(attributes)
    return value


def is_stripe_object(value: Any) -> bool:
    return "stripe" in sys.modules and isinstance(value, sys.modules["stripe"].StripeObject)


def without_secrets(fields: dict[str, Any], secret: Collection[str] = SECRET_FIELDS) -> dict[str, Any]:
    """Blanks a Stripe object's client secret and OAuth tokens, which must not be stored."""
    return fields | dict.fromkeys(fields.keys() & secret)


def stripe_fields(value: Any, secret: Collection[str] = SECRET_FIELDS) -> Any:
    return json.loads(str(value), object_hook=lambda fields: without_secrets(fields, secret))


def unpack(text: str, make_stripe: StripeMaker | None = None, *, classes: Mapping[str, type] | None = None) -> Any:
    """Returns the value that `pack` was given. Raises `ValueError` if its class is no longer there.

    A class whose name is in `classes` is taken from there, whichever module it was in.
    """

    def read(found: dict[str, Any]) -> Any:
        if _TAG not in found:
            return found
        tag, held, *more = found[_TAG]
        if tag == "stripe":
            return (make_stripe or _detached_stripe_object)(held, *more)
        if tag not in _BUILDERS:
            return (_COLLECTIONS.get(tag) or _READERS[tag])(held)
        module, name = more
        return _BUILDERS[tag]((classes or {}).get(name.rpartition(".")[2]) or loaded_class(module, name), held)

    return json.loads(text, object_hook=read)


def _detached_stripe_object(fields: dict[str, Any], account: str | None) -> Any:
    import stripe

    return stripe.convert_to_stripe_object(fields, stripe_account=account)


def _instance(kind: type, held: Any) -> Any:
    if issubclass(kind, Enum):
        return kind(held)
    if issubclass(kind, tuple) and len(getattr(kind, "_fields", ())) == len(held):
        return kind(*held)
    if not dataclasses.is_dataclass(kind) or set(held) != {field.name for field in dataclasses.fields(kind)}:
        raise ValueError(f"the class {kind.__qualname__} has other fields than when a value of it was stored")
    instance: Any = object.__new__(cast(type, kind))
    for field, value in held.items():
        object.__setattr__(instance, field, value)
    return instance


_BUILDERS: dict[str, Callable[[type, Any], Any]] = {
    "class": _instance,
    "object": lambda kind, held: objects.built(kind, objects.Parts(*held)),
    "pydantic": objects.from_pydantic_json,
}


def loaded_class(module: str, name: str) -> Any:
    """Finds a stored value's class. Stored text can cause an import only within a package that is already loaded."""
    # A vendor's SDK may import a model's module only in the call that returns it, which a replay does not make.
    if module not in sys.modules and module.partition(".")[0] in sys.modules and "__main__" not in module:
        with suppress(ImportError):
            importlib.import_module(module)
    found: Any = sys.modules.get(module)
    for part in name.split("."):
        found = getattr(found, part, None)
    if isinstance(found, type):
        return found
    # A class that a function defines has no path, so take the newest one of that name.
    kinds: list[type] = [object]
    for kind in kinds:
        subclasses: list[type] = type.__subclasses__(kind)
        kinds += (below for below in subclasses if below.__base__ is kind)
    for kind in reversed(kinds):
        if kind.__qualname__ == name and kind.__module__ == module:
            return kind
    raise ValueError(f"the class {name} of a stored value is no longer defined in {module}")


def fingerprint(value: Any) -> str:
    """A short digest that is the same for equal values, whatever the order of their keys."""
    return hashlib.blake2b(pack(value, sort_keys=True).encode(), digest_size=8).hexdigest()


def copied(value: Any) -> Any:
    """A deep copy of the dicts, lists, sets and dataclasses in a value, which a job could change in place."""
    try:
        return _copied(value)
    except (RecursionError, AttributeError, TypeError):
        return value


def _copied(value: Any) -> Any:
    kind = type(value)
    if kind is dict:
        copy = value.copy()
        for name, inner in value.items():
            if type(inner) is not str:
                copy[name] = _copied(inner)
        return copy
    if kind is list or kind is tuple or kind is set or kind is SortedSet:
        return kind(map(_copied, value))
    if hasattr(kind, "__dataclass_fields__") and not _has_other_attributes(value):
        return _instance_copy(value)
    return value


def _instance_copy(value: Any) -> Any:
    copy = object.__new__(type(value))
    for field in dataclasses.fields(value):
        object.__setattr__(copy, field.name, _copied(getattr(value, field.name)))
    return copy
