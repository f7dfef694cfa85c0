"""`pause`, `cancel` and `resume`."""

from contextlib import suppress

from eachturn import events
from eachturn._commands.code_version import code_version
from eachturn._commands.take_turn import as_declared
from eachturn._engine.deadlines import Time
from eachturn._maintenance.follow_up import follow_up
from eachturn._model import transitions
from eachturn._model.run import HaltRequest, Run
from eachturn._model.transitions import with_happening
from eachturn._queries.lookup import find, may_resume
from eachturn._queries.next_actions import refusal_for, require_allowed, require_no_approval
from eachturn._store.overlap import Overlap
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent


def pause_or_cancel(runtime: Runtime, event: events.Pause | events.Cancel) -> Run:
    request = HaltRequest.PAUSE if isinstance(event, events.Pause) else HaltRequest.CANCEL
    store, now, statuses = runtime.stores.runs, runtime.now(), transitions.HALTS_FROM[request]
    found = find(runtime, event.job, event.run, request, lambda run: run.status in statuses, org=event.org)

    def transition(stored: Run) -> Run | None:
        asked = transitions.requested(stored, request, now)
        if asked is None or asked is stored:
            return asked
        what = f"asked to {request}" if asked.request else asked.status
        return with_happening(asked, what, now, by=event.by, note=event.why)

    changed = store.change(found, transition)
    if changed is None:
        status = (store.read(found.job, found.run) or found).status
        raise refusal_for(found, "WRONG_STATUS", f"is {status}, so there is nothing to {request}. Name another run.")
    return follow_up(runtime, changed)


def resume(runtime: Runtime, time: Time, event: events.Resume) -> Run:
    found = find(runtime, event.job, event.run, "resume", lambda run: may_resume(runtime, run), org=event.org)
    options = {"resend_in_doubt": event.resend_in_doubt, "skip_row": event.skip_row}
    is_deployed_since = found.awaits_approval and _is_deployed_since(runtime, time, found)

    def transition(stored: Run | None) -> Run:
        run, now = stored or found, runtime.now()
        require_allowed(runtime, run, "resume", force=event.force, state=event.state)
        if not is_deployed_since:
            require_no_approval(runtime, run)
        if event.skip_row and run.stuck_row is None:
            why = "is not stuck on any row, so there is none to skip."
            raise refusal_for(run, "WRONG_STATUS", why, "Send resume without `skip_row`.")
        resumed = transitions.resumed(run, now, changed=event.changed, **options)
        given = {"force": event.force, **options, "changed": event.changed}
        return with_happening(resumed, "resumed", now, options=given, by=event.by, note=event.why)

    return follow_up(runtime, Overlap(runtime).take(found.job, found.run, transition))


def _is_deployed_since(runtime: Runtime, time: Time, run: Run) -> bool:
    """Whether the job's code or options have changed since the run's last turn, so that its limit may have room."""
    if run.code_version != code_version(runtime, run):
        return True
    with suppress(BadEvent):
        return as_declared(runtime, run, time).policy != run.policy
    return False
