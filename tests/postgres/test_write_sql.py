"""`sdk.write_sql`: exactly once, in one transaction, and whose fault a failure is."""

from contextlib import suppress
from datetime import timedelta
from decimal import Decimal
from threading import Barrier, Event

import psycopg
import pytest
from billing import DUE, PAID, POST, Customer, Entry, attempt, define_billing, deploy, post_and_mark_paid, posted
from sqlalchemy import insert, select, text
from sqlalchemy.exc import IntegrityError, NoResultFound

from eachturn import EachturnError, NotMade
from eachturn.enumerators import sequence


@pytest.fixture(autouse=True)
def shop(stack):
    deploy(stack)


def post(session, customer=1):
    session.execute(text(POST), {"id": customer})


def test_a_billing_job_is_crash_safe(stack):
    def bill(sdk, row):
        entry = sdk.write_sql("main", lambda session: post_and_mark_paid(session, row))
        sdk.once("receipt", lambda: entry)

    define_billing(stack, bill, limit=1)
    stack.assert_crash_safe("bill", deterministic=True, sdk_only=True)


@pytest.mark.parametrize("fault", ["kill_before", "kill_after", "lose_answer"])
def test_a_write_is_made_once_and_gives_its_result_whatever_happens_to_its_commit(stack, fault):
    results = {}

    def bill(sdk, row):
        results[row["id"]] = sdk.write_sql("main", lambda session: post_and_mark_paid(session, row))

    define_billing(stack, bill)
    struck = getattr(stack.faults, fault)(2, operation="commit")
    assert stack.run_to_end("bill").status == "completed"
    assert len(struck.hits) == 1
    assert posted(stack) == [1, 2, 3]
    assert results == {row["customer_id"]: row["id"] for row in stack.sql("main", "SELECT * FROM ledger")}


def test_a_statement_gives_its_rows_or_their_count(stack):
    seen = []

    def write(sdk):
        seen.append(sdk.write_sql("main", "UPDATE customers SET balance = :to WHERE id > 1", {"to": Decimal("1.5")}))
        seen.append(sdk.write_sql("main", POST, [{"id": 1}, {"id": 2}]))
        seen.append(sdk.write_sql("main", insert(Entry).values(customer_id=3, amount=1).returning(Entry)))
        seen.append(sdk.write_sql("main", lambda session: session.execute(text(PAID), {"id": 1})))
        seen.append(sdk.write_sql("main", lambda session: session.get(Customer, 2).balance))
        seen.append(sdk.write_sql("main", POST, []))

    assert attempt(stack, write).error is None
    assert seen == [2, 2, [{"id": 3, "customer_id": 3, "amount": 1}], 1, Decimal("1.50"), 0]


def test_equal_writes_are_each_made_but_one_with_a_key_only_by_the_first_run(stack):
    def write(sdk):
        sdk.write_sql("main", post)
        sdk.write_sql("main", post)
        return sdk.write_sql("main", f"{POST} RETURNING id", {"id": 2}, key="2027-01")

    assert attempt(stack, write).result == attempt(stack, write).result == [{"id": 3}]
    assert posted(stack) == [1, 1, 1, 1, 2]


def test_the_functions_own_commit_does_not_end_the_transaction(stack):
    def half(session):
        post(session)
        session.commit()
        raise ValueError("the other half")

    assert attempt(stack, lambda sdk: sdk.write_sql("main", half)).error.message == "the other half"
    assert posted(stack) == []


def test_a_sessions_savepoint_takes_no_round_trip_of_its_own(stack, monkeypatch):
    sent, execute = [], psycopg.Cursor.execute

    def noting(cursor, query, *arguments, **options):
        sent.append(str(query))
        return execute(cursor, query, *arguments, **options)

    def post_unflushed(session):
        session.add(Entry(customer_id=1, amount=1))

    monkeypatch.setattr(psycopg.Cursor, "execute", noting)
    attempt(stack, lambda sdk: sdk.write_sql("main", post_unflushed))
    assert len(posted(stack)) == 1
    assert [query for query in sent if query.startswith(("SAVEPOINT", "RELEASE"))] == []


def test_the_functions_own_rollback_keeps_the_marker(stack):
    def second_thoughts(session):
        post(session, 1)
        with suppress(IntegrityError):
            post(session, 99)
        session.rollback()
        post(session, 2)

    for _ in range(2):
        assert attempt(stack, lambda sdk: sdk.write_sql("main", second_thoughts, key="k")).error is None
    assert posted(stack) == [2]


@pytest.mark.parametrize(
    "end",
    [
        lambda session: session.execute(text("/* done */ commit")),
        lambda session: session.connection().exec_driver_sql("SELECT 1; ROLLBACK"),
        lambda session: session.connection().commit(),
        lambda session: session.connection().rollback(),
        lambda session: session.connection().connection.commit(),
    ],
)
def test_ending_the_transaction_behind_the_sessions_back_is_refused(stack, end):
    def split(session):
        post(session)
        end(session)
        post(session)

    assert "commits or rolls back" in attempt(stack, lambda sdk: sdk.write_sql("main", split, key="k")).error.message
    assert posted(stack) == []
    attempt(stack, lambda sdk: sdk.write_sql("main", post, key="k"))
    assert posted(stack) == [1]


def test_a_row_that_ran_out_of_time_before_its_commit_is_not_finished_once_it_has_left_the_query(stack):
    slow = [True]

    def bill(sdk, row):
        sdk.write_sql("main", lambda session: (slow and stack.advance(60)) or post(session))

    define_billing(stack, bill, limit=1)
    assert stack.run_to_end("bill").status == "partial"
    slow.clear()
    stack.sql("main", PAID, {"id": 1})
    assert retry(stack).steps[0].passed_over == {"not_in_source": 1}
    assert posted(stack) == []


@pytest.mark.parametrize("write", [post, lambda session, id: post_and_mark_paid(session, {"id": id})])
def test_a_database_error_that_is_swallowed_without_a_rollback_still_fails_the_row(stack, write):
    def careless(session, row):
        post(session, row["id"])
        with suppress(IntegrityError):
            write(session, 99 if row["id"] == 2 else row["id"])

    define_billing(stack, lambda sdk, row: sdk.write_sql("main", lambda session: careless(session, row)))
    assert "foreign key violation" in stack.run_to_end("bill").failures[0].message
    assert posted(stack) == [1, 1, 3, 3]


@pytest.mark.parametrize(
    "call",
    [
        lambda sdk, made: sdk.once("charge", lambda: made.append(1)),
        lambda sdk, made: made.append(sdk.read_sql("main", DUE)),
        lambda sdk, made: made.append(sdk.write_sql("main", post)),
        lambda sdk, made: made.append(sdk.now()),
    ],
)
def test_no_call_is_made_while_the_transaction_is_open(stack, call):
    made = []

    def inside(session, sdk):
        post(session)
        with suppress(Exception):
            call(sdk, made)

    answer = attempt(stack, lambda sdk: sdk.write_sql("main", lambda session: inside(session, sdk)))
    assert "while its transaction was open" in answer.error.message
    assert made == posted(stack) == []


@pytest.mark.parametrize(
    "around",
    [
        lambda sdk, fn: sdk.with_transaction(fn),
        lambda sdk, fn: sdk.with_idempotency("k", fn),
        lambda sdk, fn: sdk.once("call", fn),
    ],
)
def test_it_is_refused_inside_a_transaction_a_block_or_a_call(stack, around):
    assert attempt(stack, lambda sdk: around(sdk, lambda: sdk.write_sql("main", post))).error is not None
    assert posted(stack) == []


@pytest.mark.parametrize("result", [lambda session: session.get(Customer, 1), lambda _: "x" * 300_001])
def test_a_result_that_cannot_be_stored_is_refused_before_the_commit(stack, result):
    answer = attempt(stack, lambda sdk: sdk.write_sql("main", lambda session: post(session) or result(session)))
    assert "Return an id or a small dict" in answer.error.message
    assert posted(stack) == []


def test_a_dry_try_rolls_it_back_and_lists_it(stack):
    results = []

    def bill(sdk, row):
        results.append(sdk.write_sql("main", f"{PAID} RETURNING status", {"id": row["id"]}, name="pay"))

    define_billing(stack, bill, limit=1)
    (write,) = stack.try_job("bill").writes
    assert results == [[{"status": "paid"}]]
    assert (write.action, write.table, write.key) == ("sql", "main", {"row": "1", "name": "pay"})
    assert write["values"]["statements"][0]["params"] == {"id": 1}
    assert len(stack.sql("main", DUE)) == 3


@pytest.mark.parametrize(
    ("failing", "error"),
    [
        (lambda session: post(session, 9), EachturnError),
        (lambda session: session.scalars(select(Customer.id).where(Customer.id == 9)).one(), NoResultFound),
    ],
)
def test_a_replay_gets_the_error_that_the_row_went_on_from(stack, failing, error):
    caught = []

    def bill(sdk, row):
        try:
            sdk.write_sql("main", failing)
        except error as raised:
            caught.append((type(raised), str(raised)))
            sdk.once("complain", lambda: stack.sql("main", "UPDATE customers SET id = 9 WHERE id = 3"))

    define_billing(stack, bill, limit=1)
    stack.faults.kill_after(service="once")
    stack.run_to_end("bill")
    assert caught == [caught[0]] * 2
    assert posted(stack) == []


def test_a_broken_constraint_fails_its_row_and_a_retry_makes_the_write(stack):
    stack.sql("main", "UPDATE customers SET balance = 1 WHERE id = 2")

    def debit(session, row):
        post(session, row["id"])
        session.get(Customer, row["id"]).balance -= 5

    define_billing(stack, lambda sdk, row: sdk.write_sql("main", lambda session: debit(session, row)))
    assert stack.run_to_end("bill").status == "partial"
    assert posted(stack) == [1, 3]
    stack.sql("main", "UPDATE customers SET balance = 5 WHERE id = 2")
    stack.retry_failed("bill")
    stack.settle()
    assert posted(stack) == [1, 2, 3]


@pytest.mark.parametrize("sqlstate", ["40P01", "40001"])
def test_a_deadlock_or_a_serialization_failure_is_tried_again(stack, sqlstate):
    tries = []

    def unlucky(session):
        session.add(Entry(customer_id=1, amount=5))
        session.commit()
        tries.append(1)
        if len(tries) < 3:
            session.execute(text(f"DO $$ BEGIN RAISE SQLSTATE '{sqlstate}'; END $$"))

    assert attempt(stack, lambda sdk: sdk.write_sql("main", unlucky)).error is None
    assert (len(tries), posted(stack)) == (3, [1])


@pytest.mark.parametrize("write", [post, lambda session, id: post_and_mark_paid(session, {"id": id})])
def test_a_missing_table_fails_the_turn_before_another_customer_is_charged(stack, write):
    charged = []

    def own_error(session, row):
        try:
            write(session, row["id"])
        except Exception as error:
            raise ValueError("could not post") from error

    def bill(sdk, row):
        sdk.once("charge", lambda: charged.append(row["id"]))
        with suppress(Exception):
            sdk.write_sql("main", lambda session: own_error(session, row))

    define_billing(stack, bill)
    stack.sql("main", "ALTER TABLE ledger RENAME TO away")
    stack.fire("bill")
    stack.run_until(timedelta(minutes=3))
    assert charged == [1]
    assert stack.run("bill").steps[0].failed == 0
    stack.sql("main", "ALTER TABLE away RENAME TO ledger")
    stack.settle()
    assert charged == posted(stack) == [1, 2, 3]


def test_on_threads_a_row_that_has_begun_makes_no_charge_once_the_database_has_failed(stack):
    charged, both, failed = [], Barrier(2, timeout=10), Event()

    def bill(sdk, row):
        sdk.write_sql("main", "UPDATE customers SET balance = 0 WHERE id = :id", {"id": row["id"]})
        both.wait()
        try:
            if row["id"] == 1:
                sdk.write_sql("main", "DELETE FROM missing")
        finally:
            if row["id"] == 1:
                failed.set()
        failed.wait(10)
        sdk.once("charge", lambda: charged.append(row["id"]))

    define_billing(stack, bill, concurrency=2)
    stack.fire("bill")
    run = stack.run("bill")
    assert (run.status, run.steps[0].failed, charged) == ("retrying", 0, [])


class Card:
    """Declines each charge until it is mended."""

    def __init__(self):
        self.works, self.charges = False, []

    def charge(self, sdk, *details):
        def call():
            if not self.works:
                raise NotMade("declined")
            self.charges.append(details)

        sdk.once("charge", call)


def retry(stack):
    stack.retry_failed("bill")
    stack.settle()
    return stack.runs("bill")[-1]


def test_a_failed_row_that_its_own_write_took_out_of_the_query_is_finished_from_its_history(stack):
    card = Card()

    def bill(sdk, row):
        due = sdk.read_sql("main", DUE + " AND id = :id", {"id": row["id"]})
        entry = sdk.write_sql("main", lambda session: post_and_mark_paid(session, row))
        card.charge(sdk, row["email"], due[0]["balance"], entry)

    define_billing(stack, bill, limit=2)
    assert stack.run_to_end("bill").status == "partial"
    assert retry(stack).status == "partial"
    card.works = True
    assert len(stack.retry_failed("bill", dry=True).calls) == 2
    run = retry(stack)
    assert run.status == "completed"
    assert "as they were first read" in " ".join(run.warnings)
    assert card.charges == [("c1@example.com", 10, 1), ("c2@example.com", 10, 2)]
    assert posted(stack) == [1, 2]


@pytest.mark.parametrize("fault", ["kill_before", "kill_after"])
def test_a_retry_from_a_history_survives_a_kill(stack, fault):
    fails = [True]

    def bill(sdk, row):
        sdk.write_sql("main", PAID, {"id": row["id"]})
        assert not fails
        sdk.write_sql("main", POST, {"id": row["id"]})

    define_billing(stack, bill)
    stack.run_to_end("bill")
    fails.clear()
    getattr(stack.faults, fault)(2, operation="commit")
    run = retry(stack)
    assert (run.status, run.steps[0].done, posted(stack)) == ("completed", 3, [1, 2, 3])


def test_a_failed_row_that_had_made_a_call_is_finished_though_a_webhook_took_it_out_of_the_query(stack):
    charged = []

    def bill(sdk, row):
        if row["id"] == 1:
            sdk.once("charge", lambda: charged.append(row["id"]))
        sdk.write_sql("main", POST, {"id": row["id"]})

    define_billing(stack, bill, limit=2)
    stack.sql("main", "ALTER TABLE ledger ADD CONSTRAINT closed CHECK (amount < 0)")
    stack.run_to_end("bill")
    stack.sql("main", "ALTER TABLE ledger DROP CONSTRAINT closed")
    stack.sql("main", "UPDATE customers SET status = 'paid'")
    assert retry(stack).steps[0].passed_over == {"not_in_source": 1}
    assert charged == posted(stack) == [1]


def test_a_retry_takes_what_was_mended_where_the_query_still_gives_the_row(stack):
    card = Card()

    def bill(sdk, row):
        sdk.write_sql("main", POST, {"id": row["id"]})
        card.charge(sdk, row["email"])

    define_billing(stack, bill, limit=1)
    stack.run_to_end("bill")
    stack.sql("main", """UPDATE customers SET "emailAddress" = 'new@example.com'""")
    card.works = True
    assert "what it wrote is not hidden" in " ".join(retry(stack).warnings)
    assert (card.charges, posted(stack)) == ([("new@example.com",)], [1])


def test_a_mended_row_goes_on_to_another_statement_though_neither_has_a_name(stack):
    card = Card()

    def bill(sdk, row):
        sdk.write_sql("main", POST, {"id": row["id"]})
        card.charge(sdk, row["email"])
        sdk.write_sql("main", PAID, {"id": row["id"]})

    define_billing(stack, bill, limit=1)
    stack.run_to_end("bill")
    stack.sql("main", """UPDATE customers SET "emailAddress" = 'new@example.com'""")
    card.works = True
    assert (retry(stack).status, posted(stack)) == ("completed", [1])
    assert stack.sql("main", "SELECT id FROM customers WHERE status = 'paid'") == [{"id": 1}]


def test_a_name_tells_a_write_from_one_that_the_retry_skips(stack):
    card = Card()

    def bill(sdk, row):
        if card.works:
            sdk.write_sql("main", lambda session: post(session, 2), name="fee")
        sdk.write_sql("main", post, name="post")
        card.charge(sdk)

    define_billing(stack, bill, limit=1)
    stack.run_to_end("bill")
    card.works = True
    assert retry(stack).status == "completed"
    assert posted(stack) == [1, 2]


@pytest.mark.parametrize("leaving", [PAID, "DELETE FROM customers WHERE id = :id"])
def test_a_tables_row_that_its_own_sql_took_out_of_the_filter_is_still_charged(stack, leaving):
    card = Card()

    @stack.define
    def bill(data, ctx):
        def one(row):
            ctx.sdk.write_sql("main", leaving, {"id": row["id"]})
            card.charge(ctx.sdk, row["id"])

        ctx.job.each("customers", {"status": "due"}, one, limit=1)

    assert stack.run_to_end("bill").status == "partial"
    card.works = True
    assert retry(stack).status == "completed"
    assert card.charges == [(1,)]


def test_a_tables_row_goes_on_from_its_own_sql_and_not_from_another_writers(stack):
    @stack.define
    def bill(data, ctx):
        def one(row):
            if row["id"] == 1:
                stack.sql("main", PAID, {"id": 2})
            ctx.sdk.write_sql("main", "UPDATE customers SET status = 'billing' WHERE id = :id", {"id": row["id"]})
            ctx.sdk.update("customers", row["id"], {"status": "billed"})

        ctx.job.each("customers", {"status": "due"}, one)

    stack.run_to_end("bill")
    assert [row["status"] for row in stack.sql("main", "SELECT * FROM customers ORDER BY id")] == [
        "billed",
        "paid",
        "billed",
    ]


def test_the_handlers_own_writes_are_made_once_and_its_reads_stand_after_a_kill(stack):
    reported = []

    @stack.define
    def bill(data, ctx):
        opening = ctx.sdk.write_sql("main", f"{POST} RETURNING id", {"id": 1})
        ctx.job.each_in(lambda cursor: sequence([1, 2, 3], cursor=cursor), lambda _: None, page_size=1)
        due = ctx.sdk.read_sql("main", DUE)
        ctx.sdk.write_sql("main", "UPDATE customers SET status = 'paid'")
        ctx.sdk.once("report", lambda: reported.append((opening, len(due))))

    stack.faults.kill_after(2, operation="commit")
    assert stack.run_to_end("bill").status == "completed"
    assert (reported, posted(stack)) == ([([{"id": 1}], 3)], [1])


@pytest.mark.parametrize("concurrency", [1, 2])
def test_an_outage_fails_no_row_and_charges_no_more_than_the_rows_in_flight(stack, concurrency):
    stack.sql("main", "INSERT INTO customers SELECT n, 'x', 'due', 'basic', 1 FROM generate_series(4, 6) n")
    charged = []

    def bill(sdk, row):
        sdk.once("charge", lambda: charged.append(row["id"]))
        sdk.write_sql("main", lambda session: post_and_mark_paid(session, row))

    define_billing(stack, bill, concurrency=concurrency)
    stack.faults.fail_to_connect(operation="write", times=None)
    stack.fire("bill")
    stack.run_until(timedelta(minutes=5))
    assert 0 < len(charged) <= concurrency
    stack.faults.clear()
    stack.settle()
    assert stack.run("bill").status == "completed"
    assert sorted(charged) == posted(stack) == [1, 2, 3, 4, 5, 6]


def test_the_row_that_was_kept_for_a_retry_is_erased_once_it_is_dismissed(stack):
    def bill(sdk, row):
        sdk.write_sql("main", PAID, {"id": row["id"]})
        raise ValueError("no")

    define_billing(stack, bill, limit=1)
    stack.run_to_end("bill")
    assert "c1@example.com" in str([item for item in stack.log() if item.pk.startswith("failed#")])
    stack.invoke({"action": "dismiss", "job": "bill", "why": "done by hand"})
    stack.settle()
    assert "c1@example.com" not in str([item for item in stack.log() if item.pk.startswith("failed#")])


def test_a_result_that_was_erased_is_not_taken_for_a_write_to_make(stack):
    define_billing(stack, lambda sdk, row: sdk.write_sql("main", POST, {"id": row["id"]}, key="k"), limit=1)
    stack.run_to_end("bill")
    stack.invoke({"action": "forget", "term": "1"})
    assert stack.run_to_end("bill").failures[0].code == "RESULT_FORGOTTEN"
    assert posted(stack) == [1]


def markers(stack):
    return stack.sql("main", "SELECT key, result, row_hash FROM eachturn_markers ORDER BY key")


def test_the_keys_of_its_markers_never_change(stack, monkeypatch):
    monkeypatch.setattr("uuid6.uuid7", lambda: "00000000-0000-7000-8000-000000000001")

    def bill(sdk, row):
        sdk.write_sql("main", post)
        sdk.write_sql("main", post)
        sdk.write_sql("main", POST, {"id": 1})
        sdk.write_sql("main", post, name="ledger")
        sdk.write_sql("main", post, name="ledger", key="2027-01")

    define_billing(stack, bill, limit=1)
    assert stack.run_to_end("bill").status == "completed"
    assert [marker["key"][:16] for marker in markers(stack)] == [
        "0be0fec30d3c4aba",
        "17ae519504221151",
        "a67126b2db705a9f",
        "ba08e8248376a71f",
        "eba0b23075658182",
    ]


def test_the_markers_that_outlive_their_run_never_change(stack):
    def bill(sdk, row):
        sdk.with_idempotency("bill:1", lambda: sdk.update("customers", 1, {"status": "paid"}))
        sdk.write_sql("main", lambda session: {"entry": 7}, key="2027-01")

    define_billing(stack, bill, limit=1)
    assert stack.run_to_end("bill").status == "completed"
    stored = markers(stack)
    assert [(marker["key"], marker["row_hash"][:16]) for marker in stored] == [
        ("03d33d5a12c932c140ad843fe964fecac5e6a30ec32ef32d2bc9a0f11dce799b.0", "524b17213048ae0e"),
        ("ba9c48aff06d66cb428b442aa4bd261bcacef02a00ba7d1e85438b8825e52473", "524b17213048ae0e"),
    ]
    assert [marker["result"] for marker in stored if "." not in marker["key"]] == ['{"entry":7}']


@pytest.mark.parametrize("setting", ["search_path = pg_catalog", "ROLE pg_monitor", "TIME ZONE 'Asia/Tokyo'"])
def test_a_setting_that_a_stored_function_makes_does_not_reach_the_next_statement(stack, setting):
    stack.create_schema("main", f"CREATE FUNCTION stray() RETURNS int LANGUAGE sql AS $$ SET {setting}; SELECT 1 $$")
    stack.create_schema("main", "ALTER DEFAULT PRIVILEGES GRANT ALL ON TABLES TO PUBLIC")
    settings = "SELECT current_user::text, current_setting('search_path') AS path, current_setting('TimeZone') AS zone"
    seen = []

    def write(sdk):
        seen.append(sdk.read_sql("main", settings))
        for call in (sdk.read_sql, sdk.write_sql):
            call("main", "SELECT stray()")
            seen.append(sdk.read_sql("main", settings))

    assert attempt(stack, write).error is None
    assert seen == [seen[0]] * 3


def test_an_error_that_follows_the_commit_in_its_round_trip_does_not_refuse_the_write(stack, monkeypatch):
    # This stands for a cancel request that arrives just after the COMMIT, which no test can time.
    monkeypatch.setattr("eachturn._databases.lease.PooledConnection._resets", ("SELECT 1 / 0",))
    tried = attempt(stack, lambda sdk: sdk.write_sql("main", POST, {"id": 1}))
    assert (tried.error, tried.result, posted(stack)) == (None, 1, [1])
