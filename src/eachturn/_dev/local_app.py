"""The user's app on the emulated stack: its stack, worker and seed, and its code, imported again when it changes."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, Self

from botocore.exceptions import BotoCoreError, ClientError

from eachturn._api import loader
from eachturn._deploy.app_loading import template_problems
from eachturn._deploy.template import Template
from eachturn._deploy.template_file import load
from eachturn._dev.seed import SEED_NAME, BadSeed, Seed, SeedRun, SeedTable, read_seed
from eachturn._dev.stack import DevStack, Worker
from eachturn._effects.email.template_files import TemplateFiles
from eachturn._engine.job_errors import explain
from eachturn._model.app import App
from eachturn._model.encoding import codec
from eachturn._model.jobs import Declaration, followers_setting
from eachturn.errors import InvalidValue, RequestError, SetupError, suggestion

if TYPE_CHECKING:
    from eachturn.testing.database_rows import DatabaseRows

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
                    declared = loader.load(runtime, name).declaration
                    self._stack._schedules.declare(name, declared.schedules)
                    jobs[name] = declared
            except (Exception, SystemExit) as error:
                if is_kept := name in self._jobs and module in earlier:
                    sys.modules[module], jobs[name] = earlier[module], self._jobs[name]
                problem = problem_of(f"The job {name}", error, self._folder)
                problems.append(replace(problem, has_earlier_code=is_kept, job=name))
        for name in self._jobs.keys() - jobs.keys():
            self._stack._schedules.declare(name, ())
        files = TemplateFiles(sys.modules[self._stack.package].__path__)
        problems += [Problem("An email", said, None, None) for said in template_problems(self._stack.app, files)]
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


_MAX_ROW_BYTES = 400_000


def _load_seed(stack: DevStack, seed: Seed) -> None:
    """Replaces the rows of all the app's tables with the seed's. A bad row leaves every table's rows as they were."""
    known, for_dynamodb = stack.tables(), {}
    with stack.emptied_databases() as databases:
        for name, table in seed.tables.items():
            if name not in known:
                choices = f"Use one of {', '.join(known)}, or add" if known else "Add"
                reason = f"The app has no table {name!r:.60}.{suggestion(name, known)}"
                table.at.refuse(f"{reason} {choices} it to App(tables=...).")
            if database := stack._declared(name).database:
                _insert_rows(stack, databases[database], name, table)
            else:
                _make_table(stack, name, table)
                _check_rows(stack, name, table)
                for_dynamodb[name] = table
        for database, rows in databases.items():
            try:
                rows.check_deferred()
            except InvalidValue as error:
                raise BadSeed(f"The seed's rows do not fit the database {database!r}. {error}") from None
        _put_files(stack, seed)
    stack.empty_dynamodb_tables()
    for name, table in for_dynamodb.items():
        stack.fill(name, [row for _, row in table.rows])
    for resource, objects in seed.stripe.items():
        for fields in objects:
            stack.stripe.add(resource, **fields)
    for answer in seed.http:
        stack.http.answer(**answer)


def _start_runs(stack: DevStack, runs: list[SeedRun]) -> None:
    for run in runs:
        try:
            stack.client.start(run.job, run.params, org=run.org, by="the seed")
        except RequestError as error:
            run.at.refuse(f"The job {run.job!r:.60} cannot be started. {error}")


def _insert_rows(stack: DevStack, held: "DatabaseRows", name: str, table: SeedTable) -> None:
    if table.key or table.indexes:
        table.at.refuse(f"The table {name!r} is in PostgreSQL, so its schema makes it. Remove `key` and `indexes`.")
    try:
        shape = stack._sql_table(held, name)
    except LookupError as error:
        table.at.refuse(str(error))
    for at, row in table.rows:
        try:
            stack._put(held, shape, stack._declared(name), row, replace=False)
        except InvalidValue as error:
            at.refuse(str(error))


def _make_table(stack: DevStack, name: str, table: SeedTable) -> None:
    if stack.shape(name):
        return
    if not table.key:
        remedy = "Give its primary key under its name, as `key: {uid: S}`, and its rows under `rows:`."
        table.at.refuse(f"The template does not make the table {name!r}. {remedy}")
    try:
        stack.create_table(name, table.key, indexes=table.indexes)
    except (ClientError, BotoCoreError) as error:
        table.at.refuse(f"The table {name!r} cannot be made. {error}. Check its `key` and `indexes`.")


def _check_rows(stack: DevStack, name: str, table: SeedTable) -> None:
    shape, declared = stack.shape(name), stack.app.tables[name]
    assert shape is not None
    lines: dict[tuple[Any, ...], int] = {}
    for at, given in table.rows:
        row = {**declared.fixed, **given}
        try:
            item = codec.to_item(codec.plain(row))
        except InvalidValue as error:
            at.refuse(str(error))
        if len(str(item).encode()) > _MAX_ROW_BYTES:
            at.refuse("This row is larger than DynamoDB's 400 KB. Shorten it.")
        for column in shape.key:
            if column not in row and column not in ("uid", declared.created):
                at.refuse(f"This row has no {column!r}, which is in the primary key of {name!r}. Add it.")
        for column in (column for column in shape.kinds if column in row):
            if shape.kinds[column] == "N" and type(row[column]) not in (int, Decimal):
                at.refuse(
                    f"{column!r} is in the primary key of {name!r}, and must be a number. Write one, with no quotes."
                )
            if shape.kinds[column] != "N" and not (isinstance(row[column], str) and row[column]):
                at.refuse(
                    f"{column!r} is in the primary key of {name!r}, and must be non-empty text. Put it in quotes."
                )
        if all(column in row for column in shape.key):
            key = tuple(row[column] for column in shape.key)
            if key in lines:
                at.refuse(
                    f"This row has the same {' and '.join(shape.key)} as the one on line {lines[key]}. Change one."
                )
            lines[key] = at.line


def _put_files(stack: DevStack, seed: Seed) -> None:
    for name, (at, files) in seed.buckets.items():
        s3, bucket = stack.client("s3"), stack.bucket_name(name)
        try:
            s3.create_bucket(Bucket=bucket)
            for key, text in files.items():
                s3.put_object(Bucket=bucket, Key=key, Body=text.encode())
        except (ClientError, BotoCoreError) as error:
            at.refuse(f"The bucket {name!r:.60} cannot be filled. {error}. Give its logical id, or its name in S3.")


# The engine's log would bury what the jobs print.
_QUIET = {"POWERTOOLS_LOG_LEVEL": "ERROR", "POWERTOOLS_METRICS_DISABLED": "true"}


class LocalApp:
    """A context manager for the main thread. Without `seed`, it uses the seed.yaml beside the template, if any."""

    def __init__(self, template: Path, seed: Path | None = None, *, now: datetime | None = None) -> None:
        self.seed_path = seed or template.with_name(SEED_NAME)
        self._seed = read_seed(self.seed_path) if seed or self.seed_path.exists() else Seed()
        self._template = template
        self._template_text = self._read_template()
        parameters = self._parameters()
        self._folder = Template(template, parameters).code()
        env = {name: os.environ.get(name, value) for name, value in _QUIET.items()} | self._seed.env
        self.stack = DevStack(template, parameters=parameters, env=env, now=now or datetime.now(UTC))
        self._seed_settings = _settings(self._seed)
        self._has_new_template = False
        self._schema_texts: dict[str, list[bytes]] = {}
        self._new_schema: str | None = None

    def __enter__(self) -> Self:
        with ExitStack() as undo:
            try:
                undo.enter_context(self.stack)
            except (Exception, SystemExit) as error:
                if (problem := problem_of("The app", error, self._folder)).place or isinstance(error, ImportError):
                    raise SetupError(f"{str(problem).rstrip('.')}. Mend that, and start again.") from error
                raise
            self.code = Code(self.stack, self._folder)
            self._look_at_schemas()
            _load_seed(self.stack, self._seed)
            # A job that cannot be loaded is shown on the pages, where it can be started once it is mended.
            broken = {problem.job for problem in self.code.problems}
            _start_runs(self.stack, [run for run in self._seed.runs if run.job not in broken])
            self.worker = Worker(self.stack, self._look_at_files)
            self._undo = undo.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._undo.close()

    def load_seed_again(self) -> None:
        seed = read_seed(self.seed_path)
        self.stack.on_main_thread(lambda: _load_seed(self.stack, seed))
        self._seed_settings = _settings(seed)

    @property
    def needs_restart(self) -> str | None:
        """What has changed that only a restart takes up."""
        if self._has_new_template:
            return f"The resources or settings in {self._template.name} have changed."
        if self._new_schema:
            return f"The schema of the database {self._new_schema!r} has changed."
        if self._seed_settings != _settings(self._seed):
            return f"The parameters or the environment in {self.seed_path.name} have changed."
        return None

    def _look_at_files(self) -> None:
        self.code.reload_if_changed()
        self._has_new_template = self._read_template() != self._template_text
        self._look_at_schemas()

    def _look_at_schemas(self) -> None:
        # An editor may remove a file while it saves.
        with suppress(FileNotFoundError):
            stack = self.stack
            texts = {name: [path.read_bytes() for path in stack._schema_files(name)] for name in stack.app.databases}
            self._schema_texts = texts | self._schema_texts
            self._new_schema = next((name for name in texts if texts[name] != self._schema_texts[name]), None)

    def _read_template(self) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._template.read_bytes()
        return None

    def _parameters(self) -> dict[str, str]:
        known = list(load(self._template).get("Parameters") or ())
        for name, (at, _) in self._seed.parameters.items():
            if name not in known:
                reason = f"{self._template.name} has no parameter {name!r:.60}.{suggestion(name, known)}"
                at.refuse(f"{reason} Use one of its own, or remove this.")
        return _settings(self._seed)[0]


def _settings(seed: Seed) -> tuple[dict[str, str], dict[str, str]]:
    return {name: value for name, (_, value) in seed.parameters.items()}, seed.env
