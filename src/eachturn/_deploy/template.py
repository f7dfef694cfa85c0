"""Reads a SAM template and resolves its intrinsic functions, as a deploy would."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from uuid import UUID

from eachturn._deploy import intrinsics
from eachturn._deploy.intrinsics import ACCOUNT, REGION, STACK_NAME
from eachturn._deploy.template_file import FUNCTION, as_text, at, image_context, load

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
        """Reads the file at `path`, unless `document` gives its content. `parameters` override their defaults."""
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
        values = {name: _parameter_value(name, declared[name], parameters.get(name)) for name in declared}
        self._parameters: dict[str, Any] = _PSEUDO_PARAMETERS | values
        self.refused_parameters = [
            f"A deploy would refuse {values[name]!r} for the parameter {name}, which has `{broken}`. Change it."
            for name in declared
            if name in parameters or "Default" in declared[name]
            if (broken := _broken_constraint(declared[name], values[name]))
        ]
        self._resources: dict[str, Any] = {}
        self._document = dict(self._document)
        for section in ("Mappings", "Conditions", "Globals", "Resources", "Outputs"):
            self._document[section] = _expanded(self._document.get(section) or {}, path.parent, self.resolve)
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
        """The outputs, without those that cannot be resolved before a deploy."""
        found = {}
        for name, output in self._document["Outputs"].items():
            with suppress(ValueError):
                if "Condition" not in output or self._holds(output["Condition"]):
                    found[name] = as_text(self.resolve(output["Value"]))
        return found

    def schedules(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields the logical id or event name of each schedule that invokes JobsFunction, and its properties."""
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
        """One property of JobsFunction, resolved and merged with the template's Globals."""
        shared = self._document["Globals"].get("Function", {})
        return self._dig(self._merged(shared, self._properties("JobsFunction")), path, default)

    def variables(self) -> dict[str, str]:
        """JobsFunction's environment, without the variables that are blank."""
        given = self.function("Environment", "Variables", default={})
        return {name: text for name, value in given.items() if value is not None and (text := as_text(value).strip())}

    def code(self) -> Path:
        """The folder that Lambda would import from. For an image, it is the one in its context that holds the app."""
        if (context := image_context(self._document)) is None:
            uri = self.function("CodeUri")
            return (self._path.parent / (uri if isinstance(uri, str) else "")).resolve()
        top = (self._path.parent / context).resolve()
        app = self.variables().get("EACHTURN_APP", "").split(".")
        folders = (folder for depth in range(3) for folder in (sorted(top.glob("[!.]*/" * depth)) if depth else [top]))
        return next((folder for folder in folders if folder.joinpath(*app, "jobs").is_dir()), top)

    def has_own_build(self) -> bool:
        """Whether the function can get libraries from elsewhere than requirements.txt, such as a layer or an image."""
        method = at(self._document, *FUNCTION[:-1], "Metadata", "BuildMethod")
        return bool(method or image_context(self._document) or self.function("Layers"))

    def tables(self) -> list[str]:
        """The logical ids of the tables that have a KeySchema, which is all but SAM's SimpleTables."""
        return [*self.ids("AWS::DynamoDB::Table"), *self.ids("AWS::DynamoDB::GlobalTable")]

    def name(self, logical_id: str) -> str:
        given = (self.get(logical_id, key) for key in intrinsics.name_properties(self._kind(logical_id)))
        return as_text(next(filter(None, given), f"{STACK_NAME}-{logical_id}"))

    def arn(self, logical_id: str) -> str:
        return intrinsics.arn_of(self._kind(logical_id), self.name(logical_id))

    def ref(self, name: str) -> Any:
        if name in self._parameters:
            return self._parameters[name]
        function, _, part = name.partition(".")
        if part in ("Alias", "Version"):
            return f"{self.arn(function)}:{self.get(function, 'AutoPublishAlias') if part == 'Alias' else 1}"
        self._require_made(name)
        return intrinsics.ref_of(self._kind(name), self.name(name))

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
        """Merges a function's value with that in Globals as SAM does: maps merge, lists join, and others replace."""
        if isinstance(shared, list) and isinstance(own, list):
            return shared + own
        if not all(isinstance(node, dict) and not _function_in(node) for node in (shared, own)):
            return own
        return shared | {key: self._merged(shared.get(key), value) for key, value in own.items()}

    def _dig(self, node: Any, path: tuple[str, ...], default: Any) -> Any:
        for key in path:
            node = self.resolve(node) if _function_in(node) else node
            node = node.get(key, NO_VALUE) if isinstance(node, dict) else NO_VALUE
        value = self.resolve(node)
        return default if value is NO_VALUE else value

    def _holds(self, named: Any) -> bool:
        condition = self.resolve(named)
        if condition not in self._document["Conditions"]:
            raise ValueError(f"{self._path} has no condition named {condition!r}. Declare it under Conditions.")
        return intrinsics.is_true(self.resolve(self._document["Conditions"][condition]))

    def _attribute(self, logical_id: str, *names: str) -> Any:
        self._require_made(logical_id)
        kind, attribute = self._kind(logical_id), ".".join(names)
        if kind == "AWS::SSM::Parameter" and attribute in ("Type", "Value"):
            return self.get(logical_id, attribute)
        return intrinsics.attribute_of(kind, self.name(logical_id), attribute)

    def _substitute(self, text: str, variables: Mapping[str, Any]) -> str:
        def fill(found: re.Match[str]) -> str:
            if found[1].startswith("!"):
                return f"${{{found[1][1:]}}}"
            name = found[1].strip()
            is_attribute = "." in name and not name.endswith((".Alias", ".Version"))
            value = self.resolve(variables.get(name, {"Fn::GetAtt" if is_attribute else "Ref": name}))
            if isinstance(value, list):
                raise ValueError(f"{self._path} puts the list {name} in a Fn::Sub. Make it text with Fn::Join.")
            return "" if value is NO_VALUE else as_text(value)

        return re.sub(r"\$\{([^}]+)\}", fill, text)

    def resolve(self, node: Any) -> Any:
        """The node with each intrinsic function replaced by its result."""
        if isinstance(node, list):
            return [value for value in map(self.resolve, node) if value is not NO_VALUE]
        if not isinstance(node, dict):
            return node
        function = _function_in(node)
        if function is None:
            return {key: value for key, item in node.items() if (value := self.resolve(item)) is not NO_VALUE}
        match function, node[function]:
            case "Ref", name:
                return self.ref(self.resolve(name))
            case "Condition", name:
                return self._holds(name)
            case "Fn::GetAtt", target:
                target = self.resolve(target)
                return self._attribute(*(target.split(".") if isinstance(target, str) else target))
            case "Fn::Sub", str(text):
                return self._substitute(text, {})
            case "Fn::Sub", [text, variables]:
                return self._substitute(self.resolve(text), variables)
            case "Fn::If", [condition, then, otherwise]:
                return self.resolve(then if self._holds(condition) else otherwise)
            case "Fn::Select", [index, [*members]]:
                # A member that is AWS::NoValue keeps its place.
                argument = [self.resolve(index), [self.resolve(member) for member in members]]
            case "Fn::FindInMap", [*keys, {"DefaultValue": default}]:
                argument = [*self.resolve(keys), {"DefaultValue": self.resolve(default)}]
            case _, given:
                argument = self.resolve(given)
        try:
            return intrinsics.apply(function, argument, self._document["Mappings"])
        except ValueError as error:
            raise ValueError(f"{self._path} uses {function}, which cannot be resolved: {error}.") from None


def _function_in(node: Any) -> str | None:
    """The name of the intrinsic function that the node calls, or None if it is plain data."""
    if not isinstance(node, dict):
        return None
    if len(node) == 1 and (key := next(iter(node))) in ("Ref", "Condition"):
        return str(key)
    return next((key for key in node if str(key).startswith("Fn::")), None)


def _expanded(node: Any, folder: Path, resolve: Callable[[Any], Any]) -> Any:
    """Expands each `Fn::ForEach` and each `AWS::Include` of a local file, as a deploy does before it resolves."""
    if isinstance(node, list):
        return [_expanded(item, folder, resolve) for item in node]
    if not isinstance(node, dict):
        return node
    expanded: dict[Any, Any] = {}
    for key, value in node.items():
        match key, value:
            case str(), [identifier, members, body] if key.startswith("Fn::ForEach::"):
                for member in resolve(members):
                    expanded |= _expanded(_filled(body, identifier, as_text(member)), folder, resolve)
            case "Fn::Transform", {"Name": "AWS::Include", "Parameters": {"Location": str(path)}} if "://" not in path:
                included = _expanded(load(folder / path), folder, resolve)
                if not isinstance(included, dict):
                    return included
                expanded |= included
            case _:
                expanded[key] = _expanded(value, folder, resolve)
    return expanded


def _filled(node: Any, identifier: str, member: str) -> Any:
    """The body of an `Fn::ForEach`, with one member in place of the loop's identifier."""

    def fill(text: str) -> str:
        plain = re.sub(r"[^A-Za-z0-9]", "", member)
        return text.replace(f"${{{identifier}}}", member).replace(f"&{{{identifier}}}", plain)

    match node:
        case {"Ref": name} if name == identifier:
            return member
        case {"Fn::Sub": str(text)}:
            return {"Fn::Sub": fill(text)}
        case {"Fn::Sub": [str(text), variables]}:
            return {"Fn::Sub": [fill(text), _filled(variables, identifier, member)]}
        case dict():
            return {fill(as_text(key)): _filled(value, identifier, member) for key, value in node.items()}
        case list():
            return [_filled(item, identifier, member) for item in node]
    return node


def _parameter_value(name: str, declared: Mapping[str, Any], given: object) -> str | list[str]:
    value = _default(name, declared) if given is None else given
    text = ",".join(map(as_text, value)) if isinstance(value, list | tuple) else as_text(value)
    return [member.strip() for member in text.split(",")] if "List" in declared.get("Type", "") else text


def _broken_constraint(declared: Mapping[str, Any], value: str | list[str]) -> str | None:
    for text in value if isinstance(value, list) else [value]:
        is_numeric = declared.get("Type") in ("Number", "List<Number>")
        if is_numeric and not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", text):
            return f"Type: {declared['Type']}"
        size, measure = (float(text), "Value") if is_numeric else (len(text), "Length")
        holds = {
            "AllowedValues": text in map(as_text, declared.get("AllowedValues", [text])),
            "AllowedPattern": _fits(declared.get("AllowedPattern"), text),
            f"Min{measure}": size >= float(declared.get(f"Min{measure}", size)),
            f"Max{measure}": size <= float(declared.get(f"Max{measure}", size)),
        }
        if broken := next((name for name in holds if not holds[name]), None):
            return f"{broken}: {declared[broken]}"
    return None


def _fits(pattern: object, text: str) -> bool:
    try:
        return pattern is None or re.fullmatch(str(pattern), text) is not None
    except re.error:
        # CloudFormation's patterns are Java's, and Python cannot read them all.
        return True


def _default(name: str, declared: Mapping[str, Any]) -> Any:
    """A parameter's default. If it has none, a value is made up from its constraints or its name."""
    if "Default" in declared:
        return "" if declared["Default"] is None else declared["Default"]
    if "AllowedValues" in declared:
        return declared["AllowedValues"][0]
    if declared.get("Type") in ("Number", "List<Number>"):
        return declared.get("MinValue", 1)
    words = [word.lower() for word in re.findall("[A-Z]+[a-z0-9]*|[a-z0-9]+", name)]
    if words[-1] in ("email", "sender", "address"):
        return f"{words[0]}@example.com"
    return "example.com" if words[-1] in ("domain", "identity") else "-".join(words)
