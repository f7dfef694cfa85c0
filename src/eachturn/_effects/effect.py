"""The base of every email, call and start. A kind gives only its identity, its call, its verdict and its display.

`wait_for_slot` keeps a run's calls to a service under a rate, which its threads and lanes share.
"""

from __future__ import annotations

import re
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from eachturn._effects.keys import call_token
from eachturn._engine.attribution import attributed
from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import cut, key_text
from eachturn._model.entries import Entry, State
from eachturn._model.journal import Act
from eachturn._model.limits import DAY, KEEP_DAYS, MESSAGE_BYTES
from eachturn._model.usage import Usage
from eachturn._store.models import Put
from eachturn._store.runtime import Runtime
from eachturn.errors import EachturnError, EffectInDoubt, Interrupted, InvalidValue, RowDiverged, Signal

# How often a call that carries a token is tried while its outcome is unknown.
TRIES_WITH_TOKEN = 3


class Verdict(Struct, frozen=True):
    """What came of a call: the entry to store, how many tries such an outcome gets, and what then ends the turn."""

    entry: Entry
    tries: int = 1
    trouble: Signal | None = None
    unanswered: bool = False


class _Ordinals(Counter[str]):
    """For each sequence of log keys, named by its first: how many are known to be in use."""


class Effect:
    """One kind of effect, listed in `registry.KINDS`. An instance is one effect of that kind, for one row."""

    # Stored in the log, so it must never change.
    name: ClassVar[str]
    service: ClassVar[str]
    # What people call one, as in "2 emails".
    noun: ClassVar[str]
    # The names of its lists in the answers to `try` and `status`, and the fields of an entry that people see.
    try_list: ClassVar[str]
    unsettled_list: ClassVar[str]
    details: ClassVar[tuple[str, ...]] = ("request", "token")
    # What the operator is told about one that is unsettled, and whether `resend_in_doubt` makes it again.
    advice: ClassVar[str]
    resendable: ClassVar[bool] = True
    # Whether the operator must give the service's id to say that it happened.
    settles_by_id: ClassVar[bool] = False
    # A call, unlike an email or a start, may move money, and the job may depend on its answer.
    is_call: ClassVar[bool] = True
    # Whether a row with one in doubt may only repeat that call, and make no other act.
    doubt_blocks_row: ClassVar[bool] = False

    # For how many seconds the service knows a repeat by its token, or None if it cannot.
    token_window: float | None = None
    # Whether a later run must not repeat it for a row that is unfinished.
    guarded = False
    # The log is known to have nothing under its key.
    is_unlogged = False
    # The part of `spends` that its row had already counted, in an earlier day or month.
    recounted = Usage()

    def __init__(self, scope: RowScope, label: str, key: object = None) -> None:
        """`label` is for people. `key` is the job's own."""
        self.scope = scope
        self.label = cut(label, MESSAGE_BYTES)
        self.chosen = None if key is None else key_text(key)
        if key is not None and self.chosen is None:
            raise InvalidValue(f"{self.label} was given key={key!r:.80}. Give text, such as f'reminder:{{uid}}'.")

    # Its identity.

    @abstractmethod
    def act(self) -> Act:
        """Returns what the history knows it by, with the log key that it gets if it is new."""

    def _act(self, key: str, to: str, **identity: Any) -> Act:
        flags: dict[str, Any] = {
            "what": self.label[:80],
            "is_call": self.is_call,
            "keyed": self.chosen is not None,
            "guarded": self.guarded,
        }
        return Act(self.name, key, to, **(flags | identity))

    def _unused(self, key_of: Callable[[int], str]) -> str:
        """The first key of a sequence that no act of the history has."""
        ordinals, taken = self.scope.state(_Ordinals), self.scope.history.keys
        key = first = key_of(0)
        if first in taken:
            while (key := key_of(ordinals[first])) in taken:
                ordinals[first] += 1
        return key

    def entry(self, key: str) -> Entry:
        """Returns the log entry to claim."""
        kept = {} if self.chosen is None else {"expires": int(self.scope.runtime.clock()) + KEEP_DAYS * DAY}
        return attributed(self.scope, self.scope.new_entry(self.name, key, **kept, **self.logged()))

    def logged(self) -> dict[str, Any]:
        """The fields that its log entry has besides those of every entry."""
        return {"request": self.label}

    def differs_from(self, found: Entry, fresh: Entry) -> bool:
        """Whether the entry that the log has under its key says something else."""
        return None not in (found.params, fresh.params) and found.params != fresh.params

    def mismatch(self) -> EachturnError:
        return RowDiverged(
            f"{self.label} was made before for this row or block, with other content, so it was not made again. If "
            'they are two calls, give each a key=, or send retry_failed with "changed": "new".'
        )

    # Its call and its verdict.

    @abstractmethod
    def call(self, claim: Entry) -> Verdict:
        """Calls the service once, and says what its answer proves."""

    def prepare(self) -> None:
        """Does whatever can be slow or can fail before the claim, where it leaves nothing in doubt."""

    def spends(self) -> Usage:
        """Returns the emails and money that the call would use. It is asked once, after `prepare`, before any claim."""
        return (self.is_call and stated_money()) or Usage()

    def not_called(self) -> None:
        """Undoes `prepare`, when the log has answered in the service's place."""

    @property
    def callee(self) -> str | None:
        """Whose outage unanswered calls would point to. With None, each concerns its own row alone."""
        return self.service

    def token(self, entry: Entry) -> str:
        return call_token(entry.key, entry.generation)

    def claimed(self, fresh: Entry) -> Entry:
        """Returns the claim to store under a key that has no entry yet."""
        return fresh if self.token_window is None else replace(fresh, token=self.token(fresh))

    def take_over(self, found: Entry, fresh: Entry) -> Entry | None:
        """Returns the claim to put in place of an entry found under its key, or None if that entry is the outcome."""
        if not (found.made or found.unsettled):
            # A service may keep a refusal under its token, so asking again after one takes a new token.
            return None if found.followed else self.claimed(replace(fresh, generation=self.generation_after(found)))
        if found.made or self.is_busy(found):
            return None
        again = replace(fresh, generation=found.generation, token=found.token, asked_at=found.asked_at or found.at)
        resend_before = self.scope.turn.info.resend_before
        is_resent = self.resendable and resend_before is not None and found.at < resend_before
        return again if is_resent or (found.status is None and self.may_ask_again(again)) else None

    def is_new_attempt(self, found: Entry, claim: Entry) -> bool:
        """Whether a claim that replaces an entry is another attempt, so that the earlier one must be kept.

        It is not if the service knows it as a repeat, or if the earlier one never reached the service.
        """
        if found.unsettled:
            return not (found.status is None and self.may_ask_again(claim))
        return bool(found.status or found.error or found.settled or found.forgotten)

    def generation_after(self, refused: Entry) -> int:
        return refused.generation + 1

    def may_ask_again(self, claim: Entry) -> bool:
        """Whether the service still knows the token of the call that went unanswered."""
        age = claim.at - (claim.asked_at or claim.at)
        return claim.token is not None and self.token_window is not None and age.total_seconds() < self.token_window

    @property
    def longest_call(self) -> timedelta:
        return timedelta(seconds=self.scope.control.row_timeout)

    def is_busy(self, found: Entry) -> bool:
        """Another thread or lane may be calling under the same key or block. That is no doubt until it is overdue."""
        is_young = self.scope.runtime.now() - found.at < self.longest_call
        return (self.chosen is not None or self.scope.block is not None) and found.state is State.SENDING and is_young

    @property
    def is_shared(self) -> bool:
        """Whether the job has given it a key that another row or run may give too."""
        return self.chosen is not None

    def other_key(self, found: Entry) -> str | None:
        """Returns the key to use instead, if the entry found under this one is another effect's."""
        return None

    def companions(self, claim: Entry) -> list[Put]:
        """Returns the writes that must be stored together with the claim."""
        return []

    def alias(self, claim: Entry) -> str | None:
        """A second key under which the effect is made only once, if the job has given one to the service."""
        return None

    def reconsider(self, claim: Entry) -> str:
        """Looks at why a companion was refused, and returns the key to claim next."""
        return claim.key

    def made(self, claim: Entry, **fields: Any) -> Entry:
        """An answer that comes after its turn is `late`: another turn may have failed the row as in doubt."""
        control = self.scope.control
        return replace(claim, state=State.SENT, late=control.clock() > control.deadline, **fields)

    def unanswered(self, claim: Entry, cause: str) -> Verdict:
        in_doubt = replace(claim, state=State.IN_DOUBT, error=cut(cause, MESSAGE_BYTES))
        return Verdict(in_doubt, TRIES_WITH_TOKEN if self.may_ask_again(claim) else 1, unanswered=True)

    @staticmethod
    def refused(claim: Entry, cause: str, **fields: Any) -> Entry:
        """A refusal frees the claim, but says nothing of an earlier call that went unanswered."""
        state = State.IN_DOUBT if claim.asked_at else State.FAILED
        return replace(claim, state=state, error=cut(cause, MESSAGE_BYTES), **fields)

    @staticmethod
    def settled(runtime: Runtime, entry: Entry, *, happened: bool, service_id: str | None) -> Entry:
        """Returns the entry as it stands once the operator has said whether the effect happened."""
        return replace(entry, state=State.SENT if happened else State.FAILED)

    # Its display.

    @abstractmethod
    def shown(self) -> dict[str, Any]:
        """Returns the effect as a dry try lists it."""

    def dry_answer(self, entry: Entry, number: int) -> Entry:
        """Returns the outcome that a dry try makes up for the `number`th effect of its kind."""
        return replace(entry, state=State.SENT)

    @staticmethod
    def describe(entry: Entry) -> str:
        """Says in one line what the effect was."""
        return str(entry.request)

    def doubt(self, entry: Entry) -> EachturnError:
        """Returns the error that fails a row whose effect may or may not have happened."""
        action = self.scope.history.command
        cause = f" ({entry.error[:120]})" if entry.error else ""
        if self.may_ask_again(replace(entry, at=self.scope.runtime.now(), asked_at=entry.asked_at or entry.at)):
            remedy = f"{action} can safely ask again, or say what happened with settle."
        else:
            remedy = f'Say what happened with settle, or make it anyway: {action} with "resend_in_doubt".'
        return EffectInDoubt(f"{str(entry.request)[:120]} may or may not have been made{cause}. {remedy}")

    @staticmethod
    def can_be_asked_again(entry: Entry, now: datetime) -> bool:
        """Whether a retry would settle this doubt by itself. Most services know a token for a day."""
        return entry.token is not None and now - (entry.asked_at or entry.at) < timedelta(hours=23)

    @staticmethod
    def forgotten_answer(entry: Entry) -> str | None:
        """Returns what a later call under the same key is answered with, once the real answer has been erased."""
        return None


_STATED: ContextVar[Usage | None] = ContextVar("eachturn_stated_money", default=None)


def stated_money() -> Usage | None:
    """What the job has said that each call moves, or None outside `sdk.moving`."""
    return _STATED.get()


@contextmanager
def stating_money(money: object) -> Iterator[None]:
    example = 'Give a whole amount for each currency, in its smallest unit, such as {"usd": 500_00} for 500 dollars.'
    if not isinstance(money, Mapping):
        raise InvalidValue(f"sdk.moving was given a {type(money).__name__}. {example}")
    stated = Usage()
    for currency, amount in money.items():
        if not (isinstance(currency, str) and re.fullmatch("[A-Za-z]{3}", currency)):
            raise InvalidValue(f"sdk.moving was given {currency!r:.40}, which is not a currency's code. {example}")
        # DynamoDB gives its numbers as Decimals. A float is more likely dollars than cents.
        is_number = type(amount) is int or (isinstance(amount, Decimal) and amount.is_finite())
        if not (is_number and 0 <= amount < 10**18 and amount == int(amount)):
            raise InvalidValue(f"sdk.moving was given {amount!r:.40} for {currency}. {example}")
        stated += Usage.of({currency.lower(): int(amount)})
    token = _STATED.set(stated)
    try:
        yield
    finally:
        _STATED.reset(token)


def refuse_if_forgotten(scope: RowScope, entry: Entry) -> None:
    """Fails the row for good. Given an empty answer, or an error that it could catch, the job might pay another way."""
    if entry.forgotten:
        said = "This was done before, and its result has since been erased by forget. Take the row out of the filter."
        raise scope.history.fail(EachturnError(said, code="RESULT_FORGOTTEN"))


class _Pace:
    def __init__(self) -> None:
        # For each service: the seconds from the start of the turn to the last slot that was given out.
        self.taken: dict[str, float] = defaultdict(float)


def wait_for_slot(scope: RowScope, service: str, rate: float | None, units: int = 1) -> None:
    """Waits out the call's share of the rate. Waiting before the call makes the pace hold from turn to turn."""
    if not rate:
        return
    control, taken = scope.control, scope.turn.state(_Pace).taken
    with scope.turn.lock:
        now, before = control.clock(), control.started + taken[service]
        slot = max(now, before + units * scope.turn.info.lanes / rate)
        if taken[service] <= 0:
            slot = min(slot, (now + control.deadline) / 2)
        if slot < control.deadline:
            taken[service] = slot - control.started
            scope.turn.waited[service] += slot - now
    if slot >= control.deadline:
        # This call ends the turn, but not before the threads with earlier slots have had theirs.
        with scope.shielded():
            control.sleep_until(min(before + 1, control.deadline))
            raise scope.end_turn(Interrupted())
    scope.wait_until(slot)


def free_slot(scope: RowScope, service: str, rate: float | None, units: int = 1) -> None:
    """Frees the slot of a call that was already made. Otherwise a turn could spend all its time waiting on those."""
    if rate:
        with scope.turn.lock:
            scope.turn.state(_Pace).taken[service] -= units * scope.turn.info.lanes / rate
