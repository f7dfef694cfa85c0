"""What eachturn does with a database's errors, its time limits and its markers, on a real server."""

import signal
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import psycopg
import pytest
from sqlalchemy import func, select, text

from eachturn import Add, App, Postgres, Table, job
from eachturn._databases.markers import markers_ddl
from postgres_links import wait_until

CREDIT = "UPDATE accounts SET balance = balance + 1 WHERE id = :id"
SECRET = "ana@private.example"
# A row that is meant to run out of time first skips this many of its 30 seconds. The other rows keep all of theirs.
NEARLY_ALL = 29.9


@pytest.fixture
def reports():
    return []


@pytest.fixture(autouse=True)
def accounts(stack, reports):
    stack.deploy_app(
        App(
            databases={"main": Postgres(secret_id="shop/db")},
            tables={"accounts": Table("accounts", database="main")},
            on_row_failed=reports.append,
        )
    )
    stack.create_schema(
        "main",
        """CREATE TABLE accounts (id int PRIMARY KEY, balance int CHECK (balance >= 0), email text UNIQUE,
            parent int REFERENCES accounts DEFERRABLE INITIALLY DEFERRED);
        INSERT INTO accounts VALUES (1, 0, 'ana@private.example'), (2, 0, NULL), (3, 0, NULL)""",
    )


@pytest.fixture
def rival(stack):
    """Another client of the database, with a transaction of its own."""
    with psycopg.connect(stack.database_url("main")) as connection:
        yield connection


def define_loop(stack, fn, *, row_timeout=30, **options):
    @stack.define
    @job(row_timeout=row_timeout)
    def credit(data, ctx):
        ctx.job.each("accounts", {}, lambda row: fn(ctx.sdk, row["id"]), **options)


def by_sql(sdk, key):
    sdk.write_sql("main", CREDIT, {"id": key})


def by_update(sdk, key):
    sdk.update("accounts", key, {"balance": Add(1)})


both_ways = pytest.mark.parametrize("write", [by_sql, by_update])


def balances(stack):
    return [row.balance for row in stack.sql("main", "SELECT balance FROM accounts ORDER BY id")]


def first_turn(stack):
    stack.run_now("credit")
    stack.take_turn()
    return stack.status("credit")


def sessions(stack, condition):
    query = f"SELECT pid FROM pg_stat_activity WHERE datname = current_database() AND {condition}"
    return [row.pid for row in stack.sql("main", query)]


def once_someone_waits(stack, then):
    """Calls `then` in the background, when a session is waiting for a lock."""

    def wait():
        with psycopg.connect(stack.database_url("main"), autocommit=True) as connection:
            for _ in range(1000):
                if connection.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchone():
                    return then()
                time.sleep(0.01)
        raise AssertionError("No session came to wait.")

    return ThreadPoolExecutor().submit(wait)


@pytest.mark.parametrize(
    ("change", "value", "code", "said"),
    [
        ("email = :value", SECRET, "CONDITION_FAILED", 'constraint "accounts_email_key"'),
        ("balance = -1, email = 'x' || :value", SECRET, "INVALID_VALUE", 'constraint "accounts_balance_check"'),
        ("balance = CAST(:value AS int)", SECRET, "INVALID_VALUE", "invalid text representation (22P02)"),
        ("parent = 99, email = 'x' || :value", SECRET, "INVALID_VALUE", "foreign key violation (23503)"),
        ("email = :value", SECRET + "\0", "INVALID_VALUE", "NUL"),
    ],
)
def test_a_refused_value_fails_its_row_and_is_quoted_nowhere(stack, reports, capsys, change, value, code, said):
    def change_the_second(sdk, key):
        def write(session):
            session.execute(text(CREDIT), {"id": key})
            if key == 2:
                session.execute(text(f"UPDATE accounts SET {change} WHERE id = 2"), {"value": value})

        sdk.write_sql("main", write)

    define_loop(stack, change_the_second)
    run = stack.run_to_end("credit")
    [failure], [report] = run.failures, reports
    assert (failure.code, balances(stack)) == (code, [1, 0, 1])
    assert said in failure.message
    assert SECRET not in f"{run!r} {capsys.readouterr()} {traceback.format_exception(report.raised)}"
    assert report.raised.__context__ is None


@pytest.mark.parametrize("statement", ["UPDATE missing SET n = 1", "UPDATE accounts SET missing = 1"])
@pytest.mark.parametrize("wraps", [False, True])
def test_a_missing_table_or_column_fails_the_turn_even_if_the_job_catches_it(stack, statement, wraps):
    def write(session):
        try:
            session.execute(text(statement))
        except Exception as error:
            if wraps:
                raise ValueError("Could not post it.") from error

    define_loop(stack, lambda sdk, key: sdk.write_sql("main", write))
    run = first_turn(stack)
    assert (run.status, run.failed, run.error.code) == ("retrying", 0, "DATABASE_UNAVAILABLE")
    assert '"missing"' in run.error.message


def test_a_transaction_that_an_error_has_aborted_is_not_taken_as_committed(stack):
    def write(session):
        with suppress(Exception):
            session.execute(text("UPDATE accounts SET balance = -1"))

    define_loop(stack, lambda sdk, key: sdk.write_sql("main", write))
    assert [failure.code for failure in stack.run_to_end("credit").failures] == ["INVALID_VALUE"] * 3


@pytest.mark.parametrize(
    "end",
    [
        lambda session: session.execute(text("COMMIT")),
        lambda session: session.connection().commit(),
        lambda session: session.execute(text("ROLLBACK")),
    ],
)
def test_a_job_cannot_write_outside_the_transaction_that_holds_its_marker(stack, end):
    def write(session):
        session.execute(text(CREDIT), {"id": 1})
        end(session)
        session.execute(text(CREDIT), {"id": 2})

    define_loop(stack, lambda sdk, key: sdk.write_sql("main", write))
    assert (first_turn(stack).error.code, balances(stack)) == ("JOB_SETUP", [0, 0, 0])


def test_a_deadlock_is_tried_again(stack):
    both_hold_one, tries = threading.Barrier(2), []
    stack.sql("main", markers_ddl("public"))

    def credit_the_pair(sdk, key):
        def write(session):
            tries.append(key)
            session.execute(text("SET LOCAL deadlock_timeout = 20"))
            session.execute(text(CREDIT), {"id": key})
            if tries.count(key) == 1:
                both_hold_one.wait(5)
            session.execute(text(CREDIT), {"id": 3 - key})

        if key < 3:
            sdk.write_sql("main", write)

    define_loop(stack, credit_the_pair, concurrency=2)
    assert (first_turn(stack).status, balances(stack)) == ("completed", [2, 2, 0])
    assert len(tries) > 2


@pytest.mark.usefixtures("still_clock")
def test_conflicts_that_outlast_the_rows_time_fail_that_row(stack):
    def late_on_the_second(sdk, key):
        stack.advance(NEARLY_ALL * (key == 2))
        by_sql(sdk, key)

    stack.faults.refuse("40001", operation="commit", where=lambda call: call.uid == "2", times=None)
    define_loop(stack, late_on_the_second)
    run = stack.run_to_end("credit")
    assert ([failure.code for failure in run.failures], balances(stack)) == (["JOB_ITEM_TIMEOUT"], [1, 0, 1])


@pytest.mark.parametrize(("write", "threads"), [(by_sql, 1), (by_update, 1), (by_update, 2)])
@pytest.mark.usefixtures("still_clock")
def test_a_row_that_runs_out_of_time_in_a_statement_leaves_nothing_running(stack, rival, write, threads):
    written = threading.Semaphore(0)

    def late_on_the_last(sdk, key):
        if key == 3:
            assert all(written.acquire(timeout=20) for _ in range(2))
            stack.advance(NEARLY_ALL)
        write(sdk, key)
        written.release()

    rival.execute("SELECT FROM accounts WHERE id = 3 FOR UPDATE")
    define_loop(stack, late_on_the_last, concurrency=threads)
    run = stack.run_to_end("credit")
    assert [failure.code for failure in run.failures] == ["JOB_ITEM_TIMEOUT"]
    busy = "application_name = 'eachturn' AND state <> 'idle'"
    # An aborted transaction holds no lock. Its session is listed until the server notices that it was closed.
    assert sessions(stack, f"{busy} AND state <> 'idle in transaction (aborted)'") == []
    wait_until(lambda: not sessions(stack, busy), "the aborted session ended")
    rival.rollback()
    assert balances(stack) == [1, 1, 0]


@pytest.mark.parametrize(("write", "threads"), [(by_sql, 1), (by_update, 2)])
@pytest.mark.parametrize(
    ("migration", "said"),
    [("CREATE INDEX ON accounts (balance)", "table 'accounts'"), ("UPDATE accounts SET parent = 1", "keeps a row")],
)
@pytest.mark.usefixtures("still_clock")
def test_what_a_migration_keeps_locked_fails_the_turn_and_no_row(stack, rival, write, threads, migration, said):
    charged, is_migrating = [], True
    all_have_charged = threading.Barrier(threads, lambda: stack.advance(NEARLY_ALL), timeout=20)
    stack.sql("main", markers_ddl("public"))

    def charge_and_record(sdk, key):
        sdk.once("charge", lambda: charged.append(key))
        if is_migrating:
            all_have_charged.wait()
        write(sdk, key)

    rival.execute(migration)
    define_loop(stack, charge_and_record, concurrency=threads)
    run = first_turn(stack)
    assert (run.status, run.failed, len(charged)) == ("retrying", 0, threads)
    assert said in run.error.message
    rival.commit()
    is_migrating = False
    stack.settle()
    assert (sorted(charged), balances(stack)) == ([1, 2, 3], [1, 1, 1])


def test_a_row_that_runs_out_of_time_between_statements_is_rolled_back(stack):
    def dawdle_on_the_first(sdk, key):
        def write(session):
            session.execute(text(CREDIT), {"id": key})
            if key == 1:
                stack.advance(31)
                signal.raise_signal(signal.SIGALRM)

        sdk.write_sql("main", write)

    define_loop(stack, dawdle_on_the_first)
    assert (stack.run_to_end("credit").failed, balances(stack)) == (1, [0, 1, 1])


@pytest.mark.usefixtures("still_clock")
def test_a_thread_whose_row_was_given_up_does_not_commit(stack):
    has_stalled, go_on, ended = threading.Event(), threading.Event(), threading.Event()

    def stall_on_the_first(sdk, key):
        def write(session):
            session.execute(text(CREDIT), {"id": key})
            if key == 1:
                has_stalled.set()
                go_on.wait(20)
            else:
                # The other two rows run one after the other, and together outlast the first row's time.
                assert has_stalled.wait(20)
                stack.advance(20)

        try:
            sdk.write_sql("main", write)
        finally:
            if key == 1:
                ended.set()

    @stack.define
    @job(row_timeout=30)
    def credit(data, ctx):
        ctx.job.each("accounts", {}, lambda row: stall_on_the_first(ctx.sdk, row["id"]), concurrency=2)
        go_on.set()
        ended.wait(20)

    assert (stack.run_to_end("credit").failed, balances(stack)) == (1, [0, 1, 1])


def test_the_server_is_told_to_free_a_frozen_functions_locks_after_the_rows_time(stack):
    @stack.define
    @job(row_timeout=7)
    def credit(data, ctx):
        return ctx.sdk.write_sql(
            "main", lambda session: session.scalar(text("SHOW idle_in_transaction_session_timeout"))
        )

    assert stack.run_to_end("credit").result == "8s"


@both_ways
def test_a_commit_that_cannot_be_asked_about_fails_the_turn_and_the_replay_finds_it(stack, write):
    lost = stack.faults.lose_answer(2, operation="commit")
    stack.faults.fail_to_connect(operation="write", where=lambda call: lost.hits, times=None)
    define_loop(stack, write)
    run = first_turn(stack)
    assert (run.status, run.failed, balances(stack)) == ("retrying", 0, [1, 1, 0])
    stack.faults.clear()
    stack.settle()
    assert (stack.status("credit").status, balances(stack)) == ("completed", [1, 1, 1])


@both_ways
def test_a_lost_commit_is_resolved_in_the_same_turn(stack, write):
    stack.faults.lose_answer(operation="commit", times=3)
    define_loop(stack, write)
    assert (first_turn(stack).status, balances(stack)) == ("completed", [1, 1, 1])


@both_ways
def test_a_replay_waits_for_a_commit_that_is_still_in_flight(stack, rival, write):
    """The rival plays the server's side of a killed function's commit, by putting back what that had written."""
    stack.faults.kill_after(operation="commit")
    define_loop(stack, write)
    first_turn(stack)
    [marker] = stack.sql("main", "DELETE FROM eachturn_markers RETURNING stack, key, claim, expires, result")
    rival.execute("INSERT INTO eachturn_markers VALUES (%s, %s, %s, %s, %s)", list(marker.values()))
    committing = once_someone_waits(stack, rival.commit)
    stack.settle()
    committing.result()
    assert (stack.status("credit").status, balances(stack)) == ("completed", [1, 1, 1])


def test_an_update_that_waits_for_its_row_already_holds_its_marker(stack, rival):
    """Otherwise a replay would not wait for the statement of a function that was killed meanwhile."""

    def look_and_let_go():
        [(size,)] = rival.execute("SELECT pg_relation_size('eachturn_markers')")
        rival.rollback()
        return size

    define_loop(stack, by_update)
    stack.run_to_end("credit")
    stack.sql("main", "TRUNCATE eachturn_markers")
    rival.execute("SELECT FROM accounts WHERE id = 1 FOR UPDATE")
    size = once_someone_waits(stack, look_and_let_go)
    assert stack.run_to_end("credit").done == 3
    assert size.result() > 0


@pytest.mark.parametrize(
    ("setting", "is_refused"),
    [
        ("SET search_path = acme", True),
        ("SELECT set_config('search_path', lower('ACME'), false)", True),
        (text("SELECT set_config('search_path', 'acme', :local)").bindparams(local=False), True),
        (text("SELECT set_config('search_path', 'acme', :local)").bindparams(local=True), False),
        (select(func.set_config("search_path", "acme", False)), True),
        ("SET  LOCAL search_path = acme", False),
        ("SELECT set_config('search_path', 'acme', true), coalesce(NULL, false)", False),
    ],
)
def test_a_setting_of_write_sql_never_reaches_the_next_write(stack, setting, is_refused):
    stack.create_schema("main", "CREATE SCHEMA acme; CREATE TABLE acme.accounts AS TABLE accounts")

    def set_and_credit(sdk, key):
        sdk.write_sql("main", setting, name="set")
        by_sql(sdk, key)

    define_loop(stack, set_and_credit)
    run = stack.run_to_end("credit")
    assert ("SET LOCAL" in str(run.error), balances(stack)) == (is_refused, [0 if is_refused else 1] * 3)


def test_an_update_that_changes_no_row_leaves_no_marker(stack):
    define_loop(stack, lambda sdk, key: sdk.update("accounts", key, {"balance": Add(1)}, where={"balance": 5}))
    assert [failure.code for failure in stack.run_to_end("credit").failures] == ["CONDITION_FAILED"] * 3
    assert stack.sql("main", "SELECT key FROM eachturn_markers") == []


@pytest.mark.usefixtures("still_clock")
def test_a_lost_commit_that_the_rows_time_does_not_resolve_fails_the_turn_and_not_the_row(stack, rival):
    stack.faults.lose_answer(operation="commit")
    stack.faults.run_before(lambda: rival.execute("LOCK eachturn_markers"), 2, operation="write")
    define_loop(stack, by_update, row_timeout=0.9)
    run = first_turn(stack)
    assert (run.status, run.failed, balances(stack)) == ("retrying", 0, [1, 0, 0])


def test_an_update_is_not_sent_once_its_rows_time_has_passed(stack):
    stack.faults.run_before(lambda: stack.advance(31), 2, operation="write")
    define_loop(stack, by_update)
    assert (stack.run_to_end("credit").failed, balances(stack)) == (1, [1, 0, 1])


def test_two_lanes_can_create_the_markers_table_at_once(stack, rival):
    rival.execute(markers_ddl("public"))
    committing = once_someone_waits(stack, rival.commit)
    define_loop(stack, by_sql)
    assert (first_turn(stack).status, balances(stack)) == ("completed", [1, 1, 1])
    committing.result()


def test_stacks_that_share_a_database_do_not_see_each_others_markers(stack):
    @stack.define
    def credit(data, ctx):
        ctx.sdk.write_sql("main", CREDIT, {"id": 1}, key="welcome")

    stack.run_to_end("credit")
    stack.run_to_end("credit")
    assert balances(stack)[0] == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EACHTURN_STACK", "staging")
        stack.cold_start()
        stack.run_to_end("credit")
    assert balances(stack)[0] == 2


def test_after_an_outage_a_row_in_flight_makes_no_further_call(stack):
    second_has_acted, outage_is_known, charged = threading.Event(), threading.Event(), []
    stack.faults.fail_to_connect(operation="write", times=None)

    def bill(sdk, key):
        if key == 1:
            second_has_acted.wait(5)
            try:
                by_sql(sdk, key)
            finally:
                outage_is_known.set()
        else:
            sdk.once("quote", lambda: None)
            second_has_acted.set()
            outage_is_known.wait(5)
            sdk.once("charge", lambda: charged.append(key))

    define_loop(stack, bill, concurrency=2)
    assert (first_turn(stack).error.code, charged) == ("DATABASE_UNAVAILABLE", [])
