"""What keeps a later run from paying again: the job's own idempotency_key, and the record of an unfinished row."""

import threading
import time
import uuid

import pytest

from eachturn.enumerators import sequence
from invoicing import fill

from .shop import (
    DAY,
    DECLINED,
    FOUR,
    HOUR,
    ONE,
    TWO,
    charge,
    codes,
    define,
    edit,
    finish,
    mark,
    night,
    once,
    paid,
    pay,
    retry,
)


def test_the_jobs_own_key_counts_across_runs_for_24_hours_and_no_longer(stack):
    ids = []
    define(stack, lambda order, ctx: ids.append(pay(ctx, order, idempotency_key="rent").id))
    for wait in (0, 23 * HOUR, 2 * HOUR, HOUR):
        stack.advance(wait)
        assert night(stack).status == "completed"
    first, second = (payment.id for payment in stack.stripe.payments)
    assert ids == [first, first, second, second]


def test_the_jobs_own_key_counts_across_rows(stack):
    define(stack, lambda order, ctx: pay(ctx, order | {"uid": ONE}, idempotency_key="one-basket"), "threads", orders=3)
    assert (codes(night(stack)), paid(stack)) == ([], [ONE])
    assert (stack.status("bill").unfinished_payments, stack.notices) == ([], [])


def test_the_jobs_own_key_with_other_parameters_is_a_mismatch(stack):
    define(stack, lambda order, ctx: pay(ctx, order, idempotency_key="one-basket"), orders=2)
    assert (codes(night(stack)), paid(stack)) == (["STRIPE_MISMATCH"], [ONE])


def test_the_next_run_does_not_pay_again_under_a_key_whose_call_is_in_doubt(stack):
    define(stack, lambda order, ctx: pay(ctx, order, idempotency_key="rent"))
    stack.faults.lose_answer(service="stripe", times=3)
    assert codes(night(stack)) == ["STRIPE_IN_DOUBT"]
    stack.advance(HOUR)
    night(stack)
    assert paid(stack) == [ONE]


def test_a_key_in_doubt_outlasts_24_hours_for_another_row_too(stack):
    def row(order, ctx):
        pay(ctx, order | {"uid": ONE}, idempotency_key="rent")

    define(stack, row, orders=2, limit=1)
    stack.faults.lose_answer(service="stripe", times=3)
    night(stack)
    edit(stack, status="void")
    stack.advance(3 * DAY)
    assert (codes(night(stack)), paid(stack)) == (["STRIPE_IN_DOUBT"], [ONE])


def test_a_random_key_leaves_a_killed_row_as_safe_as_no_key(stack):
    define(stack, lambda order, ctx: pay(ctx, order, idempotency_key=uuid.uuid4().hex))
    stack.faults.kill_after(service="stripe")
    assert (night(stack).done, paid(stack)) == (1, [ONE])


@pytest.mark.parametrize("loop", ["each_in", "lanes"])
def test_a_row_that_paid_and_failed_is_not_charged_the_next_night(stack, loop):
    def row(order, ctx):
        pay(ctx, order, 500 + stack.now.day, idempotency_key=str(stack.now))
        raise ValueError("No address for the receipt.")

    define(stack, row, loop)
    first = night(stack)
    stack.advance(DAY)
    assert (codes(night(stack)), paid(stack)) == (["ROW_UNFINISHED"], [ONE])
    assert [(one.run, one.request) for one in stack.status("bill").unfinished_payments] == [
        (first.run, "POST /v1/payment_intents")
    ]


@pytest.mark.parametrize(("key", "failed", "payments"), [("uid", 1, [ONE, TWO]), (None, 2, [ONE])])
def test_an_unfinished_item_is_guarded_by_its_key_or_else_with_its_whole_step(stack, key, failed, payments):
    orders, fail = fill.orders(1), once(ValueError("Not yet."))

    @stack.define
    def bill(data, ctx):
        ctx.job.each_in(
            lambda cursor: sequence(orders, key=key and (lambda order: order[key]), cursor=cursor),
            lambda order: [pay(ctx, order), fail()],
        )

    night(stack)
    orders[:] = [order | {"note": "Changed."} for order in reversed(fill.orders(2))]
    assert (codes(night(stack)), paid(stack)) == (["ROW_UNFINISHED"] * failed, payments)


def test_an_item_that_paid_and_stopped_its_run_is_not_charged_the_next_night(stack):
    define(stack, charge, "iterable", orders=2)
    edit(stack, email="ana at example.com")
    assert night(stack).status == "stopped"
    stack.advance(DAY)
    assert (codes(night(stack)), paid(stack)) == (["ROW_UNFINISHED"], [ONE, TWO])


def test_a_row_that_was_killed_in_its_payment_and_cancelled_is_not_charged_the_next_night(stack):
    define(stack, charge)
    stack.faults.kill_after(service="stripe")
    stack.fire("bill")
    stack.cancel("bill")
    finish(stack)
    stack.advance(DAY)
    assert (codes(night(stack)), paid(stack), stack.emails) == (["ROW_UNFINISHED"], [ONE], [])


def test_rows_cut_off_by_max_failures_are_not_charged_the_next_night(stack):
    charged = threading.Semaphore(0)
    first_night = [True]

    def row(order, ctx):
        for _ in range(3 * (first_night[0] and order["uid"] == FOUR)):
            charged.acquire(timeout=10)
        pay(ctx, order)
        charged.release()
        time.sleep(0.5 * first_night[0])
        mark(ctx, order)

    define(stack, row, "threads", orders=4, max_failures=0)
    edit(stack, FOUR, payment_method=DECLINED)
    assert night(stack).status == "stopped"
    first_night[0] = False
    stack.advance(DAY)
    night(stack)
    assert paid(stack) == [ONE, TWO, "order-000003"]


def test_once_the_first_run_has_finished_its_row_a_later_run_may_pay_again(stack):
    fail = once(ValueError("Not yet."))
    define(stack, lambda order, ctx: [pay(ctx, order), fail()])
    first = night(stack)
    assert codes(night(stack)) == ["ROW_UNFINISHED"]
    assert (retry(stack, run=first.run, force=True).done, paid(stack)) == (1, [ONE])
    assert (night(stack).done, paid(stack)) == (1, [ONE, ONE])


def test_a_declined_row_is_not_unfinished(stack):
    define(stack, charge)
    edit(stack, payment_method=DECLINED)
    night(stack)
    edit(stack, payment_method="pm_card_visa")
    assert stack.status("bill").unfinished_payments == []
    assert [notice.subject.partition("] ")[2] for notice in stack.notices] == ["bill all failed"]
    assert (night(stack).done, paid(stack)) == (1, [ONE])


def test_with_idempotency_says_whether_a_later_runs_payment_is_the_unfinished_one(stack):
    month, failing = ["January"], [True]

    def row(order, ctx):
        def block():
            pay(ctx, order)
            assert not failing

        ctx.sdk.with_idempotency(month[0], block)

    define(stack, row)
    night(stack)
    failing.clear()
    month[0] = "February"
    assert (night(stack).done, len(paid(stack)), stack.status("bill").unfinished_payments) == (1, 2, [])
    month[0] = "January"
    assert (night(stack).done, len(paid(stack)), stack.status("bill").unfinished_payments) == (1, 2, [])


def test_a_decline_in_one_block_is_asked_again_whatever_the_next_block_did(stack):
    cards = {"INV-1": DECLINED, "INV-2": "pm_card_visa"}

    def row(order, ctx):
        for number, card in cards.items():
            invoice = {"uid": number, "payment_method": card}
            try:
                ctx.sdk.with_idempotency(number, lambda invoice=invoice: pay(ctx, invoice).id)
            except Exception:
                ctx.job.count("declined")

    define(stack, row)
    assert night(stack).counts == {"declined": 1}
    cards["INV-1"] = "pm_card_visa"
    assert (night(stack).counts, paid(stack)) == ({}, ["INV-1", "INV-2"])
