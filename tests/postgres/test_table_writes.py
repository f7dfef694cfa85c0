"""What is particular to writing rows in PostgreSQL. tests/tables has what both kinds of table share."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import pytest

from eachturn import REMOVE, Add, App, ConditionFailed, InvalidTransaction, Postgres, Table

SCHEMA = """
CREATE TABLE accounts (
    id int PRIMARY KEY, org text DEFAULT 'a', status text NOT NULL DEFAULT 'due', note text,
    balance numeric(8, 2) CHECK (balance < 1000));
INSERT INTO accounts (id, balance) VALUES (1, 0);
CREATE TABLE invoices (
    id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, net numeric(8, 2), status text DEFAULT '100% :new',
    gross numeric GENERATED ALWAYS AS (net * 2) STORED, token uuid DEFAULT gen_random_uuid());
CREATE TABLE lines (id serial PRIMARY KEY, invoice_id bigint NOT NULL REFERENCES invoices);
CREATE TABLE rails (id uuid PRIMARY KEY, created_at timestamp(6) NOT NULL, updated_at timestamp(6) NOT NULL);
CREATE TABLE "Odd %(name)s" ("the :key" text PRIMARY KEY, "a""; --%s" text, doc jsonb, tags text[], at timestamptz(0));
"""
SHOUT = """
CREATE FUNCTION shout() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN NEW.status = upper(NEW.status); NEW.note = concat(OLD.note, '!'); RETURN NEW; END $$;
CREATE TRIGGER shout BEFORE UPDATE ON accounts FOR EACH ROW EXECUTE FUNCTION shout();
"""
BREAKS = ["kill_before", "kill_after", "lose_answer"]


@pytest.fixture(autouse=True)
def shop(stack):
    tables = {name: Table(name, database="main") for name in ("invoices", "lines", "rails")}
    tables["accounts"] = Table("accounts", database="main", org_column="org")
    tables["first"] = Table("accounts", database="main", fixed={"org": "a"})
    tables["odd"] = Table("Odd %(name)s", database="main")
    tables["elsewhere"] = Table("accounts", database="other")
    stack.deploy_app(App(databases={name: Postgres(secret_id=name) for name in ("main", "other")}, tables=tables))
    stack.create_schema("main", SCHEMA)


def each_account(stack, fn, filters=None):
    @stack.define
    def job(data, ctx):
        ctx.job.each("accounts", filters or {}, lambda account: fn(ctx.sdk, account))


def tried(stack, fn, *, live=True):
    @stack.define
    def job(data, ctx):
        return fn(ctx.sdk)

    return stack.try_job("job", live=live)


def retried(stack, run):
    answer = stack.retry_failed("job", run=run.run)
    stack.settle()
    return stack.run("job", answer.run)


def column(stack, name, table="accounts"):
    return [row[name] for row in stack.rows(table)]


def commits(stack):
    return [call.operation for call in stack.calls if call.service == "postgres"].count("commit")


@pytest.mark.parametrize("nth", [1, 2], ids=["in a transaction", "in one statement"])
@pytest.mark.parametrize("fault", BREAKS)
def test_an_add_is_made_once_wherever_its_commit_breaks(stack, fault, nth):
    stack.sql("main", "INSERT INTO accounts (id) VALUES (2)")
    each_account(stack, lambda sdk, account: sdk.update("accounts", account, {"balance": Add(1.005)}))
    getattr(stack.faults, fault)(nth, operation="commit")
    assert stack.run_to_end("job").done == 2
    assert column(stack, "balance") == [Decimal("1.01")] * 2


def test_an_update_takes_one_statement_and_one_write_to_the_journal(stack):
    stack.sql("main", "INSERT INTO accounts (id) SELECT generate_series(2, 5)")
    each_account(stack, lambda sdk, account: sdk.update("accounts", account, {"status": "paid"}), {"status": "due"})
    assert stack.run_to_end("job").done == 5
    calls = " ".join(call.operation for call in stack.calls)
    assert "PutItem write commit " * 5 in calls
    # After a cold function's first, each row is written by the first command of its transaction.
    written = "SELECT DISTINCT cmin::text AS n FROM accounts WHERE id > 1"
    assert stack.sql("main", written) == [{"n": "0"}]


def test_a_replay_does_not_write_over_what_came_after_its_commit(stack):
    each_account(
        stack, lambda sdk, account: sdk.update("accounts", account, {"status": "paid"}, where={"status": "due"})
    )
    stack.faults.kill_after(operation="commit")
    # The row now looks as if the update had never been made, and only the marker knows better.
    stack.faults.run_before(lambda: stack.sql("main", "UPDATE accounts SET status = 'due'"), 2, operation="write")
    assert (stack.run_to_end("job").done, column(stack, "status")) == (1, ["due"])


@pytest.mark.parametrize("fault", BREAKS[:2])
def test_an_update_that_is_cut_off_and_comes_with_a_new_value_ends_with_that_value(stack, fault):
    notes = iter(["first", "second"])
    each_account(stack, lambda sdk, account: sdk.update("accounts", account, {"note": next(notes)}))
    getattr(stack.faults, fault)(operation="commit")
    assert (stack.run_to_end("job").done, column(stack, "note")) == (1, ["second"])


@pytest.mark.parametrize("fault", BREAKS)
def test_create_gives_the_same_key_and_defaults_in_a_replay_and_a_retry(stack, fault):
    given = []

    def bill(sdk, account):
        given.append(sdk.create("invoices", {"net": 2.499}))
        assert len(given) > 1

    each_account(stack, bill)
    getattr(stack.faults, fault)(operation="commit")
    assert retried(stack, stack.run_to_end("job")).done == 1
    assert given == stack.rows("invoices") * 2
    assert (given[0]["id"], given[0]["gross"], given[0]["status"]) == (1, 5, "100% :new")


@pytest.mark.parametrize("fault", BREAKS)
def test_the_lines_of_a_transaction_can_refer_to_its_new_invoice(stack, fault):
    def bill(sdk):
        invoice = sdk.create("invoices", {"net": 1})
        sdk.create("lines", {"invoice_id": invoice["id"]})
        sdk.create("lines", {"invoice_id": invoice["id"]})
        sdk.update("invoices", invoice, {"net": Add(1)})

    each_account(stack, lambda sdk, account: sdk.with_transaction(lambda: bill(sdk)))
    getattr(stack.faults, fault)(operation="commit")
    assert stack.run_to_end("job").done == 1
    assert (column(stack, "invoice_id", "lines"), column(stack, "net", "invoices")) == ([1, 1], [2])


def test_a_table_of_django_or_rails_gets_its_uuid_and_its_times(stack):
    assert tried(stack, lambda sdk: sdk.create("rails", {})).error is None
    assert tried(stack, lambda sdk: sdk.update("rails", UUID(int=1), {}, upsert=True)).error is None
    assert tried(stack, lambda sdk: sdk.update("rails", UUID(int=1), {}, upsert=True)).error is None
    assert [row.created_at == row.updated_at for row in stack.rows("rails")] == [True, True]


def test_names_and_values_stay_text_and_keep_their_types(stack):
    text, name, seen = "'); DROP TABLE lines; -- %s :x", 'a"; --%s', []

    def write(sdk):
        seen.append(sdk.create("odd", {"the :key": text, name: text, "at": "2030-01-01T01:00:00.6+01:00"}))
        sdk.update("odd", text, {name: REMOVE, "doc": {"a": [text]}, "tags": [text, None]}, where={name: text})
        seen.append(sdk.read("odd", text))
        sdk.delete("odd", text, where={"doc": {"eq": {"a": [text]}}})

    assert tried(stack, write).error is None
    at = datetime(2030, 1, 1, 0, 0, 1, tzinfo=UTC)
    assert seen == [
        {"the :key": text, name: text, "doc": None, "tags": None, "at": at},
        {"the :key": text, name: None, "doc": {"a": [text]}, "tags": [text, None], "at": at},
    ]
    assert stack.rows("odd") == stack.rows("lines") == []


@pytest.mark.parametrize("killed", [False, True])
def test_a_retry_does_not_see_what_a_trigger_made_of_its_own_write(stack, killed):
    stack.create_schema("main", SHOUT)
    seen = []

    def settle(sdk, account):
        sdk.update("accounts", account, {"status": "paid"})
        seen.append((account["status"], account["note"]))
        assert len(seen) > 1

    each_account(stack, settle, {"status": "due"})
    if killed:
        stack.faults.kill_after(operation="commit")
    assert retried(stack, stack.run_to_end("job")).done == 1
    assert seen == [("due", None)] * 2
    assert (column(stack, "status"), column(stack, "note")) == (["PAID"], ["!"])


def test_a_retry_does_not_see_its_own_writes_in_a_generated_column_or_from_one_transaction(stack):
    stack.sql("main", "INSERT INTO invoices (net) VALUES (1)")
    seen = []

    def bill(sdk, account):
        seen.append(sdk.read("invoices", 1))
        sdk.with_transaction(lambda: [sdk.update("invoices", 1, {"net": Add(n)}) for n in (1, 2)])
        assert len(seen) > 1

    each_account(stack, bill)
    assert retried(stack, stack.run_to_end("job")).done == 1
    assert (seen[1], column(stack, "gross", "invoices")) == (seen[0], [8])


def test_a_broken_constraint_fails_its_row_alone_and_undoes_its_transaction(stack):
    stack.sql("main", "INSERT INTO accounts (id, balance) VALUES (2, 999), (3, NULL)")

    def credit(sdk, account):
        sdk.create("invoices", {})
        sdk.update("accounts", account, {"balance": Add(5)})

    each_account(stack, lambda sdk, account: sdk.with_transaction(lambda: credit(sdk, account)))
    run = stack.run_to_end("job")
    assert (run.done, run.failed, column(stack, "balance"), len(stack.rows("invoices"))) == (2, 1, [5, 999, 5], 2)
    stack.sql("main", "UPDATE accounts SET balance = 1 WHERE id = 2")
    assert (retried(stack, run).done, column(stack, "balance"), len(stack.rows("invoices"))) == (1, [5, 6, 5], 3)


def test_update_where_does_not_pass_over_a_broken_constraint_even_in_a_replay(stack):
    stack.create_schema("main", "ALTER TABLE accounts ADD CONSTRAINT one_note UNIQUE (note)")
    stack.sql("main", "INSERT INTO accounts (id, status, note) VALUES (2, 'paid', 'taken')")
    broken = []

    def note(sdk, account):
        try:
            sdk.update_where("accounts", {"id": 1}, {"note": "taken"})
        except ConditionFailed as error:
            broken.append(error.constraint)
        sdk.update("accounts", account, {"balance": Add(1)})
        if len(broken) == 1:
            stack.kill()

    each_account(stack, note, {"status": "due"})
    assert (stack.run_to_end("job").done, broken) == (1, ["one_note"] * 2)


def test_a_trigger_that_changes_a_new_rows_key_is_refused(stack):
    function = "CREATE FUNCTION moved() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.id = 9; RETURN NEW; END';"
    trigger = "CREATE TRIGGER moved BEFORE INSERT ON invoices FOR EACH ROW EXECUTE FUNCTION moved()"
    stack.create_schema("main", function + trigger)
    assert "changes the primary key 'id'" in tried(stack, lambda sdk: sdk.create("invoices", {})).error.message
    assert stack.rows("invoices") == []


def test_a_row_that_another_writer_took_out_of_the_filter_is_not_overwritten(stack):
    each_account(stack, lambda sdk, account: sdk.update("accounts", account, {"status": "late"}), {"status": "due"})
    stack.faults.run_before(lambda: stack.sql("main", "UPDATE accounts SET status = 'paid'"), operation="write")
    assert (stack.run_to_end("job").failed, column(stack, "status")) == (0, ["paid"])


def test_an_upsert_needs_only_the_columns_that_it_changes_and_stays_within_reach(stack):
    stack.sql("main", "ALTER TABLE accounts ALTER status DROP DEFAULT")
    stack.sql("main", "INSERT INTO accounts VALUES (2, 'b', 'due', NULL, 7)")

    def upsert(key, **values):
        return tried(stack, lambda sdk: sdk.update("first", key, {"balance": Add(1), **values}, upsert=True)).error

    assert (upsert(1), upsert(3, status="new"), upsert(2, status="new").code) == (None, None, ConditionFailed.code)
    assert tried(stack, lambda sdk: sdk.delete("first", 2)).error.code == ConditionFailed.code
    assert (column(stack, "balance"), column(stack, "org")) == ([1, 7, 1], ["a", "b", "a"])


def test_a_transaction_in_two_stores_is_refused_before_any_write(stack):
    stack.create_schema("other", SCHEMA)

    def both(sdk):
        return [sdk.update(table, 1, {"note": "x"}) for table in ("accounts", "elsewhere")]

    error = tried(stack, lambda sdk: sdk.with_transaction(lambda: both(sdk))).error
    assert (error.code, "'other'" in error.message, commits(stack)) == (InvalidTransaction.code, True, 0)


@pytest.fixture
def blocks(stack):
    """A job that bills in a block. Returns its results, and the id that each pass of the block was given."""
    results, ran = [], []

    def bill(sdk):
        ran.append(sdk.uuid())
        sdk.once("charge", lambda: None)
        return sdk.create("invoices", {"net": 1})["id"]

    each_account(stack, lambda sdk, _: results.append(sdk.with_idempotency("bill", lambda: bill(sdk), keep_days=2)))
    return results, ran


@pytest.mark.parametrize("fault", BREAKS)
def test_a_block_is_made_once_for_keep_days_wherever_its_commit_breaks(stack, blocks, fault):
    getattr(stack.faults, fault)(operation="commit")
    for days in (0, 1, 2, 0):
        stack.advance(timedelta(days=days))
        assert stack.run_to_end("job").done == 1
    assert (blocks[0], column(stack, "id", "invoices")) == ([1, 1, 2, 2], [1, 2])
    assert len([call for call in stack.calls if call.service == "once"]) == 2


def test_a_later_run_does_not_repeat_the_call_of_a_block_whose_commit_was_refused(stack, blocks):
    stack.create_schema("main", "ALTER TABLE invoices ADD CONSTRAINT closed CHECK (false)")
    assert stack.run_to_end("job").failed == 1
    stack.create_schema("main", "ALTER TABLE invoices DROP CONSTRAINT closed")
    stack.advance(timedelta(days=1))
    assert (stack.run_to_end("job").done, len(stack.rows("invoices"))) == (1, 1)
    assert (blocks[1][1], [call.service for call in stack.calls].count("once")) == (blocks[1][0], 1)


def test_another_job_honours_a_block_that_was_killed_just_after_its_commit(stack, blocks):
    @stack.define
    def later(data, ctx):
        return ctx.sdk.with_idempotency("bill", lambda: "ran again")

    stack.faults.kill_after(operation="commit")
    stack.run_now("job")
    assert blocks[0] == []
    assert stack.try_job("later", live=True).result == 1


def test_a_dry_try_shows_defaults_and_leaves_even_the_sequence_alone(stack):
    def bill(sdk):
        invoice = sdk.create("invoices", {"net": 1})
        sdk.create("lines", {"invoice_id": invoice["id"]})
        sdk.update("accounts", 1, {"balance": Add(1), "note": REMOVE})
        return [invoice["id"], invoice["status"]]

    answer = tried(stack, bill, live=False)
    assert (answer.result, len(answer.writes), commits(stack)) == ([-1, "100% :new"], 3, 0)
    assert tried(stack, bill).result == [1, "100% :new"]


def before(stack, event, body):
    stack.create_schema(
        "main",
        f"""CREATE FUNCTION first() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; END $$;
        CREATE TRIGGER first BEFORE {event} ON accounts FOR EACH ROW EXECUTE FUNCTION first()""",
    )


def test_a_trigger_that_raises_a_code_of_its_own_fails_only_its_row(stack):
    before(stack, "UPDATE", "IF NEW.id = 1 THEN RAISE 'Frozen' USING ERRCODE = 'IV001'; END IF; RETURN NEW")
    stack.fill("accounts", [{"id": 2}])
    each_account(stack, lambda sdk, row: sdk.update("accounts", row, {"status": "paid"}))
    assert [failure.code for failure in stack.run_to_end("job").failures] == ["INVALID_VALUE"]
    assert column(stack, "status") == ["due", "paid"]


@pytest.mark.parametrize(
    ("event", "write"),
    [
        ("UPDATE", lambda sdk, row: sdk.update_where("accounts", {"status": "due"}, {"status": "paid"})),
        ("DELETE", lambda sdk, row: sdk.delete("accounts", row)),
    ],
)
def test_a_write_that_a_trigger_skips_is_not_taken_for_a_missing_row(stack, event, write):
    before(stack, event, "RETURN NULL")
    each_account(stack, write)
    [failure] = stack.run_to_end("job").failures
    assert f"skipped the {event.lower()}" in failure.message


def test_an_update_that_a_trigger_skips_as_redundant_is_made(stack):
    suppress = "FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()"
    stack.create_schema("main", f"CREATE TRIGGER last BEFORE UPDATE ON accounts {suppress}")
    each_account(stack, lambda sdk, row: sdk.update("accounts", row, {"status": "due", "balance": Add(0)}))
    assert stack.run_to_end("job").summary == "1 done, 0 failed"


def test_an_hstore_and_a_range_with_an_open_end_can_be_written_as_they_were_read(stack):
    stack.create_schema(
        "main",
        """CREATE EXTENSION hstore;
        ALTER TABLE accounts ADD tags hstore DEFAULT 'a=>NULL', ADD valid daterange DEFAULT '[2030-01-01,)'""",
    )

    def tag(sdk, row):
        sdk.update("accounts", row, {"tags": row["tags"] | {'"b"': "c\\"}, "valid": row["valid"]})

    each_account(stack, tag)
    assert stack.run_to_end("job").failures == []
    [row] = stack.sql("main", "SELECT hstore_to_json(tags) AS tags, valid::text FROM accounts")
    assert (row["tags"], row["valid"]) == ({"a": None, '"b"': "c\\"}, "[2030-01-01,)")
