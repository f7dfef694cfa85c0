"""The kind of effect that a large transaction is. It is apart from the registry, which loads every other kind."""

from __future__ import annotations

from typing import Any

from eachturn._effects.effect import Effect
from eachturn._model.entries import Entry
from eachturn.errors import EachturnError


class Transaction(Effect):
    """A transaction that is too large for a mark. `_tables/batch.py` gives it its identity and its call."""

    name = "transaction"
    service = "DynamoDB"
    noun = "transaction"
    try_list = "writes"
    unsettled_list = "unsettled_transactions"
    details = ("request",)
    advice = "A transaction in doubt may have been made. Look at the rows that it writes"
    resendable = is_call = False

    def shown(self) -> dict[str, Any]:
        return {"request": self.label}

    def doubt(self, entry: Entry) -> EachturnError:
        return EachturnError(
            f"The transaction of {entry.request} may or may not have been made, and had no room for a mark that would "
            "tell. Look at its rows, and send settle. With 99 writes or fewer, this cannot happen.",
            code="TRANSACTION_IN_DOUBT",
        )
