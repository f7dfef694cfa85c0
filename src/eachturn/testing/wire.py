"""The function's transport in a test. Every request crosses it, below the SDKs' retries, and meets the faults."""

import contextvars
import functools
import io
import json
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar
from unittest.mock import patch
from urllib.parse import urlsplit

import requests
from botocore.endpoint import Endpoint
from botocore.exceptions import EndpointConnectionError, ReadTimeoutError
from botocore.httpsession import URLLib3Session

from eachturn._client.connection import USER_AGENT
from eachturn._deploy.template import REGION
from eachturn._effects import socket_audit
from eachturn._effects.http.answers import HttpAnswer, NoHttpAnswer
from eachturn._effects.http.transport import Destination
from eachturn._engine import scope as scope
from eachturn._model.app import Table
from eachturn._model.encoding.codec import to_wire
from eachturn._store.runtime import Transport
from eachturn.errors import NotMade, SetupError
from eachturn.testing.account import OWN_CLIENT, Account, error_response, shared_session
from eachturn.testing.faults import Armed, Call, ErrorAnswer, Faults, Kind, table_parts
from eachturn.testing.http_services import HttpCall, HttpServices
from eachturn.testing.invocation import INVOCATION, Invocation, own_alarm
from eachturn.testing.stripe_server import flat_params

if TYPE_CHECKING:
    from eachturn.testing.database import ScratchDatabase

T = TypeVar("T")


@functools.cache
def _function_client(service: str, region: str, settings: frozenset[tuple[str, str]]) -> Any:
    """Makes each of the function's AWS clients once in a process, since a test has many cold starts."""
    session = shared_session() if region == REGION else None
    return Transport(session).aws_client(service)


class Wire(Transport):
    def __init__(self, account: Account, stripe_url: str) -> None:
        super().__init__(shared_session())
        self.calls: list[Call] = []
        self.faults = Faults()
        self.http = HttpServices()
        self.table_names: dict[str, str] = {}
        self.declared: dict[str, dict[str, Table]] = {}
        """The App's tables that are kept in each DynamoDB table."""
        self.databases: dict[str, ScratchDatabase] = {}
        """What stands in for each of the App's databases."""
        self.database_tables: dict[str, tuple[str, ...]] = {}
        """The App's tables that are kept in each database."""
        self.answers_to_client: dict[str, Callable[[Any], Any]] = {}
        """What answers each operation that `Client` asks of Lambda and CloudFormation."""
        self._account = account
        self._stripe_url = stripe_url
        self._running: list[Invocation] = []
        self._lock = threading.RLock()

    @property
    def invocation(self) -> Invocation | None:
        """The calling invocation. A thread started without its parent's context belongs to the latest one."""
        return INVOCATION.get(next(reversed(self._running), None))

    def run(self, invocation: Invocation, function: Callable[[], T]) -> T:
        self._running.append(invocation)
        try:
            return _isolated(invocation, function)
        finally:
            self._running.remove(invocation)

    @contextmanager
    def installed(self) -> Iterator[None]:
        """Takes every request of botocore, and each one that requests sends to the Stripe server.

        botocore's events reach only the clients that are made afterwards. Its classes are patched instead, so that a
        client which a job's module made on import cannot reach AWS either.
        """
        create_request, send = Endpoint.create_request, requests.Session.send

        def name_operation(endpoint: Endpoint, params: Any, operation_model: Any = None) -> Any:
            request: Any = create_request(endpoint, params, operation_model)
            request.operation = operation_model
            request.agent = params["context"]["client_config"].user_agent_extra or ""
            return request

        def send_with_requests(session: requests.Session, request: Any, **options: Any) -> requests.Response:
            deliver = functools.partial(send, session, request, **options)
            if request.url.startswith(self._stripe_url + "/"):
                return self._send_stripe(request, deliver)
            if invocation := self.invocation:
                invocation.run_timers()
                invocation.check_alive()
            return deliver()

        with (
            patch.object(Endpoint, "create_request", name_operation),
            patch.object(URLLib3Session, "send", lambda _, request: self.send_aws(request)),
            patch.object(requests.Session, "send", send_with_requests),
        ):
            yield

    def aws_client(self, service: str) -> Any:
        settings = frozenset((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
        return _function_client(service, os.environ.get("AWS_DEFAULT_REGION", ""), settings)

    def resolve(self, host: str, port: int) -> list[str]:
        return self.http._resolve(host)

    def send_aws(self, request: Any) -> Any:
        if not hasattr(request, "operation"):
            # botocore is looking for credentials or a region, outside any client.
            raise EndpointConnectionError(endpoint_url=request.url)
        if USER_AGENT in request.agent and (answer := self.answers_to_client.get(request.operation.name)):
            return answer(request)
        model = request.operation.service_model
        params = json.loads(request.body or "{}") if model.protocol == "json" or model.service_name == "sesv2" else {}
        tables = tuple(dict.fromkeys(name for table, part in table_parts(params) for name in self._names(table, part)))
        call = _call(model.service_name, request.operation.name, params, tables)
        invocation = None if request.agent == OWN_CLIENT else self.invocation
        if USER_AGENT in request.agent:
            # A `Client` on another thread, such as the console's, is no part of the turn that is under way.
            invocation = INVOCATION.get(None)
        if invocation:
            socket_audit.saw(f"{model.service_name} (AWS)")
        return self._cross(
            invocation,
            call,
            deliver=lambda: self._account.answer(call, request, hop=invocation.hop if invocation else 0),
            deliver_half=lambda: self._account.answer_half(call, request),
            refuse=functools.partial(error_response, request),
            unreachable=EndpointConnectionError(endpoint_url=request.url),
            unanswered=ReadTimeoutError(endpoint_url=request.url),
        )

    def _names(self, table: str, part: Any) -> list[str]:
        """Returns the App's names for a table. If several share it, a request's `fixed` values narrow them down."""
        sharing = self.declared.get(table, {})
        if len(sharing) < 2:
            return [self.table_names.get(table, table)]
        sent = json.dumps(part)
        possible = [
            name
            for name, declared in sharing.items()
            if all(json.dumps(to_wire(value), default=repr) in sent for value in declared.fixed.values())
        ]
        return possible if any(sharing[name].fixed for name in possible) else list(sharing)

    def _send_stripe(self, request: Any, deliver: Callable[[], requests.Response]) -> requests.Response:
        url = urlsplit(request.url)
        params = flat_params(request.headers.get("Content-Type", ""), request.body, url.query)
        params = {name: value for name, value in params.items() if value != ""}
        return self._cross(
            self.invocation,
            _call("stripe", f"{request.method} {url.path}", params),
            deliver=deliver,
            refuse=_stripe_error,
            unreachable=requests.ConnectTimeout("Could not connect to Stripe."),
            unanswered=requests.ReadTimeout("Stripe's answer timed out."),
        )

    def send_http(self, deliver: Callable[[Any, Any], Any], request: Any, route: Destination) -> Any:
        (url, _, query), body = request.url.partition("?"), request.body or b""
        call = _call("http", f"{request.method} {url}", {"query": query, "body": body.decode(errors="replace")})
        sent = HttpCall(request.method, request.url, request.headers.copy(), body, call.uid)

        def serve() -> Any:
            if self.http._is_really_called(route.address or urlsplit(sent.url).hostname or ""):
                answer = deliver(request, route)
            else:
                answer = self.http._serve(sent)
                answer = answer if len(answer.body or b"") <= route.max_bytes else HttpAnswer(answer.status, body=None)
            if isinstance(answer, HttpAnswer) or answer.left:
                sent.status = answer.status if isinstance(answer, HttpAnswer) else None
                self.http.calls.append(sent)
            return answer

        try:
            return self._cross(
                self.invocation,
                call,
                deliver=serve,
                refuse=_http_error,
                unreachable=_Unanswered(NoHttpAnswer("no connection was made", left=False)),
                unanswered=_Unanswered(NoHttpAnswer("its answer timed out", left=True)),
            )
        except _Unanswered as fault:
            return fault.args[0]

    def database_url(self, name: str) -> str:
        """Never returns None, which would send the function to the database that the app names."""
        if name not in self.databases:
            raise SetupError(
                f"The database {name!r} was added to the App after its deploy. Call stack.deploy_app again."
            )
        return self.databases[name].url

    def call_database(self, name: str, action: str, call: Callable[[], T]) -> T:
        from eachturn.testing.database import error_with

        def refuse(refusal: ErrorAnswer) -> NoReturn:
            raise error_with(refusal.code, refusal.message)

        def deliver() -> T:
            try:
                return call()
            except Exception:
                # A commit that the server refuses has no effect, so it must not use up a fault.
                if action == "commit":
                    with self._lock:
                        self.faults._discount(made)
                raise

        made = _call("postgres", action, {"database": name}, self.database_tables.get(name, ()))
        return self._cross(
            self.invocation,
            made,
            deliver=deliver,
            refuse=refuse,
            unreachable=error_with("08001", "Could not connect to the server."),
            unanswered=error_with("08006", "The connection was lost before the server's answer came."),
        )

    def call_once(self, name: str, function: Callable[[], Any], dry: Any) -> Any:
        def refuse(refusal: ErrorAnswer) -> None:
            raise NotMade(refusal.message, code=refusal.code)

        return self._cross(
            self.invocation,
            _call("once", name, {}),
            deliver=function,
            refuse=refuse,
            unreachable=NotMade("Could not connect to the service."),
            unanswered=TimeoutError("The service's answer timed out."),
        )

    def _cross(
        self,
        invocation: Invocation | None,
        call: Call,
        *,
        deliver: Callable[[], T],
        refuse: Callable[[ErrorAnswer], T],
        unreachable: Exception,
        unanswered: Exception,
        deliver_half: Callable[[], T] | None = None,
    ) -> T:
        """Records a call, and delivers it unless a fault strikes. The keywords say how this service fails."""
        if invocation is None:
            return deliver()
        invocation.run_timers()
        with self._lock:
            invocation.check_alive()
            self.calls.append(call)
            with _test_code(invocation, Exception):
                faults = self.faults._striking(call)
        kinds = {fault.kind for fault in faults}
        _run_callbacks(invocation, faults, Kind.RUN_BEFORE)
        if Kind.KILL_BEFORE in kinds:
            invocation.kill()
        if Kind.FAIL_TO_CONNECT in kinds:
            raise unreachable
        if Kind.LEAVE_UNPROCESSED in kinds and deliver_half:
            deliver = deliver_half
        refusal = next((fault.refusal for fault in faults if fault.refusal), None)
        answer = refuse(refusal) if refusal else deliver()
        _run_callbacks(invocation, faults, Kind.RUN_AFTER)
        if Kind.KILL_AFTER in kinds:
            invocation.kill()
        if Kind.LOSE_ANSWER in kinds:
            raise unanswered
        return answer


class _Unanswered(Exception):
    pass


def _isolated(invocation: Invocation | None, function: Callable[[], T]) -> T:
    """Runs a function as if in another process: with a new context and its own alarm."""
    context = contextvars.Context()
    context.run(INVOCATION.set, invocation)
    with own_alarm():
        return context.run(function)


@contextmanager
def _test_code(invocation: Invocation, errors: type[BaseException]) -> Iterator[None]:
    """Kills the invocation if the test's code raises, and keeps the error. The function would take it for AWS's."""
    try:
        yield
    except errors as error:
        invocation.test_error = error
        invocation.kill()


def _run_callbacks(invocation: Invocation, faults: list[Armed], kind: Kind) -> None:
    for fault in faults:
        if fault.kind is kind and fault.callback:
            invocation.was_frozen = True
            with _test_code(invocation, BaseException):
                _isolated(None, fault.callback)


def _call(service: str, operation: str, params: Mapping[str, Any], tables: tuple[str, ...] = ()) -> Call:
    row = scope.CURRENT.get(None)
    return Call(service, operation, tables, row.uid if row else None, params, claimed=bool(row and row.call_in_flight))


def _http_error(refusal: ErrorAnswer) -> HttpAnswer | NoHttpAnswer:
    error = {"code": refusal.code, "message": refusal.message, **refusal.fields}
    return HttpAnswer(refusal.status, {"Content-Type": "application/json"}, json.dumps(error).encode())


def _stripe_error(refusal: ErrorAnswer) -> requests.Response:
    response = requests.Response()
    response.status_code = refusal.status
    error = {"type": "api_error", "code": refusal.code, "message": refusal.message, **refusal.fields}
    response.raw = io.BytesIO(json.dumps({"error": error}).encode())
    return response
