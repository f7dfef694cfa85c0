"""Each type of column keeps its values, and a filter on it means the same in SQL as it does on a row."""

from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from ipaddress import ip_address, ip_interface, ip_network
from uuid import UUID

import pytest

from eachturn import App, InvalidValue, Postgres, Table

NOON = datetime(2030, 1, 1, 12, 0, 0, 1, tzinfo=UTC)
WORDS = {"'a'": "a", "'B'": "B", "'A'": "A", "'é'": "é", "'a%'": "a%", "'a_'": "a_", "'a\\'": "a\\", "''": ""}
# For each type, some values as SQL and as a job reads them.
VALUES = {
    'text COLLATE "en-x-icu"': WORDS,
    "text COLLATE ignoring_case": WORDS,
    "citext": WORDS,
    "char(3)": WORDS,
    "smallint": {"-1": -1, "2": 2},
    "cents": {"1.5": Decimal("1.50"), "2": Decimal("2.00")},
    "numeric": {"1e40": Decimal(10**40), "0.1": Decimal("0.1")},
    "real": {"0.1": 0.1, "2": 2.0, "'Infinity'": Decimal("Infinity")},
    "boolean": {"true": True, "false": False},
    "bytea": {"'\\x25ff'": b"%\xff", "'\\x00'": b"\x00", "'\\x5c'": b"\\", "'\\x25'": b"%"},
    "uuid": {f"'{UUID(int=n)}'": UUID(int=n) for n in (1, 2**127)},
    "timestamptz": {"'2030-01-01 13:00:00.000001+01'": NOON, "'2030-01-01 12:00Z'": NOON.replace(microsecond=0)},
    "timestamp": {"'2030-01-01 12:00:00.000001'": NOON.replace(tzinfo=None)},
    "date": {"'2030-01-01'": date(2030, 1, 1), "'0999-01-01'": date(999, 1, 1)},
    "time": {"'09:30'": time(9, 30)},
    "interval": {"'1 year'": timedelta(365), "'362 days'": timedelta(362), "'-0.5 s'": timedelta(seconds=-0.5)},
    "mood": {"'sad'": "sad", "'happy'": "happy"},
    "inet": {"'10.0.0.1'": ip_address("10.0.0.1"), "'10.0.0.1/8'": ip_interface("10.0.0.1/8")},
    "cidr": {"'fd00::/8'": ip_network("fd00::/8")},
    "macaddr": {"'08:00:2b:01:02:03'": "08:00:2b:01:02:03"},
    "int[]": {"'{1,2}'": [1, 2], "'{}'": [], "'{NULL,1}'": [None, 1], "'{{1},{2}}'": [[1], [2]]},
    "mood[]": {"'{sad,happy}'": ["sad", "happy"], "'{happy}'": ["happy"]},
    "citext[]": {"'{a,\"b,c\"}'": ["a", "b,c"], "'{A}'": ["A"]},
    "uuid[]": {f"'{{{UUID(int=1)}}}'": [UUID(int=1)]},
    "json": {"'{\"a\": 1}'": {"a": 1}, "'{\"a\": true}'": {"a": True}},
    "jsonb": {"'1.5'": 1.5, "'2'": 2, "'\"a%\"'": "a%", "'\"B\"'": "B", "'[2, \"B\"]'": [2, "B"], "'null'": None},
}
PRELUDE = """
    CREATE EXTENSION citext;
    CREATE TYPE mood AS ENUM ('sad', 'happy');
    CREATE DOMAIN cents AS numeric(10, 2);
    CREATE COLLATION ignoring_case (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
"""


@pytest.fixture
def ask(stack):
    """Makes a table whose column "v" holds these values, and returns what a function gives in a job."""

    def ask(kind, values, fn):
        tables = {"t": Table("t", database="main")}
        stack.deploy_app(App(databases={"main": Postgres(secret_id="shop/db")}, tables=tables))
        rows = ", ".join(f"({value})" for value in values)
        create = f"CREATE TABLE t (id serial PRIMARY KEY, v {kind}); INSERT INTO t (v) VALUES {rows}"
        stack.create_schema("main", PRELUDE + create)
        answers = []

        @stack.define
        def look(data, ctx):
            answers.append(fn(ctx))

        run = stack.run_to_end("look")
        assert run.status == "completed", run.error
        return answers[-1]

    return ask


def matching(ctx, test):
    return [row["v"] for row in ctx.sdk.read_list("t", {"v": test}, live=True)]


def same(one, other):
    return one == other and repr(one).count("True") == repr(other).count("True")


def alike(one, other):
    return type(one) is type(other) or {type(one), type(other)} <= {int, float, Decimal}


MEANINGS = {
    "eq": same,
    "ne": lambda found, value: not same(found, value),
    "lt": lambda found, value: alike(found, value) and found < value,
    "gte": lambda found, value: alike(found, value) and found >= value,
    "in": lambda found, values: any(same(found, value) for value in values),
    "not_in": lambda found, values: not any(same(found, value) for value in values),
    "between": lambda found, ends: alike(found, ends[0]) and ends[0] <= found <= ends[1],
    "begins_with": lambda found, value: alike(found, value) and found.startswith(value),
    "contains": lambda found, value: (
        (isinstance(found, list) or (isinstance(found, str | bytes) and alike(found, value))) and value in found
    ),
    "exists": lambda found, wanted: (found is not None) == wanted,
}


def filters_for(kind, values):
    yield from [("exists", True), ("exists", False), ("in", []), ("not_in", []), ("in", values), ("not_in", values[:2])]
    for value in values:
        yield from [("eq", value), ("ne", value), ("in", [value, None]), ("not_in", [value, None])]
        if isinstance(value, str | bytes):
            yield from [("begins_with", value), ("contains", value[-1:])]
        if isinstance(value, list):
            yield from (("contains", member) for member in value if not isinstance(member, list))
        if not (value is None or isinstance(value, list | dict) or kind in ("mood", "boolean", "inet", "cidr")):
            yield from [("lt", value), ("gte", value), ("between", [value, value])]


@pytest.mark.parametrize("kind", VALUES)
def test_every_operator_means_what_it_does_in_python(ask, kind):
    values = [*VALUES[kind].values(), None]
    filters = list(filters_for(kind, values))
    found = ask(kind, [*VALUES[kind], "NULL"], lambda ctx: [matching(ctx, dict([one])) for one in filters])
    for (op, operand), rows in zip(filters, found, strict=True):
        assert rows == [value for value in values if MEANINGS[op](value, operand)], (op, operand)


def test_values_keep_their_types_in_a_replay(stack):
    columns = {f"c{n}": (kind, *list(VALUES[kind].items())[-1]) for n, kind in enumerate(VALUES)}
    columns["range"] = ("int4range", "'[1,5)'", "[1, 5)")
    stack.deploy_app(App(databases={"main": Postgres(secret_id="shop/db")}, tables={"t": Table("t", database="main")}))
    made = ", ".join(f"{name} {kind} DEFAULT {sql}" for name, (kind, sql, _) in columns.items())
    stack.create_schema("main", f"{PRELUDE} CREATE TABLE t (id int PRIMARY KEY, {made}); INSERT INTO t VALUES (1)")
    seen = []

    @stack.define
    def look(data, ctx):
        def read_then_die(row):
            seen.extend([row, ctx.sdk.read("t", 1), *ctx.sdk.read_list("t", {"id": 1})])
            ctx.sdk.once("report", lambda: None)
            if stack.sql("main", "DELETE FROM t RETURNING id"):
                stack.kill()

        ctx.job.each("t", None, read_then_die)

    assert stack.run_to_end("look").summary == "1 done, 0 failed"
    expected = {"id": 1} | {name: value for name, (_, _, value) in columns.items()}
    assert list(map(repr, seen)) == [repr(expected)] * 6


@pytest.mark.parametrize(
    ("kind", "sql", "test", "count"),
    [
        ("timestamptz", "'2030-01-01 12:00Z'", "2030-01-01T13:00:00+01:00", 1),
        ("timestamptz", "'2030-01-01 00:00Z'", {"gte": date(2030, 1, 1)}, 1),
        ("timestamp", "'2030-01-01 12:00'", datetime(2030, 1, 1, 13, tzinfo=timezone(timedelta(hours=1))), 1),
        ("date", "'2030-01-02'", {"gt": "2030-01-01"}, 1),
        ("uuid", f"'{UUID(int=10)}'", str(UUID(int=10)).upper(), 1),
        ("smallint", "2", {"lt": 10**30, "gt": 1.5, "in": [2, 2.5, 10**30]}, 1),
        ("cents", "1.5", {"gt": Decimal("1.499")}, 1),
        ("real", "0.1", 0.100000001, 0),
        ("numeric", "'NaN'", {"gt": 0}, 0),
        ("char(3)", "'a'", "a ", 0),
    ],
)
def test_an_operand_is_converted_to_the_type_of_its_column(ask, kind, sql, test, count):
    assert len(ask(kind, [sql], lambda ctx: matching(ctx, test))) == count


@pytest.mark.parametrize(
    ("kind", "test", "said"),
    [
        ("mood", {"gt": "sad"}, "which a column of the type mood does not take"),
        ("mood", "glad", "Use one of happy, sad."),
        ("date", {"begins_with": "2030"}, "does not take"),
        ("date", {"lt": NOON}, "a date with no time"),
        ("timestamptz", {"lt": NOON.replace(tzinfo=None)}, "no time zone"),
        ("int", "7", "a whole number"),
        ("text", "a\0", "no NUL"),
        ("uuid", "7", "a UUID"),
        ("numeric", {"lt": float("nan")}, "NaN"),
    ],
)
def test_a_filter_with_no_exact_meaning_is_refused(ask, kind, test, said):
    def refusal(ctx):
        with pytest.raises(InvalidValue) as raised:
            matching(ctx, test)
        return str(raised.value)

    assert said in ask(kind, ["NULL"], refusal)
