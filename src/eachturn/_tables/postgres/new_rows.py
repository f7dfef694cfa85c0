"""What a new row gets that the job did not give: its key, its times and its defaults.

A key that the server generates is drawn before the insert, from the column's own sequence or default, and is recorded
in the history. So a create is known by its key as any other write is, and the rows of one transaction can refer to
each other before it has begun. No other default is drawn early, since it may be a number that must have no gaps.
"""

from __future__ import annotations

from collections.abc import Collection
from datetime import datetime
from itertools import count

import sqlalchemy as sa

from eachturn._databases.database import database
from eachturn._engine.scope import current
from eachturn._model.app import Row
from eachturn._model.entries import new_uid
from eachturn._tables.interface import Target
from eachturn._tables.postgres.shapes import shape_of
from eachturn._tables.postgres.statements import evaluating_defaults
from eachturn._tables.writes import Recall

_TIMES = ("timestamptz", "timestamp")
# Django and Rails fill these in themselves, and so declare them NOT NULL with no default.
_STAMPS = ("created_at", "updated_at")


def generated(target: Target, row: Row, recall: Recall) -> tuple[Row, bool]:
    columns, runtime = shape_of(target).columns, current().runtime
    missing = [columns[name] for name in target.keys if name not in row]
    drawn = [column.name for column in missing if column.default]
    # Django makes a UUID key in Python, so its column has no default.
    is_uuid = len(target.keys) == 1 and columns[target.keys[0]].kind == "uuid"
    ids = [one.name for one in missing if not one.default and (is_uuid or (one.name, one.kind) == ("uid", "text"))]
    stamps = times(target, row, runtime.now())
    wanted, values = [*drawn, *ids, *stamps], dict[str, object]()
    # What is recalled may be for a create that was given other columns.
    while not values.keys() >= set(wanted):
        values = recall(lambda: stamps | _defaults(target, drawn) | {n: columns[n].stored(new_uid()) for n in ids})
    return {name: values[name] for name in wanted}, bool(drawn or ids)


def times(target: Target, given: Collection[str], now: datetime) -> Row:
    """The times of a new row that neither the job nor a default supplies."""
    columns, created = shape_of(target).columns, target.table.created
    return {
        name: column.stored(now)
        for name, column in columns.items()
        if name not in given and not column.has_default
        if (name == created and column.kind in (*_TIMES, "text"))
        or (name in _STAMPS and column.kind in _TIMES and not column.nullable)
    }


def dry_defaults(target: Target, row: Row) -> Row:
    """The other columns of a row that a dry try creates. Triggers do not run, and a generated column is None."""
    others = [column for name, column in shape_of(target).columns.items() if name not in row]
    nulls = dict.fromkeys(column.name for column in others)
    with_default = [column.name for column in others if column.default]
    return nulls | times(target, row, current().runtime.now()) | _defaults(target, with_default)


class _StandIns:
    """The numbers that a dry try gives in place of a sequence's, which not even a rollback would put back."""

    def __init__(self) -> None:
        self.numbers = count(-1, -1)


def _defaults(target: Target, names: list[str]) -> Row:
    scope, shape = current(), shape_of(target)
    values = {}
    for column in (shape.columns[name] for name in names):
        if scope.turn.info.is_dry and "nextval(" in str(column.default):
            number = next(scope.turn.state(_StandIns).numbers)
            values[column.name] = str(number) if column.kind == "text" else number
    if not (asked := [name for name in names if name not in values]):
        return values

    def evaluate(connection: sa.Connection) -> Row:
        return shape.row(dict(zip(asked, connection.execute(evaluating_defaults(shape, asked)).one(), strict=True)))

    server = database(scope.runtime, str(target.table.database))
    return values | (server.rehearse(evaluate) if scope.turn.info.is_dry else server.read(evaluate, trusted=True))
