"""A row of `sql_rows` is asked for again before it acts, and is passed over only if the data has changed."""

from datetime import date
from decimal import Decimal

import pytest
from billing import DUE, PAID, Customer, define_billing, deploy
from sqlalchemy import func, select

from eachturn.enumerators import sql_rows, throttle

VOID = "UPDATE customers SET status = 'void' WHERE id = 2"


@pytest.fixture(autouse=True)
def shop(stack):
    deploy(stack)


def statuses(stack):
    return [row.status for row in stack.rows("customers")]


def charging(stack, source, *, change=VOID, first=lambda sdk, row: None):
    """Defines `bill`, in which someone makes `change` during the first charge. Returns the list of those charged."""
    charged = []

    def charge(row):
        charged.append(row["id"])
        if len(charged) == 1:
            stack.sql("main", change)

    @stack.define
    def bill(data, ctx):
        def each(row):
            first(ctx.sdk, row)
            ctx.sdk.once("charge", lambda: charge(row))

        ctx.job.each_in(source, each)

    return charged


def rows_of(query, key="id"):
    return lambda cursor: sql_rows("main", query, key=key, cursor=cursor)


@pytest.mark.parametrize(
    "source",
    [
        rows_of(DUE),
        rows_of(DUE, ("balance", "id")),
        rows_of(f"{DUE} AND CURRENT_DATE <= now() AND localtime(0) IS NOT NULL AND \"emailAddress\" NOT LIKE '%now()'"),
        rows_of(select(Customer).where(Customer.status == "due", func.now().is_not(None)), ("plan", "id")),
        lambda cursor: throttle(rows_of(DUE), lambda: False, 1, cursor=cursor),
    ],
)
def test_a_row_that_was_voided_after_its_page_was_read_is_not_charged(stack, source):
    charged = charging(stack, source)
    run = stack.run_to_end("bill")
    assert (run.status, charged, run.steps[0]["passed_over"]) == ("completed", [1, 3], {"no_longer_matches": 1})


@pytest.mark.parametrize("fault", [None, "kill_before", "kill_after"])
@pytest.mark.parametrize(
    "write",
    [
        lambda sdk, row: sdk.update("customers", row["id"], {"status": "paid"}),
        lambda sdk, row: sdk.write_sql("main", PAID, {"id": row["id"]}),
    ],
)
def test_a_row_that_writes_first_is_asked_for_before_that_and_not_after(stack, write, fault):
    charged = charging(stack, rows_of(DUE), first=write)
    if fault:
        getattr(stack.faults, fault)(operation="commit")
    assert stack.run_to_end("bill").status == "completed"
    assert (charged, statuses(stack)) == ([1, 3], ["paid", "void", "paid"])


def test_a_row_that_left_the_query_by_its_own_call_is_still_recorded(stack):
    def bill(sdk, row):
        sdk.once("charge", lambda: stack.sql("main", PAID, {"id": row["id"]}) and None)
        sdk.update("customers", row["id"], {"balance": 0})

    define_billing(stack, bill, concurrency=3)
    assert stack.run_to_end("bill").done == 3
    assert [row.balance for row in stack.rows("customers")] == [0, 0, 0]


def test_a_row_that_only_the_clock_has_taken_out_is_still_charged(stack):
    stack.sql("main", "CREATE TABLE offers AS SELECT timestamptz 'infinity' AS ends")
    query = f"{DUE} AND now() < (SELECT ends FROM offers)"
    charged = charging(stack, rows_of(query), change="UPDATE offers SET ends = now()")
    assert (stack.run_to_end("bill").done, charged) == (3, [1, 2, 3])


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id FROM (SELECT id FROM customers ORDER BY balance DESC, id LIMIT 2) top",
        "SELECT id FROM (SELECT id, rank() OVER (ORDER BY balance DESC, id) AS n FROM customers) top WHERE n <= 2",
    ],
)
def test_a_row_that_another_has_outranked_is_still_charged_and_the_run_says_so(stack, query):
    charged = charging(stack, rows_of(query), change="UPDATE customers SET balance = 99 WHERE id = 3")
    run = stack.run_to_end("bill")
    assert charged == [1, 2]
    assert "is not asked for again" in run.warnings[0]


def test_a_retry_asks_again_too(stack):
    def first(sdk, row):
        if broken:
            raise ValueError("not yet")

    broken = True
    charged = charging(stack, rows_of(DUE), first=first)
    assert stack.run_to_end("bill").failed == 3
    broken = False
    stack.retry_failed("bill")
    stack.drain()
    assert charged == [1, 3]


def test_a_member_that_was_voided_is_left_out_of_its_batch(stack):
    pushed = []

    @stack.define
    def bill(data, ctx):
        def push(batch):
            stack.sql("main", VOID)
            ctx.sdk.once("push", lambda: pushed.append([row["id"] for row in batch]))

        ctx.job.each_in(rows_of(DUE), push, batch_size=3)

    run = stack.run_to_end("bill")
    assert (pushed, run.done, run.steps[0]["passed_over"]) == ([[1, 3]], 2, {"no_longer_matches": 1})


def test_a_row_is_asked_for_again_with_the_querys_own_values(stack):
    query = (
        f"{DUE} AND id = ANY(:ids) AND balance BETWEEN :low AND :low + 5 AND id % 1 = 0 AND CAST(:none AS int) IS NULL "
        "AND :day < CURRENT_DATE AND length(:text) = 3000000 AND '%s $1' <> :text"
    )
    # The text is too long for the socket to take at once.
    params = {"ids": [1, 2, 3], "low": Decimal("9.5"), "none": None, "day": date(2000, 1, 1), "text": "é'%" * 1_000_000}
    charged = charging(stack, lambda cursor: sql_rows("main", query, params, key="id", cursor=cursor))
    assert (stack.run_to_end("bill").status, charged) == ("completed", [1, 3])


@pytest.mark.parametrize(
    ("body", "said"),
    [("DELETE FROM ledger", "tries to write or lock"), ("PERFORM FROM missing", '"missing" does not exist')],
)
def test_a_query_that_writes_or_breaks_when_it_is_asked_again_fails_the_turn(stack, body, said):
    define = "CREATE OR REPLACE FUNCTION ok() RETURNS bool LANGUAGE plpgsql AS 'BEGIN {}; RETURN true; END'".format
    stack.sql("main", define("NULL"))
    charged = charging(stack, rows_of(f"{DUE} AND ok()"), change=define(body))
    stack.fire("bill")
    stack.drain()
    run = stack.run("bill")
    assert (charged, run.failed) == ([1], 0)
    assert said in run.error.message
