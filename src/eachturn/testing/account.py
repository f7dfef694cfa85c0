"""The emulated AWS account: moto behind one lock, with the behaviour that moto lacks."""

import functools
import json
import threading
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch
from xml.sax.saxutils import escape

import botocore.session
from botocore.awsrequest import AWSRequest, AWSResponse
from botocore.config import Config
from botocore.loaders import create_loader
from moto.core.base_backend import BackendDict
from moto.core.botocore_stubber import BotocoreStubber, MockRawResponse
from moto.core.model_instances import reset_model_data

from eachturn._deploy.template import REGION
from eachturn.testing.faults import Call, Refusal, is_effect, table_parts
from eachturn.testing.mailbox import Mailbox
from eachturn.testing.transactions import Malformed, Transactions
from eachturn.testing.turn_queue import TurnQueue

OWN_CLIENT = "eachturn-testing"
TOKEN_SECONDS = 600

# Each botocore session would otherwise read and parse the service models again, which is most of a client's cost.
_shared_loader = functools.cache(create_loader)


@functools.cache
def _client(service: str) -> Any:
    config = Config(user_agent_extra=OWN_CLIENT, retries={"total_max_attempts": 1})
    return botocore.session.get_session().create_client(
        service, REGION, aws_access_key_id="testing", aws_secret_access_key="testing", config=config
    )


class Account:
    def __init__(self, mailbox: Mailbox, queue: TurnQueue) -> None:
        self._is_open = False
        self.writes: Counter[str | None] = Counter()
        """For each table, so that a snapshot reads again only what may have changed. None stands for any table."""
        self.schedule_changes = 0
        self._mailbox = mailbox
        self._queue = queue
        self._moto = BotocoreStubber()
        self._lock = threading.RLock()
        self._transactions: dict[str, tuple[float, Any]] = {}
        self._writer = Transactions(self._ask_dynamodb)

    @contextmanager
    def opened(self) -> Iterator[None]:
        self._is_open = True
        try:
            with patch("botocore.session.create_loader", _shared_loader):
                yield
        finally:
            self._is_open = False
            BackendDict.reset()
            reset_model_data()

    def require_open(self) -> None:
        if not self._is_open:
            raise RuntimeError("This stack is not open. Use it inside `with Stack() as stack:`.")

    def client(self, service: str) -> Any:
        self.require_open()
        return _client(service)

    def answer(self, call: Call, request: Any, *, hop: int) -> AWSResponse:
        with self._lock:
            if call.service == "dynamodb" and is_effect(call):
                tables = [table for table, _ in table_parts(call.params)]
                self.writes.update(tables or {None: 1})
            match call.service, call.operation:
                case "dynamodb", "TransactWriteItems":
                    return self._transact(call, request)
                case "dynamodb", "DeleteTable":
                    self._writer.forget(call.params["TableName"])
                case "scheduler", "CreateSchedule" | "UpdateSchedule" | "DeleteSchedule":
                    self.schedule_changes += 1
                case "sesv2", "SendEmail":
                    return self._send_email(call, request)
                case "sesv2", "GetAccount":
                    return _response(request, 200, {}, json.dumps(self._mailbox.account()))
                case "sqs", "SendMessage" | "SendMessageBatch":
                    return self._send_messages(call, request, hop)
            return self._ask_moto(request)

    def _ask_moto(self, request: Any) -> AWSResponse:
        answer = self._moto.process_request(request)
        if answer is None:
            raise RuntimeError(f"A test stack cannot reach {request.url}. Make the client without an endpoint_url.")
        return _response(request, *answer)

    def _ask_dynamodb(self, operation: str, params: Mapping[str, Any]) -> dict[str, Any]:
        headers = {"X-Amz-Target": f"DynamoDB_20120810.{operation}", "Content-Type": "application/x-amz-json-1.0"}
        request = AWSRequest("POST", f"https://dynamodb.{REGION}.amazonaws.com/", headers, json.dumps(params))
        answer: dict[str, Any] = json.loads(self._ask_moto(request.prepare()).content)
        return answer

    def _transact(self, call: Call, request: Any) -> AWSResponse:
        token = call.params.get("ClientRequestToken", "")
        expires, params = self._transactions.get(token, (0.0, None))
        if time.time() < expires:
            if params == call.params:
                return _response(request, 200, {}, "{}")
            message = "This client request token was already used with other parameters."
            return error_response(request, Refusal("IdempotentParameterMismatchException", 400, message))
        try:
            refusal = self._writer.write(call.params["TransactItems"])
            response = error_response(request, refusal) if refusal else _response(request, 200, {}, "{}")
        except Malformed:
            response = self._ask_moto(request)
        if token and response.status_code == 200:
            self._transactions[token] = (time.time() + TOKEN_SECONDS, call.params)
        return response

    def _send_email(self, call: Call, request: Any) -> AWSResponse:
        if refusal := self._mailbox.refusal(call.params):
            return error_response(request, refusal)
        response = self._ask_moto(request)
        # moto takes an @ inside a quoted local part for a missing domain.
        if response.status_code != 200 and b"Missing domain" in response.content and '"@' in str(call.params):
            response = _response(request, 200, {}, json.dumps({"MessageId": str(uuid.uuid4())}))
        if response.status_code == 200:
            self._mailbox.accept(call.params, json.loads(response.content)["MessageId"])
        return response

    def _send_messages(self, call: Call, request: Any, hop: int) -> AWSResponse:
        response = self._ask_moto(request)
        if response.status_code == 200 and call.params["QueueUrl"] == self._queue.url:
            answer = json.loads(response.content)
            entries = {entry.get("Id"): entry for entry in call.params.get("Entries", [call.params])}
            for accepted in answer.get("Successful", [answer]):
                self._queue.accept(entries[accepted.get("Id")], accepted["MessageId"], hop + 1)
        return response


def _response(request: Any, status: int, headers: Any, body: str | bytes) -> AWSResponse:
    return AWSResponse(request.url, status, headers, MockRawResponse(body))


def error_response(request: Any, refusal: Refusal) -> AWSResponse:
    protocol = request.operation.service_model.protocol
    if "json" in protocol:
        body = json.dumps({"__type": refusal.code, "message": refusal.message, **refusal.fields})
    else:
        body = f"<Error><Code>{escape(refusal.code)}</Code><Message>{escape(refusal.message)}</Message></Error>"
        body = f"<ErrorResponse>{body}</ErrorResponse>" if protocol == "query" else body
    return _response(request, refusal.status, {"x-amzn-errortype": refusal.code}, body)
