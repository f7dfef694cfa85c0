"""Checks that the app and its handlers can be imported as the function would import them, with the network blocked."""

import inspect
import os
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

from eachturn._api import loader
from eachturn._deploy.checks.report import Report
from eachturn._deploy.template import REGION
from eachturn._model.app import App
from eachturn._model.jobs import Declaration, declaration_of, is_declared
from eachturn._store.runtime import Runtime
from eachturn.settings import Settings

_NO_ACCOUNT = {"AWS_ACCESS_KEY_ID": "check", "AWS_SECRET_ACCESS_KEY": "check", "AWS_DEFAULT_REGION": REGION}


class _Online(BaseException):
    """Raised when imported code uses the network. Not an Exception, because a client would catch that and retry."""


@dataclass
class Imported:
    """`modules` is None if there is no jobs folder. `jobs` holds those that could be imported."""

    app: App = field(default_factory=App)
    modules: list[str] | None = None
    jobs: dict[str, Declaration] = field(default_factory=dict)
    is_whole: bool = False


def import_app(
    settings: Settings, code: Path, variables: Mapping[str, str], report: Report, *, with_jobs: bool = True
) -> Imported:
    """Imports the app and each handler, and adds any failures to the report."""
    found, jobs = Imported(), code.joinpath(*settings.app.split("."), "jobs")
    if not jobs.is_dir():
        report.problems.append(
            f"EACHTURN_APP is {settings.app!r}, and there is no folder {os.path.relpath(jobs)}. "
            "Name the package under CodeUri that holds `app` and jobs/."
        )
        return found
    found.modules = [module.name for module in pkgutil.iter_modules([str(jobs)])]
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
        with _reporting(f"The package {settings.app}", code, report):
            found.app, imported = runtime.app, True
        for name in names if imported else ():
            with _reporting(f"The handler {name}", code, report):
                handler = loader.load(runtime, name).handler
                found.jobs[name] = declaration_of(handler)
                report.problems += _misplaced(f"{settings.app}.jobs.{name}", handler)
                report.handlers.append(name)
    found.is_whole = imported and len(found.jobs) == len(names)
    return found


def _misplaced(module: str, handler: object) -> Iterator[str]:
    """A helper that is put between `@job` and the handler takes the job's schedules with it."""
    for name, value in vars(sys.modules[module]).items() if not is_declared(handler) else ():
        if inspect.isfunction(value) and value.__module__ == module and is_declared(value):
            yield f"In {module}, @job is on {name}, where it does nothing. Move it to the handler."


@contextmanager
def _reporting(subject: str, code: Path, report: Report) -> Iterator[None]:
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
