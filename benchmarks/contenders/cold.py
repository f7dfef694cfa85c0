"""Seconds from a new process's first import. Nothing heavy may be imported at the top of this file."""

import json
import os
import sys
import time


def libraries():
    import boto3
    import pynamodb.models  # noqa: F401
    from aws_lambda_powertools import Logger, Metrics
    from pynamodb.connection import Connection

    _ = boto3.client("dynamodb"), Connection().client, Logger(), Metrics()
    return time.perf_counter(), {}


def our_modules():
    return sum(name.partition(".")[0] == "eachturn" for name in sys.modules)


def first_row():
    from types import SimpleNamespace

    from eachturn.handler import handle

    at_import = our_modules()
    os.environ["ROWS_TABLE"] = "rows-200-300"
    event = {"action": "fire", "job": "first_row", "scheduled_time": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())}
    handle(event, SimpleNamespace(get_remaining_time_in_millis=lambda: 900_000))
    return sys.modules["benchmarks.app.jobs.first_row"].reached[0], {
        "to import the handler": at_import,
        "in its first turn": our_modules(),
    }


if __name__ == "__main__":
    mode, _, output = sys.argv[1:]
    began = time.perf_counter()
    ended, modules = {"libraries": libraries, "first_row": first_row}[mode]()
    with open(output, "w") as file:  # noqa: PTH123
        json.dump({"seconds": ended - began, "modules": modules}, file)
