"""The log table: effects and guards, failed rows, and the sweep's own records."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any

from msgspec.structs import replace
from pynamodb.expressions.condition import Condition
from pynamodb.expressions.operand import Path

from eachturn._model.allowances import Ledger
from eachturn._model.encoding.codec import attributes, iso
from eachturn._model.entries import (
    ALIAS,
    GUARD,
    MARK,
    POINTER,
    RECEIPT,
    RELEASE,
    REPORTS,
    WRITTEN,
    Beat,
    Entry,
    FailedRows,
    LiveTry,
    MissedFirings,
    MissedFiringScan,
    Rank,
    State,
    new_id,
)
from eachturn._model.limits import DAY
from eachturn._model.run import INDEX_LAG
from eachturn._store.aws_errors import aws_code
from eachturn._store.models import (
    BeatItem,
    ByRun,
    EntryItem,
    FailedRowsItem,
    ItemCount,
    LedgerItem,
    LiveTryItem,
    MissedFiringsItem,
    PointerItem,
    Put,
    ScanItem,
    TurnCountItem,
    write,
    write_batch,
)
from eachturn.errors import StoreUnavailable

# A run's entries are listed under one index partition for each of these, so that no partition is hot.
SHARDS = "01234567"
_ONLY = "-"


def shard_of(key: str) -> str:
    return SHARDS[int(key[0], 16) % len(SHARDS)]


class LogStore:
    def __init__(self, client: Any, table: str) -> None:
        self._client = client
        self._entries = EntryItem.bound(client, table)
        self._notes = PointerItem.bound(client, table)
        self._failed = FailedRowsItem.bound(client, table)
        self._beats = BeatItem.bound(client, table)
        self._tries = LiveTryItem.bound(client, table)
        self._ledgers = LedgerItem.bound(client, table)
        self._missed = MissedFiringsItem.bound(client, table)
        self._scans = ScanItem.bound(client, table)
        self._turns = TurnCountItem.bound(client, table)

    def read(self, kind: str, key: str) -> Entry | None:
        return self._entries.find(f"{kind}#{key}", _ONLY)

    def read_replaced(self, kind: str, key: str, attempt: int) -> Entry | None:
        """The copy of an attempt that a later one has replaced."""
        return self._entries.find(f"attempt#{key}", f"{kind}#{attempt}")

    def read_many(self, kind: str, keys: Iterable[str]) -> Iterator[Entry]:
        return self._entries.find_many([(f"{kind}#{key}", _ONLY) for key in keys])

    def read_each(self, names: Iterable[tuple[str, str]]) -> dict[tuple[str, str], Entry | None]:
        """What `read` gives for each kind and key. It reads 100 in a call."""
        wanted: dict[tuple[str, str], Entry | None] = dict.fromkeys(names)
        found = self._entries.find_many([(f"{kind}#{key}", _ONLY) for kind, key in wanted])
        return wanted | {(entry.kind, entry.key): entry for entry in found}

    def has_any(self, entries: Iterable[tuple[str, str]], parts: Iterable[str]) -> bool:
        """Whether any of these entries, each a kind and a key, or of these parts is stored. It takes one call."""
        names = [*(f"{kind}#{key}" for kind, key in entries), *(f"part#{part}" for part in parts)]
        return any(self._entries.raw_items([(name, _ONLY) for name in names]))

    def write(self, puts: Sequence[Put]) -> list[int]:
        return write(self._client, puts)

    def save(self, entry: Entry) -> None:
        self.write([self.put(entry)])

    def save_if_unchanged(self, entry: Entry, seen: Entry | None) -> bool:
        return not self.write([self.put_if_unchanged(entry, seen)])

    def put_if_unchanged(self, entry: Entry, seen: Entry | None) -> Put:
        """Describes a write of `entry` that succeeds only if the item is still `seen` or, with None, is absent."""
        model = self._entries
        if seen is None:
            return self.put(entry, model.pk.does_not_exist())
        followed = model.followed.exists() if seen.followed else model.followed.does_not_exist()
        unchanged = model.equals("claim", seen.claim) & model.equals("state", seen.state) & followed
        if entry.reports != seen.reports:
            unchanged &= model.equals("reports", seen.reports) if seen.reports else Path("reports").does_not_exist()
        if seen.items and entry.claim == seen.claim:
            # Another `forget` may have taken a member out.
            unchanged &= model.equals("items", seen.items)
        return self.put(entry, unchanged)

    def put_if_held(self, entry: Entry) -> Put:
        """Describes a write of `entry` that succeeds only if the stored entry has the same claim."""
        return self.put(entry, self._entries.equals("claim", entry.claim))

    def put_if_absent_or_held(self, entry: Entry) -> Put:
        return self.put(entry, self._entries.pk.does_not_exist() | self._entries.equals("claim", entry.claim))

    def put_unless_taken_over(self, mark: Entry, seen: Entry | None) -> Put:
        """Describes a write of an open block's mark. It fails if another worker has written the mark since `seen`."""
        model = self._entries
        free = model.pk.does_not_exist() | model.equals("claim", mark.claim)
        if seen is not None:
            free |= model.equals("token", seen.token) if seen.token else model.equals("claim", seen.claim)
        return self.put(mark, free)

    def put_unless_committed(self, mark: Entry) -> Put:
        """Describes a write of a mark that fails if its block has committed, and has not been forgotten since.

        It also fails if the key is bound to a database, unless the mark is the copy of one that committed there.
        """
        model = self._entries
        is_open = model.equals("state", State.OPEN)
        if mark.connection is None:
            is_open &= Path("connection").does_not_exist()
        free = model.pk.does_not_exist() | is_open
        # Only a block whose key has been forgotten is opened under a higher generation.
        return self.put(mark, free | ~model.exceeds("generation", mark.generation - 1) if mark.generation else free)

    def write_batch(self, puts: Sequence[Put]) -> None:
        write_batch(self._client, puts)

    def store_outcome(self, entry: Entry) -> Entry:
        """Stores a claim or its outcome unless the log knows more, and returns the entry as the log then has it."""
        model = self._entries
        is_open = model.equals("claim", entry.claim) & model.equals("state", State.SENDING)
        if self.write([self.put(entry, model.pk.does_not_exist() | is_open)]):
            found = self.read(entry.kind, entry.key)
            entry = found if found and found.claim == entry.claim else entry
        # Read after the write. SES's event leaves its receipt before it looks for the entry, so one sees the other.
        if entry.kind == "email" and entry.unsettled and (receipt := self.read(RECEIPT, entry.key)):
            proven = replace(entry, state=State.SENT, message_id=receipt.message_id, error=None)
            return proven if self.save_if_unchanged(proven, entry) else self.read(entry.kind, entry.key) or entry
        return entry

    def guard_puts(self, guard: Entry, now: datetime) -> list[Put]:
        """Describes the writes of a guard, and of the note by which a turn finds it before the index lists it.

        A guard that has been lifted or released stays so, unless the row has claimed another call since. A takeover
        must not undo a release, and a retry's new call must have a guard.
        """
        model = self._entries
        is_due = model.pk.does_not_exist() | model.equals("state", State.SENDING) | (Path("at") < iso(guard.at))
        return [self.put(replace(guard, at=now), is_due), self.put_guard_note(guard.job, guard.key, now)]

    def put_guard_note(self, heading: str, key: str, now: datetime) -> Put:
        """`heading` is a job, or a job and a row."""
        note = {"pk": f"guarded#{heading}", "sk": f"{iso(now)}#{key}", "expires": int(now.timestamp()) + DAY}
        return self._entries.put(note)

    def noted_guards(self, heading: str, since: datetime) -> dict[str, None]:
        """The keys of the guards that the index may not have listed at that time."""
        notes = self._notes
        recent = notes.select(f"guarded#{heading}", notes.sk > iso(since - INDEX_LAG), consistent_read=True)
        return dict.fromkeys(note.sk.partition("#")[2] for note in recent)

    def open_guards(self, job: str, now: datetime) -> Iterator[Entry]:
        """A job's open guards, the newest too, and perhaps some that have just been lifted."""
        keys = self.noted_guards(job, now)
        for guard in self.open_in_job(job, GUARD):
            keys.pop(guard.key, None)
            yield guard
        yield from (found for key in keys if (found := self.read(GUARD, key)) and found.unsettled)

    def put(self, entry: Entry, condition: Condition | None = None) -> Put:
        keys = {"pk": f"{entry.kind}#{entry.key}", "sk": _ONLY}
        if entry.replaced:
            keys = {"pk": f"attempt#{entry.key}", "sk": f"{entry.kind}#{entry.attempt}"}
        elif entry.kind in (GUARD, POINTER) and entry.unsettled:
            keys |= {"list_pk": f"{entry.kind}#{entry.job}", "list_sk": f"{entry.run}#{entry.key[:16]}"}
        elif entry.kind not in (GUARD, POINTER, MARK, ALIAS, WRITTEN, RECEIPT, RELEASE, REPORTS):
            keys["list_pk"] = f"{entry.origin}#{shard_of(entry.key)}"
            keys["list_sk"] = f"{entry.rank}#{entry.key[:16]}"
        return self._entries.put(keys | attributes(entry), condition)

    def open_in_job(self, job: str, kind: str) -> Iterator[Entry]:
        """A job's open guards or pointers, from its newest run back. The index can lag a moment behind the table."""
        found = self._entries.select(f"{kind}#{job}", index_name=ByRun.Meta.index_name, scan_index_forward=False)
        return (item.record for item in found)

    def entries(
        self, origin: str, *, up_to: Rank = Rank.SETTLED, each_shard: int | None = None, shards: str = SHARDS
    ) -> Iterator[Entry]:
        """The effects of a run, its lanes and its retries. The index can lag a moment behind the table."""
        wanted, index = ByRun.list_sk < f"{up_to}~", ByRun.Meta.index_name
        for shard in shards:
            for found in self._entries.select(f"{origin}#{shard}", wanted, index_name=index, limit=each_shard):
                yield found.record

    def count_entries(self, origin: str, shard: str) -> ItemCount:
        """How many of a run's effects one shard lists, without those that `forget` has erased."""
        is_kept = ~self._entries.equals("forgotten", value=True)
        return self._entries.count_items(f"{origin}#{shard}", is_kept, index_name=ByRun.Meta.index_name)

    def put_failures(self, run_uid: str, number: int, batch: FailedRows, seen: FailedRows | None = None) -> Put:
        """Describes a write of a batch. It fails if a later turn wrote the batch or, given `seen`, if that changed."""
        model, keys = self._failed, {"pk": f"failed#{run_uid}", "sk": f"{number:09}"}
        allowed = model.seq == seen.seq if seen else model.pk.does_not_exist() | (model.seq <= batch.seq)
        return model.put(keys | attributes(batch), allowed)

    def failures(self, run_uid: str, number: int) -> FailedRows | None:
        return self._failed.find(f"failed#{run_uid}", f"{number:09}")

    def first_failures(self, run_uid: str, batches: int) -> Iterator[FailedRows]:
        """The run's first `batches` batches, read by a query that gets a megabyte in each call."""
        found = self._failed.select(f"failed#{run_uid}", self._failed.sk < f"{batches:09}", consistent_read=True)
        return (item.record for item in found)

    def count_turn_if_under(self, limit: int, now: datetime) -> bool:
        """Adds one to today's turns. A lost answer can count a turn twice, so the limit may be reached early."""
        model = self._turns
        try:
            model.change(
                "turns",
                now.date().isoformat(),
                [model.turns.add(1), model.expires.set(int(now.timestamp()) + 7 * DAY)],
                model.turns.does_not_exist() | (model.turns < limit),
            )
        except StoreUnavailable as error:
            if aws_code(error) != "ConditionalCheckFailedException":
                raise
            return False
        return True

    def ledger(self, job: str, name: str) -> Ledger | None:
        return self._ledgers.find(f"allowance#{job}", name)

    def save_ledger_if_unchanged(self, job: str, name: str, ledger: Ledger, seen: Ledger | None) -> Ledger | None:
        """Returns the ledger as it was stored, or None if it is no longer `seen`."""
        model, keys = self._ledgers, {"pk": f"allowance#{job}", "sk": name}
        unchanged = model.equals("claim", seen.claim) if seen else model.pk.does_not_exist()
        ledger = replace(ledger, claim=new_id())
        return None if self.write([model.put(keys | attributes(ledger), unchanged)]) else ledger

    def beat(self, beat: Beat) -> None:
        write(self._client, [self._beats.put({"pk": "sweep", "sk": _ONLY} | attributes(beat))])

    def last_beat(self) -> Beat | None:
        return self._beats.find("sweep", _ONLY)

    def refusal_told(self, job: str, told: Beat) -> None:
        write(self._client, [self._beats.put({"pk": "refused", "sk": job} | attributes(told))])

    def last_refusal_told(self, job: str) -> Beat | None:
        return self._beats.find("refused", job)

    def last_scan(self) -> MissedFiringScan | None:
        return self._scans.find("patrol", _ONLY)

    def save_scan(self, scan: MissedFiringScan) -> None:
        write(self._client, [self._scans.put({"pk": "patrol", "sk": _ONLY} | attributes(scan))])

    def missed(self, job: str) -> MissedFirings:
        return self._missed.find("missed", job) or MissedFirings()

    def missed_by_job(self) -> dict[str, MissedFirings]:
        return {item.sk: item.record for item in self._missed.select("missed", consistent_read=True)}

    def save_missed(self, job: str, missed: MissedFirings) -> None:
        write(self._client, [self._missed.put({"pk": "missed", "sk": job} | attributes(missed))])

    def save_live_try(self, key: str, live_try: LiveTry) -> None:
        write(self._client, [self._tries.put({"pk": f"try#{key}", "sk": _ONLY} | attributes(live_try))])

    def live_try(self, key: str) -> LiveTry | None:
        return self._tries.find(f"try#{key}", _ONLY)
