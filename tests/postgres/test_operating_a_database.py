"""What an operator does with a database: `doctor`, `markers-sql`, the sweep's pruning, and `forget`."""

import re
import uuid

import psycopg
import pytest

from adopting import eachturn
from eachturn import Add, App, Email, Postgres, Table

SCHEMA = """
CREATE TABLE invoices (id serial PRIMARY KEY, email text, status text, credit int DEFAULT 0, created timestamptz);
CREATE TABLE customers (uid text PRIMARY KEY, email text, credit int NOT NULL DEFAULT 0);
"""
DAY = 86_400


def deploy(stack, **tables):
    tables = tables or {name: Table(name, database="main") for name in ("invoices", "customers")}
    email = {"main": Email("billing@example.com")}
    stack.deploy_app(App(databases={"main": Postgres(secret_id="shop/db")}, tables=tables, email=email))
    stack.create_schema("main", SCHEMA)


def psql(stack, statements):
    with psycopg.connect(stack.database_url("main"), autocommit=True) as connection:
        connection.execute(statements)


def doctor(cli):
    return [(one["status"], one["detail"]) for one in cli.json("doctor") if one["check"] == "databases"]


def trouble(cli):
    return [(status, detail) for status, detail in doctor(cli) if status != "ok"]


@pytest.fixture
def role(stack, monkeypatch):
    """A role with no privileges, which the function then uses."""
    deploy(stack)
    name, url = f"Jobs_{uuid.uuid4().hex[:8]}", stack.database_url("main")
    psql(stack, f'CREATE ROLE "{name}"; REVOKE CREATE ON SCHEMA public FROM PUBLIC')
    as_role = f"{url}{'&' if '?' in url else '?'}options=-crole%3D{name}"
    monkeypatch.setattr(stack._wire, "database_url", lambda _: as_role)
    yield name
    psql(stack, f'DROP OWNED BY "{name}"; DROP ROLE "{name}"')


def test_doctor_passes_a_sound_database_and_changes_nothing_in_it(stack, cli):
    deploy(stack)
    found = doctor(cli)
    assert [status for status, _ in found] == ["ok"] * 4
    assert "The function reaches 'main'" in found[0][1]
    assert stack.sql("main", "SELECT to_regclass('eachturn_markers') AS found")[0].found is None


def test_doctor_does_not_invoke_the_function_of_an_app_with_no_database(stack, cli):
    assert (doctor(cli), cli.events) == ([], [])


def test_doctor_says_when_the_function_cannot_reach_the_database_or_cannot_be_asked(stack, cli):
    deploy(stack)
    stack.faults.fail_to_connect(service="postgres", times=None)
    assert [(status, "'main'" in detail) for status, detail in doctor(cli)] == [("problem", True)]
    cli.denied.add("Invoke")
    assert [status for status, _ in doctor(cli)] == ["unknown"]


def test_doctor_names_each_table_that_does_not_fit_its_declaration(stack, cli):
    deploy(
        stack,
        gone=Table("gone", database="main"),
        seen=Table("seen", database="main"),
        invoices=Table("invoices", database="main", org_column="org_id", indexes=["by_status"]),
    )
    psql(stack, "CREATE VIEW seen AS SELECT * FROM invoices")
    found = trouble(cli)
    assert [status for status, _ in found] == ["problem"] * 3
    for (_, detail), said in zip(found, ["no table 'gone'", "is a view", "lacks org_id, by_status"], strict=True):
        assert said in detail


def test_following_doctors_advice_takes_a_role_from_no_privileges_to_a_job_that_writes(stack, cli, role):
    def follow_the_advice():
        found = trouble(cli)
        for _, detail in found:
            words = cli.suggested(detail.partition("prints:")[2])
            psql(stack, eachturn(*words[0]).stdout if words else detail.partition("Run: ")[2])
        return [status for status, _ in found]

    assert follow_the_advice() == ["problem"] * 3
    psql(stack, f'GRANT INSERT ON invoices TO "{role}"; REVOKE DELETE ON eachturn_markers FROM "{role}"')
    assert follow_the_advice() == ["problem", "warning"]
    assert follow_the_advice() == []

    stack.define(lambda data, ctx: ctx.sdk.create("invoices", {"status": "new"}), name="add")
    assert stack.run_to_end("add").status == "completed"
    assert [row.status for row in stack.rows("invoices")] == ["new"]


def test_doctor_gives_the_index_that_a_table_or_a_loop_lacks(stack, cli):
    def handler(data, ctx):
        ctx.job.each("invoices", {"status": "overdue"}, lambda invoice: None)

    deploy(stack, invoices=Table("invoices", database="main", created="created"))
    stack.sql(
        "main", "INSERT INTO invoices (status, created) SELECT 'paid', '2026-01-01' FROM generate_series(1, 12000)"
    )
    stack.sql("main", "ANALYZE invoices")
    stack.define(handler, name="remind")
    stack.run_to_end("remind")

    found = trouble(cli)
    indexes = [re.search(r"CREATE INDEX.*\)", detail)[0] for _, detail in found]
    assert [status for status, _ in found] == ["warning"] * 2
    assert [one.rpartition(" (")[2] for one in indexes] == ['"created", "id")', '"status", "created", "id")']
    for index in indexes:
        psql(stack, index)
    stack.run_to_end("remind")
    assert trouble(cli) == []


def test_markers_sql_quotes_its_names_and_refuses_an_empty_one():
    printed = eachturn("markers-sql", "--schema", 'a"b', "--role", "x; DROP").stdout
    assert printed.endswith('ON "a""b"."eachturn_markers" TO "x; DROP";\n')
    assert eachturn("markers-sql", "--schema", "").exit_code == 2


def add_markers(stack, prefix, count, *, expires_in, of=None):
    psql(stack, eachturn("markers-sql").stdout)
    stack.sql(
        "main",
        "INSERT INTO eachturn_markers (stack, key, claim, expires) "
        "SELECT :stack, :prefix || n, '', :expires FROM generate_series(1, :count) n",
        {
            "stack": of or "eachturn-test",
            "prefix": prefix,
            "count": count,
            "expires": stack.now.timestamp() + expires_in,
        },
    )


def markers(stack):
    return sorted({row.key.rstrip("0123456789") for row in stack.sql("main", "SELECT key FROM eachturn_markers")})


def test_the_sweep_prunes_its_own_expired_markers_once_a_day(stack):
    deploy(stack)
    add_markers(stack, "old", 5_001, expires_in=-1)
    add_markers(stack, "soon", 1, expires_in=60)
    add_markers(stack, "later", 1, expires_in=9 * DAY)
    add_markers(stack, "theirs", 1, expires_in=-1, of="another")

    stack.sweep()
    assert markers(stack) == ["later", "soon", "theirs"]
    stack.advance(DAY - 600)
    stack.sweep()
    assert markers(stack) == ["later", "soon", "theirs"]
    stack.advance(600)
    stack.sweep()
    assert markers(stack) == ["later", "theirs"]


def test_an_unreachable_database_leaves_the_sweep_working_and_is_tried_again_in_an_hour(stack):
    deploy(stack)
    add_markers(stack, "old", 1, expires_in=-1)
    stack.faults.fail_to_connect(service="postgres", times=3)

    assert stack.sweep() == {"looked_at": 0, "errors": 0}
    stack.advance(60)
    stack.sweep()
    assert markers(stack) == ["old"]
    stack.advance(3_600)
    stack.sweep()
    assert markers(stack) == []


def credit(data, ctx):
    """Credits each row once, ever. The write returns the row's address, which its marker then holds."""
    table, key = data["table"], {"customers": "uid", "invoices": "id"}[data["table"]]

    def one(row):
        statement = f"UPDATE {table} SET credit = credit + 1 WHERE {key} = :{key} RETURNING email"
        [written] = ctx.sdk.write_sql("main", statement, row, key=f"{table}:{row[key]}")
        ctx.sdk.send_email("main", to=written["email"], subject="Credited", body="Thank you.")

    ctx.job.each(table, None, one, page_size=1)


@pytest.fixture
def people(stack):
    deploy(stack)
    stack.define(credit, name="credit")
    stack.fill("customers", [{"uid": name, "email": f"{name}@example.com"} for name in ("ana", "bo")])
    stack.fill("invoices", [{"id": 7, "email": "ana@example.com"}])


def stored(stack):
    return sorted(re.findall(r"\w+(?=@example)", str(stack.sql("main", "SELECT result FROM eachturn_markers"))))


@pytest.mark.usefixtures("people")
@pytest.mark.parametrize("term", ["ana", "Ana@example.com"])
def test_forget_erases_a_rows_results_and_its_write_is_still_not_made_again(stack, term):
    stack.run_to_end("credit", data={"table": "customers"})
    planned = stack.client.forget(term, dry=True)
    assert stored(stack) == ["ana", "bo"]

    erased = stack.client.forget(term)

    assert (stored(stack), erased.kept, erased.effects, planned.effects) == (["bo"], (), 2, 2)
    stack.advance(DAY)
    again = stack.run_to_end("credit", data={"table": "customers"})
    assert [(one.uid, one.code) for one in again.failures] == [("ana", "RESULT_FORGOTTEN")]
    assert [row.credit for row in stack.rows("customers")] == [1, 1]


@pytest.mark.usefixtures("people")
def test_forget_finds_the_databases_of_a_template_that_does_not_name_them(stack, monkeypatch):
    stack.run_to_end("credit", data={"table": "customers"})
    monkeypatch.delenv("EACHTURN_DATABASES")
    stack.cold_start()
    assert (stack.client.forget("ana").kept, stored(stack)) == ((), ["bo"])


@pytest.mark.usefixtures("people")
def test_forget_says_that_it_searched_no_database_if_the_app_cannot_be_imported(stack, monkeypatch):
    stack.run_to_end("credit", data={"table": "customers"})
    monkeypatch.delenv("EACHTURN_DATABASES")
    monkeypatch.setenv("EACHTURN_APP", "no_such_app")
    stack.cold_start()
    assert "no database of its own was searched" in stack.client.forget("ana").kept[0]


@pytest.mark.usefixtures("people")
def test_forget_keeps_the_results_that_an_unfinished_run_may_replay(stack):
    stack.faults.kill_after(operation="commit")
    stack.fire("credit", data={"table": "customers"})

    assert "Let it end" in stack.client.forget("ana").kept[0]
    assert stored(stack) == ["ana"]


@pytest.mark.usefixtures("people")
def test_forget_names_a_database_that_it_cannot_reach_and_finishes_when_sent_again(stack):
    stack.run_to_end("credit", data={"table": "customers"})
    stack.faults.fail_to_connect(service="postgres", times=3)

    assert "database 'main' may still name them" in stack.client.forget("ana@example.com").kept[0]
    assert stored(stack) == ["ana", "bo"]
    assert (stack.client.forget("ana@example.com").kept, stored(stack)) == ((), ["bo"])


@pytest.mark.usefixtures("people")
def test_forget_only_names_a_numbered_row_that_an_address_led_to(stack):
    stack.run_to_end("credit", data={"table": "invoices"})

    row, mention = stack.client.forget("ana@example.com").kept
    assert ("results of the row 7 of credit" in row, "A result that credit stored" in mention) == (True, True)
    stack.client.forget("7", job="another")
    assert stored(stack) == ["ana"]
    assert (stack.client.forget("7", job="credit").rows, stored(stack)) == (("7",), [])


def test_the_command_line_shows_a_try_and_a_failure_whose_values_are_not_dynamodbs(stack, cli):
    def handler(data, ctx):
        def one(row):
            ctx.sdk.write_sql("main", "UPDATE fees SET fee = :fee - 10 WHERE id = :id AND due = :due", row, name="cut")

        ctx.job.each("fees", None, one)

    deploy(stack, fees=Table("fees", database="main"))
    psql(stack, "CREATE TABLE fees (id uuid PRIMARY KEY, fee numeric CHECK (fee > 0), due date DEFAULT '2027-01-01')")
    small, large = uuid.UUID(int=1), uuid.UUID(int=2)
    stack.fill("fees", [{"id": small, "fee": 5}, {"id": large, "fee": "12.50"}])
    stack.define(handler, name="cut")

    [write] = cli.json("try", "cut")["writes"]
    assert write["values"]["statements"][0]["params"]["id"] == str(large)
    assert "UPDATE fees" in cli("try", "cut").stdout
    stack.run_to_end("cut")
    assert "fees_fee_check" in cli("show", "cut").stdout
    assert [one["row"] for one in cli.json("find", str(small))["found"]] == [str(small)]


@pytest.mark.usefixtures("people")
def test_forget_erases_the_markers_copy_of_a_blocks_result(stack):
    def handler(data, ctx):
        def one(row):
            def block():
                ctx.sdk.update("customers", row["uid"], {"credit": Add(1)})
                return row["email"]

            ctx.sdk.with_idempotency(f"credit:{row['uid']}", block)

        ctx.job.each("customers", None, one)

    stack.define(handler, name="blocks")
    stack.run_to_end("blocks")
    assert stored(stack) == ["ana", "bo"]

    assert (stack.client.forget("ana").kept, stored(stack)) == ((), ["bo"])
    stack.advance(DAY)
    assert [one.code for one in stack.run_to_end("blocks").failures] == ["RESULT_FORGOTTEN"]
    assert [row.credit for row in stack.rows("customers")] == [1, 1]


def test_find_leads_from_a_tables_named_columns_to_its_row(stack):
    deploy(stack, invoices=Table("invoices", database="main", find_by=["email", "credit"]))
    psql(stack, "INSERT INTO invoices (email, credit) VALUES ('Ana@example.com', 4711), (NULL, 0)")

    @stack.define
    def report(data, ctx):
        ctx.job.each(
            "invoices", None, lambda _: ctx.sdk.send_email("main", to="cfo@example.com", subject="A", body="B")
        )

    stack.run_to_end("report")

    for term in ("ana@example.com", "4711"):
        assert [(one.row, one.headline) for one in stack.client.find(term).found] == [("1", "Email sent")]
