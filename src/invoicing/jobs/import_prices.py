"""Sets each product's price from a CSV file with the columns `sku` and `price_cents`.

`data` is a list of one argument: the file's key in the stack's bucket.
"""

import os
from collections.abc import Iterable

from eachturn import IterableJob
from eachturn.enumerators import csv_rows


class ImportPrices(IterableJob):
    def build_enumerator(self, key: str, *, cursor: str | None) -> Iterable[tuple[dict[str, str], str]]:
        return csv_rows(f"s3://{os.environ['PRICES_BUCKET']}/{key}", cursor=cursor)

    def each_iteration(self, price: dict[str, str], key: str) -> None:
        sku, cents = price["sku"].strip(), price["price_cents"].strip()
        # Raising would stop the run at this row, and a corrected file can only be read by a new run.
        if not sku or not cents.isdecimal():
            self.ctx.job.count("invalid")
            return
        found = self.sdk.update_where("products", {"sku": sku}, {"price_cents": int(cents)})
        self.ctx.job.count("priced" if found else "unknown")
