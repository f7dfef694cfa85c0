"""What the log table holds. This is stored data: add fields with defaults, and never rename or drop one."""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Iterable
from datetime import datetime
from decimal import Decimal
from enum import StrEnum
from typing import Any

import msgspec
import uuid6

from eachturn._model.encoding.codec import cut, digest
from eachturn._model.journal import StoredRow
from eachturn._model.limits import DAY, FORMAT, MESSAGE_BYTES
from eachturn._model.run import Failure, Selection, Settlement

# The kinds of entry that are not effects.
# A with_idempotency result, or the proof that a transaction was made.
MARK = "mark"
# Which Stripe write used one of the job's own idempotency keys.
ALIAS = "alias"
# A row that has paid and not finished. It is open while its state is `sending`.
GUARD = "unfinished"
# A run that left doubts, so that the job's later runs can list them.
POINTER = "doubts"
# That a run has written to a table which its handler had read. `generation` says how far its history had come.
WRITTEN = "written"
# That SES has reported an email whose entry was not stored yet. It proves the send if the turn never does.
RECEIPT = "receipt"
# One of the counts of a firing's bounces and complaints, or the marker of an address that they include.
REPORTS = "reports"
# That a person released an unfinished row. The guard itself no longer names its row.
RELEASE = "release"

# The kind of a reference that leads to failed rows.
FAILURE = "failure"

# The holder of a lock that no run has taken yet.
NOBODY = "-"

# How many digits of each digest `item_terms` keeps.
ITEM_TERM_DIGITS = 16

_NAMED_ADDRESS = re.compile(r".*<([^<>]+@[^<>]+)>")


class State(StrEnum):
    SENDING = "sending"
    SENT = "sent"
    FAILED = "failed"
    IN_DOUBT = "in_doubt"
    # The mark of a with_idempotency block that has made a call and not committed. Its `answer` lists the block's acts.
    OPEN = "open"


class Rank(StrEnum):
    """The order in which a run's entries are listed."""

    UNSETTLED = "1"
    LATE = "2"
    NOTED = "3"
    SETTLED = "4"


class Entry(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One effect's claim and outcome, or one other fact. `kind` is one of those above, or a kind of effect."""

    format: int
    kind: str
    key: str
    state: State
    claim: str
    job: str
    origin: str
    run_uid: str
    at: datetime
    expires: int
    org: str | None = None
    step: str | None = None
    row: str | None = None
    # For an effect that a batch made for one of its members: that member's uid. `row` is the batch's key.
    item: str | None = None
    # For the first effect that a batch made for all its members, and for its guard: their uids. For each of them, the
    # effect has the shortened digests of its `find_by` columns, with spaces between, and the guard what it knows it by.
    items: tuple[str, ...] = ()
    item_terms: tuple[str, ...] = ()
    item_marks: tuple[str, ...] = ()
    error: str | None = None
    # When this effect was first asked for without an answer coming back.
    asked_at: datetime | None = None
    # How many attempts came before it under its key. Asking again under the same token is the same attempt.
    attempt: int = 0
    # This is the copy of an attempt that a later one has replaced. Only `find` and `forget` read it.
    replaced: bool = False
    # What else `find` knows it by, as `term_digest`s: its row's `find_by` columns, and whom a Stripe write names.
    row_terms: tuple[str, ...] = ()
    own_terms: tuple[str, ...] = ()
    # An email.
    recipients: tuple[str, ...] = ()
    subject: str | None = None
    message_id: str | None = None
    late: bool = False
    note: str | None = None
    # Each kind of trouble that SES reported, with its address: "bounced: ana@example.com".
    reports: tuple[str, ...] = ()
    # A digest of all its parts, and the count of `next` calls at which its step began.
    content: str | None = None
    nexts: int = 0
    # A Stripe write, or a call to any other service. `token` is what that service knows a repeat by.
    token: str | None = None
    connection: str | None = None
    account: str | None = None
    checks: dict[str, str] = {}
    # The amount and currency that were asked for. A declined or unanswered call has no answer to read them from.
    amount: tuple[int, str] | None = None
    # What a Stripe write added to its run's money, by currency: new money, and money that its row had counted in an
    # earlier day or month.
    money: dict[str, int] = {}
    recounted: dict[str, int] = {}
    # The day or month in which they were counted, under `per=`.
    period: str | None = None
    request: str | None = None
    params: str | None = None
    generation: int = 0
    followed: bool = False
    status: int | None = None
    # The service's answer, or the result in a mark, as JSON. For a call that was not made, its error's code.
    answer: str | None = None
    # What a with_idempotency block counted, and the guards that its payments took.
    counts: dict[str, int | Decimal] = {}
    guards: tuple[tuple[str, str], ...] = ()
    # For a guard, an alias or a pointer: the key of the run, and the effects that it stands for.
    run: str | None = None
    effect_kind: str | None = None
    effects: tuple[str, ...] = ()
    settled: Settlement | None = None
    # `forget` has taken out all that could name a person.
    forgotten: bool = False
    # The key of this with_idempotency block holds its row's uid.
    names_row: bool = False
    # For a mark: when its key is forgotten, if that is before the item expires. The item outlives the block's calls.
    until: int | None = None
    # For a mark: how often its key has been taken away from a database. `connection` is the one that has it now.
    binding: int = 0

    @property
    def made(self) -> bool:
        """Whether the effect certainly took place. A declined card is `sent`, since Stripe did answer."""
        return self.state is State.SENT and (self.status or 0) < 400

    @property
    def unsettled(self) -> bool:
        return self.state in (State.SENDING, State.IN_DOUBT)

    @property
    def service_id(self) -> str | None:
        """The service's id of what the effect made. A declined card's answer names the payment that it left behind."""
        if self.kind != "stripe":
            return self.message_id
        try:
            body = json.loads(self.answer or "{}")
        except ValueError:
            return None
        if not isinstance(body, dict):
            return None
        error = body["error"] if isinstance(body.get("error"), dict) else {}
        found = body.get("id") or (error.get("payment_intent") or {}).get("id") or error.get("charge")
        return found if isinstance(found, str) else None

    def belongs_to_another(self, org: str | None) -> bool:
        """Whether the entry is for an organisation other than `org`."""
        return None not in (org, self.org) and org != self.org

    def reference(self, run: str | None) -> Reference:
        what: dict[str, Any] = {"kind": self.kind, "key": self.key, "attempt": self.attempt, "job": self.job}
        return Reference(format=FORMAT, run=run, org=self.org, at=self.at, expires=self.expires, **what)

    @property
    def uid(self) -> str | None:
        """The uid of the row or the member that it was made for, or the key of a batch if it was for all of that."""
        return self.item or self.row

    @property
    def terms(self) -> list[str]:
        """The digests of all that `find` knows it by, apart from `member_terms`. Each gets a reference."""
        named = filter(None, (self.uid, *self.recipients, self.service_id))
        return [*map(term_digest, named), *self.row_terms, *self.own_terms]

    @property
    def member_terms(self) -> list[str]:
        """The digests of the uids of `items`, and the shortened ones of their columns. Their references are packed."""
        return [*map(term_digest, self.items), *" ".join(self.item_terms).split()]

    @property
    def rank(self) -> Rank:
        if self.unsettled:
            return Rank.UNSETTLED
        return Rank.NOTED if self.note else Rank.LATE if self.late else Rank.SETTLED


class Lock(msgspec.Struct, frozen=True, kw_only=True):
    """Names the run that last took a lock, and the one that waits for it. `name` is as in `Run.lock_name`."""

    format: int = FORMAT
    job: str
    claim: str
    holder: str
    waiter: str | None = None
    # The keys of the last two runs to begin, in that order. A retry takes the place of the run that it retries.
    latest: tuple[str, ...] = ()
    began_at: datetime | None = None
    name: str | None = msgspec.field(default=None, name="scope")
    # Its holder has been seen to have ended, and need not be read.
    free: bool = False
    # Runs have joined its wait queue.
    has_queue: bool = msgspec.field(default=False, name="has_line")
    # In the whole job's lock: when a run first took one of the job's named locks.
    split_at: datetime | None = None


class StartKey(msgspec.Struct, frozen=True, kw_only=True):
    """The run that a `run_now` with this key started, and a digest of what it asked for."""

    format: int = FORMAT
    run: str
    inputs: str


class Missing(msgspec.Struct, frozen=True, array_like=True):
    """A firing that a backfill has yet to run, and the key that its run will have."""

    run: str
    time: datetime
    handler: str
    data: str | None
    overlap_key: str | None = None
    # Who asked for it.
    by: str | None = None


class PendingBackfill(msgspec.Struct, frozen=True, kw_only=True):
    """The firings that a backfill has yet to run. `current` is the key of the run that it started last."""

    format: int = FORMAT
    job: str
    org: str | None = None
    claim: str
    current: str | None = None
    pending: tuple[Missing, ...] = ()
    # How many runs it has started, with `current`.
    started: int = 0


class StoredFailure(msgspec.Struct, frozen=True, omit_defaults=True):
    """A failed row, with what a retry needs to find it: `row` is its key in the source, and `home` in its table."""

    row: str
    failure: Failure
    # The acts that it made, which a retry must not repeat.
    journal: StoredRow | None = None
    home: tuple[str, str] | None = None
    # If `row` is only an index in a list: a digest of the item that was there.
    item: str | None = None
    # The file and line of the job's code, and Lambda's id of the invocation.
    where: str | None = None
    request_id: str | None = None
    at: datetime | None = None
    # A retry leaves out a dismissed row unless it is named. A forgotten row has lost its key, and cannot be retried.
    dismissed: bool = False
    forgotten: bool = False
    # Its history held old values, and was erased. It cannot be retried, since its writes could be made twice.
    history_erased: bool = False
    # The key of the batch whose history it shares, and with whose other failed members it is retried.
    batch: str | None = None
    # The `term_digest`s of its `find_by` columns.
    row_terms: tuple[str, ...] = ()

    @classmethod
    def of(cls, attributes: Any) -> StoredFailure:
        return msgspec.convert(attributes, cls)

    def is_in(self, only: Selection) -> bool:
        """Whether this row is selected. A dismissed row must be named by its uid. An erased one never is."""
        if self.forgotten or self.history_erased or (only.codes and self.failure.code not in only.codes):
            return False
        if only.causes and self.failure.cause not in only.causes:
            return False
        return self.failure.uid in only.rows if only.rows else not self.dismissed


class FailedRows(msgspec.Struct, frozen=True, kw_only=True):
    """One numbered batch of a run's failed rows. `seq` tells which turn wrote it."""

    format: int = FORMAT
    seq: int
    expires: int
    rows: list[StoredFailure]


class Reference(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Leads from the digest of a term, such as an address, to one attempt at an effect or a batch of failed rows."""

    format: int
    job: str
    # None for a live try.
    run: str | None = None
    org: str | None = None
    kind: str
    # The entry's key, or the batch's number.
    key: str
    attempt: int = 0
    at: datetime
    expires: int
    # If the term is in a pack: that pack's name.
    pack: str | None = None

    @property
    def target(self) -> tuple[str | int | None, ...]:
        """What the reference leads to. An attempt that is asked again gets a second reference with the same target."""
        if self.kind == FAILURE:
            return self.kind, self.key, self.job, self.run
        return (self.kind, self.key, self.attempt) if self.attempt else (self.kind, self.key)


class PackedTerms(msgspec.Struct, frozen=True, kw_only=True):
    """Those of a pack's terms whose digests begin alike. `_store/references.py` has the form of `terms`."""

    format: int = FORMAT
    terms: str
    expires: int


class MissedFiring(msgspec.Struct, frozen=True, array_like=True):
    schedule: str
    org: str | None
    time: datetime


class MissedFirings(msgspec.Struct, frozen=True, kw_only=True):
    """For each of a job's schedules, the first of the missed firings that the owner was last told of."""

    format: int = FORMAT
    firings: tuple[MissedFiring, ...] = ()


class MissedFiringScan(msgspec.Struct, frozen=True, kw_only=True):
    """The missed-firing scan of the period (since, until]. `page` is its place in the list of schedules."""

    format: int = FORMAT
    since: datetime
    until: datetime
    page: str | None = None


class Beat(msgspec.Struct, frozen=True, kw_only=True):
    """When the sweep last ran, or when the owner was last told of a job's refused firings."""

    format: int = FORMAT
    at: datetime
    # When the owner was last told of the runs that the sweep keeps failing on.
    told_at: datetime | None = None
    # The jobs' summaries hold every change to a run up to this time.
    summarised_until: datetime | None = None
    # When the databases' expired markers are next pruned.
    prune_at: datetime | None = None


class LiveTry(msgspec.Struct, frozen=True, kw_only=True):
    """When a live try began, and when it answered. Until it has, `answered_at` is the invocation's deadline."""

    format: int = FORMAT
    at: datetime
    answered_at: datetime
    expires: int


def term_digest(term: str) -> str:
    """What a term's references are stored under. It is stored data. Only an email address ignores letter case."""
    return digest(cut(term.lower() if "@" in term else term, MESSAGE_BYTES))[:32]


def term_digests(values: Iterable[object]) -> tuple[str, ...]:
    """The digests of a row's or a call's values, as people would type them. "Ana <ana@example.com>" is its address."""
    texts = (str(value).strip() for value in values if isinstance(value, str | int | Decimal | uuid.UUID))
    return tuple(dict.fromkeys(term_digest(_NAMED_ADDRESS.sub(r"\1", text[:1_000])) for text in texts if text))


def new_id() -> str:
    return uuid.uuid4().hex


def new_uid() -> str:
    """A time-ordered id for a row or for the job."""
    return str(uuid6.uuid7())


def log_expiry(run_expiry: datetime) -> int:
    return int(run_expiry.timestamp()) + 7 * DAY
