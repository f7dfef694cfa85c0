"""eachturn, as Lambda runs it: a schedule fires, and every later turn is a message from the queue."""

import os
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import benchmarks.app
from benchmarks.contenders.profiling import Profiler
from benchmarks.contenders.work import client, main, timed
from benchmarks.servers.control import Control, reset, rows_table
from eachturn import Limits
from eachturn.handler import handle

LAMBDA = SimpleNamespace(get_remaining_time_in_millis=lambda: 900_000)
JOB = "each_row"
PAGE = 200
_BILLED = ("dynamodb", "sqs", "sesv2")
_EVENTS, _SWEEPS = 20, 3


@cache
def queue():
    return Control("sqs")


def invoke(event):
    answer, cost = timed(lambda: handle(event, LAMBDA))
    if answer and answer.get("batchItemFailures"):
        raise SystemExit(f"The function handed back {event}")
    return cost


def fire(job=JOB, **data):
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return invoke({"action": "fire", "job": job, "handler": JOB, "scheduled_time": now, "data": data})


def take_turns(workers=1):
    while event := queue()("take", workers=workers):
        yield invoke(event)


def peak():
    # Not getrusage, whose peak is inherited from the parent process.
    return int(re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024


def gauge(turns, rows):
    """Follows each turn of the first and last tenths with a bare read of a page, to tell the machine's speed then."""
    tenth = rows // PAGE // 10
    for n, turn in enumerate(turns):
        if n < tenth or n >= 9 * tenth - 1:
            _, read = timed(lambda: client("dynamodb").scan(TableName=rows_table(rows), Limit=PAGE))
            turn |= {"bare_read": read["wall"], "peak": peak()}
        yield turn


def status():
    return handle({"action": "status", "job": JOB}, LAMBDA)


def warm_up(work, workers, **_):
    """Two turns in each worker, so that the queue's client is made too."""
    os.environ["ROWS_TABLE"] = rows_table(2)
    fire(f"warm-{os.getpid()}", work=work, page_size=1)
    list(take_turns(workers))


def billed():
    return {service: Control(service)("report") for service in _BILLED}


def cost_of(events):
    """What these events alone ask of each service."""
    for service in _BILLED:
        Control(service)("recount")
    return {"turns": [invoke(event) for event in events], "billed": billed()}


def measure(
    rows,
    row_bytes=300,
    worker=0,
    workers=1,
    delayed=True,
    profile=None,
    gauged=False,
    aftermath=False,
    limits=None,
    **data,
):
    """`aftermath` also measures some of SES's events about the run's emails, and some sweeps."""
    if limits:
        benchmarks.app.app = replace(benchmarks.app.app, limits=Limits(**limits))
    profiler = Profiler() if profile else None
    warm_up(workers=workers, **data)
    os.environ["ROWS_TABLE"] = rows_table(rows, row_bytes)
    if worker:
        turns = list(take_turns(workers))
        return {"cpu": sum(turn["cpu"] for turn in turns)}
    reset(delayed=delayed)
    if profiler:
        profiler.start()
    later = gauge(take_turns(), rows) if gauged else take_turns(workers)
    turns, cost = timed(lambda: [fire(**data), *later])
    if profiler:
        profiler.save(profile)
    # Before `status`, whose own reads are no part of the run.
    found = cost | {"turns": turns, "billed": billed()}
    run = status()
    if run["status"] != ("partial" if data["work"] == "fail" else "completed"):
        throttles = found["billed"]["dynamodb"]["throttles"]
        raise SystemExit(f"The run is {run['status']}, after {throttles} throttled writes. Its error: {run['error']}")
    found |= {"done": run["done"] + run["failed"], "result": run["result"], "peak": peak()}
    if aftermath:
        found["events"] = cost_of(Control("sesv2")("events", count=_EVENTS))
        # The first sweep is left out: it has the run to look at.
        invoke({"action": "sweep"})
        found["sweeps"] = cost_of([{"action": "sweep"}] * _SWEEPS)
    return found | {"listed": list_failed()} if data["work"] == "fail" else found


def list_failed():
    """How many different rows `retry_failed` would find. No event lists them all, so this reads the log as it does."""
    from eachturn._store import failures
    from eachturn.handler import _runtime

    run = _runtime().stores.runs.read(JOB, status()["run"])
    return len({row.failure.uid for row in failures.every(_runtime(), run)})


def plan(rows, **data):
    """A whole plan, without latency, and the process's peak memory after it."""
    os.environ["ROWS_TABLE"] = rows_table(rows)
    reset(delayed=False)
    key = handle({"action": "plan", "job": JOB, "data": data}, LAMBDA)["plan"]
    cpu = sum(turn["cpu"] for turn in take_turns())
    report = handle({"action": "plan_status", "job": JOB, "plan": key}, LAMBDA)
    return {"cpu": cpu, "peak": peak(), "totals": report["totals"]}


def start(rows, limits=None, **data):
    if limits:
        benchmarks.app.app = replace(benchmarks.app.app, limits=Limits(**limits))
    os.environ["ROWS_TABLE"] = rows_table(rows)
    fire(**data)
    list(take_turns())


def repeat(job, times, works):
    """Runs a job over the same two rows again and again, which gives each a long story. Returns a plan of it."""
    os.environ["ROWS_TABLE"] = rows_table(2)
    named = {"job": job, "handler": JOB}
    for work in works * times:
        invoke({"action": "run_now", "data": {"work": work}} | named)
        list(take_turns())
    key = handle({"action": "plan", "data": {"work": works[0]}} | named, LAMBDA)["plan"]
    list(take_turns())
    return key


def recover(rows, **_):
    """The sweep finds the expired lease, and the retry comes a minute later. The clock is moved to each."""
    import time_machine

    os.environ["ROWS_TABLE"] = rows_table(rows)
    with time_machine.travel(datetime.now(UTC) + timedelta(minutes=20)) as clock:
        invoke({"action": "sweep"})
        clock.shift(timedelta(minutes=2))
        list(take_turns())
        return {"in_doubt": len(status()["unsettled_emails"])}


def keep_sweeping(jobs):
    """Sweeps as a stack does that has been up for a while, through one whole missed-firing scan."""
    import time_machine

    os.environ["EACHTURN_SCHEDULE_GROUP"] = "group"
    for minutes in (-20, *range(2, 4 + jobs // 100)):
        with time_machine.travel(datetime.now(UTC) + timedelta(minutes=minutes)):
            invoke({"action": "sweep"})


if __name__ == "__main__":
    main(measure=measure, plan=plan, start=start, repeat=repeat, recover=recover, keep_sweeping=keep_sweeping)
