"""What `eachturn check` found. `eachturn sync` collects the problems of the jobs in the same way."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

from eachturn.errors import suggestion


@dataclass(frozen=True)
class ScheduleSummary:
    name: str
    job: str
    expression: str
    time_zone: str
    enabled: bool
    firings: list[str]


@dataclass
class AppReport:
    """The findings of all the checks. Any entry in `problems` fails the check, while `notes` only inform."""

    handlers: list[str] = field(default_factory=list)
    schedules: list[ScheduleSummary] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    def lines(self) -> Iterator[str]:
        for each in self.schedules:
            state = "" if each.enabled else ", disabled"
            yield f"{each.name}: {each.job}, {each.expression} in {each.time_zone}{state}"
            yield from (f"  {datetime.fromisoformat(firing):%a %Y-%m-%d %H:%M %z}" for firing in each.firings)
            yield ""
        yield f"Handlers imported: {', '.join(self.handlers) or 'none'}"
        yield from (f"Note: {note}" for note in self.notes)
        yield from (f"Problem: {problem}" for problem in self.problems)
        count = len(self.problems)
        yield f"{count or 'No'} problem{'s' * (count != 1)}."


did_you_mean = partial(suggestion, spell="{!r}")
