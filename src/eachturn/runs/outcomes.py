"""The ways in which a turn can end."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from eachturn.runs.record import Error


@dataclass(frozen=True)
class Returned:
    result: Any


@dataclass(frozen=True)
class More:
    """There is more to do. `position` is JSON, if the handler gave a new one."""

    delay: float = 0
    position: str | None = None


@dataclass(frozen=True)
class Split:
    """The last step is for lanes to do."""


@dataclass(frozen=True)
class Held:
    seconds: float
    reason: Error
    progressed: bool = False


@dataclass(frozen=True)
class Failed:
    error: Error
    final: bool = False


Outcome = Returned | More | Split | Held | Failed
