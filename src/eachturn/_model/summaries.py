"""Records that spare a listing its calls for each job. A reader uses one only after checking that it still holds."""

from __future__ import annotations

from datetime import datetime
from typing import Any

import msgspec

from eachturn._model.limits import DAY, FORMAT
from eachturn._model.run import Status

_COPY_LIFETIME = 7 * DAY


class JobSummary(msgspec.Struct, frozen=True, kw_only=True):
    """What a listing would have found of one job at the time `at`."""

    format: int = FORMAT
    at: datetime
    # The claim of the job's lock, which a new run changes. It is empty for a job that has no lock.
    lock_claim: str | None = None
    # True if no run was unfinished or needed a person, and no call was in doubt or unfinished.
    is_idle: bool = False
    # The statuses of its latest runs, newest first, and the key of the run to show as its last.
    recent: tuple[Status, ...] = ()
    last: str | None = None
    # The places in `recent` of the runs that found no rows.
    empty: tuple[int, ...] = ()
    # When DynamoDB may delete the first of those runs, in seconds since 1970.
    holds_until: int | None = None
    # Whether the troubled runs that an earlier release stored have been put in the index.
    has_indexed_old_runs: bool = False


class ScheduleCopy(msgspec.Struct, frozen=True, kw_only=True):
    """What a listing shows of a schedule. It holds while Scheduler lists the same state and time of change."""

    format: int = FORMAT
    name: str
    state: str
    changed_at: float
    expression: str
    tz: str | None = None
    description: str | None = None
    input: str | None = None
    start: datetime | None = None
    end: datetime | None = None
    expires: int

    @classmethod
    def of(cls, definition: dict[str, Any], now: datetime) -> ScheduleCopy:
        return cls(
            name=definition["Name"],
            state=definition["State"],
            changed_at=definition["LastModificationDate"].timestamp(),
            expression=definition["ScheduleExpression"],
            tz=definition.get("ScheduleExpressionTimezone"),
            description=definition.get("Description"),
            input=definition["Target"].get("Input"),
            start=definition.get("StartDate"),
            end=definition.get("EndDate"),
            expires=int(now.timestamp()) + _COPY_LIFETIME,
        )

    def matches(self, listed: dict[str, Any]) -> bool:
        """Whether this is a copy of the schedule as `ListSchedules` has just given it."""
        return (self.state, self.changed_at) == (listed["State"], listed["LastModificationDate"].timestamp())

    def definition(self, listed: dict[str, Any]) -> dict[str, Any]:
        """The listed schedule, with the fields that `GetSchedule` would add."""
        return listed | {
            "ScheduleExpression": self.expression,
            "ScheduleExpressionTimezone": self.tz,
            "Description": self.description,
            "Target": {"Input": self.input},
            "StartDate": self.start,
            "EndDate": self.end,
        }
