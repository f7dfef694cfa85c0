"""Two steps: reminds each past-due subscriber once, then suspends those whose grace has ended."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any

from msgspec import Meta

from eachturn import ConditionFailed, Context, Cron, Row, job


@dataclass
class Params:
    extra_days: Annotated[int, Meta(ge=0, le=365, description="Days to wait after the grace has ended")] = 0


# Cutting customers off is hard to take back, so each run plans first and waits for a person.
@job(schedule=Cron("0 10 * * *", enabled=["production"]), approval=True, params=Params)
def handler(params: Params, ctx: Context) -> dict[str, Any]:
    # Take the day from window_start and not from the clock, so that every turn and retry agrees on it.
    today = ctx.job.window_start.date()

    def remind(subscription: Row) -> None:
        ctx.sdk.send_email(
            "billing",
            to=subscription["email"],
            subject="Your {plan} subscription is past due",
            body=["We have not been paid for your {plan} subscription.", "Unpaid, it is suspended after {last_day}."],
            data={"plan": subscription["plan"], "last_day": subscription["grace_until"]},
        )
        ctx.sdk.update("subscriptions", subscription["uid"], {"reminded_on": today})

    def suspend(subscription: Row) -> None:
        # `where` spares a subscriber who has paid since the page was read.
        with suppress(ConditionFailed):
            ctx.sdk.update("subscriptions", subscription["uid"], {"status": "suspended"}, where={"status": "past_due"})
            ctx.job.count("suspended")

    reminded = ctx.job.each("subscriptions", {"status": "past_due", "reminded_on": {"exists": False}}, remind)
    cutoff = today - timedelta(days=params.extra_days)
    lapsed = {"status": "past_due", "reminded_on": {"exists": True}, "grace_until": {"lt": cutoff}}
    suspended = ctx.job.each("subscriptions", lapsed, suspend)
    return {"reminded": reminded.done, "suspended": suspended.counts.get("suspended", 0)}
