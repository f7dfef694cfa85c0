"""A dry try reads through a job's own SQL connections, and writes nothing. `on_postgres.py` repeats these tests."""

import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from eachturn import App
from eachturn.enumerators import sequence, sql_rows


@pytest.fixture
def connect(tmp_path):
    return lambda: sqlite3.connect(tmp_path / "shop.db")


def run(connection, statement):
    with closing(connection.cursor()) as cursor:
        cursor.execute(statement)
        rows = cursor.fetchall() if cursor.description else None
    connection.commit()
    return rows


@pytest.fixture
def shop(stack, connect):
    stack.deploy_app(App())
    with closing(connect()) as connection:
        run(connection, "DROP TABLE IF EXISTS bills")
        run(connection, "CREATE TABLE bills (id INTEGER, paid INTEGER)")
        run(connection, "INSERT INTO bills VALUES (1, 0), (2, 0)")
        yield connection


def pay(connection, bill):
    run(connection, f"UPDATE bills SET paid = 1 WHERE id = {bill}")


def paid(connection):
    return run(connection, "SELECT SUM(paid) FROM bills")[0][0]


def test_an_open_connection_reads_in_a_dry_try_and_writes_again_after_it(stack, shop):
    seen = []

    @stack.define
    def bill(data, ctx):
        def one(row):
            seen.append(row["id"])
            with suppress(Exception):
                pay(shop, row["id"])

        ctx.job.each_in(lambda cursor: sql_rows(shop, "SELECT id FROM bills", key="id", cursor=cursor), one)

    # This leaves a transaction open on PostgreSQL.
    shop.cursor().execute("SELECT 1")
    error = stack.try_job("bill").error
    assert (error.code, seen, paid(shop), sys.getprofile()) == ("JOB_NOT_DRY", [1], 0, None)
    assert f"a write to a SQL database, which the job made at {__file__}:" in error.message
    assert (stack.run_to_end("bill").status, paid(shop)) == ("completed", 2)


@pytest.mark.parametrize("concurrency", [1, 2])
def test_a_connection_that_a_row_opens_is_read_only(stack, shop, connect, concurrency):
    @stack.define
    def bill(data, ctx):
        def one(number):
            with closing(connect()) as connection:
                assert paid(connection) == 0
                if data["pay"]:
                    pay(connection, number)

        ctx.job.each_in(lambda cursor: sequence([1, 2], cursor=cursor), one, concurrency=concurrency)

    assert stack.try_job("bill", data={"pay": False}).done == 2
    assert (stack.try_job("bill", data={"pay": True}).error.code, paid(shop)) == ("JOB_NOT_DRY", 0)


def test_a_connection_that_the_jobs_thread_keeps_is_writable_after_the_try(stack, shop, connect):
    kept = []

    def work():
        kept[:] = kept or [connect()]
        pay(kept[0], 1)

    with ThreadPoolExecutor(1) as pool:
        stack.define(lambda data, ctx: pool.submit(work).result(), name="bill")
        assert (stack.try_job("bill").error.code, paid(shop)) == ("JOB_NOT_DRY", 0)
        assert (stack.run_to_end("bill").status, paid(shop)) == ("completed", 1)
        pool.submit(kept[0].close)


def test_a_connection_is_writable_after_a_try_that_ends_while_a_thread_changes_its_profile_function(stack, shop):
    is_changing, is_over = threading.Event(), threading.Event()

    class SlowToGo:
        def __call__(self, *_):
            pass

        def __del__(self):
            is_changing.set()
            is_over.wait(20)

    def change():
        sys.setprofile(SlowToGo())
        sys.setprofile(None)

    @stack.define
    def bill(data, ctx):
        threading.Thread(target=change).start()
        assert is_changing.wait(20)

    answer = stack.try_job("bill")
    is_over.set()
    pay(shop, 1)
    assert (answer.status, paid(shop), sys.getprofile()) == ("completed", 1, None)


def test_a_dry_try_may_write_to_a_new_database_in_memory(stack, shop):
    @stack.define
    def add_up(data, ctx):
        with closing(sqlite3.connect(":memory:")) as scratch:
            run(scratch, "CREATE TABLE sums AS SELECT 3")
            return run(scratch, "SELECT * FROM sums")[0][0]

    assert stack.try_job("add_up").result == 3
