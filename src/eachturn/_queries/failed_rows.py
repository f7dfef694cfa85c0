"""A run's failed rows, a page at a time and as CSV. Only the CSV reads all of them."""

from __future__ import annotations

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice

from eachturn._model.encoding.codec import attributes
from eachturn._model.entries import FailedRow
from eachturn._queries.failure_causes import MOST_BATCHES, MOST_ROWS, cause_id
from eachturn._queries.runs import RunReport
from eachturn._store import failures
from eachturn._store.runtime import Runtime

ROWS_A_PAGE = 50
# Where a spreadsheet would start a formula. Some split cells at semicolons, whatever the quotes say.
_FORMULA = re.compile(r'(?:^|(?<=;))(?=[\s"\ufeff]*[-=+@\uff0d\uff1d\uff0b\uff20])')

# The number of a batch among all of the run's and its lanes', and of a row in it.
Place = tuple[int, int]


def page(runtime: Runtime, report: RunReport, start: Place, cause: str | None) -> tuple[list[FailedRow], Place | None]:
    """The rows from `start` on, and where the next page starts. A page of a rare cause may be short, or empty."""
    found: list[FailedRow] = []
    looked_at = 0
    for number, batch in islice(enumerate(report.failure_batches), start[0], None):
        if looked_at >= MOST_ROWS or number - start[0] == MOST_BATCHES:
            return found, (number, 0)
        for at, row in islice(enumerate(failures.batch(runtime, *batch)), start[1] * (number == start[0]), None):
            looked_at += 1
            if cause is None or cause == cause_id(row.failure):
                if len(found) == ROWS_A_PAGE:
                    return found, (number, at)
                found.append(row)
    return found, None


def as_text(cell: str) -> str:
    """The cell, as a spreadsheet will not take it for a formula."""
    return _FORMULA.sub("'", cell)


def as_csv(report: RunReport, cause: str | None) -> Iterator[str]:
    """Pieces of a CSV file that is safe in a spreadsheet. The first has read a batch, and so raises if it is gone."""
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_ALL)
    writer.writerow(["step", "uid", "key", "code", "message", "where", "dismissed"])
    for count, row in enumerate(report.failures(), 1):
        one = row.failure
        if cause is None or cause == cause_id(one):
            key = json.dumps(attributes(one)["key"], ensure_ascii=False, default=str)
            cells = one.step, one.uid, key, one.code, one.message, row.where or "", "yes" if row.dismissed else "no"
            writer.writerow([as_text(" ".join(cell.splitlines())) for cell in cells])
        if count % MOST_ROWS == 0:
            yield text.getvalue()
            text.seek(0)
            text.truncate()
    yield text.getvalue()
