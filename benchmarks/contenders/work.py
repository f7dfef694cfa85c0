"""The work that every contender does, and how its process is timed."""

import json
import sys
import time
from functools import cache
from pathlib import Path

import boto3

from benchmarks.servers.control import reset

SENDER = "billing@example.com"
SUBJECT = "Invoice {number} is overdue"
BODY = "Invoice {number} for {amount} was due on {due}."

client = cache(boto3.client)


def read_rows(count):
    for page in client("dynamodb").get_paginator("scan").paginate(TableName=f"rows-{count}"):
        for item in page["Items"]:
            yield {column: value.get("S") or int(value["N"]) for column, value in item.items()}


def mail(row):
    content = {"Subject": {"Data": SUBJECT.format(**row)}, "Body": {"Text": {"Data": BODY.format(**row)}}}
    destination = {"ToAddresses": [row["email"]]}
    sent = client("sesv2").send_email(FromEmailAddress=SENDER, Destination=destination, Content={"Simple": content})
    return sent["MessageId"]


def nothing(row):
    return None


WORK = {"mail": mail, "nothing": nothing}


def timed(work):
    wall, cpu = time.perf_counter(), time.process_time()
    answer = work()
    return answer, {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


def measure(run, *, rows, **options):
    """Times `run`, which returns how many rows it handled, in a process that one row has warmed."""
    run(rows=1, **options)
    reset()
    done, cost = timed(lambda: run(rows=rows, **options))
    return cost | {"done": done}


def main(**modes):
    mode, options, output = sys.argv[1:]
    Path(output).write_text(json.dumps(modes[mode](**json.loads(options))))
