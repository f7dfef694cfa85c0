"""What the command line and the console show, read by a user's own program."""

import csv
import io
from dataclasses import dataclass

import pytest

from eachturn import InvalidParams, NotFound, Refused, job


@pytest.fixture
def run(club, stack):
    """Ana has paid, and Bo and Cy were declined."""
    club.join("ana")
    club.decline("bo", "cy")
    return stack.client.get("dues", club.run().run)


@pytest.mark.usefixtures("still_clock")
def test_a_run_is_watched_until_the_time_is_up(club, stack):
    club.join("ana", "bo")
    club.define(page_size=1)
    stack.fire("dues")

    assert [one.going for one in stack.client.watch("dues", timeout=2.5)] == [True] * 4
    stack.settle()
    assert [(one.status, one.firing["done"]) for one in stack.client.watch("dues")] == [("completed", 2)]


def test_the_client_and_the_command_line_give_one_csv(stack, cli, run):
    stack.client.dismiss(run, rows=["bo"])
    text = "".join(stack.client.failures_csv(run))

    assert cli("failures", "dues", "--csv").stdout == text
    assert {row["uid"]: row["dismissed"] for row in csv.DictReader(io.StringIO(text))} == {"bo": "yes", "cy": "no"}
    (cause,) = stack.client.explain(run).causes
    assert (cause.rows, cause.open_rows, cause.uid) == (2, 1, "cy")
    assert stack.client.failures_page(run, cause=cause.id).items == tuple(stack.client.failures(run))


def test_a_runs_effects_have_their_amounts_and_can_be_narrowed(stack, run):
    payments = stack.client.effects(run, kind="stripe").found

    assert {one.row: (one.status, one.amount) for one in payments} == {
        "ana": ("sent", "9.00 USD"),
        "bo": ("declined", "9.00 USD"),
        "cy": ("declined", "9.00 USD"),
    }
    assert [one.details["subject"] for one in stack.client.effects(run, to="ANA@").found] == ["Receipt"]
    first = stack.client.effects(run, limit=1)
    assert (len(first.found), first.truncated) == (1, True)


def test_an_action_is_counted_before_it_is_taken(club, stack, run):
    before = club.everything()

    assert stack.client.allowed_actions(run).actions == {"retry_failed", "dismiss"}
    some, every = stack.client.impact("dismiss", run, rows="bo"), stack.client.impact("dismiss", run)
    assert [(one.rows, one.leaves_none) for one in (some, every)] == [(1, False), (2, True)]
    for action, choice in [("retry_failed", {"rows": []}), ("retry_failed", {"codes": ["NONE"]}), ("pause", {})]:
        with pytest.raises(Refused):
            stack.client.impact(action, run, **choice)
    assert club.everything() == before


@pytest.mark.parametrize("method", ["effects", "explain", "failures_csv", "failures_page", "allowed_actions"])
def test_another_organisations_run_cannot_be_read(club, stack, method):
    club.decline("bo")
    club.define()
    run = stack.client.wait(stack.client.start("dues", org="acme"))

    with pytest.raises(NotFound):
        getattr(stack.client, method)(run, org="globex")


def test_parameters_are_checked_without_a_start(stack):
    @dataclass
    class Days:
        days: int

    stack.define(job(params=Days)(lambda params, ctx: None), name="usage")

    assert stack.client.describe("usage", {"days": 7}).params["required"] == ["days"]
    with pytest.raises(InvalidParams, match="days"):
        stack.client.describe("usage", {"days": "seven"})
    assert stack.client.job_names() == []
