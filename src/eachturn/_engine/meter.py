"""Measuring the open step at each checkpoint: its size, how far it is, and what holds it back."""

from __future__ import annotations

import os
from contextlib import suppress

from msgspec.structs import replace

from eachturn._engine.loop import Loop
from eachturn._engine.progress import OpenStep
from eachturn._engine.scope import TurnScope
from eachturn._model.encoding.codec import from_json
from eachturn._model.measures import Basis, Measure, Pace, Reading
from eachturn._model.run import Run, rows_finished
from eachturn._store import starts
from eachturn.errors import NewerFormat, StoreUnavailable

ROW_RATE = "row"
_RATES = {ROW_RATE: "the loop's rate=", "email": "SesSendRate"}
# A rate limits a run that spends this share of its time waiting for it.
_LIMITING = 0.2
_NEARLY_FULL = 80


class Meter:
    def __init__(self, scope: TurnScope, run: Run, loop: Loop, step: OpenStep) -> None:
        self._scope, self._run, self._loop, self._step = scope, run, loop, step
        self._started, self._rows_before = scope.runtime.clock(), self._rows()
        self._before = measure = step.record.measure or Measure()
        scope.waited.clear()
        scope.emails = 0
        # Time spent held, failing or paused says nothing about the rest of the step.
        if run.error or measure.resumes != run.resumes or not measure.readings:
            first = Reading(round(self._started, 3), measure.passed, self._rows_before)
            step.record = replace(step.record, measure=replace(measure, readings=(first,), resumes=run.resumes))

    def _rows(self) -> int:
        return self._step.done + self._step.failed + sum(self._step.passed_over.values())

    def read(self, *, is_last: bool = False) -> None:
        scope, step, now, rows = self._scope, self._step, self._scope.runtime.clock(), self._rows()
        stored = step.record.measure or self._before
        measure, passed = self._sized(stored, rows)
        if not (measure.size or measure.looked_back or is_last):
            measure = self._as_last_firing(measure)
        if stored.basis is not measure.basis and Basis.BYTES is measure.basis and self._rows_before:
            measure = replace(measure, readings=())
        with scope.lock:
            rate, waited = max(scope.waited.items(), key=lambda one: one[1], default=("", 0))
        limit = _RATES.get(rate, "a connection's rate=") if waited > _LIMITING * (now - self._started) else None
        measure = replace(measure, emails=self._before.emails + scope.emails, limit=limit)
        step.record = replace(step.record, measure=measure.with_reading(Reading(round(now, 3), passed, rows)))

    def pace(self) -> Pace:
        """As `read`, but it reads no table and changes nothing."""
        rows, stored = self._rows(), self._step.record.measure or self._before
        measure, passed = self._sized(stored, rows)
        return Pace.of(measure.with_reading(Reading(self._scope.runtime.clock(), passed, rows)))

    def _sized(self, measure: Measure, rows: int) -> tuple[Measure, int]:
        """Returns the measure with the best size that is known, and how much of that has been passed."""
        loop, gauge, cursor, passed = self._loop, self._loop.source.gauge, self._step.cursor, rows
        if loop.retried:
            measure = replace(measure, basis=Basis.COUNTED, size=loop.retried.failed)
        elif loop.options.total is not None:
            measure = replace(measure, basis=Basis.GIVEN, size=loop.options.total)
        elif measure.basis is Basis.COUNTED and measure.size == loop.options.limit:
            return measure, rows
        elif gauge.left is not None:
            measure = replace(measure, basis=Basis.COUNTED, size=self._rows_before + gauge.left)
        elif gauge.file_size and cursor:
            # A file's cursor is line:offset:version.
            measure, passed = replace(measure, basis=Basis.BYTES, size=gauge.file_size), _offset(cursor)
        elif gauge.table_size and (self._before.basis is Basis.TABLE or not self._rows_before):
            measure = replace(measure, basis=Basis.TABLE, size=gauge.table_size)
            passed = self._before.passed + gauge.scanned
        elif measure.basis is Basis.TABLE:
            # A source may estimate its size only in its first turn.
            passed = self._before.passed + gauge.scanned
        elif measure.basis is Basis.BYTES:
            passed = measure.passed
        total = replace(measure, passed=passed).total(rows)
        if total and loop.options.limit is not None and total > loop.options.limit:
            return replace(measure, basis=Basis.COUNTED, size=loop.options.limit), rows
        return measure, passed

    def _as_last_firing(self, measure: Measure) -> Measure:
        # Progress is not worth failing a turn for.
        with suppress(StoreUnavailable, NewerFormat):
            last = next(starts.earlier_firings(self._scope.runtime, self._run), None)
            if last and (size := rows_finished(step for step in last.steps if step.name == self._loop.name)):
                measure = replace(measure, basis=Basis.LAST_FIRING, size=size)
        return replace(measure, looked_back=True)


def _offset(cursor: str) -> int:
    return int(from_json(cursor).split(":")[1])


def memory_nearly_full() -> int | None:
    """The percentage of its memory that the function has used at its peak, if that is nearly all."""
    if not (megabytes := os.environ.get("AWS_LAMBDA_FUNCTION_MEMORY_SIZE")):
        return None
    # Windows, where a job may be tested, has no such module.
    import resource

    used = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 100 // (int(megabytes) * 1024)
    return min(used, 100) if used >= _NEARLY_FULL else None
