"""The rows of a CSV file. Its delimiter and header are worked out from a sample, and never guessed if in doubt."""

import csv
import re
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, Literal, NamedTuple

from eachturn._model.app import check_range
from eachturn._model.sources import gauge_of
from eachturn.enumerators.files import File, FileInvalid, Location
from eachturn.enumerators.lines import RECORD_BYTES, Lines, Place
from eachturn.errors import SetupError

_DELIMITERS = ",;\t|"
# ASCII's unit separator, which text does not hold. With it as the delimiter, each line is one cell.
_UNDIVIDED = "\x1f"
_SAMPLE_LINES = 20
_SAMPLE_BYTES = 32_000
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\s*', re.IGNORECASE)
_BLANK_LINE = re.compile(r'[\s,;|"]*')
_DATA = re.compile(r"[\d@]")


class Layout(NamedTuple):
    start: Place
    """Where the header begins, or the first row if there is no header."""
    delimiter: str
    spaced: bool = False
    """The header has a space after each delimiter, so such spaces are no part of a cell."""
    width: int = 0
    """The fewest cells in any of the first rows but short ones. It passes the header's if they end in a delimiter."""
    quoting: bool | None = None
    """Whether quotes enclose cells. None means that this is assumed, with no evidence either way."""


class _Line(NamedTuple):
    text: str
    start: Place


class _Record(NamedTuple):
    cells: list[str]
    start: Place
    after_gap: bool

    @property
    def divided(self) -> bool:
        return sum(1 for cell in self.cells if cell.strip()) > 1


def find_layout(lines: Lines, delimiter: str | None, header_line: int | None, quoting: bool | None) -> Layout | None:
    """Works out where the table starts and what divides its cells. Returns None if the file has only blank lines."""
    sample, declared = _sample(lines, header_line or 1)
    if header_line and (not sample or sample[0].start.line + 1 != header_line):
        raise lines.file.invalid(header_line, "there is no header here. Set header_line to its line, counting from 1.")
    if not sample:
        return None
    readings = {mark: _parse_sample(sample, mark, quoting) for mark in delimiter or declared or _DELIMITERS}
    start = sample[0].start
    tables = {mark: table for mark, records in readings.items() if (table := _from_first_divided(records))}
    first = min((table[0].start for table in tables.values()), default=None)
    if first is None or (first != start and header_line is not None):
        # The table has a single column, though there may be empty columns beside it.
        if header_line and not (delimiter or declared or any(map(_is_padded, readings.values()))):
            readings = {_UNDIVIDED: _parse_sample(sample, _UNDIVIDED, quoting)}
        delimiter = max(readings, key=lambda mark: len(readings[mark][0].cells) if readings[mark] else 0)
        table = readings[delimiter]
    else:
        delimiter = _choose(lines.file, {mark: table for mark, table in tables.items() if table[0].start == first})
        table = tables[delimiter]
        if first != start and not _has_title(readings[delimiter], table, resumed=lines.resumed is not None):
            raise lines.file.invalid(
                start.line + 1,
                f"this has one cell and line {first.line + 1} has several, so it may be a title or the header of one "
                f"column. Set header_line={first.line + 1} if it is a title, or else header_line={start.line + 1}.",
            )
        start = first
    later = table[0].cells[1:] if table else []
    spaced = any(later) and all(cell.startswith(" ") for cell in later if cell)
    if quoting is None and _escapes_a_quote(sample, table):
        quoting = True
    widths = (len(record.cells) for record in table[1:] if len(record.cells) >= len(table[0].cells))
    return Layout(start, delimiter, spaced, min(widths, default=0), quoting)


def quote_mode(quoting: bool | None) -> Literal[0, 3]:
    return csv.QUOTE_NONE if quoting is False else csv.QUOTE_MINIMAL


def _unpadded(texts: Iterable[str], delimiter: str, *, spaced: bool = False) -> Iterator[str]:
    """Yields the lines without any spaces and tabs that follow a quoted cell, which the csv module would refuse."""
    mark, padding = re.escape(delimiter), " \t".replace(delimiter, "")
    opening = rf'(?:^|(?<={mark})){" *" * spaced}"'
    cell = re.compile(rf'({opening}(?:[^"]|"")*+("?))(?:[{padding}]+(?={mark}|[\r\n]|\Z))?')
    reopened = ""
    for text in texts:
        # A line that begins inside a quoted cell is read as if it had opened that cell itself.
        whole = reopened + text
        yield cell.sub(r"\1", whole)[len(reopened) :]
        reopened = "" if all(closing for _, closing in cell.findall(whole)) else '"'


def _sample(lines: Lines, first_line: int) -> tuple[list[_Line], str | None]:
    """Returns the first lines that are not blank, and the delimiter that Excel's `sep=` line declares, if any."""
    sample: list[_Line] = []
    declared, start = None, lines.top
    for text, line, end in lines.each(start, from_head=True):
        if line == 1 and (sep := _SEP_LINE.fullmatch(text)):
            declared = sep[1]
        # A line with an odd number of quotes is kept even if it looks blank: it opens or closes a multi-line cell.
        elif line >= first_line and (not _BLANK_LINE.fullmatch(text) or text.count('"') % 2):
            sample.append(_Line(text, start))
        if len(sample) == _SAMPLE_LINES or (len(sample) > 2 and end > _SAMPLE_BYTES):
            break
        start = Place(line, end)
    return sample, declared


def _parse_sample(sample: list[_Line], delimiter: str, quoting: bool | None) -> list[_Record]:
    """Parses the sample with this delimiter, and returns the records that come before the first parsing error."""
    records: list[_Record] = []
    texts: Iterable[str] = (line.text for line in sample)
    texts = texts if quoting is False else _unpadded(texts, delimiter)
    reader = csv.reader(texts, delimiter=delimiter, quoting=quote_mode(quoting), strict=True)
    index = 0
    with suppress(csv.Error):
        for cells in reader:
            start = sample[index].start
            records.append(_Record(cells, start, index > 0 and start.line > sample[index - 1].start.line + 1))
            index = reader.line_num
    return records


def _from_first_divided(records: list[_Record]) -> list[_Record]:
    return next((records[index:] for index, record in enumerate(records) if record.divided), [])


def _is_even(table: list[_Record]) -> bool:
    return len({len(record.cells) for record in table}) == 1


def _is_padded(records: list[_Record]) -> bool:
    """Whether the delimiter stands in the header or at the end of rows, and so is no part of a value."""
    wide = [record for record in records if len(record.cells) > 1]
    return bool(wide) and (wide[0] is records[0] or not any(record.divided for record in wide))


def _has_title(records: list[_Record], table: list[_Record], *, resumed: bool) -> bool:
    """Whether the lines above `table` are a title, and not the start of a file that has one column."""
    header, *rows = table
    if not (header.after_gap and rows and _is_even(table)):
        return False
    # A cursor shows that rows of this table have been handled already.
    if resumed or len(records[0].cells) == len(header.cells):
        return True
    columns = zip(*(record.cells for record in table), strict=True)
    return any(not _DATA.search(name) and all(map(_DATA.search, cells)) for name, *cells in columns)


def _escapes_a_quote(sample: list[_Line], table: list[_Record]) -> bool:
    text = "".join(line.text for line in sample)
    doubled = (cell.replace('"', '""') for record in table for cell in record.cells if '"' in cell)
    return any(f'"{cell}"' in text for cell in islice(doubled, _SAMPLE_LINES))


def _choose(file: File, tables: dict[str, list[_Record]]) -> str:
    longest = max(map(len, tables.values()))
    fitting = [
        mark for mark, table in tables.items() if len(tables) == 1 or (len(table) == longest and _is_even(table))
    ]
    if len(fitting) != 1:
        raise file.invalid(
            next(iter(tables.values()))[0].start.line + 1,
            f"the cells could be divided by {' or '.join(map(repr, tables))}. Set delimiter= to the right one.",
        )
    return fitting[0]


class Header:
    """Matches a row's cells to the column names. A column with no name is left out, and a value in it is an error."""

    def __init__(self, file: File, layout: Layout, cells: list[str], columns: Sequence[str] | None) -> None:
        self._file = file
        self._line = layout.start.line + 1
        self._places: dict[str, int] = {}
        names = [cell.strip() for cell in cells]
        if columns and (len(columns) > len(names) or any(names[len(columns) :])):
            raise file.invalid(
                self._line,
                f"the header has {len(names)} cells and columns= has {len(columns)} names. Give one name for each.",
            )
        for place, name in enumerate(columns or names):
            if name and self._places.setdefault(name, place) != place:
                raise file.invalid(
                    self._line,
                    f"columns {self._places[name] + 1} and {place + 1} have the same name, so one would be lost. "
                    "Name every column with columns=, or set header_line if this is not the header.",
                )
        self.names = tuple(self._places)
        self.plain_width = len(cells) if len(cells) == len(self.names) else -1
        self._named = frozenset(self._places.values())
        self._width = len(cells)
        self.least = max(self._named, default=-1) + 1
        # A row may not be wider than both the header and the first rows, even if its extra cells are empty, because
        # a stray delimiter may have shifted its values.
        self._most = max(len(cells), layout.width)
        self._delimiter = layout.delimiter
        self._trusts_quotes = layout.quoting is not None

    def refuse_swallowed_rows(self, cells: list[str], first: int, last: int) -> None:
        """Raises if a multi-line quoted cell may really be several rows, between stray quotes such as inch marks.

        The sign is that the record's first and last lines would each be a whole row. Real quoted text can look like
        that too, so it also takes a quote that stands alone, a tab between the quotes, or too few cells.
        """
        if self._trusts_quotes:
            return
        mark = self._delimiter
        lines = mark.join(cells).split("\n")
        if all(self.least <= line.count(mark) + 1 <= self._most for line in (lines[0], lines[-1])) and (
            len(cells) < self.least
            or any("\n" in cell and (cell[0] in (mark, "\n") or (mark == "\t" and mark in cell)) for cell in cells)
        ):
            raise self._file.invalid(
                first,
                f"a quote opens here and closes on line {last}, but what it encloses could be cells and rows of their "
                "own. Set quoting=False if a quote is a plain character in this file, or else quoting=True.",
            )

    def named_cells(self, cells: list[str], line: int, *, fill: bool) -> list[str]:
        """Returns a cell for each name. With `fill`, a row that stops short gets empty ones."""
        count = f"the row has {len(cells)} {'cell' if len(cells) == 1 else 'cells'}, not {self._width}"
        if len(cells) < self.least:
            if not fill:
                raise self._file.invalid(
                    line,
                    f"{count} as from line {self._line}. If rows leave out their empty last cells, set "
                    'short_rows="fill". Otherwise the file may be cut off, or need another header_line or delimiter.',
                )
            cells = cells + [""] * (self.least - len(cells))
        if len(cells) > self._most or "".join(cells[self._width :]).strip():
            raise self._file.invalid(
                line,
                f"{count} as from line {self._line}. Quote any cell that holds {self._delimiter!r}. Set header_line "
                f"if line {self._line} is a title or names the only column, or else set delimiter.",
            )
        for place, cell in enumerate(cells):
            if place not in self._named and cell.strip():
                raise self._file.invalid(
                    line,
                    f"column {place + 1} has a value but no name on line {self._line}. "
                    "Name every column with columns=, or set header_line if that line is not the header.",
                )
        return [cells[place] for place in self._places.values()]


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

    An S3 location is not URL-encoded, and the function's role needs `s3:GetObject` on it.

    - `encoding` is never guessed. Excel's plain "CSV" is "cp1252" in western Europe and the Americas, and its "Unicode
      Text" is "utf-16".
    - `delimiter` is one character. By default it comes from Excel's `sep=` line, or is whichever of comma, semicolon,
      tab and `|` divides the header.
    - `header_line` is the header's line, from 1 to 1,000, and earlier lines are ignored. It is 0 for a file with no
      header, which needs `columns`.
    - `columns` has a name for each column, in place of the header's.
    - `quoting=False` makes a quote a plain character, as in most tab-separated files. True trusts every quote.
    - `short_rows="fill"` gives empty cells to a row that stops short, which is the default once `header_line` names the
      header. A short last row with no line ending looks like a cut-off download, so it is filled only if you ask.
    - `max_record_bytes` is the longest record, at most 10,000,000. The process-wide `csv.field_size_limit()` is raised
      to it, and never lowered.
    - `client` is an S3 client. The default has 2 seconds to connect, 10 to answer, and 3 tries.
    """
    _check_options(delimiter, header_line, columns, quoting, short_rows)
    lines = Lines(location, cursor, encoding, max_record_bytes, client)
    if gauge := gauge_of(csv_rows):
        gauge.file_size, gauge.is_ordered = lines.file.size, True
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
    lines: Lines, layout: Layout, after: Place, *, from_head: bool = False, padded: bool = False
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
        _unpadded(source, layout.delimiter, spaced=layout.spaced) if padded else source,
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
        if padded or exhausted:
            raise _misquoted(lines.file, line + 1, None if exhausted else last) from None
        # Removing padding is slow, so it begins only at the first record that needs it.
        yield from _records(lines, layout, Place(line, start), from_head=from_head, padded=True)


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
