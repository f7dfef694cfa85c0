"""Runs all the checks in order, and holds those of the function's own settings."""

import os
import shlex
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path

from eachturn._deploy.checks.grants import check_grants
from eachturn._deploy.checks.handlers import Imported, import_app
from eachturn._deploy.checks.jobs import check_jobs, missing_from
from eachturn._deploy.checks.mail import check_configuration_sets
from eachturn._deploy.checks.report import Report
from eachturn._deploy.checks.schedules import check_schedules
from eachturn._deploy.sync.nodes import Node, at
from eachturn._deploy.sync.planning import Plan, is_synced
from eachturn._deploy.sync.surveying import survey
from eachturn._deploy.template import Template, as_text
from eachturn._deploy.vendor import bundle_problems, needed_by, requirement_problems
from eachturn._model.app import App, Env, groups_of
from eachturn.errors import SetupError
from eachturn.settings import read_settings

_HANDLER = "eachturn.handler.handle"


def examine(path: Path, parameters: Mapping[str, str], now: datetime) -> Report:
    report, text = Report(), path.read_text(encoding="utf-8-sig")
    imported, document = None, None
    if is_synced(path, text):
        # The rest is checked as it will be after a sync, so that one cause makes one problem.
        plan, imported = survey(path, text, parameters, report)
        document = plan.whole()
        if imported.is_whole and not report.problems:
            report.problems += _stale(plan)
            report.problems += _unknown_stages(document, imported)
        elif not report.problems:
            report.notes.append("Without it, whether eachturn sync is needed cannot be told.")
    template = Template(path, parameters, document)
    variables, code = template.variables(), Path(os.path.relpath(template.code()))
    report.problems += template.refused_parameters
    report.problems += _function_problems(template)
    report.problems += bundle_problems(code)
    try:
        settings = read_settings(variables)
    except SetupError as error:
        report.problems.append(str(error))
        check_schedules(template, Imported(), now, report)
        report.notes.append("Handlers and grants are checked once the function's settings are right.")
        return report
    if imported is None:
        imported = import_app(settings, template.code(), variables, report)
        check_jobs(imported, report)
    if imported.is_whole and not report.problems:
        report.problems += missing_from(template, settings, imported.jobs)
    report.problems += requirement_problems(code, needed_by(imported.jobs.values()))
    report.problems += _unset(imported.app, variables)
    check_grants(template, settings, imported.app, variables, report)
    check_configuration_sets(template, imported.app, variables, report)
    check_schedules(template, imported, now, report)
    return report


def _stale(plan: Plan) -> Iterator[str]:
    files = [*([plan.path] if plan.edits else []), *(file for file, _ in plan.stale_files())]
    if files:
        option = "" if plan.path == Path("template.yaml") else f" --template {shlex.quote(str(plan.path))}"
        yield f"Out of step with the app and its jobs: {', '.join(map(str, files))}. Run: eachturn sync{option}"


def _unknown_stages(document: Node, imported: Imported) -> Iterator[str]:
    allowed = [as_text(stage) for stage in at(document, "Parameters", "Stage", "AllowedValues") or ()]
    for job, declaration in imported.jobs.items():
        for schedule in declaration.schedules:
            for stage in () if isinstance(schedule.enabled, bool) else schedule.enabled:
                if allowed and stage not in allowed:
                    yield f"The job {job} is enabled in {stage!r}, which is no Stage. Use one of {', '.join(allowed)}."


def _function_problems(template: Template) -> Iterator[str]:
    if template.function("RecursiveLoop") != "Allow":
        yield (
            "JobsFunction lacks `RecursiveLoop: Allow`, so Lambda would cut a run's chain of turns after about 16. "
            "Add it to the function's Properties."
        )
    if (handler := template.function("Handler")) != _HANDLER:
        yield f"JobsFunction's Handler is {handler!r}. Write `Handler: {_HANDLER}`."
    timeout = int(template.function("Timeout", default=3))
    for queue in {"TurnQueue"} & set(template.ids("AWS::SQS::Queue")):
        if (hidden := int(template.get(queue, "VisibilityTimeout", default=30))) < timeout:
            yield f"{queue}'s VisibilityTimeout is {hidden}, under the function's Timeout. Make it {timeout} or more."


def _unset(app: App, variables: Mapping[str, str]) -> Iterator[str]:
    for group, declarations in groups_of(app).items():
        for name, declared in declarations.items():
            for setting in vars(declared).values():
                if isinstance(setting, Env) and setting.default is None and setting.name not in variables:
                    yield (
                        f"The App's {group}[{name!r}] reads Env({setting.name!r}), which is not set. "
                        f"Add {setting.name} under JobsFunction's Environment."
                    )
