"""Pause, resume, cancel, retry and dismiss. All but pause ask first."""

from __future__ import annotations

from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from eachturn._model.limits import MAX_CHOSEN
from eachturn._model.run import Selection
from eachturn._queries.next_actions import AllowedActions, allowed_actions
from eachturn._queries.retryable_rows import resendable, rows_chosen, rows_left
from eachturn._queries.runs import RunReport
from eachturn.console._catalogue import followers
from eachturn.console._runs import report_on
from eachturn.console._starting import previewed
from eachturn.console._templates import run_path
from eachturn.console._visit import Visit
from eachturn.errors import Refused


def pause(visit: Visit, job: str, run: str) -> Response:
    paused = visit.client.pause(job, run, org=visit.org, by=visit.by)
    return visit.redirect(run_path(job, paused.run))


def cancel(visit: Visit, job: str, run: str) -> Response:
    report, offered = _offered(visit, job, run, "cancel")
    if visit.is_asking:
        return _ask(visit, "cancel", report, offered)
    visit.client.cancel(job, run, org=visit.org, by=visit.by, why=visit.why)
    return visit.redirect(run_path(job, report.run.run))


def resume(visit: Visit, job: str, run: str) -> Response:
    report, offered = _offered(visit, job, run, "resume")
    if visit.is_asking:
        return _ask(visit, "resume", report, offered)
    options = {name: name in visit.form for name in ("force", "resend_in_doubt", "skip_row")}
    try:
        visit.client.resume(job, run, org=visit.org, by=visit.by, why=visit.why, **options)
    except Refused as error:
        return _ask_to_force(visit, "resume", report, offered, error)
    return visit.redirect(run_path(job, report.run.run))


def retry(visit: Visit, job: str, run: str) -> Response:
    report, offered = _offered(visit, job, run, "retry_failed")
    if visit.is_asking:
        return _ask(visit, "retry", report, offered)
    options = _chosen(_selection(visit))
    options |= {name: name in visit.form for name in ("force", "resend_in_doubt")}
    try:
        child = visit.client.retry_failed(job, run, org=visit.org, by=visit.by, why=visit.why, **options)
    except Refused as error:
        return _ask_to_force(visit, "retry", report, offered, error)
    return visit.redirect(run_path(job, child.run))


def preview_retry(visit: Visit, job: str, run: str) -> Response:
    report, offered = _offered(visit, job, run, "retry_failed")
    if visit.is_from_elsewhere:
        return _ask(visit, "retry", report, offered)
    only = _selection(visit)
    answer = visit.client.try_retry(job, run, org=visit.org, **_chosen(only))
    return visit.render("retry_preview.html", run=report.run, only=only, **previewed(answer))


def dismiss(visit: Visit, job: str, run: str) -> Response:
    report, offered = _offered(visit, job, run, "dismiss")
    if visit.is_asking:
        return _ask(visit, "dismiss", report, offered)
    only = _selection(visit)
    visit.client.dismiss(job, run, org=visit.org, **_chosen(only), by=visit.by, why=visit.why)
    return visit.redirect(run_path(job, report.run.run), notice="Those rows no longer ask for attention.")


def _offered(visit: Visit, job: str, run: str, action: str) -> tuple[RunReport, AllowedActions]:
    """Refuses an answer to a question that was asked before the run's last resume or retry."""
    report = report_on(visit, job, run)
    offered = allowed_actions(visit.runtime, report.run)
    if action not in offered.actions or not (visit.is_asking or visit.form.get("state") == offered.state):
        raise HTTPException(
            409, f"The run is {report.run.status}, and has moved on since that was offered. Open it again."
        )
    return report, offered


def _selection(visit: Visit) -> Selection:
    only = Selection(tuple(visit.given.getlist("row")), tuple(visit.given.getlist("code")))
    if ("some" in visit.given and not only) or len(only.rows) > MAX_CHOSEN:
        raise HTTPException(400, f"{len(only.rows)} rows were ticked. Go back, and tick from 1 to {MAX_CHOSEN}.")
    return only


def _chosen(only: Selection) -> dict[str, Any]:
    return {"rows": only.rows or None, "codes": only.codes or None}


def _ask(visit: Visit, action: str, report: RunReport, offered: AllowedActions, status: int = 200) -> Response:
    only = _selection(visit)
    rows = rows_chosen(report, only) if action in ("retry", "dismiss") else rows_left(report.run)
    return visit.render(
        "run_question.html",
        status=status,
        action=action,
        run=report.run,
        offers=offered,
        only=only,
        rows=rows,
        doubts=resendable(report, only),
        followers=[] if report.run.only and not report.run.parent else followers(visit, report.run.job),
    )


def _ask_to_force(visit: Visit, action: str, report: RunReport, offered: AllowedActions, error: Refused) -> Response:
    if error.code != "NEEDS_FORCE":
        raise error
    return _ask(visit, action, report, offered._replace(warning=error.reason), 409)
