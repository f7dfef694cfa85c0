"""A plan's totals are those of the run, on both kinds of table."""

import pytest
from helpers.plans import charge, email, planned, totals

from eachturn import Add

WAYS = {"pages": {"page_size": 2}, "threads": {"concurrency": 3, "page_size": 4}, "lanes": {"lanes": 2}}


@pytest.fixture
def invoices(stack):
    stack.fill("vendors", [{"uid": "total", "n": 0}])
    stack.fill("invoices", [{"uid": f"i{n}", "status": "overdue", "amount": 100 * n} for n in range(1, 6)])


@pytest.mark.parametrize("loop", WAYS.values(), ids=WAYS)
def test_a_plan_changes_nothing_and_has_the_totals_of_the_run(stack, invoices, loop):
    @stack.define
    def bill(data, ctx):
        def one(row):
            if row["uid"] == "i2":
                raise ValueError("No card.")
            charge(ctx, int(row["amount"]))
            email(ctx, row["uid"], cc="desk@example.com")
            ctx.sdk.update("invoices", row["uid"], {"status": "paid"})
            ctx.sdk.update("vendors", "total", {"n": Add(1)})

        email(ctx, "before")
        ctx.job.each("invoices", {"status": "overdue"}, one, **loop)
        email(ctx, "after")

    before = stack.rows("invoices"), stack.rows("vendors")
    plan = planned("bill")
    assert (stack.rows("invoices"), stack.rows("vendors")) == before
    assert (stack.emails, stack.stripe.payments, stack.runs("bill")) == ([], [], [])
    assert (
        plan.summary == "would email 10 people and charge 13.00 USD; the largest is 5.00, for row i5; 1 row would fail"
    )
    assert not any("table" in said for said in plan.unforeseen)

    assert totals(plan) == stack.run_to_end("bill").usage == {"rows": 5, "emails": 10, "money": {"usd": 1_300}}


def test_a_plan_says_that_a_step_reads_an_earlier_steps_writes(stack, invoices):
    @stack.define
    def bill(data, ctx):
        def close(row):
            ctx.sdk.update("invoices", row["uid"], {"status": "paid"})
            ctx.sdk.update("vendors", "total", {"n": Add(1)})

        ctx.job.each("invoices", {"status": "overdue"}, close, page_size=3)
        ctx.job.each("invoices", {"status": "paid"}, lambda row: email(ctx, row["uid"]))
        ctx.sdk.read("vendors", "total")

    plan = planned("bill")
    assert totals(plan) == {"rows": 5, "emails": 0, "money": {}}
    rows, values = plan.unforeseen
    assert "takes its rows from the table 'invoices'" in rows
    assert "reads the table 'vendors' after the job has written to it" in values
