"""`resume`, `pause`, `cancel` and `retry_failed`."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import Any

from msgspec.structs import replace

from eachturn._commands import try_run
from eachturn._effects.dry import DryExecutor
from eachturn._effects.registry import KINDS
from eachturn._engine.deadlines import Time
from eachturn._maintenance.follow_up import follow_up
from eachturn._model import children, transitions
from eachturn._model.limits import CANCELLATION_PERIOD
from eachturn._model.run import ACTIVE, HaltRequest, Run, Selection, Status, Trigger, run_key
from eachturn._model.timeline import with_happening
from eachturn._queries.lookup import find, follower, may_resume
from eachturn._queries.retryable_rows import Mendable
from eachturn._store.overlap import Overlap
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent, refusal

APPLIES = {HaltRequest.PAUSE: ACTIVE, HaltRequest.CANCEL: ACTIVE | {Status.STOPPED}}


def ask(
    runtime: Runtime,
    request: HaltRequest,
    *,
    job: str,
    run: str | None,
    org: str | None,
    by: str | None = None,
    why: str | None = None,
) -> Run:
    store, now = runtime.stores.runs, runtime.now()
    found = find(runtime, job, run, request, lambda candidate: candidate.status in APPLIES[request], org=org)

    def transition(stored: Run) -> Run | None:
        asked = transitions.requested(stored, request, now)
        if asked is None or asked is stored:
            return asked
        return with_happening(asked, f"asked to {request}" if asked.request else asked.status, now, by=by, note=why)

    changed = store.change(found, transition)
    if changed is None:
        status = (store.read(job, found.run) or found).status
        raise _refused("WRONG_STATUS", found, f"is {status}, so there is nothing to {request}. Name another run.")
    return follow_up(runtime, changed)


def resume(
    runtime: Runtime,
    *,
    job: str,
    run: str | None,
    org: str | None,
    force: bool,
    resend_in_doubt: bool,
    skip_row: bool,
    by: str | None,
    why: str | None,
) -> Run:
    found = find(runtime, job, run, "resume", lambda other: may_resume(runtime, other), org=org)

    def transition(stored: Run | None) -> Run:
        now = runtime.now()
        _refuse_resume(runtime, stored or found, now, force=force)
        if skip_row and (stored or found).stuck_row is None:
            reason = f"Run {found.run} of {job!r} is not stuck on any row, so there is none to skip."
            raise refusal("WRONG_STATUS", reason, "Send resume without `skip_row`.")
        resumed = transitions.resumed(stored or found, now, resend_in_doubt=resend_in_doubt, skip_row=skip_row)
        what = _with_options("resumed", force=force, resend_in_doubt=resend_in_doubt, skip_row=skip_row)
        return with_happening(resumed, what, now, by=by, note=why)

    return follow_up(runtime, Overlap(runtime).take(job, found.run, transition))


def _with_options(what: str, **options: bool) -> str:
    given = [name for name, is_given in options.items() if is_given]
    return f"{what} with {' and '.join(given)}" if given else what


def _refused(code: str, run: Run, why: str) -> BadEvent:
    remedy = 'To go ahead all the same, add "force": true.' if code == "NEEDS_FORCE" else ""
    return refusal(code, f"Run {run.run} of {run.job!r} {why}", remedy)


def _refuse_resume(runtime: Runtime, run: Run, now: datetime, *, force: bool) -> None:
    if not may_resume(runtime, run):
        raise _refused("WRONG_STATUS", run, f"is {run.status}. Resume is for a stopped, paused, retrying or held run.")
    if run.lapses_at <= now:
        raise _refused("TOO_OLD", run, f"could be resumed only until {run_key(run.lapses_at)}. Start a new run.")
    if run.status is Status.CANCELLED:
        if run.ended_at and now >= run.ended_at + timedelta(seconds=CANCELLATION_PERIOD):
            raise _refused("TOO_OLD", run, "was cancelled more than 3 days ago and cannot be resumed. Start a new run.")
        if not force:
            raise _refused("NEEDS_FORCE", run, "was cancelled.")
    if run.trigger is Trigger.RETRY_FAILED:
        last = runtime.stores.runs.starting_with(run.job, children.retry_prefix(run))[-1]
        if last.run != run.run:
            raise _refused("ALREADY_RETRIED", run, f"has been replaced by the retry {last.run}. Act on that one.")
    if not force and not (run.patient and run.gated and run.began_at is None):
        _refuse_if_followed(runtime, run)


def _refuse_if_followed(runtime: Runtime, run: Run) -> None:
    if newer := follower(runtime, run):
        risk = "which may have handled the same rows: they would be emailed or billed again."
        raise _refused("NEEDS_FORCE", run, f"was followed by run {newer.run}, {risk}")


def retry_failed(
    runtime: Runtime,
    time: Time,
    *,
    job: str,
    run: str | None,
    org: str | None,
    force: bool,
    resend_in_doubt: bool,
    rows: list[str],
    codes: list[str],
    dry: bool,
    by: str | None,
    why: str | None,
) -> Run | dict[str, Any]:
    """Starts a child run over the rows that are still failed: those of the run's last retry, if it has had one."""
    mendable, only = Mendable(runtime, job, run, org, "retry_failed"), Selection(tuple(rows), tuple(codes))
    parent, retries, now = mendable.run, mendable.retries, runtime.now()
    chosen, _, dismissed = mendable.count(only) if only or parent.dismissed else (parent.failed, 0, 0)
    if not (force or dry):
        _refuse_if_followed(runtime, parent)
        if begun := next((retry for retry in reversed(retries) if retry.run > parent.run and retry.done), None):
            risk = "A new retry would repeat their writes, though no email or payment. You can resume that run instead."
            raise _refused("NEEDS_FORCE", begun, f"was cancelled with {begun.done:,} rows done. {risk}")
    child = children.retry_of(parent, len(retries) + 1, now, resend_in_doubt=resend_in_doubt)
    child = replace(child, only=only, dismissed=dismissed)
    if dry:
        return try_run.take(runtime, time, child, DryExecutor(KINDS), None) | {"rows": chosen}
    what = _with_options(
        f"started on {chosen:,} of {parent.failed:,} failed rows", force=force, resend_in_doubt=resend_in_doubt
    )
    child = with_happening(child, what, now, by=by, note=why)

    def create(stored: Run | None) -> Run:
        if stored is not None:
            raise _refused("ALREADY_RETRIED", parent, f"is being retried as run {stored.run}. Wait for that to end.")
        return child

    return follow_up(runtime, Overlap(runtime).take(job, child.run, create))
