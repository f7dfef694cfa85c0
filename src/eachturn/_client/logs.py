"""A run's lines in CloudWatch Logs."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

from eachturn._client.connection import UPGRADE, Connection, is_moving
from eachturn._client.failures import translated
from eachturn._queries.runs import RunReport
from eachturn.errors import NoAnswer

_MARGIN = timedelta(minutes=1)
_POLL_SECONDS = 2
# CloudWatch shows a line some seconds after it was written, and not always in order.
_LAG = timedelta(seconds=20)
_PLAIN = re.compile(r"[\w@.:#+/ -]+", re.ASCII)
_SAID_ELSEWHERE = ("level", "message", "timestamp", "service", "location", "job", "xray_trace_id")
_DEAD_TURNS = 3


@dataclass(frozen=True, kw_only=True)
class LogLine:
    """A line that Lambda itself wrote has no `level` and no `fields`."""

    at: datetime
    level: str | None
    message: str
    fields: dict[str, Any]


def lines(connection: Connection, report: RunReport, row: str | None, *, follow: bool) -> Iterator[LogLine]:
    """Oldest first, and then what Lambda said of the turns that died. With `follow`, until the run comes to rest."""
    run, since, seen, last_at = report.run, report.run.created_at - _MARGIN, dict[str, datetime](), None
    # The pattern only narrows the search, and each line is tested again here.
    wanted = {"job": run.job, "run": f"{run.run}*", "row": row or ""}
    tests = [f'$.{name} = "{value}"' for name, value in wanted.items() if _PLAIN.fullmatch(value.removesuffix("*"))]
    while True:
        until = None if follow or run.ended_at is None else run.ended_at + _MARGIN
        for event_id, line in _search(connection, f"{{ {' && '.join(tests)} }}", since, until):
            key = str(line.fields.get("run")).partition("#lane-")[0] if run.lane is None else line.fields.get("run")
            is_meant = (line.fields.pop("job", None), key) == (run.job, run.run) and row in (
                None,
                line.fields.get("row"),
            )
            if is_meant and event_id not in seen:
                seen[event_id] = line.at
                yield line
        now = datetime.now(UTC)
        if follow:
            report = connection.report(run.job, run.run)
            last_at = None if is_moving(report) else last_at or now + _LAG
        if not follow or (last_at and now >= last_at):
            break
        since = max(since, now - 3 * _LAG)
        seen = {event_id: at for event_id, at in seen.items() if at >= since}
        connection.wait_for(report.run, time.time() + _POLL_SECONDS, time.time() + _POLL_SECONDS)
    dead = (one for one in reversed(report.history) if one.code == "JOB_LEASE_EXPIRED" and one.request_id and not row)
    for turn in reversed(list(islice(dead, _DEAD_TURNS))):
        found = _search(connection, f'"{turn.request_id}"', run.created_at - _MARGIN, turn.last_at or turn.at)
        yield from (line for _, line in found if line.level is None and str(turn.request_id) in line.message)


def _search(
    connection: Connection, pattern: str, since: datetime, until: datetime | None
) -> Iterator[tuple[str, LogLine]]:
    # The first release's template has no output for its log group, and gave it this name.
    group = connection.outputs("FunctionName").get("JobsLogGroupName") or f"/aws/lambda/{connection.stack}-jobs"
    times = {"startTime": since} | ({"endTime": until} if until else {})
    asked = {name: int(moment.timestamp() * 1000) for name, moment in times.items()}
    try:
        with translated():
            pages = connection.aws("logs").get_paginator("filter_log_events")
            for page in pages.paginate(logGroupName=group, filterPattern=pattern, **asked):
                yield from ((event.get("eventId") or str(event), _line(event)) for event in page["events"])
    except NoAnswer as error:
        if error.code == "ACCESS_DENIED" or "ResourceNotFound" in error.reason:
            remedy = (
                f"It needs the log group {group}, and logs:FilterLogEvents, which the stack's policies grant. {UPGRADE}"
            )
            raise NoAnswer(error.reason, remedy, code="LOGS_UNREADABLE") from error
        raise


def _line(event: dict[str, Any]) -> LogLine:
    at, text = datetime.fromtimestamp(event["timestamp"] / 1000, UTC), event["message"].rstrip("\n")
    with suppress(ValueError):
        if isinstance(record := json.loads(text), dict) and "level" in record:
            fields = {name: value for name, value in record.items() if name == "job" or name not in _SAID_ELSEWHERE}
            return LogLine(at=at, level=str(record["level"]), message=str(record.get("message", "")), fields=fields)
    return LogLine(at=at, level=None, message=text, fields={})
