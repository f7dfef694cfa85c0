"""Deciding when a write is made: at once, with the rest of its transaction, or once for an idempotency key."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from msgspec.structs import replace

from eachturn._effects.effect import refuse_if_forgotten
from eachturn._effects.protocol import EXECUTOR
from eachturn._effects.stripe.objects import stripe_maker
from eachturn._engine.guards import Guard
from eachturn._engine.job_errors import refuse_deferred
from eachturn._engine.scope import Block, RowScope, current
from eachturn._engine.tape import checked_with_log, parse
from eachturn._model.app import Row, check_range
from eachturn._model.encoding.codec import digest, from_json, is_packed, key_text, result_json
from eachturn._model.encoding.sets import with_sorted_sets
from eachturn._model.encoding.values import copied
from eachturn._model.entries import MARK, Entry, State
from eachturn._model.limits import DAY, MARK_RESULT_BYTES
from eachturn._tables.batch import WriteBatch, learn_from_skipped_block
from eachturn._tables.before_images import BeforeImages
from eachturn._tables.paging import refuse_reordering
from eachturn._tables.target import store_named
from eachturn._tables.writes import Write
from eachturn.errors import InvalidTransaction, InvalidValue, OutOfReach, SetupError

T = TypeVar("T")


class _Open:
    """The transaction that a row has open, if any."""

    batch: WriteBatch | None = None


def in_transaction(scope: RowScope) -> bool:
    return scope.state(_Open).batch is not None


def submit(write: Write) -> Row:
    """Returns the columns that the store filled in or changed. In a transaction there are none yet."""
    scope = current()
    if write.action == "update":
        refuse_reordering(scope, write.target, write.key, write.values)
    _commit_or_defer(scope, batch := WriteBatch([write]))
    return copied(batch.stored[0]) if batch.stored else {}


def with_transaction(fn: Callable[[], T]) -> T:
    scope = current()
    with _collecting(scope, scope.block) as batch:
        result = refuse_deferred(fn(), "The function given to with_transaction")
    if not _commit_or_defer(scope, batch):
        _refuse_if_beaten_inside(scope, batch)
    return result


def with_idempotency(given: object, fn: Callable[[], Any], keep_days: int) -> Any:
    scope = current()
    if (key := key_text(given)) is None:
        raise InvalidValue(f"with_idempotency was given {given!r:.80}. Give text, such as f'bill:2026-12:{{uid}}'.")
    check_range("keep_days", keep_days, 1, 36_500)
    hashed, history = digest("mark", key), scope.history
    was_passed, answer = history.recall(f"block {hashed}")
    if was_passed:
        history.skip_block(hashed)
        return _result_of(scope, answer)
    seen = _read_mark(scope, hashed)
    # A block inside a transaction that this row has made runs again with it, so that the transaction is the same.
    if seen is not None and _has_committed(scope, seen) and not (in_transaction(scope) and history.will_commit(hashed)):
        _skip(scope, seen)
        refuse_if_forgotten(scope, seen)
        answer, result = seen.answer, _result_of(scope, seen.answer)
    else:
        with history.inside(hashed):
            answer, result = _run_block(scope, _opened(scope, key, hashed, seen, keep_days), fn)
    if history.keeps_answers and not in_transaction(scope):
        history.note(f"block {hashed}", answer)
    return result


def _has_committed(scope: RowScope, mark: Entry) -> bool:
    return mark.state is not State.OPEN and (mark.until or mark.expires) > scope.control.clock()


def _opened(scope: RowScope, key: str, hashed: str, seen: Entry | None, keep_days: int) -> Block:
    """Opens a block. If an earlier run left it open, the history takes in what that run made."""
    until, generation = int(scope.control.clock()) + keep_days * DAY, seen.generation if seen else 0
    if seen and seen.state is State.OPEN:
        scope.history.continue_block(checked_with_log(scope.runtime, parse(seen.answer or "")[1]))
    elif seen and not _has_committed(scope, seen):
        generation += 1
    mark = scope.new_entry(MARK, hashed, state=State.OPEN, generation=generation, row=None)
    if seen and seen.state is State.OPEN:
        mark = replace(mark, connection=seen.connection, binding=seen.binding)
    return Block(
        key, replace(mark, expires=max(mark.expires, until), until=until if until < mark.expires else None), seen
    )


def _run_block(scope: RowScope, block: Block, fn: Callable[[], Any]) -> tuple[str | None, Any]:
    """Returns the block's result as it is stored, and as the job gets it."""
    counted, doubts, row = scope.counts, scope.doubts or {}, scope.logged_uid
    with _collecting(scope, block) as batch:
        result = with_sorted_sets(refuse_deferred(fn(), "The function given to with_idempotency"))
    # A mark would hide the doubt from every later run. Outside a row, only the block's own doubts bear on it.
    for name, doubt in (scope.doubts or {}).items():
        if scope.step or name not in doubts:
            raise doubt
    scope.history.check_pairings()
    outcome = {"answer": _kept(result), "counts": scope.counted_since(counted)}
    mark = replace(block.mark, state=State.SENT, row=row, names_row=bool(row and row in block.key), **outcome)
    if row and not scope.turn.info.is_dry:
        for put in scope.references(mark):
            scope.turn.journal.writer.write_first(put)
    batch.absorb(WriteBatch(marks=[mark]))
    stored = mark if _commit_or_defer(scope, batch) else _read_mark(scope, mark.key)
    if stored is None or stored.state is State.OPEN:
        if len(batch.marks) > 1:
            raise _beaten_inside()
        stored = mark
    # The job's own object is whole. The stored one has lost its secrets.
    return stored.answer, result if stored is mark and is_packed(mark.answer or "") else _result_of(
        scope, stored.answer
    )


def _result_of(scope: RowScope, answer: str | None) -> Any:
    """A Stripe object comes back with working methods if its connection is certain, and else with just its fields."""
    try:
        return from_json(answer, stripe_maker(scope))
    except ValueError:
        return from_json(answer)


def _kept(result: Any) -> str:
    try:
        return result_json(result, MARK_RESULT_BYTES)
    except ValueError as error:
        raise SetupError(
            f"The result of with_idempotency's function cannot be kept: {error}. Return an id or a small dict."
        ) from None


def _skip(scope: RowScope, mark: Entry) -> None:
    """Passes a block whose mark exists. If this row made it, in a call that did not finish, its counts are added."""
    acts = scope.history.skip_block(mark.key)
    if acts and mark.connection:
        learn_from_skipped_block(scope)
    if scope.step and mark.guards and (mark.job, mark.row) == (scope.turn.info.job, scope.logged_uid):
        Guard.of(scope).inherited += mark.guards
    for change in (change for act in acts for change in act.changes):
        BeforeImages.of(scope).drop(change.row)
        scope.turn.journal.note_write(change.table, scope.new_entry)
    if any(mark.key in act.marks for act in acts) and mark.origin == scope.turn.info.origin:
        scope.count(mark.counts)


def _refuse_if_beaten_inside(scope: RowScope, batch: WriteBatch) -> None:
    info = scope.turn.info
    for mark in batch.marks:
        found = _read_mark(scope, mark.key)
        if found is None or found.state is State.OPEN or (found.origin, found.row) != (info.origin, mark.row):
            raise _beaten_inside()


def _beaten_inside() -> InvalidTransaction:
    return InvalidTransaction(
        "Another run finished a with_idempotency inside this transaction first, so nothing was written. "
        "Run the row again."
    )


def _read_mark(scope: RowScope, hashed: str) -> Entry | None:
    batch = scope.state(_Open).batch
    mark = (batch.pending() if batch else {}).get(hashed) or EXECUTOR.get().read_mark(scope, hashed)
    if mark is not None and mark.state is State.OPEN and mark.connection:
        # The block went on to commit in a database, and may have been cut off before it could tell the log.
        mark = store_named(mark.connection).committed_mark(scope, mark) or mark
    if mark is not None and mark.expires > scope.control.clock() and mark.belongs_to_another(scope.turn.info.org):
        raise OutOfReach("Another organisation has used this with_idempotency key. Put the organisation in it.")
    return mark


@contextmanager
def _collecting(scope: RowScope, block: Block | None) -> Iterator[WriteBatch]:
    opened = scope.state(_Open)
    outer = opened.batch, scope.block
    opened.batch, scope.block = WriteBatch(outer=opened.batch), block
    try:
        yield opened.batch
    finally:
        opened.batch, scope.block = outer


def _commit_or_defer(scope: RowScope, batch: WriteBatch) -> bool:
    """Returns False if the writes were not made now, because they or their marks had been made before."""
    scope.check()
    if (outer := scope.state(_Open).batch) is not None:
        outer.absorb(batch)
        return True
    return not (batch.writes or batch.marks) or batch.commit(scope)
