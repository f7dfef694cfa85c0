"""What a job may give as a statement, which database it may run on, and its rows as plain dicts."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, cast

from psycopg.types.multirange import Multirange
from psycopg.types.range import Range
from sqlalchemy import ClauseElement, Executable, Label, Result, Select, inspect, text
from sqlalchemy.dialects.postgresql import psycopg
from sqlalchemy.sql.compiler import SQLCompiler

from eachturn._databases.database import Database, database
from eachturn._engine.scope import RowScope
from eachturn._model.app import Row
from eachturn._model.encoding.values import fingerprint
from eachturn._tables.postgres.columns import range_text
from eachturn._tables.sql.text import has_several_statements
from eachturn.errors import SetupError

# Compiles a statement to look at its text and its values. A connection compiles the one that is sent.
_DIALECT = psycopg.dialect(paramstyle="named")  # type: ignore[no-untyped-call]
# SQLAlchemy would take `:id::uuid` for a parameter named i, so such a parameter is put in parentheses.
_CAST_PARAMETER = re.compile(r"(?<![:\w\\]):[^\W\d]\w*(?=::\w)")


def reachable(scope: RowScope, name: str, caller: str, *, unscoped: bool) -> Database:
    """Returns the database, unless the job acts for one organisation and has not said that it limits its own SQL."""
    if scope.turn.info.org is not None and not unscoped:
        raise SetupError(
            f"This job acts for one organisation, and eachturn cannot limit the SQL of {caller} to it. Test the "
            "organisation's column against ctx.job.org in the SQL itself, and then give unscoped=True."
        )
    return database(scope.runtime, name)


class Statement:
    """One statement of the job's, given as text or built with SQLAlchemy, with its parameters."""

    def __init__(self, given: Any, params: Any, caller: str, *, may_repeat: bool = False) -> None:
        """With `may_repeat`, `params` may be a list of dicts, and the statement is run for each."""
        clause = text(_CAST_PARAMETER.sub(r"(\g<0>)", given)) if isinstance(given, str) and given.strip() else given
        if not (isinstance(clause, Executable) and isinstance(clause, ClauseElement)):
            raise SetupError(f"{caller} was given {given!r:.80}. Give it SQL text, or a statement from SQLAlchemy.")
        each = params if may_repeat and isinstance(params, list | tuple) else [params or {}]
        if not all(isinstance(one, Mapping) for one in each):
            raise SetupError(
                f"The params of {caller} are a {type(params).__name__}. Give a dict, and write :name in the SQL."
            )
        self.clause: Any = _without_models(clause) if isinstance(clause, Select) else clause
        self.params: Any = [dict(one) for one in each] if each is params else dict(params or {})
        self._compiled = cast(SQLCompiler, self.clause.compile(dialect=_DIALECT))
        self.text = str(self._compiled)
        if has_several_statements(self.text):
            raise SetupError(f"{caller} was given several statements. Give it one, or give write_sql a function.")
        required = {name for bind, name in self._compiled.bind_names.items() if bind.required}
        if not self.clause.is_dml and (missing := [name for one in each for name in sorted(required - one.keys())]):
            raise SetupError(f"The SQL of {caller} has :{missing[0]}, and its params have no {missing[0]!r}. Add it.")

    @property
    def values(self) -> dict[str, Any]:
        """The values that are bound to it, by name."""
        given = {"params": self.params} if isinstance(self.params, list) else self.params
        return {name: value for name, value in self._compiled.params.items() if value is not None} | dict(given)

    @property
    def digest(self) -> str:
        """The same for the same text with the same values."""
        values = [self._compiled.params, self.params]
        try:
            return fingerprint([self.text, values])
        except ValueError:
            return fingerprint([self.text, repr(values)])


def _without_models(query: Select[Any]) -> Select[Any]:
    """Replaces each ORM model that is selected by its columns, and gives each column the name of its attribute.

    That also leaves out the model's eagerly joined relations, which would repeat its rows.
    """
    described = query.column_descriptions if len(query.selected_columns) else []
    if not any(one.get("entity") for one in described) or any(one["name"] == "*" for one in described):
        return query
    columns = []
    for selected in (one["expr"] for one in described):
        found = inspect(selected, raiseerr=False)
        if getattr(found, "is_mapper", False) or getattr(found, "is_aliased_class", False):
            columns += [getattr(found.entity, one.key) for one in found.mapper.column_attrs if not one.deferred]
        else:
            columns.append(selected)
    query = query.with_only_columns(*columns, maintain_column_froms=True)
    named = (one if isinstance(one, Label) else one.label(name) for name, one in query.selected_columns.items())
    return query.with_only_columns(*named, maintain_column_froms=True)


def as_dicts(result: Result[Any]) -> list[Row]:
    names = list(result.keys())
    if repeated := [name for name in names if names.count(name) > 1]:
        raise SetupError(f"The query has two columns named {repeated[0]!r}. Rename one with AS.")
    return [dict(zip(names, map(recordable, row), strict=True)) for row in result]


def recordable(value: Any) -> Any:
    """Gives the values that a history cannot hold as a table does: a range as text, and NaN or infinity as Decimal."""
    if type(value) in (str, int):
        return value
    if isinstance(value, float) and not math.isfinite(value):
        return Decimal(value)
    if isinstance(value, list):
        return list(map(recordable, value))
    return range_text(value) if isinstance(value, Range | Multirange) else value
