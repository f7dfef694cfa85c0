"""Which key each Stripe write carries, and what each kind of answer does to its row and its turn."""

import json
from contextlib import suppress
from datetime import timedelta
from types import SimpleNamespace

import pytest
import stripe

from eachturn import EachturnError
from eachturn._effects.keys import idempotency_key, stripe_key
from invoicing import fill

DECLINED = "pm_card_chargeDeclined"


def pay(client, card="pm_card_visa", amount=500, **options):
    params = {"amount": amount, "currency": "usd", "payment_method": card, "confirm": True}
    return client.v1.payment_intents.create(params, options)


def codes(run):
    return [failure.code for failure in run.failures]


def keys(stack):
    return [call.key for call in stack.stripe.calls]


def die_once(stack):
    deaths = iter([stack.kill])
    return lambda: next(deaths, lambda: None)()


@pytest.fixture
def billing(stack):
    """Makes a function of a Stripe client the job "bill", over one order, under a with_idempotency `key` if given."""

    def billing(fn, key=None):
        stack.fill("orders", fill.orders(1))

        @stack.define
        def bill(data, ctx):
            def call():
                fn(ctx.sdk.stripe("payments"))

            ctx.job.each("orders", {}, lambda _: ctx.sdk.with_idempotency(key, call) if key else call())

    return billing


def test_an_invoice_made_and_paid_keeps_its_two_keys_through_a_crash(stack, billing):
    billing(lambda client: client.v1.invoices.create({"customer": "cus_1"}).pay())
    stack.faults.kill_after(where=lambda call: call.operation.endswith("/pay"))
    assert stack.run_to_end("bill").status == "completed"
    made, paid, paid_again = (call.key for call in stack.stripe.calls if call.method == "POST")
    assert made != paid == paid_again
    assert len(stack.stripe.objects("invoices")) == len(stack.stripe.payments) == 1


def test_two_like_payments_of_one_row_are_both_made_and_two_days_later_the_log_answers_for_them(stack, billing):
    seen, die = [], die_once(stack)
    billing(lambda client: (seen.extend([pay(client), pay(client)]), die()))
    stack.fire("bill")
    stack.advance(timedelta(hours=48))
    stack.settle()
    assert stack.run("bill").status == "completed"
    assert len(stack.stripe.calls) == 2
    assert [intent.id for intent in seen] == [payment.id for payment in stack.stripe.payments] * 2
    assert [bool(intent.client_secret) for intent in seen] == [True, True, False, False]
    assert "_secret_" not in repr(stack.log())


def test_each_row_step_position_and_run_pays_for_itself(stack):
    stack.fill("orders", fill.orders(2))

    @stack.define
    def bill(data, ctx):
        pay(ctx.sdk.stripe("payments"))
        if ctx.job.position is None:
            return ctx.job.next(1)
        for name in ("deposit", "balance"):
            ctx.job.each("orders", {}, lambda _: pay(ctx.sdk.stripe("payments")), name=name, page_size=1)
        return None

    assert [stack.run_to_end("bill").status for _ in range(2)] == ["completed"] * 2
    assert len(set(keys(stack))) == len(stack.stripe.payments) == 2 * (2 + 4)


def test_the_jobs_own_retry_after_a_time_out_reuses_the_key(stack, billing):
    def retrying(client):
        try:
            pay(client)
        except stripe.APIConnectionError:
            pay(client)

    billing(retrying)
    stack.faults.lose_answer(service="stripe", times=3)
    assert stack.run_to_end("bill").status == "completed"
    assert (len(keys(stack)), len(set(keys(stack))), len(stack.stripe.payments)) == (4, 1, 1)


@pytest.mark.parametrize(
    "otherwise",
    [
        lambda client: pay(client, "pm_card_mastercard"),
        lambda client: client.v1.charges.create({"amount": 500, "currency": "usd"}),
    ],
    ids=["another card", "another call"],
)
def test_a_row_cannot_pay_another_way_while_its_first_way_is_in_doubt(stack, billing, otherwise):
    def falling_back(client):
        try:
            pay(client)
        except stripe.StripeError:
            otherwise(client)

    billing(falling_back)
    stack.faults.lose_answer(service="stripe", times=3)
    assert codes(stack.run_to_end("bill")) in (["STRIPE_IN_DOUBT"], ["STRIPE_MISMATCH"])
    assert len(stack.stripe.payments) == 1


@pytest.mark.parametrize("status", [400, 401, 404, 429])
def test_a_refusal_does_not_prove_that_an_earlier_unanswered_call_failed(stack, billing, status):
    billing(pay, key="order-1")
    stack.faults.lose_answer(service="stripe")
    stack.faults.refuse("refused", status, nth=2, service="stripe", times=None)
    stack.fire("bill")
    stack.faults.clear()
    stack.advance(timedelta(hours=48))
    stack.settle()
    assert codes(stack.run_to_end("bill")) == ["STRIPE_IN_DOUBT"]
    assert len(stack.stripe.payments) == 1


def test_a_refusal_that_stripe_replays_settles_the_unanswered_call(stack, billing):
    invoice = stack.stripe.add("invoices", status="paid")
    billing(lambda client: client.v1.invoices.pay(invoice.id))
    stack.faults.lose_answer(service="stripe")
    assert codes(stack.run_to_end("bill")) == ["invoice_unexpected_state"]


def test_a_key_of_the_jobs_own_holds_across_runs_for_24_hours_and_no_longer(stack, billing):
    billing(lambda client: pay(client, idempotency_key="order-1"))
    for hours, payments in ((0, 1), (23, 1), (2, 2)):
        stack.advance(timedelta(hours=hours))
        run = stack.run_to_end("bill")
        assert (run.status, run.warnings, len(stack.stripe.payments)) == ("completed", [], payments)
    assert keys(stack)[0].startswith("eachturn-")


@pytest.mark.parametrize("status", [409, 429, 502])
def test_a_passing_refusal_is_waited_out_under_the_same_key(stack, billing, status):
    billing(pay)
    stack.faults.refuse("busy", status, service="stripe", times=2)
    assert stack.fire("bill").status == "completed"
    assert len(set(keys(stack))) == len(stack.stripe.payments) == 1


@pytest.mark.parametrize(
    ("status", "becomes", "attempt", "code"),
    [
        (401, "retrying", 1, "STRIPE_BAD_KEY"),
        (403, "retrying", 1, "STRIPE_BAD_KEY"),
        (None, "retrying", 1, "STRIPE_UNREACHABLE"),
        (409, "held", 0, "STRIPE_BUSY"),
        (429, "held", 0, "STRIPE_BUSY"),
    ],
)
@pytest.mark.parametrize("call", [pay, lambda client: client.v1.customers.list()], ids=["write", "read"])
def test_trouble_that_is_not_the_rows_burns_no_row_even_if_swallowed(
    stack, billing, call, status, becomes, attempt, code
):
    def swallowing(client):
        with suppress(BaseException):
            call(client)

    billing(swallowing)
    if status:
        stack.faults.refuse("refused", status, service="stripe", times=None)
    else:
        stack.faults.fail_to_connect(service="stripe", times=None)
    run = stack.fire("bill")
    assert (run.status, run.attempt, run.error.code, run.done, run.failed) == (becomes, attempt, code, 0, 0)
    stack.faults.clear()
    stack.advance(60 if status == 409 else timedelta(hours=30))
    stack.settle()
    assert (stack.run("bill").status, len(stack.stripe.calls)) == ("completed", 1)


def test_a_500_leaves_its_row_in_doubt_and_is_never_asked_again(stack, billing):
    billing(pay, key="order-1")
    stack.stripe.force(500)
    for _ in range(2):
        assert codes(stack.run_to_end("bill")) == ["STRIPE_IN_DOUBT"]
        stack.advance(timedelta(hours=48))
    assert len(stack.stripe.calls) == 1


def test_an_outage_fails_the_turn_at_the_third_unanswered_row(stack):
    stack.fill("orders", fill.orders(5))
    stack.faults.refuse("bad_gateway", 502, service="stripe", times=None)
    run = stack.fire("bill_orders")
    assert (run.status, run.error.code, codes(run)) == ("retrying", "CALLS_UNANSWERED", ["STRIPE_IN_DOUBT"] * 2)
    stack.faults.clear()
    stack.settle()
    assert stack.run_to_end("bill_orders").status == "completed"
    assert len(stack.stripe.payments) == len(stack.rows("charges")) == 5


@pytest.mark.parametrize(
    ("fault", "code"),
    [({"amount_cents": -1}, "parameter_invalid_integer"), ({"payment_method": DECLINED}, "card_declined")],
)
def test_a_refused_order_fails_alone_with_stripes_code_and_is_billed_once_mended(stack, fault, code):
    first, second = fill.orders(2)
    stack.fill("orders", [first | fault, second])
    run = stack.run_to_end("bill_orders")
    assert (run.done, [(failure.uid, failure.code) for failure in run.failures]) == (1, [(first["uid"], code)])
    stack.fill("orders", [first])
    assert stack.run_to_end("bill_orders").status == "completed"
    assert keys(stack)[0] != keys(stack)[2]
    assert len(stack.stripe.payments) == len(stack.rows("charges")) == 2


def test_a_decline_is_replayed_within_its_run_and_asked_again_by_the_next(stack, billing):
    die = die_once(stack)

    def declined(client):
        try:
            pay(client, DECLINED)
        finally:
            die()

    billing(declined, key="order-1")
    for asked in (1, 2):
        assert codes(stack.run_to_end("bill")) == ["card_declined"]
        assert len(keys(stack)) == len(set(keys(stack))) == asked
    assert "_secret_" not in repr(stack.log())


@pytest.mark.parametrize("first", [{"card": DECLINED}, {"amount": -1}], ids=["declined", "invalid"])
@pytest.mark.parametrize("mended", [False, True])
def test_a_refusal_is_never_asked_again_once_its_row_went_on_to_another_write(stack, billing, first, mended):
    first = dict(first)

    def two_cards(client):
        try:
            pay(client, **first)
        except stripe.StripeError:
            pay(client, "pm_card_mastercard")
        raise LookupError("The block fails after paying.")

    billing(two_cards, key="order-1")
    stack.run_to_end("bill")
    if mended:
        first.clear()
    stack.advance(timedelta(hours=48))
    assert codes(stack.run_to_end("bill")) == ["STRIPE_MISMATCH" if mended else "LookupError"]
    assert (len(stack.stripe.calls), len(stack.stripe.payments)) == (2, 1)


def test_a_second_card_is_not_tried_when_another_run_has_just_got_the_first_to_pay(stack, billing):
    cards = iter([DECLINED])

    def two_cards(client):
        try:
            pay(client, next(cards, "pm_card_visa"))
        except stripe.CardError:
            pay(client, "pm_card_mastercard")

    billing(two_cards, key="order-1")
    race = stack.faults.run_before(
        lambda: stack.fire("rival", handler="bill"),
        where=lambda call: "mark#" in str(call.params) and bool(stack.stripe.calls),
    )
    assert stack.run_to_end("bill").status == "completed"
    assert race.hits
    assert [payment.payment_method for payment in stack.stripe.payments] == ["pm_card_visa"]


def test_other_parameters_fail_the_row_and_block_its_remaining_writes_even_if_swallowed(stack, billing):
    amounts, die = iter([500, 600]), die_once(stack)

    def drifting(client):
        with suppress(EachturnError):
            pay(client, amount=next(amounts))
        die()
        with suppress(EachturnError):
            client.v1.charges.create({"amount": 600, "currency": "usd"})

    billing(drifting)
    assert codes(stack.run_to_end("bill")) == ["STRIPE_MISMATCH"]
    assert len(stack.stripe.calls) == 1


def test_the_order_of_parameters_is_no_difference(stack, billing):
    orders, die = iter([1, -1]), die_once(stack)
    params = [("amount", 500), ("currency", "usd")]
    billing(lambda client: (client.v1.charges.create(dict(params[:: next(orders)])), die()))
    assert stack.run_to_end("bill").status == "completed"
    assert len(stack.stripe.calls) == 1


def test_nothing_goes_to_stripe_while_the_log_cannot_be_written(stack, billing):
    billing(pay)
    stack.faults.refuse("AccessDeniedException", table="LogTable", where=lambda call: call.uid, times=None)
    run = stack.fire("bill")
    assert (run.error.code, run.failed, stack.stripe.calls) == ("LOG_UNAVAILABLE", 0, [])


def test_a_loop_that_cancels_the_subscriptions_it_lists_cancels_them_all(stack):
    for _ in range(5):
        stack.stripe.add("subscriptions")

    @stack.define
    def cancel_all(data, ctx):
        subscriptions = ctx.sdk.stripe("payments").v1.subscriptions

        def source(cursor):
            # Stripe refuses a cursor that has left the list, so the list must include the cancelled.
            listed = subscriptions.list({"status": "all", "limit": 2, "starting_after": cursor})
            return ((each, each.id) for each in listed.auto_paging_iter())

        ctx.job.each_in(source, lambda each: subscriptions.cancel(each.id), page_size=2)

    assert stack.run_to_end("cancel_all").done == 5
    assert [each.status for each in stack.stripe.objects("subscriptions")] == ["canceled"] * 5


def test_the_keys_of_stripe_writes_never_change():
    turn, step = (
        SimpleNamespace(info=SimpleNamespace(origin="origin", nexts=2)),
        SimpleNamespace(name="orders.bill", nexts=1),
    )
    places = [(None, None), (None, step), (SimpleNamespace(key="bill:7", mark=SimpleNamespace(generation=0)), step)]
    scopes = [
        SimpleNamespace(turn=turn, block=block, step=step, aside="", key=json.dumps("7")) for block, step in places
    ]
    assert [idempotency_key(stripe_key(scope, "POST /v1/charges", 3), 1) for scope in scopes] == [
        "eachturn-df633afe54929376a868a8e786a6aaeaf9101b8f5ea56cc1f79b9340c8727d78-1",
        "eachturn-d4b44a3571274298f3db68e73cf8b7e2202db17bdbe9de6597bf199f36d1b208-1",
        "eachturn-aaecb6c36a70633bd7f514527c539d4228b2efb6432f020dfb33c394c5653bd5-1",
    ]


def test_the_key_and_fingerprint_of_a_sample_order_never_change(stack):
    stack.fill("orders", fill.orders(1))
    stack.fire("bill_orders")
    (entry,) = [entry for entry in stack.log() if entry.get("kind") == "stripe"]
    assert keys(stack) == ["eachturn-c5e3e81e42e99cbfec6cf576400aa6d2d1d5357b0cf53e3af8cd55180fdc7cc1-0"]
    assert entry.params == "e93b9eba4b0b127ff3a67d7b68813317caece63ccf7c37b8fd3e81344f508caa"
