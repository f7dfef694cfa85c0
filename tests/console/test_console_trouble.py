"""Trouble stays in view until it is mended or dismissed, and a backfill can be followed and cancelled."""

from datetime import timedelta
from functools import partial

import pytest
from helpers.gym import DECLINED, NO_FUNDS

import scenes
from eachturn import Cron, job
from eachturn.console._paging import by_number


def needs(stack):
    return stack.client.overview().jobs[0].needs


def bury(gym):
    """Runs the job, with no rows, more often than a listing reads."""
    for _ in range(20):
        gym.run(data={"plan": "none"})


def test_failed_runs_are_grouped_by_cause_and_kept_until_each_is_mended_or_dismissed(gym, stack, console):
    gym.join("ana", "bo", card=NO_FUNDS)
    first = gym.run()
    gym.join("cy", card=DECLINED)
    second = gym.run()
    bury(gym)

    assert [(one.text, one.runs) for one in needs(stack)] == [
        ("4 cards declined: insufficient funds, in 2 runs.", (second.run, first.run)),
        ("1 card declined: the bank gave no reason.", (second.run,)),
    ]
    assert "renew · 4 cards declined: insufficient funds, in 2 runs." in console.get("/").text

    stack.client.dismiss("renew", second.run, rows=["ana"])
    assert needs(stack)[0].text == "3 cards declined: insufficient funds, in 2 runs."
    console.send(console.get(console.get("/").link("Dismiss these rows")).form())
    assert [one.runs for one in needs(stack)] == [(first.run,), (second.run,)]
    stack.client.dismiss("renew", second.run, causes=needs(stack)[1].causes[second.run])
    assert [one.runs for one in needs(stack)] == [(first.run,)]

    gym.join("ana", "bo", "cy")
    stack.retry_failed("renew", run=first.run, force=True)
    stack.settle()
    # The retry's rows have missed the second step, until a new run goes through it.
    assert [one.code for one in needs(stack)] == ["MISSED_STEPS"]
    gym.run()
    stack.advance(timedelta(minutes=2))
    stack.sweep()
    bury(gym)
    assert needs(stack) == ()


def test_the_worst_comes_first(gym, stack):
    gym.join("ana", card=NO_FUNDS)
    gym.join("bo")
    stack.faults.lose_answer(service="sesv2")
    gym.run()

    assert [one.code for one in needs(stack)] == ["UNSETTLED", "FAILED_ROWS", "FAILED_ROWS"]


def test_the_latest_run_is_not_a_trial_or_a_skipped_firing(gym, stack):
    gym.join("ana", "bo")
    whole = stack.client.start("renew")
    stack.advance(1)
    stack.fire("renew")
    stack.settle()
    stack.advance(1)
    stack.client.start("renew", rows=["ana"])
    stack.settle()

    (listed,) = stack.client.overview().jobs
    assert (listed.recent, listed.last.run) == (("completed", "skipped", "completed"), whole.run)


def test_an_organisation_with_no_rows_is_not_a_success(gym, console):
    gym.join("ana", org="north")
    gym.run(org="nroth")

    overview = console.get("/")
    assert "no rows" in overview.text
    assert 'data-status="completed"' not in overview.html
    assert (
        "No row matched for the organisation nroth"
        in console.get("/jobs/renew/runs/" + gym.stack.run("renew").run).text
    )


def test_jobs_says_that_a_run_found_no_rows(gym, cli):
    gym.run(org="nroth")
    assert "no rows" in cli("jobs").stdout


def test_a_paused_schedule_says_since_when_and_what_it_has_missed(gym, stack, console):
    paused = stack.client.schedules.pause("renew")
    stack.advance(timedelta(days=3))

    now = stack.client.schedules.get("renew")
    assert (paused.missed, now.missed, (stack.now - now.paused_since).days) == (0, 3, 3)
    assert "3 runs missed" in console.get("/").text
    assert "3 of 3 scheduled runs never ran" in console.get(console.get("/jobs/renew").link("Backfill")).text


def test_a_missed_first_run_leads_to_its_backfill(gym, stack, console):
    stack.sweep()
    stack.advance(timedelta(hours=22))
    stack.sweep()

    (need,) = stack.client.overview("renew").jobs[0].needs
    assert ("--force" in need.command, "no other system has done that work" in need.text) == (True, True)
    assert "1 of 1 scheduled run" in console.get(console.get("/").link("Backfill")).text


@pytest.fixture
def backfilling(club, stack):
    """A backfill of three days, whose second run has done one row of two. Returns the first day."""
    club.join("ana", "bo")
    club.define(club.mail, declare=job(schedule=Cron("0 2 * * *")), page_size=1)
    start = stack.now.date() - timedelta(days=2)
    stack.client.backfill("dues", start)
    while len(club.mailed) < 3:
        stack.take_turn()
    return start


@pytest.mark.parametrize("seen_on", ["/", "/jobs/dues"])
def test_cancelling_a_backfill_asks_first_and_lets_its_run_finish(club, stack, console, backfilling, seen_on):
    page = console.get(seen_on)
    assert "Backfill: 1 of 3 scheduled runs done" in page.text

    question = console.get(page.link("Cancel the backfill"))
    assert "Dropped 1 run not yet begun" in question.text
    console.send(question.form(), stop="")
    stack.settle()
    assert (club.mailed, [run.status for run in stack.runs()]) == (["ana", "ana", "bo", "bo"], ["completed"] * 2)


@pytest.mark.parametrize(("options", "status"), [([], "completed"), (["--force"], "cancelled")])
def test_the_command_line_stops_a_backfills_run_only_when_told_to(stack, cli, backfilling, options, status):
    assert cli("backfill", "dues", "--cancel", *options).exit_code == 0
    stack.settle()
    assert [run.status for run in stack.runs()] == ["completed", status]


def test_a_firing_that_was_cancelled_part_way_is_offered_again(club, stack, console, backfilling):
    cut = stack.client.get_backfill("dues").current
    console.send(console.get("/jobs/dues/backfill/cancel").form(), stop=cut)
    stack.settle()

    listed = console.get("/jobs/dues/backfill", start=str(backfilling))
    assert "1 of 3 scheduled runs never ran, and 1 was cancelled part-way" in listed.text
    offer = console.get("/jobs/dues/backfill", start=str(backfilling), again="yes")
    assert "had done 1 row. Any of those that still match will be emailed or charged again" in offer.text
    console.send(offer.form(), force="on")
    stack.settle()
    stack.client.backfill("dues", backfilling, again=True)
    stack.settle()

    assert club.mailed == ["ana"] * 4 + ["bo"] * 3
    assert stack.client.get("dues", cut).status == "cancelled"


def test_a_notice_that_was_not_sent_is_listed_until_it_is_dismissed(stack, console):
    stack.define(job(notify=["completed"])(lambda data, ctx: None), name="audit")
    stack.faults.refuse("MessageRejected", message="Address is not verified.", operation="SendEmail", times=None)
    untold = stack.run_to_end("audit")
    stack.faults.clear()
    for _ in range(20):
        stack.run_to_end("audit")
    [need] = stack.client.overview("audit").jobs[0].needs
    assert (need.code, need.run) == ("NOT_TOLD", untold.run)

    question = console.get(console.get("/").link("Dismiss"))
    assert "will never be sent" in question.text
    assert "Stopped trying to tell the owner" in console.send(question.form()).text
    stack.advance(timedelta(hours=1))
    stack.sweep()
    assert (stack.client.overview("audit").jobs[0].needs, len(stack.notices)) == ((), 20)


def test_a_stopped_run_is_listed_by_its_cause_and_not_its_code(stack, console):
    scenes.stopped(stack)
    assert "close_books · A run stopped. The ledger is closed." in console.get("/").text


def test_a_retry_for_one_cause_names_it_in_words(gym, stack, console):
    gym.join("ana", card=NO_FUNDS)
    gym.join("bo", card=DECLINED)
    run = gym.run()
    causes = stack.client.explain("renew", run.run).causes
    (cause,) = [one.id for one in causes if one.decline_code == "insufficient_funds"]
    text = console.get(scenes.path_of(stack.client.retry_failed("renew", run.run, causes=[cause]))).text
    assert "Only for Rows that failed with “Declined: insufficient funds”" in text
    assert cause not in text


def test_a_long_backfill_lists_every_scheduled_run(stack, console):
    scenes.nightly(stack)
    start = (stack.now - timedelta(days=125)).date()
    page = console.get("/jobs/tidy/backfill", start=str(start), end=str(start + timedelta(days=119)), page="2")
    assert "101 to 120 of 120 scheduled runs" in console.get(page.link("Next scheduled runs")).text


def test_find_pages_and_totals_the_whole_story(gym, console, monkeypatch):
    monkeypatch.setattr("eachturn.console._find.by_number", partial(by_number, size=1))
    gym.join("ana")
    gym.run()
    gym.run()
    story = gym.stack.client.find("ana")
    pages = [console.get("/find", q="ana")]
    while following := pages[-1].link("Next results"):
        pages.append(console.get(following))
    assert len(pages) == len(story.found) > 1
    for number, (page, found) in enumerate(zip(pages, story.found, strict=True), 1):
        assert f"{number} to {number} of {len(pages)} results" in page.text
        assert (found.headline in page.text, story.totals[0].text in page.text) == (True, True)
