"""A run's page while it moves, once it has been cut off, after a pause, and after a retry."""

import pytest
from playwright.sync_api import expect

from gym import NO_FUNDS
from scenes import path_of

pytestmark = pytest.mark.browser


def test_a_run_that_was_cut_off_says_so_and_a_retried_one_leads_with_its_firing(gym, stack, page, inspect):
    gym.join(*(f"m{n}" for n in range(6)))
    gym.join("bo", card=NO_FUNDS)
    gym.after_charge = lambda member: stack.advance(0.3)
    stack.faults.kill_after(4, service="stripe")
    stack.fire("renew")
    run = stack.run("renew")
    page.goto(path_of(run))
    expect(page.locator("#progress")).to_contain_text("left")

    stack.advance(40)
    expect(page.locator("#stall")).to_contain_text("it is taken up again at about")
    expect(page.locator("#progress")).not_to_contain_text("left")
    inspect("run-stalled")

    stack.settle()
    gym.join("bo")
    stack.retry_failed("renew")
    stack.settle()
    page.reload()
    expect(page.locator("#done")).to_have_text("7")
    expect(page.locator("#firing")).to_contain_text("7 done, 1 of them on retry")
    inspect("run-retried")
    page.get_by_role("link", name="All failed rows").click()
    expect(page.get_by_role("row", name="bo")).to_contain_text("done on retry")
    inspect("failures-retried")


def test_pause_stops_the_charges_within_a_second(gym, stack, page):
    gym.join(*(f"m{n}" for n in range(6)))

    def press_pause(member):
        if not stack.emails:
            page.goto(path_of(stack.run("renew")))
            page.get_by_role("button", name="Pause").click()
            expect(page.locator("#requested")).to_contain_text("No new row starts")
        stack.advance(0.6)

    gym.after_charge = press_pause
    gym.run()

    expect(page.locator("h1")).to_contain_text("paused")
    assert len(stack.emails) <= 2
    assert stack.stripe.money == {"usd": 4900 * len(stack.emails)}
