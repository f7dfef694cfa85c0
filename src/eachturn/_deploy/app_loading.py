"""Imports the app and its jobs as the function would, with the network blocked, and checks what the jobs declare."""

import inspect
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from datetime import UTC, datetime
from graphlib import CycleError, TopologicalSorter
from importlib.util import find_spec
from itertools import combinations
from pathlib import Path
from unittest.mock import patch

from eachturn._api import loader
from eachturn._deploy.report import AppReport, did_you_mean
from eachturn._deploy.schedule_timing import Timing
from eachturn._deploy.template import REGION
from eachturn._effects.email.template_files import NOT_INSTALLED, TemplateFiles
from eachturn._model.app import App
from eachturn._model.jobs import Declaration, is_declared
from eachturn._model.params import from_data, schema_of
from eachturn._model.schedules import Schedule, named
from eachturn._store.runtime import Runtime
from eachturn.errors import BadEvent, SetupError
from eachturn.settings import Settings

_NO_ACCOUNT = {"AWS_ACCESS_KEY_ID": "check", "AWS_SECRET_ACCESS_KEY": "check", "AWS_DEFAULT_REGION": REGION}


class _Online(BaseException):
    """Raised when imported code uses the network. Not an Exception, because a client would catch that and retry."""


@dataclass
class Imported:
    """What could be imported of an app."""

    app: App = field(default_factory=App)
    # The name of every module in jobs/, or None if there is no such folder.
    modules: list[str] | None = None
    jobs: dict[str, Declaration] = field(default_factory=dict)
    # True if the app and every job were imported.
    is_whole: bool = False
    emails: TemplateFiles = field(default_factory=TemplateFiles)


def import_app(
    settings: Settings, code: Path, variables: Mapping[str, str], report: AppReport, *, with_jobs: bool = True
) -> Imported:
    """Imports the app and each handler. Failures, and mistakes in what the jobs declare, are added to the report."""
    found, jobs = Imported(), code.joinpath(*settings.app.split("."), "jobs")
    if not jobs.is_dir():
        report.problems.append(
            f"EACHTURN_APP is {settings.app!r}, and there is no folder {os.path.relpath(jobs)}. "
            "Name the package under CodeUri that holds `app` and jobs/."
        )
        return found
    found.modules = [module.name for module in pkgutil.iter_modules([str(jobs)])]
    found.emails = TemplateFiles([jobs.parent])
    names = [name for name in found.modules if with_jobs and not name.startswith("_")]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    with (
        patch.dict(os.environ, environment | _NO_ACCOUNT | dict(variables), clear=True),
        patch.object(sys, "path", [str(code), *sys.path]),
        patch("socket.getaddrinfo", side_effect=_Online),
        patch("socket.socket.connect", side_effect=_Online),
        redirect_stdout(sys.stderr),
    ):
        runtime, imported = Runtime(settings), False
        # For each handler that starts by itself, by its id: the first job that has it.
        started: dict[int, str] = {}
        with _reporting(f"The package {settings.app}", code, report):
            found.app, imported = runtime.app, True
        if found.app.databases and not (find_spec("sqlalchemy") and find_spec("psycopg")):
            imported = False
            report.problems.append(
                "The app has a database, which needs SQLAlchemy and psycopg. Install eachturn again, as "
                "eachturn[postgres]."
            )
        for name in names if imported else ():
            with _reporting(f"The handler {name}", code, report):
                spec = loader.load(runtime, name)
                handler, found.jobs[name] = spec.handler, spec.declaration
                is_started = spec.declaration.schedules or spec.declaration.after
                if is_started and (first := started.setdefault(id(handler), name)) != name:
                    report.problems.append(
                        f"The jobs {first} and {name} share a handler that has a `schedule` or `after`, so its work "
                        "would be done twice. Move its @job to the job that it should start: handler = job(...)(fn)."
                    )
                report.problems += _misplaced(f"{settings.app}.jobs.{name}", handler)
                report.handlers.append(name)
    found.is_whole = imported and len(found.jobs) == len(names)
    _check_declarations(found, report)
    return found


def template_problems(app: App, files: TemplateFiles) -> list[str]:
    """Compiles every email template. A folder that holds no subject is not eachturn's, and is left alone."""
    if not files.names:
        return []
    try:
        from eachturn._effects.email.templates import EmailTemplates
    except ModuleNotFoundError:
        return [NOT_INSTALLED]
    return list(EmailTemplates(files).problems({email.locale for email in app.email.values()}))


def _misplaced(module: str, handler: object) -> Iterator[str]:
    """Reports `@job` on a function that is not the handler, as when a helper was inserted below the decorator."""
    for name, value in vars(sys.modules[module]).items() if not is_declared(handler) else ():
        if inspect.isfunction(value) and value.__module__ == module and is_declared(value):
            yield f"In {module}, @job is on {name}, where it does nothing. Move it to the handler."


@contextmanager
def _reporting(subject: str, code: Path, report: AppReport) -> Iterator[None]:
    try:
        yield
    except _Online:
        report.notes.append(f"{subject} uses the network as it is imported, so it was not checked.")
    except (Exception, SystemExit) as error:
        frames = [(Path(frame.filename), frame.lineno) for frame in traceback.extract_tb(error.__traceback__)]
        own = [
            f" at {os.path.relpath(path)}:{line}"
            for path, line in frames
            if path.is_relative_to(code) and not path.is_relative_to(code / "eachturn")
        ]
        report.problems.append(f"{subject} cannot be loaded{''.join(own[-1:])}. {type(error).__name__}: {error}")


def _check_declarations(imported: Imported, report: AppReport) -> None:
    for job, declaration in imported.jobs.items():
        try:
            report.problems += _start_problems(job, declaration)
        except (BadEvent, SetupError) as error:
            report.problems.append(f"The job {job}: {error}")
        for leader in declaration.after:
            if leader not in (imported.modules or ()):
                report.problems.append(
                    f"The job {job} has after={leader!r}, and there is no such job."
                    f"{did_you_mean(leader, imported.jobs)} Name a module in jobs/."
                )
    try:
        TopologicalSorter({job: declaration.after for job, declaration in imported.jobs.items()}).prepare()
    except CycleError as error:
        report.problems.append(
            f"Jobs follow one another in a circle, and would never stop: {' > '.join(error.args[1])}. "
            "Take one out of its follower's `after`."
        )


def params_problem(job: str, declaration: Declaration | None, data: object) -> str | None:
    """Why the job would refuse to start with this data, or None if it would accept it."""
    try:
        if declaration and declaration.params:
            from_data(declaration.params, data, job)
    except BadEvent as error:
        return error.refusal.reason
    except SetupError as error:
        return str(error)
    return None


def _start_problems(job: str, declaration: Declaration) -> Iterator[str]:
    if declaration.params:
        schema_of(declaration.params)
    for name, schedule in named(job, declaration.schedules).items():
        if problem := params_problem(job, declaration, schedule.data):
            yield f"Schedule {name}: {problem} Correct the schedule's `params`."
    for (first, one), (second, other) in combinations(named(job, declaration.schedules).items(), 2):
        if met := _clash_time(one, other):
            yield (
                f"Schedules {first} and {second} both fire at {met:%Y-%m-%d %H:%M} UTC with different params, and a "
                "job has one run for each time. Move one by a minute."
            )
    if declaration.after and (problem := params_problem(job, declaration, None)):
        yield f"The job {job} follows another, and so starts with no parameters. {problem} Give each a default."


def _clash_time(one: Schedule, other: Schedule) -> datetime | None:
    """The first time at which two of a job's schedules fire in the same stage with different parameters."""
    stages = [set(each.enabled) for each in (one, other) if not isinstance(each.enabled, bool)]
    if one.data == other.data or (len(stages) == 2 and not stages[0] & stages[1]):
        return None
    return Timing(one.aws_expression, one.tz).first_shared(Timing(other.aws_expression, other.tz), datetime.now(UTC))
