"""`check`, `sync`, `markers-sql` and `init`: the commands that need no deployed stack."""

import json
import keyword
import os
import re
import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.machinery import PathFinder
from importlib.metadata import PackageNotFoundError
from pathlib import Path

from yaml import YAMLError

from eachturn._deploy import bundle
from eachturn._deploy.bundle import update_bundle
from eachturn._deploy.check import run_checks
from eachturn._deploy.report import AppReport
from eachturn._deploy.sync_plan import SyncPlan, import_and_plan, plan_for
from eachturn._deploy.template import Template
from eachturn._deploy.template_file import Node, at, dump, long_form, put, without_key
from eachturn._model.jobs import declaration_of
from eachturn.cli import Exit, fail
from eachturn.errors import SetupError, inert


def check(template: Path, parameters: list[str], *, as_json: bool) -> None:
    if malformed := [pair for pair in parameters if "=" not in pair]:
        fail(f"--parameter {malformed[0]!r} has no value. Write NAME=VALUE.")
    with reading(template):
        report = run_checks(template, dict(pair.split("=", 1) for pair in parameters), datetime.now(UTC))
    for line in json.dumps(asdict(report), indent=2).splitlines() if as_json else report.lines():
        print(inert(line))
    if report.problems:
        raise SystemExit(Exit.PROBLEM)


@contextmanager
def reading(template: Path) -> Iterator[None]:
    """Turns an error from reading the template into a one-line message, and ends the command."""
    if not template.is_file():
        fail(f"There is no {template}. Run this in the app's folder, give --template, or start with eachturn init.")
    try:
        yield
    except (YAMLError, UnicodeError, OSError) as error:
        fail(f"{template}, or a file that it needs, cannot be read: {' '.join(str(error).split())}", Exit.PROBLEM)
    except (ValueError, SetupError) as error:
        fail(str(error), Exit.PROBLEM)
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        fail(f"{template} is not a valid SAM template ({error!r}). Run: sam validate --lint", Exit.PROBLEM)


# The rules that cfn-lint wrongly reports for a template whose included files it has not read.
_FROM_INCLUDES = ("E1010", "E1020", "E3030", "E3031", "W8001")


def sync(template: Path, *, whole: bool = False) -> None:
    with reading(template):
        report = AppReport()
        plan, imported = import_and_plan(template, {}, report)
        # Going on without a job would delete its schedules at the next deploy.
        if report.problems or not imported.is_whole:
            for problem in report.problems or [f"{note} Move that into the handler." for note in report.notes]:
                print(f"Problem: {inert(problem)}", file=sys.stderr)
            fail("Nothing was written. Mend that, and run this again.", Exit.PROBLEM)
        if whole:
            print(dump(_with_lint_rules_on(long_form(plan.whole()))), end="")
            return
        code = Path(os.path.relpath(Template(template, {}, plan.whole()).code()))
        stale = list(plan.stale_files())
    try:
        _write(plan, stale)
        bundle_changes = list(update_bundle(code, imported))
    except OSError as error:
        fail(f"{error.filename} cannot be written: {error.strerror}. Mend that, and run this again.")
    except UnicodeError as error:
        fail(f"A requirements file in {code} cannot be read: {error}. Save it as UTF-8, and run this again.")
    for change in bundle_changes:
        print(inert(change))
    if not (bundle_changes or stale or plan.edits):
        print("Everything is up to date.")


def _write(plan: SyncPlan, stale: list[tuple[Path, str | None]]) -> None:
    for file, text in stale:
        if text is None:
            file.unlink()
        else:
            file.parent.mkdir(exist_ok=True)
            file.write_text(text, encoding="utf-8", newline="\n")
        print(f"{'Removed' if text is None else 'Wrote'} {inert(file)}.")
    if plan.edits:
        target = plan.path.resolve()
        # Write a draft and rename it, so that a full disk cannot truncate the user's template.
        draft = target.with_name(f".{target.name}.new")
        draft.write_text(plan.text, encoding="utf-8", newline="\r\n" if b"\r\n" in target.read_bytes() else "\n")
        draft.chmod(target.stat().st_mode)
        draft.replace(target)
    for edit in plan.edits:
        print(f"{inert(edit)} in {inert(plan.path)}.")


def _with_lint_rules_on(document: Node) -> Node:
    place = ("Metadata", "cfn-lint", "config")
    if ignored := at(document, *place, "ignore_checks"):
        return put(document, place, {"ignore_checks": [rule for rule in ignored if rule not in _FROM_INCLUDES]})
    return document


def markers_sql(schema: str, role: str | None) -> None:
    for option, name in {"--schema": schema, "--role": role}.items():
        if name is not None and not (name and name.isprintable()):
            fail(f"{option} is {name!r:.80}. Give the name as PostgreSQL lists it, without quotes.")
    try:
        from eachturn._databases.markers import markers_ddl, markers_grant
    except ImportError:
        fail("This needs SQLAlchemy and psycopg. Install eachturn again, as eachturn[postgres].")
    print(markers_ddl(schema), end="")
    if role:
        print(markers_grant(schema, role))


# A new app is the files in starter/app, and those in the folder of one sample.
_STARTER = Path(__file__).with_name("starter")
_JOB_OF_SAMPLE = {"dynamodb": "welcome", "postgres": "bill"}


def init(name: Path, *, postgres: bool) -> None:
    sample = "postgres" if postgres else "dynamodb"
    label = name.resolve().name
    package = _package(label, name)
    files = {name / path: content for path, content in _files(sample, package, label.replace("_", "-")).items()}
    folders = {folder for path in files for folder in path.parents}
    try:
        taken = [path for path in [*files, name / "src/eachturn"] if path.exists() or path.is_symlink()]
        if taken := taken + [folder for folder in folders if folder.exists() and not folder.is_dir()]:
            fail(f"{min(taken)} already exists, so nothing was written. Choose another name, or move it away.")
        for path, content in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("xb") as file:
                file.write(content)
    except OSError as error:
        fail(f"{error.filename} cannot be written: {error.strerror}. Choose a folder that you can write to.")
    print(f"Made {inert(name)}, with the job src/{package}/jobs/{_JOB_OF_SAMPLE[sample]}.py. Next, in that folder:\n")
    print("  eachturn dev\n  eachturn check\n  python -m pytest\n\nIts README.md says how to deploy.")


def _package(label: str, folder: Path) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,49}", label):
        fail(f"{label!r:.80} cannot name a package and a stack. Use up to 50 letters, digits, - and _, a letter first.")
    package = label.lower().replace("-", "_")
    elsewhere = [entry for entry in sys.path if not Path(entry).resolve().is_relative_to(folder.resolve())]
    installed = PathFinder.find_spec(package, elsewhere)
    reserved = {"eachturn", "tests", "events", "src", *sys.stdlib_module_names, *keyword.kwlist}
    if package in reserved or (installed and installed.origin):
        fail(f"The name {package!r} already means something to Python here. Choose another, such as {package}-jobs.")
    return package


def _files(sample: str, package: str, stack: str) -> dict[str, bytes]:
    def named(text: str) -> str:
        return text.replace("__app__", package).replace("__stack__", stack).replace("__job__", _JOB_OF_SAMPLE[sample])

    texts = {
        path.relative_to(folder).as_posix().removesuffix(".txt"): path.read_text(encoding="utf-8")
        for folder in (_STARTER / "app", _STARTER / sample)
        for path in folder.rglob("*.txt")
    }
    needed = bundle.dependencies() + bundle.dependencies("templates")
    if sample == "postgres":
        needed += bundle.dependencies("postgres")
        template = without_key(texts["template.yaml"], ("Resources", "CustomersTable"))
        texts["template.yaml"] = template.replace("\n\n\n", "\n\n")
    try:
        texts["src/requirements.txt"] = bundle.pins(needed)
    except PackageNotFoundError as error:
        extra = "postgres" if sample == "postgres" else "templates"
        fail(f"This app needs {error.name}, so nothing was written. Install eachturn again, as eachturn[cli,{extra}].")
    texts |= _synced(sample, texts["template.yaml"])
    library = {f"src/eachturn/{path}": content for path, content in bundle.library().items()}
    return {named(path): named(text).encode() for path, text in texts.items()} | library


def _synced(sample: str, template: str) -> dict[str, str]:
    """The template and its included files as `eachturn sync` would leave them, worked out before any is on disk."""
    source, job = _STARTER / sample / "src/__app__", _JOB_OF_SAMPLE[sample]
    app = runpy.run_path(str(source / "__init__.py.txt"))["app"]
    jobs = {job: declaration_of(runpy.run_path(str(source / f"jobs/{job}.py.txt"))["handler"])}
    plan = plan_for(Path("template.yaml"), template, "__app__", app, jobs)
    return {"template.yaml": plan.text} | plan.texts()
