"""`sdk.once` makes any call at most once, and lists each one whose outcome is unknown."""

import time
from datetime import date
from decimal import Decimal
from uuid import UUID

import pytest

from command_line import CommandLine
from eachturn import Hold, NotMade, job
from lending import codes


class Vendor:
    """An SMS service. Each of `troubles` is raised in turn, a `TimeoutError` after the text has gone."""

    def __init__(self, *troubles):
        self.sent, self.tokens, self.troubles = [], [], list(troubles)

    def send(self, to, token=None):
        trouble = self.troubles.pop(0) if self.troubles else None
        if trouble is None or isinstance(trouble, TimeoutError):
            self.sent += [] if token and token in self.tokens else [to]
            self.tokens.append(token)
        if trouble:
            raise trouble
        return f"SM-{to}"


def texting(vendor, **options):
    def text(ctx, member):
        sid = ctx.sdk.once("sms", lambda *token: vendor.send(member["uid"], *token), **options)
        ctx.sdk.update("members", member, {"sid": sid})

    return text


def sids(stack):
    return [member.get("sid") for member in stack.rows("members")]


def test_a_replayed_row_gets_the_same_result_and_counts_and_calls_nothing(gym, stack):
    made, got = [], []
    result = {"cost": Decimal("0.07"), "on": date(2027, 1, 4), "parts": (1, 2)}

    def handle(ctx, member):
        def call():
            made.append(ctx.sdk.read("members", member)["uid"])
            ctx.job.count("texts")
            return result

        got.append(ctx.sdk.once("sms", call))
        ctx.sdk.update("members", member, {"told": True})

    gym.killed_before_the_end()
    run = gym.each(handle)

    assert (run.status, run.counts, made, got) == ("completed", {"texts": 1}, ["ana"], [result, result])


@pytest.mark.parametrize("fault", ["kill_after", "lose_answer"])
def test_a_call_whose_outcome_is_unknown_is_listed_told_and_not_repeated(gym, stack, fault, monkeypatch):
    vendor = Vendor()
    getattr(stack.faults, fault)(service="once")

    run = gym.each(texting(vendor), ["ana", "bo"])
    retried = gym.send("retry_failed")

    assert (codes(run), codes(retried), vendor.sent) == (["EFFECT_IN_DOUBT"], ["EFFECT_IN_DOUBT"], ["ana", "bo"])
    assert [(one.row, one.request) for one in stack.status("work").unsettled_calls] == [("ana", "sms")]
    assert "ana: this call may or may not have been made: sms" in stack.notices[0].text
    assert "sms" in CommandLine(stack, monkeypatch)("show", "work").stdout


@pytest.mark.parametrize(("happened", "sent", "sid"), [(True, 1, "SM9"), (False, 2, "SM-ana")])
def test_settling_a_doubt_lets_the_row_finish(gym, stack, happened, sent, sid):
    vendor = Vendor(TimeoutError())
    gym.each(texting(vendor))

    gym.send("settle", row="ana", happened=happened, **({"id": "SM9"} if happened else {}))

    assert (gym.send("retry_failed").status, len(vendor.sent), sids(stack)) == ("completed", sent, [sid])


def test_resend_in_doubt_makes_it_again(gym):
    vendor = Vendor(TimeoutError())
    gym.each(texting(vendor))
    assert (gym.send("retry_failed", resend_in_doubt=True).status, vendor.sent) == ("completed", ["ana", "ana"])


@pytest.mark.parametrize(
    ("trouble", "code"), [(NotMade("No credit.", code="NO_CREDIT"), "NO_CREDIT"), (KeyError(), "NOT_MADE")]
)
def test_what_certainly_did_not_happen_is_made_by_a_retry(gym, stack, trouble, code):
    vendor = Vendor(trouble)

    assert codes(gym.each(texting(vendor, not_made=LookupError))) == [code]
    assert stack.status("work").unsettled_calls == []
    assert (gym.send("retry_failed").status, vendor.sent) == ("completed", ["ana"])


def trying_twice(vendor, then=lambda: None, **options):
    def handle(ctx, member):
        for _ in range(2):
            try:
                ctx.sdk.once("sms", lambda: vendor.send(member["uid"]), **options)
                break
            except Exception:
                ctx.job.count("troubles")
        then()
        ctx.sdk.update("members", member, {"told": True})

    return handle


def test_the_jobs_own_second_try_does_not_repeat_a_doubt_and_cannot_hide_it(gym):
    vendor = Vendor(TimeoutError())
    assert (codes(gym.each(trying_twice(vendor))), vendor.sent) == (["EFFECT_IN_DOUBT"], ["ana"])


@pytest.mark.parametrize("options", [{}, {"key": "welcome:ana"}])
def test_the_jobs_own_second_try_after_a_refusal_is_replayed_as_it_went(gym, options):
    vendor = Vendor(NotMade())
    gym.killed_before_the_end()
    run = gym.each(trying_twice(vendor, **options))
    assert (run.status, run.counts, vendor.sent) == ("completed", {"troubles": 1}, ["ana"])


def test_a_refusal_that_a_second_try_made_good_is_not_asked_again_by_a_retry(gym):
    vendor, bugs = Vendor(NotMade()), [0, 1]
    assert codes(gym.each(trying_twice(vendor, then=lambda: 1 / bugs.pop(0)))) == ["ZeroDivisionError"]
    assert (gym.send("retry_failed").status, vendor.sent) == ("completed", ["ana"])


@pytest.mark.parametrize("fault", ["kill_after", "lose_answer"])
def test_an_idempotent_call_is_asked_again_under_its_token(gym, stack, fault):
    vendor = Vendor()
    getattr(stack.faults, fault)(service="once")

    run = gym.each(texting(vendor, idempotent=True), ["ana", "bo"])

    first, again, other = vendor.tokens
    assert (run.status, vendor.sent, str(UUID(first))) == ("completed", ["ana", "bo"], again)
    assert other != first


def test_a_call_made_with_no_token_is_not_asked_again_after_a_deploy_adds_one(gym):
    vendor = Vendor(TimeoutError())
    gym.each(texting(vendor))
    gym.define(texting(vendor, idempotent=True))
    assert (codes(gym.send("retry_failed")), vendor.sent) == (["EFFECT_IN_DOUBT"], ["ana"])


def test_a_refusal_says_nothing_of_an_earlier_try_that_went_unanswered(gym):
    run = gym.each(texting(Vendor(TimeoutError(), NotMade()), idempotent=True))
    assert codes(run) == ["EFFECT_IN_DOUBT"]


@pytest.mark.parametrize(
    ("troubles", "fault", "sent", "failed"),
    [
        ([TimeoutError()], None, ["ana"], []),
        ([OSError()], None, ["ana"], []),
        ([], "kill_after", ["ana"], []),
        ([], "kill_before", ["ana"], []),
        ([OSError()] * 9, None, [], ["NOT_MADE"]),
    ],
)
def test_a_check_settles_a_doubt_with_no_operator(gym, stack, troubles, fault, sent, failed):
    vendor = Vendor(*troubles)
    if fault:
        getattr(stack.faults, fault)(service="once")

    run = gym.each(texting(vendor, check=lambda: "SM-ana" if vendor.sent else None))

    assert (codes(run), vendor.sent, sids(stack)) == (failed, sent, ["SM-ana" if sent else None])
    assert stack.status("work").unsettled_calls == []


def test_a_check_waits_for_a_request_that_is_still_on_its_way(gym):
    arrivals = []

    def send():
        arrivals.append(time.time() + 8)
        raise TimeoutError

    run = gym.each(lambda ctx, _: ctx.sdk.once("sms", send, check=lambda: arrivals[0] < time.time()))
    assert (run.status, len(arrivals)) == ("completed", 1)


def test_a_check_that_fails_leaves_the_doubt(gym):
    vendor = Vendor(TimeoutError())
    assert (codes(gym.each(texting(vendor, check=lambda: 1 / 0))), vendor.sent) == (["EFFECT_IN_DOUBT"], ["ana"])


def test_a_key_is_used_once_across_threads_and_runs(gym, stack):
    vendor = Vendor()

    def handle(ctx, member):
        ctx.sdk.once("sms", lambda: vendor.send("coach"), key="coach:week-1")
        ctx.sdk.once("push", lambda: vendor.send("phone"), key="coach:week-1")

    first = gym.each(handle, ["ana", "bo", "cy"], concurrency=3)
    stack.advance(86_400 * 200)

    assert (first.done, stack.run_to_end("work").done, vendor.sent) == (3, 3, ["coach", "phone"])


def test_each_row_of_a_list_has_its_own_call_even_if_the_list_changes_before_the_retry(gym, stack):
    vendor = Vendor(None, NotMade())
    stack.fill("contacts", [{"member": "ana", "uid": name} for name in ("father", "mother")])

    def handle(ctx, member):
        for contact in ctx.sdk.read_list("contacts", {"member": member["uid"]}):
            ctx.sdk.once("sms", lambda to=contact["uid"]: vendor.send(to))

    gym.each(handle)
    stack.fill("contacts", [{"member": "ana", "uid": "sister"}])

    assert (gym.send("retry_failed").status, vendor.sent) == ("completed", ["father", "mother", "sister"])


def test_a_call_outside_the_loops_is_made_once_in_a_run_of_many_turns(gym, stack):
    vendor = Vendor()
    stack.fill("members", [{"uid": name, "due": True} for name in ("ana", "bo", "cy")])

    @stack.define
    def work(data, ctx):
        first = next(ctx.sdk.read_list("members", {"due": True}), None)
        ctx.sdk.once("starting", lambda: vendor.send(first["uid"]))
        ctx.job.each("members", {}, lambda member: ctx.sdk.update("members", member, {"due": False}), page_size=1)

    run = stack.run_to_end("work")
    assert (run.status, run.turns > 2, len(vendor.sent)) == ("completed", True, 1)


@pytest.mark.usefixtures("still_clock")
def test_a_call_that_hangs_meets_the_rows_time_limit_and_is_in_doubt(gym, stack):
    def hang():
        stack.advance(1)
        time.sleep(30)

    def handle(ctx, member):
        ctx.sdk.once("sms", hang if member["uid"] == "ana" else lambda: None)

    run = gym.each(handle, ["ana", "bo"], declare=job(row_timeout=0.3))
    assert (run.done, codes(run)) == (1, ["EFFECT_IN_DOUBT"])


def test_an_outage_stops_the_turn_though_each_rows_email_goes_out(gym, stack):
    vendor = Vendor(*[OSError()] * 9)

    def handle(ctx, member):
        ctx.sdk.send_email("desk", to=f"{member['uid']}@example.com", subject="Hi", body="Hi")
        texting(vendor)(ctx, member)

    gym.define(handle, list("abcdef"))
    run = stack.fire("work")
    assert (run.status, run.error.code, len(stack.emails)) == ("retrying", "CALLS_UNANSWERED", 3)


def test_a_hold_raised_for_a_refusal_runs_the_call_later(gym, stack):
    vendor = Vendor(NotMade())

    def send():
        try:
            return vendor.send("ana")
        except NotMade as refusal:
            raise Hold(120) from refusal

    gym.define(lambda ctx, _: ctx.sdk.once("sms", send))
    assert stack.fire("work").status == "held"
    stack.settle()
    assert (stack.run("work").status, vendor.sent) == ("completed", ["ana"])


@pytest.mark.parametrize(("use", "failed"), [(lambda _: 1, []), (lambda message: message.sid, ["INVALID_VALUE"])])
def test_a_result_that_cannot_be_stored_fails_only_a_replayed_row_that_uses_it(gym, use, failed):
    made = []

    class Message:
        sid = "SM1"

    def handle(ctx, member):
        ctx.sdk.update("members", member, {"sid": use(ctx.sdk.once("sms", lambda: made.append(1) or Message()))})

    gym.killed_before_the_end()
    run = gym.each(handle)
    assert (codes(run), made) == (failed, [1])
    assert "a Message cannot be kept" in run.warnings[0]


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda sdk: sdk.once("sms", "SM1"), "Put `lambda:` before it"),
        (lambda sdk: sdk.once(None, print), "the name None"),
        (lambda sdk: sdk.once("sms", print, not_made=[KeyError]), "or a tuple"),
        (lambda sdk: sdk.once("sms", lambda: (yield)), "generator function"),
        (lambda sdk: sdk.once("sms", lambda: sdk.update("members", "ana", {"told": True})), "Move that after"),
    ],
)
def test_a_mistake_in_the_job_fails_the_turn_and_names_the_remedy(gym, stack, call, said):
    gym.define(lambda ctx, _: call(ctx.sdk))
    run = stack.fire("work")
    assert (run.failed, run.error.code, stack.rows("members")) == (0, "JOB_SETUP", [{"uid": "ana"}])
    assert said in run.error.message


def test_a_dry_try_lists_the_call_and_returns_the_stand_in(gym):
    vendor = Vendor()
    gym.define(texting(vendor, dry="SM0"))

    answer = gym.send("try")

    assert (answer.calls, vendor.sent) == ([{"row": "ana", "name": "sms", "key": None}], [])
    assert answer.writes[0]["values"] == {"sid": "SM0"}


def test_the_keys_and_tokens_never_change(gym, stack, monkeypatch):
    monkeypatch.setattr("uuid6.uuid7", lambda: "00000000-0000-7000-8000-000000000001")

    def handle(ctx, member):
        ctx.sdk.once("sms", lambda token: token, idempotent=True)
        ctx.sdk.once("sms", lambda token: token, idempotent=True, key="welcome")
        ctx.sdk.with_idempotency("block", lambda: ctx.sdk.once("sms", lambda token: token, idempotent=True))
        ctx.sdk.http("pay").post("/payouts")
        ctx.sdk.http("pay").post("/payouts", key="welcome")
        ctx.sdk.http("hooks").post("https://ana.example.com/in")

    gym.each(handle)

    made = sorted((one for one in stack.log() if one.get("kind") in ("once", "http")), key=lambda one: one.at)
    assert [(one.key[:16], one.get("token")) for one in made] == [
        ("6e0d49a267208af9", "137e46b7-1cef-4ec8-bc09-0076ab065b7e"),
        ("6bae14d822e9596e", "2b3361d7-2f5d-422d-a38d-544a55f624ee"),
        ("b8fa60461be37a77", "10332fd9-a0c5-49c4-8631-680db52f1935"),
        ("e97813b83aba801a", "79bd290e-8e38-43d1-9fda-b7c64163172b"),
        ("061fb7e4fc8c9172", "ca021f12-b989-4649-8cfe-1eea616822b5"),
        ("588dd058358d4f9a", None),
    ]
    assert stack.http.calls[-1].headers["webhook-id"] == "msg_fb0d718a810e4b4eb36ba8e3935a4b37"


def test_the_keys_outside_a_loop_never_change(gym, stack, monkeypatch):
    monkeypatch.setattr("uuid6.uuid7", lambda: "00000000-0000-7000-8000-000000000001")

    @stack.define
    def work(data, ctx):
        ctx.sdk.once("sms", lambda: None)
        ctx.job.each("members", {}, lambda member: None)
        ctx.sdk.once("sms", lambda: None)
        ctx.job.start("report", {"month": "2026-12"})

    stack.define(lambda data, ctx: None, name="report")
    stack.run_to_end("work")

    assert sorted((one.kind, one.key[:16]) for one in stack.log() if one.get("kind") in ("once", "start")) == [
        ("once", "2500765e8872c07a"),
        ("once", "98829173ad23d5b2"),
        ("start", "a4a80d2b82dc2eec"),
    ]


@pytest.mark.parametrize("result", [0, {}])
def test_a_check_whose_answer_could_mean_either_is_not_taken_for_a_no(gym, stack, result):
    made = []
    stack.faults.lose_answer(service="once")

    run = gym.each(lambda ctx, _: ctx.sdk.once("put", lambda: made.append(1), check=lambda: result))

    assert (made, run.status) == ([1], "stopped")
