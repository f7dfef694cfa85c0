"""Faults on the wire to a real server leave every balance right, and every customer charged once.

A proxy makes them, and not the harness, so the driver and the server meet them as they would in production.
"""

from collections import Counter
from pathlib import Path

import psycopg
import pytest

from eachturn import Add, App, Postgres, Stripe, Table
from eachturn._databases.markers import markers_ddl
from eachturn.enumerators import sql_rows
from eachturn.testing import Stack
from eachturn.testing.postgres_server import GIVEN_URL, PostgresServer
from postgres_links import Proxy, at_port, pgbouncer, wait_until

TEMPLATE = Path(__file__).parents[2] / "template.yaml"
FEE = 900
SCHEMA = """
CREATE TABLE customers (id integer PRIMARY KEY, batch integer NOT NULL, balance integer NOT NULL DEFAULT 0);
CREATE TABLE ledger (id bigserial PRIMARY KEY, customer integer NOT NULL REFERENCES customers, payment text NOT NULL);
CREATE TABLE till (id integer PRIMARY KEY, balance integer NOT NULL);
INSERT INTO till VALUES (1, 0);
"""


# Each way to bill debits the customer, charges the card, and then records the payment.
def charge(sdk, customer):
    params = {"amount": FEE, "currency": "usd", "payment_method": "pm_card_visa", "confirm": True}
    return sdk.stripe("fees").v1.payment_intents.create(params | {"metadata": {"customer": customer["id"]}}).id


def debit(sdk, customer):
    sdk.update("customers", customer["id"], {"balance": Add(-FEE)})


def record(sdk, customer, payment):
    sdk.create("ledger", {"customer": customer["id"], "payment": payment})
    sdk.update("till", 1, {"balance": Add(FEE)})


def with_bare_writes(sdk, customer):
    debit(sdk, customer)
    record(sdk, customer, charge(sdk, customer))


def with_transactions(sdk, customer):
    sdk.with_transaction(lambda: debit(sdk, customer))
    payment = charge(sdk, customer)
    sdk.with_transaction(lambda: record(sdk, customer, payment))


def with_a_block(sdk, customer):
    sdk.with_idempotency(f"bill:{customer['id']}", lambda: with_bare_writes(sdk, customer))


def with_sql(sdk, customer):
    values = {"id": customer["id"], "fee": FEE}
    sdk.write_sql("main", "UPDATE customers SET balance = balance - :fee WHERE id = :id", values)
    statement = """WITH entry AS (INSERT INTO ledger (customer, payment) VALUES (:id, :payment))
                   UPDATE till SET balance = balance + :fee"""
    sdk.write_sql("main", statement, values | {"payment": charge(sdk, customer)})


# How many times each way commits for a customer.
COMMITS = {with_bare_writes: 3, with_transactions: 2, with_a_block: 1, with_sql: 2}
WAYS = pytest.mark.parametrize("bill", COMMITS)
WIDTHS = pytest.mark.parametrize("threads", [1, 3])


class Shop:
    """A stack whose database is behind the proxy. Each run bills a new batch of customers."""

    def __init__(self, stack, server, proxy):
        self.stack, self.server, self.proxy = stack, server, proxy
        self._batch, self._customers = 0, 0
        tables = {name: Table(name, database="main") for name in ("customers", "ledger", "till")}
        databases = {"main": Postgres(secret_id="shop/db")}
        stack.deploy_app(App(databases=databases, tables=tables, stripe={"fees": Stripe(secret_id="fees")}))
        stack.create_schema("main", SCHEMA + markers_ddl("public"))

    def define(self, bill, threads):
        @self.stack.define(name="bill")
        def handler(data, ctx):
            def row(customer):
                bill(ctx.sdk, customer)

            def source(cursor):
                query = "SELECT id FROM customers WHERE batch = :batch"
                return sql_rows("main", query, {"batch": data["batch"]}, key="id", cursor=cursor)

            if bill is with_sql:
                ctx.job.each_in(source, row, concurrency=threads)
            else:
                ctx.job.each("customers", {"batch": data["batch"]}, row, concurrency=threads)

    def add_customers(self, count):
        """Returns the fields of the event that bills them."""
        self._batch += 1
        self.stack.fill("customers", [{"id": self._customers + n, "batch": self._batch} for n in range(count)])
        self._customers += count
        return {"data": {"batch": self._batch}}

    def strike_each_commit(self, bill, fault):
        """Makes one run for each COMMIT of a run that bills two customers, with the fault at that one."""
        for nth in range(1, 2 * COMMITS[bill] + 1):
            assert self.bill_two(nth, fault), f"The proxy did not see COMMIT {nth}."

    def bill_two(self, nth, fault):
        """Returns whether the run had an `nth` COMMIT for the fault to strike."""
        event = self.add_customers(2)
        with self.proxy.striking(nth, lambda commit: fault(self, commit)) as struck:
            run = self.stack.run_to_end("bill", **event)
        assert (run.status, run.done, run.failed) == ("completed", 2, 0), (nth, run.get("failures"))
        self.assert_right()
        return bool(struck)

    def assert_right(self):
        everyone, rows = range(self._customers), self.stack.rows
        assert {row.id: row.balance for row in rows("customers")} == dict.fromkeys(everyone, -FEE)
        assert [row.balance for row in rows("till")] == [FEE * len(everyone)]
        paid = [(int(payment["metadata"]["customer"]), payment["id"]) for payment in self.stack.stripe.payments]
        assert Counter(customer for customer, _ in paid) == Counter(everyone)
        assert sorted((row.customer, row.payment) for row in rows("ledger")) == sorted(paid)

    def wait_for_the_repeat(self):
        """Returns once a write is waiting at its marker for the transaction whose COMMIT the proxy holds."""
        query = "SELECT FROM pg_stat_activity WHERE wait_event = 'transactionid' AND query ~ 'eachturn_markers'"
        with psycopg.connect(self.server.url, autocommit=True) as connection:
            wait_until(lambda: connection.execute(query).rowcount, "the write was repeated")

    def kill(self):
        """The function makes no further call of any kind, and its connections close, as a dead process's do."""
        self.stack.faults.kill_before()
        self.proxy.hang_up_on_all()


def kill_before(shop, commit):
    shop.kill()


def kill_after(shop, commit):
    commit.deliver()
    shop.kill()


def lose_the_commit(shop, commit):
    commit.hang_up()


def lose_the_answer(shop, commit):
    commit.deliver()


def commit_during_the_repeat(shop, commit):
    commit.leave_in_flight()
    shop.wait_for_the_repeat()
    commit.deliver()


def roll_back_during_the_repeat(shop, commit):
    commit.leave_in_flight()
    shop.wait_for_the_repeat()


def commit_after_the_kill(shop, commit):
    shop.kill()
    commit_during_the_repeat(shop, commit)


FAULTS = [kill_before, kill_after, lose_the_commit, lose_the_answer]
LATE_FAULTS = [commit_during_the_repeat, roll_back_during_the_repeat, commit_after_the_kill]


@pytest.fixture(scope="module")
def server():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def port(server):
    """Where the proxy sends what it gets."""
    return server.port


@pytest.fixture
def shop(server, port, monkeypatch):
    monkeypatch.setenv(GIVEN_URL, server.url)
    with Proxy(port) as proxy, Stack(TEMPLATE) as stack:
        shop = Shop(stack, server, proxy)
        # Only the function goes through the proxy. The test reads the balances straight from the server.
        url = at_port(stack.database_url("main"), proxy.port)
        monkeypatch.setattr(stack._wire, "database_url", lambda name: url)
        yield shop


@WAYS
@WIDTHS
@pytest.mark.parametrize("fault", FAULTS + LATE_FAULTS)
def test_a_fault_at_each_commit_leaves_every_balance_right(shop, bill, threads, fault):
    shop.define(bill, threads)
    shop.strike_each_commit(bill, fault)


@WIDTHS
def test_a_run_has_no_more_commits_than_are_struck(shop, threads):
    for bill, commits in COMMITS.items():
        shop.define(bill, threads)
        assert not shop.bill_two(2 * commits + 1, lose_the_answer)


def test_a_row_of_sql_rows_takes_one_round_trip_to_ask_again_and_three_for_each_write(shop):
    def round_trips(customers):
        before = shop.proxy.round_trips
        assert shop.stack.run_to_end("bill", **shop.add_customers(customers)).done == customers
        return shop.proxy.round_trips - before

    shop.define(with_sql, threads=1)
    # The first run also opens the connection.
    _, one, two = map(round_trips, (1, 1, 2))
    assert two - one == 1 + 3 * COMMITS[with_sql]


def test_a_single_statement_that_arrives_after_its_repeat_has_committed_changes_nothing(shop):
    def delay(commit):
        commit.hang_up()
        wait_until(lambda: len(shop.stack.stripe.payments) == 2, "the row went on")
        commit.deliver()

    shop.define(with_bare_writes, threads=1)
    # A function's first write is always a whole transaction.
    shop.stack.run_to_end("bill", **shop.add_customers(1))
    event = shop.add_customers(1)
    with shop.proxy.striking(1, delay) as struck:
        assert shop.stack.run_to_end("bill", **event).status == "completed"
    assert struck
    shop.assert_right()


@WAYS
@WIDTHS
@pytest.mark.parametrize("is_committed", [False, True])
def test_a_restart_in_mid_run_fails_no_row_and_charges_nobody_meanwhile(shop, bill, threads, is_committed):
    def crash(commit):
        if is_committed:
            commit.deliver()
        shop.server.stop()

    shop.define(bill, threads)
    event = shop.add_customers(8)
    # The block ends only once the server has stopped, so the start cannot overtake the stop.
    try:
        with shop.proxy.striking(3, crash, holds_later_commits=True) as struck:
            shop.stack.fire("bill", **event)
            while not struck:
                assert shop.stack.take_turn()
            charged = len(shop.stack.stripe.payments)
            shop.stack.advance(300)
            assert shop.stack.take_turn()
    finally:
        shop.server.start()
    run = shop.stack.run("bill")
    assert (run.status, run.failed) == ("retrying", 0)
    assert len(shop.stack.stripe.payments) == charged <= 2 + threads

    shop.stack.settle()
    run = shop.stack.run("bill")
    assert (run.status, run.done, run.failed) == ("completed", 8, 0)
    shop.assert_right()


class TestBehindPgBouncer:
    @pytest.fixture
    def port(self, server):
        with pgbouncer(server.url) as port:
            yield port

    @WAYS
    @WIDTHS
    def test_a_run_needs_no_session_of_its_own(self, shop, bill, threads):
        """Twelve rows are more than psycopg waits for before it prepares a statement."""
        shop.define(bill, threads)
        run = shop.stack.run_to_end("bill", **shop.add_customers(12))
        assert (run.status, run.done, run.failed) == ("completed", 12, 0)
        assert [line for line in run.history if line.what == "turn failed"] == []
        shop.assert_right()

    @pytest.mark.parametrize("bill", [with_transactions, with_sql])
    @pytest.mark.parametrize("fault", [kill_after, lose_the_commit, lose_the_answer])
    def test_a_fault_at_each_commit_leaves_every_balance_right(self, shop, bill, fault):
        shop.define(bill, threads=3)
        shop.strike_each_commit(bill, fault)
