"""What `Ref` and `Fn::GetAtt` give for a resource, in the account and region that a test stack stands for."""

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


def name_properties(kind: str) -> tuple[str, ...]:
    """The properties that may name a resource of this type."""
    noun = kind.rpartition("::")[2]
    return ("TableName" if noun.endswith("Table") else noun if noun == "EmailIdentity" else f"{noun}Name", "Name")


def arn_of(kind: str, name: str) -> str:
    start = _ARN_STARTS.get(kind) or f"{kind.split('::')[1].lower()}:{_HERE}:"
    return f"arn:aws:{start}{name}"


def ref_of(kind: str, name: str) -> str:
    if kind == "AWS::SQS::Queue":
        return f"https://sqs.{REGION}.amazonaws.com/{ACCOUNT}/{name}"
    return arn_of(kind, name) if kind.endswith(_REFERRED_TO_BY_ARN) else name


def attribute_of(kind: str, name: str, attribute: str) -> str:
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
