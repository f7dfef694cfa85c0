"""A loop in which Powertools makes each act idempotent, on the same DynamoDB as eachturn."""

from datetime import UTC, datetime, timedelta
from functools import partial
from types import SimpleNamespace

import time_machine
from aws_lambda_powertools.utilities.idempotency import DynamoDBPersistenceLayer, IdempotencyConfig, idempotent_function

from benchmarks.contenders.work import ACTS, WORK, client, main, measure, on_threads, read_rows

CONFIG = IdempotencyConfig()
STORE = DynamoDBPersistenceLayer(table_name="Idempotency", boto3_client=client("dynamodb"))


@idempotent_function(data_keyword_argument="key", config=CONFIG, persistence_store=STORE)
def once(act, *arguments, key):
    return ACTS[act](*arguments)


def perform(act, row, *arguments):
    return once(act, row, *arguments, key=f"{act} {row['uid']}")


def run(work, rows, concurrency=1, **table):
    CONFIG.register_lambda_context(SimpleNamespace(get_remaining_time_in_millis=lambda: 900_000))
    return len(on_threads(partial(WORK[work], step=perform), read_rows(rows, **table), concurrency))


def recover(**options):
    """Past the killed invocation's own deadline, and well within the hour that records are kept."""
    with time_machine.travel(datetime.now(UTC) + timedelta(minutes=20)):
        run(**options)


if __name__ == "__main__":
    main(measure=partial(measure, run), start=run, recover=recover)
