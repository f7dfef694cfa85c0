"""Sending an email at most once, and taking in what SES later says of it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from eachturn._effects import pace
from eachturn._effects.dry import DryExecutor
from eachturn._effects.email import ses
from eachturn._effects.email.message import Message
from eachturn._effects.email.ses_events import CALL_TIME
from eachturn._effects.keys import chosen_email_key, email_key, further_email_key
from eachturn._effects.kind import EffectKind, Verdict, may_be_a_repeat, new_entry
from eachturn._effects.protocol import EXECUTOR
from eachturn._engine.scope import RowScope
from eachturn._model.encoding.codec import cut, key_text
from eachturn._model.encoding.values import fingerprint
from eachturn._model.entries import Entry, State
from eachturn._model.journal import Act
from eachturn._model.limits import DAY, KEEP_DAYS, MESSAGE_BYTES
from eachturn.errors import EmailInDoubt, InvalidEmail

# What a clock or a total puts into a subject: a number with the word after it, a month or a weekday.
_VARYING = re.compile(
    r"\d[\d,.]*( ?[^\W\d]+)?|\b(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec|mon|tue|wed|thu|fri|sat|sun)\w*", re.I
)


@dataclass(frozen=True)
class SentEmail:
    """`duplicate` means that SES accepted this email earlier, and nothing was sent now."""

    message_id: str | None
    duplicate: bool


class _Keys:
    def __init__(self) -> None:
        self.by_content: dict[str, str] = {}


@dataclass
class EmailSend(EffectKind):
    """`message` is what leaves, `meant` is what it was before any redirect, and `key` is the job's own."""

    name = "email"
    service = "SES"
    noun = "email"
    try_list = "emails"
    unsettled_list = "unsettled_emails"
    details = ("recipients", "subject", "message_id", "note", "reports")
    advice = "An unsettled email may have arrived, and is not sent again"
    resendable = True

    scope: RowScope
    connection: str
    meant: Message
    message: Message
    key: object
    # The subject before its placeholders were filled in.
    template: str

    @staticmethod
    def describe(entry: Entry) -> str:
        return f"{', '.join(entry.recipients)}: {entry.subject}"

    @staticmethod
    def service_id(entry: Entry) -> str | None:
        return entry.message_id

    def send_once(self) -> SentEmail:
        scope, entry = self.scope, self.entry()
        if self.key is None and may_be_a_repeat(scope, entry):
            scope.turn.warn(
                "An email outside the loops was not sent, as the run may have sent it before. Give it key=."
            )
            return SentEmail(None, duplicate=True)
        settled, called = EXECUTOR.get().perform(self, entry)
        if self.key is None:
            self._keys()[self._content] = settled.key
        if settled.unsettled:
            raise self.doubt(settled)
        if settled.state is State.FAILED:
            raise InvalidEmail(f"SES rejected the email: {settled.error}", code="EMAIL_REJECTED")
        return SentEmail(settled.message_id, duplicate=not called)

    def entry(self) -> Entry:
        scope, meant = self.scope, self.meant
        kept: dict[str, object]
        if self.key is None:
            key, kept = self._derived_key(), {}
        elif chosen := key_text(self.key):
            key, kept = chosen_email_key(chosen), {"expires": int(scope.runtime.clock()) + KEEP_DAYS * DAY}
        else:
            raise InvalidEmail(f"The email's key is {self.key!r}. Give text, such as f'dunning:{{uid}}:7-days'.")
        subject = cut(meant.subject, MESSAGE_BYTES)
        kept |= {"content": self._content, "nexts": scope.step.nexts if scope.step else 0}
        return new_entry(scope, self.name, key, recipients=tuple(meant.recipients), subject=subject, **kept)

    @cached_property
    def _content(self) -> str:
        return fingerprint([self.connection, self.meant.digest()])

    def _keys(self) -> dict[str, str]:
        """The key of each email that this row, or this with_idempotency block, has come to so far, by its content."""
        return self.scope.block.emails if self.scope.block else self.scope.state(_Keys).by_content

    def _derived_key(self) -> str:
        """Two emails of one row share a key only if they are equal in every part."""
        meant, keys = self.meant, self._keys()
        if self._content in keys:
            return keys[self._content]
        key = first = email_key(self.scope, self.connection, meant.recipients, meant.sender.mailbox, meant.subject)
        taken, number = set(keys.values()), 0
        while key in taken:
            key = further_email_key(first, number := number + 1)
        return key

    def act(self, entry: Entry) -> Act:
        if self.key is not None:
            return Act(self.name, entry.key, entry.key, entry.key)
        to = fingerprint(sorted(address.lower() for address in entry.recipients))
        alike = fingerprint([to, _VARYING.sub("", self.template)])
        return Act(self.name, entry.key, to, self._content, fingerprint(self.meant.subject), resembles=(alike,))

    def other_key(self, found: Entry) -> str | None:
        """A row's key does not name its step or position, so the same row may have used it in another loop."""
        step = self.scope.step
        if step is None or self.key is not None or self.scope.block or found.content is None:
            return None
        if found.nexts == step.nexts and (found.step == step.name or found.content == self._content):
            return None
        if found.content == self._content:
            self.scope.warn_of_repeat(self.name)
        return further_email_key(found.key, step.name, step.nexts)

    def is_busy(self, found: Entry) -> bool:
        """Another thread or lane may be sending under the same `key`. That is no doubt until its call is overdue."""
        return self.key is not None and found.state is State.SENDING and self.scope.runtime.now() - found.at < CALL_TIME

    @property
    def _rate(self) -> float:
        return self.scope.runtime.settings.ses_send_rate

    def not_called(self) -> None:
        pace.give_back(self.scope, self.name, self._rate, len(self.message.recipients))

    def prepare(self) -> None:
        self.scope.runtime.client("sesv2")
        pace.wait_for_slot(self.scope, self.name, self._rate, len(self.message.recipients))

    def take_over(self, found: Entry, fresh: Entry) -> Entry | None:
        resend_before = self.scope.turn.info.resend_before
        if found.unsettled and resend_before is not None and found.at < resend_before:
            return replace(fresh, asked_at=found.at)
        return fresh if found.state is State.FAILED else None

    def call(self, claim: Entry) -> Verdict:
        runtime = self.scope.runtime
        try:
            request = ses.request(runtime.settings, self.message, {ses.KEY_TAG: claim.key})
            message_id = runtime.client("sesv2").send_email(**request)["MessageId"]
        except Exception as error:
            return ses.judge(claim, self.message, error)
        with self.scope.turn.lock:
            self.scope.turn.emails += len(self.message.recipients)
        late = runtime.now() - claim.at > CALL_TIME
        return Verdict(replace(claim, state=State.SENT, message_id=message_id, late=late))

    def dry_run(self, dry: DryExecutor, entry: Entry) -> tuple[Entry, bool]:
        found = dry.entries.get(entry.key) or self.scope.runtime.stores.log.read(self.name, entry.key)
        if found and found.expires > entry.at.timestamp() and self.take_over(found, entry) is None:
            return found, False
        dry.note(self.try_list, {"row": entry.row} | self.message.shown())
        dry.entries[entry.key] = sent = replace(entry, state=State.SENT)
        return sent, True

    def doubt(self, entry: Entry) -> EmailInDoubt:
        action = "retry_failed" if self.scope.step else "resume"
        return EmailInDoubt(
            f"SES may or may not have accepted the email to {', '.join(entry.recipients)[:120]}, so it is not sent "
            f"again. `status` shows whether SES has confirmed it. "
            f'Say what happened with settle, or send it anyway: {action} with "resend_in_doubt".'
        )
