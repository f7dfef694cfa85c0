"""What the Stripe server holds: objects of any kind, and the rules for those that move money."""

import itertools
import operator
import re
import time
from typing import Any

from eachturn.testing.record import Record, as_record

Answer = tuple[int, dict[str, Any]]

DECLINED_CARDS = {
    "pm_card_chargeDeclined": "generic_decline",
    "pm_card_chargeDeclinedInsufficientFunds": "insufficient_funds",
}
_PREFIXES = {"payment_intents": "pi", "invoices": "in", "invoiceitems": "ii", "charges": "ch", "refunds": "re"}
_PREFIXES |= {"products": "prod", "prices": "price"}
_FIRST_STATUS = {"payment_intents": "requires_confirmation", "invoices": "draft", "subscriptions": "active"}
_STATUS_AFTER = {"finalize": "open", "send": "open", "void": "void", "cancel": "canceled", "resume": "active"}
_PAGING = ("limit", "starting_after", "expand", "status", "created")
_BOUNDS = {"eq": operator.eq, "gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}


class Invalid(Exception):
    """A request refused before it began, so its answer is not kept under its idempotency key."""

    def __init__(self, status: int, code: str, message: str) -> None:
        self.answer = error(status, "invalid_request_error", code, message)


def error(status: int, kind: str, code: str | None, message: str, **more: Any) -> Answer:
    return status, {"error": {"type": kind, "code": code, "message": message, **more}}


class StripeObjects:
    def __init__(self) -> None:
        self.payments: list[Record] = []
        self.by_resource: dict[str, dict[str, Record]] = {}
        self._ids = itertools.count(1)

    def add(self, resource: str, fields: dict[str, Any]) -> Record:
        made = Record(
            id=f"{_PREFIXES.get(resource, resource[:3])}_{next(self._ids):08d}",
            object=resource.removesuffix("s").replace("/", "."),
            created=int(time.time()),
            livemode=False,
            metadata=Record(),
        )
        if resource in _FIRST_STATUS:
            made["status"] = _FIRST_STATUS[resource]
        made.update(as_record(fields))
        if resource == "payment_intents":
            made["client_secret"] = f"{made.id}_secret_test"
        self.by_resource.setdefault(resource, {})[made.id] = made
        return made

    def answer(self, method: str, path: str, params: dict[str, Any]) -> Answer:
        found = re.fullmatch(r"/v1/((?:checkout/|billing/|billing_portal/)?\w+)(?:/([^/]+))?(?:/(\w+))?", path)
        match (method, *(found.groups() if found else ())):
            case "POST", resource, None, None:
                return self._create(resource, params)
            case "GET", resource, None, None:
                return self._list(resource, params)
            case "GET", resource, uid, None:
                return 200, self._find(resource, uid)
            case "POST", resource, uid, None:
                target = self._find(resource, uid)
                target.update(as_record(params | {"metadata": target.metadata | (params.get("metadata") or {})}))
                return 200, target
            case "DELETE", "subscriptions", uid, None:
                return self._move(self._find("subscriptions", uid), "canceled")
            case "DELETE", resource, uid, None:
                gone = self._find(resource, uid)
                del self.by_resource[resource][uid]
                return 200, {"id": uid, "object": gone.object, "deleted": True}
            case ("POST", "invoices" as resource, uid, "pay") | ("POST", "payment_intents" as resource, uid, "confirm"):
                return self._pay(self._find(resource, uid), params)
            case "POST", resource, uid, action if action in _STATUS_AFTER:
                return self._move(self._find(resource, uid), _STATUS_AFTER[action])
        raise Invalid(404, "url_invalid", f"Unrecognized request URL ({method}: {path}).")

    def _find(self, resource: str, uid: str) -> Record:
        if uid not in self.by_resource.get(resource, {}):
            raise Invalid(404, "resource_missing", f"No such {resource.removesuffix('s')}: '{uid}'")
        return self.by_resource[resource][uid]

    def _move(self, target: Record, status: str) -> Answer:
        target["status"] = status
        return 200, target

    def _create(self, resource: str, params: dict[str, Any]) -> Answer:
        is_payment = resource in ("payment_intents", "charges")
        for name in ("amount", "currency") if is_payment else ():
            if not params.get(name):
                raise Invalid(400, "parameter_missing", f"Missing required param: {name}.")
        if "amount" in params:
            if not re.fullmatch(r"\d+" if is_payment else r"-?\d+", str(params["amount"])):
                raise Invalid(400, "parameter_invalid_integer", f"Invalid integer: {params['amount']}")
            params = params | {"amount": int(params["amount"])}
        made = self.add(resource, params)
        return self._pay(made, {}) if resource == "charges" or (is_payment and params.get("confirm")) else (200, made)

    def _pay(self, target: Record, params: dict[str, Any]) -> Answer:
        if target.get("status") in ("paid", "succeeded", "void", "canceled"):
            message = f"This {target.object} is already {target.status}."
            return error(400, "invalid_request_error", f"{target.object}_unexpected_state", message)
        target.update(as_record(params))
        is_invoice = target.object == "invoice"
        if decline := DECLINED_CARDS.get(target.get("payment_method") or target.get("default_payment_method") or ""):
            target["status"] = "open" if is_invoice else "requires_payment_method"
            intent = {"payment_intent": target} if target.object == "payment_intent" else {}
            return error(402, "card_error", "card_declined", "Your card was declined.", decline_code=decline, **intent)
        self.payments.append(target)
        return self._move(target, "paid" if is_invoice else "succeeded")

    def _list(self, resource: str, params: dict[str, Any]) -> Answer:
        created = params.get("created", {})
        bounds = created if isinstance(created, dict) else {"eq": created}

        def listed(item: Record) -> bool:
            if not all(_BOUNDS[name](item.created, int(bound)) for name, bound in bounds.items()):
                return False
            if "status" not in params:
                return resource != "subscriptions" or item.status != "canceled"
            return params["status"] in ("all", item.get("status"))

        wanted = {name: value for name, value in params.items() if name not in _PAGING and not isinstance(value, dict)}
        newest_first = sorted(self.by_resource.get(resource, {}).values(), key=lambda item: item.created)[::-1]
        items = [item for item in newest_first if listed(item) and all(item.get(k) == v for k, v in wanted.items())]
        if after := params.get("starting_after"):
            ids = [item.id for item in items]
            if after not in ids:
                raise Invalid(400, "resource_missing", f"No such {resource.removesuffix('s')}: '{after}'")
            items = items[ids.index(after) + 1 :]
        limit = int(params.get("limit", 10))
        return 200, {"object": "list", "url": f"/v1/{resource}", "data": items[:limit], "has_more": len(items) > limit}
