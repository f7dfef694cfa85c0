"""The function gets the settings that a deploy of its template would give it."""

import os
from pathlib import Path

import pytest

from eachturn import App, Env, Stripe
from eachturn.testing import Stack

SAMPLE = (Path(__file__).parents[1] / "data/released_sample.yaml").read_text()
ARN = "arn:aws:{}:us-east-1:123456789012:{}".format
PARAMETERS = """
Globals:
  Function:
    Environment:
      Variables: {SHARED: everywhere, UNSET: everywhere}
Mappings:
  Accounts:
    123456789012: {true: mine, Zones: [a, b]}
Conditions:
  Never: !Equals [!Select [0, !Ref Zones], nowhere]
  Always: !Or [!Not [!Condition Never], !Condition Never]
Parameters:
  Zones: {Type: CommaDelimitedList, Default: "east, west"}
  Sizes: {Type: List<Number>, Default: 1, MaxValue: 5}
  Flag: {Type: String, Default: true, AllowedValues: [true, false]}
  Since: {Type: String, Default: 2027-01-04T09:00:00Z}
  Blank: {Type: String, Default: }
"""
RESOURCES = """
Resources:
  Key: {Type: AWS::SecretsManager::Secret}
  Simple: {Type: AWS::Serverless::SimpleTable, Properties: {TableName: !If [Always, simple, other]}}
  Setting: {Type: AWS::SSM::Parameter, Properties: {Type: String, Value: !Ref Flag}}
  Absent: {Type: AWS::SQS::Queue, Condition: Never}
  Fn::ForEach::Queues:
    - Zone
    - !Ref Zones
    - Queue${Zone}: {Type: AWS::SQS::Queue, Properties: {QueueName: !Sub "${Zone}-${Flag}"}}
  Fn::Transform: {Name: AWS::Include, Parameters: {Location: more.yaml}}
"""


@pytest.fixture
def deploy(tmp_path):
    def deploy(variables, **parameters):
        lines = "".join(f"          {name}: {value}\n" for name, value in variables.items())
        text = SAMPLE.replace("\nParameters:\n", PARAMETERS).replace("\nResources:\n", RESOURCES)
        (tmp_path / "template.yaml").write_text(text.replace("  Variables:\n", "  Variables:\n" + lines))
        (tmp_path / "more.yaml").write_text("Included: {Type: AWS::S3::Bucket, Properties: {BucketName: files}}")
        return Stack(tmp_path / "template.yaml", parameters=parameters)

    return deploy


def test_parameters_and_functions_are_evaluated(deploy):
    values = {
        '!Join ["|", !Ref Zones]': "east|west",
        "!Select [1, !Ref Sizes]": "3",
        "{Fn::Length: !Ref Zones}": "2",
        "!Ref Since": "2027-01-04T09:00:00Z",
        '!Sub "<${Blank}${ Flag }${!Flag}>"': "<true${Flag}>",
        "!FindInMap [Accounts, !Ref AWS::AccountId, !Ref Flag]": "mine",
        "!FindInMap [Accounts, other, Zones, {DefaultValue: none}]": "none",
        "!Select [1, [!Ref AWS::NoValue, second]]": "second",
        "!Select [1, !GetAZs '']": "us-east-1b",
        "!Select [1, !Cidr [10.0.0.0/16, 2, 8]]": "10.0.1.0/24",
        "!Select [1, !Split [/, !Ref AWS::StackId]]": "eachturn-test",
        "{Fn::Base64: !Ref Flag}": "dHJ1ZQ==",
        "{Fn::ToJsonString: {Condition: x, zones: !Ref Zones}}": '{"Condition":"x","zones":["east","west"]}',
        "!If [Never, !Ref Absent, none]": "none",
        "!GetAtt Setting.Value": "true",
        "!GetAtt Simple.Arn": ARN("dynamodb", "table/simple"),
        "!GetAtt Queuewest.Arn": ARN("sqs", "west-true"),
        "!GetAtt Included.Arn": "arn:aws:s3:::files",
        "!Ref Key": ARN("secretsmanager", "secret:eachturn-test-Key"),
    }
    names = {f"V{n}": written for n, written in enumerate(values)}
    with deploy(names | {"UNSET": "!Ref AWS::NoValue"}, Sizes=[2, 3]):
        assert {written: os.environ[name] for name, written in names.items()} == values
        assert (os.environ["SHARED"], os.environ.get("UNSET")) == ("everywhere", None)


def test_a_secret_of_the_template_holds_the_stripe_key(deploy):
    with deploy({"KEY": "!Ref Key"}) as stack:
        stack.deploy_app(App(stripe={"pay": Stripe(secret_id=Env("KEY"))}))
        stack.define(lambda data, ctx: ctx.sdk.stripe("pay").v1.customers.list().data, name="look")
        assert stack.fire("look").status == "completed"


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("!Select [2, !Ref Zones]", "has no member 2"),
        ("!Select [0, !Ref Flag]", "does not take"),
        ('!Join [",", !Ref Flag]', "does not take"),
        ("!Sub ${Zones}", "Make it text with Fn::Join"),
        ("!FindInMap [Accounts, other, Zones]", "Mappings has no 'other'"),
        ("!Ref Absent", "because Never is false"),
        ("!If [Sometimes, a, b]", "no condition named 'Sometimes'"),
        ("{Fn::Transform: {Name: Upper}}", "uses Fn::Transform"),
    ],
)
def test_what_a_deploy_would_refuse_is_refused_by_cause(deploy, written, said):
    with pytest.raises(ValueError, match=said), deploy({"BAD": written}):
        pass


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"Sizes": "1,6"}, "MaxValue: 5"),
        ({"Sizes": "many"}, "List<Number>"),
        ({"Flag": "yes"}, "AllowedValues"),
        ({"OwnerEmail": "me"}, "AllowedPattern"),
    ],
)
def test_a_parameter_that_breaks_its_constraints_is_warned_of(deploy, given, said):
    with pytest.warns(UserWarning, match=said):
        deploy({}, **given)
