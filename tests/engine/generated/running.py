"""Runs a job on a fresh stack, under faults, with an operator who sees it to its end."""

import io
import logging
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

from eachturn import App, BadEvent, Email, Http, Stripe, Table
from eachturn.testing import Call, Record, Stack

from .faults import Plan
from .jobs import PRELUDE, Job
from .outcomes import Outcome, Texts, read_outcome, rows_in_doubt

TEMPLATE = Path(__file__).parents[3] / "template.yaml"
PACKAGE = "generated_app"
JOB = "drawn"
SCHEDULED_TIME = "2027-01-04T09:00:00Z"
MOST_RESUMES = 6


@dataclass(frozen=True)
class Played:
    outcome: Outcome
    calls: list[Call]
    hits: list[list[Call]]
    """The calls that each fault struck."""


def play(job: Job, width: str, plan: Plan = ()) -> Played:
    texts: Texts = {}
    with _quiet(), _deployed(job, width, texts) as stack:
        operator = Operator(stack)
        hits = [fault.arm(stack, pause=operator.pause, spared=operator.is_acting) for fault in plan]
        _fire(stack)
        stack.settle()
        calls = list(stack.calls)
        status = operator.status()
        for _ in range(MOST_RESUMES):
            if status.status not in ("paused", "stopped"):
                break
            operator.resume(status)
            stack.settle()
            status = operator.status()
        return Played(read_outcome(stack, status, operator.settled_rows, texts), calls, hits)


@contextmanager
def _deployed(job: Job, width: str, texts: Texts) -> Iterator[Stack]:
    """Defines the app and its job as bare modules."""
    package, jobs, handler = modules = [ModuleType(PACKAGE + name) for name in ("", ".jobs", f".jobs.{JOB}")]
    package.__path__ = jobs.__path__ = []
    package.app = App(
        tables={
            "orders": Table("orders", created="created_at", indexes=["by-status"] if job.indexed else []),
            "accounts": Table("accounts"),
            "notes": Table("notes", created="created_at"),
            "totals": Table("totals"),
        },
        email={"shop": Email(sender="shop@example.com")},
        stripe={"shop": Stripe(secret_id="shop")},
        http={"chat": Http("https://chat.example"), "crm": Http("https://crm.example", idempotency_header="Key")},
    )
    handler.ORDERS, handler.TEXTS = job.open_orders, texts
    exec(PRELUDE + job.source(width), vars(handler))
    sys.modules.update({module.__name__: module for module in modules})
    try:
        with Stack(TEMPLATE, env={"EACHTURN_APP": PACKAGE}) as stack:
            stack.create_table("orders", indexes={"by-status": {"status": "S", "created_at": "S"}})
            stack.create_table("accounts")
            stack.create_table("notes", {"owner": "S", "uid": "S"})
            stack.create_table("totals")
            stack.http.answer("POST", json=lambda call: {"number": len(call.json.row) + len(call.url)})
            for table, rows in job.tables.items():
                stack.fill(table, rows)
            yield stack
    finally:
        for module in modules:
            del sys.modules[module.__name__]


def _fire(stack: Stack) -> None:
    """Sends the schedule's event again when its invocation dies or raises, as Lambda does."""
    for _ in range(20):
        with suppress(Exception):
            if stack.fire(JOB, SCHEDULED_TIME) is not None:
                return
        stack.advance(60)
    stack.fire(JOB, SCHEDULED_TIME)


class Operator:
    """Pauses and resumes the run, and tells it the truth about an email that stopped it. No fault strikes it."""

    def __init__(self, stack: Stack) -> None:
        self.settled_rows: set[str] = set()
        self._stack = stack
        self._thread = threading.local()

    def is_acting(self) -> bool:
        return getattr(self._thread, "is_acting", False)

    def pause(self) -> None:
        # The run may not exist yet, or may have ended.
        with self._acting(), suppress(BadEvent):
            self._stack.pause(JOB)

    def status(self) -> Record:
        with self._acting():
            return self._stack.status(JOB, run=self._stack.runs(JOB)[0].run)

    def resume(self, status: Record) -> None:
        with self._acting():
            resend = status.status == "stopped" and status.error.code == "EMAIL_IN_DOUBT" and self._settle(status)
            self._stack.resume(JOB, run=status.run, **({"resend_in_doubt": True} if resend else {}))

    def _settle(self, status: Record) -> bool:
        """Delivers SES's news of the doubted emails that it took. True if there are others, which it never saw."""
        self.settled_rows |= rows_in_doubt(status)
        doubted = {(*entry.recipients, entry.subject) for entry in status.unsettled_emails}
        for email in self._stack.emails:
            if (*email.recipients, email.subject) in doubted:
                self._stack.deliver_ses_event(email)
        if not self._stack.status(JOB, run=status.run).unsettled_emails:
            return False
        # With leave to resend, one more doubt would rightly be sent twice.
        self._stack.faults.clear()
        return True

    @contextmanager
    def _acting(self) -> Iterator[None]:
        with patch.object(self._thread, "is_acting", True, create=True):
            yield


@contextmanager
def _quiet() -> Iterator[None]:
    """The logs of so many runs would bury the report."""
    level = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(level)
