"""Plans in the console."""

import pytest
from helpers.plans import charge, email

from eachturn import Limits, job
from eachturn.console import User
from eachturn.enumerators import sequence


@pytest.fixture(autouse=True)
def bill(stack):
    @stack.define
    @job(limits=Limits(emails=1, money_per_row={"usd": 600}))
    def bill(data, ctx):
        ctx.job.each_in(
            lambda cursor: sequence([500, 600, 700], cursor=cursor),
            lambda n: charge(ctx, n) and email(ctx, f"b{n}"),
            key=str,
        )


def test_a_plan_is_made_from_the_jobs_page_and_read_in_plain_words(stack, console):
    question = console.get(console.get("/jobs/bill").link("Plan"))
    assert stack.queued == []
    page = console.send(question.form("/plan"))
    assert "Still adding up" in page.text
    stack.settle()
    page = console.get(page.response.url.path)
    assert "A run would email 2 people and charge 11.00 USD; the largest is 6.00, for row 600; 1 row" in page.text
    assert "2 emails is past the limit of 1 email" in page.text
    assert ("Money 11.00 USD" in page.text, "then declined" in page.text) == (True, True)
    assert "For b500" in page.text
    assert "retry_failed" not in page.text
    assert (stack.emails, page.form("/cancel")) == ([], None)


def test_only_those_who_may_make_changes_start_or_cancel_a_plan(stack, console, open_console):
    page = console.send(console.get("/jobs/bill/plan", filled="yes", data='{"n": 1}').form("/plan"))
    path, reader = page.response.url.path, open_console(User("Bo", read_only=True))
    assert (reader.get(path).status, reader.get(path).form("/cancel")) == (200, None)
    assert (reader.post("/jobs/bill/plan").status, reader.post(f"{path}/cancel").status) == (403, 403)
    assert open_console(User("Cy", org="other")).get(path).status == 404
    assert "The plan was cancelled" in console.send(page.form("/cancel")).text
