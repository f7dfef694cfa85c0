"""What is inferred from its row about a write that carries no marker, since a crash leaves no other evidence.

This is used only for a store whose `marks_every_write` is false, and there only for a write by itself with no `Add`.
"""

from __future__ import annotations

from eachturn._engine.scope import RowScope
from eachturn._model.encoding.values import unpack
from eachturn._model.journal import Change, value_digest
from eachturn._tables.before_images import BeforeImages
from eachturn._tables.filters import matches
from eachturn._tables.writes import Write
from eachturn.errors import ConditionFailed


def refusal_in_advance(write: Write, images: BeforeImages) -> ConditionFailed | None:
    """Reads the row first if a crash would leave no way to tell that the write had been refused."""
    if _hides_its_outcome(write) and not images.allows(write):
        # Read past the job's reach, since a key is taken whoever holds it. The job never sees this row.
        return None if write.allowed_on(write.store.get(write.target, write.key)) else write.unmet()
    return None


def _hides_its_outcome(write: Write) -> bool:
    """Whether the row could look the same after this write was refused as after it was made."""
    if write.action == "update":
        return any(term.column in write.values for term in write.where)
    return not write.generated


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
