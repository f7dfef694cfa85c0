"""Seeing, steering and repairing runs from the command line."""

import csv
import getpass
import io
import json
import re
import shlex
from datetime import timedelta
from types import SimpleNamespace

import pytest

from eachturn import FailTurn
from eachturn._effects.registry import KINDS
from invoicing import fill

STEERING = "\x1b[2J\x1b]0;title\x07\x9b31m\u202e\u2066\r\x08[bold red]x[/nothing] :smile:"


@pytest.fixture
def walk(stack):
    """Makes the job `walk`, which calls `act(item, ctx)` for each of the items."""

    def make(items, act, **options):
        def source(cursor):
            return ((item, n) for n, item in enumerate(items) if cursor is None or n > cursor)

        @stack.define(name="walk")
        def handler(data, ctx):
            ctx.job.each_in(source, lambda item: act(item, ctx), key=str, name="items", **options)

    return make


def suggested(result):
    """The words of the command that was printed last."""
    return shlex.split(re.findall(r"^  eachturn (.*)", result.stdout, re.MULTILINE)[-1])


def mail(item, ctx):
    ctx.sdk.send_email("billing", to=f"reader{item}@example.com", subject="News", body="Hello.")


def test_run_follows_a_job_to_its_end_with_its_rate(stack, cli, walk):
    walk(range(30), lambda item, ctx: stack.advance(10), page_size=10)
    result = cli("run", "walk", "--data", '{"a": 0}')
    assert result.exit_code == 0
    assert cli.events == [
        {"action": "run_now", "job": "walk", "data": {"a": 0}, "wait": False, "by": getpass.getuser()}
    ]
    assert "20 done, 0 failed, 2 turns  0.1 rows a second" in result.stdout
    assert "completed  30 done, 0 failed, 3 turns" in result.stdout


def test_no_rate_is_shown_before_any_row_is_counted(stack, cli):
    @stack.define
    def idle(data, ctx):
        stack.advance(10)
        if (turn := ctx.job.position or 0) < 3:
            return ctx.job.next(turn + 1)
        return None

    result = cli("run", "idle")
    assert "0 done, 0 failed, 2 turns" in result.stdout
    assert "rows a second" not in result.stdout


def test_a_bad_night_is_repaired_by_the_command_that_show_suggests(stack, cli, walk):
    def broken(item, ctx):
        if item < 3:
            mail(item, ctx)
        if item < 110:
            raise ValueError(f"Row {item} has no 'plan{item}'.")
        if item < 120:
            raise KeyError("amount" if item < 117 else "due")

    walk(range(130), broken)
    stack.run_to_end("walk")
    shown = cli("show", "walk")
    assert shown.exit_code == 4
    assert [(cause["rows"], cause["code"]) for cause in cli.json("show", "walk")["causes"]] == [
        (110, "ValueError"),
        (7, "KeyError"),
        (3, "KeyError"),
    ]
    assert re.search(r"110 +ValueError +0: Row 0 has no 'plan0'", shown.stdout)
    assert len(cli.json("failures", "walk")) == len(cli("failures", "walk", "--csv").stdout.splitlines()) - 1 == 120
    assert "first 100" in cli("failures", "walk").stderr

    walk(range(130), lambda item, ctx: item < 3 and mail(item, ctx))
    repaired = cli(*suggested(shown))
    assert (repaired.exit_code, len(stack.emails)) == (0, 3)
    assert "completed  120 done" in repaired.stdout
    assert cli(*suggested(cli("show", "walk", stack.runs("walk")[0].run))).exit_code == 0


def test_a_stopped_run_shows_its_error_and_needs_force_once_followed(stack, cli, walk):
    def down(item, ctx):
        raise FailTurn("The database is down.")

    walk([1], down)
    stopped = stack.run_to_end("walk")
    shown = cli("show", "walk", "--stack", "eachturn-test")
    assert (shown.exit_code, suggested(shown)) == (1, ["resume", "walk", stopped.run, "--stack", "eachturn-test"])
    assert "JOB_TURN_FAILED: The database is down." in shown.stdout

    walk([1], mail)
    stack.run_to_end("walk")
    refused = cli(*suggested(shown))
    assert refused.exit_code == 2
    assert "add --force" in refused.stderr
    assert [run["run"] for run in cli.json("runs", "--status", "stopped")] == [stopped.run]
    assert cli(*suggested(cli("show", "walk", stopped.run_uid))).exit_code == 0


def test_pause_resume_and_cancel_only_send_events(stack, cli, walk):
    walk(range(4), mail, page_size=1)
    cli.takes_turns = False
    for words, status in [
        (("run", "walk", "--no-watch"), "queued"),
        (("pause", "walk"), "paused"),
        (("resume", "walk", "--no-watch"), "queued"),
        (("cancel", "walk"), "cancelled"),
    ]:
        result = cli(*words)
        assert (result.exit_code, stack.run("walk").status) == (0, status)
        assert f"is {status}" in result.stdout
        # Only a start reads the table, to look for a recent run over the same rows.
        reads = ["Query"] if words[0] == "run" else []
        assert [call.operation for call in cli.calls] == ["DescribeStacks", *reads, "Invoke"]


def test_a_skipped_start_and_an_unfinished_watch_have_their_own_exit_codes(stack, cli, walk):
    walk(range(4), mail, page_size=1)
    cli.takes_turns = False
    first = stack.fire("walk")
    assert [cli("run", "walk", option).exit_code for option in ("--watch", "--no-watch")] == [1, 1]
    watched = cli("watch", "walk", "--timeout", "3", "--json")
    assert (watched.exit_code, json.loads(watched.stdout)["run"]) == (5, first.run)
    stack.advance(timedelta(minutes=11))
    assert suggested(cli("show", "walk")) == ["doctor"]


def test_lanes_are_summed_live_shown_in_their_run_and_never_scanned_for(stack, cli):
    stack.fill("invoices", fill.invoices(12))

    @stack.define
    def wide(data, ctx):
        ctx.job.each("invoices", {}, lambda row: 1 / 0, lanes=2, page_size=2)

    cli.takes_turns = False
    stack.fire("wide")
    stack.take_turn()
    stack.take_turn()
    assert stack.runs("wide")[0].failed == 0
    assert [run["failed"] for run in cli.json("runs")] == [4]
    assert [cause["rows"] for cause in cli.json("show", "wide")["causes"]] == [4]
    assert re.findall(r"lane (\d) +queued +0 +2", cli("show", "wide").stdout) == ["0", "1"]
    for command in ("runs", "show", "failures", "emails"):
        cli(command, "wide")
        assert {call.operation for call in cli.calls} <= {"DescribeStacks", "GetItem", "Query"}


def test_a_doubt_comes_first_and_is_sent_again_only_when_asked(stack, cli, walk):
    walk(range(4), mail)
    stack.faults.lose_answer(3, operation="SendEmail")
    stack.run_to_end("walk")
    stack.deliver_ses_event(stack.emails[1], "Bounce")
    listed = cli("emails", "walk").stdout.splitlines()[1:]
    assert [line.split()[0] for line in listed] == ["in_doubt", "bounced", "sent", "sent"]
    assert [email["row"] for email in cli.json("emails", "walk", "--unsettled")] == ["2"]
    assert [email["row"] for email in cli.json("emails", "walk", "--to", "READER3@")] == ["3"]
    assert re.search(r"in_doubt +2 +Email may have been sent +reader2@example.com: News", cli("show", "walk").stdout)
    assert (cli("retry-failed", "walk").exit_code, len(stack.emails)) == (4, 4)
    assert (cli("retry-failed", "walk", "--resend-in-doubt").exit_code, len(stack.emails)) == (0, 5)


def test_try_shows_emails_as_they_read_and_sends_them_only_when_live(stack, cli, walk):
    def rich_mail(item, ctx):
        html = "<style>p {{}}</style><p>Dear {name},</p><p><a href='https://example.com/pay'>Pay</a></p>"
        ctx.sdk.send_email("billing", to="Zoë <zoe@example.com>", subject="Hi {name}", html=html, data={"name": item})

    walk(["A & B", "C"], rich_mail)
    result = cli("try", "walk", "--limit", "1")
    lines = [line.strip("│ ") for line in result.stdout.splitlines()]
    assert lines[2:8] == ["To: Zoë <zoe@example.com>", "Subject: Hi A & B", "", "Dear A & B,", "", lines[7]]
    assert lines[7] == "Pay <https://example.com/pay>"
    assert (result.exit_code, stack.emails) == (0, [])
    assert (cli("try", "walk", "--live").exit_code, len(stack.emails)) == (0, 2)


def test_try_lists_writes_and_stripe_writes(stack, cli):
    stack.fill("orders", fill.orders(1))
    result = cli("try", "bill_orders")
    assert "POST /v1/payment_intents" in result.stdout
    assert "0 emails, 2 writes and 1 Stripe write were only shown" in result.stdout


def test_try_gives_a_table_to_a_kind_of_effect_that_has_no_drawing(stack, cli, walk, monkeypatch):
    walk([], mail)
    answer = stack.try_job("walk") | {"texts": [{"row": "7", "to": "+15550100", "parts": ["Hi"]}]}
    monkeypatch.setattr(stack, "_invoke", lambda *_, **__: answer)
    kinds = (*KINDS, SimpleNamespace(try_list="texts", noun="text message"))
    monkeypatch.setattr("eachturn._client.client.KINDS", kinds)
    shown = cli("try", "walk").stdout
    assert re.search(r'Text messages\nrow +to +parts *\n7 +\+15550100 +\["Hi"\]', shown)
    assert "0 Stripe writes and 1 text message were only shown" in shown


@pytest.mark.parametrize("command", ["show", "failures", "failures --csv", "failures --json", "emails", "try"])
def test_a_rows_text_cannot_steer_the_terminal(stack, cli, walk, command):
    def hostile(item, ctx):
        ctx.sdk.send_email("billing", to="a@example.com", subject="\u202e[/nothing]", body=item)
        raise ValueError(item)

    walk([STEERING], hostile)
    stack.run_to_end("walk")
    output = cli(*command.split(), "walk").stdout_bytes.decode()
    assert output.replace("\n", "").isprintable()
    assert "\\u202e\\u2066\\r" in output
    assert "[bold red]x[/nothing] :smile:" in output


def test_the_csv_starts_no_formula(stack, cli, walk):
    def refuse(item, ctx):
        raise ValueError(item)

    walk(["=1+1", "+1", "-1", "@SUM(A1)", " =1", "a;=1", 'plain, "é"'], refuse)
    stack.run_to_end("walk")
    rows = csv.DictReader(io.StringIO(cli("failures", "walk", "--csv").stdout))
    assert [row["uid"] for row in rows] == ["'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =1", "a;'=1", 'plain, "é"']


def test_watch_stays_with_a_paused_run_until_its_lanes_have_noticed(stack, cli):
    stack.fill("invoices", fill.invoices(6))

    @stack.define
    def wide(data, ctx):
        ctx.job.each("invoices", {}, lambda row: mail(row["uid"], ctx), lanes=2)

    cli.takes_turns = False
    stack.fire("wide")
    stack.faults.kill_after(operation="SendEmail")
    stack.take_turn()
    stack.pause("wide")
    began = stack.now
    cli("watch", "wide", "--timeout", "20")
    assert stack.now - began >= timedelta(seconds=20)
