"""After a break, a finished row does not run again, and one that had acted goes on as the same row."""

import itertools
from decimal import Decimal

import pytest
import stripe

from afresh import forget_runs
from eachturn import Add, ConditionFailed, Hold
from invoicing import fill

from .shop import (
    DECLINED,
    HOUR,
    LOOPS,
    ONE,
    THREE,
    TWO,
    amounts,
    charge,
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
    writes_journal,
)


@pytest.mark.parametrize("loop", [*LOOPS, "outside"])
def test_a_row_that_updates_first_and_is_killed_ends_as_an_unbroken_one(stack, loop):
    die = once(stack.kill)

    def dun(order, ctx):
        level = order.get("level", 0)
        mark(ctx, order, level=level + 1)
        pay(ctx, order, 500 + level)
        die()
        mail(ctx, order, "Final notice" if level else "Reminder")
        ctx.job.count("dunned")

    define(stack, dun, loop)
    run = night(stack)
    assert (amounts(stack), subjects(stack), stored(stack).level) == ([500], ["Reminder"], 1)
    assert (run.status, run.done, run.counts) == ("completed", int(loop != "outside"), {"dunned": 1})


@pytest.mark.parametrize("loop", ["list", "iterable"])
def test_rows_finished_before_a_kill_keep_their_counts_and_do_not_run_again(stack, loop):
    ran = []

    def remind(order, ctx):
        ran.append(order["uid"])
        mail(ctx, order)
        mark(ctx, order, "reminded" if order["uid"] == ONE else "unbilled")
        ctx.job.count("reminded")

    define(stack, remind, loop, orders=3)
    stack.crash(after_emails=3)
    run = night(stack)
    assert (ran, len(stack.emails)) == ([ONE, TWO, THREE, THREE], 3)
    assert (run.done, run.counts) == (3, {"reminded": 3})


def test_a_row_that_failed_before_a_kill_stays_failed_and_can_be_retried(stack):
    fail = once(ValueError("No such plan."))

    def bill(order, ctx):
        mark(ctx, order)
        fail()
        mail(ctx, order)

    define(stack, bill, orders=2)
    stack.crash(after_emails=1)
    run = night(stack)
    assert (run.done, [failure.uid for failure in run.failures]) == (1, [ONE])
    assert (retry(stack).done, len(stack.emails)) == (1, 2)


def test_a_write_is_not_made_unless_the_journal_has_been_stored(stack):
    define(stack, lambda order, ctx: mark(ctx, order))
    stack.faults.kill_before(where=writes_journal)
    stack.fire("bill")
    assert stored(stack).status == "unbilled"
    assert finish(stack).done == 1


def test_rows_that_never_act_add_no_calls_of_eachturns_own(stack):
    def own_calls(orders):
        define(stack, lambda order, ctx: [ctx.sdk.read("vendors", "x"), ctx.sdk.now()], orders=orders)
        stack.calls.clear()
        assert stack.fire("bill").done == orders
        assert not [call for call in stack.calls if "journal#" in str(call.params)]
        return [call.operation for call in stack.calls if call.table in ("LogTable", "RunsTable")]

    own_calls(1)
    assert own_calls(1) == own_calls(4)


@pytest.mark.parametrize("frozen_at", ["its first claim", "a later write"])
def test_a_frozen_turn_can_make_nothing_once_another_has_taken_over(stack, frozen_at):
    amount = [1]

    def bill(order, ctx):
        cents = amount[0]
        if frozen_at == "a later write":
            mail(ctx, order)
            # The email's outcome is stored meanwhile, so that the write which freezes does not hold it.
            stack.advance(1)
        else:
            mail(ctx, order, f"You owe {cents}")
        mark(ctx, order, cents=cents, visits=Add(1))

    def overtake():
        amount[0] = 2
        stack.settle()

    define(stack, bill)
    stack.faults.run_before(overtake, 1 + (frozen_at == "a later write"), where=writes_journal)
    stack.fire("bill")
    assert (len(stack.emails), stored(stack).cents, stored(stack).visits, finish(stack).done) == (1, 2, 1, 1)


def test_a_frozen_turns_failed_rows_do_not_replace_those_of_the_next(stack):
    bad, ran = [ONE], []

    def check(order, ctx):
        ran.append(order["uid"])
        if order["uid"] in bad:
            raise ValueError("Bad.")

    def overtake():
        bad[:] = [TWO]
        stack.settle()

    define(stack, check, orders=2)
    stack.faults.run_before(overtake, where=lambda call: "failed#" in str(call.params.get("TransactItems")))
    stack.fire("bill")
    ran.clear()
    retry(stack)
    assert ran == [TWO]


def test_a_replayed_row_gets_its_old_reads_and_then_reads_live(stack):
    die, seen = once(stack.kill), []
    (vendor,) = stack.fill("vendors", fill.vendors(1))
    customer = stack.stripe.add("customers", name="Old")

    def bill(order, ctx):
        def look():
            return (
                ctx.sdk.read("vendors", vendor.uid)["name"],
                len(list(ctx.sdk.read_list("vendors"))),
                ctx.sdk.stripe("payments").v1.customers.retrieve(customer.id).name,
            )

        before = look()
        mail(ctx, order)
        die()
        seen.extend([before, look()])

    define(stack, bill)
    stack.fire("bill")
    stack.fill("vendors", [one | {"name": "New"} for one in fill.vendors(2)])
    stack.stripe.objects("customers")[0]["name"] = "New"
    finish(stack)
    assert seen == [("Vendor 1", 1, "Old"), ("New", 2, "New")]


def test_a_replayed_row_gets_the_outcomes_that_it_got_before(stack):
    die, seen = once(stack.kill), []

    def bill(order, ctx):
        outcomes = []
        try:
            ctx.sdk.update("orders", order, {"vip": True}, where={"tier": "gold"})
        except ConditionFailed:
            outcomes.append("not gold")
        try:
            pay(ctx, order | {"payment_method": DECLINED})
        except stripe.CardError:
            outcomes.append("declined")
        seen.append([*outcomes, pay(ctx, order).id, mail(ctx, order)])
        die()

    define(stack, bill)
    stack.fire("bill")
    edit(stack, tier="gold")
    assert finish(stack).done == 1
    assert (seen[0][:2], seen[1], len(stack.stripe.calls)) == (["not gold", "declined"], seen[0], 2)


@pytest.mark.parametrize(("loop", "stop"), [("outside", "kill"), ("each", "kill"), ("each", "failure")])
def test_now_and_uuid_give_the_same_again_to_a_row_that_has_acted(stack, loop, stop):
    break_off, seen = once(stack.kill if stop == "kill" else ValueError("Not yet.")), []

    def bill(order, ctx):
        seen.append((ctx.sdk.now(), ctx.sdk.uuid(), ctx.sdk.uuid()))
        mail(ctx, order, str(seen[-1]))
        break_off()

    define(stack, bill, loop)
    if night(stack).failed:
        stack.advance(HOUR)
        retry(stack)
    assert (seen[1], len(stack.emails)) == (seen[0], 1)
    assert seen[0][1] != seen[0][2]


def test_a_row_that_a_webhook_takes_out_of_the_filter_after_its_payment_is_finished(stack):
    die = once(stack.kill)

    def bill(order, ctx):
        def block():
            intent = pay(ctx, order)
            die()
            ctx.sdk.create("charges", {"org_uid": "org-1", "payment_intent": intent.id})
            mail(ctx, order)

        ctx.sdk.with_idempotency(order["uid"], block)

    define(stack, bill)
    stack.fire("bill")
    edit(stack, status="paid")
    assert (finish(stack).done, paid(stack), len(stack.emails), len(stack.rows("charges"))) == (1, [ONE], 1, 1)


@pytest.mark.parametrize(("change", "sent_to"), [({"email": "new@example.com"}, 1), ({"status": "void"}, 0)])
def test_a_row_whose_only_send_was_refused_is_read_afresh(stack, change, sent_to):
    define(stack, lambda order, ctx: mail(ctx, order))
    stack.daily_quota = 0
    assert stack.fire("bill").status == "held"
    stack.daily_quota = None
    edit(stack, **change)
    run = finish(stack)
    assert (stack.recipients, run.status, run.done) == (["new@example.com"] * sent_to, "completed", sent_to)


def test_an_item_that_failed_its_turn_is_read_afresh_and_repeats_nothing(stack):
    def bill(order, ctx):
        mark(ctx, order, visits=Add(1))
        pay(ctx, order)
        mail(ctx, order, order["plan"])

    define(stack, bill, "iterable")
    assert stack.fire("bill").status == "retrying"
    edit(stack, plan="Team")
    assert (finish(stack).done, paid(stack), subjects(stack), stored(stack).visits) == (1, [ONE], ["Team"], 1)


@pytest.mark.parametrize(("wait", "voided"), [("pause", True), ("long hold", True), ("long hold", False)])
def test_after_a_long_break_a_row_is_paid_unless_another_writer_took_it_out_of_the_filter(stack, wait, voided):
    hold = once(Hold(30 if wait == "pause" else HOUR))

    def bill(order, ctx):
        mark(ctx, order, "billing")
        hold()
        pay(ctx, order)

    define(stack, bill)
    stack.fire("bill")
    if voided:
        edit(stack, status="void")
    if wait == "pause":
        stack.pause("bill")
        stack.resume("bill")
    assert (finish(stack).passed_over, paid(stack)) == (({"no_longer_matches": 1}, []) if voided else ({}, [ONE]))


@pytest.mark.parametrize("loop", ["each", "lanes"])
def test_a_killed_run_that_is_cancelled_counts_the_rows_that_it_finished(stack, loop):
    def bill(order, ctx):
        charge(order, ctx)
        ctx.job.count("dollars", Decimal("0.10"))

    define(stack, bill, loop, orders=3)
    kill = stack.faults.kill_after(3, service="stripe")
    stack.fire("bill")
    while stack.take_turn():
        pass
    stack.cancel("bill")
    stack.settle()
    stack.advance(HOUR)
    stack.sweep()
    run, status = finish(stack), stack.status("bill")
    assert (run.status, run.done, run.counts) == ("cancelled", 2, {"dollars": Decimal("0.2")})
    assert ([entry.row for entry in status.unsettled_stripe], len(stack.notices)) == ([kill.hits[0].uid], 1)


def test_code_before_a_loop_acts_once_in_all_turns_and_lanes(stack):
    stack.fill("orders", fill.orders(3))

    @stack.define
    def bill(data, ctx):
        batch = ctx.sdk.create("charges", {"org_uid": "org-1", "runs": 0})
        ctx.sdk.update("charges", batch, {"runs": Add(1)})
        ctx.job.each("orders", None, lambda order: mark(ctx, order, batch=batch["uid"]), lanes=2, page_size=1)

    stack.faults.kill_after(operation="UpdateItem", table="orders")
    assert night(stack).done == 3
    (batch,) = stack.rows("charges")
    assert (batch.runs, {order.batch for order in stack.rows("orders")}) == (1, {batch.uid})


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["kill_before", "kill_after", "lose_answer"])
def test_a_declined_row_between_two_others_is_billed_once_wherever_the_run_breaks(stack, fault):
    card = [DECLINED]

    def bill(order, ctx):
        mark(ctx, order, visits=Add(1))
        pay(ctx, order | {"payment_method": card[0]} if order["uid"] == TWO else order)
        ctx.job.count("billed")

    for nth in itertools.count(1):
        forget_runs(stack)
        define(stack, bill, orders=3)
        card[0], before = DECLINED, len(stack.stripe.payments)
        stack.advance(60)
        time = stack.now.replace(microsecond=0)
        armed = getattr(stack.faults, fault)(nth, optional=True)
        if stack.fire("bill", time) is None:
            stack.faults.clear()
            stack.fire("bill", time)
        stack.faults.clear()
        if not armed.hits:
            break
        run = finish(stack)
        assert ([failure.uid for failure in run.failures], run.counts) == ([TWO], {"billed": 2}), armed.hits
        card[0] = "pm_card_visa"
        assert retry(stack).done == 1, armed.hits
        assert sorted(one.metadata.order for one in stack.stripe.payments[before:]) == [ONE, TWO, THREE], armed.hits
        assert [order.visits for order in stack.rows("orders")] == [1, 1, 1], armed.hits
    assert nth > 20
