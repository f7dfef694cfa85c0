"""A turn's journal: the rows in flight, the handler's history, and the progress since the last checkpoint.

The journal and the checkpoint each say how many rows the run had finished. The journal is believed unless it is behind.
If it is behind, only those of its rows count that the checkpoint names as in flight (`in_hand`).

A turn reads the journal only if the run's `journal` field says so. A turn that ends with no row in flight and no
history of the handler clears that field, so rows that never act cost no call.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from eachturn._engine.handler_history import HandlerHistory, Route
from eachturn._engine.history import History
from eachturn._engine.tape import Tape, load, parse
from eachturn._engine.writer import CommitRequest, DryWriter, PlanWriter, Writer
from eachturn._model.commits import Commit
from eachturn._model.encoding.codec import attributes, digest, from_json, mark_of, to_json
from eachturn._model.entries import WRITTEN, Entry, State, StoredFailure, log_expiry, new_id
from eachturn._model.journal import Act, Event, Journal, StoredRow, StoredStep, StoredTape
from eachturn._model.limits import FORMAT
from eachturn._model.run import Commits, JournalState, Run
from eachturn._store.runtime import Runtime

# A longer history moves to parts, so that each whole commit does not write it again.
_TAPE_CHARACTERS = 8_000
_CLOSED_CHARACTERS = 2_000
_ALL_TAPES = 80_000


class TurnJournal:
    """A try has one with `is_stored` off, which stores claims and outcomes and nothing else.

    A plan's holds only the handler's history.
    """

    def __init__(
        self,
        runtime: Runtime,
        run: Run,
        *,
        is_stored: bool,
        dry: bool = False,
        warn: Callable[[str], None] = lambda said: None,
    ) -> None:
        self.is_stored = is_stored
        # Held while the journal is copied for a write, and while a finished row moves from it into the totals.
        self.lock = threading.RLock()
        writer = PlanWriter if run.is_plan else DryWriter if dry else Writer
        self.writer = writer(runtime, run, self.lock, self._describe if is_stored else None)
        self.outbox = self.writer.outbox
        self.step: Callable[[], StoredStep | None] = lambda: None
        self.handler = HandlerHistory(warn=warn)
        # The rows that an earlier turn left in flight, and that this one has not taken up yet.
        self.unfinished: dict[str, StoredRow] = {}
        self._runtime, self._run, self._warn = runtime, run, warn
        self._expires = log_expiry(run.expires_at)
        self._in_flight: dict[str, History] = {}
        self._failed, self._values = Tape(), Tape()
        # The handler's stored history, until `open_handler` has read it, and those of its earlier positions.
        self._stored_handler: StoredRow | None = None
        self._positions: dict[int, StoredRow] = {}
        self._loaded = not run.journal
        self._is_closed = False
        # The guards that the rows in flight need if the turn ends now.
        self._guards: dict[str, Entry] = {}
        # What has changed since the last commit, and the handler's tape that the last whole commit holds.
        self._dropped: list[str] = []
        self._changed_guards: dict[str, Entry | None] = {}
        self._handlers_tape: Tape | None = None

    def new_history(self, events: Sequence[Event] = (), *, recording: bool = True) -> History:
        return History(events, warn=self._warn, changed=self._run.changed, recording=recording)

    def take_over(self, *, seq: int) -> tuple[StoredStep | None, list[StoredFailure], list[str]]:
        """Shuts earlier turns out, and stores what they owed. Returns the progress, failed rows and values."""
        run, stores = self._run, self._runtime.stores
        if self._loaded:
            return None, [], []
        folded = self.writer.take_over(seq=seq)
        stored = folded.journal
        step = stored.step if stored.step and stored.step.rows >= run.rows_finished else None
        lines = "".join(stores.journals.texts(stored.failed)).splitlines() if step else []
        values = "".join(stores.journals.texts(stored.values)).splitlines(keepends=True) if step else []
        # If the checkpoint is the newer, a row that it does not name as in flight has finished since.
        self.unfinished = {mark: row for mark, row in stored.rows.items() if step or mark in run.in_hand}
        self.outbox.store_each(logged for logged, _ in folded.logged.values())
        for mark, guard in folded.guards.items():
            if guard and mark in self.unfinished:
                self._store_guard(guard)
        self.writer.flush()
        self._stored_handler, self._positions, self._loaded = stored.outside, stored.positions, True
        return step, [StoredFailure.of(from_json(text)) for text in lines], values

    def entry(self, kind: str, key: str) -> Entry | None:
        """An effect's entry as the log has it, or is about to."""
        return self.outbox.made(kind, key) or self._runtime.stores.log.read(kind, key)

    def open_handler(self, route: Route, parent: Run | None) -> None:
        """Reads the handler's history for this position. A lane or a retry takes it from the run that it belongs to."""
        run, stored, repeats = self._run, self._stored_handler, set()
        if stored and stored.nexts != run.nexts:
            events, _ = self._handlers_events(stored, route)
            repeats = {
                (act.to, act.detail or act.content) for act in events if isinstance(act, Act) and not act.changes
            }
            if route.is_retry or any(step.failed and step.nexts == stored.nexts for step in run.steps):
                self._positions[stored.nexts] = self.in_parts(stored)
            stored = None
        is_own, stored = stored is not None, stored or self._inherited(parent)
        events, tape = self._handlers_events(stored, route) if stored else ([], None)
        history = HandlerHistory(
            events,
            route,
            closed_tape=tape if is_own else None,
            last_write=self._last_write,
            warn=self._warn,
            changed=run.changed,
        )
        history.at_last_position = repeats
        with self.lock:
            self.handler, self._stored_handler = history, None

    def _inherited(self, run: Run | None) -> StoredRow | None:
        """The history that the nearest of a run's parents holds for this position."""
        while run and not self._run.replays_only:
            stored = self._runtime.stores.journals.read(run).journal if run.journal else Journal()
            if stored.outside and stored.outside.nexts == self._run.nexts:
                return stored.outside
            if found := stored.positions.get(self._run.nexts):
                return found
            run = self._runtime.stores.runs.read(run.job, run.parent) if run.parent else None
        return None

    def _handlers_events(self, stored: StoredRow, route: Route) -> tuple[list[Event], Tape | None]:
        """Also returns the tape of the closed stretches, if it can be continued as it is."""
        texts = self._runtime.stores.journals.texts(stored.closed)
        closed, others = parse("".join(texts))[1], load(self._runtime, stored)[1]
        if stored.format == 1:
            return [route.placed(event) for event in others], None
        is_unchanged = all(map(route.is_closed, closed)) and not any(map(route.is_closed, others))
        return closed + others, Tape.continuing(stored.closed, texts) if is_unchanged else None

    def in_parts(self, stored: StoredRow) -> StoredRow:
        """Moves all of a history's text to parts, so that it adds little to each write of the journal."""
        closed, tape = (
            StoredTape("", (*one.parts, *map(self._save_part, filter(None, [one.text]))))
            for one in (stored.closed, stored.tape)
        )
        return replace(stored, closed=closed, tape=tape)

    def _written_key(self, table: str) -> str:
        return digest(WRITTEN, self._run.origin, self._run.nexts, table)

    def _last_write(self, table: str) -> int:
        found = self._runtime.stores.log.read(WRITTEN, self._written_key(table))
        return found.generation if found else 0

    def note_write(self, table: str, new_entry: Callable[..., Entry]) -> None:
        """Stores, before a write, that the handler's earlier reads of that table are no longer live.

        A later turn, or another lane, would otherwise take the run's own work for a changed setting.
        """
        with self.lock:
            if self.is_stored and (number := self.handler.write_to_note(table)):
                entry = new_entry(WRITTEN, self._written_key(table), state=State.SENT, generation=number)
                self.writer.write_first(self._runtime.stores.log.put(replace(entry, row=None)))

    def keep(self, history: History) -> None:
        """Has the next commit hold this history."""
        if not (self.is_stored and history.recording) or (self._run.is_plan and history.start):
            return
        history.acted = True
        if history.start and self._in_flight.get(mark := mark_of(history.start.key)) is not history:
            with self.lock:
                self._in_flight[mark] = history
                if self.unfinished.pop(mark, None):
                    self._dropped.append(mark)

    def commit(self, history: History, request: CommitRequest | None = None) -> Sequence[int]:
        """Stores a commit with `history` in it. Returns the places of the request's writes that were refused."""
        self.keep(history)
        return self.writer.commit(request)

    def store(self) -> None:
        if self.is_stored:
            self.writer.commit()

    def withdraw(self, claim: Entry) -> None:
        """Takes back a committed claim whose call will not be made, from the next commit on."""
        self.outbox.withdraw(claim)
        self.writer.needs_whole = True

    def hold_guard(self, key: str, guard: Entry | None) -> None:
        """Notes the guard that a row needs unless it finishes. A row that does finish never stores it."""
        with self.lock:
            self._changed_guards[mark := mark_of(key)] = guard
            if guard is None:
                self._guards.pop(mark, None)
            else:
                self._guards[mark] = guard

    def store_guard(self, key: str) -> None:
        """Stores a row's guard before the next commit."""
        if guard := self._guards.get(mark_of(key)):
            self._store_guard(guard)

    def _store_guard(self, guard: Entry) -> None:
        for put in self._runtime.stores.log.guard_puts(guard, self._runtime.now()):
            self.writer.write_first(put)

    def swap(self, history: History, key: str) -> None:
        """Puts another history in the place of a row's, within one commit."""
        with self.lock:
            self.drop(key)
            self.keep(history)
            self.writer.needs_whole = True

    def drop(self, key: str) -> None:
        with self.lock:
            mark = mark_of(key)
            self._guards.pop(mark, None)
            self._changed_guards.pop(mark, None)
            if self._in_flight.pop(mark, None) or self.unfinished.pop(mark, None):
                self._dropped.append(mark)

    def set_aside(self, history: History, events: list[Event], *, with_value: bool = False) -> StoredRow | None:
        """Returns a row's history as it is kept for a retry: these events, and the row's key.

        The row itself is kept only if the retry must finish it even where it cannot be read again.
        """
        if not (self.is_stored and history.start and events) or self._run.is_plan:
            return None
        start = replace(history.start, digest=None)
        if not (history.must_be_finished or with_value):
            start = replace(start, value=None)
        with self.lock:
            return self._stored(Tape([start, *events]), history)

    def keep_for_retry(self, history: History, key: str, events: list[Event]) -> None:
        """Leaves a row in flight, to be re-read and retried by a later turn."""
        with self.lock:
            self.store_guard(key)
            self.drop(key)
            # A batch's members are not looked for in their source, so only a table's can be read again.
            start = history.start
            if stored := self.set_aside(history, events, with_value=bool(start and start.members and not start.table)):
                self.unfinished[mark_of(key)], self.writer.needs_whole = stored, True

    def add_failure(self, row: StoredFailure) -> None:
        if not self._run.is_plan:
            self._failed.add(to_json(attributes(row)) + "\n")

    def add_value(self, line: str) -> None:
        if self.is_stored and not self._run.is_plan:
            self._values.add(line)

    def checkpoint_saved(self, run: Run) -> None:
        with self.lock:
            self._failed, self._values, self.writer.needs_whole = Tape(), Tape(), True
        self.writer.delete_waste(run)

    def marks_in_flight(self) -> tuple[str, ...]:
        with self.lock:
            return (*self._in_flight, *self.unfinished) if self._loaded else self._run.in_hand

    @property
    def further_members(self) -> int:
        """How many members the batches in flight have, besides the one that each is counted as."""
        with self.lock:
            rows: list[History | StoredRow] = [*self._in_flight.values(), *self.unfinished.values()]
            return sum(row.size - 1 for row in rows) if self._loaded else self._run.more_in_hand

    @property
    def state(self) -> JournalState | None:
        """What the run must say of its journal. With None, the next turn need not read it."""
        if not self._loaded:
            return self._run.journal
        is_needed = self.marks_in_flight() or self._stored_handler or self._positions or self._has_handler
        return JournalState.OPEN if is_needed and self.writer.is_in_use else None

    @property
    def commits(self) -> Commits:
        if not self._loaded:
            return self._run.commits
        return self.writer.position(is_needed=not self._is_closed or self.state is not None)

    @property
    def _has_handler(self) -> bool:
        """A lane adds nothing to the history of its parent's handler, and so keeps no copy."""
        return self._run.lane is None and not self.handler.is_empty

    def close(self, *, superseded: bool) -> None:
        """Stores all that the log is owed, the guards of the rows in flight, and what the next turn will need."""
        self.writer.close()
        if not superseded:
            for guard in list(self._guards.values()):
                self._store_guard(guard)
        self.outbox.close(superseded=superseded)
        if not superseded:
            self.writer.flush()
            self._guards = {}
            if self._loaded and self.is_stored and (self.state or self.unfinished or self.writer.is_unsure):
                self.writer.needs_whole = True
                self.store()
            self._is_closed = True

    def _stored(self, tape: Tape, row: History | None = None) -> StoredRow:
        return StoredRow(self._tape(tape), FORMAT, uid=row.uid if row else None, size=row.size if row else 1)

    def _tape(self, tape: Tape, room: int = _TAPE_CHARACTERS) -> StoredTape:
        return tape.stored(min(room, _ALL_TAPES // (len(self._in_flight) + 1)), self._save_part)

    def _save_part(self, text: str) -> str:
        self.writer.write_first(self._runtime.stores.journals.put_text(part := new_id(), text, self._expires))
        return part

    def _journal(self) -> Journal:
        with self.lock:
            rows = self.unfinished | {mark: self._stored(one.tape, one) for mark, one in self._in_flight.items()}
            handler = self._stored_handler
            if self._has_handler:
                closed = self._tape(self.handler.closed_tape, _CLOSED_CHARACTERS)
                handler = replace(self._stored(self.handler.tape), closed=closed, nexts=self._run.nexts)
            return Journal(
                self.step(), self._tape(self._failed), rows, handler, self._positions, self._tape(self._values)
            )

    def _describe(self, whole: bool) -> Commit:
        """Describes the next commit. The writer holds the lock."""
        dropped, self._dropped = tuple(self._dropped), []
        guards, self._changed_guards = self._changed_guards, {}
        tape = self.handler.tape if self._has_handler else None
        if whole or tape is not self._handlers_tape:
            self._handlers_tape = tape
            return Commit(self._journal(), guards={**self._guards})
        rows = {
            mark: StoredRow(StoredTape(text), FORMAT, uid=history.uid, size=history.size)
            for mark, history in self._in_flight.items()
            if (text := history.tape.take_new())
        }
        return Commit(
            None,
            self.step(),
            dropped,
            self._failed.take_new(),
            rows,
            tape.take_new() if tape else "",
            guards,
            values=self._values.take_new(),
        )
