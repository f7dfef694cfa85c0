"""Measures eachturn beside a bare loop and its peers.

Each section that is run in full is rewritten in docs/reference/performance.md.
"""

import argparse
import os
import platform
import re
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median, quantiles

from benchmarks import (
    batches,
    chart,
    cold_start,
    cost,
    flat,
    kills,
    limits,
    peers,
    reading,
    results,
    speed,
    sql,
    templates,
)
from benchmarks.arena import ROOT, opened
from benchmarks.findings import figure, markdown, spread, verdicts
from benchmarks.servers import postgres

DOC = ROOT / "docs" / "reference" / "performance.md"
CHART = "![Rows a second for eachturn, a bare loop and the peers. The first table has the figures.](performance.svg)"


def _named(*measurements):
    return {measurement.__name__: measurement for measurement in measurements}


# The sections of the page, each with the measurements that fill its tables.
SECTIONS = {
    "speed": speed.WORKLOADS,
    "kills": _named(kills.kills),
    "cost": _named(cost.cost),
    "other": _named(cold_start.cold, speed.plain, speed.lanes, flat.long, flat.failing),
    "reading": _named(reading.reading),
    "templates": _named(templates.templates),
    "results": _named(results.collecting, results.million),
    "postgres": _named(sql.sql_updates, sql.sql_long),
    "batches": _named(batches.batched),
    "limits": _named(limits.limited),
    "plans": _named(limits.long_plan),
}
# A plan of a million rows takes as long as all the other sections together.
_ONLY_IF_NAMED = ("plans", "long_plan")
NAMES = list(dict.fromkeys(name for section, measurements in SECTIONS.items() for name in (section, *measurements)))


@dataclass(frozen=True)
class Size:
    """How many rounds, and how many rows for each kind of run. A whole run takes about 16 minutes on two cores."""

    rounds: int
    # One thread mostly waits for the servers' fixed delays, so its speed hardly varies.
    serial_rounds: int
    share_of_rows: float
    emails: int
    waits: int
    lanes: int
    plain: int
    long: int
    failing: int
    sql_long: int
    plan: int
    cold_starts: int
    jobs: int
    runs: int
    peers: tuple


FULL = Size(
    rounds=2,
    serial_rounds=1,
    share_of_rows=1,
    emails=1_000,
    waits=40,
    lanes=16,
    plain=10_000,
    long=100_000,
    failing=20_000,
    sql_long=10_000_000,
    plan=1_000_000,
    cold_starts=5,
    jobs=200,
    runs=10_000,
    peers=speed.PEERS,
)
QUICK = Size(
    rounds=1,
    serial_rounds=1,
    share_of_rows=0.1,
    emails=100,
    waits=10,
    lanes=4,
    plain=2_000,
    long=10_000,
    failing=4_000,
    sql_long=200_000,
    plan=10_000,
    cold_starts=1,
    jobs=10,
    runs=100,
    peers=(speed.POWERTOOLS,),
)


def lateness(reports):
    """How much later than they meant to the servers answered."""
    late = [delay * 1000 for run in reports for report in run.values() for delay in report["delays"]]
    if len(late) < 2:
        return ""
    middle, worst = figure(median(late)), figure(quantiles(late, n=100)[-1])
    return f" Servers late by {middle} ms (99th percentile {worst})."


def machine(size, loads):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"Rounds: {size.serial_rounds} on one thread and {size.rounds} on many, on {os.cpu_count()} cores "
        f"({model[1] if model else platform.machine()}) under a load of {spread(loads)}."
    )


def versions():
    libraries = ", ".join(f"{name} {version}" for name, version in peers.versions().items())
    return f"<sub>Python {platform.python_version()}, {libraries}.</sub>"


def publish(section, text, findings):
    begin, end = (f"<!-- {edge} make bench: {section} -->" for edge in ("begin", "end"))
    before, _, rest = DOC.read_text().partition(begin)
    _, found, after = rest.partition(end)
    if not found:
        raise SystemExit(f"{DOC} has no place for the figures above. Put back its lines {begin} and {end}.")
    if section == "speed":
        text = f"{CHART}\n\n{text}\n{versions()}"
        DOC.with_suffix(".svg").write_text(chart.svg(findings))
    DOC.write_text(f"{before}{begin}\n\n{text}\n\n{end}{after}")


def measure(arena, size, measurements):
    """Returns the findings, their text for the page, and the names of the measurements that failed."""
    findings, loads, failures, earlier = [], [], [], len(arena.reports)
    for name, measurement in measurements.items():
        print(f"{time.strftime('%X')}  {name}", file=sys.stderr)
        try:
            findings += measurement(arena, size)
        except SystemExit as failure:
            # The other measurements are still worth having.
            print(failure, file=sys.stderr)
            failures.append(name)
        loads.append(os.getloadavg()[0])
    conditions = f"<sub>{machine(size, loads)}{lateness(arena.reports[earlier:])}</sub>"
    return findings, f"{markdown(findings)}\n\n{conditions}", failures


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = "; ".join(f"{section} ({', '.join(measurements)})" for section, measurements in SECTIONS.items())
    parser.add_argument("--only", nargs="+", choices=NAMES, metavar="NAME", help=f"sections, or their parts: {names}")
    parser.add_argument("--quick", action="store_true", help="one round, of fewer rows, with one peer; prints only")
    parser.add_argument("--all-peers", action="store_true", help="with --quick: every peer")
    parser.add_argument("--rounds", type=int, help="how often to measure each side of a workload")
    given = parser.parse_args()
    size = QUICK if given.quick else FULL
    if given.rounds is not None:
        if given.rounds < 1:
            parser.error(f"--rounds is {given.rounds}. Give 1 or more.")
        size = replace(size, rounds=given.rounds, serial_rounds=given.rounds)
    if given.all_peers:
        size = replace(size, peers=speed.PEERS)
    wanted = given.only or [name for name in NAMES if given.quick or name not in _ONLY_IF_NAMED]
    findings, failures = [], []
    if speed.DBOS in size.peers and not given.only:
        postgres.programs()
    with opened() as arena:
        for section, measurements in SECTIONS.items():
            chosen = {name: one for name, one in measurements.items() if section in wanted or name in wanted}
            if not chosen:
                continue
            found, text, failed = measure(arena, size, chosen)
            print(f"{text}\n")
            if chosen == measurements and not (given.quick or failed):
                publish(section, text, found)
            findings += found
            failures += failed
    print(verdicts(findings))
    if failures:
        raise SystemExit(f"These failed, for the reasons above, so their sections were kept: {', '.join(failures)}.")


if __name__ == "__main__":
    main()
