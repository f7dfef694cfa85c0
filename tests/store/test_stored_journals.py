"""Runs that release 0.2.0 left with a journal carry on under this one, and repeat and lose nothing.

If one of these fails, fix the code: users have such runs in their tables.
"""

import base64
import json
import os
from collections import Counter
from datetime import datetime
from pathlib import Path

import pytest

import journaled
import journaled_batches
from journaled import LETTERS, OUTSIDE_ACTS, PEOPLE, ROW_ACTS

FOLDER = Path(__file__).parents[1] / "data/format_1/journal"
DAY = 86_400
# Where each job acts outside its loop.
PLACES = {"headed": ["above"], "framed": ["above", "below"], "hooked": ["above", "below"]}
# The scenes that end with a call of bo's in doubt, the row's code, and how many of its calls were made by then.
IN_DOUBT = [
    ("sms_unanswered", "EFFECT_IN_DOUBT", 2),
    ("fax_unanswered", "EFFECT_IN_DOUBT", 3),
    ("receipt_unanswered", "EMAIL_IN_DOUBT", 4),
]


def read_scene(name):
    def decode_binary(value):
        return {"B": base64.b64decode(value["B"])} if list(value) == ["B"] else value

    return json.loads((FOLDER / f"{name}.json").read_text(), object_hook=decode_binary)


class Upgraded:
    """A scene, put into a stack that runs this release."""

    def __init__(self, stack, name):
        self._stack, self.scene = stack, read_scene(name)
        (self.job,) = {run["job"]["S"] for run in self.scene["RunsTable"]} - {"started"}
        journaled.deploy(stack)
        stack.advance(max(0, (datetime.fromisoformat(self.scene["now"]) - stack.now).total_seconds()))
        for table in ("RunsTable", "LogTable", *journaled.TABLES):
            for item in self.scene[table]:
                stack.client("dynamodb").put_item(TableName=stack.table_name(table), Item=item)
        for nudge in self.scene["nudges"]:
            queue = os.environ["EACHTURN_QUEUE_URL"]
            stack.client("sqs").send_message(QueueUrl=queue, MessageBody=nudge["body"], DelaySeconds=nudge["delay"])

    @property
    def runs(self):
        return [run for run in self._stack.runs(self.job) if run.lane is None]

    @property
    def failures(self):
        return {failure.uid: failure.code for failure in self.runs[-1].failures}

    @property
    def people(self):
        return {row.uid: row for row in self._stack.rows("people")}

    @property
    def made(self):
        """The label of each act, before the upgrade or after."""
        payments = self.scene["paid"] | journaled.paid(self._stack)
        notes = [note.label for note in self._stack.rows("notes")]
        starts = [run.result for run in self._stack.runs("started")]
        return Counter([*self.scene["sent"], *journaled.sent(self._stack), *payments.values(), *notes, *starts])

    def everything(self, bos=None):
        """What an unbroken run makes, with only the first `bos` of bo's calls."""
        labels = [f"{uid} {act}" for uid in PEOPLE for act in ROW_ACTS[: bos if uid == "bo" else None]]
        labels += [f"{place} {act}" for place in PLACES.get(self.job, ()) for act in OUTSIDE_ACTS]
        if self.job == "long_history":
            labels += [f"bo letter {number}" for number in range(LETTERS)]
        return Counter(labels)

    def carry_on(self):
        self._stack.settle()
        assert (self._stack.errors, self._stack.dead_letters) == ([], [])

    def fire_the_next_night(self):
        self._stack.advance(DAY)
        self._stack.fire(self.job)
        self.carry_on()

    def mend(self):
        self._stack.fill("people", [self.people["bo"] | {"email": "bo@example.com"}])

    def retry(self, **fields):
        self._stack.retry_failed(self.job, **fields)
        self.carry_on()

    def assert_each_act_was_made_once(self):
        assert self.made == self.everything()
        people = self.people
        for uid in PEOPLE:
            assert (people[uid].status, people[uid].fees, people[uid].fax) == ("served", 1, f"sent {uid} fax")
        (totals,) = [row for row in self._stack.rows("plans") if row.uid == "totals"]
        assert all(totals[place] == 1 for place in PLACES.get(self.job, ())), totals

    def assert_finished(self):
        assert (self.runs[-1].status, self.failures) == ("completed", {}), self.runs[-1].get("error")
        self.assert_each_act_was_made_once()


def test_the_scenes_hold_every_kind_of_item_that_an_unfinished_run_depends_on():
    items = [item for path in FOLDER.glob("*.json") for item in read_scene(path.stem)["LogTable"]]
    kinds = {item["pk"]["S"].partition("#")[0] for item in items}
    assert {"journal", "part", "unfinished", "find", "backfill", "line", "failed", "mark"} <= kinds
    assert {"email", "stripe", "http", "once", "start"} <= kinds


@pytest.mark.parametrize(
    "name",
    [
        *(f"after_{act}" for act in ("read", *ROW_ACTS, "add", "update")),
        "charge_claimed",
        "charge_unanswered",
        "add_unanswered",
        "update_unanswered",
        "threads",
        "lanes",
        "long_history",
        "above_the_loop",
        "between_pages",
        "second_page",
        "below_the_loop",
        "hook_on_start",
        "hook_then_item",
        "hook_on_complete",
        "block_killed",
    ],
)
def test_a_killed_run_makes_each_act_once_and_counts_each_row_once(stack, name):
    old = Upgraded(stack, name)
    old.carry_on()
    old.assert_finished()
    assert [(run.done, run.counts) for run in old.runs] == [(3, {"served": 3})]


@pytest.mark.parametrize("is_killed_again", [False, True])
def test_a_run_killed_in_a_batch_keeps_its_members_and_repeats_nothing(stack, is_killed_again):
    old, people = Upgraded(stack, "in_batches"), journaled_batches.PEOPLE
    stack.define(journaled_batches.in_batches)
    kill = is_killed_again and stack.faults.kill_after(operation="TransactWriteItems", table="people")
    old.carry_on()
    assert not kill or kill.hits
    assert [(run.status, run.done) for run in old.runs] == [("completed", 3)]
    texts = ["ana+bo sms", "cy+di sms", "ed sms"]
    assert old.made == Counter([*texts, *(f"{uid} receipt" for uid in people)])
    assert [(row.status, row.fees) for row in old.people.values()] == [("served", 1)] * len(people)


def batches_on_threads(stack):
    """The batch of cy and di is in flight, and cy has left the filter."""
    old = Upgraded(stack, "in_batches")
    stack.define(lambda data, ctx: journaled_batches.in_batches(data, ctx, concurrency=2), name="in_batches")
    return old


BEFORE_ED = ["ana+bo sms", "cy+di sms", "ana receipt", "bo receipt", "cy receipt", "di receipt"]


@pytest.mark.parametrize("is_killed_again", [False, True])
def test_on_threads_such_a_run_goes_on_if_the_source_still_forms_the_batch(stack, is_killed_again):
    old = batches_on_threads(stack)
    stack.fill("people", [old.people["cy"] | {"status": "new"}])
    stack.client("dynamodb").delete_item(TableName=stack.table_name("people"), Key={"uid": {"S": "ed"}})
    kill = is_killed_again and stack.faults.kill_after(operation="TransactWriteItems", table="people")
    old.carry_on()
    assert not kill or kill.hits
    assert ([(run.status, run.done) for run in old.runs], old.made) == ([("completed", 2)], Counter(BEFORE_ED))


@pytest.mark.parametrize("left", ["cy", "di"])
def test_on_threads_it_finishes_the_batch_and_stops_if_a_member_has_left_the_source(stack, left):
    old = batches_on_threads(stack)
    stack.fill("people", [old.people[uid] | {"status": "served" if uid == left else "new"} for uid in ("cy", "di")])
    for _ in range(2):
        old.carry_on()
        (run,) = old.runs
        assert (run.status, run.error.code, old.made) == ("stopped", "JOB_STEP_CHANGED", Counter(BEFORE_ED))
        stack.resume("in_batches")
    old.carry_on()
    stack.fill("people", [old.people["cy"] | {"status": "served"}])
    stack.resume("in_batches", changed="new")
    old.carry_on()
    assert [(run.status, run.done) for run in old.runs] == [("completed", 3)]
    assert old.made == Counter([*BEFORE_ED, "ed sms", "ed receipt"])


@pytest.mark.parametrize("name", ["after_charge", "long_history", "second_page", "hook_then_item"])
def test_it_does_so_when_this_release_is_killed_too(stack, name):
    old = Upgraded(stack, name)
    kill = stack.faults.kill_after(operation="UpdateItem", table="people")
    old.carry_on()
    assert kill.hits
    old.assert_finished()


@pytest.mark.parametrize(("name", "price"), [("after_read", 700), ("after_charge", 500), ("long_history", 500)])
def test_a_row_that_had_acted_gets_its_recorded_read_and_answer(stack, name, price):
    old = Upgraded(stack, name)
    stack.fill("plans", [{"uid": "basic", "price": 700}])
    old.carry_on()
    old.assert_finished()
    assert [old.people[uid].price for uid in PEOPLE] == [500, price, 700]
    payment_ids = {payment.description: payment.id for payment in stack.stripe.payments} | old.scene["payment_ids"]
    assert old.people["bo"].payment == payment_ids["bo charge"]


@pytest.mark.parametrize(("name", "code", "made"), IN_DOUBT)
def test_a_call_in_doubt_is_listed_and_no_retry_repeats_it(stack, name, code, made):
    old = Upgraded(stack, name)
    for step in (old.carry_on, old.retry):
        step()
        assert old.failures == {"bo": code}
        assert old.made == old.everything(bos=made)
    assert [found.row for found in stack.client.unsettled() if found.status != "unfinished"] == ["bo"]


@pytest.mark.parametrize("name", ["sms_unanswered", "receipt_unanswered"])
def test_a_row_finishes_once_its_call_in_doubt_is_settled(stack, name):
    old = Upgraded(stack, name)
    old.carry_on()
    (doubt,) = [found for found in stack.client.unsettled() if found.status != "unfinished"]
    stack.settle_effect(old.job, key=doubt.key, happened=True)
    old.retry()
    old.assert_finished()


@pytest.mark.parametrize(
    "name", ["failed_after_paying", "failed_below_acts_outside", "failed_with_a_long_history", "block_left_open"]
)
def test_a_retry_finishes_a_row_that_had_paid(stack, name):
    old = Upgraded(stack, name)
    for _ in range(2):
        assert old.failures == {"bo": "EMAIL_BAD_ADDRESS"}
        assert old.made == old.everything(bos=3)
        old.retry()
    old.mend()
    old.retry()
    old.assert_finished()


def test_a_retry_repeats_no_call_above_or_below_its_loop(stack):
    old = Upgraded(stack, "failed_between_acts_outside")
    old.mend()
    old.retry()
    old.assert_finished()


def test_a_killed_retry_carries_on(stack):
    old = Upgraded(stack, "retry_killed")
    old.carry_on()
    old.assert_finished()


def test_a_stored_guard_keeps_the_next_night_from_charging_until_a_retry_finishes_the_row(stack):
    old = Upgraded(stack, "failed_after_paying")
    first = old.runs[0].run
    assert [(found.row, found.status) for found in stack.client.unsettled()] == [("bo", "unfinished")]
    old.mend()
    old.fire_the_next_night()
    assert old.failures == {"bo": "ROW_UNFINISHED"}
    assert old.made == old.everything(bos=3)
    old.retry(run=first, force=True)
    assert stack.client.unsettled() == []
    old.fire_the_next_night()
    old.assert_finished()


@pytest.mark.parametrize("name", ["failed_after_paying", "sms_unanswered", "completed"])
def test_the_sweeps_summaries_hide_nothing_that_was_stored(stack, name):
    old = Upgraded(stack, name)
    for _ in range(3):
        stack.advance(600)
        stack.sweep()
        together = {one.job: one for one in stack.client.overview().jobs}
        assert together[old.job] == stack.client.overview(job=old.job).jobs[0]
        assert stack.client.unsettled() == stack.client.unsettled(old.job)
        assert {found.row for found in stack.client.unsettled()} == (set() if name == "completed" else {"bo"})


def test_a_row_that_was_cancelled_after_paying_is_not_charged_the_next_night(stack):
    old = Upgraded(stack, "cancelled_in_mid_row")
    old.fire_the_next_night()
    assert old.failures == {"bo": "ROW_UNFINISHED"}
    assert old.made == old.everything(bos=2)


def test_a_row_whose_run_this_release_cancels_is_not_charged_the_next_night(stack):
    old = Upgraded(stack, "after_sms")
    stack.cancel(old.job)
    old.carry_on()
    assert old.runs[0].status == "cancelled"
    old.fire_the_next_night()
    assert old.failures == {"bo": "ROW_UNFINISHED"}
    assert old.made == old.everything(bos=2)


def test_the_next_night_finishes_a_block_that_was_left_open(stack):
    old = Upgraded(stack, "block_left_open")
    old.mend()
    old.fire_the_next_night()
    old.assert_finished()


def test_a_block_that_committed_is_not_run_again(stack):
    old = Upgraded(stack, "block_killed")
    old.carry_on()
    stack.fill("people", [row | {"status": "new"} for row in old.people.values()])
    old.fire_the_next_night()
    assert (old.runs[-1].done, old.made) == (3, old.everything())


@pytest.mark.parametrize("name", ["completed", "after_sms", "threads"])
def test_find_lists_each_effect_once_by_its_row_or_its_address(stack, name):
    old = Upgraded(stack, name)
    old.carry_on()
    for term in ("ana", "ana@example.com", "bo", "bo@example.com"):
        found = stack.client.find(term).found
        assert {(one.job, one.row) for one in found} == {("billing", "bo" if term.startswith("bo") else "ana")}
        assert sorted(one.kind for one in found) == ["email", "http", "once", "stripe"]


def test_find_leads_from_a_stored_payments_id_to_its_row(stack):
    old = Upgraded(stack, "completed")
    found = stack.client.find(old.scene["payment_ids"]["bo charge"]).found
    assert ("stripe", "bo") in {(one.kind, one.row) for one in found}
    assert {one.row for one in found} == {"bo"}


def test_find_lists_a_stored_failure(stack):
    Upgraded(stack, "failed_after_paying")
    assert [one.code for one in stack.client.find("bo").found if one.kind == "failure"] == ["EMAIL_BAD_ADDRESS"]


@pytest.mark.parametrize("name", ["backfill", "waiting"])
def test_the_firings_behind_a_killed_run_each_run_once_and_in_order(stack, name):
    old = Upgraded(stack, name)
    old.carry_on()
    days = [f"2027-01-0{day}" for day in (1, 2, 3)]
    assert [(run.window_start[:10], run.status, run.done) for run in old.runs] == [(d, "completed", 3) for d in days]
    assert old.scene["sent"] + journaled.sent(stack) == [f"{uid} {day}" for day in days for uid in PEOPLE]


@pytest.mark.parametrize(("name", "prefix"), [("long_history", "part#"), ("waiting", "line#")])
def test_what_only_an_unfinished_run_needs_is_deleted_when_it_ends(stack, name, prefix):
    old = Upgraded(stack, name)
    assert [item.pk for item in stack.log() if item.pk.startswith(prefix)]
    old.carry_on()
    assert [item.pk for item in stack.log() if item.pk.startswith(prefix)] == []


def test_a_frozen_turn_of_that_release_is_fenced_before_this_one_acts_and_stays_so(stack):
    """That release writes its journal with each claim, unless the item's `fence` is higher than its own."""

    def fence():
        return next(item.fence for item in stack.log() if item.pk.startswith("journal#"))

    Upgraded(stack, "after_sms")
    frozen, seen = fence(), []
    stack.faults.run_before(lambda: seen.append(fence()), service="once")
    stack.settle()
    assert min(seen[0], fence()) > frozen + 1_000
