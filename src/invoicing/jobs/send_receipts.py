"""Emails a receipt for each paid invoice, in the customer's language. Its templates are in `invoicing/emails`."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from eachturn import Context, Row, job


@dataclass
class Params:
    time_zone: Annotated[str, Meta(description="The zone of the dates, for a customer who has none")] = "UTC"


@job(params=Params)
def handler(params: Params, ctx: Context) -> dict[str, Any]:
    def send(invoice: Row) -> None:
        total = sum(line["amount"] for line in invoice["lines"])
        ctx.sdk.send_email(
            "billing",
            to=invoice["billing_email"],
            template="receipt",
            data={"time_zone": params.time_zone, **invoice, "total": total},
            locale=invoice.get("locale"),
        )
        ctx.sdk.update("invoices", invoice["uid"], {"status": "receipted"})

    result = ctx.job.each("invoices", {"status": "paid"}, send, max_failures=0.2)
    return {"sent": result.done}
