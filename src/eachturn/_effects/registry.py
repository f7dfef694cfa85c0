"""Every kind of effect. `try`, `status` and the command line learn of a kind from here alone."""

from __future__ import annotations

from eachturn._effects.effect import Effect
from eachturn._effects.email.send import EmailSend
from eachturn._effects.files import FileWrite
from eachturn._effects.http.writes import HttpWrite
from eachturn._effects.once import Once
from eachturn._effects.starts import JobStart
from eachturn._effects.stripe.writes import StripeWrite
from eachturn._effects.transaction import Transaction
from eachturn._model.entries import Entry
from eachturn.errors import NewerFormat

KINDS: tuple[type[Effect], ...] = (EmailSend, StripeWrite, Once, HttpWrite, Transaction, JobStart, FileWrite)


def kind_of(entry: Entry) -> type[Effect]:
    for kind in KINDS:
        if kind.name == entry.kind:
            return kind
    raise NewerFormat(
        f"The log holds an effect of the kind {entry.kind!r}, which this release of eachturn does not know. "
        "Deploy the newer release again."
    )
