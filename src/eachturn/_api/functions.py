"""Checking and naming the functions that a job hands over."""

from __future__ import annotations

import inspect
from contextlib import suppress
from datetime import date
from typing import Any
from uuid import UUID

from eachturn._model.encoding.values import fingerprint
from eachturn.errors import SetupError


def require_plain(fn: Any, subject: str) -> None:
    if not callable(fn):
        raise SetupError(f"{subject} is a {type(fn).__name__}. Pass the function itself, without calling it.")
    for kind, is_kind in (
        ("coroutine", inspect.iscoroutinefunction),
        ("generator", inspect.isgeneratorfunction),
        ("async generator", inspect.isasyncgenfunction),
    ):
        if is_kind(fn):
            raise SetupError(
                f"{subject} ({name_of(fn)}) is a {kind} function, so calling it does none of its work. "
                "Make it a plain `def`, with no `async` or `yield`."
            )


def name_of(fn: Any) -> str:
    return str(getattr(getattr(fn, "func", fn), "__name__", type(fn).__name__))


def captured_by(fn: Any) -> str:
    """Returns a digest of the names and ids that a function has taken from the code around it."""
    bound = [
        *getattr(fn, "args", ()),
        *getattr(fn, "keywords", {}).values(),
        *(getattr(fn, "__defaults__", None) or ()),
    ]
    with suppress(TypeError, ValueError):
        bound += inspect.getclosurevars(fn).nonlocals.values()
    return fingerprint([one for one in map(_id_of, bound) if type(one) in (str, int, UUID, date)])


def _id_of(value: Any) -> Any:
    """Returns the id of a row or an object that has one, and else the value."""
    fields = value if isinstance(value, dict) else getattr(value, "__dict__", None)
    return fields.get("uid", fields.get("id")) if isinstance(fields, dict) else value
