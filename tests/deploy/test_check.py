"""`eachturn check`, on an app whose template declares its own resources and schedules, and has one thing wrong."""

import json
import re
import shutil
import socket
from datetime import UTC, datetime
from pathlib import Path

import pytest
import time_machine

from adopting import as_first_released, eachturn, edit

ROOT = Path(__file__).parents[2]
CRON = "cron(0 9 ? * MON-FRI *)"
JOB = Path("src/shop/jobs/welcome.py")
ROLE = "      Role: !GetAtt JobsRole.Arn\n"


@pytest.fixture(autouse=True)
def _new_app(tmp_path, monkeypatch):
    eachturn("init", str(tmp_path / "shop"))
    monkeypatch.chdir(tmp_path / "shop")
    as_first_released(".")
    eachturn("sync")
    # A Friday, two days before London's clocks go forward.
    with time_machine.travel(datetime(2027, 3, 26, 12, tzinfo=UTC)):
        yield


def report(*arguments):
    result = eachturn("check", "--json", *arguments)
    found = json.loads(result.stdout)
    assert result.exit_code == bool(found["problems"])
    return found


def problem():
    (only,) = report()["problems"]
    return only


def take_over_the_grants():
    """Declares the two policies that sync would write, empty, so that only the role's own grants count."""
    policy = "{Type: AWS::IAM::ManagedPolicy, Properties: {Roles: [], PolicyDocument: {Statement: []}}}"
    edit("template.yaml", "  JobsRole:\n", f"  JobsPolicy: {policy}\n  JobsAppPolicy: {policy}\n  JobsRole:\n")
    granted = "UpdateItem, dynamodb:DeleteItem, dynamodb:BatchWriteItem, dynamodb:Query]"
    edit("template.yaml", "UpdateItem, dynamodb:Query]", granted)
    assert eachturn("sync").exit_code == 0


def test_the_first_releases_template_once_synced_and_this_repository_pass():
    assert (report()["problems"], report()["notes"]) == ([], [])
    assert (
        "Welcome: welcome, cron(0 9 ? * MON-FRI *) in UTC, disabled\n  Mon 2027-03-29 09:00" in eachturn("check").stdout
    )
    sample = report("--template", str(ROOT / "template.yaml"))
    assert (sample["problems"], sample["notes"]) == ([], [])
    assert sample["handlers"] == sorted(path.stem for path in (ROOT / "src/invoicing/jobs").glob("[a-z]*.py"))


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ('"job": "welcome"', '"job": "welcom"', "no handler 'welcom'. Did you mean 'welcome'?"),
        ('"job": "welcome"', '"job": "welcome", "handler": "gone"', "no handler 'gone'"),
        ('"job": "welcome"', '"job": "welcome", "dta": 1', "has the field 'dta'"),
        ('"job": "welcome"', '"job": welcome', "Input is not JSON"),
        ("<aws.scheduler.scheduled-time>", "2027-01-01T09:00:00Z", "one run ever"),
        ("Timezone: UTC", "Timezone: Europe/Londn", "Did you mean 'Europe/London'?"),
        ("State: ENABLED", "State: DISABLED", "No enabled schedule sends the sweep"),
        ("Welcome:\n          Type: ScheduleV2", "Welcome:\n          Type: Schedule", "Use ScheduleV2"),
        ("RecursiveLoop: Allow", "RecursiveLoop: Terminate", "lacks `RecursiveLoop: Allow`"),
        ("      RecursiveLoop: Allow\n", "", "Run: eachturn sync"),
        ("eachturn.handler.handle", "shop.handle", "Write `Handler: eachturn.handler.handle`"),
        ("VisibilityTimeout: 960", "VisibilityTimeout: 60", "Make it 900 or more"),
        ("EACHTURN_LOG_TABLE:", "LOG_TABLE:", "Run: eachturn sync"),
        ("EACHTURN_APP: shop", "EACHTURN_APP: shop\n          EACHTURN_FOLLOWERS: a>b", "FOLLOWERS should be ''"),
        ("EACHTURN_APP: shop", "EACHTURN_APP: store", "no folder src/store/jobs"),
    ],
)
def test_a_mistake_in_the_template_is_named_with_its_remedy(old, new, said):
    edit("template.yaml", old, new)
    assert said in problem()


@pytest.mark.parametrize(
    ("variable", "value", "reader"),
    [
        ("APP_SENDER", "!Ref AppSender", "email['main']"),
        ("CUSTOMERS_TABLE", "!Ref CustomersTable", "tables['customers']"),
    ],
)
def test_a_variable_that_the_template_leaves_blank_is_named(variable, value, reader):
    edit("template.yaml", f"{variable}: {value}", f"{variable}: ''")
    eachturn("sync")
    assert f"{reader} reads Env({variable!r}), which is not set" in problem()


def test_a_setting_that_the_function_would_refuse_ends_the_check():
    edit("template.yaml", "EACHTURN_LOG_TABLE: !Ref LogTable", "EACHTURN_LOG_TABLE: ''")
    result = eachturn("check")
    assert (result.exit_code, "EACHTURN_LOG_TABLE is not set" in result.stderr) == (1, True)


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("- !GetAtt CustomersTable.Arn", "- !GetAtt RunsTable.Arn", "dynamodb:Scan on ${CustomersTable.Arn}."),
        ("- dynamodb:DescribeTable", "- dynamodb:ListTables", "'customers' has no grant of dynamodb:DescribeTable on"),
        ("index/by-due\n", "index/by-date\n", "dynamodb:Query on ${RunsTable.Arn}/index/by-due"),
        ("UpdateItem, dynamodb:DeleteItem,", "UpdateItem,", "dynamodb:DeleteItem on ${LogTable.Arn}."),
        (" dynamodb:BatchWriteItem,", "", "dynamodb:BatchWriteItem on ${LogTable.Arn}."),
    ],
)
def test_a_grant_that_the_templates_own_policies_lack_is_named(old, new, said):
    take_over_the_grants()
    edit("template.yaml", old, new)
    assert said in problem()


@pytest.mark.parametrize(
    ("wrong", "fix"),
    [
        ("cron(0 9 * * 1-5)", CRON),
        ("0 9 * * 1-5", CRON),
        ("0 9 ? * MON-FRI *", CRON),
        ("cron(0 9 ? * 1-5 *)", CRON),
        ("cron(0 9 * * MON-FRI *)", CRON),
        ("cron(*/15 * * * *)", "cron(0/15 * * * ? *)"),
        ("cron(0 9 1 * *)", "cron(0 9 1 * ? *)"),
        ("cron(0 9 * * 0,6)", "cron(0 9 ? * SUN,SAT *)"),
        ("cron(0 9 * * 7)", "cron(0 9 ? * SUN *)"),
        ("cron(0 9 * * */2)", "cron(0 9 ? * SUN,TUE,THU,SAT *)"),
        ("cron(0 9 ? * 0 *)", "cron(0 9 ? * SUN *)"),
        ("cron(0 9 ? * */2 *)", "cron(0 9 ? * SUN,TUE,THU,SAT *)"),
        ("rate(2 weeks)", "rate(15 minutes)"),
        ("rate(0 minutes)", "rate(15 minutes)"),
        ("at(2027-02-30T09:00:00)", "at(2027-01-31T09:00:00)"),
        ("daily", "cron(0 9 ? * MON *)"),
    ],
)
def test_a_bad_expression_is_refused_with_one_that_passes(wrong, fix):
    edit("template.yaml", CRON, wrong)
    assert re.search(rf"[Ww]rite (one like )?{re.escape(fix)}", problem())
    edit("template.yaml", f"Expression: {wrong}", f"Expression: {fix}")
    assert report()["problems"] == []


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ("0 24 * * ? *", "hour has '24'"),
        ("0/0 9 * * ? *", "a step of 0"),
        ("0 9 30 2 ? *", "would never fire"),
        ("0 9 * * ? 2026", "no time to come"),
        ("0 9 1 * 1", "cannot take both a day of the month and a weekday"),
    ],
)
def test_a_cron_that_cannot_fire_is_refused(wrong, said):
    edit("template.yaml", CRON, f"cron({wrong})")
    assert said in problem()


@pytest.mark.parametrize(
    ("expression", "times", "note"),
    [
        ("cron(0 9 * * ? *)", ["2027-03-27T09:00:00+00:00", "2027-03-28T09:00:00+01:00"], ""),
        ("cron(30 1 * * ? *)", ["2027-03-27T01:30:00+00:00", "2027-03-29T01:30:00+01:00"], "03-28 01:30 is skipped"),
        ("cron(30 1 31 10 ? *)", ["2027-10-31T01:30:00+01:00", "2028-10-31T01:30:00+00:00"], ""),
        ("cron(0 9 29 2 ? *)", ["2028-02-29T09:00:00+00:00", "2032-02-29T09:00:00+00:00"], ""),
        ("cron(0 9 ? * 1 *)", ["2027-03-28T09:00:00+01:00", "2027-04-04T09:00:00+01:00"], "so 1 means SUN"),
        ("cron(0 9 ? * 6#2 *)", ["2027-04-09T09:00:00+01:00", "2027-05-14T09:00:00+01:00"], "means FRI#2"),
        ("rate(2 days)", ["2027-03-26T12:00:00+00:00", "2027-03-28T13:00:00+01:00"], "as soon as it is deployed"),
        ("at(2027-07-01T09:00:00)", ["2027-07-01T09:00:00+01:00"], ""),
        ("at(2027-01-01T09:00:00)", [], "in the past"),
        ("cron(0 9 LW 7 ? *)", ["2027-07-30T09:00:00+01:00", "2028-07-31T09:00:00+01:00"], ""),
        ("cron(0 9 ? * L-2 *)", [], "cannot be worked out"),
    ],
)
def test_the_next_firings_are_in_the_schedules_own_zone(expression, times, note):
    edit("template.yaml", CRON, expression)
    edit("template.yaml", "Timezone: UTC", "Timezone: Europe/London")
    found = report()
    firings = found["schedules"][-1]["firings"]
    assert (found["problems"], firings[:2], len(firings)) == ([], times, 5 if len(times) == 2 else len(times))
    assert [note in each for each in found["notes"]] == [True] * bool(note)


def test_firings_keep_between_a_schedules_dates_and_may_come_from_a_parameter():
    dates = "\n            StartDate: 2027-03-01T06:00:00Z\n            EndDate: '2027-04-11T00:00:00Z'"
    edit("template.yaml", CRON, "!Ref When" + dates)
    edit("template.yaml", "Parameters:\n", "Parameters:\n  When: {Type: String}\n")
    firings = report("--parameter", "When=rate(10 days)")["schedules"][-1]["firings"]
    assert firings == ["2027-03-31T06:00:00+00:00", "2027-04-10T06:00:00+00:00"]


@pytest.mark.parametrize(
    ("code", "said"),
    [
        ("\nimport gone", "at src/shop/jobs/broken.py:2. ModuleNotFoundError: No module named 'gone'"),
        ("def handler(:", "SyntaxError"),
        ("def handle(data, ctx): ...", "has no handler"),
        ("async def handler(data, ctx): ...", "SetupError"),
        ("raise SystemExit(0)", "SystemExit"),
    ],
)
def test_a_broken_handler_is_named_and_the_others_are_still_imported(code, said):
    JOB.with_name("broken.py").write_text(code)
    assert said in problem()
    assert report()["handlers"] == ["welcome"]


def test_an_error_cannot_steer_the_terminal():
    JOB.write_text(r"raise ValueError('\x1b[2J\nNo problems.')")
    assert eachturn("check").stdout.endswith("ValueError: \\x1b[2J\\nNo problems.\n1 problem.\n")


def test_a_handler_is_imported_with_the_functions_variables_and_no_network():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        address = server.getsockname()
        JOB.write_text(f"import os, socket\nprint(os.environ['APP_SENDER'])\nsocket.create_connection({address})")
        found = report()
        with pytest.raises(BlockingIOError):
            server.accept()
    assert (found["problems"], found["handlers"]) == ([], [])
    assert "welcome uses the network" in found["notes"][0]


def test_an_index_must_exist_and_be_granted():
    take_over_the_grants()
    edit("src/shop/__init__.py", '"CUSTOMERS_TABLE")', '"CUSTOMERS_TABLE"), indexes=["by-status"]')
    assert "'by-status', which CustomersTable lacks" in problem()
    key = "      KeySchema: [{AttributeName: uid, KeyType: HASH}]\n"
    edit("template.yaml", key, key + "      GlobalSecondaryIndexes: [{IndexName: by-status}]\n")
    assert report()["problems"] == []
    edit("template.yaml", "                  - !Sub ${CustomersTable.Arn}/index/*\n", "")
    assert "dynamodb:Query on ${CustomersTable.Arn}/index/by-status" in problem()


def test_sams_policy_templates_count_only_on_a_function_with_no_role():
    take_over_the_grants()
    crud = [f"{{DynamoDBCrudPolicy: {{TableName: !Ref {name}Table}}}}" for name in ("Runs", "Log", "Customers")]
    edit("template.yaml", "                  - !GetAtt CustomersTable.Arn\n", "")
    edit("template.yaml", ROLE, f"{ROLE}      Policies: [{', '.join(crud)}]\n")
    assert "'customers' has no grant" in problem()
    edit("template.yaml", ROLE, "")
    assert (report()["problems"], report()["notes"]) == ([], [])


def test_a_configuration_set_needs_a_grant_and_an_event_rule():
    take_over_the_grants()
    edit("src/shop/__init__.py", "Email(", 'Email(configuration_set="news", ')
    assert "no grant of ses:SendEmail on configuration-set/news" in problem()
    (note,) = report()["notes"]
    assert "in EmailEvents" in note

    template = Path("template.yaml")
    text = template.read_text().replace("configuration-set/${ConfigurationSet}", "configuration-set/*")
    template.write_text(text.replace("[!Ref ConfigurationSet]", "[!Ref ConfigurationSet, news]"))
    assert (report()["problems"], report()["notes"]) == ([], [])


@pytest.mark.parametrize("role", ["arn:aws:iam::123456789012:role/ops/shared", "!ImportValue shared-role"])
def test_a_role_from_elsewhere_gets_its_grants_from_sync_and_is_otherwise_only_a_note(role):
    edit("template.yaml", ROLE, f"      Role: {role}\n")
    eachturn("sync")
    assert (report()["problems"], report()["notes"]) == ([], [])
    take_over_the_grants()
    found = report()
    assert found["problems"] == []
    assert "outside this template" in found["notes"][-1]


def test_a_bundle_that_could_not_start_or_would_ask_an_index_for_eachturn_is_refused():
    requirements = Path("src/requirements.txt")
    requirements.write_text(re.sub("boto3==.*", "boto3==1.20.0", requirements.read_text()))
    assert "has boto3==1.20.0, and eachturn needs" in problem()
    shutil.rmtree("src/eachturn")
    assert "holds no copy of eachturn" in problem()
    requirements.write_text("babel\njinja2\ntzdata\neachturn==0.1.0\n")
    assert "a stranger's package" in problem()
    requirements.write_text("babel\njinja2\ntzdata\neachturn @ git+https://example.com/eachturn.git\n")
    assert report()["problems"] == []


@pytest.mark.parametrize("text", [None, b"", b"a: [", b"\xff", b"Resources: {}", b"Resources: {JobsFunction: 3}"])
def test_a_missing_or_unreadable_template_is_one_line(text):
    Path("template.yaml").unlink()
    if text is not None:
        Path("template.yaml").write_bytes(text)
    result = eachturn("check")
    assert result.exit_code == (2 if text is None else 1)
    assert re.fullmatch(r"Error: .*template\.yaml.*\n", result.stderr)


@pytest.mark.parametrize(
    ("first", "second", "data", "state", "found"),
    [
        ("cron(0 7 * * ? *)", "cron(0 7 * * ? *)", 2, "ENABLED", ("problems", "2027-03-27 07:00")),
        ("cron(0 7 ? * MON *)", "cron(0 7 1 * ? *)", 2, "ENABLED", ("problems", "2027-11-01 07:00")),
        ("cron(0 7 * * ? *)", "cron(0 8 * * ? *) Europe/London", 2, "ENABLED", ("problems", "2027-03-28 07:00")),
        ("rate(2 hours)", "rate(3 hours)", 2, "ENABLED", ("problems", "would be refused")),
        ("cron(0 7 * * ? *)", "cron(0 7 * * ? *)", 2, "DISABLED", ("notes", "would be refused")),
        ("cron(0 7 * * ? *)", "cron(5 7 * * ? *)", 2, "ENABLED", ("notes", "waits while")),
        ("cron(0 7 * * ? *)", "cron(0 7 ? * MON *)", 1, "ENABLED", ("notes", "one run, not two")),
        ("cron(0 7 * * ? *)", "cron(0 19 * * ? *)", 1, "ENABLED", None),
    ],
)
def test_two_schedules_of_one_job_that_can_collide_are_named(first, second, data, state, found):
    def schedule(name, when, data):
        expression, _, zone = when.partition(")")
        event = {"action": "fire", "job": "welcome", "scheduled_time": "<aws.scheduler.scheduled-time>", "data": data}
        times = {"ScheduleExpression": f"{expression})", "ScheduleExpressionTimezone": zone.strip() or "UTC"}
        properties = times | {"State": state, "Input": json.dumps(event)}
        return f"        {name}: {json.dumps({'Type': 'ScheduleV2', 'Properties': properties})}\n"

    edit(
        "template.yaml",
        "        Sweep:\n",
        f"{schedule('East', first, 1)}{schedule('West', second, data)}        Sweep:\n",
    )
    checked = report()
    said = [(kind, line) for kind in ("problems", "notes") for line in checked[kind] if "East and West" in line]
    assert [(kind, found and found[1] in line) for kind, line in said] == ([(found[0], True)] if found else [])


def test_a_pin_in_an_included_requirements_file_is_seen():
    requirements = Path("src/requirements.txt")
    Path("src/base.txt").write_text("-r requirements.txt\nboto3==1.20.0\n")
    requirements.write_text(re.sub("boto3==.*", "-r base.txt", requirements.read_text()))
    assert "has boto3==1.20.0, and eachturn needs" in problem()


def test_a_job_decorator_that_is_left_on_a_helper_is_named():
    JOB.write_text("from eachturn import job\n@job(timeout=60)\ndef helper(row): ...\ndef handler(data, ctx): ...\n")
    assert "@job is on helper, where it does nothing" in problem()
