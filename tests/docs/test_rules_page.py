"""The example under rule 1 of docs/reference/rules.md: what a retry does after each kind of change."""

import pytest

from invoicing import fill

FIRST = {"amount": 4_900, "to": "ana@example.com", "subject": "Your receipt", "texts": False, "fails": True}


@pytest.mark.parametrize(
    ("change", "codes", "recipients"),
    [
        ({}, [], ["ana@example.com"]),
        ({"to": "ana@example.org"}, [], ["ana@example.com", "ana@example.org"]),
        ({"subject": "Thank you"}, ["ROW_DIVERGED"], ["ana@example.com"]),
        ({"amount": 5_900}, ["STRIPE_MISMATCH"], ["ana@example.com"]),
        ({"texts": True}, [], ["ana@example.com"]),
    ],
    ids=["nothing", "address", "subject", "amount", "text"],
)
def test_a_retry_after_a_charge_and_a_receipt(stack, change, codes, recipients):
    now, texts = dict(FIRST), []

    def handler(data, ctx):
        def bill(order):
            payment = {"amount": now["amount"], "currency": "usd", "payment_method": "pm_card_visa", "confirm": True}
            ctx.sdk.stripe("payments").v1.payment_intents.create(payment)
            ctx.sdk.send_email("billing", to=now["to"], subject=now["subject"], body="Paid.")
            if now["texts"]:
                ctx.sdk.once("sms", lambda: texts.append("Paid."))
            if now["fails"]:
                raise ValueError("The ledger is closed.")

        ctx.job.each("orders", {"status": "unbilled"}, bill)

    stack.fill("orders", fill.orders(1))
    stack.define(handler, name="bill")
    first = stack.run_to_end("bill")
    now |= change | {"fails": False}

    stack.retry_failed("bill")
    stack.drain()

    retry = stack.runs("bill")[-1]
    assert (retry.parent, [failure.code for failure in retry.failures]) == (first.run, codes)
    assert (stack.stripe.money, stack.recipients, len(texts)) == ({"usd": 4_900}, recipients, now["texts"])
