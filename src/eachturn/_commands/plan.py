"""`plan`: starting a whole dry run. `_engine/planning.py` says how it keeps its totals."""

from msgspec.structs import replace

from eachturn import events
from eachturn._api import loader
from eachturn._commands.start import wanted_run
from eachturn._commands.take_turn import as_declared
from eachturn._engine.checkpoints import NoCheckpoints
from eachturn._engine.deadlines import Time
from eachturn._engine.turn import begin_turn
from eachturn._model.run import Run, Selection, Trigger
from eachturn._model.starts import stored_data
from eachturn._model.transitions import with_happening
from eachturn._store import starts
from eachturn._store.runtime import Runtime

_SEVERAL_SCHEDULES = "The job's schedules have different parameters, and none were given, so the plan has none of them."


def plan(runtime: Runtime, time: Time, event: events.StartPlan) -> Run:
    wanted = wanted_run(runtime, Trigger.PLAN, event.window_start or runtime.now(), event)
    if event.data is None:
        scheduled = _scheduled_data(runtime, wanted, time)
        if len(scheduled) == 1:
            wanted = replace(wanted, data=scheduled.pop())
        elif scheduled:
            wanted = replace(wanted, warnings=(_SEVERAL_SCHEDULES,))
    wanted = replace(as_declared(runtime, wanted, time), only=Selection(tuple(event.rows)))
    return starts.start_plan(runtime, with_happening(wanted, "started", runtime.now(), by=event.by))


def _scheduled_data(runtime: Runtime, run: Run, time: Time) -> set[str | None]:
    """The different parameters of the job's declared schedules. If it cannot be imported, its first turn says why."""
    found: set[str | None] = set()
    with begin_turn(runtime, run, time, NoCheckpoints).running_job_code():
        schedules = loader.load(runtime, run.handler).declaration.schedules
        found.update(stored_data(schedule.data) for schedule in schedules)
    return found
