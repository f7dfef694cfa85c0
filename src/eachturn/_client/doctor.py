"""`doctor`: what about a deployed stack would keep a job from running, or its owner from hearing of trouble."""

import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from email.utils import parseaddr
from functools import cached_property
from typing import Any, Literal

from botocore.exceptions import ClientError

from eachturn._api.probe import SIMULATOR, TURNS
from eachturn._client.connection import Connection, no_answer
from eachturn._model.jobs import PROBE
from eachturn._model.run import Run, Status, Trigger
from eachturn._model.schedules import fire_input
from eachturn._model.views import CheckReport
from eachturn._queries import overview
from eachturn._queries.runs import RunReader, recent
from eachturn._store.aws_errors import AWS_ERRORS, aws_code
from eachturn.errors import Refused, RequestError, counted, suggestion

# Each is the method of `_Checks` with that name.
_CHECKS = (
    "SES account",
    "SES quota",
    "senders",
    "contact list",
    "DKIM",
    "sweep",
    "dead letters",
    "stopped runs",
    "alarms",
    "databases",
)
_SILENT = timedelta(minutes=5)
_NEARLY_SPENT = 0.8
_POLL_SECONDS = 2
_FIRST_FIRING = timedelta(seconds=15)
# Scheduler fires within a minute of the time. A dead turn's lease lasts 75 seconds, and the sweep comes each minute.
_PATIENCE = 180
_EVENT_PATIENCE = timedelta(seconds=90)
# Where Lambda cuts a chain of invocations.
_RECURSION = range(14, 19)


Grade = Literal["ok", "warning", "problem", "unknown"]
# A status and its detail, and perhaps the words of a command that shows more.
Verdict = tuple[Grade, str] | tuple[Grade, str, tuple[str, ...]]


def examine(connection: Connection, senders: Sequence[str], *, live: bool) -> list[CheckReport]:
    checks = _Checks(connection, senders)
    found = [(name, one) for name in _CHECKS for one in _verdicts(getattr(checks, name.lower().replace(" ", "_")))]
    found += _LiveCheck(connection).verdicts() if live else []
    return [CheckReport(check=name, status=one[0], detail=one[1], command=tuple(*one[2:])) for name, one in found]


def _verdicts(check: Callable[[], Iterator[Verdict]]) -> Iterator[Verdict]:
    """An error from AWS makes this check's result unknown, and does not stop the others."""
    try:
        yield from check()
    except AWS_ERRORS as error:
        yield "unknown", str(no_answer(error))


class _Checks:
    def __init__(self, connection: Connection, senders: Sequence[str]) -> None:
        self._outputs = connection.outputs("FunctionName", "DeadLetterQueueUrl")
        self._connection, self._runtime = connection, connection.runtime
        # The runtime's client for SES is made for sending, and so does not retry a throttle.
        self._ses = connection.aws("sesv2")
        self._region = self._ses.meta.region_name
        self._other_senders = senders

    @cached_property
    def _account(self) -> Any:
        return self._ses.get_account()

    @cached_property
    def _environment(self) -> dict[str, str]:
        name = self._outputs["FunctionName"]
        function = self._runtime.client("lambda").get_function_configuration(FunctionName=name)
        return dict(function.get("Environment", {}).get("Variables", {}))

    def ses_account(self) -> Iterator[Verdict]:
        if not self._account.get("SendingEnabled"):
            yield "problem", "SES has paused this account's sending. See the account dashboard in the SES console."
        elif self._account.get("ProductionAccessEnabled"):
            yield "ok", f"It has production access in {self._region}."
        else:
            yield "warning", "In the sandbox, SES mails only verified addresses. Request production access from SES."
            owner = self._environment.get("EACHTURN_OWNER_EMAIL", "")
            if not self._is_verified(owner):
                yield "problem", f"The owner, {owner}, gets no notices in the sandbox. Verify that address in SES."

    def ses_quota(self) -> Iterator[Verdict]:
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

    @cached_property
    def _senders(self) -> set[str]:
        named = [value for name, value in self._environment.items() if "SENDER" in name and "@" in value]
        return {parseaddr(sender)[1] or sender for sender in (*named, *self._other_senders)}

    def senders(self) -> Iterator[Verdict]:
        for address in sorted(self._senders):
            if self._is_verified(address):
                yield "ok", f"{address} is verified."
            else:
                yield "problem", f"{address} is not verified in {self._region}. Verify it or its domain in SES."

    def _is_verified(self, address: str) -> bool:
        return any(identity["VerifiedForSendingStatus"] for identity in self._identities(address))

    def _identities(self, address: str) -> Iterator[Any]:
        """What SES has of the address and of each domain above it, since a domain covers its subdomains."""
        labels = address.rpartition("@")[2].lower().split(".")
        for identity in filter(None, (address, *(".".join(labels[n:]) for n in range(len(labels) - 1)))):
            try:
                yield self._ses.get_email_identity(EmailIdentity=identity)
            except ClientError as error:
                if aws_code(error) != "NotFoundException":
                    raise

    @cached_property
    def _lists(self) -> list[tuple[str, str, str]]:
        """The sender, the list and the topic of each connection that has a list."""
        parts = self._environment.get("EACHTURN_CONTACT_LISTS", "").split("|")
        return [one for one in zip(parts[::3], parts[1::3], parts[2::3], strict=False) if one[1]]

    def contact_list(self) -> Iterator[Verdict]:
        for name, topic in sorted({one[1:] for one in self._lists}):
            try:
                found = self._ses.get_contact_list(ContactListName=name)
            except ClientError as error:
                if aws_code(error) != "NotFoundException":
                    raise
                yield "problem", f"SES has no list {name} in {self._region}. Create it: aws sesv2 create-contact-list"
                continue
            defaults = {one["TopicName"]: one["DefaultSubscriptionStatus"] for one in found.get("Topics") or ()}
            if topic and topic not in defaults:
                yield "problem", f"The list {name} has no topic {topic}.{suggestion(topic, defaults)} Add it in SES."
            elif defaults.get(topic) == "OPT_OUT":
                yield "warning", f"The topic {topic} is OPT_OUT by default, so only those who opted in get its mail."
            else:
                yield "ok", f"The list {name} has the topic {topic}." if topic else f"The list {name} exists."

    def dkim(self) -> Iterator[Verdict]:
        """SES adds the unsubscribe headers only to mail that it signs. Other mail goes unsigned, perhaps to spam."""
        with_list = {parseaddr(one[0])[1] for one in self._lists}
        # A sender that is not verified has been reported already.
        for address in sorted(with_list | set(filter(self._is_verified, self._senders))):
            settings = (identity.get("DkimAttributes", {}) for identity in self._identities(address))
            dkim: Any = next((one for one in settings if one.get("Status") == "SUCCESS"), {})
            if not dkim.get("SigningEnabled"):
                remedy = "Turn on Easy DKIM for its domain, and publish the three CNAME records."
                if address in with_list:
                    yield "problem", f"SES does not sign mail from {address}, so nobody could unsubscribe. {remedy}"
                else:
                    yield "warning", f"SES does not sign mail from {address}, so it may be taken for spam. {remedy}"
            elif address not in with_list:
                yield "ok", f"SES signs mail from {address}."
            elif dkim.get("SigningAttributesOrigin") == "EXTERNAL":
                yield (
                    "warning",
                    f"{address} is signed with a DKIM key of your own. SES documents its lists for Easy DKIM.",
                )
            else:
                yield "ok", f"SES signs mail from {address} with Easy DKIM."

    def sweep(self) -> Iterator[Verdict]:
        beat, now = overview.last_sweep(self._runtime), self._runtime.now()
        never = "It has not run yet, which is normal for two minutes after the first deploy."
        last = f"It last ran {(now - beat).total_seconds() / 60:,.0f} min ago." if beat else never
        if beat is None or now - beat > _SILENT:
            remedy = "It should run each minute: check that its schedule is enabled, and read the function's logs."
            yield "problem", f"{last} {remedy}"
            return
        yield "ok", last
        if late := overview.overdue_runs(self._runtime):
            yield "problem", f"It is behind on {counted(len(late), 'run')}. Read its logs.", ("show", *late[0])

    def dead_letters(self) -> Iterator[Verdict]:
        url, names = self._outputs["DeadLetterQueueUrl"], ["ApproximateNumberOfMessages"]
        queue = self._runtime.client("sqs").get_queue_attributes(QueueUrl=url, AttributeNames=names)
        if waiting := int(queue["Attributes"][names[0]]):
            said = f"The queue {url.rpartition('/')[2]} holds {counted(waiting, 'event')} that the function failed on."
            yield "problem", f"{said} Read them in the SQS console: a lost `fire` is a run that never began."
        else:
            yield "ok", "There are none."

    def stopped_runs(self) -> Iterator[Verdict]:
        runs = overview.stopped_runs(self._runtime)
        for run in runs:
            code, see = run.error.code if run.error else "", ("show", run.job, run.run)
            untold = " The owner has not been told." if run.notice_error else ""
            if run.stuck:
                yield "problem", f"{run.job} is stuck. {run.stuck.message}{untold}", see
            else:
                yield "problem", f"{run.job} stopped with {code}.{untold} Resume or cancel it.", see
        if not runs:
            yield "ok", "There are none."

    def alarms(self) -> Iterator[Verdict]:
        if (topic := self._outputs.get("AlarmTopic")) is None:
            yield "warning", "The stack has no AlarmTopic output, so who hears its alarms was not checked."
            return
        subscriptions = self._runtime.client("sns").list_subscriptions_by_topic(TopicArn=topic)["Subscriptions"]
        if confirmed := [one for one in subscriptions if one["SubscriptionArn"].startswith("arn:")]:
            yield "ok", f"They reach {counted(len(confirmed), 'subscriber')}."
        else:
            yield "problem", "They reach nobody. Follow the link in SNS's confirmation email, or subscribe again."

    def databases(self) -> Iterator[Verdict]:
        """The function does the checking, since only it has the role and the network that its jobs have."""
        if not self._environment.get("EACHTURN_DATABASES"):
            return
        try:
            answer = self._connection.send("check_databases")
        except RequestError as error:
            yield "unknown", str(error)
        else:
            yield from ((one["status"], one["detail"]) for one in answer["checks"])


class _LiveCheck:
    """Takes a built-in job through the deployed stack, and names the part that does not work."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._earlier = {run.run for run in self._latest()}
        self._key: str | None = None

    def verdicts(self) -> Iterator[tuple[str, Verdict]]:
        try:
            yield "live: schedule", self._schedule()
            self._key = self._key or self._connection.send("run_now", job=PROBE, wait=False)["run"]
            yield "live: turns", (turns := self._turns())
            yield "live: sweep", (self._sweep() if turns[0] == "ok" else ("unknown", "The job did not get that far."))
            yield "live: email", self._email()
        except RequestError as error:
            yield "live", ("problem", str(error))
        finally:
            if self._key and self._run().status not in (Status.COMPLETED, Status.PARTIAL):
                with suppress(RequestError):
                    self._connection.send("cancel", job=PROBE, run=self._key)

    def _reader(self) -> RunReader:
        return RunReader.find(self._connection.runtime, PROBE, self._key)

    def _run(self) -> Run:
        return self._reader().run

    def _wait(self, is_over: Callable[[], object], seconds: float = _PATIENCE) -> bool:
        until = time.time() + seconds
        while not (over := is_over()) and time.time() < until:
            self._connection.sleep(_POLL_SECONDS)
        return bool(over)

    def _schedule(self) -> Verdict:
        try:
            outputs = self._connection.outputs("ScheduleGroup", "SchedulerRoleArn", "FunctionArn")
        except Refused as error:
            return "warning", str(error)
        scheduler = self._connection.aws("scheduler")
        named = {"Name": f"{PROBE}.{uuid.uuid4().hex[:12]}", "GroupName": outputs["ScheduleGroup"]}
        try:
            scheduler.create_schedule(
                **named,
                ScheduleExpression=f"at({datetime.now(UTC) + _FIRST_FIRING:%Y-%m-%dT%H:%M:%S})",
                FlexibleTimeWindow={"Mode": "OFF"},
                ActionAfterCompletion="DELETE",
                Target={
                    "Arn": outputs["FunctionArn"],
                    "RoleArn": outputs["SchedulerRoleArn"],
                    "Input": fire_input(PROBE, None),
                },
            )
            has_fired = self._wait(self._find_firing)
        except AWS_ERRORS as error:
            return "unknown", f"No schedule could be made. {no_answer(error)}"
        finally:
            with suppress(*AWS_ERRORS):
                scheduler.delete_schedule(**named)
        if has_fired:
            return "ok", "A schedule fired, and started a run for its time."
        return (
            "problem",
            "A schedule started no run. Check that SchedulerRole may invoke the function, and its dead letters.",
        )

    def _latest(self) -> list[Run]:
        return [reader.run for reader in recent(self._connection.runtime, PROBE, None, 5)]

    def _find_firing(self) -> str | None:
        fired = (run.run for run in self._latest() if run.trigger is Trigger.SCHEDULE)
        self._key = next((key for key in fired if key not in self._earlier), None)
        return self._key

    def _turns(self) -> Verdict:
        run = self._run()
        while run.turns < TURNS - 1 and not run.error:
            if not self._wait(lambda seen=run: (now := self._run()).turns > seen.turns or now.error):  # type: ignore[misc]
                break
            run = self._run()
        if run.turns >= TURNS - 1:
            return "ok", f"{run.turns} turns followed each other through the queue."
        if run.error:
            return "problem", f"Turn {run.turns + 1} met {run.error.code}: {run.error.message}"
        cause = "Check that the role may send to TurnQueue, and that the queue's trigger is enabled."
        cause = (
            "Lambda cuts such a chain unless the function has RecursiveLoop: Allow."
            if run.turns in _RECURSION
            else cause
        )
        return "problem", f"No turn came after turn {run.turns}. {cause}"

    def _sweep(self) -> Verdict:
        if not self._wait(lambda: any(one.code == "JOB_LEASE_EXPIRED" for one in self._run().history)):
            return "problem", "A turn died, and no sweep noticed. Check that the sweep's schedule is enabled."
        # Resume, to save the minute before the retry. That is refused if the retry has just begun.
        with suppress(Refused):
            self._connection.send("resume", job=PROBE, run=self._key, force=True)
        if self._wait(lambda: not self._run().is_going) and self._run().done + self._run().failed == TURNS:
            return "ok", "A turn died, the sweep failed it, and the next one finished the run."
        return "problem", "The run did not end after its dead turn.", ("show", PROBE)

    def _email(self) -> Verdict:
        sent = next(self._connection.runtime.stores.log.entries(self._run().origin), None)
        if sent is None or not sent.made:
            run = self._run()
            why = (sent and sent.error) or (run.error and run.error.message) or "The job did not get that far."
            return "problem", f"No email reached SES's simulator. {why}"
        patience = (sent.at + _EVENT_PATIENCE - datetime.now(UTC)).total_seconds()
        if self._wait(lambda: self._reader().notable_effects, patience):
            return "ok", f"SES took an email to {SIMULATOR}, and its bounce came back."
        return "problem", (
            f"SES took an email to {SIMULATOR}, and no event came back, so bounces go unrecorded and doubts "
            "unconfirmed. Check ConfigurationSetEvents, and the rule JobsFunctionEmailEvents."
        )
