"""Calls to the app's tables, and whose fault it is when one fails."""

from __future__ import annotations

from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from eachturn.document import aws_code, cancellations, despite_conflicts, is_conflict
from eachturn.errors import FailTurn, Hold, InvalidValue
from eachturn.runtime import Runtime
from eachturn.scope import current

_THROTTLED = {
    "ProvisionedThroughputExceeded",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "ThrottlingError",
    "ThrottlingException",
}


class Unmet(Exception):
    """A write's condition did not hold. `repeated` means that an earlier try of the same call may be why."""

    def __init__(self, error: ClientError) -> None:
        response: Any = error.response
        self.item = response.get("Item")
        self.repeated = bool(response.get("ResponseMetadata", {}).get("RetryAttempts"))
        self.actions = [n for n, code in enumerate(cancellations(error)) if code == "ConditionalCheckFailed"]


def throttled() -> Hold:
    return Hold(30, "DynamoDB is throttling the job's calls.", code="TABLE_THROTTLED")


def call(runtime: Runtime, operation: str, subject: str, request: dict[str, Any]) -> Any:
    scope = current()
    try:
        return despite_conflicts(lambda: getattr(runtime.client("dynamodb"), operation)(**request))
    except UnicodeEncodeError as error:
        raise InvalidValue(f"A value for {subject} is not valid Unicode. Clean the text first.") from error
    except (BotoCoreError, ClientError) as error:
        codes = {aws_code(error), *cancellations(error)}
        if isinstance(error, ClientError) and codes & {"ConditionalCheckFailedException", "ConditionalCheckFailed"}:
            raise Unmet(error) from None
        if codes & {"ValidationException", "ValidationError", "SerializationException"}:
            raise InvalidValue(f"DynamoDB refused a call on {subject}: {error}") from error
        if codes & _THROTTLED or is_conflict(error):
            raise scope.latch(throttled()) from error
        raise scope.latch(
            FailTurn(
                f"DynamoDB could not serve {subject}: {error}. "
                "Check that the table exists and that template.yaml grants it to JobsFunction.",
                code="TABLE_UNAVAILABLE",
            )
        ) from error
