"""What the Stripe server holds: objects of any kind, and the rules for those that move money."""

import itertools
import operator
import re
import time
from collections import Counter
from typing import Any
from urllib.parse import urlencode

from eachturn._effects.stripe import dry_answers
from eachturn.testing.invocation import Record, as_record

Answer = tuple[int, dict[str, Any]]

DECLINED_CARDS = {
    "pm_card_chargeDeclined": "generic_decline",
    "pm_card_chargeDeclinedInsufficientFunds": "insufficient_funds",
}
_PREFIXES = {"payment_intents": "pi", "invoices": "in", "invoiceitems": "ii", "charges": "ch", "refunds": "re"}
_PREFIXES |= {"products": "prod", "prices": "price", "transfers": "tr", "payouts": "po", "files": "file"}
_NAMESPACES = "apps|billing|billing_portal|checkout|climate|identity|issuing|radar|reporting|tax|terminal|treasury"
# The resource, an object's id, an action on it or a resource within it, and an id in that.
_PATH = re.compile(rf"(?:/v1/|/(?=v2/))((?:v2/\w+/|(?:{_NAMESPACES})/)?\w+)(?:/([^/]+))?(?:/(\w+))?(?:/([^/]+))?")
# What confirming with each of Stripe's test methods leads to, in a strict server.
_OUTCOMES = {"pm_card_authenticationRequired": "requires_action", "pm_usBankAccount_processing": "processing"}
_FIRST_STATUS = {"payment_intents": "requires_confirmation", "subscriptions": "active"}
_FIRST_STATUS |= {"refunds": "succeeded", "payouts": "pending"}
_STATUS_AFTER = {"finalize": "open", "send": "open", "void": "void", "cancel": "canceled", "resume": "active"}
_STATUS_AFTER |= {"close": "closed"}
_PAGING = ("limit", "starting_after", "ending_before", "page", "expand", "status", "created", "pending")
_BOUNDS = {"eq": operator.eq, "gt": operator.gt, "gte": operator.ge, "lt": operator.lt, "lte": operator.le}


class RequestFailed(Exception):
    """A request that failed once it had begun, so its answer is kept under its idempotency key."""

    def __init__(self, status: int, code: str | None, message: str) -> None:
        self.answer = error(status, "invalid_request_error", code, message)


class Malformed(RequestFailed):
    """A request refused before it began, so its answer is not kept."""


def error(status: int, kind: str, code: str | None, message: str, **more: Any) -> Answer:
    return status, {"error": {"type": kind, "code": code, "message": message, **more}}


class StripeObjects:
    def __init__(self) -> None:
        self.payments: list[Record] = []
        self.money: Counter[str] = Counter()
        self.by_resource: dict[str, dict[str, Record]] = {}
        self.strict = False
        self.balance: int | None = None
        self._ids = itertools.count(1)

    def add(self, resource: str, fields: dict[str, Any]) -> Record:
        made = Record(
            id=f"{_PREFIXES.get(resource, resource.rpartition('/')[2][:3])}_{next(self._ids):08d}",
            object=resource.removesuffix("s").replace("/", "."),
            created=int(time.time()),
            livemode=False,
            metadata=Record(),
        )
        if resource in _FIRST_STATUS:
            made["status"] = _FIRST_STATUS[resource]
        made.update(as_record((dry_answers.draft() if resource == "invoices" else {}) | fields))
        if resource == "payment_intents":
            made["client_secret"] = f"{made.id}_secret_test"
        self.by_resource.setdefault(resource, {})[made.id] = made
        return made

    def answer(self, method: str, path: str, params: dict[str, Any]) -> Answer:
        try:
            return self._route(method, path, params)
        except Malformed:
            raise
        except RequestFailed as failed:
            return failed.answer

    def _route(self, method: str, path: str, params: dict[str, Any]) -> Answer:
        found = _PATH.fullmatch(path)
        parts: Any = found.groups() if found else (None,) * 4
        resource, uid, action, inner = parts
        if action and action.endswith("s") and action != "add_lines":
            parent = self._find(resource, uid)
            params = params if inner else params | {parent.object: uid}
            resource, uid, action, inner = f"{resource}/{action}", inner, None, None
        route: Any = (method, resource, uid, action) if found and not inner else None
        match route:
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
                if self._find("subscriptions", uid).status == "canceled":
                    raise RequestFailed(404, "resource_missing", f"No such subscription: '{uid}'")
                return self._move(self._find("subscriptions", uid), "canceled")
            case "DELETE", resource, uid, None:
                gone = self._find(resource, uid)
                del self.by_resource[resource][uid]
                return 200, {"id": uid, "object": gone.object, "deleted": True}
            case ("POST", "invoices" as resource, uid, "pay") | ("POST", "payment_intents" as resource, uid, "confirm"):
                return self._pay(self._find(resource, uid), params)
            case "POST", "payment_intents", uid, "capture":
                return self._capture(self._find("payment_intents", uid), params)
            case "POST", "payment_intents", uid, "increment_authorization":
                (intent := self._find("payment_intents", uid))["amount"] = int(params["amount"])
                return 200, intent
            case "POST", "invoices", uid, "add_lines":
                for line in params["lines"]:
                    self._create("invoiceitems", line | {"invoice": self._find("invoices", uid).id})
                return 200, self._find("invoices", uid)
            case "POST", resource, uid, action if action in _STATUS_AFTER:
                return self._move(self._find(resource, uid), _STATUS_AFTER[action])
        raise Malformed(404, "url_invalid", f"Unrecognized request URL ({method}: {path}).")

    def _find(self, resource: str, uid: str) -> Record:
        if uid not in self.by_resource.get(resource, {}):
            raise RequestFailed(404, "resource_missing", f"No such {resource.removesuffix('s')}: '{uid}'")
        return self.by_resource[resource][uid]

    def _move(self, target: Record, status: str) -> Answer:
        target["status"] = status
        if target.object == "invoice":
            dry_answers.move(target, status)
        return 200, target

    def _create(self, resource: str, params: dict[str, Any]) -> Answer:
        is_payment = resource in ("payment_intents", "charges")
        for name in ("amount", "currency") if is_payment else ():
            if not params.get(name):
                raise Malformed(400, "parameter_missing", f"Missing required param: {name}.")
        if "amount" in params and not resource.startswith("v2/"):
            if not re.fullmatch(r"\d+" if is_payment else r"-?\d+", str(params["amount"])):
                raise Malformed(400, "parameter_invalid_integer", f"Invalid integer: {params['amount']}")
            params = params | {"amount": int(params["amount"])}
        if resource == "payment_intents" and params.get("confirm"):
            self._check_confirmable(params)
        elif resource in ("transfers", "payouts"):
            self._withdraw(params.get("amount", 0))
        elif resource == "refunds":
            params = self._refund(params)
        elif resource == "files" and isinstance(params.get("file"), dict):
            params = {name: value for name, value in params.items() if name != "file"} | params["file"]
        made = self.add(resource, params)
        if resource in ("transfers", "payouts", "refunds", "topups"):
            self._moved(made, made.get("amount"))
        if resource in ("invoices", "invoiceitems"):
            self._sum_up(made)
        return self._pay(made, {}) if resource == "charges" or (is_payment and params.get("confirm")) else (200, made)

    def _sum_up(self, made: Record) -> None:
        invoice: Record | None = made
        if made.object == "invoice":
            dry_answers.take_pending(made, self.by_resource.get("invoiceitems", {}).values())
        else:
            price = self.by_resource.get("prices", {}).get(made.get("pricing", made).get("price"))
            made["amount"] = dry_answers.item_amount(made, price)
            if currency := (made.get("price_data") or price or {}).get("currency"):
                made.setdefault("currency", currency)
            if invoice := self.by_resource.get("invoices", {}).get(made.get("invoice", "")):
                dry_answers.add_line(invoice, made)
        if invoice:
            invoice.update(as_record(invoice))

    def _withdraw(self, amount: int) -> None:
        if self.balance is not None:
            if amount > self.balance:
                raise RequestFailed(
                    400, "balance_insufficient", "You have insufficient available funds in your account."
                )
            self.balance -= amount

    def _refund(self, params: dict[str, Any]) -> dict[str, Any]:
        """A payment that this server does not hold is refunded as asked, so that a test need not add it."""
        field = "charge" if "charge" in params else "payment_intent"
        paid = self.by_resource.get(f"{field}s", {}).get(params.get(field, ""))
        if paid is None or "amount" not in paid:
            return params
        earlier = [one for one in self.by_resource.get("refunds", {}).values() if one.get(field) == paid.id]
        left = paid.amount - sum(one.get("amount", 0) for one in earlier)
        if not left:
            raise RequestFailed(400, "charge_already_refunded", f"{paid.id} has already been refunded.")
        if params.get("amount", left) > left:
            raise RequestFailed(400, "amount_too_large", f"The refund is greater than the unrefunded amount ({left}).")
        if charge := self.by_resource.get("charges", {}).get(params.get("charge", "")):
            charge["amount_refunded"] = paid.amount - left + params.get("amount", left)
        return {"amount": left, "currency": paid.get("currency")} | params

    def _check_confirmable(self, intent: dict[str, Any]) -> None:
        if not self.strict:
            return
        if not intent.get("payment_method"):
            raise RequestFailed(
                400, "payment_intent_unexpected_state", "This PaymentIntent is missing a payment_method."
            )
        stays_put = intent.get("automatic_payment_methods", {}).get("allow_redirects") == "never"
        if not (stays_put or any(map(intent.get, ("off_session", "return_url", "payment_method_types")))):
            raise RequestFailed(400, None, "You must provide a return_url, or set off_session if the customer is away.")
        owner = self._method(intent).get("customer")
        if (owner and owner != intent.get("customer")) or (intent.get("off_session") and not intent.get("customer")):
            raise RequestFailed(400, None, "This payment_method is saved. Include the customer that it belongs to.")

    def _method(self, intent: dict[str, Any]) -> dict[str, Any]:
        return self.by_resource.get("payment_methods", {}).get(intent["payment_method"], {})

    def _confirm_strictly(self, intent: Record) -> Answer | None:
        """Returns the answer for a method that does not succeed at once."""
        outcome = _OUTCOMES.get(intent.payment_method)
        if outcome == "requires_action" and intent.get("off_session"):
            intent["status"] = "requires_payment_method"
            code, message = "authentication_required", "This transaction requires authentication."
            return error(402, "card_error", code, message, decline_code=code, payment_intent=intent)
        outcome = self._method(intent).get("outcome", outcome)
        return self._move(intent, outcome) if outcome else None

    def _pay(self, target: Record, params: dict[str, Any]) -> Answer:
        if target.get("status") in ("paid", "succeeded", "void", "canceled", "processing"):
            message = f"This {target.object} is already {target.status}."
            return error(400, "invalid_request_error", f"{target.object}_unexpected_state", message)
        if target.object == "payment_intent":
            self._check_confirmable(target | params)
        target.update(as_record(params))
        is_invoice = target.object == "invoice"
        if decline := DECLINED_CARDS.get(target.get("payment_method") or target.get("default_payment_method") or ""):
            target["status"] = "open" if is_invoice else "requires_payment_method"
            intent = {"payment_intent": target} if target.object == "payment_intent" else {}
            return error(402, "card_error", "card_declined", "Your card was declined.", decline_code=decline, **intent)
        if self.strict and target.object == "payment_intent" and (unpaid := self._confirm_strictly(target)):
            return unpaid
        if target.get("capture_method") == "manual":
            return self._move(target, "requires_capture")
        self.payments.append(target)
        if not target.get("paid_out_of_band"):
            self._moved(target, target.get("amount_remaining" if is_invoice else "amount"))
        return self._move(target, "paid" if is_invoice else "succeeded")

    def _capture(self, intent: Record, params: dict[str, Any]) -> Answer:
        if intent.status != "requires_capture":
            raise RequestFailed(400, "payment_intent_unexpected_state", f"This PaymentIntent is {intent.status}.")
        amount = int(params.get("amount_to_capture", intent.amount))
        if amount > int(intent.amount):
            raise RequestFailed(400, "amount_too_large", "The amount to capture is greater than the amount authorized.")
        intent["amount_received"] = amount
        self.payments.append(intent)
        self._moved(intent, amount)
        return self._move(intent, "succeeded")

    def _moved(self, target: Record, amount: Any) -> None:
        if amount and target.get("currency"):
            self.money[target.currency.lower()] += int(amount)

    def _list(self, resource: str, params: dict[str, Any]) -> Answer:
        created = params.get("created", {})
        bounds = created if isinstance(created, dict) else {"eq": created}

        def listed(item: Record) -> bool:
            if not all(_BOUNDS[name](item.created, int(bound)) for name, bound in bounds.items()):
                return False
            if "pending" in params and params["pending"] == bool(item.get("invoice")):
                return False
            if "status" not in params:
                return resource != "subscriptions" or item.status != "canceled"
            return params["status"] in ("all", item.get("status"))

        wanted = {name: value for name, value in params.items() if name not in _PAGING and not isinstance(value, dict)}
        newest_first = sorted(self.by_resource.get(resource, {}).values(), key=lambda item: item.created)[::-1]
        items = [item for item in newest_first if listed(item) and all(item.get(k) == v for k, v in wanted.items())]
        after, before = params.get("starting_after") or params.get("page"), params.get("ending_before")
        if after and before:
            raise RequestFailed(
                400, "parameters_exclusive", "You may only specify one of: ending_before, starting_after."
            )
        if mark := after or before:
            ids = [item.id for item in items]
            if mark not in ids:
                raise RequestFailed(400, "resource_missing", f"No such {resource.removesuffix('s')}: '{mark}'")
            items = items[ids.index(mark) + 1 :] if after else items[: ids.index(mark)]
        limit = min(int(params.get("limit", 10)), 100)
        if resource.startswith("v2/"):
            rest = urlencode(wanted | {"limit": limit, "page": items[limit - 1].id}) if len(items) > limit else None
            return 200, {"data": items[:limit], "next_page_url": rest and f"/{resource}?{rest}"}
        page = items[-limit:] if before else items[:limit]
        return 200, {"object": "list", "url": f"/v1/{resource}", "data": page, "has_more": len(items) > limit}
