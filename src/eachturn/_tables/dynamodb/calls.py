"""Calls to the app's tables, and whose fault it is when one fails."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError, ConnectTimeoutError, EndpointConnectionError

from eachturn._engine.deadlines import throttled
from eachturn._engine.scope import current
from eachturn._store.aws_errors import aws_code, cancellations, despite_conflicts, is_throttled
from eachturn.errors import FailTurn, InvalidValue, remedy_for

_REFUSED = {
    "ItemCollectionSizeLimitExceeded",
    "ItemCollectionSizeLimitExceededException",
    "SerializationException",
    "ValidationError",
    "ValidationException",
}
# DynamoDB gives these the same code as a bad value, though they would fail every row alike.
_INDEX_UNUSABLE = ("does not have the specified index", "backfilling global secondary index")
_MOST_AT_ONCE = 10

# Whether a try of the present call may have taken effect without saying so.
_UNANSWERED: ContextVar[bool] = ContextVar("eachturn_unanswered", default=False)


class ConditionUnmet(Exception):
    """A write's condition did not hold. `repeated` means that an unanswered try of the same call may be why."""

    def __init__(self, error: ClientError) -> None:
        response: Any = error.response
        self.item = response.get("Item")
        self.repeated = _UNANSWERED.get()
        self.actions = [n for n, code in enumerate(cancellations(error)) if code == "ConditionalCheckFailed"]


def may_have_written() -> bool:
    """Whether a try of this thread's last call went unanswered."""
    return _UNANSWERED.get()


def _watched(client: Any) -> Any:
    client.meta.events.register("response-received.dynamodb", _note_try)
    return client


def _note_try(exception: Exception | None, response_dict: Any, **_: Any) -> None:
    """A try that was throttled, or never connected, certainly wrote nothing."""
    if exception is None and response_dict["status_code"] < 500:
        return
    if not isinstance(exception, ConnectTimeoutError | EndpointConnectionError):
        _UNANSWERED.set(True)


def call(operation: str, subject: str, request: dict[str, Any]) -> Any:
    with _client_for(subject) as client:
        return _send(client, operation, request)


def read_at_once(subject: str, reads: Sequence[tuple[str, dict[str, Any]]]) -> Iterator[Any]:
    """Makes several reads, each an operation and its request, at the same time, and yields their answers in order."""
    if len(reads) == 1:
        yield call(reads[0][0], subject, reads[0][1])
        return
    pool = ThreadPoolExecutor(_MOST_AT_ONCE)
    try:
        with _client_for(subject) as client:
            for read in [pool.submit(copy_context().run, _send, client, name, one) for name, one in reads]:
                yield read.result()
    finally:
        # A row that is out of time must not wait for the other reads.
        pool.shutdown(wait=False, cancel_futures=True)


def _send(client: Any, operation: str, request: dict[str, Any]) -> Any:
    return despite_conflicts(lambda: getattr(client, operation)(**request))


@contextmanager
def _client_for(subject: str) -> Iterator[Any]:
    """Gives the client, and turns the error of a call into the row's or the turn's."""
    scope = current()
    runtime = scope.runtime
    client = runtime.once("watched dynamodb", lambda: _watched(runtime.client("dynamodb")))
    _UNANSWERED.set(False)
    try:
        yield client
    except UnicodeEncodeError as error:
        raise InvalidValue(f"A value for {subject} is not valid Unicode. Clean the text first.") from error
    except (BotoCoreError, ClientError) as error:
        codes = {aws_code(error), *cancellations(error)}
        if isinstance(error, ClientError) and codes & {"ConditionalCheckFailedException", "ConditionalCheckFailed"}:
            raise ConditionUnmet(error) from None
        if codes & _REFUSED and not any(text in str(error) for text in _INDEX_UNUSABLE):
            raise InvalidValue(f"DynamoDB refused a call on {subject}: {error}") from error
        if is_throttled(error):
            raise scope.end_turn(throttled()) from error
        remedy = remedy_for(error, "Check that the table and its indexes exist.")
        failure = FailTurn(f"DynamoDB could not serve {subject}: {error}. {remedy}", code="TABLE_UNAVAILABLE")
        raise scope.end_turn(failure) from error
