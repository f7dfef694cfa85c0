"""`Client`, for a web app or a script."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator, Sequence
from datetime import date, datetime
from typing import Any

import msgspec
from msgspec.structs import asdict

from eachturn import events
from eachturn._client import backfills, logs
from eachturn._client.backfills import BackfillReport
from eachturn._client.connection import Connection, check_names, is_moving
from eachturn._client.failures import translated
from eachturn._client.logs import LogLine
from eachturn._client.reports import (
    Explanation,
    FailedRow,
    JobReport,
    Overview,
    Report,
    RunStatus,
    SettlementReport,
    explanation_of,
    failed_row,
    job_overview,
    report_of,
)
from eachturn._client.schedules import Schedules
from eachturn._commands.erase import Erasure
from eachturn._model.params import to_data
from eachturn._model.run import Run, Status
from eachturn._model.schedules import Cron, Every
from eachturn._queries import effects, overview
from eachturn._queries.effects import Finding, Findings
from eachturn._queries.runs import RunReport, recent
from eachturn.errors import Refused, RequestError, SetupError, StillRunning

_FIRST_POLL, _LONGEST_POLL = 0.25, 5


class Client:
    """Starts, reads and steers the runs of one deployed stack. Make one, and share it between threads.

    Give the stack's name, or the names of its resources. Nothing is asked of AWS until the first call.

    Where a method takes `job` and `run`, a `Report` can stand for both. `run` is a run's key or uid, and by default
    the one under way, or the newest. With `org`, only that organisation's runs can be found.
    """

    def __init__(
        self,
        stack: str | None = None,
        *,
        region: str | None = None,
        profile: str | None = None,
        session: Any = None,
        function_name: str | None = None,
        runs_table: str | None = None,
        log_table: str | None = None,
        function_arn: str | None = None,
        schedule_group: str | None = None,
        scheduler_role_arn: str | None = None,
    ) -> None:
        given = {
            "FunctionName": function_name or function_arn,
            "RunsTable": runs_table,
            "LogTable": log_table,
            "FunctionArn": function_arn,
            "ScheduleGroup": schedule_group,
            "SchedulerRoleArn": scheduler_role_arn,
        }
        names = {output: name for output, name in given.items() if name}
        if not (stack or names):
            raise SetupError("Client needs a stack. Give its name, or function_name, runs_table and log_table.")
        if session is not None and (region or profile):
            raise SetupError("Client was given a session, which has a region and a profile of its own. Leave them out.")
        self._connection = Connection(stack, names=names, session=session, profile=profile, region=region)
        self.schedules = Schedules(self._connection)

    def start(
        self,
        job: str,
        params: Any = None,
        *,
        org: str | None = None,
        key: str | None = None,
        at: datetime | None = None,
        rows: Sequence[str] | None = None,
        by: str | None = None,
        why: str | None = None,
    ) -> Report:
        """Starts a run, now or `at` a later time, and returns without waiting for it.

        `params` is a dataclass, a Pydantic model or a dict. The same `key` starts one run, however often it is sent.
        With `rows`, its loops handle only the rows with those uids.
        """
        check_names(job=job, org=org, key=key)
        with translated():
            data = to_data(params)
        fields = {"data": data, "org": org, "key": key, "at": None if at is None else _as_text(at)}
        return _answered(
            self._connection.send("run_now", job=job, wait=False, rows=_some(rows), by=by, why=why, **fields)
        )

    def try_job(
        self,
        job: str,
        params: Any = None,
        *,
        org: str | None = None,
        rows: Sequence[str] | None = None,
        limit: int | None = None,
    ) -> dict[str, Any]:
        """Takes one dry turn, and returns the `try` event's answer: what would be sent, written and billed."""
        check_names(job=job, org=org)
        with translated():
            data = to_data(params)
        return self._connection.send("try", job=job, data=data, org=org, rows=_some(rows), limit=limit)

    def get(self, job: str | Report, run: str | None = None, *, org: str | None = None) -> Report:
        with translated():
            return report_of(self._find(job, run, org).run)

    def wait(
        self, job: str | Report, run: str | None = None, *, org: str | None = None, timeout: float | None = None
    ) -> Report:
        """Returns the run once it has ended, stopped or been paused. Raises `StillRunning` after `timeout` seconds."""
        until, interval = math.inf if timeout is None else time.time() + timeout, _FIRST_POLL

        def pause(report: RunReport) -> None:
            nonlocal interval
            self._connection.wait_for(report.run, min(time.time() + interval, until), until)
            interval = min(interval * 1.5, _LONGEST_POLL)

        with translated():
            last = self._connection.follow(self._find(job, run, org), until, pause)
            if is_moving(last):
                reason = f"Run {last.run.run} of {last.run.job!r} is still {last.run.status} after {timeout:g} seconds."
                raise StillRunning(reason, "It goes on: wait again, or cancel it.", report=report_of(last.run))
            return report_of(last.run)

    def runs(
        self, job: str | None = None, *, org: str | None = None, status: RunStatus | None = None, limit: int = 20
    ) -> list[Report]:
        """Up to `limit` runs of the job, or of each job, newest first."""
        check_names(org=org, **({} if job is None else {"job": job}))
        if status is not None and status not in list(Status):
            remedy = f"Choose one of: {', '.join(Status)}."
            raise Refused(f"status is {status!r:.80}.", remedy, code="BAD_EVENT", choices=map(str, Status))
        if type(limit) is not int or limit < 1:
            raise Refused(f"limit is {limit!r:.80}.", "Give a whole number of 1 or more.", code="BAD_EVENT")
        with translated():
            return [report_of(one.run) for one in recent(self._connection.runtime, job, status, limit, org=org)]

    def failures(self, job: str | Report, run: str | None = None, *, org: str | None = None) -> Iterator[FailedRow]:
        """Every failed row of the run, read as it is needed."""
        report = self._find(job, run, org)

        def rows() -> Iterator[FailedRow]:
            with translated():
                for row in report.failures():
                    yield failed_row(row.failure, where=row.where, request_id=row.request_id, dismissed=row.dismissed)

        return rows()

    def explain(self, job: str | Report, run: str | None = None, *, org: str | None = None) -> Explanation:
        """The run with its history, its failures by cause, and what to do next."""
        with translated():
            return explanation_of(self._find(job, run, org))

    def logs(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        org: str | None = None,
        row: str | None = None,
        follow: bool = False,
    ) -> Iterator[LogLine]:
        """The run's lines in CloudWatch, or one row's. With `follow`, new ones come until the run is at rest."""
        return logs.lines(self._connection, self._find(job, run, org), row, follow=follow)

    def overview(self, *, org: str | None = None) -> Overview:
        """Every job, with its schedules, its last run and what needs a person."""
        check_names(org=org)
        connection, notes, described, group = self._connection, [], [], None
        try:
            described = connection.send("describe")["jobs"]
        except RequestError as error:
            notes.append(f"Jobs that have neither run nor a schedule are not listed. {error}")
        try:
            group = connection.outputs("ScheduleGroup", older="has no schedules that can be listed")["ScheduleGroup"]
        except Refused as error:
            notes.append(str(error))
        with translated():
            states, by_job = (
                overview.jobs(connection.runtime, described, group, org),
                {one["job"]: one for one in described},
            )
            jobs = tuple(job_overview(one, by_job.get(one.job, {})) for one in states)
            return Overview(jobs=jobs, notes=(*notes, *overview.notes(connection.runtime)))

    def find(self, term: str, *, job: str | None = None, org: str | None = None, limit: int = 50) -> Findings:
        """Every effect and failure for an address, a row's uid, or an id from Stripe or SES, newest first."""
        with translated():
            event = events.parse({"action": "find", "term": term, "job": job, "org": org, "limit": limit})
            return effects.find(self._connection.runtime, **asdict(event))

    def unsettled(self, job: str | None = None, *, org: str | None = None) -> list[Finding]:
        """Every open doubt and unfinished payment of the job, or of the stack, oldest first."""
        check_names(org=org, **({} if job is None else {"job": job}))
        with translated():
            return overview.every_unsettled(self._connection.runtime, job=job, org=org)

    def forget(self, term: str, *, job: str | None = None, org: str | None = None, dry: bool = False) -> Erasure:
        """Erases what eachturn holds about an address or a row. It cannot be undone, and `dry` only counts."""
        return msgspec.convert(self._connection.send("forget", term=term, job=job, org=org, dry=dry), Erasure)

    def jobs(self) -> list[JobReport]:
        """The deployed jobs, each with the JSON Schema of its parameters."""
        return msgspec.convert(self._connection.send("describe")["jobs"], list[JobReport])

    def pause(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        org: str | None = None,
        by: str | None = None,
        why: str | None = None,
    ) -> Report:
        """Halts a run until it is resumed. A turn under way notices at its next checkpoint."""
        return _answered(self._send("pause", job, run, org, by=by, why=why))

    def resume(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        org: str | None = None,
        force: bool = False,
        resend_in_doubt: bool = False,
        skip_row: bool = False,
        by: str | None = None,
        why: str | None = None,
    ) -> Report:
        """Carries on a stopped, paused, retrying or held run."""
        fields = {"force": force, "resend_in_doubt": resend_in_doubt, "skip_row": skip_row or None}
        return _answered(self._send("resume", job, run, org, by=by, why=why, **fields))

    def cancel(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        org: str | None = None,
        by: str | None = None,
        why: str | None = None,
    ) -> Report:
        """Ends a run, leaving its other rows unhandled."""
        return _answered(self._send("cancel", job, run, org, by=by, why=why))

    def retry_failed(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        org: str | None = None,
        force: bool = False,
        resend_in_doubt: bool = False,
        rows: Sequence[str] | None = None,
        codes: Sequence[str] | None = None,
        by: str | None = None,
        why: str | None = None,
    ) -> Report:
        """Runs the failed rows again, or those with these uids or codes, as a run of their own, which it returns."""
        fields = {"force": force, "resend_in_doubt": resend_in_doubt, "rows": _some(rows), "codes": _some(codes)}
        return _answered(self._send("retry_failed", job, run, org, by=by, why=why, **fields))

    def try_retry(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        org: str | None = None,
        resend_in_doubt: bool = False,
        rows: Sequence[str] | None = None,
        codes: Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """What `retry_failed` would send, write and bill, in the form of `try_job`, with the number of its `rows`."""
        fields = {"resend_in_doubt": resend_in_doubt, "rows": _some(rows), "codes": _some(codes)}
        return self._send("retry_failed", job, run, org, dry=True, **fields)

    def dismiss(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        org: str | None = None,
        rows: Sequence[str] | None = None,
        codes: Sequence[str] | None = None,
        by: str | None = None,
        why: str | None = None,
    ) -> Report:
        """Closes the failed rows, or those with these uids or codes, so that they no longer ask for attention."""
        return _answered(self._send("dismiss", job, run, org, rows=_some(rows), codes=_some(codes), by=by, why=why))

    def settle(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        happened: bool,
        org: str | None = None,
        row: str | None = None,
        key: str | None = None,
        id: str | None = None,
        by: str | None = None,
        why: str | None = None,
    ) -> SettlementReport:
        """Says whether a call in doubt, or an unfinished payment, happened. `row` or `key` says which."""
        answer = self._send("settle", job, run, org, happened=happened, row=row, key=key, id=id, by=by, why=why)
        return msgspec.convert(answer, SettlementReport)

    def backfill(
        self,
        job: str,
        start: date,
        end: date | None = None,
        *,
        org: str | None = None,
        schedule: Cron | Every | str | None = None,
        dry_run: bool = False,
    ) -> BackfillReport:
        """Has the engine run, oldest first, each firing from `start` to `end` that has no run. It is safe to repeat.

        A date is a whole day in the schedule's zone. `schedule` names one of the job's, or gives other times.
        """
        check_names(job=job, org=org)
        with translated():
            due = backfills.due_between(self._connection, job, start, end, org, schedule)
        return backfills.send(self._connection, job, org, due, dry_run=dry_run)

    def get_backfill(self, job: str, *, org: str | None = None) -> BackfillReport:
        """How far the job's backfill is. It lists no firings."""
        check_names(job=job, org=org)
        return backfills.send(self._connection, job, org, {}, dry_run=True)

    def cancel_backfill(self, job: str, *, org: str | None = None) -> int:
        """Cancels the backfill's run under way, and returns how many firings it drops."""
        check_names(job=job, org=org)
        return int(self._connection.send("cancel_backfill", job=job, org=org)["dropped"])

    def _find(self, job: str | Report, run: str | None, org: str | None) -> RunReport:
        return self._connection.report(*_named(job, run), org)

    def _send(self, action: str, job: str | Report, run: str | None, org: str | None, **fields: Any) -> dict[str, Any]:
        job, run = _named(job, run)
        check_names(job=job, run=run, org=org)
        return self._connection.send(action, job=job, run=run, org=org, **fields)


def _some(values: Sequence[str] | None) -> list[str] | None:
    """A bare text is one value, and not its letters."""
    return [values] if isinstance(values, str) else None if values is None else list(values)


def _as_text(moment: datetime) -> str:
    if not isinstance(moment, datetime) or moment.utcoffset() is None:
        remedy = "Give a datetime with its zone, as datetime.now(UTC) has."
        raise Refused(f"`at` is {moment!r:.80}.", remedy, code="BAD_EVENT")
    return moment.isoformat()


def _named(job: str | Report, run: str | None) -> tuple[str, str | None]:
    if not isinstance(job, Report):
        return job, run
    if run is not None:
        raise TypeError("A Report already names its run. Leave `run` out.")
    return job.job, job.run


def _answered(answer: dict[str, Any]) -> Report:
    return report_of(msgspec.convert(answer, Run, strict=False))
