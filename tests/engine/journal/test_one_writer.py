"""One writer stores claims, outcomes and the journal for all of a turn's threads."""

import base64
import random
import threading
import time

import pytest

from eachturn import Hold
from eachturn._store.runtime import Clock
from invoicing import fill

from .shop import FOUR, ONE, charge, codes, define, finish, log_puts, mail, mark, night, once, paid, writes_journal

NEVER, AS_DEPLOYED = "never", "as deployed"


@pytest.fixture
def delay_outcomes(stack, monkeypatch):
    """Has an outcome wait for a commit in real time: for ever, or for as long as on Lambda."""
    timers = {NEVER: lambda *_: None, AS_DEPLOYED: Clock().call_later}
    return lambda delay: monkeypatch.setattr(stack._clock, "call_later", timers[delay])


def email_states(stack):
    return sorted(item.state for item in stack.log() if item.get("kind") == "email")


def emails_in(call):
    return sum(key.startswith("email") for key in log_puts(call))


def send_together(stack, send):
    """Deploys four rows on threads. The first row's claim is held up until the other three wait with theirs."""
    first_is_writing, ready = threading.Event(), threading.Semaphore(0)

    def row(order, ctx):
        if order["uid"] != ONE:
            first_is_writing.wait(10)
            ready.release()
        send(order, ctx)

    def hold_up():
        first_is_writing.set()
        for _ in range(3):
            ready.acquire(timeout=10)
        time.sleep(0.5)

    define(stack, row, "threads", orders=4)
    stack.faults.run_before(hold_up, where=writes_journal)


def test_threads_that_wait_together_share_one_commit(stack):
    send_together(stack, lambda order, ctx: mail(ctx, order))
    assert (night(stack).done, len(stack.emails)) == (4, 4)
    last_send = max(at for at, call in enumerate(stack.calls) if call.operation == "SendEmail")
    assert sum(map(writes_journal, stack.calls[:last_send])) == 2


def test_claims_with_keys_that_wait_together_share_one_transaction(stack):
    send_together(stack, lambda order, ctx: mail(ctx, order, key=order["uid"]))
    assert (night(stack).done, len(stack.emails)) == (4, 4)
    assert max(emails_in(call) for call in stack.calls if writes_journal(call)) >= 3


def test_one_rows_failed_condition_does_not_fail_the_others_in_its_transaction(stack):
    duplicates = {}

    def send(order, ctx):
        duplicates[order["uid"]] = mail(ctx, order, key=order["uid"]).duplicate

    define(stack, lambda order, ctx: order["uid"] == FOUR and send(order, ctx), orders=4)
    night(stack)
    send_together(stack, send)
    assert (night(stack).done, len(stack.emails), email_states(stack)) == (4, 4, ["sent"] * 4)
    assert [uid for uid, duplicate in duplicates.items() if duplicate] == [FOUR]


def test_entries_are_stored_in_one_batch_before_the_turn_ends(stack, delay_outcomes):
    delay_outcomes(NEVER)
    define(stack, lambda order, ctx: mail(ctx, order), orders=3)
    assert stack.fire("bill").status == "completed"
    assert [n for call in stack.calls if (n := emails_in(call))] == [3]
    assert email_states(stack) == ["sent"] * 3


def test_an_outcome_is_stored_in_the_background_while_its_row_goes_on(stack, delay_outcomes):
    delay_outcomes(AS_DEPLOYED)
    outcome_stored, waited = threading.Event(), []

    def slow(order, ctx):
        mail(ctx, order)
        waited.append(outcome_stored.wait(10))
        die()

    die = once(stack.kill)
    define(stack, slow)
    stack.faults.run_after(outcome_stored.set, where=emails_in)
    assert (night(stack).status, waited, len(stack.emails)) == ("completed", [True, True], 1)


def test_a_kill_leaves_one_doubt_however_long_outcomes_may_wait(stack, delay_outcomes):
    delay_outcomes(NEVER)
    define(stack, lambda order, ctx: mail(ctx, order), orders=4)
    stack.faults.kill_before(4, where=writes_journal)
    run = night(stack)
    assert (run.done, codes(run), len(stack.emails)) == (3, ["EMAIL_IN_DOUBT"], 4)


def test_a_checkpoint_does_not_pass_a_row_whose_outcome_is_not_stored(stack, delay_outcomes):
    delay_outcomes(NEVER)
    define(stack, lambda order, ctx: mail(ctx, order))
    stack.faults.kill_after(table="RunsTable", where=lambda call: stack.emails and call.operation == "PutItem")
    assert (night(stack).done, email_states(stack)) == (1, ["sent"])


@pytest.mark.parametrize("delay", [NEVER, AS_DEPLOYED])
def test_threads_leave_nothing_open_when_outcomes_wait(stack, delay_outcomes, delay):
    delay_outcomes(delay)
    define(stack, charge, "threads", orders=4)
    run, status = night(stack), stack.status("bill")
    assert (run.done, len(set(paid(stack))), email_states(stack)) == (4, 4, ["sent"] * 4)
    assert (status.unsettled_stripe, status.unfinished_payments, stack.notices) == ([], [], [])


def test_a_row_killed_before_its_payments_outcome_is_stored_asks_stripe_again(stack, delay_outcomes):
    delay_outcomes(NEVER)
    define(stack, charge)
    stack.faults.kill_before(2, where=writes_journal)
    assert (night(stack).done, paid(stack), [call.replayed for call in stack.stripe.calls]) == (1, [ONE], [False, True])


def test_rows_that_threads_finished_ahead_of_a_held_one_do_not_run_again(stack):
    finished, ran = threading.Semaphore(0), []

    @once
    def hold():
        for _ in range(2):
            finished.acquire(timeout=10)
        raise Hold(600)

    def row(order, ctx):
        if order["uid"] == ONE:
            hold()
        mark(ctx, order, "unbilled")
        ran.append(order["uid"])
        finished.release()

    define(stack, row, "threads", orders=3)
    assert stack.fire("bill").status == "held"
    stack.resume("bill")
    assert (finish(stack).done, len(ran)) == (3, 3)


def test_the_journal_is_not_stored_before_the_parts_that_it_names(stack):
    """The handler reads more than fits in one transaction with the journal."""
    notes = [base64.b85encode(random.Random(n).randbytes(280_000)).decode() for n in range(12)]
    stack.fill("vendors", [vendor | {"note": note} for vendor, note in zip(fill.vendors(12), notes, strict=True)])

    @stack.define
    def bill(data, ctx):
        vendors = list(ctx.sdk.read_list("vendors"))
        ctx.job.each("orders", None, id)
        return len(vendors)

    killed = stack.faults.kill_after(where=writes_journal)
    assert (night(stack).result, len(killed.hits)) == (12, 1)


def test_a_test_stack_batches_entries_as_lambda_does(stack):
    define(stack, lambda order, ctx: ctx.sdk.once("sms", lambda: None), "list", orders=3)
    assert stack.fire("bill").status == "completed"
    calls = [sum(key.startswith("once#") for key in log_puts(call)) for call in stack.calls]
    assert list(filter(None, calls)) == [3]
