"""What outlives an invocation: the settings, the stores, the clock, the transport and the cached secrets.

The clock, the transport and the observer are passed in. The test harness passes subclasses of its own, and a page size.
"""

from __future__ import annotations

import importlib
import socket
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime
from typing import Any, NamedTuple, TypeVar

import botocore
import msgspec
from aws_lambda_powertools import Logger
from aws_lambda_powertools.metrics import EphemeralMetrics, MetricUnit
from botocore.config import Config
from botocore.session import Session

from eachturn._model.app import App
from eachturn._model.entries import Entry
from eachturn._store.journals import JournalStore
from eachturn._store.locks import LockStore
from eachturn._store.log import LogStore
from eachturn._store.references import ReferenceStore
from eachturn._store.runs import RunStore
from eachturn._store.summaries import SummaryStore
from eachturn.errors import SetupError, remedy_for
from eachturn.settings import Settings

T = TypeVar("T")

# Tries, and seconds to wait for an answer. SES gets one try: botocore would repeat a send whose answer was lost.
_CALLS = {"dynamodb": (4, 5), "sesv2": (1, 10), "events": (2, 3), "s3": (1, 60)}
_OTHER_CALLS = (3, 10)
_CONNECTIONS = 70
# A client that makes only one try opens a new connection after this many idle seconds.
_MAX_IDLE = 5
_BULKY_READS = {"dynamodb": ("GetItem", "BatchGetItem", "Query", "Scan")}
_FREQUENT_WRITES = {
    "dynamodb": ("PutItem", "UpdateItem", "TransactWriteItems", "BatchWriteItem"),
    "sesv2": ("SendEmail",),
}


def _parse_as_json(response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any) -> None:
    """Parses a read's answer as plain JSON, unless it holds binary values. botocore's own parser is far slower."""
    body = response_dict["body"]
    if response_dict["status_code"] == 200 and body and b'"B"' not in body and b'"BS"' not in body:
        customized_response_dict.update(msgspec.json.decode(body))
        response_dict["body"] = b"{}"


def _as_builtin(value: Any) -> str | bytes:
    """msgspec refuses the subclasses of text and bytes that botocore takes, such as a template engine's `Markup`."""
    return bytes(memoryview(value)) if isinstance(value, bytes) else str.__str__(value)


def _encode_as_json(params: dict[str, Any], context: dict[str, Any], **_: Any) -> dict[str, Any]:
    """Encodes a write as plain JSON, which is faster. botocore keeps the table's name, to pick the endpoint."""
    context["eachturn_body"] = msgspec.json.encode(params, enc_hook=_as_builtin)
    if "RequestItems" in params:
        return {"RequestItems": {table: [] for table in params["RequestItems"]}}
    return {"TableName": params["TableName"]} if "TableName" in params else {}


def _send_as_json(params: dict[str, Any], context: dict[str, Any], **_: Any) -> None:
    params["body"] = context["eachturn_body"]


class Stores(msgspec.Struct, frozen=True):
    """eachturn's own two tables. Every call on them raises `StoreUnavailable` when DynamoDB cannot serve it."""

    runs: RunStore
    log: LogStore
    journals: JournalStore
    locks: LockStore
    references: ReferenceStore
    summaries: SummaryStore


class Clock:
    def time(self) -> float:
        return time.time()

    def elapsed(self) -> float:
        """Seconds since an arbitrary moment, for deciding when to poll. A test's clock counts only what it skips."""
        return self.time()

    def sleep_until(self, when: float) -> None:
        time.sleep(max(0, when - self.time()))

    def call_later(self, seconds: float, function: Callable[[], object]) -> None:
        """Calls the function in the background, after that many seconds."""
        timer = threading.Timer(seconds, function)
        timer.daemon = True
        timer.start()


class Transport:
    """How calls leave the process: to AWS, over `sdk.http` and through `sdk.once`."""

    def __init__(self, session: Session | None = None) -> None:
        self._session: Any = session or Session()
        self._last_call_at: dict[str, float] = {}
        self._closing = threading.Lock()

    def aws_client(self, service: str) -> Any:
        tries, patience = _CALLS.get(service, _OTHER_CALLS)
        config = Config(
            retries={"mode": "standard", "total_max_attempts": tries},
            connect_timeout=2,
            read_timeout=patience,
            max_pool_connections=_CONNECTIONS,
            parameter_validation=False,
            tcp_keepalive=True,
            # botocore would otherwise work this header out twice in each call.
            user_agent=f"eachturn Botocore/{botocore.__version__}",
        )
        client = self._session.create_client(service, config=config)
        for operation in _BULKY_READS.get(service, ()):
            client.meta.events.register(f"before-parse.{service}.{operation}", _parse_as_json)
        for operation in _FREQUENT_WRITES.get(service, ()):
            client.meta.events.register(f"provide-client-params.{service}.{operation}", _encode_as_json)
            client.meta.events.register(f"before-call.{service}.{operation}", _send_as_json)
        if tries == 1:
            client.meta.events.register("before-send", lambda **_: self._close_if_idle(service, client))
        return client

    def distrust_connections(self) -> None:
        """Makes each one-try client reconnect for its next call, since Lambda drops connections while it is frozen."""
        self._last_call_at.clear()

    def _close_if_idle(self, service: str, client: Any) -> None:
        """Closes idle connections. A call on a dead one fails as if its answer was lost, and would be left in doubt."""
        with self._closing:
            now = time.time()
            if now - self._last_call_at.get(service, 0) > _MAX_IDLE:
                client.close()
            self._last_call_at[service] = now

    def resolve(self, host: str, port: int) -> list[str]:
        """Returns the host's addresses, or none if its name does not resolve."""
        try:
            found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            return []
        return list(dict.fromkeys(str(place[4][0]) for place in found))

    def send_http(self, deliver: Callable[[Any, Any], T], request: Any, route: Any) -> T:
        return deliver(request, route)

    def database_url(self, name: str) -> str | None:
        """Returns the URL of a server that stands in for one of the app's databases, as the harness's does."""
        return None

    def call_database(self, name: str, action: str, call: Callable[[], T]) -> T:
        """Makes one try of a "read" or a "write" or, inside a write, sends its "commit"."""
        return call()

    def call_once(self, name: str, function: Callable[[], Any], dry: Any) -> Any:
        """Calls the function of an `sdk.once`. `eachturn dev` returns `dry` instead."""
        return function()

    def check_once(self, check: Callable[[], Any]) -> Any:
        """Calls the `check` of an `sdk.once`. `eachturn dev` does not."""
        return check()


class ActPlace(NamedTuple):
    """Where an act stands in its function: how many came before it, and whether the history must hold it already."""

    number: int
    is_replayed: bool


class Observer:
    """Is told of each act of a job. This one ignores them, and `assert_crash_safe` passes one that compares them."""

    def effect_asked(self, effect: Any, place: ActPlace) -> None:
        """The job has asked for an effect, which is not in the row's history yet."""

    def writes_asked(self, scope: Any, writes: Any, place: ActPlace) -> None:
        """The job has asked for writes to its tables, which are not in the row's history yet."""

    def sql_asked(self, scope: Any, name: str, statement: Any, place: ActPlace) -> None:
        """The job has called `write_sql`, which is not in the row's history yet. A function has no `statement`."""

    def call_answered(self, outcome: Entry) -> None:
        """A claimed call has returned, and its outcome is not stored yet."""

    def page_running(self, fn: Callable[[Any], Any]) -> AbstractContextManager[None]:
        """Returns a context that surrounds one page's calls of a row's function."""
        return nullcontext()


class Runtime:
    def __init__(
        self,
        settings: Settings,
        transport: Transport | None = None,
        clock: Clock | None = None,
        observer: Observer | None = None,
        page_size: int | None = None,
    ) -> None:
        """With `page_size`, every loop has pages of that size and no lanes, whatever its job asks for."""
        self.settings = settings
        self.page_size = page_size
        self.transport = transport or Transport()
        self.observer = observer or Observer()
        clock = clock or Clock()
        self.clock, self.sleep_until, self.call_later = clock.time, clock.sleep_until, clock.call_later
        self.elapsed = clock.elapsed
        self.log = Logger(service="eachturn")
        # Lambda's id of the invocation under way.
        self.request_id: str | None = None
        self._made: dict[Hashable, Any] = {}
        self._making = threading.RLock()

    def now(self) -> datetime:
        """The time, to the millisecond that records keep."""
        return datetime.fromtimestamp(int(self.clock() * 1000) / 1000, UTC)

    def measure(self, job: str | None = None, **counts: int) -> None:
        """Writes CloudWatch metrics to the log, for one job or for the whole stack."""
        metrics = EphemeralMetrics(namespace="eachturn", service="eachturn")
        metrics.add_dimension("stack", self.settings.stack)
        if job:
            metrics.add_dimension("job", job)
        for name, count in counts.items():
            metrics.add_metric(name, MetricUnit.Count, count)
        metrics.flush_metrics()

    def once(self, name: Hashable, make: Callable[[], T]) -> T:
        """Makes something on first use and keeps it while the function is warm."""
        if name not in self._made:
            with self._making:
                if name not in self._made:
                    self._made[name] = make()
        made: T = self._made[name]
        return made

    @property
    def app(self) -> App:
        return self.once("app", self._import_app)

    def _import_app(self) -> App:
        app = getattr(importlib.import_module(self.settings.app), "app", None)
        if not isinstance(app, App):
            raise SetupError(
                f"The package {self.settings.app!r}, which EACHTURN_APP names, has no `app`. "
                "Add `app = App(...)` to its __init__.py."
            )
        return app

    def client(self, service: str) -> Any:
        return self.once(("client", service), lambda: self.transport.aws_client(service))

    @property
    def stores(self) -> Stores:
        return self.once("stores", self._make_stores)

    def _make_stores(self) -> Stores:
        client, settings = self.client("dynamodb"), self.settings
        return Stores(
            RunStore(client, settings.runs_table, self.now, settings.keep_runs_days),
            LogStore(client, settings.log_table),
            JournalStore(client, settings.log_table),
            LockStore(client, settings.log_table),
            ReferenceStore(client, settings.log_table),
            SummaryStore(client, settings.log_table),
        )


_SECRET_CACHE_SECONDS = 300


def read_secret(runtime: Runtime, secret_id: str, *, code: str) -> str:
    from aws_lambda_powertools.utilities.parameters import GetParameterError

    try:
        return str(_secrets(runtime).get(secret_id, max_age=_SECRET_CACHE_SECONDS))
    except GetParameterError as error:
        remedy = remedy_for(error, "Create it in Secrets Manager, in the stack's region.")
        raise SetupError(f"The secret {secret_id!r} cannot be read: {error}. {remedy}", code=code) from None


def forget_secrets(runtime: Runtime) -> None:
    """Call it when a secret was refused, so that the next turn sees its replacement."""
    _secrets(runtime).clear_cache()


def _secrets(runtime: Runtime) -> Any:
    # Imported late, to keep it out of the cold start of a job that uses no secret.
    from aws_lambda_powertools.utilities.parameters import SecretsProvider

    return runtime.once("secrets", lambda: SecretsProvider(boto3_client=runtime.client("secretsmanager")))
