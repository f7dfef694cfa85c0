"""A turn's journal: the rows in hand, and all that has been finished since the last checkpoint."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from eachturn._engine import loading
from eachturn._engine.history import RowJournal
from eachturn._engine.tape import Tape
from eachturn._engine.writer import DryWriter, Writer
from eachturn._model.encoding.codec import attributes, from_json, mark_of, to_json
from eachturn._model.entries import FailedRow, log_expiry, new_id
from eachturn._model.journal import WRITE, Act, Journal, Start, StoredRow, StoredStep, StoredTape
from eachturn._model.run import JournalState, Run, Trigger
from eachturn._store.models import Put
from eachturn._store.runtime import Runtime

# The journal is billed by its whole size at each write, and must fit one item however many threads there are.
_TAPE_CHARACTERS = 8_000
_ALL_TAPES = 80_000
# A turn's fences lie above all those of the turns before it.
_FENCES_IN_A_TURN = 10**9
_LONG_BREAK = 600


class TurnJournal:
    """A try has one with `recording` off, which stores claims and outcomes and nothing else."""

    def __init__(self, runtime: Runtime, run: Run, *, recording: bool, dry: bool = False) -> None:
        self.recording = recording
        # Held while the journal is copied for a write, and while a finished row moves from it into the totals.
        self.lock = threading.RLock()
        self.writer = (DryWriter if dry else Writer)(runtime, self.lock, self._put, self._delete_old_parts)
        self.step: Callable[[], StoredStep | None] = lambda: None
        self.outside = RowJournal(None, recording=recording)
        # The rows that an earlier turn left in hand, and that this one has not taken up yet.
        self.unfinished: dict[str, StoredRow] = {}
        # The content of each effect that the code outside the loops made at the last position.
        self.at_last_position: set[str] = set()
        self._runtime = runtime
        self._run = run
        self._expires = log_expiry(run.expires_at)
        self._fence = run.seq * _FENCES_IN_A_TURN
        self._in_hand: dict[str, RowJournal] = {}
        self._failed = Tape()
        self._stored_outside: StoredRow | None = None
        self._loaded = not run.journal
        self._in_use = False
        # Every part that the stored journal may name, and those that the write under way does.
        self._parts: set[str] = set()
        self._parts_in_last_write: set[str] = set()

    def take_over(self) -> tuple[StoredStep | None, list[FailedRow]]:
        """Shuts earlier turns out, and reads what they left. Returns the progress that the last checkpoint lacks."""
        run, journals = self._run, self._runtime.stores.journals
        if self._loaded:
            return None, []
        stored = journals.take_over(run.run_uid, self._fence, self._expires)
        step = stored.step if stored.step and stored.step.rows >= run.rows_finished else None
        failed = [FailedRow.of(from_json(text)) for text in journals.lines(stored.failed).splitlines()] if step else []
        if stored.outside:
            self._adopt_outside(stored.outside, inherited=False)
        # If the checkpoint is the newer, a row that it does not name as in hand has finished since.
        self.unfinished = {mark: row for mark, row in stored.rows.items() if step or mark in run.in_hand}
        self._parts, self._stored_outside = set(stored.parts), stored.outside
        self._loaded, self._in_use = True, stored != Journal()
        return step, failed

    def inherit(self, parent: Run) -> None:
        """Takes on what the parent's handler did outside its loops, since a lane or a retry runs that code too."""
        if parent.journal and not self._run.journal:
            stored = self._runtime.stores.journals.read(parent.run_uid).outside
            if stored and stored.nexts == self._run.nexts:
                self._adopt_outside(stored, inherited=True)
                self._in_use = True

    def _adopt_outside(self, stored: StoredRow, *, inherited: bool) -> None:
        run, events = self._run, loading.load(self._runtime, stored)[1]
        if stored.nexts != run.nexts:
            acts = [event for event in events if isinstance(event, Act) and event.kind != WRITE]
            self.at_last_position = {act.content for act in acts if stored.nexts == run.nexts - 1}
            return
        if inherited or (stored.completed_turn is not None and stored.completed_turn <= run.turns):
            self.outside = RowJournal(
                None, loading.after_completed_turn(events, is_retry=run.trigger is Trigger.RETRY_FAILED)
            )
        else:
            # After a long break, a setting that the handler reads may well have been mended.
            replays = not (stored.afresh or self.is_stale(stored))
            self.outside = RowJournal(None, loading.by_identity(events if replays else loading.without_reads(events)))
            self.outside.is_replay = replays

    def is_stale(self, stored: StoredRow) -> bool:
        """Whether a pause, a stop or a long hold has come since it was last worked on."""
        return stored.resumes != self._run.resumes or self._runtime.clock() - stored.at > _LONG_BREAK

    def commit(self, row: RowJournal, puts: Sequence[Put] = ()) -> Sequence[int]:
        """Stores the journal, with `row` in it, together with `puts`. Returns the places of those that were refused."""
        if row.recording:
            row.acted = self._in_use = True
            self.keep(row)
        return self.writer.commit(puts, with_journal=row.recording)

    def store(self) -> None:
        self._in_use = True
        self.writer.commit([], with_journal=True)

    def keep(self, row: RowJournal) -> None:
        with self.lock:
            if row.start:
                self._in_hand[mark := mark_of(row.start.key)] = row
                self.unfinished.pop(mark, None)
            else:
                self._stored_outside = None

    def drop(self, key: str) -> None:
        with self.lock:
            if self._in_hand or self.unfinished:
                self._in_hand.pop(mark := mark_of(key), None)
                self.unfinished.pop(mark, None)

    def set_aside(self, row: RowJournal) -> StoredRow | None:
        """Returns what must be kept of a row that will be read afresh: its acts, and nothing that it read."""
        if not row.recording or not (events := row.for_next_call()):
            return None
        start = [Start(row.start.key, row.start.cursor, home=row.start.home)] if row.start else []
        with self.lock:
            return replace(self._stored(Tape([*start, *events])), afresh=True)

    def read_afresh_next_time(self, row: RowJournal, key: str) -> None:
        with self.lock:
            self.drop(key)
            if stored := self.set_aside(row):
                self.unfinished[mark_of(key)], self._in_use = stored, True

    def add_failure(self, row: FailedRow) -> None:
        self._failed.add(to_json(attributes(row)) + "\n")

    def checkpoint_saved(self) -> None:
        with self.lock:
            self._failed = Tape()

    def marks_in_hand(self) -> tuple[str, ...]:
        with self.lock:
            return (*self._in_hand, *self.unfinished) if self._loaded else self._run.in_hand

    @property
    def state(self) -> JournalState | None:
        """What the run must say of its journal. With None, the next turn need not read it."""
        if not self._loaded:
            return self._run.journal
        return JournalState.OPEN if self.marks_in_hand() or self._stored_outside or self._has_outside_acts() else None

    def end_outside(self, *, completed_turn: int | None, afresh: bool) -> None:
        """Says how the handler ended, which decides what its code outside the loops is bound by in the next turn."""
        if self.outside.acts or afresh:
            with self.lock:
                stored = self.set_aside(self.outside) if afresh else self._stored(self.outside.tape)
                self._stored_outside = stored and replace(stored, completed_turn=completed_turn)
        elif not self.outside.every_act():
            self._stored_outside = None

    def forget_outside(self) -> None:
        self.outside, self._stored_outside = RowJournal(None), None

    def close(self, *, superseded: bool) -> None:
        """Stores the last outcomes, and the journal without the rows that are no longer in hand."""
        self.writer.close()
        if self._in_use and not superseded:
            self.writer.commit([], with_journal=True)
        self.writer.flush()

    def blank(self) -> None:
        self.take_over()
        self.unfinished = {}
        self.forget_outside()
        self.close(superseded=False)

    def _stored(self, tape: Tape) -> StoredRow:
        run = self._run
        return StoredRow(self._tape(tape), at=int(self._runtime.clock()), resumes=run.resumes, nexts=run.nexts)

    def _tape(self, tape: Tape) -> StoredTape:
        return tape.stored(min(_TAPE_CHARACTERS, _ALL_TAPES // (len(self._in_hand) + 1)), self._save_part)

    def _save_part(self, text: str) -> str:
        self.writer.queue(self._runtime.stores.journals.put_part(part := new_id(), text, self._expires))
        return part

    def _journal(self) -> Journal:
        with self.lock:
            rows = self.unfinished | {
                mark: replace(self._stored(row.tape), uid=row.uid) for mark, row in self._in_hand.items()
            }
            outside = self._stored_outside or (self._stored(self.outside.tape) if self._has_outside_acts() else None)
            return Journal(self.step(), self._tape(self._failed), rows, outside)

    def _has_outside_acts(self) -> bool:
        return bool(self.outside.acts or self.outside.earlier.unmet)

    def _put(self) -> Put:
        journal = self._journal()
        self._parts_in_last_write = set(journal.parts)
        self._parts |= self._parts_in_last_write
        # Raised at each write, so that one which was slow on its way cannot replace a later one.
        self._fence += 1
        return self._runtime.stores.journals.put_unless_fenced(self._run.run_uid, journal, self._fence, self._expires)

    def _delete_old_parts(self) -> None:
        for part in self._parts - self._parts_in_last_write:
            self.writer.queue(self._runtime.stores.journals.part_removal(part))
        self._parts = self._parts_in_last_write
