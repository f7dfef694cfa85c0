"""Pure functions for the two kinds of child run, a retry and a lane, and for adding up their totals."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import msgspec
import uuid6
from msgspec.structs import replace

from eachturn._model import measures, transitions
from eachturn._model.limits import MAX_COUNTS, MAX_WARNINGS, OTHER_COUNTS
from eachturn._model.run import (
    FINISHED,
    Changed,
    Error,
    HaltRequest,
    Run,
    Status,
    Step,
    Trigger,
    added,
    first_failures,
)
from eachturn._model.usage import Usage

_MAX_SUMMED_COUNTS = 4 * MAX_COUNTS
_COUNTS_MERGED = (
    f"The lanes counted under more than {_MAX_SUMMED_COUNTS} names, so the rest are summed as {OTHER_COUNTS!r}. "
    "Each lane's own record has them by name. Use fewer names."
)


def retry_prefix(run: Run) -> str:
    return f"{run.first_run}#retry-"


def lane_prefix(parent: Run, *, every_step: bool = False) -> str:
    return f"{parent.run}#lane-" + ("" if every_step else f"{len(parent.steps):03}-")


def retry_of(parent: Run, number: int, now: datetime, *, resend_in_doubt: bool, changed: Changed | None = None) -> Run:
    key = f"{retry_prefix(parent)}{number:03}"
    start: dict[str, Any] = {}
    if found := position_to_retry(parent, after=-1):
        start = {"nexts": found[0], "aligned_at": found[0], "position": found[1]}
    return _child(
        parent,
        key,
        Trigger.RETRY_FAILED,
        now,
        resend_before=now if resend_in_doubt else None,
        changed=changed,
        changed_by_retry=changed,
        missed_steps=parent.open_missed_steps,
        **start,
    )


def position_to_retry(parent: Run, *, after: int) -> tuple[int, str | None] | None:
    """The next position at which a retry calls the handler, with its count of `next` calls.

    That is each position with failed rows, and then the last one. None if none is left, or if the run did not keep it.
    """
    if parent.replays_only or after >= parent.nexts:
        return None
    failed = [step for step in parent.steps if step.failed and after < step.nexts < parent.nexts]
    if not all(step.recorded for step in failed):
        return None
    return (failed[0].nexts, failed[0].at) if failed else (parent.nexts, parent.position)


def lane_of(parent: Run, lane: int, now: datetime) -> Run:
    *before, step = parent.steps
    # Copy each earlier step's failures to the lane, because the handler may branch on them and must behave in the lane
    # as it does in the parent.
    earlier = [replace(one, failures=tuple(row for row in parent.failures if row.step == one.name)) for one in before]
    fresh = replace(step, done=0, failed=0, pages=0, counts={}, failures=(), rt=0, done_at_resume=0, failed_at_resume=0)
    fresh = replace(fresh, lanes_ended=(), measure=None, unfinished_streak=0, lanes_usage=None)
    return _child(
        parent,
        f"{lane_prefix(parent)}{lane:02}",
        Trigger.LANE,
        now,
        lane=lane,
        steps=(*earlier, fresh),
        position=parent.position,
        nexts=parent.nexts,
        resumes=parent.resumes,
        resend_before=parent.resend_before,
        changed=parent.changed,
        changed_by_retry=parent.changed_by_retry,
    )


def approvals(run: Run) -> dict[str, Any]:
    """The fields in which a run holds what people have approved for its firing."""
    return {"raised": run.raised, "planned": run.planned, "canary_passed": run.canary_passed, "approval": run.approval}


def _child(parent: Run, key: str, trigger: Trigger, now: datetime, **particular: Any) -> Run:
    child = Run(
        job=parent.job,
        run=key,
        run_uid=str(uuid6.uuid7()),
        origin=parent.origin,
        converted=parent.converted or parent.format == 1,
        parent=parent.run,
        window_start=parent.window_start,
        trigger=trigger,
        handler=parent.handler,
        data=parent.data,
        defaults=parent.defaults,
        org=parent.org,
        policy=parent.policy,
        lock_name=parent.lock_name,
        started_by=parent.started_by,
        chain=parent.chain,
        depth=parent.depth,
        began_at=parent.began_at,
        announces=parent.announces,
        created_at=now,
        updated_at=now,
        checkpoint_at=now,
        # A child expires with its parent, because it relies on the original run's log entries, which expire too.
        expires_at=parent.expires_at,
        usual=parent.usual,
        has_read_usual=parent.has_read_usual,
        **approvals(parent),
        **particular,
    )
    return transitions.ready(child, Status.QUEUED, now)


def lane_synced_to_parent(lane: Run, parent: Run, now: datetime) -> Run | None:
    """Pauses, cancels or resumes a lane to match its parent.

    Returns None if the lane has finished or already matches, or if `parent` was read before the lane's latest resume.
    """
    if lane.status in FINISHED or lane.resumes > parent.resumes:
        return None
    synced: Run | None
    if parent.status is Status.WAITING:
        synced = _going(lane, parent, now)
    else:
        synced = transitions.requested(
            lane, HaltRequest.CANCEL if parent.status is Status.CANCELLED else HaltRequest.PAUSE, now
        )
        if synced and lane.status is Status.RUNNING:
            synced = replace(synced, resumes=parent.resumes)
    return None if synced == lane else synced


def _going(lane: Run, parent: Run, now: datetime) -> Run:
    behind = lane.resumes < parent.resumes
    if lane.status is Status.RUNNING:
        # Withdraw the lane's pause or cancel request only if the parent has since been resumed. If it has not,
        # `parent` was read before that request was made, and the request stands.
        lane = replace(lane, request=None, cancelled_at=None, changed=parent.changed) if behind else lane
    elif behind or (lane.status in (Status.PAUSED, Status.CANCELLED) and lane.breach is None):
        # A lane that is paused at a limit stays so, and is about to pause its parent.
        lane = transitions.resumed(lane, now, changed=parent.changed)
    return replace(lane, resumes=parent.resumes, resend_before=parent.resend_before, skip_row=parent.skip_row)


def parent_with_lane_ended(parent: Run, lane: Run) -> Run | None:
    """Notes a lane's end in its parent. Returns None if the parent no longer awaits that lane's step."""
    if not (parent.awaits_lanes and lane.lane is not None and lane.run.startswith(lane_prefix(parent))):
        return None
    *earlier, step = parent.steps
    return replace(parent, steps=(*earlier, replace(step, lanes_ended=tuple(sorted({*step.lanes_ended, lane.lane})))))


def parent_unwatched(parent: Run, seen: Run, lanes: Sequence[Run], now: datetime) -> Run | None:
    """Takes a paused, stopped or cancelled parent off the sweep's list, once all its lanes have halted too."""
    if parent.seq != seen.seq or parent.sweep_at is None:
        return None
    lagging = any(lane.status is Status.RUNNING or lane_synced_to_parent(lane, parent, now) for lane in lanes)
    return None if lagging else replace(parent, sweep_at=None)


def parent_with_lane_totals(parent: Run, lanes: Sequence[Run], now: datetime) -> Run | None:
    """Adds the lanes' totals, failures and warnings to their parent.

    A waiting parent is queued for its next turn once every lane has finished. It is stopped if a lane has stopped, or
    if the lanes together pass `max_failures`, and paused if a lane has reached a limit. Returns None if nothing
    changes, or if `lanes` is out of date.
    """
    if not (parent.awaits_lanes and lanes and lanes[0].run.startswith(lane_prefix(parent))):
        return None
    *earlier, step = parent.steps
    if sum(lane.done + lane.failed for lane in lanes) < step.done + step.failed:
        return None
    own = [failure for failure in parent.failures if failure.step != step.name]
    theirs = first_failures(failure for lane in lanes for failure in lane.failures)
    listed = first_failures([*own, *theirs]) if len(own) == parent.failed - step.failed else tuple(own)
    total = replace(summed_step(step, [lane.steps[-1] for lane in lanes]), failures=theirs[len(listed) - len(own) :])
    ended = {*step.lanes_ended, *(lane.lane or 0 for lane in lanes if lane.status in FINISHED)}
    total = replace(total, lanes_ended=tuple(sorted(ended)), lanes_usage=sum((lane.usage for lane in lanes), Usage()))
    merged = [_COUNTS_MERGED] if OTHER_COUNTS in total.counts and len(total.counts) >= _MAX_SUMMED_COUNTS else []
    warnings = dict.fromkeys([*merged, *parent.warnings, *(warning for lane in lanes for warning in lane.warnings)])
    summed = replace(parent, steps=(*earlier, total), failures=listed, warnings=tuple(warnings)[:MAX_WARNINGS])
    if parent.status is Status.WAITING:
        summed = replace(summed, checkpoint_at=max(run.checkpoint_at for run in (parent, *lanes)))
        # Take max_failures from the lane that saved last. A deploy may have changed it, and the waiting parent does
        # not run the handler, so it cannot see the new value.
        limit = max(lanes, key=lambda lane: lane.checkpoint_at).steps[-1].max_failures
        if theirs and (error := total.failing(limit, theirs[-1])):
            return transitions.stopped(summed, error, now)
        if sum(lane.status in FINISHED for lane in lanes) == step.lanes:
            joined = replace(total, joined=True, max_failures=None, lanes_ended=())
            return transitions.ready(replace(summed, steps=(*earlier, joined)), Status.QUEUED, now)
        for lane in lanes:
            if lane.status is Status.STOPPED and lane.resumes >= parent.resumes and lane.error:
                return transitions.stopped(
                    summed, Error.of(lane.error.code, f"Lane {lane.lane}: {lane.error.message}"), now
                )
            if lane.breach and lane.resumes >= parent.resumes and lane.error:
                return transitions.paused_at_limit(summed, lane.breach, lane.error, now)
    return None if summed == parent else summed


def summed_step(step: Step, parts: Sequence[Step]) -> Step:
    counts = added(*(part.counts for part in parts))
    if others := [counts.pop(name) for name in list(counts)[_MAX_SUMMED_COUNTS:]]:
        counts = added(counts, {OTHER_COUNTS: sum(others)})
    return replace(
        step,
        done=sum(part.done for part in parts),
        failed=sum(part.failed for part in parts),
        pages=sum(part.pages for part in parts),
        passed_over=added(*(part.passed_over for part in parts)),
        stuck_row=next((part.stuck_row for part in parts if part.stuck_row), None),
        rt=max(part.rt for part in parts),
        measure=measures.summed([(part.measure, part.finished) for part in parts if part.measure]),
        counts=counts,
    )


class FiringSummary(msgspec.Struct, frozen=True, kw_only=True):
    """The totals of a first run together with its retries.

    `retried` is how many of the `done` rows a retry did. `failed` counts the rows that are still failed.
    While there are `missed_steps` the firing is not whole, and is partial even if its last retry completed.
    """

    status: Status
    summary: str
    done: int
    failed: int
    retried: int
    passed_over: dict[str, int]
    counts: dict[str, Any]
    missed_steps: tuple[str, ...] = ()
    # What all of them have used, cancelled retries too.
    usage: Usage


def firing_of(first: Run, retries: Sequence[Run]) -> FiringSummary:
    # A retry after a cancelled one takes the same rows again, so the cancelled one counts only while it is the last.
    counted = [retry for retry in retries if retry.status is not Status.CANCELLED or retry is retries[-1]]
    retried, later = sum(retry.done for retry in counted), added(*(retry.passed_over for retry in counted))
    done, failed = first.done + retried, first.failed - retried - sum(later.values())
    passed_over = added(first.passed_over, later)
    parts = [
        f"{done} done",
        f"{retried} of them on retry" * bool(retried),
        f"{failed} failed" * bool(failed or not retried),
    ]
    parts.append(f"{sum(passed_over.values())} passed over" * bool(passed_over))
    last = next((one for one in reversed(retries) if one.status is not Status.CANCELLED), first)
    missed = last.open_missed_steps
    parts.append(f"rows missed by {', '.join(map(repr, missed))}" * bool(missed))
    return FiringSummary(
        status=Status.PARTIAL if missed and last.status is Status.COMPLETED else last.status,
        missed_steps=missed,
        usage=sum((retry.usage for retry in retries), first.usage),
        summary=first.summary if first.status is Status.SKIPPED else ", ".join(filter(None, parts)),
        done=done,
        failed=failed,
        retried=retried,
        passed_over=passed_over,
        counts=added(first.attributes()["counts"], *(step.counts for retry in counted for step in retry.steps)),
    )
