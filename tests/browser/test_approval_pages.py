"""From a run's plan to its approval, and on past a limit."""

import pytest
from playwright.sync_api import expect

from eachturn import Limits, job

pytestmark = pytest.mark.browser


def test_a_plan_is_read_and_approved_and_a_limit_is_raised(stack, club, page, inspect):
    club.join("ana", "bo", "cy")
    club.define(declare=job(approval=True, limits=Limits(money={"usd": 2_000})))
    run = stack.client.start("dues", by="bo@example.com")
    stack.settle()
    page.goto(f"/jobs/dues/runs/{run.run}")
    inspect("waiting-for-approval")
    page.get_by_role("link", name="Approve").first.click()
    inspect("approve-plan")
    page.get_by_role("link", name="See the plan").click()
    expect(page.get_by_text("27.00 USD is past the limit of 20.00 USD")).to_be_visible()
    inspect("plan")
    page.go_back()
    page.get_by_role("button", name="Approve").click()
    page.wait_for_url(lambda url: "/approve" not in url)
    stack.settle()
    assert club.mailed == ["ana", "bo"]

    page.goto(f"/jobs/dues/runs/{run.run}/approve")
    inspect("approve-limit")
    page.locator("[name=limit]").fill("27")
    page.get_by_role("button", name="Approve").click()
    page.wait_for_url(lambda url: "/approve" not in url)
    stack.settle()
    assert club.mailed == ["ana", "bo", "cy"]
