"""Mend only these."""

from decimal import Decimal

import pytest

from eachturn import Add, App, BadEvent, Table, job
from eachturn.enumerators import sequence
from lending import codes


@pytest.fixture(params=["table", "lanes", "list"])
def bad_night(request, club, stack):
    """Ana's and Bo's cards were declined, and Cy has no address. All three have since been mended."""
    club.decline("ana", "bo")
    club.join("cy", email="none")
    club.join("di")

    def over_a_list(data, ctx):
        names = lambda cursor: sequence(["ana", "bo", "cy", "di"], key=str, cursor=cursor)  # noqa: E731
        ctx.job.each_in(names, lambda name: club.collect(ctx, ctx.sdk.read("members", name)), name="members")

    stack.define(over_a_list, name="dues") if request.param == "list" else club.define(
        lanes=1 + (request.param == "lanes")
    )
    assert stack.run_to_end("dues").failed == 3
    club.join("ana", "bo", "cy")


def test_a_retry_of_one_code_or_row_leaves_the_others_for_a_later_one(club, stack, bad_night):
    retry = club.send("retry_failed", codes=["EMAIL_BAD_ADDRESS"])
    assert (retry.done, codes(retry), club.mailed) == (1, ["card_declined"] * 2, ["cy", "di"])

    club.send("retry_failed", rows=["bo"])
    assert (club.mailed, stack.status("dues").firing.summary) == (
        ["bo", "cy", "di"],
        "3 done, 2 of them on retry, 1 failed",
    )

    assert (club.send("retry_failed").status, club.mailed) == ("completed", ["ana", "bo", "cy", "di"])
    assert len(stack.stripe.payments) == 4


def test_a_row_that_was_left_out_keeps_what_it_had_made(club, stack, bad_night):
    club.send("retry_failed", codes=["card_declined"])
    club.send("retry_failed")

    assert (len(stack.stripe.payments), stack.client.unsettled()) == (4, [])


@pytest.mark.parametrize("kill", ["kill_before", "kill_after"])
def test_a_chosen_retry_that_is_killed_still_counts_each_row_once(club, stack, bad_night, kill):
    getattr(stack.faults, kill)(table="members", operation="UpdateItem")
    retry = club.send("retry_failed", rows=["bo"])

    assert (retry.done, sorted(row.uid for row in stack.client.failures("dues")), club.mailed) == (
        1,
        ["ana", "cy"],
        ["bo", "di"],
    )


def test_a_dry_retry_shows_only_what_is_still_to_be_made_and_changes_nothing(club, stack, cli, bad_night):
    before = club.everything(), stack.rows("members"), len(stack.stripe.payments)

    dry = cli.json("retry-failed", "dues", "--dry", "--row", "cy", "--row", "ana")

    assert sorted(email["row"] for email in dry["emails"]) == ["ana", "cy"]
    assert ([call["row"] for call in dry["stripe_calls"]], dry["rows"], dry["failed"]) == (["ana"], 2, 0)
    assert (club.everything(), stack.rows("members"), len(stack.stripe.payments)) == before


def test_a_dry_retry_does_not_list_a_write_that_was_made(club, stack):
    def count(ctx, member):
        ctx.sdk.update("members", member, {"visits": Add(1)})
        club.mail(ctx, member)

    club.join("ana", email="none")
    club.run(count)
    club.join("ana", visits=1)

    dry = stack.client.try_retry("dues")
    assert (dry["writes"], len(dry["emails"])) == ([], 1)


@pytest.mark.parametrize("action", ["retry_failed", "dismiss"])
@pytest.mark.parametrize("choice", [{"codes": ["card_decline"]}, {"rows": ["ana", "zed"]}])
def test_a_choice_that_fits_nothing_is_refused_with_the_codes_there_are(club, stack, action, choice):
    club.decline("ana")
    club.run()
    before = club.everything()

    with pytest.raises(BadEvent, match="Its codes are: card_declined"):
        club.send(action, **choice)
    assert club.everything() == before


def test_a_dismissed_row_is_retried_only_by_its_uid(club, stack, bad_night):
    assert club.send("dismiss", codes=["card_declined"], by="ops").summary == "1 done, 3 failed, 2 of them dismissed"
    retry = club.send("retry_failed")
    assert (retry.dismissed, club.mailed) == (2, ["cy", "di"])
    assert stack.client.explain("dues").next[0].text.startswith("Nothing to do")

    assert (club.send("retry_failed", rows=["ana"]).dismissed, club.mailed) == (1, ["ana", "cy", "di"])


@pytest.mark.parametrize(
    ("terminal", "typed", "more", "retried"),
    [(False, "", [], True), (True, "y\n", [], True), (True, "\n", [], False), (True, "", ["--yes"], True)],
)
def test_a_retry_says_how_many_rows_and_asks_only_on_a_terminal(club, stack, cli, terminal, typed, more, retried):
    club.decline("ana", "bo")
    club.run()

    result = cli("retry-failed", "dues", "--row", "ana", *more, typed=typed if terminal else None)

    assert "This runs 1 of the 2 failed rows of dues again." in result.stderr
    assert len(stack.runs("dues")) == 1 + retried


def test_a_resume_that_may_send_again_says_so_first(club, stack, cli):
    club.join("ana", "bo")
    club.define(page_size=1)
    stack.fire("dues")
    stack.cancel("dues")

    refused = cli("resume", "dues", "--force", typed="n\n")

    assert ("after 1 row, for about 1 row." in refused.stderr, stack.run("dues").status) == (True, "cancelled")


def test_one_customer_can_be_previewed_and_handled_without_a_scan(club, stack, cli):
    club.join("ana", "bo")
    club.join("cy", owes=False)
    club.define(lanes=2)

    assert [email["to"] for email in cli.json("try", "dues", "--row", "bo")["emails"]] == [["bo@example.com"]]
    run = cli.json("run", "dues", "--row", "bo", "--row", "cy")

    assert (club.mailed, "No loop found all of the rows bo, cy" in run["warnings"][0]) == (["bo"], True)
    assert "Scan" not in [call.operation for call in stack.calls]


def test_a_row_of_another_organisation_cannot_be_named(club, stack):
    club.join("ana", org="north")
    club.define()

    assert (stack.run_now("dues", org="south", rows=["ana"]).done, club.mailed) == (0, [])


def test_a_row_is_named_by_its_compound_key_or_its_key_in_any_source(stack):
    stack.deploy_app(App(tables={"loans": Table("loans")}))
    stack.create_table("loans", {"reader": "S", "number": "N"})
    stack.fill("loans", [{"reader": reader, "number": n} for reader in ("a#b", "a") for n in (1, 2)])
    met = []

    @stack.define
    def work(data, ctx):
        ctx.job.each("loans", {}, met.append)
        ctx.job.each_in(lambda cursor: sequence(["x", "y"], key=str, cursor=cursor), met.append)

    stack.run_now("work", rows=["a#b#2", "y"])
    assert met == [{"reader": "a#b", "number": Decimal(2)}, "y"]


def test_a_run_for_some_rows_is_no_firing(club, stack):
    club.join("ana", "bo")
    seen = []
    club.define(lambda ctx, member: seen.append(ctx.job.previous))
    stack.define(job(after="dues")(lambda data, ctx: None), name="report")

    stack.run_now("dues", rows=["ana"], window_start="2027-01-04T08:00:00Z")
    stack.settle()
    assert stack.runs("report") == []

    assert stack.fire("dues", "2027-01-04T08:00:00Z").done == 2
    stack.run_now("dues", rows=["ana"])
    stack.advance(60)
    stack.fire("dues")
    assert seen[-1].window_start.hour == 8


def test_a_firing_waits_for_one_customers_run_and_a_second_such_run_is_skipped(club, stack):
    club.join("ana", "bo")
    club.define()
    statuses = [stack.run_now("dues", rows=["ana"], wait=False).status for _ in range(2)]
    stack.fire("dues")
    stack.settle()

    assert (statuses, club.mailed) == (["queued", "skipped"], ["ana", "bo"])
