"""Keeping a plan's totals and findings in step with its checkpoints.

A plan is a stored run whose every turn is dry. Its rows have no journal: after a kill, it goes back to its last
checkpoint and does those rows again, which is harmless. So an act is added to the totals only when its row is counted.
The code outside the loops runs in every turn, and its acts are added when it first reaches the next step, or returns.
Its history is stored as in any run, so that the clock and the ids that it has read stay the same.

A key or a block that one row has used must hold for the rows of later turns. The plan cannot claim it in the log, so it
stores a note under its own uid, which no run reads. The note names its row, which may use the key again after a kill.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import groupby, islice
from typing import Any

from msgspec.structs import replace

from eachturn._engine.scope import CURRENT, RowScope, TurnScope
from eachturn._model.encoding.codec import cut, digest
from eachturn._model.limits import DAY, MAX_WARNINGS, MESSAGE_BYTES
from eachturn._model.run import Failure, PassedOver, Run
from eachturn._model.tally import LARGEST_ROWS, NOTE_PREFIX, PLAN_DAYS, SAMPLE_EMAILS, LargeRow, SampleEmail, Tally
from eachturn._model.usage import Usage

_OWNER_CHARACTERS = 32
_MOST_WRITTEN = 100


class HeldBack:
    """The acts of one row, or of the handler, that the totals do not hold yet."""

    def __init__(self) -> None:
        self.spent = Usage()
        self.emails: list[SampleEmail] = []
        # The kind of the last call that got a made-up answer, such as "Stripe write".
        self.made_up: str | None = None


class MadeUp:
    """The objects of a service that a dry turn has made up or changed so far, by id."""

    def __init__(self) -> None:
        self.objects: dict[str, dict[str, Any]] = {}


class Planner:
    """One for each turn of a plan."""

    def __init__(self, run: Run, turn: TurnScope) -> None:
        self.spent = run.spent
        self.tally = run.tally or Tally()
        self._steps_begun = len(run.steps)
        self._turn = turn
        self._notes_expire = int(run.created_at.timestamp()) + PLAN_DAYS * DAY

    def row_counted(self, scope: RowScope, verdict: Failure | PassedOver | None) -> None:
        held = scope.state(HeldBack)
        if isinstance(verdict, Failure):
            self.note_going_on(scope)
        with self._turn.lock:
            if isinstance(verdict, Failure) and verdict.code == "ROW_OVER_LIMIT":
                self.tally = replace(self.tally, over_row_limit=self.tally.over_row_limit + 1)
            if held.spent.money and scope.step:
                members = scope.member_uids(scope.batch.given) if scope.batch else ()
                uid = cut(members[0] if members else scope.logged_uid or "", MESSAGE_BYTES)
                rows = [
                    LargeRow(uid, scope.step.name, *money, len(members) or None) for money in held.spent.money.items()
                ]
                self.tally = replace(self.tally, largest=tuple(_largest([*self.tally.largest, *rows])))
        self.add(held)

    def step_reached(self, handler: RowScope, *, is_new: bool) -> None:
        """Adds the handler's acts before a new step. Those before an old step were added when that began."""
        held = handler.state(HeldBack)
        if is_new:
            self.add(held)
            self._steps_begun += 1
        held.spent, held.emails = Usage(), []

    def add(self, held: HeldBack) -> None:
        if not (held.spent or held.emails):
            return
        with self._turn.lock:
            self.spent += held.spent
            for email in held.emails:
                if self.wants_sample(email.subject):
                    self.tally = replace(self.tally, emails=(*self.tally.emails, email))
        held.spent, held.emails = Usage(), []

    def wants_sample(self, subject: str) -> bool:
        kept = self.tally.emails
        return len(kept) < SAMPLE_EMAILS and all(one.subject != subject for one in kept)

    def cannot_foresee(self, reason: str) -> None:
        reason = cut(reason, MESSAGE_BYTES)
        with self._turn.lock:
            if reason not in self.tally.unforeseen and len(self.tally.unforeseen) < MAX_WARNINGS:
                self.tally = replace(self.tally, unforeseen=(*self.tally.unforeseen, reason))

    def note_going_on(self, scope: RowScope) -> None:
        """Call it when a function acts or fails. If it had a made-up answer by then, that may be the reason."""
        if noun := scope.state(HeldBack).made_up:
            self.cannot_foresee(
                f"{_subject(scope)} went on after a made-up answer to its {noun}. With the real answer, it may do "
                "something else."
            )

    def note_write(self, place: str) -> None:
        with self._turn.lock:
            if place not in self.tally.written and len(self.tally.written) < _MOST_WRITTEN:
                self.tally = replace(self.tally, written=self.tally.written | {place: self._steps_begun})

    def note_read(self, scope: RowScope, place: str, *, is_source: bool) -> None:
        """A loop meets each row once, so its own writes do not change what its source gives."""
        if (first := self.tally.written.get(place)) is None:
            return
        if is_source and first < self._steps_begun:
            self.cannot_foresee(
                f"A step takes its rows from {place}, which the job writes to before that step. A plan writes "
                "nothing, so a run may find other rows."
            )
        elif not (is_source or scope.history.is_replaying):
            self.cannot_foresee(
                f"{_subject(scope)} reads {place} after the job has written to it. A plan writes nothing, so a run "
                "may read other values."
            )

    def keep_key(self, scope: RowScope, key: str, value: str = "") -> None:
        """Notes that this row has used a key. The note is stored before the checkpoint that counts the row."""
        turn = self._turn
        text = self._owner(scope) + value
        turn.journal.outbox.add([turn.runtime.stores.journals.put_text(self._note(key), text, self._notes_expire)])

    def used_earlier(self, scope: RowScope, key: str) -> str | None:
        """Returns the value that was kept with the key, if another row of an earlier turn has used it."""
        text = self._turn.runtime.stores.journals.text(self._note(key))
        if text is None or (text.startswith(self._owner(scope)) and not scope.history.is_replaying):
            return None
        return text[_OWNER_CHARACTERS:]

    def is_any_stored(self, entries: list[tuple[str, str]]) -> bool:
        """Whether a run has logged, or this plan has noted, any of these entries, each a kind and a key."""
        return self._turn.runtime.stores.log.has_any(entries, (self._note(key) for _, key in entries))

    def _note(self, key: str) -> str:
        return f"{NOTE_PREFIX}:{self._turn.info.run_uid}:{digest(key)}"

    def _owner(self, scope: RowScope) -> str:
        info = self._turn.info
        if scope.step:
            return digest(scope.step.name, scope.key, scope.cursor)[:_OWNER_CHARACTERS]
        return digest(info.nexts, None if scope.history.recording else info.seq)[:_OWNER_CHARACTERS]


class _Planned:
    planner: Planner | None = None


def begin_plan(run: Run, turn: TurnScope) -> None:
    turn.state(_Planned).planner = planner = Planner(run, turn)
    turn.warn_of_gap = planner.cannot_foresee


def planner_of(turn: TurnScope) -> Planner | None:
    """None unless the turn is a plan's."""
    return turn.state(_Planned).planner


def note_read(kind: str, name: str, *, is_source: bool = False) -> None:
    """Tells a plan that the job reads a "table" or a "database". In any other run it does nothing."""
    if (scope := CURRENT.get(None)) and (planner := planner_of(scope.turn)):
        planner.note_read(scope, place_of(kind, name), is_source=is_source)


def place_of(kind: str, name: str) -> str:
    return f"the {kind} {name!r}"


def _subject(scope: RowScope) -> str:
    return f"Step {scope.step.name!r}" if scope.step else "The code outside the loops"


def _largest(rows: list[LargeRow]) -> Iterator[LargeRow]:
    ordered = sorted(rows, key=lambda one: (one.currency, -one.amount, one.row))
    for _, of_currency in groupby(ordered, key=lambda one: one.currency):
        yield from islice(of_currency, LARGEST_ROWS)
