"""`doctor --live`: taking a built-in job through the deployed stack, and naming what is missing."""

import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Literal

from eachturn._api.probe import PROBE, SIMULATOR, TURNS
from eachturn._client.connection import UPGRADE
from eachturn._model.run import Run, Status, Trigger
from eachturn._model.schedules import fire_input
from eachturn._queries.runs import RunReport, recent
from eachturn._store.aws_errors import AWS_ERRORS
from eachturn.cli.deployed import Deployed, trouble
from eachturn.errors import Refused, RequestError

Verdict = Literal["ok", "warning", "problem", "unknown"]
Finding = tuple[str, Verdict, str]

_POLL_SECONDS = 2
_FIRST_FIRING = timedelta(seconds=15)
# Scheduler fires within a minute of the time. A dead turn's lease lasts 75 seconds, and the sweep comes each minute.
_PATIENCE = 180
_EVENT_PATIENCE = timedelta(seconds=90)
# Where Lambda cuts a chain of invocations.
_RECURSION = range(14, 19)


def prove(deployed: Deployed) -> Iterator[Finding]:
    print("Taking a built-in job through the stack. This takes about four minutes.", file=sys.stderr)
    return _Proof(deployed).findings()


class _Proof:
    def __init__(self, deployed: Deployed) -> None:
        self._deployed, self._connection = deployed, deployed.connection
        self._earlier = {run.run for run in self._latest()}
        self._key: str | None = None

    def findings(self) -> Iterator[Finding]:
        try:
            yield "live: schedule", *self._schedule()
            self._key = self._key or self._connection.send("run_now", job=PROBE, wait=False)["run"]
            yield "live: turns", *(turns := self._turns())
            yield "live: sweep", *(self._sweep() if turns[0] == "ok" else ("unknown", "The job did not get that far."))
            yield "live: email", *self._email()
        except RequestError as error:
            is_old = error.code == "UNKNOWN_HANDLER"
            said = f"The deployed function is older, and has no built-in job. {UPGRADE}" if is_old else str(error)
            yield "live", "problem", said
        finally:
            if self._key and self._run().status not in (Status.COMPLETED, Status.PARTIAL):
                with suppress(RequestError):
                    self._connection.send("cancel", job=PROBE, run=self._key)

    def _report(self) -> RunReport:
        return self._connection.report(PROBE, self._key)

    def _run(self) -> Run:
        return self._report().run

    def _wait(self, is_over: Callable[[], object], seconds: float = _PATIENCE) -> bool:
        until = time.time() + seconds
        while not (over := is_over()) and time.time() < until:
            self._connection.sleep(_POLL_SECONDS)
        return bool(over)

    def _schedule(self) -> tuple[Verdict, str]:
        try:
            needed = "ScheduleGroup", "SchedulerRoleArn", "FunctionArn"
            outputs = self._connection.outputs(*needed, older="has no group to make a schedule in")
        except Refused as error:
            return "warning", str(error)
        scheduler = self._connection.aws("scheduler")
        named = {"Name": f"{PROBE}.{uuid.uuid4().hex[:12]}", "GroupName": outputs["ScheduleGroup"]}
        try:
            scheduler.create_schedule(
                **named,
                ScheduleExpression=f"at({datetime.now(UTC) + _FIRST_FIRING:%Y-%m-%dT%H:%M:%S})",
                FlexibleTimeWindow={"Mode": "OFF"},
                ActionAfterCompletion="DELETE",
                Target={
                    "Arn": outputs["FunctionArn"],
                    "RoleArn": outputs["SchedulerRoleArn"],
                    "Input": fire_input(PROBE, None),
                },
            )
            has_fired = self._wait(self._find_firing)
        except AWS_ERRORS as error:
            return "unknown", f"No schedule could be made. {trouble(error)}"
        finally:
            with suppress(*AWS_ERRORS):
                scheduler.delete_schedule(**named)
        if has_fired:
            return "ok", "A schedule fired, and started a run for its time."
        return (
            "problem",
            "A schedule started no run. Check that SchedulerRole may invoke the function, and its dead letters.",
        )

    def _latest(self) -> list[Run]:
        return [report.run for report in recent(self._deployed.runtime, PROBE, None, 5)]

    def _find_firing(self) -> str | None:
        fired = (run.run for run in self._latest() if run.trigger is Trigger.SCHEDULE)
        self._key = next((key for key in fired if key not in self._earlier), None)
        return self._key

    def _turns(self) -> tuple[Verdict, str]:
        run = self._run()
        while run.turns < TURNS - 1 and not run.error:
            if not self._wait(lambda seen=run: (now := self._run()).turns > seen.turns or now.error):  # type: ignore[misc]
                break
            run = self._run()
        if run.turns >= TURNS - 1:
            return "ok", f"{run.turns} turns followed each other through the queue."
        if run.error:
            return "problem", f"Turn {run.turns + 1} met {run.error.code}: {run.error.message}"
        cause = "Check that the role may send to TurnQueue, and that the queue's trigger is enabled."
        cause = (
            "Lambda cuts such a chain unless the function has RecursiveLoop: Allow."
            if run.turns in _RECURSION
            else cause
        )
        return "problem", f"No turn came after turn {run.turns}. {cause}"

    def _sweep(self) -> tuple[Verdict, str]:
        if not self._wait(lambda: any(one.code == "JOB_LEASE_EXPIRED" for one in self._run().history)):
            return "problem", "A turn died, and no sweep noticed. Check that the sweep's schedule is enabled."
        # This spares the minute's wait. It is refused if the retry has just begun by itself.
        with suppress(Refused):
            self._connection.send("resume", job=PROBE, run=self._key, force=True)
        if self._wait(lambda: not self._run().is_going) and self._run().done + self._run().failed == TURNS:
            return "ok", "A turn died, the sweep failed it, and the next one finished the run."
        return "problem", f"The run did not end after its dead turn: {self._deployed.target.command('show', PROBE)}"

    def _email(self) -> tuple[Verdict, str]:
        sent = next(self._report().effects(), None)
        if sent is None or not sent.made:
            run = self._run()
            why = (sent and sent.error) or (run.error and run.error.message) or "The job did not get that far."
            return "problem", f"No email reached SES's simulator. {why}"
        patience = (sent.at + _EVENT_PATIENCE - datetime.now(UTC)).total_seconds()
        if self._wait(lambda: self._report().notable_effects, patience):
            return "ok", f"SES took an email to {SIMULATOR}, and its bounce came back."
        return "problem", (
            f"SES took an email to {SIMULATOR}, and no event came back, so bounces go unrecorded and doubts "
            "unconfirmed. Check ConfigurationSetEvents, and the rule JobsFunctionEmailEvents."
        )
