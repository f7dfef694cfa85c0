"""Support staff ask: was she charged?"""

import pytest
from playwright.sync_api import expect

from gym import NO_FUNDS

pytestmark = pytest.mark.browser


def test_a_decline_a_charge_and_a_persons_word_read_as_one_story(gym, stack, page, inspect):
    gym.join("ana", card=NO_FUNDS)
    gym.run()
    gym.join("ana")
    stack.advance(3600)
    stack.faults.lose_answer(service="sesv2")
    gym.run()
    stack.client.settle("renew", row="ana", happened=True, by="Bo", why="She forwarded it")

    page.keyboard.press("/")
    page.keyboard.type("cus_ana\n")

    expect(page.get_by_role("region", name="Totals")).to_contain_text("Charged 49.00 USD")
    story = page.locator(".timeline")
    for said in ("Declined: insufficient funds", "Email sent", "Confirmed as sent, by Bo: She forwarded it"):
        expect(story).to_contain_text(said)
    expect(page.get_by_role("heading", name="What Find cannot see")).to_be_visible()
    inspect("story")
    story.get_by_role("link", name="renew").first.click()
    page.goto(f"{page.url}/effects")
    expect(page.get_by_role("table")).to_contain_text("Charged 49.00 USD")
    inspect("story-of-a-run")
