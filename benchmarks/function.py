"""The function's side of a benchmark: a fresh process that holds nothing but the handler and one measurement."""

import csv
import json
import re
import sys
import time
import uuid
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import boto3
from botocore.handlers import BUILTIN_HANDLERS

from benchmarks.app.jobs.read_slowly import ReadSlowly
from benchmarks.app.jobs.read_until import ReadUntil
from eachturn.handler import handle

LAMBDA = SimpleNamespace(get_remaining_time_in_millis=lambda: 900_000)
_READS = ("Get", "BatchGet", "Query", "Scan", "Describe")
_writes = []


def _note_write(model, **_):
    if not model.name.startswith(_READS):
        _writes.append(time.perf_counter())


def timed(work):
    """What `work` returns, and what it cost."""
    _writes.clear()
    wall, cpu = time.perf_counter(), time.process_time()
    answer = work()
    cost = {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
    return answer, cost | {"writes": len(_writes)}


def expect(run, status, done):
    if (run["status"], run["done"]) != (status, done):
        raise SystemExit(f"Expected a run that is {status} after {done:,} rows, and found: {run}")


def start(handler, url):
    return handle({"action": "run_now", "job": f"job-{uuid.uuid4().hex}", "handler": handler, "data": url}, LAMBDA)


def whole_file(url, rows, warm_up):
    expect(start("read_file", warm_up), "completed", 1)
    run, cost = timed(lambda: start("read_file", url))
    expect(run, "completed", rows)
    # Not getrusage, whose peak is inherited from the parent process.
    peak = int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1])
    return cost | {"peak": peak / 1024}


def checkpoints(url, rows):
    """The seconds before each write that is made among the rows, from the one before, and the writes made elsewhere."""
    expect(start("read_slowly", url), "completed", rows)
    opening = [at for at in _writes if at < ReadSlowly.first_row_at]
    among = [at for at in _writes if ReadSlowly.first_row_at <= at <= ReadSlowly.last_row_at]
    gaps = [later - earlier for earlier, later in pairwise([opening[-1], *among])]
    return {"gaps": gaps, "opening": len(opening), "closing": len(_writes) - len(opening) - len(among)}


def bare_loop(path):
    def read():
        with Path(path).open(newline="", encoding="utf-8") as file:
            for _ in csv.DictReader(file):
                pass

    return timed(read)[1]


def first_and_last(url, rows, rounds, table, queue):
    """Two runs wait in the queue, before the first row and before the last. Each is put back for every round."""
    dynamodb, sqs = boto3.client("dynamodb"), boto3.client("sqs")

    def waiting_at(row):
        ReadUntil.stop_at = str(row)
        run = start("read_until", url)
        expect(run, "queued", row - 1)
        (nudge,) = sqs.receive_message(QueueUrl=queue, WaitTimeSeconds=5)["Messages"]
        sqs.delete_message(QueueUrl=queue, ReceiptHandle=nudge["ReceiptHandle"])
        items = [item for item in dynamodb.scan(TableName=table)["Items"] if run["job"] in item["job"]["S"]]
        record = {"eventSource": "aws:sqs", "messageId": nudge["MessageId"], "body": nudge["Body"]}

        def one_row():
            for item in items:
                dynamodb.put_item(TableName=table, Item=item)
            ReadUntil.stop_at = str(row + 1)
            _, cost = timed(lambda: handle({"Records": [record]}, LAMBDA))
            after = handle({"action": "status", "job": run["job"], "run": run["run"]}, LAMBDA)
            expect(after, "completed" if row == rows else "queued", row)
            return cost

        return one_row

    first, last = waiting_at(1), waiting_at(rows)
    return list(zip(*[(first(), last()) for _ in range(rounds)], strict=True))


if __name__ == "__main__":
    BUILTIN_HANDLERS.append(("before-call.dynamodb", _note_write))
    name, arguments, output = sys.argv[1:]
    measurement = {each.__name__: each for each in (whole_file, checkpoints, bare_loop, first_and_last)}[name]
    Path(output).write_text(json.dumps(measurement(*json.loads(arguments))))
