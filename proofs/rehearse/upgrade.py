"""A stack of the first release, with a run in flight, upgraded to this code and its generated template."""

import io
import shutil
import subprocess
import tarfile
from pathlib import Path

from proofs import ministack
from proofs.rehearse import sample
from proofs.rehearse.checks import Failed, expect, say, wait_for
from proofs.rehearse.deployed import Deployed, Item
from proofs.rehearse.project import Project
from proofs.tools import ROOT

RELEASE = "c277068"
INVOICES = 300
# Slow enough for the mailing to outlast the deploy, which also raises the rate.
FIRST_RATE, SECOND_RATE = 1, 50
STORES = ("AWS::DynamoDB::Table", "AWS::S3::Bucket", "AWS::SQS::Queue")


def rehearse(scratch: Path, without: str | None) -> None:
    with ministack.running(enforce_roles=True, log=scratch / "ministack.log") as aws:
        old = Project(aws, _released(scratch / "old"))
        new = Project(aws, sample.copy(scratch / "new"))
        old.build_quickly()
        new.build_quickly()
        stack = sample.deploy(old, INVOICES, SesSendRate=FIRST_RATE)
        before = _stores(stack)
        started = stack.invoke(old.event("run_now") | {"wait": False})
        wait_for("the first release to send some emails", lambda: len(aws.mail()) >= 5, 90)

        stack = new.deploy(stack.name, sample.PARAMETERS | {"SesSendRate": SECOND_RATE})
        if without:
            stack.take_from_role(without)
        if (sent := len(aws.mail())) >= INVOICES:
            raise Failed("The mailing ended before the upgrade did, so no run was in flight.")
        expect("The tables, bucket and queues", _stores(stack), before)
        say(f"upgraded from {RELEASE} with {sent} of {INVOICES} emails sent, and none of {len(before)} stores replaced")
        _finish(stack, started)
        _deploy_printed(Project(aws, sample.copy(scratch / "printed")), stack)


def _deploy_printed(project: Project, stack: Deployed) -> None:
    """Deploys the output of `eachturn sync --print`, with no included file beside it, over the same stack."""
    before = _stores(stack)
    (project.directory / "template.yaml").write_text(project.eachturn("sync", "--print").out)
    shutil.rmtree(project.directory / "template.eachturn")
    project.build_quickly()
    stack = project.deploy(stack.name, sample.PARAMETERS | {"SesSendRate": SECOND_RATE + 1})
    expect("The tables, bucket and queues", _stores(stack), before)
    stack.when(stack.invoke({"action": "run_now", "job": "send_remittances"}), "completed", seconds=120)
    say("the output of eachturn sync --print deployed as it was, and ran a job")


def _finish(stack: Deployed, started: Item) -> None:
    def ended() -> Item | None:
        run = stack.item("RunsTable", job=started["job"], run=started["run"])
        return run if run and run["status"] not in ("queued", "running", "retrying") else None

    # Unlike Lambda, the emulator kills the turn under way as it swaps the code. That may leave one email in doubt.
    run = wait_for("the run to end", ended, 400)
    doubts = [failure["uid"] for failure in run["failures"] if failure["code"] == "EMAIL_IN_DOUBT"][:1]
    found = run["run_uid"], run["status"], run["done"], run["failed"]
    wanted = started["run_uid"], "partial" if doubts else "completed", INVOICES - len(doubts), len(doubts)
    expect("The run", found, wanted)
    mailed = {to for email in stack.aws.mail() for to in email["To"]}
    invoices = [
        row for row in stack.items("InvoicesTable") if row["uid"] not in doubts or row["billing_email"] in mailed
    ]
    stack.expect_one_email_each("is overdue", (row["billing_email"] for row in invoices))
    schedules = stack.aws.client("scheduler").list_schedules(GroupName=stack.outputs["ScheduleGroup"])["Schedules"]
    expect("The states of the declared schedules", {schedule["State"] for schedule in schedules}, {"DISABLED"})
    expect("Dead letters", stack.dead_letters(), 0)
    say(f"the same run ended on the new code: {len(invoices)} customers, one email each, {len(doubts)} in doubt")


def _released(directory: Path) -> Path:
    paths = ("src", "events", "template.yaml", "samconfig.toml")
    done = subprocess.run(["git", "archive", RELEASE, *paths], cwd=ROOT, capture_output=True)
    if done.returncode:
        raise Failed(f"The commit {RELEASE} is not in this checkout. Run: git fetch --unshallow")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(directory, filter="data")
    return directory


def _stores(stack: Deployed) -> dict[str, object]:
    found = stack.aws.client("cloudformation").describe_stack_resources(StackName=stack.name)["StackResources"]
    return {one["LogicalResourceId"]: one["PhysicalResourceId"] for one in found if one["ResourceType"] in STORES}
