"""Starting, steering, mending and settling from the console."""

import re
from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest
from pydantic import BaseModel, Field

import scenes
from eachturn import Cron, job
from invoicing import fill
from scenes import Statement, path_of

BROKEN = {"row-1": ("NO_ADDRESS", "No address."), "row-2": ("NO_ADDRESS", "No address."), "row-3": ("LARGE", "Large.")}
PERIOD = {"p.period": "2027-01-01"}


def history(stack, run):
    return [(one.what, one.by, one.note) for one in stack.client.explain(run.job, run.run).history if one.by]


def errors(page):
    return dict(re.findall(r'class="error" id="field-(\S+)-error">([^<]*)', page.html))


def test_a_preview_shows_each_email_and_sends_none(stack, console):
    scenes.statements(stack)
    page = console.get("/jobs/send_statements/preview", **PERIOD)
    frames = [attrs["srcdoc"] for tag, attrs in page.tags if tag == "iframe"]
    assert [re.search(r"INV-\d+", frame)[0] for frame in frames] == ["INV-000001", "INV-000002", "INV-000003"]
    assert "Invoice INV-000001 for $57.13 is still open." in page.text
    assert (stack.emails, stack.runs()) == ([], [])


def test_a_preview_sums_the_payments_and_lists_the_writes(stack, console):
    stack.fill("orders", fill.orders(2))
    text = console.get("/jobs/bill_orders/preview").text
    assert "Payment intents 151.39 USD" in text
    assert "update orders uid order-000001 status billed" in text
    assert stack.stripe.payments == []


def test_a_start_asks_first_with_the_stack_and_the_rows_and_records_who(stack, console):
    given = scenes.statements(stack)
    typed = PERIOD | {"p.days": "30", "p.tone": "firm", "p.copy_to": "007\r\nb\r\n", "p.urgent": "true"}
    question = console.get(console.get("/jobs/send_statements/preview", **typed).link("Run for all"))
    assert "Stack shop-production" in question.text
    assert "The preview found 3 rows." in question.text
    assert stack.runs() == []

    console.send(question.form(), why="Month end")
    stack.settle()
    assert given[-1] == Statement(date(2027, 1, 1), 30, "firm", ["007", "b"], True)
    assert len(stack.emails) == 3
    assert history(stack, stack.run("send_statements")) == [("started", "ana@example.com", "Month end")]


def test_a_preview_that_was_cut_short_does_not_pass_for_all_the_rows(stack, console):
    scenes.statements(stack, rows=11)
    page = console.get("/jobs/send_statements/preview", **PERIOD)
    assert "found at least 10 rows" in console.get(page.link("Run for all")).text
    assert "found 11 rows" in console.get(console.get(page.link("Preview 25")).link("Run for all")).text


def test_a_run_for_a_few_rows_reaches_only_those(stack, console):
    scenes.statements(stack)
    start = "/jobs/send_statements/start"
    unticked = console.get(start, **PERIOD, some="yes").text
    assert ("No row was ticked" in unticked, "Run for a few rows first" in unticked) == (True, True)
    question = console.get(start, **PERIOD, some="yes", row=["invoice-000001", "invoice-000003"])
    assert "for 2 rows?" in question.text
    console.send(question.form())
    stack.settle()
    assert [email.subject for email in stack.emails] == ["Statement INV-000001", "Statement INV-000003"]


@dataclass
class Limit:
    amount: Decimal
    days: int = 1


@dataclass
class Nested:
    limit: Limit
    weights: dict[str, int] | None = None


class Checked(BaseModel):
    days: int = Field(ge=1)
    share: float = Field(le=1)


@pytest.mark.parametrize(
    ("params", "typed", "expected"),
    [
        (Statement, {}, {"p.period": "This is required."}),
        (Statement, PERIOD | {"p.days": "soon"}, {"p.days": "Expected a whole number, got text."}),
        (
            Nested,
            {"p.limit.amount": "1.50", "p.limit.days": "1.5"},
            {"p.limit.days": "Expected a whole number"},
        ),
        (
            Nested,
            {"p.limit.amount": "1", "p.weights": '{"a": "b"}'},
            {"p.weights": "Expected a whole number"},
        ),
        (Nested, {"p.limit.amount": "1", "p.weights": "{"}, {"p.weights": "This is not JSON"}),
        (Checked, {"p.days": "0", "p.share": "2"}, {"p.days": "Input should be gr", "p.share": "Input should be less"}),
        (Checked, {"p.share": "2", "org": "a\x00"}, {"p.days": "This is req", "p.share": "Input", "org": "&#39;a"}),
        (
            Statement,
            {"p.period": "25/12/2026", "p.days": "soon", "p.tone": "rude"},
            {"p.period": "Give a date, such as 2026-12-25.", "p.days": "Expected a whole", "p.tone": "Invalid"},
        ),
        (Statement, {"p.days": "soon"}, {"p.period": "This is required.", "p.days": "Expected a whole number"}),
        (
            Nested,
            {"p.limit.amount": "NaN", "p.limit.days": "x", "p.weights": "{"},
            {"p.limit.amount": "Expected a finite", "p.limit.days": "Expected a whole", "p.weights": "This is not"},
        ),
        (None, {"data": "NaN"}, {"data": "This is not JSON"}),
        (None, {"rows": "\n".join(map(str, range(26)))}, {"rows": "That is 26 rows."}),
    ],
)
def test_an_error_is_shown_beside_its_field(stack, console, params, typed, expected):
    stack.define(job(params=params)(lambda data, ctx: None), name="typed")
    page = console.post("/jobs/typed/start", **typed)
    assert {name: said[: len(expected.get(name, ""))] for name, said in errors(page).items()} == expected
    assert (page.status, stack.runs()) == (422, [])


def offered(page):
    links = [name for name in ("Resume", "Cancel", "Retry") if page.link(name)]
    return ["Pause"] * bool(page.form("/pause")) + links


def test_pause_resume_and_cancel_are_offered_only_when_they_apply(stack, console):
    run, done = scenes.halfway(stack)
    page = console.get(path_of(run))
    assert offered(page) == ["Pause", "Cancel"]
    page = console.send(page.form("/pause"))
    assert (offered(page), stack.run("crawl").status) == (["Resume", "Cancel"], "paused")

    question = console.get(page.link("Resume"))
    assert f"{len(done)} handled, and {10 - len(done)} rows to go" in question.text
    page = console.send(console.get(console.send(question.form()).link("Cancel")).form(), why="Wrong day")
    assert (offered(page), stack.run("crawl").status) == (["Resume"], "cancelled")

    question = console.get(page.link("Resume"))
    assert console.send(question.form()).status == 409
    console.send(question.form(), force="on")
    stack.settle()
    assert (offered(console.get(path_of(run))), done) == ([], list(range(10)))
    assert [what for what, *_ in history(stack, run)] == ["paused", "resumed", "cancelled", "resumed with force"]


def test_a_stopped_run_shows_its_error_and_can_be_resumed(stack, console):
    run, bugs = scenes.stopped(stack)
    page = console.get(path_of(run))
    assert "LEDGER_CLOSED The ledger is closed." in page.text
    bugs.clear()
    console.send(console.get(page.link("Resume")).form())
    stack.settle()
    assert stack.run("close_books").status == "completed"


def test_one_cause_is_retried_and_the_rest_dismissed(stack, console):
    broken = dict(BROKEN)
    run, done = scenes.failing(stack, broken)
    broken.clear()
    question = console.get(console.get(path_of(run)).link("Retry…"))
    assert "2 rows of the 3 that failed Cause No address." in question.text
    assert "for 2 of its 2 rows" in console.get(question.link("Preview")).text
    done.clear()

    retry = console.send(question.form()).response.url.raw_path.decode()
    stack.settle()
    assert done == ["row-1", "row-2"]
    assert offered(console.get(path_of(run))) == []
    page = console.send(console.get(console.get(retry).link("Dismiss all")).form())
    assert "They have all been dismissed" in page.text
    assert "Needs a person Nothing." in console.get("/").text


def test_ticking_no_row_retries_none(stack, console):
    run, _ = scenes.failing(stack, BROKEN)
    page = console.get(f"{path_of(run)}/retry", some="yes")
    assert (page.response.url.path.endswith("/failures"), page.form()) == (True, None)
    assert "Nothing was done, since 0 rows were ticked." in page.text


def test_a_retry_after_a_newer_run_needs_a_second_yes(stack, console):
    run, _ = scenes.failing(stack, BROKEN)
    stack.run_to_end("post")
    question = console.get(f"{path_of(run)}/retry")
    assert "could be emailed or billed again" in question.text
    assert (console.send(question.form()).status, len(stack.runs("post"))) == (409, 2)
    assert (console.send(question.form(), force="on").status, len(stack.runs("post"))) == (200, 3)


def test_a_payment_in_doubt_is_looked_up_settled_and_finished_without_a_second_charge(stack, console):
    scenes.payment_in_doubt(stack)
    page = console.get(console.get("/").link("Check"))
    assert "57.13 USD" in page.text
    key = re.search(r"idempotency key (\S+)", page.text)[1]
    assert key == stack.stripe.calls[0].key
    assert page.link("Open Stripe") == "https://dashboard.stripe.com/logs"

    form = console.get(page.link("Check")).form()
    assert console.send(form).status == 422
    assert "cannot be what" in errors(console.send(form, happened="yes", id="pi_unknown"))["id"]
    page = console.send(form, happened="yes", id=stack.stripe.payments[0].id)
    assert "Confirmed as done, by ana@example.com." in page.text

    console.send(console.get(page.link("Retry 1")).form())
    stack.settle()
    assert (len(stack.stripe.payments), [one.status for one in stack.rows("orders")]) == (2, ["billed", "billed"])
    assert "Nothing needs checking" in console.get("/unsettled").text


def charge_and_fail(stack):
    """Runs `bill`, whose one order is charged and then fails on its address."""

    @stack.define
    def bill(data, ctx):
        def one(order):
            params = {"amount": int(order["amount_cents"]), "currency": "usd", "payment_method": "pm_card_visa"}
            ctx.sdk.stripe("payments").v1.payment_intents.create(params | {"confirm": True})
            ctx.sdk.send_email("billing", to=order["email"], subject="Receipt", body="Thank you.")

        ctx.job.each("orders", {"status": "unbilled"}, one)

    stack.fill("orders", [fill.orders(1)[0] | {"email": "ana at example.com"}])
    return stack.run_to_end("bill")


def test_an_unfinished_row_stays_listed_until_it_is_released(stack, console):
    charge_and_fail(stack)

    def answer(happened):
        return console.send(console.get(console.get("/unsettled").link("Check")).form(), happened=happened).text

    assert "It did happen" in answer("no")
    question = console.get(console.get("/unsettled").link("Check")).text
    words = ["This customer will not be charged again", "Go to the run, to retry it", "and charge them again"]
    assert sorted(words, key=question.index) == words
    assert "Confirmed as done" in answer("yes")
    assert "Released." in answer("release")
    assert "Nothing needs checking" in console.get("/unsettled").text


def test_an_email_in_doubt_is_sent_again_only_if_that_is_ticked(stack, console):
    stack.fill("invoices", fill.invoices(6))
    stack.faults.lose_answer(operation="SendEmail")
    question = console.get(path_of(stack.run_to_end("remind_overdue")) + "/retry")
    assert "1 email or call may then arrive twice" in question.text
    retry = console.send(question.form()).response.url.raw_path.decode()
    stack.settle()
    assert len(stack.emails) == 6
    console.send(console.get(f"{retry}/retry").form(), resend_in_doubt="on")
    stack.settle()
    assert len(stack.emails) == 7


def test_a_schedule_is_paused_at_once_and_turned_on_after_a_question(stack, console, caplog):
    caplog.set_level("INFO", "eachturn.console")
    scenes.nightly(stack)
    page = console.send(console.get("/jobs/tidy").form("/off"))
    question = console.get(page.link("Turn on"))
    assert stack.client.schedules.get("tidy").paused
    console.send(question.form())
    assert not stack.client.schedules.get("tidy").paused
    assert "schedule.resumed job='tidy' by='ana@example.com'" in caplog.messages


def test_the_question_before_a_start_names_a_recent_run_with_the_same_parameters(stack, console):
    scenes.statements(stack)
    run = stack.run_to_end("send_statements", data={"period": "2027-01-01"})
    assert console.get("/jobs/send_statements/start", **PERIOD).link("A run started") == path_of(run)
    assert not console.get("/jobs/send_statements/start", **{"p.period": "2027-02-01"}).link("A run started")


def test_a_backfill_lists_its_firings_and_runs_the_missing_ones(stack, console):
    scenes.nightly(stack)
    stack.run_to_end("tidy", scheduled_time="2027-01-02T02:30:00Z")
    path = "/jobs/tidy/backfill"
    assert errors(console.get(path, start="soon")) == {"start": "Give a date, such as 2026-12-25."}
    assert "before it starts" in console.get(path, start="2027-01-03", end="2027-01-01").text
    plan = console.get(path, start="2027-01-01", end="2027-01-03")
    assert "2 of 3 scheduled runs never ran" in plan.text
    assert len(stack.runs("tidy")) == 1
    assert "2 runs of tidy, 1 of them from before its first run, which was for 2027-01-02 02:30 UTC" in plan.text
    unticked = console.send(plan.form())
    assert (unticked.status, "Nothing was started" in unticked.text, len(stack.runs("tidy"))) == (422, True, 1)
    assert "The backfill of 2 runs has begun." in console.send(unticked.form(), force="on").text
    stack.settle()
    assert sorted(run.window_start[:10] for run in stack.runs("tidy")) == ["2027-01-01", "2027-01-02", "2027-01-03"]


def test_a_backfill_can_be_cancelled(stack, console):
    stack.define(job(schedule=Cron("0 1 * * *"))(lambda data, ctx: None), name="tidy")
    console.send(console.get("/jobs/tidy/backfill", start="2027-01-01").form(), force="on")
    question = console.get(console.get("/jobs/tidy/backfill").link("Cancel the backfill"))
    assert "3 runs dropped" in console.send(question.form()).text
    stack.settle()
    assert [run.status for run in stack.runs("tidy")] == ["cancelled"]


def test_a_retry_asks_about_a_changed_call_only_if_a_row_failed_on_one(stack, console):
    question = console.get(path_of(charge_and_fail(stack)) + "/retry")
    assert "It is the same one" not in question.text
    stack.fill("orders", [stack.rows("orders")[0] | {"amount_cents": 700}])
    console.send(question.form())
    stack.settle()
    question = console.get(path_of(stack.run("bill")) + "/retry")
    assert "It is the same one" in question.text
    assert "taking what had changed as the same" in console.send(question.form(), changed="same").text


def test_missed_steps_are_shown_and_can_be_gone_on_without(stack, console):
    @stack.define
    def bill(data, ctx):
        def mail(order):
            ctx.sdk.send_email("billing", to=order["email"], subject="Receipt", body="Thank you.")
            ctx.sdk.update("orders", order, {"status": "billed"})

        ctx.job.each("orders", {"status": "unbilled"}, mail, name="bill")
        ctx.job.each("orders", {"status": "billed"}, lambda order: None, name="ship")

    stack.define(job(after="bill")(lambda data, ctx: None), name="report")
    stack.fill("orders", [fill.orders(1)[0] | {"email": "bad"}])
    stack.run_to_end("bill")
    stack.fill("orders", [fill.orders(1)[0] | {"email": "ana@example.com"}])
    retry = stack.retry_failed("bill")
    stack.settle()
    page = console.get(path_of(retry))
    assert ("These steps have missed rows: ship" in page.text, stack.runs("report")) == (True, [])
    page = console.send(console.get(page.link("Go on without")).form())
    stack.settle()
    assert (page.link("Go on without"), len(stack.runs("report"))) == (None, 1)
