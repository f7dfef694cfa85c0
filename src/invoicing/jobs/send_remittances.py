"""Tells each vendor of a payment made to them, and of those still to come."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from eachturn import Context, Cron, Limits, Row, job


@dataclass
class Params:
    vendor: Annotated[str | None, Meta(description="The uid of one vendor, to advise only their payments")] = None


@job(schedule=Cron("0 17 * * MON-FRI", enabled=["production"]), limits=Limits(emails=50_000), params=Params)
def handler(params: Params, ctx: Context) -> dict[str, Any]:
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

    only = {"vendor_uid": params.vendor} if params.vendor else {}
    result = ctx.job.each("payments", {"status": "paid", **only}, advise)
    return {"advised": result.done}
