"""Erase this person."""

import json
import zlib
from contextlib import suppress
from datetime import timedelta

import pytest

from eachturn import App, Cron, Refused, SetupError
from eachturn.enumerators import sequence


def stored(club):
    """All that the tables hold as text, with the journals unpacked."""
    return json.dumps(
        club.everything(), default=lambda packed: zlib.decompress(packed).decode() if packed else ""
    ).lower()


@pytest.fixture
def story(club, stack):
    """Anastasia is charged, mailed and synced under keys of the job's own, and then her row fails. So does Bo's."""

    def handle(ctx, member):
        name = member["uid"]
        ctx.sdk.with_idempotency(f"pay:{name}", lambda: [club.charge(ctx, member).id, member["email"]])
        club.mail(ctx, member, subject=f"Dear {name}", key=f"receipt:{name}", cc="books@example.com")
        ctx.sdk.http("crm").post(f"/people/{name}", key=f"sync:{name}").raise_for_status()
        ctx.sdk.once("greet", lambda: f"Hello {name}", key=f"greet:{name}")
        ctx.sdk.update("members", member, {"note": f"Spoke to {name}. " + "x" * 9_000})

    def check(ctx, member):
        ctx.sdk.update("members", member, {"note": "Checked."})
        raise ValueError(f"{member['email']} has no address")

    stack.http.answer("POST", json=lambda call: {"url": call.url})
    club.join("anastasia", "bo")
    club.run(handle)
    club.run(check, name="audit")
    stack.retry_failed("audit", rows=["bo"])
    stack.settle()
    return handle


@pytest.mark.parametrize("term", ["Anastasia@example.com", "anastasia"])
def test_nothing_of_the_person_is_left_and_everyone_elses_stays(club, stack, story, term):
    bos = stack.client.find("bo")
    assert "anastasia" in stored(club)

    erased = stack.client.forget(term)
    if "@" in term:
        # The audit never wrote to her, so only her row's uid leads to its failure.
        assert erased.rows == ("anastasia",)
        erased = stack.client.forget(*erased.rows)

    assert (erased.kept, erased.more, "anastasia" in stored(club)) == ((), False, False)
    assert (stack.client.find("anastasia").found, stack.client.find("bo")) == ((), bos)


def test_what_was_made_once_for_the_person_is_still_not_made_again(club, stack, story):
    stack.client.forget("anastasia")
    stack.deliver_ses_event(
        next(one for one in stack.emails if "anastasia" in one.to[0]), "Bounce", bounceType="Permanent"
    )
    assert "anastasia" not in stored(club)

    assert [(one.uid, one.code) for one in stack.run_to_end("dues").failures] == [("anastasia", "RESULT_FORGOTTEN")]
    assert (len(stack.emails), len(stack.stripe.payments), len(stack.http.calls)) == (2, 2, 2)


def test_an_email_and_a_call_under_a_key_stay_made(club, stack):
    club.join("ana")
    club.run(lambda ctx, one: (club.mail(ctx, one, key="welcome"), ctx.sdk.http("crm").post("/people", key="ana").ok))
    stack.client.forget("ana")

    assert (stack.run_to_end("dues").status, len(stack.emails), len(stack.http.calls)) == ("completed", 1, 1)


@pytest.mark.parametrize("block_ends", [True, False])
def test_a_job_is_never_given_an_erased_payment_to_take_for_a_failed_one(club, stack, block_ends):
    def handle(ctx, member):
        def pay():
            status = getattr(club.charge(ctx, member), "status", None)
            return status if block_ends or status != "succeeded" else 1 / 0

        with suppress(Exception):
            if ctx.sdk.with_idempotency(f"dues:{member['uid']}", pay) != "succeeded":
                club.charge(ctx, member)

    club.join("ana")
    club.run(handle)
    stack.client.forget("ana")

    assert (stack.run_to_end("dues").failures[0].code, len(stack.stripe.payments)) == ("RESULT_FORGOTTEN", 1)


def test_a_result_that_rows_share_is_kept(club, stack):
    coupons = []
    club.join("ana", "bo")
    club.run(lambda ctx, _: coupons.append(ctx.sdk.with_idempotency("coupon:2027", lambda: "SPRING")))
    for name in ("ana", "bo"):
        stack.client.forget(name)
    stack.run_to_end("dues")

    assert coupons == ["SPRING"] * 4


@pytest.mark.parametrize(
    ("key", "orgs"), [(None, (None, None)), (lambda _: "first", ("north", "south"))], ids=["index", "org"]
)
def test_whoever_else_has_had_the_same_uid_is_neither_found_nor_erased(club, stack, key, orgs):
    people = [{"email": "ana@example.com", "card": "pm_card_visa"}]

    @stack.define
    def dues(data, ctx):
        ctx.job.each_in(
            lambda at: sequence(people, key=key, cursor=at), lambda one: (club.charge(ctx, one), club.mail(ctx, one))
        )

    stack.run_to_end("dues", org=orgs[0])
    people[0] = {"email": "bo@example.com", "card": "pm_card_chargeDeclined"}
    stack.run_to_end("dues", org=orgs[1])

    assert [one.status for one in stack.client.find("ana@example.com").found] == ["sent", "sent"]
    assert (stack.client.forget("ana@example.com").failures, stack.run("dues").dismissed) == (0, 0)


def test_someone_whom_every_row_tells_loses_only_those_emails(club, stack):
    club.join("ana")
    club.run(
        lambda ctx, member: (
            club.mail(ctx, member, to="clerk@example.com", subject="Billed"),
            club.collect(ctx, member),
        )
    )

    erased = stack.client.forget("clerk@example.com")

    assert ("clerk" in stored(club), "The row ana of dues also wrote to others" in erased.kept[0]) == (False, True)
    assert [one.kind for one in stack.client.find("ana").found] == ["email", "stripe"]


def test_an_email_outside_the_loops_and_another_rows_failure_lose_the_person_too(club, stack):
    @stack.define
    def dues(data, ctx):
        club.mail(ctx, {"email": "anastasia@example.com"}, subject="Anastasia, your debt")
        ctx.job.each("members", {}, lambda member: {}["Duplicate of anastasia@example.com"])

    club.join("bo")
    stack.run_to_end("dues")

    assert (stack.client.forget("anastasia@example.com").kept, "anastasia" in stored(club)) == ((), False)


def test_a_uid_in_another_case_is_another_row(club, stack):
    club.decline("aB3", "Ab3")
    club.run()
    stack.client.forget("aB3")

    assert sorted(failure.uid for failure in stack.run("dues").failures) == ["(forgotten)", "Ab3"]


def test_one_organisation_is_told_that_a_run_for_all_holds_more(club, stack):
    club.join("ana", org="north")
    club.run()

    assert "leave the organisation out" in stack.client.forget("ana", org="north").kept[0]


def test_a_cancelled_runs_row_in_hand_is_kept_until_the_cancel_cannot_be_undone(club, stack):
    club.join("anastasia")
    club.define(lambda ctx, member: (club.mail(ctx, member), stack.kill()))
    stack.fire("dues")
    stack.cancel("dues")
    stack.settle()
    assert "was cancelled with rows in flight" in stack.client.forget("anastasia").kept[0]

    stack.advance(timedelta(days=3, minutes=10))
    stack.sweep()
    assert (stack.client.forget("anastasia").kept, "anastasia" in stored(club)) == ((), False)


def test_a_forgotten_failure_is_never_retried(club, stack, story):
    stack.client.forget("anastasia")
    met = []
    club.define(lambda ctx, member: met.append(member["uid"]), name="audit")

    retry = stack.client.wait(stack.client.retry_failed("audit"))

    assert (met, retry.summary) == (["bo"], "1 done, 1 failed, 1 of them dismissed")


def test_someone_who_was_only_copied_in_loses_only_their_address(club, stack, story):
    stack.client.forget("books@example.com")

    assert "books@" not in stored(club)
    assert [one.what for one in stack.client.find("bo@example.com").found if one.kind == "email"] == [
        "bo@example.com, (forgotten): Dear bo"
    ]


def test_a_dry_one_and_an_unasked_one_erase_nothing(club, stack, cli, story):
    before = club.everything()

    assert "This would erase 5 log entries, 2 failures" in cli("forget", "anastasia", "--dry").stdout
    assert [cli("forget", "anastasia", typed=typed).exit_code for typed in (None, "n\n")] == [2, 2]
    assert club.everything() == before
    assert (cli("forget", "anastasia", typed="y\n").exit_code, "anastasia" in stored(club)) == (0, False)


@pytest.mark.parametrize("trouble", ["doubt", "unfinished payment", "paused run"])
def test_what_is_still_needed_is_kept_and_named_until_it_is_not(club, stack, trouble):
    club.join("anastasia", "zed")
    if trouble == "doubt":
        stack.faults.lose_answer(service="sesv2", where=lambda call: call.uid == "anastasia")
        club.run(club.mail)
    elif trouble == "unfinished payment":
        club.run(lambda ctx, member: (club.charge(ctx, member), member["uid"] == "zed" or member["phone"]))
    else:
        club.define(club.mail, page_size=1)
        stack.fire("dues")
        stack.pause("dues")

    assert stack.client.forget("anastasia").kept
    assert [one for one in stack.client.find("anastasia").found if one.kind != "failure"]

    word = {"happened": False} if trouble == "doubt" else {"release": True}
    stack.cancel("dues") if trouble == "paused run" else stack.client.settle("dues", row="anastasia", **word)
    kept = stack.client.forget("anastasia").kept
    # The cancelled run can be resumed, and its cursor is her key.
    assert ["in its cursor" in why for why in kept] == [True] * (trouble == "paused run")
    assert ("anastasia" in stored(club), "anastasia@" in stored(club)) == (bool(kept), False)


def test_it_is_finished_by_sending_it_again_after_a_kill(club, stack, story):
    for nth in (2, 3, 4):
        stack.faults.kill_after(nth, operation="PutItem")
        assert stack.invoke({"action": "forget", "term": "anastasia"}) is None
    stack.client.forget("anastasia")

    assert "anastasia" not in stored(club)


def test_naming_the_job_reaches_failures_that_have_no_references(club, stack):
    club.decline("anastasia")
    club.run(lambda ctx, member: member["phone"])
    for item in club.everything()[1]:
        if item["pk"]["S"].startswith("find#"):
            stack.client("dynamodb").delete_item(
                TableName=stack.table_name("LogTable"), Key={"pk": item["pk"], "sk": item["sk"]}
            )

    assert stack.client.forget("anastasia").failures == 0
    assert (stack.client.forget("anastasia", job="dues").failures, "anastasia" in stored(club)) == (1, False)


def test_runs_are_kept_for_ever_unless_the_app_says_otherwise(club, stack, monkeypatch):
    club.join("ana", "bo")
    assert "expires" not in club.run(club.mail)

    monkeypatch.setenv("EACHTURN_KEEP_RUNS_DAYS", "120")
    club.define(club.mail, page_size=1)
    stack.fire("dues")
    assert "expires" not in stack.run("dues")
    stack.settle()
    assert stack.run("dues").expires == pytest.approx((stack.now + timedelta(days=120)).timestamp(), abs=60)

    with pytest.raises(Refused, match="Runs are kept for 120 days"):
        stack.client.backfill("dues", (stack.now - timedelta(days=125)).date(), schedule=Cron("0 2 * * *"))
    with pytest.raises(SetupError, match="keep_runs_days is 30"):
        App(keep_runs_days=30)


@pytest.mark.parametrize("end", ["cancel", "settle"])
def test_a_failed_row_is_not_left_in_a_journal_that_the_run_keeps(club, stack, end):
    club.join("anastasia", "bo", "cy")
    stack.http.answer("POST", json={})

    @stack.define
    def dues(data, ctx):
        def handle(member):
            club.mail(ctx, member)
            assert member["uid"] != "anastasia", f"{member['email']} has no plan"

        ctx.sdk.http("crm").post("/nights")
        ctx.job.each("members", {"owes": True}, handle, page_size=2)

    stack.fire("dues")
    assert stack.run("dues").failed == 1
    if end == "cancel":
        stack.cancel("dues")
    stack.settle()

    assert (stack.client.forget("anastasia").kept, "anastasia" in stored(club)) == ((), False)
    if end == "cancel":
        stack.resume("dues", force=True)
        stack.settle()
    assert stack.run("dues").summary == "2 done, 1 failed, 1 of them dismissed"
    assert (len(stack.emails), len(stack.http.calls)) == (3, 1)
