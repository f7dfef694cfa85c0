"""Choosing the order in which a table is paged, and finding out whether an index serves it.

The order follows from what the job declares, never from the indexes that happen to exist, so that adding or dropping
an index cannot move a run's cursor. It is that of `index=`, or of a declared index whose first column the filters pin,
or else creation order, or else that of the key.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from msgspec.structs import replace

from eachturn._engine.scope import current
from eachturn._store.runtime import Runtime
from eachturn._tables.filters import Term
from eachturn._tables.interface import Plan, Target
from eachturn._tables.postgres.conditions import TEXTS
from eachturn._tables.postgres.shapes import ReflectedShape, ServerIndex, column_of, no_such_table, reflect, shape_of
from eachturn.errors import SetupError

# A table of up to this many rows is cheap to read whole. A larger one is sampled, and needs its indexes.
SMALL = 10_000
_NO_FILTER = "Filter on a column that has an index."


class Keyset(Plan, frozen=True, dict=True):
    # The columns of ORDER BY: those of `index.keys` that the filters do not pin.
    order: Sequence[str]
    # The terms that narrow the range of an index which has that order. None if there is no such index.
    in_index: Sequence[Term] | None
    # The terms that no index can help with, if they are all that is left. Each row in that range is tested.
    sifted: Sequence[Term]


def keyset(wanted: Plan, *, named: bool, ordered: bool, split: bool) -> Keyset:
    target, index, pin = wanted.target, wanted.index, wanted.pin
    if split or not (named or wanted.sort):
        created = [target.table.created] if target.table.created and ordered and not split else []
        index, pin = replace(target.shape.primary, keys=tuple(dict.fromkeys([*created, *target.keys]))), None
    for name in wanted.columns or ():
        column_of(target, name)
    pinned = {term.column: term for term in wanted.terms if term.op == "eq" and term.value is not None}
    order = [name for name in index.keys if name not in pinned] or list(target.keys)
    for column in (column_of(target, name) for name in index.keys):
        if column.kind in ("array", "json", "interval", "opaque", "hstore") or not column.is_visible:
            advice = "Order it by other columns" if column.is_visible else "Put that type's schema on the search_path"
            raise SetupError(
                f"{column.name!r} has the type {column.type}, so {target.subject} cannot be paged by it. {advice}."
            )

    indexes = shape_of(target).server_indexes
    prefixes = [found for one in indexes if (found := _prefix(one, wanted.terms, pinned, order[0])) is not None]
    in_index = max(prefixes, key=len, default=None)
    if in_index is not None:
        in_index += [term for term in wanted.terms if term.column == order[0] and _is_indexable(target, term)]
    rest = [term for term in wanted.terms if term not in (in_index or ())]
    is_helped = any(_helps(target, one, term) for one in indexes for term in rest)
    remedy = None
    if not (in_index or is_helped):
        remedy = _create_index(target, wanted.terms, list(pinned), order, is_ordered=in_index is not None)
    elif in_index is None and all(term in target.reach for term in wanted.terms):
        # An index finds the organisation's rows, but each page would sort them all.
        remedy = _create_index(target, wanted.terms, list(pinned), order, is_ordered=False)
    sifted = [] if in_index is None or is_helped else rest
    sort = None if split else order[0]
    return Keyset(target, index, wanted.terms, pin, wanted.columns, sort, remedy, order, in_index, sifted)


def _prefix(index: ServerIndex, terms: Sequence[Term], pinned: dict[str, Term], first: str) -> list[Term] | None:
    """The terms that pin the index's columns before `first`, or None if the index cannot give rows in that order."""
    if not index.is_ordered or first not in index.columns:
        return None
    before = index.columns[: index.columns.index(first)]
    partial = [term for term in terms if _mentions(index, term)]
    if not all(name in pinned for name in before) or (index.predicate and not partial):
        return None
    return [*(pinned[str(name)] for name in before), *partial]


def _mentions(index: ServerIndex, term: Term) -> bool:
    """Whether the term may be the one that a partial index was made for. Only the server can tell for certain."""
    return bool(re.search(rf"(?<!\w){re.escape(term.column)}(?!\w)", index.predicate or ""))


def _is_indexable(target: Target, term: Term) -> bool:
    if column_of(target, term.column).kind in TEXTS:
        # An index sorts text by its collation, and a filter by code point.
        return term.op in ("eq", "in")
    return term.op not in ("ne", "not_in", "contains", "begins_with")


def _helps(target: Target, index: ServerIndex, term: Term) -> bool:
    # Django gives each indexed text column a second, unordered index, for LIKE.
    serves = _is_indexable(target, term) or (term.op == "begins_with" and not index.is_ordered)
    return _mentions(index, term) or (index.columns[0] == term.column and serves)


def _create_index(
    target: Target, terms: Sequence[Term], pinned: list[str], order: list[str], *, is_ordered: bool
) -> str:
    names = [*pinned, *order]
    if is_ordered and not pinned:
        names = [term.column for term in terms if _is_indexable(target, term)][:1]
    return f"Add an index: {_ddl(shape_of(target), names)}" if names else _NO_FILTER


def _ddl(shape: ReflectedShape, columns: Sequence[str]) -> str:
    def quoted(*names: str | None) -> list[str]:
        return ['"' + str(name).replace('"', '""') + '"' for name in names]

    table = ".".join(quoted(shape.table.schema, shape.table.name))
    return f"CREATE INDEX CONCURRENTLY ON {table} ({', '.join(quoted(*columns))})"


def warn_if_unserved(plan: Keyset) -> None:
    """Warns of a loop over a large table that an index would make cheaper. A loop over all its rows needs none."""
    if plan.index.items > SMALL and plan.scan_remedy not in (None, _NO_FILTER):
        current().turn.warn(f"No index serves the loop over {plan.target.subject}. {plan.scan_remedy}")


def missing_index(runtime: Runtime, name: str) -> str | None:
    """The CREATE INDEX that a declared table lacks for paging in creation order, if it lacks one. Needs no run."""
    table = runtime.app.tables[name]
    shape = reflect(runtime, name, table)
    if shape is None:
        raise SetupError(no_such_table(table))
    if not table.created or any(one.is_ordered and table.created in one.columns for one in shape.server_indexes):
        return None
    pinned = [*table.fixed, *filter(None, [table.org_column])]
    return _ddl(shape, list(dict.fromkeys([*pinned, table.created, *shape.primary.keys])))
