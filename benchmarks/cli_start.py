"""`python -m benchmarks.cli_start`: `eachturn --help` beside importing boto3 and making a client.

Each round starts both as new processes, in alternating order. Exits 1 if the target is missed.
"""

import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

ROUNDS = 21
TARGET = 0.5
HELP = ["-c", "from eachturn.cli.main import main; main()", "--help"]
BOTO3 = ["-c", "import boto3; boto3.client('dynamodb')"]
ENVIRONMENT = {
    "PYTHONPATH": str(Path(__file__).parent.parent / "src"),
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "testing",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


def cpu():
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    return used.ru_utime + used.ru_stime


def timed(arguments):
    began, used = time.perf_counter(), cpu()
    subprocess.run([sys.executable, *arguments], env=ENVIRONMENT, stdout=subprocess.DEVNULL, check=True)
    return {"elapsed": time.perf_counter() - began, "CPU": cpu() - used}


def pair(number):
    return (timed(HELP), timed(BOTO3)) if number % 2 else (timed(BOTO3), timed(HELP))[::-1]


def main():
    _warming, *pairs = [pair(number) for number in range(ROUNDS + 1)]
    missed = False
    for clock in ("elapsed", "CPU"):
        ours, theirs = ([times[clock] for times in side] for side in zip(*pairs, strict=True))
        ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
        missed |= median(ratios) > TARGET
        print(
            f"{clock}: --help {median(ours) * 1000:.0f} ms, boto3 and a client {median(theirs) * 1000:.0f} ms, "
            f"ratio {median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}), target at most {TARGET}"
        )
    sys.exit(int(missed))


if __name__ == "__main__":
    main()
