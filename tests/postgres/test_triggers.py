"""What a write's triggers do to other rows is the row's own doing, and is hidden from its retry as the write is."""

import pytest

from eachturn import App, Postgres, Table

SCHEMA = """
CREATE TABLE customers (id int PRIMARY KEY, owed int, card text);
CREATE TABLE invoices (id int PRIMARY KEY, status text DEFAULT 'due', fee int);
CREATE TABLE payments (id serial PRIMARY KEY, invoice_id int, cents int);
INSERT INTO customers VALUES (1, 500, 'old');
INSERT INTO invoices (id) VALUES (1);
"""
PAY = "UPDATE customers SET owed = owed - NEW.cents; UPDATE invoices SET status = 'paid' WHERE id = NEW.invoice_id"
KINDS = {
    "after": "TRIGGER fired AFTER {}",
    "before": "TRIGGER fired BEFORE {}",
    "deferred": "CONSTRAINT TRIGGER fired AFTER {} INITIALLY DEFERRED",
}


@pytest.fixture(autouse=True)
def shop(stack):
    tables = {name: Table(name, database="main") for name in ("customers", "invoices", "payments")}
    stack.deploy_app(App(databases={"main": Postgres(secret_id="main")}, tables=tables))
    stack.create_schema("main", SCHEMA)


def trigger(stack, body, on="INSERT ON payments", kind="after"):
    function = f"CREATE FUNCTION fired() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN {body}; RETURN NEW; END $$"
    stack.create_schema("main", f"{function}; CREATE {KINDS[kind].format(on)} FOR EACH ROW EXECUTE FUNCTION fired()")


def run(stack, fn, **options):
    @stack.define
    def job(data, ctx):
        ctx.job.each("invoices", {"status": "due"}, lambda invoice: fn(ctx.sdk, invoice), **options)

    return stack.run_to_end("job")


def retried(stack, failed):
    answer = stack.retry_failed("job", run=failed.run)
    stack.settle()
    return stack.run("job", answer.run)


@pytest.mark.parametrize("batch_size", [None, 5])
def test_a_row_that_its_own_trigger_takes_out_of_the_filter_still_makes_its_call(stack, batch_size):
    trigger(stack, PAY)
    called = []

    def pay(sdk, _):
        sdk.create("payments", {"invoice_id": 1, "cents": 500})
        sdk.once("receipt", lambda: called.append(1))

    assert (run(stack, pay, batch_size=batch_size).done, called) == (1, [1])


@pytest.mark.parametrize(
    ("kind", "killed"), [("after", False), ("after", True), ("before", False), ("deferred", False)]
)
def test_a_retry_sees_what_was_mended_and_not_what_its_trigger_wrote(stack, kind, killed):
    trigger(stack, PAY, kind=kind)
    charged = []

    def pay(sdk, invoice):
        customer = sdk.read("customers", 1)
        if customer["owed"]:
            sdk.create("payments", {"invoice_id": invoice["id"], "cents": customer["owed"]})
            assert (sdk.read("customers", 1)["owed"], customer["card"]) == (0, "new")
            sdk.once("charge", lambda: charged.append(customer["owed"]))

    if killed:
        stack.faults.kill_after(operation="commit")
    failed = run(stack, pay)
    stack.sql("main", "UPDATE customers SET card = 'new'")
    assert (retried(stack, failed).done, charged, len(stack.rows("payments"))) == (1, [500], 1)


def test_a_trigger_that_changes_the_written_row_again_is_hidden_and_fires_once(stack):
    body = "UPDATE invoices SET status = 'closed', fee = coalesce(fee, 0) + 1 WHERE status = 'paid'"
    trigger(stack, body, on="UPDATE ON invoices")
    seen = []

    def pay(sdk, invoice):
        sdk.update("invoices", invoice, {"status": "paid"})
        seen.append(invoice)
        assert len(seen) > 1

    assert retried(stack, run(stack, pay)).done == 1
    assert seen == [{"id": 1, "status": "due", "fee": None}] * 2
    assert stack.rows("invoices") == [{"id": 1, "status": "closed", "fee": 1}]


def test_rows_that_a_trigger_adds_and_deletes_are_hidden(stack):
    trigger(stack, "DELETE FROM invoices; DELETE FROM customers; INSERT INTO customers (id) VALUES (2)")
    seen = []

    def pay(sdk, invoice):
        before = [list(sdk.read_list("customers", {"id": 1})), sdk.read("customers", 2)]
        sdk.create("payments", {})
        seen.append(before)
        assert len(seen) > 1

    assert retried(stack, run(stack, pay)).done == 1
    assert seen == [[[{"id": 1, "owed": 500, "card": "old"}], None]] * 2


def test_a_row_that_someone_else_voids_is_passed_over_although_its_write_had_a_trigger(stack):
    trigger(stack, "UPDATE invoices SET fee = 1")
    called = []

    def pay(sdk, _):
        sdk.create("payments", {})
        sdk.once("charge", lambda: called.append(1))

    stack.faults.run_before(lambda: stack.sql("main", "UPDATE invoices SET status = 'void'"), operation="write")
    assert (run(stack, pay).failed, called) == (0, [])


def test_a_triggers_setting_does_not_reach_the_next_row(stack):
    trigger(stack, "SET TIME ZONE 'Asia/Tokyo'", on="UPDATE ON invoices")
    stack.fill("invoices", [{"id": 2}, {"id": 3}])
    zones = []

    def note(sdk, invoice):
        zones.append(sdk.read_sql("main", "SELECT current_setting('TimeZone')"))
        sdk.update("invoices", invoice, {"fee": 1})

    assert (run(stack, note).done, zones) == (3, [zones[0]] * 3)


@pytest.mark.parametrize("write", ["block", "inner block", "block in a transaction", "update with a new value"])
def test_a_row_that_is_killed_just_after_its_commit_learns_what_the_trigger_did(stack, write):
    trigger(stack, "UPDATE invoices SET status = 'paid'", on="UPDATE ON customers")
    called, amounts = [], iter([1, 2])

    def pay(sdk, _):
        def update():
            sdk.update("customers", 1, {"owed": next(amounts)})

        def block():
            sdk.with_idempotency("pay", update)

        {
            "block": block,
            "inner block": lambda: sdk.with_idempotency("outer", block),
            "block in a transaction": lambda: sdk.with_transaction(block),
            "update with a new value": update,
        }[write]()
        sdk.once("receipt", lambda: called.append(1))

    stack.faults.kill_after(operation="commit")
    assert (run(stack, pay).done, called) == (1, [1])


@pytest.mark.parametrize(
    ("action", "write"),
    [
        ("ON DELETE CASCADE", lambda sdk: sdk.delete("customers", 1)),
        ("ON DELETE SET NULL", lambda sdk: sdk.delete("customers", 1)),
        ("ON UPDATE CASCADE", lambda sdk: sdk.update("customers", 1, {"card": "new"})),
    ],
)
def test_what_a_foreign_key_cascades_is_hidden_too(stack, action, write):
    stack.sql("main", "ALTER TABLE customers ADD UNIQUE (card)")
    stack.sql("main", f"ALTER TABLE invoices ADD card text DEFAULT 'old' REFERENCES customers (card) {action}")
    seen = []

    def close(sdk, invoice):
        write(sdk)
        seen.append(invoice["card"])
        assert len(seen) > 1

    assert (retried(stack, run(stack, close)).done, seen) == (1, ["old", "old"])


def pay_each(sdk, invoices):
    for invoice in invoices:
        sdk.create("payments", {"invoice_id": invoice["id"], "cents": 500})


def mark_each(sdk, invoices):
    for invoice in invoices:
        sdk.update("invoices", invoice, {"status": "paid"})


@pytest.mark.parametrize(
    ("write", "fired"),
    [
        (pay_each, {"body": PAY}),
        (mark_each, {"body": "NEW.fee = 1", "on": "UPDATE ON invoices", "kind": "before"}),
        (mark_each, {"body": "INSERT INTO payments DEFAULT VALUES", "on": "UPDATE ON invoices"}),
    ],
)
def test_each_write_of_a_large_batch_locks_only_the_member_that_it_names(stack, write, fired):
    stack.fill("invoices", [{"id": number} for number in range(101, 125)])
    # A row that this transaction has locked or replaced has its id as `xmax`, or else as `xmin`.
    locked = "SELECT count(*) FROM invoices WHERE pg_current_xact_id()::xid IN (xmin, xmax)"
    trigger(stack, **fired | {"body": f"{fired['body']}; ASSERT ({locked}) = 1"})
    assert run(stack, write, batch_size=25).done == 25


@pytest.mark.parametrize("member", ["NEW.invoice_id", "225 - NEW.invoice_id"])
def test_a_large_batch_is_retried_without_what_its_triggers_wrote_to_any_member(stack, member):
    stack.sql("main", "DELETE FROM invoices")
    stack.fill("invoices", [{"id": number, "fee": 0} for number in range(101, 125)])
    trigger(stack, f"UPDATE invoices SET status = 'paid', fee = fee + 1 WHERE id = {member}")
    seen = []

    def pay(sdk, invoices):
        pay_each(sdk, invoices)
        seen.append(invoices)
        assert len(seen) > 1

    assert retried(stack, run(stack, pay, batch_size=25)).done == 24
    assert seen[0] == seen[1]
    assert ([row["fee"] for row in stack.rows("invoices")], len(stack.rows("payments"))) == ([1] * 24, 24)
