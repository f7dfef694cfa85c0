"""A loop over a source of the job's own."""

from upgraded import PEOPLE, serve


def handler(data, ctx):
    def people(cursor):
        return ((ctx.sdk.read("people", uid), uid) for uid in PEOPLE if cursor is None or uid > cursor)

    ctx.job.each_in(people, lambda person: serve(ctx.sdk, person), name="serve")
