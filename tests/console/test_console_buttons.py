"""A button does what its question said, or nothing."""

from dataclasses import dataclass
from datetime import date
from decimal import Decimal

import pytest

import scenes
from eachturn import Cron, job
from eachturn.errors import Refused
from gym import DECLINED, NO_FUNDS
from scenes import path_of


@pytest.fixture
def declined(gym):
    """A run with two causes of one code, whose cards have all been replaced since."""
    gym.join("ana", "bo", card=NO_FUNDS)
    gym.join("cy", card=DECLINED)
    run = gym.run()
    gym.join("ana", "bo", "cy")
    return run


def recipients(stack):
    return sorted(email.recipients[0].partition("@")[0] for email in stack.emails)


def test_retry_beside_a_cause_takes_only_that_cause(declined, stack, console):
    question = console.get(console.get(path_of(declined)).link("Retry…"))
    assert "Retry 2 rows?" in question.text
    assert "(insufficient funds)" in question.text
    console.send(question.form())
    stack.settle()
    assert recipients(stack) == ["ana", "bo"]


def test_a_retry_is_refused_once_the_count_that_was_shown_is_out_of_date(declined, stack):
    shown = stack.client.impact("retry_failed", "renew")
    stack.client.dismiss("renew", rows=["cy"])
    with pytest.raises(Refused) as refused:
        stack.client.retry_failed("renew", state=shown.state)
    assert (refused.value.code, len(stack.runs("renew"))) == ("RUN_CHANGED", 1)


def test_a_stale_answer_leads_back_to_its_run_and_says_what_changed(declined, stack, console):
    question = console.get(f"{path_of(declined)}/retry")
    stack.client.dismiss("renew", rows=["cy"], by="Dee")
    page = console.send(question.form())
    assert page.response.url.raw_path.decode() == path_of(declined)
    assert "Nothing was done. Dee has dismissed failed rows of this run" in page.text
    assert len(stack.runs("renew")) == 1


def test_the_count_includes_the_rest_of_a_batch_that_has_acted(gym, stack):
    @stack.define
    def announce(data, ctx):
        def post(members):
            ctx.sdk.once("post", lambda: None)
            raise ValueError("The board is full.")

        ctx.job.each("members", {"state": "due"}, post, batch_size=3)

    gym.join("ana", "bo", "cy")
    stack.run_to_end("announce")
    impact = stack.client.impact("retry_failed", "announce", rows=["ana"], estimate=True)
    assert (impact.rows, impact.batch_mates) == (3, 2)


def test_back_and_then_start_leads_to_the_first_run(gym, stack, console, open_console):
    gym.join("ana")
    preview = console.get("/jobs/renew/preview")
    question = console.get(preview.link("Run for all"))
    first = console.send(question.form()).response.url
    stack.settle()
    gym.join("ana")
    back, further_back = console.get(str(question.response.url)), console.get(str(preview.response.url))
    elsewhere = open_console()
    elsewhere.http.cookies = console.http.cookies
    resent = elsewhere.send(question.form(), why="Again")
    for page in (back, console.get(further_back.link("Run for all")), resent):
        assert (page.response.url, "already been started" in page.text) == (first, True)
    assert len(stack.runs("renew")) == 1

    console.send(console.get(console.get("/jobs/renew/preview").link("Run for all")).form())
    assert len(stack.runs("renew")) == 2


def test_a_start_asks_again_if_another_run_has_covered_its_rows_meanwhile(gym, stack, console):
    gym.join("ana")
    question = console.get("/jobs/renew/start")
    gym.run()
    again = console.send(question.form())
    assert (again.status, "Start another run" in again.text, len(stack.runs("renew"))) == (409, True, 1)


def test_a_preview_has_the_schedules_parameters_and_says_what_it_has_not_seen(gym, console):
    gym.join("ana")
    gym.join("bo", plan="yearly")
    page = console.get("/jobs/renew/preview")
    assert ("ana@example.com" in page.text, "bo@example.com" in page.text) == (True, False)
    assert "Step suspend found 0 rows as things are now. In a real run it comes after step charge" in page.text
    assert "plan monthly" in console.get(page.link("Plan the whole run")).text
    assert "at least 1 row" in console.get(page.link("Run for all")).text


@dataclass
class Reminder:
    days: int
    plans: list[str]
    since: date
    fee: Decimal
    share: float
    is_firm: bool


def test_typed_fields_are_filled_in_from_the_schedule(stack, console):
    params = Reminder(3, ["a", "b"], date(2027, 1, 1), Decimal("1.50"), 0.25, is_firm=False)
    given, schedule = [], Cron("0 6 * * *", params=params)
    stack.define(job(params=Reminder, schedule=schedule)(lambda data, ctx: given.append(data)), name="remind")
    console.get("/jobs/remind/preview")
    assert given == [params]


def test_an_answer_about_one_attempt_does_not_settle_a_later_one(gym, stack, console):
    gym.join("ana", state="lapsed")
    stack.faults.lose_answer(operation="SendEmail")
    gym.run()
    question = console.get(console.get("/unsettled").link("Check"))
    stack.faults.lose_answer(operation="SendEmail")
    stack.retry_failed("renew", resend_in_doubt=True)
    stack.settle()
    assert "It has been tried again since you were asked." in console.send(question.form(), happened="no").text
    assert len(stack.client.unsettled()) == 1


def test_a_schedule_that_is_not_the_one_shown_is_not_turned_on(stack, console):
    scenes.nightly(stack)
    stack.client.schedules.pause("tidy")
    question = console.get("/jobs/tidy/schedule/on")
    stack.define(job(schedule=Cron("* * * * *", enabled=False))(lambda data, ctx: None), name="tidy")
    assert (console.send(question.form()).status, stack.client.schedules.get("tidy").paused) == (409, True)
