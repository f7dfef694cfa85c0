"""The history of the code outside the loops, which runs in every turn and acts once.

The run's steps cut that code into stretches. A stretch is closed once the step after it has begun, and a later turn
gets its answers from the history. The last stretch is open: it is continued as a row is in a retry.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from eachturn._engine.history import AskLog, Course, History, for_retry, named
from eachturn._engine.matching import Unmet
from eachturn._engine.tape import Tape, line, name_of
from eachturn._model.journal import WRITE, Act, Event, Note, Read, Result
from eachturn._model.limits import JOURNAL_HANDLER_BYTES
from eachturn._model.run import Changed, Run, Step, Trigger
from eachturn.errors import InvalidValue, RowDiverged, SetupError, StopRun

REPEATED_AFTER_NEXT = (
    "The same call ({}) was made again after ctx.job.next, since each position has its own effects. To make it once, "
    "test ctx.job.position, or use key= or with_idempotency."
)


class Route(Struct, frozen=True):
    """The steps that the handler is known to come to, and where among them its work goes on."""

    steps: tuple[str, ...] = ()
    # The first stretch of this position, and the first that is open.
    first: int = 0
    open: int = 0
    # The step before the open stretch is unfinished.
    is_ahead: bool = False
    is_retry: bool = False
    # An earlier release began the run, and did not record all of its acts.
    has_gaps: bool = False
    # The run, or the one that it retries, is only for some named rows. Nothing is made outside its loops.
    is_for_some_rows: bool = False

    @classmethod
    def of(cls, run: Run, own: Sequence[Step], parent: Run | None) -> Route:
        is_retry = run.trigger is Trigger.RETRY_FAILED and parent is not None
        steps = parent.steps if is_retry and parent else own
        first = sum(step.nexts < run.nexts for step in steps)
        last = max((n for n, step in enumerate(steps) if step.failed or not is_retry), default=-1)
        is_ahead = last >= 0 and not any(step.name == steps[last].name and step.finished for step in own)
        has_gaps = any(not step.recorded for step in steps if step.nexts == run.nexts or is_retry)
        if run.replays_only:
            # This position's history was not kept, so all of the handler is treated as the way back.
            return cls(open=1, is_ahead=True, is_retry=True, has_gaps=True)
        return cls(tuple(step.name for step in steps), first, max(first, last + 1), is_ahead, is_retry, has_gaps)

    def is_closed(self, event: Event) -> bool:
        """In a retry, the reads before the later steps stand too: those steps' work must not feed back into them."""
        return event.stretch < (self.open if isinstance(event, Act) else len(self.steps))

    def placed(self, event: Event) -> Event:
        """Gives a stretch to an event of format 1, which says only how many loops that turn had passed before it."""
        last = len(self.steps) - (self.is_ahead and not self.is_retry)
        return replace(event, stretch=min(self.first + event.stretch, last))


class HandlerHistory(History):
    subject = "The handler"
    command = "resume"
    room = JOURNAL_HANDLER_BYTES
    keeps_answers = True

    def __init__(
        self,
        events: Sequence[Event] = (),
        route: Route = Route(),  # noqa: B008
        *,
        closed_tape: Tape | None = None,
        last_write: Callable[[str], int] = lambda table: 0,
        warn: Callable[[str], None],
        changed: Changed | None = None,
    ) -> None:
        """`last_write` gives the number that the history had reached when the run last wrote to a table."""
        closed = [one for one in events if route.is_closed(one)]
        super().__init__(for_retry([one for one in events if not route.is_closed(one)]), warn=warn, changed=changed)
        self.route = route
        self.closed_tape = closed_tape or Tape(closed, fills_parts=True)
        self.has_closed = bool(closed)
        # In a retry: a sentence for each act that would now differ, and was not made.
        self.differences: list[str] = []
        # The identities of the effects that the handler made at its last position.
        self.at_last_position: set[tuple[str, str | None]] = set()
        self._closed = Unmet(one for one in closed if isinstance(one, Act) and one.result is not Result.NOT_MADE)
        self._closed_reads = {one.name: one for one in closed if isinstance(one, Read)}
        self._last_write = last_write
        self._written: dict[str, int] = {}
        self._live_lists: set[str] = set()
        # The number of the newest recorded read of each table.
        self._last_read = {one.table: one.number for one in closed if isinstance(one, Read)}
        for one in reversed(closed):
            self._number = max(self._number, one.number, *(change.number for change in getattr(one, "changes", ())))
            if isinstance(one, Note):
                self._notes[one.name].appendleft(one)
            elif isinstance(one, Act):
                self.keys.add(one.key)
            else:
                self.room -= len(one.value or "")
        # The stretch that the handler is known to have reached. It may be further, if it has skipped a loop.
        self._reached, self._passed = route.first, 0
        self._is_ahead = route.is_ahead
        self._has_drifted = route.has_gaps
        # Acts that were given the answer of one that said something else, or that stood on another line.
        self._misfits: list[Act] = []
        # In a retry, or a run for some rows: the last call that was left out, and was given an empty answer.
        self._unanswered: Act | None = None
        self._place()

    def _place(self) -> None:
        self._stretch = self._reached if self.is_on_way_back else max(self._reached, self.route.open)

    @property
    def is_on_way_back(self) -> bool:
        """Whether the handler is passing code that an earlier turn has finished, where nothing new is made."""
        return self._reached < self.route.open and (self._is_ahead or self._has_drifted)

    @property
    def is_empty(self) -> bool:
        return not (
            self.has_closed
            or any(isinstance(one, Act) or getattr(one, "lasts", "") == "always" for one in self._events.values())
        )

    def continues_after(self, step: str) -> bool:
        """Whether an earlier turn acted after this step and was cut off there."""
        return self.route.steps[-1:] == (step,) and not self.route.is_retry and bool(self._unmet)

    def reach_step(self, name: str) -> bool:
        """Closes the stretches before a step. Returns whether that added anything, which must then be stored.

        It is stored before the step begins, or a later turn would find no answer for an act that had been made.
        """
        route = self.route
        if route.is_for_some_rows and self._unanswered:
            raise self._needs_the_call(self._unanswered)
        if name in route.steps:
            number = route.steps.index(name)
        elif route.is_retry:
            return False
        else:
            self.check_finished()
            number = max(self._reached, len(route.steps))
        if self.failure:
            raise self.failure
        self._reached = max(self._reached, number + 1)
        if self._reached >= route.open:
            self._misfits = []
        self._passed += 1
        if route.has_gaps and name in route.steps:
            # Format 1 counted the loops that a turn had passed, which is fewer than the steps if it skipped one.
            number = min(number, route.first + self._passed - 1)
        for unmet in (self._closed, self._unmet):
            for act in unmet:
                if act.stretch <= number:
                    unmet.remove(act)
        for notes in self._notes.values():
            while notes and notes[0].stretch <= number:
                notes.popleft()
        self._unsure.clear()
        self._place()
        return self._close(number)

    def _close(self, stretch: int) -> bool:
        closing = [event for event in self._events.values() if event.stretch <= stretch]
        # A read from a service is live in every later turn, and may hold a secret.
        kept = [event for event in closing if not isinstance(event, Read) or (event.table and event.digest)]
        for event in closing:
            del self._events[name_of(event)]
        for event in kept:
            self.closed_tape.add(line(event))
        if closing:
            self.tape, self.has_closed = Tape(self._events.values()), self.has_closed or bool(kept)
        return bool(kept)

    def check_finished(self) -> None:
        for act in self._misfits:
            self._warn(
                f"The handler skipped a loop that had run, so {named(act)} may have been taken for an act before that "
                "loop. It was not made. Check whether it is still needed, and give it key= in future."
            )
        if not self.route.is_retry:
            super().check_finished()

    def name(self, *parts: Any) -> str:
        """Passes over the names of reads from earlier stretches, which the handler has skipped in this turn."""
        while True:
            name = super().name(*parts)
            read = self._closed_reads.get(name) or self._closed_reads.get(f"{name}.0")
            if read is None or read.stretch >= self._reached:
                return name

    def _record(self, event: Event) -> None:
        if isinstance(event, Read):
            self._last_read[event.table] = event.number
        super()._record(event)

    def write_to_note(self, table: str) -> int | None:
        """The run is about to write to a table. Returns the number to store for `last_write`, if one is needed."""
        # The stored number covers only the reads below it.
        if self._last_read.get(table, 0) < self._written.get(table, 1):
            return None
        self._written[table] = self._number + 1
        return self._written[table]

    def _recorded(self, name: str) -> Read | None:
        return self._closed_reads.get(name) or super()._recorded(name)

    def _is_final(self, read: Read) -> bool:
        return not read.table or read.number < self._written.get(read.table, 0)

    def _stands(self, read: Read) -> bool:
        """Asks the log only once the live answer differs, since a lane may begin to write at any moment."""
        whole_list = read.name.rpartition(".")[0] if read.name.count(".") > 1 else read.name
        if whole_list not in self._live_lists and not self._is_final(read):
            self._written[read.table] = max(self._written.get(read.table, 0), self._last_write(read.table))
        if whole_list in self._live_lists or not self._is_final(read):
            self._live_lists.add(whole_list)
            return False
        return True

    def _fail_on_read(self, read: Read) -> BaseException:
        return SetupError(
            f"The handler read more than {JOURNAL_HANDLER_BYTES:,} bytes outside its loops, and the run has since "
            "written to that table, so the first answer is lost. Give the read columns=, or live=True, and resume."
        )

    @property
    def is_replaying(self) -> bool:
        return self.is_on_way_back

    def skip_block(self, block: str) -> list[Act]:
        for act in self._closed:
            if block in act.blocks:
                self._closed.remove(act)
        return super().skip_block(block)

    def will_commit(self, block: str) -> bool:
        return any(block in act.marks and act.may_be_made for act in self._closed) or super().will_commit(block)

    def may_count(self, name: str) -> bool:
        if self.recall(f"count {name}")[0] or self.is_on_way_back or self.route.is_retry:
            return False
        self.note(f"count {name}", None)
        return True

    def _as_met(self, earlier: Act) -> Act:
        return replace(earlier, earlier=False)

    def _decide(self, act: Act, ask_log: AskLog) -> Course:
        is_way_back, route = self.is_on_way_back, self.route
        is_open = not (is_way_back and self._is_ahead) and self._unmet.same_as(act)
        known = self._closed.same_as(act)
        if known is None and not is_open and (is_way_back or not act.keyed):
            known = next(self._closed.at_destination(act), None)
        if known:
            self._closed.remove(known)
            self._arrive(known)
            self._has_drifted |= known.content not in (None, act.content)
            if (known.content, known.line) != (act.content, act.line) and known.line:
                self._misfits.append(act)
            self._place()
            return Course.RECORDED
        if route.is_for_some_rows and not is_open:
            return self._leave_out_for_some_rows(act)
        if is_way_back and not is_open:
            return self._without_answer(act, ask_log)
        if route.is_retry:
            return self._decide_in_retry(act, ask_log)
        if (act.to, act.detail or act.content) in self.at_last_position and not (act.blocks or act.keyed or is_open):
            self._warn(REPEATED_AFTER_NEXT.format(act.kind))
        return super()._decide(act, ask_log)

    def _leave_out_for_some_rows(self, act: Act) -> Course:
        """A call that is left out has no real answer, so no loop may follow it."""
        self._warn(f"This run is only for some rows, so {named(act)} was left out: it is outside the job's loops.")
        if act.is_call:
            self._unanswered = act
        return Course.LEFT_OUT

    def _needs_the_call(self, call: Act) -> StopRun:
        return StopRun(
            f"This job cannot run for only some rows. It may need the answer of {named(call)}, which is outside its "
            "loops and so was not made. Cancel this run, and run the job for all rows or move the call into a loop.",
            code="JOB_NEEDS_ALL_ROWS",
        )

    def _without_answer(self, act: Act, ask_log: AskLog) -> Course:
        """Deals with an act on the way back that no closed stretch holds."""
        if logged := ask_log():
            return self._add(act, None, logged)
        if act.is_call:
            raise SetupError(
                f"The handler came to {named(act)} on its way back to its loop, and did not make that call when it "
                "first passed there, so there is no answer to give. Move the call into a loop or, if it is meant for "
                "each turn, into ctx.job.every_turn."
            )
        if not (self.route.has_gaps and act.kind == WRITE):
            self._warn(
                f"The handler came to {named(act)} on its way back to its loop, and had not made it when it first "
                "passed there. It was left out. If it is meant for each turn, move it into ctx.job.every_turn."
            )
        return Course.LEFT_OUT

    def _decide_in_retry(self, act: Act, ask_log: AskLog) -> Course:
        """After the last retried loop, an act with no history is made, and one that would now differ is not."""
        earlier = self._unmet.same_as(act, stretch=self._stretch)
        if earlier and (course := self._course_of(earlier)):
            self._check_pairing(act, earlier)
            return self._meet(earlier, course)
        if earlier is None and (stood_in := self._stood_in.same_as(act)):
            self._stood_in.remove(stood_in)
            self._arrive(self._as_met(stood_in))
            return Course.RECORDED
        others = (one for one in self._unmet.at_destination(act) if one.may_be_made and not one.optional)
        other = None if earlier or act.keyed or act.blocks else next(others, None)
        is_unsure = any(name in self._unsure for name in act.series) or any(self._unmet.in_series(act.series))
        may_be_unrecorded = self.route.has_gaps and act.kind == WRITE and not (act.plain or act.marks)
        if earlier or not (other or is_unsure or may_be_unrecorded) or self._changed == "new":
            return self._add(act, earlier)
        self.report_difference(act)
        if other is None:
            if act.is_call:
                raise self.fail(self._divergence(act, next(iter(self._unsure.values()), act)))
            return Course.LEFT_OUT
        if other.stretch == self._stretch:
            self._stood_in.add(other)
            self._meet(other, Course.RECORDED)
        else:
            self._arrive(other)
        if self._changed == "same" or act.kind == WRITE:
            return Course.RECORDED
        # It may be a further act, such as for a new item of a list, so it must not get the other's answer.
        if act.is_call:
            self._unanswered = act
        return Course.LEFT_OUT

    def explained(self, error: BaseException) -> BaseException:
        """Returns the error that ends the turn, or its cause if the handler has looked into an empty answer."""
        if self._unanswered is None or not isinstance(error, AttributeError | LookupError | InvalidValue):
            return error
        if self.route.is_for_some_rows:
            return self._needs_the_call(self._unanswered)
        cause = RowDiverged(
            f"After the retry, {named(self._unanswered)} would differ, so it was not made and has no answer. The "
            f'handler then raised {type(error).__name__}. Send resume with "changed": "new" to make the call, or '
            '"same" to give it the answer of the earlier call there.'
        )
        cause.__cause__ = error
        return cause

    def report_difference(self, act: Act) -> None:
        if not self.route.is_retry:
            super().report_difference(act)
        elif (said := f"After the retry, {named(act)} would differ, and was not made again.") not in self.differences:
            self.differences.append(said)
            self._warn(f"{said} To make it anew, put what differs in its key= or its with_idempotency key.")

    def start_afresh(self) -> None:
        """Lets the next turn see the open stretch's own writes."""
        self.tape = Tape(self.for_fresh_start())
