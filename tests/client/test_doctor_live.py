"""Will it work on real AWS? Here the built-in job goes through the emulated stack."""

from datetime import timedelta

import pytest

from eachturn._client.connection import Connection


@pytest.fixture
def account(club, stack, cli, monkeypatch):
    """While `doctor` waits, the stack does what AWS would, but for the parts that a test takes out of this set."""
    working, bounced = {"schedules", "queue", "sweep", "events"}, []

    def sleep(_, seconds):
        stack.advance(10)
        if "schedules" in working and not stack.runs():
            stack.run_until(timedelta(seconds=10))
        while "queue" in working and stack.take_turn():
            pass
        if "sweep" in working:
            stack.sweep()
        for email in stack.emails[len(bounced) :] if "events" in working else ():
            bounced.append(stack.deliver_ses_event(email, "Bounce", bounceType="Permanent"))

    cli.takes_turns = False
    stack.sweep()
    monkeypatch.setattr(Connection, "sleep", sleep)
    return working


def verdicts(cli):
    return {
        one["check"][6:]: (one["status"], one["detail"])
        for one in cli.json("doctor", "--live")
        if "live" in one["check"]
    }


def test_a_sound_stack_passes_and_is_left_as_it_was(club, stack, cli, account):
    club.join("ana")

    assert [status for status, _ in verdicts(cli).values()] == ["ok"] * 4

    (run,) = stack.runs()
    assert (run.trigger, run.turns, run.status) == ("schedule", 20, "completed")
    assert (stack.recipients, stack.notices) == (["bounce@simulator.amazonses.com"], [])
    assert [call for call in stack.calls if "members" in call.tables] == []
    assert (stack.client.schedules.list(), stack.client.overview().jobs) == ([], ())


@pytest.mark.parametrize(
    ("missing", "check", "named"),
    [
        ({"schedules"}, "schedule", "SchedulerRole"),
        ({"schedules", "queue"}, "turns", "TurnQueue"),
        ({"schedules", "sweep"}, "sweep", "sweep's schedule"),
        ({"events"}, "email", "ConfigurationSetEvents"),
    ],
)
def test_it_names_what_is_missing_and_leaves_nothing_going(stack, cli, account, missing, check, named):
    account -= missing

    status, detail = verdicts(cli)[check]

    assert (status, named in detail, stack.client.schedules.list()) == ("problem", True, [])
    assert all(run.ended_at or run.request == "cancel" for run in stack.runs())


def test_without_a_schedule_group_it_proves_all_but_the_schedule(cli, account):
    del cli.outputs["ScheduleGroup"]

    found = verdicts(cli)

    assert [status for status, _ in found.values()] == ["warning", "ok", "ok", "ok"]
    assert "eachturn sync" in found["schedule"][1]
