"""Plans: the question before one, its page, and cancelling it."""

from typing import Any
from urllib.parse import quote

from starlette.responses import Response

from eachturn._model.declared_limits import EMAILS, ROWS
from eachturn._model.money import money_text
from eachturn.console._request import Visit
from eachturn.console._start import StartForm, form_page
from eachturn.console._templates import job_path
from eachturn.errors import InvalidParams

# The engine's messages for these name commands.
_REASONS = {
    "ROW_OVER_LIMIT": "The amount is past the limit for one row.",
    "ROW_UNFINISHED": "An earlier run left this row unfinished, and it needs checking first.",
}


def plan_path(job: str, plan: str) -> str:
    return f"{job_path(job)}/plans/{quote(plan, safe='')}"


def start(visit: Visit, job: str) -> Response:
    """From the job's page no form has been filled in, and then the plan takes the schedule's parameters."""
    form, is_filled = StartForm(visit, job), "filled" in visit.given
    if is_filled and not form.is_valid():
        return visit.render("start.html", status=422, job=job, form=form)
    org = visit.chosen_org
    if visit.is_asking:
        return visit.render("plan_question.html", job=job, form=form, org=org, is_filled=is_filled)
    try:
        plan = visit.client.plan(job, form.params, org=org, rows=form.rows or None, by=visit.by)
    except InvalidParams:
        return form_page(visit, job)
    return visit.redirect(plan_path(job, plan.plan))


def plan_page(visit: Visit, job: str, plan: str) -> Response:
    report = visit.client.get_plan(job, plan, org=visit.org)
    columns = {"This plan": report.totals, "Usually": report.usual, "Last time": report.last}
    known = {name: usage for name, usage in columns.items() if usage is not None}
    counts = {"Rows": ROWS, "Emails": EMAILS}
    figures = [(label, [f"{usage[figure]:,}" for usage in known.values()]) for label, figure in counts.items()]
    for currency in sorted({currency for usage in known.values() for currency in usage.money}):
        figures.append(("Money", [money_text(usage[currency], currency) for usage in known.values()]))
    shown: dict[str, Any] = {"columns": list(known), "figures": figures, "money_text": money_text, "reasons": _REASONS}
    return visit.render("plan.html", job=job, plan=report, here=plan_path(job, plan), **shown)


def cancel(visit: Visit, job: str, plan: str) -> Response:
    if not visit.client.get_plan(job, plan, org=visit.org).ended:
        visit.client.cancel(job, plan, org=visit.org, by=visit.by)
    return visit.redirect(plan_path(job, plan))
