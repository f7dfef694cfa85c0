"""What an email, a payment or another call came to, in support staff's words, and what it adds to a customer's totals.

The words claim only what the service answered. A payment is "Charged" only if Stripe said that it succeeded.
"""

import re
from typing import Literal, NamedTuple

from eachturn._effects.email.ses_events import DROPPED, UNSUBSCRIBED
from eachturn._effects.stripe.writes import answer_of
from eachturn._model.causes import decline_in_words
from eachturn._model.entries import RELEASE, Entry
from eachturn._model.journal import STRIPE
from eachturn._model.money import amount_of, money_text

# The fields of a `MoneyTotal`. "nothing" takes back what an earlier call about the same payment counted.
Figure = Literal["charged", "refunded", "paid_out", "pending", "refunds_pending", "unknown", "nothing"]

RELEASED = "Released, so a later run may charge them again"

_EMAIL_NOTES = {
    "bounced": "Email bounced",
    "complained": "Email marked as spam",
    "rejected": "Email rejected as unsafe",
    "suppressed": "Email not delivered: the address is blocked",
    UNSUBSCRIBED: "Email sent, and they unsubscribed",
    DROPPED: "Email not delivered: they had unsubscribed",
    "undetermined": "Email may have bounced",
    "transient": "Email bounced, perhaps only for now",
}
_OTHER_KINDS = {"start": ("Job", "started"), "file": ("File", "written")}


class _Verb(NamedTuple):
    done: str
    noun: str
    figure: Figure
    pending: Figure


_CHARGE = _Verb("charged", "Payment", "charged", "pending")
# The Stripe writes that move money, by their path after /v1/.
_VERBS = {
    r"(payment_intents|charges)(/[^/]+/(confirm|capture))?|invoices/[^/]+/pay": _CHARGE,
    r"refunds|charges/[^/]+/refunds?": _Verb("refunded", "Refund", "refunded", "refunds_pending"),
    r"transfers|payouts": _Verb("paid out", "Payout", "paid_out", "paid_out"),
}
_PENDING = {
    "processing": "is pending",
    "pending": "is pending",
    "in_transit": "is pending",
    "open": "is pending",
    "requires_action": "is waiting for the customer",
    "requires_capture": "is authorised, and not yet taken",
}
# What the commonest other writes do.
_CHANGES = {
    r"POST customers": "Created a Stripe customer",
    r"POST customers/[^/]+": "Changed the Stripe customer",
    r"POST invoiceitems": "Added an invoice item",
    r"POST invoices": "Created an invoice",
    r"POST invoices/[^/]+/finalize": "Finalised an invoice",
    r"POST invoices/[^/]+/send": "Sent an invoice",
    r"POST invoices/[^/]+/void": "Voided an invoice",
    r"POST payment_intents/[^/]+": "Changed a payment",
    r"POST payment_intents/[^/]+/cancel": "Cancelled a payment",
    r"POST subscriptions": "Started a subscription",
    r"POST subscriptions/[^/]+": "Changed a subscription",
    r"DELETE subscriptions/[^/]+": "Cancelled a subscription",
}


class Told(NamedTuple):
    headline: str
    # Which total its amount belongs to, if it bears on one.
    figure: Figure | None = None


def told(entry: Entry) -> Told:
    if entry.kind == STRIPE:
        return _stripe(entry)
    if entry.kind == "email":
        return Told(_EMAIL_NOTES.get(entry.note or "") or _fate(entry, "Email", "sent"))
    return Told(_fate(entry, *_OTHER_KINDS.get(entry.kind, ("Call", "made"))))


def _fate(entry: Entry, noun: str, done: str) -> str:
    return f"{noun} {'may have been ' if entry.unsettled else '' if entry.made else 'not '}{done}"


def amount(entry: Entry) -> tuple[int, str] | None:
    """A Stripe write's amount and currency: what Stripe took, else what it answered, else what was asked for."""
    subject = answer_of(entry).subject
    fields = ("amount_received", "amount_captured", "amount_paid", "amount", "amount_due")
    answered = amount_of(subject | {"amount": next(filter(None, map(subject.get, fields)), None)})
    counted = [(n, currency.upper()) for currency, n in entry.money.items()]
    known = [one for one in (answered, entry.amount, *counted) if one]
    return next((one for one in known if one[1]), known[0] if known else None)


def _stripe(entry: Entry) -> Told:
    method, _, path = str(entry.request).replace(" /v1/", " ", 1).partition(" ")
    verb = next((one for pattern, one in _VERBS.items() if method == "POST" and re.fullmatch(pattern, path)), None)
    money = f" {money_text(*found)}" if (found := amount(entry)) else ""
    if entry.status == 402 and not entry.unsettled:
        error = answer_of(entry).error
        return Told(f"Declined: {decline_in_words(error.get('decline_code') or error.get('code'))}", "nothing")
    if verb is None:
        change = next((said for pattern, said in _CHANGES.items() if re.fullmatch(pattern, f"{method} {path}")), None)
        if not (change and entry.made):
            return Told(_fate(entry, "Change in Stripe", "made"))
        return Told(change + (money and f" of{money}"), "nothing" if path.endswith(("/cancel", "/void")) else None)
    if entry.unsettled:
        return Told(f"May have been {verb.done}{money}", "unknown")
    if not entry.made:
        return Told(f"Not {verb.done}{money}")
    return _answered(entry, verb, money)


def _answered(entry: Entry, verb: _Verb, money: str) -> Told:
    """Stripe may accept a call with a payment that has not succeeded."""
    subject, payment = answer_of(entry).subject, verb.noun + (money and f" of{money}")
    # A transfer has no status. A charge that is only authorised has the status "succeeded".
    status = "requires_capture" if subject.get("captured") is False else str(subject.get("status", "succeeded"))
    if subject.get("paid_out_of_band"):
        return Told(f"{payment} marked as made outside Stripe", "nothing")
    if status in ("succeeded", "paid"):
        return Told(f"{verb.done.capitalize()}{money}", verb.figure)
    if status in _PENDING:
        return Told(f"{payment} {_PENDING[status]}", verb.pending)
    if status in ("failed", "canceled"):
        return Told(f"{payment} did not go through", "nothing")
    return Told(f"{payment} was set up, and not taken", "nothing")


def confirmed(entry: Entry) -> str | None:
    """Whose word the entry rests on, if anyone's."""
    if (word := entry.settled) is None:
        return None
    by = f"by {word.by or 'someone who gave no name'}"
    if entry.kind == RELEASE:
        return f"Released {by}"
    said = f"Confirmed as {'not ' * (not word.happened)}{'sent' if entry.kind == 'email' else 'done'}, {by}"
    return f"{said}, but it has since proved to have gone" if entry.made and not word.happened else said
