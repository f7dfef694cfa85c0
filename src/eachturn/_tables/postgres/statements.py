"""The SQL of a create, update or delete. Names come from the catalog and are quoted, and values are parameters.

A statement is built once for all the writes that differ only in their key and values, so it is compiled once too.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import insert
from sqlalchemy.types import NullType

from eachturn._model.app import REMOVE, Add, Row
from eachturn._tables.filters import Term
from eachturn._tables.interface import Target
from eachturn._tables.postgres.conditions import condition, has_key
from eachturn._tables.postgres.shapes import ReflectedShape, shape_of
from eachturn._tables.writes import Write

S = TypeVar("S")

_MOST_KEPT = 256
# For these kinds of key, the column's own `=` agrees with Python's.
_SIMPLE_KEYS = ("integer", "uuid", "text", "numeric", "date")


def may_differ(write: Write) -> list[str]:
    """The columns that an update may leave otherwise than it asks, which must therefore be read back."""
    shape = shape_of(write.target)
    if shape.has_triggers:
        return list(shape.columns)
    inexact = [name for name, value in write.values.items() if not shape.columns[name].keeps(_operand(value))]
    return list(dict.fromkeys([*inexact, *shape.computed]))


def changing(write: Write) -> tuple[sa.Update | sa.Delete, dict[str, Any]]:
    """Returns an update or a delete, and its parameters. It changes no row if the write's condition is unmet.

    An update returns the old values of the columns that `may_differ`, and then their new ones.
    """
    target, shape = write.target, shape_of(write.target)
    simple = [name for name in target.keys if shape.columns[name].kind in _SIMPLE_KEYS]
    terms = [Term(name, "eq", write.key[name]) for name in target.keys if name not in simple]
    terms += [*target.reach, *write.conditions]
    watched = may_differ(write) if write.action == "update" else []

    def build() -> sa.Update | sa.Delete:
        table = shape.table
        is_row = [table.c[name] == _parameter(f"key_{n}") for n, name in enumerate(simple)]
        where = sa.and_(*is_row, condition(target, terms))
        if write.action == "delete":
            return sa.delete(table).where(where)
        statement = sa.update(table).where(where).values(_assignments(shape, write))
        if not watched:
            return statement
        # The lock makes these the very values that the update replaces.
        labelled = (table.c[name].label(f"eachturn_old_{n}") for n, name in enumerate([*target.keys, *watched]))
        old = sa.select(*labelled).where(where).with_for_update(key_share=True).subquery("eachturn_old")
        joined = statement.where(*(table.c[name] == old.c[n] for n, name in enumerate(target.keys)))
        return joined.returning(*list(old.c)[len(target.keys) :], *(table.c[name] for name in watched))

    which = (write.action, (*write.values,), (*write.added_columns,), (*watched,), repr(terms))
    keys = {f"eachturn_key_{n}": shape.columns[name].sent(write.key[name]) for n, name in enumerate(simple)}
    return _kept(shape, which, build), keys | _values(shape, {n: _operand(v) for n, v in write.values.items()})


def locking(write: Write) -> sa.Executable:
    """Selects and locks a write's row, if it meets the write's condition."""
    target = write.target
    where = has_key(target, write.key) & condition(target, [*target.reach, *write.conditions])
    return sa.select(*shape_of(target).table.c).where(where).with_for_update(key_share=True)


def inserting(target: Target, row: Row, *, has_new_id: bool) -> tuple[sa.Executable, dict[str, Any]]:
    """Returns an insert and its parameters. It returns the whole row, or nothing if the key is taken."""
    shape = shape_of(target)

    def build() -> sa.Executable:
        # A key that was drawn from the column's own sequence may go into one that is GENERATED ALWAYS.
        overriding = "OVERRIDING SYSTEM VALUE " if has_new_id else ""
        names = [f"value_{n}" for n in range(len(row))]
        values = sa.text(f"{overriding}VALUES ({', '.join(f':eachturn_{name}' for name in names)})")
        columns = [shape.table.c[name] for name in row]
        statement = insert(shape.table).from_select(columns, values.bindparams(*map(_parameter, names)).columns())
        unless_taken = statement.on_conflict_do_nothing(index_elements=[shape.table.c[name] for name in target.keys])
        return unless_taken.returning(*shape.table.c)

    return _kept(shape, ("create", (*row,), has_new_id), build), _values(shape, row)


def evaluating_defaults(shape: ReflectedShape, names: list[str]) -> sa.Executable:
    """Selects what the server would put in these columns. The SQL of each default and type is the catalog's own."""
    columns = (shape.columns[name] for name in names)
    return sa.select(*(sa.literal_column(f"CAST(({one.default}) AS {one.type})").label(None) for one in columns))


def _assignments(shape: ReflectedShape, write: Write) -> dict[Any, Any]:
    assigned: dict[Any, Any] = {}
    for n, (name, value) in enumerate(write.values.items()):
        column, given = shape.table.c[name], _parameter(f"value_{n}")
        total = sa.func.coalesce(column, sa.literal_column("0")).op("+")(given)
        assigned[column] = total if isinstance(value, Add) else given
    return assigned


def _operand(value: Any) -> Any:
    return None if value is REMOVE else value.n if isinstance(value, Add) else value


def _parameter(name: str) -> sa.BindParameter[Any]:
    return sa.bindparam(f"eachturn_{name}", type_=NullType())


def _values(shape: ReflectedShape, row: Row) -> dict[str, Any]:
    return {f"eachturn_value_{n}": shape.columns[name].sent(value) for n, (name, value) in enumerate(row.items())}


def _kept(shape: ReflectedShape, which: Hashable, build: Callable[[], S]) -> S:
    if (statement := shape.statements.get(which)) is None:
        if len(shape.statements) >= _MOST_KEPT:
            shape.statements.clear()
        statement = shape.statements[which] = build()
    return cast(S, statement)
