"""Emails or bills each open row, and then reports. The job's data says which, and gives the loop its options."""

from contextlib import suppress
from typing import Any

from eachturn import Add, Context, Row, job
from eachturn.errors import EmailInDoubt


@job(timeout=300, row_timeout=120)
def handler(data: dict[str, Any], ctx: Context) -> dict[str, int]:
    table = ctx.job.name

    def mail(row: Row) -> None:
        if row["bad"]:
            raise ValueError("This row was planted to fail.")
        ctx.sdk.send_email("mail", to=f"{row['uid']}@example.com", subject="A reminder", body="Please pay.")
        if data["leaves"]:
            ctx.sdk.update(table, row["uid"], {"status": "closed"})

    def charge(row: Row) -> None:
        ctx.sdk.stripe("payments").v1.payment_intents.create(
            {
                "amount": row["cents"],
                "currency": "usd",
                "payment_method": "pm_card_chargeDeclined" if row["bad"] else "pm_card_visa",
                "confirm": True,
                "metadata": {"row": row["uid"]},
            }
        )
        if data["leaves"]:
            ctx.sdk.update(table, row["uid"], {"status": "closed", "charges": Add(1)})

    def handle(row: Row) -> None:
        ctx.job.count("cents", row["cents"])
        if not data["bills"]:
            mail(row)
        elif data["leaves"]:
            ctx.sdk.with_idempotency(f"bill:{row['uid']}", lambda: charge(row))
        else:
            charge(row)

    result = ctx.job.each(table, {"status": "open"}, handle, **data["options"])
    with suppress(EmailInDoubt):
        ctx.sdk.send_email("mail", to=f"{table}-report@example.com", subject="Finished", body="That was all.")
    return {"done": result.done, "failed": result.failed}
