"""A function's history: what it read and made, and so what each of its acts is when it runs again.

A replay follows a break, and gets the recorded reads. A retry follows a failure, and reads anew with its own writes
hidden. Both know an act by its exact identity, and stop where they cannot tell.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from enum import Enum, auto
from typing import Any, Literal, TypeVar, cast

from msgspec.structs import replace

from eachturn._engine.matching import Unmet
from eachturn._engine.own_writes import Hidden, OwnWrites
from eachturn._engine.tape import Tape, line, name_of
from eachturn._model.app import Row
from eachturn._model.encoding.values import fingerprint, pack, unpack
from eachturn._model.entries import new_id
from eachturn._model.journal import STRIPE, WRITE, Act, Change, Ended, Event, Note, Read, Result, Start
from eachturn._model.limits import JOURNAL_ROW_BYTES
from eachturn._model.run import Changed
from eachturn._store.runtime import ActPlace
from eachturn.errors import RowDiverged, StripeMismatch

T = TypeVar("T")
# Asks the log about an act that the history lacks. It returns None if the log has no outcome for it either.
AskLog = Callable[[], Result | None]
_NEW_COURSE = "new course"


class Course(Enum):
    """What is to be done about an act."""

    NEW = auto()
    # It may have been made. The log or the table must say.
    UNKNOWN = auto()
    # Its recorded outcome is the answer.
    RECORDED = auto()
    # A retry has met a write that was made. Its plain updates may be made again, with their new values.
    REMAKE = auto()
    LEFT_OUT = auto()


class History:
    """The history of one row. `HandlerHistory` adds the rules for the code outside the loops."""

    subject = "The row"
    command = "retry_failed"
    room = JOURNAL_ROW_BYTES
    # Whether each act keeps its answer, so that giving it again costs no read of the log.
    keeps_answers = False

    def __init__(
        self,
        events: Sequence[Event] = (),
        *,
        warn: Callable[[str], None],
        changed: Changed | None = None,
        recording: bool = True,
    ) -> None:
        """`changed` is the operator's word on an act that differs. Without `recording`, it keeps no reads."""
        self.recording = recording
        if not recording:
            # Such a history is of no row, so an error in it fails the turn.
            self.subject, self.command = "The function given to every_turn", "resume"
        self.start: Start | None = None
        self.uid: str | None = None
        # The row came from a query on one of the app's databases, which cannot hide the row's own writes.
        self.is_from_query = False
        self.tape = Tape(events)
        # The open with_idempotency blocks and `once` functions, outermost first.
        self.blocks: tuple[str, ...] = ()
        # The acts that this call of the function has come to. The last is the one under way.
        self.met: list[Act] = []
        # Once set, the function makes nothing more, even if it catches the error.
        self.failure: BaseException | None = None
        # Whether an earlier call left any act, and whether this call has stored the journal for one.
        self.resumed = any(isinstance(event, Act) for event in events)
        self.acted = False
        self.is_replay = any(_is_replayed(event) for event in events)
        # The log keys of all its acts, and the ids that this call has been given.
        self.keys: set[str] = set()
        self.given_ids: set[str] = set()
        self._warn, self._changed = warn, changed
        self._unmet = Unmet()
        # The acts that have answered for one with another identity. The function may yet come to them as they were.
        self._stood_in = Unmet()
        # The names of the notes that hold the ids and times of each open block.
        self._generated_in: dict[tuple[str, ...], set[str]] = defaultdict(set)
        self.own_writes = OwnWrites(self._unmet.__contains__)
        self._events: dict[str | int, Event] = {}
        self._notes: dict[str, deque[Note]] = defaultdict(deque)
        self._names: Counter[str] = Counter()
        self._number = self._stretch = 0
        self._context = ""
        # The key of each act that this call has come to, by all that it says.
        self._keys_by_detail: dict[tuple[object, ...], str] = {}
        # The acts that were paired by order and may be the wrong ones: by their series, and by their detail.
        self._unsure: dict[str, Act] = {}
        # The errors of calls in doubt, by destination, and the one that allows no other act.
        self._doubts: dict[tuple[object, ...], Exception] = {}
        self._blocking: Exception | None = None
        # The refused act that the one under way asks again.
        self._asked_again: Act | None = None
        # The events that the function had come to when it first saw a row with a write of its own hidden.
        self._used: list[int] = []
        self._used_before_hiding: int | None = None
        self._take_in(events)
        # A replay has made a changed act on the operator's word, and so need not come to the acts that it replaces.
        self._has_new_course = _NEW_COURSE in self._notes

    def _take_in(self, events: Sequence[Event]) -> None:
        for event in sorted(events, key=lambda event: event.number):
            self._number = max(self._number, event.number, *(one.number for one in getattr(event, "changes", ())))
            if isinstance(event, Note):
                self._notes[event.name].append(event)
            elif isinstance(event, Act):
                self.keys.add(event.key)
                self.own_writes.note(event)
                self._unmet.add(event)
        self._events |= {name_of(event): event for event in events}

    def open(self, start: Start) -> None:
        self.start, self._context = start, start.digest or new_id()
        self.room -= 0 if start.members else len(start.value or "")
        self.tape.add(line(start))

    @property
    def size(self) -> int:
        """How many rows it is the history of. That is more than one for a batch."""
        return len(self.start.members) if self.start and self.start.members else 1

    @property
    def has_called(self) -> bool:
        """Whether a call was made, or may have been, besides the act under way."""
        under_way = self.met[-1].number
        return any(act.is_call and act.may_be_made for act in self.acts() if act.number != under_way)

    @property
    def is_replaying(self) -> bool:
        """Whether the next act must be one that the history already holds."""
        return self._unmet.binding() is not None

    @property
    def next_place(self) -> ActPlace:
        return ActPlace(len(self.met), self.is_replaying)

    @property
    def is_asking_again(self) -> bool:
        return self._asked_again is not None

    def _next_number(self) -> int:
        self._number += 1
        return self._number

    def _record(self, event: Event) -> None:
        self._events.pop(name_of(event), None)
        self._events[name_of(event)] = event
        if self.recording:
            self.tape.add(line(event))

    def name(self, *parts: Any) -> str:
        """Names a read by what it asks for, and by how often this call has asked for that."""
        name = fingerprint([self.blocks, *parts])
        self._names[name] += 1
        return f"{name}.{self._names[name]}"

    def read(
        self,
        name: str,
        fetch: Callable[[], T],
        *,
        table: str = "",
        path: str = "",
        compared: Callable[[T], tuple[Any, str]] = lambda value: (value, ""),
        live: bool = False,
    ) -> T:
        """Returns the recorded answer to a read, or else fetches the answer and records it.

        `compared` gives the part of an answer that must not change and, for a row of a list, the row's identity.
        """
        if not self.recording:
            return fetch()
        known = None if live else self._recorded(name)
        if known and known.value is not None and self._is_final(known):
            return cast(T, self._given_again(known))
        value = fetch()
        essence, row = compared(value)
        digest = fingerprint(essence)
        if known and known.digest != digest and self._stands(known):
            if known.value is None:
                raise self._fail_on_read(known)
            return cast(T, self._given_again(known))
        if known is None and not live:
            text = pack(value) if self.room > 0 else ""
            self.room -= len(text)
            kept = text if self.room > 0 else None
            self._record(Read(name, self._next_number(), self._stretch, kept, digest, table, row, path))
        self._context = fingerprint([self._context, digest])
        return value

    def _recorded(self, name: str) -> Read | None:
        known = self._events.get(name)
        return known if isinstance(known, Read) and known.digest else None

    def _is_final(self, read: Read) -> bool:
        """Whether a recorded answer is given without a look at the present one."""
        return True

    def _stands(self, read: Read) -> bool:
        """Whether a recorded answer counts, though the present one differs."""
        return True

    def _given_again(self, read: Read) -> Any:
        self._context = fingerprint([self._context, read.digest])
        return unpack(read.value or "")

    def _fail_on_read(self, read: Read) -> BaseException:
        said = "A read was too large to keep, and someone else has changed its answer since the row broke off."
        return self.fail(RowDiverged(f"{said} To finish the row, send retry_failed."))

    def listed_before(self, name: str) -> list[str]:
        """The rows that a list gave to an earlier call of the function, in order."""
        rows: list[str] = []
        while isinstance(read := self._events.get(f"{name}.{len(rows)}"), Read) and read.row:
            rows.append(read.row)
        return rows

    def hide(self, row: str, values: Row | None, shown: Collection[str] | None = None) -> Hidden:
        """Returns a row as it would be without the writes that this call has yet to come to."""
        if not self.own_writes.has_unmet(row):
            return Hidden(values)
        hidden = self.own_writes.hide(row, values, shown)
        if hidden.row != values and self._used_before_hiding is None:
            self._used_before_hiding = len(self._used)
        return hidden

    def recall(self, name: str, hint: str = "") -> tuple[bool, Any]:
        """Returns whether an earlier call left a note of this name that has not been used yet, and its value."""
        if not self._notes:
            return False, None
        # Format 1 named a note by its first word alone.
        notes = self._notes.get(self._note_name(name)) or self._notes.get(name.partition(" ")[0])
        if not notes:
            return False, None
        notes.remove(note := next((one for one in notes if one.hint == hint), notes[0]))
        self._used.append(note.number)
        return True, unpack(note.value)

    def note(self, name: str, value: Any, *, lasts: Literal["", "act", "always"] = "", hint: str = "") -> None:
        if self.recording or self.blocks:
            self._record(Note(self._note_name(name), pack(value), self._next_number(), self._stretch, lasts, hint))

    def _note_name(self, name: str) -> str:
        return fingerprint([self.blocks[-1:], name])

    def generated(self, name: str, make: Callable[[], T], hint: str = "") -> T:
        """Returns the id or time that the function was given here before, or else a new one."""
        is_known, value = self.recall(name, hint)
        if self.blocks:
            self._generated_in[self.blocks[-1:]].add(self._note_name(name))
        if not is_known:
            self.note(name, value := make(), lasts="act", hint=hint)
        if isinstance(value, str):
            self.given_ids.add(value)
        given: T = value
        return given

    def may_count(self, name: str) -> bool:
        """A row's counts are added only when it is done, so each of its calls counts anew."""
        return True

    def key_of_equal(self, kind: str, detail: str) -> str | None:
        """The key of an act that this call has come to already, and that has no key= and this detail."""
        return self._keys_by_detail.get((kind, detail, self.blocks[-1:]))

    def begin(self, act: Act, ask_log: AskLog = lambda: None) -> Course:
        """Says what is to be done about the function's next act, which is then `met[-1]`. Raises if it cannot tell."""
        if self.failure:
            raise self.failure
        act = replace(act, blocks=self.blocks, context=self._context if act.series else "", stretch=self._stretch)
        if self._blocking:
            last = self.met[-1]
            if (act.kind, act.to, act.content) != (last.kind, last.to, last.content):
                raise self._blocking
            return Course.UNKNOWN
        if not act.keyed and (doubt := self._doubts.get(_destination(act))):
            # This may be the job's own second try, with a new time stamp in it.
            raise doubt
        return self._decide(act, ask_log)

    def _decide(self, act: Act, ask_log: AskLog) -> Course:
        earlier = self._unmet.same_as(act)
        if earlier and (course := self._course_of(earlier)):
            self._check_pairing(act, earlier)
            return self._meet(earlier, course)
        if earlier is None and self._stood_in.same_as(act):
            said = (
                f"{self.subject} came to {named(act)}, which it had made, after a changed act was taken for that one."
            )
            remedy = f'They are two acts, so send {self.command} with "changed": "new".'
            raise self.fail(RowDiverged(f"{said} Nothing more was made. {remedy}"))
        obstacle = self._obstacle(act, earlier)
        if obstacle is None or self._changed == "new":
            if obstacle and obstacle.binds and not self._has_new_course:
                self._has_new_course = True
                self._record(Note(_NEW_COURSE, pack(None), self._next_number(), self._stretch))
            return self._add(act, earlier)
        if act.keyed and ask_log() is Result.DUPLICATE:
            # A job that remembers what it has sent under its keys forgets that in a new process.
            return self._add(act, earlier, Result.DUPLICATE)
        if self._changed == "same" and obstacle.kind == act.kind and obstacle.number in self._unmet:
            self._stood_in.add(obstacle)
            return self._meet(obstacle, self._course_of(obstacle) or Course.RECORDED)
        raise self.fail(self._divergence(act, obstacle))

    def _course_of(self, earlier: Act) -> Course | None:
        """What is done about an act that the function has come to again. None means that it is asked again."""
        match earlier.result:
            case Result.NOT_MADE:
                return None
            case Result.REFUSED:
                if earlier.earlier and (self._changed == "new" or not self._unmet.has_call_after(earlier)):
                    return None
                if earlier.earlier:
                    # The function went on from the refusal, perhaps to another card. A success now would pay twice.
                    self._warn(
                        f"{self.subject} had gone on to another call after {named(earlier)} was refused, so that was "
                        f'not asked again. If both are wanted, send {self.command} with "changed": "new".'
                    )
                return Course.RECORDED
            case Result.IN_DOUBT if earlier.binds and any(one.binds and one is not earlier for one in self._unmet):
                return Course.RECORDED
            case None | Result.IN_DOUBT:
                return Course.UNKNOWN
        is_remade = earlier.kind == WRITE and (earlier.earlier or earlier.result is Result.REMAKING)
        return Course.REMAKE if is_remade else Course.RECORDED

    def _check_pairing(self, act: Act, earlier: Act) -> None:
        """Notes an act whose identity does not prove that it is the earlier one, since what it says has changed."""
        differs = bool(earlier.detail) and earlier.detail != act.detail and not (act.plain or act.marks or act.keyed)
        by_order = bool(act.series) and earlier.earlier and earlier.context != act.context
        if earlier.may_be_made and (differs or by_order):
            self._unsure |= dict.fromkeys([*act.series, earlier.detail] if differs else act.series, earlier)
            if differs or not act.detail:
                self.report_difference(act)

    def report_difference(self, act: Act) -> None:
        self._warn(
            f"{self.subject} came again to {named(act)} with other data, and it was not made again. If it is a new "
            "act, give it a key= or a name of its own."
        )

    def _obstacle(self, act: Act, refused: Act | None) -> Act | None:
        """The earlier act because of which `act` cannot be made: it may be that one, changed."""
        for name in (*act.series, act.detail):
            if (paired := self._unsure.get(name)) and paired.blocks[-1:] == act.blocks[-1:]:
                return paired
        if refused and refused.result is Result.REFUSED:
            return self._unmet.binding()
        return self._unmet.in_the_way_of(act)

    def _divergence(self, act: Act, obstacle: Act) -> Exception:
        if obstacle.number in self._unmet:
            said = f"{self.subject} came to {named(act)}, and not to {named(obstacle)}, which it had made."
            remedy = f'Send {self.command} with "changed": "same" if they are one act, or "new" if they are two.'
        else:
            said = f"{self.subject} came to {named(act)}, and only order tells it from {named(obstacle)}."
            remedy = f'Its data has changed. If it is a further act, send {self.command} with "changed": "new".'
        error = StripeMismatch if act.kind == obstacle.kind == STRIPE else RowDiverged
        return error(f"{said} Nothing more was made. {remedy}")

    def _meet(self, earlier: Act, course: Course) -> Course:
        self._unmet.remove(earlier)
        if earlier.earlier:
            earlier = self._as_met(earlier)
            self._record(earlier)
        self._arrive(earlier)
        return course

    def _as_met(self, earlier: Act) -> Act:
        return replace(
            earlier, earlier=False, result=Result.DUPLICATE if earlier.result is Result.MADE else earlier.result
        )

    def _add(self, act: Act, refused: Act | None, logged: Result | None = None) -> Course:
        """Records an act that is to be made, or that the log has answered. One that is asked again keeps its key."""
        number = refused.number if refused else self._next_number()
        act = replace(act, number=number, result=logged, changes=self._numbered(act.changes))
        if refused:
            self._unmet.remove(refused)
            act = replace(act, key=act.key if act.keyed or refused.keyed or logged else refused.key)
            act = replace(act, guards=tuple(dict.fromkeys(refused.guards + act.guards)))
        self._record(act)
        self._arrive(act)
        self._asked_again = refused
        return Course.RECORDED if logged else Course.NEW

    def _numbered(self, changes: tuple[Change, ...]) -> tuple[Change, ...]:
        return tuple(replace(change, number=self._next_number()) for change in changes)

    def _arrive(self, act: Act) -> None:
        self.met.append(act)
        self._used.append(act.number)
        self._asked_again = None
        self._update(act)

    def _update(self, act: Act) -> None:
        self.met[-1] = act
        if act.number in self._events:
            self._events[act.number] = act
        self.keys.add(act.key)
        if not act.keyed:
            self._keys_by_detail[act.kind, act.detail, act.blocks[-1:]] = act.key
        self.own_writes.note(act)

    def remake(self, change: Change, detail: str) -> None:
        """Records that the write under way, which was made before, is about to change its row again."""
        act = self.met[-1]
        act = replace(act, changes=act.changes + self._numbered((change,)), result=Result.REMAKING, detail=detail)
        self._record(act)
        self._update(act)

    def revise(self, asked: Act) -> Act:
        """Records other values for the update under way, which was cut off before it was made. Returns it."""
        act = self.met[-1]
        act = replace(act, changes=(replace(act.changes[0], after=asked.changes[0].after),), detail=asked.detail)
        self._record(act)
        self._update(act)
        return act

    def correct(self, changes: tuple[Change, ...], triggered: tuple[Change, ...]) -> None:
        """Replaces the last changes of the write under way with what its store says, and adds its triggers' changes."""
        act = replace(self.met[-1], changes=self.met[-1].changes[: -len(changes)] + changes + self._numbered(triggered))
        self._record(act)
        self._update(act)

    def end(
        self,
        result: Result | None,
        *,
        key: str | None = None,
        outcome: str | None = None,
        money: dict[str, int] | None = None,
    ) -> None:
        """Records what came of the act under way."""
        before = self.met[-1]
        end = Ended(before.number, result, None if key == before.key else key, outcome, money)
        self._update(act := end.applied_to(before))
        if self.recording and act != before and act.number in self._events:
            self.tape.add(line(end))
        if result in (Result.MADE, Result.DUPLICATE) and self._unmet:
            self._release_after_refusal(act)

    def _release_after_refusal(self, act: Act) -> None:
        """Once a refused act has succeeded, the function need not come to the emails and writes that followed it."""
        refusals = (one for one in self._unmet.at_destination(act) if one.earlier and not one.may_be_made)
        if refusal := self._asked_again or next(refusals, None):
            for one in self._unmet:
                if one.number > refusal.number and one.earlier and not (one.is_call or one.optional):
                    self._unmet.add(optional := replace(one, optional=True))
                    self._record(optional)

    def doubt(self, error: Exception | None, *, blocks_all: bool) -> None:
        """Opens or, with None, closes a doubt about the call under way, so that the job cannot repeat it by itself."""
        if blocks_all:
            self._blocking = error
        elif error:
            self._doubts[_destination(self.met[-1])] = error

    def fail(self, error: BaseException) -> BaseException:
        self.failure = self.failure or error
        return self.failure

    def check_finished(self) -> None:
        """Fails a replay that has ended before an act that it had made, unless a new act has taken its place."""
        if (missed := self._unmet.binding()) and not self._has_new_course:
            said = f"{self.subject} ran again, and ended before {named(missed)}, which it had made."
            remedy = "Let it decide only by its row and by what ctx.sdk returns. To finish it, send retry_failed."
            self.fail(RowDiverged(f"{said} {remedy}"))
        self.check_pairings()

    def check_pairings(self) -> None:
        """Fails a function, or its open block, that paired acts by their order and has come to fewer than before."""
        missed = next((act for act in self._unmet.in_series(self._unsure) if act.blocks[-1:] == self.blocks[-1:]), None)
        if missed and not self._changed:
            said = f"{self.subject}'s data has changed, and it came to {named(missed)} fewer times than before."
            remedy = f'Check which were made. To finish without another, send {self.command} with "changed": "same".'
            self.fail(RowDiverged(f"{said} Only their order tells them apart. {remedy}"))

    @contextmanager
    def inside(self, block: str) -> Iterator[None]:
        outer = self.blocks, self._context
        self.blocks = (*self.blocks, block)
        try:
            yield
        finally:
            # What a block read is forgotten, because a later call may skip the block.
            self.blocks, self._context = outer

    def block_as_text(self) -> str:
        """The innermost block's effects, and the ids and times that went into them, for a later run to continue."""
        block = self.blocks[-1]
        names = {self._note_name("uuid"), self._note_name("now"), *self._generated_in[block,]}
        return "".join(
            line(replace(event, outcome=None) if isinstance(event, Act) else event)
            for event in self._events.values()
            if (isinstance(event, Act) and event.kind != WRITE and not event.keyed and event.blocks[-1:] == (block,))
            or (isinstance(event, Note) and event.name in names)
        )

    def continue_block(self, events: list[Event]) -> None:
        """Takes in what an earlier run made in the innermost block, which it left open."""
        own = {event.value for event in self._events.values() if isinstance(event, Note)}
        for event in sorted(events, key=lambda event: event.number):
            if isinstance(event, Act) and event.key not in self.keys:
                event = replace(event, blocks=self.blocks, earlier=True)
            elif not (isinstance(event, Note) and event.value not in own):
                continue
            self._record(event := replace(event, number=self._next_number(), stretch=self._stretch))
            self._take_in([event])

    def skip_block(self, block: str) -> list[Act]:
        """Passes the acts of a with_idempotency block that has committed, and returns them."""
        skipped = [act for act in self._unmet if block in act.blocks]
        for act in skipped:
            self._meet(act, Course.RECORDED)
        return skipped

    def will_commit(self, block: str) -> bool:
        return any(block in act.marks and act.may_be_made for act in self._unmet)

    def acts(self) -> list[Act]:
        """All that the function has made or tried, in this call and in earlier ones."""
        return [event for event in self._events.values() if isinstance(event, Act)]

    @property
    def has_written_sql(self) -> bool:
        """Whether a `write_sql` may have committed. It may then be the row itself that took the row out of its loop."""
        return any(act.is_sql and act.may_be_made for act in self.acts())

    @property
    def must_be_finished(self) -> bool:
        """Whether a retry is to run the row as it was first read, if the row can no longer be found."""
        has_begun = any(act.may_be_made and (act.is_call or act.shows_in) for act in self.acts())
        return self.has_written_sql or (self.is_from_query and has_begun)

    def ask_again_after_wait(self) -> None:
        """The job has ended the turn itself after a refusal, to wait. So its replay asks again."""
        for act in reversed(self.met):
            if act.may_be_made:
                break
            if act.number in self._events:
                self._record(replace(act, earlier=True))

    @property
    def keeps_its_place_in_writes(self) -> bool:
        """Whether the function has read a row with a write of its own hidden."""
        return self._used_before_hiding is not None

    def for_retry(self) -> list[Event]:
        return for_retry(list(self._events.values()))

    def for_fresh_start(self) -> list[Event]:
        """The events to keep if the function is to see its own writes. Its emails and calls are still not repeated."""
        before = set(self._used[: self._used_before_hiding])
        return [
            replace(event, optional=True) if isinstance(event, Act) else event
            for event in self.for_retry()
            if event.number in before or (isinstance(event, Act) and event.kind != WRITE) or _always_lasts(event)
        ]


def for_replay(events: list[Event]) -> list[Event] | None:
    """The events that a replay gets, or None if the function had made nothing and must be retried instead."""
    return _up_to_last_act(events) if any(map(_is_replayed, events)) else None


def for_retry(events: list[Event]) -> list[Event]:
    """The events that a retry gets: the acts, the ids and times that went into them, and what hides its own writes.

    A read that would now show a later write of the function's own, as a `read_sql` does, keeps its first answer.
    """
    acts = [event for event in events if isinstance(event, Act) and event.may_be_made]
    paths = {f"{act.to.partition(' ')[2]}/" for act in acts if act.is_call}
    tables = {change.table for act in acts for change in act.changes}
    last_shown = {table: act.number for act in sorted(acts, key=lambda act: act.number) for table in act.shows_in}
    early = {event.number for event in _up_to_last_act(events)}
    kept: list[Event] = []
    for event in events:
        if isinstance(event, Act):
            kept.append(replace(event, earlier=True))
        elif isinstance(event, Note):
            kept += [event] if event.lasts and event.number in early else []
        elif event.value and event.number < last_shown.get(event.table, 0):
            kept.append(event)
        elif event.row and event.table in tables:
            # Only the row's place in its list is kept, to put it back there if one of the writes took it out.
            kept.append(replace(event, value=None, digest=None))
        elif event.path and event.number in early and any(path.startswith(f"{event.path}/") for path in paths):
            # The function's own call has changed this object at its service, so it is given as it was.
            kept += [event] if event.value else []
    return kept


def _up_to_last_act(events: list[Event]) -> list[Event]:
    """Leaves out what the function read after its last act, which is read again."""
    last = max(
        (n for n, one in enumerate(events) if isinstance(one, Act) and (one.may_be_made or _is_replayed(one))),
        default=-1,
    )
    return events[: last + 1] + [one for one in events[last + 1 :] if isinstance(one, Act) or _always_lasts(one)]


def _is_replayed(event: Event) -> bool:
    return isinstance(event, Act) and not event.earlier and event.result is not Result.NOT_MADE


def _always_lasts(event: Event) -> bool:
    return isinstance(event, Note) and event.lasts == "always"


def _destination(act: Act) -> tuple[object, ...]:
    return act.kind, act.to, act.via, act.blocks[-1:]


def named(act: Act) -> str:
    return f"{act.what} at {act.line}" if act.line else act.what
