"""Emails or bills each open row, and then pays each payable one over HTTP. It acts above, between and after the loops.

Some open rows are first sent an SMS and posted to a service. The job's data says whether it bills and where its rows
are, and gives the loops their options. It takes no care over crashes: it updates first, branches on values that it then
changes, and leaves `Add` and `create` bare, inside the loops and outside them.
`proofs.chaos.expected` says what it must come to.
"""

import os
from contextlib import suppress
from typing import Any

import requests

from eachturn import Context, Hold, NotMade, Row, job
from eachturn.errors import EffectInDoubt, EmailInDoubt
from proofs.chaos.app.books import SqlBooks, TableBooks
from proofs.chaos.workload import DYNAMODB, SQL


@job(timeout=300, row_timeout=120)
def handler(data: dict[str, Any], ctx: Context) -> dict[str, int]:
    table, sdk = ctx.job.name, ctx.sdk
    books = SqlBooks(ctx) if data["store"] == SQL else TableBooks(ctx, "" if data["store"] == DYNAMODB else "pg-")

    def act_outside(place: str, news: str) -> None:
        """Makes one act of each kind. The rows of the next loop add to the total that it zeroes."""
        uid = f"{table}-{place}"
        ctx.job.count(place)
        books.zero_total(uid)
        books.enter(uid, 0)
        with suppress(EffectInDoubt):
            sdk.once(f"sms/{uid}", lambda: text(uid, 0))
        with suppress(EffectInDoubt):
            sdk.http("chat").post(f"/{uid}", json={"row": uid, "owed": 0})
        with suppress(EmailInDoubt):
            sdk.send_email("mail", to=f"{uid}@example.com", subject="Progress", body=news)

    def begin(row: Row, total: str) -> None:
        ctx.job.count("cents", row["cents"])
        (books.close if data["leaves"] else books.visit)(row["uid"])
        books.add_to_total(f"{table}-{total}")

    def pay_out(row: Row) -> None:
        begin(row, "between")
        owed = row["cents"] + row["visits"] * row["late_fee"]
        sdk.http("bank").post("/payouts", json={"row": row["uid"], "owed": owed})
        books.enter(row["uid"], owed)
        sdk.send_email("mail", to=row["email"], subject=f"Paid {owed}", body="It is on its way.")

    def handle(row: Row) -> None:
        begin(row, "above")
        owed = row["cents"] + row["visits"] * row["late_fee"] - books.spend_credit(row["uid"])
        if row["posts_to"]:
            sdk.once("sms", lambda: text(row["uid"], owed))
            sdk.http(row["posts_to"]).post("/", json={"row": row["uid"], "owed": owed})
        (bill if data["bills"] else remind)(row, owed)
        if data["leaves"]:
            books.visit(row["uid"])

    def text(uid: str, owed: int) -> None:
        url = f"{os.environ['SERVICES_URL']}/sms"
        if requests.post(url, json={"row": uid, "owed": owed}, timeout=20).status_code == 429:
            raise Hold(5) from NotMade()

    def remind(row: Row, owed: int) -> None:
        subject = f"{'Final' if row['visits'] else 'First'} reminder for {owed}"
        sdk.send_email("mail", to=row["email"], subject=subject, body="Please pay.")
        books.enter(row["uid"], owed)

    def bill(row: Row, owed: int) -> None:
        def charge() -> None:
            intent = {"amount": owed, "currency": "usd", "payment_method": row["card"], "confirm": True}
            payment = sdk.stripe("payments").v1.payment_intents.create(intent | {"metadata": {"row": row["uid"]}})
            books.enter(row["uid"], owed, payment=payment.id)

        if data["leaves"] and row["keyed"]:
            sdk.with_idempotency(f"bill:{row['uid']}", charge)
        else:
            charge()
        sdk.send_email("mail", to=row["email"], subject=f"Receipt for {owed}", body="Thank you.")

    act_outside("above", "Starting.")
    handled = books.each("open", handle, **data["options"])
    act_outside("between", f"{handled.done} handled.")
    paid = books.each("payable", pay_out, **data["options"])
    act_outside("after", f"{paid.done} paid.")
    return {"done": handled.done + paid.done, "failed": handled.failed + paid.failed}
