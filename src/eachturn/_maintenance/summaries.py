"""Keeps each job's summary up to date, so that `jobs` and `unsettled` need not read the jobs that are idle."""

from datetime import datetime

from eachturn._engine.job_errors import explain
from eachturn._model.run import INDEX_LAG
from eachturn._model.summaries import JobSummary
from eachturn._queries.overview import summary_of
from eachturn._store.runtime import Runtime
from eachturn.errors import StoreUnavailable


def refresh(runtime: Runtime, since: datetime | None, until: float) -> datetime | None:
    """Summarises each job that has changed after `since`, or that has no summary.

    Returns the time up to which the summaries now hold every change. It stays `since` if the work is cut short.
    """
    stores, now = runtime.stores, runtime.now()
    indexed_until = now - INDEX_LAG
    changed, claims, summaries = stores.runs.came_to_rest(since), stores.locks.claims(), stores.summaries.by_job()
    for job in sorted({*changed, *claims, *summaries}):
        changed_at, claim, stored = changed.get(job), claims.get(job, ""), summaries.get(job)
        # The index may not list the guards and doubts of a recent change yet, so a later sweep takes that job.
        if (changed_at and changed_at > indexed_until) or (stored and stored.at > now):
            continue
        if stored and stored.lock_claim == claim and (changed_at is None or changed_at <= stored.at - INDEX_LAG):
            continue
        if runtime.clock() >= until:
            return since
        try:
            summary = summary_of(runtime, job, claim)
        except StoreUnavailable:
            raise
        except Exception as error:
            # A job with a run that cannot be read is not idle. It must not hold up the others' summaries.
            runtime.log.error("summary.failed", job=job, code=explain(error)[0])
            summary = JobSummary(at=now, lock_claim=claim)
        stores.summaries.save_unless_outdated(job, summary)
    return indexed_until
