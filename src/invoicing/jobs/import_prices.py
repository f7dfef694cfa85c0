"""Sets each product's price from a CSV file with the columns `sku` and `price_cents`."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from eachturn import IterableJob, job
from eachturn.enumerators import csv_rows


@dataclass
class Params:
    key: Annotated[str, Meta(description="The file's key in the stack's bucket, such as 2026/12.csv")]


@job(params=Params)
class ImportPrices(IterableJob):
    def build_enumerator(self, params: Params, *, cursor: str | None) -> Iterable[tuple[dict[str, str], str]]:
        return csv_rows(f"s3://{os.environ['PRICES_BUCKET']}/{params.key}", cursor=cursor)

    def each_iteration(self, price: dict[str, str], params: Params) -> None:
        sku, cents = price["sku"].strip(), price["price_cents"].strip()
        # Raising would stop the run at this row, and a corrected file can only be read by a new run.
        if not sku or not cents.isdecimal():
            self.ctx.job.count("invalid")
            return
        found = self.sdk.update_where("products", {"sku": sku}, {"price_cents": int(cents)})
        self.ctx.job.count("priced" if found else "unknown")
