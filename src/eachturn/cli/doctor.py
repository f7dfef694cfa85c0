"""`doctor`: what about a deployed stack would keep a job from running, or its owner from hearing."""

from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from email.utils import parseaddr
from functools import cached_property
from typing import Any

from botocore.exceptions import ClientError

from eachturn._queries import health
from eachturn._store.aws_errors import AWS_ERRORS, aws_code
from eachturn.cli.deployed import Deployed, trouble
from eachturn.cli.exits import Exit
from eachturn.cli.live import Verdict, prove
from eachturn.cli.terminal import counted, print_json, show, span, state, table

Findings = Iterator[tuple[Verdict, str]]

# Each is the method of `_Checks` with that name.
_CHECKS = ("SES account", "SES quota", "senders", "sweep", "dead letters", "stopped runs", "alarms")
_SILENT = timedelta(minutes=5)
_NEARLY_SPENT = 0.8


def doctor(deployed: Deployed, sender: Sequence[str] | None, *, live: bool, as_json: bool) -> Exit:
    checks = _Checks(deployed, sender or ())
    found = [(name, *finding) for name in _CHECKS for finding in _made(getattr(checks, name.lower().replace(" ", "_")))]
    found += prove(deployed) if live else []
    if as_json:
        print_json([{"check": name, "status": verdict, "detail": detail} for name, verdict, detail in found])
    else:
        show(table(["status", "check", "detail"], [[state(verdict), name, detail] for name, verdict, detail in found]))
    verdicts = {verdict for _, verdict, _ in found}
    return Exit.PROBLEM if "problem" in verdicts else Exit.NO_ANSWER if "unknown" in verdicts else Exit.OK


def _made(check: Callable[[], Findings]) -> Findings:
    try:
        yield from check()
    except AWS_ERRORS as error:
        yield "unknown", trouble(error)


class _Checks:
    def __init__(self, deployed: Deployed, senders: Sequence[str]) -> None:
        self._deployed = deployed
        self._runtime = deployed.runtime
        self._other_senders = senders

    @cached_property
    def _account(self) -> Any:
        return self._runtime.client("sesv2").get_account()

    @cached_property
    def _environment(self) -> dict[str, str]:
        name = self._deployed.outputs["FunctionName"]
        function = self._runtime.client("lambda").get_function_configuration(FunctionName=name)
        return dict(function.get("Environment", {}).get("Variables", {}))

    def ses_account(self) -> Findings:
        if not self._account.get("SendingEnabled"):
            yield "problem", "SES has paused this account's sending. See the account dashboard in the SES console."
        elif self._account.get("ProductionAccessEnabled"):
            yield "ok", f"It has production access in {self._deployed.region}."
        else:
            yield "warning", "In the sandbox, SES mails only verified addresses. Request production access from SES."
            owner = self._environment.get("EACHTURN_OWNER_EMAIL", "")
            if not self._is_verified(owner):
                yield "problem", f"The owner, {owner}, gets no notices in the sandbox. Verify that address in SES."

    def ses_quota(self) -> Findings:
        quota = self._account.get("SendQuota", {})
        sent, most, rate = (quota.get(name, 0) for name in ("SentLast24Hours", "Max24HourSend", "MaxSendRate"))
        used = f"{sent:,.0f} of {f'{most:,.0f}' if most >= 0 else 'unlimited'} emails were sent in the last 24 hours."
        if 0 <= most * _NEARLY_SPENT <= sent:
            yield "problem" if sent >= most else "warning", f"{used} At the quota, runs are held. Ask SES to raise it."
        else:
            yield "ok", used
        paced = float(self._environment.get("EACHTURN_SES_SEND_RATE") or 0)
        if paced > rate:
            yield "warning", f"SesSendRate is {paced:g} a second, and SES allows {rate:g}. Lower it and deploy."

    def senders(self) -> Findings:
        named = [value for name, value in self._environment.items() if "SENDER" in name and "@" in value]
        for address in sorted({parseaddr(sender)[1] or sender for sender in (*named, *self._other_senders)}):
            if self._is_verified(address):
                yield "ok", f"{address} is verified."
            else:
                region = self._deployed.region
                yield "problem", f"{address} is not verified in {region}. Verify it or its domain in SES."

    def _is_verified(self, address: str) -> bool:
        """A verified domain covers its addresses and its subdomains."""
        labels = address.rpartition("@")[2].lower().split(".")
        for identity in filter(None, (address, *(".".join(labels[n:]) for n in range(len(labels) - 1)))):
            try:
                if self._runtime.client("sesv2").get_email_identity(EmailIdentity=identity)["VerifiedForSendingStatus"]:
                    return True
            except ClientError as error:
                if aws_code(error) != "NotFoundException":
                    raise
        return False

    def sweep(self) -> Findings:
        beat, now = health.last_sweep(self._runtime), self._runtime.now()
        never = "It has not run yet, which is normal for two minutes after the first deploy."
        last = f"It last ran {span((now - beat).total_seconds())} ago." if beat else never
        if beat is None or now - beat > _SILENT:
            remedy = "It should run each minute: check that its schedule is enabled, and read the function's logs."
            yield "problem", f"{last} {remedy}"
            return
        yield "ok", last
        if late := health.overdue_runs(self._runtime):
            first = self._deployed.target.command("show", *late[0])
            yield "problem", f"It is behind on {counted(len(late), 'run')}. Read its logs, and see: {first}"

    def dead_letters(self) -> Findings:
        url, names = self._deployed.outputs["DeadLetterQueueUrl"], ["ApproximateNumberOfMessages"]
        queue = self._runtime.client("sqs").get_queue_attributes(QueueUrl=url, AttributeNames=names)
        if waiting := int(queue["Attributes"][names[0]]):
            said = f"The queue {url.rpartition('/')[2]} holds {counted(waiting, 'event')} that the function failed on."
            yield "problem", f"{said} Read them in the SQS console: a lost `fire` is a run that never began."
        else:
            yield "ok", "There are none."

    def stopped_runs(self) -> Findings:
        runs = health.stopped_runs(self._runtime)
        for run in runs:
            code, see = run.error.code if run.error else "", self._deployed.target.command("show", run.job, run.run)
            untold = " The owner has not been told." if run.notice_error else ""
            if run.stuck:
                yield "problem", f"{run.job} is stuck. {run.stuck.message}{untold} See: {see}"
            else:
                yield "problem", f"{run.job} stopped with {code}.{untold} Resume or cancel it: {see}"
        if not runs:
            yield "ok", "There are none."

    def alarms(self) -> Findings:
        if (topic := self._deployed.outputs.get("AlarmTopic")) is None:
            yield "warning", "The stack has no AlarmTopic output, so who hears its alarms was not checked."
            return
        subscriptions = self._runtime.client("sns").list_subscriptions_by_topic(TopicArn=topic)["Subscriptions"]
        if confirmed := [one for one in subscriptions if one["SubscriptionArn"].startswith("arn:")]:
            yield "ok", f"They reach {counted(len(confirmed), 'subscriber')}."
        else:
            yield "problem", "They reach nobody. Follow the link in SNS's confirmation email, or subscribe again."
