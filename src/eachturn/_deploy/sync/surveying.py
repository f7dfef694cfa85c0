"""Imports an app as its function would, and plans its stack."""

from collections.abc import Mapping
from pathlib import Path

from eachturn._deploy.checks.handlers import Imported, import_app
from eachturn._deploy.checks.jobs import check_jobs
from eachturn._deploy.checks.report import Report
from eachturn._deploy.sync.planning import Plan, package_of, plan_for
from eachturn._deploy.template import Template
from eachturn.settings import read_settings


def survey(path: Path, text: str, parameters: Mapping[str, str], report: Report) -> tuple[Plan, Imported]:
    """The plan is right only if the import is whole and the report has no problem. Otherwise it lacks the jobs."""
    package, imported = package_of(path, text), Imported()
    # A job may read the App's variables as it is imported, so the App comes first.
    for with_jobs in (False, True):
        plan = plan_for(path, text, package, imported.app, {})
        document = plan.whole()
        known = {name: value for name, value in parameters.items() if name in document.get("Parameters", {})}
        template = Template(path, known, document)
        variables, said = template.variables(), report if with_jobs else Report()
        imported = import_app(read_settings(variables), template.code(), variables, said, with_jobs=with_jobs)
    check_jobs(imported, report)
    if imported.is_whole and not report.problems:
        plan = plan_for(path, text, package, imported.app, imported.jobs)
    return plan, imported
