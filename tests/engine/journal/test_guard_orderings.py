"""A guard rides in the journal, and must reach the log before a later run can come to its row."""

import pytest

from eachturn import Hold, job

from .shop import (
    DECLINED,
    ONE,
    TWO,
    codes,
    define,
    edit,
    finish,
    log_puts,
    mail,
    night,
    once,
    paid,
    pay,
    sweep_after_kill,
    writes_journal,
    writes_run,
)


@pytest.fixture
def called():
    """The order of each call that was made."""
    return []


@pytest.fixture
def deploy(stack, called):
    """Deploys a job whose rows make a call. The first row to have made one then meets `trouble`."""

    def deploy(trouble, **options):
        first_time = once(trouble)

        def row(order, ctx):
            ctx.sdk.once("payout", lambda: called.append(order["uid"]))
            first_time()

        define(stack, row, **options)

    return deploy


def guards(stack):
    return [item for item in stack.log() if item.get("kind") == "unfinished" and item.state == "sending"]


def writes_guard(call):
    return any(key.startswith("unfinished#") for key in log_puts(call))


def test_a_failed_rows_guard_is_stored_before_the_commit_that_drops_the_row(stack, deploy, called):
    deploy(ValueError("No such account."), orders=2)
    stack.faults.kill_after(2, where=writes_journal)
    stack.fire("bill")
    finish(stack)
    assert (codes(night(stack)), called) == (["ROW_UNFINISHED"] * 2, [ONE])


def test_a_failed_rows_guard_is_stored_before_the_checkpoint_that_counts_the_row(stack, deploy, called):
    deploy(ValueError("No such account."))
    stack.faults.kill_after(where=lambda call: called and writes_run(call))
    assert night(stack).failed == 1
    assert (codes(night(stack)), called) == (["ROW_UNFINISHED"], [ONE])


def test_a_turn_stores_the_guard_of_a_row_in_flight_before_it_lets_go_of_the_run(stack, deploy, called):
    deploy(Hold(600))
    stack.faults.kill_after(where=lambda call: called and writes_run(call))
    stack.fire("bill")
    assert stack.cancel("bill").status == "cancelled"
    assert (codes(night(stack)), called) == (["ROW_UNFINISHED"], [ONE])


def test_the_sweep_stores_a_killed_turns_guard_before_it_cancels_the_run(stack, deploy, called):
    deploy(stack.kill)
    stack.fire("bill")
    stack.cancel("bill")
    stack.faults.kill_after(where=writes_run)
    sweep_after_kill(stack)
    assert stack.run("bill").status == "cancelled"
    assert (codes(night(stack)), called) == (["ROW_UNFINISHED"], [ONE])


@pytest.mark.parametrize("loop", ["each", "lanes"])
def test_a_run_keeps_its_lock_until_a_guard_that_its_turn_could_not_store_is_stored(stack, deploy, called, loop):
    deploy(Hold(600), loop=loop, policy={"overlap": "queue"})
    stack.faults.refuse("InternalFailure", where=writes_guard, times=None)
    stack.fire("bill")
    while stack.take_turn():
        pass
    assert stack.cancel("bill").status == "cancelled"
    stack.faults.clear()
    assert stack.fire("bill").status == "waiting"
    assert (codes(finish(stack)), called) == (["ROW_UNFINISHED"], [ONE])


def test_a_later_run_finds_a_guard_that_the_index_does_not_list_yet(stack, deploy, called):
    deploy(ValueError("No such account."))
    stack.fire("bill")
    key = {"pk": {"S": guards(stack)[0].pk}, "sk": {"S": "-"}}
    stack.client("dynamodb").update_item(
        TableName=stack.table_name("LogTable"), Key=key, UpdateExpression="REMOVE list_pk"
    )
    assert (codes(night(stack)), called) == (["ROW_UNFINISHED"], [ONE])


def test_taking_over_again_does_not_bring_back_a_guard_that_was_released(stack, deploy):
    deploy(stack.kill)
    stack.fire("bill")
    sweep_after_kill(stack)
    (guard,) = guards(stack)
    stack.advance(600)
    stack.settle_effect("bill", key=guard.key, release=True, by="ana", why="Finished by hand.")
    stack.cancel("bill")
    assert guards(stack) == []


def test_a_killed_turns_guard_is_stored_over_one_that_was_lifted_before_its_call(stack):
    """A kill has the guard stored, and a declined card lifts it. A retry pays, and is killed and cancelled."""
    die = once(stack.kill)

    def row(order, ctx):
        pay(ctx, order)
        die()

    define(stack, row)
    edit(stack, payment_method=DECLINED)
    stack.faults.kill_before(service="stripe")
    assert night(stack).failed == 1
    edit(stack, payment_method="pm_card_visa")
    stack.advance(60)
    stack.retry_failed("bill")
    stack.take_turn()
    stack.cancel("bill")
    assert (finish(stack).status, paid(stack)) == ("partial", [ONE])
    assert (codes(night(stack)), paid(stack)) == (["ROW_UNFINISHED"], [ONE])


def test_a_frozen_turn_does_not_guard_a_row_that_a_later_turn_has_finished(stack, called):
    def overtake():
        sweep_after_kill(stack)
        stack.settle()

    def row(order, ctx):
        ctx.sdk.once("payout", lambda: called.append(ONE))
        ctx.sdk.read("vendors", "vendor-000001")
        if stack.run("bill").status != "running":
            raise Hold(600)

    define(stack, row)
    stack.faults.run_before(overtake, table="vendors", operation="GetItem")
    assert (night(stack).done, called, guards(stack)) == (1, [ONE], [])


def test_a_finished_rows_outcomes_are_stored_before_its_guard_is_lifted(stack, called):
    troubles = [ValueError("No such account.")] * 2

    def row(order, ctx):
        ctx.sdk.once("payout", lambda: called.append(order["uid"]))
        if troubles:
            raise troubles.pop()
        mail(ctx, order)

    define(stack, row, orders=2)
    assert night(stack).failed == 2
    stack.faults.refuse("InternalFailure", operation="BatchWriteItem", where=lambda call: stack.emails)
    kill = stack.faults.kill_after(where=lambda call: stack.emails and writes_guard(call))
    stack.retry_failed("bill")
    stack.settle()
    retried = stack.runs("bill")[-1]
    assert kill.hits
    assert (retried.done, codes(retried), guards(stack), len(stack.emails)) == (2, [], [], 2)


def test_a_payment_is_found_by_its_id_after_a_kill_in_the_midst_of_its_batch(stack):
    define(stack, lambda order, ctx: pay(ctx, order))
    stack.faults.leave_unprocessed(operation="BatchWriteItem")
    kill = stack.faults.kill_before(2, operation="BatchWriteItem")
    stack.fire("bill")
    assert (finish(stack).done, len(kill.hits)) == (1, 1)
    assert [one.kind for one in stack.client.find(stack.stripe.payments[0].id).found] == ["stripe"]


def test_runs_with_different_overlap_keys_do_not_both_call_for_one_row(stack, called):
    """The first run has listed the guards by its second row, when the other calls for that row and fails."""

    def other_run():
        stack.run_now("bill", data={"region": "us"}, rows=[TWO])

    def bill(data, ctx):
        def row(order):
            ctx.sdk.once("payout", lambda: called.append(order["uid"]))
            if data["region"] == "us":
                raise ValueError("No such account.")

        ctx.job.each("orders", None, row)

    define(stack, print, orders=2)
    stack.define(job(overlap_key=lambda params, org: params["region"])(bill))
    stack.faults.run_after(other_run, service="once")
    run = stack.run("bill", stack.fire("bill", data={"region": "eu"}).run)
    assert (codes(run), called) == (["ROW_UNFINISHED"], [ONE, TWO])


def test_a_killed_live_try_of_a_job_that_has_never_run_has_its_unfinished_row_listed(stack, deploy):
    deploy(stack.kill)
    stack.try_job("bill", live=True)
    stack.advance(600)
    assert [one.job for one in stack.client.unsettled()] == ["bill"]
