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
    """Runs a template's stack in this process: the real Lambda entry point, on moto and a Stripe server on loopback.

    It is a context manager, and one can be open in a process at a time. Nothing happens between a test's calls: the
    queue waits for `take_turn` or `settle`, and the sweep for `sweep` or `settle`. A method that sends an event returns
    its answer as a `Record`, or `None` if the function was killed.

    - The template must keep eachturn's logical ids. Its DynamoDB tables, queues, buckets, schedules and SES
      configuration sets are made, and the function's `CodeUri` is importable while the stack is open.
    - The template is evaluated as a deploy to us-east-1 would evaluate it. What a deploy would refuse raises a
      `ValueError`, as does any macro but `Fn::ForEach` and an `AWS::Include` of a local file. A parameter that breaks
      its constraints gives a warning.
    - A parameter or an `Env` with no value, an `Fn::ImportValue` and a nested stack's outputs get made-up values.
      `{{resolve:...}}` and parameters from SSM are left as written, so give them in `parameters` or `env`. `None` in
      `env` unsets a variable.
    - The app's senders are verified, and each connection's secret holds a fake.
    - Each of the app's databases is a new, empty one, never the one that the app names. It is on a throwaway server,
      started from the `pg_ctl` on PATH or in /usr/lib/postgresql. To use another server, set EACHTURN_TEST_POSTGRES_URL
      to a superuser's URL.
    - The clock starts at `now`, by default 2027-01-04 09:00 UTC, and ticks. A database's own clock does not move with
      it.

    It does not enforce IAM, its indexes never lag, and it tests no database's login, TLS or grants. A kill is an
    exception that cuts off the function's calls, so your modules' globals outlive it and `finally` blocks run. Calls
    through a client of the job's own are really made, unless they go to AWS, and so is the function of an `sdk.once`.
    """

    def __enter__(self) -> Self:
        super().__enter__()
        self._undo.enter_context(serving_clients(self))
        return self

    @cached_property
    def client(self) -> StackClient:
        """An `eachturn.Client` for this stack. `stack.client("sqs")` is a boto3 client, whose calls meet no faults.

        While the stack is open, any `Client` that your app makes reaches it too, whatever stack, region or profile it
        names. `wait` moves the clock and takes the run's turns. `watch` only moves the clock, so give it a `timeout`.
        """
        return StackClient(self._account.client)

    @property
    def http(self) -> HttpServices:
        """The services that the job calls over HTTP: script their answers, and read their calls."""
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
        """Runs the job once for each write, payment or message that it makes, killed there, and lets it recover.

        It fails if any run ends unlike a clean one, or if the job does nothing or does not finish. Two or three rows
        are enough, since the time grows with the square of the number of acts. `fields` join the event, as in
        `data={"year": 2027}`. Every run starts from the stack as it is now, with your faults set aside, and the stack
        is left that way.

        It compares the rows of every table, emails, Stripe objects, other calls, S3 objects, SQS and EventBridge
        messages, and the run's status, failed rows, counts and result. Materialized views are left out. For what the
        job keeps elsewhere, `observe` returns it after each run, and `reset` puts it back. Kills fall only on calls to
        AWS or through `ctx.sdk`. These differences are allowed:

        - A field that differs between two clean runs, such as a generated id or a time, need only be present.
        - An email may be in doubt. The check settles it, so that the rest of its row is still compared.
        - If a kill leaves a transaction in doubt or fails a row with `ROW_DIVERGED`, that run is checked only for
          repeats.

        A row that asks for something else when it runs again gives a `NotDeterministicWarning` or, with
        `deterministic`, fails the test. A Stripe call whose parameters vary always fails it. A call outside `ctx.sdk`
        gives an `OwnConnectionWarning` or, with `sdk_only`, fails the test.

        With `compare_pages`, it also runs the job on one page and on pages of one row, without lanes, and fails if the
        two differ. That finds a variable that the rows fill and later code reads, which in production holds only the
        last page's rows. It takes two rows to show, and does not find a module's globals. Turn it off for a job that
        means to act in each turn.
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
