"""Sending an email at most once, and taking in what SES later says of it."""

from __future__ import annotations

import importlib
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from eachturn._effects.effect import Effect, Verdict, free_slot, wait_for_slot
from eachturn._effects.email import ses
from eachturn._effects.email.message import ComposedEmail
from eachturn._effects.email.reputation import MailWatch
from eachturn._effects.email.ses_events import CALL_TIME, KEY_TAG
from eachturn._effects.email.template_files import NOT_INSTALLED, TemplateFiles
from eachturn._effects.email.unsubscribe import ContactList
from eachturn._effects.keys import chosen_email_key, email_key, further_email_key
from eachturn._effects.protocol import perform
from eachturn._engine.handler_history import REPEATED_AFTER_NEXT
from eachturn._engine.scope import RowScope
from eachturn._model.app import Email, resolve
from eachturn._model.encoding.codec import cut, key_text
from eachturn._model.encoding.values import fingerprint
from eachturn._model.entries import Entry, State
from eachturn._model.journal import Act
from eachturn._model.limits import MESSAGE_BYTES
from eachturn._model.usage import Usage
from eachturn.errors import EmailInDoubt, InvalidEmail, SetupError

if TYPE_CHECKING:
    from eachturn._effects.email.templates import EmailTemplates


def templates_of(scope: RowScope) -> EmailTemplates:
    """The app's templates. The first call of a warm function imports Jinja2 and Babel."""

    def load() -> EmailTemplates:
        try:
            from eachturn._effects.email.templates import EmailTemplates
        except ModuleNotFoundError:
            raise SetupError(NOT_INSTALLED) from None
        return EmailTemplates(TemplateFiles(importlib.import_module(scope.runtime.settings.app).__path__))

    with scope.shielded():
        return scope.runtime.once("email templates", load)


def contact_list_of(email: Email) -> ContactList | None:
    name = resolve(email.contact_list or "")
    return ContactList(name, resolve(email.topic or "") or None) if name else None


@dataclass(frozen=True)
class SentEmail:
    """What `send_email` returns. `duplicate` means that SES accepted this email earlier, and nothing was sent now."""

    message_id: str | None
    duplicate: bool


class EmailSend(Effect):
    name = "email"
    service = "SES"
    noun = "email"
    try_list = "emails"
    unsettled_list = "unsettled_emails"
    details = ("recipients", "subject", "message_id", "note", "reports")
    advice = "An email in doubt may have arrived, and is not sent again"
    is_call = False

    def __init__(
        self,
        scope: RowScope,
        connection: str,
        meant: ComposedEmail,
        message: ComposedEmail,
        key: object,
        contact_list: ContactList | None = None,
    ) -> None:
        """`message` is what leaves, `meant` is what it was before any redirect, and `key` is the job's own."""
        if key is not None and not key_text(key):
            raise InvalidEmail(f"The email's key= is {key!r}. Give text, such as f'dunning:{{uid}}:7-days'.")
        super().__init__(scope, "an email", key)
        self.meant, self.key = meant, key
        self._connection, self._message = connection, message
        # No part of the email's identity, so a deploy that adds a list does not make a sent email a new one.
        self._contact_list = contact_list
        self._whole = fingerprint([connection, meant.digest()])

    def send_once(self) -> SentEmail:
        settled, is_own = perform(self)
        if settled and settled.unsettled:
            raise self.doubt(settled)
        if settled and not settled.made:
            raise InvalidEmail(f"SES rejected the email: {settled.error}", code="EMAIL_REJECTED")
        return SentEmail(settled.message_id if settled else None, duplicate=not is_own)

    def act(self) -> Act:
        scope, meant = self.scope, self.meant
        to = fingerprint(sorted(address.lower() for address in meant.recipients))
        via = fingerprint([self._connection, meant.sender.mailbox.lower()])
        if self.chosen is not None:
            key = chosen_email_key(self.chosen)
        # Two emails of one function share a key only if they are equal in every part.
        elif (key := scope.history.key_of_equal(self.name, self._whole) or "") == "":
            first = email_key(scope, self._connection, meant.recipients, meant.sender.mailbox, meant.subject)
            key = self._unused(lambda number: further_email_key(first, number) if number else first)
        return self._act(key, to, via=via, content=fingerprint(meant.subject), detail=self._whole)

    def logged(self) -> dict[str, Any]:
        subject, step = cut(self.meant.subject, MESSAGE_BYTES), self.scope.step
        said = {"recipients": tuple(self.meant.recipients), "subject": subject, "content": self._whole}
        return said | {"nexts": step.nexts if step else 0}

    def differs_from(self, found: Entry, fresh: Entry) -> bool:
        return found.content not in (None, fresh.content)

    def other_key(self, found: Entry) -> str | None:
        """A row's key does not name its step or position, so the same row may have used it in another loop."""
        step = self.scope.step
        if step is None or self.key is not None or self.scope.block or found.content is None:
            return None
        if found.nexts == step.nexts and (found.step == step.name or found.content == self._whole):
            return None
        if found.content == self._whole:
            self.scope.turn.warn(REPEATED_AFTER_NEXT.format(self.name))
        return further_email_key(found.key, step.name, step.nexts)

    @property
    def longest_call(self) -> timedelta:
        return CALL_TIME

    @property
    def _rate(self) -> float:
        return self.scope.runtime.settings.ses_send_rate

    def spends(self) -> Usage:
        return Usage(emails=len(self._message.recipients))

    def not_called(self) -> None:
        free_slot(self.scope, self.name, self._rate, len(self._message.recipients))

    def prepare(self) -> None:
        self.scope.runtime.client("sesv2")
        wait_for_slot(self.scope, self.name, self._rate, len(self._message.recipients))
        self.scope.turn.state(MailWatch).check(self.scope, len(self._message.recipients))

    def generation_after(self, refused: Entry) -> int:
        return 0

    def call(self, claim: Entry) -> Verdict:
        runtime = self.scope.runtime
        try:
            request = ses.request(runtime.settings, self._message, {KEY_TAG: claim.key}, self._contact_list)
            message_id = runtime.client("sesv2").send_email(**request)["MessageId"]
        except Exception as error:
            return ses.judge(claim, self._message, error)
        with self.scope.turn.lock:
            self.scope.turn.emails += len(self._message.recipients)
        late = runtime.now() - claim.at > CALL_TIME
        return Verdict(replace(claim, state=State.SENT, message_id=message_id, late=late))

    def shown(self) -> dict[str, Any]:
        return self._message.shown()

    @staticmethod
    def describe(entry: Entry) -> str:
        return f"{', '.join(entry.recipients)}: {entry.subject}"

    def doubt(self, entry: Entry) -> EmailInDoubt:
        action = self.scope.history.command
        return EmailInDoubt(
            f"SES may or may not have accepted the email to {', '.join(entry.recipients)[:120]}, so it is not sent "
            f"again. `status` shows whether SES has confirmed it. "
            f'Say what happened with settle, or send it anyway: {action} with "resend_in_doubt".'
        )
