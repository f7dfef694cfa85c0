"""Two steps: reminds each past-due subscriber once, then suspends those whose grace has ended."""

from contextlib import suppress
from typing import Any

from eachturn import ConditionFailed, Context, Cron, Row, job


# Cutting customers off is hard to take back, so each run plans first and waits for a person.
@job(schedule=Cron("0 10 * * *", enabled=["production"]), approval=True)
def handler(data: dict[str, Any], ctx: Context) -> dict[str, Any]:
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
    lapsed = {"status": "past_due", "reminded_on": {"exists": True}, "grace_until": {"lt": today}}
    suspended = ctx.job.each("subscriptions", lapsed, suspend)
    return {"reminded": reminded.done, "suspended": suspended.counts.get("suspended", 0)}
