"""Enumerators for `each_in` and `IterableJob`. Each yields `(item, new_cursor)` for every item after `cursor`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from eachturn._model.sources import SKIP
from eachturn.enumerators.aws import paginate, s3_objects, table_rows
from eachturn.enumerators.combining import batches, nested, throttle
from eachturn.enumerators.sequences import date_range, sequence
from eachturn.enumerators.sql import sql_rows
from eachturn.enumerators.stripe_lists import stripe_list

if TYPE_CHECKING:
    from eachturn.enumerators.csv_files import csv_rows
    from eachturn.enumerators.lines import json_lines

__all__ = [
    "SKIP",
    "batches",
    "csv_rows",
    "date_range",
    "json_lines",
    "nested",
    "paginate",
    "s3_objects",
    "sequence",
    "sql_rows",
    "stripe_list",
    "table_rows",
    "throttle",
]

# Imported on first use, because their modules import boto3.
_LAZY = {"csv_rows": "csv_files", "json_lines": "lines"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
