"""What happened?"""

import inspect
import json
import time

import pytest

from eachturn import Hold, Refused


def here():
    return f"test_timeline.py:{inspect.currentframe().f_back.f_lineno}"


def story(stack):
    return [(one.what, one.by or one.version or one.code, one.times) for one in stack.client.explain("dues").history]


def test_the_history_has_failures_a_deploy_and_who_did_what(club, stack, cli, monkeypatch):
    club.join("ana", "bo", "cy")
    monkeypatch.setenv("EACHTURN_VERSION", "v1")
    club.define(page_size=1)
    stack.fire("dues")
    stack.client.pause("dues", by="ops", why="Checking the amounts.")
    monkeypatch.setenv("EACHTURN_VERSION", "v2")
    lines = []

    def dues(data, ctx):
        lines.append(here()), data["missing"]

    stack.define(dues)
    club.send("resume", by="dev", force=True)

    assert story(stack) == [
        ("started", None, 1),
        ("first turn", "v1", 1),
        ("paused", "ops", 1),
        ("resumed with force", "dev", 1),
        ("deployed", "v2", 1),
        ("turn failed", "KeyError", 4),
        ("stopped", "KeyError", 1),
    ]
    shown = cli("show", "dues").stdout
    for words in (
        "paused, by ops: Checking the amounts.",
        "a deploy fell in mid-run, code version v2",
        f"at {lines[0]}",
    ):
        assert words in shown
    assert f"It was raised at {lines[0]}" in stack.notices[0].text


def test_the_version_is_a_digest_of_the_apps_source_and_templates(stack, tmp_path, monkeypatch):
    (tmp_path / "choir/jobs").mkdir(parents=True)
    (tmp_path / "choir/__init__.py").write_text("from eachturn import App\napp = App()\n")
    (tmp_path / "choir/jobs/dues.py").write_text("def handler(data, ctx):\n    return ctx.job.next(1)\n")
    monkeypatch.syspath_prepend(tmp_path)
    stack.deploy_app("choir")
    stack.fire("dues")
    stack.cold_start()
    stack.take_turn()
    assert [what for what, _, _ in story(stack)] == ["started", "first turn"]

    (tmp_path / "choir/emails/de").mkdir(parents=True)
    for changed in ("prices.py", "emails/de/receipt.txt", "emails/receipt.html"):
        (tmp_path / "choir" / changed).write_text("DUES = 900\n")
        stack.cold_start()
        stack.take_turn()
    assert [what for what, _, _ in story(stack)[2:]] == ["deployed"] * 3


def test_the_history_is_bounded_and_keeps_its_beginning(club, stack):
    def dues(data, ctx):
        if len(stack.nudges) < 40:
            raise Hold(1, "Waiting." * 500, code=f"WAIT_{len(stack.nudges)}")

    stack.define(dues)
    run = stack.run_to_end("dues")

    assert (len(run.history), run.history_dropped, run.history[0].what, run.history[-1].what) == (
        30,
        13,
        "started",
        "completed",
    )


def test_a_failed_row_keeps_its_line_and_its_invocation(club, stack, cli):
    lines = []
    club.join("ana", "bo")
    club.run(lambda ctx, member: (lines.append(here()), member["phone"]), page_size=1)

    failed = list(stack.client.failures("dues"))

    assert ({row.where for row in failed}, len({row.request_id for row in failed} - {None})) == (set(lines), 2)
    assert (cli.json("failures", "dues")[0]["where"], f"({lines[0]})" in cli("show", "dues").stdout) == (lines[0], True)


@pytest.mark.parametrize(("megabytes", "blamed"), [("16", True), ("1000000", False)])
def test_a_run_that_died_names_the_row_in_hand_and_says_when_memory_was_short(
    club, stack, cli, monkeypatch, megabytes, blamed
):
    monkeypatch.setenv("AWS_LAMBDA_FUNCTION_MEMORY_SIZE", megabytes)
    club.join("ana")
    club.define(lambda ctx, member: (club.mail(ctx, member), stack.kill()))
    stack.fire("dues")
    stack.advance(400)
    stack.sweep()

    shown = cli("show", "dues").stdout

    assert ("In flight when it died: ana" in shown, "Memory is the likely cause" in shown) == (True, blamed)


@pytest.fixture
def cloudwatch(stack, caplog):
    """Puts what the function has logged so far, and any other lines, in the stack's log group."""
    logs, group = stack.client("logs"), stack._outputs["JobsLogGroupName"]
    logs.create_log_group(logGroupName=group)
    logs.create_log_stream(logGroupName=group, logStreamName="one")

    def deliver(*others):
        from aws_lambda_powertools import Logger

        lines = [
            Logger(service="eachturn").registered_formatter.format(one)
            for one in caplog.records
            if one.name == "eachturn"
        ]
        caplog.clear()
        if events := [{"timestamp": int(time.time() * 1000), "message": line} for line in (*lines, *others)]:
            logs.put_log_events(logGroupName=group, logStreamName="one", logEvents=events)

    return deliver


def test_logs_gives_a_runs_lines_or_one_rows_and_no_other_runs(club, stack, cli, cloudwatch):
    club.join("ana", "bo")
    first = club.run(lambda ctx, member: ctx.log.info("Seen\x1b[2J", extra={"who": member["uid"]}), lanes=2)
    stack.run_to_end("dues")
    cloudwatch()

    lines = [json.loads(line) for line in cli("logs", "dues", first.run, "--json").stdout.splitlines()]

    assert sorted(line["fields"]["who"] for line in lines if "who" in line["fields"]) == ["ana", "bo"]
    (line,) = cli("logs", "dues", "--row", "bo").stdout.splitlines()
    assert ("Seen\\x1b[2J" in line, 'who="bo"' in line) == (True, True)
    assert "the first 1 lines" in cli("logs", "dues", "--limit", "1").stderr


def test_logs_ends_with_what_lambda_said_of_a_turn_that_died(club, stack, cloudwatch):
    club.join("ana")
    club.define(lambda *_: stack.kill())
    stack.fire("dues")
    said = f"REPORT RequestId: {stack.run('dues').request_id} Status: error Error Type: Runtime.OutOfMemory"
    cloudwatch(said, "REPORT RequestId: another")
    stack.advance(400)
    stack.sweep()

    assert [line.message for line in stack.client.logs("dues") if line.level is None] == [said]


def test_logs_can_follow_a_run_to_its_end(club, stack, cloudwatch):
    club.join("ana", "bo", "cy")
    club.define(lambda ctx, member: (ctx.log.info("Seen"), cloudwatch()), page_size=1)
    stack.fire("dues")

    assert sorted(line.fields["row"] for line in stack.client.logs("dues", follow=True) if line.message == "Seen") == [
        "ana",
        "bo",
        "cy",
    ]


def test_logs_that_cannot_be_read_name_the_grant(club, stack, cli):
    club.run()
    cli.denied = {"FilterLogEvents"}
    refused = cli("logs", "dues")

    assert (refused.exit_code, "logs:FilterLogEvents" in refused.stderr, "eachturn sync" in refused.stderr) == (
        3,
        True,
        True,
    )
    with pytest.raises(Refused):
        stack.client.logs("other")


def test_the_causes_of_very_many_failures_are_estimated_and_say_so(stack, cli, monkeypatch):
    monkeypatch.setattr("eachturn._queries.failures.MOST_ROWS", 20)

    def dues(data, ctx):
        ctx.job.each_in(lambda at: ((n, n) for n in range(at or 0, 24) if n != at), fail, page_size=6)

    def fail(number):
        raise KeyError("phone") if number % 3 else ValueError("No card.")

    stack.define(dues)
    stack.run_to_end("dues")
    shown = cli.json("show", "dues")

    assert [(cause["code"], cause["rows"]) for cause in shown["causes"]] == [("KeyError", 16), ("ValueError", 8)]
    assert "estimated from 12 of the failed rows" in shown["warnings"][0]
