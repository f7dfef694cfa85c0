"""The last part of `forget`: a sentence for each place in the two tables that still names the person, and why."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from eachturn._model.encoding.codec import attributes, when
from eachturn._model.run import ACTIVE, Run
from eachturn._model.tally import NOTE_PREFIX
from eachturn._store import mentions
from eachturn._store.runs import job_of
from eachturn._store.runtime import Runtime

# What people call a run's stored fields.
_CALLED = {
    "tally": "samples",
    "data": "parameters",
    "defaults": "parameters",
    "steps": "cursor, filter or counts",
    "scope": "overlap key",
}


@dataclass
class Leftovers:
    """`scrub` erases what it can in the run with that job and key, and returns the run."""

    runtime: Runtime
    quotes: Callable[[str], bool]
    scrub: Callable[[str, str], Run | None]
    check_time: Callable[[], None]
    job: str | None
    org: str | None
    # The job and key of each run, by its uid.
    _runs: dict[str, tuple[str, str]] = field(default_factory=dict)

    def in_runs(self) -> Iterator[str]:
        for item in filter(self._is_wanted, self._items(self.runtime.settings.runs_table)):
            self._runs[item["run_uid"]] = key = job_of(item["job"]), item["run"]
            if not (self.quotes(mentions.text_of(list(item.values()))) and (run := self.scrub(*key))):
                continue
            found = (name for name, value in attributes(run).items() if self.quotes(mentions.text_of(value)))
            if fields := " and ".join(dict.fromkeys(_CALLED.get(name, name) for name in found)):
                deleted = self.runtime.stores.runs.deletion_time(run)
                until = _expiry(deleted) if deleted else "A run is kept for ever, or for App(keep_runs_days=)."
                yield f"Run {run.run} of {run.job} names them in its {fields}, which the job may depend on. {until}"

    def in_log(self) -> Iterator[str]:
        """Call it after `in_runs`, which learns whose journals and failed rows these are."""
        named_parts: set[str] = set()
        loose_parts: dict[str, str] = {}
        for item in self._items(self.runtime.settings.log_table):
            text, parts = mentions.log_text(self.runtime.stores.journals, item)
            named_parts.update(parts)
            if not self.quotes(text):
                continue
            kind, name, *_ = f"{item['pk']}#".split("#")
            until = _expiry(item.get("expires"))
            if kind == "part" and name.startswith(f"{NOTE_PREFIX}:"):
                yield from self._erase_plans_note(name)
            elif kind == "part":
                loose_parts[name] = f"A note on a batch, or on a row's history, names them. {until}"
            elif kind in ("commit", "journal", "failed") and name in self._runs:
                yield from self._in_rows(item, *self._runs[name])
            elif kind == "values" and self._is_wanted(item):
                remedy = "Once that run has ended, forget the row that returned it by its uid."
                yield f"A value that run {item['run']} of {item['job']} collected names them. {remedy} {until}"
            elif self._is_wanted(item):
                of = f" of {item['job']}" if "job" in item else ""
                yield f"The log item {kind}#{name[:12]}{of} names them, and is in use or is not theirs alone. {until}"
        if not (self.job or self.org):
            yield from (why for part, why in loose_parts.items() if part not in named_parts)

    def _erase_plans_note(self, name: str) -> Iterator[str]:
        """Deletes a plan's note of a block's result, which only that plan's later turns read."""
        stores, key = self.runtime.stores, self._runs.get(name.split(":")[1])
        if (plan := stores.runs.read(*key) if key else None) and plan.status in ACTIVE:
            yield f"The plan {plan.run} of {plan.job} is {plan.status}. Let it end, or cancel it."
        elif key or not (self.job or self.org):
            stores.log.write([stores.journals.part_removal(name)])

    def _in_rows(self, item: dict[str, Any], job: str, key: str) -> Iterator[str]:
        """Names a commit or a batch of failed rows, unless scrubbing its run takes the person out of it."""
        run, now = self.scrub(job, key), mentions.log_item(self.runtime, item["pk"], item["sk"])
        if not (run and now and self.quotes(mentions.log_text(self.runtime.stores.journals, now)[0])):
            return
        if item["pk"].startswith("failed#"):
            remedy = f"Forget that row by its uid, and name the job. {_expiry(item['expires'])}"
            yield f"A failed row in run {key} of {job} names them. {remedy}"
        else:
            yield (
                f"The journal of run {key} of {job} names them in what the job read or made. A resume or a retry "
                f"needs that, so it is kept until {when(run.journal_needed_until)}."
            )

    def _items(self, table: str) -> Iterator[dict[str, Any]]:
        return mentions.every_item(self.runtime, table, self.check_time)

    def _is_wanted(self, item: dict[str, Any]) -> bool:
        return self.job in (None, job_of(item.get("job", ""))) and self.org in (None, item.get("org"))


def _expiry(expires: int | None) -> str:
    return f"It expires at {when(datetime.fromtimestamp(expires, UTC))}." if expires else "It does not expire."
