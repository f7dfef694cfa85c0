"""A job's rows, and its handler module as text: what a failure prints is what ran."""

import random
from dataclasses import dataclass
from typing import Any

from .row_functions import RowFunction, indented

UIDS = ("ana", "bo", "cy", "di", "ed")
OUTSIDE = "outside"
"""Stands for the row in whatever a job does outside its loop."""
WEIGHT = 100
"""The nth row adds `WEIGHT ** n` to a shared total, so a total shows how often each row added to it."""

WIDTHS = {"single": "", "threads": ", concurrency=4", "lanes": ", lanes=2"}
LOOP_WIDTHS = {"each": ("single", "threads", "lanes"), "each_in": ("single", "threads"), "iterable": ("single",)}

PRELUDE = """\
import json
from decimal import Decimal

from stripe import CardError

from eachturn import REMOVE, Add, ConditionFailed, InvalidEmail, IterableJob, NotMade, job
from eachturn.enumerators import sequence, table_rows

# Retries move the clock, and a time-out is not among the faults.
patient = job(timeout=800, row_timeout=800)


def column(row, name):
    return -1 if row is None else row.get(name, 0)


def totals(result):
    return json.dumps({"done": result.done, "failed": result.failed, "counts": result.counts}, default=str)


def pay(sdk, row, amount, card, key=None):
    params = {"amount": amount, "currency": "usd", "payment_method": card, "confirm": True}
    options = {"idempotency_key": key} if key else {}
    return sdk.stripe("shop").v1.payment_intents.create({**params, "metadata": {"row": row["uid"]}}, options)


def post(sdk, connection, row, said, **options):
    return sdk.http(connection).post("/", json={"row": row["uid"], "said": said}, **options).json()["number"]


def text(row, said, token):
    # TEXTS is the SMS service's own list. It knows a repeat by its token.
    if "@" not in row["email"]:
        raise NotMade("No such number.")
    TEXTS.setdefault(token or len(TEXTS), (row["uid"], said))
    return True


def was_texted(row, said):
    return (row["uid"], said) in TEXTS.values()


def refund(sdk, row, payment):
    return sdk.stripe("shop").v1.refunds.create({"payment_intent": payment.id, "metadata": {"row": row["uid"]}})
"""


@dataclass(frozen=True)
class Job:
    orders: list[dict[str, Any]]
    body: list[str]
    loop: str = "each"
    page_size: int = 200
    indexed: bool = False
    from_list: bool = False
    before: tuple[str, ...] = ()
    after: tuple[str, ...] = ()

    @property
    def widths(self) -> tuple[str, ...]:
        return LOOP_WIDTHS[self.loop]

    @property
    def open_orders(self) -> list[dict[str, Any]]:
        return [order for order in self.orders if order["status"] == "open"]

    @property
    def tables(self) -> dict[str, list[dict[str, Any]]]:
        """Each row has an order, and may have an account and a note. Only `totals` is shared."""
        return {
            "orders": self.orders,
            "accounts": [{"uid": order["uid"], "level": n} for n, order in enumerate(self.orders) if n != 2],
            "notes": [{"owner": order["uid"], "uid": "first", "level": 1} for order in self.orders[::2]],
            "totals": [{"uid": "shared"}, {"uid": OUTSIDE}],
        }

    def source(self, width: str) -> str:
        """The handler module, less its `PRELUDE`. `ORDERS` is `open_orders`."""
        function = ["def handle(ctx, sdk, row):", *indented(self.body)]
        return "\n".join([*function, "", *(self._class() if self.loop == "iterable" else self._handler(width))])

    def _items(self) -> str:
        if self.from_list:
            return 'sequence(ORDERS, key="uid", cursor=cursor)'
        return 'table_rows("orders", {"status": "open"}, cursor=cursor)'

    def _handler(self, width: str) -> list[str]:
        rows = '"orders", {"status": "open"}' if self.loop == "each" else f"lambda cursor: {self._items()}"
        options = f"page_size={self.page_size}{WIDTHS[width]}"
        loop = f"result = ctx.job.{self.loop}({rows}, lambda row: handle(ctx, sdk, row), {options})"
        return ["@patient", "def handler(data, ctx):", *indented(["sdk = ctx.sdk", *self.before, loop, *self.after])]

    def _class(self) -> list[str]:
        lines = [
            "def build_enumerator(self, *, cursor):",
            f"    return {self._items()}",
            "def each_iteration(self, row):",
            "    try:",
            "        handle(self.ctx, self.sdk, row)",
            "    except Exception as error:",
            '        self.ctx.job.count(type(error).__name__, row["weight"])',
        ]
        for hook, body in (("on_start", self.before), ("on_complete", self.after)):
            if body:
                lines += [f"def {hook}(self):", *indented(["sdk = self.sdk", *body])]
        return ["@patient", "class Drawn(IterableJob):", *indented(lines)]


def order(number: int, **columns: Any) -> dict[str, Any]:
    uid = UIDS[number]
    usual = {"status": "open", "level": number, "email": f"{uid}@example.com", "card": "pm_card_visa"}
    return {"uid": uid, "weight": WEIGHT**number, **usual, **columns}


def draw_job(seed: int) -> Job:
    draw = random.Random(f"job {seed}")
    loop = ("each", "each_in", "iterable", "each", "each")[seed % 5]
    orders = [order(number, level=draw.randrange(4)) for number in range(draw.choice((3, 3, 4, 5)))]
    if draw.random() < 0.6:
        draw.choice(orders)["card"] = "pm_card_chargeDeclined"
    if draw.random() < 0.4:
        draw.choice(orders)["email"] = "no address"
    if len(orders) > 3:
        draw.choice(orders)["status"] = "closed"
    email = f'sdk.send_email("shop", to="{OUTSIDE}@example.com", subject="{{}}", body={{}})'
    after = [
        email.format("Finished", '"All done."') if loop == "iterable" else email.format("Totals", "totals(result)"),
        f'sdk.update("totals", "{OUTSIDE}", {{"add_0": Add(1)}})',
        f'sdk.create("notes", {{"owner": "{OUTSIDE}", "step": 0}})',
    ]
    return Job(
        orders=orders,
        body=RowFunction(draw).lines(),
        loop=loop,
        page_size=draw.choice((2, 3, 200, 200)),
        indexed=draw.random() < 0.5,
        from_list=draw.random() < 0.5,
        before=(email.format("Starting", '"Now."'),) if draw.random() < 0.2 else (),
        after=tuple(draw.sample(after, draw.choice((0, 1, 2, 3)))),
    )
