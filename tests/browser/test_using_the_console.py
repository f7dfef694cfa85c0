"""What people do on each page."""

import re
from datetime import timedelta

import pytest
from playwright.sync_api import expect

import scenes
from invoicing import fill
from scenes import path_of

pytestmark = pytest.mark.browser


def link(page, name):
    return page.get_by_role("link", name=name).first


def button(page, name):
    return page.get_by_role("button", name=name)


def test_from_the_overview_to_a_cause_and_its_retry(stack, page, inspect):
    broken = {f"row-{n}": ("NO_ADDRESS", f"Customer {n} has no billing address.") for n in (1, 4, 5)}
    broken["row-2"] = "card_declined", "Your card was declined."
    _, done = scenes.failing(stack, broken, rows=12, name="post_invoices")
    scenes.stopped(stack)
    scenes.nightly(stack)
    stack.run_until(timedelta(days=3))
    scenes.halfway(stack)
    page.goto("/")
    expect(page.locator("#needs li")).to_contain_text(["stopped", "3 rows failed: no address", "1 card declined"])
    expect(page.locator("#needs li")).to_have_count(3)
    inspect("overview")

    link(page, "See the run of post_invoices").click()
    inspect("run")
    with page.expect_download() as download:
        link(page, "Download CSV").click()
    assert len(download.value.path().read_text().splitlines()) == 5

    page.locator("#causes li", has_text="NO_ADDRESS").get_by_role("link", name="Rows").click()
    page.get_by_label("Tick row-4").check()
    inspect("failures")
    broken.clear()
    button(page, "Retry the ticked rows").click()
    inspect("retry")
    done.clear()
    page.get_by_label("Reason").fill("The address is in now.")
    button(page, "Retry 1 row").dblclick()
    expect(page.locator("#history")).to_contain_text("by ana@example.com")
    stack.drain()
    expect(page.locator("h1")).to_contain_text("partial")
    assert (done, len(stack.runs("post_invoices"))) == (["row-4"], 2)


def test_reading_the_emails_and_then_running_for_a_few_rows(stack, page, inspect):
    scenes.statements(stack)
    page.goto("/jobs/send_statements")
    link(page, "Run now").click()
    page.get_by_label("period").fill("2027-01-01")
    page.get_by_label("days").fill("soon")
    page.keyboard.press("Enter")
    expect(page.get_by_label("days")).to_have_accessible_description(re.compile("Expected a whole number"))
    inspect("form")

    page.get_by_label("days").fill("14")
    page.keyboard.press("Enter")
    link(page, "Statement INV-000002").click()
    email = page.locator(".email:visible")
    heading = email.locator("iframe").content_frame.get_by_role("heading")
    expect(heading).to_have_css("color", "rgb(20, 90, 60)")
    inspect("preview")
    email.get_by_label("Text").check()
    expect(email.locator("pre:visible")).to_contain_text("Invoice INV-000002")

    page.get_by_label("invoice-000003").check()
    button(page, "Run for the ticked rows").click()
    expect(page.locator("h1")).to_have_text("Run send_statements for 2 rows?")
    inspect("start")
    button(page, "Start the run").dblclick()
    expect(page.locator("h1")).to_contain_text("queued")
    page.reload()
    stack.drain()
    expect(page.locator("#done")).to_have_text("2")
    assert [email.subject for email in stack.emails] == ["Statement INV-000001", "Statement INV-000003"]
    link(page, "Emails and calls").click()
    inspect("effects")


def test_a_jobs_runs_schedule_and_backfill(stack, page, inspect):
    scenes.nightly(stack)
    stack.run_until(timedelta(days=2))
    stack.advance(timedelta(days=2).total_seconds())
    page.goto("/jobs/tidy")
    button(page, "Pause").click()
    link(page, "Turn on").click()
    inspect("schedule")
    button(page, "Turn on").click()
    expect(page.get_by_role("status")).to_have_text("The schedule is on.")

    link(page, "Backfill").click()
    page.get_by_label("From").fill("2027-01-05")
    button(page, "List the runs").click()
    inspect("backfill")
    button(page, "Start 2 runs").click()
    expect(page.get_by_role("status")).to_contain_text("has begun")
    stack.settle()
    page.get_by_label("Status").select_option("completed")
    button(page, "Filter").click()
    expect(page.locator("#runs tbody tr")).to_have_count(4)
    assert "status=completed" in page.url


def test_a_jobs_charts(stack, page, inspect):
    for count in (3, 5, 4, 8):
        first, *others = fill.invoices(count)
        stack.fill("invoices", [first | {"billing_email": "nobody"} if count % 2 else first, *others])
        stack.run_to_end("remind_overdue")
        stack.advance(86_400)
    page.goto("/jobs/remind_overdue")
    expect(page.get_by_role("img", name="Rows done")).to_have_accessible_name(re.compile("2; 4; 5; 8$"))
    inspect("job")


def test_settling_a_payment_and_finding_its_customer_by_keyboard(stack, page, inspect):
    stack.fill("orders", fill.orders(2))
    page.goto("/jobs/bill_orders/preview")
    inspect("payments")
    scenes.payment_in_doubt(stack)
    link(page, "Needs checking").click()
    inspect("unsettled")
    link(page, "Check order-000001").click()
    page.get_by_role("radio", name="It happened").check()
    page.get_by_label("id, if it happened").fill(stack.stripe.payments[0].id)
    inspect("settle")
    page.keyboard.press("Enter")
    expect(page.get_by_role("status")).to_contain_text("Confirmed as done")

    page.wait_for_load_state()
    page.keyboard.press("/")
    page.keyboard.type("order-000001\n")
    expect(page.locator(".timeline")).to_contain_text("57.13 USD")
    inspect("find")


def test_watching_pausing_and_cancelling_a_run(stack, page, inspect):
    run, done = scenes.halfway(stack, rows=40)
    page.goto(path_of(run))
    inspect("running")
    stack.take_turn()
    expect(page.get_by_role("progressbar")).to_have_attribute("value", str(len(done) * 100 // 40))
    button(page, "Pause").click()
    link(page, "Resume").click()
    button(page, "Resume the run").click()
    link(page, "Cancel").click()
    button(page, "Cancel the run").click()
    expect(page.locator("h1")).to_contain_text("cancelled")
    expect(button(page, "Pause")).to_have_count(0)


def test_times_are_local_with_utc_at_hand(stack, page):
    run, _ = scenes.stopped(stack)
    page.goto(path_of(run))
    expect(page.locator("h1 time")).to_have_text("4 Jan, 18:00")
    button(page, "UTC").click()
    page.reload()
    expect(page.locator("h1 time")).to_have_text("4 Jan, 09:00 UTC")
