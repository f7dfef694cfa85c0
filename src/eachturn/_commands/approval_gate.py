"""The check that keeps the handler of a job with `approval` from running until a person has approved its plan.

Every real turn passes it, so it does not matter how the run was started. A run that has not begun goes through these
states, and back to the first if the code is deployed or the approval expires:

1. It starts a plan, and is held while that goes on. It looks again less often the longer the plan takes.
2. The plan has finished. The run is paused, with what the plan allows, and the owner is told.
3. `approve` has marked the approval as given, and the handler runs.

A plan starts from the first row, so it cannot say what is left of a firing that has begun. Such a firing, with its
lanes and retries, keeps its limits, and only pauses for a new approval.
"""

from datetime import datetime, timedelta

from msgspec.structs import replace

from eachturn._engine.turn import Turn
from eachturn._model.approvals import with_margin
from eachturn._model.declared_limits import ROWS
from eachturn._model.encoding.codec import digest
from eachturn._model.plans import plan_report
from eachturn._model.run import FINISHED, Approval, Error, Run, Trigger
from eachturn._model.transitions import Failed, Planning, Unapproved
from eachturn._model.usage import Breach, Usage
from eachturn._store import starts
from eachturn._store.runtime import Runtime
from eachturn.errors import StopRun

# Seconds between two looks at the plan.
_SOONEST, _LATEST = 5, 300
_DEPLOYED = "The job was deployed after the earlier plan began"
_EXPIRED = "The earlier plan expired before the run began"


def why_not_approved(turn: Turn) -> Planning | Unapproved | Failed | None:
    """How the turn must end, or None if it may call the handler."""
    run, now, parent = turn.run_so_far, turn.runtime.now(), turn.checkpoints.parent
    if run.trigger is Trigger.TRY:
        raise StopRun("The job requires approval, so it cannot be tried live. Start a run.", code="JOB_NEEDS_APPROVAL")
    approval = parent.approval if parent and run.lane is not None else run.approval
    has_begun = bool(run.turns or run.steps or run.usage)
    if approval is None or approval.version != run.code_version:
        lapsed = _DEPLOYED
    else:
        lapsed = _EXPIRED if not has_begun and approval.expires_at and approval.expires_at <= now else ""
    if approval and approval.is_given and not lapsed:
        return None
    if has_begun or run.parent:
        return _needs_new_approval(run, is_expired=lapsed == _EXPIRED)
    if approval is None or lapsed:
        return _start_plan(turn.runtime, run, lapsed if approval else None)
    return _after_a_look(turn.runtime, run, approval, now)


def _needs_new_approval(run: Run, *, is_expired: bool) -> Unapproved:
    said = "The job has been deployed since this run first began, and nobody has approved the new version for it."
    if is_expired:
        said = "The approval of the run that this one retries has expired."
    # A parent follows a lane into its pause only if the lane has a breach.
    breach = Breach("plan", ROWS, 0, so_far=run.usage, needed=Usage())
    return Unapproved(Error("JOB_APPROVAL_LAPSED", said), run.approval, run.defaults, breach)


def _start_plan(runtime: Runtime, run: Run, again: str | None) -> Planning:
    plan = starts.start_plan(runtime, run, uid=digest(run.run_uid, run.seq)[:32])
    return _planning(Approval(plan=plan.run, version=str(run.code_version), again=again, resumes=run.resumes), _SOONEST)


def _planning(approval: Approval, seconds: float) -> Planning:
    said = "It is working out what it would do, and will then wait for approval."
    said = f"{approval.again}, so it plans again. {said}" if approval.again else said
    return Planning(approval, seconds, Error("JOB_PLANNING", said))


def _after_a_look(runtime: Runtime, run: Run, approval: Approval, now: datetime) -> Planning | Unapproved | Failed:
    plan = runtime.stores.runs.read(run.job, str(approval.plan))
    if plan is None:
        return _start_plan(runtime, run, _EXPIRED)
    if plan.is_going:
        return _planning(approval, min(max((now - plan.created_at).total_seconds() / 4, _SOONEST), _LATEST))
    if plan.status not in FINISHED:
        if approval.resumes != run.resumes:
            return _start_plan(runtime, run, "The earlier plan did not finish")
        cause = f" {plan.error.code}: {plan.error.message}" if plan.error else ""
        said = f"Its plan is {plan.status}, so there is nothing to approve. A resume plans again.{cause}"
        return Failed(Error.of("JOB_PLAN_FAILED", said), final=True, at=plan.error_at)
    if plan.code_version != approval.version or any(one.event == "deployed" for one in plan.history):
        return _start_plan(runtime, run, _DEPLOYED)
    expires_at = (plan.ended_at or now) + timedelta(seconds=run.policy.approve_within)
    if expires_at <= now:
        return _start_plan(runtime, run, _EXPIRED)
    report = plan_report(plan)
    sentences = [f"{approval.again}, so this is a new plan."] if approval.again else []
    sentences += [f"This run {report.summary}.", *report.limits_passed, *report.unforeseen]
    approval = replace(approval, allows=with_margin(report.totals), expires_at=expires_at)
    # The run takes the plan's defaults, so that it has the very parameters that were approved.
    return Unapproved(Error.of("JOB_NEEDS_APPROVAL", " ".join(sentences)), approval, plan.defaults)
