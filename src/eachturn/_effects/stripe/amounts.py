"""How much money a Stripe write asks to move, worked out before it is made. `_RULES` has each endpoint's rule.

Money counts at the first write that asks for it, whichever way it moves: a refund or a credit counts as a charge does.
What Stripe later does by itself, such as a renewal, does not count.

Several writes can concern the same money, as when an intent is created, confirmed and captured. So a row remembers
what its writes have counted for each object, and a later write counts only the rest. Each write's log entry holds what
it counted, so a row that runs again remembers the same. Under `per=`, a write in a later day or month
counts that money again, since it moves in that period: a retry may confirm an intent whose card was declined yesterday.

Where a write states no amount, its object or price is read first, with or without a limit, so that the totals are
always complete. That read is not recorded: the job never sees it, and a limit needs the amount as it is now.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec.structs import replace

from eachturn._effects.effect import stated_money
from eachturn._effects.stripe import dry_answers
from eachturn._effects.stripe.answers import StripeAnswer, StripeRequest, read_now
from eachturn._effects.stripe.dry_answers import Fields, members
from eachturn._engine.limiter import Limiter
from eachturn._engine.scope import RowScope
from eachturn._model.entries import Entry
from eachturn._model.usage import Usage, total
from eachturn.errors import EachturnError


class _Unknown(Exception):
    """The amount cannot be known. The message says why."""

    remedy = 'State the most that it can move: `with ctx.sdk.moving({"usd": 500_00}):`, or `moving({})` for none.'


class _NotAnInteger(_Unknown):
    """The amount is a float or a `Decimal`, such as the sum of a numeric column. Stripe refuses even 100.0."""

    remedy = "Stripe takes an int, in the currency's smallest unit. Convert a float or a Decimal with `round()`."


class _NoSuchObject(Exception):
    """The object that the write acts on does not exist, so Stripe will refuse the write."""


def money_asked(scope: RowScope, request: StripeRequest) -> tuple[Usage, Usage]:
    """Returns the money that the row has not asked for before, and what it last counted in an earlier day or month.

    Both are added to the run's money. Under a money limit, an unknown amount fails the row.
    """
    write = _Write(scope, request)
    return _new_money(write), write.recounted


def _new_money(write: _Write) -> Usage:
    scope, request = write.scope, write.request
    try:
        return write.money()
    except _NoSuchObject:
        return Usage()
    except _Unknown as unknown:
        why, remedy = str(unknown), unknown.remedy
    except (LookupError, TypeError, ValueError, ArithmeticError):
        why, remedy = "it has no whole amount and currency", _Unknown.remedy
    if (stated := stated_money()) is not None:
        return stated
    # Without its ids, so that all the rows give one warning.
    call = re.sub(r"/[a-z]+_\w*[A-Z\d]\w*", "/...", str(request))
    if scope.turn.state(Limiter).bounds.limits_money:
        said = f"{call} was not made, since the job has a money limit and the amount is unknown: {why}. {remedy}"
        raise scope.history.fail(EachturnError(said, code="AMOUNT_UNKNOWN"))
    scope.turn.warn_of_gap(f"The run's money leaves out {call}, whose amount is unknown: {why}. {remedy}")
    return Usage()


class _Counted:
    """What one row's writes have counted."""

    def __init__(self) -> None:
        # By an object's id. Invoice items with no invoice yet are under `_pending(customer)`.
        self.by_object: dict[str, Usage] = defaultdict(Usage)
        # The same, for the writes of the present day or month. Without `per=` that is all of them.
        self.in_period: dict[str, Usage] = defaultdict(Usage)
        self.log_keys: set[str] = set()


def _pending(customer: object) -> str:
    return f"pending for {customer}"


def remember(scope: RowScope, request: StripeRequest, entry: Entry) -> None:
    """Notes what a write counted, under the object that will collect that money."""
    counted, path = scope.state(_Counted), request.path
    if not entry.made or entry.key in counted.log_keys or not _COLLECTED_LATER.match(path):
        return
    counted.log_keys.add(entry.key)
    made = StripeAnswer(200, entry.answer or "").parsed()
    # A write that another run made under the same key was counted there.
    is_own, limiter = entry.origin == scope.turn.info.origin, scope.turn.state(Limiter)
    is_in_period = is_own and limiter.period in (None, entry.period)
    money = Usage(money=entry.money)
    _add(counted.by_object, request, made, money if is_own else Usage())
    _add(counted.in_period, request, made, money + Usage(money=entry.recounted) if is_in_period else Usage())


def _add(by_object: dict[str, Usage], request: StripeRequest, made: Fields, money: Usage) -> None:
    path = request.path
    customer = _pending(request.params.get("customer") or _id(made.get("customer")))
    if path.startswith("/v1/invoiceitems"):
        # A credit lowers the invoice, so it cannot stand for any of what is then paid.
        if not str(made.get("amount")).startswith("-"):
            by_object[_id(made.get("invoice")) or customer] += money
        return
    if path.startswith("/v1/subscriptions"):
        uid = _id(made.get("latest_invoice"))
    else:
        uid = named[1] if (named := _OBJECT.match(path)) else _id(made.get("id"))
    if path == "/v1/subscriptions" or (path == "/v1/invoices" and dry_answers.takes_pending(request.params)):
        money += by_object.pop(customer, Usage())
    by_object[uid] += money


def _id(expandable: Any) -> str:
    return str((expandable.get("id") if isinstance(expandable, dict) else expandable) or "")


def _money(amount: Any, currency: Any) -> Usage:
    if not re.fullmatch("[A-Za-z]{3}", currency):
        raise ValueError("not a currency")
    if "." in str(amount):
        raise _NotAnInteger("it is written with a decimal point")
    return Usage.of({currency.lower(): abs(int(str(amount)))})


def _above_zero(usage: Usage) -> Usage:
    return Usage.of({currency: max(amount, 0) for currency, amount in usage.money.items()})


class _Prices(dict[tuple[str, str | None, str], Fields]):
    """The prices that the turn has read. Stripe never changes a price's amount."""


class _Write:
    """One write. Each rule is a method that returns the money to count."""

    def __init__(self, scope: RowScope, request: StripeRequest) -> None:
        self.scope, self.request, self.params = scope, request, request.params
        named = _OBJECT.match(request.path)
        # The object that the write acts on, if it does not create one.
        self.path, self.uid = (named[0], named[1]) if named else ("", "")
        self.recounted = Usage()

    def money(self) -> Usage:
        name = f"{self.request.method} {self.request.path.removeprefix('/v1/').removeprefix('/')}"
        rule = next((rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, name)), None)
        if rule is None:
            raise _Unknown("eachturn has no rule for what it moves")
        return rule(self)

    # Reading.

    def read(self, path: str) -> Fields:
        scope = self.scope
        if scope.turn.info.is_dry and (made_up := dry_answers.known(scope, path)):
            return made_up
        # With no limit to keep, a read that fails must not stop a write that would have worked.
        read = replace(self.request, method="GET", path=path, send=lambda _: self.request.fetch(path))
        answer = read_now(scope, read) if scope.turn.state(Limiter).bounds.limits_money else read.send(None)
        if isinstance(answer, StripeAnswer) and answer.status == 200:
            return answer.parsed()
        if isinstance(answer, StripeAnswer) and answer.error.get("code") == "resource_missing" and path == self.path:
            raise _NoSuchObject
        raise _Unknown("Stripe did not give the object that holds it")

    def price(self, uid: str) -> Fields:
        prices, key = self.scope.turn.state(_Prices), (self.request.connection, self.request.account, uid)
        price = prices.get(key) or prices.setdefault(key, self.read(f"/v1/prices/{uid}"))
        is_metered = (price.get("recurring") or {}).get("usage_type") == "metered"
        if is_metered or price.get("transform_quantity") or not dry_answers.has_unit_amount(price):
            raise _Unknown("its price is tiered, metered or sold in packages")
        return price

    def has(self, names: str) -> bool:
        """Whether the write sets a parameter that matches, or a part of one."""
        pattern = re.compile(rf"({names})(\[.*)?")
        return any(pattern.fullmatch(name) and value not in ("", "false") for name, value in self.params.items())

    def beyond_counted(self, asked: Usage, uid: str = "") -> Usage:
        """The part of `asked` that the row has never counted. It also sets `recounted`."""
        counted, uid = self.scope.state(_Counted), uid or self.uid
        new = _above_zero(asked - counted.by_object[uid])
        self.recounted = _above_zero(asked - counted.in_period[uid] - new)
        return new

    # The rules.

    def nothing(self) -> Usage:
        return Usage()

    def unknown_with(self, names: str) -> Usage:
        if self.has(names):
            raise _Unknown("Stripe works out what that change bills or credits")
        return Usage()

    def as_given(self) -> Usage:
        return _money(self.params["amount"], self.params["currency"])

    def credit_grant(self) -> Usage:
        return _money(self.params["amount[monetary][value]"], self.params["amount[monetary][currency]"])

    def v2_amount(self) -> Usage:
        if "amount" not in self.params and self.uid and not self.request.path.endswith("/confirm"):
            return Usage()
        amount = self.params.get("amount") or self.read(self.path)["amount"]
        return self.beyond_counted(_money(amount["value"], amount["currency"]))

    def payment(self) -> Usage:
        """A write that sets, confirms or captures the amount of an intent or a charge."""
        found, given = self.read(self.path), self.params
        amount = given.get("amount") or given.get("amount_to_confirm") or found["amount"]
        if "amount_to_capture" in given:
            # An intent can be captured in parts.
            amount = int(given["amount_to_capture"]) + int(found.get("amount_received") or 0)
        return self.beyond_counted(_money(amount, given.get("currency") or found["currency"]))

    def payment_update(self) -> Usage:
        return self.payment() if self.has("amount|currency") else Usage()

    def refund(self) -> Usage:
        if self.has("amount") and self.has("currency"):
            return self.as_given()
        if charge := self.params.get("charge"):
            return self.given_back(self.read(f"/v1/charges/{charge}"))
        intent = self.read(f"/v1/payment_intents/{self.params['payment_intent']}?expand[]=latest_charge")
        return self.given_back(charge if isinstance(charge := intent.get("latest_charge"), dict) else intent)

    def reversal(self) -> Usage:
        return self.given_back(self.read(self.path))

    def given_back(self, original: Fields) -> Usage:
        """The amount that the write states, or else all of the original that has not been given back yet."""
        taken = original.get("amount_captured") or original.get("amount_received") or original["amount"]
        left = int(taken) - int(original.get("amount_refunded") or original.get("amount_reversed") or 0)
        return _money(self.params.get("amount") or left, original["currency"])

    def line(self, fields: Fields, owner: Callable[[], Fields]) -> Usage:
        """An invoice item, an invoice's line or a subscription's item. `owner` has its currency if it names none."""
        price = dry_answers.price_of(fields, self.price)
        if "amount" not in fields and not dry_answers.has_unit_amount(price or fields):
            raise _Unknown("it names neither an amount nor a price")
        currency = fields.get("currency") or self.params.get("currency")
        if price and currency and currency.lower() != price["currency"].lower():
            raise _Unknown("it is not in its price's own currency")
        currency = currency or (price or owner())["currency"]
        return _money(dry_answers.item_amount(fields, price), currency)

    def invoice_item(self) -> Usage:
        if self.has(_ITEM_TAXED):
            invoice = _id(self.read(self.path).get("invoice")) if self.uid else self.params.get("invoice")
            if invoice:
                self.unknown_if_collecting(f"/v1/invoices/{invoice}")
        if self.uid:
            return self.line(self.params, partial(self.read, self.path)) if self.has(_PRICED) else Usage()
        owner = "invoice" if self.has("invoice") else "customer"
        return self.line(self.params, lambda: self.read(f"/v1/{owner}s/{self.params[owner]}"))

    def invoice_lines(self) -> Usage:
        """A line that is changed counts in full, since its old amount may have been counted by no run."""
        if self.has(_ITEM_TAXED):
            self.unknown_if_collecting(self.path)
        lines = members(self.params, "lines") or [self.params]
        priced = (one for one in lines if any(re.match(_PRICED, name) for name in one))
        return total(self.line(one, partial(self.read, self.path)) for one in priced)

    def new_invoice(self) -> Usage:
        """A draft moves nothing, unless Stripe is to collect it with no further call."""
        if not self.has(_COLLECTS_ITSELF):
            return Usage()
        self.unknown_with(f"{_TAXED}|subscription|from_invoice|shipping_cost")
        return self.pending_items() if dry_answers.takes_pending(self.params) else Usage()

    def unknown_if_collecting(self, invoice_path: str) -> None:
        """For a write that adds tax to an invoice. If Stripe collects that itself, no later write counts the tax."""
        found = self.read(invoice_path)
        if any(found.get(name) not in (None, False, "", "false") for name in _COLLECTS_ITSELF.split("|")):
            raise _Unknown("Stripe works out its tax, and collects the invoice with no further call")

    def pending_items(self) -> Usage:
        customer = self.params["customer"]
        page = self.read(dry_answers.pending_path(customer))
        if page.get("has_more"):
            raise _Unknown("the customer has more than 100 pending invoice items")
        items = page["data"]
        if self.scope.turn.info.is_dry:
            items = dry_answers.with_made_up_items(self.scope, customer, items)
        if any(item.get("tax_rates") for item in items):
            raise _Unknown("Stripe works out its tax")
        asked = total(_money(item["amount"], item["currency"]) for item in items if int(item["amount"]) > 0)
        return self.beyond_counted(asked, _pending(customer))

    def invoice_update(self) -> Usage:
        if not self.has(_COLLECTS_ITSELF):
            if self.has(_TAXED) and "auto_advance" not in self.params:
                self.unknown_if_collecting(self.path)
            return Usage()
        self.unknown_with(f"{_TAXED}|shipping_cost")
        return self.invoice()

    def invoice(self) -> Usage:
        """What is left to pay, with tax and with the lines that others have added."""
        if self.has("paid_out_of_band"):
            return Usage()
        found = self.read(self.path)
        due = found["amount_remaining" if found.get("status") != "draft" else "amount_due"]
        if found.get("dry_run") and dry_answers.is_taxed(found):
            self.scope.turn.warn_of_gap("The money leaves out the tax on invoices that were not really made.")
        return self.beyond_counted(_money(due, found["currency"])) if due else Usage()

    def credit_note(self) -> Usage:
        if not self.has("amount"):
            raise _Unknown("Stripe works out the total of its lines")
        return _money(self.params["amount"], self.read(f"/v1/invoices/{self.params['invoice']}")["currency"])

    def subscription(self) -> Usage:
        """One whole period, even after a trial or with a discount, and the items that its first invoice takes."""
        self.unknown_with(rf"{_TAXED}|.*\[tax_rates\]|backdate_start_date|billing_schedules")
        items = members(self.params, "items") + members(self.params, "add_invoice_items")
        return total(self.line(item, dict) for item in items) + self.pending_items()

    def subscription_change(self) -> Usage:
        return self.unknown_with(_REBILLS)

    def quote(self) -> Usage:
        found = self.read(self.path)
        return _money(found["amount_total"], found["currency"])


_OBJECT = re.compile(r"/(?:v1|v2/\w+)/\w+/([^/]+)")
_COLLECTED_LATER = re.compile(r"/v1/(payment_intents|charges|invoice|subscriptions)|/v2/money_management/payout_int")
_PRICED = "amount|price|price_data|pricing|quantity|quantity_decimal|unit_amount|unit_amount_decimal"
_COLLECTS_ITSELF = "auto_advance|automatically_finalizes_at"
_TAXED = r"automatic_tax\[enabled\]|default_tax_rates"
_ITEM_TAXED = r"(lines\[\d+\]\[)?tax_(rates|amounts)\]?"
_REBILLS = (
    "items|add_invoice_items|billing_cycle_anchor|billing_schedules|cancel_at|plan|price|price_data|quantity|"
    "trial_end|trial_from_plan|invoice_now|prorate"
)
_ID = "[^/]+"
# No write to these resources, or to anything within them, moves money, but for those that an earlier rule names.
_NO_MONEY = (
    "account_links|account_sessions|accounts|apple_pay|apps|balance_settings|billing/(alerts|feedback_options|meters)|"
    "billing_portal|checkout|coupons|customer_sessions|customers|entitlements|ephemeral_keys|file_links|files|"
    "financial_connections|identity|oauth|invoice_rendering_templates|issuing/(cardholders|cards|personalization_designs|"
    "tokens)|payment_links|payment_method_configurations|payment_method_domains|payment_methods|payment_records|plans|"
    "prices|product_catalog|products|promotion_codes|radar|reporting|reviews|setup_intents|shipping_rates|tax|tax_ids|"
    "tax_rates|terminal/(?!readers)[^/]+|three_d_secure|tokens|treasury/financial_accounts|webhook_endpoints|"
    "v2/(billing/meter_event_session|commerce|core|signals)|v2/money_management/(financial_accounts|"
    "financial_addresses|outbound_setup_intents|payout_methods|recipient_verifications|transactions)"
)
_PAYMENTS = "payment_intents|charges|transfers|payouts|topups|treasury/(in|out)bound_(payments|transfers)"
_V2_PAYMENTS = "v2/money_management/(inbound_transfers|outbound_payments|outbound_transfers|payout_intents)"

# The first pattern that matches the method and path decides. The amount of a write that matches none is unknown.
_RULES: dict[str, Callable[[_Write], Usage]] = {
    f"POST ({_PAYMENTS}|customers/{_ID}/balance_transactions)": _Write.as_given,
    f"POST (payment_intents|charges)/{_ID}": _Write.payment_update,
    f"POST (payment_intents|charges)/{_ID}/(confirm|capture|increment_authorization)": _Write.payment,
    f"POST payment_intents/{_ID}/(apply_customer_balance|verify_microdeposits)": _Write.payment,
    f"POST {_V2_PAYMENTS}(/{_ID}(/confirm)?)?": _Write.v2_amount,
    "POST refunds": _Write.refund,
    f"POST (transfers/{_ID}/reversals|payouts/{_ID}/reverse|application_fees/{_ID}/refunds)": _Write.reversal,
    f"POST invoiceitems(/{_ID})?": _Write.invoice_item,
    "POST invoices": _Write.new_invoice,
    f"POST invoices/{_ID}": _Write.invoice_update,
    f"POST invoices/{_ID}/(add_lines|update_lines|lines/{_ID})": _Write.invoice_lines,
    f"POST invoices/{_ID}/(finalize|send|pay)": _Write.invoice,
    "POST credit_notes": _Write.credit_note,
    "POST billing/credit_grants": _Write.credit_grant,
    f"POST customers(/{_ID})?": lambda write: write.unknown_with("balance"),
    "POST subscriptions": _Write.subscription,
    f"(POST|DELETE) subscriptions/{_ID}|POST subscription_items/{_ID}": _Write.subscription_change,
    f"POST quotes/{_ID}/accept": _Write.quote,
    # These only describe, stop or write off what was asked for before.
    f"POST ({_PAYMENTS}|{_V2_PAYMENTS}|refunds|credit_notes|quotes|billing/credit_grants)/{_ID}"
    r"(/(cancel|void|expire|finalize|refresh_\w+))?": _Write.nothing,
    f"POST invoices/{_ID}/(void|mark_uncollectible|remove_lines|attach_payment)": _Write.nothing,
    f"POST (transfers|application_fees)/{_ID}/(reversals|refunds)/{_ID}": _Write.nothing,
    f"POST (quotes|disputes/{_ID}|subscription_schedules/{_ID}/release)": _Write.nothing,
    "DELETE (?!subscription_items).*": _Write.nothing,
    f"POST ({_NO_MONEY})(/.*)?": _Write.nothing,
}
