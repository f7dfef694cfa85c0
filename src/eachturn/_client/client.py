"""`Client`: the one way to a deployed stack, for the command line, the console, a web app or a script."""

import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from datetime import UTC, date, datetime
from typing import Any, Literal, TypeVar

import msgspec
from msgspec.structs import asdict

from eachturn import events
from eachturn._client import connection, doctor, schedules
from eachturn._client.connection import Connection, translated
from eachturn._client.schedules import Schedules
from eachturn._commands.erase import Erasure
from eachturn._effects.registry import KINDS
from eachturn._model import exports
from eachturn._model.declared_limits import Limits, check_limits
from eachturn._model.plans import PlanReport, plan_report
from eachturn._model.run import Run, Selection, Status
from eachturn._model.schedules import Cron, Every
from eachturn._model.sent_params import to_data
from eachturn._model.views import (
    BackfillReport,
    CheckReport,
    Explanation,
    FailedRow,
    Finding,
    Findings,
    Impact,
    JobReport,
    LogLine,
    Overview,
    Page,
    Report,
    RunStatus,
    SettlementReport,
    report_of,
)
from eachturn._queries import before_start, effects, failures, lookup, overview, results, runs, story
from eachturn._queries.before_start import StartReview
from eachturn._queries.next_actions import AllowedActions, allowed_actions
from eachturn._queries.runs import RunReader
from eachturn.errors import Refused, RequestError, SetupError, StillRunning, check_names

T = TypeVar("T")

# In seconds.
_FIRST_POLL, _LONGEST_POLL, _WATCH_POLL = 0.25, 5, 1
_CONFIRMED = ("resume", "cancel", "retry_failed", "dismiss")


class Client:
    """Starts, reads and steers the runs of one deployed stack. Make one, and share it between threads.

    It needs none of eachturn's extras, and asks nothing of AWS until its first call. Its calls block, so async code
    should make them in a thread. Each error that it raises is a `RequestError`.

    Give the stack's name, and it reads the stack's outputs once. If you deploy by other means, give `function_name`,
    `runs_table` and `log_table`, and for schedules also `function_arn`, `schedule_group` and `scheduler_role_arn`. It
    then never calls CloudFormation, but `logs` and `doctor` need the stack's name. `region` and `profile`, or a boto3
    `session`, take the place of the environment's.

    The caller needs the stack's [operator's policy](commands.md#permissions). The reader's is enough for the methods
    that only read, except `jobs`, `describe` and the tries, which invoke the function.

    These arguments mean the same in every method:

    - `run` is a run id or uid, and can [often be left out](commands.md#which-run). A `Report` can stand for both `job`
      and `run`.
    - With `org`, another organisation's run raises `NotFound`. So pass the signed-in user's organisation along with any
      run that a web request names.
    - `by` and `why` go in the run's timeline.
    - `rows`, `codes` and `causes` may not be empty lists, so that "none" is never taken for "all".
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
        self.stack = stack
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
        handler: str | None = None,
        window_start: datetime | None = None,
        by: str | None = None,
        why: str | None = None,
    ) -> Report:
        """Starts a run, and returns as soon as it exists. Under the job's `overlap`, that run may be `skipped`.

        - `params` is a dataclass, a Pydantic model or a dict. A wrong one raises `InvalidParams`, and no run is made.
        - With `org`, the run reaches only that organisation's rows.
        - Every call with the same `key` returns the same run, so give one wherever a request can be repeated, as by a
          double click. If the answer is lost, the client sends the start again only if it has a `key`. Otherwise it
          raises `NoAnswer` with `in_doubt` set.
        - `at` is when to start, as a datetime with its zone.
        - With `rows`, the loops handle only the rows with those uids. What the job would send, call, start or write
          outside its loops is then left out, with a warning, unless it is in `every_turn`.
        - `handler` and `window_start` are as in the [`run_now` event](events.md#run_now).
        """
        check_names(job=job, org=org, key=key)
        with translated():
            data = to_data(params)
        fields = {"data": data, "org": org, "key": key, "rows": _some(rows), "handler": handler, "by": by, "why": why}
        times = _as_text(at=at, window_start=window_start)
        return _answered(self._connection.send("run_now", job=job, wait=False, **fields, **times))

    def review_start(
        self,
        job: str,
        params: Any = None,
        *,
        org: str | None = None,
        at: datetime | None = None,
        rows: Sequence[str] | None = None,
        handler: str | None = None,
        window_start: datetime | None = None,
        key: str | None = None,
    ) -> StartReview:
        """Returns what to tell a person before a `start` with these arguments. It changes nothing.

        `start` itself refuses no date. A caller who may not read the runs gets no `same_rows`.
        """
        check_names(job=job, org=org, key=key)
        _as_text(at=at, window_start=window_start)
        same_rows = started = None
        try:
            with translated():
                which = {"handler": handler or job, "data": to_data(params), "org": org, "rows": _some(rows) or ()}
                same_rows = before_start.same_rows(self._connection.runtime, job, **which)
                started = before_start.started_by(self._connection.runtime, job, key, org) if key else None
        except RequestError as error:
            if error.code != "ACCESS_DENIED":
                raise
        warning = before_start.future_date(job, window_start, at, datetime.now(UTC))
        return StartReview(warning=warning, same_rows=same_rows, started=started)

    def try_job(
        self,
        job: str,
        params: Any = None,
        *,
        org: str | None = None,
        rows: Sequence[str] | None = None,
        limit: int | None = None,
        handler: str | None = None,
        window_start: datetime | None = None,
        live: bool = False,
        strict: bool = False,
    ) -> dict[str, Any]:
        """Takes one turn, and returns the `try` event's answer: what the turn sends, writes and bills.

        The turn is dry unless `live` is set. In the answer, `unseen` says where a whole run may do more, and `nouns`
        what to call an item of each list.
        """
        check_names(job=job, org=org)
        with translated():
            data = to_data(params)
        fields = {"data": data, "org": org, "rows": _some(rows), "limit": limit, "handler": handler}
        fields |= {"live": live, "strict": strict} | _as_text(window_start=window_start)
        return _with_nouns(self._connection.send("try", job=job, **fields))

    def plan(
        self,
        job: str,
        params: Any = None,
        *,
        org: str | None = None,
        rows: Sequence[str] | None = None,
        handler: str | None = None,
        window_start: datetime | None = None,
        by: str | None = None,
    ) -> PlanReport:
        """Starts a plan, and returns at once. A plan is a whole dry run that adds up what a run would do.

        It sends, charges and writes nothing, takes no lock, starts no other job, and tells the owner nothing. It heeds
        keys, blocks and unfinished rows as a run would, but waits for no `rate` or delay and pauses at no limit. As in
        a dry try, reads are real and `write_sql` is rolled back. It is kept for 30 days, and `cancel` takes its key.

        With no `params` it takes the schedule's, if all the organisation's schedules, or else the job's, have the same.
        """
        check_names(job=job, org=org)
        with translated():
            data = to_data(params)
        if data is None and org is not None and (own := self.schedules.list(job, org=org)):
            data = own[0].params if all(one.params == own[0].params for one in own) else {}
        fields = {"data": data, "org": org, "rows": _some(rows), "handler": handler, "by": by}
        answer = self._connection.send("plan", job=job, **fields, **_as_text(window_start=window_start))
        return msgspec.convert(answer, PlanReport)

    def get_plan(self, job: str, plan: str, *, org: str | None = None) -> PlanReport:
        """The plan with this key, as far as it has got."""
        return plan_report(self._find_plan(job, plan, org))

    def watch_plan(self, plan: PlanReport, *, timeout: float | None = None) -> Iterator[PlanReport]:
        """Yields the plan now and then each second, until it has ended or the time is up."""
        until = _deadline(timeout)
        while True:
            found = self._find_plan(plan.job, plan.plan, None)
            yield (plan := plan_report(found))
            if plan.ended or time.time() >= until:
                return
            self._connection.wait_for(found, min(time.time() + _WATCH_POLL, until), until)

    def _find_plan(self, job: str, plan: str, org: str | None) -> Run:
        check_names(job=job, run=plan, org=org)
        with translated():
            return lookup.find_plan(self._connection.runtime, job, plan, org)

    def get(self, job: str | Report, run: str | None = None, *, org: str | None = None) -> Report:
        """Returns the run as it stands now."""
        with translated():
            return self._find(job, run, org).report()

    def wait(
        self, job: str | Report, run: str | None = None, *, org: str | None = None, timeout: float | None = None
    ) -> Report:
        """Returns the run once it has ended, stopped or been paused. Raises `StillRunning` after `timeout` seconds."""
        until, interval = _deadline(timeout), _FIRST_POLL
        with translated():
            while (reader := self._find(job, run, org)).is_moving:
                job, run = reader.run.job, reader.run.run
                if time.time() >= until:
                    reason = f"Run {run} of {job!r} is still {reader.run.status} after {timeout:g} seconds."
                    raise StillRunning(reason, "It goes on: wait again, or cancel it.", report=reader.report())
                self._connection.wait_for(reader.run, min(time.time() + interval, until), until)
                interval = min(interval * 1.5, _LONGEST_POLL)
            return reader.report()

    def watch(
        self, job: str | Report, run: str | None = None, *, org: str | None = None, timeout: float | None = None
    ) -> Iterator[Report]:
        """Yields the run now and then each second, until it has ended, stopped or been paused, or the time is up."""
        until = _deadline(timeout)
        while True:
            with translated():
                reader = self._find(job, run, org)
                job, run = reader.report(), None
            yield job
            if not reader.is_moving or time.time() >= until:
                return
            self._connection.sleep(max(0, min(_WATCH_POLL, until - time.time())))

    def runs(
        self, job: str | None = None, *, org: str | None = None, status: RunStatus | None = None, limit: int = 20
    ) -> list[Report]:
        """Up to `limit` runs of the job, or of each job, newest first."""
        check_names(org=org, **({} if job is None else {"job": job}))
        _check_filter(status=status, limit=limit)
        with translated():
            return [one.report() for one in runs.recent(self._connection.runtime, job, status, limit, org=org)]

    def runs_page(
        self, job: str, *, org: str | None = None, status: RunStatus | None = None, start: str | None = None
    ) -> Page[Report]:
        """Returns up to 25 of the job's runs, newest first. Pass the page's `next` as `start` for the following one."""
        check_names(job=job, org=org, run=start)
        _check_filter(status=status)
        with translated():
            return runs.page(self._connection.runtime, job, org, status, start)

    def failures(
        self, job: str | Report, run: str | None = None, *, org: str | None = None, cause: str | None = None
    ) -> Iterator[FailedRow]:
        """Every failed row of the run, read as it is needed. `cause` is the `id` of a `CauseReport`."""
        with translated():
            reader = self._find(job, run, org)
            return _translating(failures.every(self._connection.runtime, reader.run, cause, reader.later_retries()))

    def failures_csv(
        self, job: str | Report, run: str | None = None, *, org: str | None = None, cause: str | None = None
    ) -> Iterator[str]:
        """The failed rows as pieces of a CSV file that is safe to open in a spreadsheet."""
        return failures.as_csv(self.failures(job, run, org=org, cause=cause))

    def results(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        org: str | None = None,
        step: str | None = None,
        format: Literal["csv", "jsonl"] = "csv",
    ) -> Iterator[str]:
        """What a loop with `collect=True` has kept, as pieces of a CSV or JSON Lines file, read as they are needed.

        It covers the run with its lanes and retries, each as of its last checkpoint. `step` picks one of several loops.

        The CSV has a column for each key that any dict has, or each place in a tuple. Other values go under "value".
        Text that a spreadsheet would take for a formula gets a leading apostrophe, and control characters are escaped.
        JSON Lines changes no text. A value that `forget` has erased reads "(forgotten)".
        """
        if format not in exports.CONTENT_TYPES:
            raise ValueError(f"format is {format!r}. Give 'csv' or 'jsonl'.")
        found = self._find(job, run, org).run
        with translated():
            values = results.values_of(self._connection.runtime, found, step)
        return _translating(exports.exported(values.chunks, format))

    def failures_page(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        org: str | None = None,
        cause: str | None = None,
        start: str | None = None,
    ) -> Page[FailedRow]:
        """Up to 50 failed rows. A page of a rare cause may be short or empty, and still have a `next`.

        It leaves `since` unset while the last retry has over 1,000 failed rows. `failures` always sets it.
        """
        with translated():
            reader = self._find(job, run, org)
            later = reader.later_retries(most=failures.MOST_ROWS)
            page = failures.page(self._connection.runtime, reader.failure_batches, start, cause, later)
            return dataclasses.replace(page, total=failures.total(self._connection.runtime, reader.run, cause))

    def effects(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        org: str | None = None,
        kind: str | None = None,
        to: str | None = None,
        unsettled: bool = False,
        limit: int | None = 100,
    ) -> Findings:
        """Returns the emails and calls of a run and its retries, those in doubt and bounces first.

        `to` is part of an address, and `limit=None` gives all.
        """
        _check_filter(limit=1 if limit is None else limit)
        with translated():
            runtime, found = self._connection.runtime, self._find(job, run, org).run
            return effects.of_run(runtime, found, kind=kind, to=to, only_unsettled=unsettled, limit=limit)

    def explain(
        self, job: str | Report, run: str | None = None, *, org: str | None = None, other_runs: bool = True
    ) -> Explanation:
        """Returns the run with its timeline, its failures by cause, and what to do next.

        With `other_runs=False` it does not look for the job's unfinished rows, or for other runs' calls in doubt.
        """
        with translated():
            return self._find(job, run, org).explanation(other_runs=other_runs)

    def allowed_actions(self, job: str | Report, run: str | None = None, *, org: str | None = None) -> AllowedActions:
        """Which of pause, resume, cancel, retry_failed, dismiss, approve and reject the run would accept now."""
        with translated():
            return allowed_actions(self._connection.runtime, self._find(job, run, org).run)

    def impact(
        self,
        action: Literal["resume", "cancel", "retry_failed", "dismiss"],
        job: str | Report,
        run: str | None = None,
        *,
        org: str | None = None,
        rows: Sequence[str] | None = None,
        codes: Sequence[str] | None = None,
        causes: Sequence[str] | None = None,
        estimate: bool = False,
    ) -> Impact:
        """Counts the rows and the calls in doubt that an action would reach, for a confirmation. It changes nothing.

        It reads every failed row or, with `estimate`, about 1,000, and refuses a choice that fits none. Give the
        answer's `state` to the action, which is then refused if the run has changed.
        """
        job, run = _named(job, run, org)
        if action not in _CONFIRMED:
            raise Refused(f"action is {action!r:.80}.", f"Choose one of: {', '.join(_CONFIRMED)}.", code="BAD_EVENT")
        with translated():
            chosen = _chosen(rows, codes, causes)
            # Check the choice as the function would, so that an empty list does not count as every row.
            events.parse({"action": "dismiss", "job": job} | chosen)
            only = msgspec.convert(chosen, Selection)
            return runs.impact(self._connection.runtime, action, job, run, org, only, estimate=estimate)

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
        return _translating(connection.lines(self._connection, self._find(job, run, org), row, follow=follow))

    def overview(
        self,
        job: str | None = None,
        *,
        org: str | None = None,
        matching: str = "",
        start: str | None = None,
        limit: int | None = None,
        jobs: Sequence[JobReport] | None = None,
        skip_schedules: int = 0,
    ) -> Overview:
        """Returns every job, or one, with its schedules, its last run and what needs a person.

        `matching` is part of a job's name. With `limit`, pass the answer's `next` as `start` for the following jobs.
        `jobs` is an earlier answer of `jobs()`, which saves invoking the function. With `job` and no `org`, ten of the
        organisations' own schedules are listed, after the first `skip_schedules`.
        """
        check_names(org=org, **({} if job is None else {"job": job}))
        _check_filter(limit=1 if limit is None else limit)
        if type(skip_schedules) is not int or skip_schedules < 0:
            reason = f"skip_schedules is {skip_schedules!r:.80}."
            raise Refused(reason, "Give a whole number, 0 or more.", code="BAD_EVENT")
        notes, group = [], None
        try:
            jobs = self.jobs() if jobs is None else jobs
        except RequestError as error:
            notes.append(f"Jobs that have neither run nor a schedule are not listed. {error}")
        with translated():
            try:
                group = self._connection.outputs("ScheduleGroup")["ScheduleGroup"]
            except Refused as error:
                notes.append(f"Schedules are not listed. {error}")
            found = overview.jobs(
                self._connection.runtime,
                jobs or (),
                group,
                org,
                only=job,
                matching=matching,
                start=start,
                limit=limit,
                skip_schedules=skip_schedules,
            )
        return dataclasses.replace(found, notes=(*notes, *found.notes))

    def job_names(self) -> list[str]:
        """The jobs that have run, in order of name. Unlike `jobs`, it does not invoke the function."""
        with translated():
            return overview.job_names(self._connection.runtime)

    def doctor(self, *, senders: Sequence[str] = (), live: bool = False) -> list[CheckReport]:
        """Looks for trouble in the stack. It needs [more permissions](commands.md#permissions) than the operator's.

        With `live` it also runs a built-in job, which takes about four minutes.
        """
        with translated():
            return doctor.examine(self._connection, _some(senders) or (), live=live)

    def find(self, term: str, *, job: str | None = None, org: str | None = None, limit: int = 50) -> Findings:
        """One customer's story: every attempt at an email or a call, and every failure, newest first, with totals.

        `term` is a whole address, a Stripe customer, a row's uid, a value of a `find_by` column, or an id from Stripe
        or SES. An address also finds the Stripe writes that gave it, as `receipt_email` does. `limit` is at most 1,000.
        """
        with translated():
            event = events.parse({"action": "find", "term": term, "job": job, "org": org, "limit": limit})
            return story.find(self._connection.runtime, **asdict(event))

    def unsettled(
        self, job: str | Sequence[str] | None = None, *, org: str | None = None, limit: int | None = None
    ) -> list[Finding]:
        """Returns every call in doubt and unfinished row of one job, of a list of jobs or of all, oldest first."""
        jobs = _some(job)
        check_names(org=org)
        for name in jobs or ():
            check_names(job=name)
        _check_filter(limit=1 if limit is None else limit)
        with translated():
            return overview.every_unsettled(self._connection.runtime, jobs, org, limit)

    def get_unsettled(
        self, job: str, run: str | None = None, *, kind: str, key: str, org: str | None = None
    ) -> Finding:
        """Reads one entry of `unsettled` again, by its `Finding`'s fields. It is refused if that has been settled."""
        check_names(job=job, run=run, org=org)
        with translated():
            return effects.one_unsettled(self._connection.runtime, job, run, kind, key, org)

    def forget(self, term: str, *, job: str | None = None, org: str | None = None, dry: bool = False) -> Erasure:
        """Erases what eachturn holds about an address or a row. It cannot be undone. With `dry` it only counts."""
        return msgspec.convert(self._connection.send("forget", term=term, job=job, org=org, dry=dry), Erasure)

    def jobs(self) -> list[JobReport]:
        """The deployed jobs, each with the JSON Schema of its parameters."""
        return msgspec.convert(self._connection.send("describe")["jobs"], list[JobReport])

    def describe(self, job: str, params: Any = None) -> JobReport:
        """One deployed job. With `params`, it raises `InvalidParams` if a start would."""
        check_names(job=job)
        with translated():
            return msgspec.convert(self._connection.describe(job, data=to_data(params)), JobReport)

    def pause(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        org: str | None = None,
        by: str | None = None,
        why: str | None = None,
    ) -> Report:
        """Halts a run until it is resumed.

        Within about a second no row starts, and a row that has not acted stops before its first email or call. A row
        that has acted finishes first, so that nobody is left charged and unrecorded.
        """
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
        state: str | None = None,
        changed: Literal["same", "new"] | None = None,
        by: str | None = None,
        why: str | None = None,
    ) -> Report:
        """Carries on a stopped, paused, retrying or held run.

        `force` is needed for a cancelled run, or if another run was started after it. `skip_row` records the row that
        the run is stuck on as failed. The other options are as for `retry_failed`.
        """
        fields = {"force": force, "resend_in_doubt": resend_in_doubt, "skip_row": skip_row or None, "changed": changed}
        return _answered(self._send("resume", job, run, org, state=state, by=by, why=why, **fields))

    def cancel(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        org: str | None = None,
        by: str | None = None,
        why: str | None = None,
    ) -> Report:
        """Ends a run, leaving its other rows unhandled. A turn under way stops as it does for `pause`."""
        return _answered(self._send("cancel", job, run, org, by=by, why=why))

    def approve(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        pause: str | None = None,
        limits: Limits | None = None,
        org: str | None = None,
        by: str | None = None,
        why: str | None = None,
    ) -> Report:
        """Carries on a run that waits for approval: at a limit, after a canary, for bounces, or with its plan.

        It answers one pause: the one that the `Report` shows, or `pause`, which is that report's `approval.pause`. If
        the run has moved on since, it is refused, so it is safe to repeat.

        `limits` are new totals for this run alone. At a limit they must leave room for the next act. They lower
        nothing. `by` and `why` go in the run's history. `by` is not verified: it is whatever the caller says.
        """
        check_limits(limits)
        stated = {name: value for name, value in vars(limits or Limits()).items() if value is not None}
        fields = {"pause": _pause_of(job, pause), "limits": stated, "by": by, "why": why}
        return _answered(self._send("approve", job, run, org, **fields))

    def reject(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        pause: str | None = None,
        org: str | None = None,
        by: str | None = None,
        why: str | None = None,
    ) -> Report:
        """Cancels a run that waits for approval. `pause` is as for `approve`."""
        return _answered(self._send("reject", job, run, org, pause=_pause_of(job, pause), by=by, why=why))

    def awaiting_approval(self, job: str | None = None, *, org: str | None = None) -> list[Report]:
        """The runs of one job, or of all, that wait for approval, longest first."""
        check_names(org=org, **({} if job is None else {"job": job}))
        with translated():
            return runs.awaiting_approval(self._connection.runtime, job, org)

    def retry_failed(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        org: str | None = None,
        force: bool = False,
        resend_in_doubt: bool = False,
        changed: Literal["same", "new"] | None = None,
        rows: Sequence[str] | None = None,
        codes: Sequence[str] | None = None,
        causes: Sequence[str] | None = None,
        state: str | None = None,
        by: str | None = None,
        why: str | None = None,
    ) -> Report:
        """Starts a retry of the failed rows, and returns that new run.

        `rows`, `codes` and `causes` choose some of them, by uid, by error code or by the `id` of a `CauseReport`. With
        the `state` that `impact` gave, it is refused (`RUN_CHANGED`) if the run has been retried, resumed or dismissed
        since, so that it takes only what a person was shown.

        `force` is needed if a later run may have handled the rows. `resend_in_doubt` sends the emails and calls in
        doubt again, so they may arrive twice.

        `changed` is for a row that comes to an email, call or write that differs from the one it made before. "same"
        says that it is the earlier act, which is not made again. "new" says that it is another, which is made as well.
        """
        fields = {"force": force, "resend_in_doubt": resend_in_doubt, "state": state, **_chosen(rows, codes, causes)}
        return _answered(self._send("retry_failed", job, run, org, changed=changed, by=by, why=why, **fields))

    def try_retry(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        org: str | None = None,
        resend_in_doubt: bool = False,
        changed: Literal["same", "new"] | None = None,
        rows: Sequence[str] | None = None,
        codes: Sequence[str] | None = None,
        causes: Sequence[str] | None = None,
    ) -> dict[str, Any]:
        """What `retry_failed` would send, write and bill, in the form of `try_job`, with the number of its `rows`."""
        fields = {"resend_in_doubt": resend_in_doubt, "changed": changed, **_chosen(rows, codes, causes)}
        return _with_nouns(self._send("retry_failed", job, run, org, dry=True, **fields))

    def dismiss(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        org: str | None = None,
        rows: Sequence[str] | None = None,
        codes: Sequence[str] | None = None,
        causes: Sequence[str] | None = None,
        missed_steps: bool = False,
        notices: bool = False,
        state: str | None = None,
        by: str | None = None,
        why: str | None = None,
    ) -> Report:
        """Closes the failed rows, or some as for `retry_failed`, so that they no longer ask for attention.

        With `missed_steps` it closes no rows. It accepts that steps have missed rows, after a retry or at a `limit`,
        so that the jobs that follow this one can start. With `notices` it closes none either, and gives up the run's
        notices that could not be sent to the owner.
        """
        fields = {**_chosen(rows, codes, causes), "missed_steps": missed_steps or None, "notices": notices or None}
        return _answered(self._send("dismiss", job, run, org, state=state, by=by, why=why, **fields))

    def settle(
        self,
        job: str | Report,
        run: str | None = None,
        *,
        happened: bool | None = None,
        release: bool = False,
        org: str | None = None,
        row: str | None = None,
        key: str | None = None,
        id: str | None = None,
        made_at: datetime | None = None,
        by: str | None = None,
        why: str | None = None,
    ) -> SettlementReport:
        """Says whether a call happened, or releases an unfinished row. `row` or `key` says which.

        A row whose call happened stays protected from later runs. After `release`, they make its calls again.

        Give the `at` of the `Finding` that was checked as `made_at`. It is then refused if that has been tried again.
        """
        fields = {"happened": happened, "release": release or None, "row": row, "key": key, "id": id}
        answer = self._send("settle", job, run, org, by=by, why=why, **fields, **_as_text(made_at=made_at))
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
        again: bool = False,
        by: str | None = None,
    ) -> BackfillReport:
        """Starts a run for each scheduled time from `start` to `end` that has none, oldest first. It is safe to repeat.

        A date is a whole day in the schedule's zone. `schedule` is the name of one of the job's schedules, or a `Cron`
        with other times. With `dry_run` it only lists the times. `by` goes in each run's timeline as the person who
        started it.

        With `again`, a time whose run was cancelled part-way gets a new run too. Any row that the cancelled run had
        done, and that still matches, is then done again.
        """
        check_names(job=job, org=org)
        with translated():
            due = schedules.due_between(self._connection, job, start, end, org, schedule)
        report = schedules.send_backfill(self._connection, job, org, due, dry_run=dry_run, again=again, by=by)
        with translated():
            warning = before_start.before_first_run(self._connection.runtime, job, report.firings) if dry_run else None
        return dataclasses.replace(report, warning=warning)

    def get_backfill(self, job: str, *, org: str | None = None) -> BackfillReport:
        """Returns how far the job's backfill is. The answer's `firings` is empty."""
        check_names(job=job, org=org)
        return schedules.send_backfill(self._connection, job, org, {}, dry_run=True)

    def cancel_backfill(self, job: str, *, org: str | None = None, let_run_finish: bool = False) -> int:
        """Drops the runs that the backfill has yet to begin, and returns how many.

        It also cancels the run under way, part-way through its rows, unless `let_run_finish` is set.
        """
        check_names(job=job, org=org)
        answer = self._connection.send("cancel_backfill", job=job, org=org, let_run_finish=let_run_finish or None)
        return int(answer["dropped"])

    def _find(self, job: str | Report, run: str | None, org: str | None) -> RunReader:
        job, run = _named(job, run, org)
        with translated():
            return RunReader.find(self._connection.runtime, job, run, org)

    def _send(self, action: str, job: str | Report, run: str | None, org: str | None, **fields: Any) -> dict[str, Any]:
        job, run = _named(job, run, org)
        return self._connection.send(action, job=job, run=run, org=org, **fields)


def _some(values: Sequence[str] | None) -> list[str] | None:
    """Makes a list. A single string is one value, and not a sequence of letters."""
    return [values] if isinstance(values, str) else None if values is None else list(values)


def _chosen(rows: Sequence[str] | None, codes: Sequence[str] | None, causes: Sequence[str] | None) -> dict[str, Any]:
    given = {"rows": rows, "codes": codes, "causes": causes}
    return {name: _some(values) for name, values in given.items() if values is not None}


def _as_text(**moments: datetime | None) -> dict[str, Any]:
    for name, moment in moments.items():
        if moment is not None and not (isinstance(moment, datetime) and moment.utcoffset() is not None):
            remedy = "Give a datetime with its zone, as datetime.now(UTC) has."
            raise Refused(f"`{name}` is {moment!r:.80}.", remedy, code="BAD_EVENT")
    return {name: moment.isoformat() for name, moment in moments.items() if moment}


def _check_filter(*, status: str | None = None, limit: int = 1) -> None:
    if status is not None and status not in list(Status):
        remedy = f"Choose one of: {', '.join(Status)}."
        raise Refused(f"No run has the status {status!r:.80}.", remedy, code="BAD_EVENT", choices=map(str, Status))
    if type(limit) is not int or limit < 1:
        raise Refused(f"limit is {limit!r:.80}.", "Give a whole number of 1 or more.", code="BAD_EVENT")


def _deadline(timeout: float | None) -> float:
    return math.inf if timeout is None else time.time() + timeout


def _translating(items: Iterator[T]) -> Iterator[T]:
    with translated():
        yield from items


def _with_nouns(answer: dict[str, Any]) -> dict[str, Any]:
    """Adds `nouns` to a try's answer: for each of its lists, what to call one item."""
    return answer | {"nouns": {kind.try_list: kind.noun for kind in KINDS} | {"writes": "write"}}


def _named(job: str | Report, run: str | None, org: str | None) -> tuple[str, str | None]:
    if isinstance(job, Report) and run is not None:
        raise TypeError("A Report already names its run. Leave `run` out.")
    name, key = (job.job, job.run) if isinstance(job, Report) else (job, run)
    check_names(job=name, run=key, org=org)
    return name, key


def _pause_of(job: str | Report, pause: str | None) -> str | None:
    if pause is not None or not isinstance(job, Report):
        return pause
    if job.approval is None:
        reason = (
            f"Run {job.run} of {job.job!r} was {job.status} when this report was read, and not waiting for approval."
        )
        raise Refused(reason, "Read it again with `get`.", code="WRONG_STATUS")
    return job.approval.pause


def _answered(answer: dict[str, Any]) -> Report:
    return dataclasses.replace(report_of(msgspec.convert(answer, Run, strict=False)), record=answer)
