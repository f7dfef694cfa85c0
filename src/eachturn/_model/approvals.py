"""What people are told of a run that waits for approval, and of a run's limits. Nothing here does I/O."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from eachturn._model.declared_limits import EMAILS, ROWS
from eachturn._model.run import Run
from eachturn._model.usage import Breach, Usage, figure_text

Reason = Literal["limit", "canary", "mail", "plan", "change"]
_MARGIN_PERCENT = 10
_REASONS: dict[str, Reason] = {"canary": "canary", "bounces": "mail", "complaints": "mail"}
_SOURCES = {"growth": ", set by its usual size", "plan": ", set by the approved plan"}


@dataclass(frozen=True, kw_only=True)
class ApprovalRequest:
    """Why a run waits for `approve` or `reject`. `pause` names this one pause, and either answer must be given it.

    `reason` is "limit", "canary", "mail" (bounces or complaints), "plan", or "change" (the code changed or the approval
    expired after the run had begun). `text` says it in words for support staff.
    """

    pause: str
    reason: Reason
    text: str
    # What an approval lets the run do.
    effect: str
    # At a limit: "rows", "emails" or a currency, and the lowest limit on it that an approval can state.
    figure: str | None = None
    least: int | None = None
    # For a plan: its run's key, and when the waiting run is cancelled if nobody has approved it.
    plan: str | None = None
    expires_at: datetime | None = None
    # The person who started the run, if the job requires another to approve it.
    not_by: str | None = None


def with_margin(totals: Usage) -> Usage:
    """A plan's totals with room for data that changes before the run. Each figure is rounded up."""
    return Usage.of({figure: -(-n * (100 + _MARGIN_PERCENT) // 100) for figure, n in totals.figures.items()})


def request_of(run: Run) -> ApprovalRequest | None:
    if not (run.awaits_approval and run.pause_id and run.error):
        return None
    breach, approval, code = run.breach, run.approval, run.error.code
    started_by = run.history[0].by if run.history and run.policy.approval == "second_person" else None
    figure = least = plan = expires_at = None
    reason: Reason
    if code == "JOB_NEEDS_APPROVAL" and approval and approval.allows is not None:
        reason, text, plan, expires_at = "plan", run.error.message, approval.plan, approval.expires_at
        effect = (
            f"The run starts, and may use up to {approval.allows}: the plan and {_MARGIN_PERCENT}% more. "
            "It pauses again before it would pass that, or one of the job's own limits."
        )
    elif code == "JOB_APPROVAL_LAPSED" or breach is None:
        reason, text = "change", run.error.message
        effect = "The run goes on with the job as it is deployed now, under the limits that it already has."
    else:
        reason = _REASONS.get(breach.limit, "limit")
        text, effect = _at_a_limit(breach, reason)
        if reason == "limit":
            figure, least = breach.figure, breach.least
    return ApprovalRequest(
        pause=run.pause_id,
        reason=reason,
        text=text,
        effect=effect,
        figure=figure,
        least=least,
        plan=plan,
        expires_at=expires_at,
        not_by=started_by,
    )


def _at_a_limit(breach: Breach, reason: Reason) -> tuple[str, str]:
    """What happened, and what an approval would do."""
    period = "" if breach.per == "firing" else f" this {breach.per} (UTC)"
    figures = f"So far{period}: {breach.so_far}." + (f" Usually: {breach.usual}." if breach.usual is not None else "")
    if reason == "canary":
        said = f"It has paused after its first {figure_text(ROWS, breach.value)}, so that someone can check them."
        return f"{said} {figures}", "The run goes on with all its other rows, within the job's limits."
    if reason == "mail":
        what = "bounced" if breach.limit == "bounces" else "been reported as spam"
        said = f"{breach.reported:,} of its emails have {what}. Amazon may stop all email from an account with so many."
        effect = "The run goes on emailing. Unless a share is stated, it pauses again if the present one doubles."
        return f"{said} {figures}", effect
    needed, most = (figure_text(breach.figure, n) for n in (breach.needed[breach.figure], breach.value))
    said = f"The next {needed} would pass its limit of {most}{_SOURCES.get(breach.limit, '')}."
    effect = f"The run goes on, and pauses again before the total{period} would pass the new limit."
    return f"{said} {figures}", f"{effect} Other runs keep the old limit."


def limits_in_words(run: Run) -> tuple[str, ...]:
    """Each limit that holds for the run now, with approvals applied, as in "500.00 USD a day"."""
    bounds, said = run.bounds, []
    limits, raised = bounds.limits, bounds.raised
    named = (limits.money, limits.money_per_row, raised and raised.money, bounds.planned and bounds.planned.money)
    currencies = sorted({currency for one in named if isinstance(one, dict) for currency in one})
    for figure in (ROWS, EMAILS, *currencies):
        lowest: dict[str, int] = {}
        for one in bounds.ceilings(figure):
            if one.limit != "canary":
                lowest[one.per] = min(one.value, lowest.get(one.per, one.value))
        said += [figure_text(figure, n) + f" a {per}" * (per != "firing") for per, n in lowest.items()]
    per_row = ((currency, bounds.most_per_row(currency)) for currency in currencies)
    said += [f"{figure_text(currency, n)} for one row" for currency, n in per_row if isinstance(n, int)]
    growth = (raised and raised.growth) or limits.growth
    if limits.growth not in (None, "unlimited") and not isinstance(growth, str):
        said.append(f"{max(float(growth or 0), float(limits.growth or 0)):g} times the usual figures")
    if bounds.canary:
        said.append(f"a pause for checking after {figure_text(ROWS, bounds.canary)}")
    return tuple(said)
