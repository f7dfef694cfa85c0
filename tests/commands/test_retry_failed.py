"""`retry_failed` takes up every failed row and repeats no effect; `max_failures` stops a bad deploy early."""

from collections import Counter
from datetime import timedelta

import pytest

from eachturn import BadEvent
from eachturn.enumerators import sequence
from invoicing import fill


@pytest.fixture
def mailing(stack):
    """The job `mail`: it sends, then fails for the rows in `broken`. `handled` is each row that got past that."""

    class Mailing:
        def __init__(self):
            self.broken, self.handled, self.options = set(), [], {}

    state = Mailing()

    @stack.define
    def mail(data, ctx):
        def remind(invoice):
            ctx.sdk.send_email("billing", to=invoice["billing_email"], subject="Overdue", body="Please pay.")
            if invoice["uid"] in state.broken:
                raise KeyError("a bug")
            state.handled.append(invoice["uid"])

        ctx.sdk.send_email("billing", to="ops@example.com", subject="Starting", body="Now.")
        ctx.job.each("invoices", {"status": "overdue"}, remind, **state.options)

    return state


def uids(stack, count):
    return [row.uid for row in stack.fill("invoices", fill.invoices(count))]


def retry(stack, job="mail", **fields):
    key = stack.retry_failed(job, **fields).run
    stack.settle()
    return stack.run(job, key)


def test_120_of_130_rows_fail_after_sending_and_the_retry_sends_nothing_again(stack, mailing):
    rows = uids(stack, 130)
    mailing.broken, mailing.options = set(rows[10:]), {"page_size": 50}
    first = stack.run_to_end("mail")
    assert (first.summary, len(first.failures), first.failures_truncated) == ("10 done, 120 failed", 100, True)

    mailing.broken = set()
    again = retry(stack)

    assert (again.status, again.summary, again.trigger) == ("completed", "120 done, 0 failed", "retry_failed")
    assert (again.origin, again.window_start, again.parent) == (first.run_uid, first.window_start, first.run)
    assert mailing.handled == rows
    assert Counter(Counter(stack.recipients).values()) == {1: 131}


def test_a_second_retry_takes_only_what_the_first_left_and_a_third_is_refused(stack, mailing):
    rows = uids(stack, 4)
    mailing.broken = set(rows[1:])
    first = stack.run_to_end("mail")
    mailing.broken = {rows[2]}
    assert retry(stack).summary == "2 done, 1 failed"
    mailing.broken = set()
    assert retry(stack, run=first.run).summary == "1 done, 0 failed"
    assert sorted(mailing.handled) == rows
    with pytest.raises(BadEvent, match="no failed rows are left"):
        stack.retry_failed("mail")


def test_a_failed_row_is_read_afresh_and_passed_over_if_it_no_longer_matches(stack):
    rows = [row | {"billing_email": "nobody"} for row in fill.invoices(2)]
    stack.fill("invoices", rows)
    stack.run_to_end("remind_overdue")
    stack.fill("invoices", [rows[0] | {"status": "paid"}, rows[1] | {"billing_email": "right@example.com"}])
    again = retry(stack, "remind_overdue")
    assert (again.summary, stack.recipients) == ("1 done, 0 failed", ["right@example.com"])
    assert "passed over" in again.warnings[0]


def test_a_row_that_failed_in_a_killed_turn_stays_failed_and_is_retried_once(stack, mailing):
    rows = uids(stack, 3)
    mailing.broken = {rows[0], rows[2]}
    stack.faults.kill_after(where=lambda call: "failed#" in str(call.params))
    stack.fire("mail")
    mailing.broken = {rows[2]}
    stack.settle()
    mailing.broken, mailing.handled = set(), []
    assert retry(stack).summary == "2 done, 0 failed"
    assert mailing.handled == [rows[0], rows[2]]


def test_each_in_walks_its_source_for_the_failed_items(stack):
    broken, handled = {"b", "d"}, []

    @stack.define
    def letters(data, ctx):
        def handle(letter):
            assert letter not in broken
            handled.append(letter)

        ctx.job.each_in(lambda cursor: sequence(list("abcde"), cursor=cursor), handle, page_size=1)

    stack.run_to_end("letters")
    broken.clear()
    assert retry(stack, "letters").summary == "2 done, 0 failed"
    assert handled == list("acebd")


def test_a_declined_order_whose_card_was_replaced_is_billed_once(stack):
    orders = fill.orders(2)
    stack.fill("orders", [orders[0] | {"payment_method": "pm_card_chargeDeclined"}, orders[1]])
    assert stack.run_to_end("bill_orders").failures[0].code == "card_declined"
    stack.fill("orders", orders[:1])
    stack.faults.kill_after(service="stripe")
    assert retry(stack, "bill_orders").status == "completed"
    assert len(stack.stripe.payments) == 2
    assert sorted(charge.order_uid for charge in stack.rows("charges")) == [order["uid"] for order in orders]


def test_a_row_that_failed_after_paying_does_not_pay_again_however_the_retry_gets_there(stack):
    stack.fill("orders", fill.orders(1))
    polls, broken = [1, 2], [True]

    @stack.define
    def charge(data, ctx):
        if polls:
            return ctx.job.next(polls.pop())

        def pay(order):
            params = {"amount": 5, "currency": "usd", "confirm": True, "payment_method": order["payment_method"]}
            ctx.sdk.stripe("payments").v1.payment_intents.create(params | {"description": ctx.job.run_uid})
            assert not broken

        return ctx.job.each("orders", {}, pay).done

    stack.run_to_end("charge")
    broken.clear()
    stack.advance(timedelta(days=3))
    assert retry(stack, "charge").status == "completed"
    assert len(stack.stripe.payments) == 1


def test_an_email_in_doubt_is_sent_again_only_when_the_operator_says_so(stack):
    stack.fill("invoices", fill.invoices(1))
    stack.faults.kill_before(operation="SendEmail")
    stack.run_to_end("remind_overdue")
    assert retry(stack, "remind_overdue").failures[0].code == "EMAIL_IN_DOUBT"
    assert stack.emails == []
    stack.faults.kill_after(operation="SendEmail")
    assert retry(stack, "remind_overdue", resend_in_doubt=True).status == "partial"
    assert len(stack.emails) == 1


def test_a_retry_whose_loop_was_renamed_stops_instead_of_skipping_the_rows(stack, mailing):
    mailing.broken = set(uids(stack, 1))
    stack.run_to_end("mail")
    mailing.broken, mailing.options = set(), {"name": "renamed"}
    stopped = retry(stack)
    assert (stopped.status, stopped.error.code, mailing.handled) == ("stopped", "JOB_STEP_CHANGED", [])
    mailing.options = {}
    stack.resume("mail")
    stack.settle()
    assert stack.run("mail").summary == "1 done, 0 failed"


def test_a_retry_is_refused_while_one_runs_after_a_newer_run_and_after_90_days(stack, mailing):
    mailing.broken = set(uids(stack, 1))
    first = stack.run_to_end("mail")
    stack.retry_failed("mail")
    with pytest.raises(BadEvent, match="is queued"):
        stack.retry_failed("mail")
    stack.settle()
    stack.run_to_end("mail")
    with pytest.raises(BadEvent, match=r"followed by.*force"):
        stack.retry_failed("mail", run=first.run)
    assert retry(stack, run=first.run, force=True).run == f"{first.run}#retry-002"
    stack.advance(timedelta(days=90))
    with pytest.raises(BadEvent, match="90 days"):
        stack.retry_failed("mail")


@pytest.mark.parametrize(("limit", "failed"), [(3, 4), (0, 1), (0.1, 6)])
def test_too_many_failures_stop_the_run_and_resume_counts_afresh(stack, limit, failed):
    @stack.define
    def broken(data, ctx):
        ctx.job.each_in(
            lambda cursor: sequence(range(99), cursor=cursor), lambda n: n / 0, max_failures=limit, page_size=2
        )

    run = stack.run_to_end("broken")
    assert (run.status, run.error.code, run.failed, len(stack.notices)) == ("stopped", "JOB_MAX_FAILURES", failed, 1)
    assert "ZeroDivisionError" in stack.notices[0].text
    stack.resume("broken")
    stack.settle()
    assert (stack.run("broken").failed, len(stack.notices)) == (2 * failed, 2)


def test_a_fraction_lets_a_few_failures_pass(stack):
    @stack.define
    def mostly(data, ctx):
        ctx.job.each_in(lambda cursor: sequence(range(200), cursor=cursor), lambda n: 1 / (n % 12), max_failures=0.1)

    assert stack.run_to_end("mostly").summary == "183 done, 17 failed"


def test_a_retry_repeats_no_effect_outside_rows_when_it_takes_fewer_nexts(stack):
    not_ready, broken = [1], [True]

    @stack.define
    def payout(data, ctx):
        if not_ready:
            return ctx.job.next(not_ready.pop(), delay=60)
        ctx.job.each_in(lambda cursor: sequence([1], cursor=cursor), lambda n: 1 / (not broken))
        ctx.sdk.stripe("payments").v1.payment_intents.create(
            {"amount": 5, "currency": "usd", "confirm": True, "payment_method": "pm_card_visa"}
        )
        return ctx.sdk.send_email("billing", to="boss@example.com", subject="Paid", body="Paid.").duplicate

    stack.run_to_end("payout")
    broken.clear()
    stack.retry_failed("payout")
    stack.settle()
    assert (len(stack.stripe.payments), len(stack.emails)) == (1, 1)


def test_a_retry_says_so_when_a_failed_item_has_left_its_source(stack):
    items = list("abc")

    @stack.define
    def letters(data, ctx):
        ctx.job.each_in(lambda c: ((x, x) for x in items if c is None or x > c), lambda x: 1 / (x != "b"))

    stack.run_to_end("letters")
    items.remove("b")
    key = stack.retry_failed("letters").run
    stack.settle()
    again = stack.run("letters", key)
    assert again.warnings, (again.status, again.summary)


def test_a_retry_that_walks_its_positions_otherwise_makes_no_new_effect_outside_rows(stack):
    extra, broken = [], [True]

    @stack.define
    def walk(data, ctx):
        if ctx.job.position is None:
            ctx.job.each_in(lambda cursor: sequence([1], cursor=cursor), lambda n: 1 / (not broken), name="rows")
        if ctx.job.position is None or (extra and extra.pop()):
            return ctx.job.next("end")
        ctx.sdk.send_email("billing", to="boss@example.com", subject="Paid", body="Paid.")
        card = {"amount": 5, "currency": "usd", "confirm": True, "payment_method": "pm_card_visa"}
        return ctx.sdk.stripe("payments").v1.payment_intents.create(card).id

    stack.run_to_end("walk")
    assert retry(stack, "walk").status == "partial"
    broken.clear()
    extra.append(True)
    again = retry(stack, "walk")
    assert (again.done, again.status, "was left out" in again.warnings[-1]) == (1, "stopped", True)
    assert (len(stack.stripe.payments), len(stack.emails)) == (1, 1)


def test_a_retry_that_would_repeat_a_cancelled_retrys_rows_needs_force(stack, mailing):
    mailing.broken, mailing.options = set(uids(stack, 3)), {"page_size": 1}
    stack.run_to_end("mail")
    mailing.broken = set()
    stack.retry_failed("mail")
    stack.take_turn()
    assert stack.cancel("mail").done == 1
    with pytest.raises(BadEvent, match="would repeat their writes"):
        stack.retry_failed("mail")
    stack.retry_failed("mail", force=True)
    stack.settle()
    assert (len(mailing.handled), max(Counter(stack.recipients).values())) == (4, 1)


@pytest.mark.parametrize(("failing", "warned"), [("first", True), ("last", False)])
def test_a_retry_warns_when_its_rows_do_not_go_on_through_later_steps(stack, failing, warned):
    broken = [failing]

    @stack.define
    def stages(data, ctx):
        for name in ("first", "last"):
            ctx.job.each_in(lambda c: sequence([1], cursor=c), lambda n, name=name: n / (name not in broken), name=name)

    stack.run_to_end("stages")
    broken.clear()
    stack.retry_failed("stages")
    stack.settle()
    retry = stack.runs("stages")[-1]
    assert (retry.summary, any("later steps" in warning for warning in retry.warnings)) == ("1 done, 0 failed", warned)
