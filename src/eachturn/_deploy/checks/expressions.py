"""Validates EventBridge Scheduler's cron(), rate() and at() expressions, and works out when they fire."""

import re
from collections.abc import Iterator
from datetime import datetime, timedelta
from itertools import pairwise
from zoneinfo import ZoneInfo

from aws_croniter import AwsCroniter
from aws_croniter.exceptions import AwsCroniterExpressionError

from eachturn._model.firings import firings as times_of

_DAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_DAY_NUMBER = re.compile(r"(?<![#/\d])(?<!L-)[0-7](?!\d)")
_FIELDS = "minute, hour, day, month, weekday and year"


class BadSchedule(Exception):
    pass


def firings(
    expression: str, zone: ZoneInfo, now: datetime, start: datetime | None, notes: list[str]
) -> Iterator[datetime]:
    """Returns the times at which the schedule will fire, in `zone`. Anything surprising is added to `notes`."""
    match re.split(r"[()]", expression):
        case ["cron", text, ""]:
            after = max(now, start - timedelta(seconds=1)) if start else now
            return _cron_firings(text, zone, after, notes)
        case ["rate", text, ""]:
            return _rate_firings(text, zone, now, start, notes)
        case ["at", text, ""]:
            return _at_firing(text, zone, now, notes)
        case [text] if len(text.split()) in (5, 6):
            _validate(text)
            raise BadSchedule(f"{text!r} needs its wrapper. Write cron({text}).")
    raise BadSchedule(
        f"{expression!r} is no schedule. Write one like cron(0 9 ? * MON *), rate(1 hour) or at(2027-01-31T09:00:00)."
    )


def next_gap(expression: str, zone: ZoneInfo, now: datetime) -> datetime | None:
    """The first time in the coming year at which the schedule should fire, and the clocks jump over it."""
    days = [now + timedelta(days=number) for number in range(367)]
    skipped: list[datetime] = []
    for before, after in pairwise(days):
        if expression.startswith("cron(") and before.astimezone(zone).utcoffset() != after.astimezone(zone).utcoffset():
            list(times_of(expression, zone.key, after=before, until=after, skipped=skipped.append))
    return next(iter(skipped), None)


def _rate_firings(
    text: str, zone: ZoneInfo, now: datetime, start: datetime | None, notes: list[str]
) -> Iterator[datetime]:
    if not re.fullmatch(r"[1-9][0-9]{0,4} (minute|hour|day)s?", text):
        raise BadSchedule(f"rate({text}) needs 1 to 99999 minutes, hours or days. Write one like rate(15 minutes).")
    if start is None:
        notes.append("a rate with no StartDate fires as soon as it is deployed. The times are for a deploy now.")
        start = now = now.replace(second=0, microsecond=0)
    return times_of(f"rate({text})", zone.key, after=now - timedelta(microseconds=1), start=start)


def _at_firing(text: str, zone: ZoneInfo, now: datetime, notes: list[str]) -> Iterator[datetime]:
    try:
        time = datetime.strptime(text, "%Y-%m-%dT%H:%M:%S").replace(tzinfo=zone)
    except ValueError:
        raise BadSchedule(
            f"at({text}) needs a real time, with no zone. Write one like at(2027-01-31T09:00:00)."
        ) from None
    if time > now:
        yield time
    else:
        notes.append(f"at({text}) is in the past.")


def _cron_firings(text: str, zone: ZoneInfo, after: datetime, notes: list[str]) -> Iterator[datetime]:
    _validate(text)
    weekday, fired = text.split()[4], False
    if (named := _named(weekday, sunday=1)) != weekday:
        notes.append(f"AWS counts weekdays from Sunday, so {weekday} means {named}.")
    if weekday.startswith("L-"):
        notes.append(f"the firings of {weekday} cannot be worked out here.")
        return
    for time in times_of(f"cron({text})", zone.key, after=after):
        fired = True
        yield time
    if not fired:
        raise BadSchedule(f"cron({text}) matches no time to come. Look at its day, month and year.")


def _validate(text: str) -> None:
    fields = text.split()
    if len(fields) == 5:
        raise BadSchedule(f"cron({text}) has Unix's five fields, and AWS takes six: {_FIELDS}. {_from_unix(*fields)}")
    if len(fields) != 6:
        raise BadSchedule(f"cron({text}) has {len(fields)} fields. Give six: {_FIELDS}.")
    minute, hour, day, month, weekday, year = fields
    if [day, weekday].count("?") != 1:
        raise BadSchedule(f"cron({text}) needs ? as either its day or its weekday. {_from_unix(*fields)}")
    if weekday == "1-5":
        raise BadSchedule(
            f"in cron({text}), 1-5 is Sunday to Thursday, as AWS counts from Sunday. "
            f"{_from_unix(*fields)} If you do mean those days, write SUN-THU."
        )
    if "0" in _DAY_NUMBER.findall(weekday):
        raise BadSchedule(f"in cron({text}), there is no weekday 0. {_from_unix(*fields)}")
    try:
        AwsCroniter(" ".join([minute, hour, "L" if day == "LW" else day, month, weekday, year]))
    except (AwsCroniterExpressionError, ValueError) as error:
        raise BadSchedule(
            f"cron({text}) is not valid: {str(error).rstrip('.')}. "
            "Its fields take 0-59, 0-23, 1-31, JAN-DEC, SUN-SAT and 1970-2199."
        ) from None


def _from_unix(minute: str, hour: str, day: str, month: str, weekday: str, year: str = "*") -> str:
    """Reads the fields as Unix cron would, and returns advice on how to write that schedule for AWS."""
    any_day, any_weekday = day in ("*", "?"), weekday in ("*", "?")
    by_day = f"cron({minute} {hour} {'*' if any_day else day} {month} ? {year})"
    by_weekday = f"cron({minute} {hour} ? {month} {_named(_stepless(weekday), sunday=0)} {year})"
    if any_weekday or any_day:
        return f"Write {by_day if any_weekday else by_weekday}."
    return f"One schedule cannot have both a day and a weekday: write {by_day}, {by_weekday}, or one of each."


def _stepless(weekday: str) -> str:
    """Expands a Unix weekday field that has a step, or is `0-7`, into a list of days.

    AWS allows no steps in that field, and `0-7` would become SUN-SUN, which is Sunday alone.
    """
    found = re.fullmatch(r"(?:\*|([0-7])-([0-7]))/([1-7])|0-7", weekday)
    if not found:
        return weekday
    days = range(int(found[1] or 0), int(found[2] or 7) + 1, int(found[3] or 1))
    return ",".join(map(str, sorted({day % 7 for day in days})))


def _named(weekday: str, *, sunday: int) -> str:
    return _DAY_NUMBER.sub(lambda number: _DAYS[(int(number[0]) - sunday) % 7], weekday)
