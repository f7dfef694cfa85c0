"""`sdk.read_sql`, and `sql_rows` on one of the app's databases."""

from datetime import UTC, datetime
from decimal import Decimal
from uuid import UUID

import pytest
from billing import DUE, PAID, POST, Customer, Entry, Plan, attempt, define_billing, deploy, posted
from sqlalchemy import func, select, text, update

from eachturn.enumerators import sql_rows


@pytest.fixture(autouse=True)
def shop(stack):
    deploy(stack)


def test_values_keep_their_types_and_a_replay_gets_them_again(stack):
    seen = []
    query = """SELECT balance, timestamptz '2027-01-02 03:04Z' AS at, '{"a": [1]}'::jsonb AS doc, ARRAY[1, 2] AS ids,
        md5('')::uuid AS uid, '5%' AS note, int4range(1, 3) AS span, 'infinity'::float AS most
        FROM customers WHERE id = :id::int;"""

    def bill(sdk, row):
        seen.append(sdk.read_sql("main", query, {"id": row["id"]}))
        sdk.write_sql("main", "UPDATE customers SET balance = 0")
        sdk.once("charge", lambda: None)

    define_billing(stack, bill, limit=1)
    stack.faults.kill_after(service="once")
    stack.run_to_end("bill")
    row = {"balance": Decimal("10.00"), "at": datetime(2027, 1, 2, 3, 4, tzinfo=UTC), "doc": {"a": [1]}, "ids": [1, 2]}
    row |= {"span": "[1, 3)", "most": Decimal("Infinity")}
    assert seen == [[row | {"uid": UUID("d41d8cd98f00b204e9800998ecf8427e"), "note": "5%"}]] * 2


def test_a_select_of_a_model_gives_its_columns_and_is_replayed_unless_it_is_live(stack):
    stack.sql("main", "INSERT INTO ledger (customer_id, amount) VALUES (1, 1), (1, 2)")
    seen, live = [], []

    def bill(sdk, row):
        query = select(Customer).where(Customer.id.in_([row["id"]]), Customer.plan == Plan.basic)
        seen.append(sdk.read_sql("main", query))
        live.append(sdk.read_sql("main", query, live=True)[0]["status"])
        sdk.write_sql("main", PAID, {"id": row["id"]})
        sdk.once("charge", lambda: None)

    define_billing(stack, bill, limit=1)
    stack.faults.kill_after(service="once")
    stack.run_to_end("bill")
    assert seen == [[{"id": 1, "email": "c1@example.com", "status": "due", "plan": Plan.basic, "balance": 10}]] * 2
    assert live == ["due", "paid"]


def test_a_read_too_large_to_keep_stops_the_replay_if_it_has_changed(stack):
    def bill(sdk, row):
        sdk.read_sql("main", "SELECT repeat(status, 50000) AS big FROM customers WHERE id = 1")
        sdk.once("charge", lambda: stack.sql("main", PAID, {"id": 1}))

    define_billing(stack, bill, limit=1)
    stack.faults.kill_after(service="once")
    stack.run_to_end("bill")
    assert "too large to keep" in stack.status("bill").failures[0].message


@pytest.mark.parametrize(
    ("query", "params", "said"),
    [
        ("UPDATE customers SET status = 'paid' RETURNING id", None, "tries to write"),
        (update(Customer).values(status="paid"), None, "tries to write"),
        ("WITH p AS (UPDATE customers SET status = 'paid' RETURNING id) SELECT * FROM p", None, "tries to write"),
        ("COMMIT; UPDATE customers SET status = 'paid'", None, "several statements"),
        ("SELECT :id", {"ids": 1}, "no 'id'"),
        ("SELECT %s", [1], "Give a dict"),
        ("SELECT 1 AS n, 2 AS n", None, "two columns named 'n'"),
        (Customer, None, "Give it SQL text"),
    ],
)
def test_a_read_cannot_write_and_a_mistake_names_its_remedy(stack, query, params, said):
    answer = attempt(stack, lambda sdk: sdk.read_sql("main", query, params))
    assert said in answer.error.message
    assert len(stack.sql("main", DUE)) == 3


@pytest.mark.parametrize("read_by", ["read_sql", "read"])
@pytest.mark.parametrize("write_by", ["write_sql", "update"])
def test_a_read_outside_the_loops_does_not_see_the_runs_own_writes(stack, read_by, write_by):
    seen = []

    @stack.define
    def bill(data, ctx):
        def pay(row):
            if write_by == "update":
                ctx.sdk.update("customers", row["id"], {"status": "paid"})
            else:
                ctx.sdk.write_sql("main", PAID, {"id": row["id"]})

        query = "SELECT status FROM customers WHERE id = 1"
        first = ctx.sdk.read("customers", 1) if read_by == "read" else ctx.sdk.read_sql("main", query)[0]
        seen.append(first["status"])
        ctx.job.each_in(lambda cursor: sql_rows("main", DUE, key="id", cursor=cursor), pay, page_size=1)

    assert stack.run_to_end("bill").status == "completed"
    assert len(seen) > 2
    assert set(seen) == {"due"}


def test_a_read_outside_the_loops_is_live_until_the_run_writes(stack):
    seen = []

    @stack.define
    def watch(data, ctx):
        seen.append(len(ctx.sdk.read_sql("main", DUE)))
        pay = lambda row: stack.sql("main", PAID, {"id": row["id"]})  # noqa: E731
        ctx.job.each_in(lambda cursor: sql_rows("main", DUE, key="id", cursor=cursor), pay, page_size=1)

    stack.run_to_end("watch")
    assert seen[:3] == [3, 2, 1]


@pytest.mark.parametrize(
    "use",
    [
        lambda sdk, **said: len(sdk.read_sql("main", DUE, **said)),
        lambda sdk, **said: sdk.write_sql("main", POST.replace(":id", "1"), **said),
        lambda sdk, **said: len(list(sql_rows("main", DUE, key="id", cursor=None, **said))),
    ],
)
def test_a_job_for_one_organisation_must_say_that_its_sql_is_unscoped(stack, use):
    assert "unscoped=True" in attempt(stack, use, org="acme").error.message
    assert posted(stack) == []
    assert attempt(stack, lambda sdk: use(sdk, unscoped=True), org="acme").result > 0


def walked(stack, query, params=None, concurrency=1, **options):
    """The rows that a loop gives, on turns of two rows."""
    seen = []

    @stack.define
    def walk(data, ctx):
        def source(cursor):
            return sql_rows("main", query, params, cursor=cursor, page_size=2, **options)

        ctx.job.each_in(source, seen.append, name="rows", page_size=2, concurrency=concurrency)

    run = stack.run_to_end("walk")
    assert run.status == "completed", run.error
    return seen


def test_sql_rows_pages_text_with_params_by_several_columns(stack):
    stack.sql("main", "INSERT INTO ledger (customer_id, amount) VALUES (2, 1), (1, 2), (2, 3), (3, 4), (1, 5)")
    query = """WITH due AS (SELECT * FROM customers WHERE "emailAddress" LIKE 'c%' AND id <> :skip)
        SELECT c.id::text AS who, c.balance, l.id FROM due c JOIN ledger l ON l.customer_id = c.id; -- a join"""
    rows = walked(stack, query, {"skip": 3}, key=("who", "id"), descending=True)
    assert rows == [{"who": who, "balance": 10, "id": n} for who, n in [("2", 3), ("2", 1), ("1", 5), ("1", 2)]]


def test_sql_rows_pages_a_select_of_a_model_by_its_attributes(stack):
    stack.sql("main", "UPDATE customers SET plan = 'gold' WHERE id = 1")
    query = select(Customer).where(Customer.plan.in_([Plan.basic, Plan.gold]))
    rows = walked(stack, query, key=("plan", "balance", "email"))
    assert [row["id"] for row in rows] == [2, 3, 1]
    assert rows[2] == {"id": 1, "email": "c1@example.com", "status": "due", "plan": Plan.gold, "balance": 10}


def test_sql_rows_runs_a_grouped_select_on_threads_and_knows_its_total(stack):
    query = select(Customer.id, func.count(Entry.id)).outerjoin(Entry).group_by(Customer.id).order_by(Customer.id)
    rows = walked(stack, query, key="id", concurrency=2)
    assert sorted(row["id"] for row in rows) == [1, 2, 3]
    stack.fire("walk")
    assert stack.status("walk").progress.total == 3


@pytest.mark.parametrize(
    ("query", "said"),
    [
        (select(Customer).limit(2), "its own LIMIT"),
        (select(Customer).order_by(Customer.email), "ORDER BY"),
        (text("SELECT 1 AS id FROM customers"), "in several rows"),
        (update(Customer).values(status="paid"), "Give it a select()"),
    ],
)
def test_sql_rows_refuses_a_query_that_it_cannot_page(stack, query, said):
    assert said in attempt(stack, lambda _: list(sql_rows("main", query, key="id", cursor=None))).error.message
