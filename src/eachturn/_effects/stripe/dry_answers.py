"""Makes up Stripe's answers in a dry try: a write's own parameters and, for an invoice, its sums without tax.

The test harness's Stripe server uses the same sums.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import ROUND_HALF_UP, Decimal
from typing import Any
from urllib.parse import quote

from eachturn._effects.stripe.answers import DRY_ID, StripeAnswer, StripeRequest
from eachturn._engine.planning import MadeUp
from eachturn._engine.scope import RowScope

Fields = dict[str, Any]

_INVOICE = re.compile(r"/v1/invoices/(?!create_preview)([^/]+)(?:/(\w+))?")
_PAYMENT = re.compile(r"/v1/(payment_intents|charges)/([^/]+)(?:/(\w+))?")
_TAX = re.compile(r"tax_rates|automatic_tax\[enabled")
_STATUS_AFTER = {
    "finalize": "open",
    "send": "open",
    "pay": "paid",
    "void": "void",
    "mark_uncollectible": "uncollectible",
}


def item_amount(item: Fields, price: Fields | None = None) -> int:
    """An invoice item's amount. `price` is the price that the item names, if that is known."""
    if "amount" in item:
        return int(item["amount"])
    price = item.get("price_data") or price or item
    unit = Decimal(str(price.get("unit_amount_decimal") or price.get("unit_amount") or 0))
    quantity = Decimal(str(item.get("quantity_decimal", item.get("quantity", 1))))
    return int((unit * quantity).to_integral_value(ROUND_HALF_UP))


def has_unit_amount(price: Fields) -> bool:
    return price.get("unit_amount_decimal") is not None or price.get("unit_amount") is not None


def price_of(params: Fields, find: Callable[[str], Fields]) -> Fields | None:
    """The price that an item's parameters give inline or name. `find` gets a price by its id."""
    inline = {name[11:-1]: value for name, value in params.items() if name.startswith("price_data[")}
    named = params.get("pricing[price]") or params.get("price") or params.get("plan")
    return inline or (find(named) if named else None)


def is_taxed(invoice: Fields) -> bool:
    """Whether Stripe would add tax to a made-up invoice, whose sums have none."""
    tax = invoice.get("automatic_tax") or {}
    return bool(tax.get("enabled") or invoice.get("default_tax_rates") or invoice.get("dry_run_taxed"))


def takes_pending(invoice: Fields) -> bool:
    return invoice.get("pending_invoice_items_behavior") == "include"


def pending_path(customer: str) -> str:
    return f"/v1/invoiceitems?customer={quote(customer)}&pending=true&limit=100"


def take_pending(invoice: Fields, items: Iterable[Fields]) -> None:
    """Puts the customer's items that have no invoice on a new one, if it asks for them."""
    if takes_pending(invoice):
        for item in items:
            if not item.get("invoice") and item.get("customer") == invoice.get("customer"):
                add_line(invoice, item)


def add_line(invoice: Fields, item: Fields) -> None:
    item["invoice"] = invoice["id"]
    line = {name: item.get(name) for name in ("amount", "currency", "description")}
    lines = [*invoice.get("lines", {}).get("data", ()), line | {"id": f"il_{item['id']}", "object": "line_item"}]
    total = invoice.get("total", 0) + int(item["amount"])
    invoice |= {"subtotal": total, "total": total, "amount_due": max(total, 0), "amount_remaining": max(total, 0)}
    invoice |= {"lines": {"object": "list", "data": lines, "has_more": False}}
    if item.get("dry_run_taxed"):
        invoice["dry_run_taxed"] = True
    invoice["currency"] = invoice.get("currency") or item.get("currency")


def draft() -> Fields:
    sums = dict.fromkeys(("subtotal", "total", "amount_due", "amount_paid", "amount_remaining"), 0)
    unset = dict.fromkeys(("number", "hosted_invoice_url", "invoice_pdf"))
    return {"status": "draft", "lines": {"object": "list", "data": [], "has_more": False}} | sums | unset


def move(invoice: Fields, status: str) -> None:
    """Gives an invoice a new status, and the fields that come with it."""
    invoice["status"] = status
    if not invoice.get("number"):
        page = f"https://invoice.stripe.invalid/{invoice['id']}"
        invoice |= {"number": invoice["id"].upper(), "hosted_invoice_url": page, "invoice_pdf": f"{page}/pdf"}
    if status == "paid" and "amount_due" in invoice:
        invoice |= {"amount_paid": invoice["amount_due"], "amount_remaining": 0}


def made_up(scope: RowScope, request: StripeRequest, number: int) -> StripeAnswer:
    """The answer to a write that was held back. `number` goes into the id of the object that it makes up."""
    objects = scope.turn.state(MadeUp).objects
    echoed = {name: value for name, value in request.params.items() if "[" not in name}
    made: Fields = echoed | {"id": f"{DRY_ID}{number}", "dry_run": True}

    def find(resource: str, uid: str) -> Fields:
        return objects.get(uid) or objects.setdefault(uid, _real(request.fetch, resource, uid))

    if any(_TAX.search(name) and value not in ("", "false") for name, value in request.params.items()):
        made["dry_run_taxed"] = True
    if request.method == "POST" and request.path == "/v1/invoiceitems":
        with suppress(ValueError, ArithmeticError):
            made = _item(made, request.params, find)
    elif request.method == "POST" and request.path == "/v1/invoices":
        made = draft() | made | {"object": "invoice"}
        if takes_pending(made):
            take_pending(made, _pending_items(scope, request))
    elif request.method == "POST" and request.path == "/v1/subscriptions":
        for item in _pending_items(scope, request):
            item["invoice"] = made["id"]
    elif request.method == "POST" and (named := _PAYMENT.fullmatch(request.path)):
        made = find(named[1], named[2])
        made |= echoed | {"dry_run": True}
        if named[3] == "capture" and "amount_to_capture" in echoed:
            with suppress(ValueError):
                made["amount_received"] = int(made.get("amount_received") or 0) + int(echoed["amount_to_capture"])
    elif request.method == "POST" and (named := _INVOICE.fullmatch(request.path)):
        made = find("invoices", named[1])
        made |= echoed | {"dry_run": True}
        if named[2] == "add_lines":
            with suppress(ValueError, ArithmeticError):
                for place, line in enumerate(members(request.params, "lines")):
                    _item(line | {"id": f"{DRY_ID}{number}_{place}", "invoice": named[1]}, line, find)
        if status := _STATUS_AFTER.get(named[2]):
            move(made, status)
    objects[made["id"]] = made
    return StripeAnswer(200, json.dumps(made))


def members(params: Fields, name: str) -> list[Fields]:
    """The members of a list parameter, each as if its fields were a write's own parameters."""
    found: dict[str, Fields] = {}
    for key, value in params.items():
        if part := re.fullmatch(rf"{name}\[(\d+)\]\[(\w+)\](.*)", key):
            found.setdefault(part[1], {})[part[2] + part[3]] = value
    return list(found.values())


def _pending_items(scope: RowScope, request: StripeRequest) -> list[Fields]:
    customer = str(request.params.get("customer"))
    answer = None if DRY_ID in customer else request.fetch(pending_path(customer))
    real = answer.parsed().get("data", []) if isinstance(answer, StripeAnswer) else []
    return with_made_up_items(scope, customer, real)


def with_made_up_items(scope: RowScope, customer: str, real: list[Fields]) -> list[Fields]:
    """The customer's pending invoice items as they would now be, given those that Stripe has."""
    objects = scope.turn.state(MadeUp).objects
    for item in real:
        objects.setdefault(item["id"], item)
    items = (one for one in list(objects.values()) if one.get("object") == "invoiceitem")
    return [one for one in items if one.get("customer") == customer and not one.get("invoice")]


def known(scope: RowScope, path: str) -> Fields | None:
    """The object at this path as the try has made it up or changed it. None if Stripe must be asked."""
    found = scope.turn.state(MadeUp).objects.get(path.partition("?")[0].rpartition("/")[2])
    if found and found.get("dry_run"):
        return found
    # A made-up customer has no items at Stripe.
    return {"data": []} if DRY_ID in path else None


def recalled(scope: RowScope, path: str) -> StripeAnswer | None:
    """Answers a read of an object that exists only in this try."""
    if DRY_ID not in path:
        return None
    uid = path.rpartition("/")[2]
    return StripeAnswer(200, json.dumps(scope.turn.state(MadeUp).objects.get(uid) or {"id": uid, "dry_run": True}))


def _item(item: Fields, params: dict[str, Any], find: Callable[[str, str], Fields]) -> Fields:
    price = price_of(params, lambda uid: find("prices", uid))
    item = {"currency": (price or {}).get("currency")} | item
    item |= {"object": "invoiceitem", "amount": item_amount(item, price)}
    if item.get("invoice"):
        add_line(invoice := find("invoices", item["invoice"]), item)
        invoice["dry_run"] = True
    return item


def _real(fetch: Callable[[str], Any], resource: str, uid: str) -> Fields:
    answer = fetch(f"/v1/{resource}/{uid}")
    return answer.parsed() if isinstance(answer, StripeAnswer) and answer.status == 200 else {"id": uid}
