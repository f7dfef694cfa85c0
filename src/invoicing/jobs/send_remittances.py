"""Tells each vendor of a payment made to them, and of those still to come."""

from typing import Any

from eachturn import Context, Cron, Limits, Row, job


@job(schedule=Cron("0 17 * * MON-FRI", enabled=["production"]), limits=Limits(emails=50_000))
def handler(data: dict[str, Any], ctx: Context) -> dict[str, Any]:
    def advise(payment: Row) -> None:
        vendor = ctx.sdk.read("vendors", payment["vendor_uid"])
        if vendor is None:
            raise LookupError(f"Vendor {payment['vendor_uid']!r} does not exist. Correct the payment's vendor_uid.")
        scheduled = ctx.sdk.read_list("payments", {"vendor_uid": vendor["uid"], "status": "scheduled"})
        ctx.sdk.send_email(
            "billing",
            to=vendor["email"],
            subject="Remittance advice {reference}",
            body=["We have paid {amount} to {name}, with the reference {reference}.", "Still to come: {scheduled}."],
            data={
                "name": vendor["name"],
                "amount": payment["amount"],
                "reference": payment["reference"],
                "scheduled": ", ".join(row["amount"] for row in scheduled) or "nothing",
            },
        )
        ctx.sdk.update("payments", payment["uid"], {"status": "advised"})

    result = ctx.job.each("payments", {"status": "paid"}, advise)
    return {"advised": result.done}
