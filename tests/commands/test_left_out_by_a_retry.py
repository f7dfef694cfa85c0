"""What a retry leaves out: acts outside the loops that would now differ, and later steps that missed its rows."""

from datetime import timedelta

import pytest

from eachturn import BadEvent, job
from invoicing import fill

ONE, TWO = "order-000001", "order-000002"


def receipt(ctx):
    def one(order):
        ctx.sdk.send_email("billing", to=order["email"], subject="Receipt", body="Thank you.")
        ctx.sdk.update("orders", order, {"status": "billed"})

    return one


def first_run(stack):
    """Runs `bill` over three orders, of which the first two fail on their addresses."""
    stack.fill(
        "orders", [one | {"email": "bad" if one["uid"] in (ONE, TWO) else "cy@example.com"} for one in fill.orders(3)]
    )
    first = stack.run_to_end("bill")
    assert (first.status, first.failed) == ("partial", 2)
    return first


def mend_and_retry(stack, *uids):
    stack.fill("orders", [one | {"email": "ana@example.com"} for one in stack.rows("orders") if one.uid in uids])
    stack.retry_failed("bill")
    stack.settle()
    stack.run_until(timedelta(minutes=10))
    return stack.status("bill")


def notices(stack, word):
    return [notice.text for notice in stack.notices if notice.subject.endswith(word)]


def needs(stack):
    return [need.code for one in stack.invoke({"action": "jobs"}).jobs if one.job == "bill" for need in one.needs]


def test_the_owner_is_told_once_of_a_summary_that_would_now_differ(stack, cli):
    @stack.define
    def bill(data, ctx):
        result = ctx.job.each("orders", {"status": "unbilled"}, receipt(ctx))
        ctx.sdk.send_email("billing", to="ops@example.com", subject=f"{result.done} billed", body="Done.")

    first_run(stack)
    (difference,) = mend_and_retry(stack, ONE, TWO).differences
    (notice,) = notices(stack, "differs after a retry")
    assert (difference in notice, stack.recipients.count("ops@example.com")) == (True, 1)
    assert "would now differ" in cli("show", "bill").stdout


@pytest.fixture
def first(stack):
    """`bill` bills orders and then ships those that are billed. `report` follows it."""

    @stack.define
    def bill(data, ctx):
        def ship(order):
            ctx.sdk.update("orders", order, {"status": "shipped"})

        ctx.job.each("orders", {"status": "unbilled"}, receipt(ctx), name="bill")
        ctx.job.each("orders", {"status": "billed"}, ship, name="ship")

    stack.define(job(after="bill")(lambda data, ctx: None), name="report")
    return first_run(stack)


def test_followers_wait_while_a_later_step_has_missed_rows(stack, cli, first):
    status = mend_and_retry(stack, ONE, TWO)
    assert (status.status, status.firing.status, status.firing.missed_steps) == ("completed", "partial", ["ship"])
    assert (stack.runs("report"), needs(stack), cli("show", "bill").exit_code) == ([], ["MISSED_STEPS"], 4)
    (notice,) = notices(stack, "missed rows")
    assert "have not started: report" in notice


@pytest.mark.parametrize(("choice", "shipped"), [(0, 3), (1, 1)])
def test_each_command_in_the_notice_lets_the_follower_start_once(stack, cli, first, choice, shipped):
    mend_and_retry(stack, ONE, TWO)
    assert cli(*cli.suggested(notices(stack, "missed rows")[0])[choice]).exit_code == 0
    stack.settle()
    assert [one.status for one in stack.rows("orders")].count("shipped") == shipped
    assert ([run.status for run in stack.runs("report")], needs(stack)) == (["completed"], [])


def test_dismissing_the_missed_steps_is_recorded_and_safe_to_repeat(stack, first):
    mend_and_retry(stack, ONE, TWO)
    for _ in range(2):
        report = stack.client.dismiss("bill", first.run, missed_steps=True, by="ana")
        stack.settle()
    status = stack.status("bill")
    assert (report.missed_steps, status.firing.status, len(stack.runs("report"))) == ((), "completed", 1)
    assert [one.what for one in status.history if one.get("by") == "ana"] == ["dismissed its missed steps"]


@pytest.mark.parametrize("order", [(False, True), (True, False)])
def test_failed_rows_and_missed_steps_each_hold_the_follower_up(stack, first, order):
    mend_and_retry(stack, ONE)
    started = []
    for missed_steps in order:
        stack.client.dismiss("bill", missed_steps=missed_steps)
        stack.settle()
        started.append(len(stack.runs("report")))
    assert started == [0, 1]


def test_a_retry_that_finishes_no_row_keeps_the_steps_that_an_earlier_one_missed(stack, first):
    mend_and_retry(stack, ONE)
    assert mend_and_retry(stack).missed_steps == ["ship"]


def test_there_must_be_missed_steps_to_dismiss(stack, first):
    with pytest.raises(BadEvent, match="has no missed steps"):
        stack.invoke({"action": "dismiss", "job": "bill", "run": first.run, "missed_steps": True})
