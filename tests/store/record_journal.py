"""Writes each file that data/format_1/journal lacks, and never replaces one. Only release 0.2.0 may write them.

Copy this file and helpers/journaled*.py into a checkout of da513c5, and run `pytest tests/store/record_journal.py`.
"""

import base64
import json
import threading
from importlib.util import find_spec
from pathlib import Path

import pytest

import journaled
import journaled_batches

FOLDER = Path(__file__).parents[1] / "data/format_1/journal"
DAYS = [f"2027-01-0{day}T02:00:00Z" for day in (1, 2, 3)]


def until_interrupted(stack):
    while journaled.interruptions:
        assert stack.take_turn()


def killed_after(label, job="billing", **data):
    """Killed between the act with this label and the next."""

    def scene(stack):
        journaled.interruptions[label] = stack.kill
        stack.fire(job, **({"data": data} if data else {}))
        until_interrupted(stack)

    return scene


def killed_in_call(when, job="billing", **match):
    """Killed just before or after a call of bo's, whose outcome is therefore not stored."""

    def scene(stack):
        fault = getattr(stack.faults, f"kill_{when}")(where=lambda call: call.uid == "bo", **match)
        stack.fire(job)
        assert fault.hits

    return scene


def killed_on_threads(stack):
    labels = ("ana charge", "bo fax", "cy add")
    all_have_arrived = threading.Barrier(len(labels))

    def wait_and_die():
        all_have_arrived.wait(20)
        stack.kill()

    journaled.interruptions.update(dict.fromkeys(labels, wait_and_die))
    stack.fire("billing", data={"concurrency": 3})
    assert not journaled.interruptions


def failed_after_paying(job):
    def scene(stack):
        stack.fill("people", [journaled.person("bo", email="no address")])
        assert stack.run_to_end(job).status == "partial"

    return scene


def retry_killed(stack):
    failed_after_paying("billing")(stack)
    stack.fill("people", [journaled.person("bo")])
    journaled.interruptions["bo add"] = stack.kill
    stack.retry_failed("billing")
    until_interrupted(stack)


def cancelled_in_mid_row(stack):
    killed_after("bo sms")(stack)
    stack.cancel("billing")
    stack.settle()


def backfill(stack):
    journaled.interruptions["bo 2027-01-02"] = stack.kill
    stack.invoke({"action": "backfill", "job": "daily", "firings": [{"time": day} for day in DAYS]})
    until_interrupted(stack)


def waiting(stack):
    journaled.interruptions["bo 2027-01-01"] = stack.kill
    stack.fire("daily", DAYS[0])
    stack.fire("daily", DAYS[1])
    stack.run_now("daily", at=stack.now.isoformat(), window_start=DAYS[2])
    while stack.take_turn():
        pass
    assert [run.status for run in stack.runs()] == ["running", "waiting", "waiting"]


def killed_in_a_batch(stack):
    """One batch has finished, and the second has taken its first member out of the filter."""
    stack.define(journaled_batches.in_batches)
    stack.fill("people", map(journaled.person, journaled_batches.PEOPLE))

    def kill_at_the_third():
        if len(stack.emails) == 3:
            journaled.interruptions.clear()
            stack.kill()

    journaled.interruptions.update({f"{uid} update": kill_at_the_third for uid in journaled_batches.PEOPLE})
    stack.fire("in_batches")
    assert len(stack.emails) == 3


SCENES = {
    "in_batches": killed_in_a_batch,
    **{f"after_{act}": killed_after(f"bo {act}") for act in ("read", *journaled.ROW_ACTS, "add", "update")},
    "charge_claimed": killed_in_call("before", service="stripe"),
    "charge_unanswered": killed_in_call("after", service="stripe"),
    "sms_unanswered": killed_in_call("after", service="http"),
    "fax_unanswered": killed_in_call("after", service="once"),
    "receipt_unanswered": killed_in_call("after", operation="SendEmail"),
    "add_unanswered": killed_in_call("after", operation="TransactWriteItems", table="people"),
    "update_unanswered": killed_in_call("after", operation="UpdateItem", table="people"),
    "threads": killed_on_threads,
    "lanes": killed_after("bo fax", lanes=2),
    "long_history": killed_after("bo sms", "long_history"),
    "above_the_loop": killed_after("above note", "framed"),
    "second_page": killed_after("bo sms", "framed"),
    "between_pages": lambda stack: stack.fire("framed"),
    "below_the_loop": killed_after("below note", "framed"),
    "hook_on_start": killed_after("above note", "hooked"),
    "hook_then_item": killed_after("bo sms", "hooked"),
    "hook_on_complete": killed_after("below note", "hooked"),
    "block_killed": killed_after("bo receipt", "in_a_block"),
    "block_left_open": failed_after_paying("in_a_block"),
    "failed_after_paying": failed_after_paying("billing"),
    "failed_below_acts_outside": failed_after_paying("headed"),
    "failed_between_acts_outside": failed_after_paying("framed"),
    "failed_with_a_long_history": failed_after_paying("long_history"),
    "retry_killed": retry_killed,
    "cancelled_in_mid_row": cancelled_in_mid_row,
    "completed": lambda stack: stack.run_to_end("billing"),
    "backfill": backfill,
    "waiting": waiting,
}


def as_json(value):
    return json.dumps(value, default=lambda binary: base64.b64encode(binary).decode())


@pytest.mark.parametrize("name", [name for name in SCENES if not (FOLDER / f"{name}.json").exists()])
def test_record(stack, name):
    assert find_spec("eachturn._journal"), "This is not release 0.2.0. See this file's docstring."
    journaled.deploy(stack)
    journaled.fill(stack)
    SCENES[name](stack)
    scene = {
        "now": stack.now.isoformat(),
        "sent": journaled.sent(stack),
        "paid": journaled.paid(stack),
        "payment_ids": {payment.description: payment.id for payment in stack.stripe.payments},
        "nudges": [{"body": nudge.body, "delay": nudge.delay} for nudge in stack.queued],
        **{
            table: stack.client("dynamodb").scan(TableName=stack.table_name(table))["Items"]
            for table in ("RunsTable", "LogTable", *journaled.TABLES)
        },
    }
    lines = [
        f"{as_json(part)}: [\n" + ",\n".join(map(as_json, value)) + "\n]"
        if isinstance(value, list) and value and isinstance(value[0], dict)
        else f"{as_json(part)}: {as_json(value)}"
        for part, value in scene.items()
    ]
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
