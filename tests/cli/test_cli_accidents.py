"""Three well-known accidents, made from the command line. Each job does every act at most once, and is still wrong."""

from datetime import timedelta

import pytest

from eachturn import Limits, job
from invoicing import fill


def charge(ctx, order, key=None):
    params = {"amount": order["amount_cents"], "currency": "usd", "payment_method": "pm_card_visa", "confirm": True}
    ctx.sdk.stripe("payments").v1.payment_intents.create(params, {"idempotency_key": key} if key else {})


def command_in(cli, notice, name):
    """The command that the owner's notice gives."""
    return next(words for words in cli.suggested(notice.text) if words[0] == name)


def orders(count, **columns):
    return [order | {"amount_cents": 50_00} | columns for order in fill.orders(count)]


def test_a_biller_run_for_the_wrong_date_is_refused_and_if_forced_stops_at_its_limit(stack, cli):
    @stack.define
    @job(limits=Limits(money={"usd": 150_00}))
    def renew(data, ctx):
        def bill(order):
            charge(ctx, order, key=f"{order['uid']}:{order['renews']}")
            ctx.sdk.update("orders", order["uid"], {"status": "billed"})

        due = {"status": "unbilled", "renews": {"lte": ctx.job.window_start.date().isoformat()}}
        ctx.job.each("orders", due, bill, concurrency=4)

    # Two renew each day, from today.
    days = [(stack.now + timedelta(days=n // 2)).date().isoformat() for n in range(12)]
    stack.fill("orders", [order | {"renews": day} for order, day in zip(orders(12), days, strict=True)])
    assert (cli("run", "renew").exit_code, stack.stripe.money) == (0, {"usd": 100_00})

    next_year = "run", "renew", "--window-start", (stack.now + timedelta(days=365)).isoformat()
    refused = cli(*next_year)
    assert (refused.exit_code, "in the future" in refused.stderr, stack.stripe.money) == (2, True, {"usd": 100_00})

    assert cli(*next_year, "--force").exit_code != 0
    stack.settle()
    (notice,) = stack.notices
    assert "would pass the 150.00 USD" in notice.text
    assert "A run usually has 2 rows, 0 emails, 100.00 USD" in notice.text
    assert cli(*command_in(cli, notice, "reject")).exit_code == 0
    stack.settle()
    assert [run.status for run in stack.runs("renew")] == ["completed", "cancelled"]
    assert stack.stripe.money == {"usd": 100_00 + 150_00}
    assert sum(order.status == "unbilled" for order in stack.rows("orders")) == 7


@pytest.mark.parametrize("width", [{"concurrency": 8}, {"lanes": 3}], ids=["threads", "lanes"])
def test_an_email_for_a_few_that_selects_everyone_fails_its_plan_and_stops_at_its_limit(stack, cli, width):
    @stack.define
    @job(limits=Limits(emails=4))
    def win_back(data, ctx):
        def write(invoice):
            ctx.sdk.send_email("billing", to=invoice["billing_email"], subject="Come back", body="Half price.")

        # The mistake: with no parameter, there is no filter.
        ctx.job.each("invoices", data, write, **width)

    stack.fill("invoices", [row | {"has_left": n < 3} for n, row in enumerate(fill.invoices(30))])
    assert cli("plan", "win_back", "--data", '{"has_left": true}').exit_code == 0
    planned = cli("plan", "win_back")
    assert (planned.exit_code, "would email 30 people" in planned.stdout, stack.emails) == (1, True, [])

    assert cli("run", "win_back").exit_code != 0
    stack.settle()
    assert (stack.run("win_back").status, len(stack.notices), len(stack.recipients)) == ("paused", 1, 4)
    assert cli("resume", "win_back", "--force").exit_code == 2
    assert cli("cancel", "win_back").exit_code == 0
    stack.settle()
    assert (stack.run("win_back").status, len(stack.recipients)) == ("cancelled", 4)


@pytest.mark.parametrize(
    ("answer", "status", "paid"), [("reject", "cancelled", 250_00), ("approve", "completed", 400_00)]
)
def test_a_payment_run_made_twice_is_questioned_and_stops_at_the_days_limit(stack, cli, answer, status, paid):
    @stack.define
    @job(limits=Limits(money={"usd": 250_00}, per="day"))
    def pay(data, ctx):
        ctx.job.each("orders", {"status": "unbilled"}, lambda order: charge(ctx, order))

    stack.fill("orders", orders(4))
    assert (cli("run", "pay").exit_code, stack.stripe.money) == (0, {"usd": 200_00})
    first = stack.run("pay")
    stack.advance(600)

    declined = cli("run", "pay", typed="n\n")
    assert (declined.exit_code, f"Run {first.run} of pay" in declined.stderr, len(stack.runs())) == (2, True, 1)

    assert cli("run", "pay", typed="y\n").exit_code != 0
    (notice,) = stack.notices
    assert (stack.stripe.money, "for a day" in notice.text) == ({"usd": 250_00}, True)
    words = ["usd=40000" if word.startswith("usd=") else word for word in command_in(cli, notice, answer)]
    assert cli(*words).exit_code == 0
    stack.settle()
    assert (stack.runs("pay")[-1].status, stack.stripe.money) == (status, {"usd": paid})
