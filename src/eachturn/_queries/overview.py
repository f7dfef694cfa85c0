"""`jobs` and `unsettled`: the whole stack at a glance. Each job costs a few calls, however many runs it has had."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from typing import Any

from eachturn._api.probe import PROBE
from eachturn._effects.unfinished import payments
from eachturn._model.definitions import RUN_TIME_ID, ScheduleReport, fire_event, schedule_report
from eachturn._model.encoding.codec import attributes, digest
from eachturn._model.entries import GUARD, POINTER, MissedFirings, Rank
from eachturn._model.limits import MAX_FOUND
from eachturn._model.run import ACTIVE, Run, Status
from eachturn._queries import health, unsettled
from eachturn._queries.effects import Finding, finding_of
from eachturn._queries.lookup import runs_of, still_missed
from eachturn._queries.next_actions import Advice, backfill_advice, when
from eachturn._queries.parallel import read_each
from eachturn._queries.runs import RunReport
from eachturn._store import legacy
from eachturn._store.runtime import Runtime

_OF_LAST = ("run", "org", "status", "summary", "done", "failed", "progress", "created_at", "ended_at")
_RECENT = 20
_OF_EACH_KIND = 3
_WATCHED = 5
_SCAN_SILENT = timedelta(hours=6)


@dataclass(frozen=True, kw_only=True)
class Need:
    """Something that waits for a person. `command` is the words after `eachturn` that show or mend it."""

    code: str
    text: str
    run: str | None
    command: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class JobState:
    job: str
    schedules: tuple[ScheduleReport, ...]
    last: Run | None
    recent: tuple[Status, ...]
    needs: tuple[Need, ...]

    def fields(self) -> dict[str, Any]:
        record = self.last.attributes() if self.last else None
        last = record and {name: record[name] for name in _OF_LAST}
        return {"job": self.job, "schedules": attributes(self.schedules), "last": last, "needs": attributes(self.needs)}


def jobs(runtime: Runtime, described: Sequence[dict[str, Any]], group: str | None, org: str | None) -> list[JobState]:
    """Every job that is deployed, is scheduled or has run. Without `org`, organisations' own schedules are left out."""
    scheduled, by_job = [], {one["job"]: one for one in described}
    if group:
        scheduled = read_schedules(runtime, group, (one for one in schedule_names(runtime, group) if is_for(one, org)))
    return states(runtime, job_names(runtime, {*by_job, *(one.job for one in scheduled)}), by_job, scheduled, org)


def job_names(runtime: Runtime, known: Collection[str] = ()) -> list[str]:
    """These jobs, and every one that has run."""
    return sorted({*known, *runtime.stores.locks.jobs()} - {PROBE})


def states(
    runtime: Runtime,
    names: Sequence[str],
    described: dict[str, dict[str, Any]],
    scheduled: Sequence[ScheduleReport],
    org: str | None,
) -> list[JobState]:
    watched, missed = defaultdict(list), runtime.stores.log.missed_by_job()
    for job, key in runtime.stores.runs.needing_a_look():
        watched[job].append(key)

    def state(job: str) -> JobState:
        recent = _recent(runtime, job, org)
        keys = sorted(set(watched[job]) - {run.run for run in recent})
        older = (runtime.stores.runs.read(job, key) for key in islice((k for k in keys if "#lane-" not in k), _WATCHED))
        runs = [*recent, *(run for run in older if run and org in (None, run.org))]
        needs = [*_of_runs(runtime, runs), *_of_job(runtime, job, org, runs, missed.get(job, MissedFirings()))]
        if error := described.get(job, {}).get("error"):
            needs.insert(0, _need("JOB_BROKEN", Advice(f"It cannot be loaded. {error}", "check")))
        shown = [run for run in recent if run.has_begun or run.status is Status.SKIPPED]
        # A firing that was skipped must not hide the run in its way.
        last = next((run for run in shown if run.status is not Status.SKIPPED), None)
        last = last if last and last.status in ACTIVE else next(iter(shown), None)
        return JobState(
            job=job,
            schedules=tuple(one for one in scheduled if one.job == job),
            last=last and RunReport(runtime, last).run,
            recent=tuple(run.status for run in recent),
            needs=tuple(needs),
        )

    return read_each(state, names)


def notes(runtime: Runtime) -> list[str]:
    """What would keep trouble from showing."""
    now, beat, scan = runtime.now(), health.last_sweep(runtime), runtime.stores.log.last_scan()
    if beat is None or now - beat > health.OVERDUE:
        return ["The sweep is not running, so dead turns and missed firings go unnoticed. Run `eachturn doctor`."]
    if scan is None or now - scan.until > _SCAN_SILENT:
        return [
            "Missed firings are not looked for. That needs a grant and a variable: run `eachturn sync`, and deploy."
        ]
    return []


def every_unsettled(runtime: Runtime, *, job: str | None, org: str | None) -> list[Finding]:
    return unsettled_in(runtime, [job] if job else runtime.stores.locks.jobs(), org, most=None)


def unsettled_in(runtime: Runtime, names: Iterable[str], org: str | None, *, most: int | None) -> list[Finding]:
    """The jobs' open doubts and unfinished payments, oldest first. `most` limits each sort in each job."""
    lists = read_each(lambda job: _unsettled(runtime, job, org, _recent(runtime, job, org), most=most), names)
    return sorted((one for found in lists for one in found), key=lambda one: one.at)


def unsettled_answer(runtime: Runtime, *, job: str | None, org: str | None) -> dict[str, Any]:
    """As many as Lambda's answer can be sure to hold."""
    found = every_unsettled(runtime, job=job, org=org)
    return {"found": attributes(found[:MAX_FOUND]), "truncated": len(found) > MAX_FOUND}


def schedule_names(runtime: Runtime, group: str) -> list[str]:
    pages = runtime.client("scheduler").get_paginator("list_schedules").paginate(GroupName=group)
    return sorted(pages.search("Schedules[].Name"))


def is_for(name: str, org: str | None) -> bool:
    """Whether the schedule of this name was made for `org` or, with None, for no organisation."""
    return made["org"] == digest(org)[:24] if (made := RUN_TIME_ID.fullmatch(name)) else not org


def read_schedules(runtime: Runtime, group: str, names: Iterable[str]) -> list[ScheduleReport]:
    """Those that start a job. Each costs a call."""
    scheduler = runtime.client("scheduler")

    def read(name: str) -> ScheduleReport | None:
        with suppress(scheduler.exceptions.ResourceNotFoundException):
            definition = scheduler.get_schedule(GroupName=group, Name=name)
            return schedule_report(definition) if fire_event(definition) else None
        return None

    return [report for report in read_each(read, names) if report]


def _recent(runtime: Runtime, job: str, org: str | None) -> list[Run]:
    return list(islice(runs_of(runtime, job, org), _RECENT))


def _need(code: str, advice: Advice) -> Need:
    return Need(code=code, text=advice.text, run=advice.run, command=tuple(advice.words))


def _of_runs(runtime: Runtime, runs: list[Run]) -> Iterable[Need]:
    # A firing stands as its last run does. A retry's key sorts after its run's.
    last = {run.origin: run for run in sorted(runs, key=lambda run: run.run) if not _is_dropped_retry(run)}
    found = defaultdict(list)
    for run in reversed(last.values()):
        if trouble := _trouble(runtime, run):
            found[trouble[0]].append(_need(trouble[0], Advice(trouble[1], "status", run.job, run.run)))
    return [need for needs in found.values() for need in needs[:_OF_EACH_KIND]]


def _is_dropped_retry(run: Run) -> bool:
    return run.parent is not None and run.status is Status.CANCELLED


def _trouble(runtime: Runtime, run: Run) -> tuple[str, str] | None:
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


def _unsettled(runtime: Runtime, job: str, org: str | None, runs: list[Run], *, most: int | None) -> list[Finding]:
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
    guards = (one for one in log.open_in_job(job, GUARD) if org in (None, one.org) and keys.isdisjoint(one.effects))
    doubts += islice(((guard, str(guard.run)) for guard in guards if payments(log, guard)), most)
    return [
        finding_of(entry, key)
        for entry, key in doubts
        if entry.origin not in going or now - entry.at > unsettled.UNDER_WAY
    ]
