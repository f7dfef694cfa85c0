"""Reading the codes of AWS's errors, and repeating a write that conflicted with a transaction."""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import Any, TypeVar

from botocore.exceptions import BotoCoreError, ClientError

from eachturn.errors import StoreUnavailable

T = TypeVar("T")

AWS_ERRORS = (BotoCoreError, ClientError, StoreUnavailable)
_CONFLICT_TRIES = 6
_THROTTLED = {
    "ProvisionedThroughputExceeded",
    "ProvisionedThroughputExceededException",
    "ReplicatedWriteConflictException",
    "RequestLimitExceeded",
    "ThrottlingError",
    "ThrottlingException",
}


def aws_code(error: BaseException) -> str:
    cause = getattr(error, "cause", None) or error
    return cause.response.get("Error", {}).get("Code", "") if isinstance(cause, ClientError) else type(cause).__name__


def cancellations(error: BaseException) -> list[str]:
    """Why a transaction was cancelled: one code for each of its actions."""
    reasons: Any = error.response.get("CancellationReasons", []) if isinstance(error, ClientError) else []
    return [reason.get("Code", "None") for reason in reasons]


def is_conflict(error: BaseException) -> bool:
    return aws_code(error) in ("TransactionConflictException", "TransactionInProgressException") or (
        "TransactionConflict" in cancellations(error)
    )


def is_throttled(error: BaseException) -> bool:
    """Whether DynamoDB is too busy for a call, as opposed to refusing it or being out of reach."""
    cause = getattr(error, "cause", None) or error
    return is_conflict(cause) or bool(_THROTTLED.intersection([aws_code(cause), *cancellations(cause)]))


def pause(tries: int) -> None:
    time.sleep(random.uniform(0, min(0.01 * 2**tries, 0.5)))


def despite_conflicts(write: Callable[[], T]) -> T:
    """Repeats a write that met a transaction, or a transaction that was throttled. botocore retries neither."""
    for tries in range(1, _CONFLICT_TRIES):
        try:
            return write()
        except AWS_ERRORS as error:
            if not (is_conflict(error) or _THROTTLED.intersection(cancellations(error))):
                raise
            pause(tries)
    return write()
