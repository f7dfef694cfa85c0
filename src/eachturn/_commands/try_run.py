"""`try`, and the dry form of `retry_failed`."""

from __future__ import annotations

from datetime import datetime
from functools import partial
from typing import Any

from msgspec.structs import asdict, replace

from eachturn._commands import duplicate_events
from eachturn._commands.start import wanted_run
from eachturn._commands.take_turn import as_declared, run_handler
from eachturn._effects.dry import DryExecutor
from eachturn._effects.protocol import Executor
from eachturn._effects.registry import KINDS
from eachturn._engine.checkpoints import NoCheckpoints
from eachturn._engine.deadlines import Time
from eachturn._engine.turn import begin_turn
from eachturn._model.encoding.codec import from_json
from eachturn._model.entries import State
from eachturn._model.run import Run, Selection, Trigger
from eachturn._model.transitions import Failed, Held, More, Returned
from eachturn._queries import unsettled
from eachturn._store.overlap import Overlap
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent

_TRY_ANSWER = ("job", "window_start", "summary", "done", "failed", "counts", "failures", "steps", "warnings")


def try_once(
    runtime: Runtime,
    time: Time,
    *,
    live: bool,
    strict: bool,
    limit: int | None,
    window_start: datetime | None,
    rows: list[str],
    **what: Any,
) -> dict[str, Any]:
    if live and strict:
        raise BadEvent("A try is either live or strict, since `strict` is about what a dry one holds back. Drop one.")
    run = as_declared(runtime, wanted_run(runtime, Trigger.TRY, window_start or runtime.now(), **what), time)
    run = replace(run, only=Selection(tuple(rows)))
    executor = duplicate_events.LiveTryExecutor(runtime, time, run) if live else DryExecutor(KINDS, strict=strict)
    return take(runtime, time, run, executor, limit)


def take(runtime: Runtime, time: Time, run: Run, executor: Executor, limit: int | None) -> dict[str, Any]:
    """Takes one turn of a run that is not stored, and says what came of it."""
    live = not executor.is_dry
    turn = begin_turn(runtime, run, time, partial(NoCheckpoints, limit=limit, paced=live), executor)
    if parent := turn.checkpoints.parent:
        turn.journal.inherit(parent)
    with executor.watching(turn.control):
        outcome = run_handler(turn)
    turn.journal.close(superseded=True)
    if live and turn.progress.doubts:
        # A try has no record, so its doubts are listed under its job.
        Overlap(runtime).register(run)
        runtime.stores.log.save(replace(unsettled.pointer(runtime, run, State.SENDING), run=None))
    shown = replace(run, **asdict(turn.progress.snapshot())).attributes()
    answer = {name: shown[name] for name in _TRY_ANSWER} | {"run_uid": None, "dry_run": not live}
    answer |= {"status": "partial" if shown["failed"] else "completed", "result": None, "error": None}
    match outcome:
        case Returned(result):
            answer["result"] = result
        case More(delay, position):
            answer |= {"status": "more", "position": from_json(position), "delay": delay}
        case Held(reason=error) | Failed(error=error):
            answer |= {"status": "held" if isinstance(outcome, Held) else "failed", "error": error}
    return answer | executor.answer()
