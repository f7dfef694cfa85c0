"""`settle`: the operator says what became of a call, and the row can then be finished."""

import pytest

from eachturn import BadEvent

from .shop import DAY, ONE, TWO, charge, codes, define, edit, finish, mail, night, once, paid, pay, retry, stored

EITHER_WAY = pytest.mark.parametrize("happened", [True, False])


def refusal(stack, **fields):
    with pytest.raises(BadEvent) as raised:
        stack.settle_effect("bill", **fields)
    return raised.value.refusal.code


def leave_email_in_doubt(stack, *, happened=True, loop="each"):
    define(stack, charge, loop)
    (stack.faults.kill_after if happened else stack.faults.kill_before)(operation="SendEmail")
    return night(stack)


def leave_payment_in_doubt(stack, *, happened=True, orders=1):
    define(stack, charge, orders=orders)
    if happened:
        stack.faults.lose_answer(service="stripe", times=3)
    else:
        stack.stripe.force(500)
    assert codes(night(stack)) == ["STRIPE_IN_DOUBT"]


@EITHER_WAY
def test_a_settled_email_is_sent_by_the_retry_only_if_it_did_not_happen(stack, happened):
    assert codes(leave_email_in_doubt(stack, happened=happened)) == ["EMAIL_IN_DOUBT"]
    (doubt,) = stack.status("bill").unsettled_emails
    stack.settle_effect("bill", key=doubt.key, happened=happened)
    assert (retry(stack).done, len(stack.emails), paid(stack), stored(stack).status) == (1, 1, [ONE], "billed")


@pytest.mark.parametrize(("loop", "happened"), [("iterable", True), ("outside", False)])
def test_a_run_that_a_doubt_stopped_is_resumed_once_it_is_settled(stack, happened, loop):
    assert leave_email_in_doubt(stack, happened=happened, loop=loop).status == "stopped"
    (doubt,) = stack.status("bill").unsettled_emails
    stack.settle_effect("bill", key=doubt.key, happened=happened)
    stack.resume("bill")
    assert (finish(stack).status, len(stack.emails), paid(stack)) == ("completed", 1, [ONE])


def test_who_when_and_why_are_recorded(stack):
    first = leave_email_in_doubt(stack, happened=False)
    (doubt,) = stack.status("bill").unsettled_emails
    stack.settle_effect("bill", key=doubt.key, happened=False, by="ana", why="Not in SES's log.")
    retry(stack)
    (word,) = stack.status("bill", run=first.run).settlements
    assert (word.row, word.happened, word.by, word.why) == (ONE, False, "ana", "Not in SES's log.")
    assert word.at.startswith(stack.now.date().isoformat())


@EITHER_WAY
def test_a_payment_in_doubt_past_23_hours_is_settled_and_its_row_finished(stack, happened):
    leave_payment_in_doubt(stack, happened=happened)
    stack.advance(DAY)
    assert codes(retry(stack)) == ["STRIPE_IN_DOUBT"]
    stack.settle_effect("bill", row=ONE, happened=happened, id=stack.stripe.payments[0].id if happened else None)
    assert (retry(stack).done, paid(stack), stored(stack).status) == (1, [ONE], "billed")
    status = stack.status("bill")
    assert (status.unsettled_stripe, status.unfinished_payments, status.firing.status) == ([], [], "completed")


def test_the_retry_is_given_the_object_that_the_operator_named(stack):
    got = []
    define(stack, lambda order, ctx: got.append(pay(ctx, order).id))
    stack.faults.lose_answer(service="stripe", times=3)
    night(stack)
    stack.settle_effect("bill", row=ONE, happened=True, id=stack.stripe.payments[0].id)
    stack.stripe.calls.clear()
    retry(stack)
    assert (got, stack.stripe.calls) == ([stack.stripe.payments[0].id], [])


def test_an_id_that_cannot_be_the_calls_settles_nothing(stack):
    same = {"amount": 500, "currency": "usd", "metadata": {"order": ONE}, "status": "succeeded"}
    older = stack.stripe.add("payment_intents", **same)
    stack.advance(DAY)
    leave_payment_in_doubt(stack, orders=2)
    others = [stack.stripe.add("payment_intents", **same | one) for one in ({"amount": 501}, {"status": "canceled"})]
    (another_rows,) = (payment for payment in stack.stripe.payments if payment.metadata.order == TWO)
    for wrong in (None, "pi_unknown", older.id, another_rows.id, *(other.id for other in others)):
        assert refusal(stack, row=ONE, happened=True, id=wrong) == "NOT_THAT_CALL", wrong
    assert [entry.row for entry in stack.status("bill").unsettled_stripe] == [ONE]


def test_settling_a_payment_twice_does_not_free_its_row_to_be_paid_again(stack):
    leave_payment_in_doubt(stack)
    word = {"row": ONE, "happened": True, "id": stack.stripe.payments[0].id}
    stack.settle_effect("bill", **word)
    stack.settle_effect("bill", **word)
    assert (codes(night(stack)), paid(stack)) == (["ROW_UNFINISHED"], [ONE])


def test_a_payment_that_did_not_happen_is_made_by_the_next_run(stack):
    leave_payment_in_doubt(stack, happened=False)
    stack.settle_effect("bill", row=ONE, happened=False)
    assert (night(stack).done, paid(stack), stack.status("bill").unfinished_payments) == (1, [ONE], [])


def leave_row_unfinished(stack):
    """The order is charged, and then fails on its address."""
    define(stack, charge)
    edit(stack, email="ana at example.com")
    first = night(stack)
    edit(stack, email="ana@example.com")
    return first


def unfinished(stack):
    return [one.row for one in stack.status("bill").unfinished_payments]


def test_saying_that_a_payment_happened_keeps_later_runs_from_the_row(stack):
    first = leave_row_unfinished(stack)
    assert refusal(stack, row=ONE, happened=True, id="pi_unknown") == "NOT_THAT_CALL"
    stack.settle_effect("bill", row=ONE, happened=True, id=stack.stripe.payments[0].id)
    assert (codes(night(stack)), unfinished(stack)) == (["ROW_UNFINISHED"], [ONE])
    assert (retry(stack, run=first.run, force=True).done, paid(stack), unfinished(stack)) == (1, [ONE], [])


def test_a_payment_whose_success_is_on_record_cannot_be_denied(stack):
    leave_row_unfinished(stack)
    (payment,) = (one for one in stack.client.find(ONE).found if one.id == stack.stripe.payments[0].id)
    for which in ({"row": ONE}, {"key": stack.client.unsettled()[0].key}, {"key": payment.key}):
        assert refusal(stack, happened=False, **which) == "CALL_SUCCEEDED"
    assert (retry(stack).done, paid(stack)) == (1, [ONE])


def test_denying_a_rows_second_payment_keeps_the_guard_for_its_first(stack):
    second_fails = once(lambda: stack.stripe.force(500))
    define(stack, lambda order, ctx: [pay(ctx, order), second_fails(), pay(ctx, order, 700)])
    night(stack)
    stack.settle_effect("bill", row=ONE, happened=False)
    assert refusal(stack, row=ONE, happened=False) == "CALL_SUCCEEDED"
    assert (codes(night(stack)), paid(stack)) == (["ROW_UNFINISHED"], [ONE])


def test_a_released_row_is_paid_again_by_a_later_run(stack):
    leave_row_unfinished(stack)
    stack.settle_effect("bill", row=ONE, release=True, by="ana", why="Refunded.")
    status = stack.status("bill")
    assert [(word.released, word.by, word.why) for word in status.settlements] == [(True, "ana", "Refunded.")]
    assert (status.history[-1].what.startswith("released"), unfinished(stack)) == (True, [])
    assert refusal(stack, row=ONE, release=True) == "NOTHING_TO_SETTLE"
    assert (night(stack).done, paid(stack)) == (1, [ONE, ONE])


def test_the_retry_of_a_released_row_still_does_not_pay_again(stack):
    leave_row_unfinished(stack)
    stack.client.settle("bill", row=ONE, release=True)
    assert (retry(stack).done, paid(stack), stack.recipients) == (1, [ONE], ["ana@example.com"])


def test_a_row_in_doubt_is_released_by_its_calls_key_and_the_doubt_stays_listed(stack):
    leave_payment_in_doubt(stack)
    (doubt,) = stack.client.unsettled()
    stack.settle_effect("bill", key=doubt.key, release=True)
    assert ([one.key for one in stack.client.unsettled()], unfinished(stack)) == ([doubt.key], [])


@pytest.mark.parametrize("fields", [{}, {"release": False}, {"release": True, "happened": False}])
def test_settle_takes_either_what_happened_or_a_release(stack, fields):
    leave_row_unfinished(stack)
    assert (refusal(stack, row=ONE, **fields), unfinished(stack)) == ("BAD_EVENT", [ONE])


def test_neither_dismissing_nor_forgetting_a_row_releases_it(stack, cli):
    leave_row_unfinished(stack)
    assert "unfinished rows stay open" in cli("dismiss", "bill", "--yes").stdout
    assert "Finish or release it" in stack.client.forget(ONE).kept[0]
    assert (codes(night(stack)), paid(stack)) == (["ROW_UNFINISHED"], [ONE])


@pytest.mark.parametrize("word", [{"release": True}, {"happened": False}])
def test_a_row_whose_guard_has_ended_can_be_forgotten(stack, word):
    leave_row_unfinished(stack) if "release" in word else leave_payment_in_doubt(stack, happened=False)
    stack.settle_effect("bill", row=ONE, **word)
    assert stack.client.forget(ONE).kept == ()
    assert [item for item in stack.log() if item.get("row") == ONE] == []


def test_the_command_releases_a_row(stack, cli):
    leave_row_unfinished(stack)
    denied = cli("settle", "bill", "--row", ONE, "--did-not-happen")
    assert (denied.exit_code != 0, "--release" in denied.output) == (True, True)
    assert cli("settle", "bill", "--row", ONE, "--happened", "--release").exit_code != 0
    assert f"{ONE} is released" in cli("settle", "bill", "--row", ONE, "--release", "--by", "ana").stdout
    assert (f"ana released {ONE}" in cli("show", "bill").stdout, unfinished(stack)) == (True, [])


def test_settle_is_refused_unless_it_names_one_thing_that_is_open(stack):
    define(stack, lambda order, ctx: mail(ctx, order), orders=3)
    stack.faults.lose_answer(operation="SendEmail", times=2)
    night(stack)
    assert refusal(stack, happened=True) == "AMBIGUOUS"
    assert refusal(stack, row="order-000003", happened=False) == "NOTHING_TO_SETTLE"
    stack.settle_effect("bill", row=TWO, happened=True)
    assert [entry.row for entry in stack.status("bill").unsettled_emails] == [ONE]


@pytest.mark.parametrize(("key", "code"), [("k", "UNDER_WAY"), (None, "NOTHING_TO_SETTLE")])
def test_a_call_that_may_still_be_under_way_cannot_be_settled(stack, key, code):
    """Only a call with a key has an entry before it is made."""
    refused = []
    define(stack, lambda order, ctx: mail(ctx, order, key=key))
    stack.faults.run_before(lambda: refused.append(refusal(stack, row=ONE, happened=False)), operation="SendEmail")
    assert (night(stack).done, refused) == (1, [code])


def test_the_command_settles_a_payment(stack, cli):
    leave_payment_in_doubt(stack)
    assert cli("settle", "bill", "--row", ONE).exit_code != 0
    wrong = cli("settle", "bill", "--row", ONE, "--happened", "--id", "pi_unknown")
    assert (wrong.exit_code != 0, "pi_unknown" in wrong.output) == (True, True)
    words = "--row", ONE, "--happened", "--id", stack.stripe.payments[0].id, "--by", "ana", "--why", "It is there."
    result = cli("settle", "bill", *words)
    assert (result.exit_code, "settled as having happened" in result.stdout) == (0, True)
    assert [(word.by, word.why) for word in stack.status("bill").settlements] == [("ana", "It is there.")]
    assert (retry(stack).done, paid(stack)) == (1, [ONE])


def test_the_command_settles_an_email_by_the_start_of_its_key(stack, cli):
    leave_email_in_doubt(stack, happened=False)
    (doubt,) = stack.status("bill").unsettled_emails
    answer = cli.json("settle", "bill", "--key", doubt.key[:12], "--did-not-happen", "--by", "ana")
    assert (answer["key"], answer["happened"]) == (doubt.key, False)
    assert (retry(stack).done, len(stack.emails)) == (1, 1)


def test_a_printed_command_does_not_settle_a_later_attempt(stack, cli):
    leave_email_in_doubt(stack, happened=False)
    advised = next(one.command for one in stack.client.explain("bill").next if "--did-not-happen" in one.command)
    stack.advance(60)
    stack.faults.lose_answer(operation="SendEmail")
    stack.retry_failed("bill", resend_in_doubt=True)
    stack.settle()

    stale = cli(*advised)
    assert (stale.exit_code != 0, "has been tried again" in " ".join(stale.output.split())) == (True, True)
    (doubt,) = stack.status("bill").unsettled_emails
    listed = cli("unsettled").stdout.partition(doubt.key[:12])[2].split()[:2]
    assert listed[0] == "--made-at"
    assert cli("settle", "bill", "--key", doubt.key[:12], *listed, "--happened").exit_code == 0
    assert stack.status("bill").unsettled_emails == []


def test_a_mistaken_word_that_no_service_confirmed_is_taken_back_by_the_calls_key(stack):
    texts, fail = [], once(TimeoutError())
    define(stack, lambda order, ctx: [pay(ctx, order), ctx.sdk.once("sms", lambda *_: [fail(), texts.append(1)])])
    night(stack)
    (doubt,) = stack.status("bill").unsettled_calls
    stack.settle_effect("bill", row=ONE, happened=True)
    stack.settle_effect("bill", key=doubt.key, happened=False)
    assert (retry(stack).done, texts, paid(stack)) == (1, [1], [ONE])
