"""The half of DynamoDB's store that writes. A write by itself is one call with no marker, at half the price."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from decimal import Decimal
from typing import Any
from weakref import WeakValueDictionary

from msgspec import Struct
from msgspec.structs import replace

from eachturn._engine.scope import RowScope, current
from eachturn._model.app import REMOVE, Add, Row
from eachturn._model.encoding.codec import added_exactly, from_item, iso, plain, to_item
from eachturn._model.encoding.sets import with_sorted_sets
from eachturn._model.entries import MARK, Entry, State, new_id, new_uid
from eachturn._tables.dynamodb import requests
from eachturn._tables.dynamodb.calls import ConditionUnmet, call, may_have_written
from eachturn._tables.interface import Target
from eachturn._tables.writes import Committed, Recall, Write
from eachturn.errors import InvalidTransaction, InvalidValue, SetupError

_OPERATIONS = {"create": ("put_item", "Put"), "update": ("update_item", "Update"), "delete": ("delete_item", "Delete")}
#: Tables: A DynamoDB transaction may have {count} writes. With that many there is no room for the item that proves it
#: was made, so a crash can leave it in doubt.
_MAX_ACTIONS = 100
#: Tables: A DynamoDB transaction may take {count} bytes (4 MB).
_MAX_BYTES = 4 * 2**20


class DynamoDBWrites(Struct, frozen=True):
    """See `WritingStore` for what each method does."""

    label = "DynamoDB"
    marks_every_write = False
    most_writes = _MAX_ACTIONS

    def written(self, target: Target, column: str, given: Any) -> Any:
        value = Add(plain(given.n)) if isinstance(given, Add) else with_sorted_sets(plain(given, 1))
        if _holds_empty_set(value):
            raise InvalidValue(f"{column!r} holds an empty set, which DynamoDB cannot store. Use a list, or REMOVE.")
        if column in target.shape.types and value is not REMOVE:
            target.store.key(target, column, value.n if isinstance(value, Add) else value)
        return value

    def added(self, target: Target, column: str, old: Any, n: Any) -> Any:
        return added_exactly(old, n) if type(old) in (int, Decimal) else None

    def remove(self, row: Row, column: str) -> None:
        row.pop(column, None)

    def generated(self, target: Target, row: Row, recall: Recall) -> tuple[Row, bool]:
        # Refuses what DynamoDB cannot hold, before anything is generated for it.
        to_item(row)
        uid, now = recall(lambda: (new_uid(), current().runtime.now()))
        has_new_id = "uid" in target.keys and "uid" not in row and target.shape.types["uid"] == "S"
        generated, created = {"uid": uid} if has_new_id else {}, target.table.created
        if created and created not in row | generated:
            if target.shape.types.get(created, "S") != "S":
                raise SetupError(f"The column {created!r} of {target.subject} is not text, so give it in the values.")
            generated[created] = iso(now)
        return generated, has_new_id

    def defaults(self, target: Target, row: Row) -> Row:
        return {}

    def check(self, write: Write) -> None:
        requests.check(write)

    def check_together(self, writes: Sequence[Write], more: Sequence[Write], marks: int) -> None:
        taken = {write.row for write in writes}
        for write in more:
            if write.row in taken:
                raise InvalidTransaction(
                    f"The transaction writes {write.key!r:.150} in {write.target.subject} twice, and DynamoDB takes "
                    "one write for each row. Put all the changes into one call."
                )
        if len(writes) + len(more) + marks > _MAX_ACTIONS:
            raise InvalidTransaction(
                f"The transaction has more than DynamoDB's {_MAX_ACTIONS} writes, counting one for with_idempotency. "
                "Split it, or loop over the rows with each."
            )
        if sum(map(requests.size_of, [*writes, *more])) > _MAX_BYTES:
            raise InvalidTransaction(
                "The transaction holds more than DynamoDB's 4 MB. Split it, or keep large data in S3."
            )

    def commit(
        self, scope: RowScope, writes: Sequence[Write], marks: Sequence[Entry], *, marker: str | None, repeated: bool
    ) -> Committed:
        if marker and not marks:
            marks = [scope.new_entry(MARK, marker, state=State.SENT, row=None)]
        # An Add is a transaction even with no mark, so that it carries a token and a lost answer cannot add it twice.
        if len(writes) == 1 and not marks and not writes[0].adds:
            _send_one(writes[0], repeated=repeated)
            return Committed(is_new=True)
        return Committed(_send_together(scope, writes, marks))

    def has_marker(self, scope: RowScope, marker: str) -> bool:
        return scope.runtime.stores.log.read(MARK, marker) is not None

    def earlier_commit(self, scope: RowScope, marker: str | Entry) -> Committed:
        """DynamoDB writes exactly what it is given."""
        return Committed(is_new=False)

    def may_have_written(self) -> bool:
        return may_have_written()

    def committed_mark(self, scope: RowScope, opened: Entry) -> Entry | None:
        """A mark that commits here replaces the open one in the log."""
        return None

    def revoke(self, scope: RowScope, opened: Entry) -> bool:
        """There is nothing to do, since a commit here tests the open mark itself."""
        return True


def _holds_empty_set(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_holds_empty_set, value.values() if isinstance(value, dict) else value))
    return isinstance(value, set) and not value


def _send_one(write: Write, *, repeated: bool) -> None:
    """With `repeated`, or after a lost answer, a row that looks as this write would leave it counts as written."""
    request = requests.request_of(write) | {"ReturnValuesOnConditionCheckFailure": "ALL_OLD"}
    try:
        call(_OPERATIONS[write.action][0], write.target.subject, request)
    except ConditionUnmet as unmet:
        row = from_item(unmet.item) if unmet.item else None
        if not ((repeated or unmet.repeated) and write.could_have_left(row)):
            raise write.unmet() from None


def _send_together(scope: RowScope, writes: Sequence[Write], marks: Sequence[Entry]) -> bool:
    """Makes a transaction. Returns False if one of its marks was refused, in which case nothing was written."""
    log, subject = scope.runtime.stores.log, " and ".join(dict.fromkeys(write.target.subject for write in writes))
    actions = [{_transacted(write): requests.request_of(write)} for write in writes]
    actions += [{"Put": log.put_unless_committed(replace(mark, connection=None))} for mark in marks]
    # botocore would make a new token for each repeat after a conflict, and a try still in progress is one.
    request = {"TransactItems": actions, "ClientRequestToken": new_id()}
    try:
        with _holding(scope, writes):
            call("transact_write_items", subject or "the log table", request)
    except ConditionUnmet as unmet:
        if unmet.actions[-1] < len(writes):
            raise writes[unmet.actions[0]].unmet() from None
        stored = ((log.read(MARK, mark.key), mark.claim) for mark in marks)
        return any(found and found.state is not State.OPEN and found.claim == claim for found, claim in stored)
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
    if write.action == "update" and "UpdateExpression" not in requests.request_of(write):
        raise InvalidValue(f"The update of {write.target.subject} has no values. Give at least one column to change.")
    return _OPERATIONS[write.action][1]
