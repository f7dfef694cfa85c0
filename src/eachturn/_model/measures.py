"""How far an unfinished step is, and how fast it goes. This is stored data: add fields with defaults."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import datetime, timedelta
from enum import StrEnum
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict, replace

# Speed is taken over the last five to ten minutes, so that it follows a change and does not jitter.
_WINDOW = 300


class Basis(StrEnum):
    """Where a step's size comes from."""

    GIVEN = "given"
    COUNTED = "counted"
    BYTES = "bytes"
    TABLE = "table"
    LAST_FIRING = "last_firing"


class Reading(Struct, frozen=True, array_like=True):
    at: float
    passed: int
    rows: int


class Measure(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`size`, `passed` and `speed` are in bytes for a file, in items read for a table, and otherwise in rows."""

    basis: Basis | None = None
    size: int | None = None
    passed: int = 0
    speed: float = 0
    rows_a_second: float = 0
    # The two readings that speed is worked out from, oldest first. A hold, a failure or a resume clears them.
    readings: tuple[Reading, ...] = ()
    resumes: int = 0
    # How many recipients the step has emailed, and the rate limit that it has spent most time waiting for.
    emails: int = 0
    limit: str | None = None
    looked_back: bool = False

    def with_reading(self, now: Reading) -> Measure:
        readings = self.readings or (now,)
        first, seconds = readings[0], now.at - readings[0].at
        if now.at - readings[-1].at >= _WINDOW:
            readings = (readings[-1], now)
        measure = replace(self, passed=now.passed, readings=readings)
        if seconds <= 0 or now.passed <= first.passed:
            return measure
        speed, rows = (now.passed - first.passed) / seconds, (now.rows - first.rows) / seconds
        return replace(measure, speed=float(f"{speed:.4g}"), rows_a_second=float(f"{rows:.4g}"))

    def total(self, rows: int) -> int | None:
        """The step's expected number of rows. None if that is unknown, or if the step has passed its estimated size."""
        if not self.size or self.passed > self.size:
            return None
        if self.basis not in (Basis.BYTES, Basis.TABLE):
            return self.size
        return round(rows * self.size / self.passed) if self.passed else None


class Pace(Struct, frozen=True, array_like=True):
    """The part of a measure that each commit holds, so that progress can be shown between checkpoints."""

    basis: Basis | None
    size: int | None
    passed: int
    speed: float
    rows_a_second: float

    @classmethod
    def of(cls, measure: Measure) -> Pace:
        return cls(measure.basis, measure.size, measure.passed, measure.speed, measure.rows_a_second)

    def applied_to(self, measure: Measure | None) -> Measure:
        return replace(measure or Measure(), **asdict(self))


def summed(parts: Sequence[tuple[Measure, bool]]) -> Measure | None:
    """The measure of a step from those of its lanes, each given with whether that lane has finished."""
    if not parts:
        return None
    going = [one for one, finished in parts if not finished]
    sized = next((one for one, _ in parts if one.size), parts[0][0])
    return Measure(
        basis=sized.basis,
        size=sized.size,
        passed=sum(one.passed for one, _ in parts),
        speed=round(sum(one.speed for one in going), 6),
        rows_a_second=round(sum(one.rows_a_second for one in going), 6),
        emails=sum(one.emails for one, _ in parts),
        limit=next((one.limit for one in going if one.limit), None),
    )


def _outgrown(measure: Measure, rows: int) -> int | None:
    """How many rows were expected, if the step has passed that."""
    if not measure.size or measure.passed <= measure.size:
        return None
    return rows * measure.size // measure.passed


def shown(measure: Measure, *, step: str, rows: int, at: datetime | None, limit: str | None) -> dict[str, Any]:
    """A run's `progress`. `at` is when it was measured, and None if the run is not moving."""
    total, size = measure.total(rows), measure.size or 0
    left = round((size - measure.passed) / measure.speed) if total is not None and at and measure.speed else None
    return {
        "step": step,
        "rows": rows,
        "total": total,
        "percent": None if total is None else min(99, measure.passed * 100 // size),
        "outgrown": _outgrown(measure, rows),
        "basis": None if total is None else measure.basis,
        "estimated": total is not None and measure.basis not in (Basis.GIVEN, Basis.COUNTED),
        "rows_a_second": measure.rows_a_second if at and measure.speed else None,
        "seconds_left": left,
        "ends_at": at + timedelta(seconds=min(left, 10**9)) if at and left is not None else None,
        "limited_by": limit or (measure.limit if at else None),
        "emails_left": round(measure.emails / rows * (total - rows)) if total is not None and rows else None,
    }
