"""The app that the benchmarks on PostgreSQL run. It is apart from `app`, whose cold start is that of no database."""

from eachturn import App, Env, Postgres, Table

app = App(
    databases={"main": Postgres(url=Env("POSTGRES_URL"))},
    tables={name: Table(name, database="main") for name in ("accounts", "entries")},
)
