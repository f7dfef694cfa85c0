"""Tells each customer of an overdue invoice by SMS and by webhook, and the team in Slack."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from eachturn import Context, Row, job

SMS_SENDER = "+15005550006"


@dataclass
class Params:
    tell_team: Annotated[bool, Meta(description="Also post each overdue invoice in Slack")] = True


@job(params=Params)
def handler(params: Params, ctx: Context) -> None:
    def chase(invoice: Row) -> None:
        text = f"Invoice {invoice['invoice_number']} for {invoice['amount']} is overdue."
        if phone := invoice.get("phone"):
            sms = {"From": SMS_SENDER, "To": phone, "Body": text}
            ctx.sdk.http("sms").post("/Messages.json", data=sms).raise_for_status()
        if url := invoice.get("webhook_url"):
            ctx.sdk.http("hooks").post(url, json={"type": "invoice.overdue", "data": {"uid": invoice["uid"]}})
        if params.tell_team:
            ctx.sdk.http("slack").post(json={"text": text})

    ctx.job.each("invoices", {"status": "overdue"}, chase)
