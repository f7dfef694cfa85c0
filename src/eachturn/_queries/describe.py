"""`describe`: what each job declares."""

from __future__ import annotations

import inspect
import sys
from typing import Any

from msgspec import UNSET

from eachturn._api import loader
from eachturn._engine.job_errors import explain
from eachturn._model.params import schema_of
from eachturn._model.starts import stored_data
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent, refusal


def describe(runtime: Runtime, *, job: str | None, handler: str | None, data: Any) -> dict[str, Any]:
    if (name := handler or job) is None:
        if data is not UNSET:
            raise BadEvent("The describe event has `data` and no `job`. Name the job whose data it is.")
        return {"jobs": [_described(runtime, name) for name in loader.names(runtime) if _may_be_a_job(runtime, name)]}
    loader.require(runtime, name)
    described = _described(runtime, name) | {"job": job or name}
    if described["error"]:
        raise refusal("JOB_BROKEN", f"The job {name!r} cannot be loaded. {described['error']}", "Fix it, and deploy.")
    if data is not UNSET:
        stored_data(data)
        loader.load(runtime, name).parameters(data, job or name)
    return {"jobs": [described]}


def _may_be_a_job(runtime: Runtime, name: str) -> bool:
    """A module that jobs only import is left out. One that cannot be imported is listed, with its error."""
    try:
        return loader.has_handler(runtime, name)
    except (Exception, SystemExit):
        return not name.startswith("_")


def _described(runtime: Runtime, name: str) -> dict[str, Any]:
    try:
        spec = loader.load(runtime, name)
        declared, module = spec.declaration, sys.modules[f"{runtime.settings.app}.jobs.{name}"]
        return {
            "job": name,
            "doc": inspect.cleandoc(spec.handler.__doc__ or module.__doc__ or "") or None,
            "params": declared.params and schema_of(declared.params),
            "schedules": [
                {"expression": one.aws_expression, "tz": one.tz, "data": one.data} for one in declared.schedules
            ],
            "after": list(declared.after),
            "has_overlap_key": declared.overlap_key is not None,
            "error": None,
        }
    except (Exception, SystemExit) as error:
        return {
            "job": name,
            "doc": None,
            "params": None,
            "schedules": [],
            "after": [],
            "has_overlap_key": False,
            "error": ": ".join(explain(error)),
        }
