"""A batch in flight: the list that its function gets, and what has become of each of its members.

A batch has one history, like a row, and each member is counted by itself. A member ends in one of four ways.

- It is done.
- It is passed over, since another writer took it out of the filter before the batch made a call.
- It fails and is *free*: a retry puts it in a new batch. That is so if the function failed it with `Batch.fail`, or if
  the batch made nothing.
- It fails and is *bound*: it keeps the batch's key, history and guard, and a retry runs it with the others that do.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import Any, TypeVar

from msgspec.structs import replace

from eachturn._engine.history import History
from eachturn._engine.job_errors import explain
from eachturn._model.encoding.codec import cut, digest
from eachturn._model.journal import Left, Member
from eachturn._model.limits import MESSAGE_BYTES
from eachturn._model.run import PassedOver
from eachturn.errors import EachturnError, InvalidValue

T = TypeVar("T")

# A row's key is JSON, and so never starts like this.
_PREFIX = "batch-"
_BATCH_KEY = re.compile(_PREFIX + "[0-9a-f]{20}")


def batch_key(retry: str | None, members: Iterable[Member]) -> str:
    """The key of a new batch, which effect keys hash. It names its retry, whose calls are new ones."""
    return _PREFIX + digest(retry, [member.key for member in members])[:20]


def is_batch_key(key: str) -> bool:
    """It is given uids too, and a row may well be called "batch-12"."""
    return _BATCH_KEY.fullmatch(key) is not None


def left_by(cause: PassedOver | BaseException, *, is_bound: bool = True) -> Left:
    if isinstance(cause, PassedOver):
        return Left(passed_over=cause.value)
    code, message = explain(cause)
    return Left(code=code, message=cut(message, MESSAGE_BYTES), is_bound=is_bound)


class Batch(list[T]):
    """The items that a loop with `batch_size=` gives its function. It is a list, which the function may change."""

    def __init__(self, items: Iterable[T], on_fail: Callable[[int, EachturnError], None]) -> None:
        super().__init__(items)
        self._given, self._on_fail = tuple(self), on_fail

    def fail(self, item: T, message: str, *, code: str = "ITEM_FAILED") -> None:
        """Fails one item, and lets the function go on. The first failure of an item stands.

        This says that the item's work was not done: a retry puts it in a new batch, which makes its calls and emails
        anew. If the batch's call may have worked for the item, raise an error instead.
        """
        if not (isinstance(message, str) and isinstance(code, str) and code):
            raise InvalidValue('Give Batch.fail a message and a code as text, as in fail(item, "It has no price.").')
        places = self._places.get(id(item)) or [n for n, one in enumerate(self._given) if one == item]
        if len(places) != 1:
            fault = "equals several of its items" if places else "is not one of its items"
            raise InvalidValue(
                f"Batch.fail was given a value that {fault}. Give the item itself, and if items can be equal, have "
                "the source yield each with its id."
            )
        self._on_fail(places[0], EachturnError(message, code=code))

    @cached_property
    def _places(self) -> dict[int, list[int]]:
        places: dict[int, list[int]] = {}
        for number, item in enumerate(self._given):
            places.setdefault(id(item), []).append(number)
        return places


def is_reordered(batch: Batch[Any]) -> bool:
    """Whether the list is as long as it was, and the function has moved one of its items to another's place."""
    return len(batch) == len(batch._given) and any(
        now is not first and id(now) in batch._places for now, first in zip(batch, batch._given, strict=True)
    )


class BatchInFlight:
    """Members are known by their places in `members`. `table` is the source of their rows, if they are a table's."""

    def __init__(self, members: Iterable[Member], table: str | None) -> None:
        self.members, self.table = list(members), table
        # Each member's uid, once one has been asked for.
        self.uids: list[str] = []
        # The members that the function was given in this call, in order.
        self.given: list[int] = []
        # What the function has failed, and which of those before it came to any call.
        self.failed: dict[int, EachturnError] = {}
        self.failed_before_call: set[int] = set()
        # Under `collect=True`: the line that keeps each member's value.
        self.collected: dict[int, str | None] = {}
        # The members that the batch's guard covers, once it is known that those are not all.
        self.unfinished: list[int] | None = None
        # For each member that is a table's row: its place, by what a history's changes know the row by.
        self.by_row: dict[str, int] | None = None

    def remaining(self) -> list[int]:
        return [number for number, member in enumerate(self.members) if member.left is None]

    def guarded(self) -> list[int]:
        if self.unfinished is not None:
            return self.unfinished
        return [number for number, member in enumerate(self.members) if member.left is None or member.left.is_bound]

    def home(self, number: int) -> tuple[str, str] | None:
        member = self.members[number]
        return (self.table, member.key_in_table or member.key) if self.table else None

    def leave(self, number: int, left: Left) -> None:
        self.members[number] = replace(self.members[number], left=left)

    def for_function(self, values: list[Any], has_called: Callable[[], bool]) -> Batch[Any]:
        self.given, self.failed, self.failed_before_call, self.collected = self.remaining(), {}, set(), {}

        def on_fail(place: int, error: EachturnError) -> None:
            if self.failed.setdefault(number := self.given[place], error) is error and not has_called():
                self.failed_before_call.add(number)

        return Batch((values[number] for number in self.given), on_fail)

    def is_bound(self, number: int, history: History | None, *, has_raised: bool) -> bool:
        """Whether a member that did not get done must be retried with the batch's history."""
        made = [act for act in history.acts() if act.may_be_made] if history else []
        if (left := self.members[number].left) is not None:
            return left.is_bound and bool(made)
        if not (history and made and has_raised):
            return False
        # Leaving out an item that was failed before the calls changes none of them, if the function came to them all.
        met = {act.number for act in history.met}
        return number not in self.failed_before_call or any(act.is_call and act.number not in met for act in made)
