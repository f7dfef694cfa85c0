"""The overview, a job's page, and its schedules and backfills."""

import hashlib
import time
from collections.abc import Callable
from datetime import date, datetime
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple, cast, get_args

from starlette.exceptions import HTTPException
from starlette.responses import Response

from eachturn import JobReport, Need, Report
from eachturn._model.firings import ORG_SCHEDULES
from eachturn._model.views import RunStatus
from eachturn._parallel import Readers
from eachturn.console._paging import by_number, page_number
from eachturn.console._request import Visit
from eachturn.console._templates import duration, job_path, number, run_path
from eachturn.errors import NoAnswer, Refused, counted

JOBS_A_PAGE = 10

_KEPT_SECONDS = 60


class Catalogue(NamedTuple):
    """The deployed jobs. If the function could not be invoked, as with a reader's credentials, `note` says why."""

    jobs: list[JobReport]
    note: str | None
    read_at: float


def catalogue(visit: Visit) -> Catalogue:
    """Invokes the function for each page load, and at most once a minute for live updates."""
    state = visit.request.app.state
    kept: Catalogue | None = getattr(state, "catalogue", None)
    if kept and visit.is_update and 0 <= time.time() - kept.read_at < _KEPT_SECONDS:
        return kept
    try:
        kept = Catalogue(visit.client.jobs(), None, time.time())
    except (NoAnswer, Refused) as error:
        kept = Catalogue([], f"Descriptions, and jobs that have never run, are not shown. {error}", time.time())
    state.catalogue = kept
    return kept


def followers(visit: Visit, job: str) -> list[str]:
    """The jobs that run when one of this job's firings completes."""
    return [one.job for one in catalogue(visit).jobs if job in one.after]


class Chart(NamedTuple):
    """Each bar is a run, its value in words, and its height out of 100."""

    title: str
    tone: str
    most: str
    bars: list[tuple[Report, str, float]]


def overview_page(visit: Visit) -> Response:
    known, named, after = catalogue(visit), visit.query.get("name", "").strip(), visit.query.get("after", "")
    overview = visit.client.overview(org=visit.org, matching=named, start=after, limit=JOBS_A_PAGE, jobs=known.jobs)
    needs = [(one.job, need) for one in overview.jobs for need in one.needs]
    return visit.render(
        "overview.html",
        overview=overview,
        # The overview's notes are about the whole stack.
        notes=[*filter(None, [known.note]), *(() if visit.org else overview.notes)],
        needs=sorted(needs, key=lambda one: one[1].rank),
        named=named,
        after=after,
        need_link=lambda job, need: _need_link(visit, job, need),
    )


def _need_link(visit: Visit, job: str, need: Need) -> tuple[str, str]:
    if need.code == "UNSETTLED":
        return "Check", visit.url("/unsettled", job=job)
    if need.code == "MISSED" and visit.may_change:
        # Each word of the command leads to the next, so an option leads to its value.
        options = dict(pairwise(need.command))
        return "Backfill", visit.url(f"{job_path(job)}/backfill", start=options["--from"], org=options.get("--org"))
    if need.run is None:
        return "See the job", visit.url(job_path(job))
    return "See the newest" if need.runs[1:] else "See the run", visit.url(run_path(job, need.run))


def job_page(visit: Visit, job: str) -> Response:
    status, before, org = visit.query.get("status") or None, visit.query.get("before") or None, visit.chosen_org
    if status is not None and status not in (statuses := get_args(RunStatus)):
        raise HTTPException(400, f"No run has the status {status!r:.80}. Choose one of: {', '.join(statuses)}.")
    with Readers() as readers:
        list_runs = partial(visit.client.runs_page, job, org=org, status=cast(RunStatus, status), start=before)
        listing, known = readers.start(list_runs), catalogue(visit)
        read = partial(visit.client.overview, job, org=org, jobs=known.jobs)
        overview = read(skip_schedules=(skipped := ORG_SCHEDULES * (page_number(visit, "schedules") - 1)))
    runs = listing.result()
    if not overview.jobs:
        raise HTTPException(404, f"The stack has no job {job!r:.80}. The overview lists those that it has.")
    of_orgs = by_number(visit, range(overview.jobs[0].org_schedules), size=ORG_SCHEDULES, field="schedules")
    # A page past the end shows the last one.
    if of_orgs.before != skipped:
        overview = read(skip_schedules=of_orgs.before)
    ended = [run for run in reversed(runs.items) if run.ended_at and run.status != "skipped"]
    charts = [
        _chart("Rows done", "busy", ended, lambda run: run.done, number),
        _chart("Rows failed", "bad", ended, lambda run: run.failed, number),
        _chart("Duration", "", ended, lambda run: (run.ended_at - run.created_at).total_seconds(), duration),
    ]
    return visit.render(
        "job.html",
        job=job,
        described=next((one for one in known.jobs if one.job == job), None),
        notes=[*filter(None, [known.note]), *(() if visit.org else overview.notes)],
        schedules=overview.jobs[0].schedules,
        backfills=overview.jobs[0].backfills,
        of_orgs=of_orgs,
        runs=runs.items,
        charts=charts if len(ended) > 1 else [],
        statuses=get_args(RunStatus),
        chosen=status,
        org=None if visit.org else org,
        before=before,
        older=runs.next,
        total=runs.total,
    )


def _chart(
    title: str, tone: str, runs: list[Report], measure: Callable[[Any], float], said: Callable[..., str]
) -> Chart:
    most = max(map(measure, runs), default=0)
    heights = [(run, measure(run) and max(2, 100 * measure(run) / most)) for run in runs]
    return Chart(title, tone, said(most), [(run, said(measure(run)), round(height, 1)) for run, height in heights])


def pause(visit: Visit, job: str) -> Response:
    org = visit.chosen_org
    visit.client.schedules.pause(job, org=org, name=visit.form.get("name"))
    visit.log("schedule.paused", job)
    return visit.redirect(job_path(job), notice="The schedule is off. A run under way goes on.", org=_shown(visit, org))


def resume(visit: Visit, job: str) -> Response:
    org, name = visit.chosen_org, visit.given.get("name")
    schedule = visit.client.schedules.get(job, org=org, name=name)
    shown = hashlib.sha256(repr((schedule.expression, schedule.tz, schedule.params)).encode()).hexdigest()[:12]
    if visit.is_asking or visit.form.get("shown") != shown:
        status = 200 if visit.is_asking else 409
        return visit.render("schedule_on.html", status=status, job=job, schedule=schedule, shown=shown)
    visit.client.schedules.resume(job, org=org, name=name)
    visit.log("schedule.resumed", job)
    return visit.redirect(job_path(job), notice="The schedule is on.", org=_shown(visit, org))


def backfill(visit: Visit, job: str) -> Response:
    org, name, errors = visit.chosen_org, visit.given.get("name") or None, {}
    days: dict[str, date] = {}
    for field in ("start", "end"):
        try:
            if text := visit.given.get(field, "").strip():
                days[field] = datetime.fromisoformat(text) if "T" in text else date.fromisoformat(text)
        except ValueError:
            errors[field] = "Give a date, such as 2026-12-25."
    plan, again = None, "again" in visit.given
    if "start" in days and not errors:
        try:
            send = partial(
                visit.client.backfill, job, days["start"], days.get("end"), org=org, schedule=name, again=again
            )
            plan = send(dry_run=True)
            if not visit.is_asking and plan.warning and "force" not in visit.form:
                errors[""] = "Nothing was started. Read the warning below, and tick “Go ahead all the same”."
            elif not visit.is_asking:
                plan = send(by=visit.by)
        except Refused as error:
            errors[""] = str(error)
    if plan and not visit.is_asking and not errors:
        visit.log("backfill.started", job)
        notice = f"The backfill of {counted(sum(one.missing for one in plan.firings), 'run')} has begun."
        return visit.redirect(job_path(job), notice=notice, org=_shown(visit, org))
    return visit.render(
        "backfill.html",
        status=422 if errors else 200,
        job=job,
        org=org,
        name=name,
        errors=errors,
        plan=plan,
        again=again,
        followers=followers(visit, job) if plan else [],
        standing=plan or visit.client.get_backfill(job, org=org),
    )


def cancel_backfill(visit: Visit, job: str) -> Response:
    """Drops the firings that have not begun. A run that has begun is stopped only if the answer names it."""
    client, org = visit.client, visit.chosen_org
    standing = client.get_backfill(job, org=org)
    if not (standing.current or standing.pending):
        return visit.redirect(job_path(job), notice="The backfill has already ended.", org=_shown(visit, org))
    if visit.is_asking:
        run = client.get(job, standing.current, org=org) if standing.current else None
        return visit.render("backfill_cancel.html", job=job, standing=standing, run=run)
    dropped, fate = client.cancel_backfill(job, org=org, let_run_finish=True), ""
    # No run can follow the present one now, so it is safe to decide about that one.
    if current := client.get_backfill(job, org=org).current:
        run, fate = client.get(job, current, org=org), " Its present run is left to finish."
        if not run.begun or visit.form.get("stop") == current:
            client.cancel(run, org=org, by=visit.by)
            fate = " Its present run is cancelled too."
    visit.log("backfill.cancelled", job)
    notice = f"The backfill is cancelled, and {counted(dropped, 'run')} dropped.{fate}"
    return visit.redirect(job_path(job), notice=notice, org=_shown(visit, org))


def _shown(visit: Visit, org: str | None) -> str | None:
    return None if visit.org else org
