"""Taking up a row that has acted before: from the journal after a break, or read afresh after a failure."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from itertools import chain, islice
from typing import Any

from msgspec import Struct

from eachturn._effects.stripe.objects import stripe_maker
from eachturn._engine.loading import Events, load
from eachturn._engine.matching import Earlier, without_changes
from eachturn._engine.scope import Rows
from eachturn._engine.sources import BadItem, Entry
from eachturn._engine.turn import Turn
from eachturn._model.app import Row
from eachturn._model.encoding.values import fingerprint, unpack
from eachturn._model.journal import Act, Read, Start, StoredRow
from eachturn._model.run import PassedOver
from eachturn._tables.before_images import identity, still_matches
from eachturn._tables.filters import matches
from eachturn._tables.paging import TableRows, table_at
from eachturn._tables.reading import read_row
from eachturn.errors import RowDiverged, SetupError


class Resumed(Struct, frozen=True):
    """Stands in an entry for a row with a past. With `failure`, its function is not called."""

    value: Any
    start: Start
    events: Events
    replays: bool = False
    left_filter: bool = False
    failure: Exception | None = None


def with_unfinished(turn: Turn, rows: Rows, entries: Iterator[Entry]) -> Generator[Entry, None, None]:
    """Yields the rows that an earlier turn left in hand, and then the source's own entries."""
    # The source is started first, since a job's generator may set up what its function uses.
    first = list(islice(entries, 1))
    waiting: dict[str, tuple[Start, Events, bool]] = {}
    for stored in list(turn.journal.unfinished.values()):
        start, events = load(turn.runtime, stored)
        assert start is not None
        replays = not stored.afresh and any(isinstance(event, Act) and not event.earlier for event in events)
        table = table_at(turn.scope, rows, start.home)
        if (row := _replayed(turn, table, stored, start, events) if replays else None) is not None:
            yield start.key, row, None
        elif table and start.home:
            yield start.key, read_afresh(table, start, events, table.current([start.home[1]])[0]), None
        else:
            waiting[start.key] = start, events, replays
    for key, value, cursor in chain(first, entries):
        if key in waiting:
            value = _met_again(value.value if type(value) is Resumed else value, *waiting.pop(key))
        yield key, value, cursor
    for key, (start, events, replays) in waiting.items():
        lost = RowDiverged("The item could not be kept in the journal, and has left its source. Finish it by hand.")
        yield key, Resumed(None, start, events, True, failure=lost) if replays else PassedOver.NOT_IN_SOURCE, None


def _replayed(turn: Turn, table: TableRows | None, stored: StoredRow, start: Start, events: Events) -> Resumed | None:
    """Returns the row as it was first read. None means that only its source can give it again."""
    is_stale = turn.journal.is_stale(stored)
    now, left_filter = None, False
    if table and start.home and (is_stale or start.value is None):
        acts = [event for event in events if isinstance(event, Act)]
        which = identity(table.plan.target, table.describe(start.home[1])[1])
        now = without_changes(acts, which, table.current([start.home[1]])[0])
        left_filter = is_stale and (now is None or not _matches(table, now, acts, which))
        if start.value is None:
            return _met_again(now and table.plan.trim(now), start, events, True, left_filter=left_filter)
    try:
        value = unpack(start.value or "", stripe_maker(turn.handler_scope))
    except ValueError:
        return None
    return Resumed(value, start, events, True, left_filter)


def _matches(table: TableRows, row: Row, acts: list[Act], which: str) -> bool:
    changes = (change for act in acts if act.may_be_made for change in act.changes if change.row == which)
    return still_matches(table.plan.terms, row, changes)


def _met_again(value: Any, start: Start, events: Events, replays: bool, *, left_filter: bool = False) -> Resumed:
    changed = replays and start.value is None and start.digest is not None and not _has_digest(value, start.digest)
    said = "The row was too large to keep in the journal, and has changed since. To finish it, send retry_failed."
    return Resumed(value, start, events, replays, left_filter, RowDiverged(said) if changed else None)


def _has_digest(value: Any, digest: str) -> bool:
    try:
        return fingerprint(value) == digest
    except ValueError:
        return False


def read_afresh(table: TableRows, start: Start, events: Events, row: Row | None) -> Resumed | PassedOver:
    """Returns a row as it is now, less its own earlier writes, unless another writer has taken it out of the filter."""
    assert start.home is not None
    earlier = Earlier((event for event in events if isinstance(event, Act)), in_row=True)
    which = identity(table.plan.target, table.describe(start.home[1])[1])
    if row is not None:
        earlier.forget_reverted(which, row)
    if (row := without_changes(earlier.changing(which), which, row)) is None:
        return PassedOver.DELETED
    left_filter = not _matches(table, row, earlier.changing(which), which)
    # A row that has paid is finished all the same. Often it was that very payment's webhook that moved it.
    if left_filter and not any(act.pays and act.may_be_made for act in earlier.unmet.values()):
        return PassedOver.NO_LONGER_MATCHES
    kept: Events = [*(event for event in events if isinstance(event, Read)), *earlier.unmet.values()]
    return Resumed(table.plan.trim(row), start, kept, left_filter=left_filter)


def read_again(turn: Turn, rows: Rows, key: str, value: Any, cursor: str) -> Any:
    """For `fresh=True`: returns the row as it is at this moment, or why it is passed over."""
    if type(value) in (Resumed, PassedOver, BadItem):
        return value
    home = rows.home(key, cursor)
    if (table := table_at(turn.scope, rows, home)) is None or home is None:
        raise SetupError(
            "fresh=True reads each row again by its key, so it needs ctx.job.each, or table_rows as it is."
        )
    if (row := read_row(table.plan.target, table.describe(home[1])[1])) is None:
        return PassedOver.DELETED
    return table.plan.trim(row) if matches(table.plan.terms, row) else PassedOver.NO_LONGER_MATCHES
