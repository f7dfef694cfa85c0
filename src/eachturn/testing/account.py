"""The emulated AWS account: moto behind one lock, with the behaviour that moto lacks.

This is the only file that imports moto. It calls moto below `mock_aws`, so pyproject.toml pins moto's minor release.
"""

import base64
import functools
import json
import os
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest.mock import patch
from xml.sax.saxutils import escape

from botocore import UNSIGNED, xform_name
from botocore.awsrequest import AWSResponse
from botocore.config import Config
from botocore.loaders import create_loader
from botocore.session import Session
from moto.core.base_backend import BackendDict
from moto.core.botocore_stubber import BotocoreStubber, MockRawResponse
from moto.core.exceptions import JsonRESTError
from moto.core.model_instances import reset_model_data
from moto.dynamodb.models.utilities import dynamo_json_dump
from moto.dynamodb.responses import DynamoHandler

from eachturn._deploy.template import ACCOUNT, REGION
from eachturn.testing.faults import Call, ErrorAnswer, is_effect, table_parts
from eachturn.testing.mailbox import Mailbox

KeyShape = Mapping[str, str]

OWN_CLIENT = "eachturn-testing"

_DYNAMODB_URL = f"https://dynamodb.{REGION}.amazonaws.com/"
_DIRECT = ("GetItem", "PutItem", "UpdateItem", "DeleteItem", "Query", "Scan", "BatchGetItem", "BatchWriteItem")
_TOKEN_SECONDS = 600
_MAX_ACTIONS = 100
# A condition is checked by a conditional delete, which is always undone.
_OPERATIONS = {"Put": "PutItem", "Update": "UpdateItem", "Delete": "DeleteItem", "ConditionCheck": "DeleteItem"}

# Each botocore session would otherwise read and parse the service models again, which is most of a client's cost.
_shared_loader = functools.cache(create_loader)


@functools.cache
def shared_session() -> Session:
    """One session for all of the harness's clients. It does not sign requests to DynamoDB, as nothing checks them."""
    session = Session()
    session.register_component("data_loader", _shared_loader(None))
    session.set_credentials("testing", "testing")
    session.set_config_variable("region", REGION)
    session.register("choose-signer.dynamodb", lambda **_: UNSIGNED)
    return session


@functools.cache
def _client(service: str) -> Any:
    config = Config(user_agent_extra=OWN_CLIENT, retries={"total_max_attempts": 1})
    return shared_session().create_client(service, config=config)


class TableShape(NamedTuple):
    key: list[str]
    kinds: dict[str, str]
    """The type of each column that is in the table's key or an index's."""


class Account:
    def __init__(self, mailbox: Mailbox, on_message: Callable[[str, Any, str, int], None]) -> None:
        """`on_message` gets the queue's URL, the parameters, the id and the hop of each message that SQS accepts."""
        self.writes: Counter[str] = Counter()
        """Counted for each DynamoDB table, or else for the service, so that what has not changed is not read again."""
        self.tokens: dict[str, tuple[float, Any]] = {}
        """When each transaction's request token expires, and the request that used it."""
        self._is_open = False
        self._mailbox = mailbox
        self._on_message = on_message
        self._moto = BotocoreStubber()
        self._dynamodb = _DynamoDB()
        self._lock = threading.RLock()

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

    def dynamodb(self, operation: str, **params: Any) -> Any:
        """Makes one of the harness's own calls to DynamoDB, as a client would but without botocore's cost."""
        self.require_open()
        with self._lock:
            self._count_write(Call("dynamodb", operation, params=params))
            status, body = self._dynamodb.answer(operation, dynamo_json_dump(params))
        answer = json.loads(body, object_hook=_with_bytes)
        if status != 200:
            code = answer["__type"].rpartition("#")[2]
            error = _client("dynamodb").exceptions.from_code(code)
            raise error({"Error": {"Code": code, "Message": answer.get("message")}}, operation)
        return answer

    def scan(self, table: str, **params: Any) -> Iterator[dict[str, Any]]:
        while True:
            page = self.dynamodb("Scan", TableName=table, **params)
            yield from page["Items"]
            if "LastEvaluatedKey" not in page:
                return
            params["ExclusiveStartKey"] = page["LastEvaluatedKey"]

    def create_table(self, name: str, key: KeyShape, indexes: Mapping[str, KeyShape], projection: str = "ALL") -> None:
        columns = {column: kind for shape in (key, *indexes.values()) for column, kind in shape.items()}
        described = [
            {"IndexName": index, "KeySchema": _schema(shape), "Projection": {"ProjectionType": projection}}
            for index, shape in indexes.items()
        ]
        self.client("dynamodb").create_table(
            TableName=name,
            BillingMode="PAY_PER_REQUEST",
            KeySchema=_schema(key),
            AttributeDefinitions=[{"AttributeName": column, "AttributeType": kind} for column, kind in columns.items()],
            **({"GlobalSecondaryIndexes": described} if described else {}),
        )

    def shape(self, table: str) -> TableShape | None:
        """Returns None if there is no such table."""
        self.require_open()
        with self._lock:
            return self._dynamodb.shape(table)

    def answer(self, call: Call, request: Any, *, hop: int) -> AWSResponse:
        with self._lock:
            self._count_write(call)
            match call.service, call.operation:
                case "dynamodb", operation if operation in _DIRECT and request.url == _DYNAMODB_URL:
                    return response(request, *self._dynamodb.answer(operation, request.body))
                case "dynamodb", "TransactWriteItems" if request.url == _DYNAMODB_URL:
                    return self._transact(call, request)
                case "dynamodb", "DeleteTable" | "UpdateTable":
                    self._dynamodb = _DynamoDB()
                case "sesv2", "SendEmail":
                    return self._send_email(call, request)
                case "sesv2", "GetAccount":
                    return response(request, 200, json.dumps(self._mailbox.account()))
                case "sqs", "SendMessage" | "SendMessageBatch":
                    return self._send_messages(call, request, hop)
            return self._ask_moto(request)

    def answer_half(self, call: Call, request: Any) -> AWSResponse:
        """Serves the first half of a batch's part for each table, and returns the rest as unprocessed."""
        is_read = call.operation == "BatchGetItem"
        served, left = {}, {}
        for table, part in call.params["RequestItems"].items():
            items = part["Keys"] if is_read else part
            first, rest = items[: len(items) // 2], items[len(items) // 2 :]
            left[table] = part | {"Keys": rest} if is_read else rest
            if first:
                served[table] = part | {"Keys": first} if is_read else first
        with self._lock:
            self._count_write(call)
            status, body = self._dynamodb.answer(call.operation, json.dumps({"RequestItems": served}))
        unprocessed = {"UnprocessedKeys" if is_read else "UnprocessedItems": left}
        return response(request, status, json.dumps(json.loads(body) | unprocessed))

    def _count_write(self, call: Call) -> None:
        if is_effect(call):
            tables = [table for table, _ in table_parts(call.params)] if call.service == "dynamodb" else []
            self.writes.update(tables or [call.service])

    def _ask_moto(self, request: Any) -> AWSResponse:
        answer = self._moto.process_request(request)
        if answer is None:
            raise RuntimeError(f"A test stack cannot reach {request.url}. Make the client without an endpoint_url.")
        status, headers, body = answer
        return response(request, status, body, headers)

    def _transact(self, call: Call, request: Any) -> AWSResponse:
        token = call.params.get("ClientRequestToken", "")
        expires, params = self.tokens.get(token, (0.0, None))
        if time.time() < expires:
            if params == call.params:
                return response(request, 200, "{}")
            message = "This client request token was already used with other parameters."
            return error_response(request, ErrorAnswer("IdempotentParameterMismatchException", 400, message))
        try:
            refusal = self._dynamodb.transact(call.params["TransactItems"])
            answer = error_response(request, refusal) if refusal else response(request, 200, "{}")
        except _Malformed:
            answer = self._ask_moto(request)
        if token and answer.status_code == 200:
            self.tokens[token] = (time.time() + _TOKEN_SECONDS, call.params)
        return answer

    def _send_email(self, call: Call, request: Any) -> AWSResponse:
        if refusal := self._mailbox.refusal(call.params):
            return error_response(request, refusal)
        answer = self._ask_moto(request)
        # moto takes an @ inside a quoted local part for a missing domain.
        if answer.status_code != 200 and b"Missing domain" in answer.content and '"@' in str(call.params):
            answer = response(request, 200, json.dumps({"MessageId": str(uuid.uuid4())}))
        if answer.status_code == 200:
            self._mailbox.accept(call.params, json.loads(answer.content)["MessageId"])
        return answer

    def _send_messages(self, call: Call, request: Any, hop: int) -> AWSResponse:
        answer = self._ask_moto(request)
        if answer.status_code == 200:
            body = json.loads(answer.content)
            entries = {entry.get("Id"): entry for entry in call.params.get("Entries", [call.params])}
            for accepted in body.get("Successful", [body]):
                self._on_message(call.params["QueueUrl"], entries[accepted.get("Id")], accepted["MessageId"], hop + 1)
        return answer


class _Malformed(Exception):
    """The transaction has a fault other than a failed condition, and changed nothing."""


class _DynamoDB:
    """Calls moto's DynamoDB handler directly. Its HTTP layer costs several times what the operations do."""

    def __init__(self) -> None:
        self._handler = DynamoHandler()
        self._handler.region = REGION
        self._shapes: dict[str, TableShape] = {}

    def answer(self, operation: str, body: str | bytes) -> tuple[int, str]:
        """Takes the JSON of a request, and returns the status and the JSON of its answer."""
        self._handler.current_account = os.environ.get("MOTO_ACCOUNT_ID", ACCOUNT)
        self._handler.body = json.loads(body, object_hook=_with_bytes)
        try:
            return 200, dynamo_json_dump(getattr(self._handler, xform_name(operation))().result)
        except JsonRESTError as error:
            return error.code, error.get_body()

    def _ask(self, operation: str, params: Mapping[str, Any]) -> Any:
        """Returns the answer's body, which has `__type` if it is an error."""
        return json.loads(self.answer(operation, json.dumps(params))[1])

    def shape(self, table: str) -> TableShape | None:
        if table not in self._shapes and (described := self._ask("DescribeTable", {"TableName": table}).get("Table")):
            kinds = {column["AttributeName"]: column["AttributeType"] for column in described["AttributeDefinitions"]}
            self._shapes[table] = TableShape([part["AttributeName"] for part in described["KeySchema"]], kinds)
        return self._shapes.get(table)

    def transact(self, items: Sequence[Mapping[str, Any]]) -> ErrorAnswer | None:
        """Makes the writes one by one, and undoes them if one fails. moto's own transaction copies whole tables."""
        if not 1 <= len(items) <= _MAX_ACTIONS or any(len(item) != 1 for item in items):
            raise _Malformed
        actions = [(kind, action, self._target(action)) for item in items for kind, action in item.items()]
        if len({json.dumps(target, sort_keys=True) for _, _, target in actions}) < len(actions):
            raise _Malformed
        reasons, undo, committed = [], [], False
        try:
            for kind, action, target in actions:
                # An update that moto refuses may be half applied, and its answer does not hold the old item.
                old = self._ask("GetItem", target).get("Item") if kind == "Update" else None
                answer = self._ask(_OPERATIONS[kind], {**action, "ReturnValues": "ALL_OLD"})
                if kind == "Update" or "__type" not in answer:
                    undo.append((kind, target, answer.get("Attributes", old)))
                reasons.append(_reason(answer))
            committed = all(reason["Code"] == "None" for reason in reasons)
        finally:
            for kind, target, old in undo:
                if not committed or kind == "ConditionCheck":
                    self._restore(target, old)
        if committed:
            return None
        codes = ", ".join(reason["Code"] for reason in reasons)
        message = f"Transaction cancelled, please refer cancellation reasons for specific reasons [{codes}]"
        return ErrorAnswer("TransactionCanceledException", 400, message, {"CancellationReasons": reasons})

    def _target(self, action: Mapping[str, Any]) -> dict[str, Any]:
        shape, item = self.shape(action.get("TableName", "")), action.get("Item", {})
        if shape is None or not (action.get("Key") or item.keys() >= set(shape.key)):
            raise _Malformed
        return {"TableName": action["TableName"], "Key": action.get("Key") or {name: item[name] for name in shape.key}}

    def _restore(self, target: Mapping[str, Any], old: Mapping[str, Any] | None) -> None:
        if old:
            self._ask("PutItem", {"TableName": target["TableName"], "Item": old})
        else:
            self._ask("DeleteItem", target)


def _reason(answer: Mapping[str, Any]) -> dict[str, Any]:
    if "__type" not in answer:
        return {"Code": "None"}
    if not answer["__type"].endswith("ConditionalCheckFailedException"):
        raise _Malformed
    found = {"Item": answer["Item"]} if answer.get("Item") else {}
    return {"Code": "ConditionalCheckFailed", "Message": "The conditional request failed", **found}


def _schema(key: KeyShape) -> list[dict[str, str]]:
    return [{"AttributeName": name, "KeyType": kind} for name, kind in zip(key, ("HASH", "RANGE"), strict=False)]


def _with_bytes(value: dict[str, Any]) -> dict[str, Any]:
    """Decodes one of DynamoDB's binary values, which JSON holds in base64."""
    if isinstance(value.get("B"), str):
        return {"B": base64.b64decode(value["B"])}
    if isinstance(value.get("BS"), list):
        return {"BS": [base64.b64decode(one) for one in value["BS"]]}
    return value


def response(request: Any, status: int, body: str | bytes, headers: Any = None) -> AWSResponse:
    headers = headers or {}
    return AWSResponse(request.url, status, headers, MockRawResponse(body))


def error_response(request: Any, refusal: ErrorAnswer) -> AWSResponse:
    protocol = request.operation.service_model.protocol
    if "json" in protocol:
        body = json.dumps({"__type": refusal.code, "message": refusal.message, **refusal.fields})
    else:
        body = f"<Error><Code>{escape(refusal.code)}</Code><Message>{escape(refusal.message)}</Message></Error>"
        body = f"<ErrorResponse>{body}</ErrorResponse>" if protocol == "query" else body
    return response(request, refusal.status, body, {"x-amzn-errortype": refusal.code})
