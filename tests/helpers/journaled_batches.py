"""The job that wrote data/format_1/journal/in_batches.json. Stored keys depend on it, so only ever add to it."""

import journaled
from eachturn import Add
from eachturn.enumerators import batches, table_rows

PEOPLE = ("ana", "bo", "cy", "di", "ed")


def in_batches(data, ctx, concurrency=1):
    def source(cursor):
        return batches(lambda at: table_rows("people", {"status": "new"}, cursor=at), 2, cursor=cursor)

    def serve(people):
        label = "+".join(person["uid"] for person in people)
        journaled.text(ctx.sdk, f"{label} sms")
        for person in people:
            journaled.mail(ctx.sdk, f"{person['uid']} receipt", person["email"])
            ctx.sdk.update("people", person["uid"], {"status": "served", "fees": Add(1)})
            journaled.passed(f"{person['uid']} update")

    ctx.job.each_in(source, serve, name="serve", concurrency=concurrency)
