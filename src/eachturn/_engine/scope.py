"""Which turn, step and row an sdk call is made for."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from decimal import Decimal
from typing import Any, Literal, Protocol, TypeVar, cast

from msgspec import Struct
from msgspec.structs import replace

from eachturn._engine.deadlines import TimeLimits, TurnControl
from eachturn._engine.history import AskLog, Course, History, named
from eachturn._engine.job_errors import calling_line
from eachturn._engine.journal import TurnJournal
from eachturn._engine.members import BatchInFlight, is_batch_key, left_by
from eachturn._engine.own_writes import Hidden
from eachturn._model.app import Row
from eachturn._model.encoding.codec import cut
from eachturn._model.encoding.values import copied, fingerprint, pack
from eachturn._model.entries import Entry, State, log_expiry, new_id, term_digests
from eachturn._model.journal import Act, Result, Start
from eachturn._model.limits import FORMAT, JOURNAL_BATCH_BYTES, JOURNAL_ROW_BYTES, MAX_WARNINGS, MESSAGE_BYTES
from eachturn._model.run import Changed, PassedOver, added
from eachturn._model.sources import Gauge
from eachturn._store.models import Put
from eachturn._store.runtime import Runtime
from eachturn.errors import (
    EachturnError,
    LeaseLost,
    PassOver,
    RowDiverged,
    SetupError,
    Signal,
    StoreUnavailable,
    TurnEnd,
)

T = TypeVar("T")


class RunInfo(Struct, frozen=True, kw_only=True):
    """What a turn knows of its run from the start. `run` is None in a try."""

    job: str
    run: str | None
    # The key of the first run, which its lanes and retries share.
    first_run: str
    run_uid: str
    origin: str
    org: str | None
    turn: int
    # Differs for each turn that is begun, also after a failure or a hold.
    seq: int
    nexts: int
    # How many lanes share the run's rate.
    lanes: int
    expires_at: datetime
    resend_before: datetime | None
    changed: Changed | None
    is_dry: bool
    # A try has no journal to hold its guards, and runs that may share rows must see each other's.
    stores_guards_at_once: bool


class _Holder:
    _states: dict[type, object] | None = None

    def state(self, kind: type[T]) -> T:
        """Returns this scope's one instance of `kind`, so that a module can keep state of its own here."""
        if self._states is None:
            self._states = {}
        return cast(T, self._states.get(kind) or self._states.setdefault(kind, kind()))


class Warnings(list[str]):
    def add(self, warning: str) -> None:
        warning = cut(warning, MESSAGE_BYTES)
        if warning not in self and len(self) < MAX_WARNINGS:
            self.append(warning)


class TurnScope(_Holder):
    """What all the rows of a turn share."""

    def __init__(
        self, runtime: Runtime, info: RunInfo, journal: TurnJournal, warnings: Warnings, unanswered: int
    ) -> None:
        self.runtime = runtime
        self.info = info
        self.journal = journal
        self.warnings, self.warn = warnings, warnings.add
        # Says that the totals leave something out. A plan lists that with what it could not foresee.
        self.warn_of_gap: Callable[[str], None] = warnings.add
        self.unanswered = unanswered
        # A row that the turn left in flight has a doubt or a guard.
        self.left_something_open = False
        # The source of the open step has run a query on one of the app's databases.
        self.source_is_query = False
        # For the run's progress: the recipients emailed, and the seconds spent waiting for each rate.
        self.emails = 0
        self.waited: dict[str, float] = defaultdict(float)
        self.lock = threading.Lock()
        self._states = {}


class LoopTable(Protocol):
    """One of the app's tables, as a loop reads it. A key is JSON text."""

    @property
    def identity(self) -> str: ...

    @property
    def columns(self) -> Collection[str] | None:
        """The columns that the loop's function gets, or None for all of them."""

    @property
    def find_by(self) -> Sequence[str]:
        """The columns by which `find` leads to a row."""

    def current(self, keys: Sequence[str]) -> list[Row | None]:
        """Returns these rows as they are now, whole, and None for one that is gone or out of the job's reach."""

    def row_at(self, key: str) -> str:
        """Returns what a history's changes know the row by."""

    def gives_once(self, home: tuple[str, str] | None) -> bool: ...

    def key_at(self, cursor: str) -> str: ...

    def in_filter(self, row: Hidden) -> bool: ...

    def trim(self, row: Row) -> Row: ...

    def named(self, uids: Sequence[str], cursor: str | None) -> Iterator[tuple[str, Row, str]]:
        """Yields the key, row and cursor of each row with one of these uids that the loop would give."""


class Rows(Protocol):
    """What a scope knows of the source that its row came from."""

    gauge: Gauge

    @property
    def label(self) -> str:
        """Names the source in the key of an email."""

    def describe(self, key: str) -> tuple[str, object]:
        """Returns a row's uid and its whole key."""

    def home(self, key: str, cursor: str) -> tuple[str, str] | None:
        """For a row of one of the app's tables, returns the source that reads that table and the row's key in it."""

    def table_at(self, home: tuple[str, str] | None) -> LoopTable | None:
        """The table that holds the row with this `home`. With None, the source itself, if it is a table."""

    def gives_once(self, home: tuple[str, str] | None) -> bool:
        """Whether a row's key is certain not to come twice in one step."""

    def names_its_item(self, cursor: str, value: object) -> bool:
        """Whether an item's key is known to name the same item in a later run, as an id does and an index does not."""


def uid_of(rows: Rows, key: str) -> str:
    """What people know a row by. A batch is known by its key."""
    return key if is_batch_key(key) else rows.describe(key)[0]


class StepScope(Struct, frozen=True):
    name: str
    nexts: int
    rows: Rows
    repeatable: bool = False
    # The job gave `key=`, so two items may have one key.
    is_keyed: bool = False
    # The log may know an effect of a row, or an email of one, that the row's history does not.
    may_repeat: bool = True
    may_repeat_emails: bool = True
    # Called with a row's key when the row gets a history. If the row is a batch, it stores its members.
    keep_members: Callable[[str], None] = lambda key: None
    # The fields of an item by which `find` leads to it, besides those that its table names.
    find_by: Sequence[str] = ()


class Block(Struct, frozen=True):
    """An open `with_idempotency`, and the mark that stands for it while it has made a call and not committed."""

    key: str
    mark: Entry
    # What the log held under the key when the block was opened.
    seen: Entry | None


class RowScope(TimeLimits, _Holder):
    """The state of one row or, with no step, of the handler's code outside its loops."""

    _history: History | None = None
    _uid: str | None = None
    # The job's own code raised what ended the turn.
    ended_turn_itself = False
    # When the row began, if it is the first of its turn.
    first_at: float = 0
    block: Block | None = None
    # Under `batch_size=`, the scope is that of a whole batch, and `original` is the list of its items.
    batch: BatchInFlight | None = None
    # What the handler's thread is running besides the handler's own code.
    aside: Literal["", "source", "every_turn"] = ""
    # Effect keys hash these: how many loops the handler has passed, and the row that read_list has just given.
    loops_passed = 0
    listed_row = ""
    # The claimed call of sdk.once or sdk.http that is being made.
    call_in_flight: str | None = None
    # The function of sdk.write_sql is running, so a transaction is open.
    in_write_sql = False
    # The guarded calls that this run has made for the row.
    own_calls: tuple[Act, ...] = ()
    counts: dict[str, int | Decimal] | None = None
    # Under `collect=True`: the line that keeps what the row's function returned.
    collected: str | None = None
    doubts: dict[str, EachturnError] | None = None

    def __init__(
        self,
        turn: TurnScope,
        control: TurnControl,
        started: float | None = None,
        step: StepScope | None = None,
        key: str = "",
        cursor: str = "",
        value: object = None,
    ) -> None:
        TimeLimits.__init__(self, control, started)
        self.turn = turn
        self.step = step
        self.key = key
        self.cursor = cursor
        # The row as it was read, since the function may change it in place.
        self.original: Any = value if type(value) in (int, str) else copied(value)
        self.thread = threading.get_ident()

    @property
    def runtime(self) -> Runtime:
        return self.turn.runtime

    @property
    def uid(self) -> str | None:
        if self._uid is None and self.step:
            self._uid = uid_of(self.step.rows, self.key)
        return self._uid

    @property
    def logged_uid(self) -> str | None:
        return (uid := self.uid) and cut(uid, MESSAGE_BYTES)

    def doubt(self, key: str, error: EachturnError | None) -> None:
        """Opens a doubt or, with None, closes it. An open one fails the row even if its function swallows the error."""
        others = {name: doubt for name, doubt in (self.doubts or {}).items() if name != key}
        self.doubts = others | {key: error} if error else others
        self.needs_review = self.needs_review or error is not None

    def count(self, counts: Mapping[str, Any]) -> None:
        if self._history or not self.step:
            counts = {name: n for name, n in counts.items() if self.history.may_count(name)}
        self.counts = added(self.counts or {}, counts)

    def counted_since(self, before: Mapping[str, Any] | None) -> dict[str, Any]:
        earlier = before or {}
        return {name: n - earlier.get(name, 0) for name, n in (self.counts or {}).items() if n != earlier.get(name)}

    @property
    def home(self) -> tuple[str, str] | None:
        if self._history and self._history.start:
            return self._history.start.home
        return self.step.rows.home(self.key, self.cursor) if self.step and not self.batch else None

    @property
    def table(self) -> LoopTable | None:
        """The table that the row is from, if it is a row of one of the app's tables, or a batch of such rows."""
        home = self.batch.home(0) if self.batch else self.home
        return self.step.rows.table_at(home) if self.step and home else None

    def member_uids(self, numbers: Iterable[int]) -> tuple[str, ...]:
        assert self.step is not None
        assert self.batch is not None
        describe, batch = self.step.rows.describe, self.batch
        batch.uids = batch.uids or [cut(describe(member.key)[0], MESSAGE_BYTES) for member in batch.members]
        return tuple(batch.uids[number] for number in numbers)

    @property
    def has_history(self) -> bool:
        return self._history is not None

    @property
    def history(self) -> History:
        """Made at the row's first sdk call, so that a row which makes none costs nothing."""
        if self._history is None:
            if self.step is None:
                return self.turn.journal.handler
            self.take_up(history := self.turn.journal.new_history(), self.home)
            return history
        return self._history

    def take_up(self, history: History, home: tuple[str, str] | None) -> None:
        self._history, history.uid = history, self.logged_uid
        history.is_from_query = self.turn.source_is_query and home is None
        if self.step:
            self.step.keep_members(self.key)
        if history.start is None:
            history.open(self._batch_start(self.batch) if self.batch else self._start(home))

    def _start(self, home: tuple[str, str] | None) -> Start:
        try:
            text, digest = pack(self.original), fingerprint(self.original)
        except ValueError:
            return Start(self.key, self.cursor, home=home)
        return Start(self.key, self.cursor, text if len(text) <= JOURNAL_ROW_BYTES else None, digest, home)

    def _batch_start(self, batch: BatchInFlight) -> Start:
        start = Start(self.key, "", members=tuple(batch.members), table=batch.table)
        try:
            text = pack(self.original)
        except ValueError:
            return start
        return replace(start, value=text if len(text) <= JOURNAL_BATCH_BYTES else None, digest=fingerprint(text))

    @contextmanager
    def running(self, aside: Literal["source", "every_turn"]) -> Iterator[None]:
        """Takes the handler's thread out of the handler's history, for code that runs anew in every turn."""
        before, histories = (self._history, self.aside), self.turn.state(_Asides).histories
        self._history = histories.get(aside) or histories.setdefault(
            aside, self.turn.journal.new_history(recording=False)
        )
        self.aside = aside
        try:
            yield
        finally:
            self._history, self.aside = before

    @contextmanager
    def calling(self, label: str) -> Iterator[None]:
        self.call_in_flight = label
        try:
            yield
        finally:
            self.call_in_flight = None

    def begin(self, act: Act, ask_log: AskLog = lambda: None) -> Course:
        """Hands the next act to the history, which says what is to be done about it."""
        if self.call_in_flight:
            raise SetupError(
                f"The function of sdk.once({self.call_in_flight!r}) sends or writes through ctx.sdk, which a replay "
                "would skip. Move that after sdk.once. A call through sdk.http needs no sdk.once around it."
            )
        act = replace(act, line=calling_line(self.runtime.settings.app))
        if self.aside == "source":
            raise SetupError(
                f"A loop's source came to {named(act)}, and a source only reads: it runs again in every turn. If that "
                "is a request which changes nothing, name its path in the connection's reads=. Otherwise move it into "
                "the row's function."
            )
        self.has_acted = True
        return self.history.begin(act, ask_log)

    def new_entry(self, kind: str, key: str, **fields: Any) -> Entry:
        """Returns a log entry of this run and row, as a claim unless `fields` say otherwise."""
        info = self.turn.info
        expires = max(log_expiry(info.expires_at), self.block.mark.expires if self.block else 0)
        given: dict[str, Any] = {"state": State.SENDING, "expires": expires, "claim": new_id(), **fields}
        place: dict[str, Any] = {"step": self.step.name if self.step else None, "row": self.logged_uid, "org": info.org}
        run: dict[str, Any] = {"job": info.job, "origin": info.origin, "run_uid": info.run_uid}
        return Entry(format=FORMAT, kind=kind, key=key, at=self.runtime.now(), **{**run, **place, **given})

    def references(self, entry: Entry) -> list[Put]:
        """The writes by which `find` and `forget` get to the entry."""
        return self.runtime.stores.references.puts(entry.reference(self.turn.info.run), entry.terms)

    def row_terms(self, row: object) -> tuple[str, ...]:
        """The digests of the `find_by` columns of this row, or of one member of this batch."""
        names = self.find_by()
        return term_digests(row.get(name) if isinstance(row, Mapping) else getattr(row, name, None) for name in names)

    def find_by(self) -> tuple[str, ...]:
        """The columns by which `find` leads to this row. Warns if the loop does not read one."""
        if self.step is None:
            return ()
        table = self.table
        if table and table.columns and (unread := [name for name in table.find_by if name not in table.columns]):
            self.turn.warn(
                f"Step {self.step.name!r} does not read {', '.join(unread)}, so `find` cannot lead from there to its "
                "rows. Add the table's find_by columns to the loop's columns=."
            )
        return (*self.step.find_by, *(table.find_by if table else ()))

    def leave_to_other_writer(self, reason: PassedOver) -> BaseException:
        """Stops a row that another writer has deleted or taken out of the filter. Returns what to raise."""
        if not self.history.has_called:
            return self.history.fail(PassOver(reason))
        how = "deleted the row" if reason is PassedOver.DELETED else "took the row out of its loop's filter"
        return self.history.fail(
            RowDiverged(
                f"Someone else {how} after it had made a call, so nothing more was made or written. Check that call. "
                "To finish the row, put it back in the filter and send retry_failed. Otherwise dismiss it."
            )
        )

    def leave_out(self, causes: Mapping[int, PassedOver | EachturnError]) -> BaseException:
        """Stops a batch whose members at these places may not go on. Returns what to raise.

        If it has made no call, its function starts again without them. Otherwise the whole batch fails.
        """
        assert self.batch
        history = self.history
        if history.has_called:
            number, cause = next(iter(causes.items()))
            if isinstance(cause, PassedOver):
                cause = RowDiverged(
                    f"Someone else deleted the item {self.member_uids([number])[0]:.60}, or took it out of the filter, "
                    "after its batch had made a call, so nothing more was made. Put it back and send retry_failed, or "
                    'dismiss it and send that with "changed": "same".'
                )
            return history.fail(cause)
        has_acted = any(act.may_be_made for act in history.acts() if act.number != history.met[-1].number)
        for number, cause in causes.items():
            self.batch.leave(number, left_by(cause, is_bound=has_acted))
        return history.fail(PassOver(PassedOver.NO_LONGER_MATCHES))

    def start_again(self) -> None:
        """Readies a batch that has lost members for another call of its function, which repeats none of its acts."""
        journal = self.turn.journal
        history = journal.new_history(self.history.for_retry())
        self._states = self.counts = self.block = None
        self.take_up(history, None)
        journal.swap(history, self.key)

    def start_again_later(self) -> Signal:
        """Leaves such a batch in flight, for the next turn. Returns what to raise."""
        self.start_again()
        return self.end_turn(TurnEnd())

    @property
    def leaves_something_open(self) -> bool:
        """Whether ending here would leave a doubt, or a guard."""
        acts = self._history.acts() if self._history and self.step else []
        return bool(self.doubts) or any(a.result is Result.IN_DOUBT or (a.guards and a.may_be_made) for a in acts)


class _Asides:
    def __init__(self) -> None:
        self.histories: dict[str, History] = {}


CURRENT: ContextVar[RowScope] = ContextVar("eachturn_scope")


def current(*, acts: bool = True, owner: TurnControl | None = None) -> RowScope:
    """Returns the caller's scope, or raises if it may no longer act.

    `owner` is the turn that handed out what was called. It fails if the caller is a thread with no scope, whose error
    the job may never see.
    """
    scope = CURRENT.get(None)
    if scope is None or (acts and scope.thread != threading.get_ident()):
        error = SetupError(
            "eachturn was called outside a turn, or from a thread of the job's own, where it cannot keep a row's calls "
            "in order. Call it from the handler or the row's function; for threads, give the loop concurrency=."
        )
        if scope is not None:
            scope.end_turn(error)
        elif owner is not None:
            owner.end_turn(error)
            owner.lost_a_call = True
        raise error
    if scope.in_write_sql:
        error = SetupError(
            "The function of write_sql called ctx.sdk or ctx.job while its transaction was open, so it was rolled "
            "back. Use only the session in there. Make the call before or after, and pass in values such as sdk.now()."
        )
        scope.end_turn(error)
        raise error
    scope.check(acts=acts)
    return scope


@contextmanager
def entered(owner: TurnControl | None = None, *, acts: bool = True) -> Iterator[RowScope]:
    """Wraps each call that a job makes. An error that is not the row's fault ends the turn, even if it is swallowed."""
    scope = current(acts=acts, owner=owner)
    try:
        yield scope
    except (StoreUnavailable, LeaseLost) as error:
        signal = scope.end_turn(error)
        raise signal from signal.__cause__
    except SetupError as error:
        scope.end_turn(error)
        raise
