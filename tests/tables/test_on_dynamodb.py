"""What holds for DynamoDB's tables alone: their indexes, requests, limits and errors."""

import hashlib
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
import test_paging as paging
import test_transactions as transactions
from test_paging import reads

from eachturn import Add, App, ConditionFailed, InvalidTransaction, InvalidValue, Table


@pytest.fixture
def kind_name():
    return "dynamodb"


def test_only_a_named_index_is_read_and_the_narrowest_ordered_one_first(stack):
    stack.deploy_app(
        App(tables={"t": Table("things", created="at", indexes=["plain", "all", "dated"], fixed={"kind": "k"})})
    )
    indexes = {"plain": {"a": "S"}, "all": {"kind": "S", "at": "S"}, "dated": {"a": "S", "at": "S"}, "own": {"b": "S"}}
    stack.create_table("t", indexes=indexes)

    @stack.define
    def choose(data, ctx):
        for filters, index in [({"a": "x"}, None), ({"b": "x"}, None), ({"uid": "x"}, None), ({"b": "x"}, "own")]:
            list(ctx.sdk.read_list("t", filters, index=index))

    stack.fire("choose")
    assert [read.get("IndexName") for read in reads(stack, "t")] == ["dated", "all", None, "own"]


def test_a_wide_read_of_a_narrow_index_fetches_only_the_rows_that_the_page_needs(stack, loop):
    stack.deploy_app(App(tables={"t": Table("things", indexes=["by-a"])}))
    stack.create_table("t", indexes={"by-a": {"a": "S", "n": "N"}}, projection="KEYS_ONLY")
    stack.fill("t", [{"a": "x", "n": n, "wanted": n >= 260} for n in range(600)])
    met = loop("t", {"a": "x", "wanted": True}, page_size=2)
    stack.fire("walk")
    fetches = [call.params["RequestItems"]["things"] for call in stack.calls if call.operation == "BatchGetItem"]
    assert [(row["n"], row["wanted"]) for row in met] == [(260, True), (261, True)]
    assert sum(len(fetch["Keys"]) for fetch in fetches) <= 263 + 100


@pytest.mark.parametrize(("later", "rest"), paging.MOVED_FILTERS)
def test_a_start_key_outside_the_range_of_a_query_is_not_sent(stack, loop, later, rest):
    paging.test_filters_that_move_between_turns_never_start_outside_their_range(stack, loop, later, rest)
    assert ["ExclusiveStartKey" in read for read in reads(stack, "t")] == ["between" in later] * bool(rest)


def test_only_the_columns_that_a_loop_names_are_asked_for(stack, loop):
    paging.test_columns_keep_the_key_and_the_organisation(stack, loop)
    assert "note" not in reads(stack)[-1]["ExpressionAttributeNames"].values()


def test_a_page_asks_for_one_row_more_than_it_holds(stack, loop, kind):
    paging.test_a_warm_turn_asks_for_one_page_in_one_read(stack, loop, kind)
    assert [read["Limit"] for read in reads(stack)] == [11]


def test_read_list_asks_for_no_more_than_its_limit(stack):
    paging.test_read_gives_the_row_or_none_and_read_list_every_match_lazily(stack)
    assert reads(stack)[-1]["Limit"] == 2


def test_read_list_asks_for_a_thousand_rows_at_most(stack):
    paging.test_read_list_goes_on_past_a_thousand_rows(stack)
    assert max(read["Limit"] for read in reads(stack, "t")) == 1000


def marks(stack):
    return [item for item in stack.log() if item.pk.startswith("mark#")]


@pytest.mark.parametrize(
    ("rows", "says"),
    [([{}] * 100, "100 writes"), ([{"x": "x" * 390_000}] * 11, "4 MB"), ([{"uid": "a"}] * 2, "twice")],
    ids=["actions", "bytes", "one row twice"],
)
def test_a_transaction_past_a_limit_is_refused_before_it_is_sent(stack, rows, says):
    @stack.define
    def write(data, ctx):
        ctx.sdk.with_idempotency("k", lambda: len([ctx.sdk.create("vendors", row) for row in rows]))

    error = stack.try_job("write", live=True).error
    assert (error.code, says in error.message) == (InvalidTransaction.code, True)
    assert {call.operation for call in stack.calls} == {"DescribeTable", "GetItem"}


def test_a_block_costs_one_read_and_one_transaction_and_its_marks_key_never_changes(stack, credit):
    for _ in range(2):
        stack.try_job("credit", live=True)
    made = [call.operation for call in stack.calls if "mark#" in repr(call.params)]
    assert made == ["GetItem", "TransactWriteItems", "GetItem"]
    assert [mark.pk for mark in marks(stack)] == ["mark#" + hashlib.sha256(b'["mark","credit:a"]').hexdigest()]


def test_a_key_is_free_after_keep_days_even_if_dynamodb_removes_its_mark_meanwhile(stack, credit):
    def remove():
        key = {"pk": {"S": marks(stack)[0].pk}, "sk": {"S": "-"}}
        stack.client("dynamodb").delete_item(TableName=stack.table_name("LogTable"), Key=key)

    transactions.test_a_key_is_free_after_keep_days(stack, credit)
    stack.advance(timedelta(days=3))
    stack.faults.run_before(remove, operation="TransactWriteItems")
    assert (stack.try_job("credit", live=True).error, credit()) == (None, 3)


def test_create_converts_values_to_dynamodbs_types(stack, attempt):
    values = {"rate": 0.1, "whole": 2.0, "day": date(2027, 1, 2), "at": datetime(2027, 1, 2, tzinfo=UTC), "t": (1, {2})}
    [created] = attempt(lambda sdk: sdk.create("vendors", values))
    assert stack.rows("vendors") == [created]
    assert created.keys() - values.keys() == {"uid", "kind", "created_at"}
    assert [created[name] for name in values] == [Decimal("0.1"), 2, "2027-01-02", "2027-01-02T00:00:00.000Z", [1, {2}]]


@pytest.mark.parametrize("live", [True, False])
def test_a_write_past_a_limit_or_with_an_empty_index_key_is_refused_alike_dry_and_live(stack, attempt, live):
    rows = stack.fill("invoices", [{"uid": "a", "status": "open"}])
    bad = [{"x": "x" * 500_000}, {"status": ""}, {"status": None}, {f"c{n}": n for n in range(400)}]
    outcomes = attempt(*[lambda sdk, values=values: sdk.update("invoices", "a", values) for values in bad], live=live)
    assert outcomes == [InvalidValue] * 4
    assert stack.rows("invoices") == rows


def test_an_add_that_is_still_in_progress_when_it_is_repeated_counts_once(stack, attempt):
    stack.fill("vendors", [{"uid": "a"}])
    stack.faults.lose_answer(operation="TransactWriteItems")
    busy = stack.faults.refuse("TransactionInProgressException", nth=2, times=3, operation="TransactWriteItems")
    assert attempt(lambda sdk: sdk.update("vendors", "a", {"n": Add(1)})) == [None]
    assert (len(busy.hits), stack.rows("vendors")[0].n) == (3, 1)


def test_only_an_unanswered_try_can_explain_an_unmet_condition(stack, attempt):
    def claim(sdk):
        return sdk.update("vendors", "a", {"state": "taken"}, where={"state": "free"})

    stack.fill("vendors", [{"uid": "a", "state": "free"}])
    stack.faults.lose_answer(operation="UpdateItem")
    stack.faults.refuse("TransactionConflictException", nth=2, operation="UpdateItem")
    assert attempt(claim, claim) == [None, ConditionFailed]
    stack.faults.refuse("ThrottlingException", operation="UpdateItem")
    assert attempt(claim) == [ConditionFailed]
    stack.faults.fail_to_connect(operation="UpdateItem")
    assert attempt(claim) == [ConditionFailed]
    stack.faults.lose_answer(operation="UpdateItem")
    assert attempt(claim, org="another") == [ConditionFailed]


@pytest.mark.parametrize(
    ("code", "message", "status", "failed"),
    [
        ("ValidationException", "Item size has exceeded the maximum allowed size", "partial", 1),
        ("ItemCollectionSizeLimitExceededException", "Too large", "partial", 1),
        ("ProvisionedThroughputExceededException", "Slow down", "held", 0),
        ("AccessDeniedException", "Not allowed", "retrying", 0),
        ("ValidationException", "The table does not have the specified index: by-sku", "retrying", 0),
    ],
)
def test_only_an_error_of_the_rows_own_fails_the_row(stack, code, message, status, failed):
    stack.fill("vendors", [{}])
    stack.faults.refuse(code, message=message, table="products", operation="Query", times=None)

    @stack.define
    def price(data, ctx):
        ctx.job.each("vendors", {}, lambda row: ctx.sdk.update_where("products", {"sku": "a"}, {"price": 1}))

    run = stack.fire("price")
    assert (run.status, run.failed) == (status, failed)
