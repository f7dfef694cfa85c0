"""A run's lines in CloudWatch Logs."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any

from eachturn._client.connection import Connection, no_answer
from eachturn._model.views import LogLine
from eachturn._queries.runs import RunReader
from eachturn._store.aws_errors import AWS_ERRORS, aws_code
from eachturn.errors import NoAnswer

_MARGIN = timedelta(minutes=1)
_POLL_SECONDS = 2
# CloudWatch shows a line some seconds after it was written, and not always in order.
_LAG = timedelta(seconds=20)
_PLAIN = re.compile(r"[\w@.:#+/ -]+", re.ASCII)
_SAID_ELSEWHERE = ("level", "message", "timestamp", "service", "location", "job", "xray_trace_id")
_DEAD_TURNS = 3


def lines(connection: Connection, reader: RunReader, row: str | None, *, follow: bool) -> Iterator[LogLine]:
    """The run's lines, oldest first, and then Lambda's own lines about turns that died."""
    run, since, seen, last_at = reader.run, reader.run.created_at - _MARGIN, dict[str, datetime](), None
    # The pattern only narrows the search, and each line is tested again here.
    wanted = {"job": run.job, "run": f"{run.run}*", "row": row or ""}
    tests = [f'$.{name} = "{value}"' for name, value in wanted.items() if _PLAIN.fullmatch(value.removesuffix("*"))]
    while True:
        until = None if follow or run.ended_at is None else run.ended_at + _MARGIN
        for event_id, line in _search(connection, f"{{ {' && '.join(tests)} }}", since, until):
            key = str(line.fields.get("run")).partition("#lane-")[0] if run.lane is None else line.fields.get("run")
            is_of_run = (line.fields.pop("job", None), key) == (run.job, run.run)
            if is_of_run and row in (None, line.fields.get("row")) and event_id not in seen:
                seen[event_id] = line.at
                yield line
        now = datetime.now(UTC)
        if follow:
            reader = RunReader.find(connection.runtime, run.job, run.run)
            last_at = None if reader.is_moving else last_at or now + _LAG
        if not follow or (last_at and now >= last_at):
            break
        since = max(since, now - 3 * _LAG)
        seen = {event_id: at for event_id, at in seen.items() if at >= since}
        connection.wait_for(reader.run, time.time() + _POLL_SECONDS, time.time() + _POLL_SECONDS)
    dead = (one for one in reversed(reader.history) if one.code == "JOB_LEASE_EXPIRED" and one.request_id and not row)
    for turn in reversed(list(islice(dead, _DEAD_TURNS))):
        found = _search(connection, f'"{turn.request_id}"', run.created_at - _MARGIN, turn.last_at or turn.at)
        yield from (line for _, line in found if line.level is None and str(turn.request_id) in line.message)


def _search(
    connection: Connection, pattern: str, since: datetime, until: datetime | None
) -> Iterator[tuple[str, LogLine]]:
    group = connection.outputs("JobsLogGroupName")["JobsLogGroupName"]
    times = {"startTime": since} | ({"endTime": until} if until else {})
    asked = {name: int(moment.timestamp() * 1000) for name, moment in times.items()}
    try:
        pages = connection.aws("logs").get_paginator("filter_log_events")
        for page in pages.paginate(logGroupName=group, filterPattern=pattern, **asked):
            yield from ((event.get("eventId") or str(event), _line(event)) for event in page["events"])
    except AWS_ERRORS as error:
        if (failure := no_answer(error)).code != "ACCESS_DENIED" and aws_code(error) != "ResourceNotFoundException":
            raise
        remedy = f"It needs the log group {group}, and logs:FilterLogEvents, which `eachturn sync` grants."
        raise NoAnswer(failure.reason, remedy, code="LOGS_UNREADABLE") from error


def _line(event: dict[str, Any]) -> LogLine:
    at, text = datetime.fromtimestamp(event["timestamp"] / 1000, UTC), event["message"].rstrip("\n")
    with suppress(ValueError):
        if isinstance(record := json.loads(text), dict) and "level" in record:
            fields = {name: value for name, value in record.items() if name == "job" or name not in _SAID_ELSEWHERE}
            return LogLine(at=at, level=str(record["level"]), message=str(record.get("message", "")), fields=fields)
    return LogLine(at=at, level=None, message=text, fields={})
