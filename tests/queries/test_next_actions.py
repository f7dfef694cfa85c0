"""Each command that `show` suggests is accepted, and helps."""

from datetime import timedelta

import pytest

from eachturn import FailTurn, Hold, NotMade, job
from eachturn.enumerators import csv_rows


def follow_to_the_end(cli, stack, *, choice=0, given=None):
    """Does what `show` says until it says that there is nothing to do. Returns the commands' names."""
    done, words = [], ["show", "dues"]
    for _ in range(8):
        shown = cli(*words).stdout
        if "Nothing to do" in shown or not (suggested := cli.suggested(shown.partition("\nNext\n")[2])):
            return done
        words = suggested[choice if suggested[0][0] == "settle" else 0]
        if words[0] != "show":
            result = cli(*[given() if word == "ID" else word for word in words])
            assert result.exit_code != 2, result.stderr
            done.append(words[0])
            stack.settle()
            words = ["show", "dues"]
    raise AssertionError(f"The advice goes round in a circle: {done}")


def raising(error):
    def handle(ctx, member):
        raise error

    return handle


ROW_TROUBLES = {
    "KeyError": lambda club: lambda ctx, member: member["phone"],
    "card_declined": lambda club: lambda ctx, member: club.charge(ctx, member | {"card": "pm_card_chargeDeclined"}),
    "EMAIL_BAD_ADDRESS": lambda club: lambda ctx, member: club.mail(ctx, {"email": "none"}),
    "EMAIL_PLACEHOLDER_MISSING": lambda club: (
        lambda ctx, member: club.mail(ctx, member, body="{name}", data={"other": 1})
    ),
    "EMAIL_INVALID": lambda club: lambda ctx, member: club.mail(ctx, member, subject="x" * 1_000),
    "CONDITION_FAILED": lambda club: lambda ctx, member: ctx.sdk.update("members", "nobody", {"owes": False}),
    "INVALID_VALUE": lambda club: lambda ctx, member: ctx.sdk.update("members", member, {"for": timedelta(1)}),
    "HTTP_REFUSED": lambda club: lambda ctx, member: ctx.sdk.http("crm").post("https://other.example.com/"),
    "NOT_MADE": lambda club: lambda ctx, member: ctx.sdk.once("sms", lambda: raising(NotMade())(ctx, member)),
    "JOB_ITEM_TIMEOUT": lambda club: lambda ctx, member: (club.stack.advance(61), club.mail(ctx, member)),
}


@pytest.mark.parametrize("code", ROW_TROUBLES)
def test_a_failed_row_is_retried(club, stack, cli, code):
    club.join("ana")
    assert club.run(ROW_TROUBLES[code](club)).failures[0].code == code
    club.define(club.mail)

    assert (follow_to_the_end(cli, stack), club.mailed) == (["retry-failed"], ["ana"])


def refusing(**fault):
    def arrange(club):
        club.stack.faults.refuse(times=1_000, **fault)
        return lambda ctx, member: (ctx.sdk.http("crm").post("/seen"), club.collect(ctx, member))

    return arrange


TURN_TROUBLES = {
    "JOB_TURN_FAILED": lambda club: raising(FailTurn()),
    "JOB_SETUP": lambda club: lambda ctx, member: ctx.sdk.stripe("missing"),
    "JOB_LEASE_EXPIRED": lambda club: lambda ctx, member: club.stack.kill(),
    "JOB_HELD_TOO_LONG": lambda club: raising(Hold(86_400)),
    "SES_REFUSED": refusing(
        service="sesv2", where=lambda call: call.uid == "ana", code="AccessDeniedException", status=403
    ),
    "STRIPE_BAD_KEY": refusing(service="stripe", code="api_key_expired", status=401),
    "TABLE_UNAVAILABLE": refusing(table="members", operation="UpdateItem", code="AccessDeniedException", status=400),
    "HTTP_BAD_SECRET": refusing(service="http", code="unauthorized", status=401),
}


@pytest.mark.parametrize("code", TURN_TROUBLES)
def test_a_stopped_run_is_resumed_by_the_command_in_its_notice(club, stack, cli, code):
    club.join("ana")
    handle = TURN_TROUBLES[code](club)
    assert club.run(handle).error.code == code
    stack.faults.clear()
    club.define(club.mail if code.startswith("JOB") else handle)

    assert (cli(*cli.suggested(stack.notices[-1].text)[0]).exit_code, club.mailed) == (0, ["ana"])


def test_a_run_past_max_failures_is_resumed_and_then_retried(club, stack, cli):
    club.decline("ana", "bo")
    assert club.run(max_failures=0).error.code == "JOB_MAX_FAILURES"
    club.join("ana", "bo")

    assert (follow_to_the_end(cli, stack), club.mailed) == (["resume", "retry-failed"], ["ana", "bo"])


def test_a_run_out_of_turns_is_resumed(club, stack, cli):
    club.join("ana", "bo")
    assert club.run(declare=job(max_turns=1), page_size=1).error.code == "JOB_MAX_TURNS"

    assert (follow_to_the_end(cli, stack), club.mailed) == (["resume"], ["ana", "bo"])


DOUBTS = {
    "EMAIL_IN_DOUBT": ("sesv2", lambda club: club.mail),
    "EFFECT_IN_DOUBT": ("http", lambda club: lambda ctx, member: ctx.sdk.http("crm").post("/sms")),
}


@pytest.mark.parametrize("happened", [False, True])
@pytest.mark.parametrize("code", DOUBTS)
def test_a_row_in_doubt_is_settled_before_it_is_retried(club, stack, cli, code, happened):
    service, handle = DOUBTS[code]
    club.join("ana")
    stack.faults.lose_answer(service=service)
    assert club.run(handle(club)).failures[0].code == code
    assert cli.suggested(stack.notices[0].text)[happened][0] == "settle"

    assert follow_to_the_end(cli, stack, choice=happened) == ["settle", "retry-failed"]
    assert (stack.status("dues").firing.status, len(stack.emails) + len(stack.http.calls)) == (
        "completed",
        2 - happened,
    )


@pytest.mark.parametrize(("hours", "commands"), [(1, ["retry-failed"]), (30, ["settle", "retry-failed"])])
def test_a_payment_in_doubt_is_asked_again_while_stripe_remembers_it(club, stack, cli, hours, commands):
    club.join("ana")
    stack.faults.lose_answer(service="stripe", times=3)
    assert club.run().failures[0].code == "STRIPE_IN_DOUBT"
    stack.advance(timedelta(hours=hours))

    assert follow_to_the_end(cli, stack, choice=1, given=lambda: stack.stripe.payments[0].id) == commands
    assert (len(stack.stripe.payments), club.mailed) == (1, ["ana"])


def test_a_doubt_outside_any_row_is_settled_before_the_run_is_resumed(club, stack, cli):
    stack.define(lambda data, ctx: club.mail(ctx, {"email": "ops@example.com"}) and None, name="dues")
    stack.faults.lose_answer(service="sesv2")
    assert stack.run_to_end("dues").status == "stopped"

    assert (follow_to_the_end(cli, stack, choice=1), club.mailed) == (["settle", "resume"], ["ops"])


def test_an_unfinished_row_is_finished_in_the_run_that_paid(club, stack, cli):
    club.join("ana", email="none")
    club.run()
    club.join("ana")
    assert stack.run_to_end("dues").failures[0].code == "ROW_UNFINISHED"

    assert follow_to_the_end(cli, stack) == ["retry-failed", "retry-failed"]
    assert (len(stack.stripe.payments), club.mailed, stack.client.unsettled()) == (1, ["ana"], [])


def test_a_run_whose_file_has_changed_is_cancelled_and_started_anew(stack, cli, tmp_path):
    (file := tmp_path / "rows.csv").write_text("n\n1\n2\n")
    stack.define(
        lambda data, ctx: ctx.job.each_in(lambda at: csv_rows(file, cursor=at), str, page_size=1).done, name="dues"
    )
    stack.fire("dues", data={"month": 12})
    file.write_text("n\n1\n2\n3\n")
    stack.settle()

    cancel, start = cli.suggested(cli("show", "dues").stdout)

    assert (cli(*cancel).exit_code, cli(*start).exit_code) == (0, 0)
    assert (stack.run("dues").result, stack.client.get("dues").params) == (3, {"month": 12})


@pytest.mark.parametrize("status", ["queued", "held", "retrying", "paused", "waiting", "skipped"])
def test_an_unfinished_run_is_brought_to_its_end(club, stack, cli, status):
    club.join("ana", "bo")
    troubles = {"held": [Hold(3_000)], "retrying": [FailTurn()]}.get(status, [])

    def handle(ctx, member):
        if troubles:
            raise troubles.pop()
        club.collect(ctx, member)

    club.define(handle, page_size=1, lanes=1 + (status == "waiting"))
    run = stack.fire("dues")
    run = stack.pause("dues") if status in ("paused", "skipped") else run
    run = stack.fire("dues") if status == "skipped" else run
    cli.takes_turns = False
    suggested = cli.suggested(cli("show", "dues", run.run).stdout)[0]
    suggested = cli.suggested(cli(*suggested).stdout)[0] if suggested[0] == "show" else suggested
    cli.takes_turns = True

    assert (run.status, cli(*suggested).exit_code, club.mailed) == (status, 0, ["ana", "bo"])


def test_a_cancel_is_undone_and_an_expired_run_is_started_anew_for_its_organisation(club, stack, cli):
    club.join("ana", "bo", "cy", org="north")
    club.define(page_size=1)
    stack.fire("dues", org="north")
    stack.cancel("dues")
    cli.takes_turns = False
    assert cli(*cli.suggested(cli("show", "dues").stdout)[0], "--no-watch").exit_code == 0
    stack.pause("dues")
    stack.advance(timedelta(days=31))
    stack.sweep()
    cli.takes_turns = True

    assert (stack.run("dues").error.code, follow_to_the_end(cli, stack)) == ("JOB_EXPIRED", ["run"])
    assert (stack.run("dues").org, club.mailed) == ("north", ["ana", "bo", "cy"])


def test_a_retry_is_not_suggested_while_a_newer_run_would_refuse_it(club, stack, cli):
    club.decline("ana", "bo")
    first = club.run(page_size=1)
    newer = stack.fire("dues")
    cli.takes_turns = False

    assert cli.suggested(cli("show", "dues", first.run).stdout) == [["show", "dues", newer.run]]


def test_one_customers_lapsed_run_is_started_anew_for_that_customer_alone(club, stack, cli):
    club.join("ana", "bo")
    club.define()
    stack.run_now("dues", rows=["ana"], wait=False)
    stack.pause("dues")
    stack.advance(timedelta(days=31))
    stack.sweep()

    assert (cli.follow("show", "dues").exit_code, club.mailed) == (0, ["ana"])
