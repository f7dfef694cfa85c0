"""Translates a cron expression to what EventBridge Scheduler takes, and a schedule's expression to English.

A cron expression may have Unix's five fields or AWS's six. One with no short description in English is left as it is.
"""

from __future__ import annotations

import calendar
import re
from itertools import groupby
from typing import NamedTuple


class _CronField(NamedTuple):
    title: str
    least: int
    most: int
    names: tuple[str, ...] = ()


_DAYS = ("SUN", "MON", "TUE", "WED", "THU", "FRI", "SAT")
_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_LONGEST_MONTHS = (31, 29, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)
_MINUTE, _HOUR, _DAY = _CronField("minute", 0, 59), _CronField("hour", 0, 23), _CronField("day", 1, 31)
_MONTH, _YEAR = _CronField("month", 1, 12, _MONTHS), _CronField("year", 1970, 2199)
# Unix calls Sunday both 0 and 7. AWS calls it 1.
_UNIX_WEEKDAY, _AWS_WEEKDAY = _CronField("weekday", 0, 7, _DAYS), _CronField("weekday", 1, 7, _DAYS)
_NICKNAMES = {
    "@HOURLY": "0 * * * *",
    "@DAILY": "0 0 * * *",
    "@MIDNIGHT": "0 0 * * *",
    "@WEEKLY": "0 0 * * 0",
    "@MONTHLY": "0 0 1 * *",
    "@YEARLY": "0 0 1 1 *",
    "@ANNUALLY": "0 0 1 1 *",
}
_MOST_CHARACTERS = 256


def to_aws(expression: str) -> str:
    """Returns `cron(...)`. Raises ValueError with the cause and the remedy."""
    text = re.sub(r"\ACRON\((.*)\)\Z", r"\1", expression.strip().upper())
    fields = _NICKNAMES.get(text, text).split()
    if len(fields) not in (5, 6):
        seconds = " Scheduler has no field for seconds." * (len(fields) == 7)
        raise ValueError(f"Give five fields: minute, hour, day, month and weekday, as in '0 9 * * MON'.{seconds}")
    minute, hour, day, month, weekday, year = [*fields, "*"][:6]
    if len(fields) == 6:
        _require_aws_form(day, weekday, year)
    weekday = _weekday(weekday, _AWS_WEEKDAY if len(fields) == 6 else _UNIX_WEEKDAY)
    if day not in ("*", "?") and weekday != "?":
        raise ValueError(
            "Scheduler cannot take both a day of the month and a weekday. For either, give the job two schedules. "
            "For the first Monday of a month, write MON#1 as the weekday."
        )
    day = "?" if weekday != "?" else _day(day, _values(month, _MONTH))
    parts = _plain(minute, _MINUTE), _plain(hour, _HOUR), day, _plain(month, _MONTH), weekday, _plain(year, _YEAR)
    if len(translated := f"cron({' '.join(parts)})") > _MOST_CHARACTERS:
        raise ValueError(f"Scheduler takes {_MOST_CHARACTERS} characters at most. Use ranges, or two schedules.")
    return translated


def years_of(field: str) -> list[int]:
    """The years that an AWS year field names, so that `2027/2` gives 2027, 2029 and so on."""
    return _values(field, _YEAR)


def weekdays_by_name(field: str) -> str:
    """Rewrites an AWS weekday field with names in place of numbers, so that `6#2` becomes `FRI#2`."""
    return re.sub(r"(?<![#/\d])[1-7](?!\d)", lambda number: _DAYS[int(number[0]) - 1], field)


def _require_aws_form(day: str, weekday: str, year: str) -> None:
    if [day, weekday].count("?") != 1 or year == "?":
        raise ValueError(
            "Six fields are AWS's: minute, hour, day, month, weekday and year, with ? as either the day or the "
            "weekday. Scheduler has no field for seconds. Or give Unix's five."
        )
    if weekday == "1-5":
        raise ValueError("In six fields, 1-5 is Sunday to Thursday, as AWS counts. Write MON-FRI or SUN-THU.")


def _day(text: str, months: list[int]) -> str:
    if text in ("*", "?"):
        return "*"
    if re.fullmatch(r"LW?|L-([1-9]|[12][0-9]|30)", text):
        return text
    nearest_weekday = re.fullmatch(r"([0-9]+)W", text)
    first = _values(nearest_weekday[1] if nearest_weekday else text, _DAY)[0]
    if all(first > _LONGEST_MONTHS[month - 1] for month in months):
        raise ValueError(f"It would never fire, as none of its months has a day {first}. For the last day, write L.")
    return f"{first}W" if nearest_weekday else _plain(text, _DAY)


def _weekday(text: str, field: _CronField) -> str:
    """Translates the weekday field. Every day becomes ?, and numbers become names, as AWS counts from 1."""
    if text == "?":
        return text
    if text == "L" and field is _AWS_WEEKDAY:
        return "SAT"
    if nth := re.fullmatch(r"(\w+?)(L|#[1-5])", text):
        return f"{(_number(nth[1], field) - field.least) % 7 + 1}{nth[2]}"
    if "#" in text:
        raise ValueError("Scheduler takes one weekday with #, from #1 to #5. For more, give the job more schedules.")
    days = sorted({(value - field.least) % 7 for value in _values(text, field)})
    return "?" if len(days) == 7 else _listed(days, _DAYS)


def _plain(text: str, field: _CronField) -> str:
    values = _values(text, field)
    if len(values) == field.most - field.least + 1:
        return "*"
    if stepped := re.fullmatch(r"(\*|\w+)/([0-9]+)", text):
        return f"{values[0]}/{int(stepped[2])}"
    return _listed(values)


def _listed(values: list[int], names: tuple[str, ...] = ()) -> str:
    """Joins the values with commas, and writes three or more consecutive ones as a range."""
    parts = []
    for _, pairs in groupby(enumerate(values), lambda pair: pair[1] - pair[0]):
        run = [names[value] if names else str(value) for _, value in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return ",".join(parts)


def _values(text: str, field: _CronField) -> list[int]:
    values: set[int] = set()
    for part in text.split(","):
        found = re.fullmatch(r"(?:\*|(\w+)(?:-(\w+))?)(?:/([0-9]{1,4}))?", part)
        if not found:
            raise ValueError(f"Its {field.title} has {part!r}. Give *, a value, a range such as 1-5, or a step: */2.")
        first = _number(found[1], field) if found[1] else field.least
        last = _number(found[2], field) if found[2] else first if found[1] and not found[3] else field.most
        step = int(found[3] or 1)
        if not 1 <= step <= field.most - field.least:
            raise ValueError(
                f"Its {field.title} has a step of {step}, and a step counts only within {field.least}-{field.most}. "
                "For a longer interval, use Every."
            )
        # A range such as FRI-MON wraps around. Unix's Sunday is both 0 and 7, and must be counted once.
        end = 6 if field is _UNIX_WEEKDAY else field.most
        span = range(first, last + 1) if first <= last else [*range(first, end + 1), *range(field.least, last + 1)]
        values.update(span[::step])
    return sorted(values)


def _number(text: str, field: _CronField) -> int:
    if text in field.names:
        return field.names.index(text) + field.least
    if re.fullmatch(r"[0-9]{1,4}", text) and field.least <= int(text) <= field.most:
        return int(text)
    names = f" or {field.names[0]}-{field.names[-1]}" if field.names else ""
    raise ValueError(f"Its {field.title} has {text!r}. Give {field.least}-{field.most}{names}.")


_DAY_NAMES = {
    day[:3].upper(): day for day in ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"]
}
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
            if days != "Every day":
                return f"{days} ({tz}), {rhythm.lower()}"
            # The zone says which hours are meant, so it is named unless every hour is.
            return rhythm if _step(hour, 24) == 1 else f"{rhythm} ({tz})"
    return f"{expression} {tz}"


def _every(count: int, unit: str) -> str:
    return f"Every {unit}" if count == 1 else f"Every {count:,} {unit}s"


def _joined(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), words[-1]]))


def _numbers(field: str) -> list[int]:
    return sorted(map(int, field.split(","))) if re.fullmatch(r"\d+(,\d+)*", field) else []


def _times(minute: str, hour: str) -> str | None:
    times = [f"{h:02}:{m:02}" for h in _numbers(hour) for m in _numbers(minute)]
    return _joined(times) if 0 < len(times) <= _MOST_TIMES else None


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
        which = "last day" if day == "L" else _numbers(day) and _joined([_ordinal(n) for n in _numbers(day)])
        return f"The {which} of {months}" if which and months else None
    if nth := re.fullmatch(r"(\w+)#([1-5])|(\w+)L", weekday):
        name, place = _weekday_name(nth[1] or nth[3]), _ordinal(int(nth[2])) if nth[2] else "last"
        return f"The {place} {name} of {months}" if name and months else None
    spans = [[_weekday_name(end) for end in part.split("-")] for part in weekday.split(",")]
    if month != "*" or not all(all(span) for span in spans):
        return None
    if spans == [["Monday", "Friday"]]:
        return "Weekdays"
    return _joined([f"{span[0]}s" if len(span) == 1 else " to ".join(span) for span in spans])


def _weekday_name(text: str) -> str:
    """The name of a weekday that is given by its abbreviation, or by AWS's number, where Sunday is 1."""
    return [*_DAY_NAMES.values()][int(text) - 1] if re.fullmatch("[1-7]", text) else _DAY_NAMES.get(text, "")


def _months(field: str) -> str | None:
    names = {key: name for n, name in enumerate(calendar.month_name) if n for key in (str(n), name[:3].upper())}
    found = [names.get(part, "") for part in field.split(",")]
    return "each month" if field == "*" else _joined(found) if all(found) else None


def _ordinal(n: int) -> str:
    return f"{n}{'th' if 10 < n < 14 else {1: 'st', 2: 'nd', 3: 'rd'}.get(n % 10, 'th')}"
