"""Which sources tell their loop that a cursor names the same item in any later run."""

import sqlite3
from datetime import date

import pytest

from eachturn._model.sources import SKIP, Gauge, asking
from eachturn.enumerators import batches, date_range, nested, sequence, sql_rows, throttle


def keyed(*_):
    return sequence([1, 2], key=int, cursor=None)


def indexed(*_):
    return sequence([1, 2], cursor=None)


def empty_at_first(parent, cursor):
    return sequence(range(parent - 1), key=int, cursor=cursor)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (keyed, True),
        (indexed, False),
        (lambda: date_range(date(2027, 1, 1), date(2027, 1, 3), cursor=None), True),
        (lambda: sql_rows(sqlite3.connect(":memory:"), "SELECT 1 AS id", key="id", cursor=None), True),
        (lambda: throttle(keyed, bool, 1, cursor=None), True),
        (lambda: throttle(indexed, bool, 1, cursor=None), False),
        (lambda: batches(keyed, 1, cursor=None), False),
        (lambda: nested(keyed, keyed, keyed, cursor=None), True),
        (lambda: nested(keyed, empty_at_first, cursor=None), True),
        (lambda: nested(indexed, keyed, cursor=None), False),
        (lambda: nested(keyed, keyed, indexed, cursor=None), False),
    ],
)
def test_a_source_says_whether_its_cursors_name_its_items(source, expected):
    with asking(pairs := source(), gauge := Gauge()):
        first = next(pairs)
    while first[0] is SKIP:
        first = next(pairs)
    assert gauge.names_items is expected
