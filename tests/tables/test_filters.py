"""Filters mean the same wherever they are tested, and make only requests that the real DynamoDB takes."""

import operator
import random
import re
from datetime import UTC, date, datetime
from decimal import Decimal

import pytest

TEXTS = ["a", "ab", "abc", "b", "ba", "é", "a\U0010ffff\U0010ffff\U0010ffffz", "#n0 = :v0"]
NUMBERS = [-3, 0, 1, 2, Decimal("2.5"), 10]
COLUMNS = {"name": TEXTS[:3], "size": NUMBERS, "status": TEXTS, "data": TEXTS, "a.b": TEXTS, "count": NUMBERS}
ORDERS = {"lt": operator.lt, "lte": operator.le, "gt": operator.gt, "gte": operator.ge}


def holds(found, op, value):
    if op in ("eq", "ne"):
        return (found == value) == (op == "eq")
    if op in ("in", "not_in"):
        return (found in value) == (op == "in")
    if op == "exists":
        return (found is not None) == value
    if found is None:
        return False
    if op == "between":
        return value[0] <= found <= value[1]
    if op == "begins_with":
        return found.startswith(value)
    return value in found if op == "contains" else ORDERS[op](found, value)


def any_test(rng, values):
    text = isinstance(values[0], str)
    op = rng.choice(["eq", "ne", "in", "not_in", "between", "exists", *ORDERS, *["begins_with", "contains"] * text])
    if op in ("in", "not_in"):
        padding = [f"x{n}" if text else 100 + n for n in range(rng.choice([0, 0, 120]))]
        return op, padding + rng.sample(values, rng.randrange(4))
    if op == "between":
        return op, sorted(rng.choices([*values, ""] if text else values, k=2))
    return op, rng.random() < 0.7 if op == "exists" else rng.choice(values)


def assert_dynamodb_would_take(request):
    """What the emulator lets pass."""
    parts = [request.get(f"{part}Expression", "") for part in ("KeyCondition", "Filter", "Projection")]
    names, values = request.get("ExpressionAttributeNames", {}), request.get("ExpressionAttributeValues", {})
    assert set(re.findall(r"[#:]\w+", " ".join(parts))) == {*names, *values}
    assert all(len(part) <= 4096 and "((" not in part for part in parts)
    assert all(choices.count(":") <= 100 for choices in re.findall(r"IN \(.*?\)", parts[1]))
    if parts[0]:
        keys = {"name", "size"} if "IndexName" not in request else {"status", "data"}
        assert not keys & {names[alias] for alias in re.findall(r"#\w+", parts[1])}
        bounds = [values[alias].get("S", "0") for alias in re.findall(r":\w+", parts[0])]
        assert all(0 < len(bound.encode()) <= 1024 for bound in bounds)


@pytest.fixture
def found(stack):
    """The keys of the rows that a loop meets, for each of the filters."""

    def found(*cases, **options):
        met = [[] for _ in cases]

        @stack.define
        def look(data, ctx):
            for filters, keys in zip(cases, met, strict=True):
                ctx.job.each("things", filters, lambda row, k=keys: k.append((row["name"], row["size"])), **options)

        answer = stack.try_job("look")
        assert not answer.get("error")
        for call in stack.calls:
            if call.table == "things" and call.operation in ("Query", "Scan"):
                assert_dynamodb_would_take(call.params)
        return [sorted(keys) for keys in met]

    return found


@pytest.mark.parametrize(("projection", "columns"), [("ALL", None), ("ALL", ["a.b"]), ("KEYS_ONLY", None)])
def test_random_filters_match_what_plain_python_matches(things, found, projection, columns):
    rng = random.Random(f"{projection}{columns}")
    rows = [
        {column: rng.choice(values) for column, values in COLUMNS.items() if column in ("status", "data")}
        | {column: rng.choice(COLUMNS[column]) for column in ("a.b", "count") if rng.random() < 0.8}
        | {"name": name, "size": size}
        for name in COLUMNS["name"]
        for size in NUMBERS
    ]
    things(rows, projection)
    cases = []
    for _ in range(60):
        tested = rng.sample(list(COLUMNS), rng.randint(1, 2))
        filters = {column: dict(any_test(rng, COLUMNS[column]) for _ in range(rng.randint(1, 2))) for column in tested}
        if pinned := rng.choice([None, "name", "status"]):
            filters.setdefault(pinned, {})["eq"] = rng.choice(rows)[pinned]
        cases.append(filters)

    results = found(*cases, columns=columns)

    for filters, keys in zip(cases, results, strict=True):
        tests = [(column, *test) for column, tests in filters.items() for test in tests.items()]
        wanted = [row for row in rows if all(holds(row.get(column), op, value) for column, op, value in tests)]
        assert keys == sorted((row["name"], row["size"]) for row in wanted), filters
    assert sum(map(bool, results)) > 15


def test_bounds_that_no_key_could_be_still_filter(things, found):
    things([{"name": "a", "size": n, "status": "s", "data": text} for n, text in enumerate([TEXTS[6], "b", "\ud7ff!"])])
    tests = [{"between": ["", "b"]}, {"begins_with": "a"}, {"lt": "b" * 2000}, {"begins_with": "\ud7ff"}, {"lt": ""}]

    results = found(*({"status": "s", "data": test} for test in tests))

    assert [[size for _, size in keys] for keys in results] == [[0, 1], [0], [0, 1], [2], []]


def test_filters_and_columns_too_long_for_one_expression_still_apply(things, found):
    row = {f"c{n}": 1 for n in range(9)}
    things([row | {"name": "a", "size": 1}, row | {"name": "a", "size": 2, "c8": 500}])
    filters = {column: {"in": list(range(100))} for column in row}

    assert found(filters, columns=[f"c{n}" for n in range(700)]) == [[("a", 1)]]


def test_dates_floats_none_and_members_can_be_filtered_on(things, found):
    first = {"day": "2027-01-01", "at": "2027-01-01T09:00:00.000Z", "rate": 0.1, "tags": ["x"], "on": True, "no": None}
    things([first | {"name": "a", "size": 1}, {"name": "a", "size": 2, "tags": {"y"}, "on": 1, "no": "set"}])
    cases = [{"day": date(2027, 1, 1)}, {"at": datetime(2027, 1, 1, 9, tzinfo=UTC)}, {"rate": 0.1}, {"no": None}]
    cases += [{"tags": {"contains": "x"}}, {"on": {"in": [True, *range(2, 200)]}}]

    assert found(*cases, {"day": None}, {"tags": {"contains": "y"}}) == [[("a", 1)]] * 6 + [[("a", 2)]] * 2


def test_a_mistake_in_a_loop_names_its_value_and_fails_the_turn_even_if_swallowed(stack, things, kind):
    things([{"name": "a", "size": 1}])
    mistakes = [
        ({"table": "thing"}, "no table 'thing'. Use one of things"),
        ({"index": "by-size"}, "no index 'by-size'. Name one that it has: by-status"),
        ({"filters": {"size": {"above": 1}}}, "'above'. Use one of eq"),
        ({"page_size": 1001}, "1001. Give a whole number from 1 to 1,000"),
        ({"page_size": 0}, "page_size is 0"),
        ({"columns": "size"}, "Give a list of column names"),
        ({"columns": 5}, "Give a list of column names"),
        ({"filters": {"size": "1"}}, kind.number_type),
        ({"filters": {"name": "a", "size": True}}, kind.number_type),
        ({"filters": {"count": {"between": [2, 1]}}}, "[low, high]"),
        ({"filters": {"count": {"between": [1, float("nan")]}}}, "a finite number"),
        ({"filters": {"status": {"in": "ab"}}}, "a list of values"),
        ({"filters": {"at": datetime.fromisoformat("2027-01-01")}}, "no time zone"),
    ]
    met = []

    @stack.define
    def mistaken(data, ctx):
        try:
            ctx.job.each(**{"table": "things", "filters": None, "fn": met.append} | mistakes[data["n"]][0])
        except Exception:
            return "swallowed"

    for n, (_, words) in enumerate(mistakes):
        error = stack.try_job("mistaken", data={"n": n}).error
        assert error.code == "JOB_SETUP"
        assert words in error.message
    assert met == []
