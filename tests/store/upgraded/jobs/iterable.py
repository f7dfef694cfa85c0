"""A loop as a class."""

from eachturn import IterableJob
from eachturn.enumerators import table_rows
from upgraded import serve


class Serve(IterableJob):
    def build_enumerator(self, *, cursor):
        return table_rows("people", cursor=cursor)

    def each_iteration(self, person):
        serve(self.sdk, person)
