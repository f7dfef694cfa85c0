"""The app that the benchmarks run."""

from eachturn import App, Email, Env, Table

app = App(tables={"rows": Table(Env("ROWS_TABLE"))}, email={"billing": Email(sender="billing@example.com")})
