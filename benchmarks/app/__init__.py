"""The app that the benchmarks run."""

from eachturn import App, Email, Env, Http, Stripe, Table

app = App(
    tables={"rows": Table(Env("ROWS_TABLE")), "charges": Table("charges")},
    email={"billing": Email(sender="billing@example.com")},
    stripe={"payments": Stripe(secret_id="stripe")},
    http={"api": Http(Env("AWS_ENDPOINT_URL_API")), "stripe": Http(Env("AWS_ENDPOINT_URL_STRIPE"))},
)
