"""Recognising an event that its caller sent again because the answer was slow.

boto3 and the AWS CLI give up on an invocation after 60 seconds and repeat it, while the first goes on running. Nothing
in the repeat marks it as one, so it is known by its fields and its timing.
"""

from __future__ import annotations

from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from msgspec.structs import replace

from eachturn._effects.kind import EffectKind
from eachturn._effects.protocol import Executor, Writes
from eachturn._engine.deadlines import Time
from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import digest
from eachturn._model.entries import Entry, LiveTry, log_expiry
from eachturn._model.run import Run, run_key
from eachturn._store import starts
from eachturn._store.runtime import Runtime
from eachturn.errors import FailTurn, StoreUnavailable

# Less than the caller's 60 seconds, which include the function's cold start.
_SLOW = timedelta(seconds=45)
# A caller that gave up just before the answer backs off for up to 20 seconds, and may meet another cold start.
_LATE = timedelta(seconds=60)
# Lambda's longest timeout, with time to spare.
_LOOK_BACK = timedelta(minutes=35)
_TAKEN_AS_A_REPEAT = (
    "This run_now started nothing: it was taken for a repeat of the slow one that started this run. "
    "To start another run, give a key or a window_start."
)
_REPEATED_TRY = (
    "This live try sent and wrote nothing: it was taken for a repeat of a slow one with the same fields. "
    "To try again, wait until a minute after that one has ended."
)


def _is_repeat(began: datetime, answered: datetime, now: datetime) -> bool:
    return began + _SLOW <= min(now, answered) and now <= answered + _LATE


def repeated_run(runtime: Runtime, wanted: Run) -> Run | None:
    """The run that an earlier copy of this `run_now` started, with a warning for the answer."""
    for run in starts.newest_first(runtime, wanted.job, wanted.org, after=run_key(wanted.created_at - _LOOK_BACK)):
        if run.answered_at and run.inputs == wanted.inputs:
            answered = min(run.answered_at, run.ended_at or run.answered_at)
            if _is_repeat(run.created_at, answered, wanted.created_at):
                return replace(run, warnings=(*run.warnings, _TAKEN_AS_A_REPEAT))
    return None


def answered(runtime: Runtime, run: Run) -> Run:
    """Records that the caller has its answer. For a run that has ended, `ended_at` says as much."""
    if run.ended_at is None:
        with suppress(StoreUnavailable):
            return runtime.stores.runs.change(run, lambda stored: replace(stored, answered_at=runtime.now())) or run
    return run


class LiveTryExecutor(Executor):
    """Makes a live try's effects and writes, unless it repeats a slow one.

    A try has no run record, so before its first effect or write it leaves its times in the log.
    """

    def __init__(self, runtime: Runtime, time: Time, run: Run) -> None:
        self._runtime = runtime
        self._key = digest(run.job, *run.inputs)
        until = datetime.fromtimestamp(int(time.until), UTC)
        self._times = LiveTry(at=run.created_at, answered_at=until, expires=log_expiry(run.created_at))
        self._logged = False

    def perform(self, effect: EffectKind, entry: Entry) -> tuple[Entry, bool]:
        self._log_once(effect.scope)
        return super().perform(effect, entry)

    def commit(self, scope: RowScope, writes: Writes) -> bool:
        self._log_once(scope)
        return super().commit(scope, writes)

    def answer(self) -> dict[str, Any]:
        if self._logged:
            with suppress(StoreUnavailable):
                self._runtime.stores.log.save_live_try(self._key, replace(self._times, answered_at=self._runtime.now()))
        return super().answer()

    def _log_once(self, scope: RowScope) -> None:
        # What a with_idempotency block does is safe to repeat as it is.
        if self._logged or scope.journal.blocks:
            return
        log = self._runtime.stores.log
        try:
            if (last := log.live_try(self._key)) and _is_repeat(last.at, last.answered_at, self._times.at):
                raise scope.end_turn(FailTurn(_REPEATED_TRY, code="JOB_TRY_REPEATED"))
            log.save_live_try(self._key, self._times)
        except StoreUnavailable as error:
            raise scope.end_turn(error) from error
        self._logged = True
