"""Where a step's rows come from."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterable
from contextlib import suppress
from itertools import chain, islice
from typing import Any, Protocol

import msgspec

from eachturn._engine.job_errors import explain, raised_by_job
from eachturn._engine.scope import LoopTable, Rows, current
from eachturn._model.app import Row
from eachturn._model.batches import Batching, CombinedCursor, FormedBatch
from eachturn._model.encoding.codec import from_json, is_packed, jsonable, to_json, to_whole_json, to_wire
from eachturn._model.encoding.sets import with_sorted_sets
from eachturn._model.encoding.values import as_key, fingerprint
from eachturn._model.entries import StoredFailure
from eachturn._model.limits import CURSOR_BYTES, MAX_PAGE_SIZE, TABLE_CURSOR_BYTES
from eachturn._model.sources import ID, SKIP, Gauge, asking, identity, is_index
from eachturn.errors import EachturnError, InvalidCursor, InvalidValue, SetupError, Signal, StopRun

# A row's key, its value and the cursor after it. With no key, the source only moved on without finding a row.
# With no cursor, the row is out of the source's order: it comes from the journal, or is a batch that is given early.
Entry = tuple[str | None, Any, str | None]
Enumerator = Callable[[Any], Iterable[tuple[Any, Any]]]

_MAX_KEY_PARTS = 20
_REMEMBERED = 20_000
# A number of fewer digits is exact in a float, and so anywhere that it is stored or shown.
_SURE_DIGITS = 16


class BadItem(msgspec.Struct, frozen=True):
    """Stands in an entry for an item that fails before its function is called."""

    error: Exception


class LeftFailed(msgspec.Struct, frozen=True):
    """Stands in a retry's entry for a failed row that is not run. It stays failed, for a later retry to find."""

    row: StoredFailure


class Source(Rows, Protocol):
    """Keys and cursors are JSON text."""

    @property
    def identity(self) -> str:
        """What a cursor is bound to."""

    @property
    def filters(self) -> str | None: ...

    @property
    def order(self) -> str | None: ...

    def begin(self) -> str | None:
        """The cursor before the first row."""

    def entries(self, cursor: str | None) -> Generator[Entry, None, None]: ...


class OpenedTables:
    """The tables that `table_rows` has begun to read in this turn, and the row that it gave last."""

    last_row: Row | None = None

    def __init__(self) -> None:
        self.by_identity: dict[str, LoopTable] = {}
        # The source and cursor of the last rows given, by their identity. `batches` and `nested` hide these.
        self.given: OrderedDict[tuple[str, str], tuple[LoopTable, str]] = OrderedDict()

    def note(self, table: LoopTable, where: tuple[str, str], at: str, row: Row) -> None:
        self.last_row, self.given[where] = row, (table, at)
        if len(self.given) > MAX_PAGE_SIZE:
            self.given.popitem(last=False)


def circling(step: str) -> StopRun:
    """The error for a cursor that recurs. It stops the run at once, since each attempt would repeat the items."""
    return StopRun(
        f"Step {step!r} yielded the cursor it already had, so its source is going round in a circle or ignores the "
        "cursor that it is given. Start after that cursor, and yield a new one for each item. Then resume.",
        code=InvalidCursor.code,
    )


def place_key(cursor: str) -> str:
    """The key of an item for which `key=` gave none: its cursor, wrapped so that it differs from any real key."""
    return to_json({"at": identity(from_json(cursor))}, sort_keys=True)


class _Recent:
    """Remembers the last 20,000 texts at least, in memory that does not grow with the step."""

    def __init__(self, first: list[str | None]) -> None:
        self._new: set[int] = set(map(hash, first))
        self._old: set[int] = set()

    def has_seen(self, text: str) -> bool:
        if (mark := hash(text)) in self._new or mark in self._old:
            return True
        if len(self._new) == _REMEMBERED:
            self._old, self._new = self._new, set()
        self._new.add(mark)
        return False


class Items:
    """A source of the job's own: `enumerator(cursor)` yields `(item, new_cursor)`."""

    identity = "the job's own source"
    filters = None
    order = None

    def __init__(self, step: str, enumerator: Enumerator, key: Callable[[Any], Any] | None) -> None:
        self.label = f"step {step}"
        self.gauge = Gauge()
        self.batching = self.gauge.batching = Batching()
        # The key and the batch of the last entry, if the source is `batches`.
        self._last_batch: tuple[str | None, FormedBatch] | None = None
        self._step = step
        self._enumerator = enumerator
        self._key = key
        self.is_keyed = key is not None
        # Whether the items are the very rows that `table_rows` gave, so that each can be read again by its key.
        self._gives_table_rows = False
        self._tables: dict[str, LoopTable] = {}

    def begin(self) -> str | None:
        return None

    def entries(self, cursor: str | None) -> Generator[Entry, None, None]:
        opened = current().turn.state(OpenedTables)
        self._tables = opened.by_identity = {}
        opened.given.clear()
        pairs = self._enumerator(from_json(cursor))
        if hasattr(pairs, "fetchone"):
            raise SetupError(
                f"The source of step {self._step!r} returned a query's result, which has no cursor to resume from. "
                "Return sql_rows(connection, query, key=..., cursor=cursor) instead."
            )
        if not isinstance(pairs, Iterable):
            raise SetupError(
                f"The source of step {self._step!r} returned a {type(pairs).__name__}. "
                "Return an enumerator, or yield (item, new_cursor) pairs."
            )
        encode, met, keys = self._encode, _Recent([cursor]), _Recent([])
        with asking(rest := iter(pairs), self.gauge):
            first = list(islice(rest, 1))
        for pair in chain(first, rest):
            if not isinstance(pair, tuple) or len(pair) != 2:
                raise SetupError(
                    f"The source of step {self._step!r} yielded a {type(pair).__name__}. "
                    "Yield a tuple of two: (item, new_cursor)."
                )
            item, after = with_sorted_sets(pair[0]), pair[1]
            batch = None
            if type(after) is CombinedCursor:
                batch, after, self.batching.is_combined = after.batch, dict(after), True
            text = encode(after, "cursor")
            if after is None or text == cursor:
                raise InvalidCursor(
                    f"Step {self._step!r} yielded the cursor {'None' if after is None else 'it already had'}, so it "
                    "could never resume after that item. Start after the cursor given, and yield a new one each time."
                )
            if met.has_seen(cursor := text):
                raise circling(self._step)
            if item is SKIP:
                yield None, None, text
                continue
            self._gives_table_rows = item is opened.last_row and item is not None
            if batch and batch.known:
                key, item = self._known_batch(batch.known.key, item, text)
                entry: Entry = key, item, text if batch.moves_cursor else None
            elif self._key is not None:
                entry = self._keyed(self._key, item, text, keys)
            elif identity(after) is None:
                raise InvalidCursor(
                    f'Step {self._step!r} yielded a cursor whose "$id" is None. Give each item its own.'
                )
            else:
                is_own_key = not (isinstance(after, dict) or is_packed(text))
                entry = text if is_own_key else encode(identity(after), "key"), item, text
            if batch:
                self._last_batch = entry[0], batch
            yield entry

    def batch_of(self, key: str) -> FormedBatch | None:
        """The batch of the entry that was given last, if that entry has this key."""
        return self._last_batch[1] if self._last_batch and self._last_batch[0] == key else None

    def _known_batch(self, key: str, batch: Any, cursor: str) -> tuple[str | None, Any]:
        """A batch keeps its first key, whichever members are left. Only one that had no usable key gets a new one."""
        if self._key is not None and key == place_key(cursor):
            return self._keyed(self._key, batch, cursor, _Recent([]))[:2]
        return key, batch

    def _keyed(self, identify: Callable[[Any], Any], item: Any, cursor: str, keys: _Recent) -> Entry:
        """An item with no key of its own would be taken for another, so it fails, under its place in the source."""
        try:
            key = identify(item)
        except BaseException as error:
            if isinstance(error, Signal | SetupError) or not raised_by_job(error):
                raise
            code, message = explain(error)
            return place_key(cursor), BadItem(EachturnError(message, code=code)), cursor
        try:
            text = self._encode(key, "key")
            text = self._encode(as_key(key), "key") if is_packed(text) else text
        except InvalidCursor as error:
            return place_key(cursor), BadItem(EachturnError(str(error), code="JOB_ITEM_KEY")), cursor
        with suppress(ValueError):
            if key is not None and keys.has_seen(f"{text} {fingerprint(item)}"):
                current().turn.warn(f"The source of step {self._step!r} gave the same item twice. It was run once.")
                return None, None, cursor
        if key is not None and not (keys.has_seen(text) or self.batching.knows(text)):
            return text, item, cursor
        fault = "is None" if key is None else "is also an earlier item's"
        said = (
            f"The item's key {fault}, so its emails and payments could not be told apart. Give a key= that is unique."
        )
        return place_key(cursor), BadItem(EachturnError(said, code="JOB_ITEM_KEY")), cursor

    def home(self, key: str, cursor: str) -> tuple[str, str] | None:
        place = from_json(cursor) if self._gives_table_rows else None
        if not isinstance(place, dict) or "at" not in place or not (table := self._tables.get(place.get("source", ""))):
            return None
        return table.identity, table.key_at(place["at"])

    def table_at(self, home: tuple[str, str] | None) -> LoopTable | None:
        return self._tables.get(home[0]) if home else None

    def gives_once(self, home: tuple[str, str] | None) -> bool:
        table = self.table_at(home)
        # `table_rows` reports to the gauge only if it is the source itself. A job's wrapper may give a row twice.
        return self.gauge.names_items and table.gives_once(home) if table else self.gauge.is_ordered

    def names_its_item(self, cursor: str, value: object) -> bool:
        after = from_json(cursor or None)
        # A job's own source says so with "$id". `batches` and `nested` give an "$id" whatever their sources do.
        has_id = isinstance(after, dict) and ID in after and not is_index(after) and not self.batching.is_combined
        return self.is_keyed or self.gauge.names_items or has_id or (isinstance(value, str | int) and after == value)

    def _encode(self, value: Any, what: str) -> str:
        """Effect keys hash a key's text, so it must never change."""
        try:
            if type(value) is int or (type(value) is str and len(value) < 1_000 and value.isascii()):
                return _encode_plain(value).decode()
            write = to_whole_json if what == "cursor" else to_json
            return write(value, TABLE_CURSOR_BYTES if self._tables else CURSOR_BYTES, sort_keys=True)
        except ValueError as error:
            raise InvalidCursor(
                f"Step {self._step!r} gave a {what} that cannot be stored: {error}. Use an id, a date or the like."
            ) from None

    def describe(self, key: str) -> tuple[str, Any]:
        # Under `collect=True` every row is described, so the two commonest kinds of key are not parsed.
        if key.isdigit() and len(key) < _SURE_DIGITS:
            return key, int(key)
        if key[:1] == '"' and key.isascii() and "\\" not in key:
            return key[1:-1], key[1:-1]
        whole = jsonable(from_json(key))
        try:
            to_wire(whole)
        except InvalidValue:
            whole = key
        if isinstance(whole, str):
            return whole, whole
        # A key of many parts stays text: DynamoDB limits depth, and counts more bytes for a part than JSON does.
        key = json.dumps(whole) if is_packed(key) else key
        return key, whole if sum(map(key.count, ",[{")) <= _MAX_KEY_PARTS else key


_encode_plain = msgspec.json.Encoder().encode


class Narrowed:
    """Some of another source's rows, as in a retry. Each keeps the key and the uid that it has in that source."""

    order = None

    def __init__(self, whole: Source, which: str) -> None:
        self.whole = whole
        self.gauge = Gauge()
        self.label, self.filters, self.identity = whole.label, whole.filters, f"{which} of {whole.label}"
        self.describe, self.home = whole.describe, whole.home
        self.gives_once = whole.gives_once
        self.table_at, self.names_its_item = whole.table_at, whole.names_its_item

    def begin(self) -> str | None:
        return None
