"""DynamoDB's arithmetic: the size of an item, the units that a write costs, and the limit on one partition key."""

import time
from base64 import b64decode
from collections import Counter, deque
from math import ceil

UNITS_A_SECOND = 1_000


def size(item):
    """Bytes, by the rules in DynamoDB's guide."""
    return sum(len(name.encode()) + _value_size(value) for name, value in item.items())


def _value_size(value):
    ((kind, content),) = value.items()
    if kind == "S":
        return len(content.encode())
    if kind == "B":
        return len(b64decode(content))
    if kind == "N":
        return 1 + ceil(len(content.replace(".", "").strip("-0")) / 2)
    if kind == "M":
        return 3 + len(content) + size(content)
    if kind == "L":
        return 3 + len(content) + sum(map(_value_size, content))
    if kind in ("SS", "NS", "BS"):
        return sum(_value_size({kind[0]: member}) for member in content)
    return {"BOOL": 1, "NULL": 1}[kind]


def write_units(item):
    return ceil(size(item) / 1024) or 1


class RecentWrites:
    """The write units that each partition key has taken in the last second."""

    def __init__(self):
        self._writes, self._totals = deque(), Counter()
        self.busiest = 0

    def has_room_for(self, units_by_key):
        self._forget_old_writes()
        return all(self._totals[key] + units <= UNITS_A_SECOND for key, units in units_by_key.items())

    def add(self, units_by_key):
        self._forget_old_writes()
        for key, units in units_by_key.items():
            self._writes.append((time.monotonic(), key, units))
            self._totals[key] += units
            self.busiest = max(self.busiest, self._totals[key])

    def _forget_old_writes(self):
        oldest = time.monotonic() - 1
        while self._writes and self._writes[0][0] <= oldest:
            _, key, units = self._writes.popleft()
            self._totals[key] -= units
            if not self._totals[key]:
                del self._totals[key]
