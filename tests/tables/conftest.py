"""Runs each test of tables on both kinds. test_on_dynamodb.py has what is about DynamoDB itself.

On PostgreSQL the sample's tables, and any that a test deploys, are put in a database. A NULL there stands for a
missing value, so the rows that a test is shown leave it out.
"""

from dataclasses import replace
from types import SimpleNamespace

import pytest

import invoicing
from eachturn import Add, App, Postgres, Table

# `write` matches the call that begins a plain write, `transaction` one that begins a block's, and `commit` any that
# makes a write last. `order` is what a step's record calls the order of the key, and `number_type` what an error
# calls the type of a column of numbers. `shape_reads` is how many reads a warm turn spends on a table's columns.
KINDS = {
    "dynamodb": SimpleNamespace(
        order="dynamodb",
        number_type="DynamoDB type N",
        shape_reads=0,
        write={"operation": "UpdateItem"},
        transaction={"operation": "TransactWriteItems"},
        commit={"where": lambda call: call.operation != "DescribeTable"},
        shown=lambda value: value,
    ),
    "postgres": SimpleNamespace(
        order="key",
        number_type="numeric",
        shape_reads=1,
        write={"operation": "write"},
        transaction={"operation": "write"},
        commit={"operation": "commit"},
        shown=lambda value: without_nulls(value),
    ),
}

TYPES = {"S": "text", "N": "numeric", "B": "bytea"}
SAMPLE = "uid text PRIMARY KEY, kind text, org_uid text, created_at timestamptz, status text, name text, n numeric"
# The columns that the tests use, beside those of keys and indexes.
COLUMNS = {
    "invoices": "rare bool, late bool, amount int, note text, whole int, part numeric, x numeric, due timestamptz",
    "vendors": 'old int, state text, rate numeric, "a.b[0] = :v0, #n0" text',
    "products": "sku text",
    "notes": "seen bool",
    "things": '"a.b" text, count numeric, day date, at timestamptz, rate numeric, tags text[], "on" jsonb, no text',
}
COLUMNS["things"] += "".join(f", c{n} int" for n in range(700))


def without_nulls(value):
    if isinstance(value, list):
        return [without_nulls(member) for member in value]
    if isinstance(value, dict):
        return type(value)({name: member for name, member in value.items() if member is not None})
    return value


def move_to_postgres(stack):
    deploy_app, fill, rows = stack.deploy_app, stack.fill, stack.rows

    def deploy(app):
        # Each table has a schema to itself, since the sample's tables share the names of their indexes.
        tables = {name: replace(table, name=f"{name}.rows", database="main") for name, table in app.tables.items()}
        deploy_app(replace(app, tables=tables, databases={"main": Postgres(secret_id="unused")}))

    def create(table, columns, indexes):
        every = ", ".join(filter(None, [columns, COLUMNS.get(table)]))
        made = [f'CREATE INDEX "{name}" ON {table}.rows ({key})' for name, key in indexes.items()]
        stack.create_schema("main", ";".join([f"CREATE SCHEMA {table}", f"CREATE TABLE {table}.rows ({every})", *made]))

    def create_table(table, key=None, *, indexes=None, projection="ALL"):
        def listed(columns):
            return ", ".join(f'"{name}"' for name in columns)

        key, indexes = key or {"uid": "S"}, indexes or {}
        typed = {name: TYPES[kind] for shape in (key, *indexes.values()) for name, kind in shape.items()}
        columns = "".join(f'"{name}" {kind}, ' for name, kind in typed.items()) + f"PRIMARY KEY ({listed(key)})"
        create(table, columns, {name: listed(shape) for name, shape in indexes.items()})

    deploy(invoicing.app)
    for table, indexed in [("invoices", "status"), ("vendors", None), ("products", "sku")]:
        more = {f"by-{indexed}": f"{indexed}, created_at"} if indexed else {}
        create(table, SAMPLE, {"by-created": "kind, created_at"} | more)
    stack.deploy_app, stack.create_table = deploy, create_table
    stack.fill = lambda table, given: without_nulls(fill(table, given))
    stack.rows = lambda table: without_nulls(rows(table))


@pytest.fixture(params=["dynamodb", pytest.param("postgres", marks=pytest.mark.postgres)])
def kind_name(request):
    return request.param


@pytest.fixture
def kind(kind_name):
    return KINDS[kind_name]


@pytest.fixture
def stack(stack, kind_name):
    if kind_name == "postgres":
        move_to_postgres(stack)
    return stack


@pytest.fixture
def loop(stack):
    """Defines the job "walk" as one loop, and returns the rows that it meets."""

    def loop(table, filters, then=lambda ctx, row: None, **options):
        met = []

        @stack.define
        def walk(data, ctx):
            def meet(row):
                met.append(row)
                then(ctx, row)

            ctx.job.each(table, filters() if callable(filters) else filters, meet, **options)
            ctx.job.count("after the loop")

        return met

    return loop


@pytest.fixture
def attempt(stack, kind):
    """Makes each call in one turn, and gives what each returned or the class of what it raised."""

    def attempt(*calls, **event):
        outcomes = []

        @stack.define
        def write(data, ctx):
            for call in calls:
                try:
                    outcomes.append(call(ctx.sdk))
                except Exception as error:
                    outcomes.append(type(error))

        assert stack.try_job("write", **{"live": True} | event).error is None
        return kind.shown(outcomes)

    return attempt


@pytest.fixture
def credit(stack):
    """A job that emails the one vendor and adds 1 to its total, once."""
    stack.fill("vendors", [{"uid": "a", "n": 0}])

    @stack.define
    def credit(data, ctx):
        def once():
            if data.get("email"):
                ctx.sdk.send_email("billing", to="a@example.com", subject="Credit", body="Yours.")
            ctx.sdk.update("vendors", "a", {"n": Add(1)})
            return data.get("result")

        return ctx.sdk.with_idempotency(data.get("key", "credit:a"), once, keep_days=2)

    return lambda: stack.rows("vendors")[0].n


@pytest.fixture
def things(stack):
    def make(rows, projection="ALL"):
        stack.deploy_app(App(tables={"things": Table("things", indexes=["by-status"])}))
        index = {"by-status": {"status": "S", "data": "S"}}
        stack.create_table("things", {"name": "S", "size": "N"}, indexes=index, projection=projection)
        stack.fill("things", rows)

    return make
