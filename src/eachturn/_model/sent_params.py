"""Turns what a caller gives as parameters into an event's `data`, so that the handler gets an equal value.

An instance is written as JSON, and read back here as the function will read it. If that gives another value, as after
a validator that converts, the data also gets an exact copy of the instance. What still differs is refused by name.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from dataclasses import is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from eachturn._model.encoding.codec import EXACT_COPY, digest
from eachturn._model.encoding.objects import (
    EXTRA,
    FIELDS_SET,
    PRIVATE,
    Parts,
    is_excluded,
    is_model,
    is_pydantic,
    parts_of,
    public_attributes,
)
from eachturn._model.encoding.sets import SortedFrozenSet, SortedSet
from eachturn._model.encoding.values import pack
from eachturn._model.params import adapter_of, from_data
from eachturn.errors import BadEvent, SetupError, refusal

_ABSENT: Any = object()
_GIVE_IT_OTHERWISE = "Give a plain value, and have the job read any secret itself."


class EventData(dict[str, Any]):
    """An event's own `data`, as an operator gives it on the command line. Unlike a dict, it may hold an exact copy."""


def to_data(params: Any) -> Any:
    """Returns a dataclass, a Pydantic model or a mapping as the plain JSON that travels in an event's `data`."""
    try:
        if _is_instance(params):
            return _instance_as_data(params)
        # An exact copy is not validated, so it must never come from a dict, which may be a web request's body.
        if isinstance(params, Mapping) and EXACT_COPY in params and not isinstance(params, EventData):
            raise _refused(f"The parameters hold `{EXACT_COPY}`.", "Give an instance of the job's parameters' class.")
        for place, instance in _instances_within(params, ""):
            if EXACT_COPY in _instance_as_data(instance, place):
                remedy = "Give all the parameters as one instance of the job's class, in place of a dict."
                raise _refused(f"`{place}` would not arrive as given.", remedy)
        return _as_json(params)
    except (TypeError, ValueError, RecursionError) as error:
        raise _refused(f"The parameters cannot be sent as JSON: {error}.", "Give plain values.") from None


def _refused(reason: str, remedy: str) -> BadEvent:
    return refusal("BAD_PARAMS", reason, remedy)


def _is_instance(value: Any) -> bool:
    return is_dataclass(type(value)) or is_model(type(value))


def _instances_within(value: Any, place: str) -> Iterator[tuple[str, Any]]:
    if _is_instance(value):
        yield place, value
    else:
        for inner_place, inner in _members(value, place):
            yield from _instances_within(inner, inner_place)


def _members(value: Any, place: str) -> list[tuple[str, Any]]:
    """What a collection or an object holds, each with its place in the parameters."""
    if isinstance(value, list | tuple | set | frozenset):
        return [(f"{place}[{number}]", inner) for number, inner in enumerate(value)]
    held = value if isinstance(value, Mapping) else public_attributes(value) or {}
    return [(_within(place, name), inner) for name, inner in held.items()]


def _within(place: str, name: Any) -> str:
    return f"{place}.{name}" if place else str(name)


def _instance_as_data(params: Any, place: str = "") -> dict[str, Any]:
    kind = type(params)
    _refuse_what_cannot_travel(params, place)
    try:
        data: dict[str, Any] = _as_json(params)
    except ValueError:
        # Such as bytes that are not UTF-8, which Pydantic cannot write. Only the exact copy can carry them.
        data = {}
    try:
        if not _has_declared_types(params, data):
            return data or _as_json(params)  # The function refuses it, and names the field.
        arrivals = from_data(kind, data, ""), from_data(kind, data, "")
    except SetupError:
        return data  # No job can declare this class, so the job reads the JSON in its own way.
    except BadEvent:
        pass  # The class does not take its own converted values, so only the exact copy can carry them.
    else:
        if not list(_differences(params, *arrivals, place)):
            return data
    data = data | {EXACT_COPY: {"of": digest(data)[:16], "value": _exact_copy(params, place)}}
    for differs in _differences(params, from_data(kind, data, ""), from_data(kind, data, ""), place):
        raise _refused(f"`{differs}` is excluded, private or secret, and would not arrive.", _GIVE_IT_OTHERWISE)
    return data


def _refuse_what_cannot_travel(value: Any, place: str) -> None:
    if hasattr(value, "get_secret_value"):
        raise _refused(f"`{place}` is a secret, and would not arrive.", _GIVE_IT_OTHERWISE)
    if isinstance(value, float | Decimal) and not Decimal(value).is_finite():
        raise _refused(f"`{place}` is {value}, and would not arrive.", "Give a finite number.")
    for inner_place, inner in _members(value, place):
        _refuse_what_cannot_travel(inner, inner_place)


def _has_declared_types(params: Any, data: dict[str, Any]) -> bool:
    """False if a field holds a value of the wrong type, which an exact copy would take past validation."""
    kind = type(params)
    try:
        if is_pydantic(kind):
            adapter_of(kind).dump_python(params, warnings="error", round_trip=True)
        else:
            msgspec.json.decode(msgspec.json.encode(data), type=kind, dec_hook=lambda model, _: object.__new__(model))
    except msgspec.ValidationError as error:
        # An error with a cause comes from the class's __post_init__, and not from a type.
        return error.__cause__ is not None
    except Exception:
        # A default that Pydantic does not validate may have another type, as `fee: Decimal = 0` has.
        with suppress(BadEvent):
            return not is_pydantic(kind) or from_data(kind, data, "") is not None
        return False
    return True


def _exact_copy(params: Any, place: str) -> str:
    try:
        return pack(params, exact=False, parts=_sent_parts)
    except ValueError as error:
        for inner_place, inner in _members(params, place):
            _exact_copy(inner, inner_place)
        raise _refused(f"`{place or 'data'}` would not arrive as given: {error}.", _GIVE_IT_OTHERWISE) from None


def _sent_parts(value: Any) -> Parts | None:
    if (parts := parts_of(value)) is None:
        return None
    fields, others = (
        {
            name: held
            for name, held in group.items()
            if name in (EXTRA, FIELDS_SET) or not is_excluded(type(value), name)
        }
        for group in parts
    )
    return Parts(fields, others)


def _differences(held: Any, arrived: Any, again: Any, place: str) -> Iterator[str]:
    """Yields each place where what arrived is not what the caller held. `again` is a second arrival."""
    if parts := parts_of(held):
        if type(arrived) is not type(held):
            yield place or "data"
            return
        now, second = _all_attributes(arrived), _all_attributes(again)
        for name, inner in _all_attributes(held).items():
            inner_place, new, newer = _within(place, name), now.get(name, _ABSENT), second.get(name, _ABSENT)
            if name in parts.fields:
                if not is_pydantic(type(held)):
                    _refuse_a_wrong_type(inner, new, inner_place)
            elif any(_differences(new, newer, newer, inner_place)):
                continue  # Each instance makes its own, as it might a client or a lock.
            yield from _differences(inner, new, newer, inner_place)
    elif isinstance(held, Mapping) and isinstance(arrived, Mapping) and held.keys() == arrived.keys():
        for key, inner in held.items():
            newer = again.get(key) if isinstance(again, Mapping) else None
            yield from _differences(inner, arrived[key], newer, _within(place, key))
    elif isinstance(held, list | tuple) and type(arrived) is type(held) and len(held) == len(arrived):
        others = again if isinstance(again, list | tuple) and len(again) == len(held) else arrived
        for number, three in enumerate(zip(held, arrived, others, strict=True)):
            yield from _differences(*three, f"{place}[{number}]")
    elif held != arrived or _zone(held) != _zone(arrived):
        yield place


def _all_attributes(value: Any) -> dict[str, Any]:
    fields, others = parts_of(value) or ({}, {})
    own = {name: held for name, held in others.items() if name not in (EXTRA, PRIVATE, FIELDS_SET)}
    return fields | own | (others.get(EXTRA) or {}) | (others.get(PRIVATE) or {})


def _zone(value: Any) -> ZoneInfo | None:
    """JSON keeps only a time's offset. That is equal, but adding days to it would miss a change of the clocks."""
    return value.tzinfo if isinstance(value, datetime) and isinstance(value.tzinfo, ZoneInfo) else None


def _refuse_a_wrong_type(held: Any, arrived: Any, place: str) -> None:
    """A dataclass checks no types, so it may hold the text "2026-11-01" in a field that promises the job a date.

    The exact copy would deliver that text to the job. So this also looks inside the field's lists, sets and dicts.
    """
    if _is_instance(held) or held == arrived:
        return
    is_parsed = isinstance(arrived, date | time | timedelta | Decimal | UUID | Enum)
    if (type(held) in (str, int, float) and is_parsed) or (isinstance(held, Mapping) and _is_instance(arrived)):
        declared = type(arrived).__name__
        raise _refused(f"`{place}` is a {type(held).__name__}, in a field for a {declared}.", f"Give a {declared}.")
    if isinstance(held, Mapping) and isinstance(arrived, Mapping):
        for key, new in zip(held, arrived, strict=False):
            _refuse_a_wrong_type(key, new, _within(place, key))
    for (inner_place, inner), (_, new) in zip(_members(held, place), _members(arrived, place), strict=False):
        _refuse_a_wrong_type(inner, new, inner_place)


def _as_json(params: Any) -> Any:
    """Effect keys hash this form, so it must never change."""
    params = _with_fixed_order(params)
    try:
        # msgspec would write a NaN as null.
        json.dumps(msgspec.to_builtins(params, enc_hook=_plain, str_keys=True), allow_nan=False)
        return msgspec.json.decode(msgspec.json.encode(params, enc_hook=_plain))
    except TypeError:
        if not is_pydantic(type(params)):
            raise
        return _dumped(params)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if is_model(type(value)):
        return _dumped(value)
    raise TypeError(f"they hold a {type(value).__name__}")


def _dumped(value: Any) -> Any:
    options = {"mode": "json", "by_alias": True, "round_trip": True, "warnings": False}
    return (
        value.model_dump(**options) if is_model(type(value)) else adapter_of(type(value)).dump_python(value, **options)
    )


def _with_fixed_order(value: Any) -> Any:
    """A copy whose sets have one order in every process. A set of numbers has one already, and keeps it."""
    if isinstance(value, set | frozenset):
        if _has_fixed_hash(tuple(value)):
            return value
        return (SortedSet if isinstance(value, set) else SortedFrozenSet)(map(_with_fixed_order, value))
    if isinstance(value, Mapping):
        return {key: _with_fixed_order(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return getattr(type(value), "_make", list if isinstance(value, list) else tuple)(map(_with_fixed_order, value))
    if not (parts := parts_of(value)) or not _is_instance(value):
        return value
    result = copy(value)
    for name, inner in (parts.fields | {name: parts.others[name] for name in parts.others.keys() & {EXTRA}}).items():
        if (ordered := _with_fixed_order(inner)) is not inner:
            object.__setattr__(result, name, ordered)
    return result


def _has_fixed_hash(value: Any) -> bool:
    if parts := parts_of(value):
        return _has_fixed_hash(tuple(parts.fields.values()))
    if isinstance(value, tuple | frozenset):
        return all(map(_has_fixed_hash, value))
    return isinstance(value, int | float | Decimal | UUID)
