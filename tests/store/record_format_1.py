"""Writes each file that data/format_1 lacks, and never replaces one: `pytest tests/store/record_format_1.py`."""

import json
from pathlib import Path

import pytest

import format_1
from eachturn import FailTurn, Hold

FOLDER = Path(__file__).parents[1] / "data/format_1"


def troubled(stack, error, job="scanned"):
    format_1.trouble.append(error)
    stack.fire(job)


def killed(stack, job, operation, nth=2, **fields):
    stack.faults.kill_after(nth, operation=operation)
    stack.fire(job, **fields)


def stopped_with_a_notice_owed(stack):
    stack.faults.refuse("MessageRejected", where=lambda call: "eachturn-notice" in str(call.params), times=None)
    troubled(stack, FailTurn("Down."))
    stack.drain()


def sent_late_and_bounced(stack):
    stack.faults.lose_answer(operation="SendEmail")
    stack.fire("scanned")
    stack.deliver_ses_event(stack.emails[0])
    stack.deliver_ses_event(stack.emails[1], "Bounce")


def retry_killed(stack):
    troubled(stack, ValueError("No such person."))
    stack.settle()
    format_1.trouble.clear()
    stack.crash(after_emails=1)
    stack.retry_failed("scanned")


def after_two_emails(job, **fields):
    """Killed in the second turn, so that both a cursor and the log have to be understood."""
    return lambda stack: (stack.fire(job, **fields), stack.crash(after_emails=1), stack.take_turn())


PAY = "POST /v1/payment_intents"
SCENES = {
    "queued": lambda stack: stack.fire("scanned"),
    "running": after_two_emails("scanned"),
    "running_asked_to_pause": lambda stack: (after_two_emails("scanned")(stack), stack.pause("scanned")),
    "retrying": lambda stack: troubled(stack, FailTurn("Down.")),
    "held": lambda stack: troubled(stack, Hold(3_600)),
    "waiting": lambda stack: (stack.fire("queueing"), stack.fire("queueing")),
    "skipped": lambda stack: (stack.fire("scanned"), stack.fire("scanned")),
    "paused": lambda stack: (stack.fire("scanned"), stack.pause("scanned")),
    "cancelled": lambda stack: (stack.fire("scanned"), stack.cancel("scanned")),
    "stopped": stopped_with_a_notice_owed,
    "completed": lambda stack: (stack.run_to_end("scanned"), stack.sweep()),
    "partial": lambda stack: (troubled(stack, ValueError("No such person.")), stack.settle()),
    "failed_row": lambda stack: troubled(stack, ValueError("No such person.")),
    "cursor_sealed": lambda stack: (
        after_two_emails("sealed")(stack),
        stack.fill("dated", [{"email": "late@example.com"}]),
    ),
    "cursor_each_in": after_two_emails("own_source"),
    "cursor_csv": after_two_emails("from_csv", data={"file": "s3://lists/people.csv"}),
    "cursor_iterable_job": lambda stack: troubled(stack, ValueError("Down."), "iterating"),
    "cursor_threads": lambda stack: troubled(stack, FailTurn("Down."), "threaded"),
    "lanes": lambda stack: (stack.fire("laned"), stack.take_turn(), stack.crash(after_emails=1), stack.take_turn()),
    "retry_run": retry_killed,
    "position": lambda stack: stack.fire("positions"),
    "email_sending": lambda stack: killed(stack, "scanned", "SendEmail"),
    "email_in_doubt": lambda stack: (
        stack.faults.lose_answer(operation="SendEmail"),
        killed(stack, "scanned", "SendEmail"),
    ),
    "email_failed": lambda stack: (
        stack.faults.refuse("AccessDeniedException", 403, nth=2, operation="SendEmail"),
        stack.fire("scanned"),
    ),
    "email_late_and_bounced": sent_late_and_bounced,
    "stripe_sending": lambda stack: killed(stack, "billing", PAY),
    "stripe_sent": lambda stack: (
        stack.faults.kill_before(2, operation="TransactWriteItems", table="people"),
        stack.fire("billing"),
    ),
    "stripe_in_doubt": lambda stack: (
        stack.faults.lose_answer(2, operation=PAY, times=None),
        stack.fire("billing"),
    ),
    "stripe_failed": lambda stack: (
        stack.faults.refuse("api_key_expired", 401, nth=2, operation=PAY),
        stack.fire("billing"),
    ),
}


@pytest.mark.parametrize("name", [name for name in SCENES if not (FOLDER / f"{name}.json").exists()])
def test_record(stack, monkeypatch, name):
    monkeypatch.setattr(format_1, "trouble", [])
    format_1.deploy(stack)
    for table in ("people", "dated"):
        stack.fill(table, [{"uid": person, "email": f"{person}@example.com"} for person in format_1.PEOPLE])
    SCENES[name](stack)
    scene = {
        "now": stack.now.isoformat(),
        "emailed": stack.recipients,
        "paid": {call.key: call.params["description"] for call in stack.stripe.calls if call.status == 200},
        "nudges": [{"body": nudge.body, "delay": nudge.delay} for nudge in stack.queued],
        **{
            table: stack.client("dynamodb").scan(TableName=stack.table_name(table))["Items"]
            for table in ("RunsTable", "LogTable", "people", "dated")
        },
    }
    lines = [
        f"{json.dumps(part)}: [\n" + ",\n".join(map(json.dumps, value)) + "\n]"
        if isinstance(value, list) and value and isinstance(value[0], dict)
        else f"{json.dumps(part)}: {json.dumps(value)}"
        for part, value in scene.items()
    ]
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
