"""Runs all of `eachturn check`'s checks. Those of the function's own settings are in this file."""

import os
import shlex
from collections.abc import Iterator, Mapping
from datetime import datetime
from pathlib import Path

from eachturn._deploy.app_loading import Imported
from eachturn._deploy.bundle import bundle_problems
from eachturn._deploy.check_grants import check_grants
from eachturn._deploy.check_schedules import check_schedules
from eachturn._deploy.report import Report
from eachturn._deploy.sync_plan import Plan, import_and_plan
from eachturn._deploy.template import Template
from eachturn._deploy.template_file import Node, as_text, at
from eachturn._model.app import App, Env, groups_of
from eachturn._model.jobs import followers_setting
from eachturn.settings import Settings, read_settings

_HANDLER = "eachturn.handler.handle"


def run_checks(path: Path, parameters: Mapping[str, str], now: datetime) -> Report:
    report = Report()
    plan, imported = import_and_plan(path, parameters, report)
    # The template is checked as it will be after a sync, so that all that a sync would mend counts as one problem.
    document = plan.whole()
    template = Template(path, parameters, document)
    variables = template.variables()
    settings = read_settings(variables)
    if imported.is_whole and not report.problems:
        report.problems += [*_stale(plan), *_unknown_stages(document, imported), *_wrong_followers(settings, imported)]
    elif not report.problems:
        report.notes.append("Whether eachturn sync is needed cannot be told until every job can be imported.")
    report.problems += template.refused_parameters
    report.problems += _function_problems(template)
    report.problems += bundle_problems(Path(os.path.relpath(template.code())), imported.jobs.values())
    report.problems += _unset(imported.app, variables)
    check_grants(template, settings, imported.app, variables, report)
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


def _wrong_followers(settings: Settings, imported: Imported) -> Iterator[str]:
    wanted = followers_setting(imported.jobs)
    if set(settings.followers.replace(" ", "").split(",")) != set(wanted.split(",")):
        yield (
            f"By the jobs' `after`, EACHTURN_FOLLOWERS should be {wanted!r}, and it is {settings.followers!r}. "
            "Remove it from JobsFunction's Environment, and run: eachturn sync"
        )


def _function_problems(template: Template) -> Iterator[str]:
    if template.function("RecursiveLoop") != "Allow":
        yield (
            "JobsFunction lacks `RecursiveLoop: Allow`, so Lambda would cut a run's chain of turns after about 16. "
            "Set that in the function's Properties."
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
