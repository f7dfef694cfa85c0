"""One time zone on a page, and what a screen reader is told."""

import pytest
from playwright.sync_api import expect

from scenes import path_of

pytestmark = pytest.mark.browser


def test_a_waiting_run_is_told_in_one_zone_and_its_end_is_announced(stack, gym, page, inspect):
    bugs = ["The ledger is closed. Ask Bo to open it. Then send retry_failed."]

    @stack.define
    def post(data, ctx):
        for bug in bugs:
            raise ValueError(bug)

    stack.run_now("post")
    stack.take_turn()
    page.goto(path_of(stack.run("post")))
    expect(page.locator("#advice")).to_contain_text("It goes on by itself at")
    assert "Times are in Asia/Tokyo" in page.locator("body").inner_text()
    assert "UTC" not in page.locator("main").text_content()
    expect(page.locator("#error .developer p")).to_have_text(
        "The ledger is closed. Ask Bo to open it. Then press Retry."
    )
    inspect("waiting-run")

    page.get_by_role("link", name="Resume").focus()
    expect(page.locator("[aria-live]")).to_be_empty()
    bugs.clear()
    stack.settle()
    expect(page.locator("[aria-live]")).to_have_text("completed")
    expect(page.locator("#actions")).to_be_focused()
