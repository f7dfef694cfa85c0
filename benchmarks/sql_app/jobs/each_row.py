"""One loop over a table in PostgreSQL. `data` names the source, the table and the work, and the loop's options."""

import time

from benchmarks.contenders.accounts import CREDIT
from eachturn import Add
from eachturn.enumerators import sql_rows

# The time and the id of each row that `note` was given.
reached = []


def handler(data, ctx):
    def assign(row):
        ctx.sdk.update("accounts", row, {"balance": row["balance"] + 1})

    def add(row):
        ctx.sdk.update("accounts", row, {"balance": Add(1)})

    def statement(row):
        ctx.sdk.write_sql("main", CREDIT, {"id": row["id"]})

    def function(row):
        ctx.sdk.write_sql("main", lambda session: session.execute(CREDIT, {"id": row["id"]}).rowcount)

    def note(row):
        reached.append((time.perf_counter(), row["id"]))

    options = dict(data)
    work = {one.__name__: one for one in (assign, add, statement, function, note)}[options.pop("work")]
    table = options.pop("table", "accounts")
    if options.pop("source") == "each":
        ctx.job.each(table, {}, work, **options)
    else:
        query = {"accounts": "SELECT * FROM accounts", "entries": "SELECT * FROM entries"}[table]
        ctx.job.each_in(lambda cursor: sql_rows("main", query, key="id", cursor=cursor), work, **options)
