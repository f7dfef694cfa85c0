"""Sending events and queue messages to the function, always through the Lambda entry point."""

import json
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from functools import cached_property
from typing import Any

from eachturn.handler import handle_on
from eachturn.testing.event_sources import DueSchedule, Message
from eachturn.testing.faults import Call, Faults
from eachturn.testing.invocation import Invocation, LambdaContext, Record, as_record, iso
from eachturn.testing.mailbox import AcceptedEmail, ses_event
from eachturn.testing.tables import Tables

SWEEP_SECONDS = 60
# Scheduler fires within a minute of the time, and Lambda tries such an event three times.
_PRECISION = timedelta(seconds=60)
_TRIES = 3


class Driver(Tables):
    """The part of `Stack` that invokes the function, delivers its nudges and shows what it sent."""

    _last_scheduled = 0
    _kills = 0
    _fired_until: datetime | None = None

    @property
    def calls(self) -> list[Call]:
        """The function's calls to AWS and through `ctx.sdk` so far. Clear the list to count from here."""
        return self._wire.calls

    @property
    def faults(self) -> Faults:
        """Arms faults, as in `stack.faults.lose_answer(operation="SendEmail")`."""
        return self._wire.faults

    @cached_property
    def errors(self) -> list[Exception]:
        """What the function raised where no caller was waiting: from the queue, or from a sweep in `settle`."""
        return []

    @property
    def emails(self) -> list[AcceptedEmail]:
        """What SES accepted, apart from the owner's notices."""
        return list(self._mailbox.emails)

    @property
    def notices(self) -> list[AcceptedEmail]:
        """The emails that were sent to the owner."""
        return list(self._mailbox.notices)

    @property
    def recipients(self) -> list[str]:
        """Each address in `emails`, once for every email it was sent."""
        return [address for email in self.emails for address in email.recipients]

    @property
    def daily_quota(self) -> int | None:
        """How many recipients SES accepts in any 24 hours. Set it to impose one."""
        return self._mailbox.daily_quota

    @daily_quota.setter
    def daily_quota(self, recipients: int | None) -> None:
        self._mailbox.daily_quota = recipients

    @property
    def deliver_twice(self) -> bool:
        """Set it to have every later message of the turn queue delivered twice."""
        return self._queue.deliver_twice

    @deliver_twice.setter
    def deliver_twice(self, twice: bool) -> None:
        self._queue.deliver_twice = twice

    @property
    def nudges(self) -> list[Message]:
        """Every message sent to the turn queue so far."""
        return list(self._queue.sent)

    @property
    def queued(self) -> list[Message]:
        """The messages still in the turn queue, due or not. Removing one from this list loses it."""
        return self._queue.waiting

    @property
    def dead_letters(self) -> list[Message]:
        """The messages that the turn queue has given up on."""
        return list(self._queue.dead_letters)

    def invoke(self, event: Any, *, client_context: object = None) -> Any:
        """Invoke the function with any event, and raise what it raises. `client_context` is Lambda's."""
        return self._invoke(event, self._new_invocation(client_context=client_context))

    def fire(self, job: str, scheduled_time: datetime | str | None = None, **fields: Any) -> Any:
        """Send a schedule's event. Without a time, each call is a new occurrence."""
        if scheduled_time is None:
            scheduled_time = self._next_occurrence()
        elif isinstance(scheduled_time, datetime):
            scheduled_time = iso(scheduled_time.timestamp()).replace(".000", "")
        return self._act("fire", job, {"scheduled_time": scheduled_time, **fields})

    def run_now(self, job: str, **fields: Any) -> Any:
        """Sends the `run_now` event, with `fields` added to it."""
        return self._act("run_now", job, fields)

    def try_job(self, job: str, **fields: Any) -> Any:
        """Sends the `try` event, with `fields` added to it."""
        return self._act("try", job, fields)

    def pause(self, job: str, **fields: Any) -> Any:
        """Sends the `pause` event, with `fields` added to it."""
        return self._act("pause", job, fields)

    def resume(self, job: str, **fields: Any) -> Any:
        """Sends the `resume` event, with `fields` added to it."""
        return self._act("resume", job, fields)

    def cancel(self, job: str, **fields: Any) -> Any:
        """Sends the `cancel` event, with `fields` added to it."""
        return self._act("cancel", job, fields)

    def status(self, job: str, **fields: Any) -> Any:
        """Sends the `status` event, with `fields` added to it."""
        return self._act("status", job, fields)

    def retry_failed(self, job: str, **fields: Any) -> Any:
        """Sends the `retry_failed` event, with `fields` added to it."""
        return self._act("retry_failed", job, fields)

    def settle_effect(self, job: str, **fields: Any) -> Any:
        """Send the `settle` event, which says whether a call happened, or releases an unfinished row."""
        return self._act("settle", job, fields)

    def sweep(self) -> Any:
        """Sends the `sweep` event, as the stack does each minute."""
        return self.invoke({"action": "sweep"})

    def deliver_ses_event(self, email: AcceptedEmail, kind: str = "Send", **details: Any) -> Any:
        """Deliver SES's event about an email. `details` join its outcome, as in `bounceType="Transient"`."""
        return self.invoke(ses_event(email, kind, details))

    def unsubscribe(self, who: AcceptedEmail | str, *, topic: str | None = None) -> None:
        """Opt somebody out, so that their later mail goes to `dropped` and not to `emails`.

        Given an email, its reader clicks its unsubscribe link, and SES's event is delivered. Given an address, it
        leaves `topic`, or else the whole list, with no event.
        """
        if isinstance(who, str):
            self._mailbox.opt_outs.add((who.lower(), topic))
            return
        if who.contact_list is None:
            raise ValueError("This email has no unsubscribe link. Give its connection's Email a contact_list.")
        self._mailbox.opt_outs.add((who.recipients[0].lower(), who.topic))
        self.deliver_ses_event(who, "Subscription")

    @property
    def dropped(self) -> list[AcceptedEmail]:
        """Mail to people who had unsubscribed. `deliver_ses_event(email, "Bounce")` reports one as SES does."""
        return list(self._mailbox.dropped)

    def enqueue(self, body: str) -> None:
        """Put any text in the turn queue."""
        self._account.client("sqs").send_message(QueueUrl=self._queue.url, MessageBody=body)

    def take_turn(self) -> bool:
        """Deliver the message that has been due longest. False if none is due."""
        message = self._queue.receive()
        if message is None:
            return False
        succeeded, answer = self._invoke_unattended(self._queue.batch(message), message._hop)
        if succeeded and not (answer or {}).get("batchItemFailures"):
            self._queue.delete(message)
        return True

    def advance(self, by: float | timedelta) -> None:
        """Moves the clock forward, by seconds or a timedelta. It fires no schedule, so it can stand for an outage."""
        self._clock.advance(by.total_seconds() if isinstance(by, timedelta) else by)

    def settle(self, *, limit: int = 2_000) -> None:
        """Takes turns and sweeps, moving the clock, until every run has ended, stopped or been paused.

        It fires no schedule, and has nothing to do with the `settle` event, which `settle_effect` sends.
        """
        self._settle(limit)

    def run_until(self, time: datetime | str | timedelta, *, limit: int = 2_000) -> None:
        """Moves the clock to `time`, fires each schedule that is on as it falls due, and works the runs meanwhile.

        `time` is a datetime with a zone, its ISO text, or a timedelta from now. `limit` is the most turns and sweeps
        between two scheduled times. A run that waits for a later time is left unfinished.

        Declared schedules are read from the code, so a test need not wait for `eachturn sync`. To turn one on, give the
        stack `parameters={"Stage": "production"}`, or call `stack.client.schedules.resume(job)`.
        """
        until = datetime.fromisoformat(time) if isinstance(time, str) else time
        until = self.now + until if isinstance(until, timedelta) else until
        if until.tzinfo is None:
            raise ValueError(f"run_until was given {time!r}, which has no time zone. Give it one, such as tzinfo=UTC.")
        until, after = until.astimezone(UTC), self.now - _PRECISION
        if until < after:
            raise ValueError(f"run_until was given {time}, and it is already {self.now}. The clock only goes forward.")
        self._declare_schedules()
        after = max(after, self._fired_until or after)
        while True:
            due = self._schedules.next_due(after, until)
            stop = due[0].time if due else until
            self._settle(limit, until=stop.timestamp())
            # The runs may have changed a schedule.
            if due != self._schedules.next_due(after, until):
                continue
            self._clock.advance_to(stop.timestamp())
            self._fired_until = after = max(after, stop)
            if not due:
                return
            for firing in due:
                self._send_firing(firing)

    def _send_firing(self, firing: DueSchedule) -> None:
        any(self._invoke_unattended(firing.event)[0] for _ in range(_TRIES))
        self._schedules.fired(firing)

    def _settle(
        self, limit: int = 2_000, after_kill: Callable[[], object] = lambda: None, until: float = math.inf
    ) -> None:
        last_sweep = 0.0
        for _ in range(limit):
            kills = self._kills
            if self.take_turn():
                if self._kills > kills:
                    after_kill()
                continue
            busy = self._busy_runs()
            if not busy:
                return
            sweep_at = max(min(map(watch_at, busy)), last_sweep + SWEEP_SECONDS)
            nudge_at = self._queue.next_due()
            if min(sweep_at, nudge_at or math.inf) > until:
                return
            if nudge_at is not None and nudge_at <= sweep_at:
                self._clock.advance_to(nudge_at + 0.001)
            else:
                self._clock.advance_to(sweep_at + 0.001)
                last_sweep = time.time()
                self._invoke_unattended({"action": "sweep"})
        left = [f"{run.job} {run.run} is {run.status} ({run.get('error')})" for run in self._busy_runs()]
        raise AssertionError(
            f"Not at rest after {limit} steps: {'; '.join(left) or 'the queue never empties'}. "
            "If the job needs more turns than that, raise `limit`."
        ) from next(reversed(self.errors), None)

    def drain(self, *, limit: int = 2_000) -> None:
        """Deliver messages, with no sweep, until each is handled or dead, moving the clock to the next one due."""
        for _ in range(limit):
            due = self._queue.next_due()
            if due is None:
                return
            self._clock.advance_to(due + 0.001)
            self.take_turn()
        raise AssertionError(f"The queue still holds {len(self.queued)} messages after {limit} deliveries.")

    def run_to_end(self, job: str, **fields: Any) -> Record:
        """Fire the job, settle, and return the run's record."""
        answer = self.fire(job, **fields)
        self.settle()
        return self.run(job, (answer or {}).get("run"))

    def _next_occurrence(self) -> str:
        self._last_scheduled = max(int(time.time()), self._last_scheduled + 1)
        self._clock.advance_to(self._last_scheduled)
        return iso(self._last_scheduled).replace(".000", "")

    def _act(self, action: str, job: str, fields: dict[str, Any]) -> Any:
        return self.invoke({"action": action, "job": job, **fields})

    def _new_invocation(self, hop: int = 0, client_context: object = None) -> Invocation:
        deadline = time.time() + int(self._template.function("Timeout", default=3))
        return Invocation(LambdaContext(deadline, client_context), max(hop, 1))

    def _invoke(self, event: Any, invocation: Invocation) -> Any:
        self._account.require_open()
        event = json.loads(json.dumps(event))
        answer = None
        try:
            answer = self._wire.run(invocation, lambda: handle_on(self._runtime, event, invocation.context))
            invocation.check_alive()
        except BaseException as error:
            if not invocation.killed or isinstance(error, KeyboardInterrupt):
                raise
        if invocation.test_error:
            raise invocation.test_error
        if invocation.killed:
            self._kills += 1
            self.cold_start()
            return None
        return as_record(json.loads(json.dumps(answer, default=_as_lambda_would)))

    def _invoke_unattended(self, event: Any, hop: int = 0) -> tuple[bool, Any]:
        invocation = self._new_invocation(hop)
        try:
            answer = self._invoke(event, invocation)
        except Exception as error:
            if error is invocation.test_error:
                raise
            self.errors.append(error)
            return False, None
        return not invocation.killed, answer


def watch_at(run: Record) -> float:
    return datetime.fromisoformat(run.watch_at).timestamp() if "watch_at" in run else 0.0


def _as_lambda_would(value: object) -> float:
    if isinstance(value, Decimal):
        return float(value)
    raise TypeError(f"Lambda cannot return a {type(value).__name__} as JSON.")
