"""A stack of an earlier release, with runs in flight, upgraded to this code and its generated template."""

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

FIRST_RELEASE, LAST_RELEASE = "c277068", "da513c5"
INVOICES = 300
# Slow enough for the mailing to outlast the deploy, which also raises the rate.
FIRST_RATE, SECOND_RATE = 1, 50
STORES = ("AWS::DynamoDB::Table", "AWS::S3::Bucket", "AWS::SQS::Queue")


def from_last_release(scratch: Path, without: str | None) -> None:
    """Beside the mailing, the upgrade finds a turn that was killed with a row in flight."""
    with ministack.running(enforce_roles=True, log=scratch / "ministack.log") as aws:
        old = Project(aws, _released(LAST_RELEASE, scratch / "old", "template.eachturn"))
        sample.add_the_job_that_hangs(old.directory)
        new = Project(aws, sample.copy(scratch / "new"))
        # A user's sync finds the files that the last release wrote, and so keeps the schedules' names.
        shutil.copytree(old.directory / "template.eachturn", new.directory / "template.eachturn", dirs_exist_ok=True)
        new.eachturn("sync")
        stack, mailing = _start_the_mailing(old, new)
        schedules = _schedules(stack)
        killed = sample.start_the_job_that_hangs(stack)
        wait_for("the function's timeout to kill a turn", lambda: sample.timeouts(stack), 120)

        stack = _upgrade(stack, new, LAST_RELEASE, without)
        _expect_a_row_in_flight(stack, killed)
        expect("The declared schedules", _schedules(stack), schedules)
        _finish(stack, mailing)
        sample.finish_the_killed_run(stack, killed)


def from_first_release(scratch: Path, without: str | None) -> None:
    with ministack.running(enforce_roles=True, log=scratch / "ministack.log") as aws:
        old = Project(aws, _released(FIRST_RELEASE, scratch / "old"))
        new = Project(aws, sample.copy(scratch / "new"))
        stack, mailing = _start_the_mailing(old, new)
        stack = _upgrade(stack, new, FIRST_RELEASE, without)
        _finish(stack, mailing)
        _deploy_printed(Project(aws, sample.copy(scratch / "printed")), stack)


def _start_the_mailing(old: Project, new: Project) -> tuple[Deployed, Item]:
    """Deploys the old release. The new one is built first, so that the upgrade can follow at once."""
    old.build_quickly()
    new.build_quickly()
    stack = sample.deploy(old, INVOICES, SesSendRate=FIRST_RATE)
    started = stack.invoke(old.event("run_now") | {"wait": False})
    wait_for("the old release to send some emails", lambda: _reminders(stack) >= 5, 90)
    return stack, started


def _upgrade(stack: Deployed, new: Project, release: str, without: str | None) -> Deployed:
    before = _stores(stack)
    stack = new.deploy(stack.name, sample.PARAMETERS | {"SesSendRate": SECOND_RATE})
    if without:
        stack.take_from_role(without)
    if (sent := _reminders(stack)) >= INVOICES:
        raise Failed("The mailing ended before the upgrade did, so no run was in flight.")
    expect("The tables, bucket and queues", _stores(stack), before)
    say(f"upgraded from {release} with {sent} of {INVOICES} emails sent, and none of {len(before)} stores replaced")
    return stack


def _reminders(stack: Deployed) -> int:
    return sum("is overdue" in email["Subject"] for email in stack.aws.mail())


def _expect_a_row_in_flight(stack: Deployed, started: Item) -> None:
    """The old release must not have retried the killed turn, or the new one would have nothing to take over."""
    run = stack.item("RunsTable", job=started["job"], run=started["run"])
    if run is None or run["done"] >= sample.HANG_AT:
        raise Failed("The killed turn was retried before the upgrade ended, so no row was in flight.")
    stack.expect_one_email_each("Your plan", sample.subscribers(stack)[: sample.HANG_AT])
    say(f"the old release left a killed turn, with {sample.HANG_AT} emails sent and {run['done']} rows saved")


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
        row
        for row in stack.items("InvoicesTable")
        if row["status"] == "overdue" and (row["uid"] not in doubts or row["billing_email"] in mailed)
    ]
    stack.expect_one_email_each("is overdue", (row["billing_email"] for row in invoices))
    expect("The states of the declared schedules", set(_schedules(stack).values()), {"DISABLED"})
    expect("Dead letters", stack.dead_letters(), 0)
    say(f"the same run ended on the new code: {len(invoices)} customers, one email each, {len(doubts)} in doubt")


def _schedules(stack: Deployed) -> dict[str, str]:
    """The state of each schedule in the stack's group, by its name."""
    listed = stack.aws.client("scheduler").list_schedules(GroupName=stack.outputs["ScheduleGroup"])["Schedules"]
    return {one["Name"]: one["State"] for one in listed}


def _released(release: str, directory: Path, *more_paths: str) -> Path:
    paths = ("src", "events", "template.yaml", "samconfig.toml", *more_paths)
    done = subprocess.run(["git", "archive", release, *paths], cwd=ROOT, capture_output=True)
    if done.returncode:
        raise Failed(f"The commit {release} is not in this checkout. Run: git fetch --unshallow")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(directory, filter="data")
    return directory


def _stores(stack: Deployed) -> dict[str, object]:
    found = stack.aws.client("cloudformation").describe_stack_resources(StackName=stack.name)["StackResources"]
    return {one["LogicalResourceId"]: one["PhysicalResourceId"] for one in found if one["ResourceType"] in STORES}
