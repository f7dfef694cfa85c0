"""Choosing how to read a table."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from eachturn._tables.filters import Filters
from eachturn._tables.interface import Index, Plan, Target
from eachturn.errors import InvalidValue, SetupError


def plan(
    target: Target,
    filters: Filters | None,
    *,
    columns: Sequence[str] | None = None,
    index: str | None = None,
    ordered: bool = True,
    scan: bool = False,
    descending: bool = False,
) -> Plan:
    terms = [*target.reach, *(term for term in target.terms(filters) if term not in target.reach)]
    pins = {term.column: term for term in reversed(terms) if term.op == "eq" and term.value not in (None, "", b"")}
    # Only indexes that the user named: a row that lacks an index's keys is invisible in it.
    named = [target.index(name) for name in ([index] if index else target.table.indexes)]
    choices = named if index else [target.shape.primary, *named]

    def merit(choice: Index) -> tuple[bool, ...]:
        one_row = choice.name is None and all(column in pins for column in choice.keys)
        in_order = ordered and choice.sort is not None and choice.sort == target.table.created
        return one_row, in_order, choice.partition not in target.pins, choice.partition not in target.table.fixed

    pinned = [choice for choice in choices if choice.partition in pins and not scan]
    chosen = max(pinned, key=merit, default=choices[0])
    pin = pins[str(chosen.partition)] if pinned else None
    wanted = Plan(target, chosen, terms, pin, _kept(target, columns), chosen.sort if pin else None, None)
    made = target.store.plan(wanted, named=bool(index), ordered=ordered, split=scan)
    if descending and made.pin is None and made.sort is None:
        # A row's value can be the cause: None or empty text pins no partition.
        raise InvalidValue(
            f"descending=True needs an order, and these filters scan {target.subject}. "
            "Filter on the partition key of the table or of one of its declared indexes, and use one lane."
        )
    return made


def _kept(target: Target, columns: Sequence[str] | None) -> frozenset[str] | None:
    if columns is None:
        return None
    names = list(columns) if isinstance(columns, Iterable) and not isinstance(columns, str) else None
    if names is None or not all(isinstance(name, str) and name for name in names):
        raise SetupError(f"columns is {columns!r:.200}. Give a list of column names.")
    return frozenset([*names, *target.keys, *filter(None, [target.table.org_column])])
