"""The acts of a function's earlier calls, for when it runs on fresh data and they must be known by their identity."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from eachturn._model.app import Row
from eachturn._model.encoding.values import unpack
from eachturn._model.journal import WRITE, Act, Change

_ABSENT = object()


class CannotTell(Exception):
    """An act may or may not be one that was made before."""


class Earlier:
    def __init__(self, acts: Iterable[Act], *, in_row: bool) -> None:
        self._in_row = in_row
        # Those that this call has not met yet, in the order they were made.
        self.unmet = dict(enumerate(acts))
        self._by_destination: dict[str, list[int]] = defaultdict(list)
        self._by_row: dict[str, list[int]] = defaultdict(list)
        # The contents of those that were paired with an act that says something else.
        self.guessed: set[str] = set()
        for number, act in self.unmet.items():
            self._by_destination[act.to].append(number)
            for change in act.changes:
                self._by_row[change.row].append(number)

    def take(self, act: Act) -> Act | None:
        """Returns the earlier act that `act` is, or None for a new one."""
        alike = [n for n in self._by_destination.get(act.to, ()) if n in self.unmet and _may_be(self.unmet[n], act)]
        for matches in (_is_equal, _has_same_outline, _has_same_cause):
            found = [number for number in alike if matches(self.unmet[number], act)]
            for number in found:
                if _is_for_same_item(self.unmet[number], act):
                    if matches is not _is_equal:
                        self.guessed.add(self.unmet[number].content)
                    return self.unmet.pop(number)
            # The second case: an act that was taken for this one a moment ago was another after all.
            if self._in_row and (any(self.unmet[n].may_be_made for n in found) or act.content in self.guessed):
                raise CannotTell
        for number, other in self.unmet.items() if act.resembles else ():
            if other.may_be_made and _may_be(other, act):
                resembles = not set(other.resembles).isdisjoint(act.resembles)
                if self._in_row and (resembles or (other.to, other.context) == (act.to, act.context)):
                    raise CannotTell
                if resembles and _is_for_same_item(other, act):
                    return self.unmet.pop(number)
        return None

    def take_block(self, block: str) -> list[Act]:
        return [self.unmet.pop(number) for number, act in list(self.unmet.items()) if block in act.blocks]

    def changing(self, identity: str) -> list[Act]:
        """The writes to one row that this call has yet to meet."""
        return [self.unmet[number] for number in self._by_row.get(identity, ()) if number in self.unmet]

    def forget_reverted(self, identity: str, row: Row) -> None:
        """Drops the plain writes to a row whose columns have since been put back, so that they are made again."""
        numbers = [number for number in self._by_row.get(identity, ()) if number in self.unmet]
        first: Row = {}
        for change in (change for number in numbers for change in self.unmet[number].changes if change.row == identity):
            first = _values(change, change.before) | first
        reverted = {name for name, value in first.items() if row.get(name, _ABSENT) == value}
        for number in numbers:
            act = self.unmet[number]
            if act.plain and any(change.action != "update" or reverted & set(change.columns) for change in act.changes):
                del self.unmet[number]


def without_changes(acts: list[Act], identity: str, row: Row | None) -> Row | None:
    """Takes the acts' writes back out of a row. A column that another writer has changed since is left as it is."""
    for change in reversed([one for act in acts if act.may_be_made for one in act.changes if one.row == identity]):
        if change.action == "create":
            row = None
        elif change.action == "delete":
            row = row or unpack(change.before) or None
        elif row is not None:
            before, after = _values(change, change.before), _values(change, change.after)
            row = row | {name: before[name] for name in after if row.get(name, _ABSENT) == after[name]}
            row = {name: value for name, value in row.items() if value is not _ABSENT}
    return row


def _values(change: Change, text: str) -> Row:
    values = unpack(text)
    return {name: values.get(name, _ABSENT) for name in change.columns}


def _may_be(earlier: Act, act: Act) -> bool:
    # Two with_idempotency keys say that the acts differ. Adding or removing a block says nothing.
    if earlier.blocks and act.blocks and earlier.blocks[-1] != act.blocks[-1]:
        return False
    return act.kind != WRITE or (earlier.loops == act.loops and (not earlier.carried or earlier.listed == act.listed))


def _is_equal(earlier: Act, act: Act) -> bool:
    return earlier.content == act.content


def _has_same_outline(earlier: Act, act: Act) -> bool:
    return earlier.may_be_made and bool(act.outline) and earlier.outline == act.outline


def _has_same_cause(earlier: Act, act: Act) -> bool:
    """The function has seen just what it saw before, so only a clock or chance can have changed the act."""
    resembles = not set(earlier.resembles).isdisjoint(act.resembles)
    return earlier.may_be_made and resembles and bool(act.context) and earlier.context == act.context


def _is_for_same_item(earlier: Act, act: Act) -> bool:
    """A function that works through a list may make equal acts for each of its rows."""
    speaks_for_itself = earlier.content == act.content and (act.plain or (act.kind != WRITE and not act.pays))
    return speaks_for_itself or bool(act.marks) or not (earlier.item and act.item) or earlier.item == act.item
