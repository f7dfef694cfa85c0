"""Acts for jobs that are planned, and a plan from its start to its end."""

from eachturn import Client


def email(ctx, name, **options):
    ctx.sdk.send_email("billing", to=f"{name}@example.com", subject=f"For {name}", body="Hello.", **options)


def charge(ctx, amount=500, currency="usd", key=None):
    params = {"amount": amount, "currency": currency, "payment_method": "pm_card_visa", "confirm": True}
    return ctx.sdk.stripe("payments").v1.payment_intents.create(params, {"idempotency_key": key} if key else {})


def planned(job, params=None, **options):
    client = Client("shop-production")
    return list(client.watch_plan(client.plan(job, params, **options)))[-1]


def totals(plan):
    """In the form of a run's `usage`."""
    return {"rows": plan.totals.rows, "emails": plan.totals.emails, "money": plan.totals.money}
