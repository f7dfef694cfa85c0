"""Emails a reminder for each overdue invoice."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from eachturn import Context, Cron, Row, job


@dataclass
class Params:
    max_failures: Annotated[
        float, Meta(ge=0, lt=1, description="The share of rows that may fail before the run stops")
    ] = 0.2


@job(schedule=Cron("0 9 * * MON", enabled=["production"]), timeout=300, params=Params)
def handler(params: Params, ctx: Context) -> dict[str, Any]:
    def remind(invoice: Row) -> None:
        ctx.sdk.send_email(
            "billing",
            to=invoice["billing_email"],
            subject="Invoice {number} is overdue",
            body=["Invoice {number} for {amount} was due on {due}."],
            data={"number": invoice["invoice_number"], "amount": invoice["amount"], "due": invoice["due_date"]},
        )
        ctx.sdk.update("invoices", invoice["uid"], {"reminder_status": "sent"})

    result = ctx.job.each("invoices", {"status": "overdue"}, remind, max_failures=params.max_failures)
    return {"reminded": result.done}
