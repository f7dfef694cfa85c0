"""Writes rows as CSV that is safe in a spreadsheet, and collected values as CSV or JSON Lines. No I/O."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import date, time
from decimal import Decimal
from itertools import chain
from typing import Any, Literal

import msgspec

from eachturn._model.collected import ERASED, plain_value_in
from eachturn._model.encoding.secrets import BLANK, UnstoredSecret
from eachturn.errors import SetupError, inert

Format = Literal["csv", "jsonl"]
CONTENT_TYPES: dict[Format, str] = {"csv": "text/csv; charset=utf-8", "jsonl": "application/x-ndjson"}
# Tells Excel that a file is UTF-8.
BYTE_ORDER_MARK = "\ufeff"
FORGOTTEN = "(forgotten)"
#: Files: A CSV file of results may have {count} columns, as a spreadsheet may.
MAX_COLUMNS = 16_384
_PIECE_CHARACTERS = 64_000
# Where a spreadsheet would start a formula. Some split cells at semicolons, whatever the quotes say.
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20])')
_encode = msgspec.json.Encoder(decimal_format="number").encode

# Gives a step's stored lines, a chunk at a time, each time that it is called.
Chunks = Callable[[], Iterable[Sequence[str]]]


def as_csv(header: Sequence[Any], rows: Iterable[Iterable[Any]]) -> Iterator[str]:
    """Yields a CSV file in pieces. No cell starts a formula in a spreadsheet, or holds a control character.

    The header comes with the first rows, so an expired log raises before anything has been written.
    """
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL, lineterminator="\n")
    for row in chain([header], rows):
        writer.writerow(map(_cell, row))
        if text.tell() > _PIECE_CHARACTERS:
            yield text.getvalue()
            text.seek(0)
            text.truncate()
    yield text.getvalue()


def _cell(value: Any) -> str:
    """A number is written as it is, so that a negative one stays a number. Text such as "-5" is still guarded."""
    if value is None:
        return ""
    if type(plain := _for_json(value)) in (int, float, Decimal):
        return str(plain)
    return _FORMULA.sub("'", inert(_as_text(plain)))


def _as_text(plain: Any) -> str:
    return plain if isinstance(plain, str) else _encode(plain).decode()


def _for_json(value: Any) -> Any:
    """Returns a value in JSON's own types, but for a finite Decimal, which is written with all its digits."""
    match value:
        case str():
            return value if value.isascii() else value.encode(errors="backslashreplace").decode()
        case int() | float() | None:
            return value
        case Decimal():
            return value if value.is_finite() else str(value)
        case dict():
            named = {_as_text(_for_json(name)): _for_json(inner) for name, inner in value.items()}
            # Keys such as 1 and "1" have one name in JSON, so such a dict is written as a list of pairs.
            return named if len(named) == len(value) else _for_json(list(value.items()))
        case list() | tuple() | set() | frozenset():
            return [_for_json(inner) for inner in value]
        case UnstoredSecret():
            return BLANK
        case date() | time():
            return value.isoformat()
    return msgspec.to_builtins(value, enc_hook=str)


def format_of(filename: object) -> Format:
    for name in CONTENT_TYPES:
        if isinstance(filename, str) and filename.lower().endswith(f".{name}"):
            return name
    raise SetupError(f"The results cannot be written as {filename!r:.100}. End the name with .csv or .jsonl.")


def exported(chunks: Chunks, file_format: Format) -> Iterator[str]:
    """Yields a step's values as pieces of a file. There is always at least one piece."""
    return _values_as_csv(chunks) if file_format == "csv" else _values_as_json_lines(chunks)


def as_file(chunks: Chunks, file_format: Format) -> Iterator[bytes]:
    """As `exported`, for a file that people will open."""
    pieces = exported(chunks, file_format)
    first = BYTE_ORDER_MARK * (file_format == "csv") + next(pieces)
    return map(str.encode, chain([first], pieces))


def _value(line: str) -> Any:
    return FORGOTTEN if line == ERASED else plain_value_in(line)


def _values_as_json_lines(chunks: Chunks) -> Iterator[str]:
    for lines in chunks():
        yield b"".join(_encode(_for_json(_value(line))) + b"\n" for line in lines).decode()


def _by_column(line: str) -> dict[Any, Any]:
    if isinstance(value := _value(line), dict):
        return value
    return dict(enumerate(value, 1)) if isinstance(value, list | tuple) else {"value": value}


def _values_as_csv(chunks: Chunks) -> Iterator[str]:
    """Reads the values twice, since the header must name every key that any of them has."""
    columns: dict[Any, None] = {}
    for line in chain.from_iterable(chunks()):
        columns.update(dict.fromkeys(_by_column(line)))
        if len(columns) > MAX_COLUMNS:
            raise SetupError(
                f"The values have more than {MAX_COLUMNS:,} different keys, which is too many columns for a "
                "spreadsheet. Export them as JSON Lines."
            )
    header = list(columns) or ["value"]
    rows = (map(_by_column(line).get, header) for line in chain.from_iterable(chunks()))
    yield from as_csv(header, rows)
