"""`python -m benchmarks`: a mailing by eachturn and by a bare boto3 loop."""

import argparse
from pathlib import Path

from benchmarks import arena

ROWS = {
    "mailing": [("bare", 40, 1), ("ours", 40, 1)],
    "threads": [("bare", 40, 1), ("bare", 600, 16), ("ours", 600, 16)],
}

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS))
parser.add_argument("--quick", action="store_true")
parser.add_argument("--profile", type=lambda text: Path(text).resolve(), metavar="DIRECTORY")
arguments = parser.parse_args()
with arena.opened(arguments.profile) as bench:
    for name in arguments.only:
        for _ in range(1 if arguments.quick else 5):
            found = [bench.measure(who, "mail", rows, concurrency=threads) for who, rows, threads in ROWS[name]]
            for (who, _, threads), one in zip(ROWS[name], found, strict=True):
                ratio, cpu = one["speed"] / found[0]["speed"], one["cpu_per_row"] * 1000
                print(
                    f"{name}: {who} x{threads}: {one['speed']:.1f} rows/s, {ratio:.2f} of bare, {cpu:.2f} ms CPU a row"
                )
