"""`approve` and `reject`: a person's answer to a run that is paused at a limit, after a canary or for its plan.

Each such pause has an id, and an answer must name it. The id is checked in the write that ends the pause, so a repeated
or late event finds no such pause, and changes nothing.
"""

from dataclasses import asdict, fields
from datetime import timedelta
from typing import Any

from msgspec.structs import replace

from eachturn import events
from eachturn._commands.code_version import code_version
from eachturn._maintenance.follow_up import follow_up
from eachturn._model import transitions
from eachturn._model.approvals import ApprovalRequest, request_of
from eachturn._model.declared_limits import EMAILS, ROWS, Limits
from eachturn._model.encoding.codec import cut, when
from eachturn._model.run import Approval, HaltRequest, Run
from eachturn._model.transitions import BY_BYTES, with_happening
from eachturn._model.usage import figure_text
from eachturn._queries.lookup import find
from eachturn._queries.next_actions import refusal_for
from eachturn._store.overlap import Overlap
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent, SetupError

_RAISABLE = [one.name for one in fields(Limits) if one.name != "per"]


def approve(runtime: Runtime, event: events.Approve) -> Run:
    stated = _stated(event.limits)
    found = find(runtime, event.job, event.run, "approve", lambda run: run.awaits_approval, org=event.org)
    version, is_outdated = code_version(runtime, found), False

    def transition(stored: Run | None) -> Run:
        nonlocal is_outdated
        run, now = stored or found, runtime.now()
        request = _the_pause(run, event)
        _require_second_person(run, request, event.by)
        if (until := min(run.lapses_at, request.expires_at or run.lapses_at)) <= now:
            raise refusal_for(run, "TOO_OLD", f"could be approved only until {when(until)}. Start a new run.")
        is_outdated = request.reason == "plan" and run.approval is not None and run.approval.version != version
        if is_outdated:
            # Its next turn sees the deploy, and plans again.
            return transitions.resumed(run, now)
        if request.reason == "plan" and run.approval:
            run = replace(run, approval=replace(run.approval, is_given=True), planned=run.approval.allows)
        elif request.reason == "change":
            expires_at = now + timedelta(seconds=run.policy.approve_within)
            plan = run.approval.plan if run.approval else None
            run = replace(run, approval=Approval(plan=plan, version=version, expires_at=expires_at, is_given=True))
        carried_on = transitions.approved(run, stated, now)
        if request.reason == "limit":
            _require_room(run, carried_on)
        return with_happening(carried_on, _what(request, stated), now, event="approved", by=event.by, note=event.why)

    run = follow_up(runtime, Overlap(runtime).take(found.job, found.run, transition))
    if is_outdated:
        why = "was planned before the last deploy, so nothing was approved. It is being planned again."
        raise refusal_for(run, "PLAN_OUTDATED", why, "Approve the new plan when it is ready.")
    return run


def reject(runtime: Runtime, event: events.Reject) -> Run:
    """Cancels the run. Undoing that cancel approves nothing: the run comes to the same pause again."""
    found = find(runtime, event.job, event.run, "reject", lambda run: run.awaits_approval, org=event.org)

    def transition(stored: Run) -> Run | None:
        _the_pause(stored, event)
        now = runtime.now()
        cancelled = transitions.requested(stored, HaltRequest.CANCEL, now)
        return cancelled and with_happening(cancelled, "rejected", now, by=event.by, note=event.why)

    return follow_up(runtime, runtime.stores.runs.change(found, transition) or found)


def _stated(given: dict[str, Any]) -> Limits:
    if unknown := [name for name in given if name not in _RAISABLE]:
        raise BadEvent(f"The approve event's `limits` has {unknown[0]!r:.80}. It takes {', '.join(_RAISABLE)}.")
    try:
        return Limits(**given)
    except SetupError as error:
        raise BadEvent(f"The approve event's `limits` cannot be used. {error}") from None


def _the_pause(run: Run, event: events.Approve | events.Reject) -> ApprovalRequest:
    """The run's present pause, if it is the one that the event answers."""
    if (request := request_of(run)) is None:
        raise refusal_for(run, "WRONG_STATUS", f"is {run.status}, and does not wait for approval. Nothing was changed.")
    if request.pause != event.pause:
        why = f"waits at another pause than {event.pause}. Nothing was changed."
        raise refusal_for(run, "STALE_APPROVAL", why, "Look at the run again, and answer the pause that it shows.")
    return request


def _require_second_person(run: Run, request: ApprovalRequest, by: str | None) -> None:
    if run.policy.approval != "second_person":
        return
    if not (by and by.strip()):
        raise refusal_for(run, "SECOND_PERSON", "needs a named approver.", "Give your name as `by`.")
    if request.not_by and cut(by, BY_BYTES).strip().casefold() == request.not_by.strip().casefold():
        why = f"was started by {request.not_by}, and its job requires another person to approve it."
        raise refusal_for(run, "SECOND_PERSON", why, "Ask a colleague.")


def _require_room(paused: Run, carried_on: Run) -> None:
    """Refuses an approval under which the run would pause again before the same act, at the same limit."""
    breach = paused.breach
    assert breach is not None
    left = carried_on.bounds.breaches(breach.so_far, breach.needed)
    if any((one.limit, one.figure) == (breach.limit, breach.figure) for one in left):
        figure = breach.figure
        why = f"needs a limit of at least {figure_text(figure, breach.least)} to go on, and none that high was stated."
        example = f'"{figure}": {breach.least}'
        example = example if figure in (ROWS, EMAILS) else f'"money": {{{example}}}'
        raise refusal_for(paused, "LIMIT_TOO_LOW", why, f"State the new total in `limits`, as in {{{example}}}.")


def _what(request: ApprovalRequest, stated: Limits) -> str:
    """The timeline's entry, such as "approved, up to 900 emails"."""
    what = {"plan": "approved its plan", "canary": "approved its first rows"}.get(request.reason, "approved")
    limits = []
    for name, given in asdict(stated).items():
        for figure, n in given.items() if isinstance(given, dict) else [(name, given)] * (given is not None):
            is_amount = isinstance(n, int) and name in (ROWS, EMAILS, "money", "money_per_row")
            limits.append((figure_text(figure, n) if is_amount else f"{figure} {n}") + " a row" * name.endswith("_row"))
    return cut(f"{what}, up to {', '.join(limits)}", 200) if limits else what
