"""No loop: one person at each position."""

from upgraded import PEOPLE, serve


def handler(data, ctx):
    place = ctx.job.position or 0
    serve(ctx.sdk, ctx.sdk.read("people", PEOPLE[place]))
    return ctx.job.next(place + 1) if place + 1 < len(PEOPLE) else None
