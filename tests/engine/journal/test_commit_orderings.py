"""The order in which commits, fences, parts and log entries are stored. Each test fails if one ordering is broken."""

import base64
import random

import pytest

from eachturn.enumerators import table_rows
from invoicing import fill

from .shop import (
    HOUR,
    ONE,
    THREE,
    TWO,
    UNBILLED,
    amounts,
    codes,
    define,
    edit,
    finish,
    log_puts,
    mail,
    mark,
    night,
    once,
    pay,
    sweep_after_kill,
    writes_journal,
    writes_run,
)


def send(order, ctx):
    mail(ctx, order)


def emailed(stack):
    return [address.partition("@")[0] for address in stack.recipients]


def entries(stack, kind="email"):
    return {item.row: item for item in stack.log() if item.get("kind") == kind}


def states(stack, kind="email"):
    return {row: entry.state for row, entry in entries(stack, kind).items()}


def is_fence(call):
    return writes_journal(call) and "Item" in call.params and "body" not in call.params["Item"]


def overtake(stack):
    """Returns a callback that lets a frozen turn's lease run out, and later turns finish its run.

    The clock is then put back, as on a host whose clock stood still, so that its deadline cannot stop the frozen turn.
    """

    def callback():
        frozen_at = stack.now.timestamp()
        stack.advance(HOUR)
        stack.settle()
        stack._clock.set(frozen_at)

    return callback


def store(stack, commit):
    """Makes the put of a commit that the stack did not deliver."""
    item = commit.params["Item"]
    body = {"B": base64.b64decode(item["body"]["B"])}
    stack.client("dynamodb").put_item(**commit.params | {"Item": item | {"body": body}})


def store_but_refuse(stack, nth):
    """The `nth` commit is stored, and its turn gets an error, as when every answer to it is lost."""
    refused = stack.faults.refuse("InternalFailure", nth=nth, where=writes_journal)
    stack.faults.run_after(lambda: store(stack, refused.hits[0]), nth, where=writes_journal)


def refuse_batches(stack):
    """Keeps successes from the log until the faults are cleared, so that only the journal has them."""
    stack.faults.refuse("InternalFailure", operation="BatchWriteItem", times=None, optional=True)


def stored_commits(stack):
    return [item for item in stack.log() if item.pk.startswith("commit#") and item.get("body")]


ACTS = {
    "an email": send,
    "an email with a key": lambda order, ctx: mail(ctx, order, key=order["uid"]),
    "a call, whose row is read again meanwhile": lambda order, ctx: ctx.sdk.once("sms", lambda: None),
}


@pytest.mark.parametrize("act", ACTS)
def test_no_call_is_made_until_its_claim_is_stored(stack, act):
    define(stack, ACTS[act])
    stack.faults.refuse("InternalFailure", where=writes_journal)
    assert stack.fire("bill").status == "retrying"
    assert [call for call in stack.calls if call.service == "once" or call.operation == "SendEmail"] == []
    assert finish(stack).done == 1


def test_a_commit_whose_answer_is_lost_is_stored_once_and_its_turn_goes_on(stack):
    define(stack, send, orders=2)
    stack.faults.lose_answer(where=writes_journal)
    assert (stack.fire("bill").status, emailed(stack)) == ("completed", [ONE, TWO])
    assert len({call.params["Item"]["sk"]["S"] for call in stack.calls if writes_journal(call)}) == 2


def test_a_commit_that_failed_and_was_stored_is_replaced_before_its_turn_ends(stack):
    define(stack, send)
    store_but_refuse(stack, 1)
    run = night(stack)
    assert (run.status, emailed(stack)) == ("completed", [ONE])
    assert [one.code for one in run.history if one.what == "turn failed"] == ["LOG_UNAVAILABLE"]


def test_a_frozen_turn_commits_nothing_even_after_later_turns_have_deleted_their_commits(stack):
    define(stack, send, orders=3)
    stack.faults.run_before(overtake(stack), 2, where=writes_journal)
    stack.fire("bill")
    assert emailed(stack) == [ONE, TWO, THREE]
    assert stored_commits(stack) == []


def test_a_frozen_turn_claims_nothing_under_the_number_of_a_commit_that_failed_and_was_stored(stack):
    """The second commit is made in the background. Later turns fence the third number, and delete the second."""

    def row(order, ctx):
        stack.advance(0.02)
        mail(ctx, order)

    define(stack, row, "list", orders=2)
    store_but_refuse(stack, 2)
    stack.faults.run_before(overtake(stack), 3, where=writes_journal)
    stack.fire("bill")
    assert emailed(stack) == [ONE, TWO]


def test_a_commit_that_arrives_just_before_the_fence_is_read(stack):
    define(stack, send, orders=2)
    late = stack.faults.kill_before(2, where=writes_journal)
    stack.fire("bill")
    stack.faults.run_before(lambda: store(stack, late.hits[0]), where=is_fence)
    sweep_after_kill(stack)
    assert states(stack) == {ONE: "sent", TWO: "sending"}
    assert (codes(finish(stack)), emailed(stack)) == (["EMAIL_IN_DOUBT"], [ONE])


def test_a_turn_that_froze_before_its_fence_finds_that_it_has_lost_its_lease(stack):
    """It wakes to find the commits deleted, so its fence takes a number that is long since passed."""
    define(stack, send, orders=3)
    stack.crash(after_emails=3)
    stack.fire("bill")
    sweep_after_kill(stack)
    stack.faults.run_before(overtake(stack), operation="Query", where=lambda call: "commit#" in str(call.params))
    assert (finish(stack).done, emailed(stack), stored_commits(stack)) == (3, [ONE, TWO, THREE], [])


def test_a_turn_steps_over_a_fence_that_was_meant_for_an_earlier_one(stack):
    """The sweep fences a slow turn and dies. That turn then ends well, and never learns of the fence."""

    def sweep_and_die():
        stack.faults.kill_after(where=is_fence)
        sweep_after_kill(stack)

    define(stack, send, orders=2, page_size=1)
    stack.faults.run_before(sweep_and_die, where=lambda call: stack.emails and writes_run(call))
    run = night(stack)
    assert (run.done, [one.what for one in run.history if one.what == "turn failed"]) == (2, [])


def test_a_commit_that_drops_a_finished_row_also_says_that_it_is_counted(stack):
    """The commit is stored in the background, between the counting of the row and the move of the cursor."""
    define(stack, send, "list", orders=2)
    stack._clock.hurry_while.append(lambda: True)
    stack.faults.kill_after(2, where=writes_journal)
    assert (night(stack).done, emailed(stack)) == (2, [ONE, TWO])


def test_commits_are_deleted_only_once_the_checkpoint_that_passes_them_is_stored(stack):
    define(stack, send, orders=2, page_size=1)
    stack.faults.kill_before(where=lambda call: stack.emails and writes_run(call))
    assert (night(stack).done, emailed(stack)) == (2, [ONE, TWO])


@pytest.mark.parametrize(("killed_after", "size"), [(1, 20_000), (2, 200_000)], ids=["of a history", "of a commit"])
def test_parts_are_stored_before_the_commit_that_names_them(stack, killed_after, size):
    notes = [base64.b85encode(random.Random(n).randbytes(size)).decode() for n in range(2)]
    stack.fill("vendors", [vendor | {"note": note} for vendor, note in zip(fill.vendors(2), notes, strict=True)])

    @stack.define
    def bill(data, ctx):
        for number in (1, 2):
            if number == killed_after:
                list(ctx.sdk.read_list("vendors"))
            pay(ctx, fill.orders(1)[0], 500 * number)

    stack.faults.kill_after(killed_after, where=writes_journal)
    stack.fire("bill")
    has_parts = any(key.startswith("part#") for call in stack.calls for key in log_puts(call))
    assert (sweep_after_kill(stack).errors, has_parts) == (0, True)
    assert (finish(stack).status, amounts(stack)) == ("completed", [500, 1_000])


def test_entries_are_stored_before_a_checkpoint_counts_their_rows(stack):
    define(stack, send, "list", orders=2)
    refuse_batches(stack)
    stack.fire("bill")
    assert (stack.run("bill").done, emailed(stack)) == (0, [ONE, TWO])
    stack.faults.clear()
    assert (finish(stack).done, states(stack)) == (2, {"0": "sent", "1": "sent"})


def test_a_kill_loses_no_entry_and_leaves_only_the_last_call_in_doubt(stack):
    define(stack, send, orders=3)
    refuse_batches(stack)
    stack.faults.kill_after(3, operation="SendEmail")
    stack.fire("bill")
    stack.faults.clear()
    sweep_after_kill(stack)
    assert states(stack) == {ONE: "sent", TWO: "sent", THREE: "sending"}


def test_a_success_that_no_commit_takes_along_is_stored_while_its_row_goes_on(stack):
    def slow(order, ctx):
        mail(ctx, order)
        stack.advance(0.06)
        die()

    die = once(stack.kill)
    define(stack, slow)
    assert (night(stack).status, emailed(stack)) == ("completed", [ONE])


def test_a_withdrawn_claim_is_not_left_in_doubt_and_takes_no_earlier_entry_with_it(stack):
    """The second row leaves the filter while its claim is on its way, and the third row kills the turn."""

    def row(order, ctx):
        if order["uid"] == TWO:
            edit(stack, TWO, status="void")
        if order["uid"] == THREE:
            stack.kill()
        ctx.sdk.once("sms", lambda: None)

    define(stack, row, orders=3)
    refuse_batches(stack)
    stack.fire("bill")
    stack.faults.clear()
    sweep_after_kill(stack)
    assert states(stack, "once") == {ONE: "sent"}


def test_an_outcome_that_may_yet_change_is_never_left_to_a_batch(stack):
    def row(order, ctx):
        if order["uid"] == TWO:
            stack.deliver_ses_event(stack.emails[0])
        mail(ctx, order)

    define(stack, row, orders=2)
    stack.faults.lose_answer(operation="SendEmail")
    stack.fire("bill")
    assert states(stack) == {ONE: "sent", TWO: "sent"}


def test_an_event_from_ses_that_comes_before_the_entry_settles_its_doubt(stack):
    define(stack, send)
    stack.faults.run_after(lambda: stack.deliver_ses_event(stack.emails[0]), operation="SendEmail")
    stack.faults.lose_answer(operation="SendEmail")
    assert (stack.fire("bill").status, states(stack)) == ("completed", {ONE: "sent"})


def test_taking_over_again_does_not_put_a_settled_claim_back_in_doubt(stack):
    define(stack, send)
    stack.faults.kill_after(operation="SendEmail")
    stack.fire("bill")
    sweep_after_kill(stack)
    stack.deliver_ses_event(stack.emails[0])
    assert (finish(stack).status, states(stack), emailed(stack)) == ("completed", {ONE: "sent"}, [ONE])


def test_a_superseded_turn_does_not_overwrite_what_the_log_has_learned_since(stack):
    def overtake_and_bounce():
        stack.faults.clear()
        overtake(stack)()
        stack.deliver_ses_event(stack.emails[0], "Bounce")

    define(stack, send, orders=2)
    refuse_batches(stack)
    stack.faults.run_before(overtake_and_bounce, 2, where=writes_journal)
    stack.fire("bill")
    assert entries(stack)[ONE].get("note") == "bounced"


def test_a_second_loop_over_a_table_looks_in_the_log_for_its_emails(stack):
    define(stack, send, after=lambda _, ctx: ctx.job.each("orders", None, lambda order: mail(ctx, order)).done)
    assert (night(stack).result, emailed(stack)) == (1, [ONE])


def test_a_source_that_wraps_table_rows_looks_in_the_log_since_it_may_give_a_row_twice(stack):
    def unbilled_then_billed(cursor):
        stage = cursor["stage"] if cursor else 0
        for number, filters in list(enumerate([UNBILLED, {"status": "billed"}]))[stage:]:
            for order, after in table_rows("orders", filters, cursor=cursor if number == stage else None):
                yield order, after | {"stage": number}

    def bill(data, ctx):
        def row(order):
            mail(ctx, order)
            mark(ctx, order)

        ctx.job.each_in(unbilled_then_billed, row)

    define(stack, send)
    stack.define(bill)
    assert (night(stack).done, emailed(stack)) == (2, [ONE])
