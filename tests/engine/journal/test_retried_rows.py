"""A retry reads its row afresh, and knows the row's earlier acts by their identity."""

import pytest

from eachturn import Add
from eachturn.enumerators import sequence
from invoicing import fill

from .shop import (
    DECLINED,
    ONE,
    TWO,
    amounts,
    codes,
    define,
    edit,
    mail,
    mark,
    night,
    once,
    paid,
    pay,
    retry,
    stored,
    subjects,
)


@pytest.mark.parametrize("loop", ["each_in", "list", "threads", "lanes"])
def test_a_retry_repeats_no_email_payment_add_create_or_transaction(stack, loop):
    fail = once(ValueError("Not yet."))

    def row(order, ctx):
        mark(ctx, order, visits=Add(1))
        mail(ctx, order, "Again" if order.get("visits") else "First")
        pay(ctx, order)
        ctx.sdk.create("charges", {"org_uid": "org-1", "at": ctx.sdk.now().isoformat()})
        ctx.sdk.with_transaction(lambda: [ctx.sdk.create("vendors", {"org_uid": "org-1", "n": n}) for n in (1, 2)])
        fail()
        mail(ctx, order, "Last")

    define(stack, row, loop)
    assert (night(stack).failed, retry(stack).done) == (1, 1)
    assert (subjects(stack), paid(stack), stored(stack).visits) == (["First", "Last"], [ONE], 1)
    assert (len(stack.rows("charges")), len(stack.rows("vendors"))) == (1, 2)


def test_a_retry_that_fails_sooner_forgets_nothing(stack):
    fails_at = ["end"]

    def row(order, ctx):
        assert fails_at != ["start"]
        mark(ctx, order, visits=Add(1))
        assert fails_at != ["end"]

    define(stack, row)
    night(stack)
    fails_at[0] = "start"
    assert retry(stack).failed == 1
    fails_at.clear()
    assert (retry(stack).done, stored(stack).visits) == (1, 1)


def test_a_retry_that_is_killed_repeats_nothing_of_its_own_or_of_its_run(stack):
    fail, die = once(ValueError("Not yet.")), once(stack.kill)

    def row(order, ctx):
        mark(ctx, order, visits=Add(1))
        fail()
        mark(ctx, order, visits=Add(10))
        die()
        mail(ctx, order)

    define(stack, row)
    night(stack)
    assert (retry(stack).done, stored(stack).visits, len(stack.emails)) == (1, 11, 1)


def test_a_row_that_left_the_filter_before_its_card_was_declined_is_charged_once_it_is_mended(stack):
    def row(order, ctx):
        mark(ctx, order, "billing")
        pay(ctx, order)

    define(stack, row)
    edit(stack, payment_method=DECLINED)
    assert night(stack).failed == 1
    edit(stack, payment_method="pm_card_visa")
    assert (retry(stack).done, paid(stack)) == (1, [ONE])


def test_a_retry_finds_an_item_by_its_key_when_the_list_has_shifted(stack):
    names, fail = ["ana", "bo"], once(ValueError("Not yet."))

    @stack.define
    def bill(data, ctx):
        def greet(name):
            mail(ctx, {"email": f"{name}@example.com"}, f"Hello, {name}")
            fail()
            mail(ctx, {"email": f"{name}@example.com"}, f"Goodbye, {name}")

        ctx.job.each_in(lambda cursor: sequence(names, cursor=cursor), greet, key=str)

    night(stack)
    names.insert(0, "al")
    retry(stack)
    assert subjects(stack) == ["Hello, ana", "Hello, bo", "Goodbye, bo", "Goodbye, ana"]


def test_a_retry_does_not_take_another_item_at_the_same_place_for_the_failed_one(stack):
    orders, fail = fill.orders(2), once(ValueError("Not yet."))

    @stack.define
    def bill(data, ctx):
        def one(order):
            fail()
            pay(ctx, order)

        ctx.job.each_in(lambda cursor: sequence(orders, cursor=cursor), one)

    night(stack)
    orders.reverse()
    again = retry(stack)
    assert (paid(stack), again.done, any("key=" in warning for warning in again.warnings)) == ([TWO], 0, True)


def test_an_item_that_is_mended_in_its_place_stays_failed_until_it_is_said_to_be_the_same(stack):
    orders = [fill.orders(1)[0] | {"payment_method": DECLINED}]

    @stack.define
    def bill(data, ctx):
        ctx.job.each_in(lambda cursor: sequence(orders, cursor=cursor), lambda order: pay(ctx, order))

    night(stack)
    orders[0]["payment_method"] = "pm_card_visa"
    assert (retry(stack).failed, paid(stack)) == (1, [])
    assert (retry(stack, changed="same").done, paid(stack)) == (1, [ONE])


def define_payments(stack, cents):
    fail = once(ValueError("Not yet."))

    def row(order, ctx):
        for amount in cents:
            pay(ctx, order, amount)
        fail()

    define(stack, row)


def test_a_retry_finds_earlier_payments_in_any_order_and_then_makes_new_ones(stack):
    define_payments(stack, cents := [100, 200])
    night(stack)
    cents[:] = [200, 100, 300]
    assert (codes(retry(stack)), amounts(stack)) == ([], [100, 200, 300])


@pytest.mark.parametrize("then", [[150], [200, 300]])
def test_a_retry_makes_no_new_payment_before_it_has_come_to_all_the_earlier_ones(stack, then):
    define_payments(stack, cents := [100, 200])
    night(stack)
    cents[:] = then
    (failure,) = retry(stack).failures
    assert (failure.code, '"changed": "same"' in failure.message) == ("STRIPE_MISMATCH", True)
    assert amounts(stack) == [100, 200]


def test_a_retry_does_not_pay_another_way_than_the_run_did(stack):
    fail = once(ValueError("Not yet."))

    def row(order, ctx):
        if order.get("by_invoice"):
            ctx.sdk.stripe("payments").v1.invoices.create({"customer": order["stripe_customer"]})
        else:
            pay(ctx, order)
        fail()

    define(stack, row)
    night(stack)
    edit(stack, by_invoice=True)
    assert (codes(retry(stack)), stack.stripe.objects("invoices")) == (["STRIPE_MISMATCH"], [])


def test_a_row_fails_and_asks_if_an_email_may_or_may_not_be_the_earlier_one(stack):
    fail = once(ValueError("Not yet."))

    def row(order, ctx):
        mail(ctx, order, f"You owe {order['amount_cents']}")
        fail()

    define(stack, row)
    night(stack)
    edit(stack, amount_cents=1)
    (failure,) = retry(stack).failures
    assert (failure.code, '"changed": "same"' in failure.message, len(stack.emails)) == ("ROW_DIVERGED", True, 1)


@pytest.mark.parametrize("answered", [True, False])
def test_a_payment_that_a_deploy_wraps_in_with_idempotency_is_the_same_payment(stack, answered):
    def bare(order, ctx):
        pay(ctx, order)
        raise ValueError("Not yet.")

    define(stack, bare)
    if not answered:
        stack.faults.lose_answer(service="stripe", times=3)
    night(stack)
    define(stack, lambda order, ctx: ctx.sdk.with_idempotency(order["uid"], lambda: pay(ctx, order).id), orders=0)
    assert (retry(stack).done, paid(stack), stack.status("bill").unfinished_payments) == (1, [ONE], [])


def test_a_retry_says_why_it_passed_rows_over(stack):
    define(stack, lambda order, ctx: order["plan"], orders=3)
    night(stack)
    edit(stack, ONE, status="void")
    edit(stack, "order-000003", plan="Team")
    stack.client("dynamodb").delete_item(TableName=stack.table_name("orders"), Key={"uid": {"S": TWO}})
    retry(stack)
    status = stack.status("bill")
    assert status.passed_over == status.firing.passed_over == {"deleted": 1, "no_longer_matches": 1}
    assert (status.firing.done, status.firing.failed, "2 passed over" in status.firing.summary) == (1, 0, True)
