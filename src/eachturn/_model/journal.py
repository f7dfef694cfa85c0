"""What a journal holds. This is stored data: add fields with defaults, and never rename or drop one."""

from __future__ import annotations

from collections.abc import Mapping
from decimal import Decimal
from enum import StrEnum
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from eachturn._model.encoding.values import as_key, fingerprint
from eachturn._model.limits import FORMAT
from eachturn._model.measures import Pace
from eachturn._model.run import StuckRow

# The kinds of act that the engine knows by name. A kind of effect has its own.
WRITE = "write"
STRIPE = "stripe"
# In a change: the value of a column is not known, since an `Add` was made to one that had not been read.
UNKNOWN = "?"


class Result(StrEnum):
    MADE = "made"
    # It had been made before, so nothing was made now.
    DUPLICATE = "duplicate"
    # The service or the table said no, and the function was told.
    REFUSED = "refused"
    IN_DOUBT = "in_doubt"
    # It never took place, and there is no answer to give again: the turn ended first, or an operator said so.
    NOT_MADE = "not_made"
    # A write that was made and is being made again with other values. Its last change may not have been applied.
    REMAKING = "remaking"


class Left(Struct, frozen=True, omit_defaults=True):
    """Why a member is out of its batch: it is passed over, it fails, or with neither it is listed as failed already."""

    passed_over: str = ""
    code: str = ""
    message: str = ""
    # The batch may have acted for it, so it keeps the batch's history and guard.
    is_bound: bool = False


class Member(Struct, frozen=True, array_like=True, omit_defaults=True):
    """One item of a loop with `batch_size=`. `key_in_table` is empty if it is the same as `key`."""

    key: str
    cursor: str
    key_in_table: str = ""
    left: Left | None = None


class Start(Struct, frozen=True, tag="S", omit_defaults=True):
    """Which row a history is for. `value` is the row as it was read. If that is too large, only `digest` is kept."""

    key: str
    cursor: str
    value: str | None = None
    digest: str | None = None
    # For a row of one of the app's tables: the source that gave it, and its key in that table.
    home: tuple[str, str] | None = None
    # For a batch: its members, of which `value` is the list, and the source that gave them if they are a table's rows.
    members: tuple[Member, ...] = ()
    table: str | None = None


class Read(Struct, frozen=True, tag="R", omit_defaults=True):
    """What one sdk call returned. If that is too large to keep, only `digest` is kept."""

    name: str
    number: int = 0
    # In the handler's history: how many of the run's steps had begun.
    stretch: int = 0
    value: str | None = None
    digest: str | None = None
    # Where it came from: a table, with the row if it is one of a list, or a service's path.
    table: str = ""
    row: str = ""
    path: str = ""


class Note(Struct, frozen=True, tag="N", omit_defaults=True):
    """A value that eachturn gave the function, such as an id, or something that it did for it, such as a count."""

    name: str
    value: str
    number: int = 0
    stretch: int = 0
    # Whether a retry gets it too: never, if an act came after it, or always.
    lasts: Literal["", "act", "always"] = ""
    # Tells it from others of the same name, if the function comes to them in another order.
    hint: str = ""


class Change(Struct, frozen=True, omit_defaults=True):
    """What a write did to one row."""

    row: str
    action: Literal["create", "update", "delete"]
    table: str
    key: str
    # Its place in time among the history's changes.
    number: int = 0
    # The old values, packed, and the columns whose old value is known. With None, that is all of them.
    before: str = "{}"
    known: tuple[str, ...] | None = ()
    # The `value_digest` of what each written column then held.
    after: dict[str, str] = {}
    # The write did not name this row. One of its triggers changed it.
    by_trigger: bool = False


class Act(Struct, frozen=True, tag="A", omit_defaults=True):
    """An email, a call, a start or a table write. It is recorded before it is made."""

    kind: str
    # An effect's key in the log, or the key of the mark that a write commits with.
    key: str
    # Its identity. The destination is `to` and `via`. In an act of format 1, None stands for a part that was not kept.
    to: str
    via: str | None = ""
    content: str | None = ""
    # A digest of all that it says, where that is more than its content: an email's body, a write's values.
    detail: str = ""
    # The groups of acts from which only its order tells it, and a digest of all that the function had read by then.
    series: tuple[str, ...] = ()
    context: str = ""
    # For people: what it is, and the file and line of the job that asked for it.
    what: str = ""
    line: str = ""
    number: int = 0
    stretch: int = 0
    is_call: bool = False
    # The job gave it `key=`.
    keyed: bool = False
    # A call that a later run must not repeat if its row is unfinished, and the key and holder of the row's guard.
    guarded: bool = False
    guards: tuple[tuple[str, str], ...] = ()
    # The with_idempotency blocks around it, outermost first, and those whose marks it commits.
    blocks: tuple[str, ...] = ()
    marks: tuple[str, ...] = ()
    # An update by itself, with no `Add`. Making it twice does no harm.
    plain: bool = False
    changes: tuple[Change, ...] = ()
    # It is a `write_sql`, so nobody knows which rows it changed.
    is_sql: bool = False
    # The tables, as a `Read` names them, whose reads show what it wrote, since that cannot be hidden from them.
    shows_in: tuple[str, ...] = ()
    # What its claim took of the row's `money_per_row`, by currency.
    money: dict[str, int] = {}
    result: Result | None = None
    # What the function was given or raised, packed, if the log cannot say.
    outcome: str | None = None
    # An earlier call of the function came to it, and this one is a retry that has not yet.
    earlier: bool = False
    # The function need not come to it again.
    optional: bool = False

    @property
    def may_be_made(self) -> bool:
        return self.result not in (Result.REFUSED, Result.NOT_MADE)

    @property
    def binds(self) -> bool:
        """Whether a replay must come to it before it makes anything new."""
        return self.may_be_made and not self.earlier


class Ended(Struct, frozen=True, tag="E", omit_defaults=True):
    """What came of an act. Its claim may have given it another key."""

    number: int
    result: Result | None = None
    key: str | None = None
    outcome: str | None = None
    money: dict[str, int] | None = None

    def applied_to(self, act: Act) -> Act:
        money = act.money if self.money is None else self.money
        return replace(act, result=self.result, key=self.key or act.key, outcome=self.outcome, money=money)


Event = Read | Note | Act


class StoredTape(Struct, frozen=True, omit_defaults=True):
    """Lines of text. The older ones are in items of their own, named by `parts`."""

    text: str = ""
    parts: tuple[str, ...] = ()


class StoredRow(Struct, frozen=True, omit_defaults=True):
    """The history of one row, or of the handler."""

    tape: StoredTape
    format: int = 1
    # For the handler: the events from before the last step that began, and the count of `next` calls.
    closed: StoredTape = StoredTape()
    nexts: int = 0
    # In format 1: the function is to be retried and not replayed; the turn that stored it ended well.
    afresh: bool = False
    completed_turn: int | None = None
    # For people: which row this is.
    uid: str | None = None
    # For a batch: how many members it has.
    size: int = 1


class StoredStep(Struct, frozen=True, omit_defaults=True):
    """Where the open step stands. `rows` counts all that the run has finished, to tell if a checkpoint is newer."""

    name: str
    rows: int
    cursor: str | None
    done: int
    failed: int
    counts: dict[str, int | Decimal]
    passed_over: dict[str, int]
    ahead: tuple[str, ...]
    warnings: tuple[str, ...]
    stuck_row: StuckRow | None = None
    first: str | None = None
    unfinished_streak: int = 0
    # Under `collect=True`: how many done rows were asked for a value, and how many gave one.
    collected: tuple[int, int] | None = None
    # For people who watch the run: the epoch time of this commit, and how far and fast the step was then.
    at: float = 0
    pace: Pace | None = None


class Journal(Struct, frozen=True, omit_defaults=True):
    step: StoredStep | None = None
    # The rows that have failed since the last checkpoint.
    failed: StoredTape = StoredTape()
    rows: dict[str, StoredRow] = {}
    # The handler's history and, by their count of `next` calls, the earlier ones that a retry will need.
    outside: StoredRow | None = None
    positions: dict[int, StoredRow] = {}
    # The values that have been collected since the last checkpoint.
    values: StoredTape = StoredTape()

    @property
    def parts(self) -> list[str]:
        rows = [*self.rows.values(), *self.positions.values(), *filter(None, [self.outside])]
        tapes = [self.failed, self.values, *(tape for row in rows for tape in (row.closed, row.tape))]
        return [part for tape in tapes for part in tape.parts]


class JournalPage(Struct, frozen=True, kw_only=True):
    """The item that holds a part, or a journal of format 1, which refuses a write with a lower `fence`."""

    format: int = FORMAT
    fence: int = 0
    expires: int
    body: bytes = b""


def value_digest(row: Mapping[str, Any], column: str) -> str:
    """A digest of what a row holds in a column, which is the same for all the ways to write one number."""
    return fingerprint(as_key(row[column])) if column in row else ""


def added_to(row: str, column: str) -> str:
    """Names the series of the `Add`s to one column of one row."""
    return fingerprint(["add", row, column])


def created_in(table: str) -> str:
    """Names the series of the `create`s with generated keys in one table."""
    return fingerprint(["create", table])


def sql_reads(database: str) -> str:
    """Stands for the table of a `read_sql`, which may read any table of its database."""
    return f"{database}/"


def named_once(name: str) -> str:
    """Names the series of the `once` calls of one name."""
    return fingerprint(["once", name])
