"""Starting, reading and steering runs from another program."""

import dataclasses
import os
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path

import boto3
import pydantic
import pytest

import eachturn
from eachturn import Client, FailTurn, InvalidParams, NoAnswer, NotFound, Refused, StillRunning, job


@dataclass
class Usage:
    period: date
    broken: tuple[int, ...] = ()


@pytest.fixture
def client(stack):
    """The stack's client, with the job `usage`, which mails three readers, one in each turn."""

    @stack.define
    @job(params=Usage)
    def usage(params, ctx):
        """Reports a month's usage."""

        def mail(item):
            if item in params.broken and ctx.job.run_uid not in mended:
                raise ValueError("No plan.")
            ctx.sdk.send_email("billing", to=f"r{item}@example.com", subject=f"{params.period:%B}", body="Hi")

        def source(cursor):
            return ((n, n) for n in range(3) if cursor is None or n > cursor)

        return {"mailed": ctx.job.each_in(source, mail, key=str, name="readers", page_size=1).done}

    mended.clear()
    return stack.client


mended = set()
NOVEMBER = Usage(date(2026, 11, 1))


def refusal(kind, call, *args, **options):
    with pytest.raises(kind) as caught:
        call(*args, **options)
    return caught.value


def test_a_run_is_started_waited_for_and_reported(stack, client):
    started = client.start("usage", NOVEMBER, org="acme")
    assert (started.status, started.ended, started.org, stack.emails) == ("queued", False, "acme", [])

    run = client.wait(started)

    assert (run.status, run.ended, run.done, run.result) == ("completed", True, 3, {"mailed": 3})
    assert (run.params["period"], run.steps[0].name, stack.emails[0].subject) == ("2026-11-01", "readers", "November")
    assert run == client.get("usage", run.uid) == client.runs("usage", status="completed")[0]
    assert type(run) is eachturn.Report
    with pytest.raises(dataclasses.FrozenInstanceError):
        run.status = "queued"
    described = next(one for one in client.jobs() if one.job == "usage")
    assert (described.doc, described.params["required"]) == ("Reports a month's usage.", ["period"])


def test_one_key_starts_one_run_from_many_threads_and_in_any_form(stack, client):
    class Model(pydantic.BaseModel):
        period: date
        broken: list[int] = []

    forms = [NOVEMBER, Model(period=NOVEMBER.period), {"period": NOVEMBER.period, "broken": []}] * 2
    with ThreadPoolExecutor(6) as pool:
        uids = set(pool.map(lambda params: client.start("usage", params, key="click-1").uid, forms))
    assert uids == {client.wait("usage").uid} == {client.start("usage", NOVEMBER, key="click-1").uid}
    assert (len(stack.runs()), len(stack.emails)) == (1, 3)
    assert refusal(Refused, client.start, "usage", Usage(date(2026, 12, 1)), key="click-1").code == "KEY_REUSED"


@pytest.mark.parametrize("key", [None, "click-1"])
def test_a_start_with_no_answer_is_sent_again_only_with_a_key(stack, client, key):
    stack.faults.kill_before(operation="SendMessage")
    if key:
        assert client.wait(client.start("usage", NOVEMBER, key=key)).status == "completed"
    else:
        assert refusal(NoAnswer, client.start, "usage", NOVEMBER).in_doubt
    assert len(stack.runs()) == 1


def test_a_later_run_outlasts_a_short_wait(stack, client):
    at = stack.now.replace(microsecond=0) + timedelta(days=2)
    later = client.start("usage", NOVEMBER, at=at)
    assert refusal(StillRunning, client.wait, later, timeout=3_600).report.status == "queued"
    assert (stack.emails, stack.now < at) == ([], True)
    assert client.wait(later).ended_at > at == later.window_start


def test_refusals_are_typed_and_start_nothing(stack, client):
    unknown = refusal(NotFound, client.start, "remind_overdew")
    assert (unknown.code, "remind_overdue" in unknown.choices) == ("UNKNOWN_HANDLER", True)
    misspelt = refusal(InvalidParams, client.start, "usage", {"period": "2026-11-01", "brokn": []})
    assert ("`brokn`" in misspelt.reason, misspelt.choices) == (True, ("period", "broken"))
    copied = pickle.loads(pickle.dumps(misspelt))
    assert (type(copied), str(copied), vars(copied)) == (InvalidParams, str(misspelt), vars(misspelt))
    assert list(misspelt.faults) == [""]
    wrong = refusal(InvalidParams, client.start, "usage", {"period": "2026-11-01", "broken": [1, "two"]})
    assert (wrong.faults, wrong.remedy) == ({"broken[1]": "Expected `int`, got `str`."}, "Correct `params`.")
    assert refusal(InvalidParams, client.start, "usage", {"period": object()}).remedy == "Give plain values."
    refusal(Refused, client.start, "usage", NOVEMBER, at=datetime.fromisoformat("2030-01-01T09:00"))
    for blank in ("org", "key"):
        assert refusal(Refused, client.start, "usage", NOVEMBER, **{blank: ""}).code == "BAD_NAME"
    refusal(Refused, client.runs, org="")
    refusal(NotFound, client.get, "usage")
    assert stack.runs() == []


def test_a_tenant_cannot_reach_anothers_run(client):
    ours, theirs = (client.start("usage", NOVEMBER, org=org) for org in ("acme", "globex"))
    for call in (client.get, client.wait, client.failures, client.pause, client.cancel):
        refusal(NotFound, call, "usage", theirs.uid, org="acme")
    assert [run.uid for run in client.runs(org="acme")] == [ours.uid]
    assert client.cancel("usage", org="acme").uid == ours.uid
    assert client.wait(theirs).status == "completed"


def test_a_run_is_paused_resumed_and_repaired(stack, client):
    run = client.start("usage", Usage(NOVEMBER.period, broken=(1,)))
    assert client.pause(run).status == client.wait(run).status == "paused"
    assert client.cancel(run).status == "cancelled"
    assert refusal(Refused, client.resume, run).code == "NEEDS_FORCE"
    stack.faults.lose_answer(operation="SendEmail")
    run = client.wait(client.resume(run, force=True))
    assert [(row.uid, row.code) for row in client.failures(run)] == [("0", "EMAIL_IN_DOUBT"), ("1", "ValueError")]

    mended.add(run.uid)
    said = client.settle(run, row="0", happened=True, by="Ana")
    retry = client.wait(client.retry_failed(run))

    assert (said.row, said.by, said.at.tzinfo is not None) == ("0", "Ana", True)
    assert (retry.status, retry.done) == ("completed", 2)
    assert sorted(stack.recipients) == [f"r{n}@example.com" for n in range(3)]


def test_waiting_ends_at_a_stop_and_gives_its_error(stack):
    @stack.define
    def down(data, ctx):
        raise FailTurn("No database.")

    run = stack.client.wait(stack.client.start("down"))
    assert (run.status, run.error_code, run.error_message) == ("stopped", "JOB_TURN_FAILED", "No database.")


def test_an_apps_own_client_reaches_the_test_stack_by_name_or_by_resources(stack, client):
    run = Client("shop-production", region="eu-west-2", profile="production").start("usage", NOVEMBER)
    session, asked = boto3.Session(), set()
    session.events.register("before-call", lambda model, **_: asked.add(model.service_model.service_name))
    tables = {"runs_table": stack.table_name("RunsTable"), "log_table": stack.table_name("LogTable")}
    direct = Client(function_name="jobs", session=session, **tables)

    assert direct.wait(direct.resume(direct.pause(run))).status == "completed"
    assert asked == {"lambda", "dynamodb"}
    assert "schedule_group" in refusal(Refused, direct.schedules.list).reason


def test_a_read_from_another_thread_meets_none_of_the_faults_of_the_turn_under_way(stack):
    @stack.define
    def watched(data, ctx):
        kill = stack.faults.kill_before(optional=True)
        with ThreadPoolExecutor(1) as pool:
            seen = pool.submit(stack.client.get, "watched").result()
        stack.faults.clear()
        return [seen.status, len(kill.hits)]

    assert stack.run_to_end("watched").result == ["running", 0]


def test_the_function_does_not_import_the_client_and_the_client_needs_no_extra():
    script = """
import sys, eachturn.handler
assert not [name for name in sys.modules if name.startswith(("eachturn._client", "aws_croniter"))]
sys.modules.update(dict.fromkeys(["typer", "rich", "yaml", "packaging", "moto", "pydantic"]))
eachturn.Client("shop").schedules
"""
    env = os.environ | {"PYTHONPATH": str(Path(eachturn.__file__).parents[1])}
    assert subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True).stderr == ""


@pytest.mark.parametrize("amount", [Decimal("0.25"), Decimal("0.12345678901234567890123")])
def test_a_run_with_a_fractional_count_can_be_steered(stack, amount):
    def handler(data, ctx):
        ctx.job.each_in(
            lambda at: ((n, n + 1) for n in range(at or 0, 3)), lambda n: ctx.job.count("kg", amount), page_size=1
        )

    stack.define(handler, name="weigh")
    stack.fire("weigh")
    paused = stack.client.pause("weigh")
    assert (paused.status, paused.counts) == ("paused", stack.client.get("weigh").counts)
    assert round(paused.counts["kg"], 2) == round(amount, 2)
