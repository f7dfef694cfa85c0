"""`eachturn sync`: writes what follows from the App and its jobs."""

import os
import sys
from pathlib import Path

from eachturn._deploy.bundle import update_bundle
from eachturn._deploy.report import Report
from eachturn._deploy.sync_plan import Plan, import_and_plan
from eachturn._deploy.template import Template
from eachturn._deploy.template_file import Node, at, dump, long_form, put
from eachturn.cli import Exit, fail
from eachturn.cli.check import reading
from eachturn.errors import inert

# The rules that cfn-lint wrongly reports for a template whose included files it has not read.
_FROM_INCLUDES = ("E1010", "E1020", "E3030", "E3031", "W8001")


def sync(template: Path, *, whole: bool = False) -> None:
    with reading(template):
        report = Report()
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
        bundle_changes = list(update_bundle(code, imported.jobs.values()))
    except OSError as error:
        fail(f"{error.filename} cannot be written: {error.strerror}. Mend that, and run this again.")
    except UnicodeError as error:
        fail(f"A requirements file in {code} cannot be read: {error}. Save it as UTF-8, and run this again.")
    for change in bundle_changes:
        print(inert(change))
    if not (bundle_changes or stale or plan.edits):
        print("Everything is up to date.")


def _write(plan: Plan, stale: list[tuple[Path, str | None]]) -> None:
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
