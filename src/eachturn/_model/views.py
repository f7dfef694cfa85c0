"""What `Client` returns. These views are public, and apart from the stored records, so that those can change."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Generic, Literal, TypeVar

from msgspec.structs import asdict

from eachturn._model.approvals import ApprovalRequest, limits_in_words, request_of
from eachturn._model.encoding.codec import from_json
from eachturn._model.firings import ScheduleReport
from eachturn._model.run import ACTIVE, Run
from eachturn._model.usage import Usage

T = TypeVar("T")

RunStatus = Literal[
    "queued",
    "running",
    "retrying",
    "held",
    "waiting",
    "paused",
    "stopped",
    "cancelled",
    "completed",
    "partial",
    "skipped",
]


@dataclass(frozen=True)
class Page(Generic[T]):
    """Part of a long list. Pass `next` as `start` to get the following page. It is None on the last page."""

    items: tuple[T, ...]
    next: str | None
    # How many items the whole list has. None if it is too long to count cheaply.
    total: int | None = None


@dataclass(frozen=True, kw_only=True)
class FailedRow:
    """A row that failed. `uid` is its primary key as text, and `key` is the whole primary key."""

    step: str
    uid: str
    key: Any
    code: str
    message: str
    # Stripe's reason for declining a card, such as "insufficient_funds".
    decline_code: str | None = None
    # The rest is not set in `Report.failures`. `where` is the file and line of the job's code.
    where: str | None = None
    request_id: str | None = None
    dismissed: bool = False
    forgotten: bool = False
    # What a later retry made of it. None if no retry has taken it, or if that was not looked up.
    since: Literal["done", "done_or_passed_over", "failed_again"] | None = None


@dataclass(frozen=True, kw_only=True)
class CauseReport:
    """Failures of one step with one code and a similar message. `uid`, `message` and `where` are one example's."""

    id: str
    rows: int
    # How many of the rows are still failed and not dismissed, and how many a later retry has done or passed over.
    open_rows: int
    done_rows: int = 0
    step: str
    code: str
    uid: str
    message: str
    where: str | None
    # Stripe's reason for declining these cards. Each reason is a cause of its own.
    decline_code: str | None = None


@dataclass(frozen=True, kw_only=True)
class Finding:
    """An email or a call, or with the `kind` "failure" one failure of a row. `status` is what became of it."""

    at: datetime
    job: str
    # None for a live try.
    run: str | None
    org: str | None
    step: str | None
    row: str | None
    kind: str
    status: str
    what: str
    # What happened, as support staff would say it: "Charged 49.00 USD", "Declined: insufficient funds".
    headline: str
    # If it rests on a person's word: "Confirmed as sent, by Ana", and the reason that they gave.
    confirmed: str | None = None
    why: str | None = None
    # A later attempt at the same email or call has taken its place.
    replaced: bool = False
    # The Stripe customer that it was for.
    customer: str | None = None
    # SES's or Stripe's id.
    id: str | None = None
    # For `settle`.
    key: str | None = None
    code: str | None = None
    error: str | None = None
    service: str | None = None
    # Of Stripe's answer only the id, the amount, and the status or decline code are given. The rest may be secret.
    amount: str | None = None
    outcome: str | None = None
    is_test: bool | None = None
    # Set if it can be settled now: what its state means for the customer.
    advice: str | None = None
    idempotency_key: str | None = None
    # Whether settling it as having happened needs the service's id.
    settles_by_id: bool = False
    # Its stored `state`, `late`, and the fields of its kind, such as an email's `recipients` and `subject`.
    details: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class MoneyTotal:
    """One customer's payments and refunds in one currency, in its smallest unit. Each payment counts once."""

    currency: str
    # Set if the story has several Stripe customers, each of whom then has totals of their own.
    customer: str | None = None
    charged: int = 0
    refunded: int = 0
    paid_out: int = 0
    # Payments that Stripe had not completed when it answered, and refunds likewise.
    pending: int = 0
    refunds_pending: int = 0
    # Calls that may or may not have moved money.
    unknown: int = 0
    # Such as "Charged 98.00 USD, refunded 49.00 USD".
    text: str


@dataclass(frozen=True, kw_only=True)
class Findings:
    """A list of emails, calls and failures. `truncated` says that there are more."""

    found: tuple[Finding, ...]
    truncated: bool
    # For a run's effects: how many there are in all, if they could be counted cheaply.
    total: int | None = None
    # Only `find` sets the rest.
    totals: tuple[MoneyTotal, ...] = ()
    # Why these may not all be one person's, or why the totals may be wrong.
    warnings: tuple[str, ...] = ()
    # What no search can show.
    cannot_see: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class ProgressReport:
    """How far the current step is. What is not known is None. `basis` says where `total` comes from."""

    step: str
    rows: int
    total: int | None
    percent: int | None
    basis: str | None
    estimated: bool
    rows_a_second: float | None
    seconds_left: int | None
    ends_at: datetime | None
    limited_by: str | None
    emails_left: int | None
    # How many rows were expected, if the step has passed that. `total` is then None.
    outgrown: int | None = None


@dataclass(frozen=True, kw_only=True)
class Stall:
    """A run that should be moving and is not. `code` says how:

    - "silent": its turn has not been heard from, which may only be a slow row.
    - "dead": its turn's time has run out.
    - "late": its next turn has not begun when it should.

    Unless the turn is heard from first, the run gets the status `then` at about `goes_on_at`.
    """

    code: Literal["silent", "dead", "late"]
    since: datetime
    then: RunStatus
    goes_on_at: datetime


@dataclass(frozen=True, kw_only=True)
class HistoryEntry:
    """One entry in a run's timeline. It happened `times` times, the last at `last_at`.

    `note` is an error's message, or the reason that `by` gave. `what` is for people. Programs go by `event`, which is a
    status, or one of started, retry_started, first_turn, deployed, turn_failed, asked_to_pause, asked_to_cancel,
    resumed, approved, rejected, dismissed, dismissed_missed_steps, dismissed_notices,
    settled_as_made, settled_as_not_made and released.
    """

    at: datetime
    what: str
    event: str
    # The lane in which it happened, the options that `by` set, such as "force", and how many rows they chose.
    lane: int | None = None
    options: tuple[str, ...] = ()
    rows: int | None = None
    note: str | None
    by: str | None
    code: str | None
    where: str | None
    request_id: str | None
    version: str | None
    times: int
    last_at: datetime | None


@dataclass(frozen=True, kw_only=True)
class StepReport:
    """The totals of one step of a run."""

    name: str
    finished: bool
    done: int
    failed: int
    passed_over: dict[str, int]
    pages: int
    counts: dict[str, Any]
    # Whether `Client.results` has its values.
    collects: bool = False


@dataclass(frozen=True, kw_only=True)
class Report:
    """A run, as it stood when it was read. `job` with `run` or `uid` names it.

    `summary` is its totals as text, `result` what the handler returned, and `error_code` and `error_message` why it is
    retrying, held or stopped. Times are in UTC. The other fields are as in [the run's
    record](events.md#the-runs-record).
    """

    job: str
    run: str
    uid: str
    org: str | None
    params: Any
    trigger: str
    # The job and the run that started this one, or that it follows.
    started_by: tuple[str, str] | None
    # For a retry or a lane: the run that it came from.
    parent: str | None
    lane: int | None
    # The rows or codes that the run is limited to, in words.
    only: str | None
    status: RunStatus
    # False while it waits for its time or for another run, and if it was skipped.
    begun: bool
    # True until it ends or is paused.
    going: bool
    ended: bool
    # True if it completed and its loops met no row, as when an organisation's name is misspelt.
    found_no_rows: bool = False
    summary: str
    done: int
    failed: int
    dismissed: int
    passed_over: dict[str, int]
    turns: int
    attempt: int
    progress: ProgressReport | None
    counts: dict[str, Any]
    steps: tuple[StepReport, ...]
    # The first of them. `Client.failures` has all.
    failures: tuple[FailedRow, ...]
    result: Any
    error_code: str | None
    error_message: str | None
    # The file and line that raised the error, and the uid of the row that `skip_row` would skip.
    error_at: str | None
    stuck_row: str | None
    warnings: tuple[str, ...]
    # In a retry: what would now differ outside the loops and was not made, and the steps that have missed its rows.
    differences: tuple[str, ...]
    missed_steps: tuple[str, ...]
    # "pause" or "cancel", until the turn under way has noticed.
    requested: str | None
    # The run that this one waits for, or was skipped for.
    behind: str | None
    window_start: datetime
    created_at: datetime
    ended_at: datetime | None
    due_at: datetime | None
    # When it last finished a row or a step.
    progressed_at: datetime | None
    # The rows, emails and money of the run and its lanes, and its limits in words, such as "500.00 USD a day".
    usage: Usage
    limits: tuple[str, ...]
    # Set while it waits for `approve` or `reject`.
    approval: ApprovalRequest | None
    # These need more reads, so only `get`, `wait`, `watch`, `explain`, `runs` and `runs_page` set them.
    # `firing` and `firing_usage` hold the totals of the first run and its retries together.
    lanes: tuple[Report, ...] = field(default=(), compare=False)
    firing: dict[str, Any] | None = field(default=None, compare=False)
    firing_usage: Usage | None = field(default=None, compare=False)
    # The id of the run's last retry, if it has any.
    latest_retry: str | None = field(default=None, compare=False)
    stall: Stall | None = field(default=None, compare=False)
    # The run in the form that events answer with, and that `--json` prints.
    record: dict[str, Any] = field(compare=False, repr=False)


@dataclass(frozen=True, kw_only=True)
class SettlementReport:
    """What was said of a call, or with `released` the release of an unfinished row. `next` is what is left to do."""

    job: str
    run: str | None
    row: str | None
    key: str
    happened: bool
    released: bool = False
    by: str | None
    why: str | None
    at: datetime
    next: str = ""


@dataclass(frozen=True, kw_only=True)
class NextStep:
    """Something to do about a run. `command` is the words after `eachturn`, and is empty if there is nothing to run."""

    text: str
    command: tuple[str, ...]
    # The text without the command line's options. None if it is only about the command line.
    plain_text: str | None
    # The command as an event's action, and the run that it is for.
    action: str | None
    run: str | None


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """What happened to a run, and what to do. `ses_quota` has `left`, `needed`, `lasts` and `text`."""

    report: Report
    history: tuple[HistoryEntry, ...]
    history_dropped: int
    causes: tuple[CauseReport, ...]
    # If the causes' counts are estimates, how many rows they come from.
    sample: int | None
    # If so, the causes cover only `report.failures`.
    log_expired: bool
    rows_in_hand: tuple[str, ...]
    ses_quota: dict[str, Any] | None
    # Why the run is stuck, and why its owner could not be told.
    problems: tuple[str, ...]
    # Its effects that are in doubt, were confirmed late, or bounced.
    effects: Findings
    unfinished_payments: tuple[Finding, ...]
    unsettled_in_other_runs: tuple[Finding, ...]
    settlements: tuple[SettlementReport, ...]
    next: tuple[NextStep, ...]


@dataclass(frozen=True, kw_only=True)
class Impact:
    """What an action would reach. `report` is the run that it would act on."""

    report: Report
    # The failed rows that are chosen or, for resume and cancel, the rows left in the step. None if not known.
    rows: int | None
    estimated: bool
    # True if every failed row is either chosen or already dismissed.
    leaves_none: bool
    # How many of the chosen calls are in doubt, and how many of those `resend_in_doubt` would make again.
    in_doubt: int
    resendable: int
    # How many of `rows` a retry takes only because they share a batch with a chosen row.
    batch_mates: int = 0
    # Give this to the action as `state=`, and it is refused if the run has changed since it was counted.
    state: str = ""


@dataclass(frozen=True, kw_only=True)
class JobReport:
    """A deployed job. `params` is the JSON Schema of its parameters, and `error` why it cannot be imported."""

    job: str
    doc: str | None
    params: dict[str, Any] | None
    after: tuple[str, ...]
    error: str | None


@dataclass(frozen=True, kw_only=True)
class Need:
    """Something that waits for a person. `command` is the words after `eachturn` that show or mend it.

    One need stands for all of a job's runs with the same cause. `runs` has their keys, newest first, and `run` is the
    first. The lower its `rank`, the worse it is.
    """

    code: str
    text: str
    run: str | None
    command: tuple[str, ...]
    runs: tuple[str, ...] = ()
    rank: int = 0
    # For failed rows: by run, the `causes` that select these rows in `retry_failed` or `dismiss`, where they are known.
    causes: dict[str, tuple[str, ...]] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class JobOverview:
    """One job in an `Overview`, with its schedules, its `last` run and, as `needs`, what waits for a person."""

    job: str
    doc: str | None
    after: tuple[str, ...]
    schedules: tuple[ScheduleReport, ...]
    # How many schedules the job has for single organisations. It is 0 in the overview of one organisation.
    org_schedules: int
    last: Report | None
    # The statuses of its latest runs, newest first.
    recent: tuple[RunStatus, ...]
    # The places in `recent` of the runs that found no rows.
    empty: tuple[int, ...] = ()
    # Worst first.
    needs: tuple[Need, ...]
    # The backfills that are under way. They list no firings.
    backfills: tuple[BackfillReport, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Overview:
    """The jobs of a stack, or one page of them.

    `notes` say what could not be looked at. `total` counts all jobs, and `matched` those with the name asked for.
    `next` is the next page's `start`.
    """

    jobs: tuple[JobOverview, ...]
    notes: tuple[str, ...]
    total: int
    matched: int
    next: str | None


@dataclass(frozen=True, kw_only=True)
class FiringReport:
    """One scheduled time of a backfill, in the schedule's zone, and the run that it had before this request."""

    time: datetime
    params: Any
    run: str | None
    status: RunStatus | None
    missing: bool
    # If its run was cancelled part-way: how many rows it had done. Resume that run, or backfill with `again`.
    cancelled_after: int | None = None


@dataclass(frozen=True, kw_only=True)
class BackfillReport:
    """A job's backfill. `current` is the id of the run that it is at, and `pending` counts the runs still to begin.

    After a dry run, `warning` is set if some of the missing times are from before the job's first run. The command line
    and the console then ask for `force`.
    """

    job: str
    org: str | None
    firings: tuple[FiringReport, ...]
    current: str | None
    pending: int
    # How many of its firings have been run, before `current`.
    ended: int = 0
    warning: str | None = None


@dataclass(frozen=True, kw_only=True)
class LogLine:
    """A line of the function's log. One that Lambda itself wrote has no `level` and no `fields`."""

    at: datetime
    level: str | None
    message: str
    fields: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class CheckReport:
    """One finding of `doctor`. `command` is the words after `eachturn` that show more, if any do."""

    check: str
    status: Literal["ok", "warning", "problem", "unknown"]
    detail: str
    command: tuple[str, ...] = ()


def report_of(run: Run) -> Report:
    record = run.attributes()
    return Report(
        job=run.job,
        run=run.run,
        uid=run.run_uid,
        org=run.org,
        params=from_json(run.data),
        trigger=run.trigger.value,
        started_by=run.started_by,
        parent=run.parent,
        lane=run.lane,
        only=str(run.only) if run.only else None,
        status=run.status.value,
        begun=run.has_begun,
        going=run.is_going,
        ended=run.status not in ACTIVE,
        found_no_rows=run.found_no_rows,
        summary=run.summary,
        done=run.done,
        failed=run.failed,
        dismissed=run.dismissed,
        passed_over=run.passed_over,
        turns=run.turns,
        attempt=run.attempt,
        progress=ProgressReport(**progress) if (progress := run.progress) else None,
        counts=record["counts"],
        steps=tuple(
            StepReport(
                name=one.name,
                finished=one.finished,
                done=one.done,
                failed=one.failed,
                passed_over=dict(one.passed_over),
                pages=one.pages,
                counts=dict(one.counts),
                collects=one.collected is not None,
            )
            for one in run.own_steps
        ),
        failures=tuple(FailedRow(**asdict(one)) for one in run.failures),
        result=run.result,
        error_code=run.error.code if run.error else None,
        error_message=run.error.message if run.error else None,
        error_at=run.error_at,
        stuck_row=run.stuck_row.uid if run.stuck_row else None,
        warnings=run.warnings,
        differences=run.differences,
        missed_steps=run.open_missed_steps,
        requested=run.request.value if run.request else None,
        behind=run.behind,
        window_start=run.window_start,
        created_at=run.created_at,
        ended_at=run.ended_at,
        due_at=run.due_at,
        progressed_at=run.progressed_at,
        usage=run.usage,
        limits=limits_in_words(run),
        approval=request_of(run),
        record=record,
    )
