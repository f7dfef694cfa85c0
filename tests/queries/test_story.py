"""Find tells one customer's story: every attempt, in support staff's words."""

import random
import re
from contextlib import suppress
from functools import partial

import pytest

from eachturn import SetupError, Table
from eachturn.enumerators import sequence
from eachturn.errors import BadEvent
from eachturn.testing.stripe_objects import DECLINED_CARDS
from gym import DECLINED, NO_FUNDS, VISA


@pytest.fixture
def client(gym):
    return gym.stack.client


def test_each_reason_for_a_decline_is_a_cause_of_its_own(gym, client):
    gym.join("ana", "bo", card=NO_FUNDS)
    gym.join("cy", card=DECLINED)
    gym.join("di")
    gym.join("ed", state="lapsed")
    gym.run()
    causes = [(one.code, one.decline_code, one.rows) for one in client.explain("renew").causes]
    assert causes == [("card_declined", "insufficient_funds", 2), ("card_declined", "generic_decline", 1)]
    assert sorted(gym.stack.recipients) == ["di@example.com", "ed@example.com"]


@pytest.fixture
def bank(monkeypatch):
    """`bank("pm_ana", "expired_card")` has that card declined from now on, and with None accepted."""

    def decide(card, reason):
        monkeypatch.setitem(DECLINED_CARDS, card, reason)

    return decide


def story(client, term, **options):
    """The emails and calls, oldest first."""
    return [one.headline for one in reversed(client.find(term, **options).found) if one.kind != "failure"]


def totals(client, term):
    return [one.text for one in client.find(term).totals]


def stripe(ctx):
    return ctx.sdk.stripe("fees").v1


def pay(ctx, amount=4900, **more):
    usual = {"amount": amount, "currency": "usd", "payment_method": VISA, "confirm": True}
    return stripe(ctx).payment_intents.create(usual | more)


def run_for_each(stack, items, handle, name="task", **options):
    def handler(data, ctx):
        ctx.job.each_in(lambda cursor: sequence(items, cursor=cursor), lambda one: handle(ctx, one), **options)

    stack.define(handler, name=name)
    return stack.run_to_end(name)


def retry(stack, **fields):
    stack.invoke({"action": "retry_failed", "job": "renew", **fields})
    stack.settle()


def test_a_payment_with_no_email_is_found_by_the_tables_column_and_by_the_stripe_customer(gym, client, cli):
    gym.join("ana", "bo", receipts=False)
    gym.run()

    for term in ("Ana@Example.com", "cus_ana", "ana"):
        assert (story(client, term), totals(client, term)) == (["Charged 49.00 USD"], ["Charged 49.00 USD"])
        assert client.find(term).warnings == ()
    assert cli("find", "cus_ana").stdout.count("Charged 49.00 USD") == 2
    assert "It cannot see: anything older" in cli("find", "cus_ana").stdout


def test_a_batchs_payment_for_one_member_is_not_listed_as_anothers(gym, stack, client):
    gym.join("ana", "bo", "cy")

    def charge(ctx, batch):
        for member in batch:
            if member["uid"] == "cy":
                batch.fail(member, "No locker.")
            else:
                pay(ctx, customer=member["customer"])

    stack.define(
        lambda data, ctx: ctx.job.each("members", None, partial(charge, ctx), name="all", batch_size=3), name="lockers"
    )
    stack.run_to_end("lockers")

    found = client.find("cy@example.com")
    assert ([one.kind for one in found.found], found.totals) == (["failure"], ())
    assert totals(client, "bo@example.com") == totals(client, "bo") == ["Charged 49.00 USD"]
    assert totals(client, "cus_bo") == ["Charged 49.00 USD"]


def test_a_payment_is_found_by_its_receipt_email_and_an_item_by_its_named_field(gym, stack, client):
    items = [{"number": 7, "contact": "Cy <cy@example.com>"}]
    run_for_each(stack, items, lambda ctx, _: pay(ctx, receipt_email="ana@example.com"), find_by=["number", "contact"])

    assert [story(client, term) for term in ("ana@example.com", "cy@example.com", "7")] == [["Charged 49.00 USD"]] * 3


def test_a_row_that_failed_before_any_call_is_found_by_its_column_and_forgotten(gym, stack, client):
    gym.join("ana", "bo")
    stack.define(lambda data, ctx: ctx.job.each("members", None, lambda member: member["phone"]) and None, name="ring")
    stack.run_to_end("ring")

    assert [(one.row, one.status) for one in client.find("ana@example.com").found] == [("ana", "failed")]
    assert client.forget("ana@example.com").failures == 1
    assert [len(client.find(term).found) for term in ("ana@example.com", "ana", "bo")] == [0, 0, 1]


def test_a_loop_that_does_not_read_the_named_column_warns(gym, stack):
    gym.join("ana")
    stack.define(
        lambda data, ctx: ctx.job.each("members", None, lambda _: pay(ctx), columns=["fee"]) and None, name="a"
    )

    assert "does not read email" in stack.run_to_end("a").warnings[0]


@pytest.mark.parametrize("names", ["email", [1], list("abcdef")])
def test_find_by_takes_a_short_list_of_names(names):
    with pytest.raises(SetupError, match="find_by is"):
        Table("members", find_by=names)


def test_each_attempt_keeps_its_own_time_and_id(gym, stack, client, bank):
    gym.join("ana", card="pm_ana")
    bank("pm_ana", "insufficient_funds")
    gym.run()
    for reason in ("generic_decline", None):
        stack.advance(3600)
        bank("pm_ana", reason)
        retry(stack)
    ids = [one.id for one in stack.stripe.objects("payment_intents")]

    declines = ["Declined: insufficient funds", "Declined: the bank gave no reason"]
    for term in ("ana@example.com", "cus_ana", *ids):
        assert story(client, term) == [*declines, "Charged 49.00 USD", "Email sent"]
    calls = [one for one in reversed(client.find(ids[0]).found) if one.kind == "stripe"]
    assert [(one.id, one.replaced) for one in calls] == list(zip(ids, [True, True, False], strict=True))
    assert (len({one.at for one in calls}), len({one.run for one in calls})) == (3, 3)
    assert totals(client, "ana") == ["Charged 49.00 USD"]


def test_an_id_whose_attempt_an_earlier_release_overwrote_says_so(gym, stack, client, bank):
    gym.join("ana", card="pm_ana", receipts=False)
    bank("pm_ana", "insufficient_funds")
    gym.run()
    bank("pm_ana", None)
    retry(stack)
    # 0.2.0 stored neither the copies nor these fields.
    dynamodb, table = stack.client("dynamodb"), stack.table_name("LogTable")
    for item in dynamodb.scan(TableName=table)["Items"]:
        if item["pk"]["S"].startswith("attempt#"):
            dynamodb.delete_item(TableName=table, Key={"pk": item["pk"], "sk": item["sk"]})
        elif item.get("kind") == {"S": "stripe"}:
            older = {name: value for name, value in item.items() if name not in ("attempt", "row_terms", "own_terms")}
            dynamodb.put_item(TableName=table, Item=older)

    assert (story(client, "ana"), client.find("ana").warnings) == (["Charged 49.00 USD"], ())
    assert "pi_00000001 belongs to an earlier attempt" in client.find("pi_00000001").warnings[0]


def test_a_persons_word_is_shown_with_who_and_why_also_after_a_later_attempt(gym, stack, client, cli):
    gym.join("ana", state="lapsed")
    stack.faults.lose_answer(service="sesv2")
    gym.run()
    assert story(client, "ana") == ["Email may have been sent"]
    client.settle("renew", row="ana", happened=False, by="Bo", why="She has not got it")
    retry(stack)

    said = [(one.headline, one.confirmed, one.why) for one in client.find("ana").found if one.kind == "email"]
    assert said == [
        ("Email sent", None, None),
        ("Email not sent", "Confirmed as not sent, by Bo", "She has not got it"),
    ]
    assert "Confirmed as not sent, by Bo: She has not got it" in cli("find", "ana").stdout


def test_two_charges_show_as_two_with_the_release_that_allowed_the_second(gym, stack, client):
    gym.join("ana")
    gym.after_charge = lambda member: 1 / 0
    gym.run()
    stack.advance(60)
    client.settle("renew", row="ana", release=True, by="Bo", why="Refunded by hand")
    stack.advance(60)
    gym.after_charge = lambda member: None
    gym.run()

    (release,) = (one for one in client.find("cus_ana").found if one.kind == "release")
    assert (release.confirmed, release.why) == ("Released by Bo", "Refunded by hand")
    assert story(client, "cus_ana") == ["Charged 49.00 USD", release.headline, "Charged 49.00 USD", "Email sent"]
    assert totals(client, "cus_ana") == ["Charged 98.00 USD"]
    client.forget("cus_ana")
    assert "Refunded by hand" not in str(stack.log())


def test_refunds_and_pending_payments_are_totalled_in_each_currency_and_each_payment_once(gym, stack, client):
    stack.stripe.strict, paid = True, []

    def bill(ctx, _):
        hers = {"customer": "cus_ana", "off_session": True}
        held = pay(ctx, capture_method="manual", **hers)
        stack.advance(1)
        paid.append(stripe(ctx).payment_intents.capture(held.id, {"amount_to_capture": 4000}).id)
        stack.advance(1)
        stripe(ctx).payment_intents.update(held.id, {"description": "June"})
        stack.advance(1)
        pay(ctx, 500, currency="jpy", payment_method="pm_usBankAccount_processing", **hers)
        stack.advance(1)

    run_for_each(stack, ["june"], bill)
    run_for_each(
        stack, paid, lambda ctx, uid: stripe(ctx).refunds.create({"payment_intent": uid, "amount": 900}), "undo"
    )

    assert story(client, "cus_ana") == [
        "Payment of 49.00 USD is authorised, and not yet taken",
        "Charged 40.00 USD",
        "Changed a payment of 40.00 USD",
        "Payment of 500 JPY is pending",
        "Refunded 9.00 USD",
    ]
    assert totals(client, "cus_ana") == ["500 JPY pending", "Charged 40.00 USD, refunded 9.00 USD"]
    assert "totals cover only" in client.find("cus_ana", limit=2).warnings[-1]
    client.forget("cus_ana")
    assert (story(client, paid[0]), story(client, "cus_ana")) == ([], [])


def test_two_customers_with_one_address_are_not_mixed_silently(gym, client):
    gym.join("ana", "bo", email="home@example.com")
    gym.run()

    found = client.find("home@example.com")
    assert found.warnings == ("This may be more than one person. It has 2 Stripe customers: cus_ana, cus_bo.",)
    assert [(one.customer, one.charged) for one in found.totals] == [("cus_ana", 4900), ("cus_bo", 4900)]
    assert story(client, "cus_bo") == ["Charged 49.00 USD", "Email sent"]


def test_another_jobs_row_with_the_same_uid_is_not_mixed_silently(gym, stack, client):
    gym.join("ana")
    gym.run()
    run_for_each(stack, ["ana"], lambda ctx, _: pay(ctx), key=str)

    assert "2 rows, which may not all be the same person's: ana in renew, ana in task" in client.find("ana").warnings[0]


def test_a_row_that_charges_several_customers_shows_and_forgets_only_the_one_asked_for(gym, stack, client):
    run_for_each(stack, ["team"], lambda ctx, _: [pay(ctx, 100, customer="cus_a"), pay(ctx, 200, customer="cus_b")])

    assert story(client, "cus_a") == ["Charged 1.00 USD"]
    assert "other people were left out" in client.find("cus_a").warnings[0]
    client.forget("cus_a")
    assert (story(client, "cus_a"), story(client, "cus_b")) == ([], ["Charged 2.00 USD"])


@pytest.mark.parametrize("term", ["ana@example.com", "cus_ana", "pi_00000001"])
def test_forget_erases_earlier_attempts_too(gym, stack, client, bank, term):
    gym.join("ana", card="pm_ana")
    bank("pm_ana", "insufficient_funds")
    gym.run()
    bank("pm_ana", None)
    stack.faults.lose_answer(service="sesv2")
    retry(stack)
    retry(stack, resend_in_doubt=True)
    assert story(client, term) == [
        "Declined: insufficient funds",
        "Charged 49.00 USD",
        "Email may have been sent",
        "Email sent",
    ]

    assert client.forget(term).kept == ()

    items = stack.client("dynamodb").scan(TableName=stack.table_name("LogTable"))["Items"]
    assert not re.search(r"\bana\b|cus_ana|pi_0|_terms", str(items))
    assert [client.find(one).found for one in ("ana", "ana@example.com", "cus_ana", "pi_00000001")] == [()] * 4


def test_new_references_hold_digests_and_go_in_the_batches_that_follow_a_row(gym, stack):
    gym.join("ana", receipts=False)
    gym.run()

    items = stack.client("dynamodb").scan(TableName=stack.table_name("LogTable"))["Items"]
    references = [item for item in items if item["pk"]["S"].startswith("find#")]
    # The row, the payment's id, the Stripe customer and the address.
    assert len(references) == 4
    assert not re.search("ana|pi_0", str(references))
    assert {call.operation for call in stack.calls if "find#" in str(call.params)} == {"BatchWriteItem"}


@pytest.mark.parametrize("seed", range(3))
def test_find_lists_what_was_received_after_any_runs_kills_retries_and_settlements(gym, stack, client, bank, seed):
    chance, names = random.Random(seed), ["ana", "bo"]
    for name in names:
        gym.join(name, card=f"pm_{name}")
        bank(f"pm_{name}", "insufficient_funds")
    gym.run()
    faults = []
    while len(faults) < 4 or not any(one.hits for one in faults):
        assert len(faults) < 40, "No fault has struck."
        name = chance.choice(names)
        gym.join(name, card=f"pm_{name}", receipts=chance.random() < 0.8)
        bank(f"pm_{name}", chance.choice([None, None, "expired_card"]))
        fault = chance.choice([stack.faults.kill_after, stack.faults.kill_before, stack.faults.lose_answer])
        # Whether the next run makes such a call depends on all that came before, so only some faults strike.
        faults.append(fault(service=chance.choice(["stripe", "sesv2"]), times=chance.choice([1, 1, 3]), optional=True))
        with suppress(BadEvent):
            retry(stack, resend_in_doubt=chance.random() < 0.5) if chance.random() < 0.7 else gym.run()
        stack.faults.clear()
        for doubt in client.unsettled():
            if doubt.kind == "payment" and chance.random() < 0.3:
                client.settle("renew", key=doubt.key, release=True)
            elif doubt.kind == "email" and chance.random() < 0.5:
                client.settle("renew", key=doubt.key, happened=chance.random() < 0.5)

    for name in names:
        found = client.find(chance.choice([name, f"cus_{name}", f"{name}@example.com"]), limit=1000)
        intents = [one for one in stack.stripe.objects("payment_intents") if one.customer == f"cus_{name}"]
        received = {one.id: "sent" if one.status == "succeeded" else "declined" for one in intents}
        received |= {one.message_id: "sent" for one in stack.emails if f"{name}@example.com" in one.to}
        calls = [one for one in found.found if one.kind in ("stripe", "email")]
        listed = [(one.id, one.status) for one in calls if one.id]
        # A call whose answer was lost has no id. It must be listed all the same, and never as certain.
        unanswered = [one for one in calls if not one.id and (one.confirmed or "may have been" in one.headline.lower())]
        assert len(set(listed)) == len(listed)
        assert set(listed) <= received.items()
        for kind, is_payment in ("stripe", True), ("email", False):
            unlisted = [uid for uid in received.keys() - dict(listed) if uid.startswith("pi_") == is_payment]
            assert len(unlisted) <= sum(one.kind == kind for one in unanswered)
        taken, (total,) = 4900 * sum(one.status == "succeeded" for one in intents), found.totals
        assert total.charged <= taken <= total.charged + total.unknown
