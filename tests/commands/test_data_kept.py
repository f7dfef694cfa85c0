"""What eachturn's tables may not keep: secrets in answers, closed rows' old values, and a forgotten person."""

import json
import random
import zlib
from contextlib import suppress
from itertools import count
from typing import NamedTuple

import pytest
import stripe

from eachturn import App, BadEvent, Http, InvalidValue, Refused, SetupError, Table
from eachturn.enumerators import sequence
from eachturn.testing.faults import is_effect

ANA = "anastasia@example.com"


def stored(club):
    """All that the tables hold as text, with the commits and parts unpacked."""
    return json.dumps(club.everything(), default=lambda packed: zlib.decompress(packed).decode() if packed else "")


@pytest.fixture
def crm(club, stack):
    connection = Http("https://crm.example.com", secret_fields=["api_key"])
    stack.deploy_app(App(tables={"members": Table("members")}, http={"crm": connection}))
    club.join("ana", "bo")


def two_turns(stack, above):
    """Starts a job that calls `above` in each of its turns."""

    @stack.define
    def dues(data, ctx):
        above(ctx)
        ctx.job.each("members", {}, lambda member: ctx.sdk.update("members", member, {"owes": False}), page_size=1)

    stack.fire("dues")


def killed_in_a_row(club, stack, read):
    """Starts a job whose first row calls `read`, writes, and is killed. It is replayed when the stack settles."""

    def handle(ctx, member):
        read(ctx)
        ctx.sdk.update("members", member, {"owes": False})

    club.define(handle)
    stack.faults.kill_after(where=lambda call: call.table == "members" and is_effect(call))
    stack.fire("dues")


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_no_form_of_a_secret_is_stored_and_the_job_gets_each(club, stack, crm, method):
    answers = [
        {
            "json": {
                "id": "kept-0",
                "access_token": "SECRET",
                "more": [{"refreshToken": 'a"SECRET', "Api-Key": "SECRET"}],
            }
        },
        {"json": {"id": "kept-1", "client_secret": {"value": "SECRET"}, "next": "/?a=1&access_token=SECRET"}},
        {"json": {"id": "kept-2", "body": json.dumps({"id_token": "SECRET"})}},
        {"body": "access_token=SECRET&id=kept-3"},
        {"body": "<r><id>kept-4</id><AccessToken>SECRET</AccessToken><id_token><![CDATA[SECRET]]></id_token></r>"},
        {"body": '<client_secret>a"SECRET</client_secret><p>Send <id_token> kept-5</p>'},
        {"body": "kept-6", "headers": {"Access-Token": "SECRET", "Link": "</?client_secret=SECRET>"}},
    ]
    for n, answer in enumerate(answers):
        stack.http.answer(method, f"/{n}", **answer)
    got = []

    killed_in_a_row(club, stack, lambda ctx: got.extend(ctx.sdk.http("crm").request(method, f"/{n}") for n in range(7)))

    assert all("SECRET" in f"{one.text} {one.headers}" for one in got[:7])
    text = stored(club)
    assert ("SECRET" in text, [n for n in range(7) if f"kept-{n}" not in text]) == (False, [])


def test_a_recorded_read_gets_its_secrets_again_and_keeps_the_rest(club, stack, crm):
    numbers, got = count(), []
    stack.http.answer("GET", json=lambda call: {"access_token": f"token-{(n := next(numbers))}", "at": n})

    killed_in_a_row(club, stack, lambda ctx: got.append(ctx.sdk.http("crm").get("/login").json()))
    stack.settle()

    assert got[:2] == [{"access_token": "token-0", "at": 0}, {"access_token": "token-1", "at": 0}]


@pytest.mark.parametrize("way", ["http", "once", "with_idempotency"])
def test_a_replay_gets_the_other_fields_and_cannot_use_the_secret(club, stack, crm, way):
    made, got = {"id": "app-1", "client_secret": "SECRET"}, []
    stack.http.answer("POST", json=made)

    def above(ctx):
        answer = ctx.sdk.http("crm").post("/apps").json() if way == "http" else getattr(ctx.sdk, way)("app", made.copy)
        got.append(answer["id"])
        got.append(f"Bearer {answer['client_secret']}")

    two_turns(stack, above)
    stack.take_turn()

    assert got[:3] == ["app-1", "Bearer SECRET", "app-1"]
    assert "`client_secret` is a secret" in stack.run("dues").error.message
    assert "SECRET" not in stored(club)


@pytest.mark.parametrize("way", ["http", "once", "with_idempotency"])
def test_a_placeholder_in_angle_brackets_is_not_taken_for_an_xml_element(club, stack, crm, way):
    made, got = {"hint": "Send Bearer <access_token> with it", "id": "app-1", "note": "<b>new</b>"}, []
    stack.http.answer("POST", json=made)

    def above(ctx):
        got.append(ctx.sdk.http("crm").post("/a").json() if way == "http" else getattr(ctx.sdk, way)("a", made.copy))

    two_turns(stack, above)
    stack.take_turn()
    assert got == [made, made]


class Grant(NamedTuple):
    id: str
    access_token: str


@pytest.mark.parametrize("way", ["once", "with_idempotency"])
@pytest.mark.parametrize(
    ("made", "plain", "secret"),
    [
        ({"id": "app-1", "link": "https://example.com/in?access_token=SECRET"}, "id", "link"),
        (Grant("app-1", "SECRET"), 0, 1),
        ({1: "app-1", "client_secret": "SECRET"}, 1, "client_secret"),
    ],
    ids=["link", "named tuple", "mixed keys"],
)
def test_a_secret_in_any_shape_of_result_is_neither_stored_nor_usable(club, stack, crm, way, made, plain, secret):
    got = []
    two_turns(stack, lambda ctx: got.append(getattr(ctx.sdk, way)("app", lambda: made)))
    stack.take_turn()

    assert (got[0], got[1][plain], "SECRET" in stored(club)) == (made, "app-1", False)
    with pytest.raises(InvalidValue, match="is a secret"):
        str(got[1][secret])


@pytest.mark.parametrize("fields", ["api_key", ["data.api_key"], ["_"]])
def test_secret_fields_are_checked(fields):
    with pytest.raises(SetupError, match="secret_fields"):
        Http("https://crm.example.com", secret_fields=fields)


@pytest.fixture(params=[10, 120_000], ids=["short", "in parts"])
def broken(club, stack, request):
    """Ana's and Bo's rows overwrite a note, and then fail until they are taken out of the set."""
    names = {"ana", "bo"}
    for name in names:
        club.join(name, note=f"old-{name}-" + "x" * request.param, debt=10)

    def handle(ctx, member):
        ctx.sdk.update("members", member, {"note": "new", "debt": member["debt"] + 1})
        assert member["uid"] not in names

    club.run(handle)
    assert old_values(club) == ["ana", "bo"]
    return names


def old_values(club):
    text = stored(club)
    return [name for name in ("ana", "bo") if f"old-{name}" in text]


def test_old_values_go_when_a_retry_finishes_the_row_and_stay_while_it_is_failed(club, stack, broken):
    broken.clear()
    club.send("retry_failed", rows=["ana"])
    assert old_values(club) == ["bo"]

    assert (club.send("retry_failed").status, old_values(club)) == ("completed", [])
    assert [row["debt"] for row in stack.rows("members")] == [11, 11]


def test_old_values_go_from_every_run_when_the_row_is_dismissed(club, stack, broken):
    club.send("retry_failed")
    stack.client.dismiss("dues", rows=["ana"])

    assert old_values(club) == ["bo"]
    with pytest.raises(Refused, match="erased the old values"):
        stack.client.retry_failed("dues", rows=["ana"])


def test_a_dismissal_may_name_a_row_whose_old_values_have_gone(club, stack, broken):
    stack.client.dismiss("dues", rows=["ana"])
    stack.client.dismiss("dues", rows=["ana", "bo"])
    assert (stack.run("dues").dismissed, old_values(club)) == (2, [])


def test_the_sweep_erases_old_values_after_a_kill(club, stack, broken):
    broken.clear()
    stack.client.retry_failed("dues")
    fault = stack.faults.kill_before(operation="PutItem", where=lambda call: "history_erased" in str(call.params))
    stack.settle()
    stack.advance(3_600)
    stack.sweep()

    assert (len(fault.hits), old_values(club)) == (1, [])


PLACES = [
    *("parameters", "result", "cursor", "read above", "email", "copied in", "subject", "answer", "path"),
    *("block", "old value", "failure", "turn's error", "long read"),
]


def mention(club, stack, places):
    """Defines a job that puts Anastasia's address in each of these places."""
    stack.http.answer("POST", json={"contact": f"Ana\n{ANA}"} if "answer" in places else {})
    club.join("anastasia", "bo", note=ANA if "old value" in places else "")
    if "long read" in places:
        club.join("cy", essay="x" * 150_000 + f" {ANA}")

    def handle(ctx, member):
        is_bo = member["uid"] == "bo"
        if is_bo or "email" in places:
            copied = {"cc": ANA} if is_bo and "copied in" in places else {}
            club.mail(ctx, member, subject=f"From {ANA}" if "subject" in places else "Hello", **copied)
        ctx.sdk.http("crm").post(
            f"/people/{ANA}" if "path" in places else "/people", repeatable=True
        ).raise_for_status()
        if "block" in places:
            ctx.sdk.with_idempotency("contact", lambda: [ANA])
        ctx.sdk.update("members", member, {"note": "seen"})
        if is_bo and {"failure", "old value"} & places:
            raise ValueError(f"Duplicate of {ANA}" if "failure" in places else "No plan.")

    @stack.define
    def dues(data, ctx):
        if {"read above", "long read"} & places:
            list(ctx.sdk.read_list("members"))
            ctx.sdk.http("crm").post("/nights").raise_for_status()
        if "cursor" in places:
            ctx.job.each_in(lambda at: sequence([ANA, "z"], key=str, cursor=at), len, page_size=1)
        ctx.job.each("members", {}, lambda member: handle(ctx, member), page_size=2)
        if "turn's error" in places and not ctx.job.attempt:
            raise LookupError(ANA)
        return ANA if "result" in places else None


@pytest.mark.parametrize("seed", range(42))
def test_after_forget_the_person_is_nowhere_unless_the_answer_says_where(club, stack, seed):
    chance = random.Random(seed)
    places = {PLACES[seed % len(PLACES)], *chance.sample(PLACES, seed // len(PLACES))}
    mention(club, stack, places)
    if chance.random() < 0.3:
        stack.faults.kill_after(chance.randint(2, 15), where=is_effect, optional=True)
    stack.fire("dues", data={"to": ANA} if "parameters" in places else {})
    for action in chance.choices(["take_turn", "settle", "cancel", "pause", "retry_failed", "dismiss"], k=seed % 4):
        with suppress(BadEvent):
            stack.take_turn() if action == "take_turn" else stack.settle() if action == "settle" else club.send(action)
    stack.settle()

    kept = " ".join(stack.client.forget(ANA).kept)

    runs, log = club.everything()
    assert all(f"Run {run['run']['S']} of dues names" in kept for run in runs if ANA in str(run)), places
    for item in (item for item in log if ANA in str(item)):
        kind, _, key = item["pk"]["S"].partition("#")
        assert ("A failed row" if kind == "failed" else f"{kind}#{key[:12]}") in kept, places
    assert kept or ANA not in stored(club), places
    assert ("names them" in kept) == (ANA in stored(club)), places


def test_forget_names_the_parameters_also_in_a_dry_run_and_only_for_the_job_asked(club, stack):
    stack.define(lambda data, ctx: None, name="dues")
    stack.define(lambda data, ctx: None, name="audit")
    run = stack.run_to_end("dues", data={"to": ANA.upper()})

    [why] = stack.client.forget(ANA, dry=True).kept

    assert why.startswith(f"Run {run.run} of dues names them in its parameters")
    assert (stack.client.forget(ANA).kept, stack.client.forget(ANA, job="audit").kept) == ((why,), ())


def test_stripes_oauth_tokens_reach_the_apps_own_table(stack):
    issued = stripe.convert_to_stripe_object({"access_token": "sk_test_a", "refresh_token": "rt_b"})

    @stack.define
    def connect(data, ctx):
        ctx.sdk.create("vendors", {"uid": "a", "oauth": issued})

    assert stack.run_to_end("connect").status == "completed"
    assert stack.rows("vendors")[0].oauth == {"access_token": "sk_test_a", "refresh_token": "rt_b"}
