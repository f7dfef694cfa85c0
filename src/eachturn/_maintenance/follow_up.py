"""What follows a change to a run. The sweep does all of it again if this is cut short."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from msgspec.structs import replace

from eachturn._maintenance import alerts, notices, run_end
from eachturn._maintenance.journal_cleanup import tidy_journal
from eachturn._model import children
from eachturn._model.run import ACTIVE, FINISHED, READY, Run, Status
from eachturn._queries import unsettled
from eachturn._store import nudges
from eachturn._store.aws_errors import AWS_ERRORS, aws_code
from eachturn._store.overlap import Overlap
from eachturn._store.runtime import Runtime


def follow_up(runtime: Runtime, run: Run) -> Run:
    if run.status not in READY:
        runtime.log.info(f"run.{run.status}", job=run.job, run=run.run, done=run.done, failed=run.failed)
    if run.status is Status.STOPPED and run.lane is None:
        runtime.measure(RunsStopped=1)
    # Each part is tried even if an earlier one fails: a queue that refuses nudges is what the owner must hear of.
    with _or_left_to_sweep(runtime, run):
        nudges.send(runtime, run)
        if run.status not in ACTIVE and run.status is not Status.SKIPPED and run.lane is None:
            Overlap(runtime).hand_over(run)
    with _or_left_to_sweep(runtime, run):
        if run.status is not Status.WAITING or run.behind:
            run = _notice_if_stuck(runtime, run)
        run = tidy_up(runtime, run)
    with _or_left_to_sweep(runtime, run):
        if run.status is Status.SKIPPED:
            alerts.skipped(runtime, run)
        if run.awaits_lanes:
            return tend_lanes(runtime, run)
        if run.lane is not None and run.status not in READY:
            _report_to_parent(runtime, run)
    return run


def tidy_up(runtime: Runtime, run: Run) -> Run:
    """Does what the run is owed whatever its status: its journal, the look for doubts, its notices and its end."""
    reviewed = alerts.review(runtime, unsettled.review(runtime, tidy_journal(runtime, run)))
    return run_end.announce(runtime, notices.send_owed(runtime, reviewed))


@contextmanager
def _or_left_to_sweep(runtime: Runtime, run: Run) -> Iterator[None]:
    try:
        yield
    except AWS_ERRORS as error:
        runtime.log.warning("run.left_to_sweep", job=run.job, run=run.run, code=aws_code(error))


def _notice_if_stuck(runtime: Runtime, run: Run, lanes: Sequence[Run] = ()) -> Run:
    store, now = runtime.stores.runs, runtime.now()
    holder = store.read(run.job, run.behind) if run.status is Status.WAITING and run.behind else None
    if holder and holder.status is Status.PAUSED and not run.stuck and not Overlap(runtime).is_first_to_wait(run):
        holder = None
    changed = store.change(
        run, lambda stored: alerts.noticed(stored, now, lanes=lanes, holder=holder) if stored.seq == run.seq else None
    )
    if changed and changed.stuck and not run.stuck and run.lane is None:
        runtime.log.error("run.stuck", job=run.job, run=run.run, status=run.status)
        # The alarm on this metric goes by SNS, and so arrives even if SES is what holds the run.
        runtime.measure(RunsStopped=1)
    return changed or run


def _report_to_parent(runtime: Runtime, lane: Run) -> None:
    """Only the last lane to finish reads the others, so that the cost of lanes grows with their number."""
    store = runtime.stores.runs
    parent = store.read(lane.job, str(lane.parent))
    if parent and parent.status is Status.WAITING and lane.status in FINISHED:
        parent = store.change(parent, lambda stored: children.parent_with_lane_ended(stored, lane))
        if parent and len(parent.steps[-1].lanes_ended) < parent.steps[-1].lanes:
            return
    if parent and parent.awaits_lanes:
        tend_lanes(runtime, parent)


def tend_lanes(runtime: Runtime, parent: Run) -> Run:
    """Makes the lanes that are missing, brings each into line with the parent, and sums them into it."""
    store, now = runtime.stores.runs, runtime.now()
    if parent.status is Status.WAITING and (parent.gated or parent.behind):
        # It has been resumed, and has no turn before its lanes do, so its gate is here.
        passed = None if parent.behind else Overlap(runtime).through_gate(parent)
        opened = passed and store.change(
            passed, lambda one: replace(one, gated=False) if one.seq == passed.seq else None
        )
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
                nudges.send(runtime, changed)
    lanes = list(found.values())
    summed = store.change(parent, lambda stored: children.parent_with_lane_totals(stored, lanes, now)) or parent
    if summed.status is not parent.status:
        return follow_up(runtime, summed)
    if parent.status is Status.WAITING:
        checked = _notice_if_stuck(runtime, summed, lanes)
        return notices.send_owed(runtime, checked) if checked.stuck else checked
    return store.change(summed, lambda stored: children.parent_unwatched(stored, parent, lanes, now)) or summed
