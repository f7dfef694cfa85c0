"""What follows a change to a run. The sweep does all of it again if this is cut short."""

from __future__ import annotations

from eachturn.actions import notices
from eachturn.document import AWS_ERRORS, aws_code
from eachturn.runs import nudges
from eachturn.runs.record import READY, Run, Status
from eachturn.runtime import Runtime


def follow_up(runtime: Runtime, run: Run) -> Run:
    if run.status not in READY:
        runtime.log.info(f"run.{run.status}", job=run.job, run=run.run, done=run.done, failed=run.failed)
    if run.status is Status.STOPPED:
        runtime.measure(RunsStopped=1)
    try:
        nudges.send(runtime, run)
        return notices.send_owed(runtime, run)
    except AWS_ERRORS as error:
        runtime.log.warning("run.left_to_sweep", job=run.job, run=run.run, code=aws_code(error))
        return run
