"""The results of CloudFormation's intrinsic functions, in the made-up account and region of a test stack."""

import base64
import ipaddress
import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from eachturn._deploy.template_file import as_text

ACCOUNT = "123456789012"
REGION = "us-east-1"
STACK_NAME = "eachturn-test"

_HERE = f"{REGION}:{ACCOUNT}"
_TABLE = f"dynamodb:{_HERE}:table/"
_FUNCTION = f"lambda:{_HERE}:function:"
_STATE_MACHINE = f"states:{_HERE}:stateMachine:"
_ARN_STARTS = {
    "AWS::DynamoDB::Table": _TABLE,
    "AWS::DynamoDB::GlobalTable": _TABLE,
    "AWS::Serverless::SimpleTable": _TABLE,
    "AWS::Lambda::Function": _FUNCTION,
    "AWS::Serverless::Function": _FUNCTION,
    "AWS::StepFunctions::StateMachine": _STATE_MACHINE,
    "AWS::Serverless::StateMachine": _STATE_MACHINE,
    "AWS::Events::EventBus": f"events:{_HERE}:event-bus/",
    "AWS::IAM::Role": f"iam::{ACCOUNT}:role/",
    "AWS::Kinesis::Stream": f"kinesis:{_HERE}:stream/",
    "AWS::KMS::Key": f"kms:{_HERE}:key/",
    "AWS::Logs::LogGroup": f"logs:{_HERE}:log-group:",
    "AWS::S3::Bucket": "s3:::",
    "AWS::SecretsManager::Secret": f"secretsmanager:{_HERE}:secret:",
}
_REFERRED_TO_BY_ARN = ("::Topic", "::Secret", "::StateMachine")


def apply(function: str, argument: Any, mappings: Mapping[Any, Any]) -> Any:
    """Evaluates a function that needs only its resolved arguments. Raises ValueError if a deploy would refuse them."""
    match function.removeprefix("Fn::"), argument:
        case "Equals", [left, right]:
            return as_text(left) == as_text(right)
        case "Not", [value]:
            return not is_true(value)
        case "And", [*values]:
            return all(map(is_true, values))
        case "Or", [*values]:
            return any(map(is_true, values))
        case "Join", [str(separator), [*values]] if not any(isinstance(value, list) for value in values):
            return separator.join(map(as_text, values))
        case "Split", [str(separator), text] if not isinstance(text, list):
            return as_text(text).split(separator)
        case "Select", [index, [*values]]:
            if not 0 <= int(index) < len(values):
                raise ValueError(f"{values} has no member {index}. Members count from 0")
            return values[int(index)]
        case "Length", [*values]:
            return len(values)
        case "FindInMap", [name, first, second, *options]:
            return _find(mappings, [name, first, second], options[0] if options else {})
        case "Base64", text:
            return base64.b64encode(as_text(text).encode()).decode()
        case "ToJsonString", value:
            return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
        case "GetAZs", region:
            return [f"{region or REGION}{zone}" for zone in "abcdef"]
        case "Cidr", [block, count, bits]:
            network = ipaddress.ip_network(block)
            subnets = network.subnets(new_prefix=network.max_prefixlen - int(bits))
            return [str(subnet) for subnet in itertools.islice(subnets, int(count))]
        case "ImportValue", str(name):
            return re.sub(r"[^\w.-]", "-", name)
    raise ValueError(f"it is unknown here, or does not take {argument!r:.200}. Correct it, or use a parameter")


def is_true(value: object) -> bool:
    return as_text(value).lower() == "true"


def _find(node: Any, keys: list[Any], options: Mapping[str, Any]) -> Any:
    for key in map(as_text, keys):
        # YAML reads a key such as an account's id as a number.
        entries = {as_text(name): value for name, value in node.items()}
        if key not in entries:
            if "DefaultValue" in options:
                return options["DefaultValue"]
            raise ValueError(f"Mappings has no {key!r} on the way to {keys}. Add it")
        node = entries[key]
    return node


def name_properties(kind: str) -> tuple[str, ...]:
    """The properties that may name a resource of this type."""
    noun = kind.rpartition("::")[2]
    return ("TableName" if noun.endswith("Table") else noun if noun == "EmailIdentity" else f"{noun}Name", "Name")


def arn_of(kind: str, name: str) -> str:
    start = _ARN_STARTS.get(kind) or f"{kind.split('::')[1].lower()}:{_HERE}:"
    return f"arn:aws:{start}{name}"


def ref_of(kind: str, name: str) -> str:
    """What `Ref` gives for a resource of this type and name."""
    if kind == "AWS::SQS::Queue":
        return f"https://sqs.{REGION}.amazonaws.com/{ACCOUNT}/{name}"
    return arn_of(kind, name) if kind.endswith(_REFERRED_TO_BY_ARN) else name


def attribute_of(kind: str, name: str, attribute: str) -> str:
    """What `Fn::GetAtt` gives for a resource of this type and name."""
    match kind, attribute:
        case "AWS::S3::Bucket", "DomainName":
            return f"{name}.s3.amazonaws.com"
        case "AWS::S3::Bucket", "RegionalDomainName":
            return f"{name}.s3.{REGION}.amazonaws.com"
        case "AWS::Logs::LogGroup", "Arn":
            return f"{arn_of(kind, name)}:*"
        case _, "StreamArn":
            return f"{arn_of(kind, name)}/stream/2027-01-01T00:00:00.000"
        case _, output if output.startswith("Outputs."):
            return f"{name}-{output.removeprefix('Outputs.')}"
    if attribute.endswith("Arn"):
        return arn_of(kind, name)
    return name if attribute.endswith("Name") else ref_of(kind, name)
