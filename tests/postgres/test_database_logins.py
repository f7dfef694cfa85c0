"""Connecting to the database that an app declares: secrets, IAM tokens, TLS, and a server that changes or hangs."""

import json
import os
import re
import signal
import subprocess
import traceback
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import psycopg
import pytest

from eachturn import Add, App, Env, Postgres, SetupError, Table, job
from eachturn.testing.postgres_server import PostgresServer, find_pg_ctl

pytestmark = pytest.mark.skipif(not find_pg_ctl(), reason="needs a PostgreSQL server that it can configure")

PASSWORD = "hunter2-first"
# The name in the server's certificate. Every URL with this name also says that its address is loopback.
NAME = "db.example.com"


class Server:
    def __init__(self, server):
        self.port, self.url = server.port, server.url
        self.data = Path(self.sql("SHOW data_directory")[0][0])
        self.certificate = str(self.data / "server.crt")
        request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
        names = f"-subj /CN={NAME} -addext subjectAltName=DNS:{NAME} -keyout server.key -out server.crt"
        subprocess.run(f"{request} {names}".split(), cwd=self.data, check=True, capture_output=True)
        os.chown(self.data / "server.key", self.data.stat().st_uid, self.data.stat().st_gid)
        self.sql("CREATE ROLE shop LOGIN")
        self.configure(log_statement="all")

    def sql(self, statement):
        with psycopg.connect(self.url, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def configure(self, **settings):
        for name, value in settings.items():
            self.sql(f"ALTER SYSTEM SET {name} = '{value}'")
            self.sql("SELECT pg_reload_conf()")
            while self.sql(f"SHOW {name}") != [(value,)]:
                pass

    def sessions(self):
        return [pid for (pid,) in self.sql("SELECT pid FROM pg_stat_activity WHERE application_name = 'eachturn'")]

    def drop_sessions(self):
        for pid in self.sessions():
            self.sql(f"SELECT pg_terminate_backend({pid})")

    def log(self):
        return (self.data.parent / "log").read_text()

    def shop_url(self, host="127.0.0.1", options=""):
        return f"postgresql://shop:{PASSWORD}@{host}:{self.port}/postgres?hostaddr=127.0.0.1{options}"


@pytest.fixture(scope="module")
def running():
    with PostgresServer() as server:
        yield Server(server)


@pytest.fixture
def server(running):
    running.configure(ssl="on")
    running.sql(
        f"""ALTER ROLE shop PASSWORD '{PASSWORD}' CONNECTION LIMIT -1; ALTER ROLE shop RESET ALL;
        DROP SCHEMA public CASCADE; CREATE SCHEMA public; GRANT ALL ON SCHEMA public TO shop;
        CREATE TABLE accounts (id int PRIMARY KEY, balance int); GRANT ALL ON accounts TO shop;
        INSERT INTO accounts VALUES (1, 0), (2, 0), (3, 0)"""
    )
    return running


@pytest.fixture
def deploy(stack, monkeypatch):
    """Deploys an app that logs in as it declares, and not to the stack's own database."""

    def deploy(**declaration):
        stack.deploy_app(
            App(databases={"main": Postgres(**declaration)}, tables={"accounts": Table("accounts", database="main")})
        )
        monkeypatch.setattr(stack._wire, "database_url", lambda name: None)

        @stack.define
        def look(data, ctx):
            return ctx.sdk.read_sql("main", "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()")[0]["ssl"]

        @stack.define
        def credit(data, ctx):
            credit_one = "UPDATE accounts SET balance = balance + 1 WHERE id = :id"
            ctx.job.each("accounts", {}, lambda row: ctx.sdk.write_sql("main", credit_one, {"id": row["id"]}))

    return deploy


def store_secret(stack, value):
    secrets, text = stack.client("secretsmanager"), value if isinstance(value, str) else json.dumps(value)
    if any(secret["Name"] == "shop/db" for secret in secrets.list_secrets()["SecretList"]):
        secrets.put_secret_value(SecretId="shop/db", SecretString=text)
    else:
        secrets.create_secret(Name="shop/db", SecretString=text)


def first_turn(stack, name):
    stack.run_now(name)
    stack.take_turn()
    return stack.status(name)


def failure(stack, name="look"):
    """Returns the error of a job's first turn, which must have failed no row."""
    run = first_turn(stack, name)
    assert (run.status, run.failed) == ("retrying", 0)
    return run.error


def balances(server):
    return [balance for (balance,) in server.sql("SELECT balance FROM accounts ORDER BY id")]


@pytest.mark.parametrize("form", ["managed by RDS", "with its address", "a URL"])
def test_a_rotated_secret_is_read_again_within_the_turn(stack, deploy, server, form):
    def secret(password):
        login = {"username": "shop", "password": password}
        address = {"engine": "postgres", "host": "127.0.0.1", "port": server.port, "dbname": "postgres"}
        url = f"postgresql+psycopg2://shop:{password}@127.0.0.1:{server.port}/postgres"
        return {"managed by RDS": login, "with its address": login | address, "a URL": url}[form]

    address = {"host": "127.0.0.1", "port": server.port, "database": "postgres"} if form == "managed by RDS" else {}
    deploy(secret_id="shop/db", **address)
    store_secret(stack, secret(PASSWORD))
    assert first_turn(stack, "look").status == "completed"
    server.sql("ALTER ROLE shop PASSWORD 'second'")
    store_secret(stack, secret("second"))
    server.drop_sessions()
    assert first_turn(stack, "look").status == "completed"


def test_iam_logs_in_with_a_token_for_its_user_and_address(stack, deploy, server):
    """This server knows nothing of IAM, so the role is given each token as its password, just before the login."""
    deploy(iam=True, host="127.0.0.1", port=Env("DB_PORT", default=str(server.port)), database="postgres", user="shop")
    tokens, connect = [], psycopg.Connection.connect.__func__

    def accepting_tokens(cls, *arguments, **settings):
        if "password" in settings:
            tokens.append(settings["password"])
            server.sql(f"ALTER ROLE shop PASSWORD '{tokens[-1]}'")
        return connect(cls, *arguments, **settings)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(psycopg.Connection, "connect", classmethod(accepting_tokens))
        assert first_turn(stack, "look").status == "completed"
        stack.advance(3600)
        server.drop_sessions()
        assert first_turn(stack, "look").status == "completed"
    token = urlsplit(f"//{tokens[0]}")
    assert (token.netloc, parse_qs(token.query)["DBUser"]) == (f"127.0.0.1:{server.port}", ["shop"])
    assert len(set(tokens)) == 2


def test_a_server_elsewhere_is_verified_against_the_ca_file(stack, deploy, server):
    deploy(url=server.shop_url(NAME), ca_file=server.certificate)
    assert first_turn(stack, "look").result is True


@pytest.mark.parametrize("options", ["", "&sslmode=require", "&sslmode=disable"])
def test_an_unknown_certificate_is_refused_whatever_the_url_says(stack, deploy, server, options):
    deploy(url=server.shop_url(NAME, options))
    error = failure(stack)
    assert error.code == "DATABASE_UNAVAILABLE"
    assert "certificate verify failed" in error.message
    assert "Postgres(ca_file=...)" in error.message


def test_a_certificate_for_another_name_is_refused(stack, deploy, server):
    deploy(url=server.shop_url("other.example.com"), ca_file=server.certificate)
    assert "does not match host name" in failure(stack).message


def test_only_the_declaration_or_loopback_allows_plain_text(stack, deploy, server):
    server.configure(ssl="off")
    deploy(url=server.shop_url(NAME))
    assert 'Postgres(sslmode="disable")' in failure(stack).message
    stack.cancel("look")
    deploy(url=server.shop_url(NAME), sslmode="disable")
    assert first_turn(stack, "look").result is False
    deploy(url=server.shop_url())
    assert first_turn(stack, "look").result is False


@pytest.mark.parametrize(
    ("secret", "said"),
    [
        ("postgresql://shop:hunter2-wrong@127.0.0.1:{port}/postgres", "Check the user and its secret"),
        ("postgresql://shop:hunter2%zz@127.0.0.1:{port}/postgres", "percent-encode"),
        ("postgresql://127.0.0.1:hunter2/x@127.0.0.1:{port}/postgres?user=shop", "percent-encode"),
        ("hunter2", "holds no login"),
        ('{{"username": "shop", "password": "hunter2"}}', "Give Postgres(host=...)"),
    ],
)
def test_a_login_that_fails_says_why_and_hides_the_password(stack, deploy, server, capsys, secret, said):
    reports = []
    deploy(secret_id="shop/db")
    object.__setattr__(stack._app, "on_turn_failed", reports.append)
    store_secret(stack, secret.format(port=server.port))
    error = failure(stack)
    assert said in error.message
    [report] = reports
    assert "hunter2" not in f"{error} {capsys.readouterr()} {traceback.format_exception(report.raised)}"


def test_a_declaration_is_checked_and_does_not_show_its_url():
    assert PASSWORD not in repr(App(databases={"main": Postgres(url=f"postgresql://shop:{PASSWORD}@localhost/shop")}))
    with pytest.raises(SetupError, match="exactly one of"):
        Postgres(secret_id="shop/db", iam=True)
    with pytest.raises(SetupError, match="also needs host"):
        Postgres(iam=True)
    with pytest.raises(SetupError, match="sslmode is 'prefer'"):
        Postgres(secret_id="shop/db", sslmode="prefer")
    with pytest.raises(SetupError, match="no database 'main'"):
        App(tables={"accounts": Table("accounts", database="main")})


def test_a_missing_ca_file_is_named(stack, deploy, server):
    deploy(url=server.shop_url(NAME), ca_file="global-bundle.pem")
    error = failure(stack)
    assert (error.code, "global-bundle.pem" in error.message) == ("DATABASE_SETUP", True)


def test_a_reader_fails_the_turn_and_no_row_until_the_name_leads_to_a_writer(stack, deploy, server):
    deploy(url=server.shop_url())
    server.sql("ALTER ROLE shop SET default_transaction_read_only = on")
    assert "failing over" in failure(stack, "credit").message
    assert first_turn(stack, "look").status == "completed"
    # The connection that is kept still leads to the reader.
    server.sql("ALTER ROLE shop RESET ALL")
    stack.advance(3600)
    stack.take_turn()
    assert (stack.status("credit").status, balances(server)) == ("completed", [1, 1, 1])


def test_the_settings_of_the_url_and_of_the_role_outlast_a_commit(stack, deploy, server):
    deploy(url=server.shop_url(options="&options=-c%20TimeZone%3DAsia/Tokyo%20-c%20lock_timeout%3D7s"))
    server.sql("GRANT pg_monitor TO shop; GRANT ALL ON SCHEMA public TO pg_monitor")
    server.sql("ALTER ROLE shop SET role = pg_monitor; ALTER ROLE shop SET search_path = public")
    query = "SELECT current_user::text, ARRAY(SELECT current_setting(unnest(CAST(:names AS text[])))) AS settings"

    @stack.define
    def settings(data, ctx):
        ctx.sdk.write_sql("main", "SELECT 1")
        return ctx.sdk.read_sql("main", query, {"names": ["TimeZone", "lock_timeout", "search_path"]})

    tried = stack.try_job("settings", live=True)
    server.sql("ALTER ROLE shop RESET role; REVOKE pg_monitor FROM shop")
    assert tried.error is None
    assert tried.result == [{"current_user": "pg_monitor", "settings": ["Asia/Tokyo", "7s", "public"]}]


def test_too_many_connections_fail_the_turn(stack, deploy, server):
    deploy(url=server.shop_url())
    server.sql("ALTER ROLE shop CONNECTION LIMIT 0")
    assert "Lower the job's concurrency" in failure(stack, "credit").message


def test_a_role_that_cannot_create_the_markers_table_is_told_the_command(stack, deploy, server):
    deploy(url=server.shop_url())
    server.sql("REVOKE CREATE ON SCHEMA public FROM shop")
    error = failure(stack, "credit")
    assert (error.code, "`eachturn markers-sql`" in error.message) == ("DATABASE_SETUP", True)
    assert balances(server) == [0, 0, 0]


def test_a_kept_connection_is_checked_once_in_a_turn_and_has_no_session_state(stack, deploy, server):
    deploy(url=server.shop_url())
    stack.run_to_end("credit")
    before = len(server.log())
    stack.run_to_end("credit")
    log = server.log()[before:]
    assert log.count("SELECT 1\n") == 1
    assert set(re.findall(r"(?:: |; )(SET \w+)", log)) == {"SET LOCAL"}
    assert len(server.sessions()) == 1


def test_an_update_and_its_marker_take_one_statement_that_is_never_prepared(stack, deploy, server):
    deploy(url=server.shop_url())

    @stack.define
    def credit(data, ctx):
        ctx.job.each("accounts", {}, lambda row: ctx.sdk.update("accounts", row["id"], {"balance": Add(1)}))

    server.sql("INSERT INTO accounts SELECT generate_series(4, 8), 0")
    stack.run_to_end("credit")
    before = len(server.log())
    stack.run_to_end("credit")
    sent = re.findall(r"LOG:  (?:statement|execute (\S+)): (\w+)", server.log()[before:])
    assert [statement for statement in sent if statement[1] != "SELECT"] == [("<unnamed>", "WITH")] * 8
    assert balances(server) == [2] * 8


@pytest.fixture
def freeze(monkeypatch):
    """Stops a process of the test's own server, so that its connection stays open and never answers."""
    frozen = []
    monkeypatch.setattr("eachturn._databases.lease.ANSWER_TIMEOUT", 0.2)

    def freeze(pid):
        frozen.append(pid)
        os.kill(pid, signal.SIGSTOP)

    yield freeze
    for pid in frozen:
        os.kill(pid, signal.SIGCONT)


def test_a_connection_that_died_silently_between_turns_is_replaced(stack, deploy, server, freeze):
    deploy(url=server.shop_url())
    stack.run_to_end("look")
    freeze(*server.sessions())
    assert (first_turn(stack, "credit").status, balances(server)) == ("completed", [1, 1, 1])


@pytest.mark.usefixtures("still_clock")
def test_a_server_that_stops_answering_in_mid_statement_fails_the_turn_and_no_row(stack, deploy, server, freeze):
    deploy(url=server.shop_url())

    def hang(session):
        freeze(*server.sessions())
        session.connection().exec_driver_sql("UPDATE accounts SET balance = 1")

    @stack.define
    @job(row_timeout=0.3)
    def credit(data, ctx):
        ctx.job.each("accounts", {}, lambda row: ctx.sdk.write_sql("main", hang))

    assert failure(stack, "credit").code == "DATABASE_UNAVAILABLE"
