"""A column's values: from what a job gives, from what the driver reads, and to a bound parameter. No I/O.

Each column has one Python type. What a job gives is converted to that type before anything compares or sends it, and
is refused if it has no such form. So Python and the server always compare the same two values.
"""

from __future__ import annotations

import base64
import ipaddress
import json
import math
import re
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta
from decimal import MAX_PREC, ROUND_HALF_UP, Context, Decimal
from enum import Enum
from functools import cached_property
from typing import Any
from uuid import UUID

import psycopg
import sqlalchemy as sa
from msgspec import Struct
from psycopg.adapt import Transformer
from psycopg.types.multirange import Multirange
from psycopg.types.range import Range
from sqlalchemy.types import UserDefinedType

from eachturn._model.encoding.codec import plain
from eachturn.errors import InvalidValue

_EXACT = Context(prec=MAX_PREC, rounding=ROUND_HALF_UP)
_KEPT_EXACTLY = ("integer", "numeric", "float", "boolean", "enum", "citext", "uuid", "date", "bytes")
DATES = ("date", "timestamp", "timestamptz", "time")
# The server's text for a date or a time that Python cannot hold. A job is given that text, and may give it back.
_ODD_DATE = re.compile(r"-?infinity|\d{5,}-\d\d-\d\d.*|\d{4}-.* BC|24:00:00")


class _Untyped(UserDefinedType[Any]):
    """Stops SQLAlchemy from choosing a type for a value, and so from converting or casting it."""

    cache_ok = True


_UNTYPED = _Untyped()


def parameter(value: Any) -> sa.BindParameter[Any]:
    """A bound value with no cast. The server reads text as whatever type the column beside it has."""
    return sa.bindparam(None, value, type_=_UNTYPED)


class TypedColumn(Struct, frozen=True, dict=True):
    name: str
    # The type as PostgreSQL names it, for messages.
    type: str
    # A key of `_KINDS`, or "array".
    kind: str
    nullable: bool = True
    has_default: bool = False
    # The SQL of its default, or of the next value of its identity.
    default: str | None = None
    # The type's modifier, such as the decimal places of a time, or -1.
    modifier: int = -1
    # The decimal places that a numeric column keeps.
    scale: int | None = None
    labels: frozenset[str] = frozenset()
    element: TypedColumn | None = None
    # False if the type's operators are not on the search path, so that `>` and ORDER BY could disagree.
    is_visible: bool = True
    # True for a numeric key with no scale. It is read without trailing zeros, so that 1.0 and 1 name one row.
    trims_zeros: bool = False

    @cached_property
    def sql(self) -> sa.ColumnClause[Any]:
        return sa.column(sa.quoted_name(self.name, quote=True))

    def typed(self, given: Any) -> Any:
        """Returns a job's value as this column's Python type."""
        value = given.value if isinstance(given, Enum) else given
        if value is None:
            return None
        if self.element and isinstance(value, list | tuple | set | frozenset):
            members = value if isinstance(value, list | tuple) else sorted(value)
            return [(self if isinstance(one, list) else self.element).typed(one) for one in members]
        if self.kind in DATES and isinstance(value, str) and _ODD_DATE.fullmatch(value):
            return value
        convert, wanted = _KINDS.get(self.kind, (_refuse, "a list"))
        try:
            return convert(value)
        except (TypeError, ValueError, ArithmeticError):
            raise InvalidValue(
                f"The column {self.name!r} has the type {self.type}, and cannot hold this {type(value).__name__}. "
                f"Give it {wanted}."
            ) from None

    def stored(self, given: Any) -> Any:
        """Returns a job's value as it would be read back."""
        value = self.typed(given)
        if self.scale is not None and isinstance(value, Decimal) and value.is_finite():
            return value.quantize(Decimal(1).scaleb(-self.scale), context=_EXACT)
        return self.read(value)

    def keeps(self, value: Any) -> bool:
        """Whether the server is certain to store exactly what `stored` gave."""
        match self.kind:
            case "text":
                # A varchar drops the spaces that do not fit.
                return value is None or not value.endswith(" ")
            case "timestamptz" | "timestamp" | "time":
                return self.modifier in (-1, 6)
        return value is None or self.kind in _KEPT_EXACTLY

    def from_text(self, text: str) -> Any:
        """The reverse of `as_text`."""
        try:
            return self.stored(_FROM_TEXT.get(self.kind, str)(text))
        except (KeyError, ValueError, ArithmeticError):
            raise InvalidValue(f"The column {self.name!r} has the type {self.type}, and this text is none.") from None

    @property
    def needs_reading(self) -> bool:
        return self.trims_zeros or self.kind in ("array", "char", "float", "real", "timestamptz", "opaque")

    def read(self, value: Any) -> Any:
        """Returns what the driver read as a value that the journal can keep, whatever the session's settings."""
        if value is None or not self.needs_reading:
            return value
        if self.element and isinstance(value, str):
            # The driver knows only the arrays of built-in types, and leaves those of enums and domains as text.
            return self._members(_text_array(value), self.element.from_text)
        if self.element:
            return self._members(value, self.element.read)
        match self.kind:
            case "char":
                return value.rstrip(" ")
            case "timestamptz":
                return value if isinstance(value, str) else value.astimezone(UTC)
            case "numeric":
                return Decimal(as_text(value))
            case "opaque":
                return range_text(value) if isinstance(value, Range | Multirange) else str(value)
        return value if math.isfinite(value) else Decimal(value)

    def _members(self, values: list[Any], convert: Callable[[Any], Any]) -> list[Any]:
        nests = self.element is not None and self.element.kind != "json"
        return [
            None if one is None else self._members(one, convert) if nests and isinstance(one, list) else convert(one)
            for one in values
        ]

    def sent(self, value: Any) -> Any:
        """Returns a value of the column's Python type as the driver should be given it."""
        if value is None or (self.kind != "json" and isinstance(value, str | int | Decimal | bytes)):
            return value
        if self.element:
            return self._members(value, self.element.literal)
        return self.literal(value)

    def literal(self, value: Any) -> str:
        """The text that PostgreSQL reads as this value."""
        if self.kind == "json":
            return json.dumps(value)
        if self.kind == "hstore":
            return _hstore_text(value)
        if isinstance(value, timedelta):
            return f"{value.days:+} days {value.seconds:+}.{value.microseconds:06} seconds"
        return "\\x" + value.hex() if isinstance(value, bytes) else as_text(value)

    def bound(self, value: Any) -> sa.BindParameter[Any]:
        return parameter(self.sent(value))


def as_text(value: Any) -> str:
    """A key's value as text, with nothing lost. Effect keys hash it, so it must never change."""
    if isinstance(value, Decimal):
        return f"{value.normalize(_EXACT):f}"
    return value.isoformat() if isinstance(value, date | time) else str(value)


def range_text(value: Range[Any] | Multirange[Any]) -> str:
    """A range as text that the server takes back. psycopg's own has the word None for an open end."""
    return re.sub(" ?None", "", str(value))


def _hstore_text(pairs: dict[str, str | None]) -> str:
    def quoted(text: str | None) -> str:
        return "NULL" if text is None else '"' + re.sub(r'["\\]', r"\\\g<0>", text) + '"'

    return ",".join(f"{quoted(key)}=>{quoted(value)}" for key, value in pairs.items())


def _hstore(value: Any) -> dict[str, str | None]:
    return {_text(key): None if one is None else _text(one) for key, one in _only(dict)(value).items()}


def _text_array(text: str) -> list[Any]:
    oid = psycopg.adapters.types["text"].array_oid
    return list(Transformer().get_loader(oid, psycopg.pq.Format.TEXT).load(text.encode()))


def _refuse(value: Any) -> Any:
    raise TypeError


def _only(kind: type) -> Callable[[Any], Any]:
    return lambda value: value if isinstance(value, kind) else _refuse(value)


def _text(value: Any) -> str:
    """A date or a UUID becomes the text that DynamoDB would hold."""
    text: str = _only(str)(plain(value))
    # Raises for half a character.
    text.encode()
    return _refuse(text) if "\0" in text else text


def _number(value: Any) -> Decimal:
    is_number = isinstance(value, int | float | Decimal) and not isinstance(value, bool)
    return Decimal(plain(value)) if is_number else _refuse(value)


def _integer(value: Any) -> int:
    return value if type(value) is int else int(number) if (number := _number(value)) % 1 == 0 else _refuse(value)


def _moment(value: Any) -> datetime:
    """A day stands for its start in UTC."""
    if isinstance(value, str):
        value = date.fromisoformat(value) if len(value) <= len("2030-01-31") else datetime.fromisoformat(value)
    return value if isinstance(value, datetime) else datetime.combine(value, time(), UTC)


def _aware(value: Any) -> datetime:
    moment = _moment(value)
    if moment.utcoffset() is None:
        raise InvalidValue(f"The time {moment} has no time zone. Give it one, as datetime.now(UTC) does.")
    return moment.astimezone(UTC)


def _naive(value: Any) -> datetime:
    """A column with no time zone is taken to hold UTC, as Rails and Django keep it."""
    moment = _moment(value)
    return moment if moment.utcoffset() is None else moment.astimezone(UTC).replace(tzinfo=None)


def _date(value: Any) -> date:
    day: date = date.fromisoformat(value) if isinstance(value, str) else _only(date)(value)
    return _refuse(day) if isinstance(day, datetime) else day


def _time(value: Any) -> time:
    clock: time = time.fromisoformat(value) if isinstance(value, str) else _only(time)(value)
    return _refuse(clock) if clock.tzinfo else clock


def _address(value: Any) -> Any:
    address = ipaddress.ip_interface(str(value))
    return address.ip if address.network.num_addresses == 1 else address


def _json(value: Any) -> Any:
    def simpler(inner: Any) -> Any:
        if isinstance(inner, Decimal):
            number = int(inner) if inner == inner.to_integral_value() else float(inner)
            return number if plain(number) == inner else _refuse(inner)
        if isinstance(inner, set | frozenset):
            return sorted(inner)
        return _refuse(inner) if (made := plain(inner)) is inner else made

    return json.loads(json.dumps(value, default=simpler, allow_nan=False))


_TEXT = (_text, "text with no NUL in it")
_FLOAT = (lambda value: float(_number(value)), "a number")
# How to convert a job's value for each kind of column, and what to ask for if that fails.
_KINDS: dict[str, tuple[Callable[[Any], Any], str]] = {
    # "other" is any type that the driver reads as text. "opaque" is one whose text here differs from the server's.
    **dict.fromkeys(("text", "char", "citext", "enum", "other", "opaque"), _TEXT),
    "integer": (_integer, "a whole number"),
    "numeric": (_number, "a number"),
    "float": _FLOAT,
    "real": _FLOAT,
    "boolean": (_only(bool), "True or False"),
    "bytes": (lambda value: _only(bytes)(plain(value)), "bytes"),
    "uuid": (lambda value: UUID(str(value)), "a UUID, or its text"),
    "timestamptz": (_aware, "a datetime with a time zone, or its ISO text"),
    "timestamp": (_naive, "a datetime, or its ISO text"),
    "date": (_date, "a date with no time, or its ISO text"),
    "time": (_time, "a time with no time zone, or its ISO text"),
    "interval": (_only(timedelta), "a timedelta"),
    "inet": (_address, "an IP address, or its text"),
    "cidr": (lambda value: ipaddress.ip_network(str(value)), "an IP network, or its text"),
    "hstore": (_hstore, "a dict of text"),
    "json": (_json, "what JSON can hold, with any number that a float would round as text"),
}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "integer": int,
    **dict.fromkeys(("numeric", "float", "real"), Decimal),
    "boolean": lambda text: {"t": True, "true": True, "f": False, "false": False}[text.lower()],
    "bytes": lambda text: bytes.fromhex(text[2:]) if text.startswith("\\x") else base64.b64decode(text),
    "json": json.loads,
}
