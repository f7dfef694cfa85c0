"""The values of a JSON Lines file."""

from __future__ import annotations

import json
import math
from collections.abc import Generator
from typing import Any

from eachturn._model.sources import gauge_of
from eachturn.enumerators.files import Location
from eachturn.enumerators.lines import RECORD_BYTES, Lines, Place

_REMEDY = "Write one whole JSON value on each line, as `jq -c '.[]'` does with an array."


def json_lines(
    location: Location,
    *,
    cursor: str | None,
    encoding: str = "utf-8",
    max_record_bytes: int = RECORD_BYTES,
    client: Any = None,
) -> Generator[tuple[Any, str], None, None]:
    """Yields the JSON value on each line after `cursor`, from a path or `s3://bucket/key`. Blank lines are skipped."""
    lines = Lines(location, cursor, encoding, max_record_bytes, client)
    if gauge := gauge_of(json_lines):
        gauge.file_size = lines.file.size
    file, decode = lines.file, json.JSONDecoder(parse_float=_finite, parse_constant=_finite).decode
    first = cursor is None
    for text, line, end in lines.each(lines.resumed or lines.top):
        if text.isspace():
            continue
        try:
            value = decode(text)
        except ValueError as error:
            cause = f"{error.msg}: column {error.pos + 1}" if isinstance(error, json.JSONDecodeError) else error
            raise file.invalid(line, f"this is not one JSON value ({cause}). {_REMEDY}") from None
        except RecursionError:
            raise file.invalid(line, "the value is nested too deeply to read. Flatten it.") from None
        if first and _is_table(value) and all(later.isspace() for later, _, _ in lines.each(Place(line, end))):
            raise file.invalid(line, f"the whole file is one JSON array, which would be a single item. {_REMEDY}")
        first = False
        yield value, f"{line}:{end}:{file.version}"


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError("a number is NaN, infinite or out of range")
    return number


def _is_table(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(row, dict) for row in value)
