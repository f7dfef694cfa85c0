"""The app under test: a table for each job, since lanes scan a whole table, and three that all the jobs share."""

import os

from eachturn import App, Email, Http, Stripe, Table

app = App(
    tables={
        **{name: Table(name, created="created_at", indexes=["by-status"]) for name in os.environ["TABLES"].split()},
        "accounts": Table("accounts"),
        "totals": Table("totals"),
        "ledger": Table("ledger", created="created_at"),
    },
    email={"mail": Email(sender="sender@example.com")},
    stripe={"payments": Stripe(secret_id="stripe-key")},
    http={
        "chat": Http(f"{os.environ['SERVICES_URL']}/chat"),
        "bank": Http(f"{os.environ['SERVICES_URL']}/bank"),
        "crm": Http(f"{os.environ['SERVICES_URL']}/crm", idempotency_header="Idempotency-Key"),
    },
)
