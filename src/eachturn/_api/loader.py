"""Finding a job in `<app>.jobs`, to run it or to start it from another."""

from __future__ import annotations

import dataclasses
import importlib
import pkgutil
import re
import sys
from datetime import date
from enum import Enum
from types import ModuleType
from typing import Any
from uuid import UUID

from msgspec import Struct
from msgspec.structs import replace

from eachturn._api import iterable
from eachturn._api.functions import require_plain
from eachturn._effects.starts import JobStart, StartedRun
from eachturn._engine.job_errors import explain
from eachturn._engine.scope import RowScope
from eachturn._model.declared_limits import Limits
from eachturn._model.encoding.codec import from_json, without_exact_copy
from eachturn._model.jobs import PROBE, Declaration, Policy, declaration_of, policy_of
from eachturn._model.run import Run, Trigger
from eachturn._model.starts import new_run, stored_data, tag
from eachturn._store.runtime import Runtime
from eachturn._tables.committing import in_transaction
from eachturn.errors import BadEvent, InvalidValue, OutOfReach, SetupError, refusal, suggestion


class JobSpec(Struct, frozen=True):
    """A job's `handler` function, or its `IterableJob` subclass, with what it declares."""

    handler: Any
    policy: Policy
    declaration: Declaration

    def parameters(self, data: Any, job: str, *, is_new: bool = True) -> Any:
        """Returns `data` as the object that the job declares, or as it is if it declares none."""
        if self.declaration.params is None:
            return without_exact_copy(data)
        from eachturn._model.params import from_data

        return from_data(self.declaration.params, data, job, is_new=is_new)

    def applied_to(self, run: Run) -> Run:
        """Gives a new run its policy and the name of its lock, or refuses its parameters."""
        params, overlap_key = self.parameters(from_json(run.data), run.job), self.declaration.overlap_key
        try:
            key = run.org if overlap_key is None else overlap_key({} if params is None else params, run.org)
            lock_name = tag(None if key is None else _as_text(key))
        except Exception as error:
            reason = f"The overlap_key of {run.job!r} failed with {': '.join(explain(error))}."
            raise refusal("BAD_OVERLAP_KEY", f"{reason} It takes (params, org), and returns text or None.") from error
        return replace(run, policy=self.policy, lock_name=lock_name)


def _as_text(key: object) -> str:
    """An arbitrary object's text can hold its address, which would give each run a lock of its own."""
    if isinstance(key, tuple):
        return repr([None if part is None else _as_text(part) for part in key])
    if not isinstance(key, str | int | date | UUID | Enum):
        raise TypeError(f"it returned a {type(key).__name__}")
    return str(key.value if isinstance(key, Enum) else key)


def names(runtime: Runtime) -> list[str]:
    """The modules of the jobs package, without importing them."""
    package = f"{runtime.settings.app}.jobs"
    try:
        found = {module.name for module in pkgutil.iter_modules(importlib.import_module(package).__path__)}
    except Exception as error:
        raise SetupError(
            f"The package {package!r} cannot be imported: {error}. Check EACHTURN_APP and src/requirements.txt."
        ) from error
    loaded = (name.rpartition(".") for name in list(sys.modules))
    return sorted(found | {name for parent, _, name in loaded if parent == package})


def require(runtime: Runtime, name: str) -> None:
    """Refuses a handler that does not exist, without importing it."""
    package = f"{runtime.settings.app}.jobs"
    if name == PROBE or f"{package}.{name}" in sys.modules:
        return
    if name not in (known := names(runtime)):
        reason = f"There is no handler {name!r} in {package}.{suggestion(name, known)}"
        remedy = f"Set `job`, or `handler`, to one of: {', '.join(known) or 'none'}."
        raise refusal("UNKNOWN_HANDLER", reason, remedy, known)


def load(runtime: Runtime, name: str) -> JobSpec:
    module = importlib.import_module("eachturn._api.probe" if name == PROBE else f"{runtime.settings.app}.jobs.{name}")
    handler = getattr(module, "handler", None) or _iterable_job(module)
    if isinstance(handler, type) and issubclass(handler, iterable.IterableJob):
        iterable.check(handler)
    else:
        require_plain(handler, f"The handler of {module.__name__}")
    declaration = declaration_of(handler)
    if _is_another_jobs(declaration, f"{runtime.settings.app}.jobs.", name):
        declaration = dataclasses.replace(declaration, schedules=(), after=())
    policy = policy_of(handler)
    if name != PROBE and (default := _default_limits(runtime)):
        policy = dataclasses.replace(policy, limits=policy.limits.over(default) if policy.limits else default)
    return JobSpec(handler, policy, declaration)


def _default_limits(runtime: Runtime) -> Limits | None:
    """A package with no `app` has none. Its jobs are told what is missing when they first use the sdk."""
    try:
        return runtime.app.limits
    except SetupError:
        return None


def _is_another_jobs(declaration: Declaration, package: str, name: str) -> bool:
    """Whether the handler was imported or inherited from another job. Its `schedule` and `after` start only that."""
    other = declaration.module.removeprefix(package).partition(".")[0]
    if other == name or other.startswith("_") or not (module := sys.modules.get(package + other)):
        return False
    handlers = [module.handler] if hasattr(module, "handler") else _iterable_jobs(module)
    return any(declaration_of(handler) is declaration for handler in handlers)


def has_handler(runtime: Runtime, name: str) -> bool:
    module = importlib.import_module(f"{runtime.settings.app}.jobs.{name}")
    return hasattr(module, "handler") or bool(_iterable_jobs(module))


def _iterable_jobs(module: ModuleType) -> list[type]:
    classes = {value for value in vars(module).values() if isinstance(value, type)}
    own = {kind for kind in classes if issubclass(kind, iterable.IterableJob) and kind.__module__ == module.__name__}
    return sorted(own - {base for kind in own for base in kind.__mro__[1:]}, key=lambda kind: kind.__name__)


def _iterable_job(module: ModuleType) -> type:
    jobs = _iterable_jobs(module)
    if not jobs:
        raise SetupError(
            f"The module {module.__name__} has no handler. Add `def handler(data, ctx):`, or an IterableJob, to it."
        )
    if len(jobs) > 1:
        raise SetupError(
            f"The module {module.__name__} has several jobs: {', '.join(kind.__name__ for kind in jobs)}. "
            f"Give each its own module, or choose one with `handler = {jobs[0].__name__}`."
        )
    return jobs[0]


def start(scope: RowScope, caller: Run, job: str, params: Any, org: str | None) -> StartedRun:
    """Does the work of `ctx.job.start`: checks what is asked for, and then has the effect make the run."""
    runtime = scope.runtime
    if in_transaction(scope) and scope.block is None:
        raise SetupError("ctx.job.start was called in a transaction, which could not undo it. Call it afterwards.")
    if org is not None and not (isinstance(org, str) and re.fullmatch(r"[^\x00-\x1f\ud800-\udfff]{1,200}", org)):
        raise InvalidValue(f"ctx.job.start was given org={org!r:.80}. Give one line of up to 200 characters.")
    if None not in (org, caller.org) and org != caller.org:
        raise OutOfReach("An organisation's run cannot start a job for another organisation. Leave out org=.")
    try:
        require(runtime, str(job))
        spec = load(runtime, job)
    except BadEvent as error:
        raise SetupError(f"ctx.job.start cannot start {job!r:.80}. {error.refusal.reason}") from None
    except Exception as error:
        raise SetupError(f"ctx.job.start cannot load {job!r}. {': '.join(explain(error))}") from error
    from eachturn._model.sent_params import to_data

    try:
        data = None if params is None else stored_data(to_data(params))
        wanted = new_run(Trigger.JOB, caller.window_start, runtime.now(), job=job, data=data, org=org or caller.org)
        # It keeps the jobs that the caller follows, so that a circle through `after` ends.
        chain = tuple(dict.fromkeys((*caller.chain, caller.job))) if caller.chain else ()
        wanted = replace(wanted, started_by=(caller.job, caller.first_run), chain=chain, depth=caller.next_depth)
        wanted = spec.applied_to(wanted)
    except BadEvent as error:
        raise InvalidValue(error.refusal.reason, code=error.refusal.code) from None
    return JobStart(scope, wanted).start_once()
