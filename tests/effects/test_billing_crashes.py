"""The sample billing job, broken at each of its calls to AWS and Stripe in turn."""

from contextlib import suppress
from datetime import timedelta

import pytest

from eachturn import BadEvent
from invoicing import fill

JOB = "bill_orders"


def new_orders(stack, label, count):
    rows = [order | {"uid": f"{label}-{order['uid']}"} for order in fill.orders(count)]
    return [order.uid for order in stack.fill("orders", rows)]


def broken_runs(stack, fault, count):
    """Fires a run over new orders for each call that a clean one makes, with the fault at that call."""
    new_orders(stack, "clean", count)
    stack.fire(JOB)
    calls = list(stack.calls)
    assert [call.service for call in calls].count("stripe") == count
    for nth in range(1, len(calls) + 1):
        uids, name = new_orders(stack, nth, count), f"billing-{nth}"
        event = {"scheduled_time": stack.now, "handler": JOB}
        stack.cold_start()
        armed = getattr(stack.faults, fault)(nth)
        if stack.fire(name, **event) is None and not stack.runs(name):
            # Lambda delivers a schedule's event again when the function dies.
            stack.fire(name, **event)
        assert armed.hits
        yield name, uids, f"{fault} {nth}: {armed.hits[0]}"


def payments(stack, uid):
    return [payment.id for payment in stack.stripe.payments if payment.metadata.order_uid == uid]


def charges(stack, uid):
    return [row.payment_intent for row in stack.rows("charges") if row.order_uid == uid]


@pytest.mark.parametrize("fault", ["kill_before", "kill_after", "lose_answer"])
@pytest.mark.slow
def test_each_order_gets_one_payment_and_one_charge_row_wherever_the_run_breaks(stack, fault):
    for name, uids, where in broken_runs(stack, fault, 1):
        stack.settle()
        assert stack.run(name).status == "completed", where
        for uid in uids:
            assert len(payments(stack, uid)) == 1, where
            assert charges(stack, uid) == payments(stack, uid), where
    assert {order.status for order in stack.rows("orders")} == {"billed"}


@pytest.mark.parametrize("fault", ["kill_before", "kill_after"])
@pytest.mark.slow
def test_after_a_resume_two_days_later_nobody_pays_twice_and_only_an_unanswered_call_is_in_doubt(stack, fault):
    doubts = resumes = 0
    for name, uids, where in broken_runs(stack, fault, 1):
        with suppress(BadEvent):
            stack.pause(name)
        stack.settle()
        unanswered = [
            e.row for e in stack.log() if e.get("kind") == "stripe" and e.state == "sending" and e.row in uids
        ]
        stack.advance(timedelta(hours=48))
        if stack.run(name).status == "paused":
            stack.resume(name)
            stack.settle()
            resumes += 1
        run = stack.run(name)
        assert run.status == ("partial" if unanswered else "completed"), where
        assert [(f.uid, f.code) for f in run.failures] == [(uid, "STRIPE_IN_DOUBT") for uid in unanswered], where
        for uid in uids:
            if uid in unanswered:
                assert len(payments(stack, uid)) <= 1, where
                assert charges(stack, uid) == [], where
                stack.client("dynamodb").delete_item(TableName=stack.table_name("orders"), Key={"uid": {"S": uid}})
            else:
                assert len(payments(stack, uid)) == 1, where
                assert charges(stack, uid) == payments(stack, uid), where
        doubts += len(unanswered)
    # Between the claim and the call, and between the call and the log.
    assert doubts == 2
    assert resumes > doubts


def test_later_runs_leave_an_order_in_doubt_alone(stack):
    (uid,) = new_orders(stack, "lost", 1)
    stack.faults.lose_answer(service="stripe", times=3)
    for _ in range(3):
        assert [failure.code for failure in stack.run_to_end(JOB).failures] == ["STRIPE_IN_DOUBT"]
        stack.advance(timedelta(hours=25))
    assert len(payments(stack, uid)) == 1


def test_asking_again_does_not_extend_the_time_for_which_a_key_is_trusted(stack):
    (uid,) = new_orders(stack, "lost", 1)
    stack.faults.lose_answer(service="stripe", times=6)
    for _ in range(3):
        assert [failure.code for failure in stack.run_to_end(JOB).failures] == ["STRIPE_IN_DOUBT"]
        stack.advance(timedelta(hours=13))
    assert len(payments(stack, uid)) == 1


@pytest.mark.parametrize("moment", ["run_before", "run_after"])
def test_a_second_run_that_overtakes_the_first_at_its_stripe_call_bills_nothing_twice(stack, moment):
    (uid,) = new_orders(stack, "raced", 1)
    race = getattr(stack.faults, moment)(lambda: stack.fire("rival", handler=JOB), service="stripe")
    stack.run_to_end(JOB)
    assert race.hits
    # The rival waits a minute for the first run's call, and that uses up the time of the first run's row.
    assert [[one.code for one in run.failures] for run in stack.runs()] == [["JOB_ITEM_TIMEOUT"], []]
    assert stack.run("rival").done == 1
    assert len(payments(stack, uid)) == 1
    assert charges(stack, uid) == payments(stack, uid)
