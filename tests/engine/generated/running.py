"""Runs a job on a fresh stack, under faults, with an operator who sees it to its end."""

import random
import re
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

from stripe import CardError

import eachturn
from eachturn import App, BadEvent, Email, Http, Stripe
from eachturn.enumerators import sequence, table_rows
from eachturn.testing import Call, Record, Stack
from eachturn.testing.crash_safety import _quiet
from eachturn.testing.invocation import Invocation

from .faults import Fault, Plan
from .jobs import FLAWS, OUTSIDE, Job, row
from .oracle import load
from .outcomes import Effect, Outcome, Vendor, answer_to, tag
from .stores import STORES

TEMPLATE = Path(__file__).parents[3] / "template.yaml"
PACKAGE = "generated_app"
JOB = "drawn"
NIGHTS = ("2027-01-04T09:00:00Z", "2027-01-05T03:00:00Z")
"""Less than a day apart, since a Stripe `idempotency_key` holds for no longer."""
MOST_RESUMES = 8
THREADS = 4
DOUBTS = ("EMAIL_IN_DOUBT", "STRIPE_IN_DOUBT", "EFFECT_IN_DOUBT")
PUBLIC_NAMES = ("Add", "ConditionFailed", "InvalidEmail", "IterableJob", "NotMade", "REMOVE")


@dataclass(frozen=True)
class Case:
    """How a job is run. As text, `2 threads kill_after:write:3 pause:email:1`."""

    page_size: int
    width: str = "single"
    plan: Plan = ()

    def __str__(self) -> str:
        return " ".join(map(str, (self.page_size, self.width, *self.plan)))

    @classmethod
    def parse(cls, text: str) -> "Case":
        page_size, width, *faults = text.split()
        return cls(int(page_size), width, tuple(map(Fault.parse, faults)))


def failed_row(failure: Record) -> str:
    """Names a failed row as its marks begin: `loop_1/ana`."""
    step = re.search(r"loop_\d(@\d)?", failure.step)
    return f"{step[0] if step else failure.step}/{failure.uid}"


def doubts_in(status: Record) -> list[Record]:
    return [*status.unsettled_emails, *status.unsettled_stripe, *status.unsettled_calls, *status.unsettled_http]


class Operator:
    """Fires, pauses and resumes a job, and tells the truth about a doubt that stopped it. No fault strikes it."""

    def __init__(self, stack: Stack, job: Job, case: Case, module: ModuleType, store: str) -> None:
        self.stack = stack
        self.tables = STORES[store](stack, job)
        self.vendor: Vendor = module.vendor
        self.stops: Counter[str] = Counter()
        """The code of each stop that it met."""
        self.taken_out: set[str] = set()
        """The rows that another writer has deleted or taken out of the filter."""
        self._job, self._case, self._items = job, case, module.ITEMS
        self._draw = random.Random(str(case))
        self._thread = threading.local()
        self._own_invocations: set[Invocation] = set()
        self._new_invocation, stack._new_invocation = stack._new_invocation, self._noted_invocation
        actions = {"pause": self._pause, "meddle": self._meddle, "report": self._report}
        self.hits: list[list[Call]] = [
            fault.arm(stack, **actions, spared=self._is_acting, busy=self.tables.busy) for fault in case.plan
        ]
        """The calls that each fault has struck."""
        self.approves: Callable[[Record], bool] = lambda status: False
        """Is shown each run that has come to rest, and says whether it has approved it."""

    @property
    def struck(self) -> list[Fault]:
        return [fault for fault, hits in zip(self._case.plan, self.hits, strict=True) if hits]

    def fire(self, night: int = 0) -> Record:
        """Sends the schedule's event again when its invocation dies or raises, as Lambda does."""
        for _ in range(20):
            with suppress(Exception):
                if self.stack.fire(JOB, NIGHTS[night]) is not None:
                    break
            self.stack.advance(60)
        else:
            self.stack.fire(JOB, NIGHTS[night])
        return self._see_through(NIGHTS[night].replace("Z", ".000Z"))

    def retry(self, run: Record) -> Record:
        self.stack.faults.clear()
        self.stack.retry_failed(JOB, run=run.run)
        return self._see_through(f"{run.run}#retry-001")

    def mend(self, uid: str) -> None:
        mended = {column: row(uid)[column] for column in FLAWS}
        for item in self._items:
            if item["uid"] == uid:
                item.update(mended)
        for table in ("orders", "members"):
            self.tables.change(table, uid, mended)

    def outcome(self, run: Record) -> Outcome:
        return Outcome(
            effects=self._effects(),
            tables={table: self.tables.rows(table) for table in self._job.tables},
            status=run.status if run.status in ("completed", "partial") else f"{run.status} by {run.error}",
            done=run.done,
            failed=run.failed,
            failures=[(failed_row(failure), failure.code) for failure in run.failures],
            counts=dict(run.counts),
            result=run.get("result"),
        )

    def _effects(self) -> list[Effect]:
        stack = self.stack
        effects = [Effect.email(email.recipients[0], email.subject, email.text) for email in stack.emails]
        # The CRM knows a repeat by its key.
        posts = {call.headers.get("Key", n): call for n, call in enumerate(stack.http.calls) if call.status == 200}
        effects += [Effect("post", call.json.mark, f"{call.url}: {call.json.said}") for call in posts.values()]
        for paid in stack.stripe.objects("payment_intents"):
            if paid.status == "succeeded":
                content = f"{paid.amount} by {paid.payment_method}, {tag(paid.metadata.mark, paid.id)}"
                effects.append(Effect("payment", paid.metadata.mark, content))
        for refund in stack.stripe.objects("refunds"):
            effects.append(Effect("refund", refund.metadata.mark, tag(refund.metadata.mark, refund.payment_intent)))
        return [*effects, *self.vendor.texts.values(), *sys.modules[f"{PACKAGE}.jobs.child"].starts()]

    def _see_through(self, key: str) -> Record:
        """Returns the run's status once it has ended, or no resume gets it further."""
        for resumes in range(MOST_RESUMES + 1):
            status = self._at_rest(key)
            with self._acting():
                if status.status not in ("paused", "stopped") or resumes == MOST_RESUMES:
                    break
                if status.status == "stopped":
                    self.stops[status.error.code] += 1
                    if status.error.code in DOUBTS:
                        self._settle(status)
                    elif self.stops[status.error.code] > 2:
                        break
                # A retry stops if the handler reads the answer of a call that the firing's new totals have changed.
                wants_answer = status.status == "stopped" and "has no answer" in status.error.message
                self.stack.resume(JOB, run=key, **({"changed": "same"} if wants_answer else {}))
        return status

    def _at_rest(self, key: str) -> Record:
        while True:
            self.stack.settle()
            with self._acting():
                status = self.stack.status(JOB, run=key)
                if not self.approves(status):
                    return status

    def _settle(self, status: Record) -> None:
        """Settles the doubts that have no failed row, since those fail the turn."""
        self.stack.advance(600)
        failed = {failure.uid for failure in status.failures}
        for entry in doubts_in(status):
            if entry.row in failed or entry in status.unsettled_stripe:
                continue
            # The doubt ended the turn, so it is the last effect that its row asked for.
            mark, nth = self.vendor.last_asked(entry.row or OUTSIDE)
            happened = sum(effect.mark == mark for effect in self._effects()) >= nth
            answer = {"id": answer_to(mark)} if happened and entry not in status.unsettled_emails else {}
            self.stack.settle_effect(JOB, run=status.run, key=entry.key, happened=happened, **answer)

    def _pause(self) -> None:
        # The run may not exist yet, or may have ended.
        with self._acting(), suppress(BadEvent):
            self.stack.pause(JOB)

    def _report(self) -> None:
        with self._acting():
            for email in self.stack.emails[-1:]:
                self.stack.deliver_ses_event(email)

    def _meddle(self) -> None:
        """Changes, cancels or deletes a row, or changes the settings, as another program might."""
        with self._acting():
            uid = self._draw.choice(self._job.orders)["uid"]
            level = self._draw.randrange(10, 99)
            table, uid, column, value = self._draw.choice(
                (
                    ("orders", uid, "level", level),
                    ("orders", uid, "status", "cancelled"),
                    ("orders", uid, None, None),
                    ("accounts", uid, "level", level),
                    ("settings", "shop", "level", level),
                )
            )
            if column in ("status", None):
                self.taken_out.add(uid)
            if column is None:
                self.tables.delete(table, uid)
            else:
                self.tables.change(table, uid, {column: value})

    def _noted_invocation(self, *arguments, **options) -> Invocation:
        invocation = self._new_invocation(*arguments, **options)
        if getattr(self._thread, "is_acting", False):
            self._own_invocations.add(invocation)
        return invocation

    def _is_acting(self) -> bool:
        """Whether the calling invocation is one of its own. That may have several threads, as `status` does."""
        return self.stack._wire.invocation in self._own_invocations

    @contextmanager
    def _acting(self) -> Iterator[None]:
        with patch.object(self._thread, "is_acting", True, create=True):
            yield


@contextmanager
def deployed(job: Job, case: Case, store: str = "dynamodb") -> Iterator[Operator]:
    """Opens a stack that holds the job, its rows and its faults. The app and its jobs are bare modules."""
    modules = [ModuleType(PACKAGE + name) for name in ("", ".jobs", f".jobs.{JOB}", ".jobs.child")]
    package, jobs, handler, child = modules
    package.__path__ = jobs.__path__ = []
    package.app = App(
        **STORES[store].declared(job),
        email={"shop": Email(sender="shop@example.com")},
        stripe={"shop": Stripe(secret_id="shop")},
        http={"chat": Http("https://chat.example"), "crm": Http("https://crm.example", idempotency_header="Key")},
    )
    _define(handler, job, case)
    started: dict[str, Effect] = {}
    child.starts = started.values
    child.handler = lambda data, ctx: started.update({ctx.job.run_uid: Effect("start", data["mark"], data["said"])})
    with _quiet(), _imported(modules), Stack(TEMPLATE, env={"EACHTURN_APP": PACKAGE}) as stack:
        stack.http.answer("POST", json=lambda call: {"id": answer_to(call.json.mark)})
        stack.http.answer("POST", "/blocked", status=422)
        operator = Operator(stack, job, case, handler, store)
        operator.tables.create()
        yield operator


def _define(module: ModuleType, job: Job, case: Case) -> None:
    vendor = Vendor()
    each_in = {"page_size": case.page_size, "concurrency": THREADS if case.width == "threads" else 1}
    each_in["collect"] = True
    names = vars(module)
    names |= {name: getattr(eachturn, name) for name in PUBLIC_NAMES}
    names |= {"CardError": CardError, "sequence": sequence, "table_rows": table_rows}
    names |= {"vendor": vendor, "members_of": vendor.members_of, "dice": random.Random(str(case))}
    names["clock"] = lambda: datetime.now(UTC).isoformat()
    names |= {"EACH_IN": each_in, "EACH": {**each_in, "lanes": 2 if case.width == "lanes" else 1}}
    # Retries move the clock, and a time-out is not among the faults.
    names["patient"] = eachturn.job(timeout=800, row_timeout=800)
    load(job, names)


@contextmanager
def _imported(modules: list[ModuleType]) -> Iterator[None]:
    sys.modules.update({module.__name__: module for module in modules})
    try:
        yield
    finally:
        for module in modules:
            del sys.modules[module.__name__]
