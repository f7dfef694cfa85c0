"""The emulated stack as `eachturn dev` needs it: shared between threads, and with a clock that waits."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from queue import SimpleQueue
from typing import Any, TypeVar

from eachturn._dev.wire import DevWire
from eachturn._model.app import App
from eachturn._model.encoding.codec import to_item
from eachturn._model.schedules import Schedule
from eachturn.errors import SetupError
from eachturn.testing.driver import SWEEP_SECONDS, watch_at
from eachturn.testing.invocation import INVOCATION, Invocation, MovableClock, run_timers
from eachturn.testing.schedules import Firing
from eachturn.testing.stack import Stack

T = TypeVar("T")

_GLANCE = 0.05


@dataclass(frozen=True)
class Shape:
    key: list[str]
    # The type of each column that is in the table's key or an index's.
    kinds: dict[str, str]


@dataclass(frozen=True, order=True)
class Due:
    """A schedule's next firing, or the time at which a run goes on. A firing has no `run`."""

    time: datetime
    job: str
    run: str = ""
    status: str = ""


class DevClock(MovableClock):
    """Once `waits` is set, a job's `rate` and SES's take as long as on Lambda. A test's clock skips those waits."""

    waits = False
    moving_to = 0.0
    """Waits are skipped until the clock reads this."""

    def sleep_until(self, when: float) -> None:
        run_timers()
        invocation = INVOCATION.get(None)
        while (left := when - time.time()) > 0 and not (invocation and invocation.killed):
            if not self.waits:
                self.advance_to(when)
            elif self.moving_to > time.time():
                self.advance_to(min(when, self.moving_to))
            else:
                time.sleep(min(left, _GLANCE))


class DevStack(Stack):
    """Job code runs on the main thread, where its time limits work. Any other event is answered by its sender's."""

    _wire_class = DevWire
    _wire: DevWire
    _clock_class = DevClock
    _clock: DevClock
    app: App

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.errands: SimpleQueue[tuple[Callable[[], Any], Future[Any]]] = SimpleQueue()
        """What other threads have asked the main thread to do."""
        self.between_events = threading.RLock()
        """Held by a thread that answers an event itself, and while the code is replaced or the clock jumps."""
        self.turn: Invocation | None = None
        """The main thread's invocation, if it is in one that can run job code."""
        self.next_sweep_at = 0.0

    @property
    def wire(self) -> DevWire:
        return self._wire

    @property
    def package(self) -> str:
        return os.environ["EACHTURN_APP"]

    def on_main_thread(self, errand: Callable[[], T]) -> T:
        """Waits for the turn under way to end, and returns or raises what the errand does."""
        if threading.current_thread() is threading.main_thread():
            return errand()
        outcome: Future[T] = Future()
        self.errands.put((errand, outcome))
        return outcome.result()

    def _invoke(self, event: Any, invocation: Invocation) -> Any:
        invoke = super()._invoke

        def as_turn() -> Any:
            self._start_clock(invocation)
            self.turn = invocation
            try:
                return invoke(event, invocation)
            finally:
                self.turn = None

        if self._wire.invocation:
            return invoke(event, invocation)
        if _runs_job_code(event):
            return self.on_main_thread(as_turn)
        with self.between_events:
            self._start_clock(invocation)
            return invoke(event, invocation)

    def _start_clock(self, invocation: Invocation) -> None:
        """Its wait for its place takes nothing from its time."""
        invocation.context = replace(invocation.context, deadline=self._new_invocation().context.deadline)

    def deploy_app(self, package: str | App | None) -> None:
        if not package:
            raise SetupError("The template does not set EACHTURN_APP for JobsFunction. Run: eachturn sync")
        super().deploy_app(package)
        # Pages read this while the modules are being replaced.
        self.app = self._app

    def _declared(self, table: str) -> Any:
        return self.app.tables[table]

    def declare_schedules(self, job: str, schedules: Sequence[Schedule]) -> None:
        self._schedules.declare(job, schedules)

    def jump_to(self, when: float) -> None:
        with self.between_events:
            self._clock.advance_to(when)

    def firings_due(self, after: datetime, until: datetime) -> list[Firing]:
        return self._schedules.next_due(after, until)

    def send_firing(self, firing: Firing) -> None:
        self._send_firing(firing)

    def send_sweep(self) -> None:
        self.next_sweep_at = time.time() + SWEEP_SECONDS
        self._invoke_unattended({"action": "sweep"})

    def next_work_at(self) -> list[float]:
        """When a nudge is next due, and when the sweep next has a run to move on."""
        sweeps = [max(watch_at(run), self.next_sweep_at) for run in self._busy_runs()]
        return sweeps + ([] if (nudge := self._queue.next_due()) is None else [nudge])

    def coming(self) -> list[Due]:
        """Each schedule's next firing and each run that waits for its time, soonest first."""
        now = self.now
        found = [Due(one.time, str(one.event.get("job", ""))) for one in self._schedules.coming(now)]
        for run in self._busy_runs():
            at = datetime.fromisoformat(run.due_at) if run.get("due_at") and run.status != "running" else now
            if at > now:
                found.append(Due(at, run.job, run.run, run.status))
            elif not self.turn:
                # With the worker idle, no nudge is on its way, so the run waits for the sweep.
                at = datetime.fromtimestamp(max(watch_at(run), self.next_sweep_at), UTC)
                found.append(Due(at, run.job, run.run, run.status))
        return sorted(due for due in found if due.time > now)

    def shape(self, table: str) -> Shape | None:
        """Returns None for a table that neither the template nor the seed has made."""
        dynamodb = self.client("dynamodb")
        try:
            described = dynamodb.describe_table(TableName=self.table_name(table))["Table"]
        except dynamodb.exceptions.ResourceNotFoundException:
            return None
        kinds = {column["AttributeName"]: column["AttributeType"] for column in described["AttributeDefinitions"]}
        return Shape([part["AttributeName"] for part in described["KeySchema"]], kinds)

    def empty_tables(self) -> None:
        for table in self.app.tables:
            if shape := self.shape(table):
                for row in self._scan(table):
                    key = to_item({column: row[column] for column in shape.key})
                    self.client("dynamodb").delete_item(TableName=self.table_name(table), Key=key)
        self._filled = 0

    def bucket_name(self, bucket: str) -> str:
        return self._template.name(bucket) if bucket in self._template.ids("AWS::S3::Bucket") else bucket


def _runs_job_code(event: Any) -> bool:
    match event:
        case {"Records": _} | {"action": "fire" | "try"} | {"action": "retry_failed", "dry": True}:
            return True
        case {"action": "run_now"}:
            return bool(event.get("wait", True))
    return False
