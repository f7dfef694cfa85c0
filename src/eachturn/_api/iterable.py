"""`IterableJob`: one loop as a class, in the manner of Sidekiq's iterable jobs and Shopify's job-iteration."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

from msgspec.structs import replace

from eachturn._api.context import Context, prepared
from eachturn._api.functions import require_plain
from eachturn._api.sdk import Sdk
from eachturn._engine import narrowing
from eachturn._engine.loop import Loop, LoopResult, Options
from eachturn._engine.progress import OpenStep
from eachturn._engine.scope import CURRENT, entered
from eachturn._engine.sources import Items
from eachturn._engine.step import run_loop
from eachturn._engine.turn import Turn
from eachturn._model import limits
from eachturn._model.encoding.codec import from_json
from eachturn._model.run import HaltRequest
from eachturn.errors import SetupError, Signal, TurnEnd

_HOOKS = ("on_start", "on_resume", "on_stop", "on_cancel", "on_complete")


class IterableJob:
    """A job that is one loop. Define `build_enumerator` and `each_iteration`. Each turn makes a new instance.

    A job's module holds one such class, which `@job(...)` may decorate. `ctx` and `sdk` are as in a handler.

    The event's `data` becomes `arguments`, which are passed to `build_enumerator` and, after the item, to
    `each_iteration`. A list gives one argument for each element, and any other value is a single argument. A job with
    `params=` gets that object as its one argument.
    """

    STATE_TTL: ClassVar[int] = limits.STATE_TTL
    STATE_FLUSH_INTERVAL: ClassVar[int] = limits.STATE_FLUSH_INTERVAL
    CANCELLATION_PERIOD: ClassVar[int] = limits.CANCELLATION_PERIOD

    ctx: Context
    sdk: Sdk
    arguments: list[Any]
    current_object: Any = None
    _execution: _Execution

    # Set for `on_complete` if `loop_options` gives `collect`. Its `values()` are what `each_iteration` returned.
    loop_result: LoopResult

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if hasattr(cls, "perform"):
            raise SetupError(
                f"{cls.__name__} defines perform, which is never called. "
                "Put the source in build_enumerator and the work in each_iteration."
            )
        for period in ("STATE_TTL", "STATE_FLUSH_INTERVAL", "CANCELLATION_PERIOD"):
            if getattr(cls, period) != getattr(limits, period):
                raise SetupError(f"{cls.__name__} changes {period}, which is the same for every job. Remove it.")

    def build_enumerator(self, *arguments: Any, **cursor: Any) -> Iterable[tuple[Any, Any]]:
        """Yields `(item, new_cursor)` for everything after the keyword argument `cursor`, which is None at first."""
        raise NotImplementedError

    def each_iteration(self, *item_and_arguments: Any, **_: Any) -> object:
        """Handles one item. If it raises, the turn fails, and is taken again from this item.

        To skip such an item instead, catch the error, use `each_in`, or resume with `--skip-row`.
        """
        raise NotImplementedError

    def loop_options(self) -> dict[str, Any]:
        """Returns any of `limit`, `total`, `fresh`, `repeatable` and `collect`, which mean what they do for `each`."""
        return {}

    def on_start(self) -> None:
        """Called before the run's first item. It acts once, like code above a loop."""

    def on_resume(self) -> None:
        """Called in place of `on_start` in every later turn. Each call acts anew."""

    def on_stop(self) -> None:
        """Called when a turn is interrupted, held, paused, failed or cancelled. Each call acts anew."""

    def on_cancel(self) -> None:
        """Called before `on_stop`, when a turn notices that the run is cancelled."""

    def on_complete(self) -> Any:
        """Called after the last item. It acts once, and what it returns is the run's result."""

    def around_iteration(self) -> AbstractContextManager[Any]:
        """A context manager to enter around each item."""
        return nullcontext()

    @property
    def jid(self) -> str:
        """The run id."""
        return self._execution.turn.run.origin

    @property
    def iteration_key(self) -> str:
        """The name of the run's one step."""
        return f"it-{self.jid}"

    @property
    def cursor(self) -> Any:
        """The current item's cursor or, in an `on_` hook, that of the last finished item."""
        scope = CURRENT.get(None)
        cursor = scope.cursor if scope and scope.step else self._execution.cursor
        return None if not cursor or cursor.startswith(narrowing.BY_KEY) else from_json(cursor)

    @property
    def cancelled(self) -> bool:
        """Whether the run is cancelled. It reads the stored run at most once a second."""
        return self.ctx.job.interrupted and self._execution.turn.checkpoints.request is HaltRequest.CANCEL

    def cancel(self) -> int:
        """Cancels the run once the current item is finished, and returns the cancel's time in epoch seconds."""
        with entered() as scope, scope.shielded():
            return int(self._execution.turn.checkpoints.cancel().timestamp())


def check(kind: type[IterableJob]) -> None:
    for method in ("build_enumerator", "each_iteration"):
        if not _overrides(kind, method):
            raise SetupError(f"{kind.__name__} has no {method}. An IterableJob must define it.")
    for method in ("each_iteration", *_HOOKS):
        require_plain(getattr(kind, method), f"A method of {kind.__name__}")


def _overrides(kind: type[IterableJob], method: str) -> bool:
    return getattr(kind, method) is not getattr(IterableJob, method)


def execute(kind: type[IterableJob], turn: Turn, ctx: Context, data: Any) -> Any:
    job = kind()
    job._execution = execution = _Execution(job, turn)
    job.ctx, job.sdk = ctx, ctx.sdk
    job.arguments = data if isinstance(data, list) else [] if data is None else [data]
    return execution.run()


class _Execution:
    """One turn of an IterableJob: its hooks, around the loop that `each` also uses."""

    def __init__(self, job: IterableJob, turn: Turn) -> None:
        self._job = job
        self._step: OpenStep | None = None
        self._begun = self._is_first = False
        self.turn = turn

    @property
    def cursor(self) -> str | None:
        step = self._step or self.turn.progress.steps.get(self._job.iteration_key)
        return step.cursor if step else None

    def run(self) -> Any:
        job, turn = self._job, self.turn
        name = turn.progress.name_step(job.iteration_key, "")
        source = Items(name, self._enumerate, None)
        given = job.loop_options()
        if not isinstance(given, dict):
            raise SetupError(f"loop_options returned a {type(given).__name__}. Return a dict, such as {{'limit': 50}}.")
        if unknown := set(given) - {"limit", "fresh", "repeatable", "total", "collect"}:
            raise SetupError(
                f"loop_options gave {min(unknown)!r}. Give only limit, fresh, repeatable, total and collect."
            )
        Options(page_size=1, **given).check()
        options = turn.checkpoints.adapt(Options(page_size=None, skips_failures=False, **given))
        loop = Loop(name=name, named=True, source=source, fn=self._iteration(), options=options)
        self._is_first = name not in turn.progress.steps
        try:
            if self._is_first:
                # It is the code above the loop, so the handler's history sees to it that it acts once.
                self._call_hook(job.on_start)
            result = run_loop(turn, prepared(turn, loop))
            if options.collect:
                job.loop_result = result
            if self._step is None:
                # Only on_complete is left. If on_resume fails or cancels, on_complete is not called.
                with turn.each_turn():
                    self._call_hook(job.on_resume)
                if turn.checkpoints.request:
                    raise turn.handler_scope.end_turn(TurnEnd())
        except Signal as signal:
            self._stop(signal)
            raise
        job.current_object = None
        return job.on_complete()

    def _call_hook(self, hook: Callable[[], object]) -> None:
        self._begun = True
        try:
            hook()
            self.turn.control.raise_if_ended()
        except (Exception, Signal) as error:
            signal = self.turn.handler_scope.end_turn(error)
            raise signal from signal.__cause__

    def _enumerate(self, cursor: Any) -> Iterable[tuple[Any, Any]]:
        job, step = self._job, self.turn.progress.open
        assert step is not None
        self._step = step
        if not self._is_first:
            with self.turn.each_turn():
                self._call_hook(job.on_resume)
        step.record = replace(step.record, ex=step.record.ex + 1)
        return job.build_enumerator(*job.arguments, cursor=cursor)

    def _iteration(self) -> Callable[[Any], object]:
        job, each, arguments = self._job, self._job.each_iteration, tuple(self._job.arguments)

        def bare(item: Any) -> object:
            job.current_object = item
            return each(item, *arguments)

        def surrounded(item: Any) -> object:
            job.current_object = item
            around = job.around_iteration()
            if isinstance(around, Iterator) and not isinstance(around, AbstractContextManager):
                raise SetupError("around_iteration is a bare generator. Decorate it with @contextlib.contextmanager.")
            with around:
                return each(item, *arguments)

        return surrounded if _overrides(type(job), "around_iteration") else bare

    def _stop(self, signal: Signal) -> None:
        if self._begun:
            with self.turn.control.reopened(signal), self.turn.each_turn():
                try:
                    if self.turn.checkpoints.request is HaltRequest.CANCEL:
                        self._job.on_cancel()
                finally:
                    self._job.on_stop()
