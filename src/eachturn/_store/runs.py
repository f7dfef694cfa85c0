"""The runs table. Every write is conditional on the run's version.

Each write also carries a new `write_id`. When an answer is lost, botocore sends the write again and its condition
fails, so the id is what shows that it was stored.

A job's plans have a partition of their own, so that no query of its runs can take one for a run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from datetime import datetime, timedelta
from itertools import chain, islice
from typing import Any

from msgspec.structs import replace
from pynamodb.expressions.condition import Condition
from pynamodb.expressions.operand import Path

from eachturn._model import transitions
from eachturn._model.children import lane_prefix
from eachturn._model.encoding.codec import attributes, iso
from eachturn._model.entries import log_expiry, new_id
from eachturn._model.limits import DAY, RUN_LIFETIME
from eachturn._model.run import Run, Status
from eachturn._model.starts import PLAN_PREFIX
from eachturn._model.tally import PLAN_DAYS
from eachturn._store.models import ByDue, ItemCount, Put, RunItem, between, write

_PAGE = 20
_SEARCH = 500
_PLANS = "#plans"


class RunStore:
    def __init__(self, client: Any, table: str, now: Callable[[], datetime], keep_days: int) -> None:
        self._client = client
        self._keep_days = keep_days
        self._now = now
        self._model = RunItem.bound(client, table)

    def read(self, job: str, run: str) -> Run | None:
        if not run.startswith(PLAN_PREFIX):
            return self._model.find(job, run)
        plan = self._model.find(job + _PLANS, run)
        return plan and replace(plan, job=job)

    def read_many(self, keys: Sequence[tuple[str, str]]) -> Iterator[Run]:
        """The runs with these jobs and keys, in any order."""
        return self._model.find_many(keys)

    def change(self, run: Run, transition: Callable[[Run], Run | None]) -> Run | None:
        """Saves `transition(run)`, re-reading the run after each lost race. Returns None if the transition does."""
        seen: Run | None = run
        while seen is not None and (changed := transition(seen)) is not None:
            if changed is seen:
                return seen
            saved, seen = self._save(changed, seen)
            if saved:
                return seen
        return None

    def create_if_absent(self, run: Run) -> Run | None:
        """Returns the new run, or the one that already has its key."""
        return self._save(run, None)[1]

    def save_if_unchanged(self, run: Run, seen: Run | None, *others: Put) -> Run | None:
        """Saves the run, or with no `seen` creates it, in one transaction with the other writes."""
        saved, stored = self._save(run, seen, *others)
        return stored if saved else None

    def _save(self, run: Run, seen: Run | None, *others: Put) -> tuple[bool, Run | None]:
        """Returns whether this write was stored, and the run as it is stored now."""
        model = self._model
        now = self._now()
        # The timeline is written here, from the record before and after, so that no transition can forget it.
        stamped = replace(transitions.noted(seen, run, now), version=run.version + 1, write_id=new_id(), updated_at=now)
        item = stamped.attributes() | _index_keys(stamped)
        if stamped.carries_values:
            # The record as people read it leaves them out.
            item["steps"] = attributes(stamped.steps)
        if run.is_plan:
            item["job"] += _PLANS
        if expires := self.deletion_time(stamped):
            item["expires"] = expires
        unchanged = model.equals("version", seen.version) if seen else model.job.does_not_exist()
        if not write(self._client, [model.put(item, unchanged), *others]):
            return True, stamped
        stored = self.read(run.job, run.run)
        return stored is not None and stored.write_id == stamped.write_id, stored

    def deletion_time(self, run: Run) -> int | None:
        """The item's TTL, if runs expire. A run or lane is never deleted while it could be retried."""
        if run.is_plan and run.ended_at:
            return int(run.ended_at.timestamp()) + PLAN_DAYS * DAY
        if not (self._keep_days and run.ended_at):
            return None
        return max(int(run.ended_at.timestamp()) + self._keep_days * DAY, log_expiry(run.expires_at))

    def newest_first(self, job: str) -> Iterator[Run]:
        return self._query(job, None, forward=False)

    def earliest(self, job: str) -> Run | None:
        """The job's run with the earliest `window_start`."""
        return next(self._query(job, None, forward=True), None)

    def having(
        self, job: str, name: str, value: object, *, before: str | None = None, after: str | None = None
    ) -> Iterator[Run]:
        """The runs whose field `name` has this value, newest first. After one small page, DynamoDB filters them."""
        model, read = self._model, 0
        for run in islice(self._query(job, between(model.run, after, before), forward=False), _PAGE):
            read += 1
            if getattr(run, name) == value and run.run not in (before, after):
                yield run
        if read == _PAGE:
            found = model.select(
                job,
                between(model.run, after, run.run),
                filter_condition=model.equals(name, value),
                consistent_read=True,
                scan_index_forward=False,
                page_size=_SEARCH,
            )
            yield from (item.record for item in found if item.run not in (run.run, after))

    def count(self, job: str, status: str | None) -> ItemCount:
        """How many runs the job has, without their lanes: those with this status, or with None all."""
        model = self._model
        is_run = Path("lane").does_not_exist() | model.equals("lane", None)
        return model.count_items(job, is_run & model.equals("status", status) if status else is_run)

    def starting_with(self, job: str, prefix: str) -> list[Run]:
        return list(self._query(job, self._model.run.startswith(prefix), forward=True))

    def awaited_lanes(self, run: Run) -> list[Run]:
        """The lanes of the step that the run awaits, if it awaits any."""
        return self.starting_with(run.job, lane_prefix(run)) if run.awaits_lanes else []

    def _query(self, job: str, condition: Condition | None, *, forward: bool) -> Iterator[Run]:
        found = self._model.select(job, condition, consistent_read=True, scan_index_forward=forward, page_size=_PAGE)
        return (item.record for item in found)

    def watched(self, job: str) -> list[str]:
        """The keys of the job's unfinished runs, and perhaps of others, from an index that can lag."""
        return [run for name, run in self._watched("due", None) if name == job]

    def due(self, now: datetime) -> Iterator[tuple[str, str]]:
        """The keys of the runs that the sweep should look at now. The index can lag, so read each before acting."""
        return ((job_of(name), run) for name, run in self._watched("due", ByDue.watch_at <= iso(now)))

    def stopped(self) -> Iterator[tuple[str, str]]:
        return self._watched("stopped", None)

    def needing_a_look(self) -> Iterator[tuple[str, str]]:
        """The keys of every unfinished or stopped run, and perhaps of others."""
        return (key for key in chain(self.stopped(), self._watched("due", None)) if not key[0].endswith(_PLANS))

    def troubled(self) -> Iterator[tuple[str, str]]:
        """The keys of the ended runs with failed rows or missed steps, unless `needing_a_look` has them. It can lag."""
        return self._watched("troubled", ByDue.watch_at > iso(self._now() - timedelta(seconds=RUN_LIFETIME)))

    def supersede(self, run: Run) -> None:
        """Takes an ended run off the list of troubled ones."""
        self.change(run, lambda stored: replace(stored, is_superseded=True) if stored.is_troubled else None)

    def plans(self) -> Iterator[tuple[str, str]]:
        """The keys of every job's plans, from an index that can lag."""
        found = chain(self._watched("due", None), self._watched("plan", None))
        return ((job_of(name), run) for name, run in found if name.endswith(_PLANS))

    def came_to_rest(self, since: datetime | None, *, troubled: bool = False) -> dict[str, datetime]:
        """For each job with a run at rest that has changed after `since`: when that last happened. It can lag.

        The troubled runs are listed apart from the others.
        """
        recent = ByDue.watch_at > iso(since) if since else None
        found = self._model.select("troubled" if troubled else "at rest", recent, index_name=ByDue.Meta.index_name)
        return {item.job: datetime.fromisoformat(item.watch_at) for item in found}

    def _watched(self, watch: str, condition: Condition | None) -> Iterator[tuple[str, str]]:
        return ((item.job, item.run) for item in self._model.select(watch, condition, index_name=ByDue.Meta.index_name))


def job_of(partition: str) -> str:
    return partition.removesuffix(_PLANS)


def _index_keys(run: Run) -> dict[str, Any]:
    if run.watch_at is not None:
        return {"watch": "due", "watch_at": run.watch_at}
    if run.is_plan:
        return {"watch": "plan", "watch_at": run.updated_at}
    if run.status is Status.STOPPED and run.lane is None:
        return {"watch": "stopped", "watch_at": run.ended_at}
    return {"watch": "troubled" if run.is_troubled else "at rest", "watch_at": run.updated_at}
