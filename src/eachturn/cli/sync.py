"""`eachturn sync`: writes what follows from the App and its jobs."""

import os
import sys
from pathlib import Path

from eachturn._deploy import vendor
from eachturn._deploy.checks.report import Report
from eachturn._deploy.sync.nodes import Node, at, dump, put
from eachturn._deploy.sync.planning import Plan
from eachturn._deploy.sync.surveying import survey
from eachturn._deploy.template import Template
from eachturn.cli.check import reading
from eachturn.cli.exits import Exit, fail, inert

# What cfn-lint says of a template whose includes it has not read.
_FROM_INCLUDES = ("E1010", "E1020", "E3030", "E3031", "W8001")


def sync(template: Path, *, whole: bool = False) -> None:
    with reading(template):
        report = Report()
        plan, imported = survey(template, template.read_text(encoding="utf-8-sig"), {}, report)
        # Going on without a job would delete its schedules at the next deploy.
        if report.problems or not imported.is_whole:
            for problem in report.problems or [f"{note} Move that into the handler." for note in report.notes]:
                print(f"Problem: {inert(problem)}", file=sys.stderr)
            fail("Nothing was written. Mend that, and run this again.", Exit.PROBLEM)
        if whole:
            print(dump(_for_linting(plan.whole())), end="")
            return
        code = Path(os.path.relpath(Template(template, {}, plan.whole()).code()))
        stale = list(plan.stale_files())
    try:
        _write(plan, stale)
    except OSError as error:
        fail(f"{error.filename} cannot be written: {error.strerror}. Mend that, and run this again.")
    if not (vendor.refresh(code, vendor.needed_by(imported.jobs.values())) or stale or plan.edits):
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
        # Through another file, so that a full disk cannot cost the user their template.
        draft = target.with_name(f".{target.name}.new")
        draft.write_text(plan.text, encoding="utf-8", newline="\r\n" if b"\r\n" in target.read_bytes() else "\n")
        draft.chmod(target.stat().st_mode)
        draft.replace(target)
    for edit in plan.edits:
        print(f"{inert(edit)} in {inert(plan.path)}.")


def _for_linting(document: Node) -> Node:
    place = ("Metadata", "cfn-lint", "config")
    if ignored := at(document, *place, "ignore_checks"):
        return put(document, place, {"ignore_checks": [rule for rule in ignored if rule not in _FROM_INCLUDES]})
    return document
