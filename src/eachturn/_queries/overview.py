"""The whole stack at a glance: the `jobs`, `describe` and `unsettled` events.

Each job costs a few calls, however many runs it has had.
"""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from datetime import datetime, timedelta
from itertools import islice, starmap
from typing import Any, TypeVar

import msgspec

from eachturn._api import loader
from eachturn._api.probe import PROBE
from eachturn._engine.guards import calls_under
from eachturn._engine.job_errors import explain
from eachturn._model.encoding.codec import attributes, digest
from eachturn._model.entries import GUARD, POINTER, Entry, MissedFirings, Rank
from eachturn._model.firings import RUN_TIME_ID, ScheduleReport, fire_event, schedule_report
from eachturn._model.limits import MAX_FOUND, STATE_TTL
from eachturn._model.params import schema_of
from eachturn._model.run import ACTIVE, FINISHED, Run, Status
from eachturn._model.starts import stored_data
from eachturn._model.views import Finding, JobOverview, JobReport, Need, Overview, report_of
from eachturn._queries import unsettled
from eachturn._queries.effects import finding_of
from eachturn._queries.lookup import runs_of, still_missed
from eachturn._queries.next_actions import OVERDUE, Advice, backfill_advice, when
from eachturn._queries.runs import RunReader
from eachturn._store import legacy
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent, refusal

T = TypeVar("T")
R = TypeVar("R")

_OF_LAST = ("run", "org", "status", "summary", "done", "failed", "progress", "created_at", "ended_at")
_RECENT = 20
_OF_EACH_KIND = 3
_WATCHED = 5
_ORG_SCHEDULES = 10
_THREADS = 8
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
) -> Overview:
    """Every job that is deployed, is scheduled or has run. Only the jobs of the page asked for are read.

    Without `org`, organisations' own schedules are only counted. For the one job named by `only`, some are listed.
    """
    by_name = {one.job: one for one in described}
    known = job_names(runtime, by_name)
    ids = _schedule_ids(runtime, group) if group else []
    ids_of = _by_job(ids, known)
    # A schedule whose id names no known job has to be read to learn its job.
    scheduled = _read_schedules(runtime, group, (one for one in ids_of[None] if is_for(one, org)))
    every = sorted({*known, *(one.job for one in scheduled)} - {PROBE})
    later = [job for job in every if job > (start or "") and only in (None, job) and matching.lower() in job.lower()]
    names = later[:limit]
    of_orgs = {job: [one for one in ids_of[job] if not (org or is_for(one, None))] for job in names}
    wanted = [one for job in names for one in ids_of[job] if is_for(one, org)]
    scheduled += _read_schedules(runtime, group, wanted + of_orgs.get(only or "", [])[:_ORG_SCHEDULES])
    watched, missed = defaultdict(list), runtime.stores.log.missed_by_job()
    for job, key in runtime.stores.runs.needing_a_look():
        watched[job].append(key)

    def overview_of(job: str) -> JobOverview:
        recent, declared = _recent(runtime, job, org), by_name.get(job)
        keys = sorted(set(watched[job]) - {run.run for run in recent})
        older = (runtime.stores.runs.read(job, key) for key in islice((k for k in keys if "#lane-" not in k), _WATCHED))
        runs = [*recent, *(run for run in older if run and org in (None, run.org))]
        needs = [*_of_runs(runtime, runs), *_of_job(runtime, job, org, runs, missed.get(job, MissedFirings()))]
        if declared and declared.error:
            needs.insert(0, _need("JOB_BROKEN", Advice(f"It cannot be loaded. {declared.error}", "check")))
        shown = [run for run in recent if run.has_begun or run.status is Status.SKIPPED]
        # Prefer an unfinished run to the newer firings that were skipped because of it.
        last = next((run for run in shown if run.status is not Status.SKIPPED), None)
        last = last if last and last.status in ACTIVE else next(iter(shown), None)
        return JobOverview(
            job=job,
            doc=declared.doc if declared else None,
            after=declared.after if declared else (),
            schedules=tuple(one for one in scheduled if one.job == job and org in (None, one.org)),
            org_schedules=len(of_orgs[job]),
            last=report_of(RunReader(runtime, last).run) if last else None,
            recent=tuple(run.status.value for run in recent),
            needs=tuple(needs),
        )

    return Overview(
        jobs=tuple(_in_parallel(overview_of, names)),
        notes=tuple(_notes(runtime)),
        total=len(every),
        next=names[-1] if len(later) > len(names) else None,
    )


def job_names(runtime: Runtime, known: Collection[str] = ()) -> list[str]:
    """These jobs, and every one that has run."""
    return sorted({*known, *runtime.stores.locks.jobs()} - {PROBE})


def _notes(runtime: Runtime) -> list[str]:
    """Warns if the sweep or the missed-firing scan is not running, since trouble would then go unlisted."""
    now, beat, scan = runtime.now(), last_sweep(runtime), runtime.stores.log.last_scan()
    if beat is None or now - beat > OVERDUE:
        return ["The sweep is not running, so dead turns and missed firings go unnoticed. Run `eachturn doctor`."]
    if scan is None or now - scan.until > _SCAN_SILENT:
        return [
            "Missed firings are not looked for. That needs a grant and a variable: run `eachturn sync`, and deploy."
        ]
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
    names = runtime.stores.locks.jobs() if jobs is None else jobs
    lists = _in_parallel(lambda job: _unsettled(runtime, job, org, _recent(runtime, job, org), most=limit), names)
    first = sorted((one for found in lists for one in found), key=lambda one: one[0].at)[:limit]
    return _in_parallel(lambda one: finding_of(runtime, *one), first)


def unsettled_answer(runtime: Runtime, *, job: str | None, org: str | None) -> dict[str, Any]:
    """The `unsettled` event. It lists no more than is sure to fit in Lambda's answer."""
    found = every_unsettled(runtime, [job] if job else None, org, None)
    return {"found": attributes(found[:MAX_FOUND]), "truncated": len(found) > MAX_FOUND}


def _schedule_ids(runtime: Runtime, group: str) -> list[str]:
    pages = runtime.client("scheduler").get_paginator("list_schedules").paginate(GroupName=group)
    return sorted(pages.search("Schedules[].Name"))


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


def _read_schedules(runtime: Runtime, group: str | None, names: Iterable[str]) -> list[ScheduleReport]:
    """Reads these schedules, one call for each, and leaves out any that starts no job."""
    if not group:
        return []
    scheduler = runtime.client("scheduler")

    def read(name: str) -> ScheduleReport | None:
        with suppress(scheduler.exceptions.ResourceNotFoundException):
            definition = scheduler.get_schedule(GroupName=group, Name=name)
            return schedule_report(definition) if fire_event(definition) else None
        return None

    return [report for report in _in_parallel(read, names) if report]


def _in_parallel(read: Callable[[T], R], items: Iterable[T]) -> list[R]:
    with ThreadPoolExecutor(_THREADS) as pool:
        return [future.result() for future in [pool.submit(copy_context().run, read, item) for item in items]]


def _recent(runtime: Runtime, job: str, org: str | None) -> list[Run]:
    return list(islice(runs_of(runtime, job, org), _RECENT))


def _need(code: str, advice: Advice) -> Need:
    return Need(code=code, text=advice.text, run=advice.run, command=tuple(advice.words))


def _of_runs(runtime: Runtime, runs: list[Run]) -> Iterable[Need]:
    # Judge each firing by its last run. A retry's key sorts after that of the run that it retries.
    last = {run.origin: run for run in sorted(runs, key=lambda run: run.run) if not _is_dropped_retry(run)}
    found = defaultdict(list)
    for run in reversed(last.values()):
        if trouble := _trouble(runtime, run, runs):
            found[trouble[0]].append(_need(trouble[0], Advice(trouble[1], "status", run.job, run.run)))
    return [need for needs in found.values() for need in needs[:_OF_EACH_KIND]]


def _is_dropped_retry(run: Run) -> bool:
    return run.parent is not None and run.status is Status.CANCELLED


def _has_run_again(run: Run, runs: list[Run]) -> bool:
    """Whether a new run with the same inputs has started since this one, and has gone through every step."""
    later = (one for one in runs if one.parent is None and one.created_at >= run.created_at)
    return any(one.status in FINISHED and one.origin != run.origin and one.inputs == run.inputs for one in later)


def _trouble(runtime: Runtime, run: Run, runs: list[Run]) -> tuple[str, str] | None:
    if run.status is Status.STOPPED:
        return "STOPPED", f"A run stopped with {run.error.code if run.error else 'an error'}: {run.summary}."
    if run.status is Status.PAUSED:
        return "PAUSED", f"A run has been paused since {when(run.paused_at or run.updated_at)}."
    if run.status in ACTIVE and run.stuck:
        return "STUCK", f"A run is stuck. {run.stuck.message}"
    if run.status in ACTIVE and run.alerts:
        return "LATE", f"A run has been going since {when(run.created_at)}, which is too long."
    if run.status is Status.PARTIAL and (left := run.failed - run.dismissed) > 0 and run.expires_at > runtime.now():
        return "FAILED_ROWS", f"{left:,} {'row has' if left == 1 else 'rows have'} failed."
    if run.status in FINISHED and run.open_missed_steps and not _has_run_again(run, runs):
        return "MISSED_STEPS", f"After a retry, these steps have missed rows: {', '.join(run.missed_steps)}."
    if run.notice_error:
        return "NOT_TOLD", run.notice_error
    return None


def _of_job(runtime: Runtime, job: str, org: str | None, runs: list[Run], told: MissedFirings) -> Iterable[Need]:
    missed = [one for one in reversed(told.firings) if org in (None, one.org)]
    for firing in missed[:_OF_EACH_KIND]:
        if still_missed(runtime, job, firing):
            yield _need("MISSED", backfill_advice(job, firing))
    if found := _unsettled(runtime, job, org, runs, most=_OF_EACH_KIND):
        said = f"{len(found):,} or more" if len(found) >= _OF_EACH_KIND else str(len(found))
        said += " call is" if len(found) == 1 else " calls are"
        yield _need("UNSETTLED", Advice(f"{said} in doubt or unfinished.", "unsettled", job))


def _unsettled(
    runtime: Runtime, job: str, org: str | None, runs: list[Run], *, most: int | None
) -> list[tuple[Entry, str | None]]:
    """Up to `most` doubts and as many unfinished rows, each with the key of its run."""
    log, now = runtime.stores.log, runtime.now()
    # A firing is listed under its job only once it has been reviewed.
    origins: dict[str, str | None] = {
        run.origin: run.first_run for run in runs if run.doubted_at or legacy.has_unlisted_doubts(run)
    }
    pointers = (one for one in log.open_in_job(job, POINTER) if one.expires > now.timestamp())
    origins |= {one.origin: one.run for one in pointers if org in (None, one.org)}
    going = {run.origin for run in runs if run.is_going}
    # A firing stays listed after SES has confirmed its doubts, so only the doubts themselves are counted.
    listed = (
        (entry, key)
        for origin, key in origins.items()
        for entry in log.entries(origin, up_to=Rank.UNSETTLED, each_shard=most)
    )
    doubts = list(islice(listed, most))
    keys = {entry.key for entry, _ in doubts}
    guards = (one for one in log.open_in_job(job, GUARD) if org in (None, one.org))
    # A row with a call in doubt is listed once, by that call.
    unfinished = (one for one in guards if (calls := calls_under(log, one)) and keys.isdisjoint(c.key for c in calls))
    doubts += islice(((guard, str(guard.run)) for guard in unfinished), most)
    return [(entry, key) for entry, key in doubts if entry.origin not in going or now - entry.at > unsettled.UNDER_WAY]
