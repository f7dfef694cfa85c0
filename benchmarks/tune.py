"""Runs one workload for eachturn and the bare loop alone, in about ten seconds, or profiles eachturn on it."""

import argparse
import pstats
from pathlib import Path

from benchmarks.arena import opened
from benchmarks.findings import figure
from benchmarks.speed import BARE, BY_TIME, OURS, WORKLOADS

_LINES = 40


def describe(who, found):
    dynamodb = found["billed"]["dynamodb"] if "billed" in found else found["servers"]["dynamodb"]
    units = {kind: round(count / found["done"], 2) for kind, count in dynamodb["units"].items()}
    speed, cpu = figure(found["speed"]), figure(found["cpu_per_row"] * 1000)
    print(f"{who}: {found['done']:,} rows, {speed} a second, {cpu} ms of CPU each")
    print(f"  DynamoDB's calls: {dynamodb['requests']}\n  units a row: {units}")
    print(f"  throttled writes: {dynamodb['throttles']}; busiest key: {dynamodb['busiest']} units a second")


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.tune", description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--by-time", action="store_true", help="run with page_size=None, as `wide` always does")
    parser.add_argument("--rows", type=int, help="how many rows (default: as in a whole run)")
    parser.add_argument("--profile", type=Path, metavar="FILE", help="save a profile of all threads, and print its top")
    given = parser.parse_args()
    if given.rows is not None and given.rows < 3:
        parser.error(f"--rows is {given.rows}. Give 3 or more.")
    workload = WORKLOADS[given.workload]
    who = BY_TIME if given.by_time or OURS not in workload.targets else OURS
    rows = given.rows or workload.rows
    with opened() as arena:
        if given.profile:
            describe(who, workload.measure(arena, who, rows, profile=str(given.profile.resolve())))
            stats = pstats.Stats(str(given.profile))
            stats.sort_stats("tottime").print_stats(_LINES)
            stats.sort_stats("cumulative").print_stats("src/eachturn/", _LINES)
            return
        # The bare loop has nothing to start or to end, so fewer rows give the same speed.
        bare, ours = workload.measure(arena, BARE, max(3, rows // 2)), workload.measure(arena, who, rows)
    describe(BARE, bare)
    describe(who, ours)
    target = f" (target {workload.targets[who]})" if who in workload.targets else ""
    share, added = ours["speed"] / bare["speed"], workload.added_ms(ours["speed"], bare["speed"])
    print(f"{workload.title}: {share:.3f} of the bare loop's speed{target}, and {figure(added)} ms added to a row")


if __name__ == "__main__":
    main()
