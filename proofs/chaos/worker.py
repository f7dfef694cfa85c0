"""Forks a worker for each connection. A worker calls the Lambda entry point on its main thread, an event at a time."""

import hashlib
import importlib
import os
import random
import signal
import sys
import threading
import time
import traceback
import uuid
from multiprocessing.connection import Connection, Listener
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from botocore.client import BaseClient
from msgspec.structs import replace

from eachturn import handler
from eachturn._databases.database import Database
from eachturn._engine.handler_history import HandlerHistory
from eachturn._engine.journal import TurnJournal
from eachturn._store import runtime as store
from proofs.chaos.clock import SPEED, Clock
from proofs.chaos.faults import Faults
from proofs.chaos.log_audit import THREAD_CHARACTERS

FUNCTION_TIMEOUT = 900
_invocation = SimpleNamespace(id=None)


def main(scratch: Path, without: list[str]) -> None:
    clock = Clock(scratch / "clock")
    time.time, time.sleep = clock.now, clock.sleep
    _vary_timers()
    patch("eachturn._effects.protocol.new_id", _claim_id).start()
    if "claim" in without:
        _forget_claims()
    if "handler-history" in without:
        _forget_handler_history()
    if "marker" in without:
        _forget_markers()
    if "stripe-key" in without:
        patch("eachturn._effects.stripe.client._key_header", lambda key: {}).start()
    _warm_up()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = Listener(str(scratch / "workers"), backlog=64)
    while True:
        with listener.accept() as conductor:
            if os.fork() == 0:
                try:
                    _serve(conductor, clock)
                finally:
                    os._exit(0)


def _vary_timers() -> None:
    """Half of the writer's and the outbox's timers keep the fast clock's time. The others fire 20 times too late."""
    call_later = store.Clock.call_later

    def varied(clock: store.Clock, seconds: float, function: Any) -> None:
        call_later(clock, seconds / random.choice((SPEED, 1)), function)

    store.Clock.call_later = varied


def _claim_id() -> str:
    """An id that begins the same for all the claims of one thread in one invocation, so that the audit can tell."""
    thread = hashlib.sha256(f"{_invocation.id}:{threading.get_native_id()}".encode()).hexdigest()
    return thread[:THREAD_CHARACTERS] + uuid.uuid4().hex[THREAD_CHARACTERS:]


def _forget_claims() -> None:
    """Makes every claim of an email, an SMS or a post succeed, and hides the stored ones from every turn."""
    call, entry, kinds = BaseClient._make_api_call, TurnJournal.entry, ("email", "once", "http")

    def is_claim(item: dict[str, Any]) -> bool:
        return item.get("pk", {}).get("S", "").partition("#")[0] in kinds

    def forgetful(client: BaseClient, operation: str, request: dict[str, Any]) -> Any:
        for put in (request, *(action.get("Put", {}) for action in request.get("TransactItems", []))):
            if is_claim(put.get("Item", {})):
                for part in ("ConditionExpression", "ExpressionAttributeNames", "ExpressionAttributeValues"):
                    put.pop(part, None)
        return call(client, operation, request)

    BaseClient._make_api_call = forgetful
    TurnJournal.entry = lambda journal, kind, key: None if kind in kinds else entry(journal, kind, key)


def _forget_handler_history() -> None:
    """Starts each turn with no record of what the code outside the loops has made, or of how far it has come."""
    start = HandlerHistory.__init__

    def blank(history: HandlerHistory, *_: Any, warn: Any, **__: Any) -> None:
        start(history, warn=warn)

    HandlerHistory.__init__ = blank


def _forget_markers() -> None:
    """Gives each write to PostgreSQL a marker that no later turn will look for."""
    write = Database.write

    def forgetful(database: Database, markers: Any, *others: Any, **named: Any) -> Any:
        return write(database, [replace(one, key=uuid.uuid4().hex) for one in markers], *others, **named)

    Database.write = forgetful


def _warm_up() -> None:
    """Hundreds of workers die, so what is slow to make is made once. None of it opens a connection."""
    runtime = handler._runtime()
    for service in ("dynamodb", "sesv2", "secretsmanager"):
        runtime.client(service)
    runtime.client("sqs").meta.events.register("before-parameter-build.sqs.SendMessage", _delay_by_our_clock)
    clients = ("eachturn._effects.stripe.client", "eachturn._effects.http.session")
    for module in (
        *clients,
        "sqlalchemy.dialects.postgresql.psycopg",
        "sqlalchemy.orm",
        "email_validator",
        "proofs.chaos.app.jobs.work",
    ):
        importlib.import_module(module)
    stripe = importlib.import_module("stripe")
    _ = stripe.StripeClient("sk_test_chaos").v1.payment_intents, stripe.PaymentIntent


def _delay_by_our_clock(params: dict[str, Any], **_: Any) -> None:
    """ministack would wait in real seconds, so the message carries its due time instead."""
    due = time.time() + params.pop("DelaySeconds", 0)
    params["MessageAttributes"] = {"due": {"DataType": "String", "StringValue": str(due)}}


def _serve(conductor: Connection, clock: Clock) -> None:
    telling = threading.Lock()

    def tell(*message: Any) -> None:
        with telling:
            conductor.send(message)

    conductor.send(os.getpid())
    faults = Faults(conductor.recv(), clock, lambda fault, service: tell("fault", fault, service))
    faults.install()
    while True:
        event, faults.on = conductor.recv()
        clock.lag, _invocation.id = 0, uuid.uuid4()
        try:
            outcome = "answered", handler.handle(event, _context(clock))
        except BaseException as error:
            traceback.print_exc()
            outcome = "raised", type(error).__name__
        faults.stop()
        tell(*outcome)


def _context(clock: Clock) -> SimpleNamespace:
    deadline = clock.now() + FUNCTION_TIMEOUT
    return SimpleNamespace(get_remaining_time_in_millis=lambda: int((deadline - clock.now()) * 1000))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
