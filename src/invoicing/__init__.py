"""A sample app. This file says what its jobs may reach; the jobs are in `invoicing.jobs`."""

from eachturn import App, Email, Env, Http, Stripe, Table, Webhooks


def _table(variable: str, kind: str, *indexes: str, find_by: tuple[str, ...] = ()) -> Table:
    # Every row has the same `kind`, so by-created holds the whole table in creation order.
    return Table(
        Env(variable),
        created="created_at",
        indexes=[*indexes, "by-created"],
        fixed={"kind": kind},
        org_column="org_uid",
        find_by=find_by,
    )


app = App(
    tables={
        "invoices": _table("INVOICES_TABLE", "invoice", "by-status", find_by=("invoice_number", "billing_email")),
        "vendors": _table("VENDORS_TABLE", "vendor", find_by=("email",)),
        "payments": _table("PAYMENTS_TABLE", "payment", "by-vendor", "by-status"),
        "orders": _table("ORDERS_TABLE", "order", "by-status", find_by=("stripe_customer",)),
        "charges": _table("CHARGES_TABLE", "charge"),
        "products": _table("PRODUCTS_TABLE", "product", "by-sku"),
        "subscriptions": _table("SUBSCRIPTIONS_TABLE", "subscription", "by-status", find_by=("email",)),
    },
    email={"billing": Email(sender=Env("BILLING_SENDER"))},
    stripe={"payments": Stripe(secret_id=Env("STRIPE_SECRET_ID"))},
    # Only chase_overdue uses these. To run it, create the three secrets, and put your Twilio account's SID in the URL.
    http={
        "sms": Http("https://api.twilio.com/2010-04-01/Accounts/SID", secret_id="invoicing/twilio", secret_as="basic"),
        "slack": Http(secret_id="invoicing/slack", rate=1),
        "hooks": Webhooks(secret_id="invoicing/webhooks"),
    },
)
