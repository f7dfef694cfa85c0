"""Making a stored Stripe object whole again, so that its methods work as they did."""

from __future__ import annotations

from typing import Any

from eachturn._engine.scope import RowScope
from eachturn._model.encoding.values import StripeMaker


def stripe_maker(scope: RowScope) -> StripeMaker:
    def make(fields: dict[str, Any], account: str | None) -> Any:
        from eachturn._effects.stripe.client import client

        if len(connections := scope.runtime.app.stripe) != 1 or account:
            raise ValueError("a Stripe object does not say which connection or account it came from")
        return client(scope, next(iter(connections))).deserialize(fields, api_mode="V1")

    return make
