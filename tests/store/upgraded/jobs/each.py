"""A loop over a table, between effects that belong to no row. `data` holds the loop's filters and options."""

from upgraded import mail, pay, serve


def handler(data, ctx):
    pay(ctx.sdk, "setup")
    mail(ctx.sdk, "begun")
    options = dict(data or {})
    ctx.job.each("people", options.pop("filters", None), lambda person: serve(ctx.sdk, person), name="serve", **options)
    mail(ctx.sdk, "ended")
