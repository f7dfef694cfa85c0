"""Reading runs from the tables, for `Client` and the `status` event."""

from __future__ import annotations

import dataclasses
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from functools import cached_property, partial
from itertools import islice
from typing import Any

from msgspec.structs import asdict, replace

from eachturn._effects.email.ses_events import DROPPED, UNSUBSCRIBED
from eachturn._effects.registry import KINDS, kind_of
from eachturn._model.approvals import limits_in_words, request_of
from eachturn._model.children import FiringSummary, firing_of, retry_prefix, summed_step
from eachturn._model.encoding.codec import attributes
from eachturn._model.entries import Entry, Rank, State
from eachturn._model.run import ACTIVE, HaltRequest, Happening, Run, Selection, Status, Step
from eachturn._model.transitions import HALTS_FROM, MAX_HISTORY
from eachturn._model.usage import total
from eachturn._model.views import (
    Explanation,
    Findings,
    HistoryEntry,
    Impact,
    NextStep,
    Page,
    Report,
    SettlementReport,
    Stall,
    report_of,
)
from eachturn._queries import live, unsettled
from eachturn._queries.effects import findings_of, first_of_each_shard
from eachturn._queries.failures import MOST_ROWS, Batch, LaterRetries, causes_of
from eachturn._queries.lookup import find, may_resume, runs_of
from eachturn._queries.next_actions import SETTLING, Advice, about_doubts, next_steps, state_of
from eachturn._queries.retryable_rows import RetryableRows
from eachturn._queries.unsettled import LISTED
from eachturn._store import failures, legacy, starts
from eachturn._store.aws_errors import AWS_ERRORS, aws_code
from eachturn._store.log import shard_of
from eachturn._store.runtime import Runtime
from eachturn.errors import JournalDamaged

_MOST_JOURNALS = 5
_SHOULD_MOVE = (Status.RUNNING, Status.QUEUED)
# What `progress` does not claim of a run that is standing still.
_NO_PACE: dict[str, Any] = dict.fromkeys(["rows_a_second", "seconds_left", "ends_at", "limited_by"])
_RUNS_A_PAGE = 25
# An organisation's runs are read one by one, so a page that is filtered by status ends after this many.
_MOST_LOOKED_AT = 50
_LANE = ("run", "lane", "status", "summary", "done", "failed", "turns", "attempt", "error")
_GUARD = ("run", "step", "row", "request", "at", "key")


class RunReader:
    """Reads what there is to know about one run. Each part is read when it is first needed, and then kept."""

    def __init__(self, runtime: Runtime, stored: Run, firing: list[Run] | None = None) -> None:
        """`firing` is its first run and all the retries, oldest first, if the caller has read them."""
        self._runtime = runtime
        self._stored = stored
        self._firing_runs = firing

    @classmethod
    def find(cls, runtime: Runtime, job: str, key: str | None, org: str | None = None) -> RunReader:
        """Finds the run named, or else the one that is under way, or else the newest that has begun."""
        return cls(runtime, find(runtime, job, key, "status", org=org))

    @cached_property
    def lanes(self) -> list[Run]:
        return failures.holders(self._runtime, self._stored)[1:]

    @cached_property
    def run(self) -> Run:
        """The run with its lanes summed again, since its stored totals lag theirs by up to a minute."""
        if not self._stored.awaits_lanes:
            return self._stored
        return replace(self._stored, steps=tuple(_summed(step, self.lanes) for step in self._stored.steps))

    @property
    def is_moving(self) -> bool:
        """True while the run or a lane is going. A lane notices its parent's halt a moment later."""
        return self.run.is_going or any(lane.status is Status.RUNNING for lane in self.lanes)

    @property
    def failure_batches(self) -> list[Batch]:
        return [(one, number) for one in (self._stored, *self.lanes) for number in range(one.failure_batches)]

    @cached_property
    def live_lanes(self) -> list[Run]:
        """The lanes by their journals. With more than a few, their checkpoints alone move the totals often enough."""
        if not self._stored.awaits_lanes or self._stored.steps[-1].lanes > _MOST_JOURNALS:
            return self.lanes
        return [live.with_journal(self._runtime, lane) for lane in self.lanes]

    @cached_property
    def live(self) -> Run:
        """As `run`, with the rows that its journal or its lanes' have counted since the last checkpoint."""
        run, lanes = self._stored, self.live_lanes
        if lanes and (times := [one.progressed_at for one in (run, *lanes) if one.progressed_at]):
            run = replace(run, progressed_at=max(times))
        if not run.awaits_lanes:
            return live.with_journal(self._runtime, run)
        steps = tuple(_summed(step, lanes) for step in run.steps)
        return replace(run, steps=steps, checkpoint_at=max(one.checkpoint_at for one in (run, *lanes)))

    @cached_property
    def stall(self) -> Stall | None:
        """The run's own or, if none of its lanes is moving, that of the lane which goes on first."""
        now = self._runtime.now()
        if not (self._stored.awaits_lanes and self._stored.is_going):
            return live.stall_of(self.live, now)
        stalls = [live.stall_of(lane, now) for lane in self.live_lanes if lane.status in _SHOULD_MOVE]
        return min(filter(None, stalls), key=lambda one: one.goes_on_at, default=None) if all(stalls) else None

    @cached_property
    def retries(self) -> list[Run]:
        """The retries of its firing, oldest first."""
        if self._firing_runs is not None:
            return self._firing_runs[1:]
        run = self._stored
        may_have_any = run.parent is not None or run.status is Status.PARTIAL
        return self._runtime.stores.runs.starting_with(run.job, retry_prefix(run)) if may_have_any else []

    def later_retries(self, *, most: float = math.inf) -> LaterRetries:
        return LaterRetries(self._runtime, self._stored, self.retries if self.run.failed else (), most=most)

    @cached_property
    def history(self) -> list[HistoryEntry]:
        """The run's own history, with what went wrong in its lanes and the deploys that they met."""
        in_lanes = [
            entry
            for lane in self.lanes
            for one in lane.history
            if (entry := _history_entry(one, lane.lane)).event in ("turn_failed", "held", "deployed")
        ]
        own = [_history_entry(one, None) for one in self.run.history]
        return sorted([*own, *sorted(in_lanes, key=_at)[-MAX_HISTORY:]], key=_at)

    @cached_property
    def rows_in_hand(self) -> list[str]:
        """For a run whose last turn died: the rows that it had begun and not finished, as far as is known.

        There are none once another turn has begun, since the journal then holds that turn's rows.
        """
        died = [
            one
            for one in (self._stored, *self.lanes)
            if one.error and one.error.code == "JOB_LEASE_EXPIRED" and one.status is not Status.RUNNING
        ]
        uids = [one.stuck_row.uid for one in died if one.stuck_row]
        for one in died[:_MOST_JOURNALS]:
            with suppress(JournalDamaged):
                journal = self._runtime.stores.journals.read(one).journal
                # If the checkpoint is the newer, a row that it does not name as in flight has finished since.
                is_newer = journal.step is not None and journal.step.rows >= one.rows_finished
                uids += [row.uid for mark, row in journal.rows.items() if row.uid and (is_newer or mark in one.in_hand)]
        return list(dict.fromkeys(uids))

    @cached_property
    def notable_effects(self) -> list[Entry]:
        """The effects that are unsettled, late or noted. If there are more than `LISTED`, some may be missing."""
        return first_of_each_shard(self._runtime, self._stored.origin, Rank.NOTED, LISTED + 1)

    def report(self) -> Report:
        firing, report = self._firing(), report_of(self.live)
        if report.progress and self._is_standing_still:
            report = dataclasses.replace(
                report,
                progress=dataclasses.replace(report.progress, **_NO_PACE),
                record=report.record | {"progress": report.record["progress"] | _NO_PACE},
            )
        now = self._runtime.now()
        return dataclasses.replace(
            report,
            lanes=tuple(dataclasses.replace(report_of(one), stall=live.stall_of(one, now)) for one in self.live_lanes),
            firing=_plain(firing),
            firing_usage=firing.usage,
            latest_retry=self.retries[-1].run if self.retries else None,
            stall=self.stall,
        )

    @property
    def _is_standing_still(self) -> bool:
        """True if it has stalled, or if each of its unfinished lanes is held or waits to be tried again."""
        lanes = [lane for lane in self.lanes if lane.is_going]
        return self.stall is not None or (bool(lanes) and not any(lane.status in _SHOULD_MOVE for lane in lanes))

    def _next_steps(self) -> list[NextStep]:
        steps = [_next_step(one, one.text) for one in next_steps(self._runtime, self.run)]
        if self.stall is None:
            return steps
        said = live.stall_in_words(self.stall)
        if steps[0].action == "watch":
            return [dataclasses.replace(steps[0], text=said, plain_text=None)]
        return [dataclasses.replace(steps[0], text=f"{said} {steps[0].text}"), *steps[1:]]

    def explanation(self, *, other_runs: bool) -> Explanation:
        # Reading the journal reads the run again. If it has ended meanwhile, its history and advice must say so too.
        if self.live.status is not self.run.status:
            return RunReader(self._runtime, self.live).explanation(other_runs=other_runs)
        runtime, run, notable = self._runtime, self.run, self.notable_effects
        guards, earlier = unsettled.of_job(runtime, run.job, run.origin, run.org) if other_runs else ([], [])
        causes = causes_of(runtime, run, self.failure_batches, self.later_retries(most=MOST_ROWS))
        is_whole = all(count <= LISTED for count in Counter(shard_of(one.key) for one in notable).values())
        notes = list(about_doubts(run, notable))
        if not run.is_going and (guards or earlier or any(entry.unsettled for entry in notable)):
            notes.append(Advice(SETTLING))
        return Explanation(
            report=self.report(),
            history=tuple(self.history),
            history_dropped=run.history_dropped,
            causes=causes.causes,
            sample=causes.sample,
            log_expired=causes.has_expired,
            rows_in_hand=tuple(self.rows_in_hand),
            ses_quota=_ses_quota(runtime, run),
            problems=tuple(filter(None, [run.stuck.message if run.stuck else None, run.notice_error])),
            effects=Findings(
                found=findings_of(runtime, [(one, run.first_run) for one in notable[:LISTED] if not one.forgotten]),
                truncated=len(notable) > LISTED,
                total=sum(not one.forgotten for one in notable) if is_whole else None,
            ),
            unfinished_payments=findings_of(runtime, [(one, one.run) for one in guards]),
            unsettled_in_other_runs=findings_of(runtime, [(one, one.run) for one in earlier]),
            settlements=tuple(SettlementReport(job=run.job, run=run.run, **asdict(one)) for one in run.settlements),
            next=(
                *self._next_steps(),
                *(_next_step(one, None) for one in notes),
            ),
        )

    def status_answer(self) -> dict[str, Any]:
        runtime, run = self._runtime, self.run
        lists: dict[str, list[Any]] = {name: [] for name in ("sent_after_all", "bounces", "unsubscribed")}
        lists |= {one.unsettled_list: [] for one in KINDS}
        for entry in self.notable_effects:
            noted = "unsubscribed" if entry.note in (UNSUBSCRIBED, DROPPED) else "bounces"
            name = kind_of(entry).unsettled_list if entry.unsettled else noted if entry.note else "sent_after_all"
            lists[name].append(_effect_fields(entry, is_going=run.is_going))
        guards, earlier = unsettled.of_job(runtime, run.job, run.origin, run.org)
        lists["unfinished_payments"] = [{name: getattr(guard, name) for name in _GUARD} for guard in guards]
        lists["unsettled_in_other_runs"] = [
            {"run": entry.run} | _effect_fields(entry, is_going=False) for entry in earlier
        ]
        report = self.report()
        lanes = [lane.record for lane in report.lanes]
        return report.record | {
            "firing": report.firing,
            "stall": self.stall and attributes(dataclasses.asdict(self.stall)),
            "limits": list(limits_in_words(run)),
            "waits_for": attributes(request_of(run)),
            "history": [_without_defaults(one) for one in self.history],
            "ses_quota": _ses_quota(runtime, run),
            "rows_in_hand": self.rows_in_hand,
            **{name: entries[:LISTED] for name, entries in lists.items()},
            "lists_truncated": any(len(entries) > LISTED for entries in lists.values()),
            "lanes": [{"step": lane["steps"][-1]["name"]} | {name: lane[name] for name in _LANE} for lane in lanes],
        }

    def _firing(self) -> FiringSummary:
        run = self.live
        first = run
        if run.parent is not None:
            known = self._firing_runs
            first = known[0] if known else self._runtime.stores.runs.read(run.job, run.first_run) or run
        retries = [run if one.run == run.run else live.with_journal(self._runtime, one) for one in self.retries]
        return firing_of(first, retries)


def _plain(firing: FiringSummary) -> dict[str, Any]:
    return dict(attributes(firing)) | {"usage": asdict(firing.usage)}


def awaiting_approval(runtime: Runtime, job: str | None, org: str | None) -> list[Report]:
    """The runs that wait for approval, longest first. They come from an index that can lag."""
    store = runtime.stores.runs
    keys = [key for key in dict.fromkeys(store.needing_a_look()) if job in (None, key[0]) and "#lane-" not in key[1]]
    found = (run for run in store.read_many(keys) if run.awaits_approval and org in (None, run.org))
    return [report_of(run) for run in sorted(found, key=lambda run: run.paused_at or run.updated_at)]


def status(runtime: Runtime, *, job: str, run: str | None, org: str | None) -> dict[str, Any]:
    """The `status` event. Without `run`, it shows the newest run if that was skipped, as it names what blocked it."""
    reader = RunReader.find(runtime, job, run, org)
    if run is None and (last := next(recent(runtime, job, None, 1, org), reader)).run.status is Status.SKIPPED:
        reader = last
    return reader.status_answer()


def recent(
    runtime: Runtime, job: str | None, status: str | None, limit: int, org: str | None = None
) -> Iterator[RunReader]:
    """Up to `limit` runs of one job, or of each job, newest first. `org` picks one organisation's."""
    for name in runtime.stores.locks.jobs() if job is None else [job]:
        is_searched = status is not None and org is None
        runs = runtime.stores.runs.having(name, "status", status) if is_searched else runs_of(runtime, name, org)
        for run in islice((run for run in runs if status in (None, run.status) and run.lane is None), limit):
            yield RunReader(runtime, run)


def page(runtime: Runtime, job: str, org: str | None, status: str | None, before: str | None) -> Page[Report]:
    """The job's runs whose keys sort before `before`, newest first."""
    if org is not None:
        # The index gives a run together with its retries, and the previous page may have shown some of those.
        found = (run for run in starts.newest_first(runtime, job, org, before=before) if not before or run.run < before)
    else:
        having = ("status", status) if status else ("lane", None)
        found = (run for run in runtime.stores.runs.having(job, *having, before=before) if run.lane is None)
    listed: list[Run] = []
    following = None
    for looked_at, run in enumerate(found, 1):
        if status in (None, run.status):
            if len(listed) == _RUNS_A_PAGE:
                following = listed[-1].run
                break
            listed.append(run)
        if looked_at == _MOST_LOOKED_AT:
            following = run.run
            break

    def whole_firing(run: Run) -> list[Run] | None:
        """A page of all statuses holds a run's retries too, unless it begins or ends among them."""
        its = sorted((one for one in listed if one.first_run == run.first_run), key=lambda one: one.run)
        is_whole = status is None and its[0].parent is None and not (before or "").startswith(run.first_run)
        return its if is_whole else None

    reports = tuple(RunReader(runtime, run, whole_firing(run)).report() for run in listed)
    if not (before or following):
        return Page(reports, None, len(reports))
    # An organisation's list names only first runs, and holds neither their retries nor their statuses.
    tally = runtime.stores.runs.count(job, status) if org is None else None
    return Page(reports, following, tally.items if tally and tally.is_whole else None)


def impact(
    runtime: Runtime, action: str, job: str, key: str | None, org: str | None, only: Selection, *, estimate: bool
) -> Impact:
    """Counts what `action` would reach. With `estimate`, a long list of failed rows is sampled and not read whole."""
    in_doubt: int | None = None
    leaves_none, mates, retries = False, 0, []
    if action in ("retry_failed", "dismiss"):
        retryable = RetryableRows(runtime, job, key, org, action)
        reader, retries = RunReader(runtime, retryable.run), retryable.retries
        if estimate and reader.run.failed > MOST_ROWS:
            (rows, estimated), dismissed = _estimate_chosen(runtime, reader, only), reader.run.dismissed
        else:
            (rows, in_doubt, dismissed, mates), estimated = retryable.count(only), False
        leaves_none = (rows or 0) + dismissed >= reader.run.failed
    else:
        applies = partial(may_resume, runtime) if action == "resume" else _may_cancel
        reader = RunReader(runtime, find(runtime, job, key, action, applies, org=org))
        rows, estimated = _rows_left(reader.live)
    doubts = [one for one in reader.notable_effects if one.unsettled and (not only.rows or one.row in only.rows)]
    return Impact(
        report=report_of(reader.live),
        rows=rows,
        estimated=estimated,
        leaves_none=leaves_none,
        batch_mates=mates,
        state=state_of(reader.run, retries),
        in_doubt=len(doubts) if in_doubt is None else in_doubt,
        resendable=sum(kind_of(entry).resendable for entry in doubts),
    )


def _may_cancel(run: Run) -> bool:
    return run.status in HALTS_FROM[HaltRequest.CANCEL]


def _rows_left(run: Run) -> tuple[int | None, bool]:
    if not (progress := run.progress) or progress["total"] is None:
        return None, False
    return max(0, progress["total"] - progress["rows"]), progress["estimated"]


def _estimate_chosen(runtime: Runtime, reader: RunReader, only: Selection) -> tuple[int | None, bool]:
    if only.rows:
        # A uid may have failed in several steps, and a retry takes the rest of its batch.
        return len(set(only.rows)), len(reader.run.steps) > 1 or any(step.batched for step in reader.run.steps)
    if not only:
        return reader.run.failed - reader.run.dismissed, False
    found = causes_of(runtime, reader.run, reader.failure_batches)
    with_code = (one for one in found.causes if not only.codes or one.code in only.codes)
    return sum(one.open_rows for one in with_code if not only.causes or one.id in only.causes), found.sample is not None


def _ses_quota(runtime: Runtime, run: Run) -> dict[str, Any] | None:
    """Whether SES's daily quota will last for the run. None unless the run is unfinished and has been sending."""
    measure, progress = run.steps[-1].measure if run.steps else None, run.progress
    if run.status not in ACTIVE or not (progress and measure and measure.emails):
        return None
    needed = progress["emails_left"]
    try:
        quota = runtime.client("sesv2").get_account()["SendQuota"]
    except AWS_ERRORS as error:
        said = f"SES's quota could not be read: {aws_code(error)}."
        remedy = " That needs ses:GetAccount, which `eachturn sync` grants." * ("AccessDenied" in aws_code(error))
        return {"left": None, "needed": needed, "lasts": None, "text": said + remedy}
    if quota["Max24HourSend"] < 0:
        return {"left": None, "needed": needed, "lasts": True, "text": "SES's daily quota is unlimited."}
    left = max(0, int(quota["Max24HourSend"] - quota["SentLast24Hours"]))
    said, lasts = f"SES's daily quota has {left:,} emails left", None if needed is None else needed <= left
    if needed is not None:
        verdict = "It will last." if lasts else "It will not last, and the run will be held until there is room."
        said += f", and the step needs about {needed:,}. {verdict}"
    return {"left": left, "needed": needed, "lasts": lasts, "text": said + "." * (needed is None)}


def _next_step(advice: Advice, plain_text: str | None) -> NextStep:
    words = tuple(advice.words)
    return NextStep(text=advice.said, command=words, plain_text=plain_text, action=advice.action, run=advice.run)


def _effect_fields(entry: Entry, *, is_going: bool) -> dict[str, Any]:
    """A log entry, less the bookkeeping and the service's answer."""
    names = ("kind", "state", "at", "step", "row", *kind_of(entry).details, "late", "error", "key")
    is_cut_off = entry.state is State.SENDING and not is_going
    return {name: getattr(entry, name) for name in names} | ({"state": State.IN_DOUBT} if is_cut_off else {})


def _history_entry(happening: Happening, lane: int | None) -> HistoryEntry:
    what = happening.what if lane is None else f"{happening.what} in lane {lane}"
    return HistoryEntry(**asdict(replace(happening, what=what, event=legacy.event_of(happening))), lane=lane)


def _without_defaults(entry: HistoryEntry) -> dict[str, Any]:
    """The entry as it is stored, which leaves out what is not set."""
    fields = dataclasses.asdict(entry)
    lane = fields.pop("lane")
    return dict(attributes(Happening(**fields))) | ({} if lane is None else {"lane": lane})


def _summed(step: Step, lanes: list[Run]) -> Step:
    its = [lane for lane in lanes if lane.steps[-1].name == step.name]
    if not its or step.finished or step.joined:
        return step
    return replace(summed_step(step, [lane.steps[-1] for lane in its]), lanes_usage=total(lane.usage for lane in its))


def _at(entry: HistoryEntry) -> datetime:
    return entry.at
