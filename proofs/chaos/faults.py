"""Faults at a worker's HTTP calls, and at its statements and COMMITs.

They strike below botocore, the Stripe SDK and SQLAlchemy, whose own retries stay in play.
"""

import io
import json
import os
import random
import signal
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psycopg
from urllib3 import HTTPConnectionPool, HTTPResponse
from urllib3.exceptions import ProtocolError

from proofs.chaos.account import LOG_TABLE, RUNS_TABLE
from proofs.chaos.clock import Clock

KILL_BEFORE, KILL_AFTER = "SIGKILL before a call", "SIGKILL after a call"
FREEZE_BEFORE, FREEZE_AFTER = "SIGSTOP before a call", "SIGSTOP after a call"
REQUEST_LOST, ANSWER_LOST, THROTTLED = "request lost", "answer lost", "throttled"
UNPROCESSED = "batch items unprocessed"

# The chance of each fault at one call.
_CHANCES = {
    KILL_BEFORE: 0.0015,
    KILL_AFTER: 0.0015,
    FREEZE_BEFORE: 0.0008,
    FREEZE_AFTER: 0.0008,
    REQUEST_LOST: 0.002,
    ANSWER_LOST: 0.006,
    THROTTLED: 0.005,
}
# Calls to the runs table and the queue are few, and each one moves a run. Few jobs use PostgreSQL.
_WEIGHTS = {"runs": 3, "sqs": 4, "other": 2, "pg": 3}
# How many calls in a row a network fault lasts. 4 outlasts botocore's tries, and 7 eachturn's.
_BURSTS = (1, 1, 1, 1, 1, 1, 2, 2, 4, 7)
# A throttle can last longer, so that it also strikes the calls that end the turn.
_THROTTLE_BURSTS = (*_BURSTS, 12)
_STALE_CLOCK_SHARE = 0.5
_UNPROCESSED_SHARE = 0.15

_THROTTLES: dict[str, tuple[int, dict[str, Any]]] = {
    "ses": (429, {"__type": "TooManyRequestsException", "message": "Maximum sending rate exceeded."}),
    "other": (429, {}),
    "stripe": (429, {"error": {"type": "invalid_request_error", "code": "rate_limit", "message": "Slow down."}}),
}
_OTHER_THROTTLE = (400, {"__type": "ThrottlingException", "message": "Rate exceeded."})
# DynamoDB throttles any call with one of these codes, and cancels a transaction with one of these reasons.
_THROTTLE_CODES = ("ProvisionedThroughputExceededException", "ThrottlingException", "RequestLimitExceeded")
_THROTTLE_REASONS = ("ThrottlingError", "ProvisionedThroughputExceeded")

_execute, _commit = psycopg.Cursor.execute, psycopg.Connection.commit


class Faults:
    def __init__(self, seed: str, clock: Clock, report: Callable[[str, str], None]) -> None:
        self.on = False
        self._chance = random.Random(seed)
        self._clock = clock
        self._report = report
        self._lasting: dict[tuple[int, str], list[str]] = {}
        self._signalling = threading.Lock()

    def install(self) -> None:
        urlopen = HTTPConnectionPool.urlopen

        def faulty(pool: HTTPConnectionPool, method: str, url: str, **request: Any) -> Any:
            def send(body: Any) -> Any:
                headers = request["headers"]
                if body is not request["body"]:
                    headers = {**headers, "Content-Length": str(len(body))}
                return urlopen(pool, method, url, **request | {"body": body, "headers": headers})

            target = os.fsdecode(request["headers"].get("X-Amz-Target", ""))
            return self._call(_service(url, target, request["body"]), target, request["body"], send)

        HTTPConnectionPool.urlopen = faulty
        psycopg.Cursor.execute = lambda cursor, *given, **named: self._statement(
            cursor.connection, lambda: _execute(cursor, *given, **named)
        )
        psycopg.Connection.commit = lambda connection: self._statement(connection, lambda: _commit(connection))

    def stop(self) -> None:
        """A thread that outlives the invocation must not freeze or kill a worker that has been given another."""
        with self._signalling:
            self.on = False

    def _call(self, service: str, target: str, body: Any, send: Callable[[Any], Any]) -> Any:
        fault = self._draw(service) if self.on else None
        if fault == THROTTLED:
            return self._throttle(service, target, body)
        if fault == REQUEST_LOST:
            raise ProtocolError("Connection aborted.", ConnectionResetError())
        if fault in (KILL_BEFORE, FREEZE_BEFORE):
            self._signal(fault, service)
        if self.on and target.endswith(".BatchWriteItem") and self._chance.random() < _UNPROCESSED_SHARE:
            answer = self._send_part(service, body, send)
        else:
            answer = send(body)
        if fault == ANSWER_LOST:
            answer.drain_conn()
            raise ProtocolError("Connection aborted.", ConnectionResetError())
        if fault in (KILL_AFTER, FREEZE_AFTER):
            self._signal(fault, service)
        return answer

    def _statement(self, connection: psycopg.Connection, send: Callable[[], Any]) -> Any:
        """A lost request or answer breaks the connection. In place of a throttle, the server reports a conflict."""
        in_transaction = connection.info.transaction_status == psycopg.pq.TransactionStatus.INTRANS
        fault = self._draw("pg", can_throttle=in_transaction) if self.on and not connection.closed else None
        if fault == THROTTLED and in_transaction:
            _execute(connection.cursor(), "DO 'BEGIN RAISE serialization_failure; END'")
        if fault == REQUEST_LOST:
            _break(connection)
        if fault in (KILL_BEFORE, FREEZE_BEFORE):
            self._signal(fault, "pg")
        answer = send()
        if fault == ANSWER_LOST:
            _break(connection)
        if fault in (KILL_AFTER, FREEZE_AFTER):
            self._signal(fault, "pg")
        return answer

    def _throttle(self, service: str, target: str, body: Any) -> HTTPResponse:
        if not target.startswith("DynamoDB"):
            return _answer(*_THROTTLES.get(service, _OTHER_THROTTLE))
        if target.endswith(".TransactWriteItems") and self._chance.random() < 0.75:
            reasons = [{"Code": "None"} for _ in json.loads(body)["TransactItems"]]
            self._chance.choice(reasons)["Code"] = self._chance.choice(_THROTTLE_REASONS)
            return _answer(400, {"__type": "TransactionCanceledException", "CancellationReasons": reasons})
        return _answer(400, {"__type": self._chance.choice(_THROTTLE_CODES), "message": "Rate exceeded."})

    def _send_part(self, service: str, body: Any, send: Callable[[Any], Any]) -> Any:
        """Sends some of a batch's writes, and answers that the others were unprocessed. DynamoDB makes at least one."""
        ((table, writes),) = json.loads(body)["RequestItems"].items()
        if len(writes) == 1:
            return send(body)
        self._report(UNPROCESSED, service)
        self._chance.shuffle(writes)
        made = self._chance.randrange(1, len(writes))
        answer = send(json.dumps({"RequestItems": {table: writes[:made]}}).encode())
        if answer.status != 200:
            return answer
        answer.drain_conn()
        return _answer(200, {"UnprocessedItems": {table: writes[made:]}})

    def _draw(self, service: str, *, can_throttle: bool = True) -> str | None:
        if lasting := self._lasting.setdefault((threading.get_ident(), service), []):
            return lasting.pop()
        roll = self._chance.random() / _WEIGHTS.get(service, 1)
        for fault, chance in _CHANCES.items():
            if (roll := roll - chance) < 0 and (can_throttle or fault != THROTTLED):
                if fault in (REQUEST_LOST, ANSWER_LOST, THROTTLED):
                    lasting += [fault] * (self._chance.choice(_THROTTLE_BURSTS if fault == THROTTLED else _BURSTS) - 1)
                    self._report(fault, service)
                return fault
        return None

    def _signal(self, fault: str, service: str) -> None:
        with self._signalling:
            if not self.on:
                return
            self._report(fault, service)
            before = self._clock.now()
            signal.raise_signal(signal.SIGKILL if fault in (KILL_BEFORE, KILL_AFTER) else signal.SIGSTOP)
            # A worker that sees the time stops at its next call. One that does not races its successor for rows.
            if self._chance.random() < _STALE_CLOCK_SHARE:
                self._clock.lag += self._clock.now() - before


def _break(connection: psycopg.Connection) -> None:
    with socket.socket(fileno=os.dup(connection.fileno())) as wire, suppress(OSError):
        wire.shutdown(socket.SHUT_RDWR)
    connection.pgconn.consume_input()
    raise psycopg.OperationalError("server closed the connection unexpectedly")


def _answer(status: int, body: dict[str, Any]) -> HTTPResponse:
    return HTTPResponse(io.BytesIO(json.dumps(body).encode()), status=status, preload_content=False)


def _service(url: str, target: str, body: Any) -> str:
    if url.startswith("/v1/"):
        return "stripe"
    if url.startswith("/services/"):
        return "other"
    if url.startswith("/v2/email/"):
        return "ses"
    if target.startswith("DynamoDB"):
        return "runs" if RUNS_TABLE.encode() in body else "log" if LOG_TABLE.encode() in body else "tables"
    return "sqs" if target.startswith("AmazonSQS") else "secrets"
