"""`try`, and the dry form of `retry_failed`."""

from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Any

from msgspec.structs import asdict, replace

from eachturn import events
from eachturn._commands.start import is_repeat, wanted_run
from eachturn._commands.take_turn import as_declared, run_handler
from eachturn._effects.dry import DryExecutor
from eachturn._effects.protocol import Executor
from eachturn._effects.registry import KINDS
from eachturn._engine.checkpoints import NoCheckpoints
from eachturn._engine.deadlines import Time
from eachturn._engine.scope import RowScope
from eachturn._engine.turn import begin_turn
from eachturn._model.encoding.codec import digest, from_json
from eachturn._model.entries import LiveTry, State, log_expiry
from eachturn._model.run import INDEX_LAG, Run, Selection, Trigger
from eachturn._model.summaries import JobSummary
from eachturn._model.transitions import AtLimit, Failed, Held, More, Returned
from eachturn._queries import unsettled
from eachturn._store.overlap import Overlap
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent, FailTurn, StoreUnavailable, counted

_TRY_ANSWER = ("job", "window_start", "summary", "done", "failed", "counts", "failures", "steps", "warnings", "usage")
_REPEATED_TRY = (
    "This live try sent and wrote nothing: it was taken for a repeat of a slow one with the same fields. "
    "To try again, wait until a minute after that one has ended."
)


def try_once(runtime: Runtime, time: Time, event: events.Try) -> dict[str, Any]:
    if event.live and event.strict:
        raise BadEvent("A try is either live or strict, since `strict` is about what a dry one holds back. Drop one.")
    run = as_declared(runtime, wanted_run(runtime, Trigger.TRY, event.window_start or runtime.now(), event), time)
    if event.live and run.policy.approval:
        raise BadEvent(
            f"The job {run.job!r} has approval=True, and a live try would act without one. Make a dry try, or start a "
            "run with `rows` and approve that."
        )
    run = replace(run, only=Selection(tuple(event.rows)))
    executor = LiveTryExecutor(runtime, time, run) if event.live else DryExecutor(KINDS, strict=event.strict)
    return take(runtime, time, run, executor, event.limit)


def take(runtime: Runtime, time: Time, run: Run, executor: Executor, limit: int | None) -> dict[str, Any]:
    """Takes one turn of a run that is not stored, and says what came of it."""
    live = not executor.is_dry
    turn = begin_turn(runtime, run, time, partial(NoCheckpoints, limit=limit, paced=live), dry=not live)
    with executor.watching(turn.control):
        outcome = run_handler(turn, executor)
    turn.journal.close(superseded=False)
    turn.limiter.close(turn.run_so_far.own_usage)
    if live and turn.progress.doubts:
        # A try has no record, so its doubts are listed under its job.
        runtime.stores.log.save(replace(unsettled.pointer(runtime, run, State.SENDING), run=None))
    shown = replace(run, **asdict(turn.progress.snapshot())).attributes()
    answer = {name: shown[name] for name in _TRY_ANSWER} | {"run_uid": None, "dry_run": not live}
    answer |= {"status": "partial" if shown["failed"] else "completed", "result": None, "error": None}
    match outcome:
        case Returned(result):
            answer["result"] = result
        case More(delay, position):
            answer |= {"status": "more", "position": from_json(position), "delay": delay}
        case Held(reason=error) | Failed(error=error) | AtLimit(error=error):
            answer |= {"status": "held" if isinstance(outcome, Held) else "failed", "error": error}
    return answer | {"unseen": _unseen(answer, limit, is_dry=not live)} | executor.answer()


def _unseen(answer: dict[str, Any], limit: int | None, *, is_dry: bool) -> list[str]:
    """A sentence for each way in which a whole run may do more than this try has shown."""
    unseen, earlier = [], None
    for step in answer["steps"]:
        name, rows = step["name"], step["done"] + step["failed"]
        if limit and rows >= limit:
            unseen.append(f"Step {name} was followed for only its first {counted(rows, 'row')}.")
        if is_dry and earlier:
            unseen.append(
                f"Step {name} found {counted(rows, 'row')} as things are now. In a real run it comes after step "
                f"{earlier} has made its changes, and may then find more."
            )
        earlier = name if rows else earlier
    if answer["status"] not in ("completed", "partial"):
        unseen.append("The job did not get to its end, so any later step has not been seen.")
    return unseen


class LiveTryExecutor(Executor):
    """Makes a live try's effects and writes, unless its event is the caller's repeat of a slow one.

    A try has no run record, so it stores its times in the log before its first effect or write.
    """

    def __init__(self, runtime: Runtime, time: Time, run: Run) -> None:
        self._runtime = runtime
        self._key = digest(run.job, *run.inputs)
        until = datetime.fromtimestamp(int(time.until), UTC)
        self._times = LiveTry(at=run.created_at, answered_at=until, expires=log_expiry(run.created_at))
        self._logged = False
        # A try can leave guards and doubts without changing any run. So its job is not idle until the index lists them.
        self._run = run
        self._summary_to_store: JobSummary | None = JobSummary(at=until + 2 * INDEX_LAG)

    def answer(self) -> dict[str, Any]:
        if self._logged:
            with suppress(StoreUnavailable):
                self._runtime.stores.log.save_live_try(self._key, replace(self._times, answered_at=self._runtime.now()))
        return super().answer()

    def before_act(self, scope: RowScope) -> None:
        log = self._runtime.stores.log
        try:
            if summary := self._summary_to_store:
                # Only a job that has a lock is listed, and a try that is killed cannot add one afterwards.
                Overlap(self._runtime).register(self._run)
                self._runtime.stores.summaries.save_unless_outdated(self._run.job, summary)
                self._summary_to_store = None
            # A with_idempotency block is safe to repeat, so it needs no check.
            if self._logged or scope.history.blocks:
                return
            if (last := log.live_try(self._key)) and is_repeat(last.at, last.answered_at, self._times.at):
                raise scope.end_turn(FailTurn(_REPEATED_TRY, code="JOB_TRY_REPEATED"))
            log.save_live_try(self._key, self._times)
        except StoreUnavailable as error:
            raise scope.end_turn(error) from error
        self._logged = True
