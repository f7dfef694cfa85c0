"""The harness's faults and `assert_crash_safe`, for a job that writes to a database."""

from uuid import uuid4

import psycopg
import pytest
from sqlalchemy import text

from eachturn import Add, App, Postgres, Table
from eachturn.testing import NotDeterministicWarning

SCHEMA = """
CREATE TABLE accounts (id int PRIMARY KEY, balance int DEFAULT 0, last_entry bigint);
CREATE TABLE ledger (
    id bigserial PRIMARY KEY, account int REFERENCES accounts, token uuid DEFAULT gen_random_uuid(),
    at timestamptz(0) DEFAULT now()
);
CREATE TABLE audit (entry bigint, small smallserial) PARTITION BY RANGE (entry);
CREATE TABLE audit_all PARTITION OF audit DEFAULT;
CREATE FUNCTION audited() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN INSERT INTO audit VALUES (NEW.id); RETURN NEW; END';
CREATE TRIGGER audited AFTER INSERT ON ledger FOR EACH ROW EXECUTE FUNCTION audited();
"""
POST = """WITH entry AS (INSERT INTO ledger (account) VALUES (:id) RETURNING id)
UPDATE accounts SET balance = balance + 5, last_entry = (SELECT id FROM entry) WHERE id = :id"""


@pytest.fixture
def credit(stack):
    """Defines the job "credit" as a loop over two accounts."""
    tables = {"accounts": Table("accounts", database="main")}
    stack.deploy_app(App(databases={"main": Postgres(secret_id="bank/db")}, tables=tables))
    stack.create_schema("main", SCHEMA)
    stack.fill("accounts", [{"id": 1}, {"id": 2}])
    stack.fill("main.ledger", [{"account": 1}])

    def credit(each=lambda ctx, row: ctx.sdk.update("accounts", row, {"balance": Add(5)})):
        @stack.define(name="credit")
        def handler(data, ctx):
            ctx.job.each("accounts", None, lambda row: each(ctx, row))

    return credit


def balances(stack):
    return [row.balance for row in stack.rows("accounts")]


@pytest.mark.parametrize(
    ("fault", "at_once"), [("kill_before", [0, 0]), ("kill_after", [5, 0]), ("lose_answer", [5, 5])]
)
def test_a_fault_strikes_on_its_own_side_of_the_commit(stack, credit, fault, at_once):
    credit()
    struck = getattr(stack.faults, fault)(operation="commit", table="accounts")
    stack.fire("credit")
    assert ([call.uid for call in struck.hits], balances(stack)) == (["1"], at_once)
    stack.settle()
    assert (stack.run("credit").summary, balances(stack)) == ("2 done, 0 failed", [5, 5])


def test_a_commit_that_the_server_refuses_uses_up_no_fault(stack, credit):
    post = "UPDATE accounts SET balance = 5, last_entry = 3 - id WHERE id = :id"
    credit(lambda ctx, row: ctx.sdk.write_sql("main", post, {"id": row["id"]}))
    stack.sql("main", "ALTER TABLE accounts ADD FOREIGN KEY (last_entry) REFERENCES ledger INITIALLY DEFERRED")
    struck = stack.faults.kill_after(operation="commit")
    assert stack.fire("credit") is None
    assert ([call.uid for call in struck.hits], balances(stack)) == (["2"], [0, 5])


def test_an_outage_fails_the_turn_and_no_row(stack, credit):
    credit()
    stack.faults.fail_to_connect(service="postgres", where=lambda call: call.uid == "2", times=None)
    run = stack.fire("credit")
    assert (run.status, run.failed, run.error.code, balances(stack)) == ("retrying", 0, "DATABASE_UNAVAILABLE", [5, 0])
    stack.faults.clear()
    stack.settle()
    assert balances(stack) == [5, 5]


@pytest.mark.parametrize(("sqlstate", "status"), [("40P01", "completed"), ("23514", "partial"), ("42501", "retrying")])
def test_a_refusal_is_taken_as_the_servers_own_would_be(stack, credit, sqlstate, status):
    credit()
    stack.faults.refuse(sqlstate, operation="commit")
    assert stack.fire("credit").status == status


def test_serial_ids_and_server_times_do_not_fail_a_safe_job_and_the_database_is_put_back(stack, credit):
    credit(lambda ctx, row: ctx.sdk.write_sql("main", lambda session: session.execute(text(POST), row).rowcount))
    tables = ("accounts", "main.ledger", "main.audit")
    before = [stack.rows(table) for table in tables]
    ids = set()
    stack.assert_crash_safe("credit", observe=lambda: ids.add(tuple(row.id for row in stack.rows("main.ledger"))))
    # A kill between an insert and its commit loses an id.
    assert {(1, 2, 3), (1, 3, 4), (1, 2, 4)} < ids
    assert [stack.rows(table) for table in tables] == before
    stack.run_to_end("credit")
    assert [(row.balance, row.last_entry) for row in stack.rows("accounts")] == [(5, 2), (5, 3)]


def test_a_coarse_server_time_that_changes_late_in_the_check_does_not_fail_it(stack, credit):
    """The count of runs stands for a clock whose next second comes only after the two clean runs."""
    runs = []
    credit(lambda ctx, row: ctx.sdk.update("accounts", row, {"last_entry": len(runs) // 5}))
    stack.assert_crash_safe("credit", reset=lambda: runs.append(1), compare_pages=False)
    assert len(runs) > 6


def test_a_write_over_the_jobs_own_connection_is_caught_in_a_table_that_is_not_declared(stack, credit):
    def unsafe(ctx, row):
        own.execute("INSERT INTO ledger (account) VALUES (%s)", [row["id"]])
        ctx.sdk.update("accounts", row, {"balance": Add(5)})

    credit(unsafe)
    with psycopg.connect(stack.database_url("main"), autocommit=True) as own, pytest.raises(AssertionError) as raised:
        stack.assert_crash_safe("credit", compare_pages=False)
    assert "new main.ledger row 2 times, not 1: account=1" in str(raised.value)


def test_a_job_whose_every_row_fails_after_it_has_written_does_not_pass(stack, credit):
    credit(lambda ctx, row: ctx.sdk.write_sql("main", POST, row).no_such_attribute)
    with pytest.raises(AssertionError, match=r"(?s)every row of 'credit' fails.*no_such_attribute"):
        stack.assert_crash_safe("credit")


def test_a_statement_whose_values_change_in_a_replay_is_reported(stack, credit):
    post = "INSERT INTO ledger (account, token) VALUES (:id, :token)"
    credit(lambda ctx, row: ctx.sdk.write_sql("main", post, {"id": row["id"], "token": uuid4()}))
    with pytest.warns(NotDeterministicWarning, match=r"in write_sql\('main'\), params.token"):
        stack.assert_crash_safe("credit", compare_pages=False)
