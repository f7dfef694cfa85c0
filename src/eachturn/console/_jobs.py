"""The overview, and a job's page."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from starlette.exceptions import HTTPException
from starlette.responses import Response

from eachturn._client.connection import check_names
from eachturn._model.run import Run, Status
from eachturn._queries import listing, overview
from eachturn._queries.overview import Need
from eachturn.console._catalogue import catalogue, chosen_org, schedules
from eachturn.console._templates import duration, job_path, number, run_path
from eachturn.console._visit import Visit

_ORGS_SCHEDULES = 10


class Chart(NamedTuple):
    """Each bar is a run, its value in words, and its height out of 100."""

    title: str
    tone: str
    most: str
    bars: list[tuple[Run, str, float]]


def overview_page(visit: Visit) -> Response:
    runtime, known = visit.runtime, catalogue(visit)
    every = overview.job_names(runtime, known.described)
    named, after = visit.query.get("name", "").strip(), visit.query.get("after", "")
    jobs, following = listing.page_of([job for job in every if named.lower() in job.lower()], after)
    scheduled, note = schedules(visit, jobs, every, visit.org)
    return visit.render(
        "overview.html",
        states=overview.states(runtime, jobs, known.described, scheduled.listed, visit.org),
        of_orgs=scheduled.of_orgs,
        described=known.described,
        notes=[*filter(None, [known.note, note]), *([] if visit.org else overview.notes(runtime))],
        total=len(every),
        named=named,
        after=after,
        following=following,
        need_link=lambda job, need: _need_link(visit, job, need),
    )


def _need_link(visit: Visit, job: str, need: Need) -> tuple[str, str]:
    if need.code == "UNSETTLED":
        return "Settle", visit.url("/unsettled", job=job)
    if need.code == "MISSED" and visit.may_change:
        options = dict(zip(need.command[2::2], need.command[3::2], strict=True))
        return "Backfill", visit.url(f"{job_path(job)}/backfill", start=options["--from"], org=options.get("--org"))
    return (
        ("See the run", visit.url(run_path(job, need.run))) if need.run else ("See the job", visit.url(job_path(job)))
    )


def job_page(visit: Visit, job: str) -> Response:
    status, before, org = visit.query.get("status") or None, visit.query.get("before") or None, chosen_org(visit)
    check_names(job=job, run=before)
    if status is not None and status not in list(Status):
        raise HTTPException(400, f"No run has the status {status!r:.80}. Choose one of: {', '.join(Status)}.")
    runtime, known = visit.runtime, catalogue(visit)
    if job not in (every := overview.job_names(runtime, known.described)):
        raise HTTPException(404, f"The stack has no job {job!r:.80}. The overview lists those that it has.")
    runs, older = listing.runs(runtime, job, org=org, status=Status(status) if status else None, before=before)
    scheduled, note = schedules(visit, [job], every, org, of_orgs=_ORGS_SCHEDULES)
    ended = [run for run in reversed(runs) if run.ended_at and run.status is not Status.SKIPPED]
    charts = [
        _chart("Rows done", "busy", ended, lambda run: run.done, number),
        _chart("Rows failed", "bad", ended, lambda run: run.failed, number),
        _chart("Duration", "", ended, lambda run: (run.ended_at - run.created_at).total_seconds(), duration),
    ]
    return visit.render(
        "job.html",
        job=job,
        described=known.described.get(job),
        notes=[*filter(None, [known.note, note])],
        schedules=scheduled.listed,
        unlisted=scheduled.of_orgs.get(job, 0) - _ORGS_SCHEDULES,
        runs=runs,
        charts=charts if len(ended) > 1 else [],
        statuses=list(Status),
        chosen=status,
        org=None if visit.org else org,
        before=before,
        older=older,
    )


def _chart(title: str, tone: str, runs: list[Run], measure: Callable[[Any], float], said: Callable[..., str]) -> Chart:
    most = max(map(measure, runs), default=0)
    heights = [(run, measure(run) and max(2, 100 * measure(run) / most)) for run in runs]
    return Chart(title, tone, said(most), [(run, said(measure(run)), round(height, 1)) for run, height in heights])
