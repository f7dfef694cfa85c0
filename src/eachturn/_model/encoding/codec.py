"""Values on their way into and out of storage: DynamoDB's wire form, JSON, times, digests and byte budgets."""

from __future__ import annotations

import hashlib
import json
import math
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import fields, is_dataclass
from datetime import UTC, date, datetime, time
from decimal import Context, Decimal, DecimalException, Inexact, Overflow, Subnormal
from enum import Enum
from functools import lru_cache
from typing import Any
from uuid import UUID

import msgspec

from eachturn._model.app import Add
from eachturn._model.encoding.objects import parts_of, public_attributes
from eachturn._model.encoding.secrets import blanked
from eachturn._model.encoding.sets import SortedSet
from eachturn._model.encoding.values import (
    StripeMaker,
    as_key,
    is_stripe_object,
    pack,
    pack_without_secrets,
    stripe_fields,
    unpack,
)
from eachturn.errors import InvalidValue

Item = dict[str, Any]

_MAX_DEPTH = 30
# No JSON starts with this, so a packed value is never taken for one that was stored as JSON.
_PACKED = "~"
# The key under which `data` holds an exact copy of parameters that JSON would change. It is stored data.
EXACT_COPY = "$exact"
# DynamoDB's numbers. boto3 converts values too, but importing it would add a sixth to every cold start.
_NUMBERS = Context(Emin=-130, Emax=125, prec=38, traps=[Inexact, Overflow, Subnormal])


# `json.dumps` would make an encoder for each call.
_compact = json.JSONEncoder(separators=(",", ":"), sort_keys=True).encode


def when(moment: datetime) -> str:
    """A time in UTC, as a message to a person gives it."""
    return f"{moment:%Y-%m-%d %H:%M:%S} UTC"


def iso(moment: datetime) -> str:
    """UTC text of one width, so that it sorts as time does."""
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def plain(value: Any, depth: int = 0) -> Any:
    """`value` as it would be read back from a table."""
    if depth > _MAX_DEPTH:
        raise InvalidValue(f"A value is nested more than {_MAX_DEPTH} deep, which DynamoDB cannot hold. Flatten it.")
    match value:
        case Enum():
            return plain(value.value, depth)
        case bool() | None:
            return value
        case str():
            return str.__str__(value)
        case int():
            return int(value)
        case float():
            return Decimal(repr(float(value)))
        case bytearray() | memoryview():
            return bytes(value)
        case datetime():
            if value.utcoffset() is None:
                raise InvalidValue(f"The time {value} has no time zone. Give it one, as datetime.now(UTC) does.")
            return iso(value)
        case date() | time():
            return value.isoformat()
        case UUID():
            return str(value)
        case Mapping():
            if not all(isinstance(name, str) and name for name in value):
                raise InvalidValue("DynamoDB's maps take only non-empty text as keys. Convert the keys with str().")
            return {name: plain(inner, depth + 1) for name, inner in value.items()}
        case list() | tuple():
            return [plain(inner, depth + 1) for inner in value]
        case set() | frozenset():
            try:
                return {plain(inner, depth + 1) for inner in value}
            except TypeError:
                raise InvalidValue("DynamoDB's sets hold only text, numbers or bytes. Use a list.") from None
    if is_stripe_object(value):
        # Stripe gives OAuth's tokens once, and a job that writes them to its own table means to keep them.
        return plain(stripe_fields(value, secret={"client_secret"}), depth)
    return value if (parts := _fields(value)) is None else plain(parts, depth)


def added_exactly(one: Any, other: Any) -> Any:
    """Adds as DynamoDB does. Python's `+` keeps only 28 digits of a Decimal."""
    return one + other if type(one) is type(other) is int else Context(prec=38).add(one, other)


def _fields(value: Any) -> Any:
    """Returns a dataclass or a Stripe object as a dict, and None for anything else."""
    if is_dataclass(value) and not isinstance(value, type | Add):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    return stripe_fields(value) if is_stripe_object(value) else None


def _wire(value: Any) -> dict[str, Any]:
    match value:
        case str():
            return {"S": value}
        case bool():
            return {"BOOL": value}
        case None:
            return {"NULL": True}
        case int() | Decimal() if (number := _NUMBERS.create_decimal(value)).is_finite():
            return {"N": str(number)}
        case bytes():
            return {"B": value}
        case list():
            return {"L": [_wire(inner) for inner in value]}
        case dict():
            return {"M": {name: _wire(inner) for name, inner in value.items()}}
        case set():
            members = [next(iter(_wire(member).items())) for member in value]
            if (kinds := {kind for kind, _ in members}) in ({"S"}, {"N"}, {"B"}):
                return {f"{kinds.pop()}S": [member for _, member in members]}
    raise TypeError


def from_wire(wire: Mapping[str, Any]) -> Any:
    ((kind, value),) = wire.items()
    match kind:
        case "S" | "B" | "BOOL":
            return value
        case "N" if value.isdigit():
            return int(value)
        case "N":
            number = Decimal(value)
            return int(number) if number == number.to_integral_value() else number
        case "M":
            return from_item(value)
        case "L":
            return [from_wire(inner) for inner in value]
        case "NULL":
            return None
    return SortedSet(from_wire({kind[0]: member}) for member in value)


def to_wire(value: Any) -> Any:
    if type(value) is int and abs(value) < 10**18:
        return {"N": str(value)}
    try:
        return _wire(plain(value))
    except (TypeError, DecimalException) as error:
        raise InvalidValue(
            f"DynamoDB cannot hold this {type(value).__name__}. Use text, a finite number of at most 38 digits, "
            "a date, bytes, a list or dict of those, or a set that is not empty and of one type."
        ) from error


def to_item(row: Mapping[str, Any]) -> Item:
    return {column: {"S": value} if type(value) is str else to_wire(value) for column, value in row.items()}


def from_item(item: Mapping[str, Any]) -> dict[str, Any]:
    return {column: value["S"] if "S" in value else from_wire(value) for column, value in item.items()}


def attributes(record: Any) -> Any:
    """A struct as the plain values that are stored for it."""
    return msgspec.to_builtins(record, builtin_types=(datetime, Decimal, bytes))


def to_json(value: Any, budget: int | None = None, *, sort_keys: bool = False) -> str:
    """Returns text that `from_json` reads back equal. The `ValueError` says what stands in the way.

    What JSON can hold is stored as JSON, and its tuples come back as lists. Anything else is packed.
    Effect keys hash this text, so it must never change.
    """
    try:
        _check_json(value, 0, keep_types=False)
        text = json.dumps(value, separators=(",", ":"), sort_keys=sort_keys)
    except TypeError:
        try:
            text = _PACKED + pack(value, sort_keys=sort_keys, exact=False)
        except ValueError:
            text = _PACKED + pack(value, sort_keys=sort_keys, exact=False, parts=parts_of)
    return _within(budget, text)


def to_whole_json(value: Any, budget: int | None = None, *, sort_keys: bool = False) -> str:
    """Like `to_json`, for a value that a job gets back. It also keeps named tuples, enums and all of a dataclass."""
    with suppress(ValueError):
        try:
            _check_json(value, 0, keep_types=True)
        except TypeError:
            return _within(budget, _PACKED + pack(value, sort_keys=sort_keys, exact=False, parts=parts_of))
        return _within(budget, json.dumps(value, separators=(",", ":"), sort_keys=sort_keys))
    # A dataclass may hold more than can be kept, such as an ORM's state. Its fields alone still compare equal.
    return to_json(value, budget, sort_keys=sort_keys)


def _within(budget: int | None, text: str) -> str:
    if budget is not None and len(text) > budget:
        raise ValueError(f"it is {len(text):,} bytes of JSON, past the limit of {budget:,}")
    return text


def _is_named_type(value: Any) -> bool:
    """True for an enum or a named tuple whose class a later turn can find, unlike one that a driver makes per query."""
    kind = type(value)
    is_named = isinstance(value, Enum) or (isinstance(value, tuple) and hasattr(kind, "_make"))
    return is_named and getattr(sys.modules.get(kind.__module__), kind.__qualname__, None) is kind


def _check_json(value: Any, depth: int, *, keep_types: bool) -> None:
    if keep_types and type(value) not in (str, int, dict, list) and _is_named_type(value):
        raise TypeError
    if depth > _MAX_DEPTH:
        raise ValueError(f"it is nested more than {_MAX_DEPTH} deep")
    if isinstance(value, dict):
        if not all(isinstance(name, str) for name in value):
            raise TypeError
        value = list(value.values())
    if isinstance(value, list | tuple):
        for inner in value:
            _check_json(inner, depth + 1, keep_types=keep_types)
    elif isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"JSON cannot hold {value}")
    elif not (value is None or isinstance(value, str | int | float)):
        raise TypeError


def key_text(key: Any) -> str | None:
    """Returns a key that a job chose as text, or None if it is empty or cannot be kept."""
    try:
        key = key if isinstance(key, str) else as_key(key)
        if key in (None, "", b"", [], {}):
            return None
        return key if isinstance(key, str) else _PACKED + pack(key, sort_keys=True, exact=False)
    except (ValueError, RecursionError):
        return None


def result_json(value: Any, budget: int) -> str:
    """As `to_whole_json`, but without the values of secret fields. A value that has any is always packed."""
    text = to_whole_json(value, budget)
    if not is_packed(text) and blanked(text) == text:
        return text
    try:
        return _PACKED + pack_without_secrets(value, exact=False, parts=parts_of)
    except ValueError:
        return _PACKED + pack_without_secrets(value, exact=False)


def without_exact_copy(data: Any) -> Any:
    """Returns the JSON form of the parameters alone. Data that has no other form is returned as it is."""
    if not (isinstance(data, dict) and EXACT_COPY in data):
        return data
    return {name: value for name, value in data.items() if name != EXACT_COPY} or data


def is_packed(text: str) -> bool:
    return text.startswith(_PACKED)


def from_json(text: str | None, make_stripe: StripeMaker | None = None) -> Any:
    if text is None:
        return None
    return unpack(text[1:], make_stripe) if is_packed(text) else json.loads(text)


def jsonable(value: Any, *, exact: bool = False, as_text: list[str] | None = None) -> Any:
    """Returns anything as the nearest plain values, which Lambda can answer with.

    `exact` is for a handler's result. With it, a Decimal that a float cannot hold stays as it is, and an object such
    as a Pydantic model becomes a dict. Without it, both become text. `as_text` collects the names of the types that
    have no plain form, and are shown as text.
    """
    if type(value) is int or (type(value) is str and value.isascii()):
        return value
    match value:
        case Mapping():
            return {cut(str(name)): jsonable(inner, exact=exact, as_text=as_text) for name, inner in value.items()}
        case set() | frozenset() if all(isinstance(member, str | bytes) for member in value):
            # Their own order differs from one process to the next.
            return jsonable(sorted(value, key=repr))
        case list() | tuple() | set() | frozenset():
            return [jsonable(inner, exact=exact, as_text=as_text) for inner in value]
        case Enum():
            return jsonable(value.value)
        case int() | None:
            return value
        case Decimal() if value.is_finite() and Decimal(repr(float(value))) != value:
            return value if exact else str(value)
        case float() | Decimal():
            return float(value) if math.isfinite(value) else str(value)
        case datetime() if value.utcoffset() is not None:
            return iso(value)
        case bytes() | date() | msgspec.Struct():
            return jsonable(msgspec.to_builtins(value, builtin_types=(Decimal,), enc_hook=str))
    if (parts := _fields(value)) is not None or (exact and (parts := public_attributes(value)) is not None):
        return jsonable(parts, exact=exact, as_text=as_text)
    if as_text is not None and not isinstance(value, str | UUID | time):
        as_text.append(type(value).__name__)
    return cut(str(value))


def digest(*parts: Any) -> str:
    """A SHA-256 of the parts as JSON. Effect keys are made with it, so its output must never change."""
    # The encoder is several times quicker on a string than on a list.
    text = f"[{_compact(parts[0])}]" if len(parts) == 1 else _compact(parts)
    return hashlib.sha256(text.encode()).hexdigest()


@lru_cache(maxsize=256)
def mark_of(key: str) -> str:
    """A short digest of a row's key, for lists of many rows. It is stored, so it must never change."""
    return digest(key)[:16]


def cut(text: str, budget: int | None = None) -> str:
    """`text` as valid UTF-8 of at most `budget` bytes."""
    if type(text) is str and text.isascii() and (budget is None or len(text) <= budget):
        return text
    data = text[: None if budget is None else budget + 1].encode(errors="backslashreplace")
    if budget is None or len(data) <= budget:
        return data.decode()
    return data[: budget - 3].decode(errors="ignore") + "…"


def size(value: Any) -> int:
    """The value's size as JSON, as an estimate of the bytes that DynamoDB counts."""
    return len(msgspec.json.encode(value))
