"""One of the app's tables as an enumerator."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from eachturn._model.app import Row


def table_rows(
    table: str,
    filters: Mapping[str, Any] | None = None,
    *,
    cursor: Any,
    columns: Sequence[str] | None = None,
    index: str | None = None,
    descending: bool = False,
) -> Iterator[tuple[Row, Any]]:
    """The rows that `ctx.job.each` would give, in the same order and under the same seal. Works only in a turn."""
    from eachturn._engine.scope import entered
    from eachturn._tables.paging import table_pairs

    with entered():
        return table_pairs(table, filters, cursor, columns, index, descending)
