"""Finding a job's handler in `<app>.jobs`."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
import sys
from typing import Any

from eachturn.errors import BadEvent, SetupError
from eachturn.runtime import Runtime


def require(runtime: Runtime, name: str) -> None:
    """Refuses a handler that does not exist, without importing it."""
    package = f"{runtime.settings.app}.jobs"
    if f"{package}.{name}" in sys.modules:
        return
    try:
        known = [module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)]
    except Exception as error:
        raise SetupError(
            f"The package {package!r} cannot be imported: {error}. Check EACHTURN_APP and src/requirements.txt."
        ) from error
    if name not in known:
        choices = ", ".join(known) or "none"
        raise BadEvent(f"There is no handler {name!r} in {package}. Set `job`, or `handler`, to one of: {choices}.")


def load(runtime: Runtime, name: str) -> Any:
    module = importlib.import_module(f"{runtime.settings.app}.jobs.{name}")
    handler = getattr(module, "handler", None)
    if not callable(handler):
        raise SetupError(f"The module {module.__name__} has no handler. Add `def handler(data, ctx):` to it.")
    require_plain(handler, f"The handler of {module.__name__}")
    return handler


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
