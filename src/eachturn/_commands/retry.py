"""`retry_failed` and `dismiss`: the two things that an operator can do with a run's failed rows."""

from typing import Any

from msgspec.structs import replace

from eachturn import events
from eachturn._commands import try_run
from eachturn._effects.dry import DryExecutor
from eachturn._effects.registry import KINDS
from eachturn._engine.deadlines import Time
from eachturn._maintenance.follow_up import announce, follow_up
from eachturn._maintenance.old_values import erase_old_values
from eachturn._model import children
from eachturn._model.run import FINISHED, Run, Selection, Status
from eachturn._model.transitions import LOOK_AGAIN, with_happening
from eachturn._queries.lookup import find
from eachturn._queries.next_actions import refusal_for, require_allowed
from eachturn._queries.retryable_rows import Count, RetryableRows
from eachturn._store import failures
from eachturn._store.overlap import Overlap
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent


def retry_failed(runtime: Runtime, time: Time, event: events.RetryFailed) -> Run | dict[str, Any]:
    """Starts a child run over the firing's rows that are still failed."""
    rows = RetryableRows(runtime, event.job, event.run, event.org, "retry_failed", event.state)
    parent, only, now = rows.run, _selection(event), runtime.now()
    chosen, _, dismissed, _ = rows.count(only) if only or parent.dismissed else Count(parent.failed, 0, 0)
    child = children.retry_of(
        parent, len(rows.retries) + 1, now, resend_in_doubt=event.resend_in_doubt, changed=event.changed
    )
    child = replace(child, only=only, dismissed=dismissed)
    if event.dry:
        return try_run.take(runtime, time, child, DryExecutor(KINDS), None) | {"rows": chosen}
    what = f"started on {chosen:,} of {parent.failed:,} failed rows"
    given = {"force": event.force, "resend_in_doubt": event.resend_in_doubt, "changed": event.changed}

    def create(stored: Run | None) -> Run:
        if stored is not None:
            raise refusal_for(parent, "ALREADY_RETRIED", f"is being retried as run {stored.run}. Wait for that to end.")
        # Checked here, under the lock's conditional write, so that a cancelled retry cannot be resumed meanwhile.
        require_allowed(runtime, parent, "retry_failed", force=event.force, state=event.state)
        return with_happening(
            child, what, now, event="retry_started", options=given, rows=chosen, by=event.by, note=event.why
        )

    return follow_up(runtime, Overlap(runtime).take(child.job, child.run, create))


def _selection(event: events.RetryFailed | events.Dismiss) -> Selection:
    return Selection(tuple(event.rows), tuple(event.codes), tuple(event.causes))


def dismiss(runtime: Runtime, event: events.Dismiss) -> dict[str, Any]:
    """Closes failed rows that will not be fixed, so that they no longer ask for attention.

    An unfinished row keeps its guard: only `settle` releases that.
    """
    only = _selection(event)
    if event.notices:
        if only or event.missed_steps:
            raise BadEvent("The dismiss event has `notices` together with rows or missed steps. Send one at a time.")
        return _dismiss_notices(runtime, event).attributes() | {"rows": 0}
    if event.missed_steps:
        if only:
            raise BadEvent("The dismiss event has `missed_steps` together with a choice of rows. Send one at a time.")
        return _dismiss_missed_steps(runtime, event).attributes() | {"rows": 0}
    rows = RetryableRows(runtime, event.job, event.run, event.org, "dismiss", event.state)
    try:
        chosen = rows.count(only).chosen
    except BadEvent:
        # An earlier copy of this event may have dismissed the rows, and been cut short before it counted them.
        erase_old_values(runtime, rows.run)
        recount(runtime, rows.run)
        raise
    for holder in failures.holders(runtime, rows.run):
        for number in range(holder.failure_batches):
            failures.rewrite(
                runtime, holder, number, lambda row: replace(row, dismissed=True) if row.is_in(only) else row
            )
    erase_old_values(runtime, rows.run)
    what, now = f"dismissed {chosen:,} failed {'row' if chosen == 1 else 'rows'}", runtime.now()
    counted = recount(runtime, rows.run)
    noted = runtime.stores.runs.change(
        counted,
        lambda stored: with_happening(stored, what, now, event="dismissed", rows=chosen, by=event.by, note=event.why),
    )
    return (noted or counted).attributes() | {"rows": chosen}


def _dismiss_notices(runtime: Runtime, event: events.Dismiss) -> Run:
    """Gives up the notices that could not be sent to the owner, which the sweep would otherwise keep trying."""
    found = find(runtime, event.job, event.run, "dismiss", lambda run: bool(run.notice_error), org=event.org)
    if not found.notice_error:
        raise refusal_for(found, "WRONG_STATUS", "has no notice that failed.", "To dismiss rows, leave out `notices`.")
    now = runtime.now()

    def give_up(stored: Run) -> Run:
        if not stored.notice_error:
            return stored
        noted = with_happening(
            stored, "dismissed its unsent notices", now, event="dismissed_notices", by=event.by, note=event.why
        )
        return replace(noted, notices=(), notice_error=None)

    return runtime.stores.runs.change(found, give_up) or found


def _dismiss_missed_steps(runtime: Runtime, event: events.Dismiss) -> Run:
    """Accepts that steps have missed rows, after a retry or at a `limit`. It leaves the failed rows as they are."""
    store, now = runtime.stores.runs, runtime.now()
    found = find(runtime, event.job, event.run, "dismiss", lambda run: bool(run.missed_steps), org=event.org)
    retries = store.starting_with(found.job, children.retry_prefix(found))
    last = next((one for one in reversed(retries) if one.status is not Status.CANCELLED), found)
    if last.status not in FINISHED:
        raise refusal_for(last, "WRONG_STATUS", f"is {last.status}. Let it end, resuming it if need be; then dismiss.")
    if not last.missed_steps:
        raise refusal_for(last, "WRONG_STATUS", "has no missed steps.", "To dismiss rows, leave out `missed_steps`.")

    def accept(stored: Run) -> Run:
        if stored.missed_steps_dismissed:
            return stored
        noted = with_happening(
            stored, "dismissed its missed steps", now, event="dismissed_missed_steps", by=event.by, note=event.why
        )
        return replace(noted, missed_steps_dismissed=True)

    return _release_followers(runtime, store.change(last, accept) or last)


def _release_followers(runtime: Runtime, run: Run) -> Run:
    """Starts the jobs that follow this one, if nothing that held them up is left."""
    if not run.leaves_firing_whole or not runtime.settings.followers_of(run.job):
        return run
    retries = runtime.stores.runs.starting_with(run.job, children.retry_prefix(run))
    if any(one.run > run.run and one.status is not Status.CANCELLED for one in retries):
        # Only the firing's last run says whether it is whole.
        return run
    owed = runtime.stores.runs.change(run, lambda one: replace(one, announce_at=runtime.now() + LOOK_AGAIN))
    return announce(runtime, owed or run)


def recount(runtime: Runtime, run: Run) -> Run:
    """Sets the run's count of dismissed rows from the stored rows themselves, so that it is safe to repeat.

    If no failed row is left open, whatever closed the last one, this starts the jobs that follow.
    """
    if run.expires_at <= runtime.now():
        return run
    count = sum(row.dismissed for row in failures.every(runtime, run))
    store = runtime.stores.runs
    counted = store.change(run, lambda one: one if one.dismissed == count else replace(one, dismissed=count))
    return _release_followers(runtime, counted or run)
