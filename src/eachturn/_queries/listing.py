"""Jobs and runs a page at a time, so that a page costs the same however large the stack is."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import chain
from typing import NamedTuple

from eachturn._model.definitions import RUN_TIME_ID, ScheduleReport
from eachturn._model.encoding.codec import digest
from eachturn._model.run import Run, Status
from eachturn._queries import overview
from eachturn._queries.runs import RunReport
from eachturn._store import starts
from eachturn._store.runtime import Runtime

JOBS_A_PAGE = 10
RUNS_A_PAGE = 25
# An organisation's runs are read one by one, so a search for a status gives up after this many.
_MOST_LOOKED_AT = 50


def page_of(jobs: Sequence[str], after: str) -> tuple[list[str], str | None]:
    """The jobs of one page, and the `after` of the next."""
    later = [job for job in jobs if job > after]
    return later[:JOBS_A_PAGE], later[JOBS_A_PAGE - 1] if len(later) > JOBS_A_PAGE else None


class Scheduled(NamedTuple):
    listed: list[ScheduleReport]
    # For someone who is held to no organisation: how many schedules each job has for organisations.
    of_orgs: dict[str, int]


def schedules(
    runtime: Runtime, group: str, jobs: Collection[str], org: str | None, *, known: Collection[str], of_orgs: int
) -> Scheduled:
    """These jobs' schedules for `org`. With None, those for all, and up to `of_orgs` of each job's for organisations.

    `known` is every job of the stack.
    """
    names = overview.schedule_names(runtime, group)
    made = [name for name in names if RUN_TIME_ID.fullmatch(name)]
    by_job = {job: [name for name in made if mark in name] for job in jobs for mark in [f"-{digest(job)[:8]}."]}
    # One that was written by hand may have any name.
    wanted = [name for name in {*names} - {*made} if (job := name.partition(".")[0]) in jobs or job not in known]
    wanted = [name for name in chain(sorted(wanted), *by_job.values()) if overview.is_for(name, org)]
    others = {job: [name for name in own if not overview.is_for(name, None)] for job, own in by_job.items() if not org}
    wanted += (name for own in others.values() for name in own[:of_orgs])
    found = overview.read_schedules(runtime, group, wanted)
    listed = [one for one in found if one.job in jobs and (one.org == org or (org is None and of_orgs))]
    return Scheduled(listed, {job: len(own) for job, own in others.items()})


def runs(
    runtime: Runtime, job: str, *, org: str | None, status: Status | None = None, before: str | None = None
) -> tuple[list[Run], str | None]:
    """One page of the job's runs, newest first, and the `before` of the next."""
    store = runtime.stores.runs
    if org is not None:
        # A run comes with all its retries, of which the page before may have had some.
        found = (run for run in starts.newest_first(runtime, job, org, before=before) if not before or run.run < before)
    else:
        having = ("status", status) if status else ("lane", None)
        found = (run for run in store.having(job, *having, before=before) if run.lane is None)
    page: list[Run] = []
    for looked_at, run in enumerate(found, 1):
        if status in (None, run.status):
            if len(page) == RUNS_A_PAGE:
                return page, page[-1].run
            page.append(RunReport(runtime, run).run)
        if looked_at == _MOST_LOOKED_AT:
            return page, run.run
    return page, None
