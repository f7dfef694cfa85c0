"""Checks of arguments and cursors, shared by the enumerators."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from eachturn.errors import InvalidCursor, SetupError


def require_count(value: Any, what: str) -> None:
    if type(value) is not int or value < 1:
        raise SetupError(f"{what} is {reprlib.repr(value)}. Give a whole number, 1 or more.")


def require_function(value: Any, what: str, example: str) -> None:
    if not callable(value):
        raise SetupError(f"{what} is a {type(value).__name__}. Give a function, as in `{example}`.")


def require_flag(value: Any, what: str) -> None:
    if type(value) is not bool:
        raise SetupError(f"{what} is {reprlib.repr(value)}. Give True or False.")


def require_same_direction(cursor: Any, descending: bool, enumerator: str) -> None:
    """Raises if `descending=` has changed since the cursor was made. A descending source says so in its cursors."""
    require_flag(descending, f"The descending of {enumerator}")
    if cursor is not None and descending != (isinstance(cursor, dict) and "descending" in cursor):
        raise InvalidCursor(
            f"{enumerator} has descending={descending}, but its cursor was made in the other direction, so it would "
            "repeat some items and skip the rest. Put descending= back, or start a new run."
        )


@contextmanager
def reading_cursor(cursor: Any, enumerator: str) -> Iterator[None]:
    """Turns any error in taking the cursor apart into an `InvalidCursor` that names the enumerator."""
    try:
        yield
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError):
        raise InvalidCursor(
            f"{enumerator} cannot resume from the cursor {reprlib.repr(cursor)}, which it did not make. Pass on the "
            "cursor as it is given. If the job's source has changed, put it back or start a new run."
        ) from None
