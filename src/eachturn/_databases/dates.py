"""Dates and times that PostgreSQL holds and Python cannot: 'infinity', a year BC or after 9999, and the time 24:00.

psycopg fails a whole result for one of them. Here each is read as the server's own text, which it also takes back.
`date.max` could not stand for 'infinity', since many tables hold that very day.
"""

from __future__ import annotations

from datetime import MAXYEAR, MINYEAR, UTC, datetime
from typing import Any

import psycopg
from psycopg.abc import AdaptContext, Buffer
from psycopg.adapt import Loader
from psycopg.pq import Format


class _ValueOrText(Loader):
    def __init__(self, oid: int, context: AdaptContext | None = None) -> None:
        super().__init__(oid, context)
        usual = psycopg.adapters.get_loader(oid, Format.TEXT)
        assert usual is not None
        self._load = usual(oid, context).load

    def load(self, data: Buffer) -> Any:
        try:
            value = self._load(data)
            if type(value) is datetime and value.year in (MINYEAR, MAXYEAR) and value.tzinfo:
                # Raises for a moment that Python can hold only in the session's time zone.
                value.astimezone(UTC)
        except (psycopg.DataError, OverflowError):
            return bytes(data).decode()
        return value


def read_odd_dates_as_text(connection: psycopg.Connection[Any]) -> None:
    for name in ("date", "timestamp", "timestamptz", "time", "timetz"):
        connection.adapters.register_loader(name, _ValueOrText)
