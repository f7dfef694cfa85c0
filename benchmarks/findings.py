"""What a measurement yields, and how it is written down."""

from dataclasses import dataclass
from math import floor, inf, log10
from statistics import median

OTHER = "Other figures"


def figure(value):
    """Three significant digits, or all those before the point."""
    return f"{value:,.{max(0, 2 - floor(log10(abs(value)))) if value else 0}f}"


def spread(values):
    middle = figure(median(values))
    return f"{middle} ({figure(min(values))} to {figure(max(values))})" if values[1:] else middle


def ratios(above, below):
    return [one / other for one, other in zip(above, below, strict=True)]


def by_turns(rounds, sides, measure):
    """Each side's samples. A round takes one of each, and every other round goes backwards."""
    samples = {name: [] for name in sides}
    for n in range(rounds):
        for name in reversed(sides) if n % 2 else sides:
            samples[name].append(measure(sides[name]))
    return samples


@dataclass(frozen=True)
class Target:
    """A figure that the project aims for. Targets are printed on the terminal, and left out of the manual."""

    work: str
    measure: str
    values: list
    low: float = -inf
    high: float = inf

    @property
    def met(self):
        return self.low <= median(self.values) <= self.high

    @property
    def cells(self):
        wanted = f"at least {self.low}" if self.high == inf else f"at most {self.high}"
        return self.work, self.measure, spread(self.values), wanted, "met" if self.met else "MISSED"


@dataclass(frozen=True)
class Line:
    """A row of the table with this title."""

    table: str
    cells: dict


@dataclass(frozen=True)
class Speed:
    work: str
    who: str
    speeds: list
    cpu_per_row: list
    added_ms: list | None


def noted(target):
    """The target, and a line for the manual that gives only what was measured."""
    return target, Line(OTHER, {"work": target.work, "measure": target.measure, "measured": spread(target.values)})


def markdown(findings):
    """The manual's tables."""
    speeds, parts = [one for one in findings if isinstance(one, Speed)], []
    if speeds:
        parts.append(_side_by_side("Rows a second, with the CPU a row in ms", speeds, _speed_cell))
        slower = [one for one in speeds if one.added_ms]
        title = "Time that a thread adds to a row, in ms"
        parts.append(_side_by_side(title, slower, lambda one: figure(median(one.added_ms))))
    lines = [one for one in findings if isinstance(one, Line)]
    for title in dict.fromkeys(line.table for line in lines):
        rows = [line.cells for line in lines if line.table == title]
        parts.append(_table(title, rows[0], [row.values() for row in rows]))
    return "\n\n".join(parts)


def verdicts(findings):
    targets = [one for one in findings if isinstance(one, Target)]
    title = f"Targets: {sum(one.met for one in targets)} of {len(targets)} met"
    return _table(title, ("work", "measure", "measured", "target", ""), [one.cells for one in targets])


def _speed_cell(one):
    return f"{figure(median(one.speeds))} ({figure(median(one.cpu_per_row) * 1000)})"


def _side_by_side(title, speeds, cell):
    cells = {(one.work, one.who): cell(one) for one in speeds}
    works, everyone = (list(dict.fromkeys(part)) for part in zip(*cells, strict=True))
    everyone.sort(key=lambda who: ("bare" not in who, "eachturn" not in who))
    return _table(title, ["", *everyone], [[work, *(cells.get((work, who), "") for who in everyone)] for work in works])


def _table(title, head, rows):
    lines = [f"| {' | '.join(map(str, row))} |" for row in (head, *rows)]
    return "\n".join([f"### {title}", "", lines[0], "|" + "---|" * len(head), *lines[1:]])
