"""Writes that are made together: one act in the journal, and the call to DynamoDB that makes it."""

from __future__ import annotations

from msgspec import Struct, field
from msgspec.structs import replace

from eachturn import errors
from eachturn._effects.dry import DryExecutor
from eachturn._effects.kind import new_entry
from eachturn._engine.scope import RowScope
from eachturn._model.app import REMOVE, Add
from eachturn._model.encoding.codec import cut
from eachturn._model.encoding.values import fingerprint
from eachturn._model.entries import MARK, Entry, State, new_id
from eachturn._model.journal import WRITE, Act, Ended, Result
from eachturn._model.limits import MESSAGE_BYTES
from eachturn._tables import sending
from eachturn._tables.before_images import Known, identity
from eachturn._tables.calls import may_have_written
from eachturn._tables.paging import is_row_in_hand
from eachturn._tables.reading import read_row
from eachturn._tables.unmarked import UnmarkedTransaction
from eachturn._tables.writes import Write
from eachturn.errors import ConditionFailed, InvalidTransaction, InvalidValue, Signal

_MAX_ACTIONS = 100


class Batch(Struct):
    writes: list[Write] = field(default_factory=list)
    # Each with_idempotency mark, with the expired one that it replaces.
    marks: list[tuple[Entry, Entry | None]] = field(default_factory=list)
    outer: Batch | None = None

    def pending(self) -> dict[str, Entry]:
        """The marks that this transaction, or one around it, has yet to commit."""
        return (self.outer.pending() if self.outer else {}) | {mark.key: mark for mark, _ in self.marks}

    def absorb(self, other: Batch) -> None:
        taken = {write.identity for write in self.writes}
        for write in other.writes:
            if write.identity in taken:
                raise InvalidTransaction(
                    f"The transaction writes {write.key!r:.150} in {write.target.subject} twice, and DynamoDB takes "
                    "one write for each row. Put all the changes into one call."
                )
        if {mark.key for mark, _ in self.marks} & {mark.key for mark, _ in other.marks}:
            raise InvalidTransaction("with_idempotency was called inside itself with the same key. Give each its own.")
        if len(self.writes) + len(self.marks) + len(other.writes) + len(other.marks) > _MAX_ACTIONS:
            raise InvalidTransaction(
                f"The transaction has more than DynamoDB's {_MAX_ACTIONS} writes, counting one for with_idempotency. "
                "Split it, or loop over the rows with each."
            )
        self.writes += other.writes
        self.marks += other.marks

    @property
    def _is_single(self) -> bool:
        """An Add is a transaction even alone, so that it can carry a token and a mark and is never added twice."""
        return len(self.writes) == 1 and not self.marks and not self.writes[0].adds

    def commit(self, scope: RowScope) -> bool:
        journal = scope.journal
        if not journal.recording or (scope.step and scope.step.repeatable):
            journal.raise_if_blocked()
            return self._send(scope, None, repeated=False)
        known = Known.of(scope)
        if len(self.writes) == _MAX_ACTIONS:
            made = UnmarkedTransaction(scope, self.writes, self._act(scope, known)).make()
        else:
            refusal = None if journal.is_replaying else self._refusal_in_advance(known)
            made = self._make_once(scope, scope.begin(self._act(scope, known)), refusal)
        for write in self.writes:
            known.wrote(write)
        return made

    def _refusal_in_advance(self, known: Known) -> ConditionFailed | None:
        """Reads the row first if a crash would leave no way to tell that the write had been refused."""
        if self._is_single and (write := self.writes[0]).hides_its_outcome and not known.allows(write):
            # Read past the job's reach, since a key is taken whoever holds it. The job never sees this row.
            return None if write.allowed_on(read_row(replace(write.target, pins={}), write.key)) else write.unmet()
        return None

    def _make_once(self, scope: RowScope, before: Act | None, refusal: ConditionFailed | None) -> bool:
        """`before` is what the journal knows of this act from an earlier call."""
        if before and before.error:
            raise getattr(errors, before.error[0])(before.error[1])
        if before and before.result:
            return False
        repeated = before is not None
        try:
            if refusal and not repeated:
                raise refusal
            with scope.shielded():
                scope.check()
                scope.turn.journal.commit(scope.journal)
            made = self._send(scope, scope.journal.acts[-1], repeated=repeated)
        except (ConditionFailed, InvalidTransaction, InvalidValue) as error:
            scope.journal.end(Ended(Result.REFUSED, error=(type(error).__name__, cut(str(error), MESSAGE_BYTES))))
            raise
        except Signal:
            if scope.halted and not (repeated or may_have_written()):
                scope.journal.end(Ended(Result.REFUSED))
            raise
        scope.journal.end(Ended(Result.MADE))
        return made

    def _send(self, scope: RowScope, act: Act | None, *, repeated: bool) -> bool:
        if self._is_single:
            write = self.writes[0]
            # The row in hand may have been read long before a replay goes live.
            if act and (repeated or (scope.journal.is_replay and is_row_in_hand(scope, write.target, write.key))):
                sending.send_sparing_others(write, act.changes[0], repeated=repeated)
            else:
                sending.send_one(write)
            return True
        marks = self.marks
        if act and not marks:
            marks = [(replace(new_entry(scope, MARK, act.key, state=State.SENT), row=None), None)]
        return sending.send_together(scope, self.writes, marks)

    def _act(self, scope: RowScope, known: Known) -> Act:
        writes, marks = self.writes, tuple(mark.key for mark, _ in self.marks)
        rows = [[write.action, identity(write.target, write.key)] for write in writes]
        plain = self._is_single and writes[0].action != "create"
        # What a retry could repeat unnoticed, if it had regrouped the writes.
        parts = [[row, name] for write, row in zip(writes, rows, strict=True) for name in write.added_columns]
        parts += [[write.target.physical, write.outline] for write in writes if write.action == "create"]
        return Act(
            WRITE,
            new_id(),
            # With a mark, the job's key says what the act is.
            to=fingerprint(marks or rows),
            content=fingerprint(marks or [write.content for write in writes]),
            outline="" if plain else fingerprint([write.outline for write in writes]),
            resembles=tuple(map(fingerprint, parts)) if scope.step else (),
            marks=marks,
            plain=plain,
            refuses_itself=any(_refuses_itself(scope, write) for write in writes),
            changes=tuple(map(known.change, writes)),
        )

    def was_made(self, scope: RowScope) -> bool:
        before = scope.begin(self._act(scope, Known.of(scope)))
        return before is not None and before.result is Result.MADE

    def dry_run(self, dry: DryExecutor) -> None:
        after = {}
        for write in self.writes:
            # Read past the job's reach, since a key is taken whoever holds it. The job never sees this row.
            whole = replace(write.target, pins={})
            row = dry.rows[write.identity] if write.identity in dry.rows else read_row(whole, write.key)
            if not write.allowed_on(row):
                raise write.unmet()
            after[write.identity] = write.applied_to(row)
        dry.rows |= after
        for write in self.writes:
            values = {
                column: {"remove": True} if value is REMOVE else {"add": value.n} if isinstance(value, Add) else value
                for column, value in write.values.items()
            }
            dry.note("writes", {"action": write.action, "table": write.target.name, "key": write.key, "values": values})
        dry.entries |= {mark.key: mark for mark, _ in self.marks}


def _refuses_itself(scope: RowScope, write: Write) -> bool:
    if write.action != "create":
        return write.action == "delete" or bool(write.where)
    return "uid" not in write.generated and not any(map(scope.journal.has_generated, write.key.values()))
