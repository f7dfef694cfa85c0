"""What the sweep stores so that a listing need not read each job: jobs' summaries, and copies of schedules."""

from collections.abc import Iterable
from typing import Any

from eachturn._model.encoding.codec import attributes
from eachturn._model.summaries import JobSummary, ScheduleCopy
from eachturn._store.models import JobSummaryItem, ScheduleCopyItem, write, write_batch


class SummaryStore:
    def __init__(self, client: Any, table: str) -> None:
        self._client = client
        self._jobs = JobSummaryItem.bound(client, table)
        self._schedules = ScheduleCopyItem.bound(client, table)

    def by_job(self) -> dict[str, JobSummary]:
        return {item.sk: item.record for item in self._jobs.select("summary", consistent_read=True)}

    def save_unless_outdated(self, job: str, summary: JobSummary) -> None:
        """Stores the summary, unless the stored one is dated later."""
        model = self._jobs
        is_newest = model.pk.does_not_exist() | ~model.exceeds("at", summary.at)
        write(self._client, [model.put({"pk": "summary", "sk": job} | attributes(summary), is_newest)])

    def schedules(self) -> dict[str, ScheduleCopy]:
        return {item.sk: item.record for item in self._schedules.select("schedule")}

    def save_schedules(self, copies: Iterable[ScheduleCopy]) -> None:
        puts = [self._schedules.put({"pk": "schedule", "sk": copy.name} | attributes(copy)) for copy in copies]
        write_batch(self._client, puts)
