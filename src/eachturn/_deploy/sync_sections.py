"""Works out the resources, variables, conditions and outputs that a stack needs and its template does not declare.

That includes the environment variables, parameters and grants that follow from an App.
"""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from email.utils import parseaddr
from pathlib import Path
from typing import Any

from eachturn._deploy.template_file import Node, at, load, long_form, of_function, pascal, references, replaced, sub
from eachturn._model.app import App, Bucket, Env, Postgres, groups_of
from eachturn._model.firings import BEFORE_THE_STACK
from eachturn._model.jobs import Declaration, followers_setting
from eachturn._model.schedules import DECLARED, Schedule, fire_input, named
from eachturn.errors import SetupError

ADDRESS = r"AllowedPattern: '[^@\s<>,]+@[^@\s<>,]+'"

_KINDS_OF_PARAMETER = {
    "name": "Description: The name of a table",
    "bucket": "Description: The name of an S3 bucket",
    "sender": f"{ADDRESS}, Description: A sender verified in SES",
    "contact_list": "Description: The name of the account's contact list in SES",
    "topic": "Description: A topic of the contact list",
    "secret_id": "AllowedPattern: '[A-Za-z0-9/_+=.@!-]+', Description: The name of a secret",
    "secret_arn": "AllowedPattern: 'arn:.+', Description: The whole ARN of a secret",
    "url": "NoEcho: true, Description: The URL of a database",
}
_SECRETS = ("AWS::SecretsManager::Secret", "AWS::SecretsManager::SecretTargetAttachment")
_TABLES = ("AWS::DynamoDB::Table", "AWS::DynamoDB::GlobalTable", "AWS::Serverless::SimpleTable")
_TABLE_CALLS = ("DescribeTable", "GetItem", "BatchGetItem", "Query", "Scan", "PutItem", "UpdateItem", "DeleteItem")


class Connections:
    """`Env("MY_TABLE")` is set from the resource or parameter `MyTable`, unless the template already sets it."""

    def __init__(self, app: App, own: Node, reserved: Collection[str]) -> None:
        self._app, self._own = app, own
        self.variables: Node = {}
        # The YAML that declares each parameter which the template lacks.
        self.parameters: dict[str, str] = {}
        for group in groups_of(app).values():
            for declared in group.values():
                for attribute, setting in vars(declared).items():
                    if isinstance(setting, Env) and self._given(setting) is None:
                        self._bind(setting, "bucket" if isinstance(declared, Bucket) else attribute, reserved)

    def grants(self) -> Iterator[Node]:
        if tables := _distinct(map(self._table_arn, self._dynamodb_tables())):
            yield grant("Tables", [f"dynamodb:{call}" for call in _TABLE_CALLS], tables)
            # Every index is granted, since a job may name one in `index=` that its Table does not list.
            yield grant("Indexes", ["dynamodb:Query", "dynamodb:Scan"], [sub("%s/index/*", arn) for arn in tables])
        if senders := _distinct(_address(self._value(email.sender)) for email in self._app.email.values()):
            sets = [arn("ses", "configuration-set/%s", name) for name in self.configuration_sets()]
            sets += [arn("ses", "contact-list/%s", name) for name in _distinct(one[1] for one in self.contact_lists())]
            # The verified identity may be the address or any domain above it, so the condition does the narrowing.
            # SES asks for SendRawEmail on raw MIME, and may on mail with attachments.
            sending = grant("Email", ["ses:SendEmail", "ses:SendRawEmail"], [arn("ses", "identity/%s", "*"), *sets])
            yield sending | {"Condition": {"StringEquals": {"ses:FromAddress": senders}}}
        holders: list[Any] = [*self._app.stripe.values(), *self._app.http.values(), *self._app.databases.values()]
        if secrets := _distinct(self._value(holder.secret_id) for holder in holders):
            yield grant("Secrets", ["secretsmanager:GetSecretValue"], list(map(self._secret_arn, secrets)))
        if users := _distinct(self._user_arn(database) for database in self._app.databases.values() if database.iam):
            yield grant("Databases", ["rds-db:connect"], users)
        if files := _distinct(map(self._files_arn, self._app.buckets.values())):
            # After a lost answer, the object's metadata shows whether the write arrived. Reading that takes GetObject.
            yield grant("Files", ["s3:PutObject", "s3:GetObject"], files)

    def configuration_sets(self) -> list[Any]:
        own = (self._value(email.configuration_set) for email in self._app.email.values())
        return _distinct(iter([{"Ref": "ConfigurationSet"}, *own]))

    def contact_lists(self) -> list[list[Any]]:
        """The sender, the list and the topic of each connection that has a list."""
        return [
            [_address(self._value(email.sender)), name, self._value(email.topic) or ""]
            for email in self._app.email.values()
            if (name := self._value(email.contact_list))
        ]

    def outputs(self) -> Node:
        return {name["Ref"]: {"Value": name} for name in self._dynamodb_tables() if self._kind(name) in _TABLES}

    def _dynamodb_tables(self) -> list[Any]:
        return [self._value(table.name) for table in self._app.tables.values() if table.database is None]

    def _bind(self, setting: Env, attribute: str, reserved: Collection[str]) -> None:
        name = pascal(setting.name)
        if name in reserved or not name:
            raise SetupError(
                f"Env({setting.name!r}) cannot be set from {name!r}, a name that eachturn uses for itself. "
                f"Rename the variable, or set {setting.name} under JobsFunction's Environment."
            )
        is_declared = any(at(self._own, section, name) for section in ("Parameters", "Resources"))
        if not is_declared and setting.default is None:
            kind = "secret_arn" if attribute == "secret_id" and self._is_arn({"Ref": name}) else attribute
            details = ", ".join(filter(None, ["Type: String", _KINDS_OF_PARAMETER.get(kind)]))
            self.parameters.setdefault(name, f"{{{details}}}")
        if is_declared or setting.default is None:
            self.variables[setting.name] = {"Ref": name}

    def _given(self, setting: Env) -> Any:
        return of_function(self._own, "Environment", "Variables", setting.name)

    def _value(self, setting: str | Env | None) -> Any:
        if not isinstance(setting, Env):
            return setting
        return self._given(setting) or self.variables.get(setting.name) or setting.default

    def _kind(self, value: Any) -> Any:
        return at(self._own, "Resources", at(value, "Ref"), "Type")

    def _table_arn(self, name: Any) -> Any:
        if self._kind(name) in _TABLES:
            return {"Fn::GetAtt": [name["Ref"], "Arn"]}
        return name if not name or self._is_arn(name) else arn("dynamodb", "table/%s", name)

    def _files_arn(self, bucket: Bucket) -> Node | None:
        name = self._value(bucket.name)
        return sub(f"arn:${{AWS::Partition}}:s3:::%s/{bucket.prefix}*", name) if name else None

    def _secret_arn(self, secret: Any) -> Any:
        if self._kind(secret) in _SECRETS or self._is_arn(secret):
            return secret
        # Secrets Manager ends each ARN with six random characters.
        return arn("secretsmanager", "secret:%s-??????", secret)

    def _user_arn(self, database: Postgres) -> Node:
        """The database user that IAM lets the function log in as.

        IAM knows a server by an id that its host name does not give. So unless the host is the endpoint of one of the
        template's own servers, the grant is for that user on any server of the account and region.
        """
        logical_id, server = server_of(self._own, self._value(database.host))
        server_id = "*"
        if at(server, "Type") == "AWS::RDS::DBCluster":
            server_id = f"${{{logical_id}.DBClusterResourceId}}"
        elif at(server, "Type") == "AWS::RDS::DBInstance" and not at(server, "Properties", "DBClusterIdentifier"):
            server_id = f"${{{logical_id}.DbiResourceId}}"
        return arn("rds-db", f"dbuser:{server_id}/%s", self._value(database.user))

    def _is_arn(self, value: Any) -> bool:
        """Whether the value is an ARN. A parameter or an import is judged by its name and its default."""
        if isinstance(value, str):
            return value.startswith("arn:")
        default = at(self._own, "Parameters", at(value, "Ref"), "Default")
        return re.search(r'"arn:|(Arn|ARN|[-_:]arn)[}"]', json.dumps([value, default])) is not None


def server_of(document: Node, host: Any) -> tuple[str | None, Node | None]:
    """The logical id and the resource that `host` is a `!GetAtt` of, or None for each."""
    logical_id = (at(host, "Fn::GetAtt") or [None])[0]
    return logical_id, at(document, "Resources", logical_id)


def grant(sid: str, actions: list[str], resources: list[Any]) -> Node:
    return {"Sid": sid, "Effect": "Allow", "Action": actions, "Resource": resources}


def arn(service: str, pattern: str, value: Any) -> Node:
    return sub(f"arn:${{AWS::Partition}}:{service}:${{AWS::Region}}:${{AWS::AccountId}}:{pattern}", value)


def _address(sender: Any) -> Any:
    """The sender's address without its display name, which is what IAM compares."""
    match sender:
        case str():
            return parseaddr(sender)[1]
        case {"Fn::Sub": str(text)} if found := re.search("<(.+)>", text):
            return {"Fn::Sub": found[1]}
    return sender


def _distinct(values: Iterator[Any]) -> list[Any]:
    return list({json.dumps(value): value for value in values if value}.values())


_ENGINE = Path(__file__).with_name("engine.yaml")
# SAM makes resources for each of a function's Events, named with the event's id and one of these suffixes.
_MADE_FOR_AN_EVENT = ("", "Role", "Permission")
# A template with this parameter set to `plain` names its schedules without the stack.
SCHEDULE_NAMES = "ScheduleNames"
_ROLES = ("JobsRole", "JobsFunctionSweepRole", "SchedulerRole")
_NETWORK_CALLS = (
    "CreateNetworkInterface",
    "DescribeNetworkInterfaces",
    "DescribeSubnets",
    "DeleteNetworkInterface",
    "AssignPrivateIpAddresses",
    "UnassignPrivateIpAddresses",
)
_DELIVERIES = {
    "SQS": "sqs:SendMessage",
    "SNS": "sns:Publish",
    "Lambda": "lambda:InvokeFunction",
    "EventBridge": "events:PutEvents",
}
# The resources that can send to a queue, or use a group or a configuration set, for work of their own.
_WORKERS = ("AWS::Serverless::Function", "AWS::Lambda::Function", "AWS::SQS::Queue")


def with_the_stack(name: str) -> Node:
    """A schedule's Name, made unique by eight digits of the stack's id. The stack's name could be too long.

    CloudFormation knows a schedule by its Name alone, without its group, and lets only one stack hold a name.
    """
    stack_uuid = {"Fn::Select": [2, {"Fn::Split": ["/", {"Ref": "AWS::StackId"}]}]}
    return {"Fn::Join": [BEFORE_THE_STACK, [name, {"Fn::Select": [0, {"Fn::Split": ["-", stack_uuid]}]}]]}


class Sections:
    def __init__(
        self, own: Node, package: str, app: App, jobs: Mapping[str, Declaration], *, before_eachturn: Node
    ) -> None:
        """`before_eachturn` is the template as it was if this is its first sync, and is otherwise empty."""
        self._own = own = long_form(own)
        self._has_alias = of_function(own, "AutoPublishAlias") is not None
        self._target = {"Ref": "JobsFunction.Alias"} if self._has_alias else {"Fn::GetAtt": ["JobsFunction", "Arn"]}
        engine = replaced(long_form(load(_ENGINE)), {"Ref": "JobsTarget"}, self._target)
        _refuse_clashes(own, engine, before_eachturn)
        self._connections = Connections(app, own, engine["Resources"])
        self.parameters = self._connections.parameters
        self.conditions: Node = {}
        self.resources: Node = engine["Resources"]
        self.outputs: Node = engine["Outputs"] | self._connections.outputs()
        self.variables: Node = {"EACHTURN_APP": package} | engine["Variables"] | self._connections.variables
        if followers := followers_setting(jobs):
            self.variables["EACHTURN_FOLLOWERS"] = followers
        if app.databases:
            self.variables["EACHTURN_DATABASES"] = ",".join(app.databases)
        if lists := self._connections.contact_lists():
            # For `doctor`, which cannot import the app.
            self.variables["EACHTURN_CONTACT_LISTS"] = {"Fn::Join": ["|", [part for one in lists for part in one]]}
            self._properties("ConfigurationSetEvents")["EventDestination"]["MatchingEventTypes"].append("subscription")
        if app.keep_runs_days:
            _require_expiry(at(own, "Resources", "RunsTable"))
            self._properties("RunsTable")["TimeToLiveSpecification"] = {"AttributeName": "expires", "Enabled": True}
            self.variables["EACHTURN_KEEP_RUNS_DAYS"] = str(app.keep_runs_days)
        if app.publish_notices:
            self.variables["EACHTURN_NOTICE_TOPIC"] = topic = {"Ref": "AlarmTopic"}
            engine["Grants"].append(grant("PublishNotices", ["sns:Publish"], [topic]))
        self._wire_the_function()
        self._bound_the_roles()
        for_lambda = list(_grants_for_lambda(own))
        self._grant([self._logging(), *engine["Grants"], *for_lambda], list(self._connections.grants()))
        # Lambda checks these grants as it creates the function, so a role of the user's must have them by then.
        must_wait = for_lambda and "JobsPolicy" in self.resources and of_function(own, "Role")
        self.function_waits_for = "JobsPolicy" if must_wait else None
        for job, declaration in sorted(jobs.items()):
            for name, schedule in named(job, declaration.schedules).items():
                self._schedule(job, name, schedule)
        self._leave_out_what_is_declared()

    def _properties(self, logical_id: str) -> Any:
        return self.resources[logical_id]["Properties"]

    def _wire_the_function(self) -> None:
        tags = self._properties("JobsFunctionEmailEvents")["EventPattern"]["detail"]["mail"]["tags"]
        tags["ses:configuration-set"] = self._connections.configuration_sets()
        if self._has_alias:
            self._properties("JobsFunctionNudges")["FunctionName"] = self._target
            self._properties("JobsFunctionEmailEventsPermission")["FunctionName"] = self._target
            alias = {"Fn::Select": [7, {"Fn::Split": [":", self._target]}]}
            self._properties("JobsFunctionEventInvokeConfig")["Qualifier"] = alias

    def _bound_the_roles(self) -> None:
        """Applies the function's PermissionsBoundary and RolePath, which SAM applies only to a role that it makes."""
        if boundary := of_function(self._own, "PermissionsBoundary"):
            for role in _ROLES:
                self._properties(role)["PermissionsBoundary"] = boundary
        if path := of_function(self._own, "RolePath"):
            self._properties("JobsRole")["Path"] = path

    def _logging(self) -> Node:
        """Returns the grant to write logs. If the user supplies the log group, that replaces JobsLogGroup."""
        group = of_function(self._own, "LoggingConfig", "LogGroup")
        if group == {"Ref": "JobsLogGroup"}:
            resource: Node = {"Fn::GetAtt": ["JobsLogGroup", "Arn"]}
        else:
            resource = arn("logs", "log-group:%s:*", group)
            del self.resources["JobsLogGroup"]
            self.outputs["JobsLogGroupName"] = {"Value": group}
            for policy in ("ReaderPolicy", "OperatorPolicy"):
                statements = self._properties(policy)["PolicyDocument"]["Statement"]
                statements[:] = [
                    one | {"Resource": resource} if one["Sid"] == "ReadLogs" else one for one in statements
                ]
            self.resources["SilentSweepAlarm"] = _without_the_log_group(self.resources["SilentSweepAlarm"])
        return grant("Logs", ["logs:CreateLogStream", "logs:PutLogEvents"], [resource])

    def _grant(self, engine: list[Node], app: list[Node]) -> None:
        """Puts the grants in JobsRole. If the user supplies the role, they go in policies that are attached to it."""
        role = of_function(self._own, "Role") or {"Fn::GetAtt": ["JobsFunctionRole", "Arn"]}
        role_id = (at(role, "Fn::GetAtt") or [None])[0]
        if role_id == "JobsRole" and not at(self._own, "Resources", role_id):
            app = [] if at(self._own, "Resources", "JobsAppPolicy") else app
            self._properties("JobsRole")["Policies"] = [
                {"PolicyName": name, "PolicyDocument": _document(statements)}
                for name, statements in {"eachturn": engine, "app": app}.items()
                if statements
            ]
            return
        del self.resources["JobsRole"]
        is_here = role_id == "JobsFunctionRole" or at(self._own, "Resources", role_id, "Type") == "AWS::IAM::Role"
        # These are managed policies, because all of a role's inline policies share one size limit.
        for logical_id, statements in {"JobsPolicy": engine, "JobsAppPolicy": app}.items():
            if statements:
                roles = [{"Ref": role_id} if is_here else _role_name(role)]
                properties = {"Roles": roles, "PolicyDocument": _document(statements)}
                self.resources[logical_id] = {"Type": "AWS::IAM::ManagedPolicy", "Properties": properties}
        # Lambda checks the role's grants when it creates these two, so they must wait for the policy.
        for logical_id in ("JobsFunctionNudges", "JobsFunctionEventInvokeConfig"):
            self.resources[logical_id]["DependsOn"] = "JobsPolicy"

    def _schedule(self, job: str, name: str, schedule: Schedule) -> None:
        # The digest keeps apart names that differ only in their punctuation.
        self.resources[f"{pascal(name)}Schedule{_digest(name)}"] = {
            "Type": "AWS::Scheduler::Schedule",
            "Properties": {
                "Name": self._name(name),
                "GroupName": {"Ref": "ScheduleGroup"},
                "Description": DECLARED,
                "ScheduleExpression": schedule.aws_expression,
                "ScheduleExpressionTimezone": schedule.tz,
                "FlexibleTimeWindow": {"Mode": "OFF"},
                "State": self._state(schedule),
                "Target": {
                    "Arn": self._target,
                    "RoleArn": {"Fn::GetAtt": ["SchedulerRole", "Arn"]},
                    "Input": fire_input(job, schedule.data),
                },
            },
        }

    def _name(self, name: str) -> Node:
        if not at(self._own, "Parameters", SCHEDULE_NAMES):
            return with_the_stack(name)
        self.conditions["ScheduleNamesArePlain"] = {"Fn::Equals": [{"Ref": SCHEDULE_NAMES}, "plain"]}
        return {"Fn::If": ["ScheduleNamesArePlain", name, with_the_stack(name)]}

    def _state(self, schedule: Schedule) -> Any:
        if isinstance(schedule.enabled, bool):
            return "ENABLED" if schedule.enabled else "DISABLED"
        state: Any = "DISABLED"
        for stage in sorted(set(schedule.enabled)):
            condition = f"StageIs{pascal(stage)}{_digest(stage)}"
            self.conditions[condition] = {"Fn::Equals": [{"Ref": "Stage"}, stage]}
            state = {"Fn::If": [condition, "ENABLED", state]}
        return state

    def _leave_out_what_is_declared(self) -> None:
        own = self._own
        events = of_function(own, "Events") or ()
        made_by_sam = [f"JobsFunction{event}{part}" for event in events for part in _MADE_FOR_AN_EVENT]
        made_by_sam += ["JobsFunctionEventInvokeConfig"] * (of_function(own, "EventInvokeConfig") is not None)
        for section, declared in (
            (self.resources, [*own["Resources"], *made_by_sam]),
            (self.outputs, own.get("Outputs") or ()),
            (self.conditions, own.get("Conditions") or ()),
            (self.variables, [name for name in self.variables if _is_set(own, name)]),
        ):
            for name in declared:
                section.pop(name, None)


def _is_set(own: Node, variable: str) -> bool:
    return of_function(own, "Environment", "Variables", variable) is not None


def _grants_for_lambda(own: Node) -> Iterator[Node]:
    """The grants that the function's own properties call for. SAM adds them only to a role that it makes."""
    if of_function(own, "VpcConfig"):
        yield grant("Network", [f"ec2:{call}" for call in _NETWORK_CALLS], ["*"])
    if of_function(own, "Tracing") not in (None, "Disabled"):
        yield grant("Traces", ["xray:PutTraceSegments", "xray:PutTelemetryRecords"], ["*"])
    targets = {"FunctionDeadLetters": of_function(own, "DeadLetterQueue")}
    for outcome in ("OnSuccess", "OnFailure"):
        targets[outcome] = of_function(own, "EventInvokeConfig", "DestinationConfig", outcome)
    for sid, target in targets.items():
        action, where = _DELIVERIES.get(str(at(target, "Type"))), at(target, "TargetArn") or at(target, "Destination")
        if action and where and where != {"Fn::GetAtt": ["DeadLetterQueue", "Arn"]}:
            yield grant(sid, [action], [where])


def _why_not_ours(name: str, own: Node, engine: Node, before_eachturn: Node) -> str | None:
    """Why the template's resource of this name cannot be taken for a changed copy of eachturn's, or None if it can."""
    theirs, ours = own["Resources"][name], engine["Resources"][name]
    if at(theirs, "Metadata", "eachturn") is True:
        return None
    if before_eachturn and name not in references(at(before_eachturn, "Resources", "JobsFunction")):
        return "it was there before eachturn"
    links = {one for one in references(ours) if "::" not in one}
    if links:
        return None if links & set(references(theirs)) else f"it does not refer to {' or '.join(sorted(links))}"
    # A table's keys have already shown whose it is.
    for other, resource in () if at(ours, "Properties", "KeySchema") else own["Resources"].items():
        is_worker = at(resource, "Type") in _WORKERS and other not in ("JobsFunction", "TurnQueue")
        if is_worker and name in references(resource):
            return f"{other} uses it"
    return None


def _refuse_clashes(own: Node, engine: Node, before_eachturn: Node) -> None:
    """Refuses a template that uses the name of one of eachturn's resources or outputs for something else."""
    for name, resource in engine["Resources"].items():
        theirs, keys = at(own, "Resources", name), at(resource, "Properties", "KeySchema")
        is_other = theirs and (theirs.get("Type") != resource["Type"] or at(theirs, "Properties", "KeySchema") != keys)
        if is_other or at(own, "Parameters", name):
            raise SetupError(
                f"The template's {name} is not the one that eachturn needs under that name. Rename it if it has not "
                "been deployed, or else give the jobs a stack of their own with eachturn init."
            )
        if theirs and (reason := _why_not_ours(name, own, engine, before_eachturn)):
            raise SetupError(
                f"The template's {name} has the name of one of eachturn's resources, but {reason}. If it is meant to "
                "replace eachturn's, give it `Metadata: {eachturn: true}`. If not, rename it if it has not been "
                "deployed, or else give the jobs a stack of their own with eachturn init."
            )
    for name, output in engine["Outputs"].items():
        if (theirs := at(own, "Outputs", name)) and theirs.get("Value") != output["Value"]:
            raise SetupError(f"eachturn finds the stack's parts by its outputs, and needs {name}. Rename yours.")


def _require_expiry(own_table: Node | None) -> None:
    if own_table and at(own_table, "Properties", "TimeToLiveSpecification", "AttributeName") != "expires":
        raise SetupError(
            "keep_runs_days would delete nothing, since the template declares RunsTable with no expiry. Give it "
            "`TimeToLiveSpecification: {AttributeName: expires, Enabled: true}`, or leave the table to sync."
        )


def _without_the_log_group(alarm: Node) -> Node:
    text = alarm["Properties"]["AlarmDescription"]["Fn::Sub"].replace("log group ${JobsLogGroup}", "function's logs.")
    return alarm | {"Properties": alarm["Properties"] | {"AlarmDescription": text}}


def _role_name(role: Any) -> Any:
    """The role's name, from its ARN. If the ARN is not a literal, this is right only for a role with no path."""
    if isinstance(role, str):
        return role.rpartition("/")[2]
    return {"Fn::Select": [1, {"Fn::Split": ["/", role]}]}


def _document(statements: list[Node]) -> Node:
    return {"Version": "2012-10-17", "Statement": statements}


def _digest(name: str) -> str:
    return hashlib.sha256(name.encode()).hexdigest()[:6].upper()
