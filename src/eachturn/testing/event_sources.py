"""What invokes the function by itself: the turn queue and the schedules.

moto checks each message and stores each schedule. This file works out when they fall due, where a test can see it:
delays, visibility, redrive and the recursion limit for the queue, and the times of firing as Scheduler has them.
"""

import hashlib
import json
import threading
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from eachturn._deploy.sync_sections import SCHEDULE_NAMES, with_the_stack
from eachturn._deploy.template import REGION, Template
from eachturn._model.firings import firings
from eachturn._model.schedules import DECLARED, SCHEDULED_TIME, Schedule, fire_input, named
from eachturn.testing.account import Account

LONGEST_CHAIN = 16


@dataclass(eq=False)
class Message:
    """A message in the turn queue. Times are in epoch seconds."""

    message_id: str
    body: str
    group: str | None
    delay: int
    sent_at: float
    due_at: float
    _hop: int
    receives: int = 0


class TurnQueue:
    def __init__(self, template: Template) -> None:
        self.url: str = template.ref("TurnQueue")
        self.sent: list[Message] = []
        self.waiting: list[Message] = []
        self.dead_letters: list[Message] = []
        self.deliver_twice = False
        self._arn = template.arn("TurnQueue")
        self._delay = int(template.get("TurnQueue", "DelaySeconds", default=0))
        self._visibility = int(template.get("TurnQueue", "VisibilityTimeout", default=30))
        self._max_receives = float(template.get("TurnQueue", "RedrivePolicy", "maxReceiveCount", default="inf"))
        self._allows_loops = template.function("RecursiveLoop") == "Allow"
        self._lock = threading.Lock()

    def accept(self, url: str, params: Mapping[str, Any], message_id: str, hop: int) -> None:
        if url != self.url:
            return
        now, delay = time.time(), params.get("DelaySeconds", self._delay)
        message = Message(message_id, params["MessageBody"], params.get("MessageGroupId"), delay, now, now + delay, hop)
        with self._lock:
            self.sent.append(message)
            self.waiting.append(message)
            if self.deliver_twice:
                self.waiting.append(replace(message))

    def next_due(self) -> float | None:
        return min((message.due_at for message in self.waiting), default=None)

    def receive(self) -> Message | None:
        """Returns the message that has been due longest, and hides it until its visibility timeout ends."""
        with self._lock:
            now = time.time()
            for message in sorted(self.waiting, key=lambda message: message.due_at):
                if message.due_at > now:
                    break
                if message.receives >= self._max_receives:
                    self.waiting.remove(message)
                    self.dead_letters.append(message)
                    continue
                message.receives += 1
                message.due_at = now + self._visibility
                if self._allows_loops or message._hop <= LONGEST_CHAIN:
                    return message
            return None

    def delete(self, message: Message) -> None:
        with self._lock:
            self.waiting[:] = [other for other in self.waiting if other is not message]

    def batch(self, message: Message) -> dict[str, Any]:
        attributes = {
            "ApproximateReceiveCount": str(message.receives),
            "SentTimestamp": str(int(message.sent_at * 1000)),
            **({"MessageGroupId": message.group} if message.group else {}),
        }
        record = {
            "messageId": message.message_id,
            "receiptHandle": uuid.uuid4().hex,
            "body": message.body,
            "attributes": attributes,
            "messageAttributes": {},
            "md5OfBody": hashlib.md5(message.body.encode(), usedforsecurity=False).hexdigest(),
            "eventSource": "aws:sqs",
            "eventSourceARN": self._arn,
            "awsRegion": REGION,
        }
        return {"Records": [record]}


_TICK = timedelta(microseconds=1)
_SENT = ("Name", "Description", "ScheduleExpression", "ScheduleExpressionTimezone", "State", "FlexibleTimeWindow")


class DueSchedule(NamedTuple):
    """One firing of a schedule, with the event that it sends."""

    time: datetime
    event: Any
    schedule: dict[str, Any]


class Scheduler:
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
        is_plain = self._template.parameter(SCHEDULE_NAMES) == "plain"
        wanted = {
            name if is_plain else self._template.resolve(with_the_stack(name)): schedule
            for name, schedule in named(job, schedules).items()
        }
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

    def next_due(self, after: datetime, until: datetime) -> list[DueSchedule]:
        """Returns the earliest firing in (after, until], with any others that fall at the same time."""
        due = [firing for schedule in self._all() for firing in _first(schedule, after, until)]
        earliest = min((firing.time for firing in due), default=None)
        return [firing for firing in due if firing.time == earliest]

    def coming(self, after: datetime) -> list[DueSchedule]:
        """The next firing of each schedule that is on."""
        return [firing for schedule in self._all() for firing in _first(schedule, after, None)]

    def fired(self, firing: DueSchedule) -> None:
        schedule = firing.schedule
        is_last = not any(_first(schedule, firing.time, None))
        if is_last and schedule.get("ActionAfterCompletion") == "DELETE" and "Arn" in schedule:
            self._delete(schedule["Name"])

    @property
    def _scheduler(self) -> Any:
        return self._account.client("scheduler")

    def _deploy(self, schedule: dict[str, Any]) -> None:
        """Creates or replaces a schedule. As in CloudFormation, an unchanged one is left alone, and so stays paused."""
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


def _first(schedule: dict[str, Any], after: datetime, until: datetime | None) -> Iterator[DueSchedule]:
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
        yield DueSchedule(time, json.loads(text.replace(SCHEDULED_TIME, f"{time:%Y-%m-%dT%H:%M:%SZ}")), schedule)


def _time(given: datetime | str | None) -> datetime | None:
    time = datetime.fromisoformat(given) if isinstance(given, str) else given
    return time and (time if time.tzinfo else time.replace(tzinfo=UTC)).astimezone(UTC)
