"""From a preview to a run, back again, and on to its failed rows."""

import pytest
from playwright.sync_api import expect

from gym import DECLINED, NO_FUNDS

pytestmark = pytest.mark.browser


def test_back_starts_no_second_run_and_each_question_says_what_it_takes(gym, stack, page, inspect):
    gym.join("ana")
    gym.join("bo", "cy", card=NO_FUNDS)
    gym.join("dee", card=DECLINED)
    page.goto("/jobs/renew/preview")
    expect(page.locator("#unseen")).to_contain_text("Step suspend")
    inspect("preview-unseen")
    page.get_by_role("link", name="Run for all rows").click()
    page.get_by_role("button", name="Start the run").click()
    page.wait_for_url("**/runs/**")
    gym.after_charge = lambda member: 1 / 0
    stack.settle()

    page.go_back()
    expect(page.get_by_text("That run has already been started")).to_be_visible()
    assert len(stack.runs("renew")) == 1
    page.get_by_role("link", name="Retry…").first.click()
    expect(page.locator("h1")).to_have_text("Retry 2 rows?")
    inspect("retry-a-cause")

    page.goto("/unsettled")
    page.locator(".doubt").get_by_role("link", name="Check").click()
    expect(page.locator("form .note")).to_contain_text("This customer will not be charged again")
    inspect("settle-unfinished")
