"""A run's pages: where it stands, its failed rows, and its emails and calls."""

from __future__ import annotations

import re
from itertools import chain

from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from eachturn._model.limits import MAX_CHOSEN
from eachturn._queries import effect_details, failed_rows
from eachturn._queries.failure_causes import cause_id
from eachturn._queries.next_actions import allowed_actions, next_steps
from eachturn._queries.runs import RunReport
from eachturn.console._visit import Visit


def report_on(visit: Visit, job: str, run: str) -> RunReport:
    return visit.connection.report(job, run, visit.org)


def run_page(visit: Visit, job: str, run: str) -> Response:
    runtime, report = visit.runtime, report_on(visit, job, run)
    return visit.render(
        "run.html",
        report=report,
        run=report.run,
        shown=report.run.attributes(),
        offers=allowed_actions(runtime, report.run),
        advice=next_steps(runtime, report.run),
        notable=effect_details.of_entries(runtime, report.run, report.notable_effects[:10]),
        failed=report.causes(with_dismissed=False),
        cause_id=cause_id,
        # The quota is the whole account's.
        quota=None if visit.org else report.quota,
    )


def failures_page(visit: Visit, job: str, run: str) -> Response:
    report, cause = report_on(visit, job, run), visit.query.get("cause") or None
    if not (start := re.fullmatch(r"(\d{1,9})\.(\d{1,9})", visit.query.get("from", "0.0"))):
        raise HTTPException(400, "This link does not name a page of the failed rows. Open them from the run again.")
    rows, following = failed_rows.page(visit.runtime, report, (int(start[1]), int(start[2])), cause)
    return visit.render(
        "failures.html",
        run=report.run,
        rows=rows,
        cause=cause,
        following=following and f"{following[0]}.{following[1]}",
        offers=allowed_actions(visit.runtime, report.run),
        most=MAX_CHOSEN,
    )


def failures_csv(visit: Visit, job: str, run: str) -> Response:
    report = report_on(visit, job, run)
    pieces = failed_rows.as_csv(report, visit.query.get("cause") or None)
    # The first piece is read now, while trouble can still be answered with a page. The mark tells Excel it is UTF-8.
    body = (piece.encode(errors="backslashreplace") for piece in chain(["\ufeff" + next(pieces)], pieces))
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", f"{job}-{report.run.run}-failures")
    return StreamingResponse(
        body, media_type="text/csv", headers={"Content-Disposition": f'attachment; filename="{name}.csv"'}
    )


def effects_page(visit: Visit, job: str, run: str) -> Response:
    report = report_on(visit, job, run)
    effects, has_more = effect_details.of_run(visit.runtime, report.run)
    return visit.render("effects.html", run=report.run, effects=effects, has_more=has_more)
