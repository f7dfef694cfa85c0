"""`eachturn dev` on an app whose rows are in PostgreSQL."""

from pathlib import Path

import pytest

from dev_command import running, words
from eachturn import SetupError
from local_shop import new_shop, opened, shop, until, write  # noqa: F401

APP = """\
    from eachturn import App, Email, Postgres, Table

    app = App(
        databases={"main": Postgres(secret_id="shop/db")},
        tables={"customers": Table("customers", database="main")},
        email={"main": Email(sender="shop@example.com")},
    )
"""
JOB = """\
    def handler(data, ctx):
        def greet(row):
            ctx.sdk.send_email("main", to=row["email"], subject="Hello", body="Hello.")
            ctx.sdk.update("customers", row, {"status": "greeted"})

        ctx.job.each("customers", {"status": "new"}, greet)
"""
SCHEMA = """\
    CREATE TABLE plans (name text PRIMARY KEY);
    INSERT INTO plans VALUES ('basic');
    CREATE TABLE customers (id serial PRIMARY KEY, email text UNIQUE, status text DEFAULT 'new', since date,
        plan text REFERENCES plans DEFERRABLE INITIALLY DEFERRED);
    CREATE TABLE notes (customer int REFERENCES customers, body jsonb);
"""
SEED = """\
tables:
  customers:
    - {email: ana@example.com, since: 2027-01-04, plan: basic}
    - {email: bo@example.com}
  main.notes:
    - {customer: 2, body: {owes: 1.50}}
"""


@pytest.fixture(autouse=True)
def app(shop):  # noqa: F811
    Path("schema").mkdir()
    files = {"src/shop/__init__.py": APP, "src/shop/jobs/welcome.py": JOB, "schema/main.sql": SCHEMA, "seed.yaml": SEED}
    for path, text in files.items():
        write(path, text)


def test_the_command_seeds_runs_shows_and_resets_a_database():
    write("seed.yaml", f"{SEED}run: [welcome]")
    with running() as pages:
        until(lambda: pages.text("/tables").count("greeted") == 2)
        assert "1 ana@example.com greeted 2027-01-04 basic" in pages.text("/tables/customers")
        assert "2 {owes: 1.50}" in pages.text("/tables/main.notes")
        assert "2 bo@example.com new" in words(pages.post("/controls/seed"))
        assert "basic" in pages.text("/tables/main.plans")
        assert "PostgreSQL: down" in words(pages.post("/controls/service", down="postgres"))
        write("schema/main.sql", f"{SCHEMA} CREATE TABLE more ()")
        until(lambda: "The schema of the database 'main' has changed" in pages.text("/"))


def test_a_bad_seed_names_its_line_and_changes_no_row_and_no_sequence():
    mistakes = [
        (SEED.replace("bo@", "ana@"), "line 4: .* unique constraint"),
        (SEED.replace("2027-01-04", "soon"), "line 3: .* type date"),
        (SEED.replace("since", "sinse"), "line 3: .* no column 'sinse'"),
        (SEED.replace("main.notes", "main.note"), "line 5: .* no table 'main.note'"),
        (SEED.replace("basic", "gold"), "do not fit the database 'main'.* foreign key"),
        ("tables: {customers: {key: {id: N}}}", "Remove `key`"),
    ]
    with opened() as local:
        local.stack.fill("customers", [{}])
        before = local.stack.rows("customers")
        for seed, says in mistakes:
            write("seed.yaml", seed)
            with pytest.raises(SetupError, match=says):
                local.load_seed_again()
            assert local.stack.rows("customers") == before
        assert local.stack.fill("customers", [{}])[0].id == 4


def test_the_apps_models_give_the_schema_and_new_code_keeps_the_rows():
    models = """\
        from sqlalchemy.orm import DeclarativeBase, Mapped, mapped_column

        class Base(DeclarativeBase):
            pass

        class Order(Base):
            __tablename__ = "orders"
            id: Mapped[int] = mapped_column(primary_key=True)
    """
    write("src/shop/models.py", models)
    write("schema/main.py", "from shop.models import Base\n\nschema = Base.metadata")
    with opened() as local:
        local.stack.fill("main.orders", [{}])
        write("src/shop/__init__.py", APP.replace("tables={", 'tables={"orders": Table("orders", database="main"), '))
        assert local.code.reload_if_changed()
        assert (local.code.problems, local.stack.rows("orders")) == ([], [{"id": 1}])
