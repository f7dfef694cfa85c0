"""Reads a file as lines of text that can be resumed from a byte offset, and `json_lines`, which parses each one."""

import codecs
import json
import math
import re
from collections.abc import Callable, Generator, Iterator
from itertools import accumulate, chain
from typing import Any, NamedTuple

from eachturn._model.app import check_range
from eachturn._model.sources import gauge_of
from eachturn.enumerators.files import File, FileInvalid, Location, open_file
from eachturn.errors import InvalidCursor, SetupError

#: Files: A record of a file that a job reads may take {count} bytes, unless you set `max_record_bytes`.
RECORD_BYTES = 1_000_000
_MOST_RECORD_BYTES = 10_000_000
_WIDEST_UNIT = 4

_CURSOR = re.compile(r"([0-9]{1,19}):([0-9]{1,19}):([0-9a-f]{16})")
# UTF-32 comes first, because its little-endian mark begins with that of UTF-16.
_MARKS = {name: "\ufeff".encode(name) for name in ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be", "utf-8")}

_REMEDY = "Write one whole JSON value on each line, as `jq -c '.[]'` does with an array."


class Place(NamedTuple):
    """The end of a line: its number, and the offset of the byte after it."""

    line: int
    offset: int


class Lines:
    """The lines of one file.

    A cursor is written `line:offset:version`. `resumed` is the place that it points to, or None without a cursor.
    `top` is the start of the file, after any byte-order mark.
    """

    def __init__(self, location: Location, cursor: Any, encoding: str, limit: int, client: Any) -> None:
        check_range("max_record_bytes", limit, 1, _MOST_RECORD_BYTES)
        named = _codec(encoding)
        parts = _CURSOR.fullmatch(cursor) if isinstance(cursor, str) else None
        if cursor is not None and parts is None:
            raise InvalidCursor(
                f"The cursor {cursor!r:.80} did not come from a file. Pass None, or a cursor that this source yielded."
            )
        self.file = open_file(location, client)
        if parts and parts[3] != self.file.version:
            raise self.file.changed()
        self.resumed = Place(int(parts[1]), int(parts[2])) if parts else None
        self.limit = limit
        self._encoding, mark = _agree_with_mark(self.file, named)
        self.top = Place(0, len(mark))

    def batches(self, after: Place, *, from_head: bool = False) -> Iterator[tuple[list[str], list[int]]]:
        """Yields `(lines, offsets)` for each chunk of the file.

        Lines keep their endings, and `lines[i]` spans the bytes from `offsets[i]` to `offsets[i + 1]`.
        """
        line, offset = after
        split, encoding = _splitter(self._encoding), self._encoding
        held, tail = bytearray(), b""
        for chunk in chain(self.file.chunks(offset, from_head=from_head), [b""]):
            raw = split(tail + chunk)
            # The last line waits for the next chunk even if it has an ending, since a CR may be half of a CRLF.
            waiting = raw.pop() if chunk else b""
            if raw and held:
                raw[0], held = bytes(held) + raw[0], bytearray()
            # Only its last code unit is split again, so that a long line costs in proportion to its length.
            held += waiting[:-_WIDEST_UNIT]
            tail = waiting[-_WIDEST_UNIT:]
            offsets = list(accumulate(map(len, raw), initial=offset))
            texts: list[str] = []
            try:
                for data in raw:
                    texts.append(data.decode(encoding, "surrogatepass"))
            except UnicodeError:
                pass
            yield texts, offsets
            line, offset = line + len(texts), offsets[-1]
            if len(texts) < len(raw):
                raise self.file.invalid(
                    line + 1,
                    f"the text is not valid {encoding}. Set encoding= to the one that the file was saved in, "
                    'such as "cp1252" for Excel\'s plain CSV in western Europe and the Americas.',
                )
            if len(held) + len(tail) > self.limit:
                raise self.too_long(line + 1)

    def each(self, after: Place, *, from_head: bool = False) -> Iterator[tuple[str, int, int]]:
        """Yields each line's text, its number, and the byte offset at which it ends."""
        line, start = after
        for texts, offsets in self.batches(after, from_head=from_head):
            for text, end in zip(texts, offsets[1:], strict=False):
                line += 1
                if end - start > self.limit:
                    raise self.too_long(line)
                yield text, line, end
                start = end

    def lacks_ending(self, end: int) -> bool:
        """Whether the line that ends at this offset is the file's last, and has no line ending."""
        if end < self.file.size:
            return False
        endings = "\n".encode(self._encoding), "\r".encode(self._encoding)
        return b"".join(self.file.chunks(end - len(endings[0]))) not in endings

    def too_long(self, line: int, hint: str = "") -> FileInvalid:
        return self.file.invalid(
            line, f"the record is longer than {self.limit:,} bytes. {hint}If it is meant to be, raise max_record_bytes."
        )


def _codec(encoding: str) -> str:
    try:
        name = codecs.lookup(encoding).name.removesuffix("-sig")
        if name.startswith(("utf-16", "utf-32")) or "\r\n".encode(name) == b"\r\n":
            return name
    except (LookupError, TypeError, ValueError):
        pass
    raise SetupError(f'encoding is {encoding!r}, which cannot be read. Give one such as "utf-8", "cp1252" or "utf-16".')


def _agree_with_mark(file: File, named: str) -> tuple[str, bytes]:
    """Checks the encoding against the file's byte-order mark, and returns the codec to use and the mark to skip.

    The codec names its byte order, as in "utf-16-le", because a read that starts in mid-file does not see the mark.
    """
    for name, mark in _MARKS.items():
        if file.head.startswith(mark):
            family = name.removesuffix("-le").removesuffix("-be")
            if named not in (name, family):
                raise file.invalid(1, f'the byte-order mark is that of {family}, not {named}. Set encoding="{family}".')
            return name, mark
    if named in ("utf-16", "utf-32"):
        if file.size:
            raise file.invalid(1, f'there is no byte-order mark. Set encoding="{named}-le" or "{named}-be".')
    elif len("\n".encode(named)) == 1 and b"\0" in file.head[:32]:
        raise file.invalid(
            1,
            f"this is not {named} text, as it holds zero bytes. Save a workbook as CSV, unpack a compressed file, "
            'or for UTF-16 set encoding="utf-16-le".',
        )
    return named, b""


def _splitter(encoding: str) -> Callable[[bytes], list[bytes]]:
    cr, lf = "\r".encode(encoding), "\n".encode(encoding)
    if len(lf) == 1:
        return lambda data: data.splitlines(keepends=True)
    # The pattern advances by whole code units, because part of another character can look like a line ending.
    line = re.compile(rb"(?s)(?=.)(?:%b)*?(?:%b|%b|%b|.{0,%d}\Z)" % (b"." * len(lf), cr + lf, cr, lf, len(lf) - 1))
    return line.findall


def json_lines(
    location: Location,
    *,
    cursor: str | None,
    encoding: str = "utf-8",
    max_record_bytes: int = RECORD_BYTES,
    client: Any = None,
) -> Generator[tuple[Any, str], None, None]:
    """Yields the JSON value on each line after `cursor`, from a path or `s3://bucket/key`. Blank lines are skipped.

    The options are as in `csv_rows`.
    """
    lines = Lines(location, cursor, encoding, max_record_bytes, client)
    if gauge := gauge_of(json_lines):
        gauge.file_size, gauge.is_ordered = lines.file.size, True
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
