"""The way to one deployed stack: its resources' names, AWS clients, its function, its tables and its logs.

It reaches AWS only when it is first used, and threads may share it.
"""

import base64
import json
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta
from itertools import islice
from typing import Any, cast

from botocore import exceptions
from botocore.config import Config
from botocore.session import Session

from eachturn._model.run import Run
from eachturn._model.views import LogLine
from eachturn._queries.runs import RunReader
from eachturn._store.aws_errors import AWS_ERRORS, aws_code
from eachturn._store.runtime import Runtime, Transport
from eachturn.errors import BadEvent, InvalidParams, NewerFormat, NoAnswer, NotFound, Refusal, Refused, suggestion
from eachturn.events import REFUSAL
from eachturn.settings import Settings

_BAD_CREDENTIALS = re.compile(r"Expired|InvalidClientToken|UnrecognizedClient|Signature|Credential|Token|SSO")
_NOT_FOUND = ("UNKNOWN_JOB", "UNKNOWN_HANDLER", "UNKNOWN_RUN", "UNKNOWN_SCHEDULE", "NO_BACKFILL", "NO_SUCH_FAILURE")


def _refused(refusal: Refusal) -> Refused:
    if refusal.code == "BAD_PARAMS":
        # What an event calls `data`, the client calls `params`.
        remedy = "Correct `params`." if refusal.faults else refusal.remedy
        invalid = InvalidParams(refusal.reason, remedy, code=refusal.code, choices=refusal.choices)
        faults = refusal.faults or (("", refusal.reason),)
        invalid.faults = {name: " ".join(fault for place, fault in faults if place == name) for name, _ in faults}
        return invalid
    kind = NotFound if refusal.code in _NOT_FOUND else Refused
    return kind(refusal.reason, refusal.remedy, code=refusal.code, choices=refusal.choices)


@contextmanager
def translated() -> Iterator[None]:
    """Turns the errors of botocore and of the engine into the client's own."""
    try:
        yield
    except BadEvent as error:
        raise _refused(error.refusal) from None
    except exceptions.ProfileNotFound as error:
        remedy = "Name one that `aws configure list-profiles` lists."
        raise Refused(f"{error}.", remedy, code="UNKNOWN_PROFILE") from None
    except (exceptions.NoRegionError, exceptions.InvalidRegionError) as error:
        region = error.kwargs.get("region_name")
        found = f"{region!r} is not an AWS region." if region else "No AWS region is set."
        raise Refused(found, "Give a region, such as us-east-1, or set AWS_REGION.", code="NO_REGION") from None
    except AWS_ERRORS as error:
        raise no_answer(error) from error
    except NewerFormat as error:
        reason = "The stack's records were written by a newer eachturn."
        raise NoAnswer(reason, "Upgrade this one to read them.", code="NEWER_FORMAT") from error


def no_answer(error: BaseException) -> NoAnswer:
    """An error from AWS, with its remedy."""
    cause, code = getattr(error, "cause", None) or error, aws_code(error)
    said = " ".join(str(cause).split()).rstrip(".")
    if isinstance(cause, exceptions.NoCredentialsError):
        return NoAnswer("No AWS credentials were found.", "Give a profile or a session.", code="NO_CREDENTIALS")
    if _BAD_CREDENTIALS.search(code):
        return NoAnswer(f"The AWS credentials are not valid: {said}.", "Sign in again.", code="BAD_CREDENTIALS")
    if "AccessDenied" in code or "Authorization" in code:
        remedy = "Attach the policy that the stack's ReaderPolicyArn or OperatorPolicyArn output names."
        return NoAnswer(f"{said}.", remedy, code="ACCESS_DENIED")
    if isinstance(cause, exceptions.ConnectionError | exceptions.HTTPClientError):
        return NoAnswer(f"AWS did not answer: {said}.", "Check the network and the region.", code="UNREACHABLE")
    return NoAnswer(f"{said}.", "Check that the stack is fully deployed, and try again.", code="AWS_ERROR")


def may_have_happened(error: BaseException) -> bool:
    """Whether a call that failed in this way may have been carried out."""
    if isinstance(error, exceptions.ClientError):
        return error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500
    return isinstance(error, exceptions.HTTPClientError | exceptions.IncompleteReadError)


USER_AGENT = "eachturn-client"
_UPGRADE = "If its template is out of date, run `eachturn sync` in the app, and deploy it."

_ASKING = Config(
    retries={"mode": "standard", "total_max_attempts": 5},
    connect_timeout=5,
    read_timeout=15,
    max_pool_connections=50,
)
# No retries, since a repeat would start a second run. The read timeout is longer than Lambda's longest.
_INVOKING = _ASKING.merge(
    Config(retries={"total_max_attempts": 1}, connect_timeout=10, read_timeout=930, tcp_keepalive=True)
)
_THROTTLE_WAITS = (1, 1, 2, 2, 4, 4, 8, 8, 15, 15)
_REPEAT_WAITS = (0.5, 2)
_ASK_FOR_REFUSALS = base64.b64encode(json.dumps({"custom": {REFUSAL: "1"}}).encode()).decode()
_LOOK_FIRST = "It may have taken effect: look at the job's runs before you repeat it."
# Seconds without an invocation after which Lambda's client opens a new connection.
_MAX_IDLE = 60


class Connection:
    def __init__(
        self,
        stack: str | None,
        *,
        names: Mapping[str, str] | None = None,
        session: Any = None,
        profile: str | None = None,
        region: str | None = None,
    ) -> None:
        """`names` stand for the stack's outputs. `session` is boto3's or botocore's."""
        self.stack = stack
        self._given = dict(names or {})
        self._outputs = self._given
        self._session = session
        self._profile, self._region = profile, region
        self._made: dict[str, Any] = {}
        self._making = threading.RLock()
        self._last_invoked_at = 0.0

    def open_session(self) -> Session:
        session = Session(profile=self._profile)
        # botocore itself reads only AWS_DEFAULT_REGION, and ECS sets only this one.
        if region := self._region or os.environ.get("AWS_REGION"):
            session.set_config_variable("region", region)
        return session

    def create_client(self, service: str, config: Config) -> Any:
        """Makes one client at a time, since a session is not safe for threads."""
        with self._making:
            self._session = self._session or self.open_session()
            create = getattr(self._session, "create_client", None) or self._session.client
            return create(service, config=config.merge(Config(user_agent_extra=USER_AGENT)))

    def aws(self, service: str) -> Any:
        return self._once(service, lambda: self.create_client(service, _INVOKING if service == "lambda" else _ASKING))

    def _once(self, name: str, make: Callable[[], Any]) -> Any:
        if name not in self._made:
            with self._making:
                if name not in self._made:
                    self._made[name] = make()
        return self._made[name]

    def outputs(self, *needed: str) -> dict[str, str]:
        """The stack's outputs, which include the needed ones.

        They are cached. The stack is asked again while one is missing, since a deploy may have added it.
        """
        if all(name in self._outputs for name in needed):
            return self._outputs
        described = self._describe(self.stack) if self.stack else {}
        found = {output["OutputKey"]: output["OutputValue"] for output in described.get("Outputs", ())}
        outputs = self._outputs = found | self._given
        if not (missing := [name for name in needed if name not in outputs]):
            return outputs
        if not self.stack:
            wanted = ", ".join(re.sub(r"(?<=.)(?=[A-Z])", "_", name).lower() for name in missing)
            remedy = "Give it the stack's name, so that it can look that up."
            raise Refused(f"This needs {wanted}, which Client was not given.", remedy, code="STACK_INCOMPLETE")
        raise Refused(
            f"The stack {self.stack!r}, which is {described['StackStatus']}, lacks the outputs {', '.join(missing)}.",
            f"Check its name. {_UPGRADE}",
            code="STACK_INCOMPLETE",
        )

    def _describe(self, stack: str) -> dict[str, Any]:
        client = self.aws("cloudformation")
        try:
            (described,) = client.describe_stacks(StackName=stack)["Stacks"]
        except exceptions.ClientError as error:
            if aws_code(error) != "ValidationError":
                raise
            names: list[str] = []
            with suppress(*AWS_ERRORS):
                names = list(client.get_paginator("describe_stacks").paginate().search("Stacks[].StackName"))
            raise Refused(
                f"There is no stack {stack!r:.140} in {client.meta.region_name}.{suggestion(stack, names)}",
                "Check the name, the region and the account, or deploy it with `sam deploy`.",
                code="UNKNOWN_STACK",
                choices=names,
            ) from None
        return dict(described)

    @property
    def runtime(self) -> Runtime:
        """A runtime for reading the tables. Nothing is written through it, so it needs only their names."""
        outputs = self.outputs("RunsTable", "LogTable")
        runs, log = outputs["RunsTable"], outputs["LogTable"]
        settings = Settings(app="", owner_email="", notice_sender="", queue_url="", runs_table=runs, log_table=log)
        return cast(Runtime, self._once("runtime", lambda: Runtime(settings, Transport(cast(Session, self)))))

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def wait_for(self, run: Run, poll_at: float, until: float) -> None:
        """Sleeps until the run is next polled. The test harness takes the run's turns instead."""
        self.sleep(max(0, poll_at - time.time()))

    def describe(self, job: str, **fields: Any) -> dict[str, Any]:
        """What the deployed code declares for a job. With `data`, it refuses parameters that a start would refuse."""
        (described,) = self.send("describe", job=job, **fields)["jobs"]
        return dict(described)

    def send(self, action: str, **fields: Any) -> dict[str, Any]:
        """Invokes the function with an event, less the fields that are None, and returns its answer.

        If no answer comes, it is sent again only if it does the same however often it arrives.
        """
        event = {"action": action} | {name: value for name, value in fields.items() if value is not None}
        only_reads = action in ("describe", "check_databases") or event.get("dry_run") or event.get("dry")
        repeatable = only_reads or action == "backfill" or (action == "run_now" and "key" in event)
        payload, waits = json.dumps(event), list(_REPEAT_WAITS if repeatable else ())
        lost: NoAnswer | None = None
        while True:
            try:
                with translated():
                    return self._ask(action, payload)
            except NoAnswer as error:
                # This attempt certainly failed, but the earlier one may have taken effect. So report that one.
                if lost and not (error.in_doubt or only_reads):
                    raise lost from error
                if error.in_doubt and only_reads and not waits:
                    raise NoAnswer(error.reason, "Nothing was changed.", code=error.code) from error.__cause__
                if not (error.in_doubt and waits):
                    raise
                lost = error
            self.sleep(waits.pop(0))

    def _ask(self, action: str, payload: str) -> dict[str, Any]:
        function = self.outputs("FunctionName")["FunctionName"]
        try:
            response = self._invoke(function, payload)
            body = response["Payload"].read()
        except AWS_ERRORS as error:
            if not may_have_happened(error):
                raise
            answered = isinstance(error, exceptions.ClientError)
            raise _lost(action, aws_code(error) if answered else None) from error
        try:
            answer: dict[str, Any] = json.loads(body)
        except ValueError as error:
            raise _lost(action, None) from error
        if REFUSAL in answer:
            parts = {part: value for part, value in answer[REFUSAL].items() if part in Refusal._fields}
            raise _refused(Refusal(**parts))
        if "FunctionError" not in response:
            return answer
        kind, message = answer.get("errorType", "an error"), str(answer.get("errorMessage", ""))
        if kind == BadEvent.__name__:
            # An emulator may drop ClientContext. The refusal then arrives as an error, with a message and no code.
            raise _refused(Refusal(BadEvent.code, message))
        reason = f"The function failed with {kind}: {message.rstrip('.')}. See its logs."
        raise NoAnswer(reason, _LOOK_FIRST, code="FUNCTION_FAILED", in_doubt=True)

    def _invoke(self, function: str, payload: str) -> Any:
        """Repeats an invocation that Lambda throttled, since that never ran."""
        client = self.aws("lambda")
        for wait in (*_THROTTLE_WAITS, 0):
            with self._making:
                # A call on a connection that died while it was idle would fail like one whose answer was lost.
                if time.time() - self._last_invoked_at > _MAX_IDLE:
                    client.close()
                self._last_invoked_at = time.time()
            with suppress(client.exceptions.TooManyRequestsException):
                return client.invoke(FunctionName=function, Payload=payload, ClientContext=_ASK_FOR_REFUSALS)
            self.sleep(wait)
        raise NoAnswer(
            f"Lambda throttled the function for {sum(_THROTTLE_WAITS)} seconds, so nothing was changed.",
            "Try again, and keep the stack's MaximumConcurrency well under the account's concurrency quota.",
            code="THROTTLED",
        )


def _lost(action: str, error_code: str | None) -> NoAnswer:
    reason = f"Lambda answered {action} with {error_code}."
    reason = reason if error_code else f"The function's answer to {action} did not arrive."
    return NoAnswer(reason, _LOOK_FIRST, code="ANSWER_LOST", in_doubt=True)


_MARGIN = timedelta(minutes=1)
_POLL_SECONDS = 2
# CloudWatch shows a line some seconds after it was written, and not always in order.
_LAG = timedelta(seconds=20)
_PLAIN = re.compile(r"[\w@.:#+/ -]+", re.ASCII)
_SAID_ELSEWHERE = ("level", "message", "timestamp", "service", "location", "job", "xray_trace_id")
_DEAD_TURNS = 3


def lines(connection: Connection, reader: RunReader, row: str | None, *, follow: bool) -> Iterator[LogLine]:
    """The run's lines, oldest first, and then Lambda's own lines about turns that died."""
    run, since, seen, last_at = reader.run, reader.run.created_at - _MARGIN, dict[str, datetime](), None
    # The pattern only narrows the search, and each line is tested again here.
    wanted = {"job": run.job, "run": f"{run.run}*", "row": row or ""}
    tests = [f'$.{name} = "{value}"' for name, value in wanted.items() if _PLAIN.fullmatch(value.removesuffix("*"))]
    while True:
        until = None if follow or run.ended_at is None else run.ended_at + _MARGIN
        for event_id, line in _search(connection, f"{{ {' && '.join(tests)} }}", since, until):
            key = str(line.fields.get("run")).partition("#lane-")[0] if run.lane is None else line.fields.get("run")
            is_of_run = (line.fields.pop("job", None), key) == (run.job, run.run)
            if is_of_run and row in (None, line.fields.get("row")) and event_id not in seen:
                seen[event_id] = line.at
                yield line
        now = datetime.now(UTC)
        if follow:
            reader = RunReader.find(connection.runtime, run.job, run.run)
            last_at = None if reader.is_moving else last_at or now + _LAG
        if not follow or (last_at and now >= last_at):
            break
        since = max(since, now - 3 * _LAG)
        seen = {event_id: at for event_id, at in seen.items() if at >= since}
        connection.wait_for(reader.run, time.time() + _POLL_SECONDS, time.time() + _POLL_SECONDS)
    dead = (one for one in reversed(reader.history) if one.code == "JOB_LEASE_EXPIRED" and one.request_id and not row)
    for turn in reversed(list(islice(dead, _DEAD_TURNS))):
        found = _search(connection, f'"{turn.request_id}"', run.created_at - _MARGIN, turn.last_at or turn.at)
        yield from (line for _, line in found if line.level is None and str(turn.request_id) in line.message)


def _search(
    connection: Connection, pattern: str, since: datetime, until: datetime | None
) -> Iterator[tuple[str, LogLine]]:
    group = connection.outputs("JobsLogGroupName")["JobsLogGroupName"]
    times = {"startTime": since} | ({"endTime": until} if until else {})
    asked = {name: int(moment.timestamp() * 1000) for name, moment in times.items()}
    try:
        pages = connection.aws("logs").get_paginator("filter_log_events")
        for page in pages.paginate(logGroupName=group, filterPattern=pattern, **asked):
            yield from ((event.get("eventId") or str(event), _line(event)) for event in page["events"])
    except AWS_ERRORS as error:
        if (failure := no_answer(error)).code != "ACCESS_DENIED" and aws_code(error) != "ResourceNotFoundException":
            raise
        remedy = f"It needs the log group {group}, and logs:FilterLogEvents, which `eachturn sync` grants."
        raise NoAnswer(failure.reason, remedy, code="LOGS_UNREADABLE") from error


def _line(event: dict[str, Any]) -> LogLine:
    at, text = datetime.fromtimestamp(event["timestamp"] / 1000, UTC), event["message"].rstrip("\n")
    with suppress(ValueError):
        if isinstance(record := json.loads(text), dict) and "level" in record:
            fields = {name: value for name, value in record.items() if name == "job" or name not in _SAID_ELSEWHERE}
            return LogLine(at=at, level=str(record["level"]), message=str(record.get("message", "")), fields=fields)
    return LogLine(at=at, level=None, message=text, fields={})
