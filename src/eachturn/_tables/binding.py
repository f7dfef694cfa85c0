"""Committing a with_idempotency key once, whichever store each of its blocks writes to.

Only one store at a time may commit a key, and the key's open mark in the log says which. A mark that is bound to no
database is DynamoDB's, whose transaction tests that. A block binds the mark before it commits in a database. To move
the key, a block first fills the place of the marker in that database, so that no commit under the old binding can
follow, and only then unbinds the mark.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from eachturn._engine.scope import RowScope
from eachturn._model.entries import MARK, Entry, State, new_id
from eachturn._tables.writes import WritingStore


def bind(scope: RowScope, mark: Entry, database: str) -> Entry | None:
    """Binds a key to a database, and returns the mark to commit there. None if it is committed or bound elsewhere."""
    log, mark = scope.runtime.stores.log, replace(mark, connection=database)
    opened = replace(mark, state=State.OPEN, answer=None, counts={}, row=None, names_row=False, token=new_id())
    put = log.put_if_unchanged(opened, None)
    while log.write([put]):
        seen = log.read(MARK, mark.key)
        if seen and seen.state is State.OPEN:
            if seen.connection not in (None, database):
                return None
            # An open mark lists the calls that the block has made, which a later run must still find.
            opened = replace(opened, answer=seen.answer, binding=seen.binding)
        elif _is_committed(mark, seen):
            return None
        put = log.put_unless_taken_over(opened, seen)
    return replace(mark, binding=opened.binding)


def unbind(scope: RowScope, marks: Sequence[Entry], store_named: Callable[[str], WritingStore]) -> bool:
    """After a store has refused these marks: frees their keys for another try. False if one has been committed."""
    log = scope.runtime.stores.log
    found = [(mark, log.read(MARK, mark.key)) for mark in marks]
    if any(_is_committed(mark, seen) for mark, seen in found):
        return False
    for mark, seen in found:
        if seen and seen.state is State.OPEN and seen.connection:
            if not store_named(seen.connection).revoke(scope, seen):
                return False
            freed = replace(seen, connection=None, binding=seen.binding + 1, claim=mark.claim, token=new_id())
            # If another run has written the mark since, the next try meets what it wrote.
            log.write([log.put_unless_taken_over(freed, seen)])
    return True


def _is_committed(mark: Entry, seen: Entry | None) -> bool:
    return seen is not None and seen.state is not State.OPEN and seen.generation >= mark.generation
