"""The calls to DynamoDB that make writes, and what is done when one may have been made already."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from weakref import WeakValueDictionary

from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import from_item
from eachturn._model.encoding.values import unpack
from eachturn._model.entries import MARK, Entry, new_id
from eachturn._model.journal import Change, value_digest
from eachturn._tables.dynamodb.calls import ConditionUnmet, call
from eachturn._tables.filters import matches
from eachturn._tables.writes import Write
from eachturn.errors import InvalidValue

_OPERATIONS = {"create": ("put_item", "Put"), "update": ("update_item", "Update"), "delete": ("delete_item", "Delete")}


def send_one(write: Write, *, repeated: bool = False) -> None:
    """With `repeated`, or after a lost answer, a row that looks as this write would leave it counts as written."""
    request = write.request | {"ReturnValuesOnConditionCheckFailure": "ALL_OLD"}
    try:
        call(_OPERATIONS[write.action][0], write.target.subject, request)
    except ConditionUnmet as unmet:
        row = from_item(unmet.item) if unmet.item else None
        if not ((repeated or unmet.repeated) and write.could_have_left(row)):
            raise write.unmet() from None


def was_applied(write: Write, change: Change) -> bool:
    """Whether the row shows that an update which was cut off had been made."""
    if (row := write.target.read_row(write.key)) is None:
        return False
    before = unpack(change.before)
    held = {name for name, after in change.after.items() if value_digest(row, name) == after}
    changed = {name for name in change.known or () if change.after[name] != value_digest(before, name)}
    # Where the old values are not known, only a row that has all of the new ones shows it.
    return bool(held & changed) or held == change.after.keys()


def sparing_others(scope: RowScope, write: Write, change: Change) -> Write | None:
    """Returns an update that may have been made, less the columns that other writers have changed since."""
    if not (change.known and write.action == "update") or (row := write.target.read_row(write.key)) is None:
        return write
    before = unpack(change.before)
    theirs = {n for n in change.known if value_digest(row, n) not in (value_digest(before, n), change.after[n])}
    if not theirs:
        return write
    if not matches([term for term in write.where if term.column in theirs], row):
        raise write.unmet()
    scope.turn.warn(
        f"An update of {write.target.subject} was cut off, and someone else has since changed a column that it sets. "
        "That column was left as it is, so it may lack the update."
    )
    return write.only(ours, write.where) if (ours := [name for name in write.values if name not in theirs]) else None


def send_together(scope: RowScope, writes: Sequence[Write], marks: Sequence[Entry]) -> bool:
    """Makes a transaction. Returns False if one of its marks was there already, in which case nothing was written."""
    log, subject = scope.runtime.stores.log, " and ".join(dict.fromkeys(write.target.subject for write in writes))
    actions = [{_transacted(write): write.request} for write in writes]
    actions += [{"Put": log.put_unless_committed(mark)} for mark in marks]
    # botocore would make a new token for each repeat after a conflict, and a try still in progress is one.
    request = {"TransactItems": actions, "ClientRequestToken": new_id()}
    try:
        with _holding(scope, writes):
            call("transact_write_items", subject or "the log table", request)
    except ConditionUnmet as unmet:
        if unmet.actions[-1] < len(writes):
            raise writes[unmet.actions[0]].unmet() from None
        return any((found := log.read(MARK, mark.key)) and found.claim == mark.claim for mark in marks)
    return True


class _RowLocks:
    """A lock for each row that one of the turn's transactions is writing, or waiting to write."""

    def __init__(self) -> None:
        self.by_row: WeakValueDictionary[str, threading.Lock] = WeakValueDictionary()


@contextmanager
def _holding(scope: RowScope, writes: Sequence[Write]) -> Iterator[None]:
    """Waits for the turn's other transactions on these rows. DynamoDB cancels one that meets another on a row."""
    by_row = scope.turn.state(_RowLocks).by_row
    with scope.turn.lock:
        # Always in one order, so that two transactions cannot wait for each other.
        locks = [by_row.setdefault(row, threading.Lock()) for row in sorted(write.row for write in writes)]
    with ExitStack() as held:
        with scope.shielded():
            for lock in locks:
                scope.acquire(lock)
                held.callback(lock.release)
        yield


def _transacted(write: Write) -> str:
    if write.action == "update" and "UpdateExpression" not in write.request:
        raise InvalidValue(f"The update of {write.target.subject} has no values. Give at least one column to change.")
    return _OPERATIONS[write.action][1]
