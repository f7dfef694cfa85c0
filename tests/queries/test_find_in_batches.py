"""`find` and `forget` under `batch_size=`: each member has its own story, as far as the engine can tell."""

from functools import partial

import pytest
from helpers.plans import planned

from eachturn.enumerators import sequence


def charge(ctx, member):
    payment = {"amount": member["fee"], "currency": "usd", "customer": member["customer"]}
    ctx.sdk.stripe("fees").v1.payment_intents.create(payment | {"payment_method": member["card"], "confirm": True})


def bill(ctx, batch):
    for member in batch:
        charge(ctx, member)
        ctx.sdk.send_email("desk", to=member["email"], subject="Your receipt", body="Thank you.")


def export(ctx, batch):
    for name in ("export", "confirm"):
        ctx.sdk.once(name, lambda: [f"number of {member['uid']}" for member in batch])


def define(stack, *acts, size=3, **options):
    def act(ctx, batch):
        for one in acts:
            one(ctx, batch)

    stack.define(
        lambda data, ctx: ctx.job.each("members", None, partial(act, ctx), name="all", batch_size=size, **options),
        name="bill",
    )


def run(gym, *acts, **options):
    define(gym.stack, *acts, **options)
    assert gym.stack.run_to_end("bill").status == "completed"
    return gym.stack.client


def kinds(client, term):
    return sorted(one.kind for one in client.find(term).found)


def log_text(stack):
    return str(stack.client("dynamodb").scan(TableName=stack.table_name("LogTable"))["Items"])


@pytest.mark.parametrize("term", ["bo", "bo@example.com", "cus_bo"])
def test_a_member_leads_to_its_own_payment_and_email_and_to_the_calls_for_all(gym, term):
    gym.join("ana", "bo", "cy", "di")
    found = run(gym, bill, export).find(term)
    assert sorted(one.kind for one in found.found) == ["email", "once", "once", "stripe"]
    assert {one.row for one in found.found if one.kind != "once"} == {"bo"}
    assert [one.text for one in found.totals] == ["Charged 49.00 USD"]
    assert ["whole batch" in warning for warning in found.warnings] == [True]


def test_a_find_by_column_leads_to_calls_that_never_named_it(gym):
    gym.join("ana", "bo")
    client = run(gym, export)
    assert (kinds(client, "Bo@example.com"), kinds(client, "cy@example.com")) == (["once", "once"], [])


def test_a_payment_that_could_be_either_members_is_left_out_with_a_warning(gym):
    gym.join("ana", "bo", customer="cus_family")
    gym.join("cy")
    client = run(gym, bill)
    found = client.find("ana@example.com")
    assert ([one.kind for one in found.found], found.totals) == (["email"], ())
    assert "Payments that bill made for a batch of rows are left out" in found.warnings[0]
    assert kinds(client, "cus_family") == ["stripe", "stripe"]
    assert "Forget the item by its uid" in str(client.forget("cus_family").kept)


@pytest.mark.parametrize("term", ["bo", "bo@example.com", "cus_bo"])
def test_forget_erases_one_members_payment_and_email_and_keeps_the_others(gym, term):
    gym.join("ana", "bo", "cy")
    client = run(gym, bill)
    before = client.find("ana")
    erased = client.forget(term)
    assert (erased.effects, erased.rows, erased.kept) == (2, ("bo",), ())
    assert (kinds(client, "bo"), kinds(client, "cus_bo"), client.find("ana")) == ([], [], before)


@pytest.mark.parametrize("acts", [(export,), (bill, export)], ids=["calls for all", "both kinds"])
@pytest.mark.parametrize("term", ["bob", "bob@example.com"])
def test_forget_erases_the_details_of_calls_for_all_and_says_so(gym, stack, term, acts):
    gym.join("ana", "bob", "cyd")
    client = run(gym, *acts)
    before, stored = kinds(client, "ana"), log_text(stack)
    dry = client.forget(term, dry=True)
    assert ("number of bob" in stored, log_text(stack)) == (True, stored)

    erased = client.forget(term)
    assert (erased.effects, erased.rows, erased.kept) == (dry.effects, ("bob",), dry.kept)
    assert ["cannot be told apart by item" in why for why in erased.kept] == [True]
    assert "bob" not in log_text(stack)
    assert (kinds(client, "bob"), kinds(client, "bob@example.com"), kinds(client, "ana")) == ([], [], before)
    assert client.forget(term).effects == 0

    assert client.forget("cyd@example.com").rows == ("cyd",)
    assert ("cyd" in log_text(stack), kinds(client, "ana")) == (False, before)


def test_a_batch_whose_first_email_another_batch_had_sent_is_still_found_and_erased(gym, stack):
    def announce(ctx, batch):
        ctx.sdk.send_email("desk", to="owner@example.com", subject="The export has begun", body="Hello.", key="begun")

    gym.join("ana", "bob")
    client = run(gym, announce, export, size=1)
    assert [kinds(client, uid).count("once") for uid in ("ana", "bob")] == [2, 2]
    assert sorted(client.forget(uid).effects for uid in ("ana", "bob")) == [2, 3]
    assert "number of" not in log_text(stack)


def test_the_members_of_many_batches_share_their_references(gym, stack, still_clock):
    gym.join(*(f"m{number}" for number in range(300)))
    client = run(gym, export, size=100, page_size=None)
    assert log_text(stack).count("find#") < 275
    assert [kinds(client, term) for term in ("m0", "m150@example.com", "m299")] == [["once", "once"]] * 3


def test_a_plan_says_that_its_largest_amount_is_a_batchs(gym, stack):
    gym.join("ana", "bo")
    define(stack, bill)
    plan = planned("bill")
    assert "the largest is 98.00, for the batch of 2 that begins with " in plan.summary


def test_a_batch_of_list_indexes_does_not_lead_to_another_firings_batch(gym, stack):
    @stack.define
    def bill(data, ctx):
        members = [{"uid": name, "email": f"{name}@example.com"} for name in data["names"]]
        source = partial(sequence, members)
        ctx.job.each_in(lambda at: source(cursor=at), partial(export, ctx), name="all", batch_size=2, find_by=["email"])

    for names in (["ana", "bo"], ["cy", "di"]):
        stack.advance(3_600)
        assert stack.run_to_end("bill", data={"names": names}).done == 2
    assert kinds(stack.client, "ana@example.com") == ["once", "once"]
    assert stack.client.forget("ana@example.com").effects == 2
    assert log_text(stack).count("number of cy") == 2


def test_a_batch_is_short_enough_for_its_members_to_fit_beside_the_largest_answer(gym, stack):
    members, sizes = [{name: f"{name}{number}" for name in "abcde"} for number in range(1_000)], []

    def source(cursor):
        return sequence(members, key=lambda member: member["a"].ljust(60, "-"), cursor=cursor)

    @stack.define
    def bill(data, ctx):
        def act(batch):
            sizes.append(len(batch))
            ctx.sdk.once("export", lambda: "x" * 299_000)

        ctx.job.each_in(source, act, name="all", batch_size=1_000, find_by=list("abcde"))

    assert (stack.run_to_end("bill").done, len(sizes)) == (1_000, 2)
    assert kinds(stack.client, "e7") == ["once"]
