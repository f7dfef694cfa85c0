"""The rows of a CSV file."""

from __future__ import annotations

import csv
from collections.abc import Generator, Iterator, Sequence
from itertools import chain
from typing import Any, Literal

from eachturn._model.app import check_range
from eachturn._model.sources import gauge_of
from eachturn.enumerators.csv_layout import Header, Layout, find_layout, quote_mode
from eachturn.enumerators.files import File, FileInvalid, Location
from eachturn.enumerators.lines import RECORD_BYTES, Lines, Place
from eachturn.errors import SetupError

_UNCLOSED = "Look there for a quote that never closes. "
_PLAIN_QUOTES = "If a quote is a plain character in this file, set quoting=False."


def csv_rows(
    location: Location,
    *,
    cursor: str | None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    header_line: int | None = None,
    columns: Sequence[str] | None = None,
    quoting: bool | None = None,
    short_rows: Literal["fill", "refuse"] | None = None,
    max_record_bytes: int = RECORD_BYTES,
    client: Any = None,
) -> Generator[tuple[dict[str, str], str], None, None]:
    """Yields each row after `cursor` as a dict of text, from a path or `s3://bucket/key`. Blank rows are skipped.

    `header_line` counts from 1, and is 0 for a file with no header. `columns` replaces the header's names.
    `quoting=False` makes a quote a plain character. `short_rows="fill"` gives empty cells to a row that stops short,
    which is the default once `header_line` names the header.
    """
    _check_options(delimiter, header_line, columns, quoting, short_rows)
    lines = Lines(location, cursor, encoding, max_record_bytes, client)
    if gauge := gauge_of(csv_rows):
        gauge.file_size = lines.file.size
    # Never lower this limit: the csv module shares it with everything else in the process.
    csv.field_size_limit(max(csv.field_size_limit(), max_record_bytes))
    layout = find_layout(lines, delimiter, header_line, quoting)
    if layout is None:
        if header_line == 0:
            return
        if lines.file.name.endswith("/"):
            raise lines.file.invalid(1, "this is a folder's marker. Name a file, or list the files with s3_objects.")
        raise lines.file.invalid(1, "the file is empty, without even a header, as a failed export is. Export it again.")
    file, start = lines.file, layout.start
    cells = list(columns or ())
    if header_line != 0:
        cells, _, line, end = next(_records(lines, layout, start, from_head=True))
        start = Place(line, end)
    header = Header(file, layout, cells, columns)
    names, width, version = header.names, header.plain_width, file.version
    for cells, first, line, end in _records(lines, layout, lines.resumed or start):
        if len(cells) != width or line > first or not cells[0].strip():
            short = len(cells) < header.least
            if line > first or (short and cells):
                header.refuse_swallowed_rows(cells, first, line)
            if not "".join(cells).strip():
                continue
            # Never fill a short last row that has no line ending: it is the sign of a file that was cut off.
            fill = short_rows == "fill" if short_rows else short and bool(header_line) and not lines.lacks_ending(end)
            cells = header.named_cells(cells, first, fill=fill)
        # No `strict=`: the lengths are checked above, and passing a keyword slows zip down.
        yield dict(zip(names, cells)), f"{line}:{end}:{version}"  # noqa: B905


def _check_options(delimiter: object, header_line: int | None, columns: object, quoting: object, short: object) -> None:
    if not isinstance(quoting, bool | None):
        raise SetupError(f"quoting is {quoting!r}. Give True if quotes enclose cells, or False if they are plain text.")
    if short not in (None, "fill", "refuse"):
        raise SetupError(f'short_rows is {short!r}. Give "fill" or "refuse".')
    if delimiter is not None and not (isinstance(delimiter, str) and len(delimiter) == 1 and delimiter not in '"\r\n'):
        raise SetupError(f'delimiter is {delimiter!r}. Give the one character between cells, such as ";" or "\\t".')
    if header_line is not None:
        check_range("header_line", header_line, 0, 1_000)
    if columns is None:
        if header_line == 0:
            raise SetupError('header_line=0 means that the file has no header. Name its cells with columns=["a", "b"].')
    elif not (
        isinstance(columns, Sequence)
        and not isinstance(columns, str)
        and all(isinstance(name, str) and name for name in columns)
        and 0 < len(columns) == len(set(columns))
    ):
        raise SetupError(f"columns is {columns!r:.200}. Give a list with a different name for each column, in order.")


def _records(
    lines: Lines, layout: Layout, after: Place, *, from_head: bool = False
) -> Iterator[tuple[list[str], int, int, int]]:
    """Yields each record's cells, the numbers of its first and last lines, and the byte offset at which it ends."""
    limit, skipped = lines.limit, after.line
    line, start = after
    offsets: list[int] = []
    batch_line, exhausted = line, False

    # csv.reader never reads ahead, so the last line that it took is the last line of the record that it returns.
    def feed() -> Iterator[list[str]]:
        nonlocal offsets, batch_line, exhausted
        for texts, offsets in lines.batches(after, from_head=from_head):
            if offsets[0] - start > limit:
                raise lines.too_long(line + 1, _UNCLOSED)
            yield texts
            batch_line += len(texts)
        exhausted = True

    source = chain.from_iterable(feed())
    reader = csv.reader(
        source,
        delimiter=layout.delimiter,
        quoting=quote_mode(layout.quoting),
        skipinitialspace=layout.spaced,
        strict=True,
    )
    try:
        for cells in reader:
            first, line = line + 1, skipped + reader.line_num
            end = offsets[line - batch_line]
            if end - start > limit:
                raise lines.too_long(first, _UNCLOSED * (line > first))
            if line > first:
                cells = [cell.replace("\r\n", "\n").replace("\r", "\n") for cell in cells]
            start = end
            yield cells, first, line, end
    except csv.Error:
        last = skipped + reader.line_num
        if not exhausted and offsets[last - batch_line] - start > limit:
            raise lines.too_long(line + 1, _UNCLOSED * (last > line + 1)) from None
        raise _misquoted(lines.file, line + 1, None if exhausted else last) from None


def _misquoted(file: File, first: int, last: int | None) -> FileInvalid:
    if last is None:
        return file.invalid(
            first, f"a quote opens in this record and never closes. Close it, or upload the whole file. {_PLAIN_QUOTES}"
        )
    return file.invalid(
        first,
        f"a quote opens in this record, and text follows the one that closes it on line {last}. Close each quoted "
        f'cell and write a quote inside one as "". If cells are divided otherwise, set delimiter. {_PLAIN_QUOTES}',
    )
