"""Approving and rejecting a run. A GET only asks, and a POST answers the pause that the question showed."""

import re
from decimal import Decimal

from starlette.responses import Response

from eachturn import ApprovalRequest, Limits, Report
from eachturn._model.declared_limits import EMAILS, ROWS
from eachturn._model.money import decimals_of
from eachturn._model.usage import figure_text
from eachturn.console._jobs import followers
from eachturn.console._request import Visit
from eachturn.console._runs import only_for
from eachturn.console._templates import run_path
from eachturn.errors import Refused

# A comma only groups thousands, so that "12,50" is refused and never read as 1,250.
_AMOUNT = re.compile(r"(?:[0-9]{1,15}|[0-9]{1,3}(?:,[0-9]{3}){1,4})(?:\.[0-9]{1,3})?")


def approve(visit: Visit, job: str, run: str) -> Response:
    report, asked = _waiting(visit, job, run)
    if visit.is_asking:
        return _question(visit, "approve", report, asked)
    limits = None
    if asked.figure and asked.least is not None:
        amount = _amount(visit.form.get("limit", ""), asked.figure)
        if amount is None or amount < asked.least:
            said = f"Give a number, for at least {figure_text(asked.figure, asked.least)}."
            return _question(visit, "approve", report, asked, limit=said)
        limits = _limit_on(asked.figure, amount)
    try:
        visit.client.approve(report, org=visit.org, limits=limits, by=visit.by, why=visit.why)
    except Refused as error:
        if error.code != "PLAN_OUTDATED":
            raise
        said = "Nothing was approved. The job has been updated since that plan, so a new plan is being made."
        return visit.turn_back(run_path(job, report.run), said)
    return visit.redirect(run_path(job, report.run), notice="Approved. The run goes on.")


def reject(visit: Visit, job: str, run: str) -> Response:
    report, asked = _waiting(visit, job, run)
    if visit.is_asking:
        return _question(visit, "reject", report, asked)
    visit.client.reject(report, org=visit.org, by=visit.by, why=visit.why)
    return visit.redirect(run_path(job, report.run), notice="Rejected. The run sends and charges nothing more.")


def _waiting(visit: Visit, job: str, run: str) -> tuple[Report, ApprovalRequest]:
    report = visit.client.get(job, run, org=visit.org)
    if report.approval is None or not (visit.is_asking or visit.form.get("pause") == report.approval.pause):
        raise Refused("That question has been answered, or the run has moved on since.", code="RUN_CHANGED")
    return report, report.approval


def _amount(typed: str, figure: str) -> int | None:
    """Reads a count, or money as people write it, such as 1,250.50. Money is returned in its smallest unit."""
    if not _AMOUNT.fullmatch(typed := typed.strip()):
        return None
    amount = Decimal(typed.replace(",", "")).scaleb(0 if figure in (ROWS, EMAILS) else decimals_of(figure))
    return int(amount) if amount == int(amount) else None


def _limit_on(figure: str, amount: int) -> Limits:
    if figure in (ROWS, EMAILS):
        return Limits(rows=amount) if figure == ROWS else Limits(emails=amount)
    return Limits(money={figure: amount})


def _question(visit: Visit, action: str, run: Report, asked: ApprovalRequest, **errors: str) -> Response:
    return visit.render(
        "approval_question.html",
        only_for=only_for(visit, run),
        status=400 if errors else 200,
        action=action,
        run=run,
        errors=errors,
        least=asked.figure and figure_text(asked.figure, asked.least or 0),
        followers=[] if run.only and not run.parent else followers(visit, run.job),
    )
