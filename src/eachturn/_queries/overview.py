"""The whole stack at a glance: the `jobs`, `describe` and `unsettled` events.

An idle job is listed from the summary that the sweep keeps. Any other costs a few calls: its latest runs, and in
one batch the older ones that the index lists.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from itertools import chain, islice, starmap
from typing import Any

import msgspec

from eachturn._api import loader
from eachturn._engine.job_errors import explain
from eachturn._model.encoding.codec import attributes, digest
from eachturn._model.entries import GUARD, MissedFirings
from eachturn._model.firings import ORG_SCHEDULES, RUN_TIME_ID, Definition, ScheduleReport, fire_event, schedule_report
from eachturn._model.jobs import PROBE
from eachturn._model.limits import MAX_FOUND, STATE_TTL
from eachturn._model.params import schema_of
from eachturn._model.run import ACTIVE, Run, Status, Trigger
from eachturn._model.starts import stored_data
from eachturn._model.summaries import JobSummary
from eachturn._model.views import BackfillReport, Finding, JobOverview, JobReport, Overview, report_of
from eachturn._parallel import Readers, in_parallel
from eachturn._queries import needs
from eachturn._queries.effects import findings_of
from eachturn._queries.lookup import runs_of
from eachturn._queries.next_actions import OVERDUE
from eachturn._queries.runs import RunReader
from eachturn._store import starts
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent, refusal

_OF_LAST = ("run", "org", "status", "summary", "done", "failed", "progress", "created_at", "ended_at")
_RECENT = 20
_SCHEDULES_PAGE = 100
_SCAN_SILENT = timedelta(hours=6)


def describe(runtime: Runtime, *, job: str | None, handler: str | None, data: Any) -> dict[str, Any]:
    """The `describe` event: what each job declares in its code."""
    if (name := handler or job) is None:
        if data is not msgspec.UNSET:
            raise BadEvent("The describe event has `data` and no `job`. Name the job whose data it is.")
        return {"jobs": [_described(runtime, name) for name in loader.names(runtime) if _may_be_a_job(runtime, name)]}
    loader.require(runtime, name)
    described = _described(runtime, name) | {"job": job or name}
    if described["error"]:
        raise refusal("JOB_BROKEN", f"The job {name!r} cannot be loaded. {described['error']}", "Fix it, and deploy.")
    if data is not msgspec.UNSET:
        stored_data(data)
        loader.load(runtime, name).parameters(data, job or name)
    return {"jobs": [described]}


def _may_be_a_job(runtime: Runtime, name: str) -> bool:
    """A module that jobs only import is left out. One that cannot be imported is listed, with its error."""
    try:
        return loader.has_handler(runtime, name)
    except (Exception, SystemExit):
        return not name.startswith("_")


def _described(runtime: Runtime, name: str) -> dict[str, Any]:
    try:
        spec = loader.load(runtime, name)
        declared, module = spec.declaration, sys.modules[f"{runtime.settings.app}.jobs.{name}"]
        return {
            "job": name,
            "doc": inspect.cleandoc(spec.handler.__doc__ or module.__doc__ or "") or None,
            "params": declared.params and schema_of(declared.params),
            "schedules": [
                {"expression": one.aws_expression, "tz": one.tz, "data": one.data} for one in declared.schedules
            ],
            "after": list(declared.after),
            "has_overlap_key": declared.overlap_key is not None,
            "error": None,
        }
    except (Exception, SystemExit) as error:
        return {
            "job": name,
            "doc": None,
            "params": None,
            "schedules": [],
            "after": [],
            "has_overlap_key": False,
            "error": ": ".join(explain(error)),
        }


def jobs_answer(runtime: Runtime, *, org: str | None) -> dict[str, Any]:
    """The `jobs` event."""
    described = msgspec.convert(describe(runtime, job=None, handler=None, data=msgspec.UNSET)["jobs"], list[JobReport])
    found = jobs(runtime, described, runtime.settings.schedule_group, org)
    listed = [
        {
            "job": one.job,
            "schedules": attributes(one.schedules),
            "last": one.last and {name: one.last.record[name] for name in _OF_LAST},
            "needs": attributes(one.needs),
        }
        for one in found.jobs
    ]
    return {"jobs": listed, "notes": list(found.notes)}


def jobs(
    runtime: Runtime,
    described: Sequence[JobReport],
    group: str | None,
    org: str | None,
    *,
    only: str | None = None,
    matching: str = "",
    start: str | None = None,
    limit: int | None = None,
    skip_schedules: int = 0,
) -> Overview:
    """Every job that is deployed, is scheduled or has run. Only the jobs of the page asked for are read.

    Without `org`, organisations' own schedules are only counted. For the one job named by `only`, ten are listed,
    after the first `skip_schedules`.
    """
    by_name = {one.job: one for one in described}
    with Readers() as readers:
        listing = readers.start(_list_schedules, runtime, group) if group else None
        notes, watching = readers.start(_notes, runtime), readers.start(_watched, runtime)
        claims, missed = runtime.stores.locks.claims(), runtime.stores.log.missed_by_job()
    listed, watched = listing.result() if listing else {}, watching.result()
    known = {*by_name, *claims} - {PROBE}
    ids_of = _by_job(sorted(listed), known)
    # A schedule whose id names no known job has to be read to learn its job.
    scheduled = _read_schedules(runtime, group, [listed[one] for one in ids_of[None] if is_for(one, org)])
    every = sorted({*known, *(one.job for one in scheduled)} - {PROBE})
    matched = [job for job in every if only in (None, job) and matching.lower() in job.lower()]
    later = [job for job in matched if job > (start or "")]
    names = later[:limit]
    of_orgs = {job: [one for one in ids_of[job] if not (org or is_for(one, None))] for job in names}
    wanted = [one for job in names for one in ids_of[job] if is_for(one, org)]
    wanted += of_orgs.get(only or "", [])[skip_schedules : skip_schedules + ORG_SCHEDULES]
    with Readers() as readers:
        reading = readers.start(_read_schedules, runtime, group, [listed[one] for one in wanted])
        # A summary covers every organisation, and one job is quicker to read than the summaries are to check.
        idle = _idle(runtime, names, claims, watched) if org is None and len(names) > 1 else {}
        last_keys = [(job, key) for job in names if job in idle and (key := idle[job].last)]
        last_runs = {run.job: run for run in runtime.stores.runs.read_many(last_keys)}
    scheduled += reading.result()

    def overview_of(job: str) -> JobOverview:
        declared, runs = by_name.get(job), []
        if summary := idle.get(job):
            statuses, empty, last = summary.recent, summary.empty, last_runs.get(job)
        else:
            recent = recent_runs(runtime, job, org)
            keys = [(job, key) for key in set(watched[job]) - {run.run for run in recent} if "#lane-" not in key]
            older = (run for run in runtime.stores.runs.read_many(keys) if org in (None, run.org))
            runs = sorted([*recent, *older], key=lambda run: run.run, reverse=True)
            statuses, empty, last = tuple(run.status for run in recent), _empty(recent), _last(runtime, runs)
        error = declared.error if declared else None
        # An idle job's first run is shown from its own record, which costs no call.
        is_plain = summary and last and last.parent is None
        return JobOverview(
            job=job,
            doc=declared.doc if declared else None,
            after=declared.after if declared else (),
            schedules=tuple(one for one in scheduled if one.job == job and org in (None, one.org)),
            org_schedules=len(of_orgs[job]),
            last=(report_of(last) if is_plain else RunReader(runtime, last).report()) if last else None,
            recent=tuple(status.value for status in statuses),
            empty=empty,
            needs=needs.of_job(runtime, job, org, None if summary else runs, missed.get(job, MissedFirings()), error),
            backfills=tuple(_backfills(runtime, runs)),
        )

    return Overview(
        jobs=tuple(in_parallel(overview_of, names)),
        notes=tuple(notes.result()),
        total=len(every),
        matched=len(matched),
        next=names[-1] if len(later) > len(names) else None,
    )


def _last(runtime: Runtime, runs: list[Run]) -> Run | None:
    """The run to show as a job's latest, of these runs, newest first.

    An unfinished run goes before an ended one, and a run for all rows before a trial of some. A skipped firing is shown
    only if the run that it was skipped for is gone.
    """
    begun = [run for run in runs if run.has_begun and run.status is not Status.SKIPPED]
    skipped = next((run for run in runs if run.status is Status.SKIPPED), None)
    if not begun and skipped and skipped.behind:
        blocker = runtime.stores.runs.read(skipped.job, skipped.behind)
        begun = [blocker] if blocker and skipped.org in (None, blocker.org) else []
    return min(begun, key=lambda run: (run.status not in ACTIVE, run.is_for_some_rows), default=skipped)


def _empty(runs: list[Run]) -> tuple[int, ...]:
    return tuple(place for place, run in enumerate(runs) if run.found_no_rows)


def _backfills(runtime: Runtime, runs: list[Run]) -> Iterator[BackfillReport]:
    """The backfills that are under way, each found by its unfinished run."""
    for run in runs:
        if run.trigger is Trigger.BACKFILL and run.status in starts.UNFINISHED:
            standing = starts.backfill_progress(runtime, run.job, run.org)
            if standing["current"] == run.run:
                yield BackfillReport(job=run.job, org=run.org, firings=(), **standing)


def _watched(runtime: Runtime) -> defaultdict[str, list[str]]:
    """The keys of each job's runs that are unfinished, have stopped, or have left rows undone."""
    watched = defaultdict(list)
    for job, key in chain(runtime.stores.runs.needing_a_look(), runtime.stores.runs.troubled()):
        watched[job].append(key)
    return watched


def summary_of(runtime: Runtime, job: str, lock_claim: str) -> JobSummary:
    """Reads a job as a listing does. `lock_claim` must have been read before this call."""
    stores, now = runtime.stores, runtime.now()
    recent = recent_runs(runtime, job, None)
    if (
        any(run.watch_at for run in recent)
        or any(needs.troubles(runtime, recent))
        # A guard with no call under it is not listed, but it will be once its calls' entries have expired.
        or any(stores.log.open_in_job(job, GUARD))
        or any(needs.doubts_of(runtime, job, None, recent, most=1))
    ):
        return JobSummary(at=now, lock_claim=lock_claim)
    last = _last(runtime, recent)
    return JobSummary(
        at=now,
        lock_claim=lock_claim,
        is_idle=True,
        recent=tuple(run.status for run in recent),
        empty=_empty(recent),
        last=last.run if last else None,
        holds_until=min(filter(None, map(stores.runs.deletion_time, recent)), default=None),
    )


def _idle(
    runtime: Runtime, jobs: Collection[str], claims: Mapping[str, str], watched: Collection[str]
) -> dict[str, JobSummary]:
    """The summaries of at least those of `jobs` that were idle, and have not changed since.

    `watched` must be read before this call, so that a run which ends in between is found in one list or the other.
    """
    beat = runtime.stores.log.last_beat()
    if beat is None or beat.summarised_until is None:
        return {}
    changed = {*watched, *runtime.stores.runs.came_to_rest(beat.summarised_until)}
    return {
        job: summary
        for job, summary in runtime.stores.summaries.by_job(jobs).items()
        if summary.is_idle and job not in changed and summary.lock_claim == claims.get(job, "")
        if summary.holds_until is None or runtime.clock() < summary.holds_until
    }


def job_names(runtime: Runtime) -> list[str]:
    """Every job that has run."""
    return sorted({*runtime.stores.locks.jobs()} - {PROBE})


def _notes(runtime: Runtime) -> list[str]:
    """Warns if the sweep or the missed-firing scan is not running, since trouble would then go unlisted."""
    now, beat, scan = runtime.now(), last_sweep(runtime), runtime.stores.log.last_scan()
    if beat is None or now - beat > OVERDUE:
        return ["Runs that crash or never start are going unnoticed. Run `eachturn doctor` to find out why."]
    if scan is None or now - scan.until > _SCAN_SILENT:
        return ["Missed runs are not looked for. That needs a grant and a variable: run `eachturn sync`, and deploy."]
    return []


def last_sweep(runtime: Runtime) -> datetime | None:
    beat = runtime.stores.log.last_beat()
    return beat.at if beat else None


def overdue_runs(runtime: Runtime) -> list[tuple[str, str]]:
    """The job and key of each run that the sweep should have looked at by now."""
    return list(runtime.stores.runs.due(runtime.now() - OVERDUE))


def stopped_runs(runtime: Runtime) -> list[Run]:
    """The runs that wait for an operator: those that have stopped, and those that are stuck."""
    store = runtime.stores.runs
    # A stopped run whose owner has not been told, or whose journal is kept, is still listed as due, at some later time.
    keys = dict.fromkeys([*store.stopped(), *store.due(runtime.now() + timedelta(seconds=STATE_TTL))])
    return [
        run
        for run in starmap(store.read, keys)
        if run and run.lane is None and (run.stuck or run.status is Status.STOPPED)
    ]


def every_unsettled(runtime: Runtime, jobs: Sequence[str] | None, org: str | None, limit: int | None) -> list[Finding]:
    """The open doubts and unfinished rows of these jobs, or of all, oldest first."""
    if jobs is None:
        claims = runtime.stores.locks.claims()
        idle = _idle(runtime, claims, claims, _watched(runtime)) if org is None else {}
        jobs = [job for job in claims if job not in idle]
    lists = in_parallel(
        lambda job: needs.unsettled_of(runtime, job, org, recent_runs(runtime, job, org), most=limit), jobs
    )
    first = sorted((one for found in lists for one in found), key=lambda one: one[0].at)[:limit]
    return list(findings_of(runtime, first))


def unsettled_answer(runtime: Runtime, *, job: str | None, org: str | None) -> dict[str, Any]:
    """The `unsettled` event. It lists no more than is sure to fit in Lambda's answer."""
    found = every_unsettled(runtime, [job] if job else None, org, None)
    return {"found": attributes(found[:MAX_FOUND]), "truncated": len(found) > MAX_FOUND}


def _list_schedules(runtime: Runtime, group: str) -> dict[str, Definition]:
    """Each schedule's state and time of change, by its id. Scheduler does not list its expression or its event."""
    paginator = runtime.client("scheduler").get_paginator("list_schedules")
    pages = paginator.paginate(GroupName=group, PaginationConfig={"PageSize": _SCHEDULES_PAGE})
    return {one["Name"]: one for page in pages for one in page["Schedules"]}


def _by_job(ids: Iterable[str], jobs: Collection[str]) -> defaultdict[str | None, list[str]]:
    """Groups schedule ids by the job that each names, without reading them. The others are under None."""
    by_digest, grouped = {digest(job)[:8]: job for job in jobs}, defaultdict[str | None, list[str]](list)
    for one in sorted(ids, key=lambda one: bool(RUN_TIME_ID.fullmatch(one))):
        if RUN_TIME_ID.fullmatch(one):
            grouped[by_digest.get(one.split(".")[1][-8:])].append(one)
        else:
            grouped[job if (job := one.partition(".")[0]) in jobs else None].append(one)
    return grouped


def is_for(name: str, org: str | None) -> bool:
    """Whether the schedule of this name was made for `org` or, with None, for no organisation."""
    return made["org"] == digest(org)[:24] if (made := RUN_TIME_ID.fullmatch(name)) else not org


def _read_schedules(runtime: Runtime, group: str | None, listed: Sequence[Definition]) -> list[ScheduleReport]:
    """Reads these schedules, and leaves out any that starts no job. Each costs a call, unless its copy still holds."""
    if not listed:
        return []
    scheduler = runtime.client("scheduler")
    copies = runtime.stores.summaries.schedules({one["Name"] for one in listed}) if len(listed) > 1 else {}

    def read(one: Definition) -> ScheduleReport | None:
        with suppress(scheduler.exceptions.ResourceNotFoundException):
            if (copy := copies.get(one["Name"])) and copy.matches(one):
                definition = copy.definition(one)
            else:
                definition = scheduler.get_schedule(GroupName=group, Name=one["Name"])
            return schedule_report(definition) if fire_event(definition) else None
        return None

    return [report for report in in_parallel(read, listed) if report]


def recent_runs(runtime: Runtime, job: str, org: str | None) -> list[Run]:
    return list(islice(runs_of(runtime, job, org), _RECENT))
