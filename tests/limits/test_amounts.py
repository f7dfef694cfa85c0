"""The money that a call moves is known before it is made, counts once, and is the same in a dry try."""

import re
from decimal import Decimal
from pathlib import Path
from types import SimpleNamespace

import pytest
import stripe

from eachturn import App, Http, Limits, NotMade, Stripe, Table, job

USD = {"currency": "usd"}
CARD = {"payment_method": "pm_card_visa"}
DECLINED = {"payment_method": "pm_card_chargeDeclined"}
ANA = {"customer": "cus_Ana"}
TAKING = ANA | {"pending_invoice_items_behavior": "include"}
HELD = USD | CARD | {"amount": 500, "capture_method": "manual"}


@pytest.fixture
def held(stack):
    """What Stripe has before the run."""
    stack.deploy_app(
        App(
            tables={"members": Table("members")},
            stripe={"fees": Stripe(secret_id="stripe-key")},
            http={"bank": Http("https://bank.example.com")},
        )
    )
    stack.create_table("members")
    stack.fill("members", [{"uid": "ana"}])
    add = stack.stripe.add
    add("invoiceitems", customer="cus_Bo", amount=70, **USD)
    return SimpleNamespace(
        price=add("prices", unit_amount=250, currency="eur").id,
        tiered=add("prices", billing_scheme="tiered", unit_amount=None, **USD).id,
        invoice=add("invoices", status="open", total=900, amount_due=900, amount_remaining=800, **USD).id,
        draft=add("invoices", total=60, amount_due=60, amount_remaining=60, **USD).id,
        advancing=add("invoices", auto_advance=True, total=0, amount_due=0, amount_remaining=0, **USD).id,
        intent=add("payment_intents", amount=700, currency="jpy").id,
        charge=add("charges", amount=400, **USD).id,
        transfer=add("transfers", amount=300, amount_reversed=100, **USD).id,
        customer=add("customers").id,
        subscription=add("subscriptions").id,
    )


def define(stack, work, **limits):
    @stack.define
    @job(limits=Limits(**limits) if limits else None)
    def bill(data, ctx):
        def handle(member):
            work(ctx.sdk)
            ctx.sdk.update("members", member, {"billed": True})

        ctx.job.each("members", {}, handle)


def money(run):
    return dict(run.usage.get("money", {}))


def writes(stack):
    return [call.path for call in stack.stripe.calls if call.method != "GET"]


def create_confirm_and_capture(v1, held):
    intent = v1.payment_intents.confirm(v1.payment_intents.create(HELD).id)
    v1.payment_intents.capture(intent.id, {"amount_to_capture": 450})


def raise_the_amount_twice(v1, held):
    intent = v1.payment_intents.create(HELD)
    v1.payment_intents.update(intent.id, {"amount": 600})
    v1.payment_intents.confirm(intent.id)
    v1.payment_intents.increment_authorization(intent.id, {"amount": 650})
    v1.payment_intents.capture(intent.id)


def add_items_and_pay(v1, held):
    v1.invoice_items.create(ANA | USD | {"amount": 100})
    invoice = v1.invoices.create(TAKING)
    v1.invoice_items.create(ANA | {"invoice": invoice.id, "amount": 20} | USD)
    v1.invoices.add_lines(invoice.id, {"lines": [{"amount": 3}]})
    v1.invoices.finalize_invoice(invoice.id)
    v1.invoices.pay(invoice.id)


def pay_with_an_earlier_item(v1, held):
    v1.invoice_items.create(USD | {"customer": "cus_Bo", "amount": 100})
    v1.invoices.pay(v1.invoices.create(TAKING | {"customer": "cus_Bo"}).id)


def add_to_a_draft_and_pay(v1, held):
    v1.invoice_items.create(ANA | {"invoice": held.draft, "amount": 5})
    v1.invoices.finalize_invoice(held.draft)
    v1.invoices.pay(held.draft)


def leave_an_item_pending_and_pay_another_invoice(v1, held):
    v1.invoice_items.create(ANA | USD | {"amount": 100})
    v1.invoices.pay(held.invoice)


def credit_a_draft_and_pay(v1, held):
    v1.invoice_items.create(ANA | {"invoice": held.draft, "amount": -10})
    v1.invoices.pay(held.draft)


ROWS_THAT_PAY = [
    (credit_a_draft_and_pay, 60, 50),
    (create_confirm_and_capture, 500, 450),
    (raise_the_amount_twice, 650, 650),
    (add_items_and_pay, 123, 123),
    (pay_with_an_earlier_item, 170, 170),
    (add_to_a_draft_and_pay, 65, 65),
    (leave_an_item_pending_and_pay_another_invoice, 900, 800),
]


@pytest.mark.parametrize(("work", "asked", "received"), ROWS_THAT_PAY)
def test_a_row_counts_its_money_once_also_in_a_try_and_after_a_kill(stack, held, work, asked, received):
    define(stack, lambda sdk: work(sdk.stripe("fees").v1, held), money={"usd": asked})
    assert money(stack.try_job("bill")) == {"usd": asked}
    assert writes(stack) == []
    kill = stack.faults.kill_before(where=lambda call: call.service == "stripe" and bool(writes(stack)))
    run = stack.run_to_end("bill")
    assert kill.hits
    assert (run.status, money(run), stack.stripe.money) == ("completed", {"usd": asked}, {"usd": received})


@pytest.mark.parametrize(("work", "asked", "received"), ROWS_THAT_PAY)
def test_a_limit_one_cent_too_low_pauses_before_the_payment(stack, held, work, asked, received):
    define(stack, lambda sdk: work(sdk.stripe("fees").v1, held), money={"usd": asked - 1})
    assert (stack.run_to_end("bill").status, stack.stripe.money) == ("paused", {})


ONE_WRITE = [
    ("v1/charges", {"amount": 5, "currency": "USD"}, {"usd": 5}),
    ("v1/payouts", {"amount": 5} | USD, {"usd": 5}),
    ("v1/topups", {"amount": 5} | USD, {"usd": 5}),
    ("v1/payment_intents/{intent}/confirm", CARD, {"jpy": 700}),
    ("v1/payment_intents/{intent}", {"description": "Fees"}, {}),
    ("v1/invoices/{invoice}/pay", {"paid_out_of_band": True}, {}),
    ("v1/invoices/{draft}", {"auto_advance": True}, {"usd": 60}),
    ("v1/invoices", TAKING | {"customer": "cus_Bo", "auto_advance": True}, {"usd": 70}),
    ("v1/invoiceitems", ANA | {"pricing": {"price": "{price}"}, "quantity": 3}, {"eur": 750}),
    ("v1/invoiceitems", ANA | USD | {"unit_amount_decimal": "0.5", "quantity": 9}, {"usd": 5}),
    ("v1/subscriptions", ANA | {"items": [{"price": "{price}", "quantity": 2}]}, {"eur": 500}),
    ("v1/subscriptions/{subscription}", {"cancel_at_period_end": True}, {}),
    ("v1/refunds", {"charge": "{charge}"}, {"usd": 400}),
    ("v1/refunds", {"payment_intent": "{intent}", "amount": 30}, {"jpy": 30}),
    ("v1/transfers/{transfer}/reversals", {}, {"usd": 200}),
    ("v1/credit_notes", {"invoice": "{invoice}", "amount": 40}, {"usd": 40}),
    ("v1/customers/{customer}/balance_transactions", {"amount": -80} | USD, {"usd": 80}),
    ("v2/money_management/outbound_payments", {"amount": {"value": 90, "currency": "gbp"}}, {"gbp": 90}),
]
UNKNOWN = [
    ("v1/subscriptions/{subscription}", {"items": [{"price": "{price}"}]}),
    ("v1/subscriptions", ANA | {"items": [{"price": "{price}"}], "automatic_tax": {"enabled": True}}),
    ("v1/invoiceitems", ANA | {"pricing": {"price": "{tiered}"}}),
    ("v1/invoices", ANA | {"auto_advance": True, "automatic_tax": {"enabled": True}}),
    ("v1/invoices/{advancing}", {"default_tax_rates": ["txr_1"]}),
    ("v1/invoices/{advancing}/add_lines", {"lines": [{"amount": 5, "tax_rates": ["txr_1"]}]}),
    ("v1/invoiceitems", ANA | USD | {"invoice": "{advancing}", "amount": 5, "tax_rates": ["txr_1"]}),
    ("v1/a_new_way_to_pay", {"amount": 5} | USD),
]


def post(sdk, held, path, params):
    def filled(value):
        if isinstance(value, dict):
            return {name: filled(one) for name, one in value.items()}
        if isinstance(value, list):
            return list(map(filled, value))
        return value.format(**vars(held)) if isinstance(value, str) else value

    sdk.stripe("fees").raw_request("post", f"/{filled(path)}", **filled(params))


@pytest.mark.parametrize(("path", "params", "asked"), ONE_WRITE)
def test_a_write_counts_what_it_asks_for_with_no_limit_too(stack, held, path, params, asked):
    define(stack, lambda sdk: post(sdk, held, path, params))
    tried, run = stack.try_job("bill"), stack.run_to_end("bill")
    assert (money(tried), money(run), run.done, run.warnings) == (asked, asked, 1, [])


@pytest.mark.parametrize(("path", "params"), UNKNOWN)
def test_under_a_limit_a_write_of_unknown_amount_is_made_only_once_the_job_states_it(stack, held, path, params):
    def stating(sdk):
        with sdk.moving({"usd": 999}):
            sdk.stripe("fees").v1.customers.update(held.customer, {"name": "Ana"})
            post(sdk, held, path, params)

    define(stack, lambda sdk: post(sdk, held, path, params), money={"usd": 1_000})
    (failure,) = stack.run_to_end("bill").failures
    assert (failure.code, writes(stack)) == ("AMOUNT_UNKNOWN", [])
    assert "ctx.sdk.moving(" in failure.message
    define(stack, stating, money={"usd": 1_000})
    retry = stack.retry_failed("bill")
    stack.settle()
    retry = stack.run("bill", retry.run)
    assert (retry.done, money(retry)) == (1, {"usd": 999})


@pytest.mark.parametrize("amount", [Decimal("61.00"), 61.0])
def test_an_amount_that_is_no_integer_is_to_be_rounded_and_not_stated(stack, held, amount):
    define(stack, lambda sdk: post(sdk, held, "v1/payment_intents", USD | {"amount": amount}), money={"usd": 1_000})
    (failure,) = stack.run_to_end("bill").failures
    assert (failure.code, writes(stack)) == ("AMOUNT_UNKNOWN", [])
    assert "round()" in failure.message
    assert "moving" not in failure.message


@pytest.mark.parametrize("limits", [{"growth": 3}, {"money_per_row": {"usd": 5}}])
def test_every_limit_on_money_needs_the_amount(stack, held, limits):
    define(stack, lambda sdk: post(sdk, held, *UNKNOWN[0]), **limits)
    assert [one.code for one in stack.run_to_end("bill").failures] == ["AMOUNT_UNKNOWN"]


def test_with_no_money_limit_a_write_of_unknown_amount_is_made_with_a_warning(stack, held):
    define(stack, lambda sdk: post(sdk, held, *UNKNOWN[0]), emails=5)
    run = stack.run_to_end("bill")
    assert (run.done, money(run)) == (1, {})
    assert "leaves out POST /v1/subscriptions/..., whose amount is unknown" in run.warnings[0]


def test_a_declined_payment_does_not_cover_a_second_try_of_its_intent(stack, held):
    def work(sdk):
        intents = sdk.stripe("fees").v1.payment_intents
        try:
            intents.confirm(held.intent, DECLINED)
        except stripe.CardError:
            intents.confirm(held.intent, CARD)

    define(stack, work, money={"jpy": 700})
    assert money(stack.run_to_end("bill")) == stack.stripe.money == {"jpy": 700}


def test_an_intent_that_an_earlier_run_created_counts_when_it_is_confirmed(stack, held):
    def create(sdk):
        return sdk.stripe("fees").v1.payment_intents.create(USD | CARD | {"amount": 500}, {"idempotency_key": "fee"})

    define(stack, create)
    stack.run_to_end("bill")
    define(stack, lambda sdk: sdk.stripe("fees").v1.payment_intents.confirm(create(sdk).id), money={"usd": 500})
    assert money(stack.run_to_end("bill")) == stack.stripe.money == {"usd": 500}


def test_every_write_of_the_sdk_that_has_no_rule_is_one_that_may_move_money():
    """A new release of Stripe's SDK fails this test if it adds an endpoint that needs a rule."""
    from eachturn._effects.stripe.amounts import _RULES

    source = "".join(file.read_text() for file in Path(stripe.__file__).parent.rglob("*_service.py"))
    found = re.findall(r'"(post|delete)",\s*"/(?:v1/)?([^"]+)"', source)
    names = {f"{method.upper()} {path}" for method, path in found if "test_helpers" not in path}
    unknown = [name for name in names if not any(re.fullmatch(rule, name) for rule in _RULES)]
    may_move = (
        "meter_event|balance_transactions/|climate|/close|forwarding|issuing|sources|subscription|readers|_reversals"
    )
    assert len(names) > 200
    assert [name for name in unknown if not re.search(may_move, name)] == []


def test_other_services_count_what_the_job_states_and_stop_at_the_limit(stack, held):
    paid = []

    def refuse():
        raise NotMade("No funds.")

    def work(sdk):
        with sdk.moving({"USD": Decimal(40)}):
            with pytest.raises(NotMade):
                sdk.once("refused", refuse)
            sdk.once("wire", lambda: paid.append("wire"))
            sdk.http("bank").post("/payments", json={})
            sdk.once("cheque", lambda: paid.append("cheque"))

    stack.http.answer("POST", "https://bank.example.com/payments", json={})
    define(stack, work, money={"usd": 100})
    run = stack.run_to_end("bill")
    assert (run.status, money(run), paid) == ("paused", {"usd": 80}, ["wire"])


def test_a_stated_call_in_doubt_counts_and_one_after_the_block_does_not(stack, held):
    def time_out():
        raise TimeoutError

    def work(sdk):
        with sdk.moving({"usd": 1}):
            sdk.once("fee", lambda: None)
        sdk.once("sms", lambda: None)
        with sdk.moving({"usd": 40}):
            sdk.once("wire", time_out)

    define(stack, work)
    run = stack.run_to_end("bill")
    assert (run.failed, money(run)) == (1, {"usd": 41})


@pytest.mark.parametrize("stated", [500, {"usd": 4.99}, {"usd": -1}, {"dollars": 5}, {"usd": Decimal("0.5")}])
def test_a_bad_statement_fails_the_row_before_the_call(stack, held, stated):
    def work(sdk):
        with sdk.moving(stated):
            sdk.once("wire", pytest.fail)

    define(stack, work)
    assert "smallest unit" in stack.run_to_end("bill").failures[0].message


@pytest.mark.parametrize("limits", [None, Limits(money={"usd": 9_000})])
def test_a_key_that_may_not_read_the_amount_stops_only_a_job_with_a_money_limit(stack, club, limits):
    def refund(ctx, member):
        ctx.sdk.stripe("fees").v1.refunds.create({"payment_intent": club.charge(ctx, member).id})

    club.join("ana")
    stack.faults.refuse("forbidden", 403, service="stripe", times=None, where=lambda call: "GET" in call.operation)
    club.define(refund, declare=job(limits=limits))
    stack.fire("dues")
    stack.settle()
    run = stack.client.get("dues")
    if limits:
        assert (run.error_code, "GET /v1/payment_intents" in run.error_message) == ("STRIPE_BAD_KEY", True)
    else:
        assert (run.status, "leaves out POST /v1/refunds" in run.warnings[0]) == ("completed", True)
