"""Checks each schedule's event and times, and that two schedules of one job do not get in each other's way."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import combinations
from typing import Any

from eachturn import events
from eachturn._deploy.app_loading import Imported, params_problem
from eachturn._deploy.report import AppReport, ScheduleSummary, did_you_mean
from eachturn._deploy.schedule_timing import BadSchedule, Timing
from eachturn._deploy.template import Template
from eachturn._model.firings import without_the_stack
from eachturn._model.schedules import DECLARED, SCHEDULED_TIME
from eachturn.errors import BadEvent

_FIRINGS_SHOWN = 5


@dataclass(frozen=True)
class _JobSchedule:
    """A schedule that starts a job's runs."""

    name: str
    event: events.Fire | events.RunNow
    timing: Timing
    enabled: bool
    is_declared: bool

    @property
    def inputs(self) -> tuple[object, ...]:
        return self.event.handler or self.event.job, self.event.data, self.event.org


def check_schedules(template: Template, imported: Imported, now: datetime, report: AppReport) -> None:
    has_sweep, job_schedules = False, []
    for name, properties in _schedules(template, report):
        event = None
        try:
            event = _event(properties.get("Input"), imported)
        except (BadSchedule, BadEvent) as error:
            report.problems.append(f"Schedule {name}: {error}")
        enabled = properties.get("State", "ENABLED") == "ENABLED"
        has_sweep |= enabled and isinstance(event, events.Sweep)
        try:
            timing = _timing(properties)
            timing.validate(now)
        except BadSchedule as error:
            report.problems.append(f"Schedule {name}: {error}")
            continue
        if not isinstance(event, events.Sweep):
            report.notes += [f"Schedule {name}: {note}" for note in timing.notes(now)]
        if isinstance(event, events.Fire | events.RunNow):
            job_schedules.append(_JobSchedule(name, event, timing, enabled, properties.get("Description") == DECLARED))
        job = getattr(event, "job", "the sweep" if event else "no job")
        times = [time.isoformat() for time in timing.upcoming(_FIRINGS_SHOWN, now)]
        report.schedules.append(ScheduleSummary(name, job, timing.expression, timing.tz, enabled, times))
    for one, other in combinations(job_schedules, 2):
        if one.event.job == other.event.job:
            _check_collision(one, other, now, report)
    if not has_sweep:
        report.problems.append(
            "No enabled schedule sends the sweep, so a crashed run would never recover. "
            "Enable the template's own sweep schedule, or delete it and run: eachturn sync"
        )


def _schedules(template: Template, report: AppReport) -> Iterator[tuple[str, dict[str, Any]]]:
    for name in template.function_events("Schedule"):
        report.problems.append(f"Schedule {name}: its Type cannot fill in {SCHEDULED_TIME}. Use ScheduleV2.")
    for name, schedule in template.schedules():
        is_declared = schedule.get("Description") == DECLARED
        shown = without_the_stack(schedule["Name"]) if is_declared else name.removeprefix("JobsFunction")
        yield shown, schedule | schedule["Target"]


def _event(text: Any, imported: Imported) -> object:
    try:
        event = events.parse(json.loads(str.replace(text, SCHEDULED_TIME, "2027-01-01T00:00:00Z")))
    except (TypeError, ValueError):
        example = json.dumps({"action": "fire", "job": "NAME", "scheduled_time": SCHEDULED_TIME})
        raise BadSchedule(f"its Input is not JSON in a string. Write Input: '{example}'") from None
    if isinstance(event, events.Fire | events.RunNow | events.Try):
        handler, handlers = event.handler or event.job, imported.modules
        if handlers is not None and handler not in handlers:
            remedy = f"Add jobs/{handler}.py, or name another."
            raise BadSchedule(f"there is no handler {handler!r}.{did_you_mean(handler, handlers)} {remedy}")
        if problem := params_problem(event.job, imported.jobs.get(handler), event.data):
            raise BadSchedule(f"{problem} Correct the `data` in its Input.")
    if isinstance(event, events.Fire) and json.loads(text)["scheduled_time"] != SCHEDULED_TIME:
        raise BadSchedule(f'its scheduled_time is fixed, so it would start one run ever. Write "{SCHEDULED_TIME}".')
    if isinstance(event, events.RunNow) and json.loads(text).get("window_start") != SCHEDULED_TIME:
        raise BadSchedule(
            f'run_now starts two runs if its event comes twice. Use fire, with the scheduled_time "{SCHEDULED_TIME}".'
        )
    return event


def _timing(properties: dict[str, Any]) -> Timing:
    expression, tz = properties.get("ScheduleExpression", ""), properties.get("ScheduleExpressionTimezone", "UTC")
    return Timing(str(expression), str(tz), _date(properties, "StartDate"), _date(properties, "EndDate"))


def _date(properties: dict[str, Any], name: str) -> datetime | None:
    if name not in properties:
        return None
    try:
        date = datetime.fromisoformat(str(properties[name]))
    except ValueError:
        raise BadSchedule(f"its {name} is {properties[name]!r}. Give a time such as 2027-01-31T09:00:00Z.") from None
    return date if date.tzinfo else date.replace(tzinfo=UTC)


def _check_collision(one: _JobSchedule, other: _JobSchedule, now: datetime, report: AppReport) -> None:
    """A job has one run for each time, so two of its schedules that fire together cannot both start theirs."""
    both = f"Schedules {one.name} and {other.name} both start the job {one.event.job!r}"
    remedy = 'Give each a `job` name of its own, and share the code with "handler".'
    shared = one.timing.first_shared(other.timing, now)
    if one.inputs == other.inputs:
        if shared:
            report.notes.append(f"{both} at {shared:%Y-%m-%d %H:%M} UTC, which makes one run, not two.")
    elif one.is_declared and other.is_declared:
        # Two schedules in one @job were already compared when the job was imported.
        return
    elif shared:
        said = f"{both} at {shared:%Y-%m-%d %H:%M} UTC, with another handler, data or org, so one would be refused."
        (report.problems if one.enabled and other.enabled else report.notes).append(f"{said} {remedy}")
    else:
        report.notes.append(
            f"{both}, with another handler, data or org. One is refused if they ever fire together, and by "
            f"default waits while the other's run is unfinished. {remedy}"
        )
