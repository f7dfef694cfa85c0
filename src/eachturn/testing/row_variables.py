"""Finds the Python variables that a row's function can reach, so that `assert_crash_safe` can name those it changes."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType

from eachturn._api.iterable import IterableJob


def variables_of(fn: object) -> dict[str, str]:
    """Returns the present value of each variable as text, by its name.

    They are the function's closure and defaults, its object's attributes, and the same of the functions among those.
    """
    return {name: _as_text(value) for name, value in _reached(fn, set()) if not _is_eachturns(type(value))}


def _reached(fn: object, seen: set[int]) -> Iterator[tuple[str, object]]:
    if id(fn) in seen:
        return
    seen.add(id(fn))
    for name, value in _held_by(fn):
        if isinstance(value, FunctionType | MethodType | partial):
            yield from _reached(value, seen)
        elif not _is_eachturns(fn):
            yield name, value


def _held_by(fn: object) -> Iterator[tuple[str, object]]:
    if isinstance(fn, partial):
        yield "", fn.func
        names = fn.func.__code__.co_varnames if isinstance(fn.func, FunctionType) else ()
        yield from (*zip(names, fn.args, strict=False), *fn.keywords.items())
    elif isinstance(fn, MethodType):
        yield "", fn.__func__
        yield from _attributes(fn.__self__)
    elif isinstance(fn, FunctionType):
        code = fn.__code__
        for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            # A variable that has not been assigned yet has an empty cell.
            with suppress(ValueError):
                yield name, cell.cell_contents
        yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(fn.__defaults__ or ()), strict=False)
        yield from (fn.__kwdefaults__ or {}).items()
    else:
        yield from _attributes(fn)


def _attributes(instance: object) -> Iterator[tuple[str, object]]:
    """Leaves out what eachturn itself sets on an `IterableJob`."""
    own = IterableJob.__annotations__ if isinstance(instance, IterableJob) else {}
    return ((f"self.{name}", value) for name, value in getattr(instance, "__dict__", {}).items() if name not in own)


def _is_eachturns(thing: object) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] == "eachturn"


def _as_text(value: object) -> str:
    try:
        return repr(getattr(value, "__dict__", value) if type(value).__repr__ is object.__repr__ else value)
    except Exception:
        # The job's own `__repr__` has failed. That must not fail the job, so this variable goes unnamed.
        return ""
