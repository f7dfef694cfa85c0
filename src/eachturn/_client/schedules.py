"""`client.schedules`, the EventBridge schedules in the stack's group, and backfills of the firings that they missed."""

import builtins
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta
from functools import partial
from itertools import count, islice
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from eachturn._client.connection import Connection, may_have_happened, no_answer, translated
from eachturn._model.encoding.codec import digest, from_json
from eachturn._model.firings import (
    DEFAULT,
    RUN_TIME,
    RUN_TIME_ID,
    Definition,
    ScheduleReport,
    fire_event,
    firings,
    first_meeting,
    is_called,
    schedule_report,
    without_the_stack,
)
from eachturn._model.run import Run
from eachturn._model.schedules import Cron, Every, fire_input
from eachturn._model.starts import overlap_key_of
from eachturn._model.views import BackfillReport, FiringReport
from eachturn._queries.lookup import fired_between
from eachturn._queries.overview import is_for
from eachturn._store.aws_errors import AWS_ERRORS
from eachturn.errors import NotFound, Refused, check_names
from eachturn.events import MAX_FIRINGS

_OUTPUTS = ("ScheduleGroup", "SchedulerRoleArn", "FunctionArn")
_READ_ONLY = ("Arn", "CreationDate", "LastModificationDate", "ResponseMetadata")
_RACE_TRIES = 4
_OWN_SCHEDULE = "Give the times as `schedule`, such as Cron('0 2 * * *')."
# Scheduler's cron knows no earlier year.
_EARLIEST = datetime(1970, 1, 2, tzinfo=UTC)


class Schedules:
    """Makes schedules at run time, such as one for each organisation, and turns any schedule off or on.

    A schedule made here is an EventBridge schedule in the stack's group, and no deploy changes it. It needs a template
    that `eachturn sync` wrote. It is identified by its job, organisation and name, so every method is safe to repeat.
    One with no name is called `default`.

    Scheduler has no conditional update. If one caller changes a schedule's times in the very moment that another pauses
    it, the later write wins.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def put(self, job: str, schedule: Cron | Every, *, org: str | None = None) -> ScheduleReport:
        """Makes the job's schedule for `org`, or changes it. A new one is on, and a paused one stays paused.

        The schedule's `params` are checked as those of a start are. Give it a `name` to have several.

        `enabled` is ignored, and an `Every` with no fixed times first fires one interval after it is made. A `put` that
        changes nothing writes nothing.

        The schedule invokes the stack's `FunctionArn` as it is now. If that changes, as when you add an alias, `put`
        each schedule again.
        """
        check_names(job=job, org=org)
        if not isinstance(schedule, Cron | Every):
            raise TypeError(f"The schedule is {schedule!r:.80}. Give a Cron or an Every, such as Cron('0 9 * * MON').")
        name = schedule.name or DEFAULT
        check_names(schedule=name)
        with translated():
            outputs, data = self._outputs(), schedule.data
            described = self._connection.describe(job, data={} if data is None else data)
            for declared in self._declared_ids(job) if org is None else ():
                if without_the_stack(declared) == (job if name == DEFAULT else f"{job}.{name}"):
                    raise _declared(declared, "To add another, give it a `name` or an `org`.")
            # With an overlap_key, two firings at one time with different parameters each get their own run.
            if not described.get("has_overlap_key"):
                self._refuse_meeting(job, org, name, schedule)
            wanted = {
                "Name": _run_time_id(job, org, name),
                "GroupName": outputs["ScheduleGroup"],
                "Description": RUN_TIME + name,
                "ScheduleExpression": schedule.aws_expression,
                "ScheduleExpressionTimezone": schedule.tz,
            }
            target = {
                "Arn": outputs["FunctionArn"],
                "RoleArn": outputs["SchedulerRoleArn"],
                "Input": fire_input(job, data, org),
            }
            new: Definition = {"State": "ENABLED", "FlexibleTimeWindow": {"Mode": "OFF"}, "Target": {}}
            return self._change(
                wanted["Name"], lambda old: (old or new) | wanted | {"Target": (old or new)["Target"] | target}
            )

    def _refuse_meeting(self, job: str, org: str | None, name: str, new: Cron | Every) -> None:
        """Refuses a schedule that fires with another that has other parameters: only one would get a run."""
        for other in self.list(job, org=org):
            is_rival = other.org == org and (other.declared or other.name != name) and other.params != new.data
            if is_rival and not any(one.startswith("rate(") for one in (other.expression, new.aws_expression)):
                both = (
                    partial(_first_from, other.expression, other.tz),
                    partial(_first_from, new.aws_expression, new.tz),
                )
                if met := first_meeting(*both, datetime.now(UTC)):
                    reason = f"It would fire at {met:%Y-%m-%d %H:%M} UTC with {other.name!r}, which has other params."
                    remedy = 'Move it by a minute, and give the job overlap="queue".'
                    raise Refused(reason, remedy, code="SCHEDULES_MEET")

    def get(self, job: str, *, org: str | None = None, name: str | None = None) -> ScheduleReport:
        """Returns the job's schedule for `org` or, with no `org`, its schedule for all organisations.

        `name` is needed only if there are several.
        """
        with translated():
            return schedule_report(self._find(job, org, name))

    def pause(self, job: str, *, org: str | None = None, name: str | None = None) -> ScheduleReport:
        """Turns a schedule off, whether it is declared or made at run time. A run under way goes on."""
        return self._switch(job, org, name, "DISABLED")

    def resume(self, job: str, *, org: str | None = None, name: str | None = None) -> ScheduleReport:
        """Turns a schedule on. The runs that it missed are not made up."""
        return self._switch(job, org, name, "ENABLED")

    def delete(self, job: str, *, org: str | None = None, name: str | None = None) -> bool:
        """Deletes a schedule that `put` made, and returns whether there was one.

        Without `name` it means the unnamed one, so that a repeat cannot reach another.
        """
        with translated():
            try:
                found = self._find(job, org, name or DEFAULT)
            except NotFound as error:
                if name is None and error.choices:
                    reason = f"That schedule of {job!r} has a name: {', '.join(error.choices)}."
                    raise Refused(reason, "Give it as `name`.", code="WHICH_SCHEDULE", choices=error.choices) from None
                return False
            if schedule_report(found).declared:
                raise _declared(found["Name"], "Pause it, or take it out of the code and deploy.")
            with suppress(self._scheduler.exceptions.ResourceNotFoundException):
                self._write("delete_schedule", {"Name": found["Name"], "GroupName": found["GroupName"]})
            return True

    def list(self, job: str | None = None, *, org: str | None = None) -> builtins.list[ScheduleReport]:
        """Every schedule, or those of one job, of one organisation or of both.

        It makes one call to AWS for each schedule, so narrow it if you have thousands.
        """
        check_names(org=org, **({} if job is None else {"job": job}))
        with translated():
            if job is None:
                ids = [one for one in self._ids("" if org is None else "rt.") if org is None or is_for(one, org)]
            elif org is None:
                ids = [*self._declared_ids(job), *self._ids(_job_prefix(job))]
            else:
                ids = [*self._ids(_org_prefix(job, org))]
            found = [report for report in map(schedule_report, self._read_all(ids)) if job in (None, report.job)]
        return sorted(found, key=lambda one: (one.job, not one.declared, one.org or "", one.name))

    def _outputs(self) -> dict[str, str]:
        return self._connection.outputs(*_OUTPUTS)

    @property
    def _group(self) -> str:
        return self._outputs()["ScheduleGroup"]

    @property
    def _scheduler(self) -> Any:
        return self._connection.aws("scheduler")

    def _ids(self, prefix: str) -> Iterator[str]:
        narrowed = {"NamePrefix": prefix} if prefix else {}
        pages = self._scheduler.get_paginator("list_schedules").paginate(GroupName=self._group, **narrowed)
        return (one["Name"] for page in pages for one in page["Schedules"])

    def _declared_ids(self, job: str) -> builtins.list[str]:
        listed = self._ids(job) if _is_id(job) else ()
        return [one for one in listed if one.partition(".")[0] == job and not RUN_TIME_ID.fullmatch(one)]

    def _read(self, schedule_id: str) -> Definition | None:
        group = self._group
        with suppress(self._scheduler.exceptions.ResourceNotFoundException):
            if _is_id(schedule_id):
                return dict(self._scheduler.get_schedule(GroupName=group, Name=schedule_id))
        return None

    def _read_all(self, ids: builtins.list[str]) -> builtins.list[Definition]:
        """Leaves out any that has just been deleted, or that starts no job."""
        return [found for found in map(self._read, dict.fromkeys(ids)) if found and fire_event(found)]

    def _find(self, job: str, org: str | None, name: str | None) -> Definition:
        check_names(job=job, org=org, schedule=name)
        # Read the likeliest one by its id too, since a new schedule may not be listed yet.
        ids = [_run_time_id(job, org, name or DEFAULT), *self._ids(_org_prefix(job, org))]
        every = [(schedule_report(one), one) for one in self._read_all(ids + ([] if org else self._declared_ids(job)))]
        every = [(report, one) for report, one in every if (report.job, report.org) == (job, org)]
        meant = [(report, one) for report, one in every if name is None or is_called(report, name)]
        if len(meant) == 1:
            return meant[0][1]
        whose = f" for the organisation {org!r}" if org else ""
        names = [report.name for report, _ in every]
        choices = sorted(report.name if names.count(report.name) == 1 else report.id for report, _ in meant or every)
        if meant:
            reason = f"The job {job!r} has {len(meant)} schedules{whose}: {', '.join(choices)}."
            raise Refused(reason, "Give one of them as `name`.", code="WHICH_SCHEDULE", choices=choices)
        reason = f"The job {job!r} has no schedule{f' named {name!r}' if name else ''}{whose}."
        remedy = f"It has: {', '.join(choices)}." if choices else "" if org else "For an organisation's, give `org`."
        raise NotFound(reason, remedy, code="UNKNOWN_SCHEDULE", choices=choices)

    def _switch(self, job: str, org: str | None, name: str | None, state: str) -> ScheduleReport:
        def switched(old: Definition | None) -> Definition:
            if old is None:
                raise NotFound(f"That schedule of {job!r} has just been deleted.", code="UNKNOWN_SCHEDULE")
            return old | {"State": state}

        with translated():
            return self._change(self._find(job, org, name)["Name"], switched)

    def _change(self, schedule_id: str, change: Callable[[Definition | None], Definition]) -> ScheduleReport:
        """Reads a schedule, and writes all of it back changed, since an update resets whatever it leaves out.

        Scheduler has no conditional update, so nothing is written if nothing changes: that could undo another's pause.
        """
        raced = self._scheduler.exceptions.ConflictException, self._scheduler.exceptions.ResourceNotFoundException
        for tries in count(1):
            # The schedule is written back whole, since UpdateSchedule resets each field that it is not given.
            old = self._read(schedule_id)
            new = change(old)
            if new == old:
                break
            new = {name: value for name, value in _with_start(new, old).items() if name not in _READ_ONLY}
            try:
                self._write("update_schedule" if old else "create_schedule", new)
                break
            except raced:
                if tries == _RACE_TRIES:
                    raise
                self._connection.sleep(0.1 * tries)
        return schedule_report(new)

    def _write(self, operation: str, definition: Definition) -> None:
        try:
            getattr(self._scheduler, operation)(**definition)
        except AWS_ERRORS as error:
            if not may_have_happened(error):
                raise
            failure = no_answer(error)
            failure.in_doubt = True
            raise failure from error


def _with_start(new: Definition, old: Definition | None) -> Definition:
    """Sets a `rate()` schedule's start date to its next firing or, if it is new, to one interval from now.

    Scheduler refuses a start date that has passed, and fires a rate that has none at once.
    """
    now, expression = datetime.now(UTC).replace(microsecond=0), new["ScheduleExpression"]
    start = new.get("StartDate") if old and old["ScheduleExpression"] == expression else None
    if expression.startswith("rate("):
        start = next(firings(expression, "UTC", after=now, start=start))
    rest = {name: value for name, value in new.items() if name != "StartDate" and value is not None}
    return rest | ({"StartDate": start} if start and start > now else {})


def _job_prefix(job: str) -> str:
    return f"rt.{re.sub(r'[^0-9A-Za-z_-]', '-', job)[:14]}-{digest(job)[:8]}."


def _org_prefix(job: str, org: str | None) -> str:
    return f"{_job_prefix(job)}{digest(org)[:24]}."


def _run_time_id(job: str, org: str | None, name: str) -> str:
    """At most 64 of the characters that Scheduler takes, whatever text names the organisation."""
    return _org_prefix(job, org) + digest(name)[:12]


def _is_id(text: str) -> bool:
    return re.fullmatch(r"[0-9A-Za-z_.-]{1,64}", text) is not None


def _declared(schedule_id: str, remedy: str) -> Refused:
    name = without_the_stack(schedule_id)
    reason = f"The schedule {name!r} is declared in its job's code, so only a deploy can replace it."
    return Refused(reason, remedy, code="DECLARED_SCHEDULE")


def _first_from(expression: str, tz: str, moment: datetime) -> datetime | None:
    found = next(firings(expression, tz, after=moment - timedelta(microseconds=1)), None)
    return found and found.astimezone(UTC)


class Due(NamedTuple):
    """`moved` is the run that this firing had under an earlier form of its schedule."""

    local: datetime
    data: Any
    moved: Run | None = None


class _Source(NamedTuple):
    expression: str
    tz: str
    data: Any

    @property
    def is_fixed(self) -> bool:
        return not self.expression.startswith("rate(")


def due_between(
    connection: Connection,
    job: str,
    start: date,
    end: date | None,
    org: str | None,
    schedule: Cron | Every | str | None,
) -> dict[datetime, Due]:
    """Each past firing from `start` to `end`, both included, by its time in UTC."""
    found: dict[datetime, Due] = {}
    sources = _sources(connection, job, org, schedule)
    for expression, tz, data in sources:
        if expression.startswith("rate("):
            reason = f"The schedule {expression} counts from when it was turned on, so it has no fixed times."
            raise Refused(reason, _OWN_SCHEDULE, code="NO_SCHEDULE")
        first, now = _moment(start, tz, time.min), datetime.now(UTC)
        last = now if end is None else _moment(end, tz, time.max)
        if end is not None and first > last:
            reason = f"The backfill ends at {end}, before it starts at {start}."
            raise Refused(reason, "Swap them.", code="BAD_EVENT")
        times = firings(expression, tz, after=min(first, now) - timedelta(microseconds=1), until=min(last, now))
        for local in islice(times, MAX_FIRINGS + 1):
            if found.setdefault(local.astimezone(UTC), Due(local, data)).data != data:
                reason = f"Two schedules of {job!r} fire at {local.isoformat()}, with different parameters."
                raise Refused(reason, "Name one of them as `schedule`.", code="WHICH_SCHEDULE")
    if len(found) > MAX_FIRINGS:
        reason = f"That is more than {MAX_FIRINGS:,} scheduled runs, which is the most for one backfill."
        raise Refused(reason, f"End it by {sorted(found)[MAX_FIRINGS - 1].isoformat()}.", code="TOO_MANY_FIRINGS")
    if found and not isinstance(schedule, Cron | Every):
        present = [*sources, *_deployed(connection, job, org)]
        for moment, run in _moved(connection, job, org, sorted(found), sources, present):
            # A run under an overlap key stands only for a firing with its own parameters.
            if overlap_key_of(run) is None or from_json(run.data) == found[moment].data:
                found[moment] = found[moment]._replace(moved=run)
    return found


def _moved(
    connection: Connection, job: str, org: str | None, times: list[datetime], own: list[_Source], present: list[_Source]
) -> Iterator[tuple[datetime, Run]]:
    """Finds runs that a schedule started at a time when no schedule fires any more, as after a change of zone.

    Each is paired with the nearest firing, so that the week or month that it covered is not run again.
    """

    def after(moment: datetime, sources: list[_Source]) -> datetime | None:
        each = (next(firings(one.expression, one.tz, after=moment), None) for one in sources if one.is_fixed)
        return min(filter(None, each), default=None)

    first, last = (((after(end, own) or end) - end) / 2 for end in (times[0], times[-1]))
    exact, tick = set(times), timedelta(microseconds=1)
    for run in fired_between(connection.runtime, job, org, times[0] - first, times[-1] + last):
        if (at := run.window_start) not in exact and after(at - tick, present) != at:
            yield min(times, key=lambda moment: abs(moment - at)), run


def send_backfill(
    connection: Connection,
    job: str,
    org: str | None,
    due: Mapping[datetime, Due],
    *,
    dry_run: bool,
    again: bool = False,
    by: str | None = None,
) -> BackfillReport:
    listed = [{"time": moment.isoformat(), "data": one.data} for moment, one in due.items() if not one.moved]
    answer = connection.send("backfill", job=job, org=org, firings=listed, dry_run=dry_run, again=again or None, by=by)
    reports = [
        FiringReport(
            time=due[datetime.fromisoformat(one["time"])].local,
            params=one["data"],
            run=one["run"],
            status=one["status"],
            missing=one["missing"],
            cancelled_after=one.get("cancelled_after"),
        )
        for one in answer["firings"]
    ]
    reports += (
        FiringReport(time=local, params=data, run=run.run, status=run.status.value, missing=False)
        for local, data, run in due.values()
        if run
    )
    in_order = tuple(sorted(reports, key=lambda one: one.time.timestamp()))
    standing = {"current": answer["current"], "pending": answer["pending"], "ended": answer.get("ended", 0)}
    return BackfillReport(job=job, org=org, firings=in_order, **standing)


def _own_schedules(connection: Connection, job: str, org: str | None) -> list[ScheduleReport]:
    try:
        return [one for one in Schedules(connection).list(job, org=org) if one.org == org]
    except Refused as error:
        if error.code != "STACK_INCOMPLETE":
            raise
        return []


def _deployed(connection: Connection, job: str, org: str | None) -> list[_Source]:
    return [_Source(one.expression, one.tz, one.params) for one in _own_schedules(connection, job, org)]


def _sources(connection: Connection, job: str, org: str | None, schedule: Cron | Every | str | None) -> list[_Source]:
    """The schedule that is given or named. Or else those that are on or, if none is, all that the job has."""
    if isinstance(schedule, Cron | Every):
        return [_Source(schedule.aws_expression, schedule.tz, schedule.data)]
    in_code, schedules = connection.describe(job)["schedules"], Schedules(connection)
    if schedule is not None:
        chosen = [schedules.get(job, org=org, name=schedule)]
    else:
        chosen = _own_schedules(connection, job, org)
        chosen = [one for one in chosen if not one.paused] or chosen
    sources = [_Source(one.expression, one.tz, one.params) for one in chosen]
    # For one organisation, never fall back on the schedule for all: its runs may have handled the same rows.
    if not sources and org is None:
        sources = [_Source(one["expression"], one["tz"], one["data"]) for one in in_code]
    if not sources:
        whose = f"no schedule of its own for {org!r}" if org else "no schedule for all organisations in its code"
        raise NotFound(f"The job {job!r} has {whose}.", _OWN_SCHEDULE, code="NO_SCHEDULE")
    return sources


def _moment(given: date, tz: str, of_day: time) -> datetime:
    """A date, or a time with no zone, is read on the schedule's own clock."""
    if not isinstance(given, date):
        raise TypeError(f"A backfill's start and end are dates or datetimes, and {given!r:.80} is neither.")
    moment = given if isinstance(given, datetime) else datetime.combine(given, of_day)
    moment = moment if moment.tzinfo else moment.replace(tzinfo=ZoneInfo(tz))
    return min(max(moment, _EARLIEST), datetime(9999, 1, 1, tzinfo=UTC)).astimezone(UTC)
