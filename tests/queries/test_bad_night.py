"""One bad night, repaired from the command line alone."""

import json
from datetime import timedelta

from eachturn import Cron, job

NIGHTLY = job(schedule=Cron("0 2 * * *", enabled=True))
STEERING = "\x1b[2J\x1b]0;title\x07\u202e\r[bold red]x[/nothing]"


def test_a_missed_firing_a_bad_deploy_declined_cards_a_doubt_and_a_complaint(club, stack, cli, monkeypatch):
    club.join("ana", "bo", "cy", "di")
    club.decline("ed", "flo")
    monkeypatch.setenv("EACHTURN_VERSION", "good")
    club.define(declare=NIGHTLY, page_size=2)

    # Two o'clock passes, and no firing arrives.
    stack.sweep()
    stack.advance(timedelta(hours=18))
    stack.sweep()
    assert (club.told, "never started" in cli("jobs").stdout) == (["dues missed"], True)
    cli.takes_turns = False
    assert cli(*cli.suggested(stack.notices[0].text)[0], "--yes").exit_code == 0
    stack.faults.lose_answer(service="sesv2", where=lambda call: call.uid == "di")
    stack.take_turn()
    cli.takes_turns = True

    # A deploy breaks the run after its first page.
    monkeypatch.setenv("EACHTURN_VERSION", "bad")
    stack.define(NIGHTLY(lambda data, ctx: data["currency"]), name="dues")
    stack.settle()
    shown = cli.follow("jobs").stdout
    assert "a deploy fell in mid-run, code version bad" in shown
    assert "Raised at test_bad_night.py:" in shown
    monkeypatch.setenv("EACHTURN_VERSION", "mended")
    club.define(declare=NIGHTLY, page_size=2)
    assert cli(*cli.suggested(shown)[0], "--why", "The fix is out.").exit_code == 4

    # One member gives a new card, and the other leaves.
    club.join("ed")
    assert "ed@example.com" in cli("retry-failed", "dues", "--code", "card_declined", "--dry").stdout
    assert cli("retry-failed", "dues", "--row", "ed").exit_code == 4
    assert cli("dismiss", "dues", "--row", "flo", "--why", "Left the club.").exit_code == 0

    # Di asks where the receipt is. It did arrive, in the end.
    assert [
        (one["kind"], one["status"]) for one in cli.json("find", "di@example.com")["found"] if one["kind"] != "failure"
    ] == [
        ("email", "in_doubt"),
        ("stripe", "sent"),
    ]
    assert "row di" in cli("unsettled").stdout
    assert cli.follow("show", "dues", choice=1).exit_code == 0
    assert cli.follow("show", "dues").exit_code == 4

    # Flo asks to be forgotten.
    assert (cli("forget", "flo", "--yes").exit_code, cli("find", "flo").exit_code) == (0, 1)

    stack.sweep()
    assert (cli("jobs").exit_code, cli("unsettled").exit_code) == (0, 0)
    assert (club.mailed, len(stack.stripe.payments)) == (["ana", "bo", "cy", "di", "ed"], 5)


COMMANDS = [
    ["jobs"],
    ["runs"],
    ["show", "dues"],
    ["find", f"a{STEERING}"],
    ["unsettled"],
    ["retry-failed", "dues", "--dry"],
    ["forget", f"a{STEERING}", "--dry"],
    ["dismiss", "dues", "--yes", "--why", "Nobody will mend these, since " + "the member has left " * 5],
]


def test_each_command_has_json_fits_80_columns_and_prints_rows_inertly(club, stack, cli, monkeypatch):
    club.join(f"a{STEERING}", "bo", email="ana@example.com")
    stack.faults.lose_answer(service="sesv2")

    def handle(ctx, member):
        club.mail(ctx, member, subject="A long subject " * 10)
        raise ValueError(STEERING * 3)

    club.run(handle, NIGHTLY)
    stack.client.settle(
        "dues", row=stack.client.unsettled()[0].row, happened=False, why=STEERING[14:-1].replace("\r", "")
    )
    stack.faults.lose_answer(service="sesv2")
    club.run(handle, NIGHTLY)
    monkeypatch.setattr("eachturn.cli.terminal._UNWRAPPED", 80)
    for words in COMMANDS:
        assert json.loads(cli(*words, "--json").stdout)
        words = [*words[:2], stack.runs()[0].run, *words[2:]] if words[0] == "dismiss" else words
        printed = cli(*words, typed="").stdout
        assert not {"\x1b", "\x07", "\r", "\u202e"} & set(printed), words
        assert max(len(line) for line in printed.splitlines() if not line.startswith("  eachturn")) <= 80, printed
