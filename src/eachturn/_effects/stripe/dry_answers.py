"""Makes up Stripe's answers in a dry try: a write's own parameters and, for an invoice, its sums without tax.

The test harness's Stripe server uses the same sums.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from typing import Any

from eachturn._effects.stripe.answers import DRY_ID, StripeAnswer, StripeRequest
from eachturn._engine.scope import RowScope

Fields = dict[str, Any]

_INVOICE = re.compile(r"/v1/invoices/(?!create_preview)([^/]+)(?:/(\w+))?")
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
    return int(
        Decimal(str(price.get("unit_amount_decimal") or price.get("unit_amount") or 0)) * int(item.get("quantity", 1))
    )


def take_pending(invoice: Fields, items: Iterable[Fields]) -> None:
    """Puts the customer's items that have no invoice on a new one, if it asks for them."""
    if invoice.get("pending_invoice_items_behavior") == "include":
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


class _Made:
    """The objects that the try has made up or changed so far, by id."""

    def __init__(self) -> None:
        self.objects: dict[str, Fields] = {}


def made_up(scope: RowScope, request: StripeRequest, number: int) -> StripeAnswer:
    """The answer to a write that was held back. `number` goes into the id of the object that it makes up."""
    objects = scope.turn.state(_Made).objects
    echoed = {name: value for name, value in request.params.items() if "[" not in name}
    made: Fields = echoed | {"id": f"{DRY_ID}{number}", "dry_run": True}

    def find(resource: str, uid: str) -> Fields:
        return objects.get(uid) or objects.setdefault(uid, _real(request.fetch, resource, uid))

    if request.method == "POST" and request.path == "/v1/invoiceitems":
        with suppress(ValueError, ArithmeticError):
            made = _item(made, request.params, find)
    elif request.method == "POST" and request.path == "/v1/invoices":
        made = draft() | made | {"object": "invoice"}
        take_pending(made, [one for one in objects.values() if one.get("object") == "invoiceitem"])
    elif request.method == "POST" and (named := _INVOICE.fullmatch(request.path)):
        made = find("invoices", named[1])
        made |= echoed | {"dry_run": True}
        if status := _STATUS_AFTER.get(named[2]):
            move(made, status)
    objects[made["id"]] = made
    return StripeAnswer(200, json.dumps(made))


def recalled(scope: RowScope, path: str) -> StripeAnswer | None:
    """Answers a read of an object that exists only in this try."""
    if DRY_ID not in path:
        return None
    uid = path.rpartition("/")[2]
    return StripeAnswer(200, json.dumps(scope.turn.state(_Made).objects.get(uid) or {"id": uid, "dry_run": True}))


def _item(item: Fields, params: dict[str, Any], find: Callable[[str, str], Fields]) -> Fields:
    inline = {name[11:-1]: value for name, value in params.items() if name.startswith("price_data[")}
    named = params.get("pricing[price]") or params.get("price")
    price = inline or (find("prices", named) if named else None)
    item = {"currency": (price or {}).get("currency")} | item
    item |= {"object": "invoiceitem", "amount": item_amount(item, price)}
    if item.get("invoice"):
        add_line(find("invoices", item["invoice"]), item)
    return item


def _real(fetch: Callable[[str], Any], resource: str, uid: str) -> Fields:
    answer = fetch(f"/v1/{resource}/{uid}")
    return answer.parsed() if isinstance(answer, StripeAnswer) and answer.status == 200 else {"id": uid}
