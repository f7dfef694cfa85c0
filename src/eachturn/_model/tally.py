"""What a plan stores of its findings, beside its totals. Its size does not grow with the rows. This is stored data."""

from __future__ import annotations

from msgspec import Struct

from eachturn._model.usage import Usage

LARGEST_ROWS = 5
SAMPLE_EMAILS = 3
# Of a sample's text, and of its HTML.
SAMPLE_BYTES = 8_000
#: Operating: A plan is deleted {count} days after its end, since its samples hold customers' mail.
PLAN_DAYS = 30
# A plan's note of a key is stored under this, the plan's uid and the key's digest, with a colon between each.
NOTE_PREFIX = "planned"


class LargeRow(Struct, frozen=True):
    """All the money that one row or batch would move in one currency, in the currency's smallest unit."""

    row: str
    step: str
    currency: str
    amount: int
    # For a batch: how many members it has. `row` is then its first.
    batch_of: int | None = None

    @property
    def label(self) -> str:
        """The row's uid, or a description of the batch."""
        return self.row if self.batch_of is None else f"the batch of {self.batch_of:,} that begins with {self.row}"


class SampleEmail(Struct, frozen=True, kw_only=True):
    """An email that a run would send. `row` is None outside the loops. A long text or HTML is cut short."""

    row: str | None
    sender: str
    to: tuple[str, ...]
    cc: tuple[str, ...]
    bcc: tuple[str, ...]
    subject: str
    body: str | None
    html: str | None


class Tally(Struct, frozen=True, kw_only=True, omit_defaults=True):
    largest: tuple[LargeRow, ...] = ()
    emails: tuple[SampleEmail, ...] = ()
    unforeseen: tuple[str, ...] = ()
    # How many rows would fail by passing `money_per_row`.
    over_row_limit: int = 0
    # For each table or database that the job would write to: how many steps had begun at the first write.
    written: dict[str, int] = {}
    # What the job's last finished firing used, when the plan began.
    last: Usage | None = None
    # Under `Limits(per=)`: what the job's runs had used of that day or month, when the plan began.
    used_in_period: Usage = Usage()
