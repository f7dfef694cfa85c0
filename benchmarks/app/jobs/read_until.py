"""Reads a CSV file up to the row whose id is `stop_at`, which the benchmark sets before each turn."""

from eachturn import Interrupted, IterableJob, job
from eachturn.enumerators import csv_rows


@job(timeout=800)
class ReadUntil(IterableJob):
    stop_at = None

    def build_enumerator(self, url, *, cursor):
        return csv_rows(url, cursor=cursor)

    def each_iteration(self, row, url):
        if row["id"] == self.stop_at:
            raise Interrupted
