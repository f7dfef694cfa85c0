"""The `eachturn` command. Here are its exit codes, and the one way that a command reports an error."""

import sys
from enum import IntEnum
from typing import NoReturn

from eachturn.errors import inert


class Exit(IntEnum):
    OK = 0
    PROBLEM = 1
    BAD_INPUT = 2
    NO_ANSWER = 3
    PARTIAL = 4
    UNFINISHED = 5
    INTERRUPTED = 130


def fail(message: str, code: Exit = Exit.BAD_INPUT) -> NoReturn:
    print(f"Error: {inert(message)}", file=sys.stderr)
    raise SystemExit(code)
