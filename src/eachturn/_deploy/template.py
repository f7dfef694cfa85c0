"""Reads a SAM template and resolves its intrinsic functions, as a deploy would."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from eachturn._deploy import intrinsics, references
from eachturn._deploy.parameters import broken_constraint, value_of
from eachturn._deploy.references import ACCOUNT, REGION, STACK_NAME
from eachturn._deploy.template_expansion import expand
from eachturn._deploy.template_file import as_text, load

__all__ = ["ACCOUNT", "REGION", "STACK_NAME", "Template", "as_text"]

NO_VALUE = object()

_PSEUDO_PARAMETERS = {
    "AWS::AccountId": ACCOUNT,
    "AWS::NotificationARNs": [],
    "AWS::NoValue": NO_VALUE,
    "AWS::Partition": "aws",
    "AWS::Region": REGION,
    "AWS::StackId": f"arn:aws:cloudformation:{REGION}:{ACCOUNT}:stack/{STACK_NAME}/{UUID(int=0)}",
    "AWS::StackName": STACK_NAME,
    "AWS::URLSuffix": "amazonaws.com",
}
_MADE_BY_SAM = {"ServerlessRestApi": "AWS::ApiGateway::RestApi", "ServerlessHttpApi": "AWS::ApiGatewayV2::Api"}


class Template:
    def __init__(self, path: Path, parameters: Mapping[str, object], document: Any = None) -> None:
        """`document` stands in for the file's content."""
        if not path.is_file():
            raise FileNotFoundError(
                f"There is no template at {path.absolute()}. Name yours, as in "
                '`@pytest.mark.stack(template="infra/jobs.yaml")` or `Stack("infra/jobs.yaml")`.'
            )
        self._path = path
        self._document = document or load(path)
        declared = self._document.get("Parameters", {})
        if unknown := sorted(parameters.keys() - declared.keys()):
            raise ValueError(f"{path} has no parameter {unknown[0]!r}. Choose from: {', '.join(declared)}.")
        values = {name: value_of(name, declared[name], parameters.get(name)) for name in declared}
        self._parameters: dict[str, Any] = _PSEUDO_PARAMETERS | values
        self.refused_parameters = [
            f"A deploy would refuse {values[name]!r} for the parameter {name}, which has `{broken}`. Change it."
            for name in declared
            if name in parameters or "Default" in declared[name]
            if (broken := broken_constraint(declared[name], values[name]))
        ]
        self._resources: dict[str, Any] = {}
        self._document = dict(self._document)
        for section in ("Mappings", "Conditions", "Globals", "Resources", "Outputs"):
            self._document[section] = expand(self._document.get(section) or {}, path.parent, self._resolve)
        self._resources = self._document["Resources"]

    def ids(self, kind: str) -> list[str]:
        """The logical ids of the resources of one type whose conditions hold."""
        return [
            logical_id
            for logical_id, resource in self._resources.items()
            if resource["Type"] == kind and ("Condition" not in resource or self._holds(resource["Condition"]))
        ]

    def has(self, logical_id: str) -> bool:
        return logical_id in self._resources

    def parameter(self, name: str) -> Any:
        return self._parameters.get(name)

    def outputs(self) -> dict[str, str]:
        """Those that can be worked out here."""
        found = {}
        for name, output in self._document["Outputs"].items():
            with suppress(ValueError):
                if "Condition" not in output or self._holds(output["Condition"]):
                    found[name] = as_text(self._resolve(output["Value"]))
        return found

    def schedules(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """The schedules that invoke JobsFunction, by logical id or event name, each as Scheduler's API has it."""
        for name in self.function_events("ScheduleV2"):
            properties = self.function("Events", name, "Properties")
            yield name, properties | {"Target": {"Input": properties.get("Input")}}
        for name in self.ids("AWS::Scheduler::Schedule"):
            if f"{self.get(name, 'Target', 'Arn')}:".startswith(f"{self.arn('JobsFunction')}:"):
                yield name, self.get(name)

    def function_events(self, kind: str) -> list[str]:
        events = self._properties("JobsFunction").get("Events") or {}
        return [name for name in events if self.function("Events", name, "Type") == kind]

    def get(self, logical_id: str, *path: str, default: Any = None) -> Any:
        """One property of a resource, resolved."""
        return self._dig(self._properties(logical_id), path, default)

    def function(self, *path: str, default: Any = None) -> Any:
        """One property of JobsFunction, with the template's globals under it."""
        shared = self._document["Globals"].get("Function", {})
        return self._dig(self._merged(shared, self._properties("JobsFunction")), path, default)

    def variables(self) -> dict[str, str]:
        """JobsFunction's environment, without the variables that are blank."""
        given = self.function("Environment", "Variables", default={})
        return {name: text for name, value in given.items() if value is not None and (text := as_text(value).strip())}

    def code(self) -> Path:
        """The folder that Lambda would import from."""
        uri = self.function("CodeUri")
        return (self._path.parent / (uri if isinstance(uri, str) else "")).resolve()

    def name(self, logical_id: str) -> str:
        given = (self.get(logical_id, key) for key in references.name_properties(self._kind(logical_id)))
        return as_text(next(filter(None, given), f"{STACK_NAME}-{logical_id}"))

    def arn(self, logical_id: str) -> str:
        return references.arn_of(self._kind(logical_id), self.name(logical_id))

    def ref(self, name: str) -> Any:
        if name in self._parameters:
            return self._parameters[name]
        function, _, part = name.partition(".")
        if part in ("Alias", "Version"):
            return f"{self.arn(function)}:{self.get(function, 'AutoPublishAlias') if part == 'Alias' else 1}"
        self._require_made(name)
        return references.ref_of(self._kind(name), self.name(name))

    def _resource(self, logical_id: str) -> Any:
        if logical_id in self._resources:
            return self._resources[logical_id]
        if logical_id in _MADE_BY_SAM:
            return {"Type": _MADE_BY_SAM[logical_id]}
        if logical_id.removesuffix("Role") in self.ids("AWS::Serverless::Function"):
            return {"Type": "AWS::IAM::Role"}
        raise ValueError(f"{self._path} has no resource or parameter named {logical_id!r}. Declare it there.")

    def _kind(self, logical_id: str) -> str:
        return str(self._resource(logical_id)["Type"])

    def _properties(self, logical_id: str) -> Any:
        return self._resource(logical_id).get("Properties") or {}

    def _require_made(self, logical_id: str) -> None:
        if (condition := self._resource(logical_id).get("Condition")) and not self._holds(condition):
            raise ValueError(
                f"{self._path} refers to {logical_id}, which is not made because {condition} is false. "
                f"Put the reference in `!If [{condition}, ...]`."
            )

    def _merged(self, shared: Any, own: Any) -> Any:
        """As SAM lays a function over Globals: maps merge, lists join, and anything else replaces."""
        if isinstance(shared, list) and isinstance(own, list):
            return shared + own
        if not all(isinstance(node, dict) and not _function_in(node) for node in (shared, own)):
            return own
        return shared | {key: self._merged(shared.get(key), value) for key, value in own.items()}

    def _dig(self, node: Any, path: tuple[str, ...], default: Any) -> Any:
        for key in path:
            node = self._resolve(node) if _function_in(node) else node
            node = node.get(key, NO_VALUE) if isinstance(node, dict) else NO_VALUE
        value = self._resolve(node)
        return default if value is NO_VALUE else value

    def _holds(self, named: Any) -> bool:
        condition = self._resolve(named)
        if condition not in self._document["Conditions"]:
            raise ValueError(f"{self._path} has no condition named {condition!r}. Declare it under Conditions.")
        return intrinsics.is_true(self._resolve(self._document["Conditions"][condition]))

    def _attribute(self, logical_id: str, *names: str) -> Any:
        self._require_made(logical_id)
        kind, attribute = self._kind(logical_id), ".".join(names)
        if kind == "AWS::SSM::Parameter" and attribute in ("Type", "Value"):
            return self.get(logical_id, attribute)
        return references.attribute_of(kind, self.name(logical_id), attribute)

    def _substitute(self, text: str, variables: Mapping[str, Any]) -> str:
        def fill(found: re.Match[str]) -> str:
            if found[1].startswith("!"):
                return f"${{{found[1][1:]}}}"
            name = found[1].strip()
            is_attribute = "." in name and not name.endswith((".Alias", ".Version"))
            value = self._resolve(variables.get(name, {"Fn::GetAtt" if is_attribute else "Ref": name}))
            if isinstance(value, list):
                raise ValueError(f"{self._path} puts the list {name} in a Fn::Sub. Make it text with Fn::Join.")
            return "" if value is NO_VALUE else as_text(value)

        return re.sub(r"\$\{([^}]+)\}", fill, text)

    def _resolve(self, node: Any) -> Any:
        if isinstance(node, list):
            return [value for value in map(self._resolve, node) if value is not NO_VALUE]
        if not isinstance(node, dict):
            return node
        function = _function_in(node)
        if function is None:
            return {key: value for key, item in node.items() if (value := self._resolve(item)) is not NO_VALUE}
        match function, node[function]:
            case "Ref", name:
                return self.ref(self._resolve(name))
            case "Condition", name:
                return self._holds(name)
            case "Fn::GetAtt", target:
                target = self._resolve(target)
                return self._attribute(*(target.split(".") if isinstance(target, str) else target))
            case "Fn::Sub", str(text):
                return self._substitute(text, {})
            case "Fn::Sub", [text, variables]:
                return self._substitute(self._resolve(text), variables)
            case "Fn::If", [condition, then, otherwise]:
                return self._resolve(then if self._holds(condition) else otherwise)
            case "Fn::Select", [index, [*members]]:
                # A member that is AWS::NoValue keeps its place.
                argument = [self._resolve(index), [self._resolve(member) for member in members]]
            case "Fn::FindInMap", [*keys, {"DefaultValue": default}]:
                argument = [*self._resolve(keys), {"DefaultValue": self._resolve(default)}]
            case _, given:
                argument = self._resolve(given)
        try:
            return intrinsics.apply(function, argument, self._document["Mappings"])
        except ValueError as error:
            raise ValueError(f"{self._path} uses {function}, which cannot be resolved: {error}.") from None


def _function_in(node: Any) -> str | None:
    """The intrinsic function that the node calls, if it is a call."""
    if not isinstance(node, dict):
        return None
    if len(node) == 1 and (key := next(iter(node))) in ("Ref", "Condition"):
        return str(key)
    return next((key for key in node if str(key).startswith("Fn::")), None)
