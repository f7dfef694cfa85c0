"""What a row may do while something is in doubt, and how the owner comes to hear of it."""

from contextlib import suppress
from datetime import timedelta

import pytest
import stripe

from eachturn import EmailInDoubt, Hold

from .shop import (
    DAY,
    HOUR,
    ONE,
    THREE,
    TWO,
    charge,
    codes,
    define,
    edit,
    finish,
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

FALLBACKS = {
    "email": mail,
    "write": mark,
    "other payment": lambda ctx, order: pay(ctx, order | {"payment_method": "pm_card_mastercard"}),
}


@pytest.mark.parametrize(("fallback", "repeatable"), [*((name, False) for name in FALLBACKS), ("write", True)])
def test_a_row_whose_payment_is_in_doubt_makes_no_other_act(stack, fallback, repeatable):
    def row(order, ctx):
        try:
            pay(ctx, order)
        except Exception:
            with suppress(Exception):
                FALLBACKS[fallback](ctx, order)

    define(stack, row, repeatable=repeatable)
    stack.faults.lose_answer(service="stripe", times=3)
    assert night(stack).failed == 1
    assert (paid(stack), stack.emails, stored(stack).status) == ([ONE], [], "unbilled")
    assert (retry(stack).done, paid(stack)) == (1, [ONE])


def test_a_row_may_ask_again_for_its_payment_in_doubt_and_go_on(stack):
    def row(order, ctx):
        try:
            pay(ctx, order)
        except stripe.StripeError:
            pay(ctx, order)
        mark(ctx, order)

    define(stack, row)
    stack.faults.lose_answer(service="stripe", times=3)
    assert (night(stack).done, paid(stack), stored(stack).status, stack.notices) == (1, [ONE], "billed", [])


@pytest.mark.parametrize("effect", ["payment", "email"])
def test_with_idempotency_does_not_commit_over_a_swallowed_doubt(stack, effect):
    def row(order, ctx):
        def block():
            try:
                (pay if effect == "payment" else mail)(ctx, order)
            except (stripe.StripeError, EmailInDoubt):
                mark(ctx, order, problem="It failed.")
            else:
                mark(ctx, order)

        ctx.sdk.with_idempotency(order["uid"], block)

    define(stack, row)
    if effect == "payment":
        stack.faults.lose_answer(service="stripe", times=3)
    else:
        stack.faults.lose_answer(operation="SendEmail")
    assert (night(stack).failed, stored(stack).status) == (1, "unbilled")
    if effect == "email":
        stack.deliver_ses_event(stack.emails[0])
    assert (retry(stack).done, stored(stack).status, stored(stack).get("problem")) == (1, "billed", None)
    assert len(paid(stack)) + len(stack.emails) == 1


def test_an_iterable_job_that_catches_a_stripe_500_goes_on_to_its_other_items(stack):
    def row(order, ctx):
        with suppress(Exception):
            ctx.sdk.with_idempotency(order["uid"], lambda: charge(order, ctx))

    define(stack, row, "iterable", orders=3)
    stack.stripe.force(500)
    assert (codes(night(stack)), paid(stack)) == (["STRIPE_IN_DOUBT"], [TWO, THREE])


@pytest.mark.parametrize("stop", ["kill", "failure"])
def test_what_a_block_counted_is_kept_for_its_own_run_and_no_other(stack, stop):
    break_off = once(stack.kill if stop == "kill" else ValueError("Not yet."))

    def row(order, ctx):
        ctx.sdk.with_idempotency(order["uid"], lambda: ctx.job.count("cents", int(pay(ctx, order).amount)))
        break_off()

    define(stack, row)
    if night(stack).failed:
        retry(stack)
    assert stack.status("bill").firing.counts == {"cents": 500}
    assert (night(stack).counts, paid(stack)) == ({}, [ONE])


@pytest.mark.parametrize("loop", ["iterable", "lanes", "outside"])
def test_the_owner_gets_one_notice_of_a_runs_doubts_whatever_notify_says(stack, loop):
    def row(order, ctx):
        with suppress(EmailInDoubt):
            mail(ctx, order)

    define(stack, row, loop, orders=2, policy={"notify": ()})
    stack.faults.lose_answer(operation="SendEmail", times=1 if loop == "outside" else 2)
    night(stack)
    stack.advance(DAY)
    stack.sweep()
    (notice,) = stack.notices
    assert all(address in notice.text for address in stack.recipients)


@pytest.mark.parametrize("notify", [(), ("partial",)])
def test_the_owner_gets_one_notice_of_an_unfinished_payment(stack, notify):
    define(stack, charge, policy={"notify": notify})
    edit(stack, email="ana at example.com")
    night(stack)
    (notice,) = stack.notices
    assert f"{ONE}: the row is unfinished after POST /v1/payment_intents" in notice.text


@pytest.mark.parametrize("loop", ["each", "lanes"])
def test_the_owner_hears_within_hours_though_the_run_goes_on_for_days(stack, loop):
    define(stack, charge, loop, orders=3, rate=0.001, after=lambda _, ctx: ctx.job.next(1, delay=2 * DAY))
    stack.faults.lose_answer(service="stripe", times=3)
    began = stack.now
    stack.fire("bill")
    for _ in range(6):
        while stack.take_turn():
            pass
        stack.advance(HOUR / 2)
        stack.sweep()
    (notice,) = stack.notices
    assert (stack.status("bill").status, "may or may not" in notice.text) == ("queued", True)
    assert notice.time - began < timedelta(hours=2)


def test_a_kill_that_leaves_nothing_open_tells_nobody(stack):
    define(stack, charge)
    stack.faults.kill_after(service="stripe")
    assert (night(stack).done, subjects(stack), stack.notices) == (1, ["Receipt"], [])


def test_a_doubt_stays_listed_in_later_runs_until_it_is_settled(stack):
    define(stack, lambda order, ctx: mail(ctx, order))
    stack.faults.lose_answer(operation="SendEmail")
    first = night(stack)
    stack.advance(30 * DAY)
    assert night(stack).status == "completed"
    assert [(one.run, one.row) for one in stack.status("bill").unsettled_in_other_runs] == [(first.run, ONE)]
    stack.settle_effect("bill", row=ONE, happened=True)
    assert (stack.status("bill").unsettled_in_other_runs, len(stack.notices)) == ([], 1)


@pytest.mark.parametrize("first", ["unfinished payment", "settled doubt"])
def test_a_doubt_that_comes_after_the_runs_notice_is_listed_in_later_runs_too(stack, first):
    hold = once(Hold(3 * HOUR))

    def row(order, ctx):
        if order["uid"] == TWO:
            hold()
        elif first == "unfinished payment":
            pay(ctx, order)
            raise ValueError("Not yet.")
        mail(ctx, order)

    define(stack, row, orders=2)
    stack.faults.lose_answer(operation="SendEmail", where=lambda call: call.uid, times=None)
    stack.fire("bill")
    stack.advance(2 * HOUR)
    stack.sweep()
    assert len(stack.notices) == 1
    if first == "settled doubt":
        stack.settle_effect("bill", row=ONE, happened=True)
    finish(stack)
    stack.faults.clear()
    night(stack)
    assert [one.row for one in stack.status("bill").unsettled_in_other_runs] == [TWO]
    assert [notice.subject.endswith("all failed") for notice in stack.notices] == [False, True]


@pytest.mark.parametrize(("loop", "action"), [("each", "pause"), ("lanes", "cancel")])
def test_the_owner_hears_of_a_row_that_is_left_in_hand_after_its_payment(stack, loop, action):
    def row(order, ctx):
        pay(ctx, order)
        raise Hold(600)

    define(stack, row, loop)
    stack.fire("bill")
    while stack.take_turn():
        pass
    getattr(stack, action)("bill")
    finish(stack)
    for _ in range(3):
        stack.advance(60)
        stack.sweep()
    assert ["unfinished" in notice.text for notice in stack.notices] == [True]
