"""Which turn, step and row an sdk call is made for."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime
from decimal import Decimal
from typing import Protocol, TypeVar, cast

from msgspec import Struct, field

from eachturn._engine.deadlines import Guard, TurnControl
from eachturn._engine.history import RowJournal
from eachturn._engine.journal import TurnJournal
from eachturn._model.encoding.codec import cut, from_json
from eachturn._model.encoding.values import copied, fingerprint, item_mark, pack
from eachturn._model.entries import Entry
from eachturn._model.journal import Act, Result, Start
from eachturn._model.limits import JOURNAL_ROW_BYTES, MAX_WARNINGS, MESSAGE_BYTES
from eachturn._model.sources import is_index
from eachturn._store.runtime import Runtime
from eachturn.errors import EachturnError, LeaseLost, SetupError, StoreUnavailable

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
    nexts: int
    # How many lanes share the run's rate.
    lanes: int
    expires_at: datetime
    resend_before: datetime | None
    replays_only: bool
    is_dry: bool


class _Holder:
    _states: dict[type, object] | None = None

    def state(self, kind: type[T]) -> T:
        """Returns this scope's one instance of `kind`, so that a module can keep state of its own here."""
        if self._states is None:
            self._states = {}
        return cast(T, self._states.get(kind) or self._states.setdefault(kind, kind()))


class TurnScope(_Holder):
    """What all the rows of a turn share."""

    def __init__(
        self, runtime: Runtime, info: RunInfo, journal: TurnJournal, warnings: list[str], unanswered: int
    ) -> None:
        self.runtime = runtime
        self.info = info
        self.journal = journal
        self.warnings = warnings
        self.unanswered = unanswered
        # A row that the turn left in hand has a doubt or a payment.
        self.left_something_open = False
        # For the run's progress: the recipients emailed, and the seconds spent waiting for each rate.
        self.emails = 0
        self.waited: dict[str, float] = defaultdict(float)
        self.lock = threading.Lock()
        self._states = {}

    def warn(self, warning: str) -> None:
        warning = cut(warning, MESSAGE_BYTES)
        if warning not in self.warnings and len(self.warnings) < MAX_WARNINGS:
            self.warnings.append(warning)


class Rows(Protocol):
    """What a scope knows of the source that its row came from."""

    @property
    def label(self) -> str:
        """Names the source in the key of an email."""

    def describe(self, key: str) -> tuple[str, object]:
        """Returns a row's uid and its whole key."""

    def home(self, key: str, cursor: str) -> tuple[str, str] | None:
        """For a row of one of the app's tables, returns the source that reads that table and the row's key in it."""

    def is_only_a_place(self, key: str, cursor: str, value: object) -> bool:
        """Whether the key is a position in a list, at which a later run may find another item."""


class StepScope(Struct, frozen=True):
    name: str
    nexts: int
    rows: Rows
    repeatable: bool = False
    # The job gave `key=`, so two items may have one key.
    is_keyed: bool = False


class Block(Struct, frozen=True):
    """An open `with_idempotency`."""

    key: str
    expires: int
    # For the keys of its effects: how many of each call it has made, and the key of each email.
    ordinals: dict[str, int] = field(default_factory=dict)
    emails: dict[str, str] = field(default_factory=dict)


class RowScope(Guard, _Holder):
    """The state of one row or, with no step, of the handler's code outside its loops."""

    _journal: RowJournal | None = None
    _uid: str | None = None
    # The job's own code raised what ended the turn.
    ended_turn_itself = False
    # When the row began, if it is the first of its turn.
    first_at: float = 0
    block: Block | None = None
    # The IterableJob's hook that is running, if it is one that can run in any turn. Effect keys hash it.
    hook = ""
    # The claimed call of sdk.once or sdk.http that is being made.
    call_in_hand: str | None = None
    counts: dict[str, int | Decimal] | None = None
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
        Guard.__init__(self, control, started)
        self.turn = turn
        self.step = step
        self.key = key
        self.cursor = cursor
        # The row as it was read, since the function may change it in place.
        self.original = value if type(value) in (int, str) else copied(value)
        self.thread = threading.get_ident()

    @property
    def runtime(self) -> Runtime:
        return self.turn.runtime

    @property
    def uid(self) -> str | None:
        if self._uid is None and self.step:
            self._uid = self.step.rows.describe(self.key)[0]
        return self._uid

    def doubt(self, key: str, error: EachturnError | None) -> None:
        """Opens a doubt or, with None, closes it. An open one fails the row even if its function swallows the error."""
        others = {name: doubt for name, doubt in (self.doubts or {}).items() if name != key}
        self.doubts = others | {key: error} if error else others
        self.needs_review = self.needs_review or error is not None

    @property
    def logged_uid(self) -> str | None:
        return (uid := self.uid) and cut(uid, MESSAGE_BYTES)

    @property
    def home(self) -> tuple[str, str] | None:
        if self._journal and self._journal.start:
            return self._journal.start.home
        return self.step.rows.home(self.key, self.cursor) if self.step else None

    @property
    def identity_across_runs(self) -> list[str | None]:
        start = self.journal.start
        assert start is not None
        if start.home:
            # The rest of the source's name is its index, which another run need not use.
            return [start.home[0].partition(",")[0], start.home[1]]
        is_place = self.step is not None and self.step.rows.is_only_a_place(self.key, start.cursor, self.original)
        return [self.turn.info.org, (is_place and item_mark(self.original)) or self.key]

    @property
    def item_at_index(self) -> str | None:
        """For an item that is known only by its index in a list, a digest by which a retry can tell if it has moved."""
        if (
            self.step is None
            or not self.cursor
            or not self.step.rows.is_only_a_place(self.key, self.cursor, self.original)
        ):
            return None
        return item_mark(self.original) if is_index(from_json(self.cursor)) else None

    @property
    def has_journal(self) -> bool:
        return self._journal is not None

    @property
    def journal(self) -> RowJournal:
        """Made at the row's first sdk call, so that a row which makes none costs nothing."""
        if self._journal is None:
            if self.step is None:
                return self.turn.journal.outside
            self._journal = RowJournal(self.start(self.home), recording=self.turn.journal.recording)
        return self._journal

    def start(self, home: tuple[str, str] | None) -> Start:
        try:
            text, digest = pack(self.original), fingerprint(self.original)
        except ValueError:
            return Start(self.key, self.cursor, home=home)
        return Start(self.key, self.cursor, text if len(text) <= JOURNAL_ROW_BYTES else None, digest, home)

    def take_up(self, journal: RowJournal) -> None:
        self._journal = journal

    @contextmanager
    def journalled(self, recording: bool, hook: str = "") -> Iterator[None]:
        """Turns the handler's journal on or off. It is off for sources and hooks, which run anew in every turn."""
        before, self._journal = self._journal, None if recording else RowJournal(None, recording=False)
        outer, self.hook = self.hook, hook
        try:
            yield
        finally:
            self._journal, self.hook = before, outer

    @contextmanager
    def calling(self, label: str) -> Iterator[None]:
        self.call_in_hand = label
        try:
            yield
        finally:
            self.call_in_hand = None

    def begin(self, act: Act) -> Act | None:
        """Records the next act in the journal, and returns what is known of it from an earlier call."""
        if self.call_in_hand:
            raise SetupError(
                f"The function of sdk.once({self.call_in_hand!r}) sends or writes through ctx.sdk, which a replay "
                "would skip. Move that after sdk.once. A call through sdk.http needs no sdk.once around it."
            )
        journal, self.has_acted = self.journal, True
        journal.uid = self.logged_uid
        known = journal.begin(act)
        if known and known.content != act.content and known.may_be_made and act.outline and not journal.is_replay:
            where = f"A row of step {self.step.name!r}" if self.step else "The code outside the loops"
            self.turn.warn(
                f"{where} came again to a call ({act.kind}) that it had made, now with other content, and did not "
                "repeat it. If it is a new one, give it a key, with key= or with_idempotency."
            )
        if self.step is None and act.content in self.turn.journal.at_last_position and not (known or self.block):
            self.warn_of_repeat(act.kind)
        return known

    def warn_if_key_was_used(self, entry: Entry) -> None:
        """Warns if the log answered a new item's call with one that an earlier item made under the same `key=`."""
        if not (self.step and self.step.is_keyed) or self.block or self.journal.resumed:
            return
        is_first = all(act.key != entry.key for act in self.journal.acts[:-1])
        if is_first and (entry.origin, entry.step, entry.row) == (
            self.turn.info.origin,
            self.step.name,
            self.logged_uid,
        ):
            self.turn.warn(
                f"An item of step {self.step.name!r} had an earlier item's key, so its call ({entry.kind}) was not "
                "made. If they are not the same item, give a key that is unique."
            )

    def warn_of_repeat(self, kind: str) -> None:
        self.turn.warn(
            f"The same call ({kind}) was made again after ctx.job.next, since each position has its own effects. To "
            "make it once, test ctx.job.position, or give it a key, with key= or with_idempotency."
        )

    def fail(self, error: Exception) -> None:
        """Fails the row even if its function swallows the error, and refuses its later acts."""
        self.journal.failure = self.journal.failure or error

    @property
    def leaves_something_open(self) -> bool:
        """Whether ending here would leave a doubt, or a payment in an unfinished row."""
        acts = self._journal.every_act() if self._journal and self.step else []
        return bool(self.doubts) or any(act.result is Result.IN_DOUBT or (act.pays and act.may_be_made) for act in acts)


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
