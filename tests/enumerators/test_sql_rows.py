"""sql_rows on SQLite. on_postgres.py runs the same tests on PostgreSQL."""

import random
import re
import sqlite3
from contextlib import ExitStack, closing
from datetime import date, timedelta
from decimal import Decimal
from types import SimpleNamespace
from uuid import UUID

import pytest

from eachturn import InvalidCursor, SetupError
from eachturn.enumerators import sql_rows
from resuming import at_random, every, items, name, resumable_items, stored

ALL = "SELECT * FROM t"


@pytest.fixture
def database(tmp_path):
    for kind, read in ((date, date.fromisoformat), (Decimal, Decimal), (UUID, UUID)):
        sqlite3.register_adapter(kind, str)
        sqlite3.register_converter(kind.__name__, lambda data, read=read: read(data.decode()))
    with ExitStack() as opened:

        def connect():
            connection = sqlite3.connect(tmp_path / "db", detect_types=sqlite3.PARSE_DECLTYPES)
            connection.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=OFF")
            return opened.enter_context(closing(connection))

        yield SimpleNamespace(
            connect=connect,
            marker="?",
            named=":{}",
            any_case="TEXT COLLATE NOCASE",
            begin="BEGIN",
            error=sqlite3.Error,
            in_transaction=lambda connection: connection.in_transaction,
        )


@pytest.fixture
def table(database):
    def table(columns, rows):
        connection = database.connect()
        connection.execute(f"CREATE TABLE t ({columns})")
        for row in rows:
            connection.execute(f"INSERT INTO t VALUES ({', '.join([database.marker] * len(row))})", row)
        connection.commit()
        return connection

    return table


def rows_of(connection, query=ALL, params=None, *, key="id", page_size=2, **options):
    return lambda cursor: sql_rows(connection, query, params, key=key, page_size=page_size, cursor=cursor, **options)


def ids(rows):
    return [row["id"] for row in rows]


def numbers(count):
    return [(n,) for n in range(count)]


@pytest.mark.parametrize("seed", range(5))
def test_a_compound_key_resumes_anywhere(table, seed):
    choose = random.Random(seed)
    grid = [(date(2027, 1, 1) + timedelta(days), n) for days in range(4) for n in range(8, 12)]
    rows = choose.sample(grid, 3 * seed)
    source = rows_of(table("day DATE, id INT", rows), key=("day", "id"), page_size=choose.randint(1, 4))
    assert resumable_items(source) == [{"day": day, "id": n} for day, n in sorted(rows)]


@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("BIGINT", [-1, 0, 2**63 - 1]),
        ("TEXT", ["", "%s", "'; DROP TABLE t; --", "007", ":id", "?", "é"]),
        ("DATE", [date(2026, 12, 31), date(2027, 1, 1), date(2027, 1, 2)]),
        ("DECIMAL", [Decimal("0.1"), Decimal("9.5"), Decimal("10.25")]),
        ("UUID", [UUID(int=1), UUID(int=2**100), UUID(int=2**127)]),
    ],
)
def test_keys_of_each_type_resume(table, kind, keys):
    connection = table(f"id {kind}", [(key,) for key in reversed(keys)])
    # The order of text is the database's own.
    in_order = [key for (key,) in connection.execute("SELECT id FROM t ORDER BY id")]
    assert sorted(in_order) == keys
    assert ids(resumable_items(rows_of(connection), 1)) == in_order


def test_the_query_is_taken_as_people_write_it(database, table):
    connection = table('"order" INT, "Made At" TEXT', [(n, f"x{n}") for n in range(5)])
    for query, params in [
        ('SELECT * FROM t WHERE "Made At" LIKE \'x%\' AND "order" % 9 > 0; -- all but one\n', None),
        (f'SELECT * FROM t WHERE "order" > {database.marker} -- not the first', [0]),
        (f'WITH u AS (SELECT * FROM t) SELECT * FROM u WHERE "order" > {database.named.format("n")}', {"n": 0}),
    ]:
        for key in ('"order"', '"Made At"'):
            found = items(rows_of(connection, query, params, key=key), every(3))
            assert found == [{"order": n, "Made At": f"x{n}"} for n in range(1, 5)]


class OneStyle:
    """A driver that takes one paramstyle and no other, in front of the real one."""

    def __init__(self, connection, marker, pattern):
        self.commit, self.rollback = connection.commit, connection.rollback
        self.connection, self.marker, self.pattern = connection, marker, pattern

    def cursor(self):
        return self

    def execute(self, statement, params):
        values = []

        def bind(found):
            place = found[1] if found.groups() else str(len(values) + 1)
            values.append(params[int(place) - 1 if place.isdigit() else place])
            return self.marker

        statement = re.sub(self.pattern, bind, statement)
        assert len(values) == len(params)
        reading = self.connection.execute(statement, values)
        self.description, self.fetchall, self.close = reading.description, reading.fetchall, reading.close


@pytest.mark.parametrize(
    ("style", "pattern", "marker", "params"),
    [
        ("qmark", r"\?", "?", [0]),
        ("numeric", r":(\d+)", ":1", [0]),
        ("named", r":([a-z]\w*)", ":low", {"low": 0}),
        ("format", "%s", "%s", [0]),
        ("pyformat", r"%\((\w+)\)s", "%(low)s", {"low": 0}),
    ],
)
def test_each_paramstyle_is_spoken(database, table, style, pattern, marker, params):
    driver = OneStyle(table("id INT", numbers(5)), database.marker, pattern)
    assert ids(items(rows_of(driver, f"{ALL} WHERE id > {marker}", params, paramstyle=style))) == [1, 2, 3, 4]
    assert ids(items(rows_of(driver, paramstyle=style))) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("work", ["DELETE FROM t", "UPDATE t SET due = 0"])
def test_a_job_whose_rows_leave_the_query_misses_none(stack, table, work):
    connection = table("id INT, due INT", [(n, 1) for n in range(7)])

    @stack.define
    def settle(data, ctx):
        def handle(row):
            connection.execute(f"{work} WHERE id = {row['id']}")
            connection.commit()

        ctx.job.each_in(rows_of(connection, f"{ALL} WHERE due = 1"), handle, page_size=3)

    run = stack.run_to_end("settle")
    assert (run.status, run.done, run.turns) == ("completed", 7, 3)
    assert connection.execute(f"{ALL} WHERE due = 1").fetchall() == []


@pytest.mark.parametrize("page_size", [1, 2, 3, 9])
@pytest.mark.parametrize("keys", ["abbc", "abBc"])
def test_a_repeated_key_is_refused_before_any_row(database, table, keys, page_size):
    seen, connection = [], table(f"id {database.any_case}", [(key,) for key in keys])
    with pytest.raises(InvalidCursor, match="in several rows"):
        items(rows_of(connection, page_size=page_size), at_random(0), seen.append)
    assert seen == []


@pytest.mark.parametrize("page_size", [1, 9])
@pytest.mark.parametrize("day", [1, 2])
def test_a_null_key_is_refused_before_any_row(table, day, page_size):
    connection = table("day INT, id INT", [(1, 1), (1, 2), (1, 3), (day, None)])
    with pytest.raises(InvalidCursor, match=r"\(day, id\) is NULL"):
        next(rows_of(connection, key=["day", "id"], page_size=page_size)(None))


def test_a_null_key_that_appears_midway_is_refused_before_the_end(table):
    connection = table("id INT", [*numbers(3), (None,)])
    with pytest.raises(InvalidCursor, match="is NULL"):
        list(rows_of(connection)(0))


def test_a_key_that_comes_to_repeat_midway_is_refused_before_either_row(table):
    with pytest.raises(InvalidCursor, match="in several rows"):
        next(rows_of(table("id INT", [(0,), (1,), (1,)]), page_size=1)(0))


@pytest.mark.parametrize(
    ("tail", "words"),
    [
        ("LIMIT 5", "own LIMIT.*limit="),
        ("WHERE id IN (1, 2) -- it's a trial\n limit\n1;", "own LIMIT"),
        ("OFFSET 2", "own OFFSET"),
        ("FETCH FIRST 3 ROWS ONLY", "own FETCH"),
        ("ORDER BY id LIMIT 2", "own LIMIT"),
        ("ORDER BY id DESC", "descending="),
        ("order /* newest */ by day", "ORDER BY"),
        ("UNION SELECT * FROM t ORDER BY 2", "ORDER BY"),
        ("ORDER BY 1", "ORDER BY"),
        ("ORDER BY 9 - t.id", "ORDER BY"),
        ('ORDER BY "t"."day", "t"."id"', "ORDER BY"),
        ("; DELETE FROM t", "one SELECT"),
    ],
)
def test_a_limit_or_an_order_of_the_query_s_own_is_refused_before_any_row(table, tail, words):
    with pytest.raises(SetupError, match=words):
        next(rows_of(table("id INT, day INT", [(1, 1)]), f"{ALL} {tail}")(None))


@pytest.mark.parametrize(
    "query",
    [
        f"{ALL} ORDER BY t.id ASC; -- as the key",
        'SELECT "t"."id" FROM "t" ORDER BY "t"."id" ASC NULLS LAST',
        'SELECT COALESCE(id, 0) AS "a, b", "t"."id" AS "id" FROM "t" ORDER BY 2 ASC',
        "SELECT u.n AS id FROM (SELECT id AS n FROM t) AS u ORDER BY u.n",
        "SELECT id, 1 AS n FROM t ORDER BY id, n DESC",
        f"{ALL} WHERE 'it''s; ORDER BY (' <> ' LIMIT 5' /* LIMIT 1 */ -- ORDER BY",
        'SELECT id, 1 AS "limit", 2 AS credit_limit FROM t',
        "SELECT id, ROW_NUMBER() OVER (ORDER BY id DESC) AS n FROM t",
        "SELECT id, (SELECT u.id FROM t u WHERE u.id > t.id ORDER BY u.id LIMIT 1) AS later FROM t",
        f"{ALL} WHERE id IN (SELECT id FROM t ORDER BY id DESC LIMIT 3)",
    ],
)
def test_a_limit_or_an_order_that_does_no_harm_is_allowed(table, query):
    assert ids(resumable_items(rows_of(table("id INT", numbers(3)), query), 1)) == [0, 1, 2]


@pytest.mark.parametrize("order", ["id", "id % 3, id"])
def test_a_limit_in_a_subquery_is_never_passed_though_the_job_makes_room(table, order):
    seen, connection = [], table("id INT", numbers(20))

    def delete(row):
        seen.append(row["id"])
        connection.execute(f"DELETE FROM t WHERE id = {row['id']}")

    source = rows_of(connection, f"WITH few AS ({ALL} ORDER BY {order} LIMIT 9) SELECT * FROM few")
    if order == "id":
        assert ids(items(source, every(3), delete)) == list(range(9))
    else:
        with pytest.raises(InvalidCursor, match="LIMIT in its subquery"):
            items(source, every(3), delete)
        assert len(seen) <= 9


@pytest.mark.parametrize("key", ["id", ("day", "id")])
def test_rows_come_in_descending_order_but_are_never_turned_round_midway(table, key):
    connection = table("day INT, id INT", [(n // 2, n) for n in range(7)])
    assert ids(resumable_items(rows_of(connection, key=key, descending=True))) == [6, 5, 4, 3, 2, 1, 0]
    _, cursor = next(rows_of(connection, key=key)(None))
    with pytest.raises(InvalidCursor, match="other direction"):
        next(rows_of(connection, key=key, descending=True)(stored(cursor)))


@pytest.mark.parametrize("key", ["touched", ("touched", "id")])
def test_a_row_whose_key_the_job_moves_to_the_end_is_met_once(stack, table, key):
    connection = table("id INT, touched INT", [(n, n) for n in range(5)])

    @stack.define
    def remind(data, ctx):
        def handle(row):
            ctx.sdk.send_email("billing", to=f"p{row['id']}@example.com", subject="Due", body="Due")
            assert row["touched"] < 50
            connection.execute(f"UPDATE t SET touched = touched + 50 WHERE id = {row['id']}")
            connection.commit()

        ctx.job.each_in(rows_of(connection, key=key), handle, page_size=2)

    assert stack.run_to_end("remind").status == "completed"
    assert stack.recipients == [f"p{n}@example.com" for n in range(5)]


def test_a_row_whose_key_the_job_moves_a_little_ahead_is_refused_before_it_is_met_again(table):
    seen, connection = [], table("id INT, day INT", [(n, 10 * n) for n in range(5)])

    def postpone(row):
        seen.append(row["id"])
        connection.execute(f"UPDATE t SET day = day + 7 WHERE id = {row['id']}")

    with pytest.raises(InvalidCursor, match=r"has changed.*key='id'"):
        items(rows_of(connection, key=("day", "id")), work=postpone)
    assert seen == [0, 1]


def test_a_last_column_that_repeats_is_not_taken_for_a_row_that_moved(table):
    connection = table("day INT, id INT", [(day, n) for day in range(2) for n in range(2)])

    def delete(row):
        connection.execute(f"DELETE FROM t WHERE day = {row['day']} AND id = {row['id']}")

    assert ids(items(rows_of(connection, key=("day", "id")), every(1), delete)) == [0, 1, 0, 1]


def test_a_row_is_identified_by_its_key_alone_and_resumes_from_it(table):
    connection = table("day DATE, id INT", [(date(2027, 1, 1), n) for n in range(3)])
    source = rows_of(connection, key=("day", "id"))
    keys = [[{"date": "2027-01-01"}, n] for n in range(3)]
    assert [name(cursor) for _, cursor in source(None)] == keys
    assert [cursor for _, cursor in source(keys[0])] == keys[1:]
    assert [cursor for _, cursor in rows_of(connection)(None)] == [0, 1, 2]


def test_each_read_sees_the_present_and_leaves_no_transaction(database, table):
    writer, reader = table("id INT", numbers(3)), database.connect()
    reader.execute(database.begin)
    reader.execute(ALL).fetchall()
    writer.execute("DELETE FROM t WHERE id = 0")
    writer.commit()
    found = []
    for row, _ in rows_of(reader, page_size=1)(None):
        assert not database.in_transaction(reader)
        found.append(row["id"])
        if row["id"] == 1:
            writer.execute("INSERT INTO t VALUES (9)")
            writer.commit()
    assert found == [1, 2, 9]


def test_the_job_s_open_writes_are_not_lost(database, table):
    connection = table("id INT, due INT", [(n, 1) for n in range(3)])
    items(rows_of(connection), work=lambda row: connection.execute(f"UPDATE t SET due = 0 WHERE id = {row['id']}"))
    assert database.connect().execute(f"{ALL} WHERE due = 1").fetchall() == []


def test_a_failed_query_leaves_the_connection_usable(database, table):
    connection = table("id INT", numbers(1))
    with pytest.raises(database.error, match="uid"):
        next(rows_of(connection, key="uid")(None))
    assert not database.in_transaction(connection)


def test_bad_arguments_are_refused_by_name(table):
    connection = table("id INT, weight REAL", [(1, 0.7)])
    for source, cursor, words in [
        (rows_of("postgresql://"), None, "DB-API connection"),
        (rows_of(connection, " "), None, "one SELECT"),
        (rows_of(connection, params="due"), None, "list or a dict"),
        (rows_of(connection, key="id; DROP TABLE t"), None, "Name columns"),
        (rows_of(connection, key='"id" --"'), None, "Name columns"),
        (rows_of(connection, key="t.id"), None, "Name columns"),
        (rows_of(connection, key=()), None, "Name columns"),
        (rows_of(connection, key="weight"), None, "floating point"),
        (rows_of(connection, page_size=0), None, "page_size of sql_rows is 0"),
        (rows_of(connection, paramstyle="dollar"), None, "one of: qmark"),
        (rows_of(OneStyle(connection, "", "")), None, "Give paramstyle="),
        (rows_of(connection), [1, 2], "did not make"),
        (rows_of(connection), {"page": "2"}, "did not make"),
    ]:
        with pytest.raises(SetupError, match=words):
            next(source(cursor))


def test_an_order_by_the_start_of_the_key_is_allowed_but_not_one_by_a_column_that_an_alias_hides(table):
    connection = table("day INT, id INT", [(2, 1), (1, 3), (1, 2)])
    assert ids(items(rows_of(connection, f"{ALL} ORDER BY day", key=("day", "id")))) == [2, 3, 1]
    with pytest.raises(SetupError, match="ORDER BY"):
        items(rows_of(connection, "SELECT id AS day, day AS id FROM t ORDER BY id", key="day"))


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("odd", [0, 2, 4])
def test_a_key_that_the_driver_alters_is_refused_wherever_it_stands(monkeypatch, odd, descending):
    monkeypatch.setitem(sqlite3.converters, "CENTS", lambda raw: round(Decimal(raw.decode()), 2))
    monkeypatch.setitem(sqlite3.adapters, (Decimal, sqlite3.PrepareProtocol), str)
    with closing(sqlite3.connect(":memory:", detect_types=sqlite3.PARSE_DECLTYPES)) as connection:
        connection.execute("CREATE TABLE t (price CENTS, id INT)")
        connection.executemany("INSERT INTO t VALUES (?, ?)", [(n + 0.499 * (n == odd), n) for n in range(5)])
        with pytest.raises(InvalidCursor, match="does not come back from Python exactly"):
            list(rows_of(connection, key=("price", "id"), descending=descending)(None))


def many(groups, size):
    connection = sqlite3.connect(":memory:")
    connection.execute("CREATE TABLE t (day INT, id INT)")
    connection.executemany("INSERT INTO t VALUES (?, ?)", ((day, n) for day in range(groups) for n in range(size)))
    connection.executescript("CREATE INDEX by_id ON t (id); CREATE INDEX by_day ON t (day, id)")
    return closing(connection)


@pytest.mark.parametrize("key", ["id", ("day", "id")])
def test_the_work_before_the_first_row_does_not_grow_with_the_result(stack, key):
    def steps_to_first_row(size):
        steps = []
        with many(1, size) as connection:
            connection.set_progress_handler(lambda: steps.append(1), 1_000)
            source = rows_of(connection, key=key)
            stack.define(lambda data, ctx: ctx.job.each_in(source, lambda row: None, limit=1).done, name=f"n{size}")
            assert stack.run_to_end(f"n{size}").done == 1
        return len(steps)

    assert steps_to_first_row(60_000) <= steps_to_first_row(12_000) + 1


def test_a_last_column_that_repeats_only_far_ahead_is_not_taken_for_a_row_that_moved():
    seen = []
    with many(2, 10_500) as connection:
        for row, _ in rows_of(connection, key=("day", "id"), page_size=3_500)(None):
            seen.append(row)
            connection.execute("DELETE FROM t WHERE day = :day AND id = :id", row)
    assert len(seen) == 21_000


@pytest.mark.parametrize(("last", "words"), [((0, 10_400), "in several rows"), ((1, None), "is NULL")])
def test_a_bad_key_far_ahead_is_refused_before_the_end(last, words):
    with many(1, 10_500) as connection:
        connection.executemany("INSERT INTO t VALUES (?, ?)", [last, (2, 20_000)])
        with pytest.raises(InvalidCursor, match=words):
            list(rows_of(connection, key=("day", "id"), page_size=3_500)(None))
