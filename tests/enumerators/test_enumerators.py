"""Sequences, dates, and the enumerators that combine other sources."""

import random
import sqlite3
import subprocess
import sys
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from ipaddress import ip_address
from itertools import cycle, islice
from pathlib import PurePosixPath
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest

from eachturn import Hold, InvalidCursor, SetupError
from eachturn.enumerators import SKIP, batches, date_range, nested, sequence, throttle
from resuming import every, items, name, resumable_items, stored, walk

DAY = timedelta(days=1)
JANUARY = date(2027, 1, 1)
NOON = datetime(2027, 1, 1, 12, tzinfo=UTC)


Size = Enum("Size", ["SMALL", "LARGE"])


@dataclass
class Seat:
    row: int
    holder: str | None


def listed(values, key=None, **options):
    return lambda cursor: sequence(values, key=key, cursor=cursor, **options)


def itself(item):
    return item


def gappy(values):
    """A source of the job's own, with tuples for cursors, that finds nothing where a value is None."""

    def source(cursor):
        for at in range(0 if cursor is None else cursor[1] + 1, len(values)):
            yield SKIP if values[at] is None else values[at], ("at", at)

    return source


def with_gaps(choose, most):
    return [choose.choice([None, n, n]) for n in range(choose.randint(0, most))]


def present(values):
    return [value for value in values if value is not None]


def test_importing_the_enumerators_loads_no_service_library():
    code = "import sys, eachturn.enumerators; sys.exit(bool({'boto3', 'botocore', 'stripe'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


@pytest.mark.parametrize("seed", range(10))
def test_interrupted_anywhere_each_enumerator_yields_what_one_pass_does(seed):
    choose = random.Random(seed)
    values, size = with_gaps(choose, 20), choose.randint(1, 5)
    found = present(values)
    inners = {value: with_gaps(choose, 4) for value in found}
    pairs = [inner for value in found for inner in present(inners[value])]
    step = choose.choice([1, 2, 7, -1, -3]) * DAY

    def two_deep(cursor):
        return nested(gappy(values), lambda value, cursor: gappy(inners[value])(cursor), cursor=cursor)

    assert resumable_items(listed(values)) == values
    assert resumable_items(listed(choose.sample(found, len(found)), itself)) == found
    assert resumable_items(lambda c: throttle(gappy(values), bool, 5, cursor=c)) == found
    assert resumable_items(two_deep) == pairs
    for source, flat in ((gappy(values), found), (two_deep, pairs)):
        expected = [flat[at : at + size] for at in range(0, len(flat), size)]
        assert resumable_items(lambda c, source=source: batches(source, size, cursor=c)) == expected
    assert resumable_items(lambda c: date_range(JANUARY, JANUARY + seed * step, step, cursor=c)) == [
        JANUARY + n * step for n in range(seed)
    ]


@pytest.mark.parametrize(
    "keys",
    [
        ["", "007", "é"],
        [0, 1.5, 2**70],
        [JANUARY, JANUARY + DAY],
        [NOON, NOON + timedelta(microseconds=1)],
        [Decimal("0.1"), Decimal("0.10000000000000000001")],
        [UUID(int=1), UUID(int=2)],
        [b"\x00", b"\xff"],
        [(JANUARY, 9), (JANUARY, 10)],
        ["a\ud83d", "b"],
        [bytearray(b"a"), bytearray(b"b")],
        [-DAY, timedelta(microseconds=1), timedelta.max],
        [ip_address("192.0.2.9"), ip_address("192.0.2.10")],
        [PurePosixPath("a/b"), PurePosixPath("c")],
        [Size.SMALL, Size.LARGE],
        [Seat(9, None), Seat(10, "Ana")],
        [{1, 2}, {1, 3}, frozenset({2})],
        [{"id": 1, "due": None}, {"due": None, "id": 2}],
    ],
)
def test_keys_keep_their_type_through_a_cursor(keys):
    assert [row["k"] for row in resumable_items(listed([{"k": key} for key in reversed(keys)], "k"))] == keys
    assert resumable_items(listed(keys, itself, descending=True)) == keys[::-1]


def test_a_key_is_stored_data_whose_form_stays():
    key = ("a", 1, JANUARY, NOON, Decimal("1.50"), UUID(int=1), b"\xff")
    assert next(listed([key], itself)(None))[1] == [
        "a",
        1,
        {"date": "2027-01-01"},
        {"datetime": "2027-01-01T12:00:00+00:00"},
        {"decimal": "1.50"},
        {"uuid": "00000000-0000-0000-0000-000000000001"},
        {"bytes": "ff"},
    ]


@pytest.mark.parametrize("key", [None, itself])
def test_a_list_is_walked_backwards_but_never_turned_round_midway(key):
    assert resumable_items(listed([1, 2, 3], key, descending=True)) == [3, 2, 1]
    for descending in (True, False):
        _, cursor = next(listed([1, 2, 3], key, descending=descending)(None))
        with pytest.raises(InvalidCursor, match="other direction"):
            next(listed([1, 2, 3], key, descending=not descending)(stored(cursor)))


def test_a_job_that_moves_its_item_s_key_ahead_is_stopped_before_it_meets_that_item_again(stack):
    tasks, seen = [{"due": n} for n in range(3)], []

    def postpone(task):
        seen.append(task["due"])
        task["due"] += 10

    @stack.define
    def snooze(data, ctx):
        ctx.job.each_in(listed(tasks, "due"), postpone, page_size=2)

    run = stack.run_to_end("snooze")
    assert (run.status, run.error.code, seen) == ("stopped", "JOB_INVALID_CURSOR", [0])
    assert "changed the key" in run.error.message


def test_a_job_may_take_its_item_apart():
    assert [item.pop("id") for item, _ in listed([{"id": 1}, {"id": 2}], "id")(None)] == [1, 2]


def counting(cursor):
    """A source that keeps its place in one dict, and changes a list inside it."""
    place = cursor or {"at": [0]}
    while place["at"][0] < 3:
        place["at"][0] += 1
        yield place["at"][0], place


def counting_flat(cursor):
    place = cursor or {"at": 0}
    while place["at"] < 3:
        place["at"] += 1
        yield place["at"], place


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (lambda c: batches(counting_flat, 2, cursor=c), [[1, 2], [3]]),
        (lambda c: throttle(counting, bool, 1, cursor=c), [1, 2, 3]),
        (lambda c: batches(counting, 2, cursor=c), [[1, 2], [3]]),
        (lambda c: nested(counting, lambda _, inner: counting(inner), cursor=c), [1, 2, 3] * 3),
    ],
    ids=["flat", "throttle", "batches", "nested"],
)
def test_a_cursor_that_is_changed_in_place_can_be_wrapped(source, expected):
    assert resumable_items(source) == expected
    assert [cursor for _, cursor in source(None)] == [stored(cursor) for _, cursor in source(None)]


def test_a_list_that_the_job_shrinks_is_walked_by_key_and_refused_by_index():
    left = list("abcde")
    assert walk(listed(left, itself), every(2), left.remove) == [(letter, letter) for letter in "abcde"]
    for lengths in (every(1), every(None)):
        left = list("abcde")
        with pytest.raises(SetupError, match=r"had 5 items and now has 4.*key="):
            walk(listed(left), lengths, left.remove)


@pytest.mark.parametrize(("size", "expected"), [(None, list("abcde")), (2, [["a", "b"], ["c", "d"], ["e"]])])
def test_a_job_interrupted_after_every_item_handles_each_once(stack, size, expected):
    seen, letters = [], listed(list("abcde"))

    @stack.define
    def spell(data, ctx):
        ctx.job.each_in((lambda c: batches(letters, size, cursor=c)) if size else letters, seen.append, page_size=1)

    run = stack.run_to_end("spell")
    assert (run.status, run.turns, seen) == ("completed", len(expected), expected)


def test_a_batch_that_was_fetched_and_not_run_is_fetched_again():
    def source(cursor):
        return batches(listed(range(1, 13)), 4, cursor=cursor)

    fetching = source(None)
    (_, cursor), _ = next(fetching), next(fetching)
    assert next(source(stored(cursor)))[0] == [5, 6, 7, 8]


def test_a_last_batch_that_grew_keeps_its_name():
    ((_, short),), ((_, grown),) = (batches(listed(ids, itself), 4, cursor=None) for ids in ([1, 2], [1, 2, 3]))
    assert name(short) == name(grown)


def test_an_empty_stretch_moves_the_cursor():
    empty = gappy([None, None])
    for pairs in (
        batches(empty, 2, cursor=None),
        throttle(empty, bool, 5, cursor=None),
        nested(empty, pytest.fail, cursor=None),
        nested(listed([1, 2]), lambda _, cursor: [], cursor=None),
    ):
        assert [item for item, _ in pairs] == [SKIP, SKIP]


def invoices_of(vendor, cursor):
    return sequence([f"{vendor}{n}" for n in (1, 2, 3)], cursor=cursor)


@pytest.mark.parametrize("key", [itself, None])
def test_a_vendor_removed_midway_costs_the_next_vendor_nothing(stack, key):
    vendors, seen = ["a", "b"], []

    @stack.define
    def pay(data, ctx):
        ctx.job.each_in(lambda c: nested(listed(vendors, key), invoices_of, cursor=c), seen.append, page_size=2)

    stack.fire("pay")
    vendors.remove("a")
    stack.settle()

    run = stack.run("pay")
    if key:
        assert (run.status, run.done, seen) == ("completed", 5, ["a1", "a2", "b1", "b2", "b3"])
    else:
        assert (run.status, seen) == ("stopped", ["a1", "a2"])
        assert "key=" in str(run.error)


def test_an_empty_stretch_before_the_outer_item_in_hand_keeps_its_place():
    vendors = ["a", "b"]

    def source(cursor):
        return nested(lambda c: gappy(vendors)(c), invoices_of, cursor=cursor)

    cursor = stored({"after": None, "inside": [["at", 1], {"$id": 0, "of": 3}]})
    vendors[0] = None
    skipped, cursor = next(source(cursor))
    assert (skipped, next(source(stored(cursor)))[0]) == (SKIP, "b2")


def test_each_deeper_source_is_given_the_items_around_it():
    def lines(vendor, invoice, cursor):
        return sequence([(vendor, invoice, 1), (vendor, invoice, 2)], cursor=cursor)

    found = resumable_items(lambda c: nested(listed(["a", "b"]), invoices_of, lines, cursor=c))
    assert found == [(vendor, f"{vendor}{n}", line) for vendor in "ab" for n in (1, 2, 3) for line in (1, 2)]


@pytest.mark.parametrize("wrap", ["batches", "nested"])
def test_an_item_met_under_another_cursor_after_a_crash_is_emailed_once(stack, wrap):
    tokens = iter(range(1_000))

    def people(cursor):
        return [(who, {"$id": who, "token": next(tokens)}) for who in "abc" if not cursor or who > cursor["$id"]]

    @stack.define
    def greet(data, ctx):
        def send(item):
            ctx.sdk.send_email("billing", to=f"{item[0]}@example.com", subject="Hello", body="Hello")

        if wrap == "batches":
            ctx.job.each_in(lambda c: batches(people, 1, cursor=c), send)
        else:
            ctx.job.each_in(lambda c: nested(people, lambda who, c: sequence([who], cursor=c), cursor=c), send)

    stack.crash(after_emails=2)
    assert stack.run_to_end("greet").status == "completed"
    assert stack.recipients == ["a@example.com", "b@example.com", "c@example.com"]


def test_a_throttle_holds_the_run_and_spends_no_attempt(stack):
    seen, busy = [], [True]

    @stack.define
    def gently(data, ctx):
        ctx.job.each_in(lambda c: throttle(listed([1, 2, 3]), lambda: seen and busy, 120, cursor=c), seen.append)

    run = stack.fire("gently")
    stack.advance(60)
    assert not stack.take_turn()
    assert (stack.run("gently").status, stack.run("gently").attempt, seen) == ("held", 0, [1])
    busy.clear()
    stack.settle()
    assert (stack.run("gently", run.run).status, seen) == ("completed", [1, 2, 3])


@pytest.mark.parametrize("allowed", [0, 1, 2])
def test_a_throttle_is_asked_before_each_use_of_its_source(allowed):
    uses = []

    def source(cursor):
        assert allowed
        return ((uses.append(n), n) for n in range(5))

    with pytest.raises(Hold) as held:
        list(throttle(source, lambda: len(uses) == allowed, 30, cursor=None))
    assert (held.value.seconds, len(uses)) == (30, allowed)


def test_a_query_s_result_is_refused_as_a_source():
    with closing(sqlite3.connect(":memory:")) as connection, pytest.raises(SetupError, match="sql_rows"):
        next(batches(lambda _: connection.execute("SELECT 1, 2"), 2, cursor=None))


@pytest.mark.parametrize(("month", "day", "hours"), [(3, 28, 23), (10, 31, 25)])
def test_a_change_of_clocks_keeps_the_time_of_day_and_loses_no_hour(month, day, hours):
    start = datetime(2027, month, day, tzinfo=ZoneInfo("Europe/Berlin"))
    hourly = resumable_items(lambda c: date_range(start, start + DAY, timedelta(hours=1), cursor=c))
    assert [moment.timestamp() - start.timestamp() for moment in hourly] == [3_600 * n for n in range(hours)]
    early = start.replace(hour=2, minute=30) - DAY
    daily = resumable_items(lambda c: date_range(early, early + 3 * DAY, cursor=c))
    assert [(moment.hour, moment.minute) for moment in daily] == [(2, 30)] * 3


def test_a_range_whose_start_has_moved_leaves_no_gap():
    assert next(date_range(JANUARY + 5 * DAY, date.max, cursor="2027-01-01"))[0] == JANUARY + DAY


def test_a_range_may_reach_the_end_of_the_calendar():
    assert items(lambda c: date_range(date.max - DAY, date.max, 7 * DAY, cursor=c)) == [date.max - DAY]


@pytest.mark.parametrize(
    ("pairs", "words"),
    [
        (sequence("abc", cursor=None), "given a str"),
        (sequence({1, 2}, cursor=None), "set, whose order"),
        (sequence([{"id": 1}], key="uid", cursor=None), "key='uid' is not a field"),
        (sequence([1, 1], key=itself, cursor=None), "have the same key=, 1"),
        (sequence([1, "a"], key=itself, cursor=None), "values of one type"),
        (sequence([None], key=itself, cursor=None), "key= is None"),
        (sequence([float("nan")], key=itself, cursor=None), "key= is nan"),
        (date_range("2027-01-01", JANUARY, cursor=None), "two dates"),
        (date_range(JANUARY, NOON, cursor=None), "two dates"),
        (date_range(NOON.replace(tzinfo=None), NOON, cursor=None), "time zone"),
        (date_range(JANUARY, date.max, timedelta(0), cursor=None), "not zero"),
        (date_range(JANUARY, date.max, timedelta(hours=36), cursor=None), "whole days"),
        (date_range(JANUARY, date.max, 1, cursor=None), "timedelta"),
        (batches(listed([1]), 0, cursor=None), "size of batches is 0"),
        (batches(sequence([1], cursor=None), 2, cursor=None), "is a generator. Give a function"),
        (batches(lambda c: None, 2, cursor=None), "returned a NoneType"),
        (batches(lambda c: [1], 2, cursor=None), "yielded a int"),
        (batches(lambda c: [(1, None)], 2, cursor=None), "cursor None"),
        (batches(lambda c: [(1, 1), (2, 1)], 2, cursor=None), "it already had"),
        (batches(lambda c: islice(cycle([(1, [1]), (2, [2])]), 9), 5, cursor=None), "it already had"),
        (batches(lambda c: [(1, {"$id": None})], 2, cursor=None), "is None"),
        (batches(lambda c: [(1, object())], 2, cursor=None), "cannot be stored"),
        (sequence([Decimal("NaN")], key=itself, cursor=None), "key= is Decimal"),
        (sequence([object()], key=itself, cursor=None), "key= is a object"),
        (sequence([1], descending="yes", cursor=None), "True or False"),
        (nested(listed([1]), [2], cursor=None), "inner source of nested is a list"),
        (throttle(listed([1]), True, 5, cursor=None), "`when` is a bool"),
        (throttle(listed([1]), bool, 0, cursor=None), "seconds is 0"),
    ],
)
def test_a_bad_argument_is_refused_by_name(pairs, words):
    with pytest.raises(SetupError, match=words):
        next(pairs)


@pytest.mark.parametrize(
    "source",
    [
        listed([1]),
        listed([1], itself),
        lambda c: date_range(JANUARY, date.max, cursor=c),
        lambda c: batches(listed([1]), 2, cursor=c),
        lambda c: nested(listed([1]), invoices_of, cursor=c),
    ],
)
@pytest.mark.parametrize("cursor", ["page-2", {"page": 2}])
def test_another_source_s_cursor_is_refused(source, cursor):
    with pytest.raises(InvalidCursor, match="did not make"):
        next(source(cursor))
