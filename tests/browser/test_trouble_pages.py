"""The person on call reads what needs them, and cancels a backfill from the overview."""

from datetime import timedelta

import pytest
from helpers.gym import NO_FUNDS
from playwright.sync_api import expect

pytestmark = pytest.mark.browser


def test_trouble_is_grouped_and_a_backfill_is_cancelled_where_it_is_seen(gym, stack, page, inspect):
    gym.join("ana", "bo", card=NO_FUNDS)
    gym.run()
    gym.run()
    stack.client.schedules.pause("renew")
    stack.advance(timedelta(days=3))
    stack.client.backfill("renew", stack.now - timedelta(days=3))
    stack.take_turn()

    page.goto("/")
    expect(page.get_by_text("6 cards declined: insufficient funds, in 3 runs.")).to_be_visible()
    expect(page.get_by_text("Backfill: 1 of 3 scheduled runs done")).to_be_visible()
    page.get_by_text("3 runs", exact=True).click()
    inspect("trouble")
    page.get_by_role("link", name="Cancel the backfill").click()
    inspect("cancel-backfill")
    page.get_by_role("button", name="Cancel the backfill").click()
    expect(page.get_by_text("Its present run is cancelled too.")).to_be_visible()
