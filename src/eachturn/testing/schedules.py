"""The stack's schedules. moto stores them, and this works out which fall due, as Scheduler would."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from eachturn._deploy.template import Template
from eachturn._model.firings import firings
from eachturn._model.schedules import DECLARED, SCHEDULED_TIME, Schedule, fire_input, named
from eachturn.testing.account import Account

_TICK = timedelta(microseconds=1)
_SENT = ("Name", "Description", "ScheduleExpression", "ScheduleExpressionTimezone", "State", "FlexibleTimeWindow")


class Firing(NamedTuple):
    time: datetime
    event: Any
    schedule: dict[str, Any]


class Schedules:
    def __init__(self, template: Template, account: Account, now: datetime) -> None:
        self._template, self._account, self._opened = template, account, now
        self._group = template.name("ScheduleGroup") if template.has("ScheduleGroup") else None
        self._deployed: dict[str, dict[str, Any]] = {}
        self._outside_the_group: list[dict[str, Any]] = []
        self._stored: tuple[int, list[dict[str, Any]]] = (0, [])

    def create(self) -> None:
        if self._group:
            self._scheduler.create_schedule_group(Name=self._group)
        for _, schedule in self._template.schedules():
            if self._group and schedule.get("GroupName") == self._group:
                self._deploy({name: schedule[name] for name in (*_SENT, "Target") if name in schedule})
            else:
                self._outside_the_group.append(schedule | {"LastModificationDate": self._opened + _TICK})

    def declare(self, job: str, schedules: Sequence[Schedule]) -> None:
        """Does for one job what `eachturn sync` and a deploy would."""
        if not self._group:
            return
        wanted = named(job, schedules)
        for name in [name for name in self._deployed if name.partition(".")[0] == job and name not in wanted]:
            self._delete(name)
            del self._deployed[name]
        for name, schedule in wanted.items():
            stages = schedule.enabled
            is_on = stages if isinstance(stages, bool) else self._template.parameter("Stage") in stages
            target = {"Arn": self._template.arn("JobsFunction"), "RoleArn": self._template.arn("SchedulerRole")}
            state, window = "ENABLED" if is_on else "DISABLED", {"Mode": "OFF"}
            values = name, DECLARED, schedule.aws_expression, schedule.tz, state, window
            target["Input"] = fire_input(job, schedule.data)
            self._deploy(dict(zip(_SENT, values, strict=True)) | {"Target": target})

    def forget_declared(self) -> None:
        self._outside_the_group.clear()
        for name in self._deployed:
            self._delete(name)
        self._deployed.clear()

    def next_due(self, after: datetime, until: datetime) -> list[Firing]:
        """The earliest firings in (after, until]: several, if schedules meet."""
        due = [firing for schedule in self._all() for firing in _first(schedule, after, until)]
        earliest = min((firing.time for firing in due), default=None)
        return [firing for firing in due if firing.time == earliest]

    def coming(self, after: datetime) -> list[Firing]:
        """The next firing of each schedule that is on."""
        return [firing for schedule in self._all() for firing in _first(schedule, after, None)]

    def fired(self, firing: Firing) -> None:
        schedule = firing.schedule
        is_last = not any(_first(schedule, firing.time, None))
        if is_last and schedule.get("ActionAfterCompletion") == "DELETE" and "Arn" in schedule:
            self._delete(schedule["Name"])

    @property
    def _scheduler(self) -> Any:
        return self._account.client("scheduler")

    def _deploy(self, schedule: dict[str, Any]) -> None:
        """Like CloudFormation, this leaves a paused schedule paused unless its definition has changed."""
        if self._deployed.get(schedule["Name"]) != schedule:
            if schedule["Name"] in self._deployed:
                self._delete(schedule["Name"])
            self._scheduler.create_schedule(GroupName=self._group, **schedule)
            self._deployed[schedule["Name"]] = schedule

    def _delete(self, name: str) -> None:
        with suppress(self._scheduler.exceptions.ResourceNotFoundException):
            self._scheduler.delete_schedule(GroupName=self._group, Name=name)

    def _all(self) -> list[dict[str, Any]]:
        if self._stored[0] != (changes := self._account.writes["scheduler"]) and self._group:
            names = self._scheduler.get_paginator("list_schedules").paginate(GroupName=self._group)
            stored = [
                self._scheduler.get_schedule(GroupName=self._group, Name=name)
                for name in sorted(names.search("Schedules[].Name"))
            ]
            self._stored = changes, stored
        return self._stored[1] + self._outside_the_group


def _first(schedule: dict[str, Any], after: datetime, until: datetime | None) -> Iterator[Firing]:
    """Yields the schedule's first firing in (after, until], if it has one. The sweep has none: `settle` sends it."""
    text = schedule["Target"].get("Input") or "{}"
    if schedule.get("State", "ENABLED") != "ENABLED" or json.loads(text) == {"action": "sweep"}:
        return
    changed, start, end = (_time(schedule.get(name)) for name in ("LastModificationDate", "StartDate", "EndDate"))
    times = firings(
        schedule["ScheduleExpression"],
        schedule.get("ScheduleExpressionTimezone", "UTC"),
        after=max(after, changed - _TICK) if changed else after,
        until=min(filter(None, (until, end)), default=None),
        start=start or changed,
    )
    if time := next(times, None):
        time = time.astimezone(UTC)
        yield Firing(time, json.loads(text.replace(SCHEDULED_TIME, f"{time:%Y-%m-%dT%H:%M:%SZ}")), schedule)


def _time(given: datetime | str | None) -> datetime | None:
    time = datetime.fromisoformat(given) if isinstance(given, str) else given
    return time and (time if time.tzinfo else time.replace(tzinfo=UTC)).astimezone(UTC)
