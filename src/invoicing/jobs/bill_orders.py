"""Charges the saved card for each unbilled order, once however many runs try."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from eachturn import Context, Cron, EachturnError, Limits, Row, job

# A bank debit takes days to succeed or fail, so its order is neither billed nor to be billed again.
ORDER_STATUS = {"succeeded": "billed", "processing": "processing"}


@dataclass
class Params:
    max_failures: Annotated[
        float, Meta(ge=0, lt=1, description="The share of orders that may fail before the run stops")
    ] = 0.2


# The amounts are in cents: 250,000 dollars for a firing, and 5,000 for one order.
@job(
    schedule=Cron("0 6 * * *", enabled=["production"]),
    limits=Limits(money={"usd": 250_000_00}, money_per_row={"usd": 5_000_00}),
    params=Params,
)
def handler(params: Params, ctx: Context) -> dict[str, Any]:
    def bill(order: Row) -> None:
        def charge() -> str | None:
            intent = ctx.sdk.stripe("payments").v1.payment_intents.create(
                {
                    "amount": order["amount_cents"],
                    "currency": order["currency"],
                    "customer": order["stripe_customer"],
                    "payment_method": order["payment_method"],
                    "confirm": True,
                    "off_session": True,
                    "metadata": {"order_uid": order["uid"]},
                }
            )
            # In a dry try the intent has an id and no status, as Stripe was never asked.
            status = "billed" if ctx.job.dry_run else ORDER_STATUS.get(intent.status, "needs_action")
            if status != "needs_action":
                ctx.sdk.create(
                    "charges",
                    {
                        "org_uid": order["org_uid"],
                        "order_uid": order["uid"],
                        "amount_cents": order["amount_cents"],
                        "currency": order["currency"],
                        "payment_intent": intent.id,
                    },
                )
            ctx.sdk.update("orders", order["uid"], {"status": status, "payment_intent": intent.id})
            return None if status == "needs_action" else intent.id

        if ctx.sdk.with_idempotency(f"bill:{order['uid']}", charge) is None:
            raise EachturnError(
                "The payment waits for the customer. Ask them to complete the order's payment_intent.",
                code="PAYMENT_NEEDS_ACTION",
            )

    result = ctx.job.each("orders", {"status": "unbilled"}, bill, max_failures=params.max_failures)
    return {"billed": result.done, "failed": result.failed}
