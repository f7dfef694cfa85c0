"""`approve` and `reject` for a run that is paused at a limit or after a canary, and what people are told of it."""

import json
import shlex
from datetime import timedelta
from pathlib import Path

import pytest

from eachturn import BadEvent, Limits, Refused, Usage, job


@pytest.fixture
def paused(stack, club):
    """Starts `dues` for four members, 9.00 USD and an email each, and returns its report once it is at rest."""

    def start(loop=None, **options):
        club.join("ana", "bo", "cy", "di")
        club.define(declare=job(**options), **loop or {})
        stack.client.start("dues", by="Ana")
        return settled(stack)

    return start


def settled(stack):
    stack.settle()
    return stack.client.get("dues")


def refused(code, call, *arguments, **options):
    with pytest.raises(Refused) as raised:
        call(*arguments, **options)
    assert raised.value.code == code
    return str(raised.value)


@pytest.mark.parametrize("loop", [{}, {"lanes": 2}], ids=["alone", "lanes"])
def test_an_approval_carries_the_run_on_to_the_stated_limit_and_is_recorded(stack, club, paused, loop):
    first = paused(loop, limits=Limits(emails=1))
    stack.client.approve(first, limits=Limits(emails=3), by="Bo", why="New members")
    second = settled(stack)
    assert (len(club.mailed), second.limits, second.approval.least) == (3, ("3 emails",), 4)
    stack.client.approve(second, limits=Limits(emails=4))
    assert (settled(stack).status, club.mailed) == ("completed", ["ana", "bo", "cy", "di"])
    assert ("approved, up to 3 emails", "Bo", "New members") in [
        (one.what, one.by, one.note) for one in stack.client.explain("dues").history
    ]
    assert club.told == ["dues reached a limit"] * 2


def test_a_repeated_or_late_answer_changes_nothing(stack, club, paused):
    canary = paused(canary=1, limits=Limits(emails=2))
    stack.client.approve(canary)
    refused("WRONG_STATUS", stack.client.approve, canary)
    at_limit = settled(stack)
    refused("STALE_APPROVAL", stack.client.approve, canary, limits=Limits(emails=9))
    refused("STALE_APPROVAL", stack.client.reject, canary)
    assert (settled(stack).approval, len(club.mailed)) == (at_limit.approval, 2)


@pytest.mark.parametrize("limits", [None, Limits(money={"usd": 2_699}), Limits(money={"eur": 9_999}, emails=9)])
def test_an_approval_must_state_a_limit_with_room(stack, paused, limits):
    run = paused(limits=Limits(money={"usd": 2_000}))
    assert "at least 27.00 USD" in refused("LIMIT_TOO_LOW", stack.client.approve, run, limits=limits)


@pytest.mark.parametrize("limits", [{"email": 5}, {"emails": -1}, {"per": "day"}, {"money": 5}, [5]])
def test_limits_that_make_no_sense_are_refused(stack, limits):
    with pytest.raises(BadEvent, match="`limits`"):
        stack.invoke({"action": "approve", "job": "dues", "pause": "0", "limits": limits})


def test_a_rejected_run_ends_and_undoing_that_approves_nothing(stack, club, paused):
    run = stack.client.reject(paused(canary=1), by="Bo", why="Wrong text")
    last = stack.client.explain("dues").history[-1]
    assert (run.status, run.approval, last.what, last.by) == ("cancelled", None, "rejected", "Bo")
    stack.client.resume(run, force=True)
    assert (settled(stack).approval.reason, len(club.mailed)) == ("canary", 1)


def test_a_resume_is_refused_with_the_command_until_a_deploy_makes_room(stack, club, paused):
    run = paused(limits=Limits(emails=1))
    said = refused("NEEDS_APPROVAL", stack.client.resume, run, force=True)
    assert f"eachturn approve dues {run.run} --pause {run.approval.pause} --emails N" in said
    assert stack.client.allowed_actions(run).actions == {"approve", "reject", "cancel"}
    club.define(declare=job(limits=Limits(emails=4)))
    stack.client.resume(run)
    assert settled(stack).status == "completed"


def test_a_resume_is_offered_and_accepted_once_the_limits_day_is_over(stack, club, paused):
    run = paused(limits=Limits(emails=2, per="day"))
    refused("NEEDS_APPROVAL", stack.client.resume, run)
    stack.advance(timedelta(days=1).total_seconds())
    assert stack.client.explain(run).next[0].action == "resume"
    stack.client.resume(run)
    assert settled(stack).status == "completed"


def test_the_notice_has_the_figures_and_a_command_that_works_whatever_notify_says(stack, club, paused, cli):
    club.join("old")
    club.run()
    run = paused(limits=Limits(money={"usd": 2_000}), notify=())
    [notice] = stack.notices
    for figures in ("the 20.00 USD", "2 emails, 18.00 USD", "usually has 1 row, 1 email, 9.00 USD"):
        assert figures in notice.text
    approve, _ = cli.suggested(notice.text)
    assert "--money is 'usd=N'" in cli(*approve).stderr
    approve = shlex.split(shlex.join(approve).replace("usd=N", "usd=3600"))
    done = cli(*approve)
    assert (done.exit_code, "The new limit: 36.00 USD" in done.stderr) == (0, True)
    shown = cli("show", "dues", run.run).stdout
    assert "Used: 4 rows, 4 emails, 36.00 USD\nMoney is what the job asked to move." in shown
    assert "\nLimits: 36.00 USD" in shown
    assert "does not wait for approval" in cli(*approve).stderr


def test_the_command_line_answers_only_a_pause_that_was_seen(stack, club, paused, cli):
    run = paused(canary=1)
    for words in (["approve", "dues"], ["approve", "dues", "--yes"], ["reject", "dues", "--pause", "other"]):
        assert cli(*words).exit_code == 2
    assert "after its first 1 row" in cli("approve", "dues", typed="n").stderr
    assert settled(stack).approval == run.approval
    assert "waits for approval" in cli("jobs").stdout
    assert f"show dues {run.run}" in cli("unsettled").stdout
    assert cli.json("show", "dues")["waits_for"]["pause"] == stack.status("dues").pause_id
    assert cli("reject", "dues", typed="y").exit_code == 0
    assert settled(stack).status == "cancelled"


@pytest.mark.parametrize(("action", "status"), [("approve", "queued"), ("reject", "cancelled")])
def test_the_sample_events_answer_a_pause_once_it_is_filled_in(stack, paused, action, status):
    pause = paused(limits=Limits(emails=1)).approval.pause
    event = json.loads((Path(__file__).parents[2] / f"events/{action}.json").read_text()) | {"job": "dues"}
    with pytest.raises(BadEvent, match="another pause"):
        stack.invoke(event)
    assert stack.invoke(event | {"pause": pause}).status == status


def test_a_firings_usage_has_its_lanes_and_retries(stack, club):
    club.join("ana", "bo")
    club.decline("cy")
    first = club.run(lanes=2)
    club.join("cy")
    club.send("retry_failed", changed="new")
    report = stack.client.get("dues", first.run)
    assert (report.usage, report.firing_usage) == (Usage(3, 2, {"usd": 1_800}), Usage(3, 3, {"usd": 2_700}))


def test_a_run_behind_one_that_waits_for_approval_is_not_stuck(stack, club, paused):
    paused(canary=1, overlap="queue")
    stack.client.start("dues")
    stack.advance(3 * 3_600)
    stack.sweep()
    assert club.told == ["dues needs approval"]


def test_a_cancelled_retry_that_is_resumed_as_another_starts_does_not_run_beside_it(stack, club):
    club.decline("ana")
    club.run(declare=job(overlap="allow", limits=Limits(emails=1)))
    first = stack.client.cancel(stack.client.retry_failed("dues"))
    stack.faults.run_before(lambda: stack.client.resume(first, force=True), operation="TransactWriteItems")
    with pytest.raises(Refused, match="replaced by the retry"):
        stack.client.retry_failed("dues")
    assert [run.status for run in stack.runs("dues")] == ["partial", "queued"]


@pytest.mark.parametrize("fault", ["kill_before", "kill_after", "lose_answer"])
def test_lanes_that_reach_a_limit_tell_the_owner_once_when_the_pause_meets_a_fault(stack, club, fault):
    def pauses_the_parent(call):
        item = call.params["Item"] if call.operation == "PutItem" else {}
        return "S" in item.get("pause_id", {}) and "#lane" not in item["run"]["S"]

    club.join("ana", "bo", "cy")
    club.define(declare=job(limits=Limits(emails=2)), lanes=2)
    struck = getattr(stack.faults, fault)(where=pauses_the_parent)
    stack.client.start("dues")
    stack.settle()
    stack.advance(3_600)
    stack.sweep()
    stack.settle()
    assert (len(struck.hits), stack.client.get("dues").status, len(club.mailed), len(club.told)) == (1, "paused", 2, 1)
