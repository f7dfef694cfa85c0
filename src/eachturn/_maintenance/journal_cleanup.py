"""What is done with a journal when its run has come to rest."""

from __future__ import annotations

from msgspec.structs import asdict, replace

from eachturn._effects.protocol import Executor
from eachturn._engine.checkpoints import Checkpointer
from eachturn._engine.deadlines import Time
from eachturn._engine.journal import TurnJournal
from eachturn._engine.turn import begin_turn
from eachturn._model.run import JournalState, Run
from eachturn._store.runtime import Runtime
from eachturn.errors import LeaseLost


def tidy_journal(runtime: Runtime, run: Run) -> Run:
    """Counts the rows that a killed turn finished, and blanks the journal once nothing can carry the run on."""
    if run.is_going or run.journal is None:
        return run
    try:
        if run.journal is JournalState.KILLED:
            turn = begin_turn(runtime, run, Time(runtime.clock()), Checkpointer, Executor())
            turn.progress.recover()
            run = _if_still_at_rest(runtime, run, asdict(turn.checkpoints.progress_to_save()))
        if run.journal and not run.is_going and run.journal_needed_until <= runtime.now():
            TurnJournal(runtime, run, recording=True).blank()
            run = _if_still_at_rest(runtime, run, {"journal": None, "in_hand": ()})
    except LeaseLost:
        runtime.log.info("journal.taken_over", job=run.job, run=run.run)
    return run


def _if_still_at_rest(runtime: Runtime, run: Run, changes: dict[str, object]) -> Run:
    return runtime.stores.runs.change(run, lambda now: replace(now, **changes) if now.seq == run.seq else None) or run
