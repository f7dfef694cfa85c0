"""A run's failed rows: grouped by cause, a page at a time, and as CSV. Only the CSV reads all of them."""

import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple

from msgspec.structs import asdict

from eachturn._model import entries, exports
from eachturn._model.encoding.codec import jsonable
from eachturn._model.run import FINISHED, Run
from eachturn._model.views import CauseReport, FailedRow, Page
from eachturn._parallel import in_parallel
from eachturn._store import failures
from eachturn._store.runtime import Runtime
from eachturn.errors import SetupError, refusal

# A stored batch of failed rows: the run or lane that holds it, and its number there.
Batch = tuple[Run, int]

# Roughly the most that is read for one page, or for one count of the causes.
MOST_ROWS = 1_000
_MOST_BATCHES = 20
_ROWS_A_PAGE = 50


class Causes(NamedTuple):
    """The commonest comes first. If only a `sample` of rows was read, the counts are estimates."""

    causes: tuple[CauseReport, ...]
    sample: int | None = None
    has_expired: bool = False


class LaterRetries:
    """Says what the retries after a run have made of its failed rows.

    A retry lists again every row that it leaves out, so a row is done or passed over if the last one lacks it.
    """

    def __init__(self, runtime: Runtime, run: Run, retries: Sequence[Run], *, most: float = math.inf) -> None:
        """Nothing is said of any row if that would take reading more than `most`."""
        own = run.run if run.lane is None else str(run.parent)
        later = [one for one in retries if one.run > own and one.status in FINISHED]
        self._gone = "done_or_passed_over" if any(one.passed_over for one in later) else "done"
        self._listed: dict[tuple[str, str], tuple[datetime | None, bool]] | None = None
        if later and later[-1].failed <= most:
            with suppress(SetupError):
                rows = failures.every(runtime, later[-1])
                self._listed = {(row.failure.step, row.row): (row.at, row.dismissed) for row in rows}

    def marks(self, row: entries.StoredFailure) -> dict[str, Any]:
        if self._listed is None or row.forgotten:
            return {"dismissed": row.dismissed}
        if (listed := self._listed.get((row.failure.step, row.row))) is None:
            return {"dismissed": False, "since": self._gone}
        # A retry that leaves a row out copies its failure with the same time.
        return {"dismissed": listed[1], "since": None if listed[0] == row.at else "failed_again"}


def failed_row(row: entries.StoredFailure, later: LaterRetries) -> FailedRow:
    marks: dict[str, Any] = later.marks(row) | {"forgotten": row.forgotten}
    return FailedRow(**asdict(row.failure), where=row.where, request_id=row.request_id, **marks)


def every(runtime: Runtime, run: Run, cause: str | None, later: LaterRetries) -> Iterator[FailedRow]:
    """Every failed row, or those of one cause. Raises `SetupError` once they have expired from the log."""
    return (failed_row(row, later) for row in failures.every(runtime, run) if _has_cause(row, cause))


def causes_of(runtime: Runtime, run: Run, batches: Sequence[Batch], later: LaterRetries | None = None) -> Causes:
    """Groups the failed rows by cause. Past `MOST_ROWS` it reads evenly spaced batches, so its cost is bounded."""
    chosen, nothing_later = batches, LaterRetries(runtime, run, ())
    later = later or nothing_later
    try:
        if run.failed <= MOST_ROWS:
            rows = list(failures.every(runtime, run))
        else:
            chosen = batches[:: max(math.ceil(run.failed / MOST_ROWS), math.ceil(len(batches) / _MOST_BATCHES))]
            rows = [row for batch in in_parallel(lambda one: failures.batch(runtime, *one), chosen) for row in batch]
    except SetupError:
        listed = (entries.StoredFailure("", one) for one in run.failures)
        return Causes(_grouped(listed, nothing_later), len(run.failures), has_expired=True)
    if len(chosen) == len(batches):
        return Causes(_grouped(rows, later))
    open_scale = (run.failed - run.dismissed) / max(sum(not row.dismissed for row in rows), 1)
    return Causes(_grouped(rows, later, run.failed / max(len(rows), 1), open_scale), len(rows))


def page(
    runtime: Runtime, batches: Sequence[Batch], start: str | None, cause: str | None, later: LaterRetries
) -> Page[FailedRow]:
    """`start` is "batch.row". The search is bounded, so a page of a rare cause may be short, or empty."""
    if not (place := re.fullmatch(r"(\d{1,9})\.(\d{1,9})", start or "0.0")):
        raise refusal("BAD_PAGE", f"{start!r:.80} does not name a page of the failed rows.", "Begin at the first page.")
    first_batch, first_row, looked_at = int(place[1]), int(place[2]), 0
    found: list[FailedRow] = []
    for number, batch in islice(enumerate(batches), first_batch, None):
        if looked_at >= MOST_ROWS or number - first_batch == _MOST_BATCHES:
            return Page(tuple(found), f"{number}.0")
        for at, row in islice(enumerate(failures.batch(runtime, *batch)), first_row * (number == first_batch), None):
            looked_at += 1
            if _has_cause(row, cause):
                if len(found) == _ROWS_A_PAGE:
                    return Page(tuple(found), f"{number}.{at}")
                found.append(failed_row(row, later))
    return Page(tuple(found), None)


def total(runtime: Runtime, run: Run, cause: str | None) -> int | None:
    """How many rows have failed, with this cause if one is given. None if that would take reading too many."""
    if cause is None:
        return run.failed
    return sum(_has_cause(row, cause) for row in failures.every(runtime, run)) if run.failed <= MOST_ROWS else None


def as_csv(rows: Iterable[FailedRow]) -> Iterator[str]:
    return exports.as_csv(["step", "uid", "key", "code", "message", "where", "dismissed", "since"], map(_cells, rows))


def _cells(row: FailedRow) -> tuple[str | None, ...]:
    key = json.dumps(jsonable(row.key), ensure_ascii=False)
    return row.step, row.uid, key, row.code, row.message, row.where, "yes" if row.dismissed else "no", row.since


def _has_cause(row: entries.StoredFailure, cause: str | None) -> bool:
    return cause is None or cause == row.failure.cause


def _grouped(
    failed: Iterable[entries.StoredFailure], later: LaterRetries, scale: float = 1, open_scale: float = 1
) -> tuple[CauseReport, ...]:
    groups = defaultdict(list)
    for row in failed:
        groups[row.failure.cause].append(row)
    causes = []
    for cause, rows in groups.items():
        marked = [(row, later.marks(row)) for row in rows]
        undone = [(row, marks) for row, marks in marked if marks.get("since") in (None, "failed_again")]
        still_open = [row for row, marks in undone if not marks["dismissed"]]
        example = (still_open or rows)[0]
        causes.append(
            CauseReport(
                id=cause,
                rows=round(len(rows) * scale),
                open_rows=round(len(still_open) * open_scale),
                done_rows=round((len(rows) - len(undone)) * scale),
                step=example.failure.step,
                code=example.failure.code,
                uid=example.failure.uid,
                message=example.failure.message,
                where=example.where,
                decline_code=example.failure.decline_code,
            )
        )
    return tuple(sorted(causes, key=lambda one: -one.rows))
