"""A run's failed rows, grouped by what went wrong. It costs the same however many have failed."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from eachturn._model.encoding.codec import digest
from eachturn._model.entries import FailedRow
from eachturn._model.run import Failure, Run
from eachturn._store import failures
from eachturn._store.runtime import Runtime
from eachturn.errors import SetupError

# About how much is read for one answer.
MOST_ROWS = 1_000
MOST_BATCHES = 20
# What tells one row's message from another's: a word with a digit or an @, and a quotation that is not all it says.
_PARTICULAR = re.compile(r"""(?<=\s)'[^']*'|(?<=\s)"[^"]*"|(?<!\S)\S*[\d@]\S*""")


class Cause(msgspec.Struct, frozen=True):
    """Failures of one step with one code and much the same message. `uid` and `message` are the first one's."""

    rows: int
    step: str
    code: str
    uid: str
    message: str
    where: str | None = None


class Causes(NamedTuple):
    """The commonest comes first. If only a `sample` of rows was read, the counts are estimates."""

    causes: list[Cause]
    sample: int | None = None
    has_expired: bool = False

    @property
    def warnings(self) -> tuple[str, ...]:
        if self.has_expired:
            return ("The log has expired, so causes cover only the first failures.",)
        if self.sample is None:
            return ()
        read = f"{self.sample:,} of the failed rows"
        return (f"The causes' counts are estimated from {read}. `failures` lists every one.",)


def cause_id(failure: Failure | Cause) -> str:
    return digest(*_likeness(failure))[:12]


def causes_of(runtime: Runtime, run: Run, batches: Sequence[tuple[Run, int]], *, with_dismissed: bool) -> Causes:
    """`batches` are those of the run and its lanes."""
    chosen = batches
    try:
        if run.failed <= MOST_ROWS:
            rows = list(failures.every(runtime, run))
        else:
            chosen = batches[:: max(math.ceil(run.failed / MOST_ROWS), math.ceil(len(batches) / MOST_BATCHES))]
            rows = [row for one in chosen for row in failures.batch(runtime, *one)]
    except SetupError:
        return Causes(_grouped(FailedRow("", one) for one in run.failures), len(run.failures), has_expired=True)
    counted = [row for row in rows if with_dismissed or not row.dismissed]
    if len(chosen) == len(batches):
        return Causes(_grouped(counted))
    scale = (run.failed - (0 if with_dismissed else run.dismissed)) / max(len(counted), 1)
    return Causes([replace(one, rows=round(one.rows * scale)) for one in _grouped(counted)], len(rows))


def _likeness(failure: Failure | Cause) -> tuple[str, str, str]:
    return failure.step, failure.code, _PARTICULAR.sub("*", failure.message)


def _grouped(failed: Iterable[FailedRow]) -> list[Cause]:
    counts: Counter[tuple[str, str, str]] = Counter()
    first: dict[tuple[str, str, str], tuple[str, str, str | None]] = {}
    for row in failed:
        cause = _likeness(row.failure)
        counts[cause] += 1
        first.setdefault(cause, (row.failure.uid, row.failure.message, row.where))
    return [Cause(n, cause[0], cause[1], *first[cause]) for cause, n in counts.most_common()]
