"""What a deploy depends on and cfn-lint does not check, asserted on the template as SAM expands it."""

import copy
import json
import operator
import re
from collections import Counter
from graphlib import TopologicalSorter
from itertools import product
from pathlib import Path

import boto3
import pytest
from samtranslator.parser.parser import Parser
from samtranslator.translator.translator import Translator
from samtranslator.yaml_helper import yaml_parse

from eachturn._deploy.template import Template

ROOT = Path(__file__).parents[2]
TEXT = (ROOT / "template.yaml").read_text()


def with_includes(node):
    if not isinstance(node, dict):
        return node
    own = {key: with_includes(value) for key, value in node.items()}
    include = own.pop("Fn::Transform", None)
    return own | (yaml_parse((ROOT / include["Parameters"]["Location"]).read_text()) if include else {})


SOURCE = with_includes(yaml_parse(TEXT))


def expand(source):
    source = copy.deepcopy(source)
    source["Resources"]["JobsFunction"]["Properties"]["CodeUri"] = "s3://bucket/code.zip"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_DEFAULT_REGION", "us-east-1")
        return Translator({}, Parser(), boto_session=boto3.Session(region_name="us-east-1")).translate(source, {})


@pytest.fixture(scope="module")
def resources():
    return expand(SOURCE)["Resources"]


@pytest.fixture(scope="module")
def function(resources):
    return resources["JobsFunction"]["Properties"]


def of_type(resources, kind):
    return {name: resource["Properties"] for name, resource in resources.items() if resource["Type"] == f"AWS::{kind}"}


def listed(value):
    return value if isinstance(value, list) else [value]


def references(node):
    match node:
        case {"Ref": name} | {"Fn::GetAtt": [name, _]}:
            return {name}
        case {"Fn::Sub": str(text)}:
            return set(re.findall(r"\$\{([\w:]+)", text))
        case dict():
            return references(list(node.values()))
        case list():
            return {name for item in node for name in references(item)}
    return set()


def grants(role):
    return [statement for policy in role["Policies"] for statement in policy["PolicyDocument"]["Statement"]]


def allowed(resources, target):
    """The actions that the function may take on a resource or parameter."""
    attached = {"Policies": of_type(resources, "IAM::Policy").values()}
    assert all(policy["Roles"] == [{"Ref": "JobsRole"}] for policy in attached["Policies"])
    return {
        action
        for grant in grants(resources["JobsRole"]["Properties"]) + grants(attached)
        if target in references(grant["Resource"])
        for action in listed(grant["Action"])
    }


def schedules(resources):
    return [(json.loads(each["Target"]["Input"]), each) for each in of_type(resources, "Scheduler::Schedule").values()]


def test_lambda_does_not_cut_a_long_chain_of_turns(function):
    assert function["RecursiveLoop"] == "Allow"


def test_a_nudge_stays_hidden_for_longer_than_any_allowed_timeout(resources, function):
    longest = SOURCE["Parameters"][function["Timeout"]["Ref"]]["MaxValue"]
    assert resources["TurnQueue"]["Properties"]["VisibilityTimeout"] > longest


def test_nudges_arrive_singly_and_are_limited_without_reserving_concurrency(resources, function):
    (source,) = of_type(resources, "Lambda::EventSourceMapping").values()
    assert source["BatchSize"] == 1
    assert source["FunctionResponseTypes"] == ["ReportBatchItemFailures"]
    assert SOURCE["Parameters"][source["ScalingConfig"]["MaximumConcurrency"]["Ref"]]["MinValue"] >= 2
    assert "ReservedConcurrentExecutions" not in function


def test_the_queue_can_delay_single_messages(resources):
    assert not resources["TurnQueue"]["Properties"].get("FifoQueue")


def test_bad_nudges_and_failed_firings_are_kept_as_dead_letters(resources):
    redrive = resources["TurnQueue"]["Properties"]["RedrivePolicy"]
    (invoking,) = of_type(resources, "Lambda::EventInvokeConfig").values()
    assert redrive["maxReceiveCount"] >= 5
    assert references(redrive) == references(invoking["DestinationConfig"]["OnFailure"]) == {"DeadLetterQueue"}
    assert allowed(resources, "DeadLetterQueue") == {"sqs:SendMessage"}


@pytest.mark.parametrize("name", ["RunsTable", "LogTable"])
def test_runs_and_the_log_outlive_the_stack_and_the_function_can_delete_no_run(resources, name):
    table = resources[name]
    assert (table["DeletionPolicy"], table["UpdateReplacePolicy"]) == ("RetainExceptOnCreate", "Retain")
    assert table["Properties"]["PointInTimeRecoverySpecification"]["PointInTimeRecoveryEnabled"] is True
    own = ("UpdateItem", "DeleteItem", "BatchWriteItem") if name == "LogTable" else ()
    calls = ("GetItem", "BatchGetItem", "PutItem", "Query", "Scan", *own)
    assert allowed(resources, name) == {f"dynamodb:{call}" for call in calls}


def test_all_stored_data_outlives_the_stack_but_not_a_failed_first_deploy():
    starter = (ROOT / "src/eachturn/cli/starter/app/template.yaml.txt").read_text()
    kept = "    DeletionPolicy: RetainExceptOnCreate\n    UpdateReplacePolicy: Retain\n"
    for text in (TEXT, starter):
        assert set(re.findall(r"Type: AWS::(?:DynamoDB::Table|S3::Bucket)\n(.*\n.*\n)", text)) == {kept}


def test_queued_turns_leave_half_of_a_new_accounts_ten_invocations_free():
    assert SOURCE["Parameters"]["MaximumConcurrency"]["Default"] <= 5


def test_log_entries_expire_and_runs_never_do(resources):
    assert resources["LogTable"]["Properties"]["TimeToLiveSpecification"] == {
        "AttributeName": "expires",
        "Enabled": True,
    }
    assert "TimeToLiveSpecification" not in resources["RunsTable"]["Properties"]


def test_every_table_is_on_demand_named_to_the_function_and_open_to_it_with_its_indexes(resources, function):
    granted = [arn for grant in grants(resources["JobsRole"]["Properties"]) for arn in listed(grant["Resource"])]
    for name, table in of_type(resources, "DynamoDB::Table").items():
        assert table["BillingMode"] == "PAY_PER_REQUEST"
        assert name in references(function["Environment"])
        assert {"Fn::GetAtt": [name, "Arn"]} in granted
        for index in table["GlobalSecondaryIndexes"]:
            assert any({"Fn::Sub": f"${{{name}.Arn}}/index/{end}"} in granted for end in (index["IndexName"], "*"))


def test_no_role_has_a_managed_policy_and_only_two_reads_that_iam_cannot_narrow_are_account_wide(resources, function):
    account_wide = []
    roles = of_type(resources, "IAM::Role")
    assert references(function["Role"]) <= roles.keys()
    for role in roles.values():
        assert not role.get("ManagedPolicyArns")
        for grant in grants(role):
            assert "*" not in json.dumps(grant["Action"])
            if grant["Resource"] == "*":
                account_wide += listed(grant["Action"])
                continue
            for arn in listed(grant["Resource"]):
                assert references(arn), arn
                assert "*" not in re.sub(
                    r"(\.Arn\}/index|Bucket\.Arn\}|:identity|\{ScheduleGroup\})/\*", "", json.dumps(arn)
                )
    assert account_wide == ["scheduler:ListSchedules", "ses:GetAccount"]


def test_mail_may_be_sent_only_from_the_two_senders_and_through_the_configuration_set(resources):
    sending = [
        grant for grant in grants(resources["JobsRole"]["Properties"]) if "ses:Send" in json.dumps(grant["Action"])
    ]
    senders = [grant["Condition"]["StringEquals"]["ses:FromAddress"] for grant in sending]
    assert senders == [{"Ref": "NoticeSender"}, [{"Ref": "BillingSender"}]]
    for grant in sending:
        assert "ConfigurationSet" in references(grant["Resource"])
        assert ":identity/" in json.dumps(grant["Resource"])


def test_the_function_hears_what_became_of_this_stacks_mail_and_no_other(resources):
    destination = resources["ConfigurationSetEvents"]["Properties"]["EventDestination"]
    (rule,) = of_type(resources, "Events::Rule").values()
    assert destination["Enabled"] is True
    assert set(destination["MatchingEventTypes"]) == {"send", "reject", "bounce", "complaint"}
    assert destination["EventBridgeDestination"]["EventBusArn"]["Fn::Sub"].endswith(":event-bus/default")
    assert rule["EventPattern"] == {
        "source": ["aws.ses"],
        "detail": {"mail": {"tags": {"ses:configuration-set": [{"Ref": "ConfigurationSet"}]}}},
    }


def test_a_first_deploy_starts_the_sweep_and_no_job(resources):
    def enabled(**parameters):
        found = Template(ROOT / "template.yaml", parameters).schedules()
        return [json.loads(each["Target"]["Input"]).get("job") for _, each in found if each["State"] == "ENABLED"]

    assert resources["JobsFunctionSweep"]["Properties"]["ScheduleExpression"] == "rate(1 minute)"
    assert enabled() == enabled(Stage="staging") == [None]
    assert len(enabled(Stage="production")) == len(schedules(resources)) > 1


def test_each_schedule_fires_a_job_that_exists_at_its_scheduled_time(resources):
    firings = [(event, each) for event, each in schedules(resources) if event != {"action": "sweep"}]
    assert firings
    for event, schedule in firings:
        assert event["action"] == "fire"
        assert event["scheduled_time"] == "<aws.scheduler.scheduled-time>"
        assert (ROOT / "src/invoicing/jobs" / f"{event.get('handler', event['job'])}.py").is_file()
        _minute, _hour, day, _month, weekday, _year = schedule["ScheduleExpression"].removeprefix("cron(").split()
        assert [day, weekday].count("?") == 1


def test_two_stacks_in_one_account_share_no_name(resources):
    for name, resource in resources.items():
        for key in ("Name", "TableName", "QueueName", "RoleName", "LogGroupName", "BucketName", "DashboardName"):
            if value := resource.get("Properties", {}).get(key):
                assert {"AWS::StackName", "AWS::StackId"} & references(value), f"{name} has a fixed {key}."


def test_no_resource_depends_on_itself(resources):
    graph = {name: references(each) | set(listed(each.get("DependsOn", []))) for name, each in resources.items()}
    order = list(TopologicalSorter(graph).static_order())
    assert order.index("JobsLogGroup") < order.index("JobsRole") < order.index("JobsFunction")


def test_every_variable_that_the_sample_app_reads_is_set(function):
    code = "".join(path.read_text() for path in (ROOT / "src/invoicing").rglob("*.py"))
    read = set(re.findall(r"""(?:Env\(|_table\(|environ\[)["'](\w+)""", code))
    assert read == {name for name in function["Environment"]["Variables"] if not name.startswith("EACHTURN_")}


def test_every_sample_table_is_an_output_for_the_fill_command_to_find(resources):
    for name in of_type(resources, "DynamoDB::Table").keys() - {"RunsTable", "LogTable"}:
        assert SOURCE["Outputs"][name]["Value"] == {"Ref": name}


def test_the_sample_bucket_is_private_encrypted_and_only_read_by_the_function(resources):
    bucket = resources["PricesBucket"]["Properties"]
    blocks = ("BlockPublicAcls", "BlockPublicPolicy", "IgnorePublicAcls", "RestrictPublicBuckets")
    assert bucket["PublicAccessBlockConfiguration"] == dict.fromkeys(blocks, True)
    (rule,) = bucket["BucketEncryption"]["ServerSideEncryptionConfiguration"]
    assert rule["ServerSideEncryptionByDefault"] == {"SSEAlgorithm": "AES256"}
    assert allowed(resources, "PricesBucket") == {"s3:GetObject"}
    assert SOURCE["Outputs"]["PricesBucket"]["Value"] == {"Ref": "PricesBucket"}


def test_an_upgrade_from_the_first_release_keeps_every_resource_but_its_schedules_and_alters_no_table(resources):
    released = expand(yaml_parse((ROOT / "tests/data/released_sample.yaml").read_text()))["Resources"]
    jobs = ("RemindOverdue", "SendRemittances", "BillOrders", "SuspendSubscriptions")
    assert released.keys() - resources.keys() == {f"JobsFunction{job}{end}" for job in jobs for end in ("", "Role")}
    for name in released.keys() & resources.keys():
        assert released[name]["Type"] == resources[name]["Type"]
        if re.search("DynamoDB|S3|SQS|SES|SNS|Logs|EventSourceMapping|Events", released[name]["Type"]):
            assert released[name].get("Properties") == resources[name].get("Properties")


def test_schedules_can_only_invoke_the_function_and_only_an_operator_can_change_anything(resources):
    role = resources["SchedulerRole"]["Properties"]
    (trust,), (only,) = role["AssumeRolePolicyDocument"]["Statement"], grants(role)
    assert references(trust["Condition"]) == {"AWS::AccountId", "ScheduleGroup"}
    assert (only["Action"], references(only["Resource"])) == ("lambda:InvokeFunction", {"JobsFunction"})
    reader, operator = (
        grants({"Policies": [resources[f"{who}Policy"]["Properties"]]}) for who in ("Reader", "Operator")
    )
    assert all(
        re.search(":(Get|BatchGet|List|Query|Describe|FilterLogEvents)", action)
        for each in reader
        for action in listed(each["Action"])
    )
    more = {
        action: references(each["Resource"]) for each in operator[len(reader) :] for action in listed(each["Action"])
    }
    assert operator[: len(reader)] == reader
    assert (more.pop("iam:PassRole"), more.pop("lambda:InvokeFunction")) == ({"SchedulerRole"}, {"JobsFunction"})
    assert all(action.startswith("scheduler:") and "ScheduleGroup" in on for action, on in more.items())


def watched(alarm):
    """An alarm's metric, with the test stack's name in place of the reference to it."""
    names = {json.dumps({"Ref": "AWS::StackName"}): "eachturn-test"}
    dimensions = {(each["Name"], names.get(json.dumps(each["Value"]), each["Value"])) for each in alarm["Dimensions"]}
    return alarm["Namespace"], alarm["MetricName"], frozenset(dimensions)


def emitted(capsys):
    """The sum of each metric in the function's output, by namespace, name and dimensions."""
    sums = Counter()
    for line in [json.loads(line) for line in capsys.readouterr().out.splitlines() if '"_aws"' in line]:
        for group in line["_aws"]["CloudWatchMetrics"]:
            for names, metric in product(group["Dimensions"], group["Metrics"]):
                dimensions = frozenset((name, line[name]) for name in names)
                sums[group["Namespace"], metric["Name"], dimensions] += sum(listed(line[metric["Name"]]))
    return sums


def rings(alarm, sums):
    if watched(alarm) not in sums:
        return alarm["TreatMissingData"] == "breaching"
    compare = {"GreaterThanThreshold": operator.gt, "LessThanThreshold": operator.lt}[alarm["ComparisonOperator"]]
    return compare(sums[watched(alarm)], alarm["Threshold"])


def stop_a_run(stack):
    @stack.define
    def broken(data, ctx):
        raise RuntimeError("a bad deploy")

    stack.faults.refuse(operation="SendEmail", code="AccessDeniedException", times=100)
    assert stack.run_to_end("broken").status == "stopped"


def test_every_alarm_reaches_the_owner_without_ses(resources):
    alarms = of_type(resources, "CloudWatch::Alarm")
    assert alarms.keys() == {"StoppedRunAlarm", "DeadLettersAlarm", "SilentSweepAlarm"}
    assert all(alarm["AlarmActions"] == [{"Ref": "AlarmTopic"}] for alarm in alarms.values())
    topic = resources["AlarmTopic"]["Properties"]
    assert topic == {"Subscription": [{"Protocol": "email", "Endpoint": {"Ref": "OwnerEmail"}}]}


def test_a_stopped_run_rings_its_alarm_while_ses_is_down_and_a_good_run_does_not(resources, stack, capsys):
    alarm = resources["StoppedRunAlarm"]["Properties"]
    assert stack.run_to_end("remind_overdue").status == "completed"
    assert not rings(alarm, emitted(capsys))
    stop_a_run(stack)
    assert stack.notices == []
    assert rings(alarm, emitted(capsys))


def test_only_a_sweep_quiets_the_silent_sweep_alarm(resources, stack, capsys):
    alarm = resources["SilentSweepAlarm"]["Properties"]
    stack.run_now("remind_overdue")
    assert rings(alarm, emitted(capsys))
    stack.sweep()
    assert not rings(alarm, emitted(capsys))


def test_one_dead_letter_rings_its_alarm(resources):
    alarm = resources["DeadLettersAlarm"]["Properties"]
    assert (alarm["Namespace"], alarm["MetricName"]) == ("AWS/SQS", "ApproximateNumberOfMessagesVisible")
    assert alarm["Dimensions"] == [{"Name": "QueueName", "Value": {"Fn::GetAtt": ["DeadLetterQueue", "QueueName"]}}]
    assert (alarm["ComparisonOperator"], alarm["Threshold"]) == ("GreaterThanThreshold", 0)


def test_the_dashboard_draws_only_metrics_that_the_function_emits(resources, stack, capsys):
    stop_a_run(stack)
    stack.sweep()
    sums = emitted(capsys)
    body = resources["Dashboard"]["Properties"]["DashboardBody"]["Fn::Sub"]
    widgets = json.loads(body.replace("${AWS::StackName}", "eachturn-test"))["widgets"]
    drawn = set()
    for first, *rest in [line for widget in widgets for line in widget["properties"].get("metrics", [])]:
        if not rest:
            search = r"""SEARCH\('\{(\w+),([\w,]+)\} stack="([\w-]+)" MetricName="(\w+)"', 'Sum', 300\)"""
            namespace, names, stack_name, metric = re.fullmatch(search, first["expression"]).groups()
            values = {"job": "broken", "service": "eachturn", "stack": stack_name}
            drawn.add((namespace, metric, frozenset((name, values[name]) for name in names.split(","))))
        elif first != "AWS/SQS":
            drawn.add((first, rest[0], frozenset(zip(rest[1::2], rest[2::2], strict=True))))
    assert drawn == sums.keys() - {watched(resources["SilentSweepAlarm"]["Properties"])}
