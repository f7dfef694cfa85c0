"""Checks the enumerators' arguments and cursors, and converts an item's key to JSON and back, keeping its type.

Never change a key's format: the keys of emails and Stripe writes are hashed from it, so a change would repeat them.
"""

import math
import reprlib
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address, ip_interface, ip_network
from operator import index
from pathlib import PurePath
from typing import Any, SupportsBytes
from uuid import UUID

from eachturn.errors import InvalidCursor, SetupError


def require_count(value: Any, what: str) -> None:
    if type(value) is not int or value < 1:
        raise SetupError(f"{what} is {reprlib.repr(value)}. Give a whole number, 1 or more.")


def require_function(value: Any, what: str, example: str) -> None:
    if not callable(value):
        raise SetupError(f"{what} is a {type(value).__name__}. Give a function, as in `{example}`.")


def require_flag(value: Any, what: str) -> None:
    if type(value) is not bool:
        raise SetupError(f"{what} is {reprlib.repr(value)}. Give True or False.")


def require_same_direction(cursor: Any, descending: bool, enumerator: str) -> None:
    """Raises if `descending=` has changed since the cursor was made. A descending source says so in its cursors."""
    require_flag(descending, f"The descending of {enumerator}")
    if cursor is not None and descending != (isinstance(cursor, dict) and "descending" in cursor):
        raise InvalidCursor(
            f"{enumerator} has descending={descending}, but its cursor was made in the other direction, so it would "
            "repeat some items and skip the rest. Put descending= back, or start a new run."
        )


@contextmanager
def reading_cursor(cursor: Any, enumerator: str) -> Iterator[None]:
    """Turns any error in taking the cursor apart into an `InvalidCursor` that names the enumerator."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise InvalidCursor(
            f"{enumerator} cannot resume from the cursor {reprlib.repr(cursor)}, which it did not make. Pass on the "
            "cursor as it is given. If the job's source has changed, put it back or start a new run."
        ) from None


Key = str | Callable[[Any], Any]

_MICROSECOND = timedelta(microseconds=1)
# datetime comes before date, of which it is a subclass.
_KINDS: dict[str, tuple[Any, Callable[[Any], str], Callable[[str], Any]]] = {
    "datetime": (datetime, datetime.isoformat, datetime.fromisoformat),
    "date": (date, date.isoformat, date.fromisoformat),
    "time": (time, time.isoformat, time.fromisoformat),
    "decimal": (Decimal, str, Decimal),
    "uuid": (UUID, str, UUID),
    "bytes": (bytes | bytearray | memoryview, lambda value: value.hex(), bytes.fromhex),
    "microseconds": (timedelta, lambda value: str(value // _MICROSECOND), lambda text: int(text) * _MICROSECOND),
    "ip": (IPv4Address | IPv6Address, str, lambda text: (ip_interface if "/" in text else ip_address)(text)),
    "network": (IPv4Network | IPv6Network, str, ip_network),
}


def pack(key: Any) -> Any:
    if isinstance(key, str | int) or (isinstance(key, float) and math.isfinite(key)):
        return key
    if isinstance(key, tuple | list):
        return [pack(part) for part in key]
    if key is None or isinstance(key, float) or (isinstance(key, Decimal) and key.is_nan()):
        raise _unusable(repr(key))
    for name, (kind, write, _) in _KINDS.items():
        if isinstance(key, kind):
            return {name: write(key)}
    return _pack_parts(key)


def _pack_parts(key: Any) -> Any:
    """Packs a key as the values that it is made of, which is enough to sort it and to tell it from others."""
    if isinstance(key, Enum):
        return pack(key.value)
    if isinstance(key, PurePath):
        return key.as_posix()
    if isinstance(key, Set):
        return sorted(map(pack, key), key=repr)
    if isinstance(key, Mapping):
        return sorted(([pack(name), _pack_field(value)] for name, value in key.items()), key=repr)
    if is_dataclass(key):
        return [_pack_field(getattr(key, field.name)) for field in fields(key) if field.compare]
    try:
        return index(key)
    except TypeError:
        if isinstance(key, SupportsBytes) and key == bytes(key):  # Such as boto3's Binary.
            return pack(bytes(key))
        raise _unusable(f"a {type(key).__name__}") from None


def _pack_field(value: Any) -> Any:
    return None if value is None else pack(value)


def _unusable(found: str) -> InvalidCursor:
    return InvalidCursor(
        f"An item's key= is {found}, which a cursor cannot hold. "
        "Use text, a finite number, a date, a time, a UUID, bytes, or a tuple of those."
    )


def unpack(packed: Any) -> Any:
    if isinstance(packed, list):
        return tuple(map(unpack, packed))
    if isinstance(packed, dict):
        ((name, text),) = packed.items()
        return _KINDS[name][2](text)
    return packed


def key_of(item: Any, key: Key) -> Any:
    """Returns the item's key in its JSON form. `key` is a field's name or a function of the item."""
    if callable(key):
        return pack(key(item))
    try:
        return pack(item[key])
    except (LookupError, TypeError):
        raise SetupError(
            f"key={key!r} is not a field of this {type(item).__name__}. "
            "Name a field that every item has, or give a function of the item."
        ) from None
