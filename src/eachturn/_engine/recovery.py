"""Taking up a row that has acted before: replayed after a break, or re-read and retried after a failure."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from eachturn._engine.history import History, for_replay, for_retry
from eachturn._engine.members import BatchInFlight, left_by
from eachturn._engine.own_writes import Hidden
from eachturn._engine.scope import LoopTable, Rows, RowScope
from eachturn._engine.sources import BadItem, Entry, LeftFailed
from eachturn._engine.tape import load
from eachturn._engine.turn import Turn
from eachturn._model.app import Row
from eachturn._model.encoding.codec import from_json
from eachturn._model.encoding.values import fingerprint
from eachturn._model.journal import Start, StoredRow
from eachturn._model.run import PassedOver
from eachturn.errors import RowDiverged, SetupError


class Resumed(Struct, frozen=True):
    """Stands in an entry for a row with a history. With `failure`, its function is not called."""

    value: Any
    history: History
    home: tuple[str, str] | None = None
    cursor: str = ""
    failure: Exception | None = None


class ResumedBatch(Struct, frozen=True):
    """Stands in an entry for a batch with a history. It has a value for each member, or None for one that has left."""

    key: str
    batch: BatchInFlight
    values: list[Any]
    history: History


def batch_in_flight(turn: Turn, rows: Rows, stored: StoredRow, revive: Callable[[str], Any]) -> ResumedBatch | None:
    """Takes up a batch that an earlier turn left. None means that it had made nothing, and is to be formed anew."""
    start, events = load(turn.runtime, stored)
    assert start is not None
    history = turn.journal.new_history((replayed := for_replay(events)) or for_retry(events))
    batch = BatchInFlight(start.members, start.table)
    if not replayed and (table := rows.table_at(batch.home(0)) if batch.table else None):
        return ResumedBatch(start.key, batch, reread_members(table, batch, history), history)
    with suppress(ValueError):
        values = revive(start.value or "")
        if replayed:
            history.open(start)
        return ResumedBatch(start.key, batch, values, history)
    if not has_acted(history):
        turn.journal.drop(start.key)
        turn.progress.progressed = True
        return None
    history.fail(RowDiverged("The batch broke off, and its items could not be kept. To finish it, send retry_failed."))
    return ResumedBatch(start.key, batch, [None] * len(batch.members), history)


def reread_members(table: LoopTable, batch: BatchInFlight, history: History) -> list[Any]:
    """Returns a batch's rows as `reread` gives them. Those that it does not give leave the batch."""
    values: list[Any] = [None] * len(batch.members)
    for number, home, stored in _members_now(table, batch):
        found = reread(table, home, history, stored)
        if isinstance(found, PassedOver):
            batch.leave(number, left_by(found))
        elif found.failure:
            batch.leave(number, left_by(found.failure))
        else:
            values[number] = found.value
    return values


def _members_now(table: LoopTable, batch: BatchInFlight) -> Iterator[tuple[int, tuple[str, str], Row | None]]:
    homes = {number: home for number in batch.remaining() if (home := batch.home(number))}
    return zip(homes, homes.values(), table.current([home[1] for home in homes.values()]), strict=True)


def with_unfinished(
    turn: Turn, rows: Rows, entries: Iterator[Entry], revive: Callable[[str], Any]
) -> Generator[Entry, None, None]:
    """Yields the rows that an earlier turn left in flight, and then the source's own entries."""
    # The source is started first, since a job's generator may set up what its function uses.
    first = list(islice(entries, 1))
    waiting: dict[str, tuple[Start, History]] = {}
    for stored in list(turn.journal.unfinished.values()):
        start, events = load(turn.runtime, stored)
        assert start is not None
        history = turn.journal.new_history((replayed := for_replay(events)) or for_retry(events))
        if replayed:
            history.open(start)
            with suppress(ValueError):
                yield start.key, Resumed(revive(start.value or ""), history), None
                continue
        if (table := rows.table_at(start.home)) and start.home:
            found = _from_table(table, start, history)
            is_gone = found is PassedOver.DELETED and history.has_written_sql
            yield start.key, as_first_read(turn, start, history, revive) if is_gone else found, None
        else:
            waiting[start.key] = start, history
    for key, value, cursor in chain(first, entries):
        if key in waiting:
            _, history = waiting.pop(key)
            if type(value) is LeftFailed:
                # The older history that the failed row holds lacks what this run has made since.
                value = Resumed(None, history, failure=_lost())
            else:
                value = _met_again(value.value if type(value) is Resumed else value, history)
        yield key, value, cursor
    for key, (start, history) in waiting.items():
        yield key, as_first_read(turn, start, history, revive) if has_acted(history) else PassedOver.NOT_IN_SOURCE, None


def as_first_read(turn: Turn, start: Start | None, history: History, revive: Callable[[str], Any]) -> Resumed:
    """Returns a row that has acted and can no longer be found, as its history kept it. It fails if that kept none."""
    if start is not None and start.value is not None:
        with suppress(ValueError):
            row = Resumed(revive(start.value), history, start.home, start.cursor)
            turn.scope.warn(
                "Rows that had written or made a call are no longer in their source, so they were run as they were "
                "first read. Anything that was mended in them since was not seen."
            )
            return row
    return Resumed(None, history, failure=_lost())


def has_acted(history: History) -> bool:
    return any(act.may_be_made for act in history.acts())


def _lost() -> RowDiverged:
    return RowDiverged("The item had acted, and its source no longer gives it. Finish it by hand, and dismiss it.")


def _from_table(table: LoopTable, start: Start, history: History) -> Resumed | PassedOver:
    assert start.home is not None
    (stored,) = table.current([start.home[1]])
    if history.start is None:
        found = reread(table, start.home, history, stored)
        return replace(found, cursor=start.cursor) if isinstance(found, Resumed) else found
    row = history.hide(table.row_at(start.home[1]), stored, table.columns).row
    return _met_again(row and table.trim(row), history)


def _met_again(value: Any, history: History) -> Resumed:
    """A row that was too large to keep is replayed only if it is as it was."""
    start = history.start
    changed = start is not None and start.value is None and start.digest not in (None, digest_of(value))
    said = "The row was too large to keep in the journal, and has changed since. To finish it, send retry_failed."
    return Resumed(value, history, failure=RowDiverged(said) if changed else None)


def digest_of(value: Any) -> str | None:
    try:
        return fingerprint(value)
    except ValueError:
        return None


def reread(table: LoopTable, home: tuple[str, str], history: History, stored: Row | None) -> Resumed | PassedOver:
    """Returns a row as it is now, less its own earlier writes, unless another writer has taken it out of the filter."""
    hidden = history.hide(row := table.row_at(home[1]), stored, table.columns)
    if hidden.row is None:
        changes = (change for act in history.acts() if act.may_be_made for change in act.changes)
        if not any(change.action == "delete" and change.row == row for change in changes):
            return PassedOver.DELETED
        # Release 0.2.0 kept no copy of a large row that its function deleted.
        said = "The row's function deleted the row, and too little of it was kept to run it again."
        return Resumed(None, history, home, failure=RowDiverged(f"{said} Finish it by hand, and dismiss it."))
    # A row that has made a call is still run, since the webhook of its own payment may have taken it out of the filter.
    has_called = any(act.is_call and act.may_be_made for act in history.acts())
    if not (table.in_filter(hidden) or has_called or history.has_written_sql):
        return PassedOver.NO_LONGER_MATCHES
    return Resumed(table.trim(hidden.row), history, home)


def require_in_filter(scope: RowScope) -> None:
    """Reads a row again, and stops it if another writer has deleted it or taken it out of its filter or query."""
    if (table := scope.table) and (batch := scope.batch):
        own_writes, gone = scope.history.own_writes, {}
        has_written = any(act.changes for act in scope.history.acts())
        for number, at, stored in _members_now(table, batch):
            hidden = own_writes.hide_all(table.row_at(at[1]), stored) if has_written else Hidden(stored)
            if number not in batch.failed and not table.in_filter(hidden):
                gone[number] = PassedOver.NO_LONGER_MATCHES if hidden.row else PassedOver.DELETED
        if gone:
            raise scope.leave_out(gone)
    elif table and (home := scope.home):
        hidden = scope.history.own_writes.hide_all(table.row_at(home[1]), table.current([home[1]])[0])
        if not table.in_filter(hidden):
            raise scope.leave_to_other_writer(PassedOver.NO_LONGER_MATCHES if hidden.row else PassedOver.DELETED)
    else:
        require_in_query(scope)


def require_in_query(scope: RowScope) -> None:
    """Before a new act: passes over a row of `sql_rows` that its query no longer gives.

    Nothing can be hidden from SQL. So once the row has made a call or written to a database, it may itself be why the
    query does not give it, and it is no longer asked for.
    """
    history = scope.history
    if not (scope.step and (still_gives := scope.step.rows.gauge.still_gives) and history.start):
        return
    others = (act for act in history.acts() if act.number != history.met[-1].number)
    if any(act.may_be_made and (act.is_call or act.shows_in) for act in others):
        return
    if batch := scope.batch:
        cursors = {number: batch.members[number].cursor for number in batch.remaining() if number not in batch.failed}
        if gone := [number for number, cursor in cursors.items() if cursor and not still_gives(from_json(cursor))]:
            raise scope.leave_out(dict.fromkeys(gone, PassedOver.NO_LONGER_MATCHES))
    elif history.start.cursor and not still_gives(from_json(history.start.cursor)):
        raise scope.leave_to_other_writer(PassedOver.NO_LONGER_MATCHES)


def read_again(rows: Rows, key: str, value: Any, cursor: str) -> Any:
    """For `fresh=True`: returns the row as it is at this moment, or why it is passed over."""
    if type(value) in (Resumed, PassedOver, BadItem):
        return value
    home = rows.home(key, cursor)
    if home is None or (table := rows.table_at(home)) is None:
        raise SetupError(
            "fresh=True reads each row again by its primary key, so it needs ctx.job.each, or table_rows as it is."
        )
    if (row := table.current([home[1]])[0]) is None:
        return PassedOver.DELETED
    return table.trim(row) if table.in_filter(Hidden(row)) else PassedOver.NO_LONGER_MATCHES
