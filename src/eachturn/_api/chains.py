"""The work of `ctx.job.start`: checking what is asked for, before the effect makes the run."""

from __future__ import annotations

import re
from typing import Any

from msgspec.structs import replace

from eachturn._api import loader
from eachturn._effects.starts import JobStart, StartedRun
from eachturn._engine.job_errors import explain
from eachturn._engine.scope import RowScope
from eachturn._model.params import to_data
from eachturn._model.run import Run, Trigger
from eachturn._model.starts import new_run, stored_data
from eachturn._tables.committing import in_transaction
from eachturn.errors import BadEvent, InvalidValue, OutOfReach, SetupError


def start(scope: RowScope, caller: Run, job: str, params: Any, org: str | None) -> StartedRun:
    runtime = scope.runtime
    if in_transaction(scope):
        raise SetupError("ctx.job.start was called in a transaction, which could not undo it. Call it afterwards.")
    if org is not None and not (isinstance(org, str) and re.fullmatch(r"[^\x00-\x1f\ud800-\udfff]{1,200}", org)):
        raise InvalidValue(f"ctx.job.start was given org={org!r:.80}. Give one line of up to 200 characters.")
    if None not in (org, caller.org) and org != caller.org:
        raise OutOfReach("An organisation's run cannot start a job for another organisation. Leave out org=.")
    try:
        loader.require(runtime, str(job))
        spec = loader.load(runtime, job)
    except BadEvent as error:
        raise SetupError(f"ctx.job.start cannot start {job!r:.80}. {error.refusal.reason}") from None
    except Exception as error:
        raise SetupError(f"ctx.job.start cannot load {job!r}. {': '.join(explain(error))}") from error
    try:
        data = None if params is None else stored_data(to_data(params))
        wanted = new_run(Trigger.JOB, caller.window_start, runtime.now(), job=job, data=data, org=org or caller.org)
        # It keeps the jobs that the caller follows, so that a circle through `after` ends.
        chain = tuple(dict.fromkeys((*caller.chain, caller.job))) if caller.chain else ()
        wanted = spec.applied_to(replace(wanted, started_by=(caller.job, caller.first_run), chain=chain))
    except BadEvent as error:
        raise InvalidValue(error.refusal.reason, code=error.refusal.code) from None
    return JobStart(scope, wanted).start_once()
