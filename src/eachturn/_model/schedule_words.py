"""Describes a schedule's expression in English. An expression with no short description is left as it is."""

from __future__ import annotations

import calendar
import re

_DAYS = {day[:3].upper(): day for day in ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]}
_MOST_TIMES = 4


def in_words(expression: str, tz: str) -> str:
    if rate := re.fullmatch(r"rate\((\d+) (minute|hour|day)s?\)", expression):
        return _every(int(rate[1]), rate[2])
    fields = expression.removeprefix("cron(").removesuffix(")").split()
    if len(fields) == 6 and fields[5] == "*":
        minute, hour, day, month, weekday, _ = fields
        days = _days(day, month, weekday)
        if days and (times := _times(minute, hour)):
            return f"{days} at {times} {tz}"
        if days and (rhythm := _rhythm(minute, hour)):
            return rhythm if days == "Every day" else f"{days} ({tz}), {rhythm.lower()}"
    return f"{expression} {tz}"


def _every(count: int, unit: str) -> str:
    return f"Every {unit}" if count == 1 else f"Every {count:,} {unit}s"


def _listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _numbers(field: str) -> list[int]:
    return sorted(map(int, field.split(","))) if re.fullmatch(r"\d+(,\d+)*", field) else []


def _times(minute: str, hour: str) -> str | None:
    times = [f"{h:02}:{m:02}" for h in _numbers(hour) for m in _numbers(minute)]
    return _listed(times) if 0 < len(times) <= _MOST_TIMES else None


def _step(field: str, whole: int) -> int | None:
    """The interval of a field that divides its hour or day evenly."""
    found = re.fullmatch(r"\*|[0*]/([1-9]\d*)", field)
    return step if found and whole % (step := int(found[1] or 1)) == 0 else None


def _rhythm(minute: str, hour: str) -> str | None:
    if hour == "*" and (minutes := _step(minute, 60)):
        return _every(minutes, "minute")
    if minute.isdecimal() and (hours := _step(hour, 24)):
        return _every(hours, "hour") + f" at {int(minute)} past" * bool(int(minute))
    return None


def _days(day: str, month: str, weekday: str) -> str | None:
    months = _months(month)
    if weekday == "?":
        if day == "*":
            return "Every day" if month == "*" else None
        which = "last day" if day == "L" else _numbers(day) and _listed([_ordinal(n) for n in _numbers(day)])
        return f"The {which} of {months}" if which and months else None
    if nth := re.fullmatch(r"(\w+)#([1-5])|(\w+)L", weekday):
        name, place = _weekday(nth[1] or nth[3]), _ordinal(int(nth[2])) if nth[2] else "last"
        return f"The {place} {name} of {months}" if name and months else None
    spans = [[_weekday(end) for end in part.split("-")] for part in weekday.split(",")]
    if month != "*" or not all(all(span) for span in spans):
        return None
    if spans == [["Monday", "Friday"]]:
        return "Weekdays"
    return _listed([f"{span[0]}s" if len(span) == 1 else " to ".join(span) for span in spans])


def _weekday(text: str) -> str:
    """The name of a weekday that is given by its abbreviation, or by AWS's number, where Sunday is 1."""
    return [*_DAYS.values()][int(text) - 1] if re.fullmatch("[1-7]", text) else _DAYS.get(text, "")


def _months(field: str) -> str | None:
    names = {key: name for n, name in enumerate(calendar.month_name) if n for key in (str(n), name[:3].upper())}
    found = [names.get(part, "") for part in field.split(",")]
    return "each month" if field == "*" else _listed(found) if all(found) else None


def _ordinal(n: int) -> str:
    return f"{n}{'th' if 10 < n < 14 else {1: 'st', 2: 'nd', 3: 'rd'}.get(n % 10, 'th')}"
