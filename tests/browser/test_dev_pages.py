"""`eachturn dev` on a new app, in a process of its own."""

import pytest
from playwright.sync_api import expect

from dev_command import running
from local_shop import new_shop, shop  # noqa: F401

pytestmark = [pytest.mark.browser, pytest.mark.usefixtures("shop")]


@pytest.fixture
def server():
    with running() as pages:
        yield pages


def test_reading_the_first_email_and_using_the_controls(page, inspect):
    def go_to(name):
        page.get_by_role("link", name=name, exact=True).click()
        expect(page.get_by_role("heading", name=name, level=1)).to_be_visible()

    go_to("Inbox")
    page.get_by_role("link", name="Welcome, Ana").click()
    expect(page.get_by_role("link", name="Welcome, Ana")).to_have_attribute("aria-current", "true")
    inspect("inbox")
    go_to("Tables")
    expect(page.get_by_role("cell", name="ana@example.com")).to_be_visible()
    inspect("tables")
    go_to("Calls")
    inspect("calls")
    go_to("Controls")
    page.get_by_role("button", name="Take down Stripe").click()
    expect(page.get_by_role("button", name="Bring up Stripe")).to_be_visible()
    inspect("controls")


def test_the_open_email_stays_when_mail_arrives_and_a_tapped_one_comes_into_view(page):
    page.set_viewport_size({"width": 375, "height": 600})
    page.goto("/inbox")
    expect(page.locator(".picker a")).to_have_count(2)
    page.goto("/inbox")
    listed, open_email = page.locator(".picker a"), page.locator("article.email")
    count, reading = listed.count(), open_email.get_attribute("id")

    other = page.context.new_page()
    other.goto("/controls/seed")
    other.locator("main form button").click()
    other.goto("/jobs/welcome/start")
    other.locator("main form button").click()
    expect(listed).not_to_have_count(count)
    assert open_email.get_attribute("id") == reading

    listed.first.click()
    expect(open_email).not_to_have_attribute("id", reading)
    expect(open_email.get_by_role("heading")).to_be_in_viewport()
