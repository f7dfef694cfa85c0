"""What format 1 stored must open and carry on in every later release. If one of these fails, fix the code."""

import json
import os
from datetime import datetime
from pathlib import Path

import pytest

import format_1
from eachturn import EachturnError
from eachturn._model.entries import State
from eachturn._model.run import Status

SCENES = {
    path.stem: json.loads(path.read_text()) for path in (Path(__file__).parents[1] / "data/format_1").glob("*.json")
}
EVERYONE = [f"{name}@example.com" for name in format_1.PEOPLE]
COMPLETED = ("completed", 3, [])
# How each run ends: its status, the rows done and the failed rows. Any other scene has one run, which completes.
ENDS = {
    "waiting": [COMPLETED, COMPLETED],
    "skipped": [COMPLETED, ("skipped", 0, [])],
    "partial": [("partial", 2, ["bo"])],
    "failed_row": [("partial", 2, ["bo"])],
    "retry_run": [("partial", 2, ["bo"]), ("completed", 1, [])],
    "position": [("completed", 0, [])],
    "email_sending": [("partial", 2, ["bo"])],
    "email_in_doubt": [("partial", 1, ["ana", "bo"])],
    "email_late_and_bounced": [("partial", 2, ["ana"])],
}


@pytest.fixture
def load(stack):
    def load(name, newer=None):
        """`newer` is the part of the scene to give format 3, and a field that this release does not know."""
        scene = SCENES[name]
        format_1.deploy(stack)
        stack.advance(max(0, (datetime.fromisoformat(scene["now"]) - stack.now).total_seconds()))
        for table in ("RunsTable", "LogTable", "people", "dated"):
            for item in scene[table]:
                if newer and newer in (table, item.get("kind", {}).get("S")):
                    item = item | {"format": {"N": "3"}, "novelty": {"S": "kept"}}
                stack.client("dynamodb").put_item(TableName=stack.table_name(table), Item=item)
        for nudge in scene["nudges"]:
            body = json.dumps(json.loads(nudge["body"]) | {"format": 3}) if newer == "nudges" else nudge["body"]
            queue = os.environ["EACHTURN_QUEUE_URL"]
            stack.client("sqs").send_message(QueueUrl=queue, MessageBody=body, DelaySeconds=nudge["delay"])
        return scene

    return load


def carry_on(stack):
    stack.settle()
    for run in stack.runs():
        if run.status in ("paused", "stopped", "cancelled") and "#" not in run.run:
            stack.resume(run.job, run=run.run, force=True)
            stack.settle()
    stack.advance(3_600)
    stack.sweep()
    assert (stack.errors, stack.dead_letters) == ([], [])
    runs = [run for run in stack.runs() if run.lane is None]
    return [(run.status, run.done, [failure.uid for failure in run.failures]) for run in runs]


def test_the_scenes_hold_every_status_and_every_kind_and_state_of_entry():
    runs, log = ([item for scene in SCENES.values() for item in scene[table]] for table in ("RunsTable", "LogTable"))
    assert {run["status"]["S"] for run in runs} == set(Status)
    assert {(item["kind"]["S"], item["state"]["S"]) for item in log if "kind" in item} == {
        ("mark", "sent"),
        *((kind, state) for kind in ("email", "stripe") for state in State if state is not State.OPEN),
    }
    assert {"lock", "failed", "sweep"} <= {item["pk"]["S"].partition("#")[0] for item in log}


@pytest.mark.parametrize("name", sorted(name for name in SCENES if not name.startswith("stripe")))
def test_a_mailing_carries_on_and_emails_nobody_twice(stack, load, name):
    scene = load(name)
    assert carry_on(stack) == ENDS.get(name, [COMPLETED])
    left_out = ["bo@example.com"] if name in ("partial", "failed_row") else []
    assert sorted(scene["emailed"] + stack.recipients + left_out) == EVERYONE
    assert len(stack.notices) == (name in ("stopped", "email_in_doubt", "email_sending"))
    first = stack.runs()[0]
    assert first.job != "scanned" or (first.counts, first.result) == ({"greeted": first.done}, first.done)


@pytest.mark.parametrize("name", sorted(name for name in SCENES if name.startswith("stripe")))
def test_billing_carries_on_and_asks_again_only_under_the_same_key(stack, load, name):
    scene = load(name)
    stack.settle()
    if name == "stripe_in_doubt":
        stack.run_to_end("billing")
    assert carry_on(stack)[-1] == COMPLETED
    asked = {call.key: call.params["description"] for call in stack.stripe.calls}
    assert sorted((scene["paid"] | asked).values()) == format_1.PEOPLE
    assert sorted(asked.values()) == (["cy"] if name == "stripe_sent" else ["bo", "cy"])
    assert [row.billed for row in stack.rows("people")] == [1, 1, 1]


def test_a_stored_nudge_brings_the_next_turn_with_no_sweep(stack, load):
    load("queued")
    stack.drain()
    assert stack.run("scanned").status == "completed"


def test_stored_failed_rows_can_be_retried(stack, load):
    load("partial")
    stack.retry_failed("scanned")
    stack.settle()
    assert (stack.run("scanned").status, stack.recipients) == ("completed", ["bo@example.com"])


def test_a_row_that_a_thread_finished_beyond_the_cursor_is_counted_once(stack, load):
    (run,) = load("cursor_threads")["RunsTable"]
    assert run["steps"]["L"][0]["M"]["ahead"]["L"]
    stack.settle()
    assert stack.run("threaded").counts == {"greeted": 3}


def test_a_stored_lock_still_keeps_a_second_run_out(stack, load):
    load("paused")
    stack.advance(60)
    assert stack.fire("scanned").status == "skipped"


def test_status_lists_stored_doubts_late_sends_and_bounces(stack, load):
    load("email_late_and_bounced")
    status = stack.status("scanned")
    assert [[entry.row for entry in status[name]] for name in ("sent_after_all", "bounces")] == [["ana"], ["bo"]]


def test_a_run_of_a_newer_format_is_left_untouched(stack, load):
    load("queued", newer="RunsTable")
    before = stack.runs()
    for action in (stack.status, stack.pause, stack.cancel, stack.resume, stack.fire):
        stack.advance(60)
        with pytest.raises(EachturnError, match=r"has format 3.*Deploy the newer release"):
            action("scanned")
    stack.drain()
    assert stack.sweep().errors == 1
    assert (stack.runs(), stack.emails, len(stack.dead_letters)) == (before, [], 1)


def test_a_log_entry_of_a_newer_format_is_left_untouched_and_burns_no_row(stack, load):
    load("running", newer="email")
    before = [entry for entry in stack.log() if entry.get("kind")]
    stack.settle()
    run = stack.run("scanned")
    assert (run.status, run.failed, stack.emails) == ("stopped", 0, [])
    assert "has format 3" in run.error.message
    assert [entry for entry in stack.log() if entry.get("kind")] == before


def test_a_nudge_of_a_newer_format_is_handed_back(stack, load, caplog):
    load("queued", newer="nudges")
    before = stack.runs()
    stack.drain()
    assert (stack.runs(), len(stack.dead_letters)) == (before, 1)
    assert any("has format 3" in (getattr(record, "reason", None) or "") for record in caplog.records)


def test_a_stored_partial_run_needs_a_person_however_many_have_come_since(stack, load):
    load("partial")
    stored = stack.run("scanned")
    stack.sweep()
    stack.define(lambda data, ctx: None, name="scanned")
    for _ in range(20):
        stack.run_to_end("scanned")

    assert [(one.code, one.run) for one in stack.client.overview("scanned").jobs[0].needs] == [
        ("FAILED_ROWS", stored.run)
    ]
