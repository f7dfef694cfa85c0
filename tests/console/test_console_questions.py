"""A question says what its answer will do, and a page says what it leaves out."""

import pytest

import scenes
from eachturn import Cron, job
from eachturn.console import User
from invoicing import fill
from scenes import path_of


def mailing(stack, uids, **declared):
    @stack.define
    @job(**declared)
    def greet(data, ctx):
        def send(uid):
            ctx.sdk.send_email("billing", to=f"{uid.replace(' ', '_')}@example.com", subject="Hello", body="Hello")

        mine = uids[:1] if ctx.job.org else uids
        ctx.job.each_in(lambda at: ((uid, n) for n, uid in enumerate(mine, 1) if n > (at or 0)), send, key=str)


def paused(stack):
    run, _ = scenes.halfway(stack)
    stack.client.pause("crawl", run.run)
    stack.drain()
    stack.advance(5)
    return run


def test_a_resume_counts_only_its_step_and_says_so(stack, console):
    assert "to go in this step. Any later step" in console.get(path_of(paused(stack)) + "/resume").text


def test_a_start_names_the_run_in_its_way_which_the_overview_then_still_shows(stack, console):
    run = paused(stack)
    question = console.get("/jobs/crawl/start")
    assert "Another run is still paused" in question.text
    assert question.link("Another run") == path_of(run)
    assert "skipped" in console.send(question.form()).text
    assert "crawl On demand paused" in console.get("/").text


def test_a_start_for_all_does_not_go_by_one_organisations_run(stack, console):
    mailing(stack, ["ann", "bo", "cy"])
    stack.run_to_end("greet")
    stack.advance(5)
    stack.run_to_end("greet", org="acme")
    assert "Its last run had 3 rows" in console.get("/jobs/greet/start").text
    assert "Its last run had 1 row" in console.get("/jobs/greet/start", org="acme").text


def test_a_start_names_the_jobs_that_follow_unless_it_is_for_chosen_rows(stack, console):
    mailing(stack, ["ann"], after="remind_overdue")
    assert "with no failed row left open, greet will run too." in console.get("/jobs/remind_overdue/start").text
    assert "greet" not in console.get("/jobs/remind_overdue/start", row="invoice-000001").text


def test_a_ticked_row_keeps_the_space_in_its_uid(stack, console):
    mailing(stack, ["ann", "ann "])
    ticks = [attrs for _, attrs in console.get("/jobs/greet/preview").tags if attrs.get("type") == "checkbox"]
    console.send(console.get("/jobs/greet/start", some="yes", **{ticks[1]["name"]: ticks[1]["value"]}).form())
    stack.drain()
    assert stack.recipients == ["ann_@example.com"]
    assert "ann_@example.com" in console.get("/find", q="ann ").text
    assert "Hello" in console.get("/find", q=" ann_@example.com ").text


def test_a_retry_counts_the_doubts_of_the_ticked_rows(stack, console):
    mailing(stack, ["ann", "bo"])
    stack.faults.lose_answer(service="sesv2", times=2)
    retry = path_of(stack.run_to_end("greet")) + "/retry"
    assert "2 emails or calls may then arrive twice" in console.get(retry).text
    assert "1 email or call may then arrive twice" in console.get(retry, row="bo").text


def test_a_doubt_is_not_offered_for_settling_while_that_would_be_refused(stack, console):
    stack.fill("invoices", fill.invoices(3))

    @stack.define
    def greet(data, ctx):
        def send(row):
            ctx.sdk.send_email("billing", to=row["billing_email"], subject="Hello", body="Hello")

        ctx.job.each("invoices", {}, send, page_size=1)

    stack.faults.lose_answer(service="sesv2")
    stack.run_now("greet", wait=False)
    stack.take_turn()
    effects = path_of(stack.run("greet")) + "/effects"
    assert "needs checking" in console.get(effects).text
    assert console.get(effects).link("Check") is None
    stack.drain()
    assert console.get(effects).link("Check")


def test_a_payment_in_doubt_shows_its_amount_and_both_of_stripes_logs(stack, console):
    scenes.payment_in_doubt(stack)
    page = console.get("/unsettled")
    assert "57.13 USD" in page.text
    assert page.link("test mode") == "https://dashboard.stripe.com/test/logs"


def test_a_preview_sums_refunds_and_counts_those_with_no_amount(stack, console):
    @stack.define
    def refund(data, ctx):
        for n, amount in enumerate([{"amount": 200}, {"amount": 1_000}, {}]):
            ctx.sdk.stripe("payments").v1.refunds.create({"payment_intent": f"pi_{n}", **amount})

    assert "Refunds 1,200 in the smallest unit and 1 call with no amount" in console.get("/jobs/refund/preview").text


@pytest.mark.parametrize("path", ["/", "/find?q=ann"])
def test_someone_held_to_an_organisation_is_told_that_runs_for_all_are_not_shown(open_console, path):
    assert "A run for all organisations may" in open_console(User("ana", org="acme")).get(path).text
    assert "A run for all organisations may" not in open_console().get(path).text


def test_organisations_schedules_are_counted_and_can_be_paused_by_an_admin(stack, open_console):
    mailing(stack, ["ann"])
    for n in range(12):
        stack.client.schedules.put("greet", Cron("0 7 * * *"), org=f"org-{n}")
    admin, tenant = open_console(), open_console(User("ana", org="org-1"))
    assert "greet 12 schedules for organisations" in admin.get("/").text
    page = admin.get("/jobs/greet")
    assert "1 to 10 of 12 schedules for organisations" in page.text
    for last in admin.get(page.link("Next schedules")), admin.get("/jobs/greet", schedules="9"):
        assert "11 to 12 of 12 schedules for organisations" in last.text
        listed = [form.fields["org"][0] for form in page.forms + last.forms if "org" in form.fields]
        assert sorted(listed) == sorted(f"org-{n}" for n in range(12))
    admin.send(form := page.form("/off"))
    assert stack.client.schedules.get("greet", org=form.fields["org"][0]).paused
    assert "for organisations" not in tenant.get("/").text + tenant.get("/jobs/greet").text
    assert tenant.get("/jobs/greet").text.count("Every day") == 1


def test_cancelling_a_stopped_run_does_not_promise_to_finish_a_row(stack, console):
    run, _ = scenes.stopped(stack)
    question = console.get(f"{path_of(run)}/cancel").text
    assert "The run ends where it is. Its remaining rows, and any later steps, are left unhandled." in question
    assert "is finished" not in question
