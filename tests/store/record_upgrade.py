"""Writes each file that data/format_1/upgrade lacks, and never replaces one. Only the first release may write them:

PYTHONPATH=<a checkout of c277068>/src pytest -o pythonpath= tests/store/record_upgrade.py
"""

import json
from importlib.util import find_spec
from pathlib import Path

import pytest
import upgraded

FOLDER = Path(__file__).parents[1] / "data/format_1/upgrade"
BAD_ADDRESS, DECLINED = {"email": "no address"}, {"card": "pm_card_chargeDeclined"}


def about(label):
    """Matches the call to SES or Stripe that makes this effect."""
    return lambda call: call.service in ("sesv2", "stripe") and repr(label) in repr(call.params)


def until_killed(stack, fault):
    while not fault.hits:
        assert stack.take_turn()


def killed(when, label, job="each", **data):
    def scene(stack):
        fault = getattr(stack.faults, f"kill_{when}")(where=about(label))
        stack.fire(job, **({"data": data} if data else {}))
        until_killed(stack, fault)

    return scene


def killed_at_the_last_write(stack):
    stack.faults.kill_before(2, operation="UpdateItem", table="people")
    stack.fire("each")


def unanswered(label):
    def scene(stack):
        stack.faults.lose_answer(where=about(label), times=None)
        stack.run_to_end("each")

    return scene


def partial(trouble, **data):
    def scene(stack):
        stack.fill("people", [upgraded.person("bo", **trouble)])
        stack.run_to_end("each", data=data)

    return scene


def retry_killed(stack):
    partial(DECLINED)(stack)
    stack.fill("people", [upgraded.person("bo")])
    fault = stack.faults.kill_after(where=about("bo fee"))
    stack.retry_failed("each")
    until_killed(stack, fault)


def paused_after_a_kill(stack):
    killed("after", "bo balance")(stack)
    stack.pause("each")
    stack.settle()


SCENES = {
    "email_claimed": killed("before", "bo welcome"),
    "email_sent": killed("after", "bo welcome"),
    "keyed_email_sent": killed("after", "bo terms"),
    "payment_claimed": killed("before", "bo deposit"),
    "payment_made": killed("after", "bo deposit"),
    "keyed_payment_made": killed("after", "bo balance"),
    "payment_made_in_a_block": killed("after", "bo fee"),
    "payment_made_outside_the_loop": killed("after", "setup"),
    "all_made_but_the_last_write": killed_at_the_last_write,
    "rows_leave_the_filter": killed("after", "bo balance", filters={"status": "new"}),
    "second_page": killed("after", "cy balance", page_size=1),
    "paused": paused_after_a_kill,
    "threads": killed("after", "bo fee", concurrency=3),
    "lanes": killed("after", "bo fee", lanes=2),
    "each_in": killed("after", "bo fee", "each_in"),
    "iterable": killed("after", "bo fee", "iterable"),
    "positions": killed("after", "bo fee", "positions"),
    "email_in_doubt": unanswered("bo welcome"),
    "payment_in_doubt": unanswered("bo deposit"),
    "keyed_payment_in_doubt": unanswered("bo balance"),
    "partial_after_paying": partial(BAD_ADDRESS),
    "partial_after_a_decline": partial(DECLINED),
    "partial_in_lanes": partial(BAD_ADDRESS, lanes=2),
    "retry_killed": retry_killed,
}


@pytest.mark.parametrize("name", [name for name in SCENES if not (FOLDER / f"{name}.json").exists()])
def test_record(stack, name):
    assert find_spec("eachturn.ledger"), "This is not the first release. See this file's docstring."
    upgraded.deploy(stack)
    stack.fill("people", [upgraded.person(uid) for uid in upgraded.PEOPLE])
    SCENES[name](stack)
    scene = {
        "now": stack.now.isoformat(),
        "emailed": [email.subject for email in stack.emails],
        "paid": {call.key: call.params["description"] for call in stack.stripe.calls if call.status == 200},
        "nudges": [{"body": nudge.body, "delay": nudge.delay} for nudge in stack.queued],
        **{
            table: stack.client("dynamodb").scan(TableName=stack.table_name(table))["Items"]
            for table in ("RunsTable", "LogTable", "people")
        },
    }
    lines = [
        f"{json.dumps(part)}: [\n" + ",\n".join(map(json.dumps, value)) + "\n]"
        if isinstance(value, list) and value and isinstance(value[0], dict)
        else f"{json.dumps(part)}: {json.dumps(value)}"
        for part, value in scene.items()
    ]
    (FOLDER / f"{name}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
