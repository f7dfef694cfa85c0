"""The sample app, under the repository's own template."""

import shutil
import sys
from datetime import UTC, datetime
from pathlib import Path

from eachturn.testing import StripeServer
from proofs import ministack
from proofs.rehearse import schedules
from proofs.rehearse.checks import Failed, expect, say, wait_for
from proofs.rehearse.deployed import Deployed, Item
from proofs.rehearse.project import Project
from proofs.tools import ROOT

OWNER, NOTICES, BILLING = "owner@example.com", "jobs@example.com", "billing@example.com"
# A 15-second function starts rows for 6 seconds of a turn. At 10 emails a second, the invoices need 23 turns or more.
PARAMETERS = {
    "OwnerEmail": OWNER,
    "NoticeSender": NOTICES,
    "BillingSender": BILLING,
    "FunctionTimeout": 15,
    "SesSendRate": 10,
}
INVOICES = 1_400
# Lambda cuts a chain of turns at about 16, and Run now takes at most 20 itself.
LONG_CHAIN = 20
HANG_AT = 8


def rehearse(scratch: Path, without: str | None) -> None:
    with (
        StripeServer() as stripe,
        # Functions inherit ministack's environment, so the template needs no setting for this.
        ministack.running(enforce_roles=True, log=scratch / "ministack.log", EACHTURN_STRIPE_URL=stripe.url) as aws,
    ):
        project = Project(aws, copy(scratch / "app"))
        schedules.add_jobs(project)
        project.build()
        stack = deploy(project, INVOICES, Stage="rehearsal")
        _import_from_bundle(project)
        if without:
            stack.take_from_role(without)
            say(f"took {without} from the role")

        # The killed run waits out a lease, a sweep and a retry, so the rest happens meanwhile.
        operator = schedules.make_one_at_run_time(stack)
        killed = start_the_job_that_hangs(stack)
        mailing = _start_the_mailing(project, stack)
        _bill(project, stack, stripe)
        _fire_twice(project, stack)
        _see_the_kill_swept(stack, killed)
        schedules.see_both_fire(stack, operator)
        _finish_the_mailing(stack, mailing, INVOICES, LONG_CHAIN)
        finish_the_killed_run(stack, killed)
        _check_all_at_rest(stack)
        _fail_without_permission(project, stack)


def copy(directory: Path) -> Path:
    for name in ("src", "events", "template.eachturn"):
        shutil.copytree(ROOT / name, directory / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "template.yaml", directory)
    shutil.copy(ROOT / "samconfig.toml", directory)
    add_the_job_that_hangs(directory)
    return directory


def add_the_job_that_hangs(directory: Path) -> None:
    shutil.copy(Path(__file__).with_name("hang_once.py"), directory / "src" / "invoicing" / "jobs")


def deploy(project: Project, invoices: int, **parameters: object) -> Deployed:
    project.aws.client("sesv2").create_email_identity(EmailIdentity="example.com")
    project.aws.client("secretsmanager").create_secret(Name="invoicing/stripe", SecretString="sk_test_rehearsal")
    stack = project.deploy("invoicing", PARAMETERS | parameters)
    project.run(sys.executable, "-m", "invoicing.fill", stack.name, "--count", str(invoices), PYTHONPATH="src")
    say(f"filled the tables, with {invoices:,} invoices")
    return stack


def _import_from_bundle(project: Project) -> None:
    jobs = [f"invoicing.jobs.{path.stem}" for path in project.directory.glob("src/invoicing/jobs/[!_]*.py")]
    project.import_from_bundle("eachturn.handler", "eachturn._effects.stripe.client", "email_validator", *jobs)
    say("the bundle imports on its own")


def start_the_job_that_hangs(stack: Deployed) -> Item:
    data = {"hang_at": f"subscription-{HANG_AT:06}"}
    run = stack.invoke({"action": "run_now", "job": "hang_once", "data": data, "wait": False})
    return stack.when(run, "running", seconds=45)


def _start_the_mailing(project: Project, stack: Deployed) -> Item:
    run = stack.invoke(project.event("run_now"))
    expect("The status and error that Run now answered", (run["status"], run.get("error")), ("queued", None))
    expect("Rows that failed in Run now", run["failures"], [])
    say(f"Run now sent {run['done']} reminders and left the rest to the queue")
    return run


def _finish_the_mailing(stack: Deployed, started: Item, count: int, chain: int) -> None:
    run = stack.when(started, "completed", seconds=600)
    expect("The mailing's counts", (run["done"], run["failed"], run["result"]), (count, 0, {"reminded": count}))
    queued = run["turns"] - started["turns"]
    if queued <= chain:
        raise Failed(f"The queue carried {queued} turns of the mailing, not more than {chain}.")
    invoices = [row for row in stack.items("InvoicesTable") if row["status"] == "overdue"]
    expect("Invoices marked as reminded", sum(row.get("reminder_status") == "sent" for row in invoices), count)
    stack.expect_one_email_each("is overdue", (row["billing_email"] for row in invoices))
    say(f"the mailing completed, {queued} of its turns carried by the queue: {count:,} customers, one email each")


def _bill(project: Project, stack: Deployed, stripe: StripeServer) -> None:
    stack.when(stack.invoke(project.event("bill_orders")), "completed", seconds=120)
    orders = stack.items("OrdersTable")
    expect("The orders' statuses", {order["status"] for order in orders}, {"billed"})
    owed = sorted((order["uid"], order["amount_cents"]) for order in orders)
    paid = sorted((payment["metadata"]["order_uid"], int(payment["amount"])) for payment in stripe.payments)
    expect("Stripe's payments", paid, owed)
    expect("Charges", sorted((row["order_uid"], row["amount_cents"]) for row in stack.items("ChargesTable")), owed)
    say(f"billed {len(orders)} orders, with one payment and one charge each")


def _fire_twice(project: Project, stack: Deployed) -> None:
    now = f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%SZ}"
    event = project.event("fire") | {"job": "send_remittances", "scheduled_time": now}
    first, second = stack.invoke(event), stack.invoke(event)
    expect("The run of a repeated firing", second["run_uid"], first["run_uid"])
    stack.when(first, "completed", seconds=120)
    stack.expect_one_email_each("emittance", (vendor["email"] for vendor in stack.items("VendorsTable")))
    say("a schedule's event, delivered twice, made one run")


def _see_the_kill_swept(stack: Deployed, started: Item) -> None:
    """Nothing here sends a sweep: only the template's schedule can notice the dead turn."""
    run = stack.when(started, "retrying", seconds=240)
    expect("The killed run's error", (run["error"]["code"], run["attempt"]), ("JOB_LEASE_EXPIRED", 1))
    expect("Invocations killed by the function's timeout", timeouts(stack), 1)
    stack.expect_one_email_each("Your plan", subscribers(stack)[:HANG_AT])
    if run["done"] >= HANG_AT:
        raise Failed(f"The killed turn saved {run['done']} rows, so its retry has no sent email to meet again.")
    say(f"the timeout killed a turn at {HANG_AT} emails sent and {run['done']} saved; the scheduled sweep found it")


def timeouts(stack: Deployed) -> int:
    """How many invocations the function's timeout has killed."""
    return stack.aws.log.read_text().count("killing worker")


def finish_the_killed_run(stack: Deployed, started: Item) -> None:
    run = stack.when(started, "completed", through=("retrying", "queued", "running"), seconds=300)
    addresses = subscribers(stack)
    expect("The killed run's counts", (run["done"], run["failed"]), (len(addresses), 0))
    stack.expect_one_email_each("Your plan", addresses)
    wait_for("the owner's notice", lambda: any("hang_once" in email["Subject"] for email in stack.aws.mail()), 30)
    stack.expect_one_email_each("hang_once", [OWNER])
    say(f"its retry completed: {len(addresses)} subscribers, one email each, and one notice to the owner")


def subscribers(stack: Deployed) -> list[str]:
    return sorted(row["email"] for row in stack.items("SubscriptionsTable"))


def _check_all_at_rest(stack: Deployed) -> None:
    jobs = ("bill_orders", "hang_once", "remind_overdue", "send_remittances")
    runs = sorted((run["job"], run["status"]) for run in stack.items("RunsTable") if run["job"] not in schedules.JOBS)
    expect("The runs table", runs, [(job, "completed") for job in jobs])
    expect("Dead letters", stack.dead_letters(), 0)
    say(f"all {len(runs)} runs completed; no dead letters")


def _fail_without_permission(project: Project, stack: Deployed) -> None:
    """Shows that the emulator enforces the role. Otherwise no other step would prove anything of the grants."""
    action, sent = "ses:SendEmail", len(stack.aws.mail())
    stack.take_from_role(action)
    try:
        _start_the_mailing(project, stack)
    except Failed as failure:
        if "SES_REFUSED" not in str(failure):
            raise
    else:
        raise Failed(f"The mailing went ahead without {action}, so the role is not being enforced.")
    expect(f"Emails sent without {action}", len(stack.aws.mail()) - sent, 0)
    say(f"with {action} taken from the role, the same mailing fails and sends nothing")
