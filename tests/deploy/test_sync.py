"""`eachturn sync`, and what `eachturn check` says of an app that uses it."""

import json
import shutil
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path

import pytest
import time_machine
import yaml

from adopting import as_first_released, eachturn, edit
from eachturn._deploy.template import Template
from eachturn.testing import Stack

TEMPLATE, APP, JOBS = Path("template.yaml"), Path("src/shop/__init__.py"), Path("src/shop/jobs")
HERE = "us-east-1:123456789012"
DIGEST = """
from dataclasses import dataclass
from eachturn import Cron, job

@dataclass
class Params:
    days: int = 1

@job(schedule=Cron("30 1 * * SUN", tz="Europe/London", params={"days": 7}, enabled=True), params=Params)
def handler(params, ctx):
    return params.days
"""
THEIRS = """\
Transform: AWS::Serverless-2016-10-31
Globals:
  Function: {Timeout: 30, AutoPublishAlias: live, Environment: {Variables: {CUSTOMERS_TABLE: !Ref Users}}}
Parameters: {Size: {Type: Number, Default: 128}}

# What we run.
Resources:
    Users:
        Type: AWS::Serverless::SimpleTable  # Ours.
        Properties:
            PrimaryKey: {Name: uid, Type: String}
    Api:
        Type: AWS::Serverless::Function
        Properties:
            Handler: index.handle
            Runtime: python3.13
            MemorySize: !Ref Size
            InlineCode: |
                def handle(event, context):
                    pass
# The end.
"""

pytestmark = pytest.mark.usefixtures("new_app")


def sync():
    result = eachturn("sync")
    assert result.exit_code == 0, result.output
    return result.stdout


def problems(*arguments):
    return json.loads(eachturn("check", "--json", *arguments).stdout)["problems"]


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".pyc"}


def keeps(before):
    """Whether every line of `before` is still in the template, in its order."""
    after = iter(TEMPLATE.read_text().splitlines())
    return all(line in after for line in before.splitlines())


def write_job(name, declared, params="days: int = 1"):
    head = f"from dataclasses import dataclass\nfrom eachturn import *\n@dataclass\nclass Params:\n    {params}\n"
    (JOBS / f"{name}.py").write_text(f"{head}@job({declared})\ndef handler(params, ctx): ...\n")


def test_a_second_scheduled_job_with_parameters_takes_one_file_and_one_command():
    before = TEMPLATE.read_bytes()
    (JOBS / "digest.py").write_text(DIGEST)
    assert problems() == ["Out of step with the app and its jobs: template.eachturn/resources.yaml. Run: eachturn sync"]

    assert sync() == "Wrote template.eachturn/resources.yaml.\n"

    assert (problems(), TEMPLATE.read_bytes(), sync()) == ([], before, "Everything is up to date.\n")
    (schedule,) = (one for _, one in Template(TEMPLATE, {}).schedules() if one.get("Name") == "digest..00000000")
    assert (schedule["ScheduleExpression"], schedule["State"]) == ("cron(30 1 ? * SUN *)", "ENABLED")
    assert json.loads(schedule["Target"]["Input"])["data"] == {"days": 7}
    with Stack() as stack:
        stack.run_until("2027-01-11T00:00:00Z")
        assert [(run.job, run.run, run.result) for run in stack.runs()] == [("digest", "2027-01-10T01:30:00.000Z", 7)]


def test_check_shows_a_declared_schedule_in_its_zone_and_stage_and_warns_of_a_gap_months_ahead():
    (JOBS / "digest.py").write_text(DIGEST)
    sync()
    with time_machine.travel(datetime(2027, 7, 1, tzinfo=UTC)):
        printed, in_production = eachturn("check").stdout, eachturn("check", "--parameter", "Stage=production").stdout
    assert "cron(30 1 ? * SUN *) in Europe/London\n  Sun 2027-07-04 01:30 +0100" in printed
    assert "Schedule digest: 2028-03-26 01:30 is skipped, as the clocks go forward" in printed
    assert (printed.count(", disabled"), in_production.count(", disabled")) == (1, 0)


def test_each_table_sender_and_secret_gets_its_variable_and_a_grant_and_nothing_else_does():
    before = TEMPLATE.read_text()
    APP.write_text("""from eachturn import *
app = App(
    tables={"customers": Table(Env("CUSTOMERS_TABLE")), "orders": Table(Env("ORDERS_TABLE")), "old": Table("old")},
    email={"main": Email(Env("APP_SENDER")), "news": Email("News <news@example.com>", configuration_set="news")},
    stripe={"pay": Stripe(Env("STRIPE_SECRET", default="shop/${stripe}"))},
    http={"crm": Http(Env("CRM_URL"), secret_id=Env("CRM_SECRET")), "hooks": Webhooks()},
)""")
    assert "Added OrdersTable to Parameters in template.yaml." in sync()
    assert (keeps(before), problems()) == (True, [])
    template = Template(TEMPLATE, {"OrdersTable": "orders", "CrmSecret": "crm", "CrmUrl": "https://crm.example.com"})
    assert template.variables().items() >= {"ORDERS_TABLE": "orders", "CRM_URL": "https://crm.example.com"}.items()
    granted = {each["Sid"]: each for each in template.get("JobsRole", "Policies")[1]["PolicyDocument"]["Statement"]}
    tables = [f"arn:aws:dynamodb:{HERE}:table/{name}" for name in ("eachturn-test-CustomersTable", "orders", "old")]
    assert {sid: each["Resource"] for sid, each in granted.items()} == {
        "Tables": tables,
        "Indexes": [f"{table}/index/*" for table in tables],
        "Email": [
            f"arn:aws:ses:{HERE}:{end}"
            for end in ("identity/*", "configuration-set/eachturn-test-ConfigurationSet", "configuration-set/news")
        ],
        "Secrets": [f"arn:aws:secretsmanager:{HERE}:secret:{name}-??????" for name in ("shop/${stripe}", "crm")],
    }
    assert granted["Email"]["Condition"]["StringEquals"]["ses:FromAddress"] == ["app@example.com", "news@example.com"]
    assert json.loads(eachturn("check", "--json").stdout)["notes"] == []


@pytest.mark.parametrize(
    ("declared", "params", "said"),
    [
        ("schedule=Cron('@daily', params={'dys': 1}), params=Params", "days: int", "no parameter `dys`"),
        ("schedule=Cron('@daily'), params=Params", "days: int", "Schedule bad: "),
        ("schedule=Cron('0 9 1 * MON')", "days: int", "bad.py:6. SetupError: Cron('0 9 1 * MON')"),
        ("schedule=[Cron('@daily', name='a'), Cron('@weekly', name='a')]", "days: int", "two schedules named"),
        ("schedule=[Cron('@weekly'), Cron('@monthly', params={'a': 1})]", "days: int", "with different params"),
        ("after='welcom'", "days: int", "no such job. Did you mean 'welcome'?"),
        ("after=['welcome', 'other']", "days: int", "in a circle"),
        ("after='welcome', params=Params", "days: int", "starts with no parameters"),
        ("", "import gone", "No module named 'gone'"),
    ],
)
def test_a_job_that_could_not_start_fails_check_and_sync_writes_nothing(declared, params, said):
    write_job("other", "after='bad'")
    write_job("bad", declared, params)
    before, result = files(), eachturn("sync")
    (problem,) = problems()
    assert (result.exit_code, files()) == (1, before)
    assert said in problem
    assert problem in result.stderr


def test_two_jobs_may_not_import_one_scheduled_handler_from_elsewhere():
    shared = "from eachturn import Cron, job\n@job(schedule=Cron('@daily'))\ndef handler(data, ctx): pass\n"
    Path("src/shop/billing.py").write_text(shared)
    for name in ("bill", "bill_now"):
        Path(f"src/shop/jobs/{name}.py").write_text("from shop.billing import handler\n")
    assert eachturn("sync").exit_code == 1
    assert "The jobs bill and bill_now share a handler" in problems()[0]


def test_a_job_that_cannot_be_imported_offline_does_not_lose_its_schedule():
    edit(JOBS / "welcome.py", "from typing", "import socket; socket.getaddrinfo('127.0.0.1', 1)\nfrom typing")
    before, result = files(), eachturn("sync")
    assert (result.exit_code, files()) == (1, before)
    assert "uses the network" in result.stderr


def test_sync_mends_whatever_is_stale():
    (JOBS / "typed.py").write_text(
        "from pydantic import BaseModel\nfrom eachturn import job\nclass P(BaseModel): ...\n"
        "@job(params=P, after='welcome')\ndef handler(params, ctx): ..."
    )
    edit("src/eachturn/handler.py", "_RESERVE = ", "_RESERVE = 1 + ")
    Path("template.eachturn/outputs.yaml").unlink()
    stale, copy, pydantic = problems()
    assert "environment.yaml, template.eachturn/outputs.yaml. Run: eachturn sync" in stale
    assert ("differs from the installed eachturn" in copy, "lacks pydantic" in pydantic) == (True, True)
    sync()
    assert (problems(), Template(TEMPLATE, {}).variables()["EACHTURN_FOLLOWERS"]) == ([], "welcome>typed")


def test_an_include_that_would_be_empty_goes_and_comes_back_and_line_ends_are_kept():
    TEMPLATE.write_bytes(TEMPLATE.read_bytes().replace(b"\n", b"\r\n"))
    edit(JOBS / "welcome.py", '["production"]', "True")
    sync()
    assert ("Conditions" in TEMPLATE.read_text(), Path("template.eachturn/conditions.yaml").exists()) == (False, False)
    edit(JOBS / "welcome.py", "enabled=True", "enabled=['live']")
    edit(TEMPLATE, "Default: dev,", "Default: dev, AllowedValues: [dev, prod],")
    TEMPLATE.write_bytes(TEMPLATE.read_text().replace("\n", "\r\n").encode())
    sync()
    assert problems() == ["The job welcome is enabled in 'live', which is no Stage. Use one of dev, prod."]
    assert b"\n" not in TEMPLATE.read_bytes().replace(b"\r\n", b"")


def test_an_app_of_the_first_release_is_told_to_sync_and_keeps_all_that_it_has():
    as_first_released(".")
    before = TEMPLATE.read_text()
    write_job("report", "after='welcome'")
    (JOBS / "digest.py").write_text(DIGEST)
    (problem,) = problems()
    assert problem.endswith("Run: eachturn sync")

    sync()

    assert (keeps(before), problems()) == (True, [])
    added = yaml.safe_load(Path("template.eachturn/resources.yaml").read_text())
    schedules = {name for name in added if name.startswith("Digest")}
    assert added.keys() - schedules == {
        "JobsPolicy",
        "JobsAppPolicy",
        "ScheduleGroup",
        "SchedulerRole",
        "ReaderPolicy",
        "OperatorPolicy",
    }
    assert added["JobsPolicy"]["Properties"]["Roles"] == [{"Ref": "JobsRole"}]
    assert "dynamodb:DeleteItem" in json.dumps(added["JobsPolicy"])
    with Stack() as stack:
        stack.fill("customers", [{"name": "Ana", "email": "ana@example.com", "status": "new"}])
        stack.run_to_end("welcome")
        assert (stack.recipients, stack.run("report").status) == (["ana@example.com"], "completed")


def test_the_printed_template_runs_with_no_included_file_and_printing_writes_nothing():
    (JOBS / "digest.py").write_text(DIGEST)
    before, printed = files(), eachturn("sync", "--print").stdout
    assert (files(), "AWS::Include" in printed) == (before, False)
    shutil.rmtree("template.eachturn")
    TEMPLATE.write_text(printed)
    with Stack() as stack:
        stack.run_until("2027-01-11T00:00:00Z")
        assert [(run.job, run.result) for run in stack.runs()] == [("digest", 7)]


@pytest.mark.slow
@pytest.mark.parametrize("start", ["the starter", "the first release", "a template with no jobs"])
def test_cfn_lint_passes_the_whole_template_and_would_find_a_fault_in_it(start):
    def lint(text):
        command = [Path(sys.executable).with_name("cfn-lint")]
        return subprocess.run(command, input=text, capture_output=True, text=True).stdout

    if start == "the first release":
        as_first_released(".")
    elif start == "a template with no jobs":
        TEMPLATE.write_text(THEIRS)
    sync()
    whole = eachturn("sync", "--print").stdout
    assert lint(whole) == ""
    if start == "the starter":
        assert lint(TEMPLATE.read_text()) == ""
        assert "E1020" in lint(whole.replace("Ref: AlarmTopic", "Ref: AlarmTopi"))


@pytest.mark.slow
def test_a_template_with_no_jobs_gets_the_function_and_runs_them_on_its_own_table():
    TEMPLATE.write_text(THEIRS)
    assert "Added JobsFunction to Resources" in sync()
    assert keeps(THEIRS.replace("Parameters: {Size: {Type: Number, Default: 128}}\n", ""))
    assert (problems(), sync()) == ([], "Everything is up to date.\n")
    with Stack(parameters={"Stage": "production", "Size": 256}) as stack:
        stack.fill("customers", [{"name": "Ana", "email": "ana@example.com", "status": "new"}])
        stack.run_until("2027-01-05T09:00:00Z")
        assert (stack.recipients, stack.table_name("customers")) == (["ana@example.com"], "eachturn-test-Users")


@pytest.mark.parametrize(
    ("path", "old", "new", "said"),
    [
        (TEMPLATE, "  CustomersTable:", "  LogTable:", "LogTable is not the one that eachturn needs"),
        (TEMPLATE, "Outputs:\n", "Outputs:\n  FunctionArn: {Value: mine}\n", "needs FunctionArn"),
        (TEMPLATE, "template.eachturn/outputs.yaml", "mine.yaml", "Outputs already has an Fn::Transform"),
        (APP, "CUSTOMERS_TABLE", "LOG_TABLE", "a name that eachturn uses for itself"),
        ("template.eachturn/outputs.yaml", "# Written by", "# Not by", "was not written by eachturn sync"),
    ],
)
def test_sync_takes_over_nothing_that_is_the_users(path, old, new, said):
    edit(path, old, new)
    before, result = files(), eachturn("sync")
    assert (result.exit_code, files()) == (1, before)
    assert said in result.stderr


def test_the_apps_retention_and_topic_reach_the_template_only_when_they_are_set():
    def settings():
        sync()
        template = Template(TEMPLATE, {})
        variables, role = template.variables(), json.dumps(template.get("JobsRole", "Policies"))
        expiry = template.get("RunsTable", "TimeToLiveSpecification", "AttributeName")
        return variables.get("EACHTURN_KEEP_RUNS_DAYS"), expiry, "EACHTURN_NOTICE_TOPIC" in variables, "sns:" in role

    assert settings() == (None, None, False, False)
    edit(APP, "App(", "App(keep_runs_days=365, publish_notices=True, ")
    assert settings() == ("365", "expires", True, True)

    as_first_released(".")
    assert "keep_runs_days would delete nothing" in eachturn("sync").stderr


def test_a_bucket_is_granted_only_under_its_prefix():
    APP.write_text("""from eachturn import *
app = App(buckets={"reports": Bucket(Env("REPORTS_BUCKET"), prefix="billing/"), "old": Bucket("old")})""")
    assert "Added ReportsBucket to Parameters in template.yaml." in sync()
    template = Template(TEMPLATE, {"ReportsBucket": "shop-reports"})
    statements = template.get("JobsRole", "Policies")[1]["PolicyDocument"]["Statement"]
    (granted,) = [one for one in statements if one["Sid"] == "Files"]
    assert (granted["Action"], template.variables()["REPORTS_BUCKET"]) == (
        ["s3:PutObject", "s3:GetObject"],
        "shop-reports",
    )
    assert granted["Resource"] == ["arn:aws:s3:::shop-reports/billing/*", "arn:aws:s3:::old/*"]
