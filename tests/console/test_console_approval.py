"""Approving and rejecting in the console."""

import pytest

from eachturn import Limits, job
from eachturn.console import User


@pytest.fixture
def waiting(stack, club):
    """Starts `dues` for three members, 9.00 USD and an email each, and returns its page's path once it is at rest."""

    def start(**options):
        club.join("ana", "bo", "cy")
        club.define(declare=job(**options))
        run = stack.client.start("dues", by="ana@example.com")
        stack.settle()
        return f"/jobs/dues/runs/{run.run}"

    return start


def status(stack):
    stack.settle()
    return stack.client.get("dues").status


def test_a_limit_is_raised_in_ordinary_money_and_only_by_the_form(stack, console, waiting):
    path = waiting(limits=Limits(money={"usd": 1_000}))
    page = console.get(path)
    assert "The next 9.00 USD would pass its limit of 10.00 USD. So far: " in page.text
    assert ("Limits 10.00 USD" in page.text, page.link("Resume")) == (True, None)
    assert "needs approval" in console.get("/").text
    assert console.get("/unsettled").link("A run of dues") == path
    form = console.get(page.link("Approve")).form("/approve")
    question = console.get(f"{path}/approve", limit="27", pause=form.fields["pause"][0])
    assert "for real. The run goes on, and pauses again before the total would pass the new limit" in question.text
    assert not any(word in page.text + question.text for word in ("--", "Limits(", "smallest unit"))
    for typed in ("", "17.99", "27,00", "27.001", "1e9", "-30"):
        assert "at least 18.00 USD" in console.send(form, limit=typed).text
    assert status(stack) == "paused"
    console.send(form, limit="1,027.50", why="Checked")
    assert status(stack) == "completed"
    page = console.get(path).text
    assert ("Emails 3 Money asked for 27.00 USD" in page, "Limits 1,027.50 USD" in page) == (True, True)
    assert "by ana@example.com" in page.partition("Approved, up to 1,027.50 USD")[2]


@pytest.mark.parametrize("action", ["approve", "reject"])
def test_a_question_about_an_earlier_pause_answers_nothing(stack, console, waiting, action):
    form = console.get(f"{waiting(canary=1, limits=Limits(emails=2))}/{action}").form(action)
    stack.client.approve(stack.client.get("dues"))
    stack.settle()
    said = console.send(form, limit="9").text
    assert ("Nothing was done." in said, "waits for a new approval" in said, status(stack)) == (True, True, "paused")


def test_rejecting_ends_the_run_and_a_reader_may_not_answer(stack, console, open_console, waiting):
    path, reader = waiting(canary=1), open_console(User("cy", read_only=True))
    question = console.get(f"{path}/reject")
    assert reader.get(path).link("Approve") is None
    assert reader.post(f"{path}/approve", pause=question.form("reject").fields["pause"]).status == 403
    assert "It was not approved." in console.send(question.form("reject")).text
    assert status(stack) == "cancelled"
    assert "Resuming does not approve it." in console.get(f"{path}/resume").text


def test_the_signed_in_starter_cannot_be_the_second_person(stack, console, open_console, waiting):
    path = waiting(approval="second_person")
    question = console.get(f"{path}/approve")
    assert "may use up to 4 rows, 4 emails, 29.70 USD" in question.text
    assert console.get(question.link("See the plan")).status == 200
    assert "requires another person" in console.send(question.form("approve"), by="bo").text
    assert status(stack) == "paused"
    colleague = open_console(User("bo@example.com"))
    colleague.send(colleague.get(f"{path}/approve").form("approve"))
    assert status(stack) == "completed"
