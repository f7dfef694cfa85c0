"""The calls to DynamoDB that make writes, and what is done when one may have been made already."""

from __future__ import annotations

from collections.abc import Sequence

from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import from_item
from eachturn._model.encoding.values import unpack
from eachturn._model.entries import MARK, Entry, new_id
from eachturn._model.journal import Change
from eachturn._tables import writes
from eachturn._tables.calls import Unmet, call
from eachturn._tables.filters import MISSING, matches
from eachturn._tables.reading import read_row
from eachturn._tables.writes import Write
from eachturn.errors import InvalidValue

_OPERATIONS = {"create": ("put_item", "Put"), "update": ("update_item", "Update"), "delete": ("delete_item", "Delete")}


def send_one(write: Write, *, repeated: bool = False) -> None:
    """With `repeated`, or after a lost answer, a row that looks as this write would leave it counts as written."""
    request = write.request | {"ReturnValuesOnConditionCheckFailure": "ALL_OLD"}
    try:
        call(_OPERATIONS[write.action][0], write.target.subject, request)
    except Unmet as unmet:
        row = from_item(unmet.item) if unmet.item else None
        if not ((repeated or unmet.repeated) and write.could_have_left(row)):
            raise write.unmet() from None


def send_sparing_others(write: Write, change: Change, *, repeated: bool) -> None:
    """Makes a write after a break, less the columns that other writers have changed since the function saw them."""
    if change.columns and write.action == "update" and (row := read_row(write.target, write.key)) is not None:
        before, after = unpack(change.before), unpack(change.after)
        theirs = {
            n for n in change.columns if row.get(n, MISSING) not in (before.get(n, MISSING), after.get(n, MISSING))
        }
        if theirs:
            if not matches([term for term in write.where if term.column in theirs], row):
                raise write.unmet()
            if not (ours := {name: value for name, value in write.values.items() if name not in theirs}):
                return
            write = writes.update(write.target, write.key, ours, write.where, upsert=False, now=None)
    send_one(write, repeated=repeated)


def send_together(scope: RowScope, writes: Sequence[Write], marks: Sequence[tuple[Entry, Entry | None]]) -> bool:
    """Makes a transaction. Returns False if one of its marks was there already, in which case nothing was written."""
    log, subject = scope.runtime.stores.log, " and ".join(dict.fromkeys(write.target.subject for write in writes))
    while writes or marks:
        actions = [{_transacted(write): write.request} for write in writes]
        actions += [{"Put": log.put_if_unchanged(mark, seen)} for mark, seen in marks]
        # botocore would make a new token for each repeat after a conflict, and a try still in progress is one.
        request = {"TransactItems": actions, "ClientRequestToken": new_id()}
        try:
            call("transact_write_items", subject or "the log table", request)
        except Unmet as unmet:
            if unmet.actions[-1] < len(writes):
                raise writes[unmet.actions[0]].unmet() from None
        else:
            break
        stored = [(mark, log.read(MARK, mark.key)) for mark, _ in marks]
        if any(found and found.claim == mark.claim for mark, found in stored):
            break
        if any(found and found.expires > scope.control.clock() for _, found in stored):
            return False
        # DynamoDB's TTL has removed an expired mark since it was read.
        marks = stored
    return True


def _transacted(write: Write) -> str:
    if write.action == "update" and "UpdateExpression" not in write.request:
        raise InvalidValue(f"The update of {write.target.subject} has no values. Give at least one column to change.")
    return _OPERATIONS[write.action][1]
