"""Working out the firings that a schedule would have had, and asking the engine to run the missing ones."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from datetime import UTC, date, datetime, time, timedelta
from itertools import islice
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from eachturn._client.connection import Connection
from eachturn._client.schedules import Schedules
from eachturn._model.definitions import ScheduleReport
from eachturn._model.firings import firings
from eachturn._model.run import Run
from eachturn._model.schedules import Cron, Every
from eachturn._model.views import BackfillReport, FiringReport
from eachturn._queries.lookup import fired_between
from eachturn.errors import NotFound, Refused
from eachturn.events import MAX_FIRINGS

_OWN_SCHEDULE = "Give the times as `schedule`, such as Cron('0 2 * * *')."
# Scheduler's cron knows no earlier year.
_EARLIEST = datetime(1970, 1, 2, tzinfo=UTC)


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
        reason = f"That is more than {MAX_FIRINGS:,} firings, which is the most for one backfill."
        raise Refused(reason, f"End it by {sorted(found)[MAX_FIRINGS - 1].isoformat()}.", code="TOO_MANY_FIRINGS")
    if found and not isinstance(schedule, Cron | Every):
        present = [*sources, *_deployed(connection, job, org)]
        for moment, run in _moved(connection, job, org, sorted(found), sources, present):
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


def send(
    connection: Connection, job: str, org: str | None, due: Mapping[datetime, Due], *, dry_run: bool
) -> BackfillReport:
    listed = [{"time": moment.isoformat(), "data": one.data} for moment, one in due.items() if not one.moved]
    answer = connection.send("backfill", job=job, org=org, firings=listed, dry_run=dry_run)
    reports = [
        FiringReport(
            time=due[datetime.fromisoformat(one["time"])].local,
            params=one["data"],
            run=one["run"],
            status=one["status"],
            missing=one["missing"],
        )
        for one in answer["firings"]
    ]
    reports += (
        FiringReport(time=local, params=data, run=run.run, status=run.status.value, missing=False)
        for local, data, run in due.values()
        if run
    )
    in_order = tuple(sorted(reports, key=lambda one: one.time.timestamp()))
    return BackfillReport(job=job, org=org, firings=in_order, current=answer["current"], pending=answer["pending"])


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
