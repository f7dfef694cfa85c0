"""What the command line says before it starts runs: a date that looks wrong, and rows that were just handled."""

from datetime import timedelta

import pytest

from eachturn import Cron, job
from eachturn.enumerators import sequence

NEXT_YEAR = "--window-start", "2028-01-04T09:00:00Z"
AGAIN = "may have covered the same rows"


@pytest.fixture(autouse=True)
def greet(stack):
    @stack.define
    @job(schedule=Cron("0 2 * * *"))
    def greet(data, ctx):
        def send(name):
            ctx.sdk.send_email("billing", to=f"{name}@example.com", subject="Hello", body="Hello")

        ctx.job.each_in(lambda cursor: sequence(["ana", "bo"], cursor=cursor), send, key=str)


@pytest.mark.parametrize("words", [("run", "--yes"), ("run", "--at", "2020-01-01T00:00:00Z"), ("try", "--live")])
def test_acting_now_for_a_future_date_needs_force(stack, cli, words):
    refused = cli(*words, "greet", *NEXT_YEAR)
    assert (refused.exit_code, stack.runs(), stack.emails) == (2, [], [])
    assert "as if it were 2028-01-04 09:00 UTC" in refused.stderr
    assert "add --force" in refused.stderr
    assert cli(*words, "greet", *NEXT_YEAR, "--force").exit_code == 0
    stack.settle()
    assert len(stack.emails) == 2


def test_a_past_date_a_dry_try_and_a_run_that_waits_need_no_force(stack, cli):
    assert cli("try", "greet", *NEXT_YEAR).exit_code == 0
    assert cli("run", "greet", *NEXT_YEAR, "--at", (stack.now + timedelta(days=1)).isoformat()).exit_code == 0
    assert stack.emails == []
    past = cli("run", "greet", "--window-start", "2026-01-04T09:00:00Z")
    assert (past.exit_code, AGAIN in past.stderr, len(stack.emails)) == (0, False, 2)


def test_a_backfill_from_before_the_first_run_says_how_many_firings_and_needs_force(stack, cli):
    december = "backfill", "greet", "--to", "2026-12-13", "--yes", "--from"
    assert "4 runs of greet, which has never run" in cli(*december, "2026-12-10").stderr
    stack.run_to_end("greet", scheduled_time="2026-12-12T02:00:00Z")
    refused = cli(*december, "2026-12-10")
    assert (refused.exit_code, len(stack.runs())) == (2, 1)
    assert "3 runs of greet, 2 of them from before its first run" in refused.stderr
    assert cli(*december, "2026-12-12").exit_code == cli(*december, "2026-12-10", "--force").exit_code == 0
    stack.settle()
    assert len(stack.runs()) == 4


def test_a_start_names_a_recent_run_over_the_same_rows_and_asks_on_a_terminal(stack, cli):
    first = stack.run_to_end("greet")
    declined = cli("run", "greet", typed="n\n")
    assert (declined.exit_code, f"Run {first.run} of greet" in declined.stderr, len(stack.runs())) == (2, True, 1)
    for agreed in (cli("run", "greet", typed="y\n"), cli("run", "greet", "--yes", typed=""), cli("run", "greet")):
        assert (agreed.exit_code, AGAIN in agreed.stderr) == (0, True)
    assert len(stack.runs()) == 4


def test_only_a_recent_run_with_the_same_organisation_parameters_and_rows_is_named(stack):
    def named(params=None, **which):
        found = stack.client.review_start("greet", params, **which).same_rows
        return found and found.run

    whole = stack.run_to_end("greet", data={"month": 1, "firm": False}, org="acme").run
    some = stack.client.wait(stack.client.start("greet", rows=["ana"])).run
    assert [named({"month": 1}, org="acme"), named(org="acme", rows=["bo"]), named(rows=["ana"])] == [
        whole,
        whole,
        some,
    ]
    assert [named({"month": 2}, org="acme"), named(org="zed"), named(), named(rows=["bo"])] == [None] * 4
    stack.advance(timedelta(days=32).total_seconds())
    assert named(org="acme") is None


def test_a_caller_who_may_only_invoke_can_start_a_run_and_is_still_stopped_at_a_future_date(stack, cli):
    cli.denied.add("Query")
    assert [cli("run", "greet", "--no-watch", *words).exit_code for words in (NEXT_YEAR, ())] == [2, 0]
