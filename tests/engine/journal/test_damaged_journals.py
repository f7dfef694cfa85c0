"""A killed run whose journal cannot be read stops, says why, and holds up later runs until a person cancels it."""

import zlib

import pytest

from eachturn import Hold

from .shop import DAY, ONE, define, finish, night, once, sweep_after_kill

DAMAGE = {
    "not compressed": {"body": {"B": b"junk"}},
    "not a commit": {"body": {"B": zlib.compress(b"{}")}},
    "a part is gone": {"parts": {"L": [{"S": "gone"}]}},
}


def damage(stack, how="not compressed"):
    dynamodb, table = stack.client("dynamodb"), stack.table_name("LogTable")
    for commit in (item for item in stack.log() if item.pk.startswith("commit#") and item.get("body")):
        item = dynamodb.get_item(TableName=table, Key={"pk": {"S": commit.pk}, "sk": {"S": commit.sk}})["Item"]
        dynamodb.put_item(TableName=table, Item=item | DAMAGE[how])


def interrupted(stack, trouble, loop="each"):
    """Starts a run whose row makes a call and then meets `trouble`. Returns the list of calls."""
    called, first_time = [], once(trouble)

    def row(order, ctx):
        ctx.sdk.once("payout", lambda: called.append(order["uid"]))
        first_time()

    define(stack, row, loop)
    stack.fire("bill")
    while not called:
        assert stack.take_turn()
    return called


@pytest.mark.parametrize(("how", "loop"), [*((how, "each") for how in DAMAGE), ("not compressed", "lanes")])
def test_a_killed_run_stops_and_no_later_run_begins_until_it_is_cancelled(stack, how, loop):
    called = interrupted(stack, stack.kill, loop)
    damage(stack, how)
    assert sweep_after_kill(stack).errors == 0
    run = finish(stack)
    assert (run.status, "journal has been changed or deleted" in run.error.message) == ("stopped", True)
    assert len(stack.notices) == 1
    assert (stack.fire("bill").status, called) == ("skipped", [ONE])
    stack.cancel("bill", run=run.run)
    stack.settle()
    assert night(stack).status == "completed"
    stack.advance(4 * DAY)
    assert stack.sweep().errors == 0


def test_a_resume_does_not_go_on_from_a_damaged_journal(stack):
    called = interrupted(stack, stack.kill)
    damage(stack)
    sweep_after_kill(stack)
    stack.resume("bill")
    run = finish(stack)
    assert (run.status, run.error.code, called) == ("stopped", "JOURNAL_DAMAGED", [ONE])


def test_a_journal_that_is_damaged_between_turns_stops_its_run_and_is_deleted_in_the_end(stack):
    called = interrupted(stack, Hold(600))
    damage(stack)
    run = finish(stack)
    assert (run.status, run.error.code, called) == ("stopped", "JOURNAL_DAMAGED", [ONE])
    stack.cancel("bill")
    stack.advance(4 * DAY)
    assert stack.sweep().errors == 0
    assert [item for item in stack.log() if item.pk.startswith("commit#") and item.get("body")] == []
