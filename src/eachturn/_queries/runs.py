"""The one read model of a run, behind the `status` event and the command line."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from functools import cached_property
from itertools import islice
from typing import Any

from msgspec.structs import replace

from eachturn._effects.registry import KINDS, kind_of
from eachturn._model.children import FiringTotals, firing_of, retry_prefix, summed_step
from eachturn._model.encoding.codec import attributes
from eachturn._model.entries import Entry, FailedRow, Rank
from eachturn._model.run import Happening, Run, Status, Step
from eachturn._model.timeline import MAX_HISTORY
from eachturn._queries import quota, unsettled
from eachturn._queries.failure_causes import Causes, causes_of
from eachturn._queries.lookup import find, may_resume, runs_of
from eachturn._queries.next_actions import SETTLING, Advice, about_doubts, next_steps
from eachturn._queries.unsettled import LISTED
from eachturn._store import failures
from eachturn._store.runtime import Runtime

_MOST_JOURNALS = 5
_LANE = ("run", "lane", "status", "summary", "done", "failed", "turns", "attempt", "error")


class RunReport:
    """Where a run stands. Each part is read from the tables when it is first asked for, and then kept."""

    def __init__(self, runtime: Runtime, stored: Run) -> None:
        self._runtime = runtime
        self._stored = stored

    @classmethod
    def find(cls, runtime: Runtime, job: str, key: str | None, org: str | None = None) -> RunReport:
        """Reports on the run named, or else on the one that is under way, or else on the newest that has begun."""
        return cls(runtime, find(runtime, job, key, "status", org=org))

    @cached_property
    def lanes(self) -> list[Run]:
        return failures.holders(self._runtime, self._stored)[1:]

    @cached_property
    def run(self) -> Run:
        """The run with its lanes summed afresh, since its stored totals lag theirs by up to a minute."""
        if not self._stored.awaits_lanes:
            return self._stored
        return replace(self._stored, steps=tuple(_summed(step, self.lanes) for step in self._stored.steps))

    @cached_property
    def firing(self) -> FiringTotals:
        run, store = self.run, self._runtime.stores.runs
        first = run if run.parent is None else store.read(run.job, run.first_run) or run
        return firing_of(first, store.starting_with(run.job, retry_prefix(run)) if first.failed else [])

    @cached_property
    def open_in_job(self) -> tuple[list[Entry], list[Entry]]:
        """The job's unfinished payments, of any run, and the doubts of its other firings."""
        return unsettled.of_job(self._runtime, self._stored.job, self._stored.origin, self._stored.org)

    def attributes(self) -> dict[str, Any]:
        return self.run.attributes() | {"firing": attributes(self.firing)}

    def open_in_job_fields(self) -> dict[str, list[dict[str, Any]]]:
        guards, earlier = self.open_in_job
        names = ("run", "step", "row", "request", "at", "key")
        return {
            "unfinished_payments": [{name: getattr(guard, name) for name in names} for guard in guards],
            "unsettled_in_other_runs": [{"run": entry.run} | effect_fields(entry) for entry in earlier],
        }

    @classmethod
    def to_resume(cls, runtime: Runtime, job: str, key: str | None, org: str | None) -> RunReport:
        """Reports on the run that `resume` would take."""
        return cls(runtime, find(runtime, job, key, "resume", lambda run: may_resume(runtime, run), org=org))

    def failures(self) -> Iterator[FailedRow]:
        """Every failed row. Raises `SetupError` once they have expired from the log."""
        return failures.every(self._runtime, self._stored)

    @property
    def failure_batches(self) -> list[tuple[Run, int]]:
        """Each is the run or lane that holds a batch of failed rows, and the batch's number."""
        return [(one, number) for one in (self._stored, *self.lanes) for number in range(one.failure_batches)]

    def causes(self, *, with_dismissed: bool = True) -> Causes:
        return causes_of(self._runtime, self.run, self.failure_batches, with_dismissed=with_dismissed)

    @cached_property
    def history(self) -> list[Happening]:
        """The run's own history, with what went wrong in its lanes and the deploys that they met."""
        in_lanes = [
            replace(one, what=f"{one.what} in lane {lane.lane}")
            for lane in self.lanes
            for one in lane.history
            if one.what in ("turn failed", "held", "deployed")
        ]
        return sorted([*self.run.history, *sorted(in_lanes, key=_at)[-MAX_HISTORY:]], key=_at)

    @cached_property
    def quota(self) -> dict[str, Any] | None:
        return quota.outlook(self._runtime, self.run)

    @cached_property
    def rows_in_hand(self) -> list[str]:
        """For a run whose last turn died: the rows that it had begun and not finished, as far as is known."""
        died = [one for one in (self._stored, *self.lanes) if one.error and one.error.code == "JOB_LEASE_EXPIRED"]
        uids = [one.stuck_row.uid for one in died if one.stuck_row]
        for one in died[:_MOST_JOURNALS]:
            uids += filter(None, (row.uid for row in self._runtime.stores.journals.read(one.run_uid).rows.values()))
        return list(dict.fromkeys(uids))

    def particulars(self) -> dict[str, Any]:
        """What `status` and `show` add to the record."""
        return {"history": attributes(self.history), "ses_quota": self.quota, "rows_in_hand": self.rows_in_hand}

    def effects(self, *, only_unsettled: bool = False) -> Iterator[Entry]:
        """Every effect: the unsettled, then the late or noted, then the rest. So a limit leaves out the dullest."""
        log, origin = self._runtime.stores.log, self._stored.origin
        yield from log.entries(origin, up_to=Rank.UNSETTLED)
        if not only_unsettled:
            yield from (entry for entry in log.entries(origin, up_to=Rank.NOTED) if not entry.unsettled)
            yield from (entry for entry in log.entries(origin) if entry.rank is Rank.SETTLED)

    @cached_property
    def notable_effects(self) -> list[Entry]:
        """The effects that are unsettled, late or noted. If there are more than `LISTED`, some may be missing."""
        found = self._runtime.stores.log.entries(self._stored.origin, up_to=Rank.NOTED, each_shard=LISTED + 1)
        return sorted(found, key=lambda entry: (entry.rank, entry.at))

    def advice(self) -> list[Advice]:
        advice = [*next_steps(self._runtime, self.run), *about_doubts(self.run, self.notable_effects)]
        is_open = any(self.open_in_job) or any(entry.unsettled for entry in self.notable_effects)
        return advice + [Advice(SETTLING)] * (is_open and not self.run.is_going)

    def status_answer(self) -> dict[str, Any]:
        lists: dict[str, list[Any]] = {"sent_after_all": [], "bounces": []} | {one.unsettled_list: [] for one in KINDS}
        for entry in self.notable_effects:
            name = kind_of(entry).unsettled_list if entry.unsettled else "bounces" if entry.note else "sent_after_all"
            lists[name].append(effect_fields(entry))
        lists |= self.open_in_job_fields()
        lanes = [lane.attributes() for lane in self.lanes]
        return (
            self.attributes()
            | self.particulars()
            | {
                **{name: entries[:LISTED] for name, entries in lists.items()},
                "lists_truncated": any(len(entries) > LISTED for entries in lists.values()),
                "lanes": [{"step": lane["steps"][-1]["name"]} | {name: lane[name] for name in _LANE} for lane in lanes],
            }
        )


def status(runtime: Runtime, *, job: str, run: str | None, org: str | None) -> dict[str, Any]:
    """Without `run`, a firing that was skipped is shown until a later one begins, since it names the run in its way."""
    report = RunReport.find(runtime, job, run, org)
    if run is None and (last := next(recent(runtime, job, None, 1, org), report)).run.status is Status.SKIPPED:
        report = last
    return report.status_answer()


def recent(
    runtime: Runtime, job: str | None, status: str | None, limit: int, org: str | None = None
) -> Iterator[RunReport]:
    """Reports on up to `limit` runs of one job, or of each job, newest first. `org` picks one organisation's."""
    for name in runtime.stores.locks.jobs() if job is None else [job]:
        is_searched = status is not None and org is None
        runs = runtime.stores.runs.having(name, "status", status) if is_searched else runs_of(runtime, name, org)
        for run in islice((run for run in runs if status in (None, run.status) and run.lane is None), limit):
            yield RunReport(runtime, run)


def effect_fields(entry: Entry) -> dict[str, Any]:
    """A log entry, less the bookkeeping and the service's answer."""
    names = ("kind", "state", "at", "step", "row", *kind_of(entry).details, "late", "error", "key")
    return {name: getattr(entry, name) for name in names}


def fate(entry: Entry) -> str:
    return entry.note or ("sent after all" if entry.late else entry.state.value)


def _summed(step: Step, lanes: list[Run]) -> Step:
    parts = [lane.steps[-1] for lane in lanes if lane.steps[-1].name == step.name]
    return step if not parts or step.finished or step.joined else summed_step(step, parts)


def _at(happening: Happening) -> datetime:
    return happening.at
