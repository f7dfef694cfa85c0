"""Telling the owner."""

import json
import os

import pytest

from eachturn import job


@pytest.fixture
def failing(stack):
    """A run that has failed three times, with its last try due."""
    stack.define(lambda data, ctx: ctx.job.attempt / 0, name="broken")
    stack.fire("broken")
    for wait in (61, 301):
        stack.advance(wait)
        stack.take_turn()
    stack.advance(901)
    assert (stack.run("broken").attempt, stack.notices) == (3, [])


def test_the_owner_is_told_once_with_the_error_and_an_event_that_resumes_the_run(stack, failing):
    stack.take_turn()
    stack.advance(86_400)
    stack.sweep()
    (notice,) = stack.notices
    assert notice.recipients == [os.environ["EACHTURN_OWNER_EMAIL"]]
    assert "broken stopped" in notice.subject
    assert "ZeroDivisionError: division by zero" in notice.text
    stack.define(lambda data, ctx: "mended", name="broken")
    stack.invoke(json.loads(notice.text.splitlines()[-1]))
    stack.settle()
    assert (stack.run("broken").result, len(stack.notices)) == ("mended", 1)


@pytest.mark.parametrize(
    ("fault", "match", "copies"),
    [
        ("kill_after", {"nth": 2, "operation": "PutItem"}, 1),
        ("lose_answer", {"nth": 3, "operation": "PutItem"}, 1),
        ("kill_before", {"operation": "SendEmail"}, 1),
        ("kill_after", {"operation": "SendEmail"}, 2),
        ("lose_answer", {"nth": 4, "operation": "PutItem"}, 1),
    ],
)
def test_a_notice_is_never_lost_and_repeats_only_after_a_crash(stack, failing, fault, match, copies):
    armed = getattr(stack.faults, fault)(**match)
    stack.settle()
    stack.advance(86_400)
    stack.sweep()
    assert armed.hits
    assert (len(stack.notices), stack.run("broken").notices) == (copies, [])


def test_neither_a_sweep_nor_an_action_repeats_a_notice_that_is_being_sent(stack, failing):
    race = stack.faults.run_before(lambda: (stack.sweep(), stack.cancel("broken")), operation="SendEmail")
    stack.take_turn()
    assert (len(race.hits), len(stack.notices)) == (1, 1)


def test_the_run_says_so_while_ses_refuses_its_notice(stack, failing):
    stack.faults.refuse("MessageRejected", message="Address is not verified.", operation="SendEmail", times=None)
    stack.take_turn()
    assert "Address is not verified." in stack.status("broken").notice_error
    stack.faults.clear()
    stack.advance(121)
    stack.sweep()
    assert (len(stack.notices), stack.run("broken").notice_error) == (1, None)


@pytest.mark.stack(env={"EACHTURN_OWNER_EMAIL": "nobody"})
def test_the_run_names_an_owners_address_that_cannot_be_used(stack, failing):
    stack.take_turn()
    assert "EACHTURN_OWNER_EMAIL" in stack.run("broken").notice_error


@pytest.mark.parametrize("notify", [(), ("partial",), ("skipped", "completed")])
def test_a_job_chooses_what_the_owner_hears_of(stack, notify):
    @stack.define
    @job(notify=notify)
    def divide(data, ctx):
        ctx.job.each_in(lambda after: [(data, "only")], lambda n: 1 / n)

    stack.run_now("divide", data=1, wait=False)
    for _ in range(2):
        assert stack.fire("divide", "2027-01-04T08:00:00Z", data=1).status == "skipped"
    stack.settle()
    assert stack.run_to_end("divide", data=0).status == "partial"
    assert tuple(notice.subject.split()[-1] for notice in stack.notices) == notify
    assert all("ZeroDivisionError" in notice.text for notice in stack.notices if "partial" in notice.subject)
