"""What `Client` asks of Lambda and CloudFormation, answered by the open stack."""

import base64
import json
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch
from xml.sax.saxutils import escape

from botocore.awsrequest import AWSResponse

from eachturn._client.client import Client
from eachturn._client.connection import Connection
from eachturn._deploy.template import STACK_NAME
from eachturn._model.run import Run
from eachturn.errors import BadEvent
from eachturn.testing.account import response, shared_session
from eachturn.testing.driver import Driver

_KILLED = {"errorType": "Runtime.ExitError", "errorMessage": "Runtime exited with error: signal: killed"}


class StackClient(Client):
    """`stack.client`: the stack's `Client`. Called with a service's name, it gives a boto3 client for the test."""

    def __init__(self, aws: Callable[[str], Any]) -> None:
        super().__init__(STACK_NAME)
        self._aws = aws

    def __call__(self, service: str) -> Any:
        return self._aws(service)


@contextmanager
def serving_clients(stack: Driver) -> Iterator[None]:
    """Makes every `Client` reach this stack, whatever name, region or profile the app under test gave it."""
    stack._wire.answers_to_client = {
        "Invoke": partial(_invoke, stack),
        "DescribeStacks": partial(_describe, stack._outputs),
    }

    def wait_for(_: Connection, run: Run, poll_at: float, until: float) -> None:
        if stack.take_turn():
            return
        next_at = max(poll_at, run.due_at.timestamp() if run.due_at else 0) if stack._busy_runs() else math.inf
        if min(next_at, until) == math.inf:
            raise AssertionError(f"Run {run.run} of {run.job} is {run.status}, and nothing here would move it on.")
        stack.run_until(datetime.fromtimestamp(min(next_at, until) + 0.001, UTC))

    with ExitStack() as patches:
        patches.enter_context(patch.object(Connection, "open_session", lambda _: shared_session()))
        patches.enter_context(patch.object(Connection, "sleep", lambda _, seconds: stack.advance(seconds)))
        patches.enter_context(patch.object(Connection, "wait_for", wait_for))
        yield


def _invoke(stack: Driver, request: Any) -> AWSResponse:
    given = request.headers.get("X-Amz-Client-Context")
    context = SimpleNamespace(**json.loads(base64.b64decode(given))) if given else None
    invocation = stack._new_invocation(client_context=context)
    try:
        answer = stack._invoke(json.loads(request.body), invocation)
    except Exception as error:
        if error is invocation.test_error:
            raise
        if not isinstance(error, BadEvent):
            stack.errors.append(error)
        answer, failed = {"errorType": type(error).__name__, "errorMessage": str(error)}, True
    else:
        answer, failed = answer or _KILLED, invocation.killed
    return response(request, 200, json.dumps(answer), {"X-Amz-Function-Error": "Unhandled"} if failed else {})


def _describe(outputs: Mapping[str, str], request: Any) -> AWSResponse:
    members = "".join(
        f"<member><OutputKey>{escape(key)}</OutputKey><OutputValue>{escape(str(value))}</OutputValue></member>"
        for key, value in outputs.items()
    )
    stack = f"<StackName>{STACK_NAME}</StackName><StackStatus>CREATE_COMPLETE</StackStatus><Outputs>{members}</Outputs>"
    result = f"<DescribeStacksResult><Stacks><member>{stack}</member></Stacks></DescribeStacksResult>"
    return response(request, 200, f"<Response>{result}</Response>")
