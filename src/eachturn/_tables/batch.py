"""Writes that are made together: one act in the journal, and the commit in their store that makes it."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import zip_longest
from typing import TYPE_CHECKING, cast

from msgspec import Struct, field
from msgspec.structs import replace

from eachturn import errors
from eachturn._effects.effect import Verdict
from eachturn._effects.protocol import EXECUTOR, perform
from eachturn._effects.transaction import Transaction
from eachturn._engine.history import Course, named
from eachturn._engine.members import left_by
from eachturn._engine.planning import planner_of
from eachturn._engine.recovery import require_in_query
from eachturn._engine.scope import RowScope
from eachturn._model.app import REMOVE, Add, Row
from eachturn._model.encoding.values import fingerprint, pack, unpack
from eachturn._model.entries import MARK, Entry, State, new_id
from eachturn._model.journal import WRITE, Act, Result, added_to, created_in, sql_reads, value_digest
from eachturn._model.run import PassedOver
from eachturn._tables import unmarked
from eachturn._tables.before_images import BeforeImages, corrected
from eachturn._tables.binding import unbind
from eachturn._tables.filters import Term, matches
from eachturn._tables.paging import TableRows, is_own_row, member_at, paged_table
from eachturn._tables.recorded_reads import note_reads_elsewhere
from eachturn._tables.target import LOG_STORE, store_named
from eachturn._tables.writes import Committed, Correction, Write, WritingStore, unless_unmet
from eachturn.errors import (
    ConditionFailed,
    EachturnError,
    InvalidTransaction,
    InvalidValue,
    PassOver,
    RowDiverged,
    Signal,
)

if TYPE_CHECKING:
    from eachturn._effects.dry import DryExecutor

_NOUNS = {"create": "a create in", "update": "an update of", "delete": "a delete from"}
# More terms than this might not fit beside a write's own condition.
_MOST_TERMS = 10


class WriteBatch(Struct):
    writes: list[Write] = field(default_factory=list)
    # The marks of its with_idempotency blocks.
    marks: list[Entry] = field(default_factory=list)
    outer: WriteBatch | None = None
    # Once it is committed: for each write, the columns that its store filled in or changed.
    stored: Sequence[Row] = ()

    @property
    def store(self) -> WritingStore:
        return self.writes[0].store if self.writes else LOG_STORE

    def pending(self) -> dict[str, Entry]:
        """The marks that this transaction, or one around it, has yet to commit."""
        return (self.outer.pending() if self.outer else {}) | {mark.key: mark for mark in self.marks}

    def absorb(self, other: WriteBatch) -> None:
        if self.writes and other.writes and self.store != other.store:
            raise InvalidTransaction(
                f"The transaction writes to {self.writes[0].target.subject} in {self.store.label} and to "
                f"{other.writes[0].target.subject} in {other.store.label}, which cannot commit together. Move one of "
                "those writes out of it."
            )
        if {mark.key for mark in self.marks} & {mark.key for mark in other.marks}:
            raise InvalidTransaction(
                "with_idempotency was called inside itself with the same idempotency key. Give each its own."
            )
        (self if self.writes else other).store.check_together(self.writes, other.writes, len(self.marks + other.marks))
        self.writes += other.writes
        self.marks += other.marks

    @property
    def _is_single(self) -> bool:
        """Whether it is a write by itself that does no harm if it is made twice."""
        return len(self.writes) == 1 and not self.marks and not self.writes[0].adds

    @property
    def _is_unmarked(self) -> bool:
        """Whether no marker will say if it was made, so that this must be inferred from its row."""
        return self._is_single and not self.store.marks_every_write

    def commit(self, scope: RowScope) -> bool:
        """Returns whether this call made the writes. If not, an earlier call did, or another run's mark won."""
        scope.runtime.observer.writes_asked(scope, self, scope.history.next_place)
        EXECUTOR.get().before_act(scope)
        history, images = scope.history, BeforeImages.of(scope)
        act = self._act(scope, images)
        if len(self.writes) == self.store.most_writes and _is_journalled(scope):
            self._note_tables(scope)
            made = _UnmarkedTransaction(scope, act, partial(self._send_unless_taken, scope, None), self).make()
        else:
            reads_first = self._is_unmarked and _is_journalled(scope) and not history.is_replaying
            refusal = unmarked.refusal_in_advance(self.writes[0], images) if reads_first else None
            if (course := scope.begin(act)) is Course.LEFT_OUT:
                return True
            try:
                made = self._follow(scope, course, act, refusal)
            except ConditionFailed as error:
                if error.code != "ITEM_LEFT_FILTER" or len(self.writes) > 1 or self.marks:
                    raise
                # Only this member fails. The function goes on to the others, for which the call was made too.
                number = member_at(scope, self.writes[0].target, self.writes[0].key)
                assert scope.batch is not None
                assert number is not None
                scope.batch.leave(number, left_by(error))
                return False
        for number, write in enumerate(self.writes):
            if history.met[-1].detail == act.detail and history.recording:
                images.wrote(write, self.stored[number] if self.stored else {})
            else:
                images.drop(write.row)
        for change in history.met[-1].changes:
            if change.by_trigger:
                images.drop(change.row)
        return made

    def _act(self, scope: RowScope, images: BeforeImages) -> Act:
        writes, marks, history = self.writes, tuple(mark.key for mark in self.marks), scope.history
        series = [added_to(write.row, column) for write in writes for column in write.added_columns]
        series += [created_in(write.target.physical) for write in writes if _has_generated_key(scope, write)]
        what = f"{_NOUNS[writes[0].action]} {writes[0].target.name[:50]}" if len(writes) == 1 else "a transaction"
        return Act(
            WRITE,
            new_id(),
            # With a mark, the job's key says what the act is.
            to=fingerprint(marks or [[write.action, write.row] for write in writes]),
            via="" if marks else fingerprint([sorted(write.values) for write in writes if write.action == "update"]),
            detail=fingerprint(marks or [write.content for write in writes]),
            series=tuple(dict.fromkeys(series)),
            what=what,
            marks=marks,
            plain=self._is_single and writes[0].action == "update",
            changes=images.changes(writes, may_read=not history.is_replaying),
            shows_in=self._sql_reads,
        )

    @property
    def _sql_reads(self) -> tuple[str, ...]:
        """A write is hidden from the reads of its table, but cannot be from a `read_sql` of its database."""
        database = self.writes[0].target.table.database if self.writes else None
        return (sql_reads(database),) if database else ()

    def _note_tables(self, scope: RowScope) -> None:
        for table in (*(write.target.physical for write in self.writes), *self._sql_reads):
            scope.turn.journal.note_write(table, scope.new_entry)

    def _follow(self, scope: RowScope, course: Course, asked: Act, refusal: ConditionFailed | None) -> bool:
        history, act = scope.history, scope.history.met[-1]
        if act.outcome and act.may_be_made:
            self.stored = unpack(act.outcome)
        if course is Course.RECORDED:
            if act.result is Result.REFUSED:
                raise _as_error(*unpack(act.outcome or ""))
            return False
        self._note_tables(scope)
        if course is not Course.NEW:
            note_reads_elsewhere(scope, act)
        if course is Course.REMAKE:
            for write, stored in zip_longest(self.writes, self.stored if act.detail == asked.detail else ()):
                _remake(scope, write, asked, is_retry=True, stored=stored)
            return False
        repeated = course is Course.UNKNOWN
        if repeated and act.plain and act.detail != asked.detail:
            # The update was cut off, and now has other values. The history must hold whichever the row may have.
            if self._was_made(scope, act):
                _correct(scope, self.store.earlier_commit(scope, act.key))
                history.end(Result.MADE)
                _remake(scope, self.writes[0], asked, is_retry=False)
                return True
            act = history.revise(asked)
        try:
            if refusal and not repeated:
                raise refusal
            if act.shows_in and not repeated:
                require_in_query(scope)
            store_history(scope)
            committed = self._send(scope, act, repeated=repeated)
        except (ConditionFailed, InvalidTransaction, InvalidValue) as error:
            history.end(Result.REFUSED, outcome=_kept_error(error))
            raise
        except (Signal, RowDiverged) as error:
            if error is history.failure or (scope.halted and not (repeated or self.store.may_have_written())):
                history.end(Result.NOT_MADE)
            raise
        if repeated and self.marks and not (committed.is_new or committed.corrections):
            committed = _earlier_block(scope, act)
        if len(committed.corrections) != len(self.writes):
            committed = Committed(committed.is_new)
        _correct(scope, committed)
        self.stored = [correction.after for correction in committed.corrections]
        history.end(Result.MADE, outcome=pack(self.stored) if self.stored else None)
        return committed.is_new

    def _was_made(self, scope: RowScope, act: Act) -> bool:
        """Whether an update that was cut off had been made."""
        if self._is_unmarked:
            return unmarked.was_applied(self.writes[0], act.changes[0])
        return self.store.has_marker(scope, act.key)

    def _send(self, scope: RowScope, act: Act, *, repeated: bool) -> Committed:
        if not self._is_unmarked:
            return self._send_unless_taken(scope, act.key if _is_journalled(scope) else None)
        write = unmarked.sparing_others(scope, self.writes[0], act.changes[0]) if repeated else self.writes[0]
        if write is None:
            return Committed(is_new=True)
        return WriteBatch([write])._send_unless_taken(scope, None, repeated=repeated)

    def _send_unless_taken(self, scope: RowScope, marker: str | None, *, repeated: bool = False) -> Committed:
        """Sends the writes. One that sets a filter's column of the loop's own row needs the row still in the filter."""
        own_rows = {write.row for write in self.writes if _filter_columns(scope, write)}
        if not own_rows or (table := paged_table(scope)) is None or scope.turn.info.is_dry:
            return self._transmit(scope, self.writes, marker, repeated=repeated)
        if scope.history.has_written_sql:
            # It may be the row itself that has left the filter.
            return self._transmit(scope, self.writes, marker, repeated=repeated)
        # The first write to a row carries the condition, since a later one sees what the first has changed.
        own = {write.row: write for write in reversed(self.writes) if write.row in own_rows}

        def send_if(terms: dict[str, list[Term]]) -> Committed:
            writes = [one.only_if(terms[one.row]) if own.get(one.row) is one else one for one in self.writes]
            return self._transmit(scope, writes, marker, repeated=repeated)

        terms = [term for term in table.plan.terms if term not in next(iter(own.values())).target.reach]
        # A first try that assumes the rows to be in the filter saves a read.
        fits = all(term.fits_expression for term in terms) and len(terms) <= _MOST_TERMS
        conditions = dict.fromkeys(own, terms) if fits else None
        while True:
            if conditions is not None:
                with unless_unmet():
                    return send_if(conditions)
                # Where there is always a marker, a refusal proves that no earlier try was made.
                repeated = repeated or (not self.store.marks_every_write and self.store.may_have_written())
            rows = {name: self._still_in_filter(scope, table, write, repeated=repeated) for name, write in own.items()}
            unchanged = {name: _as_they_are(row, (term.column for term in terms)) for name, row in rows.items()}
            if conditions is not None and all(matches(conditions[name], row) for name, row in rows.items()):
                # Another of the transaction's writes may have been refused, and then its error is the one to raise.
                return send_if(unchanged)
            conditions = unchanged

    def _still_in_filter(self, scope: RowScope, table: TableRows, own: Write, *, repeated: bool) -> Row:
        """Reads the loop's own row, and raises if another writer has taken it out of the filter."""
        row, history = own.target.read_row(own.key), scope.history
        # A member that has been deleted must not take its batch with it.
        if not (own.allowed_on(row) or (row is None and scope.batch)):
            raise own.unmet()
        # A payment's webhook may have made this very update first, and then it overwrites nobody.
        is_redundant = self._is_single and own.could_have_left(row) and any(map(_is_made_call, history.acts()))
        # Otherwise an equal value is another writer's, unless an earlier try of this write may have put it there.
        unapplied = None if repeated or is_redundant else history.met[-1]
        if row is not None and table.in_filter(history.own_writes.hide_all(own.row, row, unapplied=unapplied)):
            return row
        reason = PassedOver.NO_LONGER_MATCHES if row else PassedOver.DELETED
        if (number := member_at(scope, own.target, own.key)) is None:
            raise scope.leave_to_other_writer(reason)
        if not history.has_called:
            raise scope.leave_out({number: reason})
        raise ConditionFailed(
            f"Someone else deleted the item {scope.member_uids([number])[0]:.60}, or took it out of the filter, after "
            "its batch had made a call, so it was not updated. Check that call, and dismiss the item. To finish it "
            'instead, put it back and send retry_failed with "changed": "same".',
            code="ITEM_LEFT_FILTER",
        )

    def _transmit(
        self, scope: RowScope, writes: list[Write], marker: str | None = None, *, repeated: bool = False
    ) -> Committed:
        if (executor := EXECUTOR.get()).is_dry:
            return self._list(scope, cast("DryExecutor", executor))
        while True:
            committed = self.store.commit(scope, writes, self.marks, marker=marker, repeated=repeated)
            if committed.is_new or not self.marks or not unbind(scope, self.marks, store_named):
                return committed
            scope.check()

    def _list(self, scope: RowScope, dry: DryExecutor) -> Committed:
        after: dict[str, Row | None] = {}
        corrections, known = [], ChainMap(after, dry.rows)
        for write in self.writes:
            # A plan has many rows, so it does not read one again that the loop's function has just seen.
            seen = BeforeImages.of(scope).whole(write.row) if scope.step and planner_of(scope.turn) else None
            # Read past the job's reach, since a key is taken whoever holds it. The job never sees this row.
            row = known[write.row] if write.row in known else seen or self.store.get(write.target, write.key)
            if not write.allowed_on(row):
                raise write.unmet()
            defaults = {} if row else self.store.defaults(write.target, {**write.key, **write.values})
            after[write.row] = write.applied_to(row or defaults)
            corrections.append(Correction(after=defaults))
        dry.rows |= after
        for write in self.writes:
            values = {
                column: {"remove": True} if value is REMOVE else {"add": value.n} if isinstance(value, Add) else value
                for column, value in write.values.items()
            }
            dry.note("writes", {"action": write.action, "table": write.target.name, "key": write.key, "values": values})
            dry.held_write(scope, table=write.target.name)
        dry.held_marks(scope, list(self.marks))
        return Committed(True, corrections if any(one.after for one in corrections) else ())


def _kept_error(error: EachturnError) -> str:
    details = {name: getattr(error, name) for name in ("sqlstate", "constraint") if hasattr(error, name)}
    return pack([type(error).__name__, str(error), error.code, *filter(None, [details])])


def _as_error(kind: str, message: str, code: str, details: dict[str, str] | None = None) -> EachturnError:
    error: EachturnError = getattr(errors, kind)(message, code=code)
    vars(error).update(details or {})
    return error


def learn_from_skipped_block(scope: RowScope) -> None:
    """Records what the database made of a block's writes, if the row was cut off just after their commit."""
    act = scope.history.met[-1]
    if act.marks and act.result is None:
        committed = _earlier_block(scope, act)
        if len(committed.corrections) == len(act.changes):
            _correct(scope, committed)


def _earlier_block(scope: RowScope, act: Act) -> Committed:
    mark = scope.runtime.stores.log.read(MARK, act.marks[0])
    return store_named(mark.connection).earlier_commit(scope, mark) if mark else Committed(is_new=False)


def _correct(scope: RowScope, committed: Committed) -> None:
    corrections, changes = committed.corrections, scope.history.met[-1].changes
    # If a trigger's change is last, the history was stored with this commit's corrections just before a break.
    if corrections and not changes[-1].by_trigger:
        for change in committed.triggered:
            scope.turn.journal.note_write(change.table, scope.new_entry)
        own = tuple(map(corrected, changes[-len(corrections) :], corrections))
        scope.history.correct(own, tuple(committed.triggered))


def _is_made_call(act: Act) -> bool:
    return act.is_call and act.may_be_made


def _is_journalled(scope: RowScope) -> bool:
    """Whether the history is stored before each write, so that a replay does not repeat it."""
    is_repeatable = scope.step is not None and scope.step.repeatable
    return scope.turn.journal.is_stored and scope.history.recording and not (is_repeatable or scope.turn.info.is_dry)


def store_history(scope: RowScope) -> None:
    with scope.shielded():
        scope.check()
        if _is_journalled(scope):
            scope.turn.journal.commit(scope.history)
        else:
            scope.turn.journal.writer.store_first()


def _has_generated_key(scope: RowScope, write: Write) -> bool:
    is_given = not scope.history.given_ids.isdisjoint(write.key.values())
    return write.action == "create" and (write.has_new_id or is_given)


def _filter_columns(scope: RowScope, write: Write) -> set[str]:
    """The columns of the loop's filter that a write sets on the loop's own row. An `Add` sets none."""
    if write.action != "update" or (table := paged_table(scope)) is None:
        return set()
    tested = {term.column for term in table.plan.terms if term not in write.target.reach}
    columns = tested.intersection(write.values).difference(write.added_columns)
    return columns if columns and is_own_row(scope, write.target, write.key) else set()


def _as_they_are(row: Row, columns: Iterable[str]) -> list[Term]:
    return [Term(column, "eq", row.get(column)) for column in dict.fromkeys(columns)]


def _remake(scope: RowScope, write: Write, asked: Act, *, is_retry: bool, stored: Row | None = None) -> None:
    """The function has met a write that was made. Gives its new values to the columns that may take them.

    `stored` is what the store made of these same values, so that a row which still holds that is not written again.
    """
    history, table, word = scope.history, paged_table(scope), scope.turn.info.changed
    act, own_writes, filtered = history.met[-1], history.own_writes, _filter_columns(scope, write)
    if write.action == "delete" and is_own_row(scope, write.target, write.key):
        # An operator may have put the row back.
        with unless_unmet():
            WriteBatch([write])._transmit(scope, [write])
    columns = list(write.values) if act.plain else sorted(filtered)
    if not columns or (act.detail == asked.detail and not filtered and own_writes.is_last_on(act, write.row)):
        return
    unsure: list[str] = []
    while row := write.target.read_row(write.key):
        is_in_filter = filtered and table is not None and table.in_filter(own_writes.hide_all(write.row, row))
        after = (write.only(columns, []).applied_to(row) or {}) | (stored or {})
        changed = [name for name in columns if value_digest(after, name) != value_digest(row, name)]
        exempt = {name for name in changed if is_in_filter and name in filtered}
        tokens = {name for name in changed if own_writes.holds_new_token(write.values[name])}
        free = [
            name
            for name in changed
            if name in tokens or own_writes.may_write_again(act, write.row, row, name, is_filtered=name in exempt)
        ]
        unsure = [
            name
            for name in free
            if name not in exempt | tokens and own_writes.may_build_on_itself(write.row, name, write.values[name])
        ]
        # After a kill the first value is the right one. In a row's retry either may be, so the operator must say.
        is_for_operator = is_retry and scope.step is not None and act.detail != asked.detail
        allowed = [name for name in free if name not in unsure or (is_for_operator and word == "new")]
        unsure = unsure if is_for_operator and word is None else []
        if unsure:
            # The filter's columns wait too, or the row would leave the filter with half of its update.
            allowed = [name for name in allowed if name not in exempt]
        elif act.plain and act.detail != asked.detail and allowed != changed:
            history.report_difference(asked)
        if not allowed:
            break
        again, images = write.only(allowed, _as_they_are(row, allowed)), BeforeImages()
        images.saw(write.row, row)
        history.remake(images.changes([again])[0], asked.detail if act.plain and allowed == changed else act.detail)
        store_history(scope)
        with unless_unmet():
            _correct(scope, WriteBatch([again])._transmit(scope, [again]))
            break
    if history.met[-1].result is Result.REMAKING:
        history.end(Result.DUPLICATE)
    if unsure:
        raise history.fail(_may_count_twice(act, unsure[0]))


def _may_count_twice(act: Act, column: str) -> RowDiverged:
    return RowDiverged(
        f"The row came again to {named(act)} with another value for {column!r:.60}, which may build on its first: a "
        'source or a live read showed that one. Send retry_failed with "changed": "new" to write the new value, or '
        '"same" to keep the first. To avoid this, read the row in the function, without live=True.'
    )


class _UnmarkedTransaction(Transaction):
    """A transaction of 100 writes has no room for a mark, so it is claimed first, like an effect."""

    def __init__(self, scope: RowScope, act: Act, send: Callable[[], object], batch: WriteBatch) -> None:
        writes, self._store = batch.writes, batch.store
        tables = ", ".join(dict.fromkeys(write.target.name for write in writes))
        super().__init__(scope, f"{len(writes)} writes to {tables}")
        self._as_write, self._send = act, send
        self._refusal: BaseException | None = None

    def make(self) -> bool:
        settled, is_own = perform(self)
        if settled and settled.unsettled:
            raise self.doubt(settled)
        if settled and not settled.made:
            raise self._refusal or ConditionFailed(str(settled.error))
        return is_own

    def act(self) -> Act:
        return replace(self._as_write, kind=self.name)

    def call(self, claim: Entry) -> Verdict:
        try:
            self._send()
        except (ConditionFailed, InvalidValue, PassOver, RowDiverged) as error:
            self._refusal = error
            return Verdict(replace(claim, state=State.FAILED, error="A write in the transaction was refused."))
        except Signal as signal:
            state = State.IN_DOUBT if self._store.may_have_written() else State.FAILED
            return Verdict(replace(claim, state=state), 1, signal)
        return Verdict(replace(claim, state=State.SENT))
