"""A schedule as EventBridge Scheduler describes it, and the times at which its cron(), rate() or at() fires."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import count, islice
from typing import Any
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

# A function that gives a schedule's first firing at or after a moment.
NextFiring = Callable[[datetime], datetime | None]

# How many firings `first_meeting` compares. This is enough for a weekly schedule against a yearly one.
_COMPARISONS = 400


def firings(
    aws_expression: str,
    tz: str,
    *,
    after: datetime,
    until: datetime | None = None,
    start: datetime | None = None,
    skipped: Callable[[datetime], object] = lambda _: None,
) -> Iterator[datetime]:
    """Yields the firings in (after, until], in the zone `tz`, and none before the schedule's `start` date.

    A rate counts from `start`, or else from `after`. A time that the clocks repeat fires once. One that they jump
    over does not fire, and is passed to `skipped`. Raises ValueError for an expression that it cannot read.
    """
    zone, after = ZoneInfo(tz), after.astimezone(UTC)
    if found := re.fullmatch(r"rate\(([1-9][0-9]*) (minute|hour|day)s?\)", aws_expression):
        every, first = timedelta(**{f"{found[2]}s": int(found[1])}), (start or after).astimezone(UTC)
        passed = max(0, (after - first) // every + 1)
        times: Iterator[datetime] = ((first + every * number).astimezone(zone) for number in count(passed))
    elif found := re.fullmatch(r"at\((.+)\)", aws_expression):
        times = iter([datetime.fromisoformat(found[1]).replace(tzinfo=zone)])
    elif found := re.fullmatch(r"cron\((.+)\)", aws_expression):
        after = max(after, start.astimezone(UTC) - timedelta(microseconds=1)) if start else after
        times = _on_the_wall_clock(found[1], after.astimezone(zone))
    else:
        raise ValueError(f"{aws_expression!r} is no schedule. Give cron(...), rate(...) or at(...).")
    for time in times:
        # Compare in UTC, because Python compares two times of one zone by their wall clocks.
        moment = time.astimezone(UTC)
        is_skipped = moment.astimezone(zone).replace(tzinfo=None) != time.replace(tzinfo=None)
        # For a time that the clocks skip, fold=1 gives the earlier instant, which sorts before the later firings.
        if until is not None and (time.replace(fold=1).astimezone(UTC) if is_skipped else moment) > until:
            return
        if is_skipped:
            skipped(time)
        elif moment > after:
            yield time


def _on_the_wall_clock(text: str, after: datetime) -> Iterator[datetime]:
    from aws_croniter import AwsCroniter

    from eachturn._model.cron import years_of

    minute, hour, day, month, weekday, year = text.split()
    # aws-croniter cannot read a step in the year or the day LW (the month's last weekday), and matches nothing for the
    # weekday L (Saturday).
    year = ",".join(map(str, years_of(year))) if "/" in year else year
    fields = minute, hour, "26-31" if day == "LW" else day, month, "SAT" if weekday == "L" else weekday, year
    cron = AwsCroniter(" ".join(fields))
    # aws-croniter knows only UTC, so it is given the zone's wall clock as if that were UTC.
    # The seconds are dropped, or it would skip the next minute.
    wall = after.replace(tzinfo=UTC, second=0, microsecond=0, fold=0)
    while wall.year <= cron.years[-1]:
        (found,) = cron.get_next(wall)
        # aws-croniter gives up after some months without a match, as for 29 February, so skip ahead and retry.
        wall = found or wall + timedelta(days=180)
        if found and (day != "LW" or _is_last_weekday(wall)):
            yield wall.replace(tzinfo=after.tzinfo)


def _is_last_weekday(day: datetime) -> bool:
    return day.weekday() < 5 and (day + timedelta(days=3 if day.weekday() == 4 else 1)).month != day.month


def first_meeting(one: NextFiring, other: NextFiring, now: datetime) -> datetime | None:
    """The first time at which two schedules both fire. Each in turn skips ahead to the other's next firing."""
    moment = one(now)
    for _ in range(_COMPARISONS):
        if moment is None or (theirs := other(moment)) == moment:
            return moment
        moment, one, other = theirs, other, one
    return None


Definition = dict[str, Any]

DEFAULT = "default"
MOST_MISSED = 100
# How many of organisations' own schedules a job's overview lists at a time.
ORG_SCHEDULES = 10
# The name and the Description of a schedule made at run time are stored data: a change would double each schedule.
RUN_TIME_ID = re.compile(r"rt\.[\w-]+\.(?P<org>[0-9a-f]{24})\.[0-9a-f]{12}")
RUN_TIME = "Made at run time as "
# A declared schedule's id is its name, these two dots, and a part of its stack's id. No name holds two dots together.
BEFORE_THE_STACK = ".."


def without_the_stack(schedule_id: str) -> str:
    """A schedule's id without the part that tells stacks apart: `digest.monday` for `digest.monday..1a2b3c4d`."""
    return schedule_id.partition(BEFORE_THE_STACK)[0]


@dataclass(frozen=True, kw_only=True)
class ScheduleReport:
    """A schedule. `job`, `org` and `name` name it here, and `id` in Scheduler."""

    job: str
    org: str | None
    name: str
    id: str
    declared: bool
    paused: bool
    expression: str
    tz: str
    params: Any
    # None while it is paused, if it never fires again, or if its times cannot be worked out.
    next_at: datetime | None
    # While it is paused: when it was last changed, and how often it would have fired since, up to 100.
    paused_since: datetime | None = None
    missed: int = 0


def missed_in_words(schedule: ScheduleReport) -> str:
    """What a paused schedule has missed, as in "3 runs missed"."""
    more = " or more" if schedule.missed == MOST_MISSED else ""
    return f"{schedule.missed or 'no'}{more} run{'' if schedule.missed == 1 else 's'} missed"


def is_called(schedule: ScheduleReport, name: str) -> bool:
    """Whether `name` is the schedule's name, or its id with or without the stack's part."""
    return name in (schedule.name, schedule.id, without_the_stack(schedule.id))


def fire_event(definition: Definition) -> dict[str, Any] | None:
    """The `fire` event that a schedule sends, if it sends one."""
    with suppress(ValueError):
        event = json.loads(definition["Target"].get("Input") or "null")
        if isinstance(event, dict) and event.get("action") == "fire" and isinstance(event.get("job"), str):
            return event
    return None


def schedule_report(definition: Definition) -> ScheduleReport:
    event, schedule_id = fire_event(definition) or {}, definition["Name"]
    job, declared = event["job"], not RUN_TIME_ID.fullmatch(schedule_id)
    expression, tz = definition["ScheduleExpression"], definition.get("ScheduleExpressionTimezone") or "UTC"
    paused, start, now = definition["State"] != "ENABLED", definition.get("StartDate"), datetime.now(UTC)
    if declared:
        name = without_the_stack(schedule_id)
        name = DEFAULT if name == job else name.removeprefix(f"{job}.")
    else:
        name = (definition.get("Description") or schedule_id).removeprefix(RUN_TIME)
    if start is None and expression.startswith("rate("):
        start = definition.get("LastModificationDate")
    since, end = definition.get("LastModificationDate") if paused else None, definition.get("EndDate")
    next_at, missed = None, 0
    # A schedule that someone has edited in Scheduler must still be listed, so that it can be paused or replaced.
    with suppress(ValueError, ZoneInfoNotFoundError):
        next_at = next(firings(expression, tz, after=now, until=end, start=start), None)
        if since:
            due = firings(expression, tz, after=since, until=min(now, end or now), start=start)
            missed = len(list(islice(due, MOST_MISSED)))
    return ScheduleReport(
        job=job,
        org=event.get("org"),
        name=name,
        id=schedule_id,
        declared=declared,
        paused=paused,
        expression=expression,
        tz=tz,
        params=event.get("data"),
        next_at=None if paused else next_at,
        paused_since=since,
        missed=missed,
    )
