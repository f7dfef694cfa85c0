"""Keeps each job's summary up to date, so that `jobs` and `unsettled` need not read the jobs that are idle."""

from datetime import datetime, timedelta

from msgspec.structs import replace

from eachturn._engine.job_errors import explain
from eachturn._model.children import retry_prefix
from eachturn._model.limits import RUN_LIFETIME
from eachturn._model.run import FINISHED, INDEX_LAG, Status, run_key
from eachturn._model.summaries import JobSummary
from eachturn._queries.needs import trouble_of
from eachturn._queries.overview import recent_runs, summary_of
from eachturn._store.runtime import Runtime
from eachturn.errors import StoreUnavailable


def refresh(runtime: Runtime, since: datetime | None, until: float) -> datetime | None:
    """Summarises each job that has changed after `since`, or that has no summary.

    Returns the time up to which the summaries now hold every change. It stays `since` if the work is cut short.
    """
    stores, now = runtime.stores, runtime.now()
    indexed_until = now - INDEX_LAG
    changed, claims, summaries = stores.runs.came_to_rest(since), stores.locks.claims(), stores.summaries.by_job()
    for job, at in stores.runs.came_to_rest(since, troubled=True).items():
        changed[job] = max(at, changed.get(job, at))
    for job in sorted({*changed, *claims, *summaries}):
        changed_at, claim, stored = changed.get(job), claims.get(job, ""), summaries.get(job)
        is_recent = changed_at is not None and changed_at > indexed_until
        has_indexed = stored is not None and stored.has_indexed_old_runs
        # The index may not list the guards and doubts of a recent change yet, so a later sweep takes that job.
        if (is_recent and has_indexed) or (stored and stored.at > now):
            continue
        if stored and stored.lock_claim == claim and (changed_at is None or changed_at <= stored.at - INDEX_LAG):
            continue
        if runtime.clock() >= until:
            return since
        try:
            if not has_indexed:
                _index_old_runs(runtime, job)
            _supersede_mended_runs(runtime, job)
            summary = JobSummary(at=now) if is_recent else summary_of(runtime, job, claim)
            summary = replace(summary, has_indexed_old_runs=True)
        except StoreUnavailable:
            raise
        except Exception as error:
            # A job with a run that cannot be read is not idle. It must not hold up the others' summaries.
            runtime.log.error("summary.failed", job=job, code=explain(error)[0])
            summary = JobSummary(at=now, lock_claim=claim)
        stores.summaries.save_unless_outdated(job, summary)
    return indexed_until


def _index_old_runs(runtime: Runtime, job: str) -> None:
    """Saves again each troubled run that an earlier release stored, which puts it in the index.

    Only the runs due in the last 90 days are searched, since older failed rows can no longer be retried.
    """
    store, oldest = runtime.stores.runs, run_key(runtime.now() - timedelta(seconds=RUN_LIFETIME))
    for run in store.having(job, "status", Status.PARTIAL.value, after=oldest):
        if run.format > 1 or not run.is_troubled:
            continue
        retries = store.starting_with(job, retry_prefix(run))
        if any(one.run > run.run and one.lane is None and one.status in FINISHED for one in retries):
            store.supersede(run)
        else:
            store.change(run, replace)


def _supersede_mended_runs(runtime: Runtime, job: str) -> None:
    """Records that a later run has gone through a run's missed steps, while that later run is among the latest."""
    store = runtime.stores.runs
    listed = store.read_many([key for key in store.troubled() if key[0] == job])
    if missing_steps := [run for run in listed if run.open_missed_steps]:
        latest = recent_runs(runtime, job, None)
        for run in missing_steps:
            if trouble_of(runtime, run, latest) is None:
                store.supersede(run)
