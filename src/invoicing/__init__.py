"""A sample app. This file says what its jobs may reach; the jobs are in `invoicing.jobs`."""

from eachturn import App, Email, Env, Stripe, Table


def _table(variable: str, kind: str, *indexes: str) -> Table:
    # Every row has the same `kind`, so by-created holds the whole table in creation order.
    return Table(
        Env(variable),
        created="created_at",
        indexes=[*indexes, "by-created"],
        fixed={"kind": kind},
        org_column="org_uid",
    )


app = App(
    tables={
        "invoices": _table("INVOICES_TABLE", "invoice", "by-status"),
        "vendors": _table("VENDORS_TABLE", "vendor"),
        "payments": _table("PAYMENTS_TABLE", "payment", "by-vendor", "by-status"),
        "orders": _table("ORDERS_TABLE", "order", "by-status"),
        "charges": _table("CHARGES_TABLE", "charge"),
        "products": _table("PRODUCTS_TABLE", "product", "by-sku"),
        "subscriptions": _table("SUBSCRIPTIONS_TABLE", "subscription", "by-status"),
    },
    email={"billing": Email(sender=Env("BILLING_SENDER"))},
    stripe={"payments": Stripe(secret_id=Env("STRIPE_SECRET_ID"))},
)
