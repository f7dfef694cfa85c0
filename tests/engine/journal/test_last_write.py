"""The write that a row was making when it broke off is made once, whether or not it had reached the table."""

import pytest

from eachturn import Add

from .shop import ONE, TWO, codes, define, edit, finish, mail, mark, night, once, retry, stored, writes_journal

EITHER_SIDE = pytest.mark.parametrize("kill", ["kill_before", "kill_after"])


def kill_at_write(stack, kill, table):
    getattr(stack.faults, kill)(table=table, where=lambda call: call.operation.endswith(("Item", "Items")))


@pytest.mark.parametrize(("loop", "kill"), [("each", "kill_before"), ("each", "kill_after"), ("outside", "kill_after")])
def test_a_create_makes_one_row_with_the_uid_and_time_that_it_first_got(stack, kill, loop):
    made = []
    define(stack, lambda order, ctx: made.append(ctx.sdk.create("charges", {"org_uid": "org-1"})), loop)
    began = stack.now
    kill_at_write(stack, kill, "charges")
    assert night(stack).status == "completed"
    assert stack.rows("charges") == made
    assert made[0]["created_at"][:16] == began.isoformat()[:16]


@pytest.mark.parametrize(("together", "kill"), [(False, "kill_before"), (False, "kill_after"), (True, "kill_after")])
def test_an_add_is_added_once(stack, kill, together):
    def add(order, ctx):
        def writes():
            ctx.sdk.update("orders", order, {"visits": Add(1)})
            if together:
                ctx.sdk.create("charges", {"org_uid": "org-1"})

        ctx.sdk.with_transaction(writes) if together else writes()

    define(stack, add)
    kill_at_write(stack, kill, "orders")
    assert (night(stack).done, stored(stack).visits, len(stack.rows("charges"))) == (1, 1, together)


@pytest.mark.parametrize("write", ["delete", "conditional update"])
def test_a_write_that_was_made_does_not_fail_on_its_own_result(stack, write):
    def row(order, ctx):
        if write == "delete":
            ctx.sdk.delete("orders", order)
        else:
            ctx.sdk.update("orders", order, {"status": "billed"}, where={"status": "unbilled"})
        mail(ctx, order)

    define(stack, row)
    kill_at_write(stack, "kill_after", "orders")
    assert (night(stack).done, len(stack.emails)) == (1, 1)


@EITHER_SIDE
def test_a_repeated_update_spares_a_column_that_another_writer_has_changed(stack, kill):
    define(stack, lambda order, ctx: mark(ctx, order, note="Billed tonight."))
    kill_at_write(stack, kill, "orders")
    stack.fire("bill")
    edit(stack, status="refunded")
    assert (finish(stack).done, stored(stack).status, stored(stack).note) == (1, "refunded", "Billed tonight.")


def test_a_plain_write_is_no_transaction_on_the_apps_row(stack):
    def row(order, ctx):
        mark(ctx, order)
        ctx.sdk.delete("charges", ctx.sdk.create("charges", {"org_uid": "org-1"}))

    define(stack, row)
    night(stack)
    made = [call.operation for call in stack.calls if call.uid and {"orders", "charges"} & set(call.tables)]
    assert [one for one in made if one != "DescribeTable"] == ["UpdateItem", "PutItem", "DeleteItem"]


def define_hundred_writes(stack, then=lambda: None):
    def row(order, ctx):
        def writes():
            ctx.sdk.update("orders", order, {"visits": Add(1)})
            for n in range(99):
                ctx.sdk.create("charges", {"org_uid": "org-1", "n": n})

        ctx.sdk.with_transaction(writes)
        then()

    define(stack, row)


def test_a_transaction_of_100_writes_is_not_repeated_by_a_replay(stack):
    define_hundred_writes(stack, then=once(stack.kill))
    assert (night(stack).done, stored(stack).visits, len(stack.rows("charges"))) == (1, 1, 99)


@EITHER_SIDE
def test_a_transaction_of_100_writes_that_is_cut_off_is_in_doubt_until_it_is_settled(stack, kill):
    define_hundred_writes(stack)
    kill_at_write(stack, kill, "charges")
    assert codes(night(stack)) == ["TRANSACTION_IN_DOUBT"]
    assert ([entry.row for entry in stack.status("bill").unsettled_transactions], len(stack.notices)) == ([ONE], 1)
    stack.settle_effect("bill", row=ONE, happened=kill == "kill_after")
    assert (retry(stack).done, stored(stack).visits, len(stack.rows("charges"))) == (1, 1, 99)


@pytest.mark.parametrize("loop", ["each", "each_in", "iterable"])
def test_a_repeatable_loop_makes_its_writes_with_no_journal(stack, loop):
    define(stack, lambda order, ctx: mark(ctx, order), loop, orders=2, repeatable=True)
    assert night(stack).done == 2
    assert [(call.uid, call.operation) for call in stack.calls if call.uid] == [
        (ONE, "UpdateItem"),
        (TWO, "UpdateItem"),
    ]
    assert not any(map(writes_journal, stack.calls))


def test_a_repeatable_loop_still_sends_each_email_once(stack):
    die = once(stack.kill)

    def row(order, ctx):
        mark(ctx, order)
        mail(ctx, order)
        die()

    define(stack, row, orders=2, repeatable=True)
    assert (night(stack).done, len(stack.emails)) == (2, 2)
