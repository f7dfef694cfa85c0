"""What `Client` returns. These are public and apart from the stored records, so that those are free to change."""

from __future__ import annotations

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal

from msgspec.structs import asdict

from eachturn._model.definitions import ScheduleReport
from eachturn._model.encoding.codec import from_json
from eachturn._model.run import ACTIVE, Failure, Run
from eachturn._queries.overview import JobState, Need
from eachturn._queries.runs import RunReport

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


@dataclass(frozen=True, kw_only=True)
class FailedRow:
    step: str
    uid: str
    key: Any
    code: str
    message: str
    # Only from `Client.failures`: the file and line of the job's code, and Lambda's id of the invocation.
    where: str | None = None
    request_id: str | None = None
    dismissed: bool = False


@dataclass(frozen=True, kw_only=True)
class ProgressReport:
    """How far the step in hand is. What is not known is None. `basis` says where `total` comes from."""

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


@dataclass(frozen=True, kw_only=True)
class HistoryEntry:
    """`note` is an error's message, or the reason that `by` gave. It happened `times` times, the last at `last_at`."""

    at: datetime
    what: str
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
    name: str
    finished: bool
    done: int
    failed: int
    counts: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class Report:
    """A run, as it stood when it was read. `job` with `run` or `uid` names it."""

    job: str
    run: str
    uid: str
    org: str | None
    params: Any
    trigger: str
    # The job and the run that started this one, or that it follows.
    started_by: tuple[str, str] | None
    status: RunStatus
    ended: bool
    summary: str
    done: int
    failed: int
    dismissed: int
    progress: ProgressReport | None
    counts: dict[str, Any]
    steps: tuple[StepReport, ...]
    # The first of them. `Client.failures` has all.
    failures: tuple[FailedRow, ...]
    result: Any
    error_code: str | None
    error_message: str | None
    warnings: tuple[str, ...]
    # "pause" or "cancel", until the turn under way has noticed.
    requested: str | None
    # The run that this one waits for, or was skipped for.
    behind: str | None
    window_start: datetime
    created_at: datetime
    ended_at: datetime | None


@dataclass(frozen=True, kw_only=True)
class SettlementReport:
    """What was said of a call in doubt. `next` is what is left to do."""

    job: str
    run: str | None
    row: str | None
    key: str
    happened: bool
    by: str | None
    why: str | None
    at: datetime
    next: str


@dataclass(frozen=True, kw_only=True)
class JobReport:
    """A deployed job. `params` is the JSON Schema of its parameters, and `error` why it cannot be imported."""

    job: str
    doc: str | None
    params: dict[str, Any] | None
    after: tuple[str, ...]
    error: str | None


@dataclass(frozen=True, kw_only=True)
class CauseReport:
    """Failures with one code and much the same message. `uid`, `message` and `where` are the first one's."""

    rows: int
    step: str
    code: str
    uid: str
    message: str
    where: str | None


@dataclass(frozen=True, kw_only=True)
class NextStep:
    """`command` is the words after `eachturn`, and is empty if there is nothing to run."""

    text: str
    command: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """What happened to a run, and what to do. `ses_quota` has `left`, `needed`, `lasts` and `text`."""

    report: Report
    history: tuple[HistoryEntry, ...]
    causes: tuple[CauseReport, ...]
    rows_in_hand: tuple[str, ...]
    ses_quota: dict[str, Any] | None
    next: tuple[NextStep, ...]


@dataclass(frozen=True, kw_only=True)
class JobOverview:
    job: str
    doc: str | None
    after: tuple[str, ...]
    schedules: tuple[ScheduleReport, ...]
    last: Report | None
    # The statuses of its latest runs, newest first.
    recent: tuple[RunStatus, ...]
    needs: tuple[Need, ...]


@dataclass(frozen=True, kw_only=True)
class Overview:
    """`notes` say what could not be looked at."""

    jobs: tuple[JobOverview, ...]
    notes: tuple[str, ...]


def explanation_of(report: RunReport) -> Explanation:
    return Explanation(
        report=report_of(report.run),
        history=tuple(HistoryEntry(**asdict(one)) for one in report.history),
        causes=tuple(CauseReport(**asdict(one)) for one in report.causes().causes),
        rows_in_hand=tuple(report.rows_in_hand),
        ses_quota=report.quota,
        next=tuple(NextStep(text=one.said, command=tuple(one.words)) for one in report.advice()),
    )


def job_overview(state: JobState, described: dict[str, Any]) -> JobOverview:
    return JobOverview(
        job=state.job,
        doc=described.get("doc"),
        after=tuple(described.get("after", ())),
        schedules=state.schedules,
        last=report_of(state.last) if state.last else None,
        recent=tuple(status.value for status in state.recent),
        needs=state.needs,
    )


def failed_row(failure: Failure, **more: Any) -> FailedRow:
    return FailedRow(**asdict(failure), **more)


def report_of(run: Run) -> Report:
    return Report(
        job=run.job,
        run=run.run,
        uid=run.run_uid,
        org=run.org,
        params=from_json(run.data),
        trigger=run.trigger.value,
        started_by=run.started_by,
        status=run.status.value,
        ended=run.status not in ACTIVE,
        summary=run.summary,
        done=run.done,
        failed=run.failed,
        dismissed=run.dismissed,
        progress=ProgressReport(**progress) if (progress := run.progress) else None,
        counts=run.attributes()["counts"],
        steps=tuple(
            StepReport(name=one.name, finished=one.finished, done=one.done, failed=one.failed, counts=dict(one.counts))
            for one in run.own_steps
        ),
        failures=tuple(map(failed_row, run.failures)),
        result=run.result,
        error_code=run.error.code if run.error else None,
        error_message=run.error.message if run.error else None,
        warnings=run.warnings,
        requested=run.request.value if run.request else None,
        behind=run.behind,
        window_start=run.window_start,
        created_at=run.created_at,
        ended_at=run.ended_at,
    )
