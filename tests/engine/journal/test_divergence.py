"""Which acts are the same act, and what becomes of a row that takes another way when it runs again."""

from contextlib import suppress

import pytest

from eachturn import Attachment, FailTurn
from invoicing import fill

from .shop import (
    ONE,
    amounts,
    codes,
    define,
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


@pytest.mark.parametrize(("changed", "emails"), [("same", 2), ("new", 3)])
def test_an_email_whose_subject_a_clock_has_changed_waits_for_the_operators_word(stack, changed, emails):
    define(stack, lambda order, ctx: mail(ctx, order, f"Statement at {stack.now:%H:%M}"), orders=2)
    stack.crash(after_emails=1)
    assert (codes(night(stack)), len(stack.emails)) == (["ROW_DIVERGED"], 2)
    assert (retry(stack, changed=changed).status, len(stack.emails)) == ("completed", emails)


OTHER_WAYS = {
    "another recipient": lambda order, ctx: mail(ctx, {"email": "other@example.com"}),
    "another kind of act": lambda order, ctx: pay(ctx, order),
    "no act": lambda order, ctx: None,
}


@pytest.mark.parametrize(("loop", "way"), [*(("each", way) for way in OTHER_WAYS), ("iterable", "another recipient")])
def test_a_row_that_takes_another_way_fails_and_makes_nothing_more(stack, loop, way):
    def row(order, ctx):
        if not ctx.job.attempt:
            mail(ctx, order)
            stack.kill()
        with suppress(Exception):
            OTHER_WAYS[way](order, ctx)
        if way != "no act":
            with suppress(Exception):
                mail(ctx, order)
                mark(ctx, order)

    define(stack, row, loop)
    run = night(stack)
    assert (codes(run), len(stack.emails), paid(stack), stored(stack).status) == (["ROW_DIVERGED"], 1, [], "unbilled")


def test_a_write_to_another_row_is_divergence(stack):
    def row(order, ctx):
        ctx.sdk.update("vendors", f"vendor-{ctx.job.attempt}", {"org_uid": "org-1"}, upsert=True)
        die()

    die = once(stack.kill)
    define(stack, row)
    assert (codes(night(stack)), len(stack.rows("vendors"))) == (["ROW_DIVERGED"], 1)


@pytest.mark.parametrize("answered", [True, False])
def test_a_payment_with_other_parameters_is_a_mismatch(stack, answered):
    die = once(stack.kill)

    def row(order, ctx):
        with suppress(Exception):
            pay(ctx, order, 500 + ctx.job.attempt)
        if answered:
            die()
        mark(ctx, order)

    define(stack, row)
    if not answered:
        stack.faults.kill_after(service="stripe")
    assert (codes(night(stack)), amounts(stack), stored(stack).status) == (["STRIPE_MISMATCH"], [500], "unbilled")


@pytest.mark.parametrize("stop", ["kill", "failure"])
def test_two_sends_are_two_emails_unless_they_are_equal_in_every_part(stack, stop):
    break_off = once(stack.kill if stop == "kill" else ValueError("Not yet."))

    def row(order, ctx):
        for number in ("1", "2", "1", "3"):
            if number == "3":
                break_off()
            mail(ctx, order, attachments=[Attachment("invoice.txt", number, "text/plain")])

    define(stack, row)
    if night(stack).failed:
        assert codes(retry(stack)) == []
    assert [email.attachments for email in stack.emails] == [
        [Attachment("invoice.txt", number.encode(), "text/plain")] for number in "123"
    ]


@pytest.mark.parametrize("effect", [mail, pay])
def test_each_position_has_its_own_effects_and_a_repeat_is_warned_of(stack, effect):
    @stack.define
    def bill(data, ctx):
        effect(ctx, fill.orders(1)[0] | {"email": "ana@example.com"})
        return None if ctx.job.position else ctx.job.next(1)

    (warning,) = night(stack).warnings
    assert ("after ctx.job.next" in warning, len(stack.emails) + len(paid(stack))) == (True, 2)


def test_another_email_at_each_position_is_not_warned_of(stack):
    @stack.define
    def bill(data, ctx):
        mail(ctx, {"email": "ana@example.com"}, f"Lesson {ctx.job.position or 0}")
        return None if ctx.job.position else ctx.job.next(1)

    assert (night(stack).warnings, subjects(stack)) == ([], ["Lesson 0", "Lesson 1"])


def test_a_finished_step_that_a_deploy_renames_and_filters_anew_pays_nobody_again(stack):
    stack.fill("orders", fill.orders(1))

    @stack.define(name="bill")
    def before(data, ctx):
        ctx.job.each("orders", {"status": "unbilled"}, lambda order: pay(ctx, order))
        raise FailTurn("The summary is broken.")

    assert night(stack).status == "stopped"

    @stack.define(name="bill")
    def after(data, ctx):
        def take_payment(order):
            pay(ctx, order)

        ctx.job.each("orders", {"status": "unbilled", "currency": "usd"}, take_payment)

    stack.resume("bill")
    assert (finish(stack).error.code, paid(stack)) == ("JOB_STEP_CHANGED", [ONE])
