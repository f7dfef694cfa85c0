"""Loops and reads over tables in PostgreSQL: their order, their keys and their shapes."""

from datetime import UTC, datetime
from uuid import UUID

import pytest

from eachturn import App, Postgres, Table


@pytest.fixture
def table(stack):
    """Declares the table "t", and runs the SQL that makes it."""

    def table(sql, name="t", **options):
        tables = {"t": Table(name, database="main", **options)}
        stack.deploy_app(App(databases={"main": Postgres(secret_id="shop/db")}, tables=tables))
        stack.create_schema("main", sql)

    return table


@pytest.fixture
def loop(stack):
    """Defines the job "walk" as one loop over "t", and returns the rows that it meets."""

    def loop(filters=None, then=lambda ctx, row: None, **options):
        met = []

        @stack.define
        def walk(data, ctx):
            def meet(row):
                met.append(row)
                then(ctx, row)

            ctx.job.each("t", filters, meet, **options)

        return met

    return loop


def ids(rows):
    return [row["id"] for row in rows]


def numbered(count):
    return f"""
        CREATE TABLE t (id bigserial PRIMARY KEY, status text NOT NULL DEFAULT 'open');
        INSERT INTO t (status) SELECT 'open' FROM generate_series(1, {count});
    """


TIES_AND_NULLS = """
    CREATE TABLE t (id int PRIMARY KEY, at timestamptz);
    INSERT INTO t VALUES (1, NULL), (2, '2020-01-01 00:00:00.000002Z'), (3, '2020-01-01 00:00:00.000001Z'), (4, NULL),
        (5, '2020-01-01 00:00:00.000001Z'), (6, '2020-01-01 00:00:00.000001Z'), (7, '2019-01-01Z');
"""


@pytest.mark.parametrize("descending", [False, True])
def test_creation_order_resumes_within_ties_and_nulls(stack, table, loop, descending):
    table(TIES_AND_NULLS, created="at")
    met = loop(page_size=1, descending=descending)
    run = stack.run_to_end("walk")
    assert ids(met) == [7, 3, 5, 6, 2, 1, 4][:: -1 if descending else 1]
    assert run.steps[0].order == "created" + ", descending" * descending


def test_a_table_whose_creation_times_are_all_null_is_read(stack, table, loop):
    table(TIES_AND_NULLS + "UPDATE t SET at = NULL", created="at")
    met = loop(page_size=3)
    stack.run_to_end("walk")
    assert ids(met) == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("created", ["at", None])
def test_rows_created_during_the_loop_are_left_out(stack, table, loop, created):
    table(numbered(3) + "ALTER TABLE t ADD at timestamptz NOT NULL DEFAULT '2020-01-01Z'", created=created)
    met = loop(page_size=2)
    stack.fire("walk")
    stack.sql("main", "INSERT INTO t DEFAULT VALUES")
    stack.settle()
    assert ids(met) == [1, 2, 3]


@pytest.mark.parametrize("index", [None, "mixed"])
def test_an_index_with_nullable_columns_gives_each_row_once(stack, table, loop, index):
    table(
        """
        CREATE TABLE t (id serial PRIMARY KEY, org int NOT NULL DEFAULT 1, a int, b text);
        CREATE INDEX mixed ON t (org, a, b);
        INSERT INTO t (a, b) SELECT a, b FROM unnest('{2,NULL,1}'::int[]) a, unnest('{NULL,x,x}'::text[]) b;
        """,
        indexes=["mixed"],
    )
    met = loop({"org": 1}, page_size=2, index=index)
    stack.run_to_end("walk")
    assert ids(met) == ids(stack.sql("main", "SELECT id FROM t ORDER BY a, b, id"))


KEYS = {
    "integer": ("id bigint PRIMARY KEY", "n * n - 50"),
    "uuid": ("id uuid PRIMARY KEY", "md5(n::text)::uuid"),
    "text": ('id text COLLATE "en-x-icu" PRIMARY KEY', "(ARRAY['a', 'B', 'é', '#'])[n % 4 + 1] || n"),
    "char": ("id char(6) PRIMARY KEY", "n::text"),
    "numeric": ("id numeric(8, 2) PRIMARY KEY", "n / 4.0"),
    "long numeric": ("id numeric PRIMARY KEY", "n * 1e50 + 0.10"),
    "bytes": ("id bytea PRIMARY KEY", "decode(md5(n::text), 'hex')"),
    "three columns": (
        "a text, b date, id timestamptz, PRIMARY KEY (a, b, id)",
        "'x#' || n % 2, date '2020-01-01' + n % 3, timestamptz '2020-01-01Z' + n * interval '1 microsecond'",
    ),
}


@pytest.fixture(params=KEYS)
def keyed(request, table):
    columns, values = KEYS[request.param]
    table(f"CREATE TABLE t ({columns}); INSERT INTO t SELECT {values} FROM generate_series(1, 12) n")


def test_lanes_meet_each_row_once_whatever_the_key(stack, keyed, loop):
    met = loop(lanes=3, page_size=3)
    assert stack.run_to_end("walk").summary == "12 done, 0 failed"
    assert len(set(ids(met))) == len(met) == 12


def test_a_failed_row_is_found_again_by_its_uid_and_by_a_retry(stack, keyed, loop):
    met = loop(then=lambda ctx, row: 1 / (len(met) != 5), page_size=5)
    run = stack.run_to_end("walk")
    assert run.summary == "11 done, 1 failed"
    stack.retry_failed("walk")
    stack.settle()
    stack.advance(60)
    stack.run_now("walk", rows=[stack.status("walk", run=run.run).failures[0].uid, "no such#key#here"])
    stack.settle()
    assert met[12:] == [met[4], met[4]]


def test_lanes_keep_their_ranges_when_the_table_changes(stack, table, loop):
    table("CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t SELECT generate_series(1, 12)")
    met = loop(lanes=3, page_size=2)
    stack.fire("walk")
    stack.take_turn()
    stack.sql("main", "INSERT INTO t SELECT generate_series(13, 24)")
    stack.settle()
    assert sorted(ids(met)) == list(range(1, 25))


@pytest.mark.parametrize("count", [0, 1, 2])
def test_there_may_be_more_lanes_than_rows(stack, table, loop, count):
    table(numbered(count))
    met = loop(lanes=4)
    assert stack.run_to_end("walk").status == "completed"
    assert sorted(ids(met)) == list(range(1, count + 1))


def test_a_filter_that_no_index_serves_is_read_in_parts_and_warned_of(stack, table, loop):
    table(numbered(100_010) + "UPDATE t SET status = 'rare' WHERE id IN (7, 100000, 100005); ANALYZE t")
    met = loop({"status": "rare"}, columns=["id"])
    run = stack.run_to_end("walk")
    assert met == [{"id": 7}, {"id": 100_000}, {"id": 100_005}]
    (warning,) = run.warnings
    assert warning.startswith("No index serves the loop over the table 't'.")

    stack.sql("main", warning.partition("Add an index: ")[2].replace("CONCURRENTLY", ""))
    stack.advance(60)
    run = stack.run_to_end("walk")
    assert (run.done, list(run.warnings)) == (3, [])


def test_the_total_is_known_after_the_first_page(stack, table, loop):
    table(numbered(9) + "UPDATE t SET status = 'paid' WHERE id > 7")
    loop({"status": "open"}, page_size=2)
    stack.fire("walk")
    assert stack.run("walk").steps[0].measure.size == 7


@pytest.mark.parametrize("name", ["Bill ing.In%voice:s", '"Bill ing"."In%voice:s"'])
def test_names_are_never_read_as_sql(stack, table, loop, name):
    table(
        """
        CREATE SCHEMA "Bill ing";
        CREATE TABLE "Bill ing"."In%voice:s" (
            "Id" int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, "order" text, "a""; %s --" text);
        INSERT INTO "Bill ing"."In%voice:s" VALUES (DEFAULT, 'x', """
        + "'''; --'), (DEFAULT, 'y', '')",
        name,
        created="order",
    )
    met = loop({'a"; %s --': "'; --"}, columns=['a"; %s --'], lanes=2)
    stack.run_to_end("walk")
    assert met == [{"Id": 1, 'a"; %s --': "'; --"}]


@pytest.mark.parametrize(
    ("sql", "said"),
    [
        ("CREATE VIEW t AS SELECT 1 AS id", "is a view"),
        (numbered(1) + "ALTER TABLE t ADD wait interval DEFAULT '9999999 y'", "Leave its column out with columns="),
        ("CREATE TABLE t (id int UNIQUE)", "has no primary key"),
        ('CREATE TABLE "T" (id int PRIMARY KEY)', "has no table 't'"),
        ("CREATE TABLE t (id int PRIMARY KEY)", "has no column 'status'. Name one that it has: id."),
    ],
)
def test_a_table_that_cannot_be_paged_fails_no_row(stack, table, loop, sql, said):
    table(sql)
    loop({"status": "open"})
    run = stack.fire("walk")
    assert said in run.error.message
    assert run.failed == 0


def test_a_warm_function_follows_a_migration(stack, table, loop):
    table(numbered(4))
    filters = {}
    met = loop(filters, page_size=2)
    stack.fire("walk")
    stack.create_schema(
        "main", "CREATE TYPE mood AS ENUM ('ok'); ALTER TABLE t DROP status, ADD moods mood[] DEFAULT '{ok}'"
    )
    stack.settle()
    assert met[-1] == {"id": 4, "moods": ["ok"]}

    stack.create_schema("main", "ALTER TABLE t ADD due date; UPDATE t SET due = '2030-01-01' WHERE id < 3")
    filters["due"] = {"gt": "2029-12-31"}
    stack.advance(60)
    assert stack.run_to_end("walk").done == 2

    stack.create_schema("main", "ALTER TYPE mood ADD VALUE 'sad'")
    stack.sql("main", "UPDATE t SET moods = '{sad}' WHERE id = 2")
    filters["moods"] = {"contains": "sad"}
    stack.advance(60)
    assert stack.run_to_end("walk").done == 1


def test_a_warm_function_sees_that_the_column_it_pages_by_may_now_be_null(stack, table, loop):
    table(numbered(2) + "ALTER TABLE t ADD at timestamptz NOT NULL DEFAULT now()", created="at")
    loop()
    assert stack.run_to_end("walk").done == 2
    stack.create_schema("main", "ALTER TABLE t ALTER at DROP NOT NULL; INSERT INTO t (at) VALUES (NULL)")
    stack.advance(60)
    assert stack.run_to_end("walk").done == 3


ODD_DATES = """
    CREATE TABLE t (id int PRIMARY KEY, at timestamptz, due date, copy date, days date[], closes time, span tsrange);
    INSERT INTO t (id, at, due) VALUES (1, '-infinity', '0044-03-15 BC'), (2, '2030-01-01Z', '2030-01-01'),
        (3, '20300-01-01Z', '20300-01-01'), (4, 'infinity', 'infinity'), (5, 'infinity', '-infinity');
    UPDATE t SET days = ARRAY[due], closes = '24:00', span = '[2030-01-01,infinity)';
"""


@pytest.mark.parametrize(
    ("filters", "wanted"),
    [
        (None, [1, 2, 3, 4, 5]),
        ({"due": {"gt": "2029-01-01"}}, [2, 3, 4]),
        ({"due": {"lte": "2030-01-01"}}, [1, 2, 5]),
        ({"due": "infinity"}, [4]),
    ],
)
def test_a_date_that_python_cannot_hold_is_text_that_pages_filters_and_is_written_back(
    stack, table, loop, filters, wanted
):
    table(ODD_DATES, created="at")
    met = loop(filters, lambda ctx, row: ctx.sdk.update("t", row, {"copy": row["due"]}), page_size=1, fresh=True)
    assert (stack.run_to_end("walk").failed, ids(met)) == (0, wanted)
    assert ids(stack.sql("main", "SELECT id FROM t WHERE copy = due ORDER BY id")) == wanted
    assert stack.rows("t")[3].due == "infinity"
    assert all(row["days"] == [row["due"]] and row["closes"] == "24:00:00" for row in met)


def test_a_try_and_a_retry_of_a_loop_with_lanes_see_every_range(stack, table, loop):
    table(numbered(6))
    broken = {1, 6}
    met = loop(then=lambda ctx, row: 1 / (row["id"] not in broken), lanes=3)
    assert stack.run_to_end("walk").failed == 2
    broken.clear()
    stack.retry_failed("walk")
    stack.settle()
    stack.try_job("walk")
    assert (sorted(ids(met[6:8])), ids(met[8:])) == ([1, 6], [1, 2, 3, 4, 5, 6])


def test_a_partitioned_table_is_read_as_one(stack, table, loop):
    table("""
        CREATE TABLE t (id int, at timestamp, PRIMARY KEY (id, at)) PARTITION BY RANGE (id);
        CREATE TABLE low PARTITION OF t FOR VALUES FROM (0) TO (3);
        CREATE TABLE high PARTITION OF t DEFAULT;
        INSERT INTO t SELECT generate_series(1, 5), '2020-01-01 10:00';
    """)
    met = loop({"at": {"lt": datetime(2020, 1, 1, 10, 1, tzinfo=UTC)}}, page_size=2)
    stack.run_to_end("walk")
    assert ids(met) == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("kind", "ours", "theirs"), [("int", 7, 8), ("uuid", UUID(int=7), UUID(int=8)), ("citext", "a", "A")]
)
def test_a_job_reaches_only_its_organisation_and_its_fixed_values(stack, table, kind, ours, theirs):
    table(
        f"""
        CREATE EXTENSION citext;
        CREATE TABLE t (id int PRIMARY KEY, org {kind}, deleted_at date);
        INSERT INTO t VALUES (1, '{ours}', NULL), (2, '{theirs}', NULL), (3, '{ours}', '2020-01-01');
        """,
        org_column="org",
        fixed={"deleted_at": None},
    )
    seen = []

    @stack.define
    def look(data, ctx):
        seen.extend([ids(ctx.sdk.read_list("t")), [bool(ctx.sdk.read("t", n)) for n in (1, 2, 3)]])

    stack.run_to_end("look", org=str(ours))
    assert seen == [[1], [True, False, False]]


def test_a_fresh_loop_skips_a_row_that_has_left_the_filter(stack, table, loop):
    table(numbered(3))
    met = loop(
        {"status": "open"}, lambda ctx, row: stack.sql("main", "UPDATE t SET status = 'paid' WHERE id = 2"), fresh=True
    )
    stack.run_to_end("walk")
    assert ids(met) == [1, 3]


def test_threads_read_side_by_side(stack, table, loop):
    table(numbered(20))
    read = []
    loop(then=lambda ctx, row: read.append(ctx.sdk.read("t", row)), concurrency=4)
    stack.run_to_end("walk")
    assert sorted(ids(read)) == list(range(1, 21))


def test_a_turn_takes_one_query_for_the_tables_shape_and_one_for_its_page(stack, table, loop):
    table(numbered(6))
    loop(page_size=2)
    stack.fire("walk")
    before = len(stack.calls)
    stack.take_turn()
    assert len([call for call in stack.calls[before:] if call.service == "postgres"]) == 2
