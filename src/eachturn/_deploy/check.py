"""Runs all of `eachturn check`'s checks. Those of the function's settings and of its role are in this file.

The role must be allowed each table and configuration set. IAM conditions and denials are ignored. `eachturn sync`
writes these grants, so one can be missing only if the template declares JobsPolicy or JobsAppPolicy itself.
"""

import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from datetime import datetime
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from eachturn._deploy.app_loading import Imported, template_problems
from eachturn._deploy.bundle import bundle_problems
from eachturn._deploy.check_code import check_code
from eachturn._deploy.check_databases import check_databases
from eachturn._deploy.check_limits import limit_problems
from eachturn._deploy.check_schedules import check_schedules
from eachturn._deploy.report import AppReport, did_you_mean
from eachturn._deploy.sync_plan import SyncPlan, import_and_plan
from eachturn._deploy.sync_sections import SCHEDULE_NAMES
from eachturn._deploy.template import Template
from eachturn._deploy.template_file import Node, as_text, at
from eachturn._model.app import App, Env, groups_of
from eachturn._model.jobs import followers_setting
from eachturn.settings import Settings, read_settings

_TAG = "ses:configuration-set"
_READ = ("DescribeTable", "GetItem", "BatchGetItem", "Query", "Scan")
_WRITE = ("PutItem", "UpdateItem", "BatchWriteItem")
_SAM_POLICIES = {
    "DynamoDBCrudPolicy": (*_READ, *_WRITE, "DeleteItem"),
    "DynamoDBReadPolicy": _READ,
    "DynamoDBWritePolicy": _WRITE,
}


@dataclass(frozen=True)
class _Grant:
    action: str
    resource: str

    def allows(self, action: str, target: str) -> bool:
        # Compare only the ARN's last part, because the region and account are not known before a deploy.
        pattern = self.resource.split(":", 5)[-1]
        return fnmatchcase(action.lower(), self.action.lower()) and fnmatchcase(target, pattern)


class _Role:
    """The function's role. Each `require` method reports what the role lacks."""

    def __init__(self, template: Template, report: AppReport) -> None:
        self._template, self._report = template, report
        # The logical id of each table that the template makes, by the table's name.
        self.table_ids = {template.name(table): table for table in template.tables()}

    def require_table(self, subject: str, table: str, index: str | None, *needs: tuple[str, ...]) -> None:
        """Each need lists DynamoDB calls, any one of which is enough."""
        suffix = f"/index/{index}" if index else ""
        arn = f"${{{self.table_ids[table]}.Arn}}" if table in self.table_ids else f"the ARN of {table}"
        self.require(subject, "dynamodb", needs, f"table/{table}{suffix}", arn + suffix)

    def require(self, subject: str, service: str, needs: Iterable[tuple[str, ...]], target: str, shown: str) -> None:
        grants = list(_grants(self._template, service))
        lacking = [
            f"{service}:{need[0]}"
            for need in needs
            if not any(grant and grant.allows(f"{service}:{call}", target) for grant in grants for call in need)
        ]
        said = f"{subject} has no grant of {', '.join(lacking)} on {shown}."
        if lacking and None in grants:
            self._report.notes.append(f"{said} A role or policy from outside this template may give it.")
        elif lacking:
            self._report.problems.append(f"{said} Add that to the function's role.")


def check_grants(
    template: Template, settings: Settings, app: App, variables: dict[str, str], report: AppReport
) -> None:
    role = _Role(template, report)
    basic = ("GetItem",), ("PutItem",), ("Query",)
    role.require_table("RunsTable", settings.runs_table, None, *basic)
    role.require_table("RunsTable", settings.runs_table, "by-due", ("Query",))
    role.require_table(
        "LogTable", settings.log_table, None, *basic, ("UpdateItem",), ("DeleteItem",), ("BatchWriteItem",)
    )
    role.require_table("LogTable", settings.log_table, "by-run", ("Query",))
    for name, table in app.tables.items():
        if table.database is not None or not (actual := _value(table.name, variables)):
            continue
        subject, logical_id = f"The table {name!r}", role.table_ids.get(actual)
        role.require_table(subject, actual, None, ("DescribeTable",), ("Scan", "Query", "GetItem", *_WRITE))
        for index in table.indexes:
            if logical_id and index not in (held := _indexes(template, logical_id)):
                report.problems.append(
                    f"{subject} names the index {index!r}, which {logical_id} lacks.{did_you_mean(index, held)} "
                    "Add it there, or take it out of `indexes`."
                )
            else:
                role.require_table(subject, actual, index, ("Query",))
    for connection, email in app.email.items():
        if list_name := _value(email.contact_list, variables):
            target = f"contact-list/{list_name}"
            role.require(f"The email connection {connection!r}", "ses", [("SendEmail",)], target, target)
        if set_name := _value(email.configuration_set, variables):
            subject, target = f"The email connection {connection!r}", f"configuration-set/{set_name}"
            role.require(subject, "ses", [("SendEmail",)], target, target)
            if not _receives_events(template, set_name):
                report.notes.append(
                    f"{subject} sends through the configuration set {set_name}, whose events no rule here brings to "
                    f'the function, so they end no doubt and list no bounce. Add it under "{_TAG}" in EmailEvents, '
                    "and give it an EventBridge destination."
                )


def _value(setting: str | Env | None, variables: Mapping[str, str]) -> str | None:
    return variables.get(setting.name, setting.default) if isinstance(setting, Env) else setting


def _receives_events(template: Template, configuration_set: str) -> bool:
    """Whether one of the template's rules matches SES's events about this configuration set."""
    patterns = [at(event, "Properties", "Pattern") for event in template.function("Events", default={}).values()]
    patterns += [template.get(rule, "EventPattern") for rule in template.ids("AWS::Events::Rule")]
    return any(
        # A matcher such as {"prefix": ...} is taken to match.
        wanted == configuration_set or isinstance(wanted, dict)
        for pattern in patterns
        if "aws.ses" in (at(pattern, "source") or ())
        for wanted in at(pattern, "detail", "mail", "tags", _TAG) or [configuration_set]
    )


def _indexes(template: Template, table: str) -> list[str]:
    kinds = ("GlobalSecondaryIndexes", "LocalSecondaryIndexes")
    return [index["IndexName"] for kind in kinds for index in template.get(table, kind, default=[])]


def _grants(template: Template, service: str) -> Iterator[_Grant | None]:
    """Yields the role's grants on a service, and None for each policy or statement whose effect is not known."""
    for policy in _policies(template):
        if not isinstance(policy, dict):
            yield None
            continue
        for kind in policy.keys() & _SAM_POLICIES.keys():
            for end in ("", "/index/*"):
                resource = f"table/{policy[kind]['TableName']}{end}"
                yield from (_Grant(f"dynamodb:{call}", resource) for call in _SAM_POLICIES[kind])
        for statement in _listed(policy.get("Statement")):
            if statement.get("Effect") != "Allow":
                continue
            if "NotAction" in statement or "NotResource" in statement:
                yield None
            for action in _listed(statement.get("Action")):
                if action == "*" or action.lower().startswith(f"{service}:"):
                    for resource in _listed(statement.get("Resource")):
                        yield _Grant(action, resource) if resource.startswith(("arn:", "*")) else None


def _policies(template: Template) -> Iterator[Any]:
    """Yields the function's policies: a dict for a policy document or a SAM policy template.

    Anything else stands for permissions that cannot be read here, such as the ARN of a role defined elsewhere.
    """
    arn = template.function("Role")
    # SAM ignores Policies on a function that has a Role.
    if arn is None:
        attached, name = _listed(template.function("Policies")), template.name("JobsFunctionRole")
        if template.ids("AWS::Serverless::Connector"):
            yield None
    elif role := next((role for role in template.ids("AWS::IAM::Role") if template.arn(role) == arn), None):
        attached, name = template.get(role, "ManagedPolicyArns", default=[]), template.name(role)
        yield from (policy["PolicyDocument"] for policy in template.get(role, "Policies", default=[]))
    else:
        yield arn
        yield from (template.get(one, "PolicyDocument") for one in ("JobsPolicy", "JobsAppPolicy") if template.has(one))
        return
    kinds = ("Policy", "ManagedPolicy", "RolePolicy")
    own = {template.name(policy): policy for kind in kinds for policy in template.ids(f"AWS::IAM::{kind}")}
    for policy in attached:
        yield template.get(own[policy], "PolicyDocument") if isinstance(policy, str) and policy in own else policy
    for policy in own.values():
        if name in _listed(template.get(policy, "Roles") or template.get(policy, "RoleName")):
            yield template.get(policy, "PolicyDocument")


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def run_checks(path: Path, parameters: Mapping[str, str], now: datetime) -> AppReport:
    report = AppReport()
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
    report.problems += bundle_problems(Path(os.path.relpath(template.code())), imported)
    check_code(template, settings.app, imported, report)
    report.problems += template_problems(imported.app, imported.emails)
    report.problems += _owned_lists(document)
    report.problems += limit_problems(template, document)
    report.notes += _function_notes(template)
    report.problems += _unset(imported.app, variables)
    check_grants(template, settings, imported.app, variables, report)
    check_databases(template, document, imported.app, report)
    check_schedules(template, imported, now, report)
    return report


def _stale(plan: SyncPlan) -> Iterator[str]:
    files = [*([plan.path] if plan.edits else []), *(file for file, _ in plan.stale_files())]
    if files:
        option = "" if plan.path == Path("template.yaml") else f" --template {shlex.quote(str(plan.path))}"
        yield f"Out of step with the app and its jobs: {', '.join(map(str, files))}. Run: eachturn sync{option}"


def _owned_lists(document: Node) -> Iterator[str]:
    for name, resource in document["Resources"].items():
        is_kept = all(str(at(resource, f"{on}Policy")).startswith("Retain") for on in ("Deletion", "UpdateReplace"))
        if at(resource, "Type") == "AWS::SES::ContactList" and not is_kept:
            yield (
                f"{name} is the account's one contact list, and deleting this stack would erase every opt-out. Give it "
                "`DeletionPolicy: Retain` and `UpdateReplacePolicy: Retain`, deploy, and take it out of the template."
            )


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
    timeout = int(template.function("Timeout", default=3))
    for queue in {"TurnQueue"} & set(template.ids("AWS::SQS::Queue")):
        if (hidden := int(template.get(queue, "VisibilityTimeout", default=30))) < timeout:
            yield f"{queue}'s VisibilityTimeout is {hidden}, under the function's Timeout. Make it {timeout} or more."


def _function_notes(template: Template) -> Iterator[str]:
    if template.function("Role") and template.function("Policies"):
        yield "SAM ignores JobsFunction's Policies, since it has a Role. Move them to an AWS::IAM::Policy on that role."
    if template.parameter(SCHEDULE_NAMES) == "plain":
        yield (
            "The schedules have plain names, which only one stack in an account and region can hold. "
            f"Deploy any other stack of this app with {SCHEDULE_NAMES}=unique."
        )


def _unset(app: App, variables: Mapping[str, str]) -> Iterator[str]:
    for group, declarations in groups_of(app).items():
        for name, declared in declarations.items():
            for setting in vars(declared).values():
                if isinstance(setting, Env) and setting.default is None and setting.name not in variables:
                    yield (
                        f"The App's {group}[{name!r}] reads Env({setting.name!r}), which is not set. "
                        f"Add {setting.name} under JobsFunction's Environment."
                    )
