"""The SQL tests on a real PostgreSQL. `make test-postgres` runs them."""

import asyncio
import os
from contextlib import ExitStack, closing
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from ipaddress import ip_address, ip_interface, ip_network
from types import SimpleNamespace

import psycopg
import psycopg2
import pytest
from psycopg.rows import dict_row

from eachturn import InvalidCursor, SetupError
from eachturn.testing.database import ScratchDatabase
from eachturn.testing.postgres_server import GIVEN_URL, own_server
from resuming import items, resumable_items
from test_sql_in_a_dry_try import *  # noqa: F403
from test_sql_in_a_dry_try import paid
from test_sql_rows import *  # noqa: F403
from test_sql_rows import ids, numbers, rows_of

pytestmark = pytest.mark.postgres


@pytest.fixture
def url():
    made = ScratchDatabase("main", os.environ.get(GIVEN_URL) or own_server().url)
    yield made.url
    made.drop()


@pytest.fixture
def database(url):
    with psycopg.connect(url) as connection:
        connection.execute("CREATE EXTENSION IF NOT EXISTS citext")
    with ExitStack() as opened:
        yield SimpleNamespace(
            connect=lambda: opened.enter_context(closing(psycopg.connect(url))),
            marker="%s",
            named="%({})s",
            any_case="CITEXT",
            begin="SET TRANSACTION ISOLATION LEVEL REPEATABLE READ",
            error=psycopg.Error,
            in_transaction=lambda connection: connection.info.transaction_status.name != "IDLE",
        )


@pytest.fixture(params=[(driver, mode) for driver in (psycopg, psycopg2) for mode in (False, True)])
def connect(request, url):
    def connect():
        driver, autocommit = request.param
        connection = driver.connect(url)
        connection.autocommit = autocommit
        return connection

    return connect


def test_a_dry_try_leaves_uncommitted_writes_alone_and_does_not_run(stack, shop):
    stack.define(lambda data, ctx: shop.commit(), name="bill")
    shop.autocommit = False
    shop.cursor().execute("UPDATE bills SET paid = 1")
    assert "holds writes that are not committed" in stack.try_job("bill").error.message
    shop.rollback()
    assert paid(shop) == 0


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("TIMESTAMPTZ", [datetime(2027, 1, 1, tzinfo=UTC) + timedelta(microseconds=n) for n in range(3)]),
        ("NUMERIC", [Decimal(f"0.1000000000000000000{n}") for n in range(3)]),
        ("INTERVAL", [timedelta(microseconds=n) for n in range(3)]),
        ("INET", [ip_address(f"192.0.2.{n}") for n in (9, 10, 11)]),
        ("INET", [ip_interface(f"192.0.2.{n}/24") for n in (9, 10, 11)]),
        ("CIDR", [ip_network(f"192.0.{n}.0/24") for n in (9, 10, 11)]),
        ("BYTEA", [b"", b"\x00", b"\xff"]),
    ],
)
def test_keys_keep_their_last_digit(table, kind, keys):
    assert ids(resumable_items(rows_of(table(f"id {kind}", [(key,) for key in keys])), 1)) == keys


@pytest.mark.parametrize("key", ["at", ("at", "day")])
@pytest.mark.parametrize("descending", [False, True])
def test_zoned_times_are_paged_through_the_hour_that_the_clocks_repeat(table, connect, key, descending):
    start = datetime(2027, 10, 31, tzinfo=UTC)
    table("at TIMESTAMPTZ, day INT, id INT", [(start + timedelta(minutes=30 * n), 1, n) for n in range(6)])
    with closing(connect()) as connection:
        connection.cursor().execute("SET TIME ZONE 'Europe/London'")
        source = rows_of(connection, key=key, descending=descending)
        assert ids(resumable_items(source, 1)) == sorted(range(6), reverse=descending)


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("DATE", ["2027-01-01", "infinity", "infinity"]),
        ("TIMESTAMPTZ", ["-infinity", "2027-01-01", "2027-01-02"]),
        ("INTERVAL", ["1 year", "362 days", "400 days"]),
        ("TIME", ["09:00", "10:00", "24:00"]),
    ],
)
def test_a_key_that_psycopg2_rounds_to_a_python_value_is_refused(table, url, kind, keys):
    table(f"at {kind}, id INT", [(key, n) for n, key in enumerate(keys)])
    with closing(psycopg2.connect(url)) as connection, pytest.raises(InvalidCursor, match="from Python exactly"):
        items(rows_of(connection, key=("at", "id"), page_size=1))


def test_a_connection_may_autocommit_and_make_dicts(table):
    connection = table("id INT", numbers(3))
    connection.autocommit, connection.row_factory = True, dict_row
    assert items(rows_of(connection, key="ID")) == [{"id": n} for n in range(3)]
    assert len(items(rows_of(connection, "SELECT id % 2 AS day, id FROM t", key=("day", "id")))) == 3


def test_postgres_s_own_quoting_hides_a_limit(table):
    query = r"SELECT id FROM t WHERE $a$ ' LIMIT 2 $a$ <> E'\' LIMIT 3'"
    assert ids(items(rows_of(table("id INT", numbers(1)), query))) == [0]


def test_two_columns_of_one_name_are_refused(table):
    with pytest.raises(SetupError, match="two columns named 'n'"):
        items(rows_of(table("id INT", numbers(1)), "SELECT id, 1 AS n, 2 AS n FROM t"))


def test_a_dry_try_makes_an_async_connection_read_only(stack, shop, url):
    async def pay():
        async with await psycopg.AsyncConnection.connect(url) as connection:
            await connection.execute("UPDATE bills SET paid = 1")

    stack.define(lambda data, ctx: asyncio.run(pay()), name="bill")
    assert (stack.try_job("bill").error.code, paid(shop)) == ("JOB_NOT_DRY", 0)
    assert (stack.run_to_end("bill").status, paid(shop)) == ("completed", 2)
