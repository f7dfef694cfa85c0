"""What a job asks of a loop, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from eachturn._engine.scope import Rows
from eachturn._engine.sources import Source
from eachturn._model.app import check_range
from eachturn._model.encoding.values import unpack
from eachturn._model.limits import MAX_CONCURRENCY, MAX_LANES, MAX_PAGE_SIZE
from eachturn._model.run import Failure, Step
from eachturn.errors import SetupError


class Options(Struct, frozen=True, kw_only=True):
    # With None, the turn ends by time alone.
    page_size: int | None
    # Without it, a row that raises fails the turn, as in an IterableJob.
    skips_failures: bool = True
    max_failures: float | None = None
    concurrency: int = 1
    rate: float | None = None
    lanes: int = 1
    limit: int | None = None
    fresh: bool = False
    repeatable: bool = False
    total: int | None = None

    def check(self) -> None:
        if self.page_size is not None:
            check_range("page_size", self.page_size, 1, MAX_PAGE_SIZE)
        check_range("concurrency", self.concurrency, 1, MAX_CONCURRENCY)
        check_range("lanes", self.lanes, 1, MAX_LANES)
        if self.limit is not None:
            check_range("limit", self.limit, 0, 10**12)
        if self.total is not None:
            check_range("total", self.total, 0, 10**12)
        if self.rate is not None:
            check_range("rate", self.rate, 0.001, 100_000, whole=False)
        limit = self.max_failures
        if not (limit is None or (type(limit) is int and limit >= 0) or (type(limit) is float and 0 < limit < 1)):
            raise SetupError(f"max_failures is {limit!r}. Give a count, such as 50, or a fraction, such as 0.1.")


class Loop(Struct, frozen=True, kw_only=True):
    name: str
    named: bool
    source: Source
    fn: Callable[[Any], Any]
    options: Options
    # For a loop with no name: a digest of what makes it this loop, and not its twin.
    captured: str | None = None
    # In a retry, what the rows first came from and the count of `next` calls then, which effect keys hash.
    rows: Rows | None = None
    nexts: int | None = None
    # And the step whose failed rows they are.
    retried: Step | None = None
    # Called with the key of each row that the retry counts, under the journal's lock.
    on_counted: Callable[[str], None] | None = None
    # Makes a stored item whole again.
    revive: Callable[[str], Any] = unpack


@dataclass(frozen=True, kw_only=True)
class FiringTotals:
    """A step's totals over the first run and all its retries so far. `retried` of the `done` were done by a retry."""

    done: int
    failed: int
    retried: int
    counts: dict[str, Any]
    passed_over: dict[str, int]


@dataclass(frozen=True, kw_only=True)
class LoopResult:
    """A step's totals over the run and its retries so far. `skipped` means that an earlier turn finished it."""

    done: int
    failed: int
    pages: int
    failures: list[Failure]
    failures_truncated: bool
    counts: dict[str, Any]
    skipped: bool
    passed_over: dict[str, int] = field(default_factory=dict)
    firing: FiringTotals = field(
        default_factory=lambda: FiringTotals(done=0, failed=0, retried=0, counts={}, passed_over={})
    )
