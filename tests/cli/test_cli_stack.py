"""The command line reaching a stack: bad input, lost answers and `doctor`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from eachturn import FailTurn

ROOT = Path(__file__).parents[2]


def one_line(result, code):
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (code, "", 1)
    return result.stderr


def test_a_wrong_name_gets_one_line_with_the_nearest(stack, cli):
    run = stack.run_to_end("remind_overdue").run
    for words, said in [
        (("runs", "--stack", "eachturn-tset"), "Did you mean eachturn-test?"),
        (("runs", "--stack", ""), "--stack is empty"),
        (("runs", "--profile", "nobody"), "aws configure list-profiles"),
        (("runs", "--region", "no where"), "is not an AWS region"),
        (("runs", "--status", "broken"), "Choose one of: queued"),
        (("runs", "remind_overdew"), "Did you mean remind_overdue?"),
        (("show", ""), "cannot name a job"),
        (("show", "remind_overdue", run[:16]), f"Did you mean {run}?"),
        (("cancel", "remind_overdue", run[:16]), f"Did you mean {run}?"),
        (("cancel", "remind_overdue", ""), "cannot name a run"),
        (("pause", "remind_overdue"), "which is completed"),
        (("run", "bill_order"), "Did you mean bill_orders?"),
        (("run", "bill_orders", "--data", "{days: 7}"), "is not JSON"),
        (("try", "bill_orders", "--window-start", "today"), "a time with its zone"),
    ]:
        assert said in one_line(cli(*words), 2)
    assert len(stack.runs()) == 1


def test_a_refusal_is_clear_even_if_it_arrives_only_as_a_message(stack, cli):
    stack.run_now("remind_overdue", wait=False)
    stack.cancel("remind_overdue")
    assert '"force"' not in one_line(cli("resume", "remind_overdue"), 2)
    cli.drops_client_context = True
    assert 'add "force": true' in one_line(cli("resume", "remind_overdue"), 2)
    assert "Did you mean bill_orders?" in one_line(cli("run", "bill_order"), 2)


def test_no_credentials_a_denial_and_a_foreign_stack_get_one_line(cli):
    cli.denied = {"Query"}
    assert "Ask for that permission" in one_line(cli("runs"), 3)
    del cli.outputs["LogTable"]
    assert "lacks the outputs LogTable" in one_line(cli("runs"), 2)
    del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
    assert "No AWS credentials" in one_line(cli("runs"), 3)


def test_the_stack_and_its_region_come_from_samconfig(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    del os.environ["EACHTURN_STACK"]
    assert "No stack is named" in one_line(cli("runs"), 2)
    Path("samconfig.toml").write_text('[default.deploy.parameters]\nstack_name = "shop"\nregion = "eu-west-2"')
    assert "no stack 'shop' in eu-west-2" in one_line(cli("runs"), 2)
    assert "No job has run yet" in cli("runs", "--stack", "eachturn-test").stdout
    Path("samconfig.toml").write_text("[default")
    assert "samconfig.toml cannot be read" in one_line(cli("runs"), 2)


def test_a_start_whose_answer_is_lost_is_not_sent_again(stack, cli):
    cli.loses_answers = True
    assert "It may have taken effect" in one_line(cli("run", "remind_overdue"), 3)
    assert (len(cli.events), len(stack.runs())) == (1, 1)
    assert cli.calls[-1].request.context["client_config"].read_timeout > 900


def test_an_invocation_that_lambda_throttles_is_sent_again_for_a_minute(stack, cli):
    cli.throttles = 3
    assert (cli("run", "remind_overdue", "--no-watch").exit_code, len(stack.runs())) == (0, 1)
    cli.throttles = 1_000
    assert "nothing was changed" in one_line(cli("cancel", "remind_overdue"), 3)


def test_doctor_and_show_say_why_a_run_is_stuck(stack, cli):
    cli.takes_turns = False
    stack.run_now("remind_overdue", wait=False)
    for _ in range(3):
        stack.advance(3_600)
        stack.sweep()
    assert re.search("problem +stopped runs +remind_overdue is stuck", cli("doctor").stdout)
    assert "hours overdue" in cli("show", "remind_overdue").stdout


def test_a_start_that_cannot_be_watched_still_says_that_it_started(stack, cli):
    cli.denied = {"GetItem"}
    result = cli("run", "remind_overdue")
    assert result.exit_code == 3
    assert f"Run {stack.run('remind_overdue').run} of remind_overdue is queued" in result.stdout


def test_a_function_that_dies_gets_one_line(stack, cli):
    stack.faults.kill_before()
    assert "Runtime.ExitError" in one_line(cli("run", "remind_overdue"), 3)


def wrong(cli, *words):
    return [(one["check"], one["status"]) for one in cli.json("doctor", *words) if one["status"] != "ok"]


def test_doctor_passes_a_sound_stack_and_carries_on_past_a_denial(stack, cli):
    stack.sweep()
    assert (wrong(cli), cli("doctor").exit_code) == ([], 0)
    assert wrong(cli, "--sender", "Shop <a@mail.example.com>", "--sender", "a@example.org") == [("senders", "problem")]
    cli.denied = {"GetAccount"}
    assert (wrong(cli), cli("doctor").exit_code) == ([("SES account", "unknown"), ("SES quota", "unknown")], 3)


def test_doctor_tries_again_when_it_is_throttled(stack, cli):
    stack.sweep()
    cli.throttled_once = {"GetAccount", "GetEmailIdentity", "GetFunctionConfiguration"}
    assert (wrong(cli), cli.throttled_once) == ([], set())


@pytest.mark.parametrize("owner_told", [True, False])
def test_doctor_finds_each_kind_of_trouble(stack, cli, owner_told):
    @stack.define
    def down(data, ctx):
        raise FailTurn("No database.")

    if not owner_told:
        stack.faults.refuse("MessageRejected", operation="SendEmail", times=None)
    stack.run_to_end("down")
    stack.client("sqs").send_message(QueueUrl=cli.outputs["DeadLetterQueueUrl"], MessageBody="{}")
    stack.sweep()
    stack.advance(600)
    quota = {"Max24HourSend": 200, "MaxSendRate": 1, "SentLast24Hours": 200}
    cli.account |= {"ProductionAccessEnabled": False, "SendQuota": quota}
    cli.verified, cli.subscription = {os.environ["EACHTURN_NOTICE_SENDER"]}, "PendingConfirmation"
    result = cli("doctor")
    assert result.exit_code == 1
    for said in (
        "warning +SES account +In the sandbox",
        "problem +SES account +The owner",
        "problem +SES quota +200 of 200",
        f"problem +senders +{os.environ['BILLING_SENDER']} is not verified",
        "problem +sweep +It last ran 10 min ago",
        "problem +dead letters .* 1 event ",
        "problem +stopped runs +down stopped with JOB_TURN_FAILED",
        "problem +alarms +They reach nobody",
    ):
        assert re.search(said, result.stdout)
    assert ("has not been told" not in result.stdout) == owner_told


def python(code):
    env = os.environ | {"PYTHONPATH": str(ROOT / "src")}
    return subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)


def test_help_needs_neither_boto3_nor_its_like():
    blocked = "import sys; sys.modules.update(boto3=None, botocore=None, stripe=None, yaml=None)"
    done = python(f"{blocked}; sys.argv.append('--help'); import eachturn.cli.__main__")
    assert (done.returncode, done.stderr) == (0, "")
    assert "retry-failed" in done.stdout


def test_without_typer_the_command_names_the_extra():
    done = python("import sys; sys.modules['typer'] = None; import eachturn.cli.__main__")
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
    assert "eachturn[cli]" in done.stderr
