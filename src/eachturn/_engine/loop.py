"""What a job asks of a loop, and what it gets back."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec import Struct

from eachturn._engine.scope import Rows, entered
from eachturn._engine.sources import Source
from eachturn._model.app import Attachment, check_find_by, check_range
from eachturn._model.collected import ERASED, value_in
from eachturn._model.encoding.values import unpack
from eachturn._model.limits import MAX_BATCH_SIZE, MAX_CONCURRENCY, MAX_EMAIL_BYTES, MAX_LANES, MAX_PAGE_SIZE
from eachturn._model.run import Failure, Step
from eachturn._store.collected import StepValues
from eachturn.errors import InvalidEmail, SetupError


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
    find_by: Sequence[str] = ()
    collect: bool = False
    batch_size: int | None = None

    def check(self) -> None:
        if self.page_size is not None:
            check_range("page_size", self.page_size, 1, MAX_PAGE_SIZE)
        if self.batch_size is not None:
            check_range("batch_size", self.batch_size, 1, MAX_BATCH_SIZE)
        check_find_by(self.find_by)
        check_range("concurrency", self.concurrency, 1, MAX_CONCURRENCY)
        check_range("lanes", self.lanes, 1, MAX_LANES)
        if self.limit is not None:
            check_range("limit", self.limit, 0, 10**12)
        if self.total is not None:
            check_range("total", self.total, 0, 10**12)
        if self.rate is not None:
            check_range("rate", self.rate, 0.001, 100_000, whole=False)
        if not isinstance(self.collect, bool):
            raise SetupError(
                f"collect is {self.collect!r:.80}. Give True, and return each row's value from its function."
            )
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
    """A step's totals over the run and its retries so far.

    A row that existed when the step began, and matched when its page was read, is counted once: as done, failed or
    passed over.

    - `failures` has the first 100 failed rows, and `failures_truncated` says whether there are more.
    - `passed_over` counts the rows that were met and not run, by reason: `deleted`, `no_longer_matches` or
      `not_in_source`.
    - `firing` has the totals again, and `retried`: how many of the done rows a retry did.
    - `skipped` means that an earlier turn finished the step. It stays false if that turn was cut off among the acts
      after the loop. Those acts need no such test to be made once.
    """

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

    def values(self) -> Iterator[Any]:
        """Yields what the rows' function returned under `collect=True`, with its types, reading as it goes.

        Each done row gives one value, unless it returned None. They come in the order in which the rows finished,
        which on one thread is the source's: lane after lane, and then those of each retry. Every call gives that order.
        """
        return _revived(*values_behind(self))

    def attachment(self, filename: str) -> Attachment:
        """The values as a file for `send_email(attachments=[...])`. Its name must end with .csv or .jsonl.

        An email holds 25 MB, and a larger file is refused before anything is sent. Use `sdk.write_results` for that.

        A CSV has a column for every field. Text that a spreadsheet would take for a formula gets a leading apostrophe,
        and a value that `forget` erased shows as "(forgotten)".
        """
        from eachturn._model import exports

        with entered(acts=False):
            file_format, content = exports.format_of(filename), bytearray()
            for piece in exports.as_file(values_behind(self)[0].chunks, file_format):
                content += piece
                if len(content) > MAX_EMAIL_BYTES:
                    raise InvalidEmail(
                        f"The results are too large for the attachment {filename!r:.100}: an email holds 25 MB. Write "
                        "them to S3 with sdk.write_results, and send the file's address."
                    )
        return Attachment(filename, bytes(content), exports.CONTENT_TYPES[file_format])


# Finds a step's values, and gives the function that makes a stored one whole again.
FindValues = Callable[[], tuple[StepValues, Callable[[str], Any]]]
# Not a field of the result, so that a handler can still return the result, or compare it.
_FIND_VALUES = "_find_values"


def with_values(result: LoopResult, find: FindValues) -> LoopResult:
    object.__setattr__(result, _FIND_VALUES, find)
    return result


def values_behind(result: LoopResult) -> tuple[StepValues, Callable[[str], Any]]:
    with entered(acts=False):
        find: FindValues | None = getattr(result, _FIND_VALUES, None)
        if find is None:
            raise SetupError("There are no values to read. Give the loop collect=True, and use what the loop returns.")
        return find()


def _revived(values: StepValues, revive: Callable[[str], Any]) -> Iterator[Any]:
    chunks = values.chunks()
    while True:
        # A failed read ends the turn, so that the job cannot catch it and go on with some of the values.
        with entered(acts=False) as scope:
            if (lines := next(chunks, None)) is None:
                return
            if ERASED in lines:
                scope.turn.warn(f"Some values of step {values.step!r} were erased by forget, and are left out.")
        for line in lines:
            if line != ERASED:
                yield _value(line, revive)


def _value(line: str, revive: Callable[[str], Any]) -> Any:
    try:
        return value_in(line, revive)
    except ValueError as error:
        with entered(acts=False):
            raise SetupError(f"A collected value cannot be read: {error}. Deploy the class as it was.") from None
