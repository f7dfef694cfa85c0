"""What a history's writes did to the app's rows, and how a row would look without them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from msgspec import Struct

from eachturn._model.app import Row
from eachturn._model.encoding.values import unpack
from eachturn._model.journal import UNKNOWN, Act, Change, Result, value_digest


class Hidden(Struct, frozen=True):
    """A row with the history's own writes taken out. `knows` is false of a column whose old value was never read."""

    row: Row | None
    knows: Callable[[str], bool] = lambda column: True


class OwnWrites:
    def __init__(self, is_unmet: Callable[[int], bool]) -> None:
        self._is_unmet = is_unmet
        self._by_row: dict[str, dict[int, Act]] = defaultdict(dict)
        # The rows and columns that the function has seen with one of its own writes in them.
        self._seen_unhidden: set[tuple[str, str]] = set()
        # Those that it has seen so by a read with live=True.
        self._seen_live: set[tuple[str, str]] = set()
        # The refresh tokens that this call of the function has been given in place of older ones.
        self._new_tokens: list[str] = []

    def note(self, act: Act) -> None:
        for change in act.changes:
            self._by_row[change.row][act.number] = act

    def _newest_first(self, row: str) -> list[tuple[Change, Act, bool]]:
        """Each change to the row, with its act and whether it was certainly applied."""
        changes = [
            (change, act, act.result is not None and not (act.result is Result.REMAKING and change is act.changes[-1]))
            for act in self._by_row.get(row, {}).values()
            for change in act.changes
            if act.may_be_made and change.row == row
        ]
        return sorted(changes, key=lambda one: -one[0].number)

    def has_unmet(self, row: str) -> bool:
        return any(act.may_be_made and self._is_unmet(act.number) for act in self._by_row.get(row, {}).values())

    def unmet_in(self, table: str, rows: Iterable[str] | None = None) -> dict[str, str]:
        """The packed key of each row of a table, or of each of `rows`, that has a write which is still to be met."""
        changes = (self._newest_first(row)[0][0] for row in rows or self._by_row if self.has_unmet(row))
        return {change.row: change.key for change in changes if change.table == table}

    def hide(self, row: str, values: Row | None, shown: Collection[str] | None = None) -> Hidden:
        """Returns a row for the function to see: as it would be without the writes that are still to be met."""
        hidden, kept = self._without(row, values, self._is_unmet)
        self._seen_unhidden |= {(row, column) for column in kept if shown is None or column in shown}
        return hidden

    def saw_live(self, row: str) -> None:
        """The function has read a row with nothing hidden, so what it now writes there may build on its own writes."""
        for act in self._by_row.get(row, {}).values():
            if act.may_be_made and self._is_unmet(act.number):
                self._seen_live |= {(row, column) for one in act.changes if one.row == row for column in one.after}

    def saw_elsewhere(self, act: Act, rows: Collection[str]) -> None:
        """Other code has read `rows` with nothing hidden. An update that read no row itself may build on those."""
        for change in act.changes:
            if change.row in rows and not change.known:
                self._seen_unhidden |= {(change.row, column) for column in change.after}

    def got_token(self, token: str) -> None:
        """A refresh token has been replaced. It was rightly read live, and its successor must be stored over it."""
        self._seen_live.clear()
        self._new_tokens += [token] if token else []

    def holds_new_token(self, value: object) -> bool:
        return any(token in str(value) for token in self._new_tokens)

    def hide_all(self, row: str, values: Row | None, *, unapplied: Act | None = None) -> Hidden:
        """Returns a row as the other writers have left it. `unapplied` is a write that is known not to be in it."""
        return self._without(row, values, lambda number: True, unapplied)[0]

    def _without(
        self, row: str, values: Row | None, is_hidden: Callable[[int], bool], unapplied: Act | None = None
    ) -> tuple[Hidden, set[str]]:
        """Undoes the changes, newest first. Also returns the columns in which one could not be undone."""
        values = values and dict(values)
        settled: set[str] = set()
        kept: set[str] = set()
        unknown: set[str] = set()
        only: Collection[str] | None = None
        for change, act, is_certain in self._newest_first(row):
            if unapplied and act.number == unapplied.number:
                continue
            if not is_hidden(act.number):
                if change.action != "update":
                    break
                settled |= change.after.keys()
            elif change.action == "create":
                values = None
            elif change.action == "delete":
                if values is None:
                    values, only = unpack(change.before) or None, change.known
            elif values is not None:
                before = unpack(change.before)
                for column in change.after.keys() - settled - kept:
                    if change.after[column] not in (UNKNOWN, value_digest(values, column)):
                        # Another writer has changed the column since, unless this change was never applied.
                        kept |= {column} if is_certain else set()
                    elif column not in (change.known or ()):
                        kept.add(column)
                        unknown.add(column)
                    elif column in before:
                        values[column] = before[column]
                    else:
                        values.pop(column, None)
        return Hidden(values, lambda column: column not in unknown and (only is None or column in only)), kept

    def _last_to(self, row: str, values: Row, column: str) -> Act | None:
        """The act whose value the column holds, or None if another writer has changed it since."""
        for change, act, is_certain in self._newest_first(row):
            if change.after.get(column) in (UNKNOWN, value_digest(values, column)):
                return act
            if column in change.after and is_certain:
                break
        return None

    def may_write_again(self, act: Act, row: str, values: Row, column: str, *, is_filtered: bool) -> bool:
        """Whether a retry that has met an update may give one of its columns the new value.

        It may if the column still holds the history's own value and the function did not see that value. A column of
        the loop's filter is written whoever changed it. No column is written over a later write that will not be
        made again, such as an `Add`.
        """
        if self._last_to(row, values, column) is None:
            return is_filtered
        own = max((one.number for one in act.changes if one.row == row), default=0)
        later = (
            other for change, other, _ in self._newest_first(row) if change.number > own and column in change.after
        )
        return all(other.plain for other in later) and (is_filtered or not self.was_seen(row, column))

    def was_seen(self, row: str, column: str) -> bool:
        """Whether the function has read a column without hiding a write to it that it had yet to come to."""
        return (row, column) in self._seen_unhidden or (row, column) in self._seen_live

    def is_last_on(self, act: Act, row: str) -> bool:
        """Whether no other write of the history has touched the row's columns since this one."""
        for change, other, is_certain in self._newest_first(row):
            if other.number == act.number:
                return is_certain
            if any(change.after.keys() & own.after.keys() for own in act.changes):
                return False
        return True
