"""The environment variables, parameters and grants that follow from an App."""

import json
import re
from collections.abc import Collection, Iterator
from email.utils import parseaddr
from typing import Any

from eachturn._deploy.template_file import Node, at, of_function, pascal, sub
from eachturn._model.app import App, Env, groups_of
from eachturn.errors import SetupError

ADDRESS = r"AllowedPattern: '[^@\s<>,]+@[^@\s<>,]+'"

_KINDS_OF_PARAMETER = {
    "name": "Description: The name of a DynamoDB table",
    "sender": f"{ADDRESS}, Description: A sender verified in SES",
    "secret_id": "AllowedPattern: '[A-Za-z0-9/_+=.@-]+', Description: The name of a secret",
}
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
                        self._bind(setting, attribute, reserved)

    def grants(self) -> Iterator[Node]:
        tables = _distinct(self._table_arn(self._value(table.name)) for table in self._app.tables.values())
        if tables:
            yield grant("Tables", [f"dynamodb:{call}" for call in _TABLE_CALLS], tables)
            # Every index is granted, since a job may name one in `index=` that its Table does not list.
            yield grant("Indexes", ["dynamodb:Query", "dynamodb:Scan"], [sub("%s/index/*", arn) for arn in tables])
        if senders := _distinct(_address(self._value(email.sender)) for email in self._app.email.values()):
            sets = [arn("ses", "configuration-set/%s", name) for name in self.configuration_sets()]
            # The verified identity may be the address or any domain above it, so the condition does the narrowing.
            # SES asks for SendRawEmail on raw MIME, and may on mail with attachments.
            sending = grant("Email", ["ses:SendEmail", "ses:SendRawEmail"], [arn("ses", "identity/%s", "*"), *sets])
            yield sending | {"Condition": {"StringEquals": {"ses:FromAddress": senders}}}
        holders: list[Any] = [*self._app.stripe.values(), *self._app.http.values()]
        if secrets := _distinct(self._value(holder.secret_id) for holder in holders):
            yield grant("Secrets", ["secretsmanager:GetSecretValue"], list(map(self._secret_arn, secrets)))

    def configuration_sets(self) -> list[Any]:
        own = (self._value(email.configuration_set) for email in self._app.email.values())
        return _distinct(iter([{"Ref": "ConfigurationSet"}, *own]))

    def outputs(self) -> Node:
        names = (self._value(table.name) for table in self._app.tables.values())
        return {name["Ref"]: {"Value": name} for name in names if self._kind(name) in _TABLES}

    def _bind(self, setting: Env, attribute: str, reserved: Collection[str]) -> None:
        name = pascal(setting.name)
        if name in reserved or not name:
            raise SetupError(
                f"Env({setting.name!r}) cannot be set from {name!r}, a name that eachturn uses for itself. "
                f"Rename the variable, or set {setting.name} under JobsFunction's Environment."
            )
        is_declared = any(at(self._own, section, name) for section in ("Parameters", "Resources"))
        if not is_declared and setting.default is None:
            details = ", ".join(filter(None, ["Type: String", _KINDS_OF_PARAMETER.get(attribute)]))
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

    def _secret_arn(self, secret: Any) -> Any:
        if self._kind(secret) == "AWS::SecretsManager::Secret" or self._is_arn(secret):
            return secret
        # Secrets Manager ends each ARN with six random characters.
        return arn("secretsmanager", "secret:%s-??????", secret)

    def _is_arn(self, value: Any) -> bool:
        """Whether the value is an ARN. A parameter or an import is judged by its name and its default."""
        if isinstance(value, str):
            return value.startswith("arn:")
        default = at(self._own, "Parameters", at(value, "Ref"), "Default")
        return re.search(r'"arn:|(Arn|ARN|[-_:]arn)[}"]', json.dumps([value, default])) is not None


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
