"""Sets that iterate in one order in every process, so that a replay meets their members as the first call did.

The order of a built-in set depends on how it was built and, for text, on the process's hash seed.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator
from decimal import Decimal
from types import MemberDescriptorType
from typing import Any

_RETURNS_A_SET = (
    *("copy", "union", "intersection", "difference", "symmetric_difference"),
    *("__or__", "__and__", "__sub__", "__xor__", "__ror__", "__rand__", "__rsub__", "__rxor__"),
)
_HOLDS_NO_SET = frozenset({str, int, float, bool, type(None), Decimal, bytes})


def _rank(member: Any) -> tuple[int, Any]:
    """A total order for members of any types. Python's `<` fails on mixed types, and is partial for sets and NaN."""
    match member:
        case str():
            return 0, member
        case int() | float() | Decimal() if member == member:
            return 1, member
        case bytes():
            return 2, member
        case tuple():
            return 3, [_rank(part) for part in member]
        case frozenset():
            return 4, sorted(map(_rank, member))
        case _ if dataclasses.is_dataclass(member):
            return 5, [_rank(getattr(member, field.name)) for field in dataclasses.fields(member) if field.compare]
    return 6, (type(member).__name__, str(member))


class SortedSet(set[Any]):
    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_rank))

    def __repr__(self) -> str:
        return f"{{{', '.join(map(repr, self))}}}" if self else "set()"

    def pop(self) -> Any:
        if not self:
            raise KeyError("pop from an empty set")
        self.remove(first := min(super().__iter__(), key=_rank))
        return first


class SortedFrozenSet(frozenset[Any]):
    __slots__ = ()

    def __iter__(self) -> Iterator[Any]:
        return iter(sorted(super().__iter__(), key=_rank))

    def __repr__(self) -> str:
        return f"frozenset({SortedSet(self) or ''})"


def _keeping_order(kind: type, method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a method of the built-in type, which would return a built-in set."""

    def wrapped(*sets: Any) -> Any:
        result = method(*sets)
        return result if result is NotImplemented else kind(result)

    return wrapped


for _kind in (SortedSet, SortedFrozenSet):
    for _name in _RETURNS_A_SET:
        setattr(_kind, _name, _keeping_order(_kind, getattr(_kind, _name)))


def with_sorted_sets(value: Any) -> Any:
    """Returns `value` with a sorted set in place of each built-in one, at any depth.

    Dicts, lists, dataclasses and Pydantic models are changed in place, so that a job still gets the object it gave.
    """
    kind = type(value)
    # The usual item holds only text and numbers.
    if kind in _HOLDS_NO_SET or (kind is dict and _HOLDS_NO_SET.issuperset(map(type, value.values()))):
        return value
    try:
        return _sorted_within(value, set())
    except RecursionError:
        return value


def _sorted_within(value: Any, seen: set[int]) -> Any:
    kind = type(value)
    if kind in _HOLDS_NO_SET or id(value) in seen:
        return value
    if kind is set or kind is frozenset:
        return (SortedSet if kind is set else SortedFrozenSet)(_sorted_within(member, seen) for member in value)
    if kind is tuple or (isinstance(value, tuple) and hasattr(kind, "_make")):
        parts = [_sorted_within(part, seen) for part in value]
        is_same = all(new is old for new, old in zip(parts, value, strict=True))
        return value if is_same else getattr(kind, "_make", tuple)(parts)
    seen.add(id(value))
    if isinstance(value, dict) or kind is list:
        for key, inner in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := _sorted_within(inner, seen)) is not inner:
                value[key] = new
    else:
        for name, inner in attributes_of(value).items():
            if (new := _sorted_within(inner, seen)) is not inner:
                object.__setattr__(value, name, new)
    return value


def attributes_of(value: Any) -> dict[str, Any]:
    """The public attributes that a dataclass or a Pydantic model holds. Any other value has none."""
    is_model = isinstance(value, getattr(sys.modules.get("pydantic.main"), "BaseModel", ()))
    if not (is_model or dataclasses.is_dataclass(type(value))):
        return {}
    held = dict(getattr(value, "__dict__", {}))
    for field in () if is_model else dataclasses.fields(value):
        # A field may be in a slot, or left at its class's default, as msgspec leaves it. Any other that is missing
        # belongs to an ORM, which would load it from the database.
        in_class = getattr(type(value), field.name, None)
        if (in_class is field.default or isinstance(in_class, MemberDescriptorType)) and hasattr(value, field.name):
            held[field.name] = getattr(value, field.name)
    return {name: inner for name, inner in held.items() if not name.startswith("_")}
