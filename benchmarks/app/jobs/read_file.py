"""Reads a CSV file and does nothing with its rows."""

from eachturn import IterableJob, job
from eachturn.enumerators import csv_rows


@job(timeout=800)
class ReadFile(IterableJob):
    def build_enumerator(self, url, *, cursor):
        return csv_rows(url, cursor=cursor)

    def each_iteration(self, row, url):
        pass
