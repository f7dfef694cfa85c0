"""The work that every contender does, and how its process is timed."""

import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import boto3
from botocore.config import Config

from benchmarks.servers.control import reset, rows_table, variable

MOST_THREADS = 64
SENDER = "billing@example.com"
SUBJECT = "Invoice {number} is overdue"
BODY = "Invoice {number} for {amount} was due on {due}."


@cache
def client(service):
    return boto3.client(service, config=Config(max_pool_connections=MOST_THREADS))


@cache
def stripe_client():
    import stripe

    stripe.enable_telemetry = False
    return stripe.StripeClient("sk_test_benchmark", base_addresses={"api": os.environ[variable("stripe")]})


@cache
def session():
    import requests

    return requests.Session()


def payment_of(row):
    return {"amount": row["amount"], "currency": "usd", "customer": row["uid"], "confirm": True, "off_session": True}


def read_rows(count, **table):
    os.environ["ROWS_TABLE"] = name = rows_table(count, **table)
    for page in client("dynamodb").get_paginator("scan").paginate(TableName=name):
        for item in page["Items"]:
            yield {column: value.get("S") or int(value["N"]) for column, value in item.items()}


def mail(row):
    content = {"Subject": {"Data": SUBJECT.format(**row)}, "Body": {"Text": {"Data": BODY.format(**row)}}}
    destination = {"ToAddresses": [row["email"]]}
    sent = client("sesv2").send_email(FromEmailAddress=SENDER, Destination=destination, Content={"Simple": content})
    return sent["MessageId"]


def update(row):
    client("dynamodb").update_item(
        TableName=os.environ["ROWS_TABLE"],
        Key={"uid": {"S": row["uid"]}},
        UpdateExpression="SET handled = :yes",
        ConditionExpression="attribute_exists(uid)",
        ExpressionAttributeValues={":yes": {"BOOL": True}},
    )


def pay(row):
    return stripe_client().v1.payment_intents.create(payment_of(row)).id


def record(row, payment_id):
    charge = {"uid": {"S": payment_id}, "row": {"S": row["uid"]}}
    client("dynamodb").put_item(TableName="charges", Item=charge, ConditionExpression="attribute_not_exists(uid)")


def post(row, api="api"):
    session().post(f"{os.environ[variable(api)]}/messages", json=row, timeout=10).raise_for_status()


ACTS = {one.__name__: one for one in (mail, update, pay, record, post)}
# The work on one row. `step(name, row, ...)` is the contender's way to make one of the acts.
WORK = {
    "mail": lambda row, step: step("mail", row),
    "update": lambda row, step: step("update", row),
    "post": lambda row, step: step("post", row),
    "mail_and_update": lambda row, step: (step("mail", row), step("update", row)),
    "bill": lambda row, step: (step("record", row, step("pay", row)), step("update", row)),
    "nothing": lambda row, step: None,
}


def on_threads(handle, items, concurrency):
    if concurrency == 1:
        return [handle(item) for item in items]
    with ThreadPoolExecutor(concurrency) as pool:
        return list(pool.map(handle, items))


def timed(work):
    wall, cpu = time.perf_counter(), time.process_time()
    answer = work()
    return answer, {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}


def measure(run, *, rows, **options):
    """Times `run`, which returns how many rows it handled, in a warm process whose connections are open."""
    # One row first, since boto3 cannot make its clients on many threads at once.
    run(rows=1, **options | {"concurrency": 1})
    if options.get("concurrency", 1) > 1:
        run(rows=options["concurrency"], **options)
    reset()
    done, cost = timed(lambda: run(rows=rows, **options))
    return cost | {"done": done}


def main(**modes):
    mode, options, output = sys.argv[1:]
    Path(output).write_text(json.dumps(modes[mode](**json.loads(options))))
