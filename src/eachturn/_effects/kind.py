"""What a kind of effect must say about itself: its key, its call, its dry answer and how it is shown."""

from __future__ import annotations

from abc import abstractmethod
from datetime import datetime
from typing import TYPE_CHECKING, Any, ClassVar

from msgspec import Struct
from msgspec.structs import replace

from eachturn._engine.scope import RowScope
from eachturn._model.entries import Entry, State, log_expiry, new_id
from eachturn._model.journal import Act
from eachturn._model.limits import FORMAT
from eachturn._store.models import Put
from eachturn._store.runtime import Runtime
from eachturn.errors import EachturnError, Hold, Signal

if TYPE_CHECKING:
    from eachturn._effects.dry import DryExecutor


class Verdict(Struct, frozen=True):
    """What came of a call: the entry to store, how many tries such an outcome gets, and what then ends the turn."""

    entry: Entry
    tries: int = 1
    trouble: Signal | None = None
    unanswered: bool = False


class EffectKind:
    """One kind of effect, listed in `registry.KINDS`. An instance is one call of that kind, made for one row."""

    # Stored in the log, so it must never change.
    name: ClassVar[str]
    service: ClassVar[str]
    # What people call one, as in "2 emails".
    noun: ClassVar[str]
    # The names of its lists in the answers to `try` and `status`, and the fields of an entry that people see.
    try_list: ClassVar[str]
    unsettled_list: ClassVar[str]
    details: ClassVar[tuple[str, ...]]
    # What the operator is told about one that is unsettled, and whether `resend_in_doubt` makes it again.
    advice: ClassVar[str]
    resendable: ClassVar[bool] = False
    # Whether the operator must give the service's id to say that it happened.
    settles_by_id: ClassVar[bool] = False
    # Whether a row with one in doubt may only repeat that call, and make no other act.
    doubt_blocks_row: ClassVar[bool] = False

    scope: RowScope

    @staticmethod
    @abstractmethod
    def describe(entry: Entry) -> str:
        """Says in one line what the effect was."""

    @abstractmethod
    def entry(self) -> Entry:
        """Returns the log entry to claim. Its key decides which later calls are this same effect."""

    @abstractmethod
    def act(self, entry: Entry) -> Act:
        """Returns what the journal knows the effect by."""

    @abstractmethod
    def take_over(self, found: Entry, fresh: Entry) -> Entry | None:
        """Returns the claim to put in place of an entry found under this key, or None if that entry is the outcome."""

    @abstractmethod
    def call(self, claim: Entry) -> Verdict:
        """Calls the service once, and says what its answer proves."""

    @abstractmethod
    def dry_run(self, dry: DryExecutor, entry: Entry) -> tuple[Entry, bool]:
        """Lists the call in a dry try's answer, and returns what `perform` would."""

    @abstractmethod
    def doubt(self, entry: Entry) -> EachturnError:
        """Returns the error that fails a row whose effect may or may not have happened."""

    # A kind need not define the rest.

    @staticmethod
    def settled(runtime: Runtime, entry: Entry, *, happened: bool, service_id: str | None) -> Entry:
        """Returns the entry as it stands once the operator has said whether the effect happened."""
        return replace(entry, state=State.SENT if happened else State.FAILED)

    @staticmethod
    def service_id(entry: Entry) -> str | None:
        """Returns the service's id of what the effect made, for `find`."""
        return None

    @staticmethod
    def can_be_asked_again(entry: Entry, now: datetime) -> bool:
        """Whether a retry would settle this doubt by itself, as far as the entry shows."""
        return False

    @staticmethod
    def forgotten_answer(entry: Entry) -> str | None:
        """Returns what a later call under the same key is answered with, once the real answer has been erased."""
        return None

    @property
    def callee(self) -> str | None:
        """Whose outage unanswered calls would point to. With None, each concerns its own row alone."""
        return self.service

    def claimed(self, fresh: Entry) -> Entry:
        """Returns the claim to store under a key that has no entry yet."""
        return fresh

    def prepare(self) -> None:
        """Does whatever can be slow or can fail before the claim, where it leaves nothing in doubt."""

    def not_called(self) -> None:
        """Undoes `prepare`, when the log has answered in the service's place."""

    def is_busy(self, found: Entry) -> bool:
        """Whether an unsettled entry is another worker's call that is still under way, and is worth waiting for."""
        return False

    def other_key(self, found: Entry) -> str | None:
        """Returns the key to use instead, if the entry found under this one is another effect's."""
        return None

    def check_same(self, found: Entry) -> None:
        """Raises if a replayed call differs from the logged one in a way that matters."""

    def companions(self, claim: Entry) -> list[Put]:
        """Returns the writes that must be stored together with the claim, or raises to refuse the claim."""
        return []

    def reconsider(self, claim: Entry) -> str:
        """Looks at why a companion was refused. Returns the key to claim next, or raises."""
        return claim.key

    def guards_held(self) -> tuple[tuple[str, str], ...] | None:
        """Returns those of the act's guards that the claim took."""
        return None


def new_entry(scope: RowScope, kind: str, key: str, **fields: Any) -> Entry:
    info = scope.turn.info
    expires = max(log_expiry(info.expires_at), scope.block.expires if scope.block else 0)
    given: dict[str, Any] = {"state": State.SENDING, "expires": expires, "claim": new_id(), **fields}
    return Entry(
        format=FORMAT,
        kind=kind,
        key=key,
        job=info.job,
        origin=info.origin,
        run_uid=info.run_uid,
        org=info.org,
        at=scope.runtime.now(),
        step=scope.step.name if scope.step else None,
        row=scope.logged_uid,
        **given,
    )


def references(scope: RowScope, entry: Entry, *terms: str | None) -> list[Put]:
    """The writes by which `find` and `forget` get from each of these terms to the entry."""
    return scope.runtime.stores.references.puts(entry.reference(scope.turn.info.run), filter(None, terms))


def refuse_if_forgotten(scope: RowScope, entry: Entry) -> None:
    """Fails the row for good. Given an empty answer, or an error that it could catch, the job might pay another way."""
    if entry.forgotten:
        said = "This was done before, and its result has since been erased by forget. Take the row out of the filter."
        scope.fail(error := EachturnError(said, code="RESULT_FORGOTTEN"))
        raise error


def may_be_a_repeat(scope: RowScope, entry: Entry) -> bool:
    """Whether a retry cannot tell if its run made this effect.

    Outside a row, a key counts the `next` calls so far, and a retry need not make as many as its run did.
    """
    uncertain = scope.turn.info.replays_only and not scope.step and not scope.block
    return uncertain and scope.runtime.stores.log.read(entry.kind, entry.key) is None


def mark_followed(scope: RowScope, refusal: Entry, *, code: str = "JOB_HELD") -> None:
    """Makes a refusal final, because the row went on, perhaps to another card. Asking again could act twice."""
    log, followed = scope.runtime.stores.log, replace(refusal, followed=True)
    if (
        not scope.turn.info.is_dry
        and not log.save_if_unchanged(followed, refusal)
        and log.read(refusal.kind, refusal.key) != followed
    ):
        raise scope.end_turn(Hold(30, "Another run is making the same call.", code=code))
