"""What `batches` and its loop tell each other, so that a batch keeps its members when the source changes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from copy import deepcopy
from typing import Any

from msgspec import Struct

from eachturn._model.encoding.codec import digest, to_json, to_whole_json


def member_mark(within: tuple[Any, ...], identity: Any) -> str:
    """A short digest of an item's identity, and of those of its outer items under `nested`. It is stored."""
    return digest(to_json([*within, identity], sort_keys=True))[:16]


def is_batches_cursor(cursor: Any) -> bool:
    return isinstance(cursor, dict) and cursor.keys() == {"$id", "after"}


class Members(Struct, frozen=True):
    """The stored record of one batch. `name` is its cursor's "$id" and `end` its last item's cursor, both as JSON.

    A batch that `batch_size=` formed has neither, and its marks are those of its members' keys.
    """

    key: str
    name: str
    end: str
    marks: list[str]
    # For members that are known only by an index: a digest of each, which shows if another item has taken its place.
    contents: list[str] = []


class FormedBatch(Struct, frozen=True):
    """A batch as `batches` has just given it."""

    name: Any
    end: Any
    within: tuple[Any, ...]
    identities: list[Any]
    contents: list[str]
    # Its record, if it was first formed in an earlier turn or run.
    known: Members | None = None
    # False if other items lie among its members and are still to come, so that the loop's cursor must not move.
    moves_cursor: bool = True

    def record(self, key: str) -> Members:
        marks = [member_mark(self.within, one) for one in self.identities]
        return Members(key, to_json(self.name), to_whole_json(self.end), marks, self.contents)

    @property
    def has_other_items(self) -> bool:
        """Whether the index of a member now holds something else than when the batch was formed."""
        if not (self.known and self.known.contents and self.contents):
            return False
        first = dict(zip(self.known.marks, self.known.contents, strict=True))
        now = zip(self.identities, self.contents, strict=True)
        return any(first[member_mark(self.within, identity)] != content for identity, content in now)


class CombinedCursor(dict[str, Any]):
    """A cursor of `batches` or `nested`. It is stored as a plain dict, without `batch`."""

    def __init__(self, fields: dict[str, Any], batch: FormedBatch | None = None) -> None:
        super().__init__(fields)
        self.batch = batch

    def __deepcopy__(self, memo: dict[int, Any]) -> CombinedCursor:
        return CombinedCursor(deepcopy(dict(self), memo), self.batch)


class KnownBatches:
    """Batches that were formed earlier, by their keys and by the marks of their members."""

    def __init__(self, records: Iterable[Members]) -> None:
        self.by_key = {record.key: record for record in records}
        self.by_member = {mark: record for record in self.by_key.values() for mark in record.marks}


class Batching:
    """Shared by a loop and its source. Records are read only once the source has turned out to be `batches`."""

    def __init__(self) -> None:
        # Set by the loop.
        self.readers: list[Callable[[], KnownBatches]] = []
        self.is_retry = False
        # Set by the source: whether it is `batches` or `nested`, and whether its items are batches.
        self.is_combined = False
        self.gives_batches = False
        self._known: list[KnownBatches] = []

    def begin(self) -> bool:
        """Reads the known batches, and returns whether there are any."""
        if not self.gives_batches:
            self.read_records()
            self.is_combined = self.gives_batches = True
        return bool(self._known)

    def read_records(self) -> None:
        self._known = [known for read in self.readers if (known := read()).by_key]

    def owner(self, mark: str) -> Members | None:
        return next((known.by_member[mark] for known in self._known if mark in known.by_member), None)

    def knows(self, key: str) -> bool:
        return any(key in known.by_key for known in self._known)
