"""The items of the log table that decide when a run starts: locks, wait queues, start keys and backfills."""

from __future__ import annotations

from collections.abc import Iterator
from datetime import datetime
from typing import Any

from eachturn._model.encoding.codec import attributes, digest, iso
from eachturn._model.entries import Lock, PendingBackfill, StartKey, log_expiry
from eachturn._model.run import Run
from eachturn._model.starts import tag
from eachturn._store.models import (
    BackfillItem,
    ByRun,
    LockItem,
    PointerItem,
    Put,
    StartKeyItem,
    between,
    write,
)

_PAGE = 20


class LockStore:
    def __init__(self, client: Any, table: str) -> None:
        self._client = client
        self._locks = LockItem.bound(client, table)
        self._pointers = PointerItem.bound(client, table)
        self._keys = StartKeyItem.bound(client, table)
        self._backfills = BackfillItem.bound(client, table)

    def read(self, job: str, name: str | None = None) -> Lock | None:
        """The lock with this name, such as an organisation's. With no name, the job's own lock."""
        return self._locks.find(*_lock_key(job, name))

    def put_if_unchanged(self, lock: Lock, seen: Lock | None) -> Put:
        unchanged = self._locks.equals("claim", seen.claim) if seen else self._locks.pk.does_not_exist()
        pk, sk = _lock_key(lock.job, lock.name)
        return self._locks.put({"pk": pk, "sk": sk} | attributes(lock), unchanged)

    def save_if_unchanged(self, lock: Lock, seen: Lock | None) -> None:
        write(self._client, [self.put_if_unchanged(lock, seen)])

    def maybe_held(self, job: str) -> Iterator[Lock]:
        """The job's named locks, without those that are known to be free."""
        model = self._locks
        found = model.select(f"lock#{job}", filter_condition=model.equals("free", False), consistent_read=True)
        return (item.record for item in found)

    def begun_since(self, job: str, moment: datetime) -> Iterator[Lock]:
        """The job's named locks under which a run has begun after `moment`."""
        model = self._locks
        found = model.select(f"lock#{job}", filter_condition=model.exceeds("began_at", moment), consistent_read=True)
        return (item.record for item in found)

    def jobs(self) -> list[str]:
        """Every job that has had a run."""
        return list(self.claims())

    def claims(self) -> dict[str, str]:
        """The claim of each job's own lock. It changes whenever a run takes the lock."""
        return {found.sk: found.record.claim for found in self._locks.select("lock", consistent_read=True)}

    def put_in_wait_queue(self, run: Run, name: str | None) -> Put:
        """Describes the write that adds the run to the wait queue of the lock with this name."""
        queue = _wait_queue_key(run.job, name)
        place = {"list_pk": queue, "list_sk": f"{iso(run.created_at)}#{run.run}"}
        return self._pointers.put({"pk": queue, "sk": run.run, "expires": log_expiry(run.expires_at)} | place)

    def leave_wait_queue(self, job: str, name: str | None, key: str) -> None:
        write(self._client, [self._pointers.removal(_wait_queue_key(job, name), key)])

    def wait_queue(self, job: str, name: str | None) -> Iterator[str]:
        """The keys of the runs that wait for a lock, oldest first, from an index that can lag."""
        found = self._pointers.select(_wait_queue_key(job, name), index_name=ByRun.Meta.index_name, page_size=_PAGE)
        return (item.sk for item in found)

    def put_listing(self, run: Run) -> Put:
        return self._pointers.put({"pk": f"runs#{run.job}#{tag(run.org)}", "sk": run.run})

    def listed(self, job: str, org: str, *, before: str | None, after: str | None) -> Iterator[str]:
        """The keys of an organisation's first runs, newest first."""
        model, pk = self._pointers, f"runs#{job}#{tag(org)}"
        wanted = between(model.sk, after, before)
        found = model.select(pk, wanted, consistent_read=True, scan_index_forward=False, page_size=_PAGE)
        return (item.sk for item in found if item.sk not in (before, after))

    def start_key(self, job: str, key: str) -> StartKey | None:
        return self._keys.find(f"key#{digest(job, key)}", "-")

    def put_start_key(self, job: str, key: str, used: StartKey) -> Put:
        keys = {"pk": f"key#{digest(job, key)}", "sk": "-"}
        return self._keys.put(keys | attributes(used), self._keys.pk.does_not_exist())

    def backfill(self, job: str, org: str | None) -> PendingBackfill | None:
        return self._backfills.find(f"backfill#{job}", tag(org) or "-")

    def put_backfill_if_unchanged(self, backfill: PendingBackfill, seen: PendingBackfill | None) -> Put:
        model, keys = self._backfills, {"pk": f"backfill#{backfill.job}", "sk": tag(backfill.org) or "-"}
        unchanged = model.equals("claim", seen.claim) if seen else model.pk.does_not_exist()
        return model.put(keys | attributes(backfill), unchanged)


def _lock_key(job: str, name: str | None) -> tuple[str, str]:
    return ("lock", job) if name is None else (f"lock#{job}", name)


def _wait_queue_key(job: str, name: str | None) -> str:
    # "line" is the wait queue's name in stored keys, and so cannot change.
    return f"line#{job}#{name or '-'}"
