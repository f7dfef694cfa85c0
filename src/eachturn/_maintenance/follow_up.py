"""What follows a change to a run: its next nudge, its lanes, its notices, and whatever its end starts.

If this is cut short, the sweep does it again.
"""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

from botocore.exceptions import BotoCoreError, ClientError
from msgspec.structs import asdict, replace

from eachturn._engine.checkpoints import Checkpointer
from eachturn._engine.deadlines import Time
from eachturn._engine.journal import TurnJournal
from eachturn._engine.outbox import Outbox
from eachturn._engine.turn import begin_turn
from eachturn._maintenance import alerts, notices
from eachturn._maintenance.old_values import erase_old_values
from eachturn._model import children
from eachturn._model.encoding.codec import iso
from eachturn._model.entries import log_expiry
from eachturn._model.run import ACTIVE, FINISHED, READY, Error, JournalState, Run, Status, Trigger
from eachturn._model.starts import deferred, new_run, set_apart
from eachturn._store import collected, legacy, starts
from eachturn._store.aws_errors import AWS_ERRORS, aws_code
from eachturn._store.overlap import Overlap
from eachturn._store.runtime import Runtime
from eachturn.errors import JournalDamaged, LeaseLost

_TRANSIENT = ("ThrottlingException", "InternalException", "InternalFailure")
_SEND_AGAIN = timedelta(minutes=5)
_SEND_WITHIN = timedelta(hours=1)


def follow_up(runtime: Runtime, run: Run) -> Run:
    if run.is_plan:
        with _or_left_to_sweep(runtime, run):
            starts.nudge(runtime, run)
            return tidy_up(runtime, run)
        return run
    if run.status not in READY:
        runtime.log.info(f"run.{run.status}", job=run.job, run=run.run, done=run.done, failed=run.failed)
    if run.status is Status.STOPPED and run.lane is None:
        runtime.measure(RunsStopped=1)
    # Each block runs even if an earlier one fails, so that the owner still gets a notice when the queue refuses nudges.
    with _or_left_to_sweep(runtime, run):
        starts.nudge(runtime, run)
        if run.status not in ACTIVE and run.status is not Status.SKIPPED and run.lane is None:
            Overlap(runtime).hand_over(run)
    with _or_left_to_sweep(runtime, run):
        if run.status is not Status.WAITING or run.behind:
            run = alerts.review_stuck(runtime, run)
        run = tidy_up(runtime, run)
    with _or_left_to_sweep(runtime, run):
        if run.status is Status.SKIPPED:
            alerts.firing_skipped(runtime, run)
        if run.awaits_lanes:
            return tend_lanes(runtime, run)
        if run.lane is not None and run.status not in READY:
            _report_to_parent(runtime, run)
    return run


def tidy_up(runtime: Runtime, run: Run) -> Run:
    """Whatever the run's status: cleans up its journal, raises alerts, sends notices and announces its end."""
    if run.is_plan:
        return clean_up_journal(runtime, run)
    reviewed = alerts.review(runtime, alerts.review_doubts(runtime, clean_up_journal(runtime, run)))
    return announce(runtime, notices.send_owed(runtime, reviewed))


@contextmanager
def _or_left_to_sweep(runtime: Runtime, run: Run) -> Iterator[None]:
    """Logs an AWS error and goes on, since the sweep will repeat the work."""
    try:
        yield
    except AWS_ERRORS as error:
        runtime.log.warning("run.left_to_sweep", job=run.job, run=run.run, code=aws_code(error))


def _report_to_parent(runtime: Runtime, lane: Run) -> None:
    """Records a lane's end in its parent. Only the last lane to finish reads the others, to keep the cost linear."""
    store = runtime.stores.runs
    parent = store.read(lane.job, str(lane.parent))
    if parent and parent.status is Status.WAITING and lane.status in FINISHED:
        parent = store.change(parent, lambda stored: children.parent_with_lane_ended(stored, lane))
        if parent and len(parent.steps[-1].lanes_ended) < parent.steps[-1].lanes:
            return
    if parent and parent.awaits_lanes:
        tend_lanes(runtime, parent)


def tend_lanes(runtime: Runtime, parent: Run) -> Run:
    """Creates any missing lanes, pauses, cancels or resumes each to match the parent, and adds up their totals."""
    store, now = runtime.stores.runs, runtime.now()
    if parent.status is Status.WAITING and (parent.gated or parent.behind):
        # A resumed parent takes no turn before its lanes do, so it must get its lock here.
        passed = None if parent.behind else Overlap(runtime).through_gate(parent)
        opened = passed and _change_unless_moved_on(runtime, passed, gated=False)
        if opened is None:
            return store.read(parent.job, parent.run) or parent
        parent = opened
    found = {lane.lane: lane for lane in store.awaited_lanes(parent)}
    for number in range(parent.steps[-1].lanes):
        with _or_left_to_sweep(runtime, parent):
            if number in found:
                changed = store.change(found[number], lambda lane: children.lane_synced_to_parent(lane, parent, now))
            else:
                starting = parent.status is Status.WAITING
                changed = store.create_if_absent(children.lane_of(parent, number, now)) if starting else None
            if changed:
                found[number] = changed
                starts.nudge(runtime, changed)
    lanes = list(found.values())
    summed = store.change(parent, lambda stored: children.parent_with_lane_totals(stored, lanes, now)) or parent
    if summed.status is not parent.status:
        return follow_up(runtime, summed)
    if parent.status is Status.WAITING:
        checked = alerts.review_stuck(runtime, summed, lanes)
        return notices.send_owed(runtime, checked) if checked.stuck else checked
    return store.change(summed, lambda stored: children.parent_unwatched(stored, parent, lanes, now)) or summed


def take_over_killed_turn(runtime: Runtime, run: Run) -> None:
    """Fences a turn whose lease has run out, and stores the entries and guards that it owed the log.

    This comes before the run's status changes, since a later run may then begin and must find the guards.
    """
    if run.format > 1:
        TurnJournal(runtime, replace(run, journal=JournalState.KILLED), is_stored=True).take_over(seq=run.seq + 1)


def clean_up_journal(runtime: Runtime, run: Run) -> Run:
    """Deletes the commits that a run no longer needs. For one at rest, first counts what a killed turn finished."""
    try:
        if run.journal is JournalState.KILLED and not run.is_going:
            turn = begin_turn(runtime, legacy.converted(run), Time(runtime.clock()), Checkpointer)
            turn.progress.recover()
            turn.journal.close(superseded=False)
            run = _change_unless_moved_on(runtime, run, **asdict(turn.checkpoints.progress_to_save())) or run
    except LeaseLost:
        runtime.log.info("journal.taken_over", job=run.job, run=run.run)
        return run
    except JournalDamaged as error:
        run = _mark_damaged(runtime, run, error)
    if run.carries_values and not run.is_going:
        run = collected.store_carried(runtime, run)
    journals = runtime.stores.journals
    is_kept = run.journal in (JournalState.OPEN, JournalState.DAMAGED)
    if is_kept and not run.is_going and run.journal_needed_until <= runtime.now():
        commits = legacy.converted(run).commits
        parts = set(commits.parts)
        # What a damaged journal no longer leads to is left to expire.
        with suppress(JournalDamaged):
            parts.update(*journals.read(run).parts.values())
        passed = replace(commits, base=commits.next, parts=tuple(sorted(parts)))
        run = _change_unless_moved_on(runtime, run, journal=None, in_hand=(), more_in_hand=0, commits=passed) or run
    # A turn that is about to begin does this in its own batches.
    is_due = run.status is Status.RUNNING or (
        run.status is Status.QUEUED and (run.due_at or runtime.now()) <= runtime.now()
    )
    if run.commits.has_waste and not is_due:
        outbox = Outbox(runtime, threading.RLock(), run.run)
        outbox.store_now(journals.waste(run, log_expiry(run.expires_at)))
        seen = run.commits
        run = (
            runtime.stores.runs.change(run, lambda one: journals.without_waste(one) if one.commits == seen else None)
            or run
        )
    return run


def _mark_damaged(runtime: Runtime, run: Run, error: JournalDamaged) -> Run:
    """Records that the journal cannot be taken over, unless another worker has just done that and deleted it."""

    def mark(stored: Run) -> Run | None:
        if (stored.seq, stored.commits) != (run.seq, run.commits):
            return None
        return replace(stored, journal=JournalState.DAMAGED, error=Error.of(error.code, str(error)))

    return runtime.stores.runs.change(run, mark) or run


def _change_unless_moved_on(runtime: Runtime, run: Run, **changes: object) -> Run | None:
    """Saves the changes, unless another writer has since changed the run's status."""
    return runtime.stores.runs.change(run, lambda stored: replace(stored, **changes) if stored.seq == run.seq else None)


def announce(runtime: Runtime, run: Run) -> Run:
    """Starts the run's followers and its backfill's next run, erases a retry's old values, and sends an event.

    The write that ends a run sets `announce_at`, so the sweep finishes this after a crash. Each run started here has a
    fixed key, and so starts once. The event can be sent twice.
    """
    if run.announce_at is None:
        return run
    if run.status in FINISHED and _is_for_all_rows(runtime, run):
        if run.leaves_firing_whole:
            _start_followers(runtime, run)
        elif run.parent is None and run.dismissed < run.failed and (waiting := runtime.settings.followers_of(run.job)):
            run = alerts.followers_waiting(runtime, run, waiting)
    if run.trigger is Trigger.RETRY_FAILED and run.status in FINISHED:
        erase_old_values(runtime, run)
        _supersede_earlier_runs(runtime, run)
    if run.trigger is Trigger.BACKFILL and run.status in FINISHED:
        starts.continue_backfill(runtime, run.job, run.org)
    now = runtime.now()
    is_done = _send_event(runtime, run) or now >= (run.ended_at or now) + _SEND_WITHIN
    again = None if is_done else now + _SEND_AGAIN
    return _change_unless_moved_on(runtime, run, announce_at=again) or run


def _supersede_earlier_runs(runtime: Runtime, retry: Run) -> None:
    """A retry that has ended lists all of its firing's rows that are still failed, so only it can need a person."""
    store = runtime.stores.runs
    for run in (store.read(retry.job, retry.first_run), *store.starting_with(retry.job, children.retry_prefix(retry))):
        if run and run.run < retry.run:
            store.supersede(run)


def _is_for_all_rows(runtime: Runtime, run: Run) -> bool:
    """False if the firing was started for only some rows. No job follows such a firing."""
    is_followed_retry = run.parent and runtime.settings.followers_of(run.job)
    first = runtime.stores.runs.read(run.job, run.first_run) if is_followed_retry else None
    return not (first or run).is_for_some_rows


def _start_followers(runtime: Runtime, run: Run) -> None:
    chain = (*run.chain, run.job)
    for job in runtime.settings.followers_of(run.job):
        if job in chain:
            runtime.log.error("follower.cycle", job=run.job, run=run.run, follower=job)
            continue
        # The key comes from the firing, so the follower starts once, whichever of the firing's retries completes.
        follower = new_run(Trigger.AFTER, run.window_start, runtime.now(), job=job, org=run.org)
        follower = replace(set_apart(follower, run.job, run.first_run), started_by=(run.job, run.run), chain=chain)
        starts.start_once(runtime, deferred(replace(follower, depth=run.next_depth)))


def _send_event(runtime: Runtime, run: Run) -> bool:
    """Sends the Run Ended event. Returns False after a transient error, when it should be tried again."""
    if not (bus := runtime.settings.event_bus):
        return True
    names = ("job", "run", "run_uid", "first_run", "org", "trigger", "status", "done", "failed")
    detail = {"stack": runtime.settings.stack} | {name: getattr(run, name) for name in names}
    detail |= {"window_start": iso(run.window_start), "error": run.error and run.error.code}
    if run.open_missed_steps:
        detail["missed_steps"] = run.open_missed_steps
    entry = {"EventBusName": bus, "Source": "eachturn", "DetailType": "Run Ended", "Detail": json.dumps(detail)}
    try:
        code = runtime.client("events").put_events(Entries=[entry])["Entries"][0].get("ErrorCode")
        is_transient = code in _TRANSIENT
    except ClientError as error:
        code = aws_code(error)
        is_transient = code in _TRANSIENT or error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500
    except BotoCoreError as error:
        code, is_transient = aws_code(error), True
    if code:
        runtime.log.warning("event.refused", job=run.job, run=run.run, code=code)
    return not is_transient
