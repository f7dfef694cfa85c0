"""The way to one deployed stack: its resources' names, AWS clients, its function and its tables.

`Client` and the command line both go through it. It reaches AWS only when it is first used, and threads may share it.
"""

from __future__ import annotations

import base64
import json
import os
import re
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, cast

from botocore import exceptions
from botocore.config import Config
from botocore.session import Session

from eachturn._client.failures import may_have_happened, refused, translated
from eachturn._model.run import Run, Status
from eachturn._queries.runs import RunReport
from eachturn._store.aws_errors import AWS_ERRORS, aws_code
from eachturn._store.runtime import Runtime, Transport
from eachturn.errors import BadEvent, NoAnswer, Refusal, Refused, suggestion
from eachturn.events import REFUSAL
from eachturn.settings import Settings

USER_AGENT = "eachturn-client"
UPGRADE = "Run `eachturn sync` in the app with this release of eachturn, and deploy it."

_ASKING = Config(
    retries={"mode": "standard", "total_max_attempts": 5},
    connect_timeout=5,
    read_timeout=15,
    max_pool_connections=50,
    user_agent_extra=USER_AGENT,
)
# One try, since a repeat would start a second run, and more patience than Lambda's longest timeout.
_INVOKING = _ASKING.merge(
    Config(retries={"total_max_attempts": 1}, connect_timeout=10, read_timeout=930, tcp_keepalive=True)
)
_THROTTLE_WAITS = (1, 1, 2, 2, 4, 4, 8, 8, 15, 15)
_REPEAT_WAITS = (0.5, 2)
_NAME = re.compile(r"[^\x00-\x1f\ud800-\udfff]{1,200}")
_ASK_FOR_REFUSALS = base64.b64encode(json.dumps({"custom": {REFUSAL: "1"}}).encode()).decode()
# How a function refuses an action or a field that its release does not have.
_TOO_NEW = re.compile(r"The event's `action` is '\w+'\.|The \w+ event has the field '(\w+)'\.")
_LOOK_FIRST = "It may have taken effect: look at the job's runs before you repeat it."
# Seconds without an invocation after which Lambda's client connects afresh.
_MAX_IDLE = 60


def open_session(profile: str | None, region: str | None) -> Session:
    session = Session(profile=profile)
    # botocore itself reads only AWS_DEFAULT_REGION, and ECS sets only this one.
    if region := region or os.environ.get("AWS_REGION"):
        session.set_config_variable("region", region)
    return session


def check_names(**names: object) -> None:
    """Refuses what could not be part of a table's key."""
    for what, name in names.items():
        if not (name is None and what != "job") and not (isinstance(name, str) and _NAME.fullmatch(name)):
            thing = "an organisation" if what == "org" else f"a {what}"
            remedy = "Give one line of text, of up to 200 characters."
            raise Refused(f"{name!r:.80} cannot name {thing}.", remedy, code="BAD_NAME")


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
        return open_session(self._profile, self._region)

    def create_client(self, service: str, config: Config) -> Any:
        """Makes one client at a time, since a session is not safe for threads."""
        with self._making:
            self._session = self._session or self.open_session()
            create = getattr(self._session, "create_client", None) or self._session.client
            return create(service, config=config)

    def aws(self, service: str) -> Any:
        return self._once(service, lambda: self.create_client(service, _INVOKING if service == "lambda" else _ASKING))

    def _once(self, name: str, make: Callable[[], Any]) -> Any:
        if name not in self._made:
            with self._making:
                if name not in self._made:
                    self._made[name] = make()
        return self._made[name]

    def outputs(self, *needed: str, older: str | None = None) -> dict[str, str]:
        """The stack's outputs, which include the needed ones. `older` is what a stack without them cannot do.

        They are kept. The stack is asked again while one is missing, since a deploy may have added it.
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
            raise Refused(f"This needs {wanted}.", "Give that to Client, or the stack's name.", code="STACK_INCOMPLETE")
        if older and "FunctionName" in outputs:
            reason = f"The stack {self.stack!r} has an older template, without {', '.join(missing)}, so it {older}."
            raise Refused(reason, UPGRADE, code="OLD_TEMPLATE")
        raise Refused(
            f"The stack {self.stack!r}, which is {described['StackStatus']}, lacks the outputs {', '.join(missing)}.",
            "Check its name, or add them to its template and deploy.",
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
        """The engine's way to the tables. They are only read from here, so it needs no other setting."""
        outputs = self.outputs("RunsTable", "LogTable")
        runs, log = outputs["RunsTable"], outputs["LogTable"]
        settings = Settings(app="", owner_email="", notice_sender="", queue_url="", runs_table=runs, log_table=log)
        return cast(Runtime, self._once("runtime", lambda: Runtime(settings, Transport(cast(Session, self)))))

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def wait_for(self, run: Run, poll_at: float, until: float) -> None:
        """Passes the time before the next look at a run. The test harness works the run instead."""
        self.sleep(max(0, poll_at - time.time()))

    def describe(self, job: str, **fields: Any) -> dict[str, Any]:
        """What the deployed code says of a job. With `data`, that is refused if a start would refuse it."""
        (described,) = self.send("describe", job=job, **fields)["jobs"]
        return dict(described)

    def report(self, job: str, run: str | None, org: str | None = None, *, to_resume: bool = False) -> RunReport:
        check_names(job=job, run=run, org=org)
        with translated():
            return (RunReport.to_resume if to_resume else RunReport.find)(self.runtime, job, run, org)

    def follow(self, report: RunReport, until: float, pause: Callable[[RunReport], None]) -> RunReport:
        """Reads the run afresh after each pause, until it can go no further by itself or the time is up."""
        while is_moving(report) and time.time() < until:
            pause(report)
            report = self.report(report.run.job, report.run.run)
        return report

    def send(self, action: str, **fields: Any) -> dict[str, Any]:
        """Invokes the function with an event, less the fields that are None, and returns its answer.

        If no answer comes, it is sent again only if it does the same however often it arrives.
        """
        event = {"action": action} | {name: value for name, value in fields.items() if value is not None}
        only_reads = action == "describe" or event.get("dry_run") or event.get("dry")
        repeatable = only_reads or action == "backfill" or (action == "run_now" and "key" in event)
        payload, waits = json.dumps(event), list(_REPEAT_WAITS if repeatable else ())
        lost: NoAnswer | None = None
        while True:
            try:
                with translated():
                    return self._ask(action, payload)
            except NoAnswer as error:
                # A repeat that was certainly not carried out says nothing about the try before it.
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
            raise _refusal(action, Refusal(*(answer[REFUSAL][part] for part in Refusal._fields)))
        if "FunctionError" not in response:
            return answer
        kind, message = answer.get("errorType", "an error"), str(answer.get("errorMessage", ""))
        if kind == BadEvent.__name__:
            # An older function, or an emulator that drops ClientContext, gives only its refusal's words.
            raise _refusal(action, Refusal(BadEvent.code, message))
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


def is_moving(report: RunReport) -> bool:
    """A lane notices its parent's pause, cancel or stop only at its next checkpoint."""
    return report.run.is_going or any(lane.status is Status.RUNNING for lane in report.lanes)


def _lost(action: str, error_code: str | None) -> NoAnswer:
    reason = f"Lambda answered {action} with {error_code}."
    reason = reason if error_code else f"The function's answer to {action} did not arrive."
    return NoAnswer(reason, _LOOK_FIRST, code="ANSWER_LOST", in_doubt=True)


def _refusal(action: str, refusal: Refusal) -> Refused:
    if too_new := _TOO_NEW.match(refusal.reason):
        what = f"`{too_new[1]}` in {action}" if too_new[1] else action
        return Refused(f"The deployed function is older, and does not know {what}.", UPGRADE, code="OLD_FUNCTION")
    return refused(refusal)
