"""Checks that two schedules of one job cannot get in each other's way."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import partial
from itertools import combinations
from zoneinfo import ZoneInfo

from eachturn import events
from eachturn._deploy.checks.expressions import BadSchedule, firings
from eachturn._deploy.checks.report import Report
from eachturn._model.firings import first_meeting
from eachturn._model.schedules import Schedule

_REMEDY = 'Give each a `job` name of its own, and share the code with "handler".'


@dataclass(frozen=True)
class Starter:
    """A schedule that starts runs."""

    name: str
    event: events.Fire | events.RunNow
    enabled: bool
    is_declared: bool
    expression: str
    zone: ZoneInfo
    start: datetime | None
    end: datetime | None

    @property
    def inputs(self) -> tuple[object, ...]:
        return self.event.handler or self.event.job, self.event.data, self.event.org

    @property
    def follows_the_deploy(self) -> bool:
        return self.expression.startswith("rate") and self.start is None

    def first_from(self, moment: datetime, now: datetime) -> datetime | None:
        start = now.replace(second=0, microsecond=0) if self.follows_the_deploy else self.start
        try:
            time = next(firings(self.expression, self.zone, moment - timedelta(microseconds=1), start, []), None)
        except BadSchedule:
            return None
        return time.astimezone(UTC) if time and (self.end is None or time <= self.end) else None


def check_collisions(starters: list[Starter], now: datetime, report: Report) -> None:
    for one, other in combinations(starters, 2):
        if one.event.job != other.event.job:
            continue
        both = f"Schedules {one.name} and {other.name} both start the job {one.event.job!r}"
        # When a rate with no StartDate fires is known only beside another that is deployed with it.
        met = _meeting(one, other, now) if one.follows_the_deploy == other.follows_the_deploy else None
        if one.inputs == other.inputs:
            report.notes += [f"{both} at {met:%Y-%m-%d %H:%M} UTC, which makes one run, not two."] if met else []
        elif one.is_declared and other.is_declared:
            # check_jobs refuses those that meet.
            continue
        elif met:
            said = f"{both} at {met:%Y-%m-%d %H:%M} UTC, with another handler, data or org, so one would be refused."
            (report.problems if one.enabled and other.enabled else report.notes).append(f"{said} {_REMEDY}")
        else:
            report.notes.append(
                f"{both}, with another handler, data or org. One is refused if they ever fire together, and by "
                f"default is skipped while the other's run is unfinished. {_REMEDY}"
            )


def declared_meeting(one: Schedule, other: Schedule, now: datetime) -> datetime | None:
    """The first time at which two of a job's schedules fire with different parameters, if that can be known."""
    is_rate = {each.aws_expression.startswith("rate") for each in (one, other)}
    if one.data == other.data or len(is_rate) > 1 or _are_in_other_stages(one.enabled, other.enabled):
        return None
    event = events.RunNow(job="")
    first, second = (Starter("", event, True, True, s.aws_expression, ZoneInfo(s.tz), None, None) for s in (one, other))
    return _meeting(first, second, now)


def _are_in_other_stages(one: bool | Sequence[str], other: bool | Sequence[str]) -> bool:
    return not isinstance(one, bool) and not isinstance(other, bool) and not set(one) & set(other)


def _meeting(one: Starter, other: Starter, now: datetime) -> datetime | None:
    return first_meeting(partial(one.first_from, now=now), partial(other.first_from, now=now), now)
