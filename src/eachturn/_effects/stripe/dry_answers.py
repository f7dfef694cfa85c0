"""What a Stripe write answers in a dry try: its own parameters, and for an invoice the sums that follow from them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from eachturn._effects.stripe import invoices
from eachturn._effects.stripe.answers import DRY_ID, Answer, Request
from eachturn._effects.stripe.invoices import Fields
from eachturn._engine.scope import RowScope

_INVOICE = re.compile(r"/v1/invoices/(?!create_preview)([^/]+)(?:/(\w+))?")
_STATUS_AFTER = {
    "finalize": "open",
    "send": "open",
    "pay": "paid",
    "void": "void",
    "mark_uncollectible": "uncollectible",
}


class _Made:
    """The objects that the try has made up or changed so far, by id."""

    def __init__(self) -> None:
        self.objects: dict[str, Fields] = {}


def made_up(scope: RowScope, request: Request, number: int) -> Answer:
    objects = scope.turn.state(_Made).objects
    echoed = {name: value for name, value in request.params.items() if "[" not in name}
    made: Fields = echoed | {"id": f"{DRY_ID}{number}", "dry_run": True}

    def find(resource: str, uid: str) -> Fields:
        return objects.get(uid) or objects.setdefault(uid, _real(request.fetch, resource, uid))

    if request.method == "POST" and request.path == "/v1/invoiceitems":
        with suppress(ValueError, ArithmeticError):
            made = _item(made, request.params, find)
    elif request.method == "POST" and request.path == "/v1/invoices":
        made = invoices.draft() | made | {"object": "invoice"}
        invoices.take_pending(made, [one for one in objects.values() if one.get("object") == "invoiceitem"])
    elif request.method == "POST" and (named := _INVOICE.fullmatch(request.path)):
        made = find("invoices", named[1])
        made |= echoed | {"dry_run": True}
        if status := _STATUS_AFTER.get(named[2]):
            invoices.move(made, status)
    objects[made["id"]] = made
    return Answer(200, json.dumps(made))


def recalled(scope: RowScope, path: str) -> Answer | None:
    """Answers a read of an object that exists only in this try."""
    if DRY_ID not in path:
        return None
    uid = path.rpartition("/")[2]
    return Answer(200, json.dumps(scope.turn.state(_Made).objects.get(uid) or {"id": uid, "dry_run": True}))


def _item(item: Fields, params: dict[str, Any], find: Callable[[str, str], Fields]) -> Fields:
    inline = {name[11:-1]: value for name, value in params.items() if name.startswith("price_data[")}
    named = params.get("pricing[price]") or params.get("price")
    price = inline or (find("prices", named) if named else None)
    item = {"currency": (price or {}).get("currency")} | item
    item |= {"object": "invoiceitem", "amount": invoices.item_amount(item, price)}
    if item.get("invoice"):
        invoices.add_line(find("invoices", item["invoice"]), item)
    return item


def _real(fetch: Callable[[str], Any], resource: str, uid: str) -> Fields:
    answer = fetch(f"/v1/{resource}/{uid}")
    return answer.parsed() if isinstance(answer, Answer) and answer.status == 200 else {"id": uid}
