"""A durable function with a step for each act. The SDK sends its checkpoints through boto3, as it does on Lambda."""

import json
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

from aws_durable_execution_sdk_python.config import StepConfig, StepSemantics
from aws_durable_execution_sdk_python.context import durable_step
from aws_durable_execution_sdk_python.exceptions import StepError
from aws_durable_execution_sdk_python.execution import durable_execution
from aws_durable_execution_sdk_python.retries import RetryPresets

from benchmarks.contenders.work import ACTS, WORK, main, measure, read_rows
from benchmarks.servers.control import Control

AT_MOST_ONCE = StepConfig(step_semantics=StepSemantics.AT_MOST_ONCE_PER_RETRY, retry_strategy=RetryPresets.none())
LAMBDA = SimpleNamespace(aws_request_id="benchmark", get_remaining_time_in_millis=lambda: 900_000)
_ARN = "arn:aws:lambda:us-east-1:000000000000:function:benchmark:1/durable-execution/benchmark/1"


@durable_step
def perform(_, act, *arguments):
    return ACTS[act](*arguments)


def share(context, event, rows):
    """Returns how many rows were finished. An at-most-once step that was interrupted raises StepError."""
    config, done = AT_MOST_ONCE if event["at_most_once"] else None, 0
    for row in rows:
        with suppress(StepError):
            WORK[event["work"]](row, lambda *act: context.step(perform(*act), config=config))
            done += 1
    return done


@durable_execution
def loop(event, context):
    """Threads are the branches of a map, each with its share of the rows.

    The scan is not a step. Its rows would pass the size of a checkpoint, and here they are the same at each replay.
    """
    rows, width = list(read_rows(event["rows"], **event["table"])), event["concurrency"]
    if width == 1:
        return share(context, event, rows)
    return sum(context.map(list(range(width)), lambda child, n, *_: share(child, event, rows[n::width])).get_results())


def run(work, rows, concurrency=1, at_most_once=False, earlier=(), **table):
    """Invokes the function as Lambda does, with the operations that are `earlier` in its execution."""
    event = {"work": work, "rows": rows, "concurrency": concurrency, "at_most_once": at_most_once, "table": table}
    execution = {
        "Id": "1",
        "Type": "EXECUTION",
        "Status": "STARTED",
        "ExecutionDetails": {"InputPayload": json.dumps(event)},
    }
    state = {"Operations": [execution, *earlier]}
    answer = loop({"DurableExecutionArn": _ARN, "CheckpointToken": "first", "InitialExecutionState": state}, LAMBDA)
    if answer["Status"] != "SUCCEEDED":
        raise SystemExit(f"The durable function answered {answer}")
    return int(answer["Result"])


def recover(rows, **options):
    return {"in_doubt": rows - run(rows=rows, earlier=Control("durable")("operations"), **options)}


if __name__ == "__main__":
    main(measure=partial(measure, run), start=run, recover=recover)
