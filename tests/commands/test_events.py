"""The sample events, bad events and missing settings."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from eachturn.errors import BadEvent, SetupError
from invoicing import fill

EVENTS = {path.stem: json.loads(path.read_text()) for path in (Path(__file__).parents[2] / "events").glob("*.json")}
JOB = {"job": "remind_overdue"}
FIRE, RUN_NOW = {"action": "fire", **JOB}, {"action": "run_now", **JOB}


def test_the_sample_events_carry_a_run_through_its_life(stack):
    stack.fill("invoices", fill.invoices(2))
    assert (len(stack.invoke(EVENTS["try"]).emails), stack.runs()) == (2, [])
    stack.faults.kill_after(operation="TransactWriteItems")
    assert stack.invoke(EVENTS["fire"]) is None
    assert stack.invoke(EVENTS["nudge"]) == {"batchItemFailures": []}
    assert stack.invoke(EVENTS["status"]).summary == "2 done, 0 failed"
    assert stack.invoke(EVENTS["run_now"]).result == {"reminded": 2}
    stack.run_now("remind_overdue", wait=False)
    statuses = [stack.invoke(EVENTS[name]).status for name in ("pause", "resume", "cancel")]
    assert statuses == ["paused", "queued", "cancelled"]
    assert stack.invoke(EVENTS["sweep"]).errors == 0
    assert stack.invoke(EVENTS["ses_send"]) == {"recorded": False}


def test_the_sample_settle_event_frees_a_payment_in_doubt(stack):
    stack.fill("orders", fill.orders(1))
    stack.stripe.force(500)
    assert stack.run_to_end("bill_orders").failures[0].code == "STRIPE_IN_DOUBT"
    assert stack.invoke(EVENTS["settle"]).happened is False
    stack.retry_failed("bill_orders")
    stack.settle()
    assert (stack.status("bill_orders").firing.status, len(stack.stripe.payments)) == ("completed", 1)


def test_every_sample_event_that_starts_a_job_is_accepted(stack):
    starts = [event for event in EVENTS.values() if event.get("action") in ("fire", "run_now", "try")]
    assert len(starts) >= 3
    assert all(stack.invoke(event).job == event["job"] for event in starts)


BAD_EVENTS = [
    (None, "`action` is missing", "fire, run_now"),
    ("sweep", "`action` is missing", "JSON object"),
    ({"action": "start"}, "'start'", "fire, run_now"),
    ({"action": ["fire"]}, "['fire']", "fire, run_now"),
    ({"action": "x" * 100_000}, "'xxx", "fire, run_now"),
    ({"action": "run_now"}, "`job` is missing", "the job's name"),
    ({"action": "sweep", **JOB}, "'job'", "no other fields"),
    (RUN_NOW | {"job": "remind"}, "'remind'", "remind_overdue"),
    (RUN_NOW | {"job": "__init__"}, "'__init__'", "remind_overdue"),
    (RUN_NOW | {"job": "remind_overdue.py"}, "'remind_overdue.py'", "send_remittances"),
    (RUN_NOW | {"job": "jobs/remind"}, "'jobs/remind'", "letters"),
    (RUN_NOW | {"job": 7}, "`job` is 7", "letters"),
    (RUN_NOW | {"job": "\ud800"}, "`job` is", "letters"),
    (RUN_NOW | {"handler": "gone"}, "'gone'", "remind_overdue"),
    (RUN_NOW | {"org": ""}, "`org` is ''", "organisation's id"),
    (RUN_NOW | {"wait": "false"}, "`wait` is 'false'", "true or false"),
    (RUN_NOW | {"dry": True}, "'dry'", "wait"),
    (RUN_NOW | {"data": "x" * 40_000}, "`data`", "32,000"),
    (RUN_NOW | {"data": float("nan")}, "`data`", "nan"),
    (RUN_NOW | {"window_start": "2027-01-04T09:00:00"}, "'2027-01-04T09:00:00'", "zone"),
    (RUN_NOW | {"window_start": "0001-01-01T00:00:00+05:00"}, "'0001-01-01", "such as"),
    (RUN_NOW | {"window_start": "\ud800"}, "`window_start`", "such as"),
    (FIRE, "`scheduled_time` is missing", "run_now"),
    (FIRE | {"scheduled_time": "<aws.scheduler.scheduled-time>"}, "is '<aws", "run_now"),
    (FIRE | {"scheduled_time": "9999-12-31T23:59:59-05:00"}, "'9999-12-31", "such as"),
    ({"action": "try", **JOB, "limit": 1_001}, "`limit` is 1001", "1,000"),
    ({"action": "resume", **JOB, "force": 1}, "`force` is 1", "true or false"),
    ({"action": "status", **JOB, "run": 3}, "`run` is 3", "such as"),
    ({"Records": [{"s3": {}}]}, "not from eachturn's queue", "trigger"),
    ({"source": "aws.ses"}, "SES", "trigger"),
]


def test_a_bad_event_names_the_value_and_the_remedy_and_makes_no_call(stack):
    wrong = []
    for event, value, remedy in BAD_EVENTS:
        with pytest.raises(Exception) as raised:  # noqa: PT011
            stack.invoke(event)
        said = str(raised.value)
        if raised.type is not BadEvent or value not in said or remedy not in said or len(said) > 500:
            wrong.append(f"{event!r:.100}: {raised.value!r:.300}")
    assert (wrong, stack.calls) == ([], [])


def test_a_missing_or_bad_setting_is_named_and_makes_no_call(stack):
    required = ("APP", "OWNER_EMAIL", "NOTICE_SENDER", "RUNS_TABLE", "LOG_TABLE", "QUEUE_URL")
    for name, value, said in [
        *((name, " ", f"EACHTURN_{name} is not set.*template.yaml") for name in required),
        ("TURNS_PER_DAY", "2.5", "EACHTURN_TURNS_PER_DAY is '2.5', not a whole number"),
        ("SES_SEND_RATE", "-1", "EACHTURN_SES_SEND_RATE is '-1'"),
        ("APP", "invoices", "'invoices.jobs'.*EACHTURN_APP"),
        ("APP", "./invoicing", "'./invoicing.jobs'.*EACHTURN_APP"),
    ]:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(f"EACHTURN_{name}", value)
            stack.cold_start()
            with pytest.raises(SetupError, match=said):
                stack.invoke(RUN_NOW)
    assert stack.calls == []


@pytest.mark.stack(env={"INVOICES_TABLE": None})
def test_a_setting_that_the_app_lacks_fails_the_turn_by_name(stack):
    run = stack.invoke(RUN_NOW)
    assert (run.status, run.failed) == ("retrying", 0)
    assert "INVOICES_TABLE is not set" in run.error.message


def test_a_refusal_is_data_for_a_caller_that_asks_and_an_error_for_any_other(stack):
    event = {"action": "run_now", "job": "bill_order"}
    with pytest.raises(BadEvent) as raised:
        stack.invoke(event, client_context=SimpleNamespace(custom=None))
    asked = stack.invoke(event, client_context=SimpleNamespace(custom={"eachturn_refusal": "1"})).eachturn_refusal
    assert (
        (asked.code, "bill_orders" in asked.choices) == (raised.value.refusal.code, True) == ("UNKNOWN_HANDLER", True)
    )
    assert str(raised.value) == f"{asked.reason} {asked.remedy}"
