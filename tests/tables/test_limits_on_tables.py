"""A row that a limit pauses between its acts is finished exactly once, on both kinds of table."""

from helpers.plans import charge, email

from eachturn import Add, Limits, job


def test_a_row_that_has_left_its_filter_and_is_paused_in_a_block_is_finished_after_the_approval(stack):
    stack.fill("vendors", [{"uid": "total", "n": 0}])
    stack.fill("invoices", [{"uid": uid, "status": "overdue"} for uid in ("a", "b")])

    @stack.define
    @job(limits=Limits(rows=2, emails=1, money={"usd": 1_000}))
    def bill(data, ctx):
        def collect(row):
            charge(ctx)
            ctx.sdk.update("vendors", "total", {"n": Add(1)})
            email(ctx, row["uid"])

        def one(row):
            ctx.sdk.update("invoices", row["uid"], {"status": "paid"})
            ctx.sdk.with_idempotency(row["uid"], lambda: collect(row))

        ctx.job.each("invoices", {"status": "overdue"}, one)

    def state():
        stack.settle()
        return (
            stack.client.get("bill").status,
            len(stack.stripe.payments),
            len(stack.emails),
            stack.rows("vendors")[0].n,
        )

    stack.fire("bill")
    assert state() == ("paused", 2, 1, 1)
    stack.client.approve(stack.client.get("bill"), limits=Limits(emails=2))
    assert state() == ("completed", 2, 2, 2)
