"""Measures eachturn beside a bare loop and its peers. A whole run, at full size, rewrites docs/performance.md."""

import argparse
import os
import platform
import re
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median, quantiles

from benchmarks import chart, cold_start, cost, flat, kills, peers, reading, speed
from benchmarks.arena import ROOT, opened
from benchmarks.findings import figure, markdown, spread, verdicts
from benchmarks.servers import postgres

DOC = ROOT / "docs" / "performance.md"
BEGIN, END = "<!-- begin make bench -->", "<!-- end make bench -->"
CHART = "![Rows a second for eachturn, a bare loop and the peers. The first table has the figures.](performance.svg)"
MEASUREMENTS = speed.WORKLOADS | {
    measurement.__name__: measurement
    for measurement in (
        kills.kills,
        cost.cost,
        cold_start.cold,
        speed.plain,
        speed.lanes,
        flat.long,
        flat.failing,
        reading.reading,
    )
}


@dataclass(frozen=True)
class Size:
    """How many rounds, and how many rows for each kind of run. A whole run must fit in 12 minutes on two cores."""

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
    cold_starts=1,
    jobs=10,
    runs=100,
    peers=(speed.POWERTOOLS,),
)


def lateness(arena):
    """How much later than they meant to the servers answered."""
    late = [delay * 1000 for run in arena.reports for report in run.values() for delay in report["delays"]]
    if len(late) < 2:
        return ""
    middle, worst = figure(median(late)), figure(quantiles(late, n=100)[-1])
    return f"The servers answered {middle} ms late, and {worst} ms at the 99th percentile."


def machine(size, loads, seconds):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    libraries = ", ".join(f"{name} {version}" for name, version in peers.versions().items())
    return (
        f"Rounds: {size.serial_rounds} on one thread and {size.rounds} on many, in {seconds / 60:.1f} minutes, "
        f"on {os.cpu_count()} cores "
        f"({model[1] if model else platform.machine()}) under a load of {spread(loads)}.\n"
        f"Python {platform.python_version()}, {libraries}."
    )


def publish(text, findings):
    before, _, rest = DOC.read_text().partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        raise SystemExit(f"{DOC} has no place for the figures above. Put back its lines {BEGIN} and {END}.")
    DOC.write_text(f"{before}{BEGIN}\n\n{CHART}\n\n{text}\n\n{END}{after}")
    DOC.with_suffix(".svg").write_text(chart.svg(findings))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    names = ", ".join(MEASUREMENTS)
    parser.add_argument("--only", nargs="+", choices=MEASUREMENTS, metavar="NAME", help=f"some of: {names}")
    parser.add_argument("--quick", action="store_true", help="one round, of fewer rows, with one peer")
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
    findings, loads, failures, began = [], [], [], time.monotonic()
    if speed.DBOS in size.peers and not given.only:
        postgres.programs()
    with opened() as arena:
        for name in given.only or MEASUREMENTS:
            print(f"{time.monotonic() - began:4.0f} s  {name}", file=sys.stderr)
            try:
                findings += MEASUREMENTS[name](arena, size)
            except SystemExit as failure:
                # The other measurements are still worth having.
                print(failure, file=sys.stderr)
                failures.append(name)
            loads.append(os.getloadavg()[0])
        late = lateness(arena)
    text = f"{markdown(findings)}\n\n{machine(size, loads, time.monotonic() - began)}\n{late}"
    print(f"{text}\n\n{verdicts(findings)}")
    if failures:
        raise SystemExit(f"These failed, for the reasons above, so nothing was published: {', '.join(failures)}.")
    if not (given.only or given.quick):
        publish(text, findings)


if __name__ == "__main__":
    main()
