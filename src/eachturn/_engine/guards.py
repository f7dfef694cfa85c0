"""Guards: a row that has made a call and not finished is recorded, so that no later run calls for it again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import islice, starmap

from msgspec.structs import replace

from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import digest
from eachturn._model.entries import GUARD, Entry, State
from eachturn._model.limits import DAY
from eachturn._store import legacy
from eachturn._store.log import LogStore
from eachturn._store.models import BATCH_READS
from eachturn.errors import RowUnfinished

_UNTIL_SETTLED = 3_650 * DAY
_MOST_CALLS = 50
# A guard's `content` when its item cannot be told from the others of its step.
_WHOLE_STEP = "step"


def calls_under(log: LogStore, guard: Entry) -> list[Entry]:
    """Returns the calls under a guard that took place, or may have. One whose entry has expired counts."""
    return _taking_place(guard, starmap(log.read, legacy.guarded_calls(guard)))


def with_calls(log: LogStore, guards: Iterable[Entry]) -> Iterator[tuple[Entry, list[Entry]]]:
    """Yields each guard with what `calls_under` returns for it. The calls of many guards are read together."""
    left = iter(guards)
    while some := list(islice(left, BATCH_READS)):
        stored = log.read_each(name for guard in some for name in legacy.guarded_calls(guard))
        yield from ((guard, _taking_place(guard, map(stored.get, legacy.guarded_calls(guard)))) for guard in some)


def _taking_place(guard: Entry, calls: Iterable[Entry | None]) -> list[Entry]:
    return [entry for entry in (call or guard for call in calls) if entry.made or entry.unsettled]


def _is_anothers(guard: Entry, scope: RowScope) -> bool:
    """Whether another firing set the guard, and within this run's reach."""
    return guard.origin != scope.turn.info.origin and not guard.belongs_to_another(scope.turn.info.org)


class _OpenGuards:
    """The guards that the job's other firings have left, listed once in a turn: by row, and by step."""

    def __init__(self) -> None:
        self._listed: dict[tuple[str, str | None], list[Entry]] | None = None

    def under(self, scope: RowScope, *headings: tuple[str, str | None]) -> list[Entry]:
        info = scope.turn.info
        with scope.turn.lock:
            if self._listed is None:
                listed = defaultdict(list)
                for guard in scope.runtime.stores.log.open_guards(info.job, scope.runtime.now()):
                    if _is_anothers(guard, scope):
                        listed["step", guard.step].append(guard)
                        listed["whole step", guard.step] += [guard] if guard.content == _WHOLE_STEP else []
                        # A guard from 0.2.0 has only its row's uid.
                        for mark in guard.item_marks or [guard.content or guard.row]:
                            listed["row", mark].append(guard)
                self._listed = listed
        return [guard for heading in headings for guard in self._listed.get(heading, ())]


class Guard:
    """One row's guard. The journal holds it while the row is in flight, and it is stored if the row does not finish."""

    def __init__(self, scope: RowScope) -> None:
        assert scope.step is not None
        info, step = scope.turn.info, scope.step
        self._scope, self._step = scope, step.name
        row = self._digest(scope.key, scope.home)
        # What it knows each of a batch's members by, by their places. A later run will put them in other batches.
        self._marks: list[str] = []
        if batch := scope.batch:
            self._marks = [self._digest(one.key, batch.home(n))[:32] for n, one in enumerate(batch.members)]
            items = ((batch.members[n].cursor, scope.original[n]) for n in batch.remaining())
            is_named = batch.table is not None or all(step.rows.names_its_item(*item) for item in items)
        else:
            is_named = scope.home is not None or step.rows.names_its_item(scope.cursor, scope.original)
        self._content = row[:32] if is_named else _WHOLE_STEP
        holder = digest([info.origin, step.name, step.nexts])[:32]
        # Its key in the log, and its claim.
        self.held = digest(row, holder), holder
        # Guards that 0.2.0 set in a with_idempotency block which this row has continued or skipped.
        self.inherited: list[tuple[str, str]] = []

    def _digest(self, key: str, home: tuple[str, str] | None) -> str:
        info = self._scope.turn.info
        # The rest of a table source's name is its index, which another run need not use.
        return digest(GUARD, info.job, [home[0].partition(",")[0], home[1]] if home else [info.org, key])

    @staticmethod
    def of(scope: RowScope) -> Guard:
        held = scope.state(_Held)
        held.guard = held.guard or Guard(scope)
        return held.guard

    def refuse_if_unfinished(self) -> None:
        """Raises if another firing has left this row unfinished, or an item that cannot be told from it."""
        scope, step = self._scope, self._step
        rows = [("step", step)] if self._content == _WHOLE_STEP else [("whole step", step), ("row", self._content)]
        for listed in scope.turn.state(_OpenGuards).under(scope, *rows, ("row", scope.logged_uid)):
            if scope.block and legacy.is_guard_of_block(listed, scope.block.key):
                self.inherited.append((listed.key, listed.claim))
            # The list comes from an index, and the guard may have been lifted since.
            elif (found := scope.runtime.stores.log.read(GUARD, listed.key)) and self._holds_up(found):
                raise self._refusal(found)
        if self._marks:
            listed_guards = scope.turn.state(_OpenGuards).under(scope, *(("row", mark) for mark in self._marks))
            self._leave_out_guarded(dict.fromkeys(guard.key for guard in listed_guards))

    def _leave_out_guarded(self, keys: Iterable[str]) -> None:
        """Takes the members that are under one of these guards out of the batch. Raises if there are any."""
        scope, refusals = self._scope, dict[int, RowUnfinished]()
        assert scope.batch is not None
        places = {self._marks[number]: number for number in scope.batch.remaining()}
        for found in filter(None, (scope.runtime.stores.log.read(GUARD, key) for key in keys)):
            shared = places.keys() & set(found.item_marks or [found.content or ""])
            if shared and _is_anothers(found, scope) and self._holds_up(found):
                refusals |= dict.fromkeys((places[mark] for mark in shared), self._unfinished(found))
        if refusals:
            raise scope.leave_out(refusals)

    def refuse_if_another_run_is_at_it(self) -> None:
        """Raises if a run that goes on beside this one has guarded the row since this turn listed the guards.

        Each run stores its own guard before it looks, so of two that come at once, at least one sees the other.
        """
        scope, runtime, log = self._scope, self._scope.runtime, self._scope.runtime.stores.log
        if self._content == _WHOLE_STEP:
            return
        heading, writer = f"{scope.turn.info.job}#{self._content}", scope.turn.journal.writer
        since = datetime.fromtimestamp(scope.control.started, UTC)
        self.update()
        if not scope.batch:
            writer.write_first(log.put_guard_note(heading, self.held[0], runtime.now()))
        with scope.shielded():
            writer.store_first()
        if scope.batch:
            # Every stored guard has a note under its job. Reading those costs less than a query for each member.
            self._leave_out_guarded(log.noted_guards(scope.turn.info.job, since))
            return
        for key in log.noted_guards(heading, since):
            found = None if key == self.held[0] else log.read(GUARD, key)
            if found and _is_anothers(found, scope) and self._holds_up(found):
                raise self._refusal(found)

    def _holds_up(self, guard: Entry) -> bool:
        return guard.unsettled and bool(calls_under(self._scope.runtime.stores.log, guard))

    def _refusal(self, guard: Entry) -> BaseException:
        return self._scope.history.fail(self._unfinished(guard))

    def _unfinished(self, guard: Entry) -> RowUnfinished:
        said = f"Run {guard.run} made {guard.request} for this row, or may have, and did not finish the row."
        if _WHOLE_STEP in (guard.content, self._content):
            said = f"Run {guard.run} left an item unfinished after {guard.request}. With no key=, it could be this one."
        remedy = "Finish that run's row with resume or retry_failed and force, or release it with settle."
        return RowUnfinished(f"{said} No call was made for it. {remedy}")

    def update(self) -> None:
        """Brings the guard that the journal holds into line with the calls that the row has made, or is about to."""
        scope, guard = self._scope, None
        if calls := [act for act in scope.history.acts() if act.may_be_made and self.held in act.guards][-_MOST_CALLS:]:
            guard = scope.new_entry(
                GUARD,
                self.held[0],
                claim=self.held[1],
                request=calls[-1].what,
                run=scope.turn.info.first_run,
                content=self._content,
                effects=tuple(dict.fromkeys(f"{act.kind}#{act.key}" for act in calls)),
                expires=int(scope.runtime.clock()) + _UNTIL_SETTLED,
            )
            if scope.batch:
                members = scope.batch.guarded()
                marks = tuple(self._marks[number] for number in members)
                guard = replace(guard, items=scope.member_uids(members), item_marks=marks)
        scope.turn.journal.hold_guard(scope.key, guard)
        if scope.turn.info.stores_guards_at_once:
            scope.turn.journal.store_guard(scope.key)


class _Held:
    guard: Guard | None = None


def release(scope: RowScope, *, finished: bool) -> None:
    """Stores the guard of a row that has not finished, and lifts the stored guards that the row no longer needs."""
    journal, acts, own = scope.turn.journal, scope.history.acts(), scope.state(_Held).guard
    guards = set()
    if scope.history.resumed or scope.turn.info.stores_guards_at_once:
        guards = {guard for act in acts for guard in act.guards}
    if finished:
        guards.update(own.inherited if own else ())
    else:
        guards -= {guard for act in acts if act.may_be_made for guard in act.guards}
        journal.store_guard(scope.key)
    for key, holder in guards:
        lifted = replace(scope.new_entry(GUARD, key, claim=holder, state=State.SENT), row=None)
        # Outcomes first: a kill after the lift would otherwise fail the row as in doubt, and leave it no guard.
        journal.writer.write_first(scope.runtime.stores.log.put_if_held(lifted), after_outcomes=True)
