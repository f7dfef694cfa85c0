"""Parameters, schedules and backfills from the command line."""

import re
import sys
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from types import SimpleNamespace
from typing import Annotated, Literal

import msgspec
import pydantic
import pytest

from eachturn import Cron, job
from eachturn.cli.commands import app


@dataclass
class Window:
    days: int = 1


@dataclass
class Plain:
    period: Annotated[date | None, msgspec.Meta(description="The month to bill.")]
    account: str = ""
    dry_run: bool = True
    fee: Decimal = Decimal(0)
    tier: Literal[1, 2] = 1
    seats: list[int] = field(default_factory=list)
    window: Window = field(default_factory=Window)


class Model(pydantic.BaseModel):
    period: date | None = pydantic.Field(description="The month to bill.")
    account: str = ""
    dry_run: bool = True
    fee: Decimal = Decimal(0)
    tier: Literal[1, 2] = 1
    seats: list[int] = []
    window: Window = Window()


@pytest.fixture
def seen(stack):
    """The days that the job `nightly` has run for."""
    days = []

    @stack.define
    @job(schedule=Cron("30 0 * * *", tz="Asia/Tokyo", enabled=True))
    def nightly(data, ctx):
        days.append(ctx.job.window_start.day + 1)

    return days


def params(*pairs):
    return [word for pair in pairs for word in ("--param", pair)]


@pytest.mark.parametrize("kind", [Plain, Model])
def test_parameters_are_read_by_their_types_and_listed_in_help(stack, cli, kind):
    given = []
    stack.define(job(params=kind)(lambda params, ctx: given.append(params)), name="bill")
    pairs = "period=2026-11-01", "account=007", "dry_run=false", "fee=0.10", "tier=2", "seats=3", "window.days=7"

    assert cli("run", "bill", *params(*pairs)).exit_code == 0
    assert cli("try", "bill", "--data", '{"tier": 2}', *params("period=null", "seats=1", "seats=2")).exit_code == 0

    values = {"account": "007", "dry_run": False, "fee": Decimal("0.10"), "seats": [3], "window": Window(7)}
    assert given == [kind(period=date(2026, 11, 1), tier=2, **values), kind(period=None, tier=2, seats=[1, 2])]
    shown = " ".join(cli("run", "bill", "--help").stdout.split())
    assert "--param period=YYYY-MM-DD The month to bill. [required]" in shown
    assert "--param tier=1|2 [default: 1]" in shown
    assert "--param window.days=N" in shown
    for pairs, said in [
        (["period=null", "dryrun=true"], "no parameter `dryrun`"),
        (["period=null", "dry_run=maybe"], "`dry_run`"),
        (["period=November"], "`period`"),
        (["period=null", "period=null"], "is not a list"),
        (["period"], "NAME=VALUE"),
    ]:
        refused = cli("run", "bill", *params(*pairs))
        assert (refused.exit_code, said in refused.stderr) == (2, True), refused.stderr
    assert len(stack.runs()) == 1


def test_a_job_with_no_declared_parameters_takes_no_param_and_help_outlives_a_lost_stack(stack, cli, seen):
    assert "declares no parameters" in cli("run", "nightly", "--param", "dry_run=false").stderr
    helped = cli("run", "nightly", "--help", "--stack", "nowhere")
    assert (helped.exit_code, "--window-start" in helped.stdout, "no stack" in helped.stderr) == (0, True, True)
    assert (cli("run", "--help").exit_code, cli.calls, stack.runs()) == (0, [], [])


def test_a_key_a_time_and_an_organisation(stack, cli, seen):
    for org in ("acme", "acme", "globex"):
        assert cli("run", "nightly", "--org", org, "--key", org, "--at", "2027-02-01T06:00:00Z").exit_code == 0
    assert (len(stack.runs()), seen) == (2, [])
    assert cli("cancel", "nightly", "--org", "acme").exit_code == 0
    assert [(run["org"], run["status"]) for run in cli.json("runs", "--org", "acme")] == [("acme", "cancelled")]
    assert "For the organisation globex" in cli("show", "nightly", "--org", "globex").stdout


def test_both_kinds_of_schedule_are_listed_paused_and_resumed(stack, cli, seen):
    stack.client.schedules.put("nightly", Cron("0 9 * * MON", tz="Europe/London"), org="acme\u202e")
    assert "until a deploy changes this schedule" in cli("schedules", "nightly", "--pause").stdout
    listed = cli("schedules", "nightly").stdout
    assert re.search(r"nightly +default +paused +cron\(30 0 .* Asia/Tokyo +since .* missed +in code", listed)
    assert re.search(r"acme\\u202e +default +on .* Mon 2027-01-11 09:00 GMT +at run time", listed)
    stack.run_until("2027-01-06T00:00:00Z")
    assert "next at Thu 2027-01-07 00:30 JST" in cli("schedules", "nightly", "--resume").stdout
    stack.run_until("2027-01-07T00:00:00Z")
    assert seen == [7]
    assert cli("schedules", "nightly", "--org", "nobody", "--pause").exit_code == 2
    del cli.outputs["ScheduleGroup"]
    assert "`eachturn sync`" in cli("schedules").stderr


DECEMBER = "backfill", "nightly", "--from", "2026-12-10", "--to", "2026-12-13"


def test_a_backfill_lists_starts_only_when_told_and_is_safe_to_repeat(stack, cli, seen):
    cli.takes_turns = False
    stack.run_to_end("nightly", scheduled_time="2026-12-10T15:30:00Z")
    unasked = cli(*DECEMBER)
    assert re.findall(r"(\d+) 00:30 JST +(\w+)", unasked.stdout) == [
        ("10", "missing"),
        ("11", "completed"),
        ("12", "missing"),
        ("13", "missing"),
    ]
    assert (unasked.exit_code, cli(*DECEMBER, "--yes", "--dry-run").exit_code, len(stack.runs())) == (2, 0, 1)
    # A template with no schedule group still has the times in the job's code.
    del cli.outputs["ScheduleGroup"]
    assert [cli(*DECEMBER, "--yes", "--force").exit_code for _ in range(2)] == [0, 0]
    stack.settle()
    assert seen == [11, 10, 12, 13]
    assert (cli(*DECEMBER).exit_code, cli.json(*DECEMBER, "--yes")["started"]) == (0, False)


def test_a_backfill_asks_on_a_terminal_and_is_cancelled_as_a_whole(stack, cli, seen, monkeypatch, capsys):
    def answer(typed):
        monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True, readline=lambda: typed))
        app([*DECEMBER, "--force"], standalone_mode=False)

    cli.takes_turns = False
    answer("\n")
    assert ("Start 4 runs of nightly" in capsys.readouterr().err, stack.runs()) == (True, [])
    answer("y\n")
    stack.take_turn()
    assert "still to begin" in cli("backfill", "nightly").stdout
    assert "is cancelled" in cli("backfill", "nightly", "--cancel").stdout
    stack.settle()
    assert seen == [10]
    assert "No backfill" in cli("backfill", "nightly").stdout


def test_a_backfill_that_makes_no_sense_starts_nothing(stack, cli, seen):
    for words, said in [
        (("--from", "yesterday"), "Give a date"),
        (("--from", "2026-12-13", "--to", "2026-12-10"), "before it starts"),
        (("--from", "0001-01-01"), "more than 1,000 scheduled runs"),
        (("--from", "2026-12-10", "--org", "acme"), "no schedule of its own"),
        (("--from", "2026-12-10", "--cron", "every day"), "cannot be scheduled"),
        (("--from", "2026-12-10", "--data", "{}"), "go with --cron"),
        (("--from", "2026-12-10", "--cancel"), "takes only --org"),
    ]:
        refused = cli("backfill", "nightly", "--yes", *words)
        assert (refused.exit_code, said in refused.stderr) == (2, True), refused.stderr
    assert stack.runs() == []
