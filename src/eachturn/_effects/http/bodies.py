"""A request's body: `json=` with a row's values in it, and a file or generator read to its end."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from decimal import Decimal
from typing import Any

import msgspec
import requests

from eachturn._model.encoding.codec import jsonable
from eachturn.errors import InvalidValue

_AS_THEY_ARE = (str, int, float)


def as_json(value: Any) -> Any:
    """Converts what requests would refuse, such as a row's decimals and dates, and leaves the rest to it."""
    if value is None or isinstance(value, _AS_THEY_ARE):
        return value
    match value:
        case Decimal() if not value.is_finite():
            return float(value)
        case Decimal() if value == value.to_integral_value():
            return int(value)
        case Mapping():
            return {
                name if name is None or isinstance(name, _AS_THEY_ARE) else str(name): as_json(inner)
                for name, inner in value.items()
            }
        case list() | tuple():
            return [as_json(inner) for inner in value]
        case msgspec.Struct():
            return as_json(msgspec.to_builtins(value, builtin_types=(Decimal,), enc_hook=str))
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: as_json(getattr(value, field.name)) for field in fields(value)}
    unknown: list[str] = []
    plain = jsonable(value, as_text=unknown)
    if unknown:
        raise InvalidValue(f"JSON cannot hold a {unknown[0]}. Convert it to text, a number, a list or a dict.")
    return plain


def hashed_form(body: bytes, given_json: Any) -> bytes:
    """Returns the bytes from which a request's fingerprint is made.

    Fingerprints are stored, so a body that came from `json=` is hashed as `jsonable` writes it, with every decimal as
    a float, whatever is sent.
    """
    if given_json is None:
        return body
    hashed = json.dumps(jsonable(given_json)).encode()
    return hashed if hashed == body or body == json.dumps(as_json(given_json)).encode() else body


def with_whole_body(request: requests.PreparedRequest) -> requests.PreparedRequest:
    """Reads a file or a generator to its end, since the body is hashed, and may be sent again."""
    body: Any = request.body
    if body is None or isinstance(body, bytes):
        return request
    is_whole = isinstance(body, str | bytearray | memoryview)
    chunks = [body] if is_whole else [body.read()] if hasattr(body, "read") else body
    request.body = b"".join(chunk.encode() if isinstance(chunk, str) else chunk for chunk in chunks)
    request.headers.pop("Transfer-Encoding", None)
    request.headers["Content-Length"] = str(len(request.body))
    return request
