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


def despite_conflicts(write: Callable[[], T]) -> T:
    """Repeats a write that DynamoDB refused because a transaction held its item. botocore does not retry those."""
    for tries in range(1, _CONFLICT_TRIES):
        try:
            return write()
        except AWS_ERRORS as error:
            if not is_conflict(error):
                raise
            time.sleep(random.uniform(0, 0.01 * 2**tries))
    return write()
