"""What a history's writes did to the app's rows, and how a row would look without them."""

from __future__ import annotations

from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from decimal import Decimal
from math import inf

from msgspec import Struct

from eachturn._model.app import Row
from eachturn._model.encoding.values import unpack
from eachturn._model.journal import UNKNOWN, Act, Change, Result, value_digest


class Hidden(Struct, frozen=True):
    """A row with the history's own writes taken out. `knows` is false of a column whose old value was never read."""

    row: Row | None
    knows: Callable[[str], bool] = lambda column: True


class _RowWrites:
    """A history's writes to one row, indexed so that a row which is written n times is retried in about n steps."""

    def __init__(self) -> None:
        self.acts: dict[int, Act] = {}
        # Each change with its act's number, newest first.
        self.changes: list[tuple[Change, int]] = []
        # The numbers of the acts that may be unmet, that create or delete the row, and that are not plain updates.
        self.waiting: dict[int, None] = {}
        self.replacing: set[int] = set()
        self.not_plain: set[int] = set()
        # The number of the oldest change to each column.
        self.oldest: dict[str, int] = {}

    def note(self, act: Act, row: str) -> None:
        known = self.acts[act.number].changes if act.number in self.acts else ()
        if act.changes[: len(known)] != known:
            self.changes, known = [one for one in self.changes if one[1] != act.number], ()
        self.acts[act.number], self.waiting[act.number] = act, None
        if not act.plain:
            self.not_plain.add(act.number)
        for change in act.changes[len(known) :]:
            if change.row == row:
                insort(self.changes, (change, act.number), key=lambda one: -one[0].number)
                self.oldest |= {name: min(change.number, self.oldest.get(name, change.number)) for name in change.after}
                if change.action != "update":
                    self.replacing.add(act.number)


class OwnWrites:
    def __init__(self, is_unmet: Callable[[int], bool]) -> None:
        self._is_unmet = is_unmet
        self._by_row: dict[str, _RowWrites] = defaultdict(_RowWrites)
        # The rows and columns in which the function was shown a write of its own that could not be undone.
        self._seen_unhidden: set[tuple[str, str]] = set()
        # Those that were read with nothing hidden: with live=True, by a source, or in every_turn.
        self._seen_live: set[tuple[str, str]] = set()
        # The refresh tokens that this call of the function has been given in place of older ones.
        self._new_tokens: list[str] = []

    def note(self, act: Act) -> None:
        for row in dict.fromkeys(change.row for change in act.changes):
            self._by_row[row].note(act, row)

    def _newest_first(self, row: str) -> Iterator[tuple[Change, Act, bool]]:
        """Each change to the row, with its act and whether it was certainly applied."""
        writes = self._by_row.get(row) or _RowWrites()
        for change, number in writes.changes:
            if (act := writes.acts[number]).may_be_made:
                is_under_way = act.result is Result.REMAKING and change.number == act.changes[-1].number
                yield change, act, act.result is not None and not is_under_way

    def has_unmet(self, row: str) -> bool:
        writes = self._by_row.get(row)
        while writes and writes.waiting:
            number = next(reversed(writes.waiting))
            if writes.acts[number].may_be_made and self._is_unmet(number):
                return True
            writes.waiting.popitem()
        return False

    def unmet_in(self, table: str, rows: Iterable[str] | None = None) -> dict[str, str]:
        """The packed key of each row of a table, or of each of `rows`, that has a write which is still to be met."""
        changes = (next(self._newest_first(row))[0] for row in rows or self._by_row if self.has_unmet(row))
        return {change.row: change.key for change in changes if change.table == table}

    def hide(self, row: str, values: Row | None, shown: Collection[str] | None = None) -> Hidden:
        """Returns a row for the function to see: as it would be without the writes that are still to be met."""
        hidden, kept = self._without(row, values, self._is_unmet)
        self._seen_unhidden |= {(row, column) for column in kept if shown is None or column in shown}
        return hidden

    def saw_live(self, row: str, shown: Collection[str] | None) -> None:
        """The function has read a row with nothing hidden, so what it now writes there may build on its own writes."""
        if self.has_unmet(row):
            self._seen_live |= {(row, name) for name in self._by_row[row].oldest if shown is None or name in shown}

    def saw_elsewhere(self, change: Change, shown: Collection[str] | None) -> None:
        """Other code has read a row with nothing hidden. An update that read no row itself may build on that."""
        if not change.known:
            self._seen_live |= {(change.row, name) for name in change.after if shown is None or name in shown}

    def got_token(self, token: str) -> None:
        """A refresh token has been replaced. It was rightly read live, and its successor must be stored over it."""
        self._new_tokens.append(token)

    def holds_new_token(self, value: object) -> bool:
        return any(token and token in str(value) for token in self._new_tokens)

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
        writes = self._by_row.get(row) or _RowWrites()
        may_be_replaced = any(map(is_hidden, writes.replacing))
        for change, act, is_certain in self._newest_first(row):
            undecided = (number for name, number in writes.oldest.items() if name not in settled and name not in kept)
            if not may_be_replaced and change.number < min(undecided, default=inf):
                break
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
        """Whether a retry that has met an update would overwrite nothing by giving one of its columns a new value.

        That is so if the column still holds the history's own value, and each read that hides such values could do so.
        A column of the loop's filter is written whoever changed it. No column is written over a later write that will
        not be made again, such as an `Add`.
        """
        if self._last_to(row, values, column) is None:
            return is_filtered
        if (row, column) in self._seen_unhidden and not is_filtered:
            return False
        own, writes = max((one.number for one in act.changes if one.row == row), default=0), self._by_row[row]
        others = (writes.acts[number] for number in writes.not_plain)
        changes = (one for other in others if other.may_be_made and not other.plain for one in other.changes)
        return not any(one.row == row and one.number > own and column in one.after for one in changes)

    def may_build_on_itself(self, row: str, column: str, value: object) -> bool:
        """Whether a column's new value may have been worked out from a live read of the history's own write.

        A value that may hold a new refresh token, perhaps encrypted, is exempt. A number cannot hold one.
        """
        may_be_token = bool(self._new_tokens) and not isinstance(value, int | Decimal)
        return (row, column) in self._seen_live and not may_be_token

    def is_last_on(self, act: Act, row: str) -> bool:
        """Whether no other write of the history has touched the row's columns since this one."""
        for change, other, is_certain in self._newest_first(row):
            if other.number == act.number:
                return is_certain
            if any(change.after.keys() & own.after.keys() for own in act.changes):
                return False
        return True
