"""The table in PostgreSQL that each contender credits, one row at a time, and how that is timed."""

import os

import psycopg
from sqlalchemy import text

from benchmarks.contenders.work import timed
from benchmarks.servers.control import Control, reset

CREDIT = text("UPDATE accounts SET balance = balance + 1 WHERE id = :id")


def connect():
    return psycopg.connect(os.environ["POSTGRES_URL"], autocommit=True)


def fill(connection, rows):
    """Replaces the accounts with so many, of about 300 bytes each."""
    connection.execute(
        "CREATE TABLE IF NOT EXISTS accounts (id bigint PRIMARY KEY, email text, balance bigint NOT NULL, notes text)"
    )
    connection.execute("TRUNCATE accounts")
    connection.execute(
        "INSERT INTO accounts SELECT n, n || '@example.com', 0, repeat('x', 260) FROM generate_series(1, %s) n", [rows]
    )
    connection.execute("ANALYZE accounts")


def ids(connection):
    return [number for (number,) in connection.execute("SELECT id FROM accounts ORDER BY id")]


def measure(run, *, rows, concurrency, **options):
    """Times `run` in a warm process whose connections are open. A row is done if it was credited exactly once."""
    with connect() as connection:
        fill(connection, 4 * concurrency)
        run(connection, concurrency=concurrency, **options)
        fill(connection, rows)
        reset()
        _, cost = timed(lambda: run(connection, concurrency=concurrency, **options))
        trips = {name: sum(Control(name)("report")["requests"].values()) for name in ("postgres", "dynamodb", "sqs")}
        (done,) = connection.execute("SELECT count(*) FROM accounts WHERE balance = 1").fetchone()
    return cost | {"done": done, "trips": trips}
