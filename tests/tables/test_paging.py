"""A table is read a page at a time, each matching row once."""

from datetime import UTC, datetime
from decimal import Decimal

import pytest

from eachturn import App, Interrupted, Table


def invoices(stack, count, **columns):
    return [row.uid for row in stack.fill("invoices", [{"status": "overdue", **columns}] * count)]


def reads(stack, table="invoices"):
    return [call.params for call in stack.calls if call.table == table and call.operation in ("Query", "Scan", "read")]


def test_a_last_full_page_ends_the_step(stack, loop):
    uids = invoices(stack, 4)
    met = loop("invoices", {"status": "overdue"}, page_size=2)
    run = stack.run_to_end("walk")
    assert [row["uid"] for row in met] == uids
    assert (run.status, run.turns, run.pages, run.counts) == ("completed", 2, 2, {"after the loop": 1})


def test_the_one_match_at_the_end_of_900_rows_is_found_in_a_few_reads(stack, loop):
    invoices(stack, 899)
    last = invoices(stack, 1, rare=True)
    met = loop("invoices", {"rare": True}, page_size=2)
    run = stack.run_to_end("walk")
    assert ([row["uid"] for row in met], run.counts) == (last, {"after the loop": 1})
    assert len(reads(stack)) < 10


def test_a_turn_that_ends_within_a_read_resumes_at_the_next_row(stack, loop):
    uids = invoices(stack, 10)
    met = loop("invoices", {"status": "overdue"}, lambda ctx, row: stack.advance(85))
    assert stack.fire("walk").done == 3
    stack.settle()
    assert [row["uid"] for row in met] == uids


@pytest.mark.parametrize("filters", [{"status": "overdue"}, {"late": True}])
@pytest.mark.parametrize("change", ["update", "delete"])
def test_rows_that_leave_the_filter_make_the_loop_skip_none(stack, loop, filters, change):
    def leave(ctx, row):
        values = [{"status": "paid", "late": False}] if change == "update" else []
        getattr(ctx.sdk, change)("invoices", row, *values)

    uids = invoices(stack, 7, late=True)
    met = loop("invoices", filters, leave, page_size=2)
    assert stack.run_to_end("walk").summary == "7 done, 0 failed"
    assert [row["uid"] for row in met] == uids


def test_rows_come_in_creation_order_and_later_ones_are_left_out(stack, loop):
    stack.fill("invoices", [{"uid": uid, "status": "overdue"} for uid in "ecadb"])
    met = loop("invoices", None, lambda ctx, row: ctx.sdk.create("invoices", {"status": "overdue"}), page_size=2)
    stack.fire("walk")
    stack.settle(limit=10)
    run = stack.run("walk")
    assert "".join(row["uid"] for row in met) == "ecadb"
    assert (run.steps[0].order, len(stack.rows("invoices"))) == ("created", 10)


def test_moving_a_row_along_the_index_being_paged_is_refused(stack, loop):
    invoices(stack, 1)
    before = stack.rows("invoices")
    loop(
        "invoices",
        None,
        lambda ctx, row: ctx.sdk.update("invoices", row, {"created_at": datetime(2099, 1, 1, tzinfo=UTC)}),
    )
    assert "come round again" in stack.fire("walk").error.message
    assert stack.rows("invoices") == before


@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.parametrize(
    ("key_type", "values"),
    [("N", [-1, 0, Decimal("0.5"), 9, 10**30 + 1]), ("B", [b"\x00", b"\x00\xff", b"a", b"\xfe", b"\xff"])],
)
def test_numeric_and_binary_compound_keys_resume_and_name_their_failures(stack, loop, kind, key_type, values, pinned):
    stack.deploy_app(App(tables={"t": Table("things")}))
    stack.create_table("t", {"B": key_type, "after": key_type})
    stack.fill("t", [{"B": values[1], "after": value} for value in values])
    met = loop("t", {"B": values[1]} if pinned else None, lambda ctx, row: 1 / (row["after"] != values[2]), page_size=2)
    run = stack.run_to_end("walk")
    assert sorted(row["after"] for row in met) == values
    assert (run.summary, run.steps[0].order) == ("4 done, 1 failed", kind.order)
    assert run.failures[0].key == {"B": values[1], "after": values[2]}
    assert stack.status("walk").failures[0].uid == {"N": "0#0.5", "B": "AP8=#YQ=="}[key_type]


MOVED_FILTERS = [({"gte": 4}, [4, 5]), ({"lte": 0}, []), ({"between": [1, 3]}, [2, 3])]


@pytest.mark.parametrize(("later", "rest"), MOVED_FILTERS)
def test_filters_that_move_between_turns_never_start_outside_their_range(stack, loop, later, rest):
    stack.deploy_app(App(tables={"t": Table("things")}))
    stack.create_table("t", {"day": "S", "n": "N"})
    stack.fill("t", [{"day": "mon", "n": n} for n in range(6)])
    met = loop("t", lambda: {"day": "mon", "n": later if met else {"gte": 0}}, page_size=2)
    stack.fire("walk")
    stack.calls.clear()
    stack.settle()
    assert [row["n"] for row in met] == [0, 1, *rest]


def test_columns_keep_the_key_and_the_organisation(stack, loop):
    (uid,) = invoices(stack, 1, org_uid="acme", amount=5, note="long")
    met = loop("invoices", {"status": "overdue"}, columns=iter(["amount"]))
    stack.fire("walk")
    assert met == [{"uid": uid, "org_uid": "acme", "amount": 5}]


def test_a_warm_turn_asks_for_one_page_in_one_read(stack, loop, kind):
    invoices(stack, 40)
    loop("invoices", {"status": "overdue"}, page_size=10)
    stack.fire("walk")
    stack.calls.clear()
    stack.take_turn()
    assert len(reads(stack)) == 1 + kind.shape_reads
    assert len(stack.calls) <= 6 + kind.shape_reads


def test_an_interrupted_row_runs_again_and_is_counted_once(stack, loop):
    def once(ctx, row):
        ctx.job.count("rows")
        if len(met) == 2:
            raise Interrupted

    a, b, c = invoices(stack, 3)
    met = loop("invoices", None, once)
    run = stack.run_to_end("walk")
    assert [row["uid"] for row in met] == [a, b, b, c]
    assert (run.status, run.turns, run.done, run.counts["rows"]) == ("completed", 2, 3, 3)


def test_read_gives_the_row_or_none_and_read_list_every_match_lazily(stack):
    uids = invoices(stack, 5, whole=2.0, part=2.5)
    stack.fill("invoices", [{"uid": "other", "kind": "credit"}])

    @stack.define
    def look(data, ctx):
        row = ctx.sdk.read("invoices", uids[0])
        stack.calls.clear()
        lazy = ctx.sdk.read_list("invoices")
        return {
            "reads before use": len(reads(stack)),
            "types": [type(row["whole"]).__name__, type(row["part"]).__name__],
            "same": ctx.sdk.read("invoices", row) == row,
            "absent": [ctx.sdk.read("invoices", "nobody"), ctx.sdk.read("invoices", "other")],
            "all": [row["uid"] for row in lazy],
            "newest": [row["uid"] for row in ctx.sdk.read_list("invoices", descending=True, limit=2)],
        }

    assert stack.fire("look").result == {
        "reads before use": 0,
        "types": ["int", "Decimal"],
        "same": True,
        "absent": [None, None],
        "all": uids,
        "newest": [uids[4], uids[3]],
    }


def test_read_list_goes_on_past_a_thousand_rows(stack):
    stack.deploy_app(App(tables={"t": Table("things")}))
    stack.create_table("t")
    stack.fill("t", [{}] * 1003)

    @stack.define
    def look(data, ctx):
        return len({row["uid"] for row in ctx.sdk.read_list("t")})

    assert stack.fire("look").result == 1003


def test_a_row_that_leaves_the_filter_unfinished_is_warned_of(stack, loop):
    def leave(ctx, row):
        ctx.sdk.update("invoices", row, {"status": "paid"})
        raise Interrupted

    invoices(stack, 1)
    loop("invoices", {"status": "overdue"}, leave)
    assert "missing from the counts" in stack.run_to_end("walk").warnings[0]
