"""Checks that the function's role may use each table. IAM conditions and Deny statements are ignored."""

from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from eachturn._deploy.checks.report import Report, nearest
from eachturn._deploy.template import Template
from eachturn._model.app import App
from eachturn.settings import Settings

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


def check_grants(template: Template, settings: Settings, app: App, variables: dict[str, str], report: Report) -> None:
    found = list(_grants(template))
    grants = [grant for grant in found if grant]
    made = {template.name(table): table for table in template.ids("AWS::DynamoDB::Table")}

    def require(subject: str, table: str, index: str | None, *needs: tuple[str, ...]) -> None:
        """Reports the needs that the role does not meet. A need lists DynamoDB calls, any one of which is enough."""
        suffix = f"/index/{index}" if index else ""
        target = f"table/{table}{suffix}"
        lacking = [
            need[0] for need in needs if not any(g.allows(f"dynamodb:{c}", target) for g in grants for c in need)
        ]
        if not lacking:
            return
        arn = f"${{{made[table]}.Arn}}" if table in made else f"the ARN of {table}"
        said = f"{subject} has no grant of {', '.join(f'dynamodb:{call}' for call in lacking)} on {arn}{suffix}."
        if None in found:
            report.notes.append(f"{said} A role or policy from outside this template may give it.")
        else:
            report.problems.append(f"{said} Add that to the function's role.")

    require("RunsTable", settings.runs_table, None, ("GetItem",), ("PutItem",), ("Query",))
    require("RunsTable", settings.runs_table, "by-due", ("Query",))
    require("LogTable", settings.log_table, None, ("GetItem",), ("PutItem",), ("UpdateItem",), ("Query",))
    require("LogTable", settings.log_table, "by-run", ("Query",))
    for name, table in app.tables.items():
        actual = table.name if isinstance(table.name, str) else variables.get(table.name.name, table.name.default)
        if not actual:
            continue
        subject = f"The table {name!r}"
        require(subject, actual, None, ("DescribeTable",), ("Scan", "Query", "GetItem", *_WRITE))
        for index in table.indexes:
            if actual in made and index not in (held := _indexes(template, made[actual])):
                report.problems.append(
                    f"{subject} names the index {index!r}, which {made[actual]} lacks.{nearest(index, held)} "
                    "Add it there, or take it out of `indexes`."
                )
            else:
                require(subject, actual, index, ("Query",))


def is_granted(template: Template, action: str, target: str) -> bool | None:
    """None if only a role or policy from outside the template could grant it."""
    found = list(_grants(template, action.partition(":")[0]))
    return any(grant.allows(action, target) for grant in found if grant) or (None if None in found else False)


def _indexes(template: Template, table: str) -> list[str]:
    kinds = ("GlobalSecondaryIndexes", "LocalSecondaryIndexes")
    return [index["IndexName"] for kind in kinds for index in template.get(table, kind, default=[])]


def _grants(template: Template, service: str = "dynamodb") -> Iterator[_Grant | None]:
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
