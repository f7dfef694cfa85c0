"""Runs that the first release left unfinished carry on under this one, and repeat no email or payment.

That release kept no journal, so all that protects these runs is that each key it stored is still found.
"""

import json
import os
from collections import Counter
from datetime import datetime
from pathlib import Path

import pytest
import upgraded
from upgraded import EFFECTS, PEOPLE

SCENES = {
    path.stem: json.loads(path.read_text())
    for path in (Path(__file__).parents[1] / "data/format_1/upgrade").glob("*.json")
}
# The scenes that end with an email in doubt, and how many of bo's effects were made by then.
STUCK = {"email_claimed": 1, "email_sent": 2, "keyed_email_sent": 4, "email_in_doubt": 2}
DAY = 86_400


class Upgraded:
    """A scene, put into a stack that runs this release."""

    def __init__(self, stack, name):
        self._stack, self._scene = stack, SCENES[name]
        self.job = self._scene["RunsTable"][0]["job"]["S"]
        upgraded.deploy(stack)
        stack.advance(max(0, (datetime.fromisoformat(self._scene["now"]) - stack.now).total_seconds()))
        for table in ("RunsTable", "LogTable", "people"):
            for item in self._scene[table]:
                stack.client("dynamodb").put_item(TableName=stack.table_name(table), Item=item)
        for nudge in self._scene["nudges"]:
            queue = os.environ["EACHTURN_QUEUE_URL"]
            stack.client("sqs").send_message(QueueUrl=queue, MessageBody=nudge["body"], DelaySeconds=nudge["delay"])

    @property
    def run(self):
        """The newest that is no lane."""
        return [run for run in self._stack.runs() if run.lane is None][-1]

    @property
    def failures(self):
        return {failure.uid: failure.code for failure in self.run.failures}

    @property
    def made(self):
        """Each effect, before the upgrade or after. Stripe takes one payment for a key, however often it is asked."""
        asked = {call.key: call.params["description"] for call in self._stack.stripe.calls if call.status == 200}
        emailed = self._scene["emailed"] + [email.subject for email in self._stack.emails]
        return Counter([*emailed, *(self._scene["paid"] | asked).values()])

    def everything(self, bos=None):
        """What an unbroken run makes, with only the first `bos` of bo's effects."""
        of_rows = [f"{uid} {effect}" for uid in PEOPLE for effect in EFFECTS[: bos if uid == "bo" else None]]
        return Counter(of_rows + (["setup", "begun", "ended"] if self.job == "each" else []))

    def carry_on(self):
        if self.run.status == "paused":
            self._stack.resume(self.job)
        self._stack.settle()
        assert (self._stack.errors, self._stack.dead_letters) == ([], [])

    def mend_and_retry(self, **fields):
        rows = [row for row in self._stack.rows("people") if row.uid in self.failures]
        self._stack.fill("people", [row | upgraded.person(row.uid) for row in rows])
        self._stack.retry_failed(self.job, **fields)
        self.carry_on()

    def assert_finished(self):
        assert (self.run.status, self.failures) == ("completed", {})
        assert self.made == self.everything()
        assert [(row.status, row.fees) for row in self._stack.rows("people")] == [("served", 1)] * len(PEOPLE)


@pytest.mark.parametrize(
    "name",
    [
        "payment_claimed",
        "payment_made",
        "keyed_payment_made",
        "payment_made_in_a_block",
        "payment_made_outside_the_loop",
        "all_made_but_the_last_write",
        "rows_leave_the_filter",
        "second_page",
        "paused",
        "threads",
        "lanes",
        "each_in",
        "iterable",
        "positions",
        "retry_killed",
    ],
)
def test_a_run_killed_in_mid_page_makes_each_effect_once(stack, name):
    old = Upgraded(stack, name)
    old.carry_on()
    old.assert_finished()


@pytest.mark.parametrize("name", ["payment_made", "threads", "lanes", "iterable"])
@pytest.mark.parametrize("call", [{"service": "stripe"}, {"operation": "UpdateItem", "table": "people"}], ids=str)
def test_it_does_so_when_this_release_is_killed_too(stack, name, call):
    old = Upgraded(stack, name)
    kill = stack.faults.kill_after(where=lambda made: made.uid == "bo", **call)
    old.carry_on()
    assert kill.hits
    old.assert_finished()


@pytest.mark.parametrize("name", STUCK)
def test_an_email_in_doubt_stays_listed_and_no_retry_sends_it(stack, name):
    old = Upgraded(stack, name)
    for step in (old.carry_on, old.mend_and_retry):
        step()
        assert old.failures == {"bo": "EMAIL_IN_DOUBT"}
        assert [entry.row for entry in stack.status(old.job).unsettled_emails] == ["bo"]
        assert old.made == old.everything(bos=STUCK[name])


def test_resend_in_doubt_finishes_a_row_whose_email_was_only_claimed(stack):
    old = Upgraded(stack, "email_claimed")
    old.carry_on()
    old.mend_and_retry(resend_in_doubt=True)
    old.assert_finished()


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("payment_in_doubt", "STRIPE_IN_DOUBT"),
        ("keyed_payment_in_doubt", "STRIPE_IN_DOUBT"),
        ("partial_after_paying", "EMAIL_BAD_ADDRESS"),
        ("partial_after_a_decline", "card_declined"),
        ("partial_in_lanes", "EMAIL_BAD_ADDRESS"),
    ],
)
def test_retry_failed_finishes_a_partial_run_and_repeats_nothing(stack, name, code):
    old = Upgraded(stack, name)
    assert old.failures == {"bo": code}
    old.mend_and_retry()
    old.assert_finished()


def test_a_row_that_fails_again_is_finished_by_a_second_retry(stack):
    old = Upgraded(stack, "partial_after_paying")
    stack.retry_failed(old.job)
    old.carry_on()
    assert old.failures == {"bo": "EMAIL_BAD_ADDRESS"}
    old.mend_and_retry()
    old.assert_finished()


@pytest.mark.parametrize(("name", "made"), [("payment_made", 1), ("keyed_payment_made", 3)])
def test_a_payment_in_doubt_is_not_asked_for_once_stripe_has_forgotten_its_key(stack, name, made):
    old = Upgraded(stack, name)
    stack.advance(2 * DAY)
    for step in (old.carry_on, old.mend_and_retry):
        step()
        assert old.failures == {"bo": "STRIPE_IN_DOUBT"}
        assert [call for call in stack.stripe.calls if call.params["description"].startswith("bo")] == []
        assert old.made == old.everything(bos=made)
