"""When a job fires."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, is_dataclass
from typing import Any

from eachturn._model.app import check_range
from eachturn.errors import SetupError, suggestion

SCHEDULED_TIME = "<aws.scheduler.scheduled-time>"
# The Description of each schedule that a job declares. It tells such a schedule from one made at run time.
DECLARED = "Declared in the job's code."

_NAME = re.compile(r"[A-Za-z0-9_-]+")
_MOST_NAME_CHARACTERS = 64
_HOUR, _DAY = 60, 24 * 60


@dataclass(frozen=True, kw_only=True)
class _Schedule:
    params: Any = None
    enabled: bool | Sequence[str] = False
    name: str | None = None
    aws_expression: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        stages = self.enabled if isinstance(self.enabled, list | tuple) else None
        if not isinstance(self.enabled, bool) and (stages is None or not all(map(_is_name, stages))):
            raise SetupError(
                f"enabled is {self.enabled!r}. Give True, False, or a list of stages, such as ['production']."
            )
        if self.name is not None and not _is_name(self.name):
            raise SetupError(f"The schedule's name is {self.name!r}. Use letters, digits, - and _.")
        is_model = is_dataclass(self.params) or hasattr(self.params, "model_dump")
        if isinstance(self.params, type) or not (self.params is None or is_model or isinstance(self.params, Mapping)):
            raise SetupError(
                f"The schedule's params is {self.params!r:.80}. Give the values, as in params={{'days': 7}}. "
                "Their class goes in @job(params=...)."
            )

    @property
    def data(self) -> Any:
        """`params` as the JSON values that the schedule's event carries."""
        from eachturn._model.sent_params import to_data

        return to_data(self.params)


@dataclass(frozen=True)
class Cron(_Schedule):
    """A schedule that starts a run at the times of a cron expression, on the clock of the IANA zone `tz`.

    `params` are each run's parameters, as a mapping or an instance of the job's class. The schedule is off unless
    `enabled` is True, or lists the value of the stack's Stage parameter. `name` tells a job's schedules apart, and may
    have letters, digits, `-` and `_`.

    Five fields are the minute, hour, day of the month, month and weekday, as in Unix: both 0 and 7 are Sunday.

    - `"*/15 9-17 * * MON-FRI"` is each quarter of an hour from 09:00 to 17:45 on weekdays.
    - As the day, `L` is the month's last, `LW` its last weekday, and `15W` the weekday nearest the 15th.
    - As the weekday, `MON#1` is the month's first Monday, and `FRIL` its last Friday.
    - `"@hourly"`, `"@daily"`, `"@weekly"`, `"@monthly"` and `"@yearly"` are the start of each.
    - Six fields are AWS's own form, which ends in the year and counts Sunday as 1: `"0 9 ? * 2 2027"` is Mondays.

    It raises `SetupError` for what EventBridge Scheduler cannot do, such as both a day and a weekday, a field for
    seconds, or a step that is longer than its field.

    A time that the clocks jump over starts no run that day, and `eachturn check` names the next such day. A time that
    they repeat starts one run.
    """

    expression: str
    tz: str = field(default="UTC", kw_only=True)

    def __post_init__(self) -> None:
        from eachturn._model.cron import to_aws

        super().__post_init__()
        try:
            object.__setattr__(self, "aws_expression", to_aws(str(self.expression)))
        except ValueError as error:
            raise SetupError(f"Cron({self.expression!r:.100}) cannot be scheduled. {error}") from None
        _require_zone(self.tz)


@dataclass(frozen=True, kw_only=True)
class Every(_Schedule):
    """A schedule that starts a run at a fixed interval, which is the sum of its units.

    `params`, `enabled` and `name` are as for `Cron`. Minutes that divide an hour, and hours that divide a day, count
    from midnight UTC.

    Any other interval, such as 90 minutes or 14 days, starts a run at once when a deploy turns it on or changes it, and
    counts from then. It has no fixed times to backfill, so use `Cron` where the time matters. Only a start date could
    fix its times, and a template cannot hold one, because Scheduler refuses a date that has passed.
    """

    minutes: int = 0
    hours: int = 0
    days: int = 0
    tz: str = field(default="UTC", init=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        for unit in ("minutes", "hours", "days"):
            check_range(unit, getattr(self, unit), 0, 99_999)
        object.__setattr__(self, "aws_expression", _interval(self.minutes + self.hours * _HOUR + self.days * _DAY))


Schedule = Cron | Every


def named(job: str, schedules: Sequence[Schedule]) -> dict[str, Schedule]:
    """A job's schedules by their names in the stack's group: `job`, `job.2`, or `job.name` for one with a name."""
    found: dict[str, Schedule] = {}
    unnamed = 0
    for schedule in schedules:
        if not isinstance(schedule, Cron | Every):
            raise SetupError(f"The job {job!r} has the schedule {schedule!r:.80}. Give a Cron or an Every.")
        unnamed += schedule.name is None
        name = job if schedule.name is None and unnamed == 1 else f"{job}.{schedule.name or unnamed}"
        if name in found:
            raise SetupError(f"The job {job!r} has two schedules named {name!r}. Give each a `name` of its own.")
        if len(name) > _MOST_NAME_CHARACTERS or not _is_name(job):
            raise SetupError(
                f"Scheduler cannot name a schedule {name!r}: it takes {_MOST_NAME_CHARACTERS} ASCII letters, digits, "
                "- and _. Rename the job's module, or the schedule."
            )
        found[name] = schedule
    return found


def fire_input(job: str, data: Any = None, org: str | None = None) -> str:
    """The Input of a schedule that starts the job."""
    given = {name: value for name, value in {"data": data, "org": org}.items() if value is not None}
    # Escape < and {{ in the data, or Scheduler would fill in <aws.scheduler...> and CloudFormation {{resolve:...}}.
    text = json.dumps({"action": "fire", "job": job, **given}).replace("<", r"\u003c").replace("{{", r"{\u007b")
    return f'{text[:-1]}, "scheduled_time": "{SCHEDULED_TIME}"}}'


def _interval(minutes: int) -> str:
    """The expression for an interval. It is cron() where possible, since rate() fires as soon as it is deployed."""
    if not minutes:
        raise SetupError("Every needs an interval of a minute or more, as in Every(minutes=15).")
    if minutes <= _HOUR and _HOUR % minutes == 0:
        return f"cron({_stepped(minutes, _HOUR)} * * * ? *)"
    if minutes % _HOUR == 0 and _DAY % minutes == 0:
        return f"cron(0 {_stepped(minutes // _HOUR, 24)} * * ? *)"
    size, unit = next(each for each in ((_DAY, "days"), (_HOUR, "hours"), (1, "minutes")) if minutes % each[0] == 0)
    check_range(f"The interval in {unit}", minutes // size, 1, 99_999)
    return f"rate({minutes // size} {unit})"


def _stepped(step: int, whole: int) -> str:
    return "*" if step == 1 else "0" if step == whole else f"0/{step}"


def _is_name(text: object) -> bool:
    return isinstance(text, str) and _NAME.fullmatch(text) is not None


def _require_zone(tz: str) -> None:
    if tz == "UTC":
        return
    import zoneinfo

    try:
        zoneinfo.ZoneInfo(tz)
    except (KeyError, ValueError, TypeError, OSError):
        # With no zone database, accept any name: the job must still load, and only Scheduler needs the zone.
        if zones := zoneinfo.available_timezones():
            raise SetupError(
                f"tz is {tz!r:.80}, which is no time zone.{suggestion(str(tz), zones)} "
                "Give an IANA name, such as 'Europe/London'."
            ) from None
