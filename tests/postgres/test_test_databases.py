"""The databases that a stack makes in place of the app's: their server, their schema and their rows."""

import os
import shutil
import signal
import socket
import subprocess
import sys
from datetime import date
from decimal import Decimal
from pathlib import Path

import psycopg
import pytest
import sqlalchemy as sa

from eachturn import App, Env, InvalidValue, Postgres, SetupError, Table
from eachturn.testing import Stack
from eachturn.testing.postgres_server import GIVEN_URL, find_pg_ctl, own_server
from local_shop import until

TEMPLATE = Path(__file__).parents[2] / "template.yaml"
MAIN = {"main": Postgres(secret_id="shop/db")}


def test_a_stack_has_a_database_with_the_schema_that_it_is_given(stack):
    stack.deploy_app(App(databases={"main": Postgres(secret_id="shop/db")}))
    stack.create_schema(
        "main", "CREATE TABLE t (id serial PRIMARY KEY, note text DEFAULT '5%'); INSERT INTO t VALUES (7)"
    )
    assert stack.sql("main", "SELECT * FROM t WHERE id = :id", {"id": 7}) == [{"id": 7, "note": "5%"}]


def test_fill_completes_rows_and_moves_a_sequence_past_the_ids_that_it_is_given(stack):
    stack.deploy_app(
        App(databases=MAIN, tables={"bills": Table("Bills", database="main", created="at", fixed={"kind": "bill"})})
    )
    stack.create_schema(
        "main",
        """CREATE TYPE kind AS ENUM ('bill', 'credit');
        CREATE TABLE "Bills" (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, at timestamptz, kind kind, "50%" numeric,
            lines jsonb, tags text[], twice numeric GENERATED ALWAYS AS ("50%" * 2) STORED);
        CREATE TABLE notes (id uuid PRIMARY KEY, day date)""",
    )
    given = [{"id": 7, "50%": 0.1, "lines": [{"rate": Decimal("0.5")}], "tags": ["a"]}, {}, {"id": 2}]
    made = stack.fill("bills", given)
    stack.fill("bills", [{"kind": "credit"}])
    assert stack.rows("bills") == made
    assert [row.id for row in made] == [7, 8, 2]
    assert (made[0].twice, made[0].lines, made[0].tags) == (Decimal("0.2"), [{"rate": Decimal("0.5")}], ["a"])
    assert stack.fill("bills", [{"id": 7, "50%": 3}])[0].lines is None
    assert len(stack.rows("main.Bills")) == 4
    assert stack.fill("main.notes", [{"day": "2027-01-02"}])[0].day == date(2027, 1, 2)


@pytest.fixture
def server():
    return os.environ.get(GIVEN_URL) or own_server().url


@pytest.fixture
def real(monkeypatch):
    """The port of a listener that stands for the app's real database. Nothing may connect to it."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize("login", ["url", "variable", "secret", "iam"])
def test_the_database_that_the_app_names_is_never_reached(real, server, monkeypatch, tmp_path, login):
    url = f"postgresql://shop:secret@127.0.0.1:{real}/shop"
    (tmp_path / "services").write_text("[real]\nsslmode=require\n")
    for name, value in {"PGSERVICEFILE": tmp_path / "services", "PGSERVICE": "real", "PGPORT": real}.items():
        monkeypatch.setenv(name, str(value))
    declared = {
        "url": Postgres(url=url),
        "variable": Postgres(url=Env("DATABASE_URL")),
        "secret": Postgres(secret_id="shop/db"),
        "iam": Postgres(iam=True, host="127.0.0.1", port=real, user="shop", database="shop"),
    }
    with Stack(TEMPLATE, env={"DATABASE_URL": url}) as stack:
        stack.client("secretsmanager").create_secret(Name="shop/db", SecretString=url)
        stack.deploy_app(App(databases={"main": declared[login]}, tables={"t": Table("t", database="main")}))
        stack.create_schema("main", "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (7)")
        stack.define(lambda data, ctx: ctx.sdk.read("t", 7), name="look")
        assert stack.run_to_end("look").result == {"id": 7}
        assert os.environ["DATABASE_URL"] == (stack.database_url("main") if login == "variable" else url)


def test_a_given_server_gets_a_new_database_for_each_stack_and_is_left_as_it_was(server, monkeypatch):
    monkeypatch.setenv(GIVEN_URL, server.replace("postgresql://", "postgresql+psycopg2://"))
    monkeypatch.setattr("eachturn.testing.deployment.own_server", None)
    made = []
    for _ in range(2):
        with Stack(TEMPLATE) as stack:
            stack.deploy_app(App(databases=MAIN))
            stack.create_schema("main", "CREATE TABLE only_here (id int)")
            made.append(stack.sql("main", "SELECT current_database() AS name")[0].name)
    with psycopg.connect(server) as given:
        assert given.execute("SELECT datname FROM pg_database WHERE datname = ANY(%s)", [made]).fetchall() == []
        assert given.execute("SELECT to_regclass('only_here')").fetchone() == (None,)


@pytest.mark.parametrize("url", ["postgresql://tests:hunter2@127.0.0.1:{port}/postgres", "tests:hunter2 {port}"])
def test_a_given_url_that_leads_nowhere_is_named_without_its_password(monkeypatch, url):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv(GIVEN_URL, url.format(port=deaf.getsockname()[1]))
        with Stack(TEMPLATE) as stack, pytest.raises(SetupError, match=GIVEN_URL) as raised:
            stack.deploy_app(App(databases=MAIN))
    assert "hunter2" not in str(raised.value)


@pytest.mark.skipif(not find_pg_ctl(), reason="needs PostgreSQL's server to be installed")
def test_the_server_listens_on_loopback_alone_and_goes_even_if_its_process_is_killed():
    script = "from eachturn.testing.postgres_server import own_server; print(own_server().url, flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        url = process.stdout.readline().decode().strip()
        with psycopg.connect(url) as connection:
            [addresses], [data] = (
                connection.execute(f"SHOW {one}").fetchone() for one in ("listen_addresses", "data_directory")
            )
        process.send_signal(signal.SIGKILL)
    assert addresses == "127.0.0.1"
    until(lambda: not Path(data).parent.exists())
    with pytest.raises(psycopg.OperationalError):
        psycopg.connect(url)


def test_a_dump_loads_without_the_roles_that_it_names(stack, tmp_path):
    stack.deploy_app(App(databases={"live": MAIN["main"], **MAIN}))
    stack.create_schema(
        "live",
        """CREATE TABLE bills (id bigserial PRIMARY KEY, total int);
        CREATE FUNCTION twice(n int) RETURNS int LANGUAGE sql AS $$ SELECT n * 2 % 100; $$;
        GRANT SELECT ON bills TO PUBLIC""",
    )
    pg_dump = shutil.which("pg_dump", path=Path(find_pg_ctl() or "").parent) or "pg_dump"
    dump = subprocess.check_output([pg_dump, "--schema-only", stack.database_url("live")], text=True)
    assert "OWNER TO" in dump
    (tmp_path / "dump.sql").write_text(dump.replace(" TO ", " TO absent_"))
    stack.create_schema("main", tmp_path / "dump.sql")
    assert stack.sql("main", "INSERT INTO bills (total) VALUES (twice(4)) RETURNING *") == [{"id": 1, "total": 8}]


def test_metadata_makes_its_schemas_and_tables(stack):
    stack.deploy_app(App(databases=MAIN, tables={"bills": Table('billing."a.b"', database="main")}))
    bills = sa.Table("a.b", sa.MetaData(schema="billing"), sa.Column("id", sa.Integer, primary_key=True))
    stack.create_schema("main", bills.metadata)
    assert stack.fill("bills", [{}]) == stack.sql("main", bills.select()) == [{"id": 1}]


def test_a_mistake_names_its_remedy(stack):
    stack.deploy_app(App(databases=MAIN, tables={"bills": Table("bills", database="main")}))
    with pytest.raises(LookupError, match=r"schema/main\.sql"):
        stack.fill("bills", [{}])
    with pytest.raises(ValueError, match="create_schema"):
        stack.create_table("bills")
    with pytest.raises(LookupError, match="databases are: main"):
        stack.sql("other", "SELECT 1")
    for schema, says in [("schema.sql", "as a Path"), (7, "MetaData"), (Path("absent.sql"), "absent.sql")]:
        with pytest.raises(SetupError, match=says):
            stack.create_schema("main", schema)
    stack.create_schema("main", "CREATE TABLE bills (id int PRIMARY KEY, total int CHECK (total > 0))")
    for row, says in [({"totl": 1}, "Did you mean total"), ({"total": 0}, "bills_total_check")]:
        with pytest.raises(InvalidValue, match=says):
            stack.fill("bills", [{"total": 1}, row])
    assert stack.rows("bills") == []
