"""`sync`, `check` and the test stack, on templates that say more than the starter's does."""

import json
from pathlib import Path

import pytest
import yaml

from adopting import eachturn, edit
from eachturn import Cron, Refused
from eachturn._deploy import template as templates
from eachturn._deploy.template import Template
from eachturn.testing import Stack

TEMPLATE, JOBS = Path("template.yaml"), Path("src/shop/jobs")
RESOURCES = Path("template.eachturn/resources.yaml")
HANDLER = "      Handler: eachturn.handler.handle\n"
FUNCTION = "    Type: AWS::Serverless::Function\n"
VPC = "VpcConfig: {SecurityGroupIds: [sg-1], SubnetIds: [subnet-1]}"
BARE = "Transform: AWS::Serverless-2016-10-31\nResources:\n  CustomersTable: {Type: AWS::Serverless::SimpleTable}\n"

pytestmark = pytest.mark.usefixtures("new_app")


def checked(*arguments):
    """What check reports after a sync."""
    synced = eachturn("sync")
    assert synced.exit_code == 0, synced.output
    return json.loads(eachturn("check", "--json", *arguments).stdout)


def written():
    return yaml.safe_load(RESOURCES.read_text())


def declare(resource):
    edit(TEMPLATE, "  CustomersTable:", f"  {resource}\n  CustomersTable:")


def schedules(**parameters):
    return {name: one for name, one in Template(TEMPLATE, parameters).schedules() if "GroupName" in one}


def welcomes_ana():
    with Stack(parameters={"Stage": "production"}) as stack:
        stack.fill("customers", [{"name": "Ana", "email": "ana@example.com", "status": "new"}])
        stack.run_until("2027-01-05T09:00:00Z")
        return stack.recipients == ["ana@example.com"]


def test_each_stack_has_its_own_schedule_names_and_the_client_knows_them_by_the_jobs(monkeypatch):
    (first,) = schedules().values()
    stack_id = "arn:aws:cloudformation:us-east-1:123456789012:stack/other/1a2b3c4d-0000-11f1-8000-0a1b2c3d4e5f"
    monkeypatch.setitem(templates._PSEUDO_PARAMETERS, "AWS::StackId", stack_id)
    with Stack() as stack:
        (second,) = stack.client.schedules.list("welcome")
        assert (first["Name"], second.id, second.name) == ("welcome..00000000", "welcome..1a2b3c4d", "default")
        assert not stack.client.schedules.resume("welcome", name="welcome").paused
        with pytest.raises(Refused, match="'welcome' is declared"):
            stack.client.schedules.put("welcome", Cron("@daily"))


def test_an_upgrade_changes_no_deployed_schedule_and_another_stack_can_have_its_own_names():
    resources, (logical_id,) = written(), schedules()
    resources[logical_id]["Properties"]["Name"] = "welcome"
    RESOURCES.write_text("# Written by `eachturn sync`.\n" + yaml.dump(resources, sort_keys=False))
    deployed = schedules()

    report = checked()

    assert (report["problems"], schedules()) == ([], deployed)
    assert "ScheduleNames=unique" in report["notes"][0]
    assert eachturn("sync").stdout == "Everything is up to date.\n"
    assert schedules(ScheduleNames="unique")[logical_id]["Name"] == "welcome..00000000"
    with Stack() as stack:
        stack.run_until("2027-01-04T10:00:00Z")
        assert [one.id for one in stack.client.schedules.list()] == ["welcome"]


@pytest.mark.parametrize("in_globals", [True, False])
@pytest.mark.parametrize(
    ("setting", "granted"),
    [
        (VPC, "ec2:CreateNetworkInterface"),
        ("Tracing: Active", "xray:PutTraceSegments"),
        ("DeadLetterQueue: {Type: SNS, TargetArn: 'arn:aws:sns:us-east-1:123456789012:lost'}", "sns:Publish"),
        ("EventInvokeConfig: {DestinationConfig: {OnFailure: {Type: SNS, Destination: !Ref AlarmTopic}}}", "sns:Pub"),
    ],
)
def test_the_role_gets_what_the_functions_properties_call_for(setting, granted, in_globals):
    assert granted not in json.dumps(written()["JobsRole"])
    if in_globals:
        edit(TEMPLATE, "Resources:\n", f"Globals:\n  Function:\n    {setting}\nResources:\n")
    else:
        edit(TEMPLATE, HANDLER, f"{HANDLER}      {setting}\n")
    assert checked()["problems"] == []
    assert granted in json.dumps(written()["JobsRole"])


def test_a_function_in_a_vpc_waits_for_the_grants_on_a_role_of_the_users():
    edit(TEMPLATE, "Role: !GetAtt JobsRole.Arn", f"Role: arn:aws:iam::123456789012:role/ours\n      {VPC}")
    assert checked()["problems"] == []
    assert "ec2:CreateNetworkInterface" in json.dumps(written()["JobsPolicy"])
    assert yaml.safe_load(eachturn("sync", "--print").stdout)["Resources"]["JobsFunction"]["DependsOn"] == "JobsPolicy"


def test_a_permissions_boundary_is_on_every_role():
    boundary = "arn:aws:iam::123456789012:policy/boundary"
    TEMPLATE.write_text(f"{BARE}Globals:\n  Function: {{PermissionsBoundary: '{boundary}', RolePath: /apps/}}\n")
    assert checked()["problems"] == []
    roles = [one["Properties"] for one in written().values() if one["Type"] == "AWS::IAM::Role"]
    assert [role["PermissionsBoundary"] for role in roles] == [boundary] * 3
    assert written()["JobsRole"]["Properties"]["Path"] == "/apps/"


@pytest.mark.parametrize("context", [".", "./src"])
def test_an_image_gets_no_handler_or_runtime_and_its_jobs_run(context):
    edit(TEMPLATE, f"      CodeUri: src/\n{HANDLER}      Runtime: python3.13\n", "      PackageType: Image\n")
    edit(TEMPLATE, FUNCTION, f"{FUNCTION}    Metadata: {{DockerContext: {context}}}\n")
    before = TEMPLATE.read_text()
    assert (checked()["problems"], TEMPLATE.read_text(), welcomes_ana()) == ([], before, True)
    edit(TEMPLATE, "PackageType: Image", "PackageType: Image\n      ImageConfig: {Command: [app.main]}")
    assert "'app.main', which does not lead to eachturn" in checked()["problems"][0]


@pytest.mark.parametrize(
    ("handler", "source", "passes"),
    [
        ("shop.entry.main", "from eachturn import handler\ndef main(*given): return handler.handle(*given)", True),
        ("shop/entry.handle", "from eachturn.handler import handle", True),
        ("shop.entry.mian", "from eachturn.handler import handle as main", False),
        ("shop.entry.main", "def main(event, context): ...", False),
        ("vendor.wrapper.handler", "", False),
    ],
)
def test_a_wrapped_handler_must_lead_to_eachturns(handler, source, passes):
    Path("src/shop/entry.py").write_text(source)
    edit(TEMPLATE, HANDLER, f"      Handler: {handler}\n")
    assert ["does not lead to eachturn" in one for one in checked()["problems"]] == [True] * (not passes)


def test_a_vendors_wrapper_may_be_given_the_handler_in_a_variable():
    edit(TEMPLATE, HANDLER, "      Handler: datadog_lambda.handler.handler\n")
    edit(TEMPLATE, "Variables:\n", "Variables:\n          DD_LAMBDA_HANDLER: eachturn.handler.handle\n")
    assert checked()["problems"] == []


def test_a_global_table_is_made_and_its_indexes_are_checked():
    edit(TEMPLATE, "AWS::DynamoDB::Table", "AWS::DynamoDB::GlobalTable")
    edit(TEMPLATE, "      BillingMode:", "      Replicas: [{Region: us-east-1}]\n      BillingMode:")
    edit("src/shop/__init__.py", '"CUSTOMERS_TABLE")', '"CUSTOMERS_TABLE"), indexes=["by-status"]')
    assert "'by-status', which CustomersTable lacks" in checked()["problems"][0]
    edit("src/shop/__init__.py", ', indexes=["by-status"]', "")
    assert welcomes_ana()


@pytest.mark.parametrize(
    ("is_first_sync", "resources", "said"),
    [
        (True, "DeadLetterQueue: {Type: AWS::SQS::Queue}", "it was there before eachturn"),
        (True, "JobsRole: {Type: AWS::IAM::Role}", "it was there before eachturn"),
        (False, "SchedulerRole: {Type: AWS::IAM::Role}", "it does not refer to JobsFunction or ScheduleGroup"),
        (False, "AlarmTopic: {Type: AWS::SNS::Topic}", "it does not refer to OwnerEmail"),
        (
            False,
            "DeadLetterQueue: {Type: AWS::SQS::Queue}\n  Orders: {Type: AWS::SQS::Queue, Properties: "
            "{RedrivePolicy: {deadLetterTargetArn: !GetAtt DeadLetterQueue.Arn}}}",
            "Orders uses it",
        ),
    ],
)
def test_a_resource_is_not_taken_for_eachturns_by_its_name_alone(is_first_sync, resources, said):
    if is_first_sync:
        TEMPLATE.write_text(BARE)
    declare(resources)
    before, result = TEMPLATE.read_text(), eachturn("sync")
    assert (result.exit_code, said in result.stderr, TEMPLATE.read_text()) == (1, True, before)

    name = resources.partition(":")[0]
    edit(TEMPLATE, f"  {name}: {{", f"  {name}: {{Metadata: {{eachturn: true}}, ")
    assert (eachturn("sync").exit_code, name in written()) == (0, False)


def test_a_resource_with_the_name_of_a_parameter_that_sync_would_add_is_refused():
    TEMPLATE.write_text(f"{BARE}  Stage: {{Type: AWS::ApiGateway::Stage}}\n")
    assert "needs a parameter named Stage" in eachturn("sync").stderr


def test_a_role_past_its_limit_is_named_and_the_remedy_works():
    tables = "".join(f'"t{number}": Table("acme-production-customer-records-{number}"), ' for number in range(60))
    edit("src/shop/__init__.py", "tables={", "tables={" + tables)
    (problem,) = checked()["problems"]
    assert "inline policies" in problem
    statement = "{Effect: Allow, Action: 'dynamodb:*', Resource: '*'}"
    properties = f"{{Roles: [!Ref JobsRole], PolicyDocument: {{Statement: [{statement}]}}}}"
    declare(f"JobsAppPolicy: {{Type: AWS::IAM::ManagedPolicy, Properties: {properties}}}")
    assert checked()["problems"] == []


def test_an_environment_and_a_schedules_name_past_their_limits_are_named():
    edit(TEMPLATE, "Variables:\n", f"Variables:\n          CERTIFICATE: {'a' * 4_000}\n")
    (JOBS / "welcome.py").rename(JOBS / f"{'w' * 55}.py")
    environment, name = checked()["problems"]
    assert ("AWS allows 4,096" in environment, "65, and AWS allows 64" in name) == (True, True)


@pytest.mark.parametrize(
    ("source", "lacking"),
    [
        ("import yaml", "helper.py:1 imports yaml, which src/requirements.txt does not install. Add PyYAML"),
        ("def later():\n    from not_installed.part import name", "helper.py:2 imports not_installed"),
        ("import botocore, dateutil, json, shop.jobs", None),
        ("try:\n    import yaml\nexcept ImportError:\n    pass", None),
        ("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import yaml", None),
    ],
)
def test_an_import_that_the_bundle_would_lack_is_named(source, lacking):
    Path("src/shop/helper.py").write_text(source)
    (JOBS / "report.py").write_text("from .. import helper\ndef handler(data, ctx): ...\n")
    assert [lacking in one for one in checked()["problems"]] == [True] * bool(lacking)


def test_a_requirement_supplies_an_import_and_a_layer_may():
    (JOBS / "report.py").write_text("import yaml\ndef handler(data, ctx): ...\n")
    edit(TEMPLATE, HANDLER, f"{HANDLER}      Layers: ['arn:aws:lambda:us-east-1:123456789012:layer:shared:1']\n")
    report = checked()
    assert (report["problems"], "imports yaml" in report["notes"][0]) == ([], True)
    with Path("src/requirements.txt").open("a") as file:
        file.write("pyyaml\n")
    assert checked()["notes"] == []
