"""The emulated stack as `eachturn dev` needs it, shared between threads, and the loop that works its runs.

Its transport reaches no real service, records the calls, and can take a service down.
"""

import itertools
import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from eachturn._engine.scope import CURRENT
from eachturn._model.app import App, Table
from eachturn._model.encoding.codec import to_item
from eachturn.errors import SetupError
from eachturn.testing.account import Account, TableShape
from eachturn.testing.driver import SWEEP_SECONDS, watch_at
from eachturn.testing.faults import Call, is_effect
from eachturn.testing.invocation import INVOCATION, Invocation, MovableClock, run_timers
from eachturn.testing.stack import Stack
from eachturn.testing.tables import declared_in
from eachturn.testing.wire import Wire

if TYPE_CHECKING:
    from eachturn.testing.database_rows import Contents, DatabaseRows

T = TypeVar("T")

# The services that can be taken down, by the name that a `Call` gives each.
SERVICES = {
    "sesv2": "SES",
    "stripe": "Stripe",
    "http": "HTTP services",
    "once": "sdk.once",
    "dynamodb": "DynamoDB",
    "sqs": "SQS",
    "postgres": "PostgreSQL",
}
OUTSIDE = ("stripe", "http", "once")
_CALLS_KEPT = 5_000


@dataclass(frozen=True)
class Origin:
    """The run and row that made a call. A preview has no run."""

    job: str | None = None
    run: str | None = None
    row: str | None = None


@dataclass(frozen=True)
class MadeCall:
    """A call to Stripe, over HTTP or through `sdk.once`. Its headers are left out, since they hold secrets."""

    number: int
    time: datetime
    service: str
    operation: str
    params: Mapping[str, Any]
    origin: Origin
    reached: bool
    status: int | None = None
    answer: str = ""


class DevWire(Wire):
    def __init__(self, account: Account, stripe_url: str) -> None:
        super().__init__(account, stripe_url)
        self.http._calls_loopback = False
        self.made: deque[MadeCall] = deque(maxlen=_CALLS_KEPT)
        self._numbers = itertools.count(1)
        self.senders: dict[str, Origin] = {}
        """By each email's message id."""
        self.down: set[str] = set()
        self.kills_after_next_effect = False

    @property
    def invocation(self) -> Invocation | None:
        """The calling invocation. A thread without one's context has none, since it may be serving a page."""
        return INVOCATION.get(None)

    def call_once(self, name: str, function: Callable[[], Any], dry: Any) -> Any:
        """Answers with the dry value. The job's function could reach anything, also in ways that no hook sees."""
        return super().call_once(name, lambda: dry, dry)

    def check_once(self, check: Callable[[], Any]) -> None:
        return None

    def _cross(self, invocation: Invocation | None, call: Call, *, deliver: Callable[[], T], **faults: Any) -> T:
        if invocation is None:
            return deliver()
        invocation.run_timers()
        invocation.check_alive()
        if call.service in self.down:
            self._note(call, None, reached=False)
            raise faults["unreachable"]
        answer = super()._cross(invocation, call, deliver=deliver, **faults)
        self._note(call, answer, reached=True)
        is_outward = call.operation == "SendEmail" or (call.service in OUTSIDE and is_effect(call))
        if is_outward and self.kills_after_next_effect and CURRENT.get(None) is not None:
            self.kills_after_next_effect = False
            invocation.kill()
        return answer

    def _note(self, call: Call, answer: Any, *, reached: bool) -> None:
        scope = CURRENT.get(None)
        origin = Origin(scope.turn.info.job, scope.turn.info.run, call.uid) if scope else Origin()
        if call.operation == "SendEmail" and reached and answer.status_code == 200:
            self.senders[json.loads(answer.content)["MessageId"]] = origin
        if call.service not in OUTSIDE:
            return
        status, body = None, b""
        if reached and call.service == "stripe":
            status, body = answer.status_code, answer.content
        elif reached and call.service == "http":
            status, body = answer.status, answer.body or b""
        what = call.service, call.operation, call.params
        self.made.append(MadeCall(next(self._numbers), datetime.now(UTC), *what, origin, reached, status, _text(body)))


def _text(body: bytes) -> str:
    try:
        return json.dumps(json.loads(body), indent=2, ensure_ascii=False)
    except ValueError:
        return body.decode(errors="replace")


_WAIT_STEP_SECONDS = 0.05
_IDLE_SECONDS = 0.1
_FILE_POLL_SECONDS = 0.5
_ERRORS_KEPT = 5


@dataclass(frozen=True, order=True)
class Upcoming:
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

    def elapsed(self) -> float:
        return self.time() if self.waits else super().elapsed()

    def sleep_until(self, when: float) -> None:
        run_timers()
        invocation = INVOCATION.get(None)
        while (left := when - time.time()) > 0 and not (invocation and invocation.killed):
            if not self.waits:
                self.advance_to(when)
            elif self.moving_to > time.time():
                self.advance_to(min(when, self.moving_to))
            else:
                time.sleep(min(left, _WAIT_STEP_SECONDS))


class DevStack(Stack):
    """Runs job code on the main thread, where time limits work. Any other event runs on the thread that sent it."""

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
        self._unseeded: dict[str, Contents] = {}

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
        """Resets the deadline, so that time spent waiting for the thread does not count against the timeout."""
        invocation.context = replace(invocation.context, deadline=self._new_invocation().context.deadline)

    def deploy_app(self, package: str | App | None) -> None:
        if not package:
            raise SetupError("The template does not set EACHTURN_APP for JobsFunction. Run: eachturn sync")
        super().deploy_app(package)
        # Pages read this while the modules are being replaced.
        self.app = self._app
        for name in self.app.databases.keys() - self._unseeded.keys():
            self._unseeded[name] = self._database(name).save()

    def _declared(self, table: str) -> Table:
        return declared_in(self.app, table)

    @property
    def services(self) -> dict[str, str]:
        """The services that this app's stack can have down."""
        return {name: label for name, label in SERVICES.items() if name != "postgres" or self.app.databases}

    def tables(self) -> list[str]:
        """The app's tables, and then the other tables of its databases, as "main.ledger"."""
        declared = {
            (table.database, self.table_name(name).removeprefix("public.")) for name, table in self.app.tables.items()
        }
        names = list(self.app.tables)
        for database in self.app.databases:
            with self._database(database).rows() as held:
                names += [f"{database}.{name}" for name in held.tables() if (database, name) not in declared]
        return names

    def key(self, table: str) -> list[str] | None:
        """The columns of a table's key, or None if nothing has made the table."""
        if database := self._declared(table).database:
            with self._database(database).rows() as held:
                return found.key if (found := held.named(self.table_name(table))) else None
        return shape.key if (shape := self.shape(table)) else None

    @contextmanager
    def emptied_databases(self) -> Iterator[dict[str, "DatabaseRows"]]:
        """Gives each database as its schema left it. If the block raises, each keeps the rows that it had."""
        self._filled = 0
        with ExitStack() as transactions:
            held = {name: transactions.enter_context(self._database(name).rows()) for name in self.app.databases}
            for name, rows in held.items():
                rows.restore(self._unseeded[name], keep_markers=True)
            yield held

    def jump_to(self, when: float) -> None:
        with self.between_events:
            self._clock.advance_to(when)

    def next_work_at(self) -> list[float]:
        """When a nudge is next due, and when the sweep next has a run to move on."""
        sweeps = [max(watch_at(run), self.next_sweep_at) for run in self._busy_runs()]
        return sweeps + ([] if (nudge := self._queue.next_due()) is None else [nudge])

    def coming(self) -> list[Upcoming]:
        """Each schedule's next firing and each run that waits for its time, soonest first."""
        now = self.now
        found = [Upcoming(one.time, str(one.event.get("job", ""))) for one in self._schedules.coming(now)]
        for run in self._busy_runs():
            at = datetime.fromisoformat(run.due_at) if run.get("due_at") and run.status != "running" else now
            if at > now:
                found.append(Upcoming(at, run.job, run.run, run.status))
            elif not self.turn:
                # With the worker idle, no nudge is on its way, so the run waits for the sweep.
                at = datetime.fromtimestamp(max(watch_at(run), self.next_sweep_at), UTC)
                found.append(Upcoming(at, run.job, run.run, run.status))
        return sorted(due for due in found if due.time > now)

    def shape(self, table: str) -> TableShape | None:
        """Returns None for a table that neither the template nor the seed has made."""
        return self._account.shape(self.table_name(table))

    def empty_dynamodb_tables(self) -> None:
        for table, declared in self.app.tables.items():
            if not declared.database and (shape := self.shape(table)):
                for row in self._scan(table):
                    key = to_item({column: row[column] for column in shape.key})
                    self._account.dynamodb("DeleteItem", TableName=self.table_name(table), Key=key)

    def bucket_name(self, bucket: str) -> str:
        return self._template.name(bucket) if bucket in self._template.ids("AWS::S3::Bucket") else bucket


def _runs_job_code(event: Any) -> bool:
    match event:
        case {"Records": _} | {"action": "fire" | "try"} | {"action": "retry_failed", "dry": True}:
            return True
        case {"action": "run_now"}:
            return bool(event.get("wait", True))
    return False


class Worker:
    """Stands for Scheduler, the queue and the sweep. Call `run` on the main thread, and the rest from any."""

    def __init__(self, stack: DevStack, look_at_files: Callable[[], object]) -> None:
        self._stack = stack
        self._look_at_files = look_at_files
        self._fired_until = stack.now
        self._looked_at = -float("inf")
        self._is_stopping = False

    @property
    def moving_to(self) -> datetime | None:
        when = self._stack._clock.moving_to
        return datetime.fromtimestamp(when, UTC) if when > time.time() else None

    def move_clock(self, to: datetime) -> None:
        """Skips all waits until that time. Each schedule still fires on the way, and each run is worked."""
        self._stack._clock.moving_to = to.timestamp()

    def kill(self) -> bool:
        """Kills the turn under way at its next call. Returns False if there is none."""
        if turn := self._stack.turn:
            turn.killed = True
        return turn is not None

    def stop(self) -> None:
        self._is_stopping = True
        self.kill()

    def run(self) -> None:
        self._stack._clock.waits = True
        try:
            while not self._is_stopping:
                self._run_errand(wait=0 if self._step() else _IDLE_SECONDS)
        finally:
            self._stack._clock.waits = False
            while not self._stack.errands.empty():
                self._stack.errands.get()[1].cancel()

    def _run_errand(self, wait: float) -> None:
        with suppress(Empty):
            errand, outcome = self._stack.errands.get(timeout=wait)
            try:
                # A preview that follows a save must see the new code.
                self._look_at_files()
                outcome.set_result(errand())
            except Exception as error:
                outcome.set_exception(error)
            finally:
                if not outcome.done():
                    outcome.set_exception(CancelledError())

    def _step(self) -> bool:
        """Does one thing that is due. Returns False if there was none."""
        stack = self._stack
        stack.calls.clear()
        del stack.errors[:-_ERRORS_KEPT]
        if time.monotonic() >= self._looked_at + _FILE_POLL_SECONDS:
            self._look_at_files()
            self._looked_at = time.monotonic()
        return self._fire() or self._sweep() or stack.take_turn() or self._skip_ahead()

    def _fire(self) -> bool:
        now = self._stack.now
        due = self._stack._schedules.next_due(self._fired_until, now)
        self._fired_until = due[0].time if due else now
        for firing in due:
            if not self._is_stopping:
                self._stack._send_firing(firing)
        return bool(due)

    def _sweep(self) -> bool:
        if is_due := time.time() >= self._stack.next_sweep_at:
            self._stack.next_sweep_at = time.time() + SWEEP_SECONDS
            self._stack._invoke_unattended({"action": "sweep"})
        return is_due

    def _skip_ahead(self) -> bool:
        if (target := self.moving_to) is None:
            return False
        firings = [firing.time.timestamp() for firing in self._stack._schedules.next_due(self._fired_until, target)]
        self._stack.jump_to(min([target.timestamp(), *firings, *self._stack.next_work_at()]) + 0.001)
        return True
