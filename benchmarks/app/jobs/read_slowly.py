"""Spends a millisecond on each row of a CSV file, so that a turn spans several flush intervals on any machine."""

import time

from eachturn import IterableJob, job
from eachturn.enumerators import csv_rows


@job(timeout=800)
class ReadSlowly(IterableJob):
    first_row_at = last_row_at = None

    def build_enumerator(self, url, *, cursor):
        return csv_rows(url, cursor=cursor)

    def each_iteration(self, row, url):
        time.sleep(0.001)
        ReadSlowly.last_row_at = time.perf_counter()
        ReadSlowly.first_row_at = ReadSlowly.first_row_at or ReadSlowly.last_row_at
