"""`ctx`: what a handler is given."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from functools import cached_property, partial
from typing import Any, TypeVar

from aws_lambda_powertools import Logger
from msgspec.structs import replace

from eachturn._api.functions import captured_by, name_of, require_plain
from eachturn._api.sdk import Sdk
from eachturn._effects.starts import StartedRun
from eachturn._effects.stripe.objects import stripe_maker
from eachturn._engine import narrowing
from eachturn._engine.loop import Loop, LoopResult, Options
from eachturn._engine.members import Batch
from eachturn._engine.planning import planner_of
from eachturn._engine.scope import CURRENT, RowScope, entered
from eachturn._engine.sources import Items
from eachturn._engine.step import run_loop
from eachturn._engine.turn import Turn
from eachturn._model.app import Row, check_range
from eachturn._model.children import firing_of, retry_prefix
from eachturn._model.encoding.codec import from_json, jsonable, plain, to_whole_json, without_exact_copy
from eachturn._model.encoding.values import unpack
from eachturn._model.limits import MAX_DELAY, MAX_PAGE_SIZE, PAGE_SIZE, POSITION_BYTES
from eachturn._model.run import FINISHED, SUMS, Run, Trigger, run_key
from eachturn._model.starts import overlap_key_of
from eachturn._model.transitions import More
from eachturn._store import starts
from eachturn._tables.committing import in_transaction
from eachturn._tables.filters import Filters
from eachturn._tables.paging import TableRows
from eachturn._tables.plan import plan
from eachturn._tables.target import target
from eachturn.errors import InvalidCursor, InvalidValue, SetupError, StoreUnavailable

T = TypeVar("T")


def _rounded(given: object, number: Decimal) -> Decimal:
    """A float keeps 9 decimal places and a Decimal 18, so that any total fits DynamoDB's 38 digits."""
    step = Decimal("1e-18" if isinstance(given, Decimal) else "1e-9")
    return number.quantize(step, context=SUMS).normalize(SUMS)


@dataclass(frozen=True)
class PreviousRun:
    """When an earlier run of the job was due, and what its handler returned."""

    window_start: datetime
    result: Any


@dataclass(frozen=True)
class LeadingRun:
    """The run whose end started this one. `done`, `failed` and `counts` cover its retries too.

    If it was retried, `run` and `result` are those of its last retry, so `result` may cover only the retried rows.
    """

    job: str
    run: str
    data: Any
    result: Any
    done: int
    failed: int
    counts: dict[str, Any]


Start = Callable[[RowScope, Run, str, Any, str | None], "StartedRun"]


def prepared(turn: Turn, loop: Loop) -> Loop:
    """Returns a loop as this run takes it: narrowed to the run's rows, and able to restore a stored Stripe object."""
    loop = replace(loop, revive=partial(unpack, make_stripe=stripe_maker(turn.handler_scope)))
    return narrowing.narrowed(turn, loop)


class Job:
    """The present run, and its loops."""

    def __init__(self, turn: Turn, start: Start) -> None:
        self._turn, self._start = turn, start
        # The code and the captured values of each source that a loop with no name has had in this turn.
        self._unnamed: set[tuple[object, str]] = set()

    @property
    def name(self) -> str:
        """The job's name."""
        return self._turn.run.job

    @property
    def run_uid(self) -> str | None:
        """The run id, or None in a try. A lane or a retry sees that of the original run."""
        return self._turn.scope.info.run and self._turn.scope.info.origin

    @property
    def window_start(self) -> datetime:
        """When the run was due, in UTC. It is the same in every turn and every retry.

        It is in UTC even if the schedule has a `tz`: midnight on 1 March in Paris is 23:00 on 28 February. For the
        local day or month, first call `.astimezone(ZoneInfo("Europe/Paris"))`.
        """
        return self._turn.run.window_start

    @property
    def org(self) -> str | None:
        """The organisation that the run is for, or None if it is for all."""
        return self._turn.run.org

    @property
    def attempt(self) -> int:
        """How many times in a row this turn has failed."""
        return self._turn.run.attempt

    @property
    def dry_run(self) -> bool:
        """Whether this is a dry try or a plan, in which nothing is sent, charged or written."""
        if planner := planner_of(self._turn.scope):
            planner.cannot_foresee("The job asks whether it is only being tried, so a run may do more than its plan.")
        return self._turn.is_dry

    @property
    def position(self) -> Any:
        """What the last successful turn gave to `next`. It is None at first."""
        return from_json(self._turn.run.position)

    @property
    def time_left(self) -> float:
        """Seconds until the turn's timeout."""
        return max(0, self._turn.control.deadline - self._turn.runtime.clock())

    @property
    def interrupted(self) -> bool:
        """Whether time is nearly up, or a pause or cancel has been noticed. If so, return `next` or raise
        `Interrupted`.
        """
        turn = self._turn
        return turn.checkpoints.is_asked_to_halt() or turn.runtime.clock() >= turn.control.last_row_start_at

    @cached_property
    def previous(self) -> PreviousRun | None:
        """The job's last `completed` or `partial` run before this one, for the same organisation and overlap key."""
        run = self._turn.run
        with self._reading_runs():
            for earlier in starts.newest_first(self._turn.runtime, run.job, run.org, before=run_key(run.window_start)):
                is_for_all_rows = earlier.origin == earlier.run_uid and not earlier.only
                if earlier.status in FINISHED and is_for_all_rows and overlap_key_of(earlier) == overlap_key_of(run):
                    return PreviousRun(earlier.window_start, jsonable(earlier.result, exact=True))
        return None

    @cached_property
    def after(self) -> LeadingRun | None:
        """The run whose end started this one, under `@job(after=...)`. None if it was started in another way."""
        run, store = self._turn.run, self._turn.runtime.stores.runs

        def first_of(one: Run) -> Run:
            return (store.read(one.job, one.first_run) if one.parent else None) or one

        with self._reading_runs():
            is_follower = run.started_by and first_of(run).trigger is Trigger.AFTER
            if not (leader := store.read(*run.started_by) if run.started_by and is_follower else None):
                return None
            first = first_of(leader)
            whole = firing_of(first, store.starting_with(first.job, retry_prefix(first)) if first.failed else [])
        data, result = without_exact_copy(from_json(leader.data)), jsonable(leader.result, exact=True)
        return LeadingRun(leader.job, leader.run, data, result, whole.done, whole.failed, whole.counts)

    def start(self, job: str, params: Any = None, *, org: str | None = None) -> StartedRun:
        """Starts another job exactly once, for this run's `window_start` and organisation, and does not wait for it."""
        with entered(self._turn.control) as scope:
            return self._start(scope, self._turn.run, job, params, org)

    @contextmanager
    def _reading_runs(self) -> Iterator[None]:
        """Ends the turn if the runs table cannot be read, since that is not the fault of the row that asked."""
        try:
            yield
        except StoreUnavailable as error:
            raise CURRENT.get(self._turn.handler_scope).end_turn(error) from error

    def each(
        self,
        table: str,
        filters: Filters | None,
        fn: Callable[[Row], object] | Callable[[Batch[Row]], object],
        *,
        page_size: int | None = PAGE_SIZE,
        columns: Sequence[str] | None = None,
        index: str | None = None,
        name: str | None = None,
        max_failures: float | None = None,
        concurrency: int = 1,
        rate: float | None = None,
        lanes: int = 1,
        limit: int | None = None,
        fresh: bool = False,
        repeatable: bool = False,
        descending: bool = False,
        total: int | None = None,
        collect: bool = False,
        batch_size: int | None = None,
    ) -> LoopResult:
        """Calls `fn` on each row that matches `filters`, a page in each turn, and returns once no rows are left.

        A row is a dict. From DynamoDB, whole numbers come as `int` and others as `Decimal`. If `fn` raises, its row
        fails.

        - `page_size` is the rows in a turn, at most 1,000. With None, a turn goes on until its time is nearly up. That
          is faster for rows that do little, and uses fewer of the turns that `max_turns` and `TurnsPerDay` allow.
        - `columns` are those to read. A row always has its primary key and its `org_column`.
        - `index` is an index to read, whatever the filters.
        - `name` is the step's name. By default it is `table.function`, with a number added if several loops would share
          it.
        - `max_failures` stops the run and tells the owner when more rows than this have failed. It is a count, or a
          fraction of the rows handled so far (or of 50, until that many have been). With a fraction, the run also stops
          once its latest rows have 50 more failures than their share. Resuming starts the count again.
        - `concurrency` is the number of threads that share each page, up to 64.
        - `lanes` is the number of child runs that share the table, up to 64.
        - `rate` is the most rows a second for the whole run, from 0.001 to 100,000. If the next row is more than 5
          seconds away, the run waits in the queue. Each row then takes a turn, so check `max_turns`. A dry try ignores
          it.
        - `limit` ends the step once that many rows are done or failed. If rows are left, jobs that follow this one
          wait.
        - `fresh` reads each row again just before `fn`, and passes it over if it is gone or no longer matches.
        - `repeatable` says that calling `fn` twice does no harm. Its table writes then skip the journal.
        - `descending` reads from the last row to the first. A DynamoDB scan has no order, and is refused.
        - `total` is how many rows to expect, for the run's progress.
        - `collect` keeps what `fn` returns for each done row, for `result.values()` and `eachturn results`. None is not
          kept, nor are secret fields such as `client_secret`. A value may take 100,000 bytes as JSON. One that cannot
          be kept fails its row with VALUE_NOT_KEPT. Values expire 97 days after the run began, and `forget` erases a
          person's.
        - `batch_size`, from 1 to 1,000, gives `fn` a `Batch` of up to that many rows. Totals and limits go by row, but
          `rate`, `money_per_row` and `row_timeout` go by batch. With `collect` too, `fn` returns a list with a value
          for each row, in the order in which it got them. So it must not reorder the batch.
        """
        turn = self._turn
        options = Options(
            page_size=page_size,
            max_failures=max_failures,
            concurrency=concurrency,
            rate=rate,
            lanes=lanes,
            limit=limit,
            fresh=fresh,
            repeatable=repeatable,
            total=total,
            collect=collect,
            batch_size=batch_size,
        )
        with entered(self._turn.control) as scope:
            step = self._name_step(scope, name, table, fn, options)
            # A step keeps the lanes that it began with, since segments of two sizes would overlap.
            options = turn.checkpoints.adapt(options)
            lanes = (turn.progress.steps.get(step) or options).lanes
            try:
                chosen = plan(
                    target(table), filters, columns=columns, index=index, scan=lanes > 1, descending=descending
                )
            except InvalidValue as error:
                raise SetupError(f"The filters of step {step!r} cannot be used. {error}") from error
        rows = TableRows(
            chosen,
            batch=max(page_size, batch_size or 0) + 1 if page_size else MAX_PAGE_SIZE,
            lane=turn.run.lane,
            lanes=lanes,
            descending=descending,
        )
        options, captured = replace(options, lanes=lanes), None if name else rows.filters
        return self._run(Loop(name=step, named=bool(name), source=rows, fn=fn, options=options, captured=captured))

    def each_in(
        self,
        source: Callable[[Any], Iterable[tuple[T, Any]]],
        fn: Callable[[T], object] | Callable[[Batch[T]], object],
        *,
        key: Callable[[T], Any] | None = None,
        page_size: int | None = PAGE_SIZE,
        name: str | None = None,
        max_failures: float | None = None,
        concurrency: int = 1,
        rate: float | None = None,
        lanes: int = 1,
        limit: int | None = None,
        fresh: bool = False,
        repeatable: bool = False,
        total: int | None = None,
        collect: bool = False,
        batch_size: int | None = None,
        find_by: Sequence[str] = (),
    ) -> LoopResult:
        """Like `each`, over any source: `source(cursor)` yields `(item, new_cursor)` for everything after `cursor`.

        The source is called in every turn, and may only read. An act inside it fails the turn. It gets a new
        `sdk.now()` each time, so take a fixed time above the loop.

        An item is known by its cursor. If it could come back under another cursor, give `key`, a function that returns
        its id. An item whose id is None, or is that of another item in the same turn, fails with JOB_ITEM_KEY. An equal
        item that comes twice in a turn runs once, with a warning. An id that comes again in a later turn is taken for
        the same item: its emails and calls are not repeated, and the run warns.

        The other options are those of `each`. `lanes` must be 1, and `fresh` needs `table_rows` as the source.
        `find_by` names up to 5 fields of an item by which `find` leads to it, as in `Table`.
        """
        options = Options(
            page_size=page_size,
            max_failures=max_failures,
            concurrency=concurrency,
            rate=rate,
            lanes=lanes,
            limit=limit,
            fresh=fresh,
            repeatable=repeatable,
            total=total,
            find_by=find_by,
            collect=collect,
            batch_size=batch_size,
        )
        with entered(self._turn.control) as scope:
            step = self._name_step(scope, name, "each_in", fn, options)
            if not callable(source):
                raise SetupError(
                    f"each_in was given a {type(source).__name__}, which it cannot resume. Give a function of the "
                    "cursor, such as `lambda cursor: sequence(items, cursor=cursor)`."
                )
            if lanes > 1:
                raise SetupError(
                    f"each_in was given lanes={lanes}, and only a table can be split. Use concurrency= for threads, "
                    "or give each part of the source a job of its own."
                )
        options = self._turn.checkpoints.adapt(options)
        items, captured = Items(step, source, key), None if name else self._captured_by(step, source)
        return self._run(Loop(name=step, named=bool(name), source=items, fn=fn, options=options, captured=captured))

    def _captured_by(self, step: str, source: Callable[..., Any]) -> str:
        """Warns if a loop from an earlier turn can be told from its twin by nothing but their order."""
        captured = captured_by(source)
        twin = getattr(getattr(source, "func", source), "__code__", None), captured
        if "#" in step and twin in self._unnamed and step in self._turn.progress.steps:
            self._turn.scope.warn(
                "Loops with no name are told apart only by their order. If the list that they come from changed "
                "between turns, items were skipped. Give each loop a name of its own, such as name=f'pay-{vendor}'."
            )
        self._unnamed.add(twin)
        return captured

    def _run(self, loop: Loop) -> LoopResult:
        with entered():
            loop = prepared(self._turn, loop)
        return run_loop(self._turn, loop)

    def every_turn(self, fn: Callable[[], T]) -> T:
        """Calls `fn` and returns its result. Its acts and counts happen in every turn, and its reads are live.

        Other code outside the loops acts only once. Use this for a heartbeat, or to fetch a token. "Every turn"
        includes those of lanes and retries, and a turn that is taken again. What it counts in a lane is not added to
        the run's totals.

        Call it from the handler, and not in a row, a source, a transaction or `sdk.once`. `fn` may not start a loop.
        """
        with entered(self._turn.control) as scope:
            require_plain(fn, "The function given to every_turn")
            if scope.step or scope.aside == "source" or scope.call_in_flight or in_transaction(scope):
                raise SetupError(
                    "ctx.job.every_turn was called in a loop, a transaction or sdk.once. Call it from the handler."
                )
        with self._turn.each_turn():
            return fn()

    def _name_step(self, scope: RowScope, name: str | None, over: str, fn: object, options: Options) -> str:
        if self._turn.progress.open or in_transaction(scope) or scope.aside:
            raise SetupError(
                "A loop was started inside another loop, a transaction or every_turn, where it could not be resumed. "
                "Use sdk.read_list there, or make it a step of its own."
            )
        options.check()
        require_plain(fn, "The row's function")
        return self._turn.progress.name_step(name, f"{over}.{name_of(fn)}")

    def count(self, name: str, n: int | float | Decimal = 1) -> None:
        """Adds `n` to a named total of the step and the run. What a row counted is dropped if the row fails.

        Sums are exact: a `Decimal` keeps 18 decimal places, and a `float` 9. A run keeps 50 names. It sums any more as
        "(other names)", and warns.
        """
        # Allowed after another thread has ended the turn, so that this row can still finish.
        with entered(self._turn.control, acts=False) as scope:
            kept_as = self._turn.progress.admit_count(name)
            number = plain(n)
            if not isinstance(number, int | Decimal) or not Decimal(number).is_finite() or not -1e18 < number < 1e18:
                raise InvalidValue(f"The count {name!r} was given {n!r:.80}. Give a number below 10**18.")
            rounded = int(number) if number == int(number) else _rounded(n, Decimal(number))
            if isinstance(n, Decimal) and rounded != n:
                scope.turn.warn(f"The count {name!r} was rounded to 18 decimal places.")
            scope.count({kept_as: rounded})

    def next(self, position: Any, *, delay: float = 0) -> Any:
        """Return this from the handler to have it called again after `delay` seconds, with `ctx.job.position` set.

        `position` is any value that can be stored. A failed turn is taken again at the last position that was saved.

        A finished step never runs again, so to run a loop at every position, give it a different `name=` each time.
        Acts outside the loops are made anew at each position, and the run warns if an email or call is the same as at
        the last one. A row that made a call and failed makes that call again in a later position's loop. To prevent
        that, give the call a `key=`, or use `with_idempotency`.
        """
        with entered(self._turn.control) as scope:
            if scope.step:
                raise SetupError("ctx.job.next was called in a row's function. Return it from the handler instead.")
            check_range("delay", delay, 0, MAX_DELAY, whole=False)
            try:
                text = to_whole_json(position, POSITION_BYTES)
            except ValueError as error:
                raise InvalidCursor(
                    f"The position cannot be stored: {error}. Give something small, such as an id or a date."
                ) from None
            turn = self._turn
            if text == turn.run.position and not delay:
                turn.scope.warn("The handler gave the position it already had, with no delay. max_turns will stop it.")
            turn.progress.gave_position = True
            return More(delay, text)


class Context:
    """What a handler is given: `ctx.job` for the run and its loops, `ctx.sdk` for its acts, and `ctx.log`.

    `ctx.log` is a Powertools logger that adds the job, run, turn, step and row to each entry.
    """

    def __init__(self, turn: Turn, start: Start) -> None:
        self.job = Job(turn, start)
        self.sdk = Sdk(turn.control)
        self.log: Logger = turn.runtime.log
