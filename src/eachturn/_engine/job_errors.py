"""Looking at what a job's own code raised or returned."""

from __future__ import annotations

import sys
import sysconfig
import traceback
from collections.abc import Iterable
from functools import cache
from inspect import currentframe
from pathlib import Path
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import TypeVar

from eachturn._model.encoding.codec import cut
from eachturn._model.limits import NAME_BYTES
from eachturn.errors import ProcessEnded, SetupError

T = TypeVar("T")


def refuse_deferred(returned: T, subject: str) -> T:
    """Raises if a function returned a coroutine or a generator, which has done none of its work yet."""
    if isinstance(returned, (CoroutineType, GeneratorType, AsyncGeneratorType)):
        if isinstance(returned, CoroutineType):
            returned.close()
        raise SetupError(
            f"{subject} ({returned.__name__}) is a {type(returned).__name__.replace('_', ' ')} function, so calling "
            "it does none of its work. Make it a plain `def`, with no `async` or `yield`."
        )
    return returned


def raised_by_job(error: BaseException) -> bool:
    """Whether the job's code, or a library of its own, raised this. Anything else is the process being ended."""
    # pytest's fail and skip are no errors of a row: they must reach the test that is running the job.
    is_pytests = type(error).__name__ in ("Failed", "Skipped", "XFailed") and not isinstance(error, Exception)
    return not (isinstance(error, KeyboardInterrupt | ProcessEnded) or is_pytests)


def explain(error: BaseException) -> tuple[str, str]:
    """Returns an error's code and message, even if its class raises when asked for them."""
    name = type(error).__name__
    try:
        response = getattr(error, "response", None)
        code = response["Error"]["Code"] if isinstance(response, dict) else getattr(error, "code", None)
    except Exception:
        code = None
    try:
        message = str(error) or name
    except Exception:
        message = f"A {name} whose text cannot be read."
    return (code if isinstance(code, str) and code and not isinstance(error, SystemExit) else name), message


def decline_code(error: BaseException) -> str | None:
    """Stripe's reason for declining a card, if the error is that decline."""
    if not type(error).__module__.startswith("stripe."):
        return None
    found = getattr(getattr(error, "error", None), "decline_code", None)
    return cut(found, NAME_BYTES) if isinstance(found, str) and found else None


def frames(error: BaseException) -> list[str]:
    """Where an error was raised. This is all that is logged of it, since its message can quote a row."""
    return [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_tb(error.__traceback__)]


def line_in_job(error: BaseException | None, package: str) -> str | None:
    """The innermost file and line of the app's package that an error passed through, or else of any other own code."""
    return _innermost(list(traceback.walk_tb(error.__traceback__))[::-1], package) if error else None


def calling_line(package: str) -> str:
    """The file and line of the job's code that has called into eachturn."""
    return _innermost(traceback.walk_stack(currentframe()), package, outermost="eachturn._engine.step") or ""


def _innermost(stack: Iterable[tuple[FrameType, int]], package: str, outermost: str = "") -> str | None:
    other = None
    for frame, line in stack:
        module = frame.f_globals.get("__name__", "")
        if module == outermost:
            break
        if f"{module}.".startswith(f"{package}."):
            return f"{_short_path(module, frame.f_code.co_filename)}:{line}"
        if other is None and _is_own(module, frame.f_code.co_filename):
            other = f"{_short_path(module, frame.f_code.co_filename)}:{line}"
    return other


@cache
def _short_path(module: str, file: str) -> str:
    return "/".join(Path(file).parts[-module.count(".") - 1 :])


@cache
def _is_own(module: str, file: str) -> bool:
    is_library = module.partition(".")[0] in ("eachturn", *sys.stdlib_module_names)
    return not (is_library or file.startswith(sysconfig.get_path("purelib")))
