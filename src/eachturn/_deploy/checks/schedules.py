"""Checks the event that each schedule sends, and lists the next times at which it fires."""

import json
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import islice, takewhile
from typing import Any
from zoneinfo import ZoneInfo, available_timezones

from eachturn import events
from eachturn._deploy.checks.collisions import Starter, check_collisions
from eachturn._deploy.checks.expressions import BadSchedule, firings, next_gap
from eachturn._deploy.checks.handlers import Imported
from eachturn._deploy.checks.jobs import params_problem
from eachturn._deploy.checks.report import Report, Schedule, nearest
from eachturn._deploy.template import Template
from eachturn._model.schedules import DECLARED, SCHEDULED_TIME
from eachturn.errors import BadEvent

_SHOWN = 5


def check_schedules(template: Template, imported: Imported, now: datetime, report: Report) -> None:
    swept, starters = False, []
    for name, properties in _schedules(template, report):
        event = None
        try:
            event = _event(properties.get("Input"), imported)
        except (BadSchedule, BadEvent) as error:
            report.problems.append(f"Schedule {name}: {error}")
        enabled = properties.get("State", "ENABLED") == "ENABLED"
        swept |= enabled and isinstance(event, events.Sweep)
        expression = str(properties.get("ScheduleExpression", ""))
        zone = str(properties.get("ScheduleExpressionTimezone", "UTC"))
        notes: list[str] = []
        try:
            times = _next(expression, zone, properties, now, notes)
        except BadSchedule as error:
            report.problems.append(f"Schedule {name}: {error}")
            continue
        if not isinstance(event, events.Sweep):
            report.notes += [f"Schedule {name}: {note}" for note in notes]
        if isinstance(event, events.Fire | events.RunNow):
            dates = _date(properties, "StartDate"), _date(properties, "EndDate")
            is_declared = properties.get("Description") == DECLARED
            starters.append(Starter(name, event, enabled, is_declared, expression, ZoneInfo(zone), *dates))
        job = getattr(event, "job", "the sweep" if event else "no job")
        report.schedules.append(
            Schedule(name=name, job=job, expression=expression, time_zone=zone, enabled=enabled, firings=times)
        )
    check_collisions(starters, now, report)
    if not swept:
        report.problems.append(
            "No enabled schedule sends the sweep, so a crashed run would never recover. "
            'Give JobsFunction a ScheduleV2 event at rate(1 minute), with the Input {"action": "sweep"}.'
        )


def _schedules(template: Template, report: Report) -> Iterator[tuple[str, dict[str, Any]]]:
    for name in template.function_events("Schedule"):
        report.problems.append(f"Schedule {name}: its Type cannot fill in {SCHEDULED_TIME}. Use ScheduleV2.")
    for name, schedule in template.schedules():
        is_declared = schedule.get("Description") == DECLARED
        yield schedule["Name"] if is_declared else name.removeprefix("JobsFunction"), schedule | schedule["Target"]


def _event(text: Any, imported: Imported) -> object:
    try:
        event = events.parse(json.loads(str.replace(text, SCHEDULED_TIME, "2027-01-01T00:00:00Z")))
    except (TypeError, ValueError):
        example = json.dumps({"action": "fire", "job": "NAME", "scheduled_time": SCHEDULED_TIME})
        raise BadSchedule(f"its Input is not JSON in a string. Write Input: '{example}'") from None
    if isinstance(event, events.Fire | events.RunNow | events.Try):
        handler, handlers = event.handler or event.job, imported.modules
        if handlers is not None and handler not in handlers:
            raise BadSchedule(
                f"there is no handler {handler!r}.{nearest(handler, handlers)} Add jobs/{handler}.py, or name another."
            )
        if problem := params_problem(event.job, imported.jobs.get(handler), event.data):
            raise BadSchedule(f"{problem} Correct the `data` in its Input.")
    if isinstance(event, events.Fire) and json.loads(text)["scheduled_time"] != SCHEDULED_TIME:
        raise BadSchedule(f'its scheduled_time is fixed, so it would start one run ever. Write "{SCHEDULED_TIME}".')
    if isinstance(event, events.RunNow) and json.loads(text).get("window_start") != SCHEDULED_TIME:
        raise BadSchedule(
            f'run_now starts two runs if its event comes twice. Use fire, with the scheduled_time "{SCHEDULED_TIME}".'
        )
    return event


def _next(expression: str, zone: str, properties: dict[str, Any], now: datetime, notes: list[str]) -> list[str]:
    if zone not in (zones := available_timezones()):
        raise BadSchedule(f"{zone!r} is no time zone.{nearest(zone, zones)} Give an IANA name, such as Europe/London.")
    start, end = _date(properties, "StartDate"), _date(properties, "EndDate")
    times = firings(expression, ZoneInfo(zone), now, start, notes)
    shown = [time.isoformat() for time in islice(takewhile(lambda time: not end or time <= end, times), _SHOWN)]
    if shown and (gap := next_gap(expression, ZoneInfo(zone), now)):
        notes.append(f"{gap:%Y-%m-%d %H:%M} is skipped, as the clocks go forward. To fire that day, use another hour.")
    return shown


def _date(properties: dict[str, Any], name: str) -> datetime | None:
    if name not in properties:
        return None
    try:
        date = datetime.fromisoformat(str(properties[name]))
    except ValueError:
        raise BadSchedule(f"its {name} is {properties[name]!r}. Give a time such as 2027-01-31T09:00:00Z.") from None
    return date if date.tzinfo else date.replace(tzinfo=UTC)
