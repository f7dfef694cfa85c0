"""A run's progress while a turn is adding to it, and the checks that the handler still fits its steps. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from eachturn._engine.collecting import UnsavedValues
from eachturn._engine.loop import Loop
from eachturn._engine.planning import planner_of
from eachturn._engine.scope import TurnScope
from eachturn._engine.sources import Source
from eachturn._model.encoding.codec import cut, digest, size
from eachturn._model.entries import StoredFailure
from eachturn._model.journal import StoredStep
from eachturn._model.limits import (
    MAX_COUNTS,
    MAX_FAILURES_LISTED,
    MAX_PAGE_SIZE,
    MAX_STEPS,
    MAX_WARNINGS,
    NAME_BYTES,
    OTHER_COUNTS,
    STEPS_BYTES,
)
from eachturn._model.measures import Pace
from eachturn._model.run import Collected, Failure, Progress, Run, Step, added, first_failures, rows_finished
from eachturn.errors import InvalidValue, SetupError, StepChanged, StopRun

_DROPPED: dict[str, Any] = {
    "source": None,
    "failures": (),
    "ahead": (),
    "stuck_row": None,
    "landmark": None,
    "first": None,
    "unfinished_streak": 0,
    "next_row_at": 0,
    "done_at_resume": 0,
    "failed_at_resume": 0,
    "burst_from": None,
    "joined": False,
}
_REMEDY = "Deploy the handler as it was and resume, or cancel this run and start a new one."


class OpenStep:
    """The open step. What moves with each row is kept in plain attributes, since rows can be many."""

    def __init__(self, record: Step, clock: Callable[[], float]) -> None:
        self.record = record
        self._clock = clock
        self._opened = clock()
        self.cursor = record.cursor
        self.done = record.done
        self.failed = record.failed
        self.counts = dict(record.counts)
        self.passed_over = record.passed_over
        self.stuck_row = record.stuck_row
        self.first = record.first
        self.unfinished_streak = record.unfinished_streak
        self.ahead = dict.fromkeys(record.ahead)
        self.next_row_at = record.next_row_at
        self.collected_rows = record.collected.rows if record.collected else 0
        # Brings the record's measure up to date. It is called for each checkpoint.
        self.take_reading: Callable[[], None] = lambda: None
        # The measure as it is now, for each commit. Any thread may call it.
        self.pace: Callable[[], Pace | None] = lambda: None

    def snapshot(self) -> Step:
        return replace(
            self.record,
            rt=round(self.record.rt + self._clock() - self._opened, 3),
            cursor=self.cursor,
            done=self.done,
            failed=self.failed,
            counts=dict(self.counts),
            passed_over=self.passed_over,
            stuck_row=self.stuck_row,
            first=self.first,
            unfinished_streak=self.unfinished_streak,
            # A page at most is truly ahead. Any older ones are rows that left the filter.
            ahead=tuple(self.ahead)[-MAX_PAGE_SIZE:],
            next_row_at=round(self.next_row_at, 3),
            collected=self.record.collected and replace(self.record.collected, rows=self.collected_rows),
        )


class ProgressTracker:
    def __init__(self, run: Run, scope: TurnScope) -> None:
        self._scope, self._run = scope, run
        self.missed_steps = run.missed_steps
        # Whether this turn has finished a row or moved a cursor.
        self.progressed = False
        # Whether the handler has called `ctx.job.next`.
        self.gave_position = False
        self.steps = {step.name: step for step in run.steps}
        self.open: OpenStep | None = None
        # The journal must still count its rows, since the checkpoint that finishes it may never be stored.
        self._just_finished: Step | None = None
        self.failures = run.failures
        self._all_listed = run.failed == len(run.failures)
        self.unsaved: list[StoredFailure] = []
        self.unsaved_values: dict[str, UnsavedValues] = {}
        self.failure_batches = run.failure_batches
        self.doubts = run.doubts
        self.counts_outside_rows = run.counts_outside_rows
        self._position = digest(run.position)[:8]
        self._nexts = run.nexts
        self._met: set[str] = set()
        self._count_names = set(run.attributes()["counts"])
        if not run.is_plan:
            scope.journal.step = self._for_journal

    def _for_journal(self) -> StoredStep | None:
        step = self.open.snapshot() if self.open else next((s for s in self.steps.values() if not s.finished), None)
        if (step := step or self._just_finished) is None:
            return None
        rows, warnings = rows_finished((self.steps | {step.name: step}).values()), tuple(self._scope.warnings)
        unsaved = values.count if (values := self.unsaved_values.get(step.name)) else 0
        return StoredStep(
            step.name,
            rows,
            step.cursor,
            step.done,
            step.failed,
            step.counts,
            step.passed_over,
            step.ahead,
            warnings,
            step.stuck_row,
            step.first,
            step.unfinished_streak,
            (step.collected.rows, step.collected.values + unsaved) if step.collected else None,
            at=round(self._scope.runtime.clock(), 1),
            pace=self.open.pace() if self.open else None,
        )

    def recover(self) -> None:
        """Takes over the journal, and counts the rows that it shows as finished after the last checkpoint."""
        stored, failed, values = self._scope.journal.take_over(seq=self._run.seq)
        for one in self.steps.values():
            if one.collected and one.collected.last_chunk:
                self._begin_values(one)
        if stored is None or (record := self.steps.get(stored.name)) is None or record.finished:
            return
        step = OpenStep(record, self._scope.runtime.clock)
        for row in failed[len(failed) - (stored.failed - record.failed) :]:
            self.fail(step, row)
        step.cursor, step.done, step.ahead = stored.cursor, stored.done, dict.fromkeys(stored.ahead)
        step.counts, step.passed_over, step.stuck_row = stored.counts, stored.passed_over, stored.stuck_row
        step.first = stored.first
        if stored.collected:
            step.record = replace(step.record, collected=(saved := record.collected or Collected()))
            rows, count = stored.collected
            for line in values[len(values) - (count - saved.values) :]:
                self.collect(step, line)
            step.collected_rows = rows
        # A resume has set the checkpoint's count back to 0, and then the journal has no row that the checkpoint lacks.
        if stored.done + stored.failed > record.done + record.failed:
            step.unfinished_streak = stored.unfinished_streak
        self.steps[stored.name] = step.snapshot()
        self._count_names |= set(stored.counts)
        for warning in stored.warnings:
            self._scope.warn(warning)

    def snapshot(self) -> Progress:
        if self.open:
            self.steps[self.open.record.name] = self.open.snapshot()
        planner = planner_of(self._scope)
        return Progress(
            steps=tuple(self.steps.values()),
            failures=self.failures,
            failure_batches=self.failure_batches,
            counts_outside_rows=self.counts_outside_rows,
            warnings=tuple(self._scope.warnings),
            unanswered=self._scope.unanswered,
            journal=self._scope.journal.state,
            commits=self._scope.journal.commits,
            in_hand=self._scope.journal.marks_in_flight(),
            more_in_hand=self._scope.journal.further_members,
            doubts=self.doubts,
            differences=tuple(dict.fromkeys([*self._run.differences, *self._scope.journal.handler.differences]))[
                :MAX_WARNINGS
            ],
            missed_steps=self.missed_steps,
            spent=planner.spent if planner else self._scope.journal.writer.spent,
            tally=planner.tally if planner else None,
        )

    def name_step(self, given: str | None, default: str) -> str:
        if given is None:
            name = base = cut(default, NAME_BYTES - 10)
            repeat = 1
            while name in self._met:
                name = f"{base}#{(repeat := repeat + 1)}"
        else:
            name = _checked_name(given, "A step's name")
            if name in self._met:
                raise SetupError(f"Two loops in one turn have name={name!r}. Give each its own name.")
        self._met.add(name)
        return name

    def recorded(self, name: str, source: Source, *, named: bool, captured: str | None) -> Step | None:
        """Returns the run's record of this step, or None for a new one. Raises if the handler no longer fits it."""
        step = self.steps.get(name)
        if step is not None and not named and step.captured not in (None, captured):
            self._check_shift(step, captured)
        if step is None:
            self.refuse_unfinished(f"met the new step {name!r}")
            self._refuse_renamed(name, source, named=named)
        elif not step.finished:
            if step.source != source.identity:
                raise StepChanged(
                    f"Step {name!r} now reads {source.identity}, and its cursor is for {step.source}. If a filter "
                    f"follows the clock, build it from ctx.job.window_start. {_REMEDY}"
                )
            if step.filters != source.filters:
                self._scope.warn(
                    f"Step {name!r} changed its filters in mid-run. The old ones chose the rows before its cursor."
                )
        elif step.position != self._position and (step.filters != source.filters or not (named or source.filters)):
            raise StepChanged(
                f"Step {name!r} finished under an earlier position and has come back for other rows, which would be "
                f"skipped. Give the loop a name for each position, such as name=f'day-{{ctx.job.position}}'."
            )
        elif step.filters != source.filters:
            self._scope.warn(f"Step {name!r} came back with other filters after it had finished, and was skipped.")
        return step

    def _check_shift(self, step: Step, captured: str | None) -> None:
        """Loops with no name are told apart by their order, which shifts if the list that they come from changes."""
        remedy = "Give each loop a name of its own, such as name=f'pay-{vendor}'."
        base = step.name.partition("#")[0]
        if any(other.captured == captured and name.partition("#")[0] == base for name, other in self.steps.items()):
            raise StepChanged(
                f"The handler's loops have shifted: step {step.name!r} came back with the values that another had, so "
                f"rows would be skipped. {remedy} Then cancel this run and start a new one."
            )
        if step.filters is None:
            self._scope.warn(
                f"The source of step {step.name!r} came back with other values. If that made it another loop, rows "
                f"were skipped. {remedy}"
            )

    def _refuse_renamed(self, name: str, source: Source, *, named: bool) -> None:
        """Raises if a finished step has come back under a new name, under which it would charge its rows again."""
        for step in self.steps.values():
            missing = step.name not in self._met and (step.position, step.nexts) == (self._position, self._nexts)
            # Named loops over the job's own sources may come and go, one for each file in a folder, say.
            alike = step.filters == source.filters and (source.filters or not named or step.name.startswith("each_in."))
            # So may named loops over parts of one table. A default name changes with the function's.
            refiltered = step.table == source.label and not (named and step.named)
            if missing and (alike or refiltered) and step.done + step.failed:
                raise StepChanged(
                    f"The handler met the new step {name!r} where the finished step {step.name!r} was expected, and "
                    f"would handle its rows again. If it was renamed, give it name={step.name!r}. Otherwise: {_REMEDY}"
                )

    def refuse_unfinished(self, found: str) -> None:
        for step in self.steps.values():
            if not step.finished:
                raise StepChanged(
                    f"The handler {found}, and step {step.name!r} was expected: it is unfinished, after "
                    f"{step.done + step.failed} rows. The handler must reach the loop even when no rows are left. "
                    f"If a deploy removed it: {_REMEDY}"
                )

    def new_step(self, loop: Loop) -> Step:
        name, source = loop.name, loop.source
        if len(self.steps) >= MAX_STEPS or size(list(self.steps.values())) > STEPS_BYTES:
            raise StopRun(
                f"The run cannot record step {name!r}: it holds up to {MAX_STEPS} steps, or {STEPS_BYTES:,} bytes of "
                "them. Use one each_in over the whole range, or split the work over several runs.",
                code="JOB_TOO_MANY_STEPS",
            )
        return Step(
            name=name,
            finished=False,
            done=0,
            failed=0,
            pages=0,
            order=source.order,
            filters=source.filters,
            position=self._position,
            nexts=self._nexts if loop.nexts is None else loop.nexts,
            lanes=loop.options.lanes,
            collected=Collected() if loop.options.collect else None,
            table=source.label if source.filters else None,
            named=loop.named,
            batched=loop.options.batch_size is not None,
            captured=loop.captured,
            recorded=loop.retried.recorded if loop.retried else True,
            carried=loop.retried.whole if loop.retried else None,
            source=source.identity,
            cursor=source.begin(),
        )

    def begin(self, record: Step) -> OpenStep:
        self.open = OpenStep(record, self._scope.runtime.clock)
        return self.open

    def finish(self, step: OpenStep) -> None:
        self._just_finished = step.snapshot()
        record = replace(step.snapshot(), finished=True, cursor=step.cursor if step.record.ex else None, **_DROPPED)
        # A lane's measure is still part of its parent's.
        record = replace(record, measure=record.measure if self._scope.info.lanes > 1 else None)
        self.steps[record.name], self.open, self.progressed = record, None, True

    def fail(self, step: OpenStep, row: StoredFailure) -> None:
        failure = row.failure
        step.failed += 1
        self.unsaved.append(row)
        self._scope.journal.add_failure(row)
        if self._all_listed:
            listed = first_failures([*self.failures, failure])
            self._all_listed, self.failures = len(listed) > len(self.failures), listed
        if not self._all_listed and step.failed <= MAX_FAILURES_LISTED:
            own = self.first_of(step.record)
            kept = first_failures([*own, failure])[len(own) :] if len(own) == step.failed - 1 else ()
            step.record = replace(step.record, failures=step.record.failures + kept)

    def collect(self, step: OpenStep, line: str | None) -> bool:
        """Adds a done row's value, if it gave one. Returns whether enough are waiting for a checkpoint to be due."""
        step.collected_rows += 1
        if line is None:
            return False
        self._scope.journal.add_value(line)
        return (self.unsaved_values.get(step.record.name) or self._begin_values(step.record)).add(line)

    def _begin_values(self, step: Step) -> UnsavedValues:
        values = UnsavedValues(self._scope.runtime, self._run, step, is_stored=self._scope.journal.is_stored)
        self.unsaved_values[step.name] = values
        return values

    def save_values(self, *, may_carry: bool) -> None:
        """Stores the collected values. Only the checkpoint that follows makes them count."""
        for name, unsaved in list(self.unsaved_values.items()):
            step = self.open if self.open and self.open.record.name == name else None
            record = step.record if step else self.steps[name]
            saved = unsaved.save(may_carry=may_carry and step is not None)
            saved = replace(saved, rows=(record.collected or Collected()).rows)
            with self._scope.journal.lock:
                del self.unsaved_values[name]
                self.steps[name] = record = replace(record, collected=saved)
                if step:
                    step.record = record
                if self._just_finished and self._just_finished.name == name:
                    self._just_finished = replace(self._just_finished, collected=saved)

    def note_missed(self, steps: list[str]) -> None:
        self.missed_steps = tuple(dict.fromkeys([*self.missed_steps, *steps]))

    def first_of(self, step: Step) -> list[Failure]:
        return [failure for failure in self.failures if failure.step == step.name] + list(step.failures)

    def admit_count(self, name: str) -> str:
        """Returns the name to count under: this one, or `OTHER_COUNTS` if the run has no room for it."""
        if isinstance(name, str) and name in self._count_names:
            return name
        if isinstance(name, str) and cut(name) != name:
            raise InvalidValue(f"The count's name {name!r:.120} is not valid Unicode. Clean the text first.")
        _checked_name(name, "A count's name", InvalidValue)
        # Admit no name after one has been summed with the others, or its own total could lack its earlier counts.
        if len(self._count_names) >= MAX_COUNTS or OTHER_COUNTS in self._count_names:
            self._scope.warn(f"A run keeps {MAX_COUNTS} counts by name, so the rest are summed as {OTHER_COUNTS!r}.")
            name = OTHER_COUNTS
        self._count_names.add(name)
        return name

    def count_outside_rows(self, counts: Mapping[str, Any]) -> None:
        self.counts_outside_rows = added(self.counts_outside_rows, counts)


def _checked_name(name: object, subject: str, error: type[Exception] = SetupError) -> str:
    if not isinstance(name, str) or not name or cut(name, NAME_BYTES) != name:
        raise error(f"{subject} is {name!r:.120}. Give text of 1 to {NAME_BYTES} bytes.")
    return name
