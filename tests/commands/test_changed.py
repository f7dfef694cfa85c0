"""`changed`: an operator says whether an act that has changed is the earlier one or a new one."""

import pytest

from eachturn import BadEvent
from invoicing import fill

UNBILLED = {"status": "unbilled"}
ONE = "order-000001"


def pay(ctx, cents):
    params = {"amount": cents, "currency": "usd", "payment_method": "pm_card_visa", "confirm": True}
    ctx.sdk.stripe("payments").v1.payment_intents.create(params)


def edit(stack, **values):
    stack.fill("orders", [stack.rows("orders")[0] | values])


def amounts(stack):
    return [int(payment.amount) for payment in stack.stripe.payments]


def retry(stack, **fields):
    answer = stack.retry_failed("bill", **fields)
    stack.settle()
    return stack.run("bill", answer.run)


@pytest.fixture
def mismatch(stack):
    """An order is charged 500 and fails on its address. Its retry fails too, since the amount is by then 700."""

    @stack.define
    def bill(data, ctx):
        def one(order):
            pay(ctx, int(order["amount_cents"]))
            ctx.sdk.send_email("billing", to=order["email"], subject="Receipt", body="Thank you.")
            ctx.sdk.update("orders", order, {"status": "billed"})

        ctx.job.each("orders", UNBILLED, one)

    stack.fill("orders", [fill.orders(1)[0] | {"amount_cents": 500, "email": "ana at example.com"}])
    stack.run_to_end("bill")
    edit(stack, amount_cents=700, email="ana@example.com")
    failed = retry(stack)
    assert [failure.code for failure in failed.failures] == ["STRIPE_MISMATCH"]
    return failed


@pytest.mark.parametrize("word", ["same", "new"])
def test_show_suggests_each_word_for_the_row_and_the_timeline_records_it(stack, cli, mismatch, word):
    plain, *answers = cli.suggested(cli("show", "bill").stdout.partition("\nNext\n")[2])
    (words,) = (one for one in answers if word in one)
    assert ("--changed" in plain, ONE in words) == (False, True)
    assert cli(*words, "--yes", "--no-watch").exit_code == 0
    stack.settle()
    last = stack.status("bill")
    assert (last.changed, last.history[0].what.endswith(f"with changed={word}")) == (word, True)


def test_a_later_retry_does_not_inherit_the_word(stack, mismatch):
    edit(stack, email="still bad")
    assert stack.client.retry_failed("bill", changed="same").record["changed"] == "same"
    stack.settle()
    assert retry(stack).get("changed") is None


def test_another_word_is_refused(stack, cli, mismatch):
    with pytest.raises(BadEvent, match='Give "same" if'):
        stack.retry_failed("bill", changed=True)
    assert cli("retry-failed", "bill", "--changed", "other").exit_code == 2


def test_a_resumes_word_lasts_until_a_turn_ends_well_or_the_next_resume(stack):
    broken = [True]

    @stack.define
    def bill(data, ctx):
        if broken:
            raise ValueError("Not yet.")
        return ctx.job.position or ctx.job.next("end")

    def word_after_a_turn(**fields):
        stack.client.resume("bill", **fields)
        stack.take_turn()
        return stack.run("bill").get("changed")

    stack.run_to_end("bill")
    assert (word_after_a_turn(changed="new"), word_after_a_turn()) == ("new", None)
    broken.clear()
    assert (word_after_a_turn(changed="same"), stack.run("bill").turns) == (None, 1)
    assert "resumed with changed=same" in [one.what for one in stack.status("bill").history]


@pytest.mark.parametrize(("word", "charged"), [("same", [500]), ("new", [500, 700])])
def test_the_word_decides_whether_the_changed_payment_is_made(stack, mismatch, word, charged):
    assert (retry(stack, changed=word).status, amounts(stack)) == ("completed", charged)
    assert stack.recipients == ["ana@example.com"]


def test_after_five_unfinished_rows_the_advice_leads_to_every_row_being_charged_once(stack, cli):
    outage = [True]

    @stack.define
    def bill(data, ctx):
        def one(order):
            pay(ctx, 500)
            if outage:
                raise ValueError("The ledger is down.")

        ctx.job.each("orders", UNBILLED, one)

    stack.fill("orders", fill.orders(8))
    assert (stack.run_to_end("bill").error.code, len(amounts(stack))) == ("JOB_ROWS_UNFINISHED", 5)
    assert "Once it has ended, retry the failed rows" in stack.notices[0].text
    outage.clear()
    cli(*cli.suggested(stack.notices[0].text)[0], "--no-watch")
    stack.settle()
    assert (retry(stack).status, len(amounts(stack))) == ("completed", 8)
