"""The stack that a test is given: `Driver`, the ways to crash a job, and the Lambda that `Client` invokes."""

import base64
import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from functools import cached_property, partial
from types import SimpleNamespace
from typing import Any, NoReturn, Self
from unittest.mock import patch
from xml.sax.saxutils import escape

from botocore.awsrequest import AWSResponse

from eachturn._client.client import Client
from eachturn._client.connection import Connection
from eachturn._deploy.template import STACK_NAME
from eachturn._model.run import Run
from eachturn.errors import BadEvent
from eachturn.testing.account import response, shared_session
from eachturn.testing.crash_safety import CrashCheck, Hook, NotDeterministicWarning, OwnConnectionWarning
from eachturn.testing.driver import Driver
from eachturn.testing.faults import Fault
from eachturn.testing.http_services import HttpServices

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

    # The app under test makes its own clients, so nothing can be passed to them.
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


class Stack(Driver):
    """The template's stack on moto, in this process, on a clock that ticks and can be moved. A context manager.

    An invocation answers with a `Record`, or with `None` if it was killed. Nothing happens between a test's calls:
    nudges wait for `take_turn` or `settle`, and the sweep for `sweep` or `settle`.
    """

    def __enter__(self) -> Self:
        super().__enter__()
        self._undo.enter_context(serving_clients(self))
        return self

    @cached_property
    def client(self) -> StackClient:
        """An `eachturn.Client` for this stack. `stack.client("sqs")` is a boto3 client, whose calls meet no faults."""
        return StackClient(self._account.client)

    @property
    def http(self) -> HttpServices:
        return self._wire.http

    def crash(self, *, after_emails: int | None = None, at_row: object = None) -> Fault:
        """Kill the function once: when that many more emails are sent and logged, or at a row's first call.

        To die between SES's answer and the log, use `faults.kill_after(n, operation="SendEmail")`.
        """
        if (after_emails is None) == (at_row is None):
            raise ValueError("crash() needs one moment. Give either after_emails or at_row.")
        if after_emails is None:
            return self.faults.kill_before(where=lambda call: call.uid == str(at_row))
        total = len(self.emails) + after_emails
        fault = self.faults.kill_after(where=lambda _: len(self._mailbox.emails) >= total)
        # Have the last email's outcome stored by itself. Stored with the next claim, it would leave that one in doubt.
        self._clock.hurry_while.append(lambda: not fault.hits and len(self._mailbox.emails) >= total)
        return fault

    def assert_crash_safe(
        self,
        job: str,
        *,
        reset: Hook = None,
        observe: Hook = None,
        deterministic: bool = False,
        sdk_only: bool = False,
        compare_pages: bool = True,
        **fields: Any,
    ) -> None:
        """Run the job once for each of its effects, killed there, and fail if any run ends unlike a clean one.

        Every run starts from the stack as it is now, and it is left so. For what the job keeps elsewhere, `observe`
        returns it after each run and `reset` then puts it back. `fields` join the event, as `data=` does.

        With `compare_pages`, it also fails if a run on pages of one row ends unlike a run on one page.
        A row's function that is not deterministic gives a `NotDeterministicWarning` or, with `deterministic`, fails.
        A call outside `ctx.sdk` gives an `OwnConnectionWarning` or, with `sdk_only`, fails.
        """
        __tracebackhide__ = True
        check = CrashCheck(self, job, fields, reset, observe)
        report = check.report(compare_pages=compare_pages)
        varied, own = check.nondeterminism(), check.own_connections()
        if report or (varied and deterministic) or (own and sdk_only):
            raise AssertionError("\n\n".join(filter(None, [report, varied, own])))
        if varied:
            warnings.warn(varied, NotDeterministicWarning, stacklevel=2)
        if own:
            warnings.warn(own, OwnConnectionWarning, stacklevel=2)

    def kill(self) -> NoReturn:
        """Kill the invocation that calls this, as running out of memory would."""
        invocation = self._wire.invocation
        if invocation is None:
            raise RuntimeError("kill() found no invocation to kill. Call it from inside a handler.")
        invocation.run_timers()
        invocation.kill()
