"""`Limits`: what counts, and that no thread, lane, kill, retry, second run or live try gets past one."""

import threading
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
import stripe

from eachturn import App, BadEvent, IterableJob, Limits, SetupError, job
from invoicing import app, fill

DECLINED = "pm_card_chargeDeclined"


def email(ctx, name, **options):
    ctx.sdk.send_email("billing", to=f"{name}@example.com", subject="Hello", body="Hello.", **options)


def charge(ctx, amount=500, currency="usd", card="pm_card_visa", key=None):
    params = {"amount": amount, "currency": currency, "payment_method": card, "confirm": True}
    ctx.sdk.stripe("payments").v1.payment_intents.create(params, {"idempotency_key": key} if key else {})


def pay_out(ctx):
    with ctx.sdk.moving({"usd": 500}):
        ctx.sdk.once("payout", lambda: None)


def charged(stack):
    return sum(payment.amount for payment in stack.stripe.payments if payment.status == "succeeded")


@pytest.fixture
def work(stack):
    """The job `work`, which emails each of 6 invoices. `deploy` sets its options, and may be called again."""
    state = SimpleNamespace(act=lambda row, ctx: email(ctx, row["uid"]), before=lambda ctx: None, loop={})
    state.uids = [row.uid for row in stack.fill("invoices", fill.invoices(6))]

    def handler(data, ctx):
        state.before(ctx)
        ctx.job.each("invoices", {"status": "overdue"}, lambda row: state.act(row, ctx), name="all", **state.loop)

    def deploy(canary=None, approval=False, overlap="skip", **limits):
        declared = job(limits=Limits(**limits) if limits else None, canary=canary, approval=approval, overlap=overlap)
        stack.define(declared(handler), name="work")

    def run(**fields):
        stack.fire("work", **fields)
        return state.settled()

    def settled():
        stack.settle()
        return [run for run in stack.runs("work") if run.get("lane") is None][-1]

    def approve(paused, **limits):
        stack.invoke(
            {"action": "approve", "job": "work", "run": paused.run, "pause": paused.pause_id, "limits": limits}
        )

    state.deploy, state.run, state.settled, state.approve = deploy, run, settled, approve
    return state


WAYS = {"one thread": {}, "pages": {"page_size": 2}, "threads": {"concurrency": 4}, "lanes": {"lanes": 3}}
every_way = pytest.mark.parametrize("loop", WAYS.values(), ids=WAYS)


def test_a_run_with_no_limits_records_its_usage(stack, work):
    work.deploy()
    work.loop, work.before = {"lanes": 2}, lambda ctx: email(ctx, "desk", cc=["boss@example.com"])
    work.act = lambda row, ctx: charge(ctx)
    assert work.run().usage == {"rows": 6, "emails": 2, "money": {"usd": 3_000}}


@every_way
@pytest.mark.parametrize("figure", ["rows", "emails"])
def test_a_limit_pauses_the_firing_once_and_only_a_higher_one_lifts_it(stack, work, loop, figure):
    work.loop = loop
    work.deploy(**{figure: 4})
    run = work.run()
    assert (run.status, run.error.code, len(stack.emails), len(stack.notices)) == ("paused", "JOB_LIMIT_REACHED", 4, 1)
    assert (run.breach["limit"], run.breach["value"], run.breach["so_far"][figure]) == (figure, 4, 4)

    work.deploy(**{figure: 4}, growth=9)
    work.deploy(**{figure: 3})
    stack.resume("work")
    assert (work.settled().status, len(stack.emails)) == ("paused", 4)

    work.deploy(**{figure: 6})
    stack.resume("work")
    run = work.settled()
    assert (run.status, run.done, run.usage["emails"], len(set(stack.recipients))) == ("completed", 6, 6, 6)


@every_way
@pytest.mark.parametrize("per", ["firing", "day"])
def test_a_run_that_just_meets_its_limits_completes_through_a_kill(stack, work, loop, per):
    work.loop = loop
    work.deploy(rows=6, money={"usd": 3_000}, money_per_row={"usd": 500}, per=per)
    work.act = lambda row, ctx: charge(ctx)
    stack.faults.kill_after(3, service="stripe")
    run = work.run()
    assert (run.status, charged(stack), stack.notices) == ("completed", 3_000, [])
    assert run.usage == {"rows": 6, "emails": 0, "money": {"usd": 3_000}}


@every_way
@pytest.mark.parametrize("per", ["firing", "day"])
def test_emails_from_before_a_kill_count_and_so_does_the_one_in_doubt(stack, work, loop, per):
    work.loop = loop
    work.deploy(emails=4, per=per)
    stack.crash(after_emails=2)
    run = work.run()
    assert (run.status, run.usage["emails"]) == ("paused", 4)
    # A kill on threads can also leave emails in doubt that were claimed and never sent.
    assert len(stack.emails) == 4 or ("concurrency" in loop and len(stack.emails) < 4)


@every_way
def test_a_declined_charge_does_not_count_and_a_failed_rows_charge_does(stack, work, loop):
    def act(row, ctx):
        with pytest.raises(stripe.CardError):
            charge(ctx, card=DECLINED)
        charge(ctx)
        assert row["uid"] != work.uids[0]

    work.loop, work.act = loop, act
    work.deploy(money={"usd": 3_000})
    run = work.run()
    assert (run.status, run.failed, run.usage["money"], charged(stack)) == ("partial", 1, {"usd": 3_000}, 3_000)


def test_a_thread_does_not_pause_the_run_for_money_that_anothers_decline_frees(stack, work):
    is_calling, was_refused = threading.Event(), threading.Event()

    def act(row, ctx):
        if row["uid"] == work.uids[0]:
            with pytest.raises(stripe.CardError):
                charge(ctx, card=DECLINED)
        elif row["uid"] == work.uids[1]:
            assert is_calling.wait(5)
            try:
                charge(ctx)
            finally:
                was_refused.set()

    stack.faults.run_before(lambda: is_calling.set() or was_refused.wait(5), service="stripe")
    work.loop, work.act = {"concurrency": 6}, act
    work.deploy(money={"usd": 500})
    assert (work.run().status, charged(stack), stack.notices) == ("completed", 500, [])


def test_an_email_that_its_key_shows_was_sent_needs_no_room(stack, work):
    work.act = lambda row, ctx: email(ctx, row["uid"], key=f"welcome:{row['uid']}")
    work.deploy()
    work.run()
    work.deploy(emails=0)
    run = work.run()
    assert (run.status, run.usage["emails"], len(stack.emails)) == ("completed", 0, 6)


@every_way
def test_a_row_that_is_paused_between_its_acts_is_replayed_and_counts_once(stack, work, loop):
    def act(row, ctx):
        charge(ctx)
        ctx.sdk.update("invoices", row["uid"], {"status": "paid"})
        # The job cannot swallow the pause.
        with suppress(BaseException):
            email(ctx, row["uid"])

    work.loop, work.act = loop, act
    work.deploy(rows=6, emails=2, money={"usd": 3_000})
    assert (work.run().status, len(stack.emails)) == ("paused", 2)
    work.deploy(rows=6, emails=6, money={"usd": 3_000})
    stack.resume("work")
    run = work.settled()
    assert (run.status, run.done, charged(stack), len(stack.emails)) == ("completed", 6, 3_000, 6)
    assert run.usage == {"rows": 6, "emails": 6, "money": {"usd": 3_000}}


def test_an_iterable_job_pauses_at_its_limit(stack):
    @stack.define(name="greet")
    @job(limits=Limits(emails=2))
    class Greet(IterableJob):
        def build_enumerator(self, *, cursor):
            return ((n, n + 1) for n in range(cursor or 0, 4))

        def each_iteration(self, n):
            email(self.ctx, f"person{n}")

    run = stack.run_to_end("greet")
    assert (run.status, run.done, run.usage["emails"]) == ("paused", 2, 2)


def test_acts_outside_the_loops_count(stack, work):
    work.before = lambda ctx: [email(ctx, name) for name in ("ana", "bo", "cy")]
    work.deploy(emails=2)
    assert (work.run().status, len(stack.emails)) == ("paused", 2)
    work.deploy(emails=9)
    stack.resume("work")
    assert (work.settled().status, len(stack.emails)) == ("completed", 9)


def test_a_currency_that_the_limit_does_not_name_has_no_room(stack, work):
    work.act = lambda row, ctx: charge(ctx, currency="eur")
    work.deploy(money={"usd": 10_000})
    run = work.run()
    assert (run.status, charged(stack)) == ("paused", 0)
    assert "The next 5.00 EUR would pass the 0.00 EUR" in run.error.message
    assert "allows for a run and its retries." in run.error.message
    work.deploy(money={"usd": 10_000, "EUR": "unlimited"})
    stack.resume("work")
    assert work.settled().status == "completed"


def test_a_row_that_would_pass_money_per_row_fails_alone_and_its_retry_remembers_what_it_charged(stack, work):
    def act(row, ctx):
        charge(ctx, 400)
        if row["uid"] == work.uids[2]:
            charge(ctx, 300)

    work.act = act
    work.deploy(money_per_row={"usd": 600})
    assert [row.code for row in stack.try_job("work").failures] == ["ROW_OVER_LIMIT"]
    run = work.run()
    assert (run.status, [row.code for row in run.failures], charged(stack)) == ("partial", ["ROW_OVER_LIMIT"], 2_400)
    stack.retry_failed("work")
    assert (work.settled().failed, charged(stack)) == (1, 2_400)
    work.deploy(money_per_row={"usd": 700})
    stack.retry_failed("work")
    assert (work.settled().status, charged(stack)) == ("completed", 2_700)


def test_retries_share_the_firings_emails_and_do_not_count_its_rows_again(stack, work):
    broken = set(work.uids[2:])

    def act(row, ctx):
        assert row["uid"] not in broken
        email(ctx, row["uid"])

    work.act = act
    work.deploy(rows=6, emails=5)
    assert work.run().failed == 4
    broken -= set(work.uids[:4])
    stack.retry_failed("work")
    assert (work.settled().status, len(stack.emails)) == ("partial", 4)
    broken.clear()
    stack.retry_failed("work")
    assert (work.settled().status, len(stack.emails)) == ("paused", 5)


def test_an_approval_holds_for_the_firings_retries_and_its_emails_count_against_the_next_run(stack, work):
    broken = {work.uids[0]}

    def act(row, ctx):
        assert row["uid"] not in broken
        email(ctx, row["uid"])

    work.act = act
    work.deploy(emails=2, per="month")
    work.approve(work.run(), emails="unlimited")
    assert work.settled().status == "partial"
    broken.clear()
    stack.retry_failed("work")
    assert work.settled().status == "completed"
    assert (work.run().breach["so_far"]["emails"], len(stack.emails)) == (6, 6)


def test_a_days_runs_and_live_tries_share_its_allowance_until_midnight_utc(stack, work):
    work.deploy(emails=10, per="day")
    stack.advance(timedelta(hours=25 - stack.now.hour))
    assert stack.try_job("work", live=True, limit=2).status == "completed"
    assert work.run().status == "completed"
    run = work.run()
    assert (run.status, run.breach["per"], len(stack.emails)) == ("paused", "day", 10)
    stack.advance(120)
    assert stack.try_job("work", live=True).error.code == "JOB_LIMIT_REACHED"
    assert len(stack.emails) == 10

    stack.advance(timedelta(hours=23))
    stack.resume("work")
    assert (work.settled().status, len(stack.emails)) == ("completed", 14)


@pytest.mark.parametrize(("hours", "recounted", "in_all"), [(0, 0, 3_000), (24, 2_000, 4_000)])
def test_an_intent_that_a_retry_confirms_counts_once_in_that_day(stack, work, hours, recounted, in_all):
    def act(row, ctx):
        intents = ctx.sdk.stripe("payments").v1.payment_intents
        intent = intents.create({"amount": 500, "currency": "usd", "capture_method": "manual"})
        intents.confirm(intent.id, {"payment_method": DECLINED if row["uid"] in declined else "pm_card_visa"})
        intents.capture(intent.id)

    declined, work.act = work.uids[:4], act
    work.deploy(money={"usd": 3_000}, money_per_row={"usd": 500}, per="day")
    assert (work.run().failed, charged(stack)) == (4, 1_000)
    declined.clear()
    stack.advance(timedelta(hours=hours, minutes=2))
    stack.client.retry_failed("work", changed="new")
    retry = work.settled()
    assert (retry.status, retry.usage["money"].get("usd", 0)) == ("completed", recounted)
    assert (work.run().status, charged(stack)) == ("paused", in_all)


def test_a_turn_that_runs_past_midnight_spends_the_new_days_allowance(stack, work):
    def act(row, ctx):
        if len(stack.emails) == 1 and stack.now < midnight:
            stack.advance(30)
        email(ctx, row["uid"])

    midnight = datetime.combine(stack.now.date() + timedelta(days=1), datetime.min.time(), UTC)
    stack.advance(midnight - stack.now - timedelta(seconds=20))
    work.act = act
    work.deploy(emails=6, per="day")
    assert work.run().status == "completed"
    assert (work.run().status, len(stack.emails)) == ("paused", 7)


@pytest.mark.parametrize(("most", "statuses"), [(12, ["completed"] * 2), (9, ["completed", "paused"])])
def test_a_run_waits_for_what_a_run_in_mid_turn_has_reserved(stack, work, most, statuses):
    work.deploy(emails=most, per="month", overlap="allow")
    stack.faults.run_before(lambda: stack.fire("work", stack.now - timedelta(hours=1)), nth=6, service="sesv2")
    work.run()
    assert (sorted(run.status for run in stack.runs("work")), len(stack.emails)) == (statuses, most)


def test_a_killed_runs_share_is_not_used_until_its_journal_has_been_read(stack, work):
    work.deploy(emails=7, per="day", overlap="allow")
    stack.crash(after_emails=5)
    stack.fire("work")
    work.run()
    assert len(stack.emails) == 7


def test_a_killed_live_try_counts_what_it_had_reserved(stack, work):
    work.deploy(emails=7, per="day")
    stack.crash(after_emails=2)
    stack.try_job("work", live=True)
    assert (work.run().status, len(stack.emails)) == ("paused", 7)


@pytest.mark.parametrize("options", [{"emails": 2}, {"rows": 2}, {"canary": 2}])
def test_a_live_try_is_held_to_a_firings_limits_and_a_dry_one_is_not(stack, work, options):
    work.deploy(**options)
    assert stack.try_job("work").done == 6
    assert (stack.try_job("work", live=True).status, len(stack.emails)) == ("failed", 2)


def test_a_job_that_needs_approval_takes_no_live_try(stack, work):
    work.deploy(approval=True)
    with pytest.raises(BadEvent, match="approval=True"):
        stack.try_job("work", live=True)


@every_way
def test_a_canary_finishes_its_rows_and_pauses_until_it_is_approved(stack, work, loop):
    work.loop = loop
    work.deploy(canary=2)
    run = work.run()
    assert (run.status, run.error.code, run.done, len(stack.emails)) == ("paused", "JOB_CANARY", 2, 2)
    work.deploy(canary=2, emails=99)
    work.approve(run)
    assert (work.settled().status, len(stack.emails)) == ("completed", 6)


def test_growth_compares_with_the_median_of_the_organisations_whole_firings(stack):
    @stack.define(name="count")
    @job(limits=Limits(growth=2))
    def handler(data, ctx):
        ctx.job.each_in(lambda at: ((n, n + 1) for n in range(at or 0, data["n"])), lambda n: None, page_size=1_000)

    def run(n, **fields):
        stack.advance(60)
        return stack.run_to_end("count", data={"n": n}, **fields)

    assert [run(n).status for n in (10, 100, 70, 90, 120)] == ["completed"] * 5
    assert run(500, org="org-2").status == "completed"
    paused = run(181)
    assert (paused.status, paused.done, paused.breach["limit"]) == ("paused", 180, "growth")
    assert "A run usually has 90 rows" in paused.error.message


def test_a_jobs_limits_take_the_place_of_the_apps_field_by_field(stack, work, monkeypatch):
    monkeypatch.setattr("invoicing.app", replace(app, limits=Limits(rows=5, emails=2)))
    stack.cold_start()
    work.deploy()
    assert work.run().breach["limit"] == "emails"
    work.deploy(emails="unlimited")
    stack.resume("work")
    assert (work.settled().breach["limit"], len(stack.emails)) == ("rows", 5)


def test_a_run_that_is_cancelled_after_a_kill_has_its_exact_usage(stack, work):
    work.deploy()
    stack.crash(after_emails=3)
    stack.fire("work")
    stack.cancel("work")
    run = work.settled()
    assert (run.status, run.usage["emails"]) == ("cancelled", 3)


@pytest.mark.parametrize("per", ["firing", "day"])
@pytest.mark.parametrize("pay", [charge, pay_out])
def test_a_row_that_another_writer_takes_away_uses_nothing(stack, work, per, pay):
    def act(row, ctx):
        if row["uid"] == taken:
            stack.fill("invoices", [row | {"status": "paid"}])
        pay(ctx)

    taken, work.act = work.uids[2], act
    work.deploy(rows=5, money={"usd": 2_500}, per=per)
    run = work.run()
    assert (run.status, run.turns, run.usage) == ("completed", 1, {"rows": 5, "emails": 0, "money": {"usd": 2_500}})


def test_a_turn_that_was_taken_over_leaves_its_successors_share_alone(stack, work):
    def take_over():
        stack.advance(timedelta(minutes=8))
        stack.settle()

    work.deploy(emails=8, per="month")
    stack.faults.run_after(take_over, nth=3, service="sesv2")
    work.run()
    assert (work.run().status, len(stack.emails)) == ("paused", 8)


def test_a_shared_allowance_costs_each_later_turn_one_write(stack, work):
    work.loop = {"page_size": 1}
    work.deploy(rows=100, emails=100, per="day")
    run = work.run()
    writes = [call for call in stack.calls if call.operation == "PutItem" and "allowance#" in str(call.params)]
    # The first turn reserves rows and emails apart, and the last closes its share.
    assert (run.status, len(writes)) == ("completed", 6 + 2)


def test_a_turn_alone_in_a_ledger_reads_it_once_and_tops_up_its_figures_together(stack, work):
    work.deploy(rows=14, emails=14, per="day")
    assert work.run().status == "completed"
    calls = [call.operation for call in stack.calls if "allowance#" in str(call.params)]
    # It reserves rows, then emails, then more of both, and closes its share.
    assert calls == ["GetItem", *["PutItem"] * 4]


def test_a_turn_heeds_what_another_run_has_used_since_it_last_wrote_the_ledger(stack, work):
    work.deploy(emails=10, per="month", overlap="allow")
    stack.faults.run_before(lambda: stack.fire("work", stack.now - timedelta(hours=1)), nth=1, service="sesv2")
    work.run()
    assert (sorted(run.status for run in stack.runs("work")), len(stack.emails)) == (["completed", "paused"], 10)


def test_the_share_of_a_run_that_was_cancelled_between_turns_is_not_lost(stack, work):
    work.loop = {"page_size": 2}
    work.deploy(emails=8, per="month")
    stack.fire("work")
    stack.cancel("work")
    stack.advance(60)
    assert (work.run().status, len(stack.emails)) == ("completed", 8)
    assert (work.run().status, len(stack.emails)) == ("paused", 8)


def test_limits_with_no_shared_allowance_cost_no_call(stack, work):
    def calls(**limits):
        work.deploy(**limits)
        before = len(stack.calls)
        work.run()
        return len(stack.calls) - before

    calls()
    assert calls(rows=6, emails=6, money={"usd": 1}) == calls()


@pytest.mark.parametrize(
    "given",
    [
        {"rows": -1},
        {"emails": 1.5},
        {"emails": True},
        {"money": 500},
        {"money": {"dollars": 1}},
        {"growth": 0.5},
        {"per": "week"},
    ],
)
def test_a_limit_that_makes_no_sense_is_refused(given):
    with pytest.raises(SetupError, match=next(iter(given))):
        Limits(**given)


def test_limits_must_be_a_limits():
    for declare in (job, App):
        with pytest.raises(SetupError, match="Give a Limits"):
            declare(limits={"rows": 5})
