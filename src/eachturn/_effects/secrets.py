"""Reading a connection's secret from Secrets Manager."""

from __future__ import annotations

from typing import Any

from aws_lambda_powertools.utilities.parameters import GetParameterError, SecretsProvider

from eachturn._store.runtime import Runtime
from eachturn.errors import SetupError, remedy_for

_KEPT_SECONDS = 300


def read_secret(runtime: Runtime, secret_id: str, *, code: str) -> str:
    try:
        return str(_provider(runtime).get(secret_id, max_age=_KEPT_SECONDS))
    except GetParameterError as error:
        remedy = remedy_for(error, "Create it in Secrets Manager, in the stack's region.")
        raise SetupError(f"The secret {secret_id!r} cannot be read: {error}. {remedy}", code=code) from None


def forget_secrets(runtime: Runtime) -> None:
    """Call it when a secret was refused, so that the next turn sees its replacement."""
    _provider(runtime).clear_cache()


def _provider(runtime: Runtime) -> Any:
    return runtime.once("secrets", lambda: SecretsProvider(boto3_client=runtime.client("secretsmanager")))
