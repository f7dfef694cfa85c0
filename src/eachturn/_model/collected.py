"""What a loop with `collect=True` stores: a line of text for each value, and compressed chunks of those lines.

A line is the row's uid as JSON, a tab, and the packed value. If the value holds one of the app's own classes, a tab and
a copy made of built-in types follow, since an operator's export cannot import the app. This is stored data.
"""

from __future__ import annotations

import dataclasses
import json
import re
import zlib
from collections.abc import Callable, Mapping, Sequence, Set
from enum import Enum
from typing import Any

import msgspec
from msgspec import Struct

from eachturn._model.encoding.objects import parts_of, public_attributes
from eachturn._model.encoding.secrets import blanked, may_hold_secret
from eachturn._model.encoding.values import is_stripe_object, pack, pack_without_secrets, stripe_fields, unpack
from eachturn.errors import InvalidValue

#: Loops: Under `collect=True`, the value that a row returns may take {count} bytes.
VALUE_BYTES = 100_000
# Takes the place of a line that `forget` has erased, so that the number of values still adds up.
ERASED = "\n"
_NAMES_A_CLASS = re.compile(r'\{"\$":\["(?:class|object|pydantic|stripe)"')
_FLAT, _TEXT = frozenset({str, int, bool, type(None)}), frozenset({str})
_encode = msgspec.json.Encoder().encode


class Chunk(Struct, frozen=True, kw_only=True):
    """Some of one step's values. `run` is the key of the run or lane that collected them."""

    format: int
    job: str
    run: str
    org: str | None = None
    # Its place among the job's chunks.
    sk: str
    # The turn that wrote it, and how often `forget` has rewritten it since.
    seq: int
    erasures: int = 0
    expires: int
    body: bytes

    @property
    def lines(self) -> list[str]:
        return zlib.decompress(self.body).decode().splitlines(keepends=True)


def body_of(lines: Sequence[str]) -> bytes:
    return zlib.compress("".join(lines).encode(), 1)


def line_of(uid: str | None, value: Any) -> str | None:
    """Returns the line that keeps a row's value, without its secrets. A value of None is not kept."""
    if value is None:
        return None
    try:
        text = _as_flat_json(value) or _packed(value)
        if len(text) > VALUE_BYTES:
            raise ValueError(f"it takes {len(text):,} bytes, past the limit of {VALUE_BYTES:,}")
    except (ValueError, TypeError, RecursionError) as error:
        raise InvalidValue(
            f"The row's value cannot be collected: {error}. Return less, or plain data such as a dict. Then "
            "retry_failed finishes the row, and repeats none of its acts.",
            code="VALUE_NOT_KEPT",
        ) from None
    return f"{_encode(uid).decode() if uid and uid.isascii() else json.dumps(uid)}\t{text}\n"


def _as_flat_json(value: Any) -> str | None:
    """A quick way to the packed text of the commonest value: a dict of text and whole numbers, with no secret."""
    if type(value) is not dict or "$" in value or not _FLAT.issuperset(map(type, value.values())):
        return None
    if not _TEXT.issuperset(map(type, value)):
        return None
    try:
        text = _encode(value).decode("ascii")
    except UnicodeError:
        # msgspec leaves other characters unescaped, and some of them would end a line.
        return None
    return None if may_hold_secret(text) and blanked(text) != text else text


def _packed(value: Any) -> str:
    text = pack_without_secrets(value, exact=False, parts=parts_of)
    if _NAMES_A_CLASS.search(text):
        return text + "\t" + pack_without_secrets(_without_classes(value), exact=False)
    return text


def uid_in(line: str) -> str | None:
    uid: str | None = json.loads(line.partition("\t")[0])
    return uid


def value_in(line: str, revive: Callable[[str], Any]) -> Any:
    return revive(line.split("\t")[1])


def plain_value_in(line: str) -> Any:
    return unpack(line.rpartition("\t")[2])


def _without_classes(value: Any) -> Any:
    """Returns the value with a dict in place of each dataclass, named tuple, model and Stripe object."""
    if isinstance(value, Enum):
        return _without_classes(value.value)
    if is_stripe_object(value):
        return stripe_fields(value)
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        value = value._asdict()
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {_as_key(name): _without_classes(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple | Set):
        return [_without_classes(inner) for inner in (sorted(value, key=repr) if isinstance(value, Set) else value)]
    try:
        pack(value, exact=False)
    except ValueError:
        attributes = public_attributes(value)
        return str(value) if attributes is None else _without_classes(attributes)
    return value


def _as_key(name: Any) -> Any:
    plain = _without_classes(name)
    return str(name) if isinstance(plain, list | dict) else plain
