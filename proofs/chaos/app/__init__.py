"""The app under test: a table for each job, since lanes scan a whole table, and three shared ones in each store."""

import os

from eachturn import App, Email, Http, Postgres, Stripe, Table

app = App(
    databases={"main": Postgres(url=os.environ["DATABASE_URL"])},
    tables={
        **{name: Table(name, created="created_at", indexes=["by-status"]) for name in os.environ["TABLES"].split()},
        "accounts": Table("accounts"),
        "totals": Table("totals"),
        "ledger": Table("ledger", created="created_at"),
        **{name: Table(name, database="main", created="created_at") for name in os.environ["PG_TABLES"].split()},
        "pg-accounts": Table("accounts", database="main"),
        "pg-totals": Table("totals", database="main"),
        "pg-ledger": Table("ledger", database="main", created="created_at"),
    },
    email={"mail": Email(sender="sender@example.com")},
    stripe={"payments": Stripe(secret_id="stripe-key")},
    http={
        "chat": Http(f"{os.environ['SERVICES_URL']}/chat"),
        "bank": Http(f"{os.environ['SERVICES_URL']}/bank"),
        "crm": Http(f"{os.environ['SERVICES_URL']}/crm", idempotency_header="Idempotency-Key"),
    },
)
