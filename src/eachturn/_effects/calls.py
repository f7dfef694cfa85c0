"""What `sdk.once` and the writes of `sdk.http` share: how a call to any service is known, and when it is made again."""

from __future__ import annotations

from abc import abstractmethod
from collections import Counter
from datetime import datetime, timedelta
from typing import Any

from msgspec.structs import replace

from eachturn._effects.dry import DryExecutor
from eachturn._effects.keys import call_key, call_token, chosen_call_key, stretch_of
from eachturn._effects.kind import EffectKind, Verdict, mark_followed, may_be_a_repeat, new_entry
from eachturn._effects.protocol import EXECUTOR
from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import cut, key_text
from eachturn._model.encoding.values import fingerprint
from eachturn._model.entries import Entry, State
from eachturn._model.journal import Act, Result
from eachturn._model.limits import DAY, KEEP_DAYS, MESSAGE_BYTES
from eachturn.errors import EffectInDoubt, InvalidValue, NotMade, SetupError

# How often a call that carries a token is tried while its outcome is unknown.
TRIES_WITH_TOKEN = 3


class _History:
    """What one row has come to so far, by destination."""

    def __init__(self) -> None:
        self.ordinals: Counter[str] = Counter()
        # The last call to each, unless it was made.
        self.unmade: dict[tuple[object, ...], Entry] = {}


class ServiceCall(EffectKind):
    resendable = True
    details = ("request", "token")

    def __init__(
        self, scope: RowScope, *, label: str, to: str, content: str, key: object, token_window: float | None
    ) -> None:
        """`label` is for people. `to` and `content` are where the call goes and what it says, as stored data.

        `token_window` is for how many seconds the service knows a repeat by its token, and None if it cannot.
        """
        self.scope = scope
        self.label = cut(label, MESSAGE_BYTES)
        self.token_window = token_window
        self._to = to
        self._outline = fingerprint([to, stretch_of(scope)])
        self._content = fingerprint([content, stretch_of(scope)])
        self._chosen = None if key is None else key_text(key)
        if key is not None and self._chosen is None:
            raise InvalidValue(f"{self.label} was given the key {key!r:.80}. Give text, such as f'reminder:{{uid}}'.")

    @abstractmethod
    def shown(self) -> dict[str, Any]:
        """Returns the call as a dry try lists it."""

    @staticmethod
    def describe(entry: Entry) -> str:
        return str(entry.request)

    @staticmethod
    def can_be_asked_again(entry: Entry, now: datetime) -> bool:
        """The entry does not say how long its service knows the token. Most do for a day."""
        return entry.token is not None and now - (entry.asked_at or entry.at) < timedelta(hours=23)

    def make(self) -> Entry:
        """Makes the call unless it has been made, and returns its outcome. Raises if that is unknown."""
        scope, history = self.scope, self.scope.state(_History)
        if scope.step and scope.journal.resumed and not scope.journal.is_replay:
            self._pair_with_earlier()
        destination = self._outline, scope.journal.item, scope.block.key if scope.block else None
        if self._chosen is None and (last := history.unmade.get(destination)):
            # This may be the job's own second try. It must not repeat a doubt, now or in a later call of the row.
            if last.unsettled:
                raise self.doubt(last)
            # Only a row's journal can tell later that two calls which said different things were not the same call.
            is_another = scope.step and not scope.block and last.params != self._content
            if not (last.followed or is_another or last.key in (scope.doubts or {})):
                mark_followed(scope, last)
        entry = self.entry()
        if self._chosen is None and may_be_a_repeat(scope, entry):
            raise SetupError(
                f"The retry came to {self.label} outside any row, at a position where it cannot tell whether the run "
                "made that call before. Give the call key=, and resume."
            )
        acts_before = len(scope.journal.acts)
        settled, made_here = EXECUTOR.get().perform(self, entry)
        if not (made_here or scope.step or self._chosen) and settled.made and settled.params != entry.params:
            scope.turn.warn(
                f"{self.label} was not made again outside the loops, though it now says something else. If it is a new "
                "call, give it key=."
            )
        if settled.made and any(act.result is Result.REFUSED for act in scope.journal.acts[acts_before:]):
            # The row is replayed, and it was its next try under this key that went through.
            raise NotMade(f"{self.label} was refused.")
        if self._chosen is None:
            history.unmade.pop(destination, None)
            if not settled.made:
                history.unmade[destination] = settled
        if settled.unsettled:
            raise self.doubt(settled)
        return settled

    def _pair_with_earlier(self) -> None:
        """In a retry, the row may have been mended, or the job given keys, since its calls were first made."""
        journal = self.scope.journal
        alike = [act for act in journal.earlier.unmet.values() if (act.kind, act.outline) == (self.name, self._outline)]
        alike = [act for act in alike if act.item == journal.item]
        if equal := [act for act in alike if act.content == self._content]:
            self._chosen = None if equal[0].may_be_made else self._chosen
        elif self._chosen is None and alike and self._content not in journal.earlier.guessed:
            first = alike[0]
            if not first.may_be_made and first.context != journal.context:
                # The next call in order was refused, and the row has changed since: this is that call, mended.
                self._content = first.content

    def entry(self) -> Entry:
        scope = self.scope
        if self._chosen is not None:
            expires = int(scope.runtime.clock()) + KEEP_DAYS * DAY
            key = chosen_call_key(self.name, self._to, self._chosen)
            return new_entry(scope, self.name, key, request=self.label, expires=expires)
        ordinals = scope.block.ordinals if scope.block else scope.state(_History).ordinals
        counted = f"{self.name} {self._outline} {scope.journal.item}"
        # In a retry, an earlier call may have been found under a later ordinal's key.
        taken = {act.key for act in scope.journal.acts} if scope.journal.resumed and not scope.block else set()
        while True:
            key = call_key(scope, self.name, self._to, ordinal := ordinals.get(counted, 0))
            ordinals[counted] = ordinal + 1
            if key not in taken:
                return new_entry(scope, self.name, key, request=self.label, params=self._content)

    def act(self, entry: Entry) -> Act:
        if self._chosen is not None:
            return Act(self.name, entry.key, entry.key, entry.key)
        return Act(self.name, entry.key, self._to, self._content, outline=self._outline)

    def token(self, entry: Entry) -> str:
        return call_token(entry.key, entry.generation)

    def claimed(self, fresh: Entry) -> Entry:
        return fresh if self.token_window is None else replace(fresh, token=self.token(fresh))

    def is_busy(self, found: Entry) -> bool:
        """Another thread or lane may be calling under the same `key`. That is no doubt until its call is overdue."""
        scope = self.scope
        is_young = scope.runtime.now() - found.at < timedelta(seconds=scope.control.row_timeout)
        return self._chosen is not None and found.state is State.SENDING and is_young

    def take_over(self, found: Entry, fresh: Entry) -> Entry | None:
        # A service may keep a refusal under its token, so asking again after one takes a new token.
        anew = self.claimed(replace(fresh, generation=found.generation + 1))
        if found.state is State.FAILED and not found.followed:
            return anew
        if not found.unsettled or self.is_busy(found):
            return None
        asked_at = found.asked_at or found.at
        again = replace(fresh, generation=found.generation, token=found.token, asked_at=asked_at)
        resend_before = self.scope.turn.info.resend_before
        if resend_before is not None and found.at < resend_before:
            return again
        return again if self.may_ask_again(again) else None

    def may_ask_again(self, claim: Entry) -> bool:
        """Whether the service still knows the token of the call that went unanswered."""
        age = claim.at - (claim.asked_at or claim.at)
        return claim.token is not None and self.token_window is not None and age.total_seconds() < self.token_window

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

    def dry_run(self, dry: DryExecutor, entry: Entry) -> tuple[Entry, bool]:
        found = dry.entries.get(entry.key) or self.scope.runtime.stores.log.read(self.name, entry.key)
        if found and found.expires > entry.at.timestamp() and self.take_over(found, entry) is None:
            return found, False
        dry.note(self.try_list, {"row": entry.row} | self.shown())
        dry.entries[entry.key] = sent = replace(entry, state=State.SENT)
        return sent, True

    def doubt(self, entry: Entry) -> EffectInDoubt:
        action = "retry_failed" if self.scope.step else "resume"
        cause = f" ({entry.error[:120]})" if entry.error else ""
        if self.may_ask_again(replace(entry, at=self.scope.runtime.now(), asked_at=entry.asked_at or entry.at)):
            remedy = f"{action} can safely ask again, or say what happened with settle."
        else:
            remedy = f'Say what happened with settle, or make it anyway: {action} with "resend_in_doubt".'
        return EffectInDoubt(f"{str(entry.request)[:120]} may or may not have been made{cause}. {remedy}")
