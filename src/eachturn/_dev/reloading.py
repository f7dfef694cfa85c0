"""Importing the app's code again when its files change."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType

from eachturn._api import loader
from eachturn._dev.stack import DevStack
from eachturn._engine.job_errors import explain
from eachturn._model.app import App
from eachturn._model.jobs import Declaration, declaration_of, followers_setting
from eachturn.errors import SetupError

_NOT_THE_APPS = ("eachturn", "__pycache__", "node_modules")


@dataclass(frozen=True)
class Problem:
    """Why some code could not be loaded. `source` is the line that `place` names."""

    subject: str
    error: str
    place: str | None
    source: str | None
    has_earlier_code: bool = False
    job: str | None = None

    def __str__(self) -> str:
        return f"{self.subject} cannot be loaded{f' at {self.place}' if self.place else ''}. {self.error}"


def problem_of(subject: str, error: BaseException, folder: Path) -> Problem:
    places = [(frame.filename, frame.lineno, frame.line) for frame in traceback.extract_tb(error.__traceback__)]
    message = explain(error)[1]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno, error.text))
        message = error.msg
    own = [one for one in places if Path(one[0]).is_relative_to(folder) and _is_the_apps(Path(one[0]), folder)]
    place, source = (f"{os.path.relpath(own[-1][0])}:{own[-1][1]}", own[-1][2]) if own else (None, None)
    return Problem(subject, f"{type(error).__name__}: {message}", place, source and source.strip())


class Code:
    """The app's loaded code. A job or package that fails to load keeps its last good code, and is in `problems`."""

    def __init__(self, stack: DevStack, folder: Path) -> None:
        self.problems: list[Problem] = []
        self._stack, self._folder = stack, folder
        self._files = dict(self._look())
        self._jobs: dict[str, Declaration] = {}
        self._load_jobs({})

    def reload_if_changed(self) -> bool:
        files = dict(self._look())
        if files == self._files:
            return False
        for path in {path for path, _ in files.items() ^ self._files.items() if path.suffix == ".py"}:
            # Python would trust the bytecode after an edit that kept the file's size, within the same second.
            Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
        self._files = files
        with self._stack.between_events:
            self._reload()
        return True

    def _reload(self) -> None:
        package, earlier = self._stack.package, self._unload()
        importlib.invalidate_caches()
        try:
            if not isinstance(getattr(importlib.import_module(package), "app", None), App):
                raise SetupError("It has no `app`. Add `app = App(...)` to its __init__.py.")
            importlib.import_module(f"{package}.jobs")
            self._stack.deploy_app(package)
        except (Exception, SystemExit) as error:
            self.problems = [replace(problem_of(f"The package {package}", error, self._folder), has_earlier_code=True)]
            self._unload()
            sys.modules.update(earlier)
        else:
            self._load_jobs(earlier)

    def _load_jobs(self, earlier: dict[str, ModuleType]) -> None:
        runtime, problems, jobs = self._stack._runtime(), [], {}
        for name in (name for name in loader.names(runtime) if not name.startswith("_")):
            module = f"{self._stack.package}.jobs.{name}"
            try:
                # A job whose handler has gone is a mistake. A module that never had one is the jobs' helper.
                if name in self._jobs or loader.has_handler(runtime, name):
                    declared = declaration_of(loader.load(runtime, name).handler)
                    self._stack._schedules.declare(name, declared.schedules)
                    jobs[name] = declared
            except (Exception, SystemExit) as error:
                if is_kept := name in self._jobs and module in earlier:
                    sys.modules[module], jobs[name] = earlier[module], self._jobs[name]
                problem = problem_of(f"The job {name}", error, self._folder)
                problems.append(replace(problem, has_earlier_code=is_kept, job=name))
        for name in self._jobs.keys() - jobs.keys():
            self._stack._schedules.declare(name, ())
        os.environ["EACHTURN_FOLLOWERS"] = followers_setting(jobs)
        self._stack.cold_start()
        self._jobs, self.problems = jobs, problems

    def _unload(self) -> dict[str, ModuleType]:
        modules = dict(sys.modules)
        tops = {name for name, module in modules.items() if "." not in name and self._holds(name, module)}
        return {name: sys.modules.pop(name) for name in modules if name.partition(".")[0] in tops}

    def _holds(self, name: str, module: ModuleType) -> bool:
        """Whether a top-level module was imported from the function's folder."""
        if name in _NOT_THE_APPS or not (spec := getattr(module, "__spec__", None)) or spec.name != name:
            return False
        places = spec.submodule_search_locations or [spec.origin or ""]
        return any(Path(place).is_absolute() and Path(place).resolve().parent == self._folder for place in places)

    def _look(self) -> Iterator[tuple[Path, tuple[int, int]]]:
        """Yields all Python files, and the other files of the app's package, such as an email's template."""
        package = self._folder / self._stack.package.partition(".")[0]
        for parent, folders, names in os.walk(self._folder):
            folders[:] = [name for name in folders if _is_watched(Path(parent, name))]
            for path in (Path(parent, name) for name in names if not name.startswith(".")):
                if path.suffix == ".py" or path.is_relative_to(package):
                    # An editor may remove a file while it saves.
                    with suppress(FileNotFoundError):
                        status = path.stat()
                        yield path, (status.st_mtime_ns, status.st_size)


def _is_watched(folder: Path) -> bool:
    return not (folder.name.startswith(".") or folder.name in _NOT_THE_APPS or (folder / "pyvenv.cfg").exists())


def _is_the_apps(file: Path, folder: Path) -> bool:
    return all(_is_watched(folder / parent) for parent in file.relative_to(folder).parents[:-1])
