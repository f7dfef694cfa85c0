"""Looking at what a job's own code raised or returned."""

from __future__ import annotations

import sys
import sysconfig
import traceback
from pathlib import Path
from types import AsyncGeneratorType, CoroutineType, GeneratorType
from typing import TypeVar

from eachturn.errors import ProcessEnded, SetupError

T = TypeVar("T")


def refuse_deferred(returned: T, subject: str) -> T:
    """Raises if a function returned a coroutine or a generator, which has done none of its work yet."""
    if isinstance(returned, CoroutineType | GeneratorType | AsyncGeneratorType):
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


def frames(error: BaseException) -> list[str]:
    """Where an error was raised. This is all that is logged of it, since its message can quote a row."""
    return [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_tb(error.__traceback__)]


def line_in_job(error: BaseException | None, package: str) -> str | None:
    """The innermost file and line of the app's package that an error passed through, or else of any other own code."""
    stack = list(traceback.walk_tb(error.__traceback__)) if error else []
    places = [(frame.f_globals.get("__name__", ""), frame.f_code.co_filename, line) for frame, line in stack[::-1]]
    own = [one for one in places if f"{one[0]}.".startswith(f"{package}.")]
    own = own or [one for one in places if _is_own(*one[:2])]
    return next((f"{'/'.join(Path(file).parts[-name.count('.') - 1 :])}:{line}" for name, file, line in own), None)


def _is_own(module: str, file: str) -> bool:
    is_library = module.partition(".")[0] in ("eachturn", *sys.stdlib_module_names)
    return not (is_library or file.startswith(sysconfig.get_path("purelib")))
