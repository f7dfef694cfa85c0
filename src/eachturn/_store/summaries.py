"""What the sweep stores so that a listing need not read each job: jobs' summaries, and copies of schedules."""

from collections.abc import Collection, Iterable
from typing import Any

from eachturn._model.encoding.codec import attributes
from eachturn._model.summaries import JobSummary, ScheduleCopy
from eachturn._store.models import BATCH_READS, JobSummaryItem, LogItem, R, ScheduleCopyItem, write, write_batch


class SummaryStore:
    def __init__(self, client: Any, table: str) -> None:
        self._client = client
        self._jobs = JobSummaryItem.bound(client, table)
        self._schedules = ScheduleCopyItem.bound(client, table)

    def by_job(self, jobs: Collection[str] | None = None) -> dict[str, JobSummary]:
        """The summaries of at least these jobs, or with None of all."""
        return _read(self._jobs, "summary", jobs, consistent=True)

    def save_unless_outdated(self, job: str, summary: JobSummary) -> None:
        """Stores the summary, unless the stored one is dated later."""
        model = self._jobs
        is_newest = model.pk.does_not_exist() | ~model.exceeds("at", summary.at)
        write(self._client, [model.put({"pk": "summary", "sk": job} | attributes(summary), is_newest)])

    def schedules(self, names: Collection[str] | None = None) -> dict[str, ScheduleCopy]:
        """The copies of at least these schedules, or with None of all."""
        return _read(self._schedules, "schedule", names, consistent=False)

    def save_schedules(self, copies: Iterable[ScheduleCopy]) -> None:
        puts = [self._schedules.put({"pk": "schedule", "sk": copy.name} | attributes(copy)) for copy in copies]
        write_batch(self._client, puts)


def _read(model: type[LogItem[R]], partition: str, names: Collection[str] | None, *, consistent: bool) -> dict[str, R]:
    """Reads only the named items if one call can, and otherwise the whole partition."""
    if names is None or len(names) > BATCH_READS:
        found = model.select(partition, consistent_read=consistent)
    else:
        found = map(model.from_raw_data, model.raw_items([(partition, name) for name in names]))
    return {item.sk: item.record for item in found}
