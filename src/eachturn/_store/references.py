"""References: the items by which `find` and `forget` get from a term to what the log holds about it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from eachturn._model.encoding.codec import attributes, cut, digest, iso
from eachturn._model.entries import Reference
from eachturn._model.limits import MESSAGE_BYTES
from eachturn._store.models import Put, ReferenceItem, write

_PAGE = 100


class ReferenceStore:
    def __init__(self, client: Any, table: str) -> None:
        self._client = client
        self._model = ReferenceItem.bound(client, table)

    def puts(self, reference: Reference, terms: Iterable[str]) -> list[Put]:
        if not (partitions := dict.fromkeys(map(_partition, terms))):
            return []
        put = self._model.put(attributes(reference) | {"sk": f"{iso(reference.at)}#{digest(*reference.target)[:16]}"})
        return [put | {"Item": put["Item"] | {"pk": {"S": partition}}} for partition in partitions]

    def expire(self, reference: Reference, term: str, now: float) -> None:
        """Has DynamoDB delete it, which the function's role may not."""
        write(self._client, self.puts(replace(reference, expires=int(now)), [term]))

    def under(self, term: str, now: float) -> Iterator[Reference]:
        """Those that have not expired, newest first."""
        found = self._model.select(_partition(term), consistent_read=True, scan_index_forward=False, page_size=_PAGE)
        return (reference for reference in (item.record for item in found) if reference.expires > now)


def _partition(term: str) -> str:
    """This digest is stored data. An address is found in any case of letters, and anything else as it is."""
    return f"find#{digest(cut(term.lower() if '@' in term else term, MESSAGE_BYTES))[:32]}"
