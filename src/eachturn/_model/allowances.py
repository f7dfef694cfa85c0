"""The ledger of an allowance that several runs draw on: the lanes of one step, or a job's runs in one day or month.

A turn reserves a share before it spends, and the share is closed with what the run's record shows that it used. So
`settled` and the open shares together are never less than what has been used. This is stored data.
"""

from __future__ import annotations

from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from eachturn._model.declared_limits import Per
from eachturn._model.limits import FORMAT
from eachturn._model.usage import Usage, total


class Share(Struct, frozen=True, kw_only=True):
    """What one turn may use. `base` is its run's own usage when the turn began."""

    # None for a live try, which has no record. It cannot spend after `until`.
    run: str | None
    seq: int
    until: int
    base: Usage
    reserved: Usage = Usage()


class Ledger(Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    # Changes with each write, which is conditional on the last one's.
    claim: str = ""
    expires: int = 0
    settled: Usage = Usage()
    # By the uid of the run that holds each.
    shares: dict[str, Share] = {}

    def reserved_by_others(self, holder: str) -> Usage:
        return total(share.reserved for uid, share in self.shares.items() if uid != holder)

    def closed(self, holder: str, usage: Usage) -> Ledger:
        """Settles a share, given its run's own usage now, and frees what was not used."""
        others = {uid: share for uid, share in self.shares.items() if uid != holder}
        return replace(self, settled=self.settled + usage - self.shares[holder].base, shares=others)


def period_of(per: Per | None, at: datetime) -> str | None:
    """Names the day or month that a time in UTC falls in. None if the limits cover a firing."""
    return {"day": f"{at:%Y-%m-%d}", "month": f"{at:%Y-%m}"}.get(per or "")
